"""For any layer, `clipped_grad` refuses, or one example moves the sum by at most the bound."""

import random

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.func import functional_call
from torch.nn.utils import parametrizations

from funcopt.privacy import clipped_grad
from tests.support.privacy import MODES, Untouched, flat, trainable

SHAPE = (4, 8)  # of one example, before and after each layer


class Using(nn.Module):
    def __init__(self, use, *layers):
        super().__init__()
        self.use, self.layers = use, nn.ModuleList(layers)

    def forward(self, x):
        return self.use(x, *self.layers)


class Sealed(nn.Module):
    """Holds a scripted module, whose weights `functional_call` cannot replace."""

    def __init__(self, module):
        super().__init__()
        for weight in module.parameters():
            weight.requires_grad_(False)
        self.run = lambda x: module(x)
        self.module = module

    def forward(self, x):
        return self.run(x)


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(8))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.ready.fill_(True)
            self.shift.data.copy_(-x.mean((0, 1)))
        return x + self.shift


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        self.peak = torch.maximum(self.peak, x.detach().abs().max())
        return x / self.peak


def ids(x):
    return (x[..., 0].detach().abs() * 7).long() % 10


def tied():
    table, head = nn.Embedding(10, 8), nn.Linear(8, 10)
    head.weight = table.weight
    return Using(lambda x, table, head: head(table(ids(x)) * x)[..., :8], table, head)


def quantized(version, observing):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 8), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    if not observing:
        model(torch.randn(5, *SHAPE))
        model.apply(quantization.disable_observer)
    return model


def exported(module):
    return torch.export.export(module, (torch.ones(1, *SHAPE),)).module()


def recurrent(kind):
    return Using(lambda x, layer: layer(x)[0], kind(8, 8, batch_first=True))


SAFE = {
    "linear": lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)),
    "bilinear": lambda: Using(lambda x, layer: layer(x, x), nn.Bilinear(8, 8, 8)),
    "conv": lambda: nn.Conv1d(4, 4, 3, padding=1),
    "conv-grouped": lambda: nn.Conv1d(4, 4, 3, padding=1, groups=2),
    "conv-transposed": lambda: nn.ConvTranspose1d(4, 4, 3, padding=1),
    "embedding": lambda: Using(lambda x, table: table(ids(x)) * x, nn.Embedding(10, 8)),
    "embedding-bag": lambda: Using(lambda x, bag: bag(ids(x)) * x, nn.EmbeddingBag(10, 8)),
    "tied": tied,
    "layer-norm": lambda: nn.LayerNorm(8),
    "group-norm": lambda: nn.GroupNorm(2, 4),
    "rms-norm": lambda: nn.RMSNorm(8),
    "instance-norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "instance-norm-eval": lambda: nn.InstanceNorm1d(4, track_running_stats=True).eval(),
    "batch-norm-eval": lambda: nn.BatchNorm1d(4).eval(),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True),
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "weight-norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "spectral-norm-eval": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)).eval(),
    "quantized-frozen": lambda: quantized(0, observing=False),
    "quantized-fused-frozen": lambda: quantized(1, observing=False),
    "scripted": lambda: Sealed(torch.jit.script(nn.BatchNorm1d(4).eval())),
    "exported": lambda: exported(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(4).eval())),
}
UNSAFE = {
    "batch-norm": lambda: nn.BatchNorm1d(4),
    "batch-norm-scripted": lambda: Sealed(torch.jit.script(nn.BatchNorm1d(4))),
    "batch-norm-exported": lambda: exported(nn.BatchNorm1d(4)),
    "instance-norm-tracked": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "instance-norm-scripted": lambda: Sealed(
        torch.jit.script(nn.InstanceNorm1d(4, track_running_stats=True))
    ),
    "embedding-max-norm": lambda: Using(lambda x, t: t(ids(x)), nn.Embedding(10, 8, max_norm=0.1)),
    "spectral-norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "spectral-norm-hook": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "quantized": lambda: quantized(0, observing=True),
    "quantized-fused": lambda: quantized(1, observing=True),
    "observer": quantization.MinMaxObserver,
    "observer-histogram": quantization.HistogramObserver,
    "act-norm": ActNorm,
    "peak": Peak,
    "peak-scripted": lambda: Sealed(torch.jit.script(Peak())),
}
if not hasattr(torch.jit, "script"):  # newer releases of torch have none
    SAFE, UNSAFE = ({k: x for k, x in own.items() if "scripted" not in k} for own in (SAFE, UNSAFE))


@pytest.mark.torch_version
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 12))]
)
@pytest.mark.parametrize("name", SAFE | UNSAFE)
def test_one_example_moves_the_sum_by_at_most_the_bound(name, seed):
    draw = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    layers = [(SAFE | UNSAFE)[name](), SAFE[draw.choice(list(SAFE))](), nn.Linear(8, 8)]
    draw.shuffle(layers)
    model, size, bound = nn.Sequential(*layers), draw.randint(2, 5), 10 ** draw.uniform(-2, 1)
    x = torch.rand(size, *SHAPE) + 1
    x[draw.randrange(size)] *= draw.choice([-1e3, 1e3, 1e6])

    def loss(params, x):
        return (functional_call(model, params, x) - x).square().sum()

    grad_fn = clipped_grad(loss, bound, MODES[-(seed % 2)], draw.choice([None, 2]))
    params = trainable(model)
    with Untouched(model):
        if name in UNSAFE:
            with pytest.raises(ValueError, match="share|BatchNorm|not private"):
                grad_fn(params, x)
            return
        whole = flat(grad_fn(params, x)[0])
        without = (flat(grad_fn(params, x[torch.arange(size) != i])[0]) for i in range(size))
        assert 0.9 * bound < max((whole - other).norm() for other in without) <= bound * 1.001

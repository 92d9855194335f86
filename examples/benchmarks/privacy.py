"""Time and peak memory of per-example clipping, beside a plain step, Opacus and `vmap(grad)`.

A step runs from a batch to the summed gradient: forward, backward and clipping. Noise and the
optimizer are left out, for every method. Methods take turns, and the median is shown. Peak memory
is the most that tensors held during a step, as torch's profiler saw it, plus the parameters.

- mlp: 784, 1024, 512, 10 units; batch 128.
- cnn: four 3 x 3 convolutions of 32 to 256 channels, with GroupNorm; 64 images of 32 x 32.
- transformer: 4 blocks of width 384, 4,000 tokens; batch 32, length 64.

    python examples/benchmarks/privacy.py [--models mlp cnn transformer] [--rounds 7]
"""

import argparse
import copy
import itertools
import os
import warnings

import common
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

from funcopt.privacy import clipped_grad

try:
    from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}: pip install ".[benchmarks]"') from None

MAX_NORM = 1.0


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Untied, and with positions for every example, as Opacus's ghost mode requires."""

    def __init__(self, vocabulary=4000, width=384, blocks=4, length=64):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, width // 64) for _ in range(blocks)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, ids):
        positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
        return self.head(self.blocks(self.tokens(ids) + self.positions(positions)))


def transformer():
    return Transformer(), *torch.randint(4000, (2, 32, 64))


def mlp():
    layers = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)]
    return nn.Sequential(*layers), torch.randn(128, 784), torch.randint(10, (128,))


def cnn():
    layers = []
    for before, after in itertools.pairwise([3, 32, 64, 128, 256]):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after)]
        layers += [nn.ReLU(), nn.AvgPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))
    return model, torch.randn(64, 3, 32, 32), torch.randint(10, (64,))


class ExampleLosses(nn.Module):
    """Each example's mean cross-entropy. Opacus reads and sets `reduction`."""

    reduction = "sum"

    def forward(self, logits, labels):
        losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
        return losses.view(len(labels), -1).mean(1)


def summed_loss(model):
    def loss(params, batch):
        return ExampleLosses()(functional_call(model, params, batch[0]), batch[1]).sum()

    return loss


def plain(model, x, y):
    params = list(model.parameters())
    return lambda: torch.autograd.grad(ExampleLosses()(model(x), y).sum(), params)


def funcopt(model, x, y):
    grad_fn, params = clipped_grad(summed_loss(model), MAX_NORM), dict(model.named_parameters())
    return lambda: list(grad_fn(params, (x, y))[0].values())


def vmap_grad(model, x, y):
    params = {name: p.detach() for name, p in model.named_parameters()}
    each = vmap(grad(summed_loss(model)), in_dims=(None, 0))

    def step():
        grads = each(params, (x[:, None], y[:, None])).values()
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads]).norm(dim=0)
        return [torch.tensordot((MAX_NORM / norms).clamp(max=1), g, 1) for g in grads]

    return step


def opacus_optimizer(kind, model):
    sgd = torch.optim.SGD(model.parameters(), lr=0)
    return kind(
        sgd, noise_multiplier=0, max_grad_norm=MAX_NORM, expected_batch_size=1, loss_reduction="sum"
    )


def opacus_hooks(model, x, y):
    model = GradSampleModule(model, loss_reduction="sum")
    optimizer = opacus_optimizer(DPOptimizer, model)

    def step():
        ExampleLosses()(model(x), y).sum().backward()
        optimizer.clip_and_accumulate()
        grads = [p.summed_grad for p in model.parameters()]
        optimizer.zero_grad(set_to_none=True)
        return grads

    return step


def opacus_ghost(model, x, y):
    model = GradSampleModuleFastGradientClipping(
        model, max_grad_norm=MAX_NORM, loss_reduction="sum"
    )
    optimizer = opacus_optimizer(DPOptimizerFastGradientClipping, model)
    criterion = DPLossFastGradientClipping(model, optimizer, ExampleLosses(), "sum")

    def step():
        criterion(model(x), y).backward()
        grads = [p.grad for p in model.parameters()]
        optimizer.zero_grad(set_to_none=True)
        return grads

    return step


MODELS = {"mlp": mlp, "cnn": cnn, "transformer": transformer}
METHODS = {
    "plain": plain,
    "funcopt": funcopt,
    "opacus-ghost": opacus_ghost,
    "opacus-hooks": opacus_hooks,
    "vmap-grad": vmap_grad,
}


def peak_bytes(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def measure(name, methods, rounds):
    torch.manual_seed(0)
    model, x, y = MODELS[name]()
    steps = {method: METHODS[method](copy.deepcopy(model), x, y) for method in methods}
    results = {method: torch.cat([g.flatten() for g in step()]) for method, step in steps.items()}
    ms = common.time_in_turn(steps, rounds, warm_up=0)
    own = sum(p.nbytes for p in model.parameters())
    mib = {method: (own + peak_bytes(step)) / 2**20 for method, step in steps.items()}
    ours = results["funcopt"]
    for method, theirs in results.items():
        if method != "plain" and (theirs - ours).norm() > 1e-2 * ours.norm():
            raise SystemExit(f"{method} and funcopt give different sums on the {name}.")
        time = ms[method], ms[method] / ms["plain"], ms[method] / ms["funcopt"]
        yield [name, method, *time, mib[method], mib[method] / mib["plain"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=list(METHODS)[2:], default=list(METHODS)[2:])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler logs each start and stop.
    warnings.filterwarnings("ignore", "Full backward hook|There is a performance drop")
    rows = []
    for name in args.models:
        print(f"Timing the {name}...", flush=True)
        rows += measure(name, ["plain", "funcopt", *args.peers], args.rounds)
    header = ["Model", "Method", "ms", "/ plain", "/ funcopt", "Peak MiB", "/ plain"]
    common.write_table("privacy", header, rows)


if __name__ == "__main__":
    main()

"""The optimizers on matrices, on real sharded models: the result, the shares, and checkpoints."""

import math
from unittest import mock

import gpt
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import funcopt as fo
from funcopt._distributed import layout
from funcopt._stages import kronecker, muon
from tests.support import parallel, ranks
from tests.support.pure import eager_step
from tests.support.sharding import layouts, spread, stepper, whole

pytestmark = pytest.mark.slow

SPLIT = {"blocks.*.qkv.weight": 3, "blocks.*.out.weight": (1, 2)}
NAMES = ["MuonAdamW", "normuon", "soap", "shampoo"]
# The keys' bias has no gradient but rounding, which an epsilon this large keeps from Adam.
EPS = 1e-4


def optimizer_for(name, model, group=None):
    if name == "MuonAdamW":
        options = {"split": SPLIT, "adamw_eps": EPS, "max_grad_norm": 1.0, "backend": "torch"}
        return fo.optim.MuonAdamW(model, 0.01, group=group, **options)
    options = {} if name == "normuon" else {"precondition_every": 3}
    matrices = fo.contrib.matrix_layout(model, split=SPLIT)
    tx = getattr(fo.contrib, name)(0.01, matrices, eps=EPS, group=group, **options)
    return fo.Optimizer(model, tx, backend="torch")


class Run:
    """A float64 transformer under one kind of parallelism, or alone."""

    def __init__(self, name, kind):
        self.model = self.forward = parallel.make_model().double()
        self.rank, self.size = 0, 1
        if kind != "alone":
            vars(self).update(vars(parallel.Parallel(kind, None, torch.float64)))
        self.optimizer = optimizer_for(name, self.forward, self.group if kind == "ddp" else None)

    def train(self, steps):
        for step in steps:
            ids = torch.randint(11, (8, 7), generator=torch.Generator().manual_seed(step))
            ids = ids.chunk(self.size)[self.rank]
            self.model.zero_grad()
            gpt.loss_of(self.forward(ids[:, :-1]), ids[:, 1:]).backward()
            self.optimizer.step()
        return whole({name: p.detach() for name, p in self.model.named_parameters()})


def follows(name, kind):
    assert_close(
        Run(name, kind).train(range(5)), Run(name, "alone").train(range(5)), rtol=0, atol=1e-7
    )


KINDS = ["ddp", "fsdp", "tp", "hsdp", "fsdp x tp"]
ALWAYS = {*zip([*NAMES, "soap"], ["ddp", "tp", "fsdp", "hsdp", "fsdp x tp"])}


@pytest.mark.full(name="shampoo", kind="hsdp")
@pytest.mark.full(name="soap", kind="fsdp x tp")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param(name, kind, marks=() if (name, kind) in ALWAYS else pytest.mark.full)
        for name in NAMES
        for kind in KINDS
    ],
)
def test_it_gives_the_unsharded_result(name, kind):
    ranks.run(parallel.WORLDS[kind], follows, name, kind)


def save(name, kind, folder):
    run = Run(name, kind)
    run.train(range(2))
    dcp.save(dict(zip("mo", get_state_dict(run.model, run.optimizer))), checkpoint_id=folder)


def resume(name, kind, folder):
    run = Run(name, kind)
    saved = dict(zip("mo", get_state_dict(run.model, run.optimizer)))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        run.model, run.optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"]
    )
    assert_close(run.train(range(2, 5)), Run(name, "alone").train(range(5)), rtol=0, atol=1e-7)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "name",
    [name if name == "soap" else pytest.param(name, marks=pytest.mark.full) for name in NAMES],
)
def test_a_checkpoint_resumes_on_other_layouts(name, tmp_path):
    ranks.run(4, save, name, "fsdp x tp", tmp_path)
    ranks.run(2, resume, name, "fsdp", tmp_path)
    resume(name, "alone", tmp_path)


def share(name):
    """This rank's multiplications, and its part of the factors, on the examples' model."""
    model = gpt.GPT(11, 16)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=ranks.mesh())
    params = {key: p.detach() for key, p in model.named_parameters()}
    matrices = fo.contrib.matrix_layout(model, split={"*.qkv.weight": 3})
    if name == "muon":
        tx = fo.contrib.muon(0.1, muon_weight_dimension_numbers=matrices)
    else:
        tx = getattr(fo.contrib, name)(0.1, matrices)
    module, function = (muon, "orthogonalized") if "muon" in name else (kronecker, "are_finite")
    with mock.patch.object(module, function, wraps=getattr(module, function)) as work:
        state = fo.step(tx, params, params, tx.init(params))[1]
    calls = work.call_args_list
    cost = sum(math.prod(shape) * min(shape[-2:]) for shape in [c.args[0].shape for c in calls])
    factors = fo.tree.get(state, "factors", {})
    return cost, fo.tree.size(fo.tree.map(layout.local, factors)), fo.tree.size(factors)


@pytest.mark.full(name="normuon")
@pytest.mark.full(name="shampoo")
@pytest.mark.parametrize("name", ["muon", "normuon", "soap", "shampoo"])
def test_each_of_four_ranks_takes_about_a_quarter(name):
    costs, held, in_all = zip(*ranks.run(4, share, name))
    assert sum(costs) / 4 / 1.3 < min(costs) <= max(costs) < 1.3 * sum(costs) / 4
    assert held == tuple(size / 4 for size in in_all)


def with_empty_shards(name, path):
    shapes = {"row": (1, 5), "short": (3, 4), "column": (5, 1), "experts": (2, 3, 4)}
    axes = dict.fromkeys(shapes, True) | {"experts": fo.contrib.MatrixAxes(2, 1)}
    tx = getattr(fo.contrib, name)(
        0.1, axes, **({} if name == "normuon" else {"precondition_every": 2})
    )
    generator = torch.Generator().manual_seed(0)

    def drawn():
        plain = {k: torch.randn(x, generator=generator).double() for k, x in shapes.items()}
        return plain, {k: spread(x, ranks.mesh(), Shard(0)) for k, x in plain.items()}

    (plain, params), step = drawn(), stepper(path, tx)
    wanted, state = tx.init(plain), tx.init(params)
    before = layouts(state)
    for index in range(4):
        grads, sharded = [tree | ({"short": None} if index == 1 else {}) for tree in drawn()]
        plain, wanted = eager_step(tx, plain, grads, wanted)
        params, state = step(params, sharded, state)
    assert layouts(state) == before
    assert_close(whole(params), plain, rtol=0, atol=1e-6)
    assert dist.get_rank() < 3 or layout.local(params["short"]).numel() == 0


@pytest.mark.full(path="fuse")
@pytest.mark.parametrize("path", ["step", "fuse"])
@pytest.mark.parametrize("name", NAMES[1:])
def test_ranks_whose_shard_is_empty(name, path):
    ranks.run(4, with_empty_shards, name, path)

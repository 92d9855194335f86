"""Every stage takes the same steps on DTensors as on whole tensors."""

import functools
import importlib.util
import os

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import funcopt as fo
from funcopt._distributed import layout
from tests import registry
from tests.support import ranks
from tests.support.checkpoints import assert_same
from tests.support.pure import eager_step
from tests.support.sharding import alone, layouts, spread, stepper, whole

pytestmark = pytest.mark.slow

ENTRIES = {entry.name: entry for entry in registry.entries("sharded")}
COMMUNICATING = ("chain", "lamb", "adafactor:factored", "contrib.muon", "flatten", "noisy_sgd")


def on_a_line(index, x):
    """Rows or columns, unevenly where the length is odd, beside plain scalars."""
    return spread(x, ranks.mesh(), Shard(-1 if x.ndim == 2 else 0)) if x.ndim else x.clone()


def on_one_grid(index, x):
    return spread(x, ranks.mesh(2, 2, names=("dp", "tp")), *[Shard(0)] * 2 * (x.ndim > 0))


def on_a_grid(index, x):
    """As under FSDP2 with tensor parallelism: two meshes, strided shards and replicas."""
    grid = ranks.mesh(2, 2, names=("dp", "tp"))
    if x.ndim == 0:
        return spread(x, grid)
    if x.ndim == 1:
        return spread(x, ranks.mesh(), Shard(0))  # five elements leave the last rank none
    if x.shape[0] % 2 == 0:
        return spread(x, grid, _StridedShard(0, split_factor=2), Shard(0))
    return spread(x, grid, Replicate() if index % 2 else Shard(0), Shard(1))


def whole_loss(params):
    return registry.loss(whole(params))


def follows(name, path, place, dtype):
    entry = ENTRIES[name]

    def placed(tree):
        return {k: place(i, x) for i, (k, x) in enumerate(tree.items())}

    tx, plain = entry.make(), entry.params(dtype)
    params, step = placed(plain), stepper(path, tx)
    plain_state, state = tx.init(plain), tx.init(params)
    before = layouts((params, state))
    for i in range(entry.steps):
        grads = entry.grads(plain, i)
        extra, sharded = entry.extra(plain, grads, i), placed(grads)
        ours = {name: sharded if value is grads else value for name, value in extra.items()}
        if "value_fn" in extra:
            ours["value_fn"] = whole_loss
        if "obj_fn" in extra and torch.__version__ < "2.13":
            with pytest.raises(RuntimeError, match="lose second derivatives"):
                step(params, sharded, state, **ours)
            return
        params, state = step(params, sharded, state, **ours)
        with alone():
            plain, plain_state = eager_step(tx, plain, grads, plain_state, **extra)
        assert layouts((params, state)) == before
    for key, x in whole(params).items():
        bound = entry.tolerance(dtype) * plain[key].abs().max()
        torch.testing.assert_close(x, plain[key], rtol=0, atol=bound, msg=f"{key}: {{}}".format)

    flat = fo.state_dict(state)
    assert_same(fo.load_state_dict(tx.init(params), flat), state)
    gathered = fo.load_state_dict(tx.init(plain), flat)
    with alone():
        (ours, _), (theirs, _) = (
            next(entry.run(functools.partial(fo.step, tx), plain, s, [entry.steps - 1]))
            for s in (gathered, plain_state)
        )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=10 * entry.tolerance(dtype))


@pytest.mark.parametrize("entry", registry.tiered(ENTRIES.values()))
def test_eager_on_two_ranks(entry):
    ranks.run(2, follows, entry.name, "step", on_a_line, torch.float64)


@pytest.mark.parametrize("entry", registry.tiered(ENTRIES.values(), *COMMUNICATING))
def test_eager_on_a_grid(entry):
    # Their own functions add up leaves with torch's operations, which refuse two meshes.
    measures = entry.name in ("snapshot", "monitor", "measure_with_ema")
    place = on_one_grid if measures else on_a_grid
    ranks.run(4, follows, entry.name, "step", place, torch.float64)


@pytest.mark.parametrize(
    "entry", registry.tiered(registry.entries("sharded", "fuse"), *COMMUNICATING)
)
def test_fused(entry):
    ranks.run(2, follows, entry.name, "fuse", on_a_line, torch.float32)


@pytest.mark.parametrize("entry", registry.tiered(registry.entries("sharded", "compile"), "chain"))
def test_compiled(entry):
    ranks.run(2, follows, entry.name, "compile", on_a_line, torch.float32)


@pytest.mark.full
@ranks.on(2)
def test_a_compiled_step_meets_a_second_shape():
    tx, mesh = fo.chain(fo.clip_by_global_norm(1.0), fo.adam(0.1)), ranks.mesh()
    compiled = torch.compile(lambda *args: fo.step(tx, *args), backend="aot_eager", fullgraph=True)
    for shape in [(4, 6), (7, 5)]:
        whole_leaves = [torch.randn(shape)], [torch.randn(shape)]
        params, grads = ([distribute_tensor(x, mesh, [Shard(0)])] for (x,) in whole_leaves)
        shard = grads[0].to_local()  # a view into a larger buffer, as under FSDP2
        view = torch.cat([shard.flatten()] * 2).as_strided(
            shard.shape, shard.stride(), shard.numel()
        )
        grads = [layout.assemble(view, layout.layout_of(grads[0]))]
        wanted = eager_step(tx, *whole_leaves, tx.init(whole_leaves[0]))[0]
        (found,), _ = compiled(params, grads, tx.init(params))
        torch.testing.assert_close([found.full_tensor()], wanted)


@pytest.mark.full(name="sm3", backend="triton")
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    "name",
    ["chain", "sm3"]
    + [pytest.param(x, marks=pytest.mark.full) for x in ("apply_if_finite", "lamb", "noisy_sgd")],
)
def test_the_other_back_ends(name, backend):
    interprets = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton")
    if backend == "triton" and not interprets:
        pytest.skip("needs Triton's interpreter")
    ranks.run(4, follows, name, backend, on_a_grid, torch.float32)

"""Compact state and stochastic rounding on DTensors, and their checkpoints on other ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.pure import eager_step

pytestmark = pytest.mark.slow

SHAPES = {"rows": (5, 200), "columns": (4, 512), "both": (3, 130), "one_row": (1, 64)}
PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "both": Replicate(), "one_row": Shard(0)}


def values(seed, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(shape, generator=generator).to(dtype) for k, shape in SHAPES.items()}


def sharded(tree):
    return {k: distribute_tensor(x, ranks.mesh(), [PLACEMENTS[k]]) for k, x in tree.items()}


def whole(tree):
    return {k: x.full_tensor() if hasattr(x, "full_tensor") else x for k, x in tree.items()}


def chain(bits):
    adam = fo.sgd(0.01, 0.5)  # exact, so that no last place tips a rounding
    return fo.chain(
        adam if bits == 32 else fo.compact(adam, bits, min_size=8), fo.round_stochastically(1)
    )


def trained(bits, place, fused):
    tx, params = chain(bits), place(values(0))
    state, step = (
        tx.init(params),
        fo.fuse(tx, donate=True) if fused else lambda *x: eager_step(tx, *x),
    )
    for i in range(1, 4):
        params, state = step(params, place(values(i)), state)
    assert not fused or "fallback" not in step.explain(), step.explain()
    return params, state


@pytest.mark.full(bits=4, fused=True)
@pytest.mark.full(bits=8, fused=False)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("fused", [False, True])
@ranks.on(2)
def test_the_result_is_the_unsharded_one(bits, fused):
    (ours, state), (theirs, plain) = trained(bits, sharded, fused), trained(bits, dict, fused)
    assert_close(whole(ours), theirs, rtol=0, atol=0)
    assert_close(whole(fo.state_dict(state)), fo.state_dict(plain), rtol=0, atol=0)
    assert fo.tree.nbytes(state) < 0.7 * fo.tree.nbytes(plain)


def save(path, bits):
    dcp.save(fo.state_dict(trained(bits, sharded, False)[1]), checkpoint_id=path)


def load(path, saved_bits, bits):
    like = chain(bits).init(sharded(values(0)))
    expected = fo.load_state_dict(
        chain(bits).init(values(0)), fo.state_dict(trained(saved_bits, dict, False)[1])
    )
    got = fo.load_distributed_checkpoint(like, path)
    assert_close(whole(fo.state_dict(got)), fo.state_dict(expected), rtol=0, atol=0)
    if bits == saved_bits:
        dcp.load(flat := fo.state_dict(like), checkpoint_id=path)
        assert_close(whole(flat), fo.state_dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(("saved_bits", "bits"), [(8, 8), (4, 4), (32, 8), (8, 32), (8, 4)])
def test_a_checkpoint_loads_on_other_ranks_and_in_other_bits(tmp_path, saved_bits, bits):
    ranks.run(2, save, tmp_path, saved_bits)
    ranks.run(4, load, tmp_path, saved_bits, bits)

"""A chain that is built anew takes its executables from the cache, and gets the same bits."""

import pytest
import torch

import funcopt as fo
from funcopt._engine.guards import Walk
from funcopt._engine.runtime import cache
from tests.registry import entries, tiered
from tests.support.engine import assert_same, assert_unchanged, copied


def traces(step):
    """How many traces a fused step has made itself."""
    return step._runner.needed - step._runner.shared


def scaled(tx, factor=0.96875):
    """With other floats, but for whole ones, which are mostly exponents and the orders of norms."""
    walk = Walk(tx)
    return walk.with_floats([x if x.is_integer() else x * factor for x in walk.floats])[0]


# The floats that decide more than a kernel's input.
PINNED = {}


@pytest.mark.parametrize("entry", tiered(entries("fuse")))
def test_entry_with_other_floats(entry):
    def run(tx, step, state):
        torch.manual_seed(0)
        return [copied(x) for x in entry.run(step, entry.params(torch.float64), copied(state))]

    def fused(tx, state):
        return run(tx, step := fo.fuse(tx, donate=True, backend="torch"), state), traces(step)

    first, other = scaled(entry.make(), 1), scaled(entry.make())
    state = other.init(entry.params(torch.float64))
    fused(first, first.init(entry.params(torch.float64)))
    hit, new = fused(other, state)
    assert bool(new) == (entry.name in PINNED)
    cache.clear()
    missed, new = fused(other, state)
    assert new
    assert_unchanged(hit, missed)
    assert_same(
        hit,
        run(other, lambda *args, **extra: fo.step(other, *args, **extra), state),
        rtol=1e-6,
        atol=1e-7,
    )

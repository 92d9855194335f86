"""Kernels decode, encode and round as the eager step does, in the passes that floats take."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import optree
import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.codes import BITS, SHAPES, small
from tests.support.engine import assert_unchanged, clipped_adamw, copied, tree
from tests.support.pure import eager_step

pytestmark = pytest.mark.slow


def agree(ours, theirs):
    """A last place that differs may tip a rounding, so a few codes may."""
    for x, y in zip(optree.tree_leaves(ours), optree.tree_leaves(theirs), strict=True):
        if x.dtype in (torch.uint8, torch.int8, torch.bfloat16):
            assert (x != y).sum() <= 1 + x.numel() // 200
        else:
            assert_close(x, y, rtol=1e-4, atol=1e-6)


def follow(tx, params, next_grads, donate=True, steps=3):
    fused, state = fo.fuse(tx, donate=donate), tx.init(params)
    for i in range(steps):
        grads = next_grads(i)
        expected = copied(eager_step(tx, params, grads, state))
        params, state = fused(params, grads, state)
        agree((params, state), expected)
    assert "fallback" not in fused.explain()
    return fused


def passes(fused):
    return len(re.findall(r"^Pass \d", fused.explain(), re.MULTILINE))


@pytest.mark.full(backend="triton", bits=8)
@pytest.mark.full(backend="triton", donate=False)
@BITS
@pytest.mark.parametrize("donate", [False, True])
def test_adamw(backend, bits, donate):
    compact, floats = (
        follow(tx, tree(shapes=SHAPES), lambda i: tree(shapes=SHAPES), donate)
        for tx in (small(clipped_adamw(), bits), clipped_adamw())
    )
    assert passes(compact) == passes(floats) > 0


@pytest.mark.full(bits=4, backend="cpp")
@pytest.mark.full(backend="triton")
@BITS
@pytest.mark.parametrize("make", [fo.lamb, fo.contrib.muon, fo.adafactor, fo.novograd])
def test_rules_that_reduce(backend, bits, make):
    shapes = {"odd": (3, 301), "vector": (333,)}
    follow(small(make(0.01), bits), tree(shapes=shapes), lambda i: tree(shapes=shapes))


@BITS
@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
def test_leaves_of_many_pieces_and_other_layouts(backend, bits):
    def leaves(_=None):
        found = tree(shapes={"long": (300_001,), "rows": (700, 385), "conv": (8, 16, 3, 3)})
        return found | {"conv": found["conv"].contiguous(memory_format=torch.channels_last)}

    follow(small(fo.adam(0.01), bits), leaves(), leaves)


@fo.describe(exact=fo.Field("slot", exact=True))
class Mixed(NamedTuple):
    packed: object
    exact: object


@dataclass(frozen=True)
class ReadsWhatItReplaces(fo.Rule):
    """The new `exact` is needed before a block's maximum, and the old one only after it."""

    State = Mixed

    def update_leaf(self, grad, param, shared, packed, exact):
        new = grad.abs().sqrt()
        return exact + grad.sin().sign(), 0.5 * packed + new, new


@pytest.mark.parametrize("backend", ["cpp"], indirect=True)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.half, marks=pytest.mark.full)]
)
def test_narrow_weights_and_an_exact_slot_beside_codes(backend, dtype):
    last = fo.compensate_rounding(carry_dtype=torch.int8)
    tx, shapes = fo.chain(small(ReadsWhatItReplaces()), last), SHAPES | {"long": (11, 300)}
    follow(tx, tree(dtype, shapes=shapes), lambda i: tree(dtype, shapes=shapes))


@dataclass(frozen=True)
class Wraps(fo.Rule):
    State = Mixed

    def update_leaf(self, grad, param, shared, packed, exact):
        wide = (grad * 4).to(torch.int32) * 0x4040
        narrow = [wide.to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16)]
        return sum([x.float() + x.bool().float() for x in narrow]), packed + grad, exact


@pytest.mark.parametrize("backend", ["cpp"], indirect=True)
def test_narrow_integers_wrap_round_beside_codes(backend):
    tx, params, grads = small(Wraps()), [torch.zeros(4, 200)], [torch.randn(4, 200)]
    expected = eager_step(tx, params, grads, tx.init(params))[0]
    assert_unchanged(fo.fuse(tx)(params, grads, tx.init(params))[0], expected)


@pytest.mark.full(backend="triton")
@BITS
def test_a_guard_and_missing_gradients_leave_codes_bit_equal(backend, bits):
    tx, params = fo.apply_if_finite(small(fo.adam(0.1), bits), 9), tree(shapes=SHAPES)
    fused = fo.fuse(tx, donate=True)
    params, state = fused(params, tree(shapes=SHAPES), tx.init(params))
    before = copied((params, state.inner_state))
    params, state = fused(params, tree(shapes=SHAPES) | {"tiny": torch.full((3,), math.inf)}, state)
    assert_unchanged((params, state.inner_state), before)
    for name in SHAPES:
        old = copied(fo.tree.get(state, "nu")[name])
        params, state = fused(params, tree(shapes=SHAPES) | {name: None}, state)
        assert_unchanged(fo.tree.get(state, "nu")[name], old)


@BITS
def test_a_nan_reaches_the_scales(backend, bits):
    tx, grad = small(fo.scale_by_adam(), bits), torch.randn(2, 256)
    grad[0, 200], grad[1, 3] = math.nan, -math.inf
    state = fo.fuse(tx)([torch.zeros(2, 256)], [grad], tx.init([grad]))[1]
    assert not any(slot[0][~grad.isfinite()].isfinite().any() for slot in fo.expand(state)[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "last", [fo.round_stochastically(3), fo.compensate_rounding(carry_dtype=torch.int8)]
)
def test_rounding_is_bit_equal(backend, dtype, last):
    params = tree(dtype, shapes=SHAPES | {"scalar": (), "empty": (0, 2)})
    fused, state = fo.fuse(last, donate=True), last.init(params)
    for _ in range(3):
        updates = {name: torch.randn(p.shape) * 1e-3 for name, p in params.items()}
        expected = copied(eager_step(last, params, updates, state))
        params, state = fused(params, updates, state)
        assert_unchanged((params, state), expected)


def test_threads_change_no_bit():
    tx = fo.chain(fo.compact(fo.adam(1e-3), 4), fo.round_stochastically(0))
    params, grads = ([torch.randn(500, 300).bfloat16()] for _ in range(2))
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(fo.fuse(tx)(params, grads, tx.init(params)))
    finally:
        torch.set_num_threads(before)
    assert_unchanged(*results)

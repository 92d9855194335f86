"""Stochastic rounding, and the carry in one byte."""

import math

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.pure import eager_step

NARROW = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def run(tx, param, updates):
    params, state = [param], tx.init([param])
    for update in updates:
        params, state = eager_step(tx, params, [update], state)
    return params[0]


@NARROW
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0, 1e-6, -2e-5, 1.9999])
@pytest.mark.parametrize("share", [0.01, -0.3, 0.5])
def test_it_goes_to_a_neighbour_with_no_bias(dtype, start, share):
    param = torch.full((40_000,), start, dtype=dtype)
    beside = torch.nextafter(param[0], torch.tensor(math.copysign(9, share), dtype=dtype)).item()
    gap = beside - param[0].item()
    moved = run(fo.round_stochastically(0), param, [torch.full((40_000,), gap * abs(share))])
    assert set(moved.tolist()) == {param[0].item(), beside}
    odds = (moved == beside).double().mean().item()
    assert abs(odds - abs(share)) < 4 * math.sqrt(abs(share) / 40_000)


def test_an_elements_draws_are_independent_between_steps_and_leaves():
    tx, params = fo.round_stochastically(0), list(torch.ones(2, 2_000, dtype=torch.bfloat16))
    state = tx.init(params)
    for _ in range(100):
        params, state = fo.step(tx, params, [torch.full((2_000,), 2.0**-9)] * 2, state)
    ups = (torch.stack(params).double() - 1) * 2**7
    assert_close(
        (ups.mean().item(), ups.var().item()), (25.0, 100 * 0.25 * 0.75), rtol=0.08, atol=0
    )
    assert torch.corrcoef(ups)[0, 1].abs() < 0.08


def test_a_draw_depends_on_the_key_and_not_on_the_layout():
    param, update = torch.randn(4, 6, 5, 5).bfloat16(), torch.randn(4, 6, 5, 5) * 1e-3
    moved = run(fo.round_stochastically(1), param, [update])
    last = param.contiguous(memory_format=torch.channels_last)
    assert torch.equal(run(fo.round_stochastically(1), last, [update]), moved)
    assert not torch.equal(run(fo.round_stochastically(2), param, [update]), moved)


@NARROW
@pytest.mark.parametrize(
    "tx", [fo.round_stochastically(0), fo.compensate_rounding(carry_dtype=torch.int8)]
)
def test_no_update_changes_no_bit_and_nothing_hides_an_overflow(dtype, tx):
    param = torch.tensor([-0.0, 0.0, 1e-7, 3.0, math.inf, torch.finfo(dtype).max], dtype=dtype)
    same = run(tx, param, [torch.full((6,), -0.0)])
    assert torch.equal(same.view(torch.int16), param.view(torch.int16))
    bad = torch.tensor([math.nan, math.inf, -math.inf])
    assert_close(run(tx, torch.ones(3, dtype=dtype), [bad]).float(), bad, equal_nan=True)


@NARROW
def test_a_carry_in_one_byte_follows_the_sum(dtype):
    param = (torch.randn(500) * torch.logspace(-3, 2, 500)).to(dtype)
    size = param.float().abs() * torch.finfo(dtype).eps
    updates = (torch.randn(200, 500) * 0.1 + 0.05) * size
    tx = fo.compensate_rounding(carry_dtype=torch.int8)
    assert fo.tree.nbytes(tx.init([param]).carry) == 500
    error = run(tx, param, updates).double() - (param.double() + updates.double().sum(0))
    assert (error.abs() <= 0.6 * size.clamp_min(2.0**-24) * 1.1).all()


def test_wide_leaves_are_left_alone():
    update = torch.randn(9)
    assert torch.equal(run(fo.round_stochastically(0), torch.zeros(9), [update]), update)


def test_a_later_stage_that_changes_the_updates_is_refused():
    with pytest.raises(ValueError, match=r"round_stochastically\(0\).*last in the chain"):
        fo.chain(fo.round_stochastically(0), fo.scale(0.5))

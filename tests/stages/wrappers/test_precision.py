import math

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from funcopt._stages.rounding import nearest
from tests.support.bits import bits

SETTINGS = {"init_scale": 1024.0, "growth_factor": 1.7, "backoff_factor": 0.3, "growth_interval": 2}
OVERFLOWS = {1: math.inf, 6: math.nan, 7: -math.inf, 8: math.inf, 21: math.inf}


def scale_of(run):
    return fo.tree.get(run.state, "loss_scale")


def follow_grad_scaler(start, tx, every):
    """Take the same micro-steps under GradScaler, and compare after each."""
    w = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
    optimizer, scaler = torch.optim.SGD([w], 0.1, 0.5), torch.amp.GradScaler("cpu", **SETTINGS)
    run = start(tx, w.detach().clone())
    for i in range(30):
        factor = torch.tensor([OVERFLOWS.get(i, 1.0), 0.1 * i])
        run(scale_of(run) * factor * run.w)
        scaler.scale((factor * w**2).sum() / 2).backward()
        if (i + 1) % every == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scale_of(run).item() == scaler.get_scale(), i
        assert_close(run.w, w.detach())
    assert fo.tree.get(run.state, "total_overflows") == len({i // every for i in OVERFLOWS})


def test_the_scale_follows_grad_scaler(on_each_path):
    follow_grad_scaler(on_each_path, fo.dynamic_loss_scale(fo.sgd(0.1, 0.5), **SETTINGS), 1)


def test_the_scale_follows_grad_scaler_inside_a_window(eagerly):
    tx = fo.accumulate(fo.dynamic_loss_scale(fo.sgd(0.1, 0.5), **SETTINGS), 3, loss="sum")
    follow_grad_scaler(eagerly, tx, 3)


def test_the_scale_follows_grad_scaler_outside_a_window(on_each_path):
    tx = fo.dynamic_loss_scale(fo.accumulate(fo.sgd(0.1, 0.5), 3, loss="sum"), **SETTINGS)
    follow_grad_scaler(on_each_path, tx, 3)


def test_the_defaults_are_grad_scalers():
    tx, scaler = fo.dynamic_loss_scale(fo.sgd(1.0)), torch.amp.GradScaler("cpu")
    assert (tx.init_scale, tx.growth_factor, tx.backoff_factor, tx.growth_interval) == (
        scaler.get_scale(),
        scaler.get_growth_factor(),
        scaler.get_backoff_factor(),
        scaler.get_growth_interval(),
    )


def test_float16_gradients_are_unscaled_in_float32():
    tx, params = fo.dynamic_loss_scale(fo.identity()), [torch.ones(1, dtype=torch.float16)]
    updates, _ = tx.update([torch.tensor([2.0**-14]).half()], tx.init(params), params)
    assert updates[0].item() == 2.0**-30


def test_the_scale_never_grows_to_infinity(eagerly):
    tx = fo.dynamic_loss_scale(fo.sgd(1.0), init_scale=2.0**126, growth_interval=1)
    assert scale_of(eagerly(tx, torch.ones(1))(1.0)(1.0)(1.0)) == 2.0**127


def test_a_micro_batch_without_labels_is_no_overflow(eagerly):
    tx = fo.dynamic_loss_scale(fo.accumulate(fo.sgd(1.0), 2), init_scale=4.0)
    run = eagerly(tx, torch.zeros(1))(math.nan, count=0)(12.0, count=2)
    assert (run.w, scale_of(run)) == (-3, 4)


def test_a_guard_outside_does_not_hide_an_overflow(eagerly):
    tx = fo.apply_if_finite(fo.dynamic_loss_scale(fo.sgd(1.0), init_scale=4.0))
    assert scale_of(eagerly(tx, torch.zeros(1))(math.inf)) == 2


@pytest.mark.parametrize(
    "bad",
    [{"init_scale": 0}, {"growth_factor": 1}, {"backoff_factor": 1}, {"growth_interval": 0}],
    ids=str,
)
def test_bad_scaling(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` is"):
        fo.dynamic_loss_scale(fo.sgd(1.0), **bad)


def test_small_updates_are_not_lost(on_each_path):
    run = on_each_path(fo.compensate_rounding(), torch.ones(1, dtype=torch.bfloat16))
    for _ in range(100):
        run(0.001)
    exact = 1 + 100 * torch.tensor(0.001).bfloat16().item()
    assert run.w == torch.tensor(exact).bfloat16()
    assert (run.w.float() + run.state.carry["w"]).item() == pytest.approx(exact, abs=1e-6)


@pytest.mark.full
def test_inductor_keeps_the_rounding():
    tx, params = fo.compensate_rounding(), [torch.ones(2, dtype=torch.bfloat16)]
    arguments = tx, params, [torch.tensor([0.001, 0.01])], tx.init(params)
    torch.compiler.reset()
    assert bits(torch.compile(fo.step, fullgraph=True)(*arguments)) == bits(fo.step(*arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nearest_is_as_near_as_a_cast(dtype):
    low, high = (-30, 13) if dtype == torch.float16 else (-100, 97)
    x = torch.randn(200_000) * 2.0 ** torch.randint(low, high, (200_000,))
    rounded = nearest(x, dtype)
    assert torch.equal(rounded, rounded.to(dtype).float())
    assert torch.equal((rounded - x).abs(), (x.to(dtype).float() - x).abs())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_parameter_and_carry_add_up_to_a_master_weight(dtype):
    sizes = 10.0 ** torch.linspace(-8, 3, 500)
    tx, params = fo.compensate_rounding(), [(sizes * torch.randn(500)).to(dtype)]
    state, master = tx.init(params), params[0].double()
    for _ in range(200):
        update = sizes * torch.randn(500) * 1e-4
        params, state = fo.step(tx, params, [update], state)
        master = master + update
    assert ((params[0].double() + state.carry[0] - master).abs() <= 1e-7 * sizes).all()


def test_huge_and_infinite_parameters_round_as_usual(eagerly):
    start = torch.tensor([3e38, -math.inf]).bfloat16()
    run = eagerly(fo.compensate_rounding(), start)(1.0)
    assert bits((run.w, run.state)) == bits((start, torch.zeros(2)))


def test_steps_that_skip_or_only_accumulate_leave_parameter_and_carry(on_each_path):
    window = fo.accumulate(fo.apply_if_finite(fo.identity()), 2)
    start = torch.tensor([1.0, -0.0]).bfloat16()
    run = on_each_path(fo.chain(window, fo.compensate_rounding()), start)
    assert bits(run(2.0**-8).w) == bits(start)
    before = bits((run(2.0**-8).w, run.state[1]))  # half a unit in the last place: a tie
    for grad in (1.0, math.nan, 1.0):
        assert bits((run(grad).w, run.state[1])) == before


def test_only_half_precision_leaves_get_a_carry():
    params = [torch.ones(1), torch.ones(1, dtype=torch.float16)]
    carry = fo.compensate_rounding(carry_dtype=torch.bfloat16).init(params).carry
    assert carry[0] == fo.MaskedNode() and carry[1].dtype == torch.bfloat16
    with pytest.raises(ValueError, match="`carry_dtype`"):
        fo.compensate_rounding(carry_dtype=torch.float16)


@pytest.mark.parametrize("later", [fo.sgd(1.0), fo.scale_by_adam()])
def test_compensation_before_an_optimizer_is_refused(later):
    with pytest.raises(ValueError, match="compensate_rounding.*last in the chain"):
        fo.chain(fo.compensate_rounding(), later)

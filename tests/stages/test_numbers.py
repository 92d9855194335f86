"""Small cases at the edges of the numbers, with values that are worked out by hand."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
import torch

import funcopt as fo
from funcopt import contrib
from tests.support.paths import Run, assert_values, on_every_path, tensors


def last_update(tx, *grads, params=None, **extra):
    params = torch.ones_like(grads[0]) if params is None else params
    state = tx.init(params)
    for grad in grads:
        update, state = tx.update(grad, state, params, **extra)
    return update


# Huge and tiny gradients

ADAMS_KIN = {
    "adam": fo.adam,
    "nadam": fo.nadam,
    "yogi": fo.yogi,
    "adabelief": fo.adabelief,
    "radam": fo.radam,
    "ademamix": contrib.ademamix,
    "schedule_free_adamw": contrib.schedule_free_adamw,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("injected", [False, True], ids=["numbers", "injected"])
@pytest.mark.parametrize("name", ADAMS_KIN)
def test_a_second_moment_that_fits_is_used_though_the_square_does_not(name, injected, dtype):
    make = fo.inject_hyperparams(ADAMS_KIN[name]) if injected else ADAMS_KIN[name]
    grad = torch.tensor([0.6 + 0.8j if dtype.is_complex else 1.0], dtype=dtype)
    huge, large = [last_update(make(0.1), *[grad * size] * 7) for size in (1e20, 1e10)]
    torch.testing.assert_close(huge, large, rtol=1e-4, atol=0)


@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_adams_kin_are_not_reordered_when_fused(backend):
    stages = {name: make(0.1) for name, make in ADAMS_KIN.items() if name != "radam"}
    stages["injected"] = fo.inject_hyperparams(fo.adam)(0.1)
    tx = fo.partition(stages, {name: name for name in stages})
    params, grads = [{name: torch.full((3,), x) for name in stages} for x in (0.0, 1e20)]
    found = fo.fuse(tx, backend=backend)(params, grads, tx.init(params))[0]
    torch.testing.assert_close(found, fo.step(tx, params, grads, tx.init(params))[0])
    assert_values(found, rtol=1e-4, yogi=[-0.1] * 3, injected=[-0.1] * 3)


def test_one_huge_element_does_not_overflow_a_factor():
    tx, grad = fo.scale_by_factored_rms(), torch.ones(128, 128)
    grad[0, 0] = 1e20
    torch.testing.assert_close(last_update(tx, grad), last_update(tx, grad.double()).float())


@on_every_path
def test_a_trust_ratio_may_be_out_of_range(path):
    run = Run(path, fo.lars(1.0, trust_coefficient=0.5), tensors(a=[6.0, 8.0], b=[6e-20, 8e-20]))
    found = run(tensors(a=[3 * 2.0**-140, -(2.0**-138)], b=[3e30, -4e30]))
    assert_values(found, atol=0, a=[3.0, 12.0], b=[3e-20, 12e-20])


@on_every_path
def test_lbfgs_takes_newtons_step_when_the_curvature_is_tiny(path):
    run = Run(path, fo.chain(fo.scale_by_lbfgs(2), fo.scale(-0.5)), tensors(w=[2e-20]))
    for wanted in (1e-20, 5e-21, 2.5e-21):
        assert_values(run({"w": run.params["w"].detach().clone()}), atol=0, w=[wanted])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_lbfgs_runs_on_past_the_minimum(dtype):
    tx, curvature = fo.lbfgs(0.99, 2, linesearch=None), torch.tensor([1.0, 1.5], dtype=dtype)
    params = torch.ones(2, dtype=dtype)
    state = tx.init(params)
    for _ in range(200):
        params, state = fo.step(tx, params, curvature * params, state)
    assert params.abs().max() < torch.finfo(dtype).tiny ** 0.5


def test_muon_with_no_epsilon_ignores_the_size_of_the_gradient():
    tx, grad = contrib.scale_by_muon(eps=0.0), torch.randn(4, 6)
    for size in (1e-30, 1e-20, 1e30):
        found = last_update(tx, grad * size)
        torch.testing.assert_close(found, last_update(tx, grad), rtol=0, atol=1e-4)


def test_prodigy_keeps_its_estimate_once_its_sums_overflow():
    tx, params = contrib.prodigy(), torch.zeros(2)
    state = tx.init(params)
    for step in range(60):
        params, state = fo.step(tx, params, (params - 500) * (1e33 if step > 50 else 1), state)
    assert state.numerator_weighted.isinf() and state.estim_lr.isfinite()
    assert params.isfinite().all()


def test_adafactors_offset_does_not_wrap_the_last_count():
    tx, grad = fo.scale_by_factored_rms(step_offset=-2), torch.ones(1)
    state = fo.tree.set(tx.init(grad), count=2**31 - 1, v=torch.full((1,), 4.0))
    assert tx.update(grad, state)[0].item() == pytest.approx(0.5)


# Losses that are not positive


@on_every_path
def test_a_negative_loss_can_stall(path):
    run = Run(path, contrib.reduce_on_plateau(factor=0.5, patience=2), tensors(w=0.0))
    sums = [run(tensors(w=1.0), value=torch.tensor(-1.0))["w"].item() for _ in range(5)]
    assert sums == [1, 2, 2.5, 3, 3.25]


@pytest.mark.parametrize(
    ("values", "scale"),
    [((-1, -1.05), 0.5), ((-1, -1.2), 1), ((1, 0.95), 0.5), ((0, 0), 0.5), ((0, -1e-9), 1)],
)
def test_a_gain_is_measured_against_the_magnitude(values, scale):
    tx, grad = contrib.reduce_on_plateau(0.5, 1, rtol=0.1), torch.ones(())
    state = tx.init(grad)
    for value in values:
        update, state = tx.update(grad, state, value=value)
    assert update == scale


@pytest.mark.parametrize(
    "search",
    [
        fo.scale_by_backtracking_linesearch(20, decrease_factor=0.5, rtol=0.1),
        fo.scale_by_zoom_linesearch(20, approx_dec_rtol=0.1),
    ],
    ids=["backtracking", "zoom"],
)
def test_a_search_is_as_lenient_with_a_negative_loss_as_with_a_positive_one(search):
    def step_from(start):
        def loss(p):
            return p**2 - 1 + start

        tx, p = fo.chain(fo.sgd(1.5), search), torch.ones(())
        return fo.step(tx, p, 2 * p, tx.init(p), value=loss(p), grad=2 * p, value_fn=loss)[0]

    assert step_from(-100.0) == step_from(100.0)
    assert step_from(0.0).abs() < 1


# Which step's rate


@on_every_path
@pytest.mark.parametrize("make", [contrib.schedule_free_sgd, contrib.schedule_free_adamw])
def test_an_iterate_is_weighed_by_its_own_rate(make, path):
    """z is -1 and then -3, with weights 1 and 4."""
    run = Run(path, make(fo.linear_schedule(1, 3, 2)), tensors(w=0.0))
    params = [run(tensors(w=1.0)) for _ in range(2)][-1]
    assert_values(contrib.schedule_free_eval_params(run.state, params), w=-2.6)


@pytest.mark.parametrize("make", [contrib.schedule_free_sgd, contrib.schedule_free_adamw])
def test_a_warm_up_weighs_as_an_injected_schedule_does(make):
    """The rates are 0, 1, 2 and 2, so z is 0, -1, -3 and -5."""
    injected = fo.inject_hyperparams(make)(fo.linear_schedule(0, 2, 2))
    for tx in (make(2.0, warmup_steps=2), injected):
        run = Run("step", tx, tensors(w=0.0))
        params = [run(tensors(w=1.0)) for _ in range(4)][-1]
        assert_values(contrib.schedule_free_eval_params(run.state, params), rtol=1e-5, w=-33 / 9)


# A rate that cannot start

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
PRODIGY, CARRY = contrib.prodigy(), fo.compensate_rounding()


def dog(*args):
    return fo.chain(fo.scale_by_distance_over_gradients(*args), fo.scale(-1.0))


@HALVES
@pytest.mark.parametrize(
    "tx",
    [fo.chain(PRODIGY, CARRY), fo.chain(dog(), CARRY), contrib.prodigy(estim_lr0=8e-3), dog(8e-3)],
    ids=["prodigy", "dog", "prodigy_from_afar", "dog_from_afar"],
)
def test_a_rate_starts_on_small_weights(tx, dtype):
    params = (0.03 * torch.randn(64)).to(dtype)
    state = tx.init(params)
    for _ in range(400):
        params, state = fo.step(tx, params, params - 0.5, state)
    assert (params - 0.5).abs().mean() < 0.05


# A result that its slot cannot hold


class Kept(NamedTuple):
    kept: Any


@dataclass(frozen=True)
class Keep(fo.Rule):
    dtype: torch.dtype
    formula: Any
    State = Kept

    def slot_dtype(self, name):
        return self.dtype

    def update_leaf(self, grad, param, shared, kept):
        return grad, self.formula(grad, kept)


class KeepFromTheStart(Keep):
    elementwise = False

    def slot_dtype(self, name):
        return None

    def init_slot(self, name, param):
        return torch.zeros_like(param, dtype=self.dtype)


def tenth(grad, kept):
    return 0.1 * grad


@on_every_path
@pytest.mark.parametrize(
    "rule",
    [
        Keep(torch.int8, tenth),
        KeepFromTheStart(torch.bool, tenth),
        Keep(torch.float32, lambda grad, kept: torch.complex(grad, grad)),
    ],
    ids=["int8", "bool", "complex"],
)
def test_a_result_is_not_cut_down_to_its_slot(rule, path):
    run = Run(path, fo.chain(fo.adam(0.1), rule), tensors(w=[1.0]))
    with pytest.raises(Exception, match="the slot `kept`.*would drop the") as caught:
        run(tensors(w=[1.0]))
    assert path == "compile" or caught.type is TypeError
    assert run.params["w"] == 1
    assert fo.tree.get(run.state, "count") == 0 == fo.tree.get(run.state, "mu")["w"]


@on_every_path
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda g, kept: g.sign(), [1, -1]),
        (lambda g, kept: torch.full_like(g, 2.0).copysign(g) + g.sign() ** 2, [3, -1]),
        (lambda g, kept: (kept + torch.round(10 * g)).clamp(-5.0, 127), [6, -5]),
        (lambda g, kept: torch.where(g > 0, 1.0 - kept.float(), -2 * g.floor()), [0, 2]),
    ],
)
def test_a_rounded_float_is_stored_in_an_integer_slot(formula, expected, path):
    run = Run(path, Keep(torch.int8, formula), tensors(w=[0.0, 0.0]))
    for _ in range(2):
        run(tensors(w=[0.3, -0.3]))
    assert run.state.kept["w"].tolist() == expected


@pytest.mark.parametrize(
    "formula",
    [
        lambda g, kept: g.sign() / 2,
        lambda g, kept: g.round(decimals=1),
        lambda g, kept: g.round().clamp(max=0.5),
        lambda g, kept: 0.9 * kept + g.sign(),
    ],
)
def test_one_that_is_no_longer_whole_is_not(formula):
    with pytest.raises(TypeError, match="would drop the fraction"):
        last_update(Keep(torch.int8, formula), torch.ones(2))


@on_every_path
def test_an_integer_result_is_stored(path):
    run = Run(path, Keep(torch.int8, lambda g, kept: kept + 2 * (g > 0)), tensors(w=[0.0, 0.0]))
    for _ in range(2):
        run(tensors(w=[1.0, -1.0]))
    assert (run.state.kept["w"].tolist(), run.state.kept["w"].dtype) == ([4, 0], torch.int8)


@pytest.mark.parametrize(
    "tx",
    [
        fo.trace(0.5, accumulator_dtype=torch.float32),
        fo.scale_by_novograd(mu_dtype=torch.bfloat16),
        contrib.scale_by_muon(mu_dtype=torch.float32),
        contrib.schedule_free_sgd(state_dtype=torch.float32),
    ],
    ids=repr,
)
def test_a_real_accumulator_is_refused_for_a_complex_leaf(tx):
    with pytest.raises(TypeError, match="complex64"):
        last_update(tx, torch.full((2, 2), 1j))


def test_set_does_not_cut_a_tensor_down():
    state = fo.inject_hyperparams(fo.sgd)(0.1).init(torch.ones(1))
    for name, value in [("count", 2.5), ("count", 2**40), ("count", math.nan)]:
        with pytest.raises(TypeError, match=f"`{name}` is torch.int32"):
            fo.tree.set(state, **{name: torch.tensor(value)})
    with pytest.raises(TypeError, match="`learning_rate`"):
        fo.tree.set(state, learning_rate=torch.tensor(1j))
    assert fo.tree.set(state, count=torch.tensor(3.0)).count == 3


def test_an_integer_tensor_does_not_round_an_injected_schedule():
    tx, grad = fo.inject_hyperparams(fo.sgd)(fo.constant_schedule(0.5)), torch.ones(())
    state = tx.init(grad)
    state.hyperparams["learning_rate"] = torch.tensor(1)
    assert tx.update(grad, state)[0] == -0.5


@pytest.mark.full
def test_inductor_weighs_a_huge_gradient_before_it_squares_it():
    tx, params = fo.adam(0.1), [torch.zeros(1)]
    step = torch.compile(lambda *args: fo.step(tx, *args), fullgraph=True)
    (w,), state = step(params, [torch.tensor([1e20])], tx.init(params))
    assert (w.item(), state[0].nu[0].item()) == pytest.approx((-0.1, 1e37), rel=1e-4)

"""Schedules give optax's values, on ints and on tensors, and stay finite at their edges."""

import math
import pickle

import jax
import numpy as np
import optax
import pytest
import torch

import funcopt as fo
from tests.support.paths import Run, on_every_path, tensors

CYCLE = {"init_value": 0.1, "peak_value": 1.0, "warmup_steps": 3, "decay_steps": 10}
SCALES = {12: 0.25, 4: 3.0, 20: 0.0}
SCHEDULES = [
    ("constant_schedule", 0.3),
    ("linear_schedule", 1.0, 0.1, 10, 3),
    ("linear_schedule", 1.0, 0.1, 0),
    ("polynomial_schedule", 1.0, 0.1, 2.5, 10, 3),
    ("cosine_decay_schedule", 0.5, 17, 0.1, 1.5),
    ("exponential_decay", 1.0, 7, 0.5),
    ("exponential_decay", 1.0, 7, 0.5, 3, True, 0.2),
    ("exponential_decay", 1.0, 3, 2.0, 0, False, 9.0),
    ("exponential_decay", 1.0, 0, 0.5),
    ("piecewise_constant_schedule", 0.5),
    ("piecewise_constant_schedule", 0.5, SCALES),
    ("piecewise_constant_schedule", 0.5, {0: 0.5, 7.5: 0.5}),
    ("piecewise_interpolate_schedule", "linear", 0.5, SCALES),
    ("piecewise_interpolate_schedule", "cosine", 0.5, {0: 2.0, **SCALES}),
    ("linear_onecycle_schedule", 25, 0.5),
    ("linear_onecycle_schedule", 20, 0.5, 0.1, 0.5, 10.0, 100.0),
    ("cosine_onecycle_schedule", 25, 0.5),
    ("cosine_onecycle_schedule", 20, 0.5, 0.0, 10.0, 100.0),
    ("warmup_constant_schedule", 0.1, 1.0, 5),
    ("warmup_cosine_decay_schedule", 0.1, 1.0, 5, 20, 0.2, 2.0),
    ("warmup_cosine_decay_schedule", 0.1, 1.0, 0, 20),
    ("warmup_exponential_decay_schedule", 0.1, 1.0, 5, 4, 0.5, 2, True, 0.05),
    ("sgdr_schedule", [CYCLE, {**CYCLE, "peak_value": 0.5, "end_value": 0.2}]),
]


@pytest.mark.parametrize("call", SCHEDULES, ids=lambda call: call[0])
def test_values_are_optax_s(call):
    ours, theirs = [getattr(lib, call[0])(*call[1:]) for lib in (fo, optax)]
    steps = [*range(30), 10**6]
    with jax.enable_x64(True):
        wanted = np.asarray(jax.vmap(theirs)(jax.numpy.array(steps)))
    numbers = [pickle.loads(pickle.dumps(ours))(step) for step in steps]
    assert all(type(number) is float for number in numbers)
    for values in (numbers, torch.vmap(ours)(torch.tensor(steps, dtype=torch.int32))):
        np.testing.assert_allclose(values, wanted, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
@pytest.mark.parametrize("make", [fo.linear_onecycle_schedule, fo.cosine_onecycle_schedule])
def test_a_very_short_cycle_keeps_its_bounds(make, steps):
    values = [make(steps, 1.0)(t) for t in range(steps + 2)]
    assert all(0 < value <= 1 for value in values)
    assert values[-1] == pytest.approx(1 / 25 / 1e4)


def test_boundaries_that_meet_keep_the_peak():
    cycle = fo.linear_onecycle_schedule(10, 1.0, pct_final=1.0, div_factor=8.0)
    assert [cycle(t) for t in (3, 9, 10)] == pytest.approx([1.0, 0.25, 1 / 8e4])


def test_with_no_warm_up_a_schedule_starts_at_its_peak():
    assert fo.warmup_constant_schedule(0.0, 0.5, 0)(0) == 0.5
    assert fo.warmup_exponential_decay_schedule(0.0, 0.5, 0, 10, 0.1)(0) == 0.5


def cycle(peak, warmup, total):
    return {
        "init_value": 0.0,
        "peak_value": peak,
        "warmup_steps": warmup,
        "decay_steps": total,
        "end_value": 0.25,
    }


ONE, TWO, THREE = [fo.constant_schedule(value) for value in (1.0, 2.0, 3.0)]
NO_STEPS = [
    (fo.warmup_cosine_decay_schedule(0, 1, 2, 2), [0, 0.5, 0, 0]),
    (fo.warmup_cosine_decay_schedule(0, 1, 2, 2, 0.25, 0.5), [0, 0.5, 0.25, 0.25]),
    (fo.warmup_cosine_decay_schedule(0, 1, 0, 0, 0.25), [0.25]),
    (fo.warmup_cosine_decay_schedule(0, 1, 0, 2), [1, 0.5, 0]),
    (fo.warmup_constant_schedule(0, 1, 0), [1]),
    (fo.warmup_exponential_decay_schedule(0, 1, 0, 1, 0.5, end_value=0.3), [1, 0.5, 0.3]),
    (fo.sgdr_schedule([cycle(9, 0, 0), cycle(1, 2, 2)]), [0, 0.5, 0.25]),
    (fo.sgdr_schedule([cycle(1, 2, 2), cycle(9, 0, 0), cycle(2, 0, 1)]), [0, 0.5, 2, 0.25]),
    (fo.sgdr_schedule([cycle(1, 0, 1), cycle(9, 0, 0)]), [1, 0.25]),
    (fo.join_schedules([ONE, TWO, THREE], [0, 1]), [2, 3]),
    (fo.join_schedules([ONE, TWO, THREE], [1, 1]), [1, 3]),
    (fo.join_schedules([lambda t: t / 0, ONE], [0]), [1]),
    (fo.piecewise_constant_schedule(1, {0: 0.5}), [0.5]),
    (fo.piecewise_interpolate_schedule("linear", 1, {0: 2, 2: 2}), [2, 3, 4]),
    (fo.piecewise_interpolate_schedule("cosine", 1, {}), [1]),
    (fo.cosine_onecycle_schedule(2, 1, 0, 2, 2), [1, 0.625, 0.25]),
    (fo.cosine_onecycle_schedule(2, 1, 1, 2, 2), [0.5, 0.75, 0.25]),
    (fo.linear_onecycle_schedule(2, 1, 0, 0, 2, 2), [0.5, 0.375, 0.25]),
    (fo.linear_onecycle_schedule(2, 1, 0, 1, 2, 2), [1, 0.75, 0.25]),
    (fo.linear_onecycle_schedule(2, 1, 1, 1, 2, 2), [0.5, 0.75, 0.25]),
    # `transition_steps=0` turns a transition off, as optax documents.
    (fo.linear_schedule(1, 0, 0), [1]),
    (fo.polynomial_schedule(1, 0, 0.5, 0, 2), [1]),
    (fo.exponential_decay(1, 0, 0.5, staircase=True), [1]),
    (fo.warmup_exponential_decay_schedule(0, 1, 2, 0, 0.5), [0, 0.5, 1]),
]


@pytest.mark.parametrize(("schedule", "values"), NO_STEPS, ids=lambda x: repr(x)[:24])
def test_a_phase_of_no_steps_is_passed_over(schedule, values):
    """The last value then holds, up to the last count."""
    steps, wanted = [*range(len(values) + 1), 2**31 - 1], [*values, *values[-1:] * 2]
    assert [schedule(step) for step in steps] == pytest.approx(wanted)
    assert schedule(torch.tensor(steps, dtype=torch.int32)).tolist() == pytest.approx(wanted)


@on_every_path
def test_a_decay_of_no_steps_ends_a_run(path):
    run = Run(path, fo.sgd(fo.warmup_cosine_decay_schedule(0, 1, 2, 2, 0.25)), tensors(w=0.0))
    assert [run(tensors(w=-1.0))["w"].item() for _ in range(4)] == [0, 0.5, 0.75, 1]


def test_a_stair_falls_on_its_step():
    for steps in range(1, 200):
        stairs = fo.exponential_decay(1.0, steps, 0.5, staircase=True)
        assert stairs(torch.tensor([steps - 1, steps, 3 * steps])).tolist() == [1, 0.5, 0.125]


def test_values_may_be_tensors_with_derivatives():
    def total(x):
        schedules = [
            fo.exponential_decay(x, 3, x, end_value=x / 9),
            fo.piecewise_interpolate_schedule("cosine", x, {4: x}),
            fo.linear_onecycle_schedule(10, x, div_factor=9 * x),
        ]
        return sum(schedule(torch.arange(12)).sum() for schedule in schedules)

    assert torch.autograd.gradcheck(total, torch.tensor(0.4, dtype=float, requires_grad=True))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("decay_rate", lambda: fo.exponential_decay(1.0, 10, 0.0)),
        ("transition_steps", lambda: fo.cosine_onecycle_schedule(0, 1.0)),
        ("pct_start", lambda: fo.cosine_onecycle_schedule(10, 1.0, 30)),
        ("pct_final", lambda: fo.linear_onecycle_schedule(10, 1.0, 0.9)),
        ("boundaries_and_scales", lambda: fo.piecewise_constant_schedule(1.0, {3: -1.0})),
        ("boundaries_and_scales", lambda: fo.piecewise_constant_schedule(1.0, {"3": 0.1})),
        ("boundaries_and_scales", lambda: fo.piecewise_constant_schedule(1.0, [3, 5])),
        ("init_value", lambda: fo.piecewise_constant_schedule(math.nan)),
        ("interpolate_type", lambda: fo.piecewise_interpolate_schedule("cubic", 1.0)),
        ("cosine_kwargs", lambda: fo.sgdr_schedule(CYCLE)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call()

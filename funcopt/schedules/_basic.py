"""Constant, polynomial and cosine schedules, with warm-up, and joins of any."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.checks import NonNegative, NonNegativeInt, PositiveInt, Real, Scalar
from funcopt._core.recipes import factory, frozen
from funcopt.schedules._base import Schedule, value_at


@frozen
class Constant(Schedule):
    value: Scalar

    def at(self, steps: Tensor) -> Tensor:
        return torch.zeros_like(steps) + self.value


@factory
def constant_schedule(value: Real) -> Schedule:
    """The same value at every step.

    >>> fo.constant_schedule(0.1)(7)
    0.1
    """
    return Constant(value)


def _power(base: Tensor, exponent: Scalar) -> Tensor:
    return base if not isinstance(exponent, Tensor) and exponent == 1 else base**exponent


@frozen
class Polynomial(Schedule):
    start: Scalar
    end: Scalar
    power: Scalar
    steps: int
    begin: int

    def at(self, steps: Tensor) -> Tensor:
        length = max(self.steps, 1)
        # 1 - t/T can round below zero once compiled, where a fractional power of it is NaN.
        left = (length - (steps - self.begin).clamp(0, self.steps)) / length
        return _power(left, self.power) * (self.start - self.end) + self.end


@factory
def polynomial_schedule(
    init_value: Real,
    end_value: Real,
    power: NonNegative,
    transition_steps: NonNegativeInt,
    transition_begin: NonNegativeInt = 0,
) -> Schedule:
    """end + (init - end)·(1 - t/T)^power, for T steps from `transition_begin`; flat outside them.

    With `transition_steps=0` it stays at `init_value`.

    >>> fo.polynomial_schedule(1.0, 0.0, 2, 10)(5)
    0.25
    """
    return Polynomial(init_value, end_value, power, transition_steps, transition_begin)


@factory
def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`: `polynomial_schedule` with power 1.

    >>> [fo.linear_schedule(1.0, 0.0, 4)(t) for t in (0, 1, 4, 9)]
    [1.0, 0.75, 0.0, 0.0]
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@frozen
class Cosine(Schedule):
    start: Scalar
    end: Scalar
    steps: int
    exponent: Scalar

    def at(self, steps: Tensor) -> Tensor:
        left = (1 + torch.cos(steps.clamp_max(self.steps) * (math.pi / self.steps))) / 2
        return _power(left, self.exponent) * (self.start - self.end) + self.end


@factory
def cosine_decay_schedule(
    init_value: Real,
    decay_steps: PositiveInt,
    alpha: NonNegative = 0.0,
    exponent: NonNegative = 1.0,
) -> Schedule:
    """init·(α + (1 - α)·((1 + cos(πt/T))/2)^exponent), which stays at init·α after T steps.

    Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.

    >>> fo.cosine_decay_schedule(1.0, 10)(5)
    0.5
    """
    return Cosine(init_value, init_value * alpha, decay_steps, exponent)


@frozen
class Joined(Schedule):
    schedules: tuple[Any, ...]
    boundaries: tuple[int, ...]
    _as_written = ("schedules",)

    def parts(self) -> tuple[Any, ...]:
        return self.schedules

    def at(self, steps: Tensor) -> Tensor:
        value = value_at(self.schedules[0], steps)
        for boundary, schedule in zip(self.boundaries, self.schedules[1:]):
            later = value_at(schedule, (steps - boundary).clamp_min(0))
            value = torch.where(steps < boundary, value, later)
        return value


@factory
def join_schedules(schedules: Sequence[Any], boundaries: Sequence[int]) -> Schedule:
    """One schedule after another. Each counts its steps from the boundary at which it takes over.

    >>> both = fo.join_schedules([fo.constant_schedule(1.0), fo.linear_schedule(1.0, 0.0, 2)], [3])
    >>> [both(t) for t in range(6)]
    [1.0, 1.0, 1.0, 1.0, 0.5, 0.0]
    """
    steps = tuple([checks.integer("boundaries", b, at_least=0) for b in boundaries])
    if len(schedules) != len(steps) + 1 or list(steps) != sorted(steps):
        raise ValueError(
            f"`boundaries` is {list(steps)} for {len(schedules)} schedules. Pass one boundary "
            "fewer than there are schedules, in rising order."
        )
    return Joined(tuple([checks.function("schedules", s) for s in schedules]), steps)


def warmed_up(init_value: Scalar, peak_value: Scalar, warmup_steps: int, rest: Any) -> Schedule:
    """A linear warm-up, and then `rest`."""
    steps = checks.integer("warmup_steps", warmup_steps, at_least=0)
    peak = checks.number("peak_value", peak_value)
    return Joined((linear_schedule(init_value, peak, steps), rest), (steps,))


@factory
def warmup_constant_schedule(init_value: Scalar, peak_value: Real, warmup_steps: int) -> Schedule:
    """A straight line up to `peak_value`, which then stays. With no warm-up it starts there.

    >>> [fo.warmup_constant_schedule(0.0, 1.0, 2)(t) for t in range(4)]
    [0.0, 0.5, 1.0, 1.0]
    """
    return warmed_up(init_value, peak_value, warmup_steps, Constant(peak_value))


@factory
def warmup_cosine_decay_schedule(
    init_value: Scalar,
    peak_value: Real,
    warmup_steps: NonNegativeInt,
    decay_steps: Annotated[int, checks.integer],
    end_value: Real = 0.0,
    exponent: NonNegative = 1.0,
) -> Schedule:
    """A straight line up to `peak_value`, then a cosine down to `end_value`.

    `decay_steps` is the length of the whole schedule, warm-up included. If the warm-up fills it,
    the value drops to `end_value` at its end.

    >>> [fo.warmup_cosine_decay_schedule(0.0, 1.0, 2, 6)(t) for t in (0, 1, 2, 4, 6)]
    [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    if decay_steps < warmup_steps:
        raise ValueError(
            f"`decay_steps` is {decay_steps}, less than the {warmup_steps} `warmup_steps`. "
            "It counts the warm-up too: pass the total number of steps."
        )
    decay = (
        Cosine(peak_value, end_value, decay_steps - warmup_steps, exponent)
        if decay_steps > warmup_steps
        else Constant(end_value)
    )
    return warmed_up(init_value, peak_value, warmup_steps, decay)


@factory
def warmup_stable_decay_schedule(
    peak_value: Real,
    warmup_steps: int,
    stable_steps: NonNegativeInt,
    decay_steps: NonNegativeInt,
    end_value: Real = 0.0,
) -> Schedule:
    """A straight line from 0 up to `peak_value`, a flat stretch, and a line down to `end_value`.

    Each count is the length of its own phase, and may be 0. Hu and others, "MiniCPM: Unveiling the
    Potential of Small Language Models with Scalable Training Strategies", 2024.

    >>> [fo.warmup_stable_decay_schedule(1.0, 2, 1, 2)(t) for t in range(7)]
    [0.0, 0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    decay = (
        linear_schedule(peak_value, end_value, decay_steps) if decay_steps else Constant(end_value)
    )
    return warmed_up(
        0.0, peak_value, warmup_steps, Joined((Constant(peak_value), decay), (stable_steps,))
    )


@factory
def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> Schedule:
    """Warm restarts: a `warmup_cosine_decay_schedule` for each dict of its arguments, in turn.

    Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.

    >>> cycle = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 0, "decay_steps": 2}
    >>> [fo.sgdr_schedule([cycle, cycle])(t) for t in range(5)]
    [1.0, 0.5, 1.0, 0.5, 0.0]
    """
    cycles = list(cosine_kwargs)
    if not cycles or not all(isinstance(cycle, Mapping) for cycle in cycles):
        raise TypeError(
            f"`cosine_kwargs` is {cosine_kwargs!r}. Pass a list with a dict of "
            "warmup_cosine_decay_schedule's arguments for each cycle."
        )
    parts = [warmup_cosine_decay_schedule(**cycle) for cycle in cycles]
    ends = itertools.accumulate(cycle["decay_steps"] for cycle in cycles[:-1])
    return join_schedules(parts, list(ends))

"""Exponential decay, with and without a warm-up."""

import torch
from torch import Tensor

from funcopt._base.checks import Flag, NonNegativeInt, Positive, Real, Scalar
from funcopt._core.recipes import factory, frozen
from funcopt.schedules._base import Schedule
from funcopt.schedules._basic import Constant, warmed_up


@frozen
class Exponential(Schedule):
    start: Scalar
    steps: int
    rate: Scalar
    begin: int
    staircase: bool
    end: Scalar | None

    def at(self, steps: Tensor) -> Tensor:
        elapsed = (steps - self.begin).clamp_min(0)
        # Half a step keeps a compiler's multiplication by 1/steps from missing a stair.
        periods = ((elapsed + 0.5) / self.steps).floor() if self.staircase else elapsed / self.steps
        value = self.rate**periods * self.start
        if self.end is None:
            return value
        if isinstance(self.rate, Tensor):
            return torch.where(self.rate < 1, value.clamp_min(self.end), value.clamp_max(self.end))
        return value.clamp_min(self.end) if self.rate < 1 else value.clamp_max(self.end)


@factory
def exponential_decay(
    init_value: Real,
    transition_steps: NonNegativeInt,
    decay_rate: Positive,
    transition_begin: NonNegativeInt = 0,
    staircase: Flag = False,
    end_value: Real | None = None,
) -> Schedule:
    """init·decay_rate^(t/T), where t counts from `transition_begin` and T is `transition_steps`.

    `staircase` rounds t/T down. `end_value` is a floor, or a ceiling if `decay_rate` is 1 or more.
    With `transition_steps=0` it stays at `init_value`.

    >>> [fo.exponential_decay(1.0, 2, 0.25, end_value=0.2)(t) for t in range(4)]
    [1.0, 0.5, 0.25, 0.2]
    """
    decay = Exponential(
        init_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return decay if decay.steps else Constant(decay.start)


@factory
def warmup_exponential_decay_schedule(
    init_value: Scalar,
    peak_value: Real,
    warmup_steps: int,
    transition_steps: int,
    decay_rate: Scalar,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Scalar | None = None,
) -> Schedule:
    """A straight line up to `peak_value`, then `exponential_decay`, which counts from there.

    With `transition_steps=0` there is no decay, and it stays at the peak.

    >>> [fo.warmup_exponential_decay_schedule(0.0, 1.0, 2, 1, 0.5)(t) for t in range(5)]
    [0.0, 0.5, 1.0, 0.5, 0.25]
    """
    decay = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return warmed_up(init_value, peak_value, warmup_steps, decay)

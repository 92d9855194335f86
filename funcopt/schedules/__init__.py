"""Schedules: functions from a step count, which starts at 0, to a hyperparameter's value."""

from collections.abc import Callable
from typing import Any, TypeAlias

from funcopt._base.checks import Scalar
from funcopt._core import recipes as _recipes
from funcopt.schedules._basic import (
    constant_schedule,
    cosine_decay_schedule,
    join_schedules,
    linear_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_stable_decay_schedule,
)
from funcopt.schedules._exponential import exponential_decay, warmup_exponential_decay_schedule
from funcopt.schedules._piecewise import (
    cosine_onecycle_schedule,
    linear_onecycle_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
)

Schedule: TypeAlias = Callable[[Any], Scalar]
"""Any function from the step count to a number or a 0-d tensor."""

__all__ = [
    "Schedule",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "join_schedules",
    "linear_onecycle_schedule",
    "linear_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "sgdr_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
]


_recipes.publish(globals())

"""Schedules: functions from a step count, which starts at 0, to a hyperparameter's value."""

import typing as _typing
from collections import abc as _abc

from funcopt._base.checks import Scalar as _Scalar
from funcopt._core import recipes as _recipes
from funcopt.schedules._basic import (
    constant_schedule as constant_schedule,
    cosine_decay_schedule as cosine_decay_schedule,
    join_schedules as join_schedules,
    linear_schedule as linear_schedule,
    polynomial_schedule as polynomial_schedule,
    sgdr_schedule as sgdr_schedule,
    warmup_constant_schedule as warmup_constant_schedule,
    warmup_cosine_decay_schedule as warmup_cosine_decay_schedule,
    warmup_stable_decay_schedule as warmup_stable_decay_schedule,
)
from funcopt.schedules._exponential import (
    exponential_decay as exponential_decay,
    warmup_exponential_decay_schedule as warmup_exponential_decay_schedule,
)
from funcopt.schedules._piecewise import (
    cosine_onecycle_schedule as cosine_onecycle_schedule,
    linear_onecycle_schedule as linear_onecycle_schedule,
    piecewise_constant_schedule as piecewise_constant_schedule,
    piecewise_interpolate_schedule as piecewise_interpolate_schedule,
)

Schedule: _typing.TypeAlias = _abc.Callable[[_typing.Any], _Scalar]
"""Any function from the step count to a number or a 0-d tensor."""


_recipes.publish(globals())

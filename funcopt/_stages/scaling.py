"""Multiplying updates by a constant, a schedule or the learning rate."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Flag, Scalar, ScalarOrSchedule
from funcopt._base.pytrees import Params, Updates
from funcopt._core import (
    EmptyState,
    Field,
    GradientTransformation,
    Properties,
    Stage,
    describe,
    identity,
)
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import APPLIES_RATE
from funcopt.schedules._base import ReadsSchedules, value_at


@frozen
class Scale(Stage):
    factor: Scalar
    State = EmptyState

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        if isinstance(self.factor, Tensor):  # which may change, and is never read
            return Properties(linear=True, skips_none=True, per_leaf=True)
        return Properties(
            keeps_bound=abs(self.factor) <= 1,
            keeps_updates=self.factor in (0, 1),
            linear=True,
            skips_none=True,
            per_leaf=True,
        )

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        return _scaled("step_size", self.factor, updates), state


def _scaled(name: str, factor: Scalar, updates: Updates) -> Updates:
    if isinstance(factor, Tensor) and factor.ndim:
        leaves, spec = pytrees.flatten(updates)
        for index, x in enumerate(leaves):
            sizes = [] if x is None else zip(factor.shape[::-1], [*x.shape[::-1], None])
            if any([m is None or n not in (1, m) for n, m in sizes]):
                raise ValueError(
                    f"`{name}` has shape {tuple(factor.shape)}, which does not broadcast to "
                    f"{pytrees.leaf_name('updates', spec, index)}, of shape {tuple(x.shape)}. Give "
                    "leaves their own with `partition`, or try several values with torch.func.vmap."
                )
    return tree.scale(factor, updates)


@factory
def scale(step_size: Annotated[Scalar, checks.factors]) -> GradientTransformation:
    """Multiply the updates by a constant: a number, or an array that broadcasts to each leaf.

    >>> fo.scale(-2.0).update([torch.ones(1)], fo.EmptyState())[0]
    [tensor([-2.])]
    """
    return Scale(step_size)


@describe(schedule_count="counter", learning_rate=Field("record", raw=False))
class ScaleByScheduleState(NamedTuple):
    """The steps taken, and the rate last used (before any step, the first rate)."""

    schedule_count: Tensor
    learning_rate: Tensor

    @property
    def count(self) -> Tensor:  # type: ignore[override]
        """optax's name for `schedule_count`."""
        return self.schedule_count


@frozen
class ScaleByRate(ReadsSchedules, Stage):
    rate: ScalarOrSchedule
    downhill: bool
    State = ScaleByScheduleState
    properties = replace(APPLIES_RATE, skips_none=True, per_leaf=True)

    def init(self, params: Params) -> Any:
        leaves = pytrees.leaves(params)
        count = numerics.zero_count(numerics.device_of(leaves))
        rate = value_at(self.rate, count, any_shape=True)
        return self.State(count, _record(rate, numerics.record_dtype(leaves), count))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        count = state.schedule_count
        rate = value_at(self.rate, count, any_shape=True)
        record = _record(rate, state.learning_rate.dtype, count)
        updates = _scaled("learning_rate", -rate if self.downhill else rate, updates)
        return updates, self.State(numerics.safe_increment(count), record)


def _record(rate: Scalar, dtype: Any, count: Tensor) -> Tensor:
    rate = rate.detach() if isinstance(rate, Tensor) else rate
    return numerics.as_scalar(rate, dtype, count.device)


@factory
def scale_by_learning_rate(
    learning_rate: ScalarOrSchedule | None = None, *, flip_sign: Flag = True
) -> GradientTransformation:
    """Multiply the updates by minus the learning rate, so that adding them goes downhill.

    Args:
        learning_rate: A number, an array that broadcasts to each leaf, or a schedule, which gets 0
            on the first step. None leaves the updates as they are.
        flip_sign: False leaves out the minus sign.

    >>> tx = fo.scale_by_learning_rate(lambda count: count + 1)
    >>> grads = [torch.ones(1)]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([-1.])]
    """
    if learning_rate is None:
        return identity()
    return ScaleByRate(checks.rates("learning_rate", learning_rate), flip_sign)


def descend(learning_rate: ScalarOrSchedule) -> GradientTransformation:
    """The last stage of an optimizer whose rate is required: without one it would go uphill."""
    return scale_by_learning_rate(checks.rates("learning_rate", learning_rate))


@factory
def scale_by_schedule(step_size_fn: Annotated[Any, checks.function]) -> GradientTransformation:
    """Multiply the updates by a schedule's value, with no change of sign.

    >>> tx = fo.scale_by_schedule(fo.constant_schedule(0.5))
    >>> tx.update([torch.ones(1)], tx.init([torch.ones(1)]))[0]
    [tensor([0.5000])]
    """
    return ScaleByRate(step_size_fn, False)

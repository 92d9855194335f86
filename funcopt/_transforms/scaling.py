"""Multiplying updates by a constant, a schedule or the learning rate."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _numerics, _trees
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import Identity
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen
from funcopt._descriptions import describe
from funcopt._properties import APPLIES_RATE, CONTRACTS, PASSES, RESHAPES, UNSTATED, Properties
from funcopt._rule import once_per_kind
from funcopt._trees import Tree
from funcopt.schedules._base import is_user_code, value_at


def scaled(updates: Tree, factor: Scalar) -> Tree:
    leaves, spec = _trees.flatten(updates)
    beside = once_per_kind(factor)
    products = _leafwise.map_rows(lambda u: (u * beside(u),), 1, leaves)[0]
    return _trees.unflatten(spec, products)


_REACH = 2.0**100


def in_range(factor: Tensor) -> list[Tensor]:
    """Factors whose product is `factor`, and which float32 can hold.

    A ratio of norms may be out of its range where the scaled update is not. The first is a power
    of two, so it changes no digit. It is left out if it is 1 and that can be seen at no cost.
    """
    size = factor.detach().abs()
    if _leafwise.tracer() is None and _leafwise.read((size.log2().abs() < 100).all()):
        return [factor]
    shift = torch.ones_like(size).masked_fill(size > _REACH, _REACH)
    shift = shift.masked_fill((size < 1 / _REACH) & (size > 0), 1 / _REACH)
    return [shift, factor / shift]


def scaled_by_ratio(updates: Tree, factor: Tensor) -> Tree:
    for part in in_range(factor):
        updates = scaled(updates, part)
    return updates


@frozen
class Scale(BaseStage):
    factor: Scalar
    _minds_none = False

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        if isinstance(self.factor, Tensor):  # which may change, and is never read
            return UNSTATED
        return PASSES if self.factor in (0, 1) else CONTRACTS if abs(self.factor) <= 1 else RESHAPES

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return scaled(updates, self.factor), state


@factory
def scale(step_size: Scalar) -> GradientTransformation:
    """Multiply the updates by a constant.

    >>> fo.scale(-2.0).update([torch.ones(1)], fo.EmptyState())[0]
    [tensor([-2.])]
    """
    return Scale(_checks.number("step_size", step_size))


@describe(schedule_count="counter", learning_rate="record")
class ScaleByScheduleState(NamedTuple):
    """The steps taken, and the rate last used (before any step, the first rate)."""

    schedule_count: Tensor
    learning_rate: Tensor


@frozen
class ScaleByRate(BaseStage):
    rate: ScalarOrSchedule
    downhill: bool
    State = ScaleByScheduleState
    properties = APPLIES_RATE
    _minds_none = False

    @property
    def _calls_user_code(self) -> bool:
        return is_user_code(self.rate)

    def _init(self, params: Tree) -> Tree:
        leaves = _trees.leaves(params)
        count = _numerics.zero_count(_numerics.device_of(leaves))
        rate = value_at(self.rate, count)
        return self.State(count, _record(rate, _numerics.record_dtype(leaves), count))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        count = state.schedule_count
        rate = value_at(self.rate, count)
        record = _record(rate, state.learning_rate.dtype, count)
        updates = scaled(updates, -rate if self.downhill else rate)
        return updates, self.State(_numerics.safe_increment(count), record)


def _record(rate: Scalar, dtype: Any, count: Tensor) -> Tensor:
    rate = rate.detach() if isinstance(rate, Tensor) else rate
    return _numerics.as_scalar(rate, dtype, count.device)


@factory
def scale_by_learning_rate(
    learning_rate: ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """Multiply the updates by minus the learning rate, so that adding them goes downhill.

    Args:
        learning_rate: A number, a 0-d tensor, or a schedule, which gets 0 on the first step. None
            leaves the updates as they are.
        flip_sign: False leaves out the minus sign.

    >>> tx = fo.scale_by_learning_rate(lambda count: count + 1)
    >>> grads = [torch.ones(1)]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([-1.])]
    """
    downhill = _checks.flag("flip_sign", flip_sign)
    if learning_rate is None:
        return Identity()
    return ScaleByRate(_checks.rate("learning_rate", learning_rate), downhill)


def descend(learning_rate: ScalarOrSchedule) -> GradientTransformation:
    """The last stage of an optimizer whose rate is required: without one it would go uphill."""
    return scale_by_learning_rate(_checks.rate("learning_rate", learning_rate))


@factory
def scale_by_schedule(step_size_fn: Any) -> GradientTransformation:
    """Multiply the updates by a schedule's value, with no change of sign.

    >>> tx = fo.scale_by_schedule(fo.constant_schedule(0.5))
    >>> tx.update([torch.ones(1)], tx.init([torch.ones(1)]))[0]
    [tensor([0.5000])]
    """
    return ScaleByRate(_checks.function("step_size_fn", step_size_fn), False)

"""Shrinking the updates when a loss stops falling."""

import math
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics
from funcopt._base.checks import Decay, Fraction, NonNegative, NonNegativeInt, PositiveInt, Scalar
from funcopt._base.pytrees import Params, Updates
from funcopt._core import GradientTransformation, Stage, describe, replicas
from funcopt._core.recipes import factory, frozen
from funcopt._distributed.groups import LEFT_OUT, checked_group
from funcopt._stages.common import RESHAPES, loss_value, new_scalars


@describe(
    scale="shared",
    best_value="shared",
    plateau_count="counter",
    cooldown_count="counter",
    count="counter",
    avg_value="shared",
)
class ReduceLROnPlateauState(NamedTuple):
    """The factor in force, the best mean, the waits, and the mean that is being gathered."""

    scale: Tensor
    best_value: Tensor
    plateau_count: Tensor
    cooldown_count: Tensor
    count: Tensor  # type: ignore[assignment]
    avg_value: Tensor


@frozen
class Plateau(Stage):
    factor: Scalar
    patience: int
    rtol: Scalar
    atol: Scalar
    cooldown: int
    size: int
    min_scale: Scalar
    group: Any
    State = ReduceLROnPlateauState
    properties = RESHAPES

    def init(self, params: Params) -> Any:
        count, scale, best, mean = new_scalars(params, 1.0, math.inf, 0.0)
        return self.State(scale, best, count.clone(), count.clone(), count, mean)

    def update(
        self, updates: Updates, state: Any, params: Params, *, value: Any = None
    ) -> tuple[Updates, Any]:
        if value is None:
            raise TypeError(f"{self!r} needs the loss to watch. Pass value=loss to the step.")
        value = loss_value(value, state.avg_value).detach()
        value = replicas.mean_loss(self, value, updates if params is None else params)
        count = state.count + 1
        mean = (state.count * state.avg_value + value) / count
        full = count >= self.size
        best = state.best_value  # it starts at infinity, where best - rtol·|best| is NaN
        target = torch.where(best < 0, (1 + self.rtol) * best, (1 - self.rtol) * best)
        improved = full & (mean < target - self.atol)
        cooling = full & (state.cooldown_count > 0)
        waited = (state.plateau_count + full).masked_fill(improved | cooling, 0)
        reduce = waited >= self.patience
        scale = torch.where(reduce, state.scale * self.factor, state.scale)
        scale = numerics.cast(scale.clamp_min(self.min_scale), state.scale.dtype)
        cooldown = torch.where(cooling, state.cooldown_count - 1, state.cooldown_count)
        return tree.scale(scale, updates), self.State(
            scale,
            torch.where(improved, mean, best),
            waited.masked_fill(reduce, 0),
            cooldown.masked_fill(reduce, self.cooldown),
            count.masked_fill(full, 0),
            mean.masked_fill(full, 0),
        )


@factory
def reduce_on_plateau(
    factor: Annotated[Scalar, checks.within(above=0, below=1)] = 0.1,
    patience: PositiveInt = 10,
    rtol: Decay = 1e-4,
    atol: NonNegative = 0.0,
    cooldown: NonNegativeInt = 0,
    accumulation_size: PositiveInt = 1,
    min_scale: Fraction = 0.0,
    *,
    group: Annotated[Any, checked_group] = LEFT_OUT,
) -> GradientTransformation:
    """Scale the updates by a number that begins at 1 and shrinks whenever the loss stalls.

    Chain it after an optimizer, and pass `value=loss` at every step. A mean counts as better if
    it is below best - rtol·|best| - atol.

    Args:
        factor: What the scale is multiplied by, between 0 and 1.
        patience: How many means in a row must fail to be better.
        rtol: The relative gain that counts.
        atol: The absolute gain that counts.
        cooldown: How many means to pass over after the scale shrinks.
        accumulation_size: How many values make one mean.
        min_scale: The scale goes no lower.
        group: As for `scale_by_polyak`.

    >>> tx, grads = fo.contrib.reduce_on_plateau(factor=0.5, patience=1), [torch.ones(1)]
    >>> _, state = tx.update(grads, tx.init(grads), value=3.0)
    >>> tx.update(grads, state, value=3.0)[0]
    [tensor([0.5000])]
    """
    return Plateau(factor, patience, rtol, atol, cooldown, accumulation_size, min_scale, group)

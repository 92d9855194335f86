"""Weight decay."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import Flag, Rate
from funcopt._core import GradientTransformation, describe, masked
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import CONTRACTS, RESHAPES, PerElement
from funcopt.schedules._base import ReadsSchedules, value_at


@describe(count="counter")
class WeightDecaySchedule(NamedTuple):
    """The state of a weight decay that follows a schedule."""

    count: Tensor  # type: ignore[assignment]


@frozen
class Decay(PerElement):
    weight_decay: Any
    needs_params = True
    properties = CONTRACTS

    def shared(self, count: Any) -> Any:
        return self.weight_decay

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        if not isinstance(shared, Tensor) and shared == 0:
            return grad
        return numerics.add_scaled(grad, shared, param)


@frozen
class ScheduledDecay(ReadsSchedules, Decay):
    State = WeightDecaySchedule

    def shared(self, count: Any) -> Any:
        return value_at(self.weight_decay, count - 1)


def _agreeing(param: Tensor, update: Tensor) -> Tensor:
    """`param`, or 0 where `update` has the other sign. A complex one, in each of its two parts."""
    if param.is_complex():
        return torch.complex(_agreeing(param.real, update.real), _agreeing(param.imag, update.imag))
    return param.masked_fill(update.sign() * param < 0, 0)  # update·param may underflow


class CautiousDecay(Decay):
    properties = RESHAPES  # it jumps where the update changes sign

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        return super().update_leaf(grad, _agreeing(param, grad), shared)


class ScheduledCautiousDecay(CautiousDecay, ScheduledDecay):
    pass


@factory
def add_decayed_weights(
    weight_decay: Rate = 0.0, mask: Any = None, *, cautious: Flag = False
) -> GradientTransformation:
    """Add `weight_decay` times each parameter to its update.

    Before an adaptive stage this is L2 regularisation; after it, decoupled decay as in AdamW.

    Args:
        weight_decay: A number, a 0-d tensor or a schedule.
        mask: The leaves to decay, as for `masked`. None decays all.
        cautious: Decay only the elements where update·parameter ≥ 0, so that the decay never works
            against the update. Chen and others, "Cautious Weight Decay", 2025.

    >>> fo.add_decayed_weights(0.1).update([torch.zeros(1)], fo.EmptyState(), [torch.ones(1)])[0]
    [tensor([0.1000])]
    """
    stage: Decay
    if cautious:
        stage = (
            ScheduledCautiousDecay(weight_decay)
            if callable(weight_decay)
            else CautiousDecay(weight_decay)
        )
    else:
        stage = ScheduledDecay(weight_decay) if callable(weight_decay) else Decay(weight_decay)
    return stage if mask is None else masked(stage, mask)

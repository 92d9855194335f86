"""A moving average of the updates."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _numerics
from funcopt._checks import Scalar
from funcopt._core import GradientTransformation, factory, frozen
from funcopt._descriptions import describe
from funcopt._rule import PerElement
from funcopt._transforms.moments import fraction


@describe(count="counter")
class EmaState(NamedTuple):
    """The steps taken, and the moving average before its bias correction."""

    count: Tensor  # type: ignore[assignment]
    ema: Any


@frozen
class Ema(PerElement):
    decay: Scalar
    debias: bool
    dtype: torch.dtype | None
    State = EmaState

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.dtype

    def shared(self, count: Any) -> Any:
        return 1 / _numerics.bias_correction(self.decay, count) if self.debias else None

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        average = _numerics.moving_average(slots[0], grad, self.decay)
        return average * shared if self.debias else average, average


@factory
def ema(
    decay: Scalar, debias: bool = True, accumulator_dtype: torch.dtype | None = None
) -> GradientTransformation:
    """An exponential moving average: e ← decay·e + (1 - decay)·g.

    The update is e / (1 - decayᵗ), or e without `debias`. To average parameters, pass them to
    `update` in place of gradients, or see `incremental_update`.

    >>> tx, grads = fo.ema(0.75, debias=False), [torch.ones(1)]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([0.2500])]
    """
    debias = _checks.flag("debias", debias)
    return Ema(
        _checks.decay("decay", decay) if debias else fraction("decay", decay),
        debias,
        _checks.dtype("accumulator_dtype", accumulator_dtype),
    )

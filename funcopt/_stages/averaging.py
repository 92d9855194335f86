"""A moving average of the updates."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.checks import Scalar
from funcopt._core import GradientTransformation, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import PerElement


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
        return 1 / numerics.bias_correction(self.decay, count) if self.debias else None

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, average: Tensor) -> Any:
        average = numerics.moving_average(average, grad, self.decay)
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
    debias = checks.flag("debias", debias)
    return Ema(
        checks.decay("decay", decay) if debias else checks.fraction("decay", decay),
        debias,
        checks.dtype("accumulator_dtype", accumulator_dtype),
    )

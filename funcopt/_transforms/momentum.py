"""Momentum."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _numerics
from funcopt._checks import Scalar
from funcopt._core import GradientTransformation, factory, frozen
from funcopt._rule import PerElement


class TraceState(NamedTuple):
    """The momentum of each leaf."""

    trace: Any


@frozen
class Trace(PerElement):
    decay: Scalar
    nesterov: bool
    dtype: torch.dtype | None
    State = TraceState

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.dtype

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        trace = _numerics.add_scaled(grad, self.decay, slots[0])
        return _numerics.add_scaled(grad, self.decay, trace) if self.nesterov else trace, trace


@factory
def trace(
    decay: Scalar, nesterov: bool = False, accumulator_dtype: torch.dtype | None = None
) -> GradientTransformation:
    """Momentum: t ← g + decay·t. The update is t, or g + decay·t with `nesterov`.

    Sutskever, Martens, Dahl and Hinton, "On the importance of initialization and momentum in deep
    learning", 2013.

    >>> tx, grads = fo.trace(0.5), [torch.ones(1)]
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> tx.update(grads, state)[0]
    [tensor([1.5000])]
    """
    return Trace(
        _checks.number("decay", decay, at_least=0, at_most=1),
        _checks.flag("nesterov", nesterov),
        _checks.dtype("accumulator_dtype", accumulator_dtype),
    )

"""Gradient descent, with or without momentum."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.checks import Dtype, Flag, Fraction, Scalar, ScalarOrSchedule
from funcopt._core import GradientTransformation, chain, identity
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import PerElement
from funcopt._stages.scaling import descend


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

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, trace: Tensor) -> Any:
        trace = numerics.add_scaled(grad, self.decay, trace)
        return numerics.add_scaled(grad, self.decay, trace) if self.nesterov else trace, trace


@factory
def trace(
    decay: Fraction, nesterov: Flag = False, accumulator_dtype: Dtype = None
) -> GradientTransformation:
    """Momentum: t ← g + decay·t. The update is t, or g + decay·t with `nesterov`.

    Sutskever, Martens, Dahl and Hinton, "On the importance of initialization and momentum in deep
    learning", 2013.

    >>> tx, grads = fo.trace(0.5), [torch.ones(1)]
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> tx.update(grads, state)[0]
    [tensor([1.5000])]
    """
    return Trace(decay, nesterov, accumulator_dtype)


@factory
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """Gradient descent: the update is -rate·g, with g replaced by its `trace` under momentum.

    Robbins and Monro, "A Stochastic Approximation Method", 1951.

    >>> tx, params = fo.sgd(0.1, momentum=0.9), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.9000])]
    """
    if momentum is None:
        if checks.flag("nesterov", nesterov):
            raise ValueError("`nesterov` needs momentum. Pass momentum=0.9, say.")
        return chain(identity(), descend(learning_rate))
    momentum = checks.number("momentum", momentum, at_least=0, at_most=1)
    return chain(trace(momentum, nesterov, accumulator_dtype), descend(learning_rate))

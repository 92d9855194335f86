"""Keeping values in their domain: parameters above zero, and updates free of NaN."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._core import GradientTransformation, Rule, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import PASSES, PerElement


@frozen
class NonNegative(PerElement):
    needs_real = True
    needs_params = True
    properties = PASSES

    def update_leaf(self, grad: Tensor, param: Any, shared: Any) -> Any:
        return torch.where(param + grad < 0, -param, grad)


@factory
def keep_params_nonnegative() -> GradientTransformation:
    """Shorten each update that would take its parameter below zero: u ← max(u, -p).

    Put it last in a chain. A parameter that is already negative is moved to zero.

    >>> tx, params = fo.chain(fo.sgd(1.0), fo.keep_params_nonnegative()), [torch.ones(2)]
    >>> fo.step(tx, params, [torch.tensor([0.5, 3.0])], tx.init(params))[0]
    [tensor([0.5000, 0.0000])]
    """
    return NonNegative()


@describe(found_nan="record")
class ZeroNansState(NamedTuple):
    """For each leaf, whether its last gradient held a NaN."""

    found_nan: Any


@frozen
class ZeroNans(Rule):
    State = ZeroNansState
    properties = PASSES

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        return numerics.as_scalar(False, torch.bool, param.device)

    def update_leaf(self, grad: Tensor, param: None, shared: None, found_nan: Tensor) -> Any:
        return torch.where(grad != grad, 0.0, grad), (grad != grad).any()


@factory
def zero_nans() -> GradientTransformation:
    """Replace each NaN with zero, and note in the state which leaves had one.

    Infinities pass. To skip the whole step instead, use `apply_if_finite`.

    >>> tx, grads = fo.zero_nans(), [torch.tensor([torch.nan, 2.0])]
    >>> tx.update(grads, tx.init(grads))
    ([tensor([0., 2.])], ZeroNansState(found_nan=[tensor(True)]))
    """
    return ZeroNans()

"""Keeping values in their domain: parameters above zero, and updates free of NaN."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _leafwise, _norms, _numerics, _trees, _validate
from funcopt._core import (
    BaseStage,
    Context,
    GradientTransformation,
    factory,
    frozen,
    slot_tree,
)
from funcopt._descriptions import describe
from funcopt._properties import PASSES
from funcopt._transforms.moments import RealRule
from funcopt._trees import Tree


@frozen
class NonNegative(RealRule):
    needs_params = True
    properties = PASSES

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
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
class ZeroNans(BaseStage):
    State = ZeroNansState
    properties = PASSES

    def _init(self, params: Tree) -> Tree:
        device = _numerics.device_of(_trees.leaves(params))
        return self.State(
            slot_tree(lambda p: _numerics.as_scalar(False, torch.bool, device), params)
        )

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        old = _validate.slots(state, "found_nan", grads, spec, same_shape=False)
        found = _norms.leaf_totals(lambda g: (g != g).float(), "max", grads) > 0
        flags = [o if g is None else n for g, n, o in zip(grads, _leafwise.per_leaf(found), old)]
        cleaned = _leafwise.map_elements(lambda g: torch.where(g != g, 0.0, g), grads)
        return _trees.unflatten(spec, cleaned), self.State(_trees.unflatten(spec, flags))


@factory
def zero_nans() -> GradientTransformation:
    """Replace each NaN with zero, and note in the state which leaves had one.

    Infinities pass. To skip the whole step instead, use `apply_if_finite`.

    >>> tx, grads = fo.zero_nans(), [torch.tensor([torch.nan, 2.0])]
    >>> tx.update(grads, tx.init(grads))
    ([tensor([0., 2.])], ZeroNansState(found_nan=[tensor(True)]))
    """
    return ZeroNans()

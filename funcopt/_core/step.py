"""Applying updates to parameters."""

from typing import Any, TypeVar

from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import dispatch, sparse
from funcopt._core.protocol import GradientTransformation, check_stage
from funcopt.tree import _leafwise, _validate

Params = TypeVar("Params")


def add_update(update: Tensor, param: Tensor) -> Tensor:
    """The sum in at least float32, rounded once to the parameter's dtype."""
    return numerics.cast(numerics.promote(param) + update, param.dtype)


def _apply(_: Any, params: Tree, updates: Tree, state: Tree, extra: Any) -> tuple[Tree, Tree]:
    leaves, spec = _validate.gradients(updates, params, "updates", any_precision=True)
    weights = pytrees.leaves(params)
    leaves = [None if _leafwise.is_no_update(u) else u for u in leaves]
    moved = _leafwise.map_elements(add_update, leaves, weights)
    return pytrees.unflatten(spec, pytrees.overlay(moved, weights)), state


def _step(tx: Any, params: Tree, grads: Tree, state: Tree, extra: Any) -> tuple[Tree, Tree]:
    updates, state = tx.update(grads, state, params, **extra)
    return apply_updates(params, updates), state


APPLY, STEP = dispatch.Function(_apply, 0), dispatch.Function(_step, 0)


def apply_updates(params: Params, updates: Tree) -> Params:
    """New parameters: each leaf plus its update, in the leaf's dtype. None changes nothing.

    >>> fo.apply_updates([torch.ones(1), torch.ones(1)], [torch.tensor([0.5]), None])
    [tensor([1.5000]), tensor([1.])]
    """
    if params is None:
        raise ValueError("`params` is None. Pass the tree of parameters.")
    return dispatch.call(APPLY, None, params, updates, (), {})[0]


def step(
    tx: GradientTransformation, params: Params, grads: Tree, state: Tree, **extra: Any
) -> tuple[Params, Tree]:
    """One optimizer step, `tx.update` and then `apply_updates`. Returns `(params, state)`.

    It changes no input and follows the grad mode, so it can be differentiated, vmapped and
    compiled. On 4,096 elements or more it runs as a few fused kernels, which its first call builds.

    >>> tx = fo.sgd(0.1)
    >>> params = {"w": torch.ones(2)}
    >>> params, state = fo.step(tx, params, {"w": torch.tensor([1.0, 2.0])}, tx.init(params))
    >>> params
    {'w': tensor([0.9000, 0.8000])}
    """
    tx = check_stage("tx", tx)
    if not compat.is_compiling() and (tables := sparse.tables_of(tx)) is not None:
        rows = tables.gather(tx, (params, grads, state, extra), mover=None)
        if rows is not None:
            return rows.merged(lambda trees: dispatch.call(STEP, tx, *trees))  # type: ignore[no-any-return]
    return dispatch.call(STEP, tx, params, grads, state, extra)

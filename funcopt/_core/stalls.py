"""Warning at `init` of a rate that rounding would keep from starting.

A stage that estimates its rate from the distance moved begins with tiny steps. A half-precision
parameter rounds them away, so the estimate never grows, unless another stage carries them over.
Neither stage sees the other, so each leaves a note while `init` runs.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Tree


class _Notes(NamedTuple):
    leaves: list[Any]  # all that `init` was given
    stalled: list[tuple[Tensor, Any, str]]  # a leaf, its stage, and the name of the first step
    carried: list[Tensor]


class _Active(threading.local):
    notes: _Notes | None = None


_active = _Active()


def checked_init(init: Callable[[Tree], Tree], params: Tree) -> Tree:
    """`init(params)`, with one warning if a leaf would stall."""
    if compat.is_compiling():
        return init(params)
    outer, notes = _active.notes, _Notes(pytrees.leaves(params), [], [])
    _active.notes = notes
    try:
        state = init(params)
    finally:
        _active.notes = outer
    if outer is not None:  # a user's stage wraps this one
        outer.stalled.extend(notes.stalled)
        outer.carried.extend(notes.carried)
        return state
    carried = {id(leaf) for leaf in notes.carried}
    for leaf, stage, name in notes.stalled:
        if id(leaf) not in carried:
            warnings.warn(
                f"{stage!r} estimates its rate from how far the parameters move, but {leaf.dtype} "
                "rounds its first steps away, so it may never start. End the chain with "
                f"compensate_rounding(), keep the parameters in float32, or raise `{name}` to "
                f"{torch.finfo(leaf.dtype).eps:.1g}.",
                stacklevel=3,
            )
            break
    return state


def starts_small(stage: Any, params: Tree, name: str, first: Scalar) -> None:
    """Note that `stage` must move `params` to grow its steps from `first`, its argument `name`."""
    if compat.is_compiling() or (notes := _active.notes) is None:
        return
    leaves = [x for x in pytrees.leaves(params) if numerics.is_inexact(x)]
    if leaves and {id(x) for x in leaves}.isdisjoint(map(id, notes.leaves)):  # as under `flatten`
        leaves = [x for x in notes.leaves if numerics.is_inexact(x)]
    for leaf in [x for x in leaves if x.requires_grad] or leaves:
        if numerics.is_narrow(leaf) and (
            isinstance(first, Tensor) or first < torch.finfo(leaf.dtype).eps / 2
        ):
            notes.stalled.append((leaf, stage, name))


def carries(params: Tree) -> None:
    """Note that no step of `params` is lost to rounding."""
    if not compat.is_compiling() and _active.notes is not None:
        _active.notes.carried.extend(pytrees.leaves(params))

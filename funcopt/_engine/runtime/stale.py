"""Knowing a donated state again, if it could not be made the new one.

A Python number cannot be updated in place, and nor can a tensor that stands in two places. Such a
state is fine in a loop that goes on with what is returned, so it is refused only if it comes back.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt._engine.runtime.donation import is_unchanged

Path = tuple[Any, ...]

_ABSENT = object()


class StaleState:
    """Tells a state by the first place at which a step could not update it.

    Attributes:
        successor: The new state, until the step has returned it.
    """

    def __init__(self, state: Tree, new: Tree, path: Path) -> None:
        self.successor, self._path = new, path
        part = pytrees.at(state, self._path, _ABSENT)
        self._tensor = weakref.ref(part) if isinstance(part, Tensor) else None
        # Equal numbers may be one object, so they are told apart by what holds them.
        self._part = None if self._tensor else part
        self._holder = None if self._tensor else pytrees.at(state, self._path[:-1], _ABSENT)
        going_on = set(map(id, pytrees.leaves(new)))
        shared = (x for x in pytrees.leaves(state) if isinstance(x, Tensor) and id(x) in going_on)
        self._witness = next(map(weakref.ref, shared), None)  # a fresh state does not have it

    def _is(self, state: Tree) -> bool:
        part = pytrees.at(state, self._path, _ABSENT)
        if self._tensor is not None:
            same = isinstance(part, Tensor) and part is self._tensor()
        else:
            same = (
                part is self._part and pytrees.at(state, self._path[:-1], _ABSENT) is self._holder
            )
        if not same or self._witness is None:
            return same
        return any(isinstance(x, Tensor) and x is self._witness() for x in pytrees.leaves(state))

    def current(self, state: Tree) -> Tree:
        """The state to step from. It is the successor if an interrupt kept that from the caller."""
        if not self._is(state):
            return state
        if self.successor is None:
            raise ValueError(
                "This state was donated to an earlier step, which could not update "
                f"{pytrees.describe('state', self._path)} in place. Go on with the state that a "
                "step returns, as in `params, state = step(params, grads, state)`."
            )
        return self.successor


def first_difference(old: Any, new: Any) -> Path | None:
    if is_unchanged(old, new):
        return None
    before, after = pytrees.children(old), pytrees.children(new)
    if before is None or after is None or before[0] != after[0]:
        return ()
    for key, a, b in zip(before[0], before[1], after[1]):
        if a is not b and (path := first_difference(a, b)) is not None:
            return key, *path
    return None


def model_of(params: Tree) -> Any:
    """An object that lives as long as the parameters, and is the same for their `detach()`."""
    first: Any = next((x for x in pytrees.leaves(params) if isinstance(x, Tensor)), StaleState)
    shard = compat.stored_shard(first) if _layout.is_sharded(first) else first
    is_stored = getattr(shard, "layout", None) == torch.strided and compat.has_memory(shard)
    return shard.untyped_storage() if is_stored else first

"""Knowing a donated state again, if it could not be made the new one.

A Python number cannot be updated in place, and nor can a tensor that stands in two places. Such a
state is fine in a loop that goes on with what is returned, so it is refused only if it comes back.
"""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcopt._base import compat, pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt._engine.runtime.donation import is_unchanged

Path = tuple[Any, ...]

_ABSENT = object()
_KEPT = 32  # a program that keeps every state must not slow down
known = WeakIdKeyDictionary()  # the spent states of each model, under its first parameter's memory


class Spent:
    """Tells a state by the first place at which it was left behind.

    Attributes:
        successor: The new state, until the step has returned it.
    """

    def __init__(self, state: Tree, new: Tree, path: Path) -> None:
        self.path, self.successor = path, new
        part = _at(state, path)
        self._tensor = weakref.ref(part) if isinstance(part, Tensor) else None
        # Equal numbers may be one object, so they are told apart by what holds them.
        self._part = None if self._tensor else part
        self._holder = None if self._tensor else _at(state, path[:-1])
        going_on = set(map(id, pytrees.leaves(new)))
        shared = (x for x in pytrees.leaves(state) if isinstance(x, Tensor) and id(x) in going_on)
        self._witness = next(map(weakref.ref, shared), None)  # a fresh state does not have it

    def is_(self, state: Tree) -> bool:
        part = _at(state, self.path)
        if self._tensor is not None:
            same = isinstance(part, Tensor) and part is self._tensor()
        else:
            same = part is self._part and _at(state, self.path[:-1]) is self._holder
        if not same or self._witness is None:
            return same
        return any(isinstance(x, Tensor) and x is self._witness() for x in pytrees.leaves(state))

    def may_come_back(self) -> bool:
        """Whether someone still has it. One that shares nothing with later states is whole."""
        if self._witness is None or self._witness() is None:
            return False
        if self._tensor is not None:
            return self._tensor() is not None
        unheld = [object()]  # tuples have no weak references, so references are counted
        ours = sys.getrefcount(unheld[0]) + (self._part is self._holder)
        return sys.getrefcount(self._holder) > ours


def _at(node: Any, path: Path) -> Any:
    for key in path:
        keys, values, _ = pytrees.children(node) or ([], [], None)
        node = values[keys.index(key)] if key in keys else _ABSENT
    return node


def _left_behind(old: Any, new: Any) -> Path | None:
    if is_unchanged(old, new):
        return None
    before, after = pytrees.children(old), pytrees.children(new)
    if before is None or after is None or before[0] != after[0]:
        return ()
    for key, a, b in zip(before[0], before[1], after[1]):
        if a is not b and (path := _left_behind(a, b)) is not None:
            return key, *path
    return None


def _first_tensor(params: Tree) -> Tensor | None:
    if type(params) in (dict, list) and params:  # one model's records must not slow another
        first = next(iter(params.values() if type(params) is dict else params))
        if isinstance(first, Tensor):
            return first
    return next((x for x in pytrees.flatten(params, "params")[0] if isinstance(x, Tensor)), None)


def _owner(params: Tree) -> Any:
    """The same for a parameter and for its `detach()`, which a loop may make anew at each step."""
    first: Any = _first_tensor(params)
    shard = compat.stored_shard(first) if _layout.is_sharded(first) else first
    is_stored = shard is not None and shard.layout == torch.strided and compat.has_memory(shard)
    return shard.untyped_storage() if is_stored else first


def note(params: Tree, state: Tree, new: Tree) -> list[Spent]:
    """Remember `state` if it is not `new` after a step, and return that record."""
    if (owner := _owner(params)) is None:
        return []
    path = _left_behind(state, new)
    latest = [] if path is None else [Spent(state, new, path)]
    earlier = [x for x in known.get(owner, ()) if x.may_come_back() and not x.is_(new)]
    known[owner] = latest + earlier[:_KEPT]
    return latest


def current(params: Tree, state: Tree) -> Tree:
    """The state to step from. If an interrupt kept a step from returning its own, it is that."""
    owner = _owner(params)
    if owner is None or owner not in known:
        return state
    spent = next((x for x in known[owner] if x.is_(state)), None)
    if spent is None:
        if not any(x.may_come_back() for x in known[owner]):
            del known[owner]
        return state
    if spent.successor is None:
        raise ValueError(
            "This state was donated to an earlier step, which could not update "
            f"{pytrees.describe('state', spent.path)} in place. Go on with the state that a step "
            "returns, as in `params, state = step(params, grads, state)`."
        )
    return spent.successor

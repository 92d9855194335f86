"""Holding still the state of a stage that `tracks_params`, while a window before it is open.

An idle step's updates are zeros, but so may a real step's be. Only the window's state tells them
apart. Such a stage changes no update, so its chain can undo it afterwards, and `fuse` then drops
its work.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.descriptions import fields_of
from funcopt._base.pytrees import Tree
from funcopt.tree._cond import cond

Pairs: TypeAlias = list[tuple[Any, Any]]  # parts of a state, after a step and before it


def state_of(stage: Any) -> type:
    """The class by which a chain finds the state of this stage."""
    kind: Any = getattr(stage, "State", None)
    if not hasattr(kind, "_fields"):
        raise TypeError(
            f"{stage!r} says that it `tracks_params`, but names no `State`. Write it as a Rule or "
            "a Stage, with a NamedTuple class of that name."
        )
    return kind


def held(kinds: tuple[type, ...], new: Tree, old: Tree) -> Tree:
    """A chain's new state, with the old states of these kinds if their windows are still open."""
    pairs = _inner(new, old)
    return _with_inner(new, [_held(kinds, pairs[:i], *pair) for i, pair in enumerate(pairs)])


def _places(node: Any) -> list[Any]:
    """The keys under which a state holds other states."""
    if pytrees.is_named_tuple(node):
        return list(fields_of(type(node), "inner"))
    return list(node) if isinstance(node, dict) else list(range(len(node)))


def _inner(new: Any, old: Any) -> Pairs:
    if not (isinstance(new, (tuple, dict)) and isinstance(old, (tuple, dict)) and old):
        return []
    if pytrees.is_named_tuple(new):
        return [(getattr(new, name), getattr(old, name)) for name in _places(new)]
    return [(new[key], old[key]) for key in _places(new)]


def _with_inner(node: Any, states: list[Any]) -> Any:
    below = pytrees.children(node)
    if below is None or not states:
        return node
    by_key = dict(zip(_places(node), states))
    return below[2]([by_key.get(key, child) for key, child in zip(below[0], below[1])])


def _held(kinds: tuple[type, ...], earlier: Pairs, new: Any, old: Any) -> Any:
    if not isinstance(new, kinds):
        return _with_inner(new, [_held(kinds, earlier, *pair) for pair in _inner(new, old)])
    closed = _any_closed(earlier, new, False)
    return new if closed is None else cond(closed, lambda: new, lambda: old)


def _any_closed(pairs: Pairs, tracker: Any, masked: bool) -> Tensor | None:
    """Whether a window closed, and so did one within it. None if none gets the tracker's leaves."""
    found = None
    for new, old in pairs:
        own = _closed(new, old)
        if own is None or not masked or _leaves_of(new) & _leaves_of(tracker):
            is_masked = masked or type(new).__name__ == "MaskedState"
            within = _any_closed(_inner(new, old), tracker, is_masked)
            found = _joined(torch.logical_or, found, _joined(torch.logical_and, own, within))
    return found


def _closed(new: Any, old: Any) -> Tensor | None:
    name = type(new).__name__  # which may be optax's class, under `from_optax`
    if name in ("AccumulateState", "MultiStepsState"):
        return new.gradient_step != old.gradient_step
    return new.count == 0 if name == "ApplyEvery" else None


def _leaves_of(state: Any) -> set[tuple[Any, ...]]:
    slots = [getattr(state, name) for name in fields_of(type(state), "slot")]
    return {path for slot in slots for path in pytrees.key_paths(slot)}


def _joined(join: Callable[..., Tensor], a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is None or b is None:
        return b if a is None else a
    device = b.device if a.device.type == "cpu" else a.device
    return join(numerics.moved(a, device), numerics.moved(b, device))

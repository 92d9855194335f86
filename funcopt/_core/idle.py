"""Holding still the state of a stage that `tracks_params`, when those before it take no step.

An open window and a guard that skips give updates of zero, but so may a real step. Only their
states tell them apart. Such a stage changes no update, so its chain can undo it afterwards, and
`fuse` then drops its work.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.descriptions import fields_of
from funcopt._base.pytrees import Tree
from funcopt._core import skipping
from funcopt._core.protocol import Context
from funcopt.tree._cond import cond

Pairs: TypeAlias = list[tuple[Any, Any]]  # parts of a state, after a step and before it
Flag: TypeAlias = Tensor | None  # None if no stage has a say


def state_of(stage: Any) -> type:
    """The class by which a chain finds the state of this stage."""
    kind: Any = getattr(stage, "State", None)
    if not hasattr(kind, "_fields"):
        raise TypeError(
            f"{stage!r} says that it `tracks_params`, but names no `State`. Write it as a Rule or "
            "a Stage, with a NamedTuple class of that name."
        )
    return kind


def held(kinds: tuple[type, ...], new: Tree, old: Tree, ctx: Context) -> Tree:
    """A chain's new state, with the old states of these kinds where no step was taken."""
    pairs = _inner(new, old)
    return _with_inner(new, [_held(kinds, pairs[:i], ctx, *pair) for i, pair in enumerate(pairs)])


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


def _held(kinds: tuple[type, ...], earlier: Pairs, ctx: Context, new: Any, old: Any) -> Any:
    if not isinstance(new, kinds):
        return _with_inner(new, [_held(kinds, earlier, ctx, *pair) for pair in _inner(new, old)])
    closed, kept = _outcome(earlier, new, False, ctx)

    def stepped() -> Any:
        return new if kept is None else skipping.select(kept, new, old)

    return stepped() if closed is None else cond(closed, stepped, lambda: old)


def _outcome(pairs: Pairs, tracker: Any, masked: bool, ctx: Context) -> tuple[Flag, Flag]:
    """Whether a window on the tracker's leaves closed, and whether guards kept the step.

    States go by name, since they may be optax's, under `from_optax`.
    """
    closed = kept = None
    for new, old in pairs:
        name, inside = type(new).__name__, ctx
        closes = keeps = None
        if name in ("AccumulateState", "MultiStepsState"):
            closes, inside = new.gradient_step != old.gradient_step, ctx.unguarded()
            keeps = _window_kept(old, ctx) if name == "AccumulateState" else None
        elif name == "ApplyEvery":
            closes = new.count == 0
        elif name == "ApplyIfFiniteState":
            if _has_window(new):  # it drops a micro-step, and the window goes on
                inside = Context({}, _both(ctx.keep, new.last_finite), ctx.keep_window)
            else:
                keeps = new.last_finite
        elif name == "DynamicLossScaleState":
            keeps = new.total_overflows == old.total_overflows
        if masked and closes is not None and not _leaves_of(new) & _leaves_of(tracker):
            continue
        within = _outcome(_inner(new, old), tracker, masked or name == "MaskedState", inside)
        closes, keeps = _both(closes, within[0]), _both(None if masked else keeps, within[1])
        kept = _both(kept, keeps) if closes is None else keeps
        closed = _joined(torch.logical_or, closed, closes)
    return closed, kept


def _has_window(state: Any) -> bool:
    below = [_has_window(child) for child, _ in _inner(state, state)]
    return type(state).__name__ == "AccumulateState" or any(below)


def _window_kept(old: Any, ctx: Context) -> Flag:
    """Whether the guards around `accumulate` left it a step to take, if it closes now."""
    kept = _both(None if ctx.keep is None else ctx.keep | (old.window_kept != 0), ctx.keep_window)
    if kept is None:
        return None
    # Ranks with gradients of their own have flags of their own, and replicas must not drift.
    _, size, unsynced = old.ranks.unbind()
    return _joined(torch.logical_or, kept, (size > 1) & (unsynced != 0))


def _both(a: Flag, b: Flag) -> Flag:
    return _joined(torch.logical_and, a, b)


def _leaves_of(state: Any) -> set[tuple[Any, ...]]:
    slots = [getattr(state, name) for name in fields_of(type(state), "slot")]
    return {path for slot in slots for path in pytrees.key_paths(slot)}


def _joined(join: Callable[..., Tensor], a: Flag, b: Flag) -> Flag:
    if a is None or b is None:
        return b if a is None else a
    device = b.device if a.device.type == "cpu" else a.device
    return join(numerics.moved(a, device), numerics.moved(b, device))

"""What windows and guards say of a call: whether it was a step, and for which leaves.

An open window and a guard that skips give updates of zero, but so may a real step. So each adds a
`Report` to the log that a `Context` carries, if a later stage or a wrapper listens.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.descriptions import followers, is_of_guard, positions
from funcopt._base.pytrees import Tree
from funcopt._core import skipping
from funcopt._core.properties import Properties
from funcopt.tree import _leafwise, _norms
from funcopt.tree._cond import cond

Flag: TypeAlias = Tensor | None  # a 0-d boolean tensor, or None for true


def both(a: Flag, b: Flag) -> Flag:
    return b if a is None else a if b is None else _joined(torch.logical_and, a, b)


def _either(a: Flag, b: Flag) -> Flag:
    return None if a is None or b is None else _joined(torch.logical_or, a, b)


def _joined(join: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    device = b.device if a.device.type == "cpu" else a.device
    return join(numerics.moved(a, device), numerics.moved(b, device))


class Report(NamedTuple):
    """One stage's account of a call.

    Attributes:
        closed: Whether its window closed, which is worth a branch. None if it is no window.
        kept: Whether no guard dropped the step.
        leaves: The paths of the leaves that it speaks for, or None for all.
        reads_flags: Whether it is from a window that reads a guard's flags itself.
    """

    closed: Flag = None
    kept: Flag = None
    leaves: frozenset[tuple[Any, ...]] | None = None
    reads_flags: bool = False


def stepped(report: Report) -> Flag:
    return both(report.closed, report.kept)


def limited(log: Sequence[Report], part: Tree) -> list[Report]:
    """The reports of a stage that ran on only this part of the tree."""
    paths = frozenset(pytrees.key_paths(part) if log else ())
    return [Report(x.closed, x.kept, paths if x.leaves is None else x.leaves, x[3]) for x in log]


def _in_turn(log: Sequence[Report]) -> Report:
    """Of stages on the same leaves. A window steps on its own terms, whatever came before it."""
    closed = kept = None
    for report in log:
        if report.closed is None:
            kept = both(kept, report.kept)
        else:
            closed, kept = report.closed, report.kept
    return Report(closed, kept)


def _by_leaf(log: Sequence[Report], tree: Tree) -> tuple[list[Report], list[int]]:
    """The distinct outcomes in a tree, and each leaf's place among them."""
    if all([report.leaves is None for report in log]):
        return [_in_turn(log)], []
    heard = [
        tuple([i for i, x in enumerate(log) if x.leaves is None or path in x.leaves])
        for path in pytrees.key_paths(tree)
    ]
    kinds = _norms.distinct([heard]) or [()]
    return [_in_turn([log[i] for i in kind]) for kind in kinds], [kinds.index(x) for x in heard]


def outcome(log: Sequence[Report], tree: Tree) -> Report:
    """One report for the tree: whether any leaf stepped, of those that are reported on."""
    parts = _by_leaf(log, tree)[0]
    parts = [x for x in parts if x.closed is not None or x.kept is not None] or parts
    closed, kept = parts[0].closed, parts[0].kept if len(parts) == 1 else stepped(parts[0])
    for part in parts[1:]:
        closed, kept = _either(closed, part.closed), _either(kept, stepped(part))
    return Report(closed, kept, None, any([x.reads_flags for x in log]))


def held(log: Sequence[Report], updates: Tree, new: Tree, old: Tree) -> Tree:
    """The new state of a stage that `tracks_params`, but the old wherever no step was taken."""
    closed, kept = outcome(log, updates)[:2]

    def unless_skipped() -> Tree:
        return new if kept is None else skipping.select(kept, new, old)

    whole = unless_skipped() if closed is None else cond(closed, unless_skipped, lambda: old)
    parts, places = _by_leaf(log, updates)
    if len(parts) == 1:
        return whole
    flags, no = [stepped(x) for x in parts], torch.zeros((), dtype=torch.bool, device="cpu")
    slots = skipping.select_per_leaf(updates, [flags[k] for k in places], new, old)
    return skipping.select_per_leaf(updates, [no] * len(places), whole, slots)


def with_followers_of(source: Any, state: Tree) -> Tree:
    """`state`, with each slot that `follows` its parameter taken from `source`."""
    own = followers(type(state)) if pytrees.is_named_tuple(state) else ()
    return pytrees.map_fields(
        lambda key, x, other: other if key in own else with_followers_of(other, x), state, source
    )


def from_branch(flag: Flag) -> Tensor | None:
    """A flag as the result of a branch of `cond`, where a None in one branch counts as zero."""
    return None if flag is None else (~flag).to(torch.float32)


def any_nonzero(updates: Tree) -> Tensor:
    given = [x for x in pytrees.leaves(updates) if x is not None and not _leafwise.is_no_update(x)]
    if not given:
        return torch.zeros((), dtype=torch.bool, device="cpu")
    return _norms.Spread(given).max(torch.abs, [x.detach() for x in given]) != 0


def gates_in(state: Tree) -> tuple[bool, bool]:
    """Whether the descriptions in a state show a window, and a guard."""
    kinds = [type(x) for x in pytrees.named_tuples(state)]
    return any([len(positions(x)) > 0 for x in kinds]), any([is_of_guard(x) for x in kinds])


def of_stage(
    stage: Any, stated: Properties, is_traced: bool, updates: Tree, old: Tree, new: Tree
) -> list[Report]:
    """The report of a stage with no access to the log, if it is a window or a guard.

    One that calls a built-in window or guard is known by that state's description.
    """

    def ask(old: Tree, new: Tree) -> Flag:
        flag = None if stated.stepped is None else stated.stepped(old, new)
        if isinstance(flag, bool):
            return torch.tensor(flag, device="cpu")
        if flag is None or (
            isinstance(flag, Tensor) and flag.dtype == torch.bool and not flag.ndim
        ):
            return flag
        raise TypeError(f"The `stepped` of {stage!r} returned {flag!r}. Return a 0-d bool tensor.")

    is_window, flag = stated.accumulates, None
    if stated.stepped is not None:
        flag = ask(old, new) if is_traced else _leafwise.callback("", ask, old, new)
    else:
        has_window, has_guard = gates_in(new)
        is_window = is_window or has_window
        if is_window or stated.guards or has_guard:
            flag = any_nonzero(updates)
    return [] if flag is None else [Report(flag) if is_window else Report(None, flag)]


def presence(grads: Tree, updates: Tree) -> dict[tuple[Any, ...], Tensor]:
    """For each leaf that a window got as None and passed on as a tensor, whether it has an update.

    Only the device knows if the leaf had a gradient earlier in the window. Later stages must treat
    one that had none as None, or a decay would move it.
    """
    rows = list(zip(pytrees.leaves(grads), pytrees.leaves(updates)))
    filled = [i for i, (grad, update) in enumerate(rows) if grad is None and update is not None]
    paths = pytrees.key_paths(grads) if filled else []
    return {paths[i]: any_nonzero(rows[i][1]) for i in filled}


def where_present(
    present: dict[tuple[Any, ...], Tensor], updates: Tree, new: Tree, old: Tree
) -> tuple[Tree, Tree]:
    flags = [present.get(path) for path in pytrees.key_paths(updates)]
    state = with_followers_of(new, skipping.select_per_leaf(updates, flags, new, old))
    return skipping.mask_updates(flags, updates), state

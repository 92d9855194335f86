"""Work that is done every so many steps. A leaf that has no gradient then does it at its next."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.descriptions import Added, last_optional
from funcopt._base.pytrees import MaskedNode, Tree
from funcopt.tree._cond import select_leaves
from funcopt.tree._leafwise import decide

T = TypeVar("T", bound=type)

# For each leaf, the step for which its last refresh was scheduled, counted from 1. It is on the
# CPU, where branching on it waits for nothing.
REFRESHED = Added("slot", exact=True)
NEVER, UNKNOWN = -1, 0  # a state that was saved without the field goes by the schedule alone


def stamps_like(tree: Tree, value: int = NEVER) -> Tree:
    """A `refreshed` field, for the leaves of `tree` that have elements."""
    leaves, spec = pytrees.flatten(tree)
    stamps = [
        torch.full((), value, dtype=torch.int32, device="cpu") if x.numel() else MaskedNode()
        for x in leaves
    ]
    return pytrees.unflatten(spec, stamps)


def stamps_optional(like: str) -> Callable[[T], T]:
    """Let a state be unpickled without its last field, `refreshed`, which mirrors `like`."""
    return last_optional(lambda tree: stamps_like(tree, UNKNOWN), like)


class Needs(NamedTuple):
    """For each leaf, whether it starts and whether it refreshes in this step; and the new field.

    A flag is a bool where the host can know it, and otherwise a tensor for `cond`.
    """

    first: list[Any]
    due: list[Any]
    refreshed: Tree

    def any_due(self) -> Any:
        flags = [x for x in self.due if isinstance(x, Tensor)]
        return any([x is True for x in self.due]) or (len(flags) > 0 and torch.stack(flags).any())

    def chosen(self, new: list[Any], old: list[Any]) -> list[Any]:
        """`new` for the leaves that are due, and `old` for those that are not, or have None."""
        flags = [x if isinstance(x, Tensor) else None for x in self.due]
        return select_leaves(flags, pytrees.overlay(new, old), old)


def needs_of(updates: Tree, refreshed: Tree, count: Tensor, every: int) -> Needs:
    """`count` is the number of steps before this one."""
    grads, spec = pytrees.flatten(updates)
    stamps = list(pytrees.line_up(spec, refreshed, "state"))
    present = [i for i, x in enumerate(stamps) if grads[i] is not None and isinstance(x, Tensor)]
    first: list[Any] = [False] * len(grads)
    due = list(first)
    if not present:
        return Needs(first, due, refreshed)
    since = count % every
    is_scheduled, latest = since == 0, numerics.safe_increment(count - since)
    if decide(is_scheduled) is False and decide(
        (torch.stack([stamps[i] for i in present]) == latest).all()
    ):
        return Needs(first, due, refreshed)
    is_start = count == 0
    for i in present:
        first[i] = _known(is_start | (stamps[i] == NEVER))
        due[i] = _known(is_scheduled | ((stamps[i] != latest) & (stamps[i] != UNKNOWN)))
        stamps[i] = latest.clone()
    return Needs(first, due, pytrees.unflatten(spec, stamps))


def _known(flag: Tensor) -> Any:
    known = decide(flag)
    return flag if known is None else known

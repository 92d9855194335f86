"""Letting a `Rule` count each leaf's steps apart, while its state keeps one count for the run.

Whoever takes the step puts an `OwnCounts` beside a count in the state. The rule finds it by that
tensor's identity, so no stage in between has to know of it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core.dispatch import eager
from funcopt.tree import _leafwise


class OwnCounts(Protocol):
    count: Tensor
    is_needed: bool  # or else the step is the same without it

    def packed(self) -> tuple[Callable[..., "OwnCounts"], Sequence[Tensor]]:
        """What makes one like it from a real count and real tensors, and those tensors."""

    def stepped(self, told: Tensor | None = None) -> Tensor:
        """1 for each leaf that has stepped. It may be `told` that by the one made in a callback."""

    def shared(
        self, rule: Any, updates: Tree, named: Any
    ) -> "tuple[Apart, list[list[Any]]] | None":
        """Note which leaves step. If their counts differ, give each one's scalars, in columns."""

    def limit(self, tree: Tree, flags: Sequence[Any]) -> None:
        """Note that a leaf's step stands only where its flag holds."""


class _Active(threading.local):
    counts: Sequence[OwnCounts] = ()


_active = _Active()


@contextlib.contextmanager
def using(counts: Sequence[OwnCounts]) -> Iterator[None]:
    before, _active.counts = _active.counts, counts
    try:
        yield
    finally:
        _active.counts = before


def beside(count: Any) -> Any:
    """The `OwnCounts` of this leaf of a state, or None."""
    if compat.is_compiling():
        return None
    return next((own for own in _active.counts if own.count is count), None)


def callback(reason: str, fn: Callable[..., Any], *args: Any) -> Any:
    """`_leafwise.callback`, in which the counts among `args` still have theirs beside them."""
    apart = [] if compat.is_compiling() else [own for own in _active.counts if own.is_needed]
    places = {id(x): i for i, x in enumerate(pytrees.leaves(args))} if apart else {}
    if not (apart := [own for own in apart if id(own.count) in places]):
        return _leafwise.callback(reason, fn, *args)
    makers, tensors = zip(*[own.packed() for own in apart])
    at = [places[id(own.count)] for own in apart]

    def run(tensors: Any, *args: Any) -> Any:
        leaves = pytrees.leaves(args)
        counts = [make(leaves[i], *own) for make, i, own in zip(makers, at, tensors)]
        with using(counts), eager():
            return fn(*args), [own.stepped() for own in counts]

    result, stepped = _leafwise.callback(reason, run, tensors, *args)
    for own, told in zip(apart, stepped):
        own.stepped(told)
    return result


@dataclass(frozen=True)
class Column:
    """Stands for a scalar that is among the last entries of a leaf's row."""

    place: int


class Apart(NamedTuple):
    """What a rule's `shared` gave, with a `Column` for each of `width` scalars that differ."""

    shared: Any
    width: int

    def filled(self, row: Sequence[Tensor], leaf: Tensor) -> Any:
        own = row[len(row) - self.width :]
        return pytrees.map_kind(
            lambda x: numerics.scalar_for(own[x.place], leaf), Column, self.shared
        )

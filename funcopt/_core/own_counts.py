"""Letting a `Rule` count each leaf's steps apart, while its state keeps one count for the run.

Whoever takes the step puts an `OwnCounts` beside a count in the state. The rule finds it by that
tensor's identity, so no stage in between has to know of it.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.pytrees import Tree


class OwnCounts(Protocol):
    count: Tensor

    def shared(self, rule: Any, updates: Tree) -> "tuple[Apart, list[list[Any]]] | None":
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

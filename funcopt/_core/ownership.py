"""Giving each leaf's `spread` slots to the rank that will work on that leaf."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funcopt._base import compat, numerics
from funcopt._base.descriptions import field_of
from funcopt._core import sharing
from funcopt._core.lazy_fills import LazyFills, fill_of
from funcopt._distributed import layout as _layout
from funcopt._distributed import owned
from funcopt._distributed.pieces import Team


class _Active(threading.local):
    only_exact = False


_active = _Active()


@contextlib.contextmanager
def only_exact() -> Iterator[None]:
    """Within it, `init` shards all other slots like their leaves, so that they can be packed."""
    before, _active.only_exact = _active.only_exact, True
    try:
        yield
    finally:
        _active.only_exact = before


def owned_fields(cls: Any) -> list[str]:
    """Those of a rule's state that `init` gives to owners."""
    if compat.is_compiling():
        return []
    fields = {name: field_of(cls, name) for name in cls._fields}
    return [name for name, x in fields.items() if x.spread and (x.exact or not _active.only_exact)]


class Home(NamedTuple):
    """The ranks that hold a leaf, and the one of them that keeps its slots."""

    team: Team
    owner: tuple[int, ...]

    def slot(self, make: Callable[[], Any], leaf: Tensor) -> Any:
        """What `make` returns, on the owner. Only a sharded tensor that is no fill is gathered."""
        with LazyFills():
            first = make()
        return (
            [self._kept(x, leaf) for x in first] if type(first) is list else self._kept(first, leaf)
        )

    def _kept(self, x: Any, leaf: Tensor) -> Any:
        if not isinstance(x, Tensor):
            return x
        x = _layout.summed(x)
        if not (x.ndim and x.numel()):
            return x.clone()
        whole = _layout.gather(x) if (fill := fill_of(x)) is None else fill.expand(x.shape)
        return owned.on_owner(numerics.moved(whole, leaf.device), leaf, *self)


def homes(leaves: Sequence[Any], cost: Callable[[int], float], group: Any) -> dict[int, Home]:
    """By their places, for the leaves that several ranks hold and that cost something."""
    rows = [(x,) if numerics.is_inexact(x) and cost(i) > 0 else None for i, x in enumerate(leaves)]
    return {
        i: Home(team, owner)
        for team, members in sharing.teams(rows, group)
        for i, owner in zip(members, team.share_out(list(map(cost, members))))
        if len(team.ranks) > 1
    }

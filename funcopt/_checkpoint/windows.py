"""An open accumulation window: the one kind of state that differs between data-parallel ranks.

Each rank saves its own part of a sum under a key of its own, so that saving needs no
communication. On loading, the parts are dealt out to the ranks that there are, and added up.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.descriptions import Summed, Tally, field_of, positions
from funcopt._base.pytrees import Tree
from funcopt._checkpoint.keys import Holder, Place


def _is_window(node: Any) -> bool:
    fields = node._fields if pytrees.is_named_tuple(node) else ()
    return any(isinstance(field_of(type(node), name), Summed) for name in fields)


def _map_windows(fn: Callable[[Any, Any], Any], node: Any, like: Any) -> Any:
    """`node` with `fn(window, the same window in like)` in place of each window."""
    node = pytrees.map_fields(lambda _, a, b: _map_windows(fn, a, b), node, like)
    return fn(node, like) if _is_window(node) else node


def portable(state: Tree) -> Tree:
    """The state with nothing in it that depends on the order of the leaves."""

    def convert(window: Any, _: Any) -> Any:
        spec = pytrees.flatten(window.acc_grads)[1]
        # The last axis, since the state of an ensemble has its members along the first.
        seen, ranks = window.seen.unbind(-1), window.ranks.unbind(-1)
        return window._replace(
            seen=pytrees.unflatten(spec, list(seen)),
            ranks=dict(zip(("index", "size", "own_sums"), ranks)),
        )

    return _map_windows(convert, state, state)


def native(state: Tree, like: Tree) -> Tree:
    """Undo `portable`. Which rank this is comes from `like`."""

    def convert(window: Any, fresh: Any) -> Any:
        flags = pytrees.leaves(window.seen)
        seen = torch.stack(flags, -1) if flags else fresh.seen.clone()
        return window._replace(seen=seen, ranks=fresh.ranks.clone())

    return _map_windows(convert, state, like)


def _holder(place: Place) -> Any:
    windows = [h for h in place.holders if _is_window(h.node)]
    return windows[-1] if windows else None


def is_saved(place: Place) -> bool:
    holder = _holder(place)
    return holder is None or place.key != f"{holder.key}/ranks/index"


class Sum(NamedTuple):
    """A leaf that stands for a sum over ranks, as seen from rank `index` of `size`."""

    key: str
    window: str
    position: str  # the window's field that says whether it is open
    index: int  # type: ignore[assignment]
    size: int
    is_tally: bool
    is_own: bool  # whether this rank holds only its own part, and not the whole sum

    def own_key(self) -> str:
        return part_key(self.key, self.index if self.is_own else 0)

    def takes(self, rank: int) -> bool:
        """Whether the part that `rank` saved goes to this rank."""
        return not self.is_own or rank % self.size == self.index

    def header_keys(self) -> list[str]:
        return [
            f"{self.window}/{field}" for field in ("ranks/size", "ranks/own_sums", self.position)
        ]

    def sources(self, flat: Mapping[str, Tensor]) -> list[str]:
        """The keys to add up, given how the checkpoint describes its window."""
        size, own_sums, position = (_number(flat, key) for key in self.header_keys())
        parts = max(size, 1) if self.is_tally or own_sums else 1
        keys = [part_key(self.key, rank) for rank in range(parts) if self.takes(rank)]
        # Between windows every part is zero, so any one rank's export is the whole state.
        return keys if position else [key for key in keys if key in flat]


def sum_at(place: Place, everywhere: list[Place]) -> Sum | None:
    holder = _holder(place)
    if holder is not None and isinstance(holder.description, Tally | Summed):
        is_tally = isinstance(holder.description, Tally)
    elif (holder := _window_flagged_by(place, everywhere)) is not None:
        is_tally = True
    else:
        return None
    index, size = _about(holder, "index"), _about(holder, "size")
    is_own = is_tally or bool(_about(holder, "own_sums"))
    return Sum(
        place.key, holder.key, positions(type(holder.node))[0], index, size, is_tally, is_own
    )


def _about(window: Holder, name: str) -> int:
    """One of a window's `ranks`, which all members of an ensemble share."""
    return int(window.node.ranks[name].flatten()[0])


def _window_flagged_by(place: Place, everywhere: list[Place]) -> Any:
    """A loss scale around a window notes this rank's overflows, so that flag is per rank too."""
    if not place.holders or not isinstance(place.holders[-1].description, Tally):
        return None
    inside = {id(leaf) for leaf in pytrees.leaves(place.holders[-1].node)}
    found = [_holder(other) for other in everywhere if id(other.value) in inside]
    return max(filter(None, found), key=lambda h: _about(h, "size"), default=None)


def _number(flat: Mapping[str, Tensor], key: str) -> int:
    """A count in the checkpoint, or 0 for a bad one, which the check of its own key reports."""
    value = flat.get(key)
    good = isinstance(value, Tensor) and value.ndim == 0 and value.dtype == torch.int32
    return int(value) if good and not value.is_meta else 0  # type: ignore[arg-type, union-attr]


def part_key(key: str, rank: int) -> str:
    return f"{key}@{rank}" if rank else key


def split_key(key: str) -> tuple[str, int]:
    """Undo `part_key`."""
    base, at, rank = key.rpartition("@")
    return (base, int(rank)) if at and rank.isdecimal() else (key, 0)

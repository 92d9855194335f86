"""Which rows of a table have had a sparse gradient in an open accumulation window.

The state itself tells, so any copy or checkpoint of it does. A leaf is `seen` only once it has had
a dense gradient, which holds every row. Until then its sum is +0.0 but for the rows that are held,
whose zeros are stored as -0.0. To spare a search, those rows are noted beside the tensor too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcopt._base.compat.transforms import writes
from funcopt._base.rows import Held, as_matrix, with_rows
from funcopt._distributed.layout import is_sharded

_BITS = {4: torch.int32, 8: torch.int64}
_noted: Any = WeakIdKeyDictionary()


class Window(NamedTuple):
    """One call's place in a window.

    Attributes:
        number: That of the window.
        adds: Whether the call's gradients count.
        seen: The state's flags, and `dense`, their values.
    """

    number: int
    opens: bool
    closes: bool
    adds: bool
    seen: Tensor
    dense: list[bool]

    def rows(self, total: Tensor, place: int) -> Tensor | None:
        """Those of a leaf's sum before this call, with repeats, or None if it holds none.

        `place` is that in `seen`. A gradient with no rows leaves no mark, and so is forgotten.
        """
        if self.dense[place]:
            return torch.arange(len(total), device=total.device)
        if self.opens or not total.numel():
            return None
        stamp, rows = _noted.get(total, (None, None))
        if stamp == (self.number, writes(total)):
            return rows  # type: ignore[no-any-return]
        bits = as_matrix(parts := _as_real(total.detach())).view(_BITS[parts.element_size()])
        found = (bits.amin(1) | bits.amax(1)).nonzero()[:, 0]
        return found if len(found) else None

    def note(self, total: Tensor, rows: Tensor | None) -> None:
        """They are those of the sum after this call."""
        _noted[total] = (self.number, writes(total)), rows


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def marked(rows: Tensor) -> Tensor:
    """With -0.0 for each zero, and the same derivative."""
    found = (0 - _as_real(rows)).neg()
    return torch.view_as_complex(found) if rows.is_complex() else found


class OpenWindows:
    """What a call's tables mean for the windows of a state, whose `leaves` are given.

    Attributes:
        flags: By the id of a `seen`, the places of tables' flags. They are set for the call that
            closes the window, and are cleared after any other.
        open_sums: By its place among the leaves, a sum that stays, with the rows that it will hold.
    """

    def __init__(self, windows: dict[int, tuple[Window, int]], leaves: list[Any]) -> None:
        self._windows, self._leaves = windows, leaves
        self.closes = any(window.closes for window, _ in windows.values())
        self.flags: dict[int, list[int]] = {}
        self.open_sums: dict[int, tuple[Window, Tensor | None]] = {}

    def _sums(self, slots: list[int]) -> list[tuple[int, Window, int]]:
        own = [(k, id(self._leaves[k])) for k in slots] if self._windows else []
        return [(k, *self._windows[key]) for k, key in own if key in self._windows]

    def has_sparse_rows(self, slots: list[int]) -> bool:
        for k, window, place in self._sums(slots):
            total = self._leaves[k]
            if total.ndim and not (window.dense[place] or is_sharded(total)):
                return window.rows(total, place) is not None
        return False

    def rows_to_step(self, held: Held, slots: list[int]) -> Held:
        """For the table with those slots. A call that closes has all the rows of the window."""
        for k, window, place in self._sums(slots):
            held = held if window.adds else Held(held.rows[:0], None)
            earlier = window.rows(self._leaves[k], place)
            if not window.dense[place] and (earlier is not None or not window.closes):
                self.flags.setdefault(id(window.seen), []).append(place)
            if window.closes:
                held = held if earlier is None else with_rows(held, earlier)
            else:
                own = [earlier] * (earlier is not None) + [held.rows] * (len(held.rows) > 0)
                self.open_sums[k] = window, torch.cat(own) if own else None  # type: ignore[arg-type]
        return held

    def with_flags(self, seen: Tensor, values: Tensor) -> Tensor:
        """`values`, which are those of `seen` or its next ones."""
        places = torch.tensor(self.flags[id(seen)], device=values.device)
        return values.index_fill(0, places, self.closes)

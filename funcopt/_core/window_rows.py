"""Which rows of a table have had a sparse gradient in an open accumulation window.

The sum itself tells: it starts as +0.0, and the zeros of those rows are stored as -0.0. So the
rows are in any copy or checkpoint of it. To spare a search, they are noted beside the tensor too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcopt._base.compat.transforms import writes
from funcopt._base.rows import as_matrix

_BITS = {4: torch.int32, 8: torch.int64}
_noted: Any = WeakIdKeyDictionary()


class Window(NamedTuple):
    """Its number, whether a leaf has had a gradient in it, and whether this call closes it."""

    number: int
    is_seen: bool
    closes: bool

    def rows(self, total: Tensor, was_dense: bool) -> Tensor:
        """Those of a leaf's sum before this call, maybe with repeats. A dense gradient has all."""
        if not (self.is_seen and total.numel()):
            return total.new_empty(0, dtype=torch.int64)
        stamp, rows = _noted.get(total, (None, None))
        if stamp == (self.number, writes(total)):
            return rows  # type: ignore[no-any-return]
        if was_dense:
            return torch.arange(len(total), device=total.device)
        x = torch.view_as_real(total) if total.is_complex() else total
        bits = as_matrix(x.detach()).view(_BITS[x.element_size()])
        return (bits.amin(1) | bits.amax(1)).nonzero()[:, 0]

    def note(self, total: Tensor, rows: Tensor) -> None:
        """They are those of the sum after this call."""
        _noted[total] = (self.number, writes(total)), rows


def marked(rows: Tensor) -> Tensor:
    """With -0.0 for each zero, and the same derivative."""
    return (0 - rows).neg()

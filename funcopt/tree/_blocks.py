"""Tensors that hold a value for each block of a leaf, or for each half of a byte.

The rows of a leaf are cut into blocks, of which the last may be short. Under `fuse`, a kernel works
on one block at a time, so these functions move no memory. They take this rank's own tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from funcopt.tree import _leafwise

BLOCKS, NIBBLES = "blocks", "nibbles"
LARGEST = 128


class Grid(NamedTuple):
    """The elements of a row, and of a block. `size` is even, and at most `LARGEST`."""

    width: int
    size: int

    def stored(self, kind: str) -> int:
        """How many entries a row has."""
        return -(-self.width // (self.size if kind == BLOCKS else 2))

    def start(self, block: int) -> int:
        """The first element of a block, counted through the rows."""
        row, rest = divmod(block, self.stored(BLOCKS))
        return row * self.width + rest * self.size


def _in_groups(x: Tensor, grid: Grid, kind: str, filler: int) -> Tensor:
    """As rows, entries and the elements of each."""
    count, size = grid.stored(kind), grid.size if kind == BLOCKS else 2
    rows = x.reshape(x.numel() // grid.width, grid.width)
    if count * size > grid.width:
        rows = torch.nn.functional.pad(rows, (0, count * size - grid.width), value=filler)
    return rows.view(len(rows), count, size)


def spread(stored: Tensor, kind: str, grid: Grid, shape: torch.Size) -> Tensor:
    """What `stored` holds for each element of a leaf of this shape."""
    if (trace := _leafwise.tracer()) is not None:
        return trace.spread(stored, kind, grid, shape)
    rows = stored.reshape(stored.numel() // grid.stored(kind), grid.stored(kind))
    if kind == BLOCKS:
        each = rows[..., None].expand(*rows.shape, grid.size)
    else:
        each = torch.stack([rows & 15, rows >> 4], -1)
    return each.flatten(1)[:, : grid.width].reshape(shape)


def collect(x: Tensor, kind: str, grid: Grid, shape: torch.Size, beside: Tensor) -> Tensor:
    """Undo `spread`. `beside` is any tensor that was spread from the blocks of this leaf."""
    if (trace := _leafwise.tracer()) is not None:
        return trace.on_blocks(kind, x, beside, shape)
    groups = _in_groups(x, grid, kind, 0)
    kept = groups[..., 0].clone() if kind == BLOCKS else groups[..., 0] | (groups[..., 1] << 4)
    return kept.reshape(shape)


def block_max(x: Tensor, grid: Grid, beside: Tensor) -> Tensor:
    """For each element of an int32 leaf, the largest in its block."""
    if (trace := _leafwise.tracer()) is not None:
        return trace.on_blocks("block_max", x, beside, x.shape)
    return spread(_in_groups(x, grid, BLOCKS, -(2**31)).amax(-1), BLOCKS, grid, x.shape)

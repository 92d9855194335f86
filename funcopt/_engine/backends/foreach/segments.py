"""Cutting rows into the segments that torch's operations take."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._engine.ir.program import Row
from funcopt.tree._blocks import Grid


class Segment(NamedTuple):
    """Elements [begin, end) of one row, or all of several."""

    rows: Sequence[Row]
    begin: int
    end: int


def flat(x: Tensor) -> Tensor:
    """A dense tensor's elements, in their order in memory."""
    return x if x.ndim == 1 else x.as_strided((x.numel(),), (1,))


def on_grid(row: Row, grid: Grid, limit: int) -> Iterator[Segment]:
    """Segments that are whole rows of the grid, or whole blocks of one long row."""
    if grid.width <= limit:
        step = limit // grid.width * grid.width
        yield from (Segment([row], i, min(i + step, row.size)) for i in range(0, row.size, step))
        return
    step = limit // grid.size * grid.size
    for start in range(0, row.size, grid.width):
        end = start + grid.width
        yield from (Segment([row], i, min(i + step, end)) for i in range(start, end, step))


def own_grid(segment: Segment, grid: Grid) -> Grid:
    return Grid(min(grid.width, segment.end - segment.begin), grid.size)


def packed_view(x: Tensor, kind: str, segment: Segment, grid: Grid) -> Tensor:
    """The entries of a tensor of blocks or nibbles that belong to a segment."""
    row, column = divmod(segment.begin, grid.width)
    start, own = (
        row * grid.stored(kind) + Grid(column, grid.size).stored(kind),
        own_grid(segment, grid),
    )
    return flat(x)[start : start + (segment.end - segment.begin) // own.width * own.stored(kind)]


def boxes(begin: int, end: int, run: int, count: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Cut a stretch into boxes `(rounds, entries, run)`, each with its first entry."""
    while begin < end:
        left, entry = end - begin, begin // run % count
        if begin % run or left < run:
            box = 1, 1, min(run - begin % run, left)
        elif entry or left < run * count:
            box = 1, min(count - entry, left // run), run
        else:
            box = left // (run * count), count, run
        yield entry, box
        begin += box[0] * box[1] * box[2]


def segments_of(rows: Sequence[Row], limit: int, gather_below: int) -> Iterator[Segment]:
    """Small leaves are gathered if they differ only along the first axis, so none needs a view."""
    small: dict[Any, list[Row]] = {}
    for row in rows:
        if row.size < gather_below:
            small.setdefault(row.shape[1:] if row.shape else None, []).append(row)
            continue
        length = -(-row.size // -(-row.size // limit))
        yield from (
            Segment([row], i, min(i + length, row.size)) for i in range(0, row.size, length)
        )
    for alike in small.values():
        first = size = 0
        for k, row in enumerate(alike):
            if size + row.size > limit:
                yield Segment(alike[first:k], 0, size)
                first, size = k, 0
            size += row.size
        yield Segment(alike[first:], 0, size)


def gathered(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors)


def scattered(x: Tensor, like: list[Tensor]) -> Sequence[Tensor]:
    """Views that undo `gathered`."""
    return x.split_with_sizes([y.size(0) for y in like]) if like[0].ndim else x.unbind()

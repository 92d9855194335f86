"""Cutting rows into the parts that torch's operations take."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from funcopt._engine.ir.program import Row


class Part(NamedTuple):
    """Elements [begin, end) of one row, or all of several."""

    rows: Sequence[Row]
    begin: int
    end: int


def flat(x: Tensor) -> Tensor:
    """A dense tensor's elements, in their order in memory."""
    return x if x.ndim == 1 else x.as_strided((x.numel(),), (1,))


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


def parts_of(rows: Sequence[Row], limit: int, gather_below: int) -> Iterator[Part]:
    small: list[Row] = []
    size = 0
    for row in rows:
        if row.size >= gather_below:
            length = -(-row.size // -(-row.size // limit))
            yield from (
                Part([row], i, min(i + length, row.size)) for i in range(0, row.size, length)
            )
            continue
        if size + row.size > limit:
            yield Part(small, 0, size)
            small, size = [], 0
        small.append(row)
        size += row.size
    if small:
        yield Part(small, 0, size)

"""Cutting passes into launches, and launches into the pieces that `source` describes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from funcopt._engine.backends.triton.source import (
    BLOCK,
    ENTRIES,
    JOIN_TILES,
    WORDS,
    Case,
    Join,
    Walk,
    WalkAlong,
)
from funcopt._engine.ir.program import STORE, Pass, Program, Row, grid_of, slots_of
from funcopt.tree._blocks import BLOCKS, LARGEST

SHORTEST_PIECE = 4 * BLOCK  # long enough to hide the loads that find its tensors
PIECES = 2**14  # a larger pass gets longer pieces, since one program adds up all their partials
SPLITS = 64  # the most pieces that share the terms of one entry along axes
SERIAL_PIECES = 32  # the most that one program takes in turn, to save launches


def _is_wide(run: int, count: int) -> bool:
    """Whether neighbouring elements soon go to other entries, of which there are many."""
    return run < 64 and count >= 16


def shrunk(run: int, count: int) -> tuple[tuple[int, int], ...]:
    """For each of a trial's rows, a layout of reductions along axes that takes the same kernel."""
    return ((1, 80), (2, 25)) if _is_wide(run, count) else ((8, 3), (5, 3))


class Stage(NamedTuple):
    """Pieces that may run at once. A `small` stage is cheaper to run in turn than to launch."""

    pieces: dict[Case, list[tuple[int, ...]]]
    small: bool


class Tables:
    """The words that the kernels of some passes read.

    Attributes:
        slots: The slot of each entry of the table of addresses. The first is -1, and never null.
        rows: Each row's gate and places, with that table's entries for slots. A reduction's place
            has its first partial where its slot was.
        partials: The number of partials.
        huge: Whether a row is too long to count in 32 bits.
        stages: For each pass, its own stage and the one that joins its reductions.
    """

    def __init__(self, passes: Sequence[Pass]) -> None:
        self.slots = [-1, *slots_of(passes)]
        self._entries = {slot: entry for entry, slot in enumerate(self.slots)}
        self.rows: list[int] = []
        self.partials = 0
        self.huge = any(row.size >= 2**31 for own in passes for x in own for row in x.rows)
        self.stages = [stage for kernels in passes for stage in self._stages(kernels)]

    def _stages(self, kernels: Pass) -> list[Stage]:
        elements = sum(row.size for _, rows in kernels for row in rows)
        length = max(SHORTEST_PIECE, -(-elements // (PIECES * BLOCK)) * BLOCK)
        work: dict[Case, list[tuple[int, ...]]] = {}
        joins: dict[Case, list[tuple[int, ...]]] = {}
        wholes: dict[tuple[str, int, int], list[tuple[int, int]]] = {}
        alongs: dict[tuple[str, int, int], list[tuple[int, int]]] = {}
        for program, rows in kernels:
            walked = not all(output.along for output in program.outputs)
            walks = work.setdefault(Walk(program), []) if walked else []
            for row in rows:
                start = self._add(row)
                size, step = row.size, length
                if (grid := grid_of(program, row)) is not None:
                    size, step = size // grid.width * grid.stored(BLOCKS), length // LARGEST
                begins = range(0, size, step)
                walks += [(start, i, min(i + step, size), n) for n, i in enumerate(begins)]
                for k, (output, (slot, entry, count)) in enumerate(
                    zip(program.outputs, row.outputs)
                ):
                    word = start + 1 + 3 * (len(row.inputs) + k)
                    if output.along:
                        shares = _along(program, k, row, start, length, work)
                        alongs.setdefault((output.action, slot, count), []).append((word, shares))
                    elif output.action != STORE:
                        wholes.setdefault((output.action, slot, entry), []).append(
                            (word, len(begins))
                        )
        for (action, slot, count), words in alongs.items():
            first = self._place(words)
            joins.setdefault(Join(action, True), []).extend(
                (self._entries[slot], first + entry, self.partials, entry, count)
                for entry in range(0, count, JOIN_TILES[True][1])
            )
        for (action, slot, entry), words in wholes.items():
            first = self._place(words)
            joins.setdefault(Join(action, False), []).append(
                (self._entries[slot], first, self.partials, entry)
            )
        singles = all(program.single for program, _ in kernels)
        stages = [(work, singles), (joins, not any(isinstance(x, Join) and x.along for x in joins))]
        return [
            Stage(pieces, simple and sum(map(len, pieces.values())) <= SERIAL_PIECES)
            for pieces, simple in stages
            if pieces
        ]

    def _add(self, row: Row) -> int:
        start = len(self.rows)
        self.rows.append(self._entries[row.gate])
        for slot, a, b in (*row.inputs, *row.outputs):
            self.rows += self._entries[slot], a, b
        return start

    def _place(self, words: list[tuple[int, int]]) -> int:
        """Lay the partials of one reduction's rows side by side. Returns the first."""
        first = self.partials
        for word, count in words:
            self.rows[word] = self.partials
            self.partials += count
        return first


def _along(
    program: Program, k: int, row: Row, start: int, length: int, work: dict[Case, list[Any]]
) -> int:
    """Add the pieces of a reduction along axes. Returns the number of their partials."""
    _, run, count = row.outputs[k]
    width, terms = ENTRIES[_is_wide(run, count)], row.size // count
    depth = BLOCK // width
    share = -(-max(length // width, -(-terms // SPLITS)) // depth) * depth
    begins = range(0, terms, share)
    work.setdefault(WalkAlong(program, k, _is_wide(run, count)), []).extend(
        (start, i, min(i + share, terms), n, entry)
        for n, i in enumerate(begins)
        for entry in range(0, count, width)
    )
    return len(begins) * count


class Grid(NamedTuple):
    """One launch."""

    cases: list[Case]
    pieces: list[tuple[int, ...]]
    serial: bool


def grids(stages: Sequence[Stage], small: Sequence[bool]) -> list[Grid]:
    """A launch for each stage, but one for each run of small ones."""
    found = []
    for is_small, pairs in itertools.groupby(zip(stages, small, strict=True), lambda pair: pair[1]):
        run = [stage for stage, _ in pairs]
        for members in [run] if is_small else [[stage] for stage in run]:
            listed = [pair for stage in members for pair in stage.pieces.items()]
            numbers = {case: n for n, case in enumerate(dict.fromkeys(case for case, _ in listed))}
            if not (serial := len(members) > 1):  # a rare case may be slow, so it starts early
                listed.sort(key=lambda pair: len(pair[1]))
            pieces = [(n, *piece) for case, own in listed for n in [numbers[case]] for piece in own]
            padded = [piece + (0,) * (WORDS - len(piece)) for piece in pieces + [(-1,)] * serial]
            found.append(Grid(list(numbers), padded, serial))
    return found

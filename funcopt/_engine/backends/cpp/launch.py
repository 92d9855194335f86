"""Cutting passes into pieces, and running them all in one native call."""

import ctypes
import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from funcopt._base.compat.engine import parallel_for, usable_threads
from funcopt._engine.backends.base import Launch, Run, Unavailable
from funcopt._engine.backends.cpp import cache, source
from funcopt._engine.ir.program import MAX, STORE, Pass, Program, Row, stretches

TITLE = "C++ kernel"
PIECE = 2**15  # elements that one thread takes at a time
PIECE_OVERHEAD = 128  # what starting a piece costs, in elements
ELEMENTS_PER_PARTIAL = 64
WORK_PER_THREAD = 2**14  # below this, waking a thread costs more than it saves
STREAMED_BYTES = 2**24  # a pass that stores more than this gains nothing from the caches


def require(device: torch.device) -> None:
    if device.type != "cpu":
        raise Unavailable("it runs on the CPU only", "Move the leaves there")
    try:
        parallel_for()
    except (AttributeError, OSError) as error:
        reason = "this build of torch does not lend its threads"
        raise Unavailable(reason, "Install one of torch's own builds", str(error)) from error


def _piece_length(program: Program, row: Row) -> int:
    """A piece keeps partial results of its own, so it is made far longer than they are many."""
    places = [place for output, place in zip(program.outputs, row.outputs) if output.along]
    met_again = [n for _, run, n in places if run < ELEMENTS_PER_PARTIAL and run * n < row.size]
    return PIECE * -(-max(met_again, default=1) * ELEMENTS_PER_PARTIAL // PIECE)


def _places(program: Program, row: Row, streams: bool) -> list[int]:
    """The runner's `Row`. If it `streams`, the outputs that it does not read are marked in `a`."""
    outputs = row.outputs
    if streams:
        read = {place[0] for place in row.inputs}
        outputs = [
            (place[0], place[0] not in read, 0) if output.action == STORE else place
            for output, place in zip(program.outputs, outputs)
        ]
    return [row.gate, *itertools.chain(*row.inputs, *outputs)]


def _pass_fields(kernels: Pass, functions: Sequence[int], alive: list[Any]) -> list[int]:
    """The runner's `Pass`. The arrays at which it points are added to `alive`."""
    pieces, joins, progress, partials = [], [], [], 0
    stored = sum(
        program.nodes[output.node].dtype.itemsize * sum(row.size for row in rows)
        for program, rows in kernels
        for output in program.outputs
        if output.action == STORE
    )
    for (program, rows), function in zip(kernels, functions):
        places = [_places(program, row, stored > STREAMED_BYTES) for row in rows]
        alive.append(table := np.array(places, np.int64))
        done, size = 0, sum(row.size for row in rows)
        for row, address in zip(rows, itertools.count(table.ctypes.data, table.strides[0])):
            reductions = [
                pair for pair in zip(program.outputs, row.outputs) if pair[0].action != STORE
            ]
            for begin, end in stretches(program, row, _piece_length(program, row)):
                first = partials
                for output, (slot, a, b) in reductions:
                    span = (a, 1, 0)
                    if output.along:
                        span = begin // a % b, min(b, (end - 1) // a - begin // a + 1), b
                    joins.append((partials, slot, *span, output.action == MAX))
                    partials += span[1]
                pieces.append((function, address, begin, end, first, partials - first, 0))
                progress.append((done + begin) / size)
            done += row.size
    # Kernels differ in their cost an element, so they are dealt out side by side.
    order = [*np.argsort(progress, kind="stable"), len(pieces)]
    piece_table = np.array([*pieces, (0,) * 7], np.int64)[order]
    piece_table[1:, 6] = np.cumsum(piece_table[:-1, 3] - piece_table[:-1, 2] + PIECE_OVERHEAD)
    join_table = np.array(joins, np.int64).reshape(-1, 6)
    alive += [piece_table, join_table]
    # A pass that writes starts where the reduction before it ended, in what is still cached.
    pacing = max(1, piece_table[-1, 6] // WORK_PER_THREAD), not joins
    return [
        piece_table.ctypes.data,
        len(pieces),
        join_table.ctypes.data,
        len(joins),
        *pacing,
        partials,
    ]


def build(passes: Sequence[Pass], device: torch.device, constants: Sequence[int]) -> Launch:
    texts = [source.kernel(program) for kernels in passes for program, _ in kernels]
    wanted = [("run", source.runner()), *[("work", source.prelude() + text) for text in texts]]
    run, *functions = cache.functions(wanted)
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    run.argtypes, run.restype = (pointer, integer, pointer, pointer, integer, pointer), None
    works: Any = iter([ctypes.cast(function, pointer).value for function in functions])
    alive: list[Any] = []
    table = np.array([_pass_fields(p, [next(works) for _ in p], alive) for p in passes], np.int64)
    first, count, share_out = table.ctypes.data, len(passes), parallel_for()
    most_partials = int(table[:, -1].max())

    def start() -> Run:
        partials = array("d", bytes(8 * most_partials))
        scratch = partials.buffer_info()[0]

        def launch(
            slots: list[Any], addresses: Any, _alive: Any = (alive, table, partials)
        ) -> None:
            run(first, count, addresses.buffer_info()[0], scratch, usable_threads(), share_out)

        return launch

    return Launch(start, [source.prelude(), *texts], atomic=True)

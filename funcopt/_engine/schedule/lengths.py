"""An executable for inputs with another number of rows, made from one that exists, with no trace.

A kernel's program holds no shape, so only the sizes of its rows and of its buffers change. The
caller answers for the chain: its formulas must not depend on the number.
"""

import dataclasses
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from funcopt._engine.ir.program import BROADCAST, ELEMENTS, STORE, Kernel, Place, Program, Row
from funcopt._engine.schedule.builder import Builder, Kernels, launched
from funcopt._engine.schedule.executable import Executable, Step
from funcopt._engine.schedule.layouts import Buffer, contiguous_strides

_RIGID = "Another number of sparse rows may be traced again, since torch works on some of them."


def _uses(program: Program, row: Row) -> Iterator[tuple[int, bool]]:
    """Each slot, and whether the kernel walks its first axis along with the leaf's."""

    def spans(run: int, count: int) -> bool:
        return count > 1 and run * count == row.size

    for (kind, _), (slot, *place) in zip(program.inputs, row.inputs):
        yield slot, kind == ELEMENTS or (kind == BROADCAST and spans(*place))
    for output, (slot, *place) in zip(program.outputs, row.outputs):
        yield slot, output.action == STORE or (output.along and spans(*place))


def _resized(program: Program, row: Row, length: int) -> Row:
    size = row.size // row.shape[0] * length

    def moved(place: Place, repeats: bool) -> Place:
        slot, run, count = place
        if not repeats or run * count != row.size:
            return place
        return (slot, run, size // run) if count > 1 else (slot, size, 1)

    return row._replace(
        size=size,
        shape=torch.Size((length, *row.shape[1:])),
        inputs=[moved(x, kind == BROADCAST) for (kind, _), x in zip(program.inputs, row.inputs)],
        outputs=[moved(x, output.along) for output, x in zip(program.outputs, row.outputs)],
    )


class Resizer:
    """It knows which slots have as many rows as each input that may vary.

    Args:
        builder: That which sealed `executable`.
        varying: Those inputs' numbers of rows, by slot.
    """

    def __init__(
        self, builder: Builder, executable: Executable, varying: Mapping[int, int]
    ) -> None:
        self._executable, self._varying = executable, varying
        self._launches, self._buffers = builder.launches, builder.buffers
        self._backends, self._constants = builder.backends, array("q", executable.constants)
        # Slots that have equally many rows, and the leaf's shape if a kernel ties them.
        ties: list[tuple[Sequence[int], Sequence[int] | None]]
        ties = [(pair, None) for pair in builder.successors]
        unfit = builder.read_by_torch()
        for passes, _ in self._launches.values():
            for program, row in [(x, y) for own in passes for x, rows in own for y in rows]:
                uses = list(_uses(program, row))
                ties.append(([slot for slot, walks in uses if walks], row.shape))
                unfit |= {
                    slot for slot, walks in uses if not walks or program.gridded() is not None
                }
        near = defaultdict(list)
        for tie in ties:
            for slot in tie[0]:
                near[slot].append(tie)
        self._leader: dict[int, int] = {}  # for a slot, the first such input that it is tied to
        self._rigid: set[int] = set()
        for leader, length in varying.items():
            found = [leader]
            while found:
                if (slot := found.pop()) in self._leader:
                    continue
                self._leader[slot] = leader
                found += [x for others, _ in near[slot] for x in others]
                is_walked = all(x is None or x[:1] == (length,) for _, x in near[slot])
                if slot in unfit or not (is_walked and self._has_rows(slot, length)):
                    self._rigid.add(leader)
        if self._rigid:
            executable.report.remarks[_RIGID] = 1

    def _has_rows(self, slot: int, length: int) -> bool:
        if (x := self._buffers.get(slot)) is None:
            return self._varying.get(slot) == length
        return x.shape[:1] == (length,) and x.strides == contiguous_strides(x.shape)

    def resized(self, wanted: Mapping[int, int]) -> Executable | None:
        """For the varying inputs' new numbers of rows. None if that takes a trace."""
        if any(n != wanted[self._leader[slot]] for slot, n in wanted.items()):
            return None
        if any(wanted[slot] != self._varying[slot] for slot in self._rigid):
            return None
        old = self._executable
        lengths = {k: wanted[x] for k, x in self._leader.items() if wanted[x] != self._varying[x]}
        scratch, report = dict(old.scratch), old.report.without_kernels()

        def kernel(program: Program, rows: list[Row]) -> Kernel:
            found = [[lengths[k] for k, _ in _uses(program, x) if k in lengths] for x in rows]
            return Kernel(
                program, [_resized(program, x, n[0]) if n else x for x, n in zip(rows, found)]
            )

        def buffer(slot: int, x: Buffer) -> Buffer:
            return (
                x._replace(shape=torch.Size((lengths[slot], *x.shape[1:])))
                if slot in lengths
                else x
            )

        def steps(own: Sequence[Step]) -> tuple[Step, ...]:
            return tuple((x.changed(buffer) if isinstance(x, Kernels) else x, y) for x, y in own)

        for slot, (passes, device) in self._launches.items():
            passes = [[kernel(*x) for x in own] for own in passes]
            scratch[slot] = launched(self._backends, passes, device, self._constants, report).start
        for slot in lengths.keys() & scratch.keys():
            scratch[slot] = buffer(slot, self._buffers[slot]).make_lasting
        return dataclasses.replace(
            old,
            prepare=steps(old.prepare),
            writes=steps(old.writes),
            scratch=scratch,
            report=report,
        )

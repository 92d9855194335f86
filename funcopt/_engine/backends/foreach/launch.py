"""Running programs in chunks, which bound the temporaries.

A chunk is a list of segments: stretches of a large leaf, whole leaves, and small leaves gathered
into one tensor, since an operation costs more than a small leaf does.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.compat.engine import copy_each, inference_mode
from funcopt._engine.backends.base import Launch, Run
from funcopt._engine.backends.foreach import source
from funcopt._engine.backends.foreach.reductions import Reductions
from funcopt._engine.backends.foreach.segments import (
    Segment,
    boxes,
    flat,
    gathered,
    on_grid,
    own_grid,
    packed_view,
    scattered,
    segments_of,
)
from funcopt._engine.ir.nodes import number_of, tensor_of
from funcopt._engine.ir.program import (
    CONSTANT,
    ELEMENTS,
    POSITIONS,
    SCALAR,
    STORE,
    Pass,
    Program,
    Row,
    grid_of,
)
from funcopt.tree._blocks import BLOCKS, NIBBLES, collect, spread

TITLE = "torch operations"
# A chunk's elements, and those of a leaf that is gathered. The CPU's stay in its cache, and an
# accelerator's hide a launch.
CPU_SIZES, DEVICE_SIZES = (2**18, 2**13), (2**26, 2**16)
BY_POSITION = 2**24  # the most for a program that works out positions, whose temporaries are many


def require(device: torch.device) -> None:
    pass


class _Batch:
    """Rows of one program that have the same constants, and replace the same inputs.

    Attributes:
        apart: The scalar inputs that differ between the rows.
    """

    def __init__(self, program: Program, rows: list[Row], device: torch.device) -> None:
        self.program, self.rows, self.device = program, rows, device
        self.replaced = _replaced(program, rows[0])
        scalars = [k for k, (kind, _) in enumerate(program.inputs) if kind == SCALAR]
        self.apart = tuple([k for k in scalars if len({row.inputs[k] for row in rows}) > 1])
        on_host = device.type == "cpu"
        self.kernel, self.text = source.function(program, self.replaced, self.apart, on_host)
        self.literals = source.literals(program, device)
        places = enumerate(zip(program.inputs, rows[0].inputs))
        self.constants = [(k, x[0], dtype) for k, ((kind, dtype), x) in places if kind == CONSTANT]
        self.by_position, self.has_grid = program.goes_by_position(), program.gridded() is not None
        self.chunks = self._chunks(rows)

    def _chunks(self, rows: list[Row]) -> list[list[Segment]]:
        limit, gather_below = CPU_SIZES if self.device.type == "cpu" else DEVICE_SIZES
        limit = min(limit, BY_POSITION) if self.by_position else limit
        chunks: list[list[Segment]] = []
        room = 0
        segments = segments_of(rows, limit, 0 if self.by_position or self.apart else gather_below)
        if self.has_grid:
            segments = (x for row in rows for x in on_grid(row, self._grid(row), limit))
        for segment in segments:
            if segment.end - segment.begin > room:
                chunks.append([])
                room = limit
            chunks[-1].append(segment)
            room -= segment.end - segment.begin
        return chunks

    def _grid(self, row: Row) -> Any:
        return grid_of(self.program, row)

    def _view(self, x: Tensor, segment: Segment) -> Tensor:
        if segment.end - segment.begin < segment.rows[0].size or self.by_position:
            return x.as_strided(
                (segment.end - segment.begin,), (1,), x.storage_offset() + segment.begin
            )
        return x

    def _read(self, kind: str, k: int, segment: Segment, slots: list[Any]) -> Tensor:
        if len(segment.rows) > 1:
            return gathered([slots[row.inputs[k][0]] for row in segment.rows])
        slot, run, count = segment.rows[0].inputs[k]
        if kind == ELEMENTS:
            return self._view(slots[slot], segment)
        if kind in (BLOCKS, NIBBLES):
            grid, size = self._grid(segment.rows[0]), torch.Size([segment.end - segment.begin])
            stored = packed_view(slots[slot], kind, segment, grid).clone()  # it may be overwritten
            return spread(stored, kind, own_grid(segment, grid), size).contiguous()
        if kind == POSITIONS:
            return torch.arange(segment.begin, segment.end, device=self.device)
        x, cut = flat(slots[slot]), boxes(segment.begin, segment.end, run, count)
        return torch.cat([x[i : i + box[1], None].expand(box).reshape(-1) for i, box in cut])

    def run(self, slots: list[Any], addresses: Any, reductions: Reductions, constant: Any) -> None:
        present = [row for row in self.rows if row.gate < 0 or addresses[row.gate]]
        inputs: dict[int, Any] = {}
        numbers: dict[Any, Any] = {}
        for k, slot, dtype in self.constants:
            numbers[k], inputs[k] = constant(addresses[slot], dtype)
        for k, ((kind, _), (slot, entry, _)) in enumerate(
            zip(self.program.inputs, self.rows[0].inputs)
        ):
            if kind == SCALAR and present:
                inputs[k] = flat(slots[slot])[entry] if slots[slot].ndim else slots[slot]
        vectors = {row.inputs[k][0] for k in self.apart for row in present}
        entries = {x: flat(slots[x]).unbind() if slots[x].ndim else [slots[x]] for x in vectors}
        varying = [(k, kind) for k, (kind, _) in enumerate(self.program.inputs) if k not in inputs]
        for chunk in self.chunks if len(present) == len(self.rows) else self._chunks(present):
            inputs.update(
                {k: [self._read(kind, k, p, slots) for p in chunk] for k, kind in varying}
            )
            for k in self.apart:
                places = [p.rows[0].inputs[k] for p in chunk]
                inputs[k] = torch.stack([entries[slot][entry] for slot, entry, _ in places])
            if self.has_grid:
                inputs[source.GRIDS] = [own_grid(p, self._grid(p.rows[0])) for p in chunk]
            copies: list[tuple[Tensor, Tensor]] = []
            for k, values in enumerate(self.kernel(inputs, numbers, self.literals)):
                if self.program.outputs[k].action != STORE:
                    reductions.add(self.program, k, chunk, values)
                elif values is None:
                    copies += self._stores(k, chunk, inputs[self.replaced[k] or 0], True, slots)
                else:
                    copies += self._stores(k, chunk, values, False, slots)
            for dtype in {x.dtype for x, _ in copies}:  # a GPU joins only copies of one dtype
                copy_each(*zip(*[pair for pair in copies if pair[0].dtype is dtype]))

    def _stores(
        self, k: int, chunk: list[Segment], values: Any, in_place: bool, slots: list[Any]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor that must still be filled, and from what."""
        kind = self.program.stores(self.program.outputs[k])
        for n, segment in enumerate(chunk):
            x = values if isinstance(values, Tensor) else values[n]
            if len(segment.rows) > 1:
                own = [slots[row.outputs[k][0]] for row in segment.rows]
                yield from zip(own, [x] * len(own) if x is values else scattered(x, own))
            elif kind != ELEMENTS:
                grid = self._grid(segment.rows[0])
                target = packed_view(slots[segment.rows[0].outputs[k][0]], kind, segment, grid)
                yield target, collect(x, kind, own_grid(segment, grid), target.shape, x)
            elif not in_place:
                yield self._view(slots[segment.rows[0].outputs[k][0]], segment), x


def _replaced(program: Program, row: Row) -> tuple[int | None, ...]:
    read = {x[0]: k for k, x in enumerate(row.inputs) if program.inputs[k].kind == ELEMENTS}
    return tuple([read.get(slot) for slot, _, _ in row.outputs])


def _batches(kernels: Pass, device: torch.device) -> list[_Batch]:
    """Rows that read the same scalars go together, and so do those that each have their own."""
    batches = []
    for program, rows in kernels:
        varying = program.varying()
        may_differ = all([varying[x.node] for x in program.outputs]) and program.gridded() is None
        alike: dict[Any, list[Row]] = {}
        for row in rows:
            read = [(kind, x) for (kind, _), x in zip(program.inputs, row.inputs)]
            constants, scalars = ([x for kind, x in read if kind == y] for y in (CONSTANT, SCALAR))
            alike.setdefault(((_replaced(program, row), *constants), *scalars), []).append(row)
        for key in [key for key, members in alike.items() if may_differ and len(members) == 1]:
            alike.setdefault((key[0], None), []).extend(alike.pop(key))
        batches += [_Batch(program, members, device) for members in alike.values()]
    return batches


def _start(passes: list[tuple[list[_Batch], set[int]]], device: torch.device) -> Run:
    @functools.cache
    def constant(bits: int, dtype: torch.dtype) -> tuple[Any, Tensor]:
        with inference_mode(False):
            return number_of(bits, dtype), numerics.moved(tensor_of(bits, dtype), device)

    def run(slots: list[Any], addresses: Any) -> None:
        for batches, reduced in passes:
            reductions = Reductions(slots)
            for slot in reduced:
                slots[slot].zero_()
            for batch in batches:
                batch.run(slots, addresses, reductions, constant)
            reductions.close()

    return run


def build(passes: Sequence[Pass], device: torch.device, constants: Sequence[int]) -> Launch:
    ready = []
    for kernels in passes:
        places = [
            pair for p, rows in kernels for row in rows for pair in zip(p.outputs, row.outputs)
        ]
        reduced = {place[0] for output, place in places if output.action != STORE}
        ready.append((_batches(kernels, device), reduced))
    texts = [batch.text for batches, _ in ready for batch in batches]
    return Launch(functools.partial(_start, ready, device), texts)

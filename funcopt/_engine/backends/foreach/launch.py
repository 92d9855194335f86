"""Running programs in chunks, which bound the temporaries.

A chunk is a list of parts: stretches of a large leaf, whole leaves, and small leaves gathered into
one tensor, since an operation costs more than a small leaf does.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._compat.engine import copy_each, gathered, scattered
from funcopt._engine.backends.base import Launch
from funcopt._engine.backends.foreach import source
from funcopt._engine.ir.nodes import number_of, tensor_of
from funcopt._engine.ir.program import (
    BROADCAST,
    CONSTANT,
    ELEMENTS,
    POSITIONS,
    SCALAR,
    STORE,
    SUM,
    Pass,
    Program,
    Row,
)

TITLE = "torch operations"
# A chunk's elements, and those of a leaf that is gathered. The CPU's stay in its cache, and an
# accelerator's hide a launch.
CPU_SIZES, DEVICE_SIZES = (2**18, 2**13), (2**24, 2**16)


class _Part(NamedTuple):
    """Elements [begin, end) of one row, or all of several."""

    rows: Sequence[Row]
    begin: int
    end: int


def require(device: torch.device) -> None:
    pass


def _flat(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,))


def _boxes(begin: int, end: int, run: int, count: int) -> Iterator[tuple[int, tuple[int, ...]]]:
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


def _parts(rows: Sequence[Row], limit: int, gather_below: int) -> Iterator[_Part]:
    small: list[Row] = []
    size = 0
    for row in rows:
        if row.size >= gather_below:
            length = -(-row.size // -(-row.size // limit))
            yield from (
                _Part([row], i, min(i + length, row.size)) for i in range(0, row.size, length)
            )
            continue
        if size + row.size > limit:
            yield _Part(small, 0, size)
            small, size = [], 0
        small.append(row)
        size += row.size
    if small:
        yield _Part(small, 0, size)


class _Batch:
    """Rows of one program that read the same scalars, and replace the same inputs."""

    def __init__(self, program: Program, rows: list[Row], device: torch.device) -> None:
        self.program, self.rows, self.device = program, rows, device
        self.kernel, self.text = source.function(program, _replaced(program, rows[0]))
        self.literals = source.literals(program, device)
        self.numbers, self.constants = {}, {}
        for k, ((kind, dtype), (_, bits, _)) in enumerate(zip(program.inputs, rows[0].inputs)):
            if kind == CONSTANT:
                self.numbers[k] = number_of(bits, dtype)
                self.constants[k] = tensor_of(bits, dtype).to(device)
        kinds = {kind for kind, _ in program.inputs}
        self.by_position = bool(kinds & {BROADCAST, POSITIONS}) or any(
            o.along for o in program.outputs
        )
        self.chunks = self._chunks(rows)

    def _chunks(self, rows: list[Row]) -> list[list[_Part]]:
        limit, gather_below = CPU_SIZES if self.device.type == "cpu" else DEVICE_SIZES
        chunks: list[list[_Part]] = []
        room = 0
        for part in _parts(rows, limit, 0 if self.by_position else gather_below):
            if part.end - part.begin > room:
                chunks.append([])
                room = limit
            chunks[-1].append(part)
            room -= part.end - part.begin
        return chunks

    def _view(self, x: Tensor, part: _Part) -> Tensor:
        if part.end - part.begin < part.rows[0].size or self.by_position:
            return x.as_strided((part.end - part.begin,), (1,), x.storage_offset() + part.begin)
        return x

    def _read(self, kind: str, k: int, part: _Part, slots: list[Any]) -> Tensor:
        if len(part.rows) > 1:
            return gathered([slots[row.inputs[k][0]] for row in part.rows])
        slot, run, count = part.rows[0].inputs[k]
        if kind == ELEMENTS:
            return self._view(slots[slot], part)
        if kind == POSITIONS:
            return torch.arange(part.begin, part.end, device=self.device)
        x, boxes = _flat(slots[slot]), _boxes(part.begin, part.end, run, count)
        return torch.cat([x[i : i + box[1], None].expand(box).reshape(-1) for i, box in boxes])

    def run(self, slots: list[Any], addresses: Any, totals: "_Totals") -> None:
        present = [row for row in self.rows if row.gate < 0 or addresses[row.gate]]
        inputs: dict[int, Any] = dict(self.constants)
        for k, ((kind, _), (slot, entry, _)) in enumerate(
            zip(self.program.inputs, self.rows[0].inputs)
        ):
            if kind == SCALAR and present:
                inputs[k] = _flat(slots[slot])[entry] if slots[slot].ndim else slots[slot]
        varying = [(k, kind) for k, (kind, _) in enumerate(self.program.inputs) if k not in inputs]
        for chunk in self.chunks if len(present) == len(self.rows) else self._chunks(present):
            inputs.update(
                {k: [self._read(kind, k, p, slots) for p in chunk] for k, kind in varying}
            )
            self._deliver(
                chunk, inputs, self.kernel(inputs, self.numbers, self.literals), slots, totals
            )

    def _deliver(
        self,
        chunk: list[_Part],
        inputs: Any,
        results: list[Any],
        slots: list[Any],
        totals: "_Totals",
    ) -> None:
        replaced = _replaced(self.program, chunk[0].rows[0]) if None in results else ()
        for k, (output, result) in enumerate(zip(self.program.outputs, results)):
            in_place = result is None
            values = inputs[replaced[k]] if in_place else result
            targets: list[Tensor] = []
            sources: list[Tensor] = []
            for n, part in enumerate(chunk):
                x = values if isinstance(values, Tensor) else values[n]
                if output.action != STORE:
                    x = x.expand(part.end - part.begin) if x is values else x
                    totals.add(self.program, k, part, x)
                elif len(part.rows) > 1:
                    own = [slots[row.outputs[k][0]] for row in part.rows]
                    targets += own
                    sources += [x] * len(own) if x is values else scattered(x, own)
                elif not in_place:
                    targets.append(self._view(slots[part.rows[0].outputs[k][0]], part))
                    sources.append(x)
            if targets:
                copy_each(targets, sources)


def _replaced(program: Program, row: Row) -> tuple[int | None, ...]:
    read = {x[0]: k for k, x in enumerate(row.inputs) if program.inputs[k].kind == ELEMENTS}
    return tuple([read.get(slot) for slot, _, _ in row.outputs])


class _Totals:
    """The totals of one pass."""

    def __init__(self, slots: list[Any]) -> None:
        self.slots = slots
        self.terms: dict[tuple[int, int, str], list[Tensor]] = {}

    def add(self, program: Program, k: int, part: _Part, x: Tensor) -> None:
        action, _, along = program.outputs[k]
        places = [row.outputs[k] for row in part.rows]
        if along:
            slot, run, count = places[0]
            boxes = list(_boxes(part.begin, part.end, run, count))
            for (first, box), terms in zip(boxes, x.split([a * b * c for _, (a, b, c) in boxes])):
                total = _flat(self.slots[slot])[first : first + box[1]]
                if action == SUM:
                    total.add_(terms.reshape(box).sum((0, 2)))
                else:
                    total.clamp_min_(terms.reshape(box).amax((0, 2)))
            return
        shared = len(set(places)) == 1
        squares = source.squared_node(program, k) is not None
        for (slot, entry, _), y in zip(
            places, [x] if shared else x.split([r.size for r in part.rows])
        ):
            y = _flat(y) if squares and y.ndim != 1 else y
            total = torch.dot(y, y) if squares else _reduced(y, action)
            self.terms.setdefault((slot, entry, action), []).append(total)

    def close(self) -> None:
        targets = [_flat(self.slots[slot])[entry] for slot, entry, _ in self.terms]
        totals = [
            x[0] if len(x) == 1 else _reduced(torch.stack(x), key[2])
            for key, x in self.terms.items()
        ]
        if targets:
            copy_each(targets, totals)


def _reduced(x: Tensor, action: str) -> Tensor:
    return x.sum() if action == SUM else x.amax()


def _batches(kernels: Pass, device: torch.device) -> list[_Batch]:
    batches = []
    for program, rows in kernels:
        uniform = [k for k, (kind, _) in enumerate(program.inputs) if kind in (SCALAR, CONSTANT)]
        alike: dict[Any, list[Row]] = {}
        for row in rows:
            alike.setdefault(
                (_replaced(program, row), *[row.inputs[k] for k in uniform]), []
            ).append(row)
        batches += [_Batch(program, members, device) for members in alike.values()]
    return batches


def _run(passes: list[tuple[list[_Batch], set[int]]], slots: list[Any], addresses: Any) -> None:
    for batches, reduced in passes:
        totals = _Totals(slots)
        for slot in reduced:
            slots[slot].zero_()
        for batch in batches:
            batch.run(slots, addresses, totals)
        totals.close()


def build(passes: Sequence[Pass], device: torch.device) -> Launch:
    ready = []
    for kernels in passes:
        places = [
            pair for p, rows in kernels for row in rows for pair in zip(p.outputs, row.outputs)
        ]
        reduced = {place[0] for output, place in places if output.action != STORE}
        ready.append((_batches(kernels, device), reduced))
    texts = [batch.text for batches, _ in ready for batch in batches]
    return Launch(functools.partial(_run, ready), texts)

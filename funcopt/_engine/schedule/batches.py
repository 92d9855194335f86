"""Sorting work into batches of leaves, so that its temporaries stay within a budget."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from funcopt._core.samples import is_row_major
from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.schedule.builder import Builder
from funcopt._engine.schedule.jobs import Jobs, unloaded
from funcopt._engine.schedule.layouts import Strides, contiguous_strides
from funcopt._engine.schedule.outputs import Output

# Bytes. The rest of the 256 MB that the manual promises is for what torch and a back end take.
BUDGET = 144 * 2**20


def _bytes_of(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)


def _has_other_order(value: Value, strides: Strides | None) -> bool:
    return bool(strides and not is_row_major(value.shape, strides))


def _is_strided(value: Value) -> bool:
    """Whether torch will not make it contiguous, so that whatever reads it may copy it."""
    return value.op is Op.TORCH and _has_other_order(value, value.arg.strides)


def _last_effect(jobs: Sequence[Value]) -> int:
    return max([x.order for x in jobs if x.op is Op.TORCH and x.arg.effect], default=-1)


class Lane:
    """One leaf's work: values to store, and outputs to write once they are stored."""

    def __init__(self) -> None:
        self.wanted: list[Value] = []
        self.outputs: list[Output] = []


class Batches:
    """Leaves are told apart by their gradients."""

    def __init__(self, builder: Builder, jobs: Jobs) -> None:
        self._builder, self._jobs = builder, jobs
        self._known: dict[Value, frozenset[Value]] = {}

    def _gradients(self, values: Collection[Value]) -> frozenset[Value]:
        """Those that reach `values`, other than through a job that joins several leaves."""
        known, reads, stack = self._known, self._data, list(values)
        while stack:
            if (top := stack.pop()) in known:
                continue
            if top.op in (Op.INPUT, Op.FIXED, Op.RETURNED):  # a callback returns them anew
                is_input = top.op is Op.INPUT and top.arg in self._builder.gradients
                known[top] = frozenset(
                    [top] * (is_input or (top.op is Op.RETURNED and top.has_extent))
                )
            elif below := [x for x in reads(top) if x not in known]:
                stack += top, *below
            else:
                known[top] = self._gradients(reads(top))
        return frozenset().union(*[known[x] for x in values if len(known[x]) == 1])

    def _data(self, job: Value) -> frozenset[Value]:
        """What it reads, without the effects that it only comes after."""
        is_effect = job.op is Op.TORCH and job.arg.after
        return frozenset(map(unloaded, job.sources)) if is_effect else self._jobs.reads(job)

    def joins_leaves(self, job: Value) -> bool:
        return len(self._gradients(self._data(job))) > 1

    def hold_much(self, values: Iterable[Value]) -> bool:
        """Whether the temporaries that are stored among them exceed the budget."""
        held = {x for x in values if x in self._builder.stored and x.base.op is not Op.INPUT}
        return _bytes_of(held) > BUDGET

    def fit(self, jobs: Sequence[Value], wanted: Sequence[Value], outputs: list[Output]) -> bool:
        at_most = 2 * _bytes_of(jobs) + _bytes_of(self._copied(outputs))
        return at_most <= BUDGET or self._peak(jobs, wanted, outputs) <= BUDGET

    def _peak(self, jobs: Sequence[Value], wanted: Sequence[Value], outputs: list[Output]) -> int:
        """The most bytes that `jobs` hold at once, if each runs as soon as it can."""
        starts: dict[Value, int] = {}
        ends: dict[Value, int] = {}
        exposed = set(wanted)  # a product reads a transposed matrix where it lies
        for job in jobs:
            reads = self._jobs.reads(job)
            exposed.update(() if job.op is Op.TORCH and job.arg.stacks else reads)
            starts[job] = ends[job] = 1 + max([starts.get(x, -1) for x in reads], default=-1)
            for x in ends.keys() & {*reads, *[x.base for x in reads]}:
                ends[x] = max(ends[x], starts[job])
        ends.update({y: len(jobs) for x in wanted for y in (x, x.base)})
        changes = [0] * (len(jobs) + 2)
        for job, start in starts.items():
            copies = (job in exposed and _is_strided(job)) + self._is_reordered(job)
            size = job.nbytes * ((job.base is job) + copies)
            changes[start] += size
            changes[ends[job] + 1] -= size
        return max(itertools.accumulate(changes)) + _bytes_of(self._copied(outputs))

    def _is_reordered(self, job: Value) -> bool:
        """Whether it reshapes an input that is not row-major, which takes a copy."""
        if job.op is not Op.RESHAPE or (x := job.sources[0]).op is not Op.INPUT:
            return False
        return _has_other_order(x, self._builder.strides(x.arg))

    def _copied(self, outputs: list[Output]) -> set[Value]:
        """The inputs that kernels may have to copy, to walk a leaf's tensors in one order."""
        found: set[Value] = set()
        for output in outputs if self._builder.has_strided_inputs else ():
            loads, shape = output.reads, output.value.shape
            inputs = [x for x in loads if x.op is Op.INPUT and x.shape == shape and x.has_extent]
            orders = {self._builder.strides(x.arg) for x in inputs}
            if any(x.shape != shape and x.shape.numel() > 1 for x in loads):
                orders.add(contiguous_strides(shape))
            found.update(inputs if len(orders) > 1 else ())
        return found

    def _lanes(self, wanted: Sequence[Value], outputs: list[Output]) -> dict[Any, Lane]:
        """By gradient. Work that no gradient reaches goes with the leaf whose tensors it reads."""
        goals: list[tuple[Any, Any]] = [(x, [x]) for x in wanted] + [(x, x.reads) for x in outputs]
        leaves = [self._gradients(reads) for _, reads in goals]
        touched = [
            {*reads, *[x for job in self._jobs.behind(reads) for x in self._jobs.reads(job)]}
            for _, reads in goals
        ]
        readers: dict[Value, set[Value]] = {}
        for own, values in zip(leaves, touched):
            for x in values:
                readers.setdefault(x, set()).update(own)
        lanes: dict[Any, Lane] = {}
        for (goal, reads), own, values in zip(goals, leaves, touched):
            own = own or frozenset().union(*[readers[x] for x in values if len(readers[x]) == 1])
            lane = lanes.setdefault(next(iter(own)) if len(own) == 1 else id(goal), Lane())
            lane.wanted += reads
            lane.outputs += [goal] * isinstance(goal, Output)
        return lanes

    def of(self, wanted: Sequence[Value], outputs: list[Output]) -> list[Lane]:
        """The work in batches.

        Draws keep their order. Otherwise work of no leaf goes first, and then the largest leaves,
        so that memory runs out before any write. Those of one shape go together, to share calls.
        """
        lanes = self._lanes(wanted, outputs)
        jobs = {key: self._jobs.behind(lane.wanted) for key, lane in lanes.items()}
        last_draws = {key: _last_effect(own) for key, own in jobs.items()}
        groups: dict[tuple[int, Any], list[tuple[int, Lane]]] = {}
        claimed: set[Value] = set()
        for key in sorted(lanes, key=last_draws.__getitem__):
            lane, shape = lanes[key], key.shape if isinstance(key, Value) else None
            size = self._peak([x for x in jobs[key] if x not in claimed], lane.wanted, lane.outputs)
            claimed.update(jobs[key])
            groups.setdefault((last_draws[key], shape), []).append((size, lane))

        def rank(key: tuple[int, Any]) -> Any:
            return key[0], key[1] is not None, -max(size for size, _ in groups[key])

        batches, total = [Lane()], 0
        for alike in map(groups.__getitem__, sorted(groups, key=rank)):
            together = sum(size for size, _ in alike)
            for k, (size, lane) in enumerate(alike):
                if total and size and total + (size if k else together) > BUDGET:
                    batches.append(Lane())
                    total = 0
                batches[-1].wanted += lane.wanted
                batches[-1].outputs += lane.outputs
                total += size
        return batches

    def summaries(self, outputs: list[Output], temporaries: set[Value]) -> list[Value]:
        """Virtual values that are ready, and far smaller than the `temporaries` that they read."""
        found, seen, stack = [], set(), [output.value for output in outputs]
        while stack:
            value = stack.pop()
            if value in seen or value.op is not Op.MAP or self._builder.has(value):
                continue
            seen.add(value)
            if self._jobs.needs(value):
                stack += value.sources
                continue
            loads = temporaries & self._jobs.loads(value)
            held = temporaries & {x.base for x in loads}
            if _bytes_of([*held, *filter(_is_strided, loads)]) > 1.5 * value.nbytes:
                found += [value] * value.has_extent
        return found

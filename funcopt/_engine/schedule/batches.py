"""Sorting work into batches of leaves, so that its temporaries stay within a budget."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.schedule.builder import Builder
from funcopt._engine.schedule.jobs import Jobs
from funcopt._engine.schedule.layouts import contiguous_strides, lie_alike
from funcopt._engine.schedule.outputs import Output

# Bytes. The rest of the 256 MB that the manual promises is for what torch and a back end take.
BUDGET = 160 * 2**20


def nbytes(value: Value) -> int:
    return value.shape.numel() * value.dtype.itemsize


def _takes_memory(job: Value) -> bool:
    """A view does if it is not contiguous, since whatever reads it may copy it."""
    if job.op is Op.TORCH and job.arg.view:
        plain = contiguous_strides(job.shape)
        return not lie_alike(job.shape, job.arg.strides or plain, plain)
    return job.op is not Op.RESHAPE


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
        known, reads, stack = self._known, self._jobs.reads, list(values)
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

    def joins_leaves(self, job: Value) -> bool:
        return len(self._gradients(self._jobs.reads(job))) > 1

    def fit(self, jobs: Sequence[Value], wanted: Sequence[Value], outputs: list[Output]) -> bool:
        return self._peak(jobs, wanted, outputs) <= BUDGET

    def _peak(self, jobs: Sequence[Value], wanted: Sequence[Value], outputs: list[Output]) -> int:
        """The most bytes that `jobs` hold at once, if each runs as soon as it can."""
        starts: dict[Value, int] = {}
        ends: dict[Value, int] = {}
        for job in jobs:
            reads = self._jobs.reads(job)
            starts[job] = ends[job] = 1 + max([starts.get(x, -1) for x in reads], default=-1)
            for x in ends.keys() & {*reads, *[x.base for x in reads]}:
                ends[x] = max(ends[x], starts[job])
        ends.update({y: len(jobs) for x in wanted for y in (x, x.base)})
        changes = [0] * (len(jobs) + 2)
        for job, start in starts.items():
            size = nbytes(job) * _takes_memory(job)
            changes[start] += size
            changes[ends[job] + 1] -= size
        return max(itertools.accumulate(changes)) + sum(map(nbytes, self._copied(outputs)))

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
        """The work in batches. Large leaves go first, so that memory runs out before any write."""
        sized: list[tuple[bool, int, Lane]] = []
        claimed: set[Value] = set()
        for key, lane in self._lanes(wanted, outputs).items():
            own = [job for job in self._jobs.behind(lane.wanted) if job not in claimed]
            claimed.update(own)
            sized.append((isinstance(key, Value), self._peak(own, lane.wanted, lane.outputs), lane))
        batches, total = [Lane()], 0
        for _, size, lane in sorted(sized, key=lambda x: (x[0], -x[1] * x[0])):
            if total and size and total + size > BUDGET:
                batches.append(Lane())
                total = 0
            batches[-1].wanted += lane.wanted
            batches[-1].outputs += lane.outputs
            total += size
        return batches

    def summaries(self, outputs: list[Output]) -> list[Value]:
        """Virtual values that are ready, and far smaller than the temporaries that they read."""
        found, seen, stack = [], set(), [output.value for output in outputs]
        while stack:
            value = stack.pop()
            if value in seen or value.op is not Op.MAP or self._builder.has(value):
                continue
            seen.add(value)
            if self._jobs.needs(value):
                stack += value.sources
                continue
            loads = [x.base for x in self._jobs.loads(value) if self._gradients([x])]
            if sum(nbytes(x) for x in set(loads) if x in self._builder.stored) > 2 * nbytes(value):
                found += [value] * value.has_extent
        return found

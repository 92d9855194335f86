"""Putting jobs in order. Whatever is ready for a kernel at one time shares a pass.

If the temporaries of all leaves would not fit the budget, the leaves go through in batches, each as
far as it can: up to a job that joins leaves, or to its writes.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.ir.program import STORE
from funcopt._engine.schedule.batches import Batches, Lane
from funcopt._engine.schedule.builder import Builder, Instruction
from funcopt._engine.schedule.executable import picker
from funcopt._engine.schedule.fusion import Root
from funcopt._engine.schedule.jobs import Jobs, is_collective, runs_in_torch, unloaded
from funcopt._engine.schedule.layouts import Buffer, contiguous_strides
from funcopt._engine.schedule.outputs import Output, route, write
from funcopt._engine.schedule.passes import PassPlanner
from funcopt._engine.schedule.remaining import Remaining
from funcopt._engine.schedule.spills import Spills
from funcopt._engine.schedule.trailing import Trailing, trailing

_BATCHED = "Leaves are worked on in batches, to bound the temporaries."
_KEPT = "Every update is kept until all batches have run, since {}."
_JOINED = "a later stage needs them all at once"


class Scheduler:
    def __init__(self, builder: Builder) -> None:
        self.builder, self._jobs = builder, Jobs(builder.has)
        self._batches, self._spills = Batches(builder, self._jobs), Spills(builder, self._jobs)

    def realize(self, wanted: Sequence[Value], kept: Iterable[Value] = ()) -> None:
        """Have the first step work `wanted` out now, for a trace that needs real tensors.

        If that takes batches, it lets go of temporaries that `kept` does not read. Should the trace
        ask for one of them after all, it is worked out again.
        """
        self._spills.choose(wanted)
        if not (jobs := self._jobs.behind(wanted)):
            return
        first_slot, batched = len(self.builder.slots), self._schedule(wanted, [])
        self._spills.forget_overwritten()
        if batched:
            self._jobs.spill(set(), kept=[x for x in map(unloaded, wanted) if x.op is Op.MAP])
            needed = {*map(unloaded, wanted)}.union(*map(self._jobs.loads, kept))
            needed.update(*map(self._jobs.reads, self._jobs.behind(needed)))
            for job in [job for job in jobs if job not in needed and job.shape.numel() > 1]:
                if self.builder.has(job) and not (job.op is Op.TORCH and job.arg.effect):
                    self.builder.forget(job)
        self.builder.catch_up(first_slot)

    def finish(self, effects: Sequence[Value], outputs: list[Output]) -> None:
        """Schedule the rest of the step. None of it runs yet."""
        self._spills.choose([*effects, *[output.value for output in outputs]])
        route(outputs, self.builder, self._jobs)
        late, goals = trailing(self._jobs, effects, outputs), _goals(effects, outputs)
        if late is None or not self._batches.fit(self._jobs.behind(goals), goals, outputs):
            late = Trailing([], [], [], list(effects))
        early = [output for output in outputs if output not in late.outputs]
        self._schedule([*late.effects, *late.needs], early)
        slots = {job: self.builder.new_slot() for job in late.sums}
        sums = [root for job, slot in slots.items() for root in self._reduction(job, slot)]
        write([output for output in early if not output.written], self.builder, True, sums)
        if slots:
            self.builder.stored.update(slots)
            self._in_waves(self._jobs.behind(_goals([], late.outputs)))
            write(late.outputs, self.builder, last=True)

    def _schedule(self, wanted: Sequence[Value], outputs: list[Output]) -> bool:
        """Store all that is needed, and say if it took batches. Outputs may be written on the way.

        It goes in rounds, from barrier to barrier. Collectives wait for all else, so ranks with
        unlike shards or batches run them alike.
        """
        goals = _goals(wanted, outputs)
        jobs = self._jobs.behind(goals)
        batched = not self._batches.fit(jobs, goals, outputs)
        while True:
            first, blocked = self._jobs.split(jobs, self._is_barrier if batched else is_collective)
            barriers = [job for job in first if not is_collective(job)] or first
            if batched:
                free = [x for x in map(unloaded, wanted) if x not in blocked]
                free += [x for job in barriers for x in self._jobs.needs(job)]
                due = [output for output in outputs if blocked.isdisjoint(output.reads)]
                batches = self._batches.of(free, due)
                self._in_batches(batches, Remaining(self._jobs, jobs, outputs), {*free}, barriers)
                waits = not is_collective(barriers[0]) if barriers else not outputs
                if (waits and len(batches) > 1) or self._keeps_much(jobs, barriers, outputs):
                    self.builder.report.remarks[_KEPT.format(_JOINED)] = 1
            else:
                self._in_waves([job for job in jobs if job not in blocked])
            if not barriers:
                return batched
            alone = [job for job in barriers if is_collective(job) and not job.arg.batch]
            self._in_waves(alone or barriers)
            outputs = [output for output in outputs if not output.written]
            jobs = self._jobs.behind(_goals(wanted, outputs))

    def _keeps_much(self, jobs: list[Value], barriers: list[Value], outputs: list[Output]) -> bool:
        """Whether leaves' results wait for a sum over all, or for a collective that they share."""
        sums = [job for job in jobs if job.op is Op.REDUCE and len(job.sources) > 1]
        waiting = [self._jobs.reads(job) for job in sums if not self._jobs.needs(job)]
        if barriers and all(is_collective(job) and job.arg.batch for job in barriers):
            waiting.append(frozenset().union(*[x.reads for x in outputs if not x.written]))
        return any(map(self._batches.hold_much, waiting))

    def _is_barrier(self, job: Value) -> bool:
        return is_collective(job) or self._batches.joins_leaves(job)

    def _in_batches(
        self, batches: list[Lane], remaining: Remaining, kept: set[Value], barriers: list[Value]
    ) -> None:
        remarks, due = self.builder.report.remarks, []
        for batch in batches:
            self._in_waves(done := self._jobs.behind(batch.wanted))
            remaining.stored(done)
            due += batch.outputs
            if batch is batches[-1] and not barriers:
                break
            if (risk := remaining.risk()) and any(output.donated for output in due):
                if len(batches) > 1 or barriers:
                    remarks[_KEPT.format(f"{risk} could raise")] = 1
            elif (ready := remaining.writable(due)) and any(x.value.has_extent for x in ready):
                write(ready, self.builder, last=False)
                due = [output for output in due if not output.written]
            if len(batches) > 1:
                self._let_go(done, remaining, kept)
            self.builder.flush()  # so that the next batch's buffers are allocated later
        if len(batches) > 1:
            remarks[_BATCHED] = 1

    def _let_go(self, done: list[Value], remaining: Remaining, kept: set[Value]) -> None:
        """Of a batch that must wait, keep no more than its outputs need."""
        waiting = {x: None for job in done for x in remaining.readers(job) if isinstance(x, Output)}
        self._in_waves(self._batches.summaries(list(waiting), set(done)))
        for job in [job for job in done if job.op is Op.MAP and job not in kept]:
            from_inputs = all(x.op is Op.INPUT or not x.shape for x in self._jobs.loads(job))
            if from_inputs and job.has_extent and not remaining.readers(job):
                self.builder.forget(job)  # a kernel can work it out again

    def _in_waves(self, waiting: list[Value]) -> None:
        """Store jobs that need only each other, breadth first."""
        while waiting:
            ready: list[Value] = []
            batched: dict[Any, list[Value]] = {}
            for job in waiting:
                if self._jobs.needs(job):
                    continue
                if not runs_in_torch(job):
                    ready.append(job)
                elif job.op is Op.TORCH and job.arg.batch:
                    batched.setdefault(job.arg.batch, []).append(job)
                else:
                    self._add_call([job])
            if ready:
                stacking = [job for job in waiting if job.op is Op.TORCH and job.arg.stacks]
                stacked = {x.base for job in stacking for x in job.sources}
                self._add_pass(self._spills.joined(self._next_pass(ready, waiting), ready), stacked)
            else:
                for alike in batched.values():
                    self._add_call(alike)
            waiting = [job for job in waiting if not self.builder.has(job)]

    def _next_pass(self, ready: list[Value], waiting: list[Value]) -> list[Value]:
        """Scalars wait as long as they can, so that those of a step tend to share one small pass.

        They go first only if that lets more work on leaves join the pass that is due.
        """
        scalars = [job for job in ready if _is_scalar(job)]
        early = set(scalars)
        for job in waiting if scalars else ():
            on_leaves = not (_is_scalar(job) or runs_in_torch(job))
            if on_leaves and (missing := self._jobs.needs(job)) and early.issuperset(missing):
                return scalars
        return [job for job in ready if job not in early] or scalars

    def _add_call(self, jobs: Sequence[Value]) -> None:
        """One call of torch's: a job's own, or that of a batch."""
        builder, first = self.builder, jobs[0]
        rows = [[builder.slot_of(x) for x in job.sources] for job in jobs]
        targets = [builder.new_slot() for _ in jobs]
        builder.stored.update(zip(jobs, targets))
        if first.op is Op.RESHAPE:
            name, reshape = "reshape", operator.methodcaller("reshape", first.shape)
            run = _alone(reshape, rows, targets)
        elif first.arg.batch:
            name, settings = first.arg.name, [job.arg.setting for job in jobs]
            run = _together(first.arg.fn, rows, targets, settings)
        else:
            name, run = first.arg.name, _alone(first.arg.fn, rows, targets)
        builder.add(Instruction(run, [slot for row in rows for slot in row]))
        builder.report.operations[name] += 1

    def _reduction(self, job: Value, slot: int) -> list[Root]:
        (action, entries, runs), shape = job.arg, job.shape
        buffer = Buffer(shape, contiguous_strides(shape), job.dtype, job.device, True)
        self.builder.allocate(slot, buffer)
        places = [(k, 0) for k in entries] if entries else [(n, shape.numel()) for n in runs]
        return [Root(action, term, slot, place) for term, place in zip(job.sources, places)]

    def _add_pass(self, jobs: Sequence[Value], stacked: set[Value]) -> None:
        builder, roots = self.builder, []
        slots = [builder.new_slot() for _ in jobs]
        spares = self._spills.spares(jobs)
        builder.stacked.update([x for job, x in zip(jobs, slots) if job in stacked and job.of_leaf])
        for job, slot in zip(jobs, slots):
            if job.op is Op.REDUCE:
                roots += self._reduction(job, slot)
            else:
                roots.append(Root(STORE, job, slot, (0, 0), spares.get(job), True))
        (planner := PassPlanner(builder, roots)).add()
        for job, slot in zip(jobs, slots):
            builder.stored[job] = builder.slot_of(spares[job]) if slot in planner.in_place else slot


def _goals(wanted: Sequence[Value], outputs: list[Output]) -> list[Value]:
    return [*map(unloaded, wanted), *[x for output in outputs for x in output.reads]]


def _is_scalar(job: Value) -> bool:
    return not (job.shape or job.op is Op.REDUCE or runs_in_torch(job))


def _alone(fn: Callable[..., Any], rows: list[list[int]], targets: list[int]) -> Any:
    pick, slot = picker(rows[0]), targets[0]

    def run(slots: list[Any], _: Any) -> None:
        slots[slot] = fn(*pick(slots))

    return run


def _together(
    fn: Callable[..., Any], rows: list[list[int]], targets: list[int], settings: list[Any]
) -> Any:
    picks = list(map(picker, rows))

    def run(slots: list[Any], _: Any) -> None:
        for slot, x in zip(targets, fn([pick(slots) for pick in picks], settings)):
            slots[slot] = x

    return run

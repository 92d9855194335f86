"""Deciding when put-off work runs. Whatever is ready for a kernel at one time shares a pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from funcopt._engine.ir.graph import (
    NOTHING,
    Batched,
    Instruction,
    Job,
    Operation,
    Store,
    TotalAlong,
    Totals,
    Value,
)
from funcopt._engine.ir.program import STORE
from funcopt._engine.schedule.fusion import Root
from funcopt._engine.schedule.passes import PassPlanner, contiguous_strides
from funcopt._engine.schedule.plan import Buffer, Plan, picker


def _unfinished(jobs: Iterable[Job]) -> list[Job]:
    """These jobs and all that they need, in the order in which they were made."""
    found: set[Job] = set()
    stack = list(jobs)
    while stack:
        job = stack.pop()
        if job not in found and not job.done:
            found.add(job)
            stack += job.needs
    return sorted(found, key=lambda job: job.order)


def _is_scalar(job: Job) -> bool:
    return isinstance(job, Store) and not job.value.shape


def _next_pass(ready: list[Job], waiting: list[Job]) -> list[Job]:
    """Scalars wait as long as they can, so that those of a step tend to share one small pass.

    They go first only if that lets more work on leaves join the pass that is due.
    """
    scalars = [job for job in ready if _is_scalar(job)]
    early = set(scalars)
    for job in waiting if scalars else ():
        missing = {need for need in job.needs if not need.done}
        if (
            missing
            and missing <= early
            and not (_is_scalar(job) or isinstance(job, Operation | Batched))
        ):
            return scalars
    return [job for job in ready if job not in early] or scalars


class Scheduler:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def stored(self, value: Value) -> frozenset[Job]:
        """Give `value` a slot. Returns the jobs after which its tensor is there."""
        if value.slot < 0:
            value.slot = self.plan.new_slot()
            shape = value.shape
            if value.reshaped is not None:
                reshape = lambda x: x.reshape(shape)  # noqa: E731
                value.job = self.operation("reshape", reshape, [value.reshaped], value.slot)
            else:
                value.job = Store(value)
        return NOTHING if value.job is None else frozenset([value.job])

    def operation(
        self,
        name: str,
        fn: Callable[..., Any],
        values: Sequence[Value],
        slot: int,
        *,
        after: Iterable[Job] = (),
    ) -> Operation:
        """A job that puts `fn(*values)` in `slot`."""
        needs = NOTHING.union(after, *[self.stored(value) for value in values])
        reads = [value.slot for value in values]
        return Operation(needs, Instruction(_applying(fn, reads, slot), reads), name)

    def batched(
        self,
        name: str,
        kind: Any,
        run: Callable[..., Sequence[Any]],
        values: Sequence[Value],
        result: Value,
        *,
        setting: Any = None,
        collective: bool = False,
    ) -> Value:
        """Make `result` that of a `Batched` job on `values`."""
        needs = NOTHING.union(*[self.stored(value) for value in values])
        reads = [value.slot for value in values]
        return self.result_of(
            lambda slot: Batched(needs, name, kind, run, reads, slot, setting, collective), result
        )

    def result_of(self, job: Callable[[int], Job], value: Value) -> Value:
        """Make `value` the result of `job(slot)`."""
        value.slot = self.plan.new_slot()
        value.job = job(value.slot)
        value.needs = frozenset([value.job])
        return value

    def force(self, jobs: Iterable[Job]) -> None:
        """Add these jobs to the plan. Passes run only at its next `flush`."""
        waiting = _unfinished(jobs)
        while waiting:
            ready: list[Job] = []
            batched: list[Batched] = []
            for job in waiting:
                if not all(need.done for need in job.needs):
                    continue
                if isinstance(job, Operation):
                    self.plan.record(job.instruction)
                    self.plan.operations[job.name] += 1
                    job.done = True
                elif isinstance(job, Batched):
                    batched.append(job)
                else:
                    ready.append(job)
            if ready:
                self._add_pass(_next_pass(ready, waiting))
            else:
                # Collectives wait for all else, so ranks with unlike shards batch them alike.
                self._run_together([job for job in batched if not job.collective] or batched)
            waiting = [job for job in waiting if not job.done]

    def _run_together(self, jobs: Sequence[Batched]) -> None:
        kinds: dict[Any, list[Batched]] = {}
        for job in jobs:
            kinds.setdefault(job.kind, []).append(job)
            job.done = True
        for alike in kinds.values():
            reads = [slot for job in alike for slot in job.reads]
            self.plan.record(Instruction(_together(alike), reads))
            self.plan.operations[alike[0].name] += 1

    def _add_pass(self, jobs: Sequence[Job]) -> None:
        roots = []
        for job in jobs:
            if isinstance(job, Store):
                roots.append(Root(STORE, job.value, job.value.slot))
                continue
            assert isinstance(job, (Totals, TotalAlong))
            shape, slot = job.result.shape, job.result.slot
            zeros = Buffer(
                shape, contiguous_strides(shape), job.result.dtype, job.result.device, True
            )
            self.plan.allocate(slot, zeros)
            if isinstance(job, TotalAlong):
                roots.append(Root(job.op, job.terms, slot, (job.run, shape.numel())))
            else:
                terms = [
                    (i * (shape.numel() > 1), x) for i, x in enumerate(job.terms) if x is not None
                ]
                roots += [Root(job.op, term, slot, (entry, 0)) for entry, term in terms]
        planner = PassPlanner(self.plan, roots)
        planner.record()
        for job in jobs:
            job.done = True
            if isinstance(job, Store):
                value = job.value
                self.plan.allows_missing &= planner.gates[value.slot] < 0
                value.call, value.vector, value.positions, value.needs = None, None, False, NOTHING


def _together(jobs: Sequence[Batched]) -> Callable[..., None]:
    picks, settings = [picker(job.reads) for job in jobs], [job.setting for job in jobs]
    fn, targets = jobs[0].run, [job.slot for job in jobs]

    def run(slots: list[Any], _: Any) -> None:
        for slot, x in zip(targets, fn([pick(slots) for pick in picks], settings)):
            slots[slot] = x

    return run


def _applying(fn: Callable[..., Any], reads: Sequence[int], slot: int) -> Callable[..., None]:
    pick = picker(reads)

    def run(slots: list[Any], _: Any) -> None:
        slots[slot] = fn(*pick(slots))

    return run

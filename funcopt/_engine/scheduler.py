"""Deciding when put-off work runs. Whatever is ready for a kernel at one time shares a pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from funcopt._engine.passes import Pass, Root
from funcopt._engine.plan import Plan, picker
from funcopt._engine.programs import ALONG, STORE
from funcopt._engine.values import (
    NOTHING,
    Instruction,
    Job,
    Operation,
    Store,
    TotalAlong,
    Totals,
    Value,
)


def ancestors(jobs: Iterable[Job], *, done_too: bool = False) -> list[Job]:
    """These jobs and all that they need, in the order in which they were made."""
    found: set[Job] = set()
    stack = list(jobs)
    while stack:
        job = stack.pop()
        if job not in found and (done_too or not job.done):
            found.add(job)
            stack += job.needs
    return sorted(found, key=lambda job: job.order)


class Scheduler:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def stored(self, value: Value) -> frozenset[Job]:
        """Give `value` a slot. Returns the jobs after which its tensor is there."""
        if value.slot < 0:
            value.slot = self.plan.new_slot()
            index, shape, device = value.index, value.shape, value.device
            if value.call is not None:
                value.job = Store(value)
            elif value.vector is not None:
                value.job = self.operation(lambda x: x[index].clone(), [value.vector], value.slot)
            elif value.reshaped is not None:
                value.job = self.operation(lambda x: x.reshape(shape), [value.reshaped], value.slot)
            else:
                value.job = self.operation(
                    lambda: torch.arange(shape.numel(), device=device).view(shape), [], value.slot
                )
        return NOTHING if value.job is None else frozenset([value.job])

    def operation(
        self,
        fn: Callable[..., Any],
        values: Sequence[Value],
        slot: int,
        *,
        after: Iterable[Job] = (),
        pure: bool = True,
    ) -> Operation:
        """A job that puts `fn(*values)` in `slot`."""
        needs = NOTHING.union(after, *[self.stored(value) for value in values])
        reads = [value.slot for value in values]
        return Operation(needs, Instruction(_applying(fn, reads, slot), reads), pure)

    def result_of(self, job: Callable[[int], Job], value: Value) -> Value:
        """Make `value` the result of `job(slot)`."""
        value.slot = self.plan.new_slot()
        value.job = job(value.slot)
        value.needs = frozenset([value.job])
        return value

    def force(self, jobs: Iterable[Job]) -> None:
        waiting = ancestors(jobs)
        while waiting:
            ready: list[Job] = []
            for job in waiting:
                if not all(need.done for need in job.needs):
                    continue
                if isinstance(job, Operation):
                    self.plan.record(job.instruction)
                    self.plan.operations += 1
                    job.done = True
                else:
                    ready.append(job)
            self._run_pass(ready)
            waiting = [job for job in waiting if not job.done]

    def _run_pass(self, jobs: Sequence[Job]) -> None:
        roots = []
        for job in jobs:
            if isinstance(job, Store):
                roots.append(Root(STORE, job.value, job.value.slot))
            elif isinstance(job, Totals):
                self.plan.record(_zeroing(job.result))
                terms = [(i, term) for i, term in enumerate(job.terms) if term is not None]
                roots += [Root(job.op, term, job.result.slot, (i, 0)) for i, term in terms]
            elif isinstance(job, TotalAlong):
                self.plan.record(_zeroing(job.result))
                place = job.run, job.result.shape.numel()
                roots.append(Root(job.op + ALONG, job.terms, job.result.slot, place))
        Pass(self.plan, roots).record()
        for job in jobs:
            job.done = True
            if isinstance(job, Store):
                job.value.call, job.value.needs = None, NOTHING
                self.plan.allows_gaps = False


def _zeroing(value: Value) -> Instruction:
    shape, dtype, device = value.shape, value.dtype, value.device
    zeros = _applying(lambda: torch.zeros(shape, dtype=dtype, device=device), [], value.slot)
    return Instruction(zeros, [])


def _applying(fn: Callable[..., Any], reads: Sequence[int], slot: int) -> Callable[..., None]:
    if len(reads) == 1:
        (only,) = reads

        def run(slots: list[Any], _: Any) -> None:
            slots[slot] = fn(slots[only])

    else:
        pick = picker(reads)

        def run(slots: list[Any], _: Any) -> None:
            slots[slot] = fn(*pick(slots))

    return run

"""Storing a virtual value that pass after pass would otherwise work out again.

In an iteration such as `x = x - dot(x, s) * y`, the kernel for each reduction would repeat all the
rounds before it: a new and longer program each time. With each `x` stored, the rounds share one.
"""

from collections.abc import Sequence

from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.schedule.builder import Builder
from funcopt._engine.schedule.jobs import Jobs

ROUNDS = 6  # a shorter iteration is cheaper to repeat than to store


class Spills:
    """Those of one part of a step. Each is stored over the one before it, if that is dead."""

    def __init__(self, builder: Builder, jobs: Jobs) -> None:
        self._builder, self._jobs = builder, jobs
        self._readers: dict[Value, list[Value]] = {}
        self._read_by_goals: set[Value] = set()
        self._overwritten: set[Value] = set()

    def choose(self, goals: Sequence[Value]) -> None:
        jobs = self._jobs
        jobs.spill(set())
        jobs.spill(_iterates(goals, jobs, self._builder))
        self._readers = {x: [] for x in jobs.spilled}
        if jobs.spilled:
            self._read_by_goals = set().union(*map(jobs.reads, goals))
            for job in jobs.behind(goals):
                for x in jobs.reads(job) & jobs.spilled:
                    self._readers[x].append(job)

    def joined(self, chosen: list[Value], ready: list[Value]) -> list[Value]:
        """A pass's jobs. If it stores a spill, it stores all that are ready, and reduces them.

        Reductions along axes wait, since a GPU takes them apart from the stores, in any order.
        """
        if self._jobs.spilled.isdisjoint(chosen):
            return chosen
        spills = dict.fromkeys([x for x in ready if x in self._readers])
        readers = dict.fromkeys([job for x in spills for job in self._readers[x]])
        reductions = [
            job
            for job in readers
            if job.op is Op.REDUCE and job.arg.entries is not None
            if all(x in spills for x in self._jobs.needs(job))
        ]
        return list(dict.fromkeys([*chosen, *spills, *reductions]))

    def spares(self, chosen: Sequence[Value]) -> dict[Value, Value]:
        """For spills among a pass's jobs, an earlier one that nothing else will read."""
        found = {}
        for job in [x for x in chosen if x in self._readers]:
            for old in sorted(self._jobs.reads(job) & self._jobs.spilled, key=lambda x: x.order):
                fits = (old.shape, old.dtype) == (job.shape, job.dtype)
                dead = all(x is job or self._builder.has(x) for x in self._readers[old])
                if fits and dead and not (old in self._overwritten or old in self._read_by_goals):
                    self._overwritten.add(old)
                    found[job] = old
                    break
        return found

    def forget_overwritten(self) -> None:
        """If the trace asks for one of them later, it is worked out again."""
        for value in self._overwritten & self._builder.stored.keys():
            self._builder.forget(value)
        self._overwritten.clear()


def _iterates(goals: Sequence[Value], jobs: Jobs, builder: Builder) -> set[Value]:
    """Those of long iterations, among the virtual values that `goals` need."""
    depths: dict[Value, int] = {}  # how many reductions come before a job, one after another
    for job in jobs.behind(goals):
        needs = jobs.needs(job)
        depths[job] = max([depths[x] + (x.op is Op.REDUCE) for x in needs], default=0)
    if max(depths.values(), default=0) < ROUNDS:
        return set()

    below: dict[Value, list[Value]] = {}  # the virtual sources of each value that a kernel makes
    stack = [job for job in depths if job.op in (Op.MAP, Op.REDUCE)]
    while stack:
        if (top := stack.pop()) not in below:
            sources = [x for x in top.sources if x.op is Op.MAP and not builder.has(x)]
            below[top] = [x for x in sources if x not in depths]
            stack += below[top]
    order = sorted(below, key=lambda x: x.order)

    # An iterate is worked out in more passes than any one value that reads it.
    passes = {x: {depths[x]} if x in depths else set() for x in order}
    most, later, iterates = dict.fromkeys(order, 0), dict.fromkeys(order, 0), set()
    for value in reversed(order):
        if len(passes[value]) > max(most[value], 1):
            iterates.add(value)
        for x in below[value]:
            passes[x] |= passes[value]
            most[x] = max(most[x], len(passes[value]))
            later[x] = max(later[x], later[value] + (value in iterates))
    so_far: dict[Value, int] = {}
    for value in order:
        so_far[value] = max([so_far[x] for x in below[value]], default=0) + (value in iterates)
    long = [x for x in iterates if so_far[x] + later[x] >= ROUNDS]
    return {x for x in long if x.dtype.is_floating_point and not (x.is_step_scalar or x.packing)}

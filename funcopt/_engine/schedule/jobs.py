"""What must be stored before what. A *job* is a value that is to be stored, and is not yet."""

from collections.abc import Callable, Collection, Iterable

from funcopt._engine.ir.graph import Op, Value

_READ_FROM_SOURCE = (Op.ENTRY, Op.RESHAPE, Op.UNPACK, Op.LOAD)


def unloaded(value: Value) -> Value:
    return unloaded(value.sources[0]) if value.op is Op.LOAD else value


def runs_in_torch(job: Value) -> bool:
    return job.op in (Op.TORCH, Op.RESHAPE)


def is_collective(job: Value) -> bool:
    return job.op is Op.TORCH and job.arg.collective


class Jobs:
    """`is_stored(value)` says what is done already. Kernels load the values in `spilled`."""

    def __init__(self, is_stored: Callable[[Value], bool]) -> None:
        self._is_stored = is_stored
        self.spilled: set[Value] = set()  # virtual values that are stored for all that read them
        self._kept: set[Value] = set()  # those that are stored already, and stay so
        self._loads: dict[Value, frozenset[Value]] = {}
        self._reads: dict[Value, frozenset[Value]] = {}

    def spill(self, values: set[Value], kept: Collection[Value] = ()) -> None:
        if kept or values != self.spilled:
            self._kept.update(kept)
            self.spilled, self._reads = values, {}
            self._loads = {x: frozenset([x]) for x in self._kept}

    def _behind_sources(self, value: Value) -> frozenset[Value]:
        return frozenset().union(
            *[{x} if x in self.spilled else self.loads(x) for x in value.sources]
        )

    def loads(self, value: Value) -> frozenset[Value]:
        """What a kernel loads from memory to work `value` out. A long schedule is a deep graph."""
        known, stack = self._loads, [value]
        while stack:
            top = stack.pop()
            if top in known:
                continue
            if top.op not in (Op.MAP, Op.POSITIONS):
                source = top.sources[0] if top.op in _READ_FROM_SOURCE else top
                known[top] = frozenset([unloaded(source)])
            elif below := [x for x in top.sources if x not in known]:
                stack += top, *below
            else:
                known[top] = self._behind_sources(top)
        return known[value]

    def reads(self, job: Value) -> frozenset[Value]:
        """What must be in memory before `job` can be stored."""
        if job not in self._reads:
            if job.op is Op.TORCH:
                found = frozenset(map(unloaded, (*job.sources, *job.arg.after)))
            elif job.op is Op.REDUCE:
                found = self._behind_sources(job)
            else:
                found = self.loads(job)
            self._reads[job] = found
        return self._reads[job]

    def needs(self, job: Value) -> list[Value]:
        return [x for x in self.reads(job) if not self._is_stored(x)]

    def behind(self, wanted: Iterable[Value]) -> list[Value]:
        """The jobs that it takes to store `wanted`, each after those that it needs."""
        found: set[Value] = set()
        stack = list(map(unloaded, wanted))
        while stack:
            job = stack.pop()
            if job not in found and not self._is_stored(job):
                found.add(job)
                stack += self.reads(job)
        return sorted(found, key=lambda job: job.order)

    def split(
        self, jobs: list[Value], is_barrier: Callable[[Value], bool]
    ) -> tuple[list[Value], set[Value]]:
        """The barriers that wait for no other; and all barriers, with those that wait for one."""
        first: list[Value] = []
        blocked: set[Value] = set()
        for job in jobs:
            if not blocked.isdisjoint(self.reads(job)):
                blocked.add(job)
            elif is_barrier(job):
                first.append(job)
                blocked.add(job)
        return first, blocked

"""What must be stored before what. A *job* is a value that is to be stored, and is not yet."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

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
        self._reads: dict[Any, frozenset[Value]] = {}

    def spill(self, values: set[Value], kept: Collection[Value] = ()) -> None:
        if kept or values != self.spilled:
            self._kept.update(kept)
            self.spilled, self._reads = values, {}

    def _loaded_for(self, sources: Iterable[Value]) -> frozenset[Value]:
        found, seen, stack = set(), set(), list(sources)
        while stack:
            value = stack.pop()
            if (op := value.op) is not Op.MAP:
                if op is not Op.POSITIONS:
                    found.add(unloaded(value.sources[0]) if op in _READ_FROM_SOURCE else value)
            elif value in self.spilled or value in self._kept:
                found.add(value)
            elif (call := value.arg[0]) not in seen:
                seen.add(call)
                stack += value.sources
        return frozenset(found)

    def loads(self, value: Value) -> frozenset[Value]:
        """What a kernel loads from memory to work `value` out."""
        if value.op is not Op.MAP or value in self._kept:
            return self._loaded_for([value])
        if (call := value.arg[0]) not in self._reads:
            self._reads[call] = self._loaded_for(value.sources)
        return self._reads[call]

    def reads(self, job: Value) -> frozenset[Value]:
        """What must be in memory before `job` can be stored."""
        if job not in self._reads:
            if job.op is Op.TORCH:
                self._reads[job] = frozenset(map(unloaded, (*job.sources, *job.arg.after)))
            else:
                is_reduction = job.op is Op.REDUCE
                self._reads[job] = (
                    self._loaded_for(job.sources) if is_reduction else self.loads(job)
                )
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

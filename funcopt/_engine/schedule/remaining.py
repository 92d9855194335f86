"""The work that is left while batches go through, and so what may be written or let go of."""

from collections.abc import Iterable
from typing import Any

from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.schedule.jobs import Jobs
from funcopt._engine.schedule.outputs import Output


class Remaining:
    """An index of jobs and outputs. Each drops out once it is stored or written."""

    def __init__(self, jobs: Jobs, left: list[Value], outputs: list[Output]) -> None:
        self._left = set(left)
        self._risky = {job: None for job in left if job.op is Op.TORCH and job.arg.may_raise}
        self._readers: dict[Value, list[Value | Output]] = {}
        readers: list[Any] = [*zip(left, map(jobs.reads, left)), *[(x, x.reads) for x in outputs]]
        for reader, reads in readers:
            for value in {*reads, *[x.base for x in reads]}:
                self._readers.setdefault(value, []).append(reader)

    def stored(self, jobs: Iterable[Value]) -> None:
        for job in jobs:
            self._left.discard(job)
            self._risky.pop(job, None)

    def risk(self) -> str | None:
        """The name of a job that could raise, if one is left."""
        return next((job.arg.name for job in self._risky), None)

    def readers(self, value: Value) -> list[Value | Output]:
        """Those that have still to read `value`, or a view of it."""
        own = self._readers.get(value, [])
        own[:] = [
            x for x in own if not (x.written if isinstance(x, Output) else x not in self._left)
        ]
        return own

    def writable(self, due: list[Output]) -> list[Output]:
        """Those whose inputs nothing else will read. What one pass writes, it may also read."""
        ready = set(due)
        while waiting := [
            x
            for x in ready
            if x.donated and x.replaces and not ready.issuperset(self.readers(x.replaces))
        ]:
            ready.difference_update(waiting)
        return [output for output in due if output in ready]

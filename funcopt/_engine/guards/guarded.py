"""When a chain is walked again, and when a change is refused."""

from collections import deque
from typing import Any

from funcopt._core.protocol import GradientTransformation
from funcopt._engine.guards.findings import Guard
from funcopt._engine.guards.walk import Walk

_STEPS_RUNNING = 8  # at each of which a place may hold a value that it never had
_AS_WRITTEN = "Or take the step as written, with funcopt.step or an optimizer's `fused=False`."


class Guarded:
    """A chain, watched for changes to what its traced code reads."""

    def __init__(self, tx: GradientTransformation) -> None:
        self._tx = tx
        self._walk: Any = None
        self._seen: deque[int] = deque(maxlen=128)  # hashes of keys, and of all that walks found
        self._changed: list[Guard] = []  # at this step, to values that they never had
        self._running: dict[str, int] = {}  # the steps for which each such has needed a trace
        self._before: dict[str, int] = {}
        self._filled: set[str] = set()  # by the last trace
        self._draws: list[Guard] = []

    def current(self) -> Walk:
        """The chain as it is now: the last walk, if nothing has changed. Call it once a step."""
        walk = self._walk
        if self._changed or self._before:
            self._before, self._running, self._changed = self._running, {}, []
        if walk is None or (walk.guards and not all(map(Guard.holds, walk.guards))):
            walk = self._walk_again(walk)
        if walk.draws:
            self._draws = [x._replace(value=x.read()) for x in walk.draws]
        return walk

    def _walk_again(self, old: Walk | None) -> Walk:
        walk = Walk(self._tx)
        if walk.iterators:
            raise _frozen_state("takes values from", *walk.iterators[0])
        key = hash(walk.key)
        values, is_new = hash((key, *walk.floats, *map(id, walk.tensors))), key not in self._seen
        if old is not None and values not in self._seen:
            self._changed = [x for x in old.guards if not x.holds()]
        self._seen += key, values
        self._walk, self._draws = walk, []
        if is_new:  # whether or not the cache has its trace
            self._count()
        return walk

    def _count(self) -> None:
        changed = self._changed
        self._running = {x.place: self._before.get(x.place, 0) + 1 for x in changed}
        if found := {x.place: x.stage for x in changed if self._running[x.place] >= _STEPS_RUNNING}:
            raise RuntimeError(
                f"`{'` and `'.join(found)}`, which {next(iter(found.values()))!r} reads, took a "
                f"new value at each of {_STEPS_RUNNING} steps running, and each value needs a new "
                "trace. Keep a number in a 0-d tensor and change that in place, with `fill_`. "
                + _AS_WRITTEN
            )

    def traced(self) -> bool:
        """Call it after a trace, before anything is written. Whether the trace may be used again.

        One that changed what it reads may not. If it only filled a memo, the next changes nothing.
        State that goes on changing is refused.
        """
        self._count()
        for guard in self._draws:
            if not guard.holds():
                raise _frozen_state("draws from", guard.place, guard.stage)
        changed = [x for x in self._walk.guards if not x.holds()]
        before, self._filled = self._filled, {x.place for x in changed}
        for guard in changed:
            is_again = guard.place in before and type(guard.value) is not tuple
            if is_again or not _may_be_memo(guard):
                self._walk = None
                raise _frozen_state("both changes and uses", guard.place, guard.stage)
        return not changed


def _may_be_memo(guard: Guard) -> bool:
    """A memo is a dict or set that grows, or a place that held no number."""
    if type(guard.value) is tuple:  # the entries of a container
        holder: Any = guard.read.args[0]  # type: ignore[attr-defined]
        return isinstance(holder, dict | set) and len(guard.read()) > len(guard.value)
    return type(guard.value) not in (int, float)


def _frozen_state(does: str, place: str, stage: Any) -> RuntimeError:
    return RuntimeError(
        f"{stage!r} {does} `{place}`, but its code is traced once, so every step would get the "
        "same value. Keep what changes in the stage's state, as tensors such as a `count`, and "
        f"draw with torch. {_AS_WRITTEN}"
    )

"""When a chain is walked again, and when a change is refused."""

from typing import Any

from funcopt._core.protocol import GradientTransformation
from funcopt._engine.guards.places import Guard
from funcopt._engine.guards.walk import Walk

_STEPS_RUNNING = 8  # at each of which a place may hold a value that it never had
_KEYS_KEPT = 256


class Guarded:
    """A chain, watched for changes to what its traced code reads."""

    def __init__(self, tx: GradientTransformation) -> None:
        self._tx = tx
        self._walk: Walk | None = None
        self._keys: dict[int, None] = {}
        self._running: dict[str, int] = {}
        self._self_changed: set[str] = set()

    def current(self) -> Walk:
        """The chain as it is now, which is the last walk if nothing changed. Call it once a step."""
        walk = self._walk
        if walk is not None and (not walk.guards or all(map(Guard.holds, walk.guards))):
            if self._running:
                self._running = {}
            return walk
        changed = [] if walk is None else [x for x in walk.guards if not x.holds()]
        new = Walk(self._tx)
        if new.refusal is not None:
            raise _frozen_state(*new.refusal, "takes values from")
        if walk is not None:
            self._keys[hash(walk.key)] = None
            self._keys = dict.fromkeys(list(self._keys)[-_KEYS_KEPT:])
            changed = [] if hash(new.key) in self._keys else changed
        self._walk = new
        self._running = {x.place: self._running.get(x.place, 0) + 1 for x in changed}
        if restless := [x for x in changed if self._running[x.place] >= _STEPS_RUNNING]:
            raise RuntimeError(
                f"{' and '.join(dict.fromkeys(f'`{x.place}`' for x in restless))}, which "
                f"{restless[0].stage!r} reads, took a new value at each of {_STEPS_RUNNING} steps "
                "running, and each value needs a new trace. Keep a number in a 0-d tensor and "
                f"change that in place, with `fill_`, or work it out from the step count. {_EAGER}"
            )
        return new

    def traced(self) -> bool:
        """Call it after a trace, before anything is written. Whether the trace may be used again.

        One that changed what it reads may not. Filling a cache ends there, so the next trace changes
        nothing. State that goes on changing is refused.
        """
        walk = self._walk
        assert walk is not None
        for guard in walk.draws:
            if not guard.holds():
                self._walk = None
                raise _frozen_state(guard.place, guard.stage, "draws from")
        changed = [x for x in walk.guards if not x.holds()]
        before, self._self_changed = self._self_changed, {x.place for x in changed}
        for guard in changed:
            if id(guard.holder) in walk.tallied or guard.place in before:
                self._walk = None
                raise _frozen_state(guard.place, guard.stage, "both changes and uses")
        return not changed


_EAGER = "Or take the step as written, with funcopt.step or an optimizer's `fused=False`."


def _frozen_state(place: str, stage: Any, does: str) -> RuntimeError:
    return RuntimeError(
        f"{stage!r} {does} `{place}`, but its code is traced once, so every step would get the "
        "same value. Keep what changes in the stage's state, as tensors such as a `count`, and "
        f"draw with torch. {_EAGER}"
    )

"""Branching in mid-step, on a CPU flag that takes work to know.

A plan holds one outcome of each such flag. When a replay finds another, nothing has been written,
and the step starts again under the plan for that outcome. The two plans are the same up to the
flag, so code that runs as written is not called again: its results are handed on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Found(NamedTuple):
    """What a step has found so far: its flags, and the results of its code that ran as written."""

    flags: tuple[bool, ...] = ()
    results: tuple[Any, ...] = ()


class OtherBranch(Exception):
    def __init__(self, found: Found) -> None:
        self.found = found


class Branches:
    """One plan's flags, and the progress of the step that is running it."""

    def __init__(self, found: Found) -> None:
        self.flags: list[bool] = []
        self._calls_before = 0  # calls as written before the last flag; later results are not kept
        self.start(found)

    def start(self, found: Found) -> None:
        self._found, self._calls = found, 0
        self._results: list[Any] = []

    def fits(self, found: Found) -> bool:
        return tuple(self.flags[: len(found.flags)]) == found.flags

    def call(self, fn: Callable[[], Any]) -> Any:
        number, earlier = self._calls, self._found.results
        result = earlier[number] if number < len(earlier) else fn()
        self._calls += 1
        if number < self._calls_before:
            self._results.append(result)
        return result

    def add(self, flag: Any, slot: int) -> Callable[[list[Any], Any], None]:
        """Note the outcome of the flag in `slot`, and return a replay's check of it."""
        number, known = len(self.flags), self._found.flags
        self.flags.append(known[number] if number < len(known) else bool(flag))
        self._calls_before = self._calls

        def check(slots: list[Any], _: Any) -> None:
            if number >= len(self._found.flags) and bool(slots[slot]) != self.flags[number]:
                flags = *self.flags[:number], not self.flags[number]
                raise OtherBranch(Found(flags, tuple(self._results)))

        return check

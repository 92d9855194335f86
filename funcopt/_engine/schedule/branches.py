"""Branching in mid-step, on a CPU flag that takes work to know.

An executable holds one outcome of each such flag. When a step finds another, nothing has been
written, and it starts again under the executable for that outcome. The two are the same up to the
flag, so code that runs as written is not called again: its results are handed on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Found(NamedTuple):
    """What a step has found so far: its flags, and the results of its code that ran as written."""

    flags: tuple[bool, ...] = ()
    results: tuple[Any, ...] = ()


NOTHING_FOUND = Found()


class OtherBranch(Exception):
    def __init__(self, found: Found) -> None:
        self.found = found


class Branches:
    """A step's progress. It keeps the results of its first `kept` calls, which precede a flag."""

    def __init__(self, kept: int = 0, found: Found = NOTHING_FOUND) -> None:
        self._kept = kept
        self.start(found)

    def start(self, found: Found) -> None:
        self.found, self.calls = found, 0
        self._results: list[Any] = []

    def call(self, fn: Callable[[], Any]) -> Any:
        number, earlier = self.calls, self.found.results
        result = earlier[number] if number < len(earlier) else fn()
        self.calls += 1
        if number < self._kept:
            self._results.append(result)
        return result

    def check(self, flag: Any, flags: tuple[bool, ...]) -> None:
        """Go on only if `flag` comes out as the last of `flags`."""
        if len(flags) > len(self.found.flags) and bool(flag) != flags[-1]:
            raise OtherBranch(Found((*flags[:-1], not flags[-1]), tuple(self._results)))

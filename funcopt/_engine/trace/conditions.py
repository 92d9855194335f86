"""Flags that a replay can work out on the host, before it does anything else."""

from collections.abc import Callable
from typing import Any

from funcopt._engine.ir.graph import Value


def _is_there_at_the_start(value: Value) -> bool:
    return value.slot >= 0 and value.job is None and not value.opaque


def reader(flag: Value) -> Callable[[list[Any]], bool] | None:
    """A function from a step's first slots to `flag`; None if that takes a pass or an effect."""
    numbers: dict[Value, int] = {}
    steps: list[tuple[Any, Any]] = []  # a function and its arguments' numbers, or None and a slot
    pending = [flag]
    while pending:
        value = pending[-1]
        if value.recipe is None and not _is_there_at_the_start(value):
            return None
        fn, operands = value.recipe or (None, ())
        if missing := [x for x in operands if x not in numbers]:
            pending += missing
        elif pending.pop() not in numbers:
            numbers[value] = len(steps)
            steps.append((fn, value.slot if fn is None else [numbers[x] for x in operands]))

    def read(slots: list[Any]) -> bool:
        found: list[Any] = []
        for fn, given in steps:
            found.append(slots[given] if fn is None else fn(*[found[k] for k in given]))
        return bool(found[-1])

    return read

"""A finished step, which nothing changes, and the scratch memory in which one caller runs it.

Instructions work on a list of *slots*, which begins with the step's inputs. Kernels find the same
tensors through a table of addresses, by slot.
"""

import operator
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from funcopt._engine.ir.nodes import Setting, bits_of
from funcopt._engine.schedule.branches import NOTHING_FOUND, Found
from funcopt._engine.schedule.report import Report

Slots = list[Any]
Step = tuple[Callable[[Slots, Any], None], Sequence[int]]  # what to run, and the slots to free then


class GuardFailure(Exception):
    """Something that the trace took for granted no longer holds, and nothing is written yet."""


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A fast `[items[i] for i in positions]`."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[i] for i in positions]


def run(steps: Iterable[Step], slots: Slots, addresses: "array[int]") -> None:
    for step, last in steps:
        step(slots, addresses)
        for slot in last:
            slots[slot] = None


@dataclass(frozen=True, eq=False)
class Executable:
    """A step is `prepare`, which changes no input and may raise, and then `writes`.

    Attributes:
        blank: The slots after the inputs, with their constant tensors.
        constants: The table of addresses, with the bits of the kernels' floats.
        scratch: For each slot that a workspace keeps from step to step, what makes it. The first
            slot after the inputs holds the step's `Branches`.
        held: The slots of tensors that stages hold, and `are_held`, a test that others are alike.
        bound: The slots of all the chain's values, those too, each with how to find it in a chain.
        settings: The constants that are floats of the chain.
        uncopied: The held tensors that no written input may alias.
        conditions: What must hold of the first slots: CPU flags come out as in the trace.
        flags: The outcomes of the flags that take work to know.
        written: The inputs that are updated in place.
        renewable: Those of them, such as counts, for which a copy would do.
        atomic: Whether one native call turns the trees given into the results.
        allows_missing: Whether a null address for a gradient just leaves its leaf out.
        uncapturable: Why a CUDA graph of it would not replay rightly.
        results: `results(slots, arguments, addresses)` is `(params, state)`.
        changed: `changed(leaves, inputs, addresses)` gives the tensors that are written.
    """

    prepare: tuple[Step, ...]
    writes: tuple[Step, ...]
    blank: tuple[Any, ...]
    constants: bytes
    scratch: Mapping[int, Callable[[], Any]]
    held: tuple[int, ...]
    are_held: Callable[[Sequence[Tensor]], bool]
    bound: Mapping[int, Callable[[Any], Any]]
    settings: Mapping[int, Setting]
    uncopied: tuple[int, ...]
    conditions: tuple[Callable[[Slots], bool], ...]
    flags: tuple[bool, ...]
    report: Report
    written: tuple[int, ...]
    renewable: frozenset[int]
    atomic: bool
    allows_missing: bool
    uncapturable: str | None
    results: Callable[..., Any]
    changed: Callable[..., Any]


class Workspace:
    """One caller's scratch memory for an executable. Hold `in_use` while it runs.

    `given` has the bound values by slot, and any scratch memory that exists already.
    `floats` are the chain's, unless it is the one that was traced.
    """

    def __init__(
        self, executable: Executable, given: Mapping[int, Any], floats: Sequence[float] = ()
    ) -> None:
        self.executable, self.in_use = executable, threading.Lock()
        self.held: list[Tensor] = [given[slot] for slot in executable.held]
        self.uncopied: list[Tensor] = [given[slot] for slot in executable.uncopied]
        self.holds_objects = any(type(given[slot]) is not float for slot in executable.bound)
        self._rest, addresses = list(executable.blank), array("q", executable.constants)
        inputs = len(addresses) - len(self._rest)
        for slot in executable.bound:
            self._rest[slot - inputs] = given[slot]
        for slot, (place, dtype, _) in executable.settings.items() if floats else ():
            addresses[slot] = bits_of(floats[place], dtype)
        for slot, make in executable.scratch.items():
            self._rest[slot - inputs] = x = given[slot] if slot in given else make()
            addresses[slot] = x.data_ptr() if isinstance(x, Tensor) else 0
        self._addresses = addresses

    def applies(self, inputs: Slots, found: Found = NOTHING_FOUND) -> bool:
        """Whether held tensors are of their kind still, and flags come out as in the trace."""
        executable = self.executable
        if found.flags and executable.flags[: len(found.flags)] != found.flags:
            return False
        if self.held and not executable.are_held(self.held):
            return False
        if not executable.conditions:
            return True
        slots = inputs + self._rest
        return all(holds(slots) for holds in executable.conditions)

    def start(self, inputs: Slots, addresses: "array[int]") -> tuple[Slots, "array[int]"]:
        """A step's slots and addresses, from those of its inputs."""
        return inputs + self._rest, addresses + self._addresses[len(addresses) :]

    def prepare(
        self, inputs: Slots, addresses: "array[int]", found: Found
    ) -> tuple[Slots, "array[int]"]:
        """Run all but the writes. Returns the slots and their addresses."""
        slots, addresses = self.start(inputs, addresses)
        if not self.executable.flags:
            run(self.executable.prepare, slots, addresses)
            return slots, addresses
        self._rest[0].start(found)
        try:
            run(self.executable.prepare, slots, addresses)
        finally:
            self._rest[0].start(NOTHING_FOUND)
        return slots, addresses

    def write(self, slots: Slots, addresses: "array[int]") -> None:
        run(self.executable.writes, slots, addresses)

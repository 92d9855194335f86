"""A traced step, ready to run again."""

import operator
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._compat.engine import is_lazy_zero
from funcopt._engine.values import Instruction


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A fast `[items[i] for i in positions]`."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[i] for i in positions]


def traits(tensors: Sequence[Tensor]) -> list[Any]:
    """All that a plan takes for granted of the tensors that it is given."""
    return [
        x.layout == torch.strided
        and not is_lazy_zero(x)
        and (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg(), x.is_conj())
        for x in tensors
    ]


class Stale(Exception):
    """Code run as written gave results of another kind than when it was traced."""


class NoRehearsal(Exception):
    """The step communicates or draws random numbers, so one more of it would be noticed."""


class Plan:
    """Instructions over a list of slots, which begins with the step's inputs.

    A plan is recorded by running it, so the first step runs each stage and collective just once.
    """

    def __init__(self, inputs: list[Any], addresses: "array[int]") -> None:
        self.inputs = len(inputs)
        self.slots = list(inputs)  # of the step being recorded
        self.addresses = array("q", addresses)
        self.rest: list[Any] = []  # the other slots at the start of a step: constants, or None
        self.instructions: list[Instruction] = []
        self.conditions: list[tuple[Sequence[Instruction], int, bool]] = []
        self.written: list[int] = []  # the inputs that are updated in place
        self.results: Callable[..., Any] = lambda slots, leaves, addresses: None
        self.changed: Callable[..., Any] = lambda leaves, inputs, addresses: ()
        self.gradients: set[int] = set()  # the inputs that are gradients with memory
        self.allows_gaps = True  # whether a null address for one of them just leaves its leaf out
        self.rehearsing = False  # whether the step is recorded only to be thrown away
        self.passes: list[str] = []
        self.remarks: Counter[str] = Counter()
        self.operations = 0
        self._held: list[Tensor] = []
        self._held_traits: list[Any] = []
        self._steps: list[tuple[Callable[..., None], list[int]]] = []

    def new_slot(self, constant: Any = None) -> int:
        self.slots.append(constant)
        self.rest.append(constant)
        return len(self.slots) - 1

    def hold(self, x: Tensor) -> int:
        """A slot for a tensor of a stage's own, whose `data` may be swapped between steps."""
        self._held.append(x)
        self._held_traits += traits([x])
        return self.new_slot(x)

    def record(self, instruction: Instruction, *, is_last: bool = False) -> None:
        self.instructions.append(instruction)
        self.addresses.frombytes(bytes(8 * (len(self.slots) - len(self.addresses))))
        if not (is_last and self.rehearsing):
            instruction.run(self.slots, self.addresses)

    def seal(self, kept: set[int]) -> None:
        """Let go of the recorded step's tensors, and note when each temporary can be freed."""
        needed = set(kept)
        for run, reads in reversed(self.instructions):
            last = [
                slot for slot in set(reads) - needed if slot >= self.inputs and self._is_large(slot)
            ]
            needed.update(last)
            self._steps.append((run, last))
        self._steps.reverse()
        self.slots, self.instructions = [], []

    def _is_large(self, slot: int) -> bool:
        return getattr(self.slots[slot], "ndim", 0) > 0

    def applies(self, inputs: list[Any]) -> bool:
        """Whether held tensors are of their kind still, and CPU flags come out as in the trace."""
        if self._held and traits(self._held) != self._held_traits:
            return False
        for instructions, slot, expected in self.conditions:
            slots = inputs + self.rest
            for instruction in instructions:
                instruction.run(slots, None)
            if bool(slots[slot]) != expected:
                return False
        return True

    def run(self, inputs: list[Any], addresses: "array[int]") -> list[Any]:
        slots = inputs + self.rest
        addresses = addresses + self.addresses[len(addresses) :]
        for run, last in self._steps:
            run(slots, addresses)
            for slot in last:
                slots[slot] = None
        return slots

    def describe(self) -> list[str]:
        remarks = [f"{text} (x{n})" if n > 1 else text for text, n in self.remarks.items()]
        scalars = (
            f"{self.operations} operations on scalars and small tensors run between the kernels."
        )
        return [*self.passes, scalars, *remarks]

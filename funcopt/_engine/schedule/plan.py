"""A traced step, ready to run again."""

import operator
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base.compat.engine import inference_mode, is_lazy_zero
from funcopt._engine.backends.base import Launch
from funcopt._engine.backends.choice import Choice
from funcopt._engine.ir.graph import Instruction
from funcopt._engine.ir.program import Pass, slots_of
from funcopt._engine.schedule.branches import Branches, Found
from funcopt._engine.schedule.report import Report

KEPT_ELEMENTS = 2**16  # a larger temporary is allocated at each step, and freed after its last use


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


class GuardFailure(Exception):
    """Something that the trace took for granted no longer holds, and nothing is written yet."""


class NoRehearsal(Exception):
    """The step communicates or draws random numbers, so one more of it would be noticed."""


class Buffer(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    zeroed: bool = False

    def make(self) -> Tensor:
        x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return x.zero_() if self.zeroed else x


class _Kernels:
    """An instruction: passes with no other work between them.

    Attributes:
        buffers: What it allocates at each step.
        moving: The slots, other than inputs, whose addresses it must read at each step.
    """

    def __init__(
        self, launches: list[Launch], buffers: dict[int, Buffer], moving: list[int]
    ) -> None:
        self.runs = [launch.start() for launch in launches]
        self.atomic = len(launches) == 1 and launches[0].atomic
        self.buffers, self.moving = buffers, moving

    def launch(self, slots: list[Any], addresses: "array[int]") -> None:
        for slot in self.moving:
            addresses[slot] = slots[slot].data_ptr()
        for run in self.runs:
            run(slots, addresses)

    def __call__(self, slots: list[Any], addresses: "array[int]") -> None:
        for slot, buffer in self.buffers.items():
            slots[slot] = buffer.make()
        self.launch(slots, addresses)

    def keep(self, kept: set[int]) -> None:
        self.buffers = {slot: x for slot, x in self.buffers.items() if slot not in kept}
        self.moving = [slot for slot in self.moving if slot not in kept]


class Plan:
    """Instructions over a list of slots, which begins with the step's inputs.

    A plan is recorded by running it, so the first step runs each stage and collective just once.
    It keeps its small temporaries, so only one call at a time may run it. A step is `prepare`,
    which changes no input, and then `write`.
    """

    def __init__(
        self, inputs: list[Any], addresses: "array[int]", backends: Choice, found: Found
    ) -> None:
        self.inputs = len(inputs)
        self.slots = list(inputs)  # of the step being recorded
        self.addresses = array("q", addresses)
        self.rest: list[Any] = []  # the other slots at the start of a step: what is kept, or None
        self.conditions: list[Callable[[list[Any]], bool]] = []
        self.branches = Branches(found)
        self.written: list[int] = []  # the inputs that are updated in place
        # Those of them for which a copy would do, and whether each is a count or the like.
        self.renewable: dict[int, bool] = {}
        self.atomic = False  # whether one native call turns the trees given into the results
        self.results: Callable[..., Any] = lambda slots, call, addresses: None
        self.changed: Callable[..., Any] = lambda leaves, inputs, addresses: ()
        self.gradients: set[int] = set()  # the inputs that are gradients with axes and memory
        self.allows_missing = (
            True  # whether a null address for one of them just leaves its leaf out
        )
        self.rehearsing = False  # whether the step is recorded only to be thrown away
        self.uncapturable: str | None = None  # why a graph of it would not replay rightly
        self.held: list[Tensor] = []
        self.uncopied: list[Tensor] = []  # those held tensors that no written input may alias
        self.report = Report()
        self.remarks: Counter[str] = self.report.remarks
        self.operations: Counter[str] = self.report.operations
        self.in_use = threading.Lock()
        self.streams: dict[torch.device, Any] = {}  # where it last ran
        self._backends = backends
        self._constants: dict[int, int] = {}
        self._held_traits: list[Any] = []
        self._instructions: list[Instruction] = []
        self._exposed: set[int] = set()  # the slots that Python code reads, and so may keep
        self._passes: dict[torch.device, list[Pass]] = {}
        self._buffers: dict[int, Buffer] = {}
        self._steps: list[tuple[Callable[..., None], list[int]]] = []
        self._writes: list[tuple[Callable[..., None], list[int]]] = []
        self._prepared = 0  # how many instructions come before the writes

    def new_slot(self, constant: Any = None) -> int:
        self.slots.append(constant)
        self.rest.append(constant)
        return len(self.slots) - 1

    def constant(self, bits: int) -> int:
        if bits not in self._constants:
            self._constants[bits] = self.new_slot()
        return self._constants[bits]

    def hold(self, x: Tensor) -> int:
        """A slot for a tensor of a stage's own, whose `data` may be swapped between steps."""
        self.held.append(x)
        self._held_traits += traits([x])
        return self.new_slot(x)

    def allocate(self, slot: int, buffer: Buffer) -> None:
        """A tensor for a pass to fill. It may be kept, so it is never an inference tensor."""
        with inference_mode(False):
            self.slots[slot], self._buffers[slot] = buffer.make(), buffer

    def add_pass(self, device: torch.device, kernels: Pass, joins_last: bool) -> None:
        waiting = self._passes.setdefault(device, [])
        if joins_last and waiting:
            waiting[-1] += kernels
        else:
            waiting.append(kernels)

    def flush(self, *, run: bool = True) -> None:
        """Build all the passes that are waiting, and only then run them."""
        self.addresses.frombytes(bytes(8 * (len(self.slots) - len(self.addresses))))
        if not (self._passes or self._buffers):
            return
        for bits, slot in self._constants.items():
            self.addresses[slot] = bits
        launches = []
        for device, passes in self._passes.items():
            with inference_mode(False), torch.no_grad():
                launch, how = self._backends.build(passes, device, self.addresses)
            self.report.add(passes, device, how, launch.sources)
            launches.append(launch)
        used = slots_of([kernels for passes in self._passes.values() for kernels in passes])
        moving = [
            slot for slot in used if slot >= self.inputs and slot not in self._constants.values()
        ]
        kernels = _Kernels(launches, self._buffers, moving)
        self._instructions.append(Instruction(kernels, moving))
        self._passes, self._buffers = {}, {}
        if run:
            kernels.launch(self.slots, self.addresses)

    def note(self, instruction: Instruction) -> None:
        """Add an instruction that has been run already, or is not to be."""
        self._instructions.append(instruction)
        self._exposed.update(instruction.reads)

    def record(self, instruction: Instruction) -> None:
        self.flush()
        self.note(instruction)
        instruction.run(self.slots, self.addresses)

    def decide(self, slot: int) -> bool:
        """The flag in `slot`, on which the rest of the plan depends."""
        self.flush()
        self.note(Instruction(self.branches.add(self.slots[slot], slot), [slot]))
        return self.branches.flags[-1]

    def end(self, copies: Instruction | None) -> None:
        """Add the passes that are waiting, and then `copies`, as the writes. None of it is run."""
        self._prepared = len(self._instructions)
        self.flush(run=False)
        if copies is not None:
            self.note(copies)
        writes = [run for run, _ in self._instructions[self._prepared :]]
        self.atomic = all(isinstance(run, _Kernels) and run.atomic for run in writes)

    def seal(self, results: set[int]) -> None:
        """Let go of the recorded step's tensors, and note when each temporary can be freed."""
        launches = [run for run, _ in self._instructions if isinstance(run, _Kernels)]
        private = (
            {slot for kernels in launches for slot in kernels.buffers} - self._exposed - results
        )
        kept = {slot for slot in private if self.slots[slot].numel() <= KEPT_ELEMENTS}
        for slot in kept:
            self.rest[slot - self.inputs] = self.slots[slot]
            self.addresses[slot] = self.slots[slot].data_ptr()
        for kernels in launches:
            kernels.keep(kept)
        needed = results | kept
        for run, reads in reversed(self._instructions):
            last = [
                slot for slot in set(reads) - needed if slot >= self.inputs and self._is_large(slot)
            ]
            needed.update(last)
            self._steps.append((run, last))
        self._steps.reverse()
        self._steps, self._writes = self._steps[: self._prepared], self._steps[self._prepared :]
        self.slots, self._instructions = [], []
        self.branches.start(Found())

    def _is_large(self, slot: int) -> bool:
        return getattr(self.slots[slot], "ndim", 0) > 0

    def applies(self, inputs: list[Any]) -> bool:
        """Whether held tensors are of their kind still, and CPU flags come out as in the trace."""
        if self.held and traits(self.held) != self._held_traits:
            return False
        slots = inputs + self.rest if self.conditions else inputs
        return all(holds(slots) for holds in self.conditions)

    def prepare(
        self, inputs: list[Any], addresses: "array[int]", found: Found
    ) -> tuple[list[Any], "array[int]"]:
        """Replay all but the writes. Returns the slots and their addresses."""
        slots, addresses = inputs + self.rest, addresses + self.addresses[len(addresses) :]
        if not self.branches.flags:
            _run(self._steps, slots, addresses)
            return slots, addresses
        self.branches.start(found)
        try:
            _run(self._steps, slots, addresses)
        finally:
            self.branches.start(Found())
        return slots, addresses

    def write(self, slots: list[Any], addresses: "array[int]") -> None:
        _run(self._writes, slots, addresses)


def _run(steps: list[Any], slots: list[Any], addresses: "array[int]") -> None:
    for run, last in steps:
        run(slots, addresses)
        for slot in last:
            slots[slot] = None

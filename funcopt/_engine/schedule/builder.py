"""Collecting the instructions of an executable, and giving values their slots."""

import functools
from array import array
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base.compat.engine import inference_mode
from funcopt._engine.backends.base import Launch
from funcopt._engine.backends.choice import Choice
from funcopt._engine.backends.cpp import recycling
from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.ir.nodes import Setting
from funcopt._engine.ir.program import Pass, slots_of
from funcopt._engine.schedule.branches import Branches, Found
from funcopt._engine.schedule.executable import Executable, Slots, Step, Workspace, run
from funcopt._engine.schedule.layouts import Buffer, Strides, likeness
from funcopt._engine.schedule.report import Report

# A workspace keeps temporaries this small, up to this many elements in all. Others are allocated
# at each step, and freed after their last use.
KEPT_ELEMENTS, KEPT_IN_ALL = 2**16, 2**21
WORTH_RECYCLING = 2**12  # new elements in a step; for fewer, the allocator is not compiled


class Instruction(NamedTuple):
    """`run(slots, addresses)`, the slots that it reads, and whether it may keep their tensors."""

    run: Callable[[Slots, Any], None]
    reads: Sequence[int]
    exposes: bool = True


@dataclass(frozen=True)
class Kernels:
    """Passes with no other work between them.

    Attributes:
        launches: The slots of the back ends' functions, one for each device.
        buffers: What it allocates.
        moving: The slots whose addresses it must look up.
        stacks: Slots of equal buffers, which it allocates side by side.
        recycled: What else it allocates, all in one call of `allocate`.
    """

    launches: list[int]
    buffers: dict[int, Buffer]
    moving: list[int]
    atomic: bool
    stacks: dict[Buffer, list[int]]
    recycled: dict[int, Buffer] = field(default_factory=dict)
    allocate: recycling.Allocate | None = None

    def __call__(self, slots: Slots, addresses: "array[int]") -> None:
        if self.allocate and not self.allocate(slots, addresses):
            for slot, buffer in self.recycled.items():  # for torch's own error
                slots[slot] = buffer.make()
                addresses[slot] = slots[slot].data_ptr()
        for slot, buffer in self.buffers.items():
            slots[slot] = buffer.make()
        for buffer, own in self.stacks.items():
            for slot, x in zip(own, buffer.make_stack(len(own))):
                slots[slot] = x
        for slot in self.moving:
            addresses[slot] = slots[slot].data_ptr()
        for slot in self.launches:
            slots[slot](slots, addresses)

    def without(self, kept: Container[int]) -> "Kernels":
        buffers = {slot: x for slot, x in self.buffers.items() if slot not in kept}
        return replace(self, buffers=buffers, moving=[x for x in self.moving if x not in kept])

    def recycling(self) -> "Kernels":
        own = {k: x for k, x in self.buffers.items() if x.device.type == "cpu" and not x.zeroed}
        if not (allocate := own and recycling.allocator(own)):
            return self
        return replace(self.without(own), recycled=own, allocate=allocate)

    def changed(self, change: Callable[[int, Buffer], Buffer]) -> "Kernels":
        """With `change(slot, buffer)` for each buffer that is not in a stack."""
        own, recycled = (
            {k: change(k, x) for k, x in y.items()} for y in (self.buffers, self.recycled)
        )
        allocate = self.allocate and recycling.allocator(recycled)
        return replace(self, buffers=own, recycled=recycled, allocate=allocate)


def launched(
    backends: Choice,
    passes: Sequence[Pass],
    device: torch.device,
    bits: Sequence[int],
    report: Report,
) -> Launch:
    with inference_mode(False), torch.no_grad():
        launch, how = backends.build(passes, device, bits)
    report.add(passes, device, how, launch.sources)
    return launch


class Builder:
    """It also takes the first step, as far as the trace needs real values.

    That step then goes on from there, so it too runs each callback and collective just once, and a
    rank that traces stays in step with one that does not.

    Attributes:
        slots: Those of the first step.
        stored: The slot of each value that an instruction stores.
        gradients: The slots of the gradients that have axes, and are no placeholders.
        stacked: The slots of kernels' results that a batch of products will read.
        gates: For the slot of each result of a kernel, what `PassPlanner` says of its row.
        launches: The passes that each slot of a back end's function runs.
        successors: The slot of each result of the step, with that of the input that it succeeds.
    """

    def __init__(
        self, inputs: Slots, addresses: "array[int]", backends: Choice, found: Found
    ) -> None:
        self.inputs, self.slots, self.addresses = len(inputs), list(inputs), array("q", addresses)
        self.addresses.extend([0] * (len(inputs) - len(addresses)))  # Python values have none
        self.has_strided_inputs = any(
            isinstance(x, Tensor) and not x.is_contiguous() for x in inputs
        )
        self.stored: dict[Value, int] = {}
        self.forgotten: dict[Value, int] = {}
        self.gradients: set[int] = set()
        self.stacked: set[int] = set()
        self.gates: dict[int, int] = {}
        self.launches: dict[int, tuple[list[Pass], torch.device]] = {}
        self.successors: list[Sequence[int]] = []
        self.held: list[int] = []
        self.bound: dict[int, Any] = {}
        self.uncopied: list[int] = []
        self.conditions: list[Callable[[Slots], bool]] = []
        self.flags: tuple[bool, ...] = ()
        self.report = Report()
        self.backends = backends
        self._fixed: dict[Value, int] = {}
        self._constants: dict[int | Setting, int] = {}  # the slot for each float's bits
        self._scratch: dict[int, Callable[[], Any]] = {}
        self.buffers: dict[int, Buffer] = {}
        self._instructions: list[Instruction] = []
        self._waiting: dict[torch.device, list[Pass]] = {}
        self._unallocated: list[int] = []
        self._filling: set[int] = set()  # the slots that the waiting passes write
        self._ran = 0  # the instructions that the first step has run
        self._prepared: int | None = None  # those that come before the first write
        self.branches = self.new_slot(Branches(0, found))
        self._scratch[self.branches] = Branches

    # Slots.

    def new_slot(self, first: Any = None) -> int:
        self.slots.append(first)
        self.addresses.append(0)
        return len(self.slots) - 1

    def has(self, value: Value) -> bool:
        """Whether `value` is in memory after the instructions so far."""
        return value in self.stored or value.op in (Op.INPUT, Op.FIXED, Op.RETURNED)

    def slot_of(self, value: Value) -> int:
        if value.op is Op.LOAD:
            return self.slot_of(value.sources[0])
        if value.op is Op.FIXED:
            if value not in self._fixed:
                self._fixed[value] = self.new_slot(value.arg)
            return self._fixed[value]
        return value.arg if value.op in (Op.INPUT, Op.RETURNED) else self.stored[value]

    def forget(self, value: Value) -> None:
        """Let no later instruction read a stored value."""
        self.forgotten[value] = self.stored.pop(value)

    def hold(self, x: Tensor) -> int:
        """A slot for a tensor of a stage's own, whose `data` may be swapped between steps."""
        self.held.append(self.new_slot(x))
        return self.held[-1]

    def bind(self, x: Any, recipe: Any) -> int:
        """A slot for another value of the chain's. `recipe` takes it from another chain."""
        self.bound[slot := self.new_slot(x)] = recipe
        return slot

    def constant(self, bits: int | Setting) -> int:
        """A slot whose address is a float's bits."""
        if bits not in self._constants:
            self._constants[bits] = self.new_slot()
            self.addresses[-1] = bits.bits if isinstance(bits, Setting) else bits
        return self._constants[bits]

    def allocate(self, slot: int, buffer: Buffer) -> None:
        """A tensor for the next passes to fill."""
        self.buffers[slot] = buffer
        self._unallocated.append(slot)
        self._filling.add(slot)

    def strides(self, slot: int) -> Strides | None:
        """Those of a slot's tensor; None if torch has still to choose them, or negates it."""
        if slot in self.buffers:
            return self.buffers[slot].strides
        x = self.slots[slot]
        return None if x is None or x.is_neg() else tuple(x.stride())

    # Instructions.

    def add_pass(self, device: torch.device, kernels: Pass, joins_last: bool) -> None:
        self._filling.update([x[0] for _, rows in kernels for row in rows for x in row.outputs])
        waiting = self._waiting.setdefault(device, [])
        if joins_last and waiting:
            waiting[-1] += kernels
        else:
            waiting.append(kernels)

    def flush(self) -> None:
        """Build the passes that are waiting, as one instruction."""
        if not (self._waiting or self._unallocated):
            return
        launches, atomic = [], len(self._waiting) == 1
        for device, passes in self._waiting.items():
            launch = launched(self.backends, passes, device, self.addresses, self.report)
            with inference_mode(False), torch.no_grad():
                launches.append(self.new_slot(launch.start()))
            self._scratch[launches[-1]], atomic = launch.start, atomic and launch.atomic
            self.launches[launches[-1]] = passes, device
        used = slots_of([kernels for passes in self._waiting.values() for kernels in passes])
        constants = set(self._constants.values())
        moving = [slot for slot in used if slot >= self.inputs and slot not in constants]
        buffers = {slot: self.buffers[slot] for slot in self._unallocated}
        stacks: dict[Buffer, list[int]] = {}
        for slot in sorted(self.stacked.intersection(buffers)):
            if buffers[slot].can_stack():
                stacks.setdefault(buffers.pop(slot), []).append(slot)
        kernels = Kernels(launches, buffers, moving, atomic, stacks)
        self._instructions.append(Instruction(kernels, moving, exposes=False))
        self._waiting, self._unallocated, self._filling = {}, [], set()

    def add(self, instruction: Instruction, *, overtakes: bool = False) -> None:
        """If it `overtakes`, it goes before the waiting passes, unless it reads their results."""
        if not overtakes or not self._filling.isdisjoint(instruction.reads):
            self.flush()
        self._instructions.append(instruction)

    def note(self, instruction: Instruction) -> None:
        """Add an instruction whose work the first step has just done."""
        self._instructions.append(instruction)
        self._ran = len(self._instructions)

    def catch_up(self, first_slot: int) -> None:
        """Take the first step through the instructions so far.

        It frees the slots from `first_slot` on, but for those that hold a stored value.
        """
        self.flush()
        due, self._ran = self._instructions[self._ran :], len(self._instructions)
        dead = set(range(first_slot, len(self.slots)))
        dead.difference_update(self.stored.values(), self._fixed.values())
        run(_freeing(due, dead), self.slots, self.addresses)

    def decide(self, slot: int) -> bool:
        """The flag in `slot`, on which all later instructions depend."""
        at, branches = self.branches, self.slots[self.branches]
        known = branches.found.flags[len(self.flags) :]
        self.flags = flags = (*self.flags, known[0] if known else bool(self.slots[slot]))
        self._scratch[at] = functools.partial(Branches, branches.calls)
        self.note(Instruction(lambda slots, _: slots[at].check(slots[slot], flags), [slot]))
        return flags[-1]

    def read_by_torch(self) -> set[int]:
        return {k for x in self._instructions if not isinstance(x.run, Kernels) for k in x.reads}

    def begin_writes(self) -> None:
        """The waiting passes write to inputs, so nothing from them on may raise."""
        if self._prepared is None:
            self._prepared = len(self._instructions)

    # The end.

    def seal(self, returned: set[int], in_place: bool, **outputs: Any) -> Executable:
        """`returned` are slots. If `in_place`, the step returns the very trees that it is given."""
        self.begin_writes()
        self.flush()
        exposed = returned.union(*[x.reads for x in self._instructions if x.exposes])
        room = KEPT_IN_ALL
        for slot, buffer in self.buffers.items():
            if slot not in exposed and (size := buffer.shape.numel()) <= min(KEPT_ELEMENTS, room):
                self._scratch[slot], room = buffer.make_lasting, room - size
        # Memory that is kept for reuse would count against a donated step's bound on temporaries.
        recycles = self.backends.uses("cpp") and not outputs["written"]
        recycles &= sum(x.shape.numel() for x in self.buffers.values()) >= WORTH_RECYCLING
        instructions = list(self._instructions)
        for k, x in enumerate(instructions):
            if isinstance(x.run, Kernels):
                kernels = x.run.without(self._scratch)
                instructions[k] = x._replace(run=kernels.recycling() if recycles else kernels)
        lasting = returned.union(self._scratch, self.bound, self._fixed.values())
        steps = _freeing(instructions, set(range(self.inputs, len(self.slots))) - lasting)
        writes = [step for step, _ in steps[self._prepared :]]
        fixed = {slot: value.arg for value, slot in self._fixed.items()}
        constants = array("q", bytes(8 * len(self.slots)))
        for slot in self._constants.values():
            constants[slot] = self.addresses[slot]
        return Executable(
            prepare=tuple(steps[: self._prepared]),
            writes=tuple(steps[self._prepared :]),
            blank=tuple([fixed.get(slot) for slot in range(self.inputs, len(self.slots))]),
            constants=constants.tobytes(),
            scratch=self._scratch,
            held=tuple(self.held),
            are_held=likeness([self.slots[slot] for slot in self.held]),
            bound=self.bound,
            settings={slot: x for x, slot in self._constants.items() if isinstance(x, Setting)},
            uncopied=tuple(self.uncopied),
            conditions=tuple(self.conditions),
            flags=self.flags,
            report=self.report,
            atomic=in_place and len(writes) < 2 and all(getattr(x, "atomic", 0) for x in writes),
            **outputs,
        )

    def workspace(self, executable: Executable) -> Workspace:
        """A workspace that goes on with the first step's scratch memory."""
        made = {slot: x for slot, x in enumerate(self.slots) if x is not None}
        made = {k: x for k, x in made.items() if not (k in self.buffers or k == self.branches)}
        return Workspace(executable, made)

    def resume(
        self, workspace: Workspace, inputs: Slots, addresses: "array[int]"
    ) -> tuple[Slots, "array[int]"]:
        """Take the first step up to its writes, as `Workspace.prepare` takes later ones."""
        slots, addresses = workspace.start(inputs, addresses)
        for slot in range(self.inputs, len(slots)):
            if (x := self.slots[slot]) is not None:
                slots[slot] = x
                addresses[slot] = x.data_ptr() if slot in self.buffers else 0
        self.slots.clear()
        run(workspace.executable.prepare[self._ran :], slots, addresses)
        return slots, addresses


def _freeing(instructions: Sequence[Instruction], temporaries: set[int]) -> list[Step]:
    """Each instruction, with those of `temporaries` that it is the last to read."""
    steps: list[Step] = []
    for step, reads, _ in reversed(instructions):
        steps.append((step, sorted(temporaries.intersection(reads))))
        temporaries.difference_update(reads)
    return steps[::-1]

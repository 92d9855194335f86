"""Planning one pass over memory: grouping results by leaf, and lining up their layouts."""

from collections.abc import Container, Sequence
from typing import Any

import torch

from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.ir.program import (
    BROADCAST,
    ELEMENTS,
    POSITIONS,
    STORE,
    Kernel,
    Pass,
    Place,
    Program,
    Row,
    repeats,
)
from funcopt._engine.schedule.builder import Builder, Instruction
from funcopt._engine.schedule.fusion import FusionGroup, Joined, Root, call_of
from funcopt._engine.schedule.jobs import unloaded
from funcopt._engine.schedule.layouts import (
    Buffer,
    Strides,
    contiguous_strides,
    is_dense,
    lie_alike,
)

SCALARS_IN_A_PROGRAM = 256
# A row's gate, if no gradient's absence concerns it; and if to skip it would be no remedy for that.
UNGATED, MIXED = -1, -2


def _whole(operand: Value) -> Value:
    """The tensor from which a kernel reads it."""
    return operand.sources[0] if operand.op in (Op.ENTRY, Op.RESHAPE, Op.UNPACK) else operand


def _is_common(value: Value, stored: Container[Value], known: dict[Value, bool]) -> bool:
    """Whether it is of no leaf, as an identity matrix is. Any number of leaves may read it."""
    if value.of_leaf or value.base.op is Op.INPUT:
        return False
    if value not in known:
        known[value] = call_of(value, stored) is None or all(
            x.shape != value.shape or _is_common(x, stored, known) for x in value.sources
        )
    return known[value]


def _by_leaf(roots: Sequence[Root], stored: Container[Value]) -> list[list[Root]]:
    """Put roots that read or write the same leaf together, so that one kernel does them all."""
    parent = list(range(len(roots)))
    owner: dict[Any, int] = {}
    known: dict[Value, bool] = {}

    def top(i: int) -> int:
        while parent[i] != i:
            i = parent[i]
        return i

    for i, root in enumerate(roots):
        stack = [root.value] if root.replaces is None else [root.value, root.replaces]
        while stack:
            value = stack.pop()
            call = call_of(value, stored)
            key = value if call is None else call
            if value.is_step_scalar or (
                value is not root.value and _is_common(value, stored, known)
            ):
                continue
            if key in owner:
                a, b = sorted((top(owner[key]), top(i)))
                parent[b] = a
                continue
            owner[key] = i
            if call is not None:
                stack += [
                    x for x in call.operands[: call.row_size or None] if x.shape == call.shape
                ]
    groups: dict[int, list[Root]] = {}
    for i, root in enumerate(roots):
        groups.setdefault(top(i), []).append(root)
    return list(groups.values())


def _grouped(roots: Sequence[Root], stored: Container[Value]) -> list[list[Root]]:
    """A group for each leaf, and one for the scalars that are worked out on each device."""
    others: list[Root] = []
    scalars: dict[torch.device, list[Root]] = {}
    for root in roots:
        if root.action == STORE and call_of(root.value, stored) and root.value.is_step_scalar:
            scalars.setdefault(root.value.device, []).append(root)
        else:
            others.append(root)
    most = SCALARS_IN_A_PROGRAM
    joined = [own[i : i + most] for own in scalars.values() for i in range(0, len(own), most)]
    return [*_by_leaf(others, stored), *joined]


class PassPlanner:
    """Lays out a pass, which `add` gives to the builder.

    Attributes:
        in_place: The slots of roots that go into what they replace.
    """

    def __init__(self, builder: Builder, roots: Sequence[Root]) -> None:
        self._builder = builder
        self.in_place: set[int] = set()
        self._written: dict[Value, int] = {}  # each input that is overwritten, and its group
        self._copies: dict[tuple[int, Buffer, bool], int] = {}
        self._snapshots: dict[int, Root] = {}
        self._new: dict[int, Buffer] = {}
        joined: dict[Any, Joined] = {}
        groups = []
        for number, members in enumerate(_grouped(roots, builder.stored)):
            group = FusionGroup(members, builder.stored)
            if group.key not in joined:
                joined[group.key] = group.join()
            own, operands = joined[group.key], list(group.operands)
            used = [operands[i] for i in own.operands]
            strides = self._strides(members, own.program, used, group.shape)
            outputs = [self._output(root, strides, number) for root in members]
            groups.append((group, own, used, strides, outputs, self._gate(group, members)))
        kernels: dict[int, list[Row]] = {}
        programs: dict[tuple[torch.device, Program], list[Row]] = {}
        for number, (group, own, used, strides, outputs, gate) in enumerate(groups):
            if not (shape := group.shape).numel():
                continue
            if id(own) not in kernels:
                kernels[id(own)] = programs.setdefault((group.device, own.program), [])
            reads = zip(own.program.inputs, used)
            inputs = [self._input(kind, x, shape, strides, number) for (kind, _), x in reads]
            inputs += [(builder.constant(bits), 0, 0) for bits in own.constants]
            kernels[id(own)].append(Row(shape.numel(), inputs, outputs, max(gate, UNGATED), shape))
        self._passes: dict[torch.device, Pass] = {}
        for (device, program), rows in programs.items():
            self._passes.setdefault(device, []).append(Kernel(program, rows))

    def _gate(self, group: FusionGroup, roots: list[Root]) -> int:
        """The slot of the one gradient that a leaf's row formulas read."""
        gates, slots = self._builder.gates, self._builder.gradients
        gradients = [
            x for x in group.operands if (y := _whole(x)).op is Op.INPUT and y.arg in slots
        ]
        rows = [call.row_size > 0 for call in group.calls if call.shape and call.shape.numel()]
        if gradients or any(rows):
            is_own = len(gradients) == 1 and gradients[0].op is Op.INPUT and all(rows)
            gate = gradients[0].arg if is_own else MIXED
        else:
            gate = UNGATED
        # A reduction is made whichever of its rows are skipped.
        gates.update({root.slot: gate for root in roots if root.action == STORE or gate == MIXED})
        return gate

    def _strides(
        self, roots: list[Root], program: Program, operands: list[Value], shape: torch.Size
    ) -> Strides:
        """The order in memory in which the kernel walks this leaf."""
        if not program.goes_by_position():
            replaced = [root.replaces for root in roots if root.replaces is not None]
            read = [x for x, (kind, _) in zip(operands, program.inputs) if kind == ELEMENTS]
            for value in (*replaced, *sorted(read, key=lambda x: x.op is not Op.INPUT)):
                if (strides := self._likely_strides(value)) and is_dense(shape, strides):
                    return strides
        return contiguous_strides(shape)

    def _likely_strides(self, value: Value) -> Strides | None:
        known, value = self._builder.strides(self._builder.slot_of(value)), unloaded(value)
        return value.arg.strides if known is None and value.op is Op.TORCH else known

    def _lies_as(self, value: Value, strides: Strides) -> bool:
        """Whether it is sure to."""
        is_slice = value.op is Op.TORCH and value.arg.keeps_strides
        like = value.sources[0] if is_slice and value.sources[0].op is Op.INPUT else value
        own = self._builder.strides(self._builder.slot_of(like))
        return own is not None and lie_alike(value.shape, own, strides)

    def _output(self, root: Root, strides: Strides, group: int) -> Place:
        old, value = root.replaces, root.value
        strides = contiguous_strides(value.shape) if value.packing else strides
        if old is not None and root.in_place and self._lies_as(old, strides):
            self.in_place.add(root.slot)
            self._written[old] = group
            return self._builder.slot_of(old), 0, 0
        if root.action == STORE:
            self._new[root.slot] = Buffer(value.shape, strides, value.dtype, value.device)
        return root.slot, *root.place

    def _input(
        self, kind: str, value: Value, shape: torch.Size, strides: Strides, group: int
    ) -> Place:
        if kind == POSITIONS:
            return -1, 0, 0
        whole = _whole(value)
        pattern = repeats(value.shape, shape) if kind == BROADCAST else None
        if value.op is Op.UNPACK:
            place, own = tuple(value.arg[1]), whole
        else:
            place = pattern or (value.arg if value.op is Op.ENTRY else 0, 0)
            own = value if value.shape == shape else None  # type: ignore[assignment]
        if kind == ELEMENTS or (kind == BROADCAST and pattern is None):
            slot = self._laid_out(value, shape, strides, remark=True)
            place = (1, shape.numel()) if kind == BROADCAST else place
        else:
            slot = self._laid_out(whole, whole.shape, contiguous_strides(whole.shape))
        is_overwritten = whole.base in self._written and slot == self._builder.slot_of(whole)
        if is_overwritten and self._written.get(own) != group:
            slot = self._snapshot(whole)
        return slot, place[0], place[1]

    def _snapshot(self, value: Value) -> int:
        """The slot of a copy from before this pass, of memory that another row overwrites."""
        if (slot := self._builder.slot_of(value)) not in self._snapshots:
            self._snapshots[slot] = Root(STORE, value.derive(Op.LOAD), self._builder.new_slot())
        return self._snapshots[slot].slot

    def _laid_out(
        self, value: Value, shape: torch.Size, strides: Strides, remark: bool = False
    ) -> int:
        """The slot of `value`, or of a copy if it may not lie as the kernel walks."""
        slot = self._builder.slot_of(value)
        if value.shape == shape and self._lies_as(value, strides):
            return slot
        may_serve = value.shape == shape and value.base not in self._written
        key = slot, Buffer(shape, strides, value.dtype, value.device), may_serve
        if key not in self._copies:
            self._copies[key] = self._builder.new_slot()
            likely = self._likely_strides(value) or contiguous_strides(value.shape)
            if remark and not (value.shape == shape and lie_alike(shape, likely, strides)):
                remarks = self._builder.report.remarks
                remarks["A tensor is copied, as its strides differ from its leaf's."] += 1
        return self._copies[key]

    def add(self, *, joins_last: bool = False) -> None:
        """`joins_last` is for a pass that needs nothing from the one before it."""
        builder, copies, gradients = self._builder, self._copies, self._builder.gradients

        def copy(slots: list[Any], addresses: Any) -> None:
            for (source, buffer, may_serve), slot in copies.items():
                x = slots[source]
                if source in gradients and not addresses[source]:
                    x = buffer.make()
                elif not (may_serve and buffer.fits(x)):
                    x = buffer.make().copy_(x)
                slots[slot] = x

        if copies:
            builder.add(Instruction(copy, [key[0] for key in copies]), overtakes=True)
        if self._snapshots:
            PassPlanner(builder, list(self._snapshots.values())).add(joins_last=True)
        for slot, buffer in self._new.items():
            builder.allocate(slot, buffer)
        for device, kernels in self._passes.items():
            builder.add_pass(device, kernels, joins_last)

"""Planning one pass over memory: grouping results by leaf, and lining up their layouts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._engine.ir.graph import Instruction, Value
from funcopt._engine.ir.program import (
    BROADCAST,
    ELEMENTS,
    POSITIONS,
    SCALAR,
    STORE,
    Kernel,
    Pass,
    Place,
    Program,
    Row,
    repeats,
)
from funcopt._engine.schedule.fusion import FusionGroup, Joined, Root
from funcopt._engine.schedule.plan import Buffer, Plan

SCALARS_IN_A_PROGRAM = 256


def _is_common(value: Value) -> bool:
    """Whether it is of no leaf, as an identity matrix is. Any number of leaves may read it."""
    if value.of_leaf or value.base is not None:
        return False
    return value.call is None or all(
        x.shape != value.shape or _is_common(x) for x in value.call.operands
    )


def _by_leaf(roots: Sequence[Root]) -> list[list[Root]]:
    """Put roots that read or write the same leaf together, so that one kernel does them all."""
    parent = list(range(len(roots)))
    owner: dict[Any, int] = {}

    def top(i: int) -> int:
        while parent[i] != i:
            i = parent[i]
        return i

    for i, root in enumerate(roots):
        stack = [root.value] if root.replaces is None else [root.value, root.replaces]
        while stack:
            value = stack.pop()
            call = value.call
            key = value if call is None else call
            if value.is_step_scalar or (value is not root.value and _is_common(value)):
                continue
            if key in owner:
                a, b = sorted((top(owner[key]), top(i)))
                parent[b] = a
                continue
            owner[key] = i
            if call is not None:
                stack += [x for x in call.operands[: call.row_size] if x.shape == call.shape]
    groups: dict[int, list[Root]] = {}
    for i, root in enumerate(roots):
        groups.setdefault(top(i), []).append(root)
    return list(groups.values())


def _grouped(roots: Sequence[Root]) -> list[list[Root]]:
    """A group for each leaf, and one for the scalars that are worked out on each device."""
    others: list[Root] = []
    scalars: dict[torch.device, list[Root]] = {}
    for root in roots:
        if root.action == STORE and root.value.call is not None and root.value.is_step_scalar:
            scalars.setdefault(root.value.device, []).append(root)
        else:
            others.append(root)
    most = SCALARS_IN_A_PROGRAM
    joined = [own[i : i + most] for own in scalars.values() for i in range(0, len(own), most)]
    return [*_by_leaf(others), *joined]


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def _is_dense(x: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order, as they are stored."""
    if x.is_neg():
        return False
    if x.is_contiguous():
        return True
    expected = 1
    for step, size in sorted((step, size) for step, size in zip(x.stride(), x.shape) if size > 1):
        if step != expected:
            return False
        expected *= size
    return True


def _lies_as(x: Tensor, strides: tuple[int, ...]) -> bool:
    own = x.stride()
    same = own == strides or all(a == b or n == 1 for a, b, n in zip(own, strides, x.shape))
    return (same or not x.numel()) and not x.is_neg()


class PassPlanner:
    """Lays out a pass, which `record` adds to the plan.

    Attributes:
        in_place: The slots of roots that go into what they replace.
        gates: For each root's slot, its row's gate.
    """

    def __init__(self, plan: Plan, roots: Sequence[Root]) -> None:
        self.plan = plan
        self.in_place: set[int] = set()
        self.gates: dict[int, int] = {}
        self._written: dict[Value, int] = {}  # each input that is overwritten, and its group
        self._copies: dict[tuple[int, Buffer], int] = {}
        self._snapshots: dict[int, Root] = {}
        self._new: dict[int, Buffer] = {}
        joined: dict[Any, Joined] = {}
        groups = []
        for number, group in enumerate(_grouped(roots)):
            outline = FusionGroup(group)
            if outline.key not in joined:
                joined[outline.key] = outline.join()
            own, operands = joined[outline.key], list(outline.operands)
            used = [operands[i] for i in own.operands]
            strides, gate = (
                self._strides(group, own.program, used, outline.shape),
                self._gate(outline, group),
            )
            outputs = [self._output(root, strides, number) for root in group]
            groups.append((outline.shape, outline.device, own, used, strides, outputs, gate))
        kernels: dict[int, list[Row]] = {}
        programs: dict[tuple[torch.device, Program], list[Row]] = {}
        for number, (shape, device, own, used, strides, outputs, gate) in enumerate(groups):
            if not shape.numel():
                continue
            if id(own) not in kernels:
                kernels[id(own)] = programs.setdefault((device, own.program), [])
            reads = zip(own.program.inputs, used)
            inputs = [self._input(kind, x, shape, strides, number) for (kind, _), x in reads]
            inputs += [(plan.constant(bits), 0, 0) for bits in own.constants]
            kernels[id(own)].append(Row(shape.numel(), inputs, outputs, gate))
        self.passes: dict[torch.device, Pass] = {}
        for (device, program), rows in programs.items():
            self.passes.setdefault(device, []).append(Kernel(program, rows))

    def _gate(self, outline: FusionGroup, group: list[Root]) -> int:
        gradients = [x.slot for x in outline.operands if x.slot in self.plan.gradients]
        if gradients or any(call.on_leaf for call in outline.calls):
            self.plan.allows_missing &= len(gradients) == 1
        gate = gradients[0] if gradients else -1
        self.gates.update((root.slot, gate) for root in group)
        return gate

    def _strides(
        self, group: list[Root], program: Program, operands: list[Value], shape: torch.Size
    ) -> Any:
        """The order in memory in which the kernel walks this leaf."""
        kinds = [kind for kind, _ in program.inputs]
        if not program.goes_by_position():
            replaced = [root.replaces for root in group if root.replaces is not None]
            for value in (*replaced, *(x for x, k in zip(operands, kinds) if k == ELEMENTS)):
                if _is_dense(self.plan.slots[value.slot]):
                    return self.plan.slots[value.slot].stride()
        return contiguous_strides(shape)

    def _output(self, root: Root, strides: tuple[int, ...], group: int) -> Place:
        old, value = root.replaces, root.value
        strides = contiguous_strides(value.shape) if value.packing else strides
        if old is not None and root.in_place and _lies_as(self.plan.slots[old.slot], strides):
            self.in_place.add(root.slot)
            self._written[old] = group
            return old.slot, 0, 0
        if root.action == STORE:
            self._new[root.slot] = Buffer(value.shape, strides, value.dtype, value.device)
        return root.slot, *root.place

    def _input(
        self, kind: str, value: Value, shape: torch.Size, strides: tuple[int, ...], group: int
    ) -> Place:
        if kind == POSITIONS:
            return -1, 0, 0
        if value.spreads is not None:
            whole, _, grid = value.spreads
            slot = self._laid_out(whole, whole.shape, contiguous_strides(whole.shape))
            shared = whole.base in self._written and self._written.get(whole) != group
            slot = self._snapshot(whole) if shared and slot == whole.slot else slot
            return slot, grid.width, grid.size
        whole = value.vector or value.reshaped or value
        place = (value.index if value.vector else 0, 0)
        pattern = repeats(value.shape, shape) if kind == BROADCAST else None
        if kind == SCALAR or pattern is not None:
            slot = self._laid_out(whole, whole.shape, contiguous_strides(whole.shape), remark=False)
            place = pattern or place
        else:
            slot = self._laid_out(value, shape, strides)
            place = (1, shape.numel()) if kind == BROADCAST else place
        if slot == whole.slot and whole.base in self._written:
            own = self._written.get(value) == group and value.shape == shape
            slot = slot if own else self._snapshot(whole)
        return slot, *place

    def _snapshot(self, value: Value) -> int:
        """The slot of a copy from before this pass, of memory that another row overwrites."""
        if value.slot not in self._snapshots:
            self._snapshots[value.slot] = Root(STORE, value, self.plan.new_slot())
        return self._snapshots[value.slot].slot

    def _laid_out(
        self, value: Value, shape: torch.Size, strides: tuple[int, ...], remark: bool = True
    ) -> int:
        """The slot of `value`, or of a copy if it does not lie as the kernel walks."""
        if value.shape == shape and _lies_as(self.plan.slots[value.slot], strides):
            return value.slot
        key = value.slot, Buffer(shape, strides, value.dtype, value.device)
        if key not in self._copies:
            self._copies[key] = self.plan.new_slot()
            if remark and shape.numel() > 1:
                self.plan.remarks["A tensor is copied, as its strides differ from its leaf's."] += 1
        return self._copies[key]

    def record(self, *, joins_last: bool = False) -> None:
        """`joins_last` is for a pass that needs nothing from the one before it."""
        copies, gradients = list(self._copies.items()), self.plan.gradients

        def copy(slots: list[Any], addresses: Any) -> None:
            for (source, buffer), slot in copies:
                missing = source in gradients and not addresses[source]
                slots[slot] = buffer.make() if missing else buffer.make().copy_(slots[source])

        if copies:
            self.plan.record(Instruction(copy, [source for (source, _), _ in copies]))
        if self._snapshots:
            PassPlanner(self.plan, list(self._snapshots.values())).record(joins_last=True)
        for slot, buffer in self._new.items():
            self.plan.allocate(slot, buffer)
        for device, kernels in self.passes.items():
            self.plan.add_pass(device, kernels, joins_last)

"""One pass over memory: grouping results by leaf, lining up layouts, and launching kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._engine import launch
from funcopt._engine.plan import Plan
from funcopt._engine.programs import (
    ALONG,
    BROADCAST,
    ELEMENTS,
    POSITIONS,
    SCALAR,
    STORE,
    Outline,
    Program,
    Row,
    repeats,
)
from funcopt._engine.values import Instruction, Value


class Root(NamedTuple):
    """Something that a pass must produce from `value`.

    Attributes:
        action: STORE, or a reduction.
        slot: Where it goes: the new tensor's slot, or that of the vector of totals.
        place: Where in that vector, as in `Row.outputs`.
        replaces: The input that it succeeds, and whose layout it takes.
        in_place: Whether to write into `replaces`, if that is safe.
    """

    action: str
    value: Value
    slot: int
    place: tuple[int, int] = (0, 0)
    replaces: Value | None = None
    in_place: bool = False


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
    return same and not x.is_neg()


class Pass:
    """Builds and compiles everything first, so that a failure comes before any write."""

    def __init__(self, plan: Plan, roots: Sequence[Root]) -> None:
        self.plan = plan
        self.in_place: set[int] = set()  # the slots of roots that went into what they replace
        self.gates: dict[int, int] = {}  # for each root's slot, its row's gate
        self._copies: dict[tuple[Any, ...], int] = {}
        self._new: list[tuple[int, torch.Size, tuple[int, ...], torch.dtype, torch.device]] = []
        programs: dict[Any, tuple[Program, list[int]]] = {}
        leaves, gates = [], []
        for group in _by_leaf(roots):
            outline = Outline([(root.action, root.value) for root in group])
            if outline.key not in programs:
                programs[outline.key] = outline.program()
            program, used = programs[outline.key]
            operands = list(outline.operands)
            gradients = [x.slot for x in operands if x.slot in plan.gradients]
            gate = gradients[0] if gradients else -1
            plan.allows_gaps &= len(gradients) == 1
            self.gates.update((root.slot, gate) for root in group)
            gates.append(gate)
            leaves.append((group, program, [operands[i] for i in used]))
        self._shared = self._read_elsewhere(leaves)
        kernels: dict[tuple[int, torch.device], tuple[Program, list[Row]]] = {}
        for (group, program, operands), gate in zip(leaves, gates):
            rows = kernels.setdefault((id(program), group[0].value.device), (program, []))[1]
            rows.append(self._row(group, program, operands, gate))
        self._launches = []
        words = []
        for (_, device), (program, rows) in kernels.items():
            run, how = launch.launcher(program, rows, device, plan.inputs)
            reads = [part[0] for row in rows for part in (*row.inputs, *row.outputs)]
            self._launches.append(Instruction(run, reads))
            words.append(f"  {how} on {device}: {_describe(program, rows)}")
        if words:
            number = sum(line.startswith("Pass") for line in plan.passes) + 1
            plan.passes += [f"Pass {number}:", *words]

    @staticmethod
    def _read_elsewhere(leaves: Sequence[Any]) -> set[Value]:
        """Inputs whose memory is read other than element by element, by their own leaf."""
        shared: set[Value] = set()
        reader: dict[Value, int] = {}
        for number, (group, _, _) in enumerate(leaves):
            reader.update((root.replaces, number) for root in group if root.in_place)
        for number, (_, program, operands) in enumerate(leaves):
            for (kind, _), value in zip(program.inputs, operands):
                base = (value.vector or value).base
                own = base is value and kind == ELEMENTS and reader.get(value) == number
                if base in reader and not own:
                    shared.add(base)
        return shared

    def _strides(self, group: list[Root], program: Program, operands: list[Value]) -> Any:
        """The order in memory in which the kernel walks this leaf."""
        kinds = [kind for kind, _ in program.inputs]
        along = any(root.action.endswith(ALONG) for root in group)
        if BROADCAST not in kinds and POSITIONS not in kinds and not along:
            replaced = [root.replaces for root in group if root.replaces is not None]
            for value in (*replaced, *(x for x, k in zip(operands, kinds) if k == ELEMENTS)):
                if _is_dense(self.plan.slots[value.slot]):
                    return self.plan.slots[value.slot].stride()
        return contiguous_strides(group[0].value.shape)

    def _row(self, group: list[Root], program: Program, operands: list[Value], gate: int) -> Row:
        shape, strides = group[0].value.shape, self._strides(group, program, operands)
        inputs = []
        for (kind, _), value in zip(program.inputs, operands):
            if kind == POSITIONS:
                inputs.append((0, 0, 0))
            elif kind == SCALAR:
                whole = value.vector or value.reshaped or value
                slot = self._row_major(whole)
                inputs.append((slot, value.index if value.vector else 0, 0))
            elif kind == ELEMENTS:
                inputs.append((self._laid_out(value, shape, strides), 0, 0))
            elif (pattern := repeats(value.shape, shape)) is not None:
                inputs.append((self._row_major(value.reshaped or value), *pattern))
            else:
                inputs.append((self._laid_out(value, shape, strides), 1, shape.numel()))
        outputs = []
        for root in group:
            slot, old = root.slot, root.replaces
            safe = old is not None and root.in_place and old not in self._shared
            if old is not None and safe and _lies_as(self.plan.slots[old.slot], strides):
                self.in_place.add(slot)
                slot = old.slot
            elif root.action == STORE:
                self._new.append((slot, shape, strides, root.value.dtype, root.value.device))
            outputs.append((slot, *root.place))
        return Row(shape.numel(), inputs, outputs, gate)

    def _row_major(self, small: Value) -> int:
        return self._laid_out(small, small.shape, contiguous_strides(small.shape), remark=False)

    def _laid_out(
        self, value: Value, shape: torch.Size, strides: tuple[int, ...], remark: bool = True
    ) -> int:
        """The slot of `value`, or of a copy if it does not lie as the kernel walks."""
        if value.shape == shape and _lies_as(self.plan.slots[value.slot], strides):
            return value.slot
        key = (value.slot, shape, strides, value.dtype, value.device)
        if key not in self._copies:
            self._copies[key] = self.plan.new_slot()
            if remark and shape.numel() > 1:
                self.plan.remarks["A tensor is copied, as its strides differ from its leaf's."] += 1
        return self._copies[key]

    def record(self, *, is_last: bool = False) -> None:
        new, copies, gradients = self._new, list(self._copies.items()), self.plan.gradients

        def prepare(slots: list[Any], addresses: Any) -> None:
            for slot, shape, strides, dtype, device in new:
                slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for (source, shape, strides, dtype, device), slot in copies:
                copy = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                missing = source in gradients and not addresses[source]
                slots[slot] = copy if missing else copy.copy_(slots[source])

        if new or copies:
            self.plan.record(Instruction(prepare, [key[0] for key, _ in copies]))
        for instruction in self._launches:
            self.plan.record(instruction, is_last=is_last)


def _describe(program: Program, rows: Sequence[Row]) -> str:
    read = [str(dtype)[6:] for kind, dtype in program.inputs if kind == ELEMENTS]
    stored = sum(action == STORE for action, _, _ in program.outputs)
    reduced = [action for action, _, _ in program.outputs if action != STORE]
    does = [f"reads {len(read)} ({', '.join(sorted(set(read)))})"] * bool(read)
    does += [f"writes {stored}"] * bool(stored) + [f"takes a {op}" for op in reduced]
    leaves = f"{len(rows)} {'leaf' if len(rows) == 1 else 'leaves'}"
    return f"{leaves}, {sum(row.size for row in rows):,} elements; {', '.join(does)}"

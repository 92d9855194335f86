"""Getting each result of a step to where it belongs: into the input it succeeds, or new memory."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base.compat.engine import copy_each
from funcopt._engine.ir.graph import Op, TorchCall, Value
from funcopt._engine.ir.nodes import DTYPES
from funcopt._engine.ir.program import STORE
from funcopt._engine.schedule.builder import Builder, Instruction
from funcopt._engine.schedule.fusion import Root, call_of
from funcopt._engine.schedule.jobs import Jobs, unloaded
from funcopt._engine.schedule.layouts import is_dense
from funcopt._engine.schedule.passes import UNGATED, PassPlanner


class Output:
    """A result. It shares memory with nothing, but for the input that it replaces.

    Attributes:
        replaces: The input that it succeeds, if that has its shape and dtype.
        donated: Whether it may be written there. That of a parameter must be.
        reads: What must be in memory before it is written.
        slot: Where it is made, once it is scheduled.
        in_place: Whether it ends up in `replaces`.
        written: Whether it is scheduled.
    """

    def __init__(self, value: Value, replaces: Value | None, donated: bool, is_param: bool) -> None:
        self.value, self.replaces, self.donated, self.is_param = value, replaces, donated, is_param
        self.reads: frozenset[Value] = frozenset()
        self.slot, self.in_place = -1, False
        self.by_kernel = self.written = False
        self.patch: tuple[int, Value, Value] | None = None  # an axis, an index and the entries


def route(outputs: Sequence[Output], builder: Builder, jobs: Jobs) -> None:
    """Choose how each is made: by the last kernel, as a patch, or as a tensor that is stored."""
    taken: set[Value] = set()
    checked = functools.cache(checked_index)
    for output in outputs:
        value = unloaded(output.value)
        if output.donated and (patch := _patch(output, checked)) is not None:
            output.patch, output.reads = patch, frozenset(map(unloaded, patch[1:]))
        elif call_of(value, builder.stored) and not value.is_step_scalar:
            output.value, output.by_kernel, output.reads = value, True, jobs.loads(value)
        else:  # scalars are made beforehand, and copied
            borrowed = value.base is not value or value.op in (Op.INPUT, Op.FIXED) or value in taken
            output.by_kernel = (borrowed or output.donated) and value.dtype in DTYPES
            if borrowed and not output.by_kernel:
                output.value = value = value.derive(Op.TORCH, TorchCall("clone", torch.clone))
            if not output.by_kernel:
                taken.add(value)
            elif value.op is not Op.INPUT:
                output.value = output.value.derive(Op.LOAD)
            output.reads = frozenset([value])


def _patch(output: Output, checked: Any) -> tuple[int, Value, Value] | None:
    """Only some entries change, as in a ring of past values, from memory that no step writes."""
    value = output.value
    if value.op is not Op.TORCH or value.arg.patches is None or len(value.shape) < 2:
        return None
    axis, (target, index, source) = value.arg.patches, value.sources
    if target is not output.replaces or Op.INPUT in (index.base.op, source.base.op):
        return None
    if index.device.type != "cpu":
        return axis, index, source
    whole = source.sources[0] if source.op is Op.RESHAPE else source
    one = index.shape.numel() == 1 and axis == 0 and whole.shape == source.shape[1:]
    return axis, checked(index, value.shape[axis]), whole if one else source


def checked_index(index: Value, size: int) -> Value:
    """A CPU index, which raises before any write if it is out of range."""

    def check(places: Tensor) -> Tensor:
        if not all(0 <= place < size for place in places.reshape(-1).tolist()):
            raise IndexError(f"The index {places.tolist()} is out of range for {size} entries.")
        return places

    return index.derive(Op.TORCH, TorchCall("a check of an index", check, may_raise=True))


def write(
    outputs: Sequence[Output], builder: Builder, last: bool, sums: Sequence[Root] = ()
) -> None:
    """Add one pass for `sums` and for outputs whose `reads` are stored, and then its copies."""
    roots = []
    for output in outputs:
        output.written = True
        if output.by_kernel:
            output.slot = builder.new_slot()
            roots.append(
                Root(STORE, output.value, output.slot, (0, 0), output.replaces, output.donated)
            )
        elif output.patch is None:
            output.slot = builder.slot_of(output.value)
    planner = PassPlanner(builder, [*roots, *sums])
    planner.add()
    late: dict[int, int] = {}  # inputs that no kernel can write
    patches = []
    for output in outputs:
        if output.replaces is None or not output.donated:
            continue
        if output.patch is not None:
            axis, *values = output.patch
            patches.append((axis, output.replaces.arg, *map(builder.slot_of, values)))
        elif output.slot not in planner.in_place:
            # State may move to its new memory instead, but a batch would hold that to the end.
            old = output.replaces
            strides = None if last or not old.has_extent else builder.strides(old.arg)
            if not (output.is_param or (strides and is_dense(old.shape, strides))):
                continue
            late[old.arg] = output.slot
        output.in_place = True
    if last or any(output.in_place for output in outputs):
        builder.begin_writes()

    def copy(slots: list[Any], _: Any) -> None:
        if late:
            copy_each([slots[slot] for slot in late], [slots[slot] for slot in late.values()])
        for axis, *own in patches:
            x, places, new = [slots[slot] for slot in own]
            if places.is_cpu and places.numel() == 1:
                x.narrow(axis, int(places), 1).copy_(new)
            else:
                x.index_copy_(axis, places, new)

    builder.flush()
    if reads := [*late.values(), *[slot for patch in patches for slot in patch[2:]]]:
        builder.add(Instruction(copy, reads, exposes=False))
        builder.gates.update(dict.fromkeys(late.values(), UNGATED))

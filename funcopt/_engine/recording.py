"""Making a plan: trace the step, then get each result to where it belongs.

Nothing is written in place until all else has run, so a step that raises has changed nothing.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt import _trees
from funcopt._compat.engine import copy_each, disguise
from funcopt._core import GradientTransformation
from funcopt._engine.passes import Pass, Root
from funcopt._engine.plan import Plan, picker
from funcopt._engine.programs import STORE
from funcopt._engine.signature import Signature
from funcopt._engine.skeleton import Skeleton
from funcopt._engine.tracer import Tracer
from funcopt._engine.values import Boxed, Instruction, Job, StandIn, Value, stand_in
from funcopt._sharding import layout as _layout
from funcopt._step import step


def record(
    tx: GradientTransformation,
    donate: bool,
    signature: Signature,
    leaves: list[Any],
    inputs: list[Any],
    addresses: "array[int]",
    rehearse: bool = False,
) -> tuple[Plan, Any]:
    """Take one step, and keep the plan of it in `signature`. A rehearsal changes no input."""
    signature.check_memory(None, inputs, addresses)
    plan = Plan(inputs, addresses)
    traced = list(leaves)
    for slot, i in enumerate(signature.tensors):
        value = Value(inputs[slot].shape, inputs[slot].dtype, inputs[slot].device)
        value.slot, value.base = slot, value
        traced[i] = stand_in(value, _layout.layout_of(leaves[i]))
        disguise(traced[i], leaves[i])  # a mask may pick leaves by these
    for slot, i in enumerate(signature.boxed, len(signature.tensors)):
        traced[i] = Boxed(slot)
    params, grads, state, extra = signature.skeleton.build(traced)
    given = _trees.leaves((params, state)) if donate else []
    slots = [x.value.slot for x in _trees.leaves(grads) if x is not None]
    plan.gradients, plan.rehearsing = {slot for slot in slots if addresses[slot]}, rehearse
    tracer = Tracer(plan, {x.value for x in given if isinstance(x, StandIn)})
    with tracer.tracing():
        results = step(tx, params, grads, state, **extra)

    skeleton, before = Skeleton(results), Skeleton((params, state))
    by_path = dict(zip(before.paths(), before.leaves((params, state))))
    new, old = skeleton.leaves(results), [by_path.get(path) for path in skeleton.paths()]
    delivery = _Delivery(tracer, new, old, skeleton.below[0].size)
    plan.written = delivery.written
    signature.check_memory(plan, inputs, addresses)
    delivery.record()

    reused = {i: signature.tensors[slot] for i, slot in delivery.reused.items()}
    gated = [(i, gate, signature.tensors[slot]) for i, (gate, slot) in delivery.gates.items()]
    plan.results = _collector(skeleton, new, delivery.slots, reused, gated)
    plan.changed = _changed(
        signature, plan.written, {slot: gate for gate, slot in delivery.gates.values()}
    )
    results = plan.results(plan.slots, leaves, None)
    plan.seal(set(delivery.slots.values()))
    signature.plans.append(plan)
    return plan, results


class _Delivery:
    """Runs all that the results need but the last pass, which `record` runs.

    `new` holds the results, parameters first, and `old` the input that each succeeds, or None.

    Attributes:
        slots: The slot of each result that is a new object.
        reused: The slot of the input that each other result is, changed or not.
        written: The slots of the inputs that are changed.
        gates: For each result of a kernel, the slots of its gradient and of the input it succeeds.
    """

    def __init__(self, tracer: Tracer, new: Sequence[Any], old: Sequence[Any], params: int) -> None:
        self.plan, scheduler = tracer.plan, tracer.scheduler
        self.slots = {i: x.slot for i, x in enumerate(new) if isinstance(x, Boxed)}
        values = {i: tracer.value_of(x) for i, x in enumerate(new) if isinstance(x, Tensor)}
        succeeds = {i: old[i].value for i in values if _alike(new[i], old[i])}
        self.reused = {i: values.pop(i).slot for i in succeeds if succeeds[i] is values[i]}
        scheduler.force(tracer.effect.union(*{value.needs for value in values.values()}))

        roots, taken = [], set()
        jobs: list[Job] = []
        for i, value in values.items():
            if value.call is not None:
                self.slots[i], before = self.plan.new_slot(), succeeds.get(i)
                donated = before in tracer.donated
                roots.append(Root(STORE, value, self.slots[i], (0, 0), before, donated))
                continue
            self.plan.allows_gaps &= not (value.shape and value.shape.numel())  # it has no gate
            jobs += scheduler.stored(value)
            self.slots[i] = value.slot
            if value.base is not None or value.slot in taken:  # results share memory with nothing
                self.slots[i] = self.plan.new_slot()
                jobs.append(scheduler.operation(torch.clone, [value], self.slots[i]))
            taken.add(value.slot)
        scheduler.force(jobs)
        self._last = Pass(self.plan, roots)

        self.written: list[int] = []
        self._late: dict[int, int] = {}  # parameters that no kernel can write; they are copied
        self.gates: dict[int, tuple[int, int]] = {}
        for i in values:
            gate = self._last.gates.get(self.slots[i], -1)
            if gate >= 0 and i in succeeds:
                self.gates[i] = gate, succeeds[i].slot
            in_place = self.slots[i] in self._last.in_place
            if in_place or (i < params and succeeds.get(i) in tracer.donated):
                self.reused[i], source = succeeds[i].slot, self.slots.pop(i)
                self.written.append(self.reused[i])
                if not in_place:
                    self._late[self.reused[i]] = source
                    self.plan.allows_gaps &= gate < 0

    def record(self) -> None:
        targets, sources = list(self._late), list(self._late.values())

        def copy(slots: list[Any], _: Any) -> None:
            copy_each([slots[slot] for slot in targets], [slots[slot] for slot in sources])

        self._last.record(is_last=True)
        if targets:
            self.plan.record(Instruction(copy, sources), is_last=True)


def _alike(a: Any, b: Any) -> bool:
    if not isinstance(b, Tensor) or (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return getattr(a, "placements", None) == getattr(b, "placements", None)


def _changed(
    signature: Signature, written: list[int], gates: dict[int, int]
) -> Callable[..., Sequence[Tensor]]:
    """A function for the tensors that a step wrote. It gets the addresses if there are gaps."""
    local = picker(written)
    positions = {signature.tensors[slot] for slot in written}
    params = signature.skeleton.below[0].size
    whole = picker([i for i in signature.sharded if i < params and i in positions])

    def changed(leaves: list[Any], inputs: list[Any], addresses: Any) -> Sequence[Tensor]:
        if addresses is not None:
            return [inputs[s] for s in written if s not in gates or addresses[gates[s]]]
        if signature.sharded:  # a DTensor parameter counts its versions apart from its shard
            return [*local(inputs), *whole(leaves)]
        return local(inputs)

    return changed


def _collector(
    skeleton: Skeleton,
    new: Sequence[Any],
    slots: dict[int, int],
    reused: dict[int, int],
    gated: Sequence[tuple[int, int, int]],
) -> Callable[..., Any]:
    """A function for a step's `(params, state)`. It gets the addresses if there are gaps."""
    size = len(new)
    pick = picker([reused.get(i, 0) for i in range(size)]) if reused else lambda _: [None] * size
    made = [(i, slot, getattr(new[i], "sharding", None)) for i, slot in slots.items()]
    fixed = [(i, x) for i, x in enumerate(new) if i not in slots and i not in reused]
    gated = [entry for entry in gated if entry[0] in slots]

    def collect(slots: list[Any], leaves: list[Any], addresses: Any) -> Any:
        results = list(pick(leaves))
        for i, slot, sharding in made:
            results[i] = _layout.assemble(slots[slot], sharding)
        for i, x in fixed:
            results[i] = x
        for i, gate, position in gated if addresses is not None else ():
            if not addresses[gate]:
                results[i] = leaves[position]
        return skeleton.build(results)

    return collect

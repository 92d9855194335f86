"""Making a plan: trace the step, then get each result to where it belongs.

Nothing is written in place until all else has run, so a step that raises has changed nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat.engine import copy_each, disguise
from funcopt._base.descriptions import leaves_of_kind
from funcopt._core.protocol import GradientTransformation
from funcopt._core.step import step
from funcopt._distributed import layout as _layout
from funcopt._engine.backends import streams
from funcopt._engine.backends.choice import Choice
from funcopt._engine.ir.graph import Boxed, Instruction, Job, Proxy, Value, proxy
from funcopt._engine.ir.nodes import DTYPES
from funcopt._engine.ir.program import STORE
from funcopt._engine.runtime.signature import Call, Signature
from funcopt._engine.runtime.treedefs import TreeDef
from funcopt._engine.schedule.branches import Found
from funcopt._engine.schedule.fusion import Root
from funcopt._engine.schedule.passes import PassPlanner
from funcopt._engine.schedule.plan import Plan, picker
from funcopt._engine.trace.tracer import Tracer


def record(
    tx: GradientTransformation,
    donate: bool,
    backend: str,
    call: Call,
    rehearse: bool,
    found: Found,
) -> tuple[Plan, list[Any]]:
    """Take one step up to its writes. Returns its plan and its slots."""
    signature = call.signature
    signature.memory.check(None, call)
    plan = Plan(call.inputs, call.addresses, Choice(backend, signature.devices), found)
    params, grads, state, extra = _proxies(call)
    given = pytrees.leaves((params, state)) if donate else []
    slots = [x.value.slot for x in pytrees.leaves(grads) if x is not None and x.value.has_extent]
    plan.gradients, plan.rehearsing = {slot for slot in slots if call.addresses[slot]}, rehearse
    tracer = Tracer(plan, {x.value for x in given if isinstance(x, Proxy)})
    results = tracer.follow(lambda: step(tx, params, grads, state, **extra))

    treedef, before = TreeDef(results), TreeDef((params, state))
    by_path = dict(zip(before.paths(), before.leaves((params, state))))
    new, old = treedef.leaves(results), [by_path.get(path) for path in treedef.paths()]
    counters = {id(x) for x in leaves_of_kind(results[1], "counter")}
    delivery = _Delivery(tracer, new, old, treedef.below[0].size, counters)
    for slot in signature.memory.check(plan, call):
        plan.slots[slot], plan.addresses[slot] = call.inputs[slot], call.addresses[slot]
    delivery.record()

    reused = {i: signature.tensors[slot] for i, slot in delivery.reused.items()}
    gated = [(i, gate, signature.tensors[slot]) for i, (gate, slot) in delivery.gates.items()]
    plan.results = _collector(treedef, new, delivery.slots, reused, gated)
    same = all(i in reused or x is old[i] for i, x in enumerate(new)) and not delivery.slots
    if same and pytrees.flatten(results)[1] == pytrees.flatten((params, state))[1]:
        plan.results = _as_given(plan.results)
    else:
        plan.atomic = False
    plan.changed = _changed(
        signature, plan.written, {slot: gate for gate, slot in delivery.gates.values()}
    )
    plan.uncapturable = _why_uncapturable(plan, call, donate and bool(delivery.slots))
    prepared = plan.slots
    plan.seal(set(delivery.slots.values()))
    return plan, prepared


def _proxies(call: Call) -> Any:
    signature, traced = call.signature, list(call.leaves)
    for slot, i in enumerate(signature.tensors):
        x = call.inputs[slot]
        value = Value(x.shape, x.dtype, x.device)
        value.slot, value.base, value.of_leaf = slot, value, i < signature.state_start
        traced[i] = proxy(value, _layout.layout_of(call.leaves[i]))
        disguise(traced[i], call.leaves[i])  # a mask may pick leaves by these
    for slot, i in enumerate(signature.boxed, len(signature.tensors)):
        traced[i] = Boxed(slot)
    return signature.treedef.build(traced)


def _why_uncapturable(plan: Plan, call: Call, replaces_state: bool) -> str | None:
    read = [*call.inputs[: len(call.signature.tensors)], *plan.held]
    if plan.conditions or plan.branches.flags:
        return "it branches on the host, as an accumulation window does"
    if not all(streams.has_streams(x.device) for x in read):
        return "it reads a tensor on the CPU, such as a hyperparameter or an extra"
    if replaces_state:
        return "it replaces a part of the state, which a stage that runs as written does"
    return None


class _Delivery:
    """Plans all that the results need but the last pass, which `record` adds.

    `new` holds the results, parameters first, and `old` the input that each succeeds, or None.
    `counters` has the ids of the results that are counts, which need no gradient even as a vector.

    Attributes:
        slots: The slot of each result that is a new object.
        reused: The slot of the input that each other result is, changed or not.
        gates: For each result of a kernel, the slots of its gradient and of the input it succeeds.
    """

    def __init__(
        self,
        tracer: Tracer,
        new: Sequence[Any],
        old: Sequence[Any],
        params: int,
        counters: set[int],
    ) -> None:
        self.plan, self._scheduler = tracer.plan, tracer.scheduler
        self.slots = {i: x.slot for i, x in enumerate(new) if isinstance(x, Boxed)}
        values = {i: tracer.value_of(x) for i, x in enumerate(new) if isinstance(x, Tensor)}
        succeeds = {i: old[i].value for i in values if _alike(new[i], old[i])}
        self.reused = {i: values.pop(i).slot for i in succeeds if succeeds[i] is values[i]}
        # State from code that runs as written is that code's to place, and may be large.
        donated = {i for i in values if succeeds.get(i) in tracer.donated}
        donated -= {i for i in donated if i >= params and values[i].opaque}
        self._jobs: set[Job] = set(tracer.effect)
        self._roots: list[Root] = []
        self._taken: set[int] = set()
        self._patches = [
            self._patch(i, values.pop(i))
            for i in sorted(donated)
            if _patches(values[i], succeeds[i])
        ]
        for i, value in values.items():
            self.slots[i] = self._slot(value, succeeds.get(i), i in donated)
        self._scheduler.force(self._jobs)
        self._last = PassPlanner(self.plan, self._roots)

        self._late: dict[int, int] = {}  # inputs that no kernel can write; they are copied
        self.gates: dict[int, tuple[int, int]] = {}
        for i, value in values.items():
            gate = self._last.gates.get(self.slots[i], -1)
            if gate >= 0 and i in succeeds:
                self.gates[i] = gate, succeeds[i].slot
            self.plan.allows_missing &= gate >= 0 or not value.has_extent or id(new[i]) in counters
            in_place = self.slots[i] in self._last.in_place
            if in_place or (i < params and i in donated):
                self.reused[i], source = succeeds[i].slot, self.slots.pop(i)
                self.plan.written.append(self.reused[i])
                is_slot = value.has_extent and value.call is not None and value.call.on_leaf
                if i >= params and not is_slot and not _layout.is_sharded(new[i]):
                    self.plan.renewable[self.reused[i]] = not value.of_leaf
                if not in_place:
                    self._late[self.reused[i]] = source
                    self.plan.allows_missing &= gate < 0

    def _patch(self, position: int, value: Value) -> Instruction:
        """Write only the entries that change, as in a ring of past values."""
        assert value.patch is not None
        axis, target, index, source = value.patch
        one = index.device.type == "cpu" and index.shape.numel() == 1
        if one and axis == 0 and source.reshaped and source.reshaped.shape == source.shape[1:]:
            source = source.reshaped
        self._jobs |= self._scheduler.stored(index) | self._scheduler.stored(source)
        self.reused[position] = target.slot
        self.plan.written.append(target.slot)
        self.plan.allows_missing = False
        reads = target.slot, index.slot, source.slot

        def write(slots: list[Any], _: Any) -> None:
            x, places, new = [slots[slot] for slot in reads]
            if one:
                x.narrow(axis, int(places), 1).copy_(new)
            else:
                x.index_copy_(axis, places, new)

        return Instruction(write, reads)

    def _slot(self, value: Value, before: Value | None, donated: bool) -> int:
        """Where a result is made. It shares memory with nothing, but for the input it replaces."""
        if value.call is None or value.is_step_scalar:  # scalars are made beforehand, and copied
            self._jobs |= self._scheduler.stored(value)
            borrowed = value.base is not None or value.fixed or value.slot in self._taken
            if not borrowed and not (donated and value.dtype in DTYPES):
                self._taken.add(value.slot)
                return value.slot
            if value.dtype not in DTYPES:
                slot = self.plan.new_slot()
                self._jobs.add(self._scheduler.operation("clone", torch.clone, [value], slot))
                return slot
            value = _stored(value)
        self._jobs |= value.needs
        self._roots.append(Root(STORE, value, self.plan.new_slot(), (0, 0), before, donated))
        return self._roots[-1].slot

    def record(self) -> None:
        targets, sources, patches = list(self._late), list(self._late.values()), self._patches

        def copy(slots: list[Any], _: Any) -> None:
            if targets:
                copy_each([slots[slot] for slot in targets], [slots[slot] for slot in sources])
            for patch in patches:
                patch.run(slots, None)

        reads = [*sources, *[slot for patch in patches for slot in patch.reads]]
        self._last.record()
        self.plan.end(Instruction(copy, reads) if reads else None)


def _patches(value: Value, before: Value) -> bool:
    """Whether `value` is `before` with some entries replaced, from memory that no step writes."""
    if value.patch is None or value.patch[1] is not before or len(before.shape) < 2:
        return False
    return all(x.base is None or x.base.base is None for x in value.patch[2:])


def _stored(value: Value) -> Value:
    """What a kernel loads to copy `value`, which has its slot."""
    if value.base is value:
        return value
    loaded = Value(value.shape, value.dtype, value.device)
    loaded.slot, loaded.base = value.slot, value.base
    return loaded


def _alike(a: Any, b: Any) -> bool:
    if not isinstance(b, Tensor) or (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return getattr(a, "placements", None) == getattr(b, "placements", None)


def _changed(
    signature: Signature, written: list[int], gates: dict[int, int]
) -> Callable[..., Sequence[Tensor]]:
    """A function for the written tensors. It gets the addresses if gradients are missing."""
    local = picker(written)
    positions = {signature.tensors[slot] for slot in written}
    params = signature.treedef.below[0].size
    whole = picker([i for i in signature.sharded if i < params and i in positions])

    def changed(leaves: list[Any], inputs: list[Any], addresses: Any) -> Sequence[Tensor]:
        if addresses is not None:
            return [inputs[s] for s in written if s not in gates or addresses[gates[s]]]
        if signature.sharded:  # a DTensor parameter counts its versions apart from its shard
            return [*local(inputs), *whole(leaves)]
        return local(inputs)

    return changed


def _collector(
    treedef: TreeDef,
    new: Sequence[Any],
    slots: dict[int, int],
    reused: dict[int, int],
    gated: Sequence[tuple[int, int, int]],
) -> Callable[..., Any]:
    """A function for `(params, state)`. It gets the addresses if gradients are missing."""
    size = len(new)
    pick = picker([reused.get(i, 0) for i in range(size)]) if reused else lambda _: [None] * size
    made = [(i, slot, getattr(new[i], "sharding", None)) for i, slot in slots.items()]
    fixed = [(i, x) for i, x in enumerate(new) if i not in slots and i not in reused]
    gated = [entry for entry in gated if entry[0] in slots]

    def collect(slots: list[Any], call: Call, addresses: Any) -> Any:
        results = list(pick(call.leaves))
        for i, slot, sharding in made:
            results[i] = _layout.assemble(slots[slot], sharding)
        for i, x in fixed:
            results[i] = x
        for i, gate, position in gated if addresses is not None else ():
            if not addresses[gate]:
                results[i] = call.leaves[position]
        return treedef.build(results)

    return collect


def _as_given(collect: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a step that is wholly in place. It need not build the trees again."""

    def given(slots: list[Any], call: Call, addresses: Any) -> Any:
        return collect(slots, call, addresses) if call.trees is None else call.trees[::2]

    return given

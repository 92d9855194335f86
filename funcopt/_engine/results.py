"""The end of a trace: getting each new parameter and state leaf to where it belongs.

Nothing is written in place until all else has run, so a step that raises has changed nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._compat.engine import copy_each
from funcopt._engine.passes import Pass, Root
from funcopt._engine.programs import STORE
from funcopt._engine.tracer import Tracer
from funcopt._engine.values import Boxed, Instruction, Value
from funcopt._sharding import layout as _layout


def deliver(
    tracer: Tracer,
    new: Sequence[Any],
    old: Sequence[Any],
    params: int,
    positions: dict[Value, int],
    before_writing: Callable[[], None],
) -> set[int]:
    """Finish the plan, and return the slots that hold its results.

    Args:
        tracer: The finished trace.
        new: The leaves that the step returned: `params` parameters, then the state.
        old: For each, the input that it succeeds, or None.
        params: The number of parameters.
        positions: Where each input is among the leaves of the call.
        before_writing: Called once `plan.written` is known, and may raise.
    """
    plan, scheduler = tracer.plan, tracer.scheduler
    slots: dict[int, int] = {}
    unchanged: dict[int, int] = {}
    succeeds: dict[int, Value] = {}
    values: dict[int, Value] = {}
    for i, (x, before) in enumerate(zip(new, old)):
        if isinstance(x, Boxed):
            slots[i] = x.slot
        elif isinstance(x, Tensor):
            values[i] = value = tracer.value_of(x)
            if isinstance(before, Tensor) and _alike(x, before):
                succeeds[i] = tracer.value_of(before)
                if succeeds[i] is value:
                    unchanged[i] = positions[values.pop(i)]
    scheduler.force(tracer.effect.union(*{value.needs for value in values.values()}))

    roots: dict[int, Root] = {}
    taken: set[int] = set()
    jobs = []
    for i, value in values.items():
        if value.call is not None:
            slots[i], before = plan.new_slot(), succeeds.get(i)
            roots[i] = Root(STORE, value, slots[i], 0, before, before in tracer.donated)
            continue
        jobs += scheduler.stored(value)
        slots[i] = value.slot
        if value.base is not None or value.slot in taken:  # results share memory with nothing
            slots[i] = plan.new_slot()
            jobs.append(scheduler.operation(torch.clone, [value], slots[i]))
        taken.add(value.slot)
    scheduler.force(jobs)
    last = Pass(plan, list(roots.values()))

    in_place = [i for i, root in roots.items() if root.slot in last.in_place]
    late = [i for i in values if i < params and succeeds.get(i) in tracer.donated]
    late = [i for i in late if slots[i] not in last.in_place]
    plan.written = [succeeds[i].slot for i in (*in_place, *late)]
    before_writing()
    last.record()
    if late:
        plan.record(_copying([succeeds[i].slot for i in late], [slots[i] for i in late]))
    for i in (*in_place, *late):
        unchanged[i] = positions[succeeds[i]]
        del slots[i]
    plan.results = _collector(new, slots, unchanged)
    return set(slots.values())


def _alike(a: Any, b: Any) -> bool:
    same = a.shape == b.shape and a.dtype == b.dtype and a.device == b.device
    return same and getattr(a, "placements", None) == getattr(b, "placements", None)


def _copying(targets: list[int], sources: list[int]) -> Instruction:
    def run(slots: list[Any], _: Any) -> None:
        copy_each([slots[slot] for slot in targets], [slots[slot] for slot in sources])

    return Instruction(run, sources)


def _collector(
    new: Sequence[Any], slots: dict[int, int], unchanged: dict[int, int]
) -> Callable[[list[Any], list[Any]], list[Any]]:
    """A function from a step's slots and the call's leaves to the leaves of its result."""
    picks = [unchanged.get(i, 0) for i in range(len(new))]
    made = [(i, slot, getattr(new[i], "sharding", None)) for i, slot in slots.items()]
    fixed = [(i, x) for i, x in enumerate(new) if i not in slots and i not in unchanged]

    def collect(slots: list[Any], leaves: list[Any]) -> list[Any]:
        results = list(map(leaves.__getitem__, picks)) if leaves else [None] * len(picks)
        for i, slot, sharding in made:
            results[i] = _layout.assemble(slots[slot], sharding)
        for i, x in fixed:
            results[i] = x
        return results

    return collect

"""Making sure that a call's tensors have memory, and that writing in place harms no other."""

from array import array
from collections.abc import Iterator, Sequence, Set
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base.compat.engine import storage_of
from funcopt._engine.schedule.executable import GuardFailure, Workspace
from funcopt.tree import _validate

if TYPE_CHECKING:
    from funcopt._engine.runtime.signature import Call


def _unwritable(x: Tensor) -> str | None:
    """Why `x` cannot be updated in place, if so."""
    if any(stride == 0 and size > 1 for stride, size in zip(x.stride(), x.shape)) and x.numel():
        return "is expanded, so its elements share memory"
    if not x.is_contiguous() and _validate.extent(x) < x.nbytes:
        return "has elements that share memory"
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return "was made in inference mode"
    return None


class Memory:
    """The checks for one signature. They are repeated only when an address changes."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._bytes = np.array(
            [_validate.extent(x) if x.numel() and not x.is_meta else 0 for x in tensors], np.int64
        )
        self._checked: dict[Workspace, tuple[array[int], list[int]]] = {}
        self._writable: dict[Workspace, bool] = {}  # whether inference mode was on at the check

    def check(
        self, plan: Workspace | None, call: "Call", blanks: Set[int] = frozenset()
    ) -> list[int]:
        """Refuse freed memory, and writes by `plan` that would fail or reach another input.

        A count or a record that must not be overwritten is replaced by a copy. Returns their slots.
        """
        if plan is None:
            self._check_freed(call, blanks)
            return []
        renewed = []
        if self._writable.get(plan) is not torch.is_inference_mode_enabled():
            renewed += self._check_writable(plan, call)
        held = list(map(storage_of, plan.uncopied))
        moved = self._checked.get(plan) != (call.addresses, held)
        if moved:
            if held and not set(held).isdisjoint(
                storage_of(call.inputs[k]) for k in plan.executable.written
            ):
                raise GuardFailure
            self._check_freed(call, blanks)
            renewed += self._check_overlap(plan, call) if plan.executable.written else []
            if not blanks:
                self._checked[plan] = call.addresses, held
        return renewed

    def _check_freed(self, call: "Call", blanks: Set[int]) -> None:
        starts = np.array(call.addresses, np.int64)
        empty = np.flatnonzero((starts == 0) & (self._bytes > 0)).tolist()
        if set(map(id, map(call.inputs.__getitem__, empty))) <= blanks:
            return
        for k in empty:
            if id(call.inputs[k]) not in blanks:
                raise ValueError(
                    f"{call.signature.name(k)} has no memory: its storage was freed. Under FSDP2, "
                    "take the parameters while the model is sharded."
                )

    def _check_writable(self, plan: Workspace, call: "Call") -> list[int]:
        renewed = []
        for k in plan.executable.written:
            problem = _unwritable(call.inputs[k])
            if k in plan.executable.renewable and (problem or call.inputs[k].requires_grad):
                renewed.append(call.renew(k))
            elif problem:
                raise ValueError(
                    f"{call.signature.name(k)} {problem}, and cannot be updated in place. "
                    "Clone it, or pass donate=False."
                )
        if not renewed:
            self._writable[plan] = torch.is_inference_mode_enabled()
        return renewed

    def _neighbours(self, starts: Any) -> Iterator[tuple[int, int]]:
        """The pairs of inputs whose stretches of addresses meet."""
        order = np.flatnonzero((self._bytes > 0) & (starts != 0))
        order = order[np.argsort(starts[order])]
        ends = (starts + self._bytes)[order]
        for k in np.flatnonzero(starts[order][1:] < np.maximum.accumulate(ends)[:-1]) + 1:
            yield from ((a, int(order[k])) for a in order[:k][ends[:k] > starts[order[k]]].tolist())

    def _check_overlap(self, plan: Workspace, call: "Call") -> list[int]:
        renewed, pairs = [], list(self._neighbours(np.array(call.addresses, np.int64)))
        writes = set(plan.executable.written) if pairs else set()
        for pair in pairs:
            a, b = (call.inputs[k] for k in pair)
            if writes.isdisjoint(pair) or a.device != b.device or not _validate.overlap(a, b):
                continue
            if (k := next((k for k in pair if k in plan.executable.renewable), None)) is None:
                in_order = sorted(pair, key=call.signature.tensors.__getitem__)
                first, second = map(call.signature.name, in_order)
                raise ValueError(
                    f"{first} and {second} share memory, so a donated step cannot update one "
                    "without changing the other. Clone one of them, or pass donate=False."
                )
            renewed.append(call.renew(k))
        return renewed

    def forget_writable(self) -> None:
        self._writable.clear()

    def forget(self, plan: Workspace) -> None:
        self._checked.pop(plan, None)
        self._writable.pop(plan, None)

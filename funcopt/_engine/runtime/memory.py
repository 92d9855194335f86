"""Making sure that a step's tensors have memory, and that writing in place harms no other."""

from array import array
from collections.abc import Iterator, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base.compat.engine import storage_of
from funcopt._engine.runtime.signature import Arguments
from funcopt._engine.schedule.executable import GuardFailure, Workspace
from funcopt.tree import _validate


def check_allocated(arguments: Arguments, placeholders: Set[int] = frozenset()) -> None:
    """`placeholders` has the ids of the tensors that need no memory."""
    starts, inputs = np.frombuffer(arguments.addresses, np.int64), arguments.inputs
    if np.count_nonzero(starts) == len(starts):
        return
    empty = np.flatnonzero((starts == 0) & (arguments.signature.extents > 0)).tolist()
    if not set(map(id, map(inputs.__getitem__, empty))) <= placeholders:
        slot = next(slot for slot in empty if id(inputs[slot]) not in placeholders)
        raise ValueError(
            f"{arguments.signature.name(slot)} has no memory: its storage was freed. Under FSDP2, "
            "take the parameters while the model is sharded."
        )


class WriteChecks:
    """Those of one workspace. They are repeated only when a tensor's address or kind changes."""

    def __init__(self, workspace: Workspace) -> None:
        self._written, self._uncopied = workspace.executable.written, workspace.uncopied
        self._renewable = workspace.executable.renewable
        self._extents: Any = None  # the inputs', and then the held tensors'
        self._kinds: Any = None
        self._addresses: Any = None

    def run(self, arguments: Arguments, placeholders: Set[int]) -> None:
        """Refuse freed memory, and writes that would fail or reach another input.

        A count or a record that must not be overwritten is replaced by a copy.
        """
        kinds = arguments.signature.from_inference, torch.is_inference_mode_enabled()
        if kinds != self._kinds:
            self._check_writable(arguments, in_inference=kinds[1])
            self._kinds = None if arguments.is_renewed else kinds
        addresses = arguments.addresses + array("q", map(Tensor.data_ptr, self._uncopied))
        if addresses != self._addresses:
            if self._extents is None:
                held = np.array(
                    [x.numel() and _validate.extent(x) for x in self._uncopied], np.int64
                )
                self._extents = np.concatenate([arguments.signature.extents, held])
                self._lie_apart = arguments.signature.apartness(self._extents)
            if not self._written:
                check_allocated(arguments, placeholders)
            elif not self._lie_apart(addresses):
                check_allocated(arguments, placeholders)
                self._check_overlap(arguments, np.frombuffer(addresses, np.int64))
            self._addresses = None if placeholders or arguments.is_renewed else addresses

    def _check_writable(self, arguments: Arguments, in_inference: bool) -> None:
        made_there = () if in_inference else arguments.signature.from_inference
        problems = dict.fromkeys(made_there, "was made in inference mode")
        problems |= arguments.signature.self_overlaps
        for slot in self._renewable:
            if problems.pop(slot, None) or arguments.inputs[slot].requires_grad:
                arguments.renew(slot)
        for slot in filter(problems.__contains__, self._written if problems else ()):
            raise ValueError(
                f"{arguments.signature.name(slot)} {problems[slot]}, and cannot be updated in "
                "place. Clone it, or pass donate=False."
            )

    def _check_overlap(self, arguments: Arguments, starts: Any) -> None:
        signature, count = arguments.signature, len(arguments.addresses)
        pairs = list(_neighbours(starts, self._extents))
        writes = set(self._written) if pairs else set()
        for slot, held in [sorted(pair) for pair in pairs if min(pair) < count <= max(pair)]:
            x = arguments.inputs[slot]
            if slot in writes and storage_of(x) == storage_of(self._uncopied[held - count]):
                raise GuardFailure
        for pair in [pair for pair in pairs if max(pair) < count]:
            a, b = (arguments.inputs[slot] for slot in pair)
            if writes.isdisjoint(pair) or a.device != b.device or not _validate.overlap(a, b):
                continue
            if (spare := next((x for x in pair if x in self._renewable), None)) is None:
                first, second = map(signature.name, sorted(pair, key=signature.tensors.__getitem__))
                raise ValueError(
                    f"{first} and {second} share memory, so a donated step cannot update one "
                    "without changing the other. Clone one of them, or pass donate=False."
                )
            arguments.renew(spare)


def _neighbours(starts: Any, extents: Any) -> Iterator[tuple[int, int]]:
    """The pairs of inputs whose stretches of addresses meet."""
    order = np.flatnonzero((extents > 0) & (starts != 0))
    order = order[np.argsort(starts[order])]
    ends = (starts + extents)[order]
    for k in np.flatnonzero(starts[order][1:] < np.maximum.accumulate(ends)[:-1]) + 1:
        yield from ((a, int(order[k])) for a in order[:k][ends[:k] > starts[order[k]]].tolist())

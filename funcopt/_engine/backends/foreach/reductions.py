"""Adding up the terms of a pass."""

import math
from typing import Any

import torch
from torch import Tensor

from funcopt._base.compat.engine import copy_each
from funcopt._engine.backends.foreach.segments import Segment, boxes, flat
from funcopt._engine.backends.foreach.source import squared_node
from funcopt._engine.ir.program import SUM, Place, Program

SHORT_RUN = 256  # so few squares that a float32 sum of them keeps its digits


def _joined(tensors: list[Tensor], action: str) -> Tensor:
    return tensors[0] if len(tensors) == 1 else _reduced(torch.stack(tensors), action)


def _reduced(x: Tensor, action: str) -> Tensor:
    return x.sum() if action == SUM else x.amax()


def _shortened(x: Tensor) -> list[Tensor]:
    """Fewer numbers with the same sum of squares."""
    x, size = flat(x), x.numel()
    if size < 16 * SHORT_RUN:
        return [x]
    head, *tail = x.split(size - size % SHORT_RUN) if size % SHORT_RUN else [x]
    return [torch.linalg.vector_norm(head.view(-1, SHORT_RUN), dim=1), *tail]


def _sum_of_squares(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    """The CPU widens slowly, so there short runs are first summed in float32, if that has room."""
    if tensors[0].is_cpu and tensors[0].dtype == torch.float32:
        wide = torch.cat([short for x in tensors for short in _shortened(x)]).to(dtype)
        result: Any = torch.dot(wide, wide)
        if 1e-24 < result.tolist() < math.inf:
            return result
    if not tensors[0].is_cpu and tensors[0].is_floating_point() and len(tensors) > 1:
        norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))
        return torch.dot(norms, norms)
    widened = (flat(x).to(dtype) for x in tensors)
    return _joined([torch.dot(x, x) for x in widened], SUM)


class Reductions:
    """Takes terms chunk by chunk. The reductions' tensors start at zero."""

    def __init__(self, slots: list[Any]) -> None:
        self._slots = slots
        self._partial: dict[tuple[int, int, str], list[Tensor]] = {}

    def add(self, program: Program, k: int, chunk: list[Segment], values: Any) -> None:
        action, _, along = program.outputs[k]
        if isinstance(values, Tensor):
            values = [values.repeat(segment.end - segment.begin) for segment in chunk]
        terms: dict[Place, list[Tensor]] = {}
        for segment, x in zip(chunk, values):
            places = [row.outputs[k] for row in segment.rows]
            if along:
                self._add_along(action, places[0], segment, x)
                continue
            sizes = [row.size for row in segment.rows]
            each = [x] if len(set(places)) == 1 else x.reshape(-1).split(sizes)
            for place, own in zip(places, each):
                terms.setdefault(place, []).append(own)
        for (slot, entry, _), tensors in terms.items():
            partial = self._partial.setdefault((slot, entry, action), [])
            if squared_node(program, k) is None:
                partial += [_reduced(x, action) for x in tensors]
            else:
                partial.append(_sum_of_squares(tensors, self._slots[slot].dtype))

    def _add_along(self, action: str, place: Place, segment: Segment, x: Tensor) -> None:
        slot, run, count = place
        cut = list(boxes(segment.begin, segment.end, run, count))
        for (first, box), terms in zip(cut, x.split([math.prod(box) for _, box in cut])):
            result = flat(self._slots[slot])[first : first + box[1]]
            if action == SUM:
                result.add_(terms.reshape(box).sum((0, 2)))
            else:
                result.clamp_min_(terms.reshape(box).amax((0, 2)))

    def close(self) -> None:
        targets = [flat(self._slots[slot])[entry] for slot, entry, _ in self._partial]
        if targets:
            copy_each(targets, [_joined(x, action) for (*_, action), x in self._partial.items()])

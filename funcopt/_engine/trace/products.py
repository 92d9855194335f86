"""Matrix products. Those of one kind that are ready together share a call."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat
from funcopt._base.compat.engine import storage_of
from funcopt._engine.ir.graph import Op, TorchCall, Value

_SMALL = 2**13  # the elements of the largest operand that is always worth copying into a batch
_STACK_BYTES = 24 * 2**20  # of each operand that a call copies
# By the axes of a result, and the number of operands.
_NAMES = {(2, 2): "mm", (2, 3): "addmm", (3, 2): "bmm", (3, 3): "baddbmm"}
PRODUCTS = {getattr(torch.ops.aten, name).default: ndim for (ndim, _), name in _NAMES.items()}


def product(ndim: int, matrices: Sequence[Value], scales: dict[str, Any]) -> Value | None:
    """One of `PRODUCTS`; None if torch must broadcast a row or a column, or refuse.

    `scales` has `addmm`'s `beta` and `alpha`, as numbers or as values.
    """
    *added, a, b = matrices
    if not len(a.shape) == len(b.shape) == ndim or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
        return None
    shape = *a.shape[:-1], b.shape[-1]
    alike = all((x.dtype, x.device) == (a.dtype, a.device) for x in matrices)
    if not (alike and all(x.shape in (shape, shape[-2:]) for x in added)):
        return None
    read = {name: x for name, x in scales.items() if isinstance(x, Value)}
    fixed = {name: x for name, x in scales.items() if name not in read}
    name = _NAMES[ndim, len(matrices)]
    run = functools.partial(compat.without_autocast, _products, len(matrices), list(read), fixed)
    if a.device.type != "cpu" or max(x.shape.numel() for x in matrices) <= _SMALL:
        kind = *[x.shape for x in matrices], a.dtype, a.device, *scales.items()
        call = TorchCall(f"aten.{name}", run, batch=kind, stacks=True)
    else:  # it waits for no other, so a leaf's run of products finds its operands in the cache
        call = TorchCall(f"aten.{name}", lambda *row: run([row], None)[0])
    return Value(Op.TORCH, [*matrices, *read.values()], call, shape, a.dtype, a.device, True)


def _products(
    count: int, names: list[str], fixed: dict[str, Any], rows: list[Any], _: Any
) -> list[Tensor]:
    scales, last = fixed | dict(zip(names, rows[0][count:])), rows[0][count - 1]
    alone, together = [getattr(torch, _NAMES[ndim, count]) for ndim in (last.ndim, 3)]
    if len(rows) == 1:
        return [alone(*rows[0][:count], **scales)]
    found: list[Any] = [None] * len(rows)
    for places, stacks in _calls([row[:count] for row in rows]):
        if stacks is None:
            results = [alone(*rows[places[0]][:count], **scales)]
        elif last.ndim == 2:
            results = together(*stacks, **scales).unbind()
        else:  # each row is a batch already
            sizes = len(places), len(last)
            stacks = [x if x.ndim == 4 else x[:, None].expand(*sizes, -1, -1) for x in stacks]
            whole = together(*[x.flatten(0, 1) for x in stacks], **scales)
            results = whole.unflatten(0, sizes).unbind()
        for place, x in zip(places, results):
            found[place] = x
    return found


def _calls(rows: list[Any]) -> Iterator[tuple[Sequence[int], list[Tensor] | None]]:
    """The places of each call's rows, and their operands as stacks, or None for a lone row."""
    first, largest = rows[0][0], max(1, *[x.numel() for x in rows[0]])
    left, size = list(range(len(rows))), max(1, _STACK_BYTES // (largest * first.itemsize))
    if largest > _SMALL:  # rows that need no copy share a call, however many they are
        neighbours: dict[Any, list[int]] = {}
        for place, row in enumerate(rows):
            neighbours.setdefault(tuple(map(storage_of, row)), []).append(place)
        left = []
        for places in neighbours.values():
            views: list[Any] = [_as_one(column) for column in zip(*[rows[k] for k in places])]
            if any(x is None for x in views):
                left += places
            else:
                yield places, views
    for start in range(0, len(left), size):
        places = left[start : start + size]
        columns = zip(*[rows[k] for k in places])
        yield places, list(map(_stacked, columns)) if len(places) > 1 else None


def _as_one(matrices: Sequence[Tensor]) -> Tensor | None:
    """A view of several that lie evenly in one tensor, as an earlier call's results do."""
    first, start = matrices[0], matrices[0].storage_offset()
    if len(matrices) < 2 or not first.is_floating_point():
        return None
    step, own = matrices[1].storage_offset() - start, (storage_of(first), first.stride(), False)
    for k, x in enumerate(matrices):
        if x.storage_offset() != start + k * step or (storage_of(x), x.stride(), x.is_neg()) != own:
            return None
    return first.as_strided((len(matrices), *first.shape), (step, *own[1])) if step >= 0 else None


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    if (view := _as_one(matrices)) is not None:
        return view
    if matrices[0].is_contiguous():
        return torch.stack(list(matrices))
    return torch.stack([x.mT for x in matrices]).mT  # in the same order, so it rounds alike

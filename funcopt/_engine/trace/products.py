"""Matrix products. Those of one kind that are ready together share a call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat
from funcopt._base.compat.engine import storage_of
from funcopt._engine.ir.graph import Op, TorchCall, Value

_STACKED_ON_CPU = 2**13  # the elements of the largest matrix that is worth copying into a batch
_STACK_BYTES = 24 * 2**20  # of each operand of a call


def product(matrices: Sequence[Value], scales: dict[str, Any]) -> Value | None:
    """`mm` of two matrices or `addmm` of three; None if torch must broadcast them, or refuse.

    `scales` has `addmm`'s `beta` and `alpha`, as numbers or as values.
    """
    *added, a, b = matrices
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        return None
    shape = a.shape[0], b.shape[1]
    alike = all((x.dtype, x.device) == (a.dtype, a.device) for x in matrices)
    if not (alike and all(x.shape == shape for x in added)):
        return None
    read = {name: x for name, x in scales.items() if isinstance(x, Value)}
    fixed = {name: x for name, x in scales.items() if name not in read}
    run = functools.partial(compat.without_autocast, _products, len(matrices), list(read), fixed)
    kind = len(added), a.shape, b.shape, a.dtype, a.device, *scales.items()
    call = TorchCall("aten.addmm" if added else "aten.mm", run, batch=kind)
    return Value(Op.TORCH, [*matrices, *read.values()], call, shape, a.dtype, a.device, True)


def _products(
    count: int, names: list[str], fixed: dict[str, Any], rows: list[Any], _: Any
) -> list[Tensor]:
    scales = fixed | dict(zip(names, rows[0][count:]))
    alone, together = (torch.mm, torch.bmm) if count == 2 else (torch.addmm, torch.baddbmm)
    first, largest = rows[0][0], max(1, *[x.numel() for x in rows[0][:count]])
    size = max(1, _STACK_BYTES // (largest * first.itemsize))
    size = 1 if first.is_cpu and largest > _STACKED_ON_CPU else size
    found: list[Tensor] = []
    for start in range(0, len(rows), size):
        if len(own := rows[start : start + size]) == 1:
            found.append(alone(*own[0][:count], **scales))
        else:
            found += together(*map(_stacked, list(zip(*own))[:count]), **scales).unbind()
    return found


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """They need no copy if they lie evenly in one tensor, as an earlier call's results do."""
    first, start = matrices[0], matrices[0].data_ptr()
    step, strides = matrices[1].data_ptr() - start, first.stride()
    if step >= 0 and storage_of(first) == storage_of(matrices[-1]) and first.is_floating_point():
        places = [(x.data_ptr(), x.stride(), x.is_neg()) for x in matrices]
        if places == [(start + k * step, strides, False) for k in range(len(matrices))]:
            shape = len(matrices), *first.shape
            return first.as_strided(shape, (step // first.itemsize, *strides))
    if first.is_contiguous():
        return torch.stack(list(matrices))
    return torch.stack([x.T for x in matrices]).mT  # in the same order, so it rounds alike

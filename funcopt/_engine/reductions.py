"""ATen's reductions, written with per-element operations and the two totals that kernels take."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._engine.ir.lowering import Unsupported
from funcopt._engine.ir.program import MAX, SUM

aten = torch.ops.aten

Axes: TypeAlias = tuple[int, ...]
# The SUM, or the MAX of magnitudes, of terms along axes, which it keeps. It is float64.
Total: TypeAlias = Callable[[Tensor, str, Axes], Tensor]

_LOW_BITS = 2**31 - 1


def _count(x: Tensor, axes: Axes) -> int:
    return math.prod([x.shape[axis] for axis in axes])


def _sum(total: Total, x: Tensor, axes: Axes) -> Tensor:
    return total(x, SUM, axes)


def _mean(total: Total, x: Tensor, axes: Axes) -> Tensor:
    return total(x, SUM, axes) / float(_count(x, axes))


def _in_order(bits: Tensor) -> Tensor:
    """A float32's bits as an integer that sorts as the float does, and the reverse."""
    return torch.where(bits < 0, bits ^ _LOW_BITS, bits)


def _largest(total: Total, x: Tensor, axes: Axes) -> Tensor:
    value = x.value  # type: ignore[attr-defined]
    call = value.call
    is_size = call is not None and call.body.nodes[call.body.results[value.index]].op == "abs"
    if is_size or x.dtype == torch.bool:
        return total(x, MAX, axes)
    if not x.dtype.is_floating_point or x.dtype == torch.float64:
        raise Unsupported(f"a signed maximum of {x.dtype}")
    ranks = _in_order(x.float().view(torch.int32)).double() + 2.0**31
    top = total(torch.where(x != x, math.nan, ranks), MAX, axes)
    found = _in_order((top.nan_to_num() - 2.0**31).to(torch.int32)).view(torch.float32)
    return torch.where(top != top, math.nan, found)


def _smallest(total: Total, x: Tensor, axes: Axes) -> Tensor:
    return ~_any(total, ~x, axes) if x.dtype == torch.bool else -_largest(total, -x, axes)


def _any(total: Total, x: Tensor, axes: Axes) -> Tensor:
    return total(x != 0, MAX, axes) > 0


def _all(total: Total, x: Tensor, axes: Axes) -> Tensor:
    return ~_any(total, x == 0, axes)


def _nonzero(total: Total, x: Tensor, axes: Axes) -> Tensor:
    return total(x != 0, SUM, axes)


def _norm(total: Total, x: Tensor, axes: Axes, ord: float = 2) -> Tensor:
    if ord in (0, math.inf, -math.inf):
        extreme = _nonzero if ord == 0 else _largest if ord > 0 else _smallest
        return extreme(total, x.abs(), axes)
    return total(x.abs().double() ** ord, SUM, axes) ** (1 / ord)


def _variance(total: Total, x: Tensor, axes: Axes, correction: float | None = None) -> Tensor:
    spread = total((x.double() - _mean(total, x, axes)).square(), SUM, axes)
    return spread / float(max(_count(x, axes) - (1 if correction is None else correction), 0))


def _deviation(total: Total, x: Tensor, axes: Axes, correction: float | None = None) -> Tensor:
    return _variance(total, x, axes, correction).sqrt()


def _dot(total: Total, x: Tensor, axes: Axes, other: Tensor) -> Tensor:
    return total(x.double() * other.double(), SUM, axes)


_TABLE: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], _sum),
    **dict.fromkeys([aten.mean.default, aten.mean.dim], _mean),
    **dict.fromkeys([aten.max.default, aten.amax.default], _largest),
    **dict.fromkeys([aten.min.default, aten.amin.default], _smallest),
    **dict.fromkeys([aten.any.default, aten.any.dim, aten.any.dims], _any),
    **dict.fromkeys([aten.all.default, aten.all.dim, aten.all.dims], _all),
    **dict.fromkeys([aten.count_nonzero.default, aten.count_nonzero.dim_IntList], _nonzero),
    **dict.fromkeys([aten.dot.default, aten.vdot.default], _dot),
    aten.linalg_vector_norm.default: _norm,
    aten.var.correction: _variance,
    aten.std.correction: _deviation,
}


def is_reduction(op: Any) -> bool:
    return op in _TABLE


def reduce(total: Total, op: Any, given: dict[str, Any]) -> tuple[Tensor, Axes]:
    """`op` on arguments by name, in any dtype and with all axes kept, and the axes to drop."""
    options = dict(given)
    x, dims = options.pop("self"), options.pop("dim", None)
    keeps, dtype = options.pop("keepdim", False), options.pop("dtype", None)
    if x.is_complex() or not (x.ndim and x.numel()):
        raise Unsupported(f"{op} of a complex or empty tensor")
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    axes = tuple(sorted(dim % x.ndim for dim in dims))
    result = _TABLE[op](total, x if dtype is None else x.to(dtype), axes, **options)
    return result, () if keeps else axes

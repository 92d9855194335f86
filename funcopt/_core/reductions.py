"""ATen's reductions, written with per-element operations and the two totals that kernels take."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.compat.engine import arguments_of
from funcopt._core import samples
from funcopt._distributed.totals import Axes, kept_shape

aten = torch.ops.aten

SUM, MAX = "sum", "max"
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
    if getattr(x, "is_magnitude", False) or x.dtype == torch.bool:
        return total(x, MAX, axes)
    if not x.dtype.is_floating_point or x.dtype == torch.float64:
        raise NotImplementedError(f"a signed maximum of {x.dtype}")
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
    mean = _mean(total, x, axes).reshape(kept_shape(x.shape, axes))
    spread = total((x.double() - mean).square(), SUM, axes)
    return spread / float(max(_count(x, axes) - (1 if correction is None else correction), 0))


def _deviation(total: Total, x: Tensor, axes: Axes, correction: float | None = None) -> Tensor:
    return _variance(total, x, axes, correction).sqrt()


def _dot(total: Total, x: Tensor, axes: Axes, **named: Tensor) -> Tensor:
    (other,) = named.values()  # `dot` and `vdot` name it differently
    if not x.is_floating_point():
        raise NotImplementedError("a dot product of integers, which float64 would round")
    return total(x.double() * other.double(), SUM, axes)


_FORMULAS: list[tuple[Callable[..., Tensor], list[Any]]] = [
    (_sum, [aten.sum.default, aten.sum.dim_IntList]),
    (_mean, [aten.mean.default, aten.mean.dim]),
    (_largest, [aten.max.default, aten.amax.default]),
    (_smallest, [aten.min.default, aten.amin.default]),
    (_any, [aten.any.default, aten.any.dim, aten.any.dims]),
    (_all, [aten.all.default, aten.all.dim, aten.all.dims]),
    (_nonzero, [aten.count_nonzero.default, aten.count_nonzero.dim_IntList]),
    (_dot, [aten.dot.default, aten.vdot.default]),
    (_norm, [aten.linalg_vector_norm.default]),
    (_variance, [aten.var.correction]),
    (_deviation, [aten.std.correction]),
]
_TABLE = {op: formula for formula, ops in _FORMULAS for op in ops}


def is_reduction(op: Any) -> bool:
    return op in _TABLE


def reduce(total: Total, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """The result of `op`. NotImplementedError says that totals cannot give it."""
    if op not in _TABLE:
        raise NotImplementedError(op)
    options = arguments_of(op, args, kwargs)
    x, dims = options.pop("self"), options.pop("dim", None)
    keeps, dtype = options.pop("keepdim", False), options.pop("dtype", None)
    if x.is_complex() or not x.numel():
        raise NotImplementedError(f"{op} of a complex or empty tensor")
    if numerics.widest_dtype(x.device) != torch.float64:
        raise NotImplementedError("totals on a device with no float64")
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    axes = tuple(sorted(dim % x.ndim for dim in dims if x.ndim))

    def shaped(terms: Tensor, op: str, axes: Axes) -> Tensor:
        if not axes:  # a scalar is its own total
            return terms.double() if op == SUM else terms.double().abs()
        return total(terms, op, axes) if keeps else total(terms, op, axes).squeeze(axes)

    result = _TABLE[op](shaped, x if dtype is None else x.to(dtype), axes, **options)
    return result.to(samples.tiny(op, args, kwargs).dtype)

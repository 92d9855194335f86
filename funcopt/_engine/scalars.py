"""Arithmetic on 0-d CPU tensors, done on Python numbers.

A step has dozens of such operations: counts, bias corrections, schedules, flags. Each costs torch
several microseconds, which on a small model is as much as a kernel.
"""

import functools
import math
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _wrapping(bits: int) -> Callable[[Any], int]:
    half = 1 << (bits - 1)
    return lambda x: (int(x) + half) % (2 * half) - half


_ROUNDING: dict[torch.dtype, Callable[[Any], Any]] = {
    torch.float64: float,
    torch.float32: lambda x: array("f", (x,))[0],
    torch.int64: _wrapping(64),
    torch.int32: _wrapping(32),
    torch.bool: bool,
}


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None or not (x < low or low != low) else low
    return x if high is None or not (x > high or high != high) else high


_COMPARISONS = {
    getattr(aten, n): getattr(operator, n) for n in ["eq", "ne", "lt", "le", "gt", "ge"]
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **_COMPARISONS,
    **{getattr(aten, n): getattr(operator, n) for n in ["add", "sub", "mul", "neg", "abs"]},
    **{
        getattr(aten, n): getattr(math, n)
        for n in ["sqrt", "exp", "expm1", "log", "cos", "sin", "pow"]
    },
    aten.rsub: lambda x, y: y - x,
    aten.div: operator.truediv,
    aten.reciprocal: lambda x: 1 / x,
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, high: _clamp(x, None, high),
    aten.where: lambda flag, x, y: x if flag else y,
    aten.masked_fill: lambda x, flag, y: y if flag else x,
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    aten.bitwise_not: lambda x: not x if isinstance(x, bool) else ~x,
    aten._to_copy: lambda x: x,
    aten.clone: lambda x: x,
    aten.scalar_tensor: lambda x: x,
    aten.full: lambda _, x: x,
    aten.zeros_like: lambda _: 0,
    aten.ones_like: lambda _: 1,
}
_HARMLESS = {"dtype", "layout", "device", "pin_memory", "memory_format"}


def is_number(x: Any) -> bool:
    """Whether a tensor, or a value of the trace, can be held as a Python number."""
    return not x.shape and x.dtype in _ROUNDING and x.device.type == "cpu"


def to_tensor(dtype: torch.dtype) -> Callable[[Any], Tensor]:
    return functools.partial(torch.scalar_tensor, dtype=dtype, device=torch.device("cpu"))


def translate(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype, on_tensors: Any
) -> Callable[..., Any] | None:
    """`op` as a function of the numbers in its tensor arguments, or None if it has no such form.

    Where Python raises and torch gives an infinity or NaN, `on_tensors` decides.
    """
    fn = _FUNCTIONS.get(op.overloadpacket)
    holes = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
    if fn is None or not _HARMLESS.issuperset(kwargs) or not all(is_number(args[i]) for i in holes):
        return None
    if op.overloadpacket in (aten.add, aten.sub, aten.rsub) and len(args) > 2:
        return None
    if op.overloadpacket is aten.pow and not dtype.is_floating_point:
        return None
    dtypes = [args[i].dtype for i in holes]
    if dtype == torch.float32 and any(d in (torch.int32, torch.int64) for d in dtypes):
        return None  # torch rounds the integer first
    compared = op.overloadpacket in _COMPARISONS and torch.float64 not in dtypes
    single = _ROUNDING[torch.float32] if compared or dtype == torch.float32 else float
    filled = [single(x) if isinstance(x, float) else x for x in args]
    rest = filled[len(holes) :]
    if holes != list(range(len(holes))):
        fn, rest = _with_constants(fn, filled, holes), []
    rounded, makers = _ROUNDING[dtype], [to_tensor(d) for d in dtypes]

    def apply(*numbers: Any) -> Any:
        try:
            return rounded(fn(*numbers, *rest))
        except (ArithmeticError, ValueError):
            return on_tensors(*[make(x) for make, x in zip(makers, numbers)]).item()

    return apply


def _with_constants(
    fn: Callable[..., Any], args: Sequence[Any], holes: Sequence[int]
) -> Callable[..., Any]:
    template = [None if i in holes else x for i, x in enumerate(args)]

    def call(*numbers: Any) -> Any:
        operands = template.copy()
        for i, x in zip(holes, numbers):
            operands[i] = x
        return fn(*operands)

    return call

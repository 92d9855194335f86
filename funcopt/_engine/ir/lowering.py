"""From ATen's per-element operations to primitives, with torch's promotion and order."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._engine.ir.expansions import copysign, is_negative
from funcopt._engine.ir.nodes import DTYPES, HALVES, Builder, Expr, where

aten = torch.ops.aten

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype")


class Unsupported(Exception):
    """The operation is valid, but the IR lacks it. The message says what is lacking."""


def _scaled_sum(a: Expr, b: Expr, alpha: Any) -> Expr:
    return a + b if alpha == 1 else a - b if alpha == -1 else b.call("muladd", alpha, a)


def _times(value: Any, x: Expr) -> Expr:
    return x if value == 1 else x * value


def _ceil(x: Expr) -> Expr:
    return -(-x).call("floor")


def _trunc(x: Expr) -> Expr:
    return copysign(abs(x).call("floor"), x)


def _rounding(fn: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    def rounded(x: Expr, decimals: int = 0) -> Expr:
        if decimals:
            raise Unsupported("to decimal places")
        return fn(x) if x.dtype.is_floating_point else x

    return rounded


def _div(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return a / b
    if a.dtype.is_floating_point and rounding_mode == "trunc":
        return _trunc(a / b)
    if a.dtype.is_floating_point or (b.constant or 0) <= 0:
        raise Unsupported("but for an integer over a positive number")
    quotient = a.call("quotient", b)
    return quotient if rounding_mode == "trunc" else where(quotient * b > a, quotient - 1, quotient)


def _fmod(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_floating_point:
        raise Unsupported("of floats")
    return a - _div(a, b, "trunc") * b


def _pow(x: Expr, y: Expr) -> Expr:
    power = y.constant
    if power in (0, 1, 2, 3):
        return functools.reduce(operator.mul, [x] * int(power)) if power else x.like(1)
    if not x.dtype.is_floating_point:
        raise Unsupported("of integers")
    if power in (-0.5, -1, -2):
        return 1 / _pow(x, -y)
    return x.call("sqrt") if power == 0.5 else x.call("pow", y)


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else x.call("maximum", min)
    return x if max is None else x.call("minimum", max)


def _sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, x.like(0)))


def _shift(op: str) -> Callable[[Expr, Expr], Expr]:
    def shifted(x: Expr, by: Expr) -> Expr:
        last = 8 * x.dtype.itemsize - 1
        within = (by >= 0) & (by <= last)
        moved = x.call(op, where(within, by, last))
        return moved if op == "shr" else where(within, moved, 0)

    return shifted


def _nan_to_num(x: Expr, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    bounded = where(x.eq(math.inf), largest if posinf is None else posinf, x)
    bounded = where(x.eq(-math.inf), -largest if neginf is None else neginf, bounded)
    return where(x.ne(x), 0 if nan is None else nan, bounded)


def _cosine_of_arcsine(x: Expr) -> Expr:
    return ((1 - x) * (1 + x)).call("sqrt")


def _softplus(x: Expr, beta: Any = 1, threshold: Any = 20) -> Expr:
    return where(x * beta > threshold, x, (x * beta).call("exp").call("log1p") / beta)


def _elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    return where(x > 0, x, (x * input_scale).call("expm1") * alpha) * scale


def _primitive(name: str) -> Callable[..., Expr]:
    return lambda x, *others: x.call(name, *others)


def _words(*lines: str) -> list[str]:
    return " ".join(lines).split()


# These get every number as an `Expr`, in the dtype in which torch computes. Options that are
# passed by name stay as they are.
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    **{
        name: _primitive(name)
        for name in _words(
            "mul neg abs sqrt maximum minimum lerp lt le eq ne",
            "exp expm1 log log2 log10 log1p sin cos tanh atan2 erf",
        )
    },
    **dict.fromkeys(["bitwise_and", "__and__"], operator.and_),
    **dict.fromkeys(["bitwise_or", "__or__"], operator.or_),
    **dict.fromkeys(["bitwise_xor", "__xor__"], operator.xor),
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], _shift("shl")),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], _shift("shr")),
    "bitwise_not": operator.invert,
    "gt": operator.gt,
    "ge": operator.ge,
    "add": lambda a, b, alpha=1: _scaled_sum(a, b, alpha),
    "sub": lambda a, b, alpha=1: _scaled_sum(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _scaled_sum(b, a, -alpha),
    "addcmul": lambda x, a, b, value=1: _times(value, a).call("muladd", b, x),
    "addcdiv": lambda x, a, b, value=1: x + _times(value, a) / b,
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "remainder": lambda a, b: a - _div(a, b, "floor") * b,
    "fmod": _fmod,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "pow": _pow,
    "exp2": lambda x: x.like(2).call("pow", x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "relu": lambda x: x.call("maximum", 0),
    "fmax": lambda a, b: where((a > b) | b.ne(b), a, b),
    "fmin": lambda a, b: where((a < b) | b.ne(b), a, b),
    "sign": _sign,
    "sgn": _sign,
    "copysign": copysign,
    "signbit": is_negative,
    "floor": _rounding(_primitive("floor")),
    "round": _rounding(_primitive("round")),
    "ceil": _rounding(_ceil),
    "trunc": _rounding(_trunc),
    "frac": lambda x: x - _trunc(x),
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf) if x.dtype.is_floating_point else x.ne(x),
    "nan_to_num": _nan_to_num,
    "sigmoid": lambda x: 1 / (1 + (-x).call("exp")),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, x.like(0), grad),
    "silu": lambda x: x / (1 + (-x).call("exp")),
    "softplus": _softplus,
    "elu": _elu,
    "tan": lambda x: x.call("sin") / x.call("cos"),
    "atan": lambda x: x.call("atan2", 1),
    "asin": lambda x: x.call("atan2", _cosine_of_arcsine(x)),
    "acos": lambda x: _cosine_of_arcsine(x).call("atan2", x),
    "atanh": lambda x: copysign((2 * abs(x) / (1 - abs(x))).call("log1p") * 0.5, x),
}
_TESTS = _words("lt le gt ge eq ne signbit isnan isinf")
_LOGICAL: dict[str, Callable[..., Expr]] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}
_ON_FLAGS = _words("bitwise_and bitwise_or bitwise_xor bitwise_not __and__ __or__ __xor__")
# These fill their result with one number: a fixed one, or their last argument.
_FILLS = {
    **dict.fromkeys(_words("zeros zeros_like empty_like new_zeros"), 0),
    **dict.fromkeys(_words("ones ones_like new_ones"), 1),
    **dict.fromkeys(_words("full full_like new_full scalar_tensor fill"), None),
}
_MOVES = _words("_to_copy clone where masked_fill")


def is_known(op: Any, args: Sequence[Any]) -> bool:
    """Whether `op` works element by element, and has a lowering for some arguments."""
    if op is aten.view.dtype:
        return bool(args[0].dtype.itemsize == args[1].itemsize)
    name = op.overloadpacket.__name__
    tables = _ARITHMETIC, _LOGICAL, _FILLS, _MOVES
    return op.namespace == "aten" and any(name in table for table in tables)


def is_fill(op: Any) -> bool:
    return op.overloadpacket.__name__ in _FILLS


def _sample(x: Any) -> Any:
    """A small real tensor that promotes as `x` does."""
    if not isinstance(x, Tensor):
        return getattr(x, "hint", x)  # that of a symbolic float
    return torch.ones((2,) if x.ndim else (), dtype=x.dtype, device="cpu")


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype in HALVES else torch.int32


def lower(
    builder: Builder,
    op: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    read: Callable[[Tensor], Expr],
) -> Expr:
    """One element of `op(*args, **kwargs)`. `read` gives one element of a tensor argument."""
    if not is_known(op, args):
        raise Unsupported(str(op))
    name = op.overloadpacket.__name__
    samples = [_sample(x) for x in args]
    options = {k: x for k, x in kwargs.items() if k not in _PLACEMENT}
    on_cpu = {k: _sample(x) for k, x in kwargs.items() if k in options or k == "dtype"}
    if name in _FILLS:  # it may take a shape, where a sample needs none
        samples = [[] if isinstance(x, list) else x for x in samples]
        on_cpu |= {"device": "cpu"} if "device" in kwargs else {}
    dtype = op(*samples, **on_cpu).dtype
    for x in (*samples, dtype):
        kind = torch.complex128 if isinstance(x, complex) else getattr(x, "dtype", x)
        if isinstance(kind, torch.dtype) and kind not in DTYPES:
            raise Unsupported(str(kind))

    def operand(x: Any, wanted: torch.dtype) -> Expr:
        return read(x).to(wanted) if isinstance(x, Tensor) else builder.const(x, wanted)

    if op is aten.view.dtype:
        if torch.bool in (dtype, args[0].dtype):
            raise Unsupported(f"{op} of flags")
        return read(args[0]).view(dtype)
    if name in _FILLS:
        return operand(args[-1] if _FILLS[name] is None else _FILLS[name], dtype)
    if name in _LOGICAL:
        return _LOGICAL[name](*[operand(x, torch.bool) for x in args])
    if name in ("where", "masked_fill"):
        flag, a, b = args if name == "where" else (args[1], args[2], args[0])
        return where(operand(flag, torch.bool), operand(a, dtype), operand(b, dtype))
    if name in _MOVES:
        return operand(args[0], dtype)

    common = torch.result_type(samples[0], samples[-1]) if name in _TESTS else dtype
    if name == "nan_to_num" and common in HALVES:
        raise Unsupported(f"{op} in half precision")
    work = common if common == torch.bool and name in _ON_FLAGS else _computed_in(common)
    if name in ("add", "sub", "rsub") and len(args) > 2:
        args, options = args[:2], {"alpha": args[2]}
    given: list[Any] = []
    for k, x in enumerate(args):
        # In half precision, torch keeps all the digits of a scalar factor or weight.
        exact = k > 0 and name in ("mul", "div", "lerp") and not getattr(x, "ndim", 0)
        given.append(None if x is None else operand(x, work if exact else common).to(work))
    try:
        return _ARITHMETIC[name](*given, **options).to(dtype)
    except Unsupported as case:
        raise Unsupported(f"{op} {case}") from None

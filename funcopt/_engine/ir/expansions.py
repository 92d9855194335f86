"""The larger primitives, in terms of plain arithmetic, comparisons and operations on bits.

They have no branches, so they vectorise, and they give every compiled back end the same digits.
Each function reduces its argument to a short interval and sums a Taylor series there.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from funcopt._engine.ir.nodes import HALVES, Builder, Expr, live, where
from funcopt._engine.ir.program import Program

INF, LN2 = math.inf, math.log(2)
_LN2_HIGH = round(LN2 * 2**12) / 2**12  # so few bits that its product with an exponent is exact
_LN2_LOW = (LN2 - _LN2_HIGH) + 2.3190468138462996e-17  # the last term is what LN2 rounds away


def _by_dtype(x: Expr, single: int, double: int) -> int:
    return single if x.dtype == torch.float32 else double


def _fraction_bits(x: Expr) -> int:
    return _by_dtype(x, 23, 52)


def _bias(x: Expr) -> int:
    return _by_dtype(x, 127, 1023)


def is_negative(x: Expr) -> Expr:
    return x.bits() < 0


def copysign(size: Expr, sign: Expr) -> Expr:
    return (abs(size).bits() | (sign.bits() & sign.like(-0.0).bits())).view(size.dtype)


def _abs(x: Expr) -> Expr:
    if not x.dtype.is_floating_point:
        return where(x < 0, -x, x)
    return (x.bits() & ~x.like(-0.0).bits()).view(x.dtype)


def _neg(x: Expr) -> Expr:
    return (x.bits() ^ x.like(-0.0).bits()).view(x.dtype) if x.dtype.is_floating_point else 0 - x


def _extreme(a: Expr, b: Expr, takes_b: Expr) -> Expr:
    """`b` where it wins or is NaN. That is mostly a bound, which is tested once for a whole row."""
    return where(takes_b | b.ne(b) if b.dtype.is_floating_point else takes_b, b, a)


def _lerp(a: Expr, b: Expr, weight: Expr) -> Expr:
    near = abs(weight) < 0.5  # from the nearer end, as torch does
    return where(near, weight, weight - 1).call("muladd", b - a, where(near, a, b))


def _round(x: Expr) -> Expr:
    whole = 2.0 ** _fraction_bits(x)  # from here on, every number is an integer
    return where(abs(x) < whole, copysign((abs(x) + whole) - whole, x), x)


def _floor(x: Expr) -> Expr:
    nearest = _round(x)
    return where(nearest > x, nearest - 1, nearest)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.call("muladd", x, coefficient)
    return result


def _within(x: Expr, bound: float) -> Expr:
    return x.call("maximum", -bound).call("minimum", bound)


def _nearest(x: Expr) -> Expr:
    """The integer nearest to a small `x`."""
    shift = 1.5 * 2.0 ** _fraction_bits(x)
    return (x + shift) - shift


def _two_to(k: Expr) -> Expr:
    """2^k, for an integer k in the range of normal numbers."""
    biased = k + (2.0 ** _fraction_bits(k) + _bias(k))
    return (biased.bits() << _fraction_bits(k)).view(k.dtype)


def _times_two_to(x: Expr, k: Expr) -> Expr:
    half = _nearest(k * 0.5)  # two factors reach the subnormal numbers, and infinity
    return x * _two_to(half) * _two_to(k - half)


def _small_expm1(r: Expr) -> Expr:
    terms = [1 / math.factorial(n) for n in range(2, _by_dtype(r, 9, 15))]
    return (r * r).call("muladd", _polynomial(r, terms), r)


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`(k, p)` such that e^x = 2^k·(1 + p)."""
    x = _within(x, _by_dtype(x, 110, 760))
    k = _nearest(x * (1 / LN2))
    return k, _small_expm1(k.call("muladd", -_LN2_LOW, k.call("muladd", -_LN2_HIGH, x)))


def _exp(x: Expr) -> Expr:
    k, p = _exp_parts(x)
    return _times_two_to(p + 1, k)


def _expm1(x: Expr) -> Expr:
    k, p = _exp_parts(x)
    scale = _two_to(_within(k, 60))
    near = where(k.eq(0), copysign(p, x), scale.call("muladd", p, scale - 1))
    return where(k > 60, _times_two_to(p + 1, k), near)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """`(k, log m)` such that x = 2^k·m with m in [√½, √2), for a positive and finite x."""
    width, root = _fraction_bits(x), x.like(math.sqrt(0.5)).bits()
    subnormal = x < torch.finfo(x.dtype).tiny
    bits = where(subnormal, x * 2.0**width, x).bits() + (x.like(1).bits() - root)
    whole = x.like(2.0**width)
    k = (((bits >> width) & (2 * _bias(x) + 1)) | whole.bits()).view(x.dtype) - (whole + _bias(x))
    f = ((bits & (2**width - 1)) + root).view(x.dtype) - 1
    s = f / (f + 2)  # log(1 + f) = 2·atanh(s), and 2s = f - s·f
    tail = s * s * _polynomial(s * s, [2 / (2 * n + 3) for n in range(_by_dtype(x, 4, 10))])
    return where(subnormal, k - width, k), s.call("muladd", tail - f, f)


def _logarithm(join: Callable[[Expr, Expr], Expr]) -> Callable[[Expr], Expr]:
    def log(x: Expr) -> Expr:
        edge = where(x.eq(0), -INF, where(x < 0, math.nan, x))
        return where((x > 0) & (x < INF), join(*_log_parts(x)), edge)

    return log


_log = _logarithm(lambda k, rest: k.call("muladd", _LN2_HIGH, k.call("muladd", _LN2_LOW, rest)))
_log2 = _logarithm(lambda k, rest: rest.call("muladd", 1 / LN2, k))


def _log10(x: Expr) -> Expr:
    """A result within rounding of an integer is that integer, so that powers of ten are exact."""
    result = _log(x) / math.log(10)
    slack = abs(result) * (2 * torch.finfo(x.dtype).eps)
    return where(abs(result - _nearest(result)) <= slack, _nearest(result), result)


def _log1p(x: Expr) -> Expr:
    u = x + 1  # the quotient makes up for what this sum rounds away
    return where(u.eq(1) | u.eq(INF), x, _log(u) * (x / (u - 1)))


def _pow(x: Expr, y: Expr) -> Expr:
    """2^(y·log₂|x|) in float64, with the product of y and x's exponent kept exact."""
    dtype, x, y = x.dtype, x.to(torch.float64), y.to(torch.float64)
    size, power = abs(x), _within(y, 2.0**63)
    k, rest = _log_parts(size)
    high = (power.bits() & -(2**27)).view(y.dtype)
    exact, inexact = high * k, (power - high).call("muladd", k, power * rest * (1 / LN2))
    n = _nearest(_within(exact + inexact, 1100))
    result = _times_two_to(_small_expm1(_within((exact - n) + inexact, 0.75) * LN2) + 1, n)
    edge = where((size > 1) ^ (y > 0), 0, y.like(INF))
    result = where(size.eq(0) | size.eq(INF), edge, result)
    whole = _round(power).eq(power)
    odd = whole & _round(power * 0.5).ne(power * 0.5)
    invalid = ((x < 0) & (x > -INF) & ~whole) | x.ne(x) | y.ne(y)
    result = where(invalid, math.nan, where(odd, copysign(result, x), result))
    return where(x.eq(1) | y.eq(0), 1, result).to(dtype)


def _tanh(x: Expr) -> Expr:
    grown = _expm1(abs(x).call("minimum", 20) * 2)
    return copysign(grown / (grown + 2), x)


def _atan2(y: Expr, x: Expr) -> Expr:
    low, high = abs(x).call("minimum", abs(y)), abs(x).call("maximum", abs(y))
    t = where(high.eq(0), 0, where(low.eq(high), 1, low / high))
    far = t > math.tan(math.pi / 8)
    u = where(far, (t - 1) / (t + 1), t)
    terms = [(-1) ** n / (2 * n + 1) for n in range(1, _by_dtype(x, 9, 20))]
    angle = (u * u * u).call("muladd", _polynomial(u * u, terms), u)
    angle = where(far, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(where(is_negative(x), math.pi - angle, angle), y)


def _erf(x: Expr) -> Expr:
    """Past 1, erfc(x)·exp(x²) is fitted at Chebyshev points, in a multiple of 1/(x + 1)."""
    count = _by_dtype(x, 11, 19)
    terms = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(count)
    ]
    # By exact sums, since a least-squares fit of the powers loses the last digits.
    angles = [math.pi * (n + 0.5) / 64 for n in range(64)]
    points = [5.6 / (math.cos(angle) + 1.8) - 1 for angle in angles]
    tails = [math.erfc(v) * math.exp(v * v) for v in points]
    series = [
        math.fsum(y * math.cos(k * angle) for y, angle in zip(tails, angles)) / (32 if k else 64)
        for k in range(_by_dtype(x, 8, 16))
    ]
    fitted = np.polynomial.chebyshev.cheb2poly(series)
    size = abs(x).call("minimum", 6)
    tail = _exp(-(size * size)) * _polynomial(5.6 / (size + 1) - 1.8, fitted.tolist())
    return where(size < 1, x * _polynomial(x * x, terms), copysign(1 - tail, x))


_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "abs": _abs,
    "neg": _neg,
    "maximum": lambda a, b: _extreme(a, b, a < b),
    "minimum": lambda a, b: _extreme(a, b, a > b),
    "lerp": _lerp,
    "round": _round,
    "floor": _floor,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log2": _log2,
    "log10": _log10,
    "log1p": _log1p,
    "pow": _pow,
    "tanh": _tanh,
    "atan2": _atan2,
    "erf": _erf,
}


def _widened(stored: Expr, dtype: torch.dtype) -> Expr:
    """The float32 with the value of these 16 bits."""
    bits = stored.to(torch.int32) << 16
    if dtype == torch.bfloat16:
        return bits.view(torch.float32)
    size = (bits & 0x7FFF0000) >> 3
    subnormal = (size + (113 << 23)).view(torch.float32) - 2.0**-14
    normal = size + where(size >= 0x0F800000, 224 << 23, size.like(112 << 23))
    return (where(size < 0x00800000, subnormal.bits(), normal) | (bits & -(2**31))).view(
        torch.float32
    )


def _narrowed(x: Expr, dtype: torch.dtype) -> Expr:
    """The 16 bits nearest to a float32, with ties to even."""
    bits = x.bits()
    if dtype == torch.bfloat16:
        return where(x.ne(x), 0x7FC0, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).to(torch.int16)
    size = abs(x).bits()
    subnormal = (abs(x) + 0.5).bits() - x.like(0.5).bits()  # the sum rounds to float16's spacing
    normal = (size + ((size >> 13) & 1) + (0xFFF - (112 << 23))) >> 13
    finite = where(abs(x) < 2.0**-14, subnormal, normal.call("minimum", 0x7C00))
    return (where(x.ne(x), 0x7E00, finite) | ((bits >> 16) & -0x8000)).to(torch.int16)


def stored_as(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a value once its program is expanded."""
    return torch.int16 if dtype in HALVES else dtype


def _cast(x: Expr, source: torch.dtype, target: torch.dtype) -> Expr:
    x = _widened(x, source) if source in HALVES else x
    if target in HALVES:
        return _narrowed(x.to(torch.float32), target)
    if target == torch.bool:
        return x.ne(0)
    if x.dtype.is_floating_point and target.itemsize < 4:
        x = x.to(torch.int32)
    return x.to(target)


class _Expanding(Builder):
    native: Sequence[tuple[str, torch.dtype]] = ()

    def node(self, op: str, dtype: torch.dtype, args: Sequence[Expr]) -> Expr:
        is_expanded = op in _EXPANSIONS and (op, dtype) not in self.native
        if is_expanded and any(x.node.op != "const" for x in args):
            return _EXPANSIONS[op](*args)
        return super().node(op, dtype, args)


def expanded(program: Program, native: Sequence[tuple[str, torch.dtype]] = ()) -> Program:
    """The program with those primitives expanded unless `native`, and 16-bit floats as bits."""
    builder = _Expanding()
    builder.native = native
    made: list[Expr] = []
    for node in program.nodes:
        args, dtype = [made[k] for k in node.args], stored_as(node.dtype)
        if node.op == "cast":
            made.append(_cast(args[0], program.nodes[node.args[0]].dtype, node.dtype))
        elif node.op == "bitcast":
            made.append(args[0].view(dtype))
        elif args:
            made.append(builder.node(node.op, dtype, args))
        else:
            made.append(builder.add(node._replace(dtype=dtype)))
    nodes, moved = live(builder.nodes, [made[output.node].index for output in program.outputs])
    outputs = [output._replace(node=node) for output, node in zip(program.outputs, moved)]
    return program._replace(nodes=nodes, outputs=tuple(outputs))

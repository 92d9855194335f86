"""ATen operations, written with JAX. Those not listed here go through torch's decompositions.

torch itself works out each result's shape and dtype, and the translator casts to it. Constants
arrive as NumPy values. At kinks, each formula has torch's derivative.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.scipy import special

from funcopt.interop._arrays import jax_dtype
from funcopt.interop._linalg import LINALG

Table = dict[str, Callable[..., Any]]
# At a bound, clamp's derivative is 1 in earlier releases. From this one on it is 0, or half if the
# bound is a tensor.
_FLAT_AT_BOUNDS = torch.__version__ >= "2.14"


def cast(x: Any, dtype: np.dtype) -> Any:
    if isinstance(x, (bool, int, float, complex, np.ndarray, np.generic)):
        with np.errstate(all="ignore"):
            return np.asarray(x).astype(dtype)
    return x if x.dtype == dtype and not x.weak_type else lax.convert_element_type(x, dtype)


def arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    """torch computes on half-precision values in float32, and rounds once."""
    half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if half else dtype


def _same_names(names: str, module: Any = jnp) -> Table:
    return {name: getattr(module, name) for name in names.split()}


def _times(factor: Any, x: Any) -> Any:
    return x if factor == 1 else jnp.multiply(cast(factor, x.dtype), x)


def _div(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    if rounding_mode is None:
        return jnp.true_divide(x, y)
    whole = jnp.issubdtype(x.dtype, jnp.integer)
    return lax.div(*jnp.broadcast_arrays(x, y)) if whole else jnp.trunc(jnp.true_divide(x, y))


def _pow(x: Any, y: Any) -> Any:
    if isinstance(y, np.ndarray) and y.ndim == 0 and y.imag == 0 and abs(y) <= 8:
        if y == 0.5:
            return jnp.sqrt(x)
        if y == int(y.real):
            return lax.integer_pow(x, int(y.real))
    return jnp.power(x, y)


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    gap, near = jnp.subtract(end, start), abs(weight) < 0.5
    if isinstance(near, np.bool_):
        return start + gap * weight if near else end - gap * (1 - weight)
    return jnp.where(near, start + gap * weight, end - gap * (1 - weight))


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    sides = (low, jnp.less, jnp.maximum), (high, jnp.greater, jnp.minimum)
    for bound, beyond, nearest in sides:
        if isinstance(bound, np.ndarray) and not np.isnan(bound).any():
            clamped = beyond(x, bound) | (x == bound) if _FLAT_AT_BOUNDS else beyond(x, bound)
            x = jnp.where(clamped, bound, x)
        elif bound is not None and _FLAT_AT_BOUNDS:
            x = nearest(x, bound)
        elif bound is not None:
            x = jnp.where(beyond(x, bound) | jnp.isnan(bound), bound, x)
    return x


def _sign(x: Any) -> Any:
    return jnp.sign(x) if jnp.iscomplexobj(x) else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def _abs(x: Any) -> Any:
    return jnp.abs(x) if jnp.iscomplexobj(x) else jnp.where(x == 0, 0, jnp.abs(x))


# Positional operands arrive in the result's dtype.
ARITHMETIC: Table = {
    **_same_names(
        "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh exp exp2 expm1 floor "
        "floor_divide fmax fmin fmod hypot log log10 log1p log2 logaddexp maximum minimum "
        "nextafter reciprocal remainder round sin sinh sqrt tan tanh trunc bitwise_and bitwise_not "
        "bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    ),
    **_same_names("erf erfc erfinv", special),
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "add": lambda x, y, scale=1, *, alpha=1: jnp.add(x, _times(alpha * scale, y)),
    "sub": lambda x, y, scale=1, *, alpha=1: jnp.subtract(x, _times(alpha * scale, y)),
    "rsub": lambda x, y, scale=1, *, alpha=1: jnp.subtract(y, _times(alpha * scale, x)),
    "addcmul": lambda x, y, z, value=1: jnp.add(x, jnp.multiply(_times(value, y), z)),
    "addcdiv": lambda x, y, z, value=1: jnp.add(x, jnp.divide(_times(value, y), z)),
    "mul": jnp.multiply,
    "div": _div,
    "neg": jnp.negative,
    "pow": _pow,
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "lerp": _lerp,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "sign": _sign,
    "sgn": _sign,
    "conj_physical": jnp.conj,
    "_conj_physical": jnp.conj,
    "mm": functools.partial(jnp.matmul, precision="highest"),
    "vdot": functools.partial(jnp.vdot, precision="highest"),
    "addmm": lambda x, y, z, beta=1, alpha=1: jnp.add(
        _times(beta, x) if beta else 0, _times(alpha, jnp.matmul(y, z, precision="highest"))
    ),
}
ARITHMETIC |= dict.fromkeys(("bmm", "mv", "dot"), ARITHMETIC["mm"])
ARITHMETIC |= dict.fromkeys(("baddbmm", "addmv"), ARITHMETIC["addmm"])

# Both operands arrive in their common dtype.
COMPARISONS: Table = {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}


def _along(x: Any, axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % x.ndim), index)


def _split(x: Any, sizes: Any, dim: int = 0) -> Any:
    cuts = range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return jnp.split(x, list(cuts), dim)


def _squeeze(x: Any, dim: Any = None) -> Any:
    return jnp.squeeze(x, [axis for axis in _axes(x, dim) if x.shape[axis] == 1])


def _expand(x: Any, sizes: list[int], implicit: bool = False) -> Any:
    ends = enumerate(sizes, -len(sizes))
    return jnp.broadcast_to(x, [x.shape[axis] if n == -1 else n for axis, n in ends])


def _pad(x: Any, widths: list[int], value: Any = 0) -> Any:
    last_first = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2])]
    edges = [(0, 0, 0)] * (x.ndim - len(last_first)) + last_first[::-1]
    return lax.pad(x, cast(value, x.dtype), edges)


def _view(x: Any, shape: Any) -> Any:
    return jnp.reshape(x, shape) if isinstance(shape, list) else x.view(jax_dtype(shape))


def _strided(x: Any, sizes: list[int], strides: list[int], offset: int | None = None) -> Any:
    """Of a contiguous `x`, as `fill_diagonal_` takes it."""
    steps = [index * stride for index, stride in zip(jnp.indices(sizes, sparse=True), strides)]
    return jnp.ravel(x)[sum(steps, offset or 0)]


def _diagonal_scatter(x: Any, source: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    spots = jnp.diagonal(jnp.arange(x.size).reshape(x.shape), offset, dim1, dim2)
    return jnp.ravel(x).at[spots].set(cast(source, x.dtype)).reshape(x.shape)


def _axes(x: Any, dim: Any) -> tuple[int, ...]:
    if x.ndim == 0 or dim is None or dim == []:
        return tuple(range(x.ndim))
    return (dim,) if isinstance(dim, int) else tuple(dim)


def _reduction(fn: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(out: Any, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
        return fn(cast(x, arithmetic_dtype(out.dtype)), _axes(x, dim), keepdims=keepdim)

    return reduce


def _position(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: fn(x, dim if x.ndim else None, keepdims=keepdim)


def _extreme(fn: Callable[..., Any], position: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        values = fn(x, _axes(x, dim), keepdims=keepdim)
        return values if dim is None else (values, _position(position)(x, dim, keepdim))

    return reduce


def _vector_norm(
    out: Any, x: Any, p: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Any:
    x, axes = cast(_abs(x), arithmetic_dtype(out.dtype)), _axes(x, dim)
    if abs(p) == math.inf:
        return (jnp.max if p > 0 else jnp.min)(x, axes, keepdims=keepdim)
    if p == 0:
        return jnp.sum(x != 0, axes, keepdims=keepdim)
    total = jnp.sum(_pow(x, np.asarray(p, x.dtype)), axes, keepdims=keepdim)
    root = _pow(jnp.where(total == 0, 1, total), np.asarray(1 / p, x.dtype))
    return jnp.where(total == 0, 0, root)


def _var(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return jnp.var(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def _var_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    mean = jnp.mean(x, _axes(x, dim), keepdims=keepdim)
    return _var(x, dim, correction=correction, keepdim=keepdim), mean


def _scan(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda out, x, dim, **_: fn(cast(x, out.dtype), dim) if x.ndim else x


def _sort(x: Any, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    return [part[_along(x, dim, slice(k))] for part in _sort(x, dim, largest)]


def _median(x: Any) -> Any:
    middle = jnp.sort(x, None)[(x.size - 1) // 2]
    return jnp.where(jnp.isnan(x).any(), jnp.max(x), middle)


def _indices(indices: list[Any]) -> tuple[Any, ...]:
    return tuple([slice(None) if index is None else index for index in indices])


def _index_put(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    values = cast(values, x.dtype)
    if len(indices) == 1 and indices[0].dtype == bool and values.ndim == 0:
        mask = jnp.expand_dims(indices[0], range(indices[0].ndim, x.ndim))
        return jnp.where(mask, x + values if accumulate else values, x)
    place = jnp.asarray(x).at[_indices(indices)]
    return place.add(values) if accumulate else place.set(values)


def _spots(index: Any, dim: int) -> tuple[Any, ...]:
    """The coordinates that `gather` reads and `scatter` writes."""
    grid = list(jnp.indices(index.shape, sparse=True))
    grid[dim] = index
    return tuple(grid)


def _scatter(method: str) -> Callable[..., Any]:
    def scatter(x: Any, dim: int, index: Any, source: Any) -> Any:
        if np.ndim(source):
            source = source[tuple([slice(n) for n in index.shape])]
        return getattr(jnp.asarray(x).at[_spots(index, dim)], method)(cast(source, x.dtype))

    return scatter


def _join(fn: Callable[..., Any], skip: Any = None) -> Callable[..., Any]:
    def join(out: Any, parts: list[Any], dim: int = 0) -> Any:
        kept = [x for x in parts if x.shape != skip] or parts
        return fn([cast(x, out.dtype) for x in kept], dim)

    return join


def _full(out: Any, value: Any) -> Any:
    return jnp.full(out.shape, cast(value, out.dtype))


def _full_like(out: Any, x: Any, value: Any, **_: Any) -> Any:
    return jnp.full_like(x, cast(value, out.dtype), out.dtype)  # and sharded like x


def _filler(value: int) -> Callable[..., Any]:
    return lambda out, *args, **_: _full(out, value)


def _arange(out: Any, *bounds: Any, **_: Any) -> Any:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return start + step * jnp.arange(out.shape[0], dtype=np.int64)


# Operands arrive as they are.
PLAIN: Table = {
    **_same_names(
        "angle isinf isnan logical_and logical_not logical_or logical_xor signbit tril triu "
        "diagonal flip"
    ),
    "abs": _abs,
    "alias": lambda x: x,
    "lift_fresh": lambda x: x,
    "detach": lax.stop_gradient,
    "clone": lambda x, **_: jnp.array(x),
    "_to_copy": lambda x, **_: jnp.array(x),
    "convert_element_type": lambda x, _: x,
    "_conj": jnp.conj,
    "complex": lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)),
    "view_as_real": lambda x: jnp.stack([jnp.real(x), jnp.imag(x)], -1),
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
    "view": _view,
    "_unsafe_view": _view,
    "expand": _expand,
    "as_strided": _strided,
    "diagonal_scatter": _diagonal_scatter,
    "broadcast_in_dim": lax.broadcast_in_dim,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "permute": jnp.transpose,
    "t": jnp.transpose,
    "transpose": lambda x, a, b: jnp.swapaxes(x, a, b) if x.ndim else x,
    "select": lambda x, dim, i: lax.index_in_dim(x, i, dim % x.ndim, keepdims=False),
    "slice": lambda x, dim=0, a=None, b=None, step=1: x[_along(x, dim, slice(a, b, step))],
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda x, dim=0: jnp.unstack(x, axis=dim),
    "constant_pad_nd": _pad,
    "repeat": jnp.tile,
    "roll": lambda x, shifts, dims=(): jnp.roll(x, shifts, tuple(dims) or None),
    "index": lambda x, indices: jnp.asarray(x)[_indices(indices)],
    "index_select": lambda x, dim, index: jnp.take(x, index.reshape(-1), dim),
    "index_put": _index_put,
    "gather": lambda x, dim, index, **_: jnp.asarray(x)[_spots(index, dim)],
    "scatter": _scatter("set"),
    "scatter_add": _scatter("add"),
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "argmax": _position(jnp.argmax),
    "argmin": _position(jnp.argmin),
    "var": _var,
    "var_mean": _var_mean,
    "sort": _sort,
    "topk": _topk,
    "median": _median,
    **LINALG,
}

# The result's shape and dtype come first.
SHAPED: Table = {
    "where": lambda out, flag, x, y: jnp.where(flag, cast(x, out.dtype), cast(y, out.dtype)),
    "masked_fill": lambda out, x, flag, value: jnp.where(flag, cast(value, out.dtype), x),
    "copy": lambda out, x, source, *_: jnp.array(jnp.broadcast_to(source, out.shape)),
    "cat": _join(jnp.concatenate, skip=(0,)),
    "stack": _join(jnp.stack),
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "prod", "amax", "amin")},
    **{name: _reduction(getattr(jnp, name)) for name in ("all", "any")},
    "cumsum": _scan(jnp.cumsum),
    "cumprod": _scan(jnp.cumprod),
    "linalg_vector_norm": _vector_norm,
    "arange": _arange,
    "eye": lambda out, *args, **_: jnp.eye(out.shape[0], out.shape[1], dtype=out.dtype),
    "full": lambda out, shape, value, **_: _full(out, value),
    "new_full": lambda out, x, shape, value, **_: _full(out, value),
    **dict.fromkeys(("zeros", "new_zeros", "empty", "new_empty", "empty_strided"), _filler(0)),
    **dict.fromkeys(("ones", "new_ones"), _filler(1)),
    **dict.fromkeys(("full_like", "fill"), _full_like),
    **dict.fromkeys(("zeros_like", "empty_like", "zero"), functools.partial(_full_like, value=0)),
    "ones_like": functools.partial(_full_like, value=1),
}

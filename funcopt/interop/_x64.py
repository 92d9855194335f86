"""Running a function with 64-bit types inside a JAX program that has them turned off.

Stages keep norms and schedules in float64, and random words in int64. `jax.enable_x64` around the
function is not enough: JAX differentiates, batches and lowers a trace later, outside that block,
and would narrow some of its values. So the function becomes one primitive with 32-bit operands,
each of whose rules enters the block again. It lowers inline, to the function's own operations.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

_primitive = Primitive("funcopt_x64")
_primitive.multiple_results = True


def is_on() -> bool:
    return jax.dtypes.canonicalize_dtype(jnp.float64) == jnp.float64


def call(fn: Callable[..., Sequence[Any]], *args: Any) -> Sequence[Any]:
    """`fn(*args)` with 64-bit types on. It takes arrays and returns a list of them."""
    if is_on() or not any(isinstance(x, jax.core.Tracer) for x in args):
        with jax.enable_x64(True):
            return fn(*args)
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(fn)(*args)
    return _primitive.bind(*args, jaxpr=jaxpr)


def _evaluate(*args: Any, jaxpr: Any) -> Sequence[Any]:
    with jax.enable_x64(True):
        return jaxpr_as_fun(jaxpr)(*args)


def _lower(context: Any, *args: Any, jaxpr: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(jaxpr_as_fun(jaxpr), multiple_results=True)(context, *args)


def _batch(args: Sequence[Any], axes: Sequence[Any], *, jaxpr: Any) -> Any:
    results = call(jax.vmap(jaxpr_as_fun(jaxpr), in_axes=tuple(axes)), *args)
    return results, [0] * len(results)


def _partial(jaxpr: Any, args: dict[int, Any], outputs: Sequence[int]) -> Callable[..., Any]:
    """Some outputs, as a function of a dict of the operands that differ from `args`."""

    def fn(varied: dict[int, Any]) -> list[Any]:
        results = jaxpr_as_fun(jaxpr)(*[x for _, x in sorted((args | varied).items())])
        return [results[i] for i in outputs]

    return fn


def _call_on_trees(fn: Callable[..., Sequence[Any]], *trees: Any) -> Sequence[Any]:
    leaves, spec = jax.tree.flatten(trees)
    return call(lambda *leaves: fn(*jax.tree.unflatten(spec, leaves)), *leaves)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    outputs = [i for i, x in enumerate(jaxpr.out_avals) if jnp.issubdtype(x.dtype, jnp.inexact)]

    def push(args: dict[int, Any], moving: dict[int, Any]) -> Sequence[Any]:
        at = {i: args[i] for i in moving}
        return jax.jvp(_partial(jaxpr, args, outputs), (at,), (moving,))[1]

    pushed = dict(zip(outputs, _call_on_trees(push, dict(enumerate(primals)), moving)))
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return _primitive.bind(*primals, jaxpr=jaxpr), [pushed.get(i, z) for i, z in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    outputs = [i for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]

    def pull(fixed: dict[int, Any], cotangents: list[Any]) -> list[Any]:
        at = {i: ad.zeros_like_aval(aval) for i, aval in linear.items()}
        (pulled,) = jax.vjp(_partial(jaxpr, fixed, outputs), at)[1](cotangents)
        return [pulled[i] for i in linear]

    fixed = {i: x for i, x in enumerate(args) if i not in linear}
    pulled = dict(zip(linear, _call_on_trees(pull, fixed, [cotangents[i] for i in outputs])))
    return [pulled.get(i) for i in range(len(args))]


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose

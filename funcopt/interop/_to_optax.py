"""A funcopt chain as an optax transformation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._core.protocol import ANY_EXTRA, GradientTransformation, check_stage, stack
from funcopt._stages.layouts import inputs_first
from funcopt._stages.wrappers.lookahead import LookaheadParams
from funcopt.interop import _x64
from funcopt.interop._arrays import is_key, to_numpy
from funcopt.interop._containers import Path, dressed, map_mirrors, plain
from funcopt.interop._translate import Untranslatable, translating, value_of, wrap


def to_optax(tx: GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`tx` as an optax transformation that runs as JAX operations.

    The stages' own torch code runs when JAX traces, and each torch operation is answered with JAX
    ones, so nothing calls torch from a jitted step. It works under `jit`, `grad`, `vmap` and
    `lax.scan`, on any JAX tree, and on sharded arrays. Extras that no stage takes are ignored.
    A weight that is given no axes has its inputs first, as in Flax and optax.

    Args:
        tx: Any chain, your own stages included. An operation that cannot be translated raises
            `NotImplementedError`, which names it and its stage.

    >>> import jax, jax.numpy as jnp
    >>> tx = fo.interop.to_optax(fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(1.0)))
    >>> grads = {"w": jnp.array([0.0, 4.0])}
    >>> jax.jit(tx.update)(grads, tx.init(grads))[0]
    {'w': Array([-0., -1.], dtype=float32)}
    """
    if isinstance(tx, (optax.GradientTransformation, optax.MultiSteps)):
        raise TypeError("`tx` is already an optax transformation. Use it as it is.")
    tx = check_stage("tx", tx)

    def init(params: Tree) -> Tree:
        given = _arrays(params, "params")
        state = _run(tx, tx.init, given)
        if pytrees.children(given) is None:
            return state
        return map_mirrors(lambda slot: dressed(slot, params), given, state)

    def update(updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        taken = tx._extras()
        extra = {k: v for k, v in extra.items() if k in taken or ANY_EXTRA in taken}
        new_updates, new_state = _run(
            tx,
            lambda updates, state, params, extra: tx.update(updates, state, params, **extra),
            _arrays(updates, "grads"),
            _arrays(state, "state"),
            _arrays(params, "params"),
            _arrays(extra, "extra"),
        )
        new_updates = dressed(new_updates, updates if params is None else params)
        if any(_is_of_integer(grad) for grad in jax.tree.leaves(updates)):
            new_updates = jax.tree.map(_or_nothing, updates, new_updates, is_leaf=_is_none)
        return new_updates, dressed(new_state, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_none(x: Any) -> bool:
    return x is None


def _is_of_integer(grad: Any) -> bool:
    return getattr(grad, "dtype", None) == jax.dtypes.float0


def _or_nothing(grad: Any, update: Any) -> Any:
    """optax cannot apply None, so an integer leaf gets zeros that keep its dtype when added."""
    return jnp.zeros(grad.shape, bool) if _is_of_integer(grad) else update


def _arrays(tree: Tree, name: str) -> Tree:
    """The tree in plain containers, with its numbers as JAX arrays."""

    def convert(path: Path, x: Any) -> Any:
        if isinstance(x, Tensor):
            raise TypeError(
                f"{pytrees.describe(name, path)} is a torch tensor, but to_optax runs on JAX "
                "arrays. Convert the tree with funcopt.interop.to_jax."
            )
        if _is_of_integer(x):
            return None
        if is_key(x):
            return jax.random.key_data(x)
        if name == "extra" and isinstance(x, bool):
            return x
        if isinstance(x, (int, float, complex, np.ndarray, np.generic, jax.Array)):
            return jnp.asarray(x, jnp.result_type(x))  # drops a weak type
        return _uncallable(pytrees.describe(name, path)) if name == "extra" and callable(x) else x

    return plain(LookaheadParams(*tree) if type(tree) is optax.LookaheadParams else tree, convert)


def _uncallable(name: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise Untranslatable(
            f"calling {name}",
            "would hand torch tensors to a JAX function. Put optax's own stage in an optax.chain",
        )

    return refuse


def _run(tx: GradientTransformation, fn: Callable[..., Tree], *trees: Tree) -> Tree:
    """`fn(*trees)`, where `fn` is torch code and the trees hold JAX arrays."""
    leaves, spec = pytrees.flatten(trees)
    inputs = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
    wide = _x64.is_on()
    traced: list[Any] = []
    outer, stages = stack.stages, [tx]

    def on_arrays(*arrays: Any) -> list[Any]:
        tensors = dict(zip(inputs, map(wrap, arrays)))
        with translating(), inputs_first():
            result = fn(*pytrees.unflatten(spec, [tensors.get(i, x) for i, x in enumerate(leaves)]))
        result = plain(result, lambda path, x: _stored(x, path, wide))
        traced.extend(pytrees.flatten(result))
        return [x for x in traced[0] if isinstance(x, jax.Array)]

    try:
        stack.stages = stages
        outputs = iter(_x64.call(on_arrays, *inputs.values()))
    except Untranslatable as error:
        operation, reason = error.args
        raise NotImplementedError(
            f"to_optax cannot translate {stages[-1]!r}: {operation} {reason}."
        ) from error
    finally:
        stack.stages = outer
    results = [next(outputs) if isinstance(x, jax.Array) else x for x in traced[0]]
    return pytrees.unflatten(traced[1], results)


def _stored(x: Any, path: Path, wide: bool) -> Any:
    """A result as JAX can hold it: in 32 bits, unless 64-bit types are on."""
    if not isinstance(x, Tensor):
        return x
    value = value_of(x)
    value = to_numpy(value) if isinstance(value, Tensor) else value
    with jax.enable_x64(wide):
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if (
        isinstance(value, np.ndarray)
        and dtype.kind in "iu"
        and (value != value.astype(dtype)).any()
    ):
        raise ValueError(
            f"{pytrees.describe('state', path)} holds an integer too large for {dtype}. Call "
            "jax.config.update('jax_enable_x64', True) first."
        )
    return jnp.asarray(value, dtype)

"""Running an entry beside optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import funcopt as fo


def to_jax(tree):
    return {name: jnp.array(leaf.numpy()) for name, leaf in tree.items()}


def widen_counts(state):
    """JAX divides an int32 in float32, so optax's schedules need int64 counts to be exact."""

    def widen(path, leaf):
        return leaf.astype(int) if getattr(path[-1], "name", "") == "count" else leaf

    return jax.tree.map_with_path(widen, state)


def quickest(update, *args, **extra):
    """Outside `jit`, JAX shares its operations between tests, but compiles a loop at each call."""
    static = {name: value for name, value in extra.items() if callable(value)}
    others = {name: value for name, value in extra.items() if name not in static}
    program = jax.make_jaxpr(functools.partial(update, **static))(*args, **others)
    loops = any(equation.primitive.name in ("cond", "scan", "while") for equation in program.eqns)
    return jax.jit(update, static_argnames=tuple(static)) if loops else update


def follow_optax(entry, dtype):
    """Both sides see the same parameters and gradients, and each carries its own state."""
    tx, params = entry.make(), entry.params(dtype)
    with jax.enable_x64(dtype != torch.float32):
        oracle = optax.with_extra_args_support(entry.make(optax))
        state, theirs = tx.init(params), widen_counts(oracle.init(to_jax(params)))
        for step in range(entry.steps):
            grads = entry.grads(params, step)
            updates, state = tx.update(grads, state, params, **entry.extra(params, grads, step))
            p, g = to_jax(params), to_jax(grads)
            extra = entry.extra(p, g, step, optax)
            if step == 0:
                update_theirs = quickest(oracle.update, g, theirs, p, **extra)
            wanted, theirs = update_theirs(g, theirs, p, **extra)
            scale = max(np.abs(np.asarray(leaf)).max() for leaf in wanted.values())
            for name, update in updates.items():
                assert update.dtype == dtype
                np.testing.assert_allclose(
                    update,
                    np.asarray(wanted[name]),
                    rtol=0,
                    atol=entry.tolerance(dtype) * scale,
                    equal_nan=False,
                    err_msg=f"{name} at step {step + 1} of {tx}",
                )
            params = fo.apply_updates(params, updates)

"""Every entry gives optax's updates at every step, alone and in random chains."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import funcopt as fo
from tests.registry import SHAPES, Entry, entries, sampled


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


@pytest.mark.parametrize("entry", entries("optax"), ids=str)
def test_alone_in_float64(entry):
    follow_optax(entry, torch.float64)


@pytest.mark.parametrize("entry", sampled(entries("optax"), 50, seed=3))
def test_alone_in_float32(entry):
    follow_optax(entry, torch.float32)


def random_chain(seed):
    """Three entries in a row, and then a bounded step."""
    plain = [e for e in entries("optax") if e.chains and not e.extras and e.slack == 1]
    rng = random.Random(seed)
    parts = rng.sample([entry for entry in plain if entry.shapes == SHAPES], 3)

    def build(lib):
        return lib.chain(*[part.make(lib) for part in parts], lib.clip(1.0), lib.scale(-0.05))

    # A later stage may divide by what is left of a cancellation in an earlier one.
    return Entry(f"chain {seed}", build, steps=max(part.steps for part in parts), slack=1e3)


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=pytest.mark.full if s >= 12 else ()) for s in range(100)]
)
def test_in_a_random_chain(seed):
    follow_optax(random_chain(seed), torch.float64)

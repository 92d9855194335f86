"""Running a chain on either side, and comparing the results."""

import jax
import optax
import torch

from funcopt._base import pytrees
from funcopt.interop import from_jax, to_jax


def jax_step(tx, jit=True):
    """An optax transformation as `step(params, grads, state, **extra)`, on JAX arrays."""

    def step(params, grads, state, **extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return jax.jit(step) if jit else step


def run_in_jax(entry, step, params, state, steps):
    """`Entry.run` for a step on JAX arrays. Parameters go in and come out as tensors."""
    params = to_jax(params)
    for i in steps:
        grads = to_jax(entry.grads(from_jax(params), i))
        extra = entry.extra(params, grads, i, optax)
        extra = {k: to_jax(narrowed(v)) if torch.is_tensor(v) else v for k, v in extra.items()}
        params, state = step(params, grads, state, **extra)
    return from_jax(params), state


def narrowed(x):
    return x.int() if x.dtype == torch.int64 else x


def assert_close(actual, expected, tolerance=1e-6):
    """Equal leaves, dtypes and paths, relative to each leaf's largest element."""
    actual, expected = from_jax(actual), from_jax(expected)
    paths = pytrees.key_paths(expected)
    assert pytrees.key_paths(actual) == paths
    for path, a, e in zip(paths, pytrees.leaves(actual), pytrees.leaves(expected)):
        if e is None:
            assert a is None, path
            continue
        inexact = e.is_floating_point() or e.is_complex()
        sizes = e.abs().nan_to_num(0, 0, 0) if inexact and e.numel() else torch.zeros(1)
        atol = tolerance * sizes.max().item()
        torch.testing.assert_close(
            a, e, rtol=0, atol=atol, equal_nan=True, msg=lambda text, path=path: f"{path}: {text}"
        )


def recipe(lib):
    """Clipping, a schedule and a mask, from funcopt or optax."""
    rate = lib.warmup_cosine_decay_schedule(0.01, 0.1, 2, 30, 0.01)
    decayed = {"bias": False, "kernel": True}
    return lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(rate, weight_decay=0.1, mask=decayed))

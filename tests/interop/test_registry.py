"""Every stage runs in JAX, and its state crosses both ways."""

import functools

import jax
import optax
import pytest
import torch

import funcopt as fo
from funcopt._stages.layouts import inputs_first
from funcopt.interop import state_from_optax, state_to_optax, to_jax, to_optax
from tests.registry import entries, tiered
from tests.support.interop import assert_close, jax_step, run_in_jax

pytestmark = pytest.mark.slow


def run_in_torch(entry, params, state, steps):
    return list(entry.run(functools.partial(fo.step, entry.make()), params, state, steps))[-1]


@pytest.mark.parametrize("entry", tiered(entries("to_optax")))
@inputs_first()  # so that torch takes the weights' axes as `to_optax` does
def test_to_optax_gives_torchs_steps_and_state(entry):
    """In float32 with JAX's 64-bit types off, and then on in torch from the state that JAX left."""
    params, tx, theirs = entry.params(), entry.make(), to_optax(entry.make())
    first, rest = range(entry.steps), range(entry.steps, entry.steps + 2)
    tolerance = entry.tolerance(torch.float32)
    expected = run_in_torch(entry, params, tx.init(params), first)
    start = jax.jit(theirs.init)(to_jax(params))
    moved, state = run_in_jax(entry, jax_step(theirs), params, start, first)
    assert jax.eval_shape(lambda: state) == jax.eval_shape(lambda: start)
    assert_close(moved, expected[0], tolerance)

    carried = state_from_optax(state, tx.init(params))
    assert_close(state_to_optax(carried, start), state, 0)
    went_on = run_in_torch(entry, moved, carried, rest)[0]
    assert_close(went_on, run_in_torch(entry, *expected, rest)[0], tolerance)


# Their oracles are other chains with the same updates, so the states do not correspond.
OTHER_CHAIN = ("accumulate", "adaptive_grad_clip", "compensate_rounding", "round_stochastically")
OTHER_CHAIN += ("pure", "contrib.schedule_free_adamw:warmup")
TWINS = [entry for entry in entries("optax") if entry.name not in OTHER_CHAIN]
# Their states differ in shape from optax's, or hold more than slots and a count.
STATES = ("chain", "adafactor:factored", "partition", "inject_hyperparams", "MultiSteps")


@pytest.mark.parametrize("entry", tiered(TWINS, *STATES))
def test_a_run_passes_through_native_optax(entry):
    # A line search interpolates between nearly equal losses, which magnifies float32's rounding.
    searches = "value_fn" in entry.make()._extras()
    with jax.enable_x64(searches):
        passes_through_optax(entry, torch.float64 if searches else torch.float32)


def passes_through_optax(entry, dtype):
    params, tx, theirs = entry.params(dtype), entry.make(), entry.make(optax)
    a, b = 3, max(entry.steps, 7)
    expected = run_in_torch(entry, params, tx.init(params), range(b + 3))[0]

    moved, state = run_in_torch(entry, params, tx.init(params), range(a))
    state = state_to_optax(state, jax.jit(theirs.init)(to_jax(params)))
    step = jax_step(theirs, jit=entry.extras is None)
    moved, state = run_in_jax(entry, step, moved, state, range(a, b))
    state = state_from_optax(state, tx.init(params))
    moved = run_in_torch(entry, moved, state, range(b, b + 3))[0]
    assert_close(moved, expected, entry.tolerance(dtype))

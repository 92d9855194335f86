"""A run that moves between the frameworks half way."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx

import funcopt as fo
from funcopt.interop import from_jax, from_optax, state_from_optax, state_to_optax, to_jax
from tests.registry import Entry
from tests.support.interop import assert_close, jax_step, recipe, run_in_jax

pytestmark = pytest.mark.slow

SHAPES = {"bias": (3,), "kernel": (4, 3)}
PARAMS = {name: torch.ones(shape) for name, shape in SHAPES.items()}


def in_windows(lib):
    """Step 20 falls inside a window."""
    wide = {"accumulator_dtype": float} if lib is optax else {}
    return lib.apply_if_finite(lib.MultiSteps(recipe(lib), 3, **wide), 5)


def injected(lib):
    return lib.inject_hyperparams(lib.adamw)(lib.cosine_decay_schedule(0.1, 50))


@pytest.mark.parametrize("build", [recipe, in_windows, injected])
def test_twenty_steps_on_each_side_equal_forty_on_either(build, x64):
    entry = Entry(build.__name__, build, shapes=SHAPES)
    tx, theirs, params = build(fo), build(optax), entry.params(torch.float64)
    ours, fresh = tx.init(params), theirs.init(to_jax(params))
    in_jax = functools.partial(run_in_jax, entry, jax_step(theirs))

    def in_torch(params, state, steps):
        return list(entry.run(functools.partial(fo.step, tx), params, state, steps))[-1]

    moved, state = in_torch(params, ours, range(20))
    found = in_jax(moved, state_to_optax(state, fresh), range(20, 40))
    assert_close(found, in_jax(params, fresh, range(40)), 1e-6)  # optax's rates are float32

    moved, state = in_jax(params, fresh, range(20))
    found = in_torch(moved, state_from_optax(state, ours), range(20, 40))
    expected = in_torch(params, ours, range(40))
    assert_close(*[(p, state_to_optax(state, fresh)) for p, state in (found, expected)], 1e-6)


def test_states_are_copies_and_may_come_as_numpy():
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adam(0.1))
    like = tx.init(PARAMS)
    state = tx.update(PARAMS, like)[1]
    fresh = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)).init(to_jax(PARAMS))
    theirs = state_to_optax(state, fresh)
    expected = from_jax(theirs, copy=True)
    assert_close(state_from_optax(jax.device_get(theirs), like)[1][0], state[1][0], 0)
    fo.tree.map(lambda x: x.fill_(7), (state, state_from_optax(theirs, like)))
    assert_close((theirs, like), (expected, tx.init(PARAMS)), 0)


def test_the_state_of_an_nnx_optimizer_crosses():
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    state = fo.adam(0.1).update(PARAMS, fo.adam(0.1).init(PARAMS))[1]
    theirs = state_to_optax(state, optimizer.opt_state)
    assert jax.tree.structure(theirs) == jax.tree.structure(optimizer.opt_state)
    assert_close(state_from_optax(theirs, state), state, 0)


@pytest.mark.parametrize(
    ("theirs", "params", "message"),
    [
        (optax.lion(0.1), PARAMS, r"state\['0'\] is a ScaleBy(Adam|Lion)State"),
        (optax.adam(0.1), {"bias": PARAMS["bias"]}, r"state\['0.mu.kernel'\] is (there|missing)"),
        (optax.adam(0.1), PARAMS | {"kernel": torch.ones(3, 4)}, r"state\['0.mu.kernel'\] has sh"),
        (optax.chain(optax.scale_by_adam(), optax.trace(0.1)), PARAMS, r"state\['1'\] is a"),
        (optax.adamw(0.1), PARAMS, r"state\['2'\] is (there|missing)"),
    ],
)
def test_the_first_field_that_differs_is_named(theirs, params, message):
    ours, theirs = fo.adam(0.1).init(PARAMS), theirs.init(to_jax(params))
    with pytest.raises(ValueError, match=message):
        state_to_optax(ours, theirs)
    with pytest.raises(ValueError, match=message):
        state_from_optax(theirs, ours)


def test_moments_are_widened_but_never_rounded():
    half = fo.tree.cast(PARAMS, torch.bfloat16)
    tx, theirs = fo.adam(0.1), optax.adam(0.1).init(to_jax(half))
    assert state_from_optax(theirs, tx.init(half))[0].mu["bias"].dtype == torch.float32
    with pytest.raises(ValueError, match=r"state\['0.mu.bias'\] is float32.*lose digits.*bfloat16"):
        state_to_optax(tx.update(half, tx.init(half))[1], theirs)


def test_swapped_arguments():
    ours, theirs = fo.adam(0.1).init(PARAMS), optax.adam(0.1).init(jnp.ones(1))
    with pytest.raises(TypeError, match=r"like\['0.count'\] is a torch tensor"):
        state_to_optax(theirs, ours)
    with pytest.raises(TypeError, match=r"like\['0.count'\] is a JAX array"):
        state_from_optax(ours, theirs)


def test_each_library_keeps_its_own_key():
    ours, theirs = fo.add_noise(0.1, 0.5, key=1), optax.add_noise(0.1, 0.5, key=2)
    start, fresh = ours.init(PARAMS), theirs.init(to_jax(PARAMS))
    there = state_to_optax(ours.update(PARAMS, start)[1], fresh)
    assert there.count == 1 and there.rng_key == fresh.rng_key
    assert_close(state_from_optax(there, start), start._replace(count=start.count + 1), 0)


def test_a_key_under_from_optax_crosses():
    theirs, arrays = optax.add_noise(0.1, 0.5, key=3), to_jax(PARAMS)
    tx, fresh = from_optax(theirs), theirs.init(arrays)
    ours, expected = tx.update(PARAMS, tx.init(PARAMS))[1], theirs.update(arrays, fresh)[1]
    there = state_to_optax(ours, fresh)
    assert there.rng_key.dtype == fresh.rng_key.dtype and (there.rng_key == expected.rng_key).all()
    assert_close(state_from_optax(expected, tx.init(PARAMS)), ours, 0)

"""A piece of one library, handed to the other without a bridge."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import funcopt as fo
from funcopt.interop import from_jax, from_optax, state_from_optax, state_to_optax, to_optax


def test_an_optax_schedule_in_a_funcopt_stage():
    tx = fo.sgd(optax.linear_schedule(1.0, 0.0, 10))
    for stage, w in ((tx, torch.ones(2)), (to_optax(tx), jnp.ones(2))):
        with pytest.raises(TypeError, match="funcopt's of the same name"):
            stage.update(w, stage.init(w))


def test_a_funcopt_schedule_in_a_jitted_optax_stage():
    tx, w = optax.sgd(fo.linear_schedule(1.0, 0.0, 10)), jnp.ones(2)
    with pytest.raises(TypeError, match=r"linear_schedule.*to_optax"):
        jax.jit(tx.update)(w, tx.init(w))


def test_a_transformation_in_place_of_its_state():
    ours, theirs = fo.adam(0.1), optax.adam(0.1)
    with pytest.raises(TypeError, match="`like` is a transformation"):
        state_to_optax(ours.init(torch.ones(2)), theirs)
    with pytest.raises(TypeError, match="`like` is a transformation"):
        state_from_optax(theirs.init(jnp.ones(2)), ours)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float8_e3m4, str])
def test_a_dtype_that_torch_cannot_take(dtype):
    with pytest.raises(TypeError, match=r"tree\['w'\].*astype"):
        from_jax({"w": np.zeros(2, dtype)})


def test_a_tensor_as_a_hyperparameter_of_optax():
    tx, w = fo.inject_hyperparams(lambda rate: from_optax(optax.sgd(rate)))(0.1), torch.ones(2)
    with pytest.raises(TypeError, match=r"optax\.inject_hyperparams inside from_optax"):
        tx.update(w, tx.init(w))


def test_optaxs_dimension_numbers_and_schedule_free_state_are_understood():
    w = torch.arange(6.0).reshape(2, 3)
    numbers = optax.contrib.MuonDimensionNumbers(), fo.contrib.MuonDimensionNumbers(0, 1)
    muons = [fo.contrib.muon(0.1, muon_weight_dimension_numbers=n) for n in numbers]
    assert torch.equal(*[tx.update(w, tx.init(w), w)[0] for tx in muons])

    found = []
    for tx in (from_optax(optax.contrib.schedule_free_sgd()), fo.contrib.schedule_free_sgd()):
        moved, state = fo.step(tx, w, w + 1, tx.init(w))
        moved, state = fo.step(tx, moved, w + 1, state)
        found.append(fo.contrib.schedule_free_eval_params(state, moved))
    torch.testing.assert_close(*found)


def test_optaxs_state_in_a_funcopt_stage():
    w = torch.ones(2)
    with pytest.raises(TypeError, match="optax's ScaleByAdamState.*state_from_optax"):
        fo.step(fo.adam(0.1), w, w, from_jax(optax.adam(0.1).init(jnp.ones(2))))


def test_a_traced_hyperparameter_in_a_funcopt_stage():
    tx, w = optax.inject_hyperparams(lambda rate: to_optax(fo.sgd(rate)))(0.1), jnp.ones(2)
    with pytest.raises(TypeError, match="`learning_rate`.*inject_hyperparams inside to_optax"):
        jax.jit(tx.update)(w, tx.init(w))

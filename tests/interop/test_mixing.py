"""A piece of one library, handed to the other without a bridge."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import funcopt as fo
from funcopt.interop import from_jax, state_from_optax, state_to_optax, to_optax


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

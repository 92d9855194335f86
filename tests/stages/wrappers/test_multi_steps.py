"""Beside optax, through bad gradients. The registry covers ordinary steps."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import funcopt as fo
from tests.support.pure import spying

GRADS = [1.0, math.nan, 2.0, 30.0, -1.0, math.inf, math.nan, 0.5, 3.0, -2.0, 1.0]


def large(lib):
    return functools.partial(lib.skip_large_updates, max_squared_norm=100.0)


CHAINS = {
    "not finite": lambda lib: lib.MultiSteps(lib.adam(0.1), 3, True, lib.skip_not_finite),
    "large": lambda lib: lib.MultiSteps(lib.sgd(0.1), lambda step: step + 1, False, large(lib)),
    "guarded": lambda lib: lib.apply_if_finite(lib.MultiSteps(lib.adam(0.1), 2), 5),
    "every": lambda lib: lib.apply_if_finite(lib.chain(lib.apply_every(2), lib.sgd(0.1, 0.5)), 5),
}
FIELDS = ("mini_step", "gradient_step", "acc_grads", "grad_acc", "skip_state")


@pytest.mark.parametrize("build", CHAINS.values(), ids=CHAINS)
def test_it_follows_optax(eagerly, build):
    run, oracle, params = eagerly(build(fo), torch.ones(2)), build(optax), {"w": jnp.ones(2)}
    state = oracle.init(params)
    update = jax.jit(oracle.update)
    for value in GRADS:
        updates, state = update({"w": jnp.full(2, value, jnp.float32)}, state, params)
        params = optax.apply_updates(params, updates)
        np.testing.assert_allclose(run(value).w, params["w"], rtol=2e-5)
        for field in FIELDS:
            ours, theirs = fo.tree.get(run.state, field), fo.tree.get(state, field)
            fo.tree.map(np.testing.assert_allclose, ours, theirs)


def test_a_skipped_micro_step_never_happened(on_each_path):
    run = on_each_path(fo.MultiSteps(fo.sgd(1.0), 2, True, fo.skip_not_finite), torch.zeros(2))
    assert [run(g).w[0].item() for g in (2.0, math.nan, 4.0)] == [0, 0, -3]


def test_a_rule_of_ones_own_decides_what_to_skip(eagerly):
    def negative(updates, gradient_step, params):
        return updates["w"].sum() < 0, ()

    run = eagerly(fo.MultiSteps(fo.sgd(1.0), 1, should_skip_update_fn=negative), torch.zeros(1))
    assert run(-1.0)(2.0).w == -2
    with pytest.raises(TypeError, match="0-d bool tensor"):
        eagerly(fo.MultiSteps(fo.sgd(1.0), 1, True, lambda *_: (False, ())), torch.zeros(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_accumulator_keeps_the_dtype_asked_for(eagerly, dtype):
    run = eagerly(fo.MultiSteps(fo.adam(1.0), 2, accumulator_dtype=dtype), torch.zeros(1))
    assert run(2.0).state.acc_grads["w"].dtype == run(4.0).state.acc_grads["w"].dtype == dtype
    torch.testing.assert_close(fo.tree.get(run.state, "mu")["w"], torch.tensor([0.3]))


def test_apply_every_releases_what_a_leaf_gathered_before_its_none(eagerly):
    run = eagerly(fo.apply_every(2), torch.zeros(1))
    assert [run(g).w.item() for g in (1.0, None, None, None, None, 2.0)] == [0, 1, 1, 1, 1, 3]


def test_bad_settings():
    with pytest.raises(ValueError, match="`every_k_schedule` is 0"):
        fo.MultiSteps(fo.sgd(1.0), 0)
    with pytest.raises(ValueError, match="`k` is 0"):
        fo.apply_every(0)


def test_init_builds_no_kernel():
    with spying() as seen:
        fo.MultiSteps(fo.sgd(0.1), 2, should_skip_update_fn=fo.skip_not_finite).init(
            torch.ones(5000)
        )
    assert not (seen.finished or seen.refused)

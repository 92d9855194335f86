"""A funcopt chain under JAX's transformations and in its libraries."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState

import funcopt as fo
from funcopt.interop import from_jax, to_jax, to_optax
from tests.support.interop import assert_close, jax_step, recipe
from tests.support.pure import spying

pytestmark = pytest.mark.slow

PARAMS = {"bias": torch.tensor([1.0, -2.0]), "kernel": torch.tensor([[0.5, 3.0], [-1.0, 0.25]])}


def unrolled(tx, params):
    """A loss after three steps in a scan."""

    def body(carry, _):
        return jax_step(tx, jit=False)(carry[0], jax.tree.map(jnp.sin, carry[0]), carry[1]), None

    return optax.tree.norm(jax.lax.scan(body, (params, tx.init(params)), length=3)[0][0])


def test_jit_vmap_grad_and_scan_together_follow_native_optax():
    params = to_jax({k: torch.stack([v, v * 2]) for k, v in PARAMS.items()})
    ours, theirs = (
        jax.jit(jax.vmap(jax.value_and_grad(functools.partial(unrolled, tx))))(params)
        for tx in (to_optax(recipe(fo)), recipe(optax))
    )
    assert_close(ours, theirs, 2e-5)


def test_second_derivatives_of_a_jitted_clip():
    def first(tx, x):
        return jax.jit(tx.update)(x, tx.init(x))[0][0]

    ours, theirs = (
        jax.jit(jax.hessian(functools.partial(first, tx)))(jnp.array([3.0, 4.0]))
        for tx in (to_optax(fo.clip_by_global_norm(1.0)), optax.clip_by_global_norm(1.0))
    )
    assert_close(ours, theirs, 1e-5)


def test_an_injected_rate_has_a_derivative_and_can_be_batched():
    tx, x = to_optax(fo.inject_hyperparams(fo.sgd)(0.0)), jnp.array(3.0)

    def moved(rate):
        return jax_step(tx)(x, x, tx.init(x)._replace(hyperparams={"learning_rate": rate}))[0]

    values, slopes = jax.vmap(jax.value_and_grad(moved))(jnp.array([0.5, 1.0]))
    assert (values.tolist(), slopes.tolist()) == ([1.5, 0], [-3, -3])


def test_a_jitted_step_is_plain_xla_and_takes_donation():
    tx, params = to_optax(fo.apply_if_finite(recipe(fo))), to_jax(PARAMS, copy=True)
    step = jax.jit(jax_step(tx, jit=False), donate_argnums=2)
    state = tx.init(params)
    lowered = step.lower(params, params, state)
    assert "custom_call" not in lowered.as_text()
    assert lowered.compile()(params, params, state)[1].last_finite
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("grad", "norm"), [(jnp.array([3e19, 4e19]), 5e19), (jnp.array([240, 320], jnp.float16), 400)]
)
def test_a_norm_does_not_overflow(grad, norm):
    tx = to_optax(fo.clip_by_global_norm(1.0))
    update, state = jax.jit(tx.update)(grad, tx.init(grad))
    assert_close([update, state.grad_norm], [torch.tensor([0.6, 0.8]), torch.tensor(float(norm))])


def test_random_draws_are_torchs():
    tx = fo.add_noise(1.0, 0.0, key=2**40 + 5)
    zeros = fo.tree.zeros_like(PARAMS)
    noisy = to_optax(tx)
    drawn = jax.jit(noisy.update)(to_jax(zeros), noisy.init(to_jax(zeros)))[0]
    assert_close(drawn, tx.update(zeros, tx.init(zeros))[0])
    assert drawn["bias"].all()


@pytest.mark.parametrize("jit", [False, True])
def test_token_counts_and_the_guard_inside_an_optax_chain(jit):
    window = fo.apply_if_finite(fo.accumulate(fo.sgd(1.0), every=4))
    tx = optax.chain(to_optax(window), optax.scale(2.0))
    step, x = jax_step(tx, jit), jnp.zeros(())
    state = tx.init(x)
    for grad, count, flush in [(4.0, 1, False), (jnp.nan, 5, False), (0.0, 3, True)]:
        x, state = step(x, jnp.float32(grad), state, count=count, flush=flush, for_another=1.0)
    assert x == -2  # the mean is 1, not 2
    assert state[0].total_notfinite == 1


class SignState(NamedTuple):
    count: object
    average: object


@dataclass(frozen=True)
class Sign(fo.Rule):
    State = SignState

    def update_leaf(self, grad, param, count, average):
        return (average + grad).sign() / count, average + grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.float64])
def test_a_users_rule_other_dtypes_and_none(dtype):
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.identity() if dtype.is_complex else Sign())
    tx = fo.chain(tx, fo.adamw(lambda count: 0.1 / (1 + count)))
    params = {"a": torch.randn(3, dtype=dtype), "b": torch.ones(1), "none": None}
    params |= {"empty": torch.ones(0, 2), "ids": torch.ones(1, dtype=torch.int32)}
    grads = params | {"b": None, "ids": None}
    with jax.enable_x64(dtype == torch.float64):
        theirs = to_optax(tx)
        found = jax.jit(theirs.update)(to_jax(grads), theirs.init(to_jax(params)), to_jax(params))
    assert_close(found, tx.update(grads, tx.init(params), params))


def test_integer_leaves_from_allow_int_stay_put():
    params = {"w": jnp.ones(2), "n": jnp.array(3)}
    grads = jax.grad(lambda p: (p["w"] * p["n"]).sum(), allow_int=True)(params)
    tx = to_optax(fo.sgd(1.0))
    moved = jax_step(tx, jit=False)(params, grads, tx.init(params))[0]
    assert_close(moved, {"w": jnp.full(2, -2.0), "n": params["n"]}, 0)


def test_bad_input_is_named():
    tx, params = to_optax(fo.adamw(0.1)), to_jax(PARAMS)
    with pytest.raises(TypeError, match=r"params\['bias'\] is a torch tensor.*to_jax"):
        tx.init(PARAMS)
    with pytest.raises(ValueError, match="needs `params`"):
        tx.update(params, tx.init(params))
    with pytest.raises(TypeError, match="another chain's"):
        tx.update(params, to_optax(fo.lion(0.1)).init(params), params)
    with pytest.raises(TypeError, match="optax's ScaleByAdamState.*state_from_optax"):
        tx.update(params, optax.adamw(0.1).init(params), params)
    with pytest.raises(TypeError, match="already an optax"):
        to_optax(optax.adam(0.1))
    big = fo.GradientTransformation(lambda _: {"n": torch.tensor(2**40)}, lambda u, s, p: (u, s))
    with pytest.raises(ValueError, match=r"state\['n'\].*too large.*jax_enable_x64"):
        to_optax(big).init(params)


def bowl(x):
    return ((x - 1) ** 2 * jnp.array([1.0, 5.0])).sum()


def searching_step(tx, x, state):
    value, grad = jax.value_and_grad(bowl)(x)
    return jax_step(tx, jit=False)(x, grad, state, value=value, grad=grad, value_fn=bowl)


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_a_line_search_is_refused(wrap):
    tx, x = to_optax(fo.scale_by_zoom_linesearch(5)), jnp.zeros(2)
    with pytest.raises(NotImplementedError, match="cannot translate scale_by_zoom_linesearch"):
        wrap(functools.partial(searching_step, tx))(x, tx.init(x))


@pytest.mark.full
def test_lbfgs_runs_with_optaxs_line_search():
    tx = optax.chain(to_optax(fo.lbfgs(linesearch=None)), optax.scale_by_zoom_linesearch(20))
    step, x = jax.jit(functools.partial(searching_step, tx)), jnp.zeros(2)
    state = tx.init(x)
    for _ in range(8):
        x, state = step(x, state)
    assert_close(x, jnp.ones(2), 1e-4)


INPUTS = to_jax(torch.linspace(-2, 2, 24).reshape(8, 3).sin())


def error(outputs):
    return ((outputs - INPUTS[:, :2] ** 2) ** 2).mean()


def with_mask(lib, mask):
    return lib.chain(lib.clip_by_global_norm(0.5), lib.adamw(0.05, weight_decay=0.3, mask=mask))


def both_chains():
    by_rank = functools.partial(jax.tree.map, lambda p: p.ndim > 1)
    return to_optax(with_mask(fo, ~fo.match("*.bias"))), with_mask(optax, by_rank)


def test_flax_nnx_follows_native_optax():
    @nnx.jit
    def train(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: error(model(INPUTS)))(model)
        optimizer.update(model, grads)
        return loss

    def run(tx):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), jnp.tanh, nnx.Linear(3, 2, rngs=rngs))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        return [(train(model, optimizer), from_jax(nnx.state(model), copy=True)) for _ in range(8)]

    ours, theirs = map(run, both_chains())
    assert ours[-1][0] < ours[0][0]
    assert_close(ours, theirs, 5e-5)


@pytest.mark.parametrize("boxed", [False, True])
def test_flax_linen_follows_native_optax(boxed):
    init = nn.initializers.normal(1.0)
    init = nn.with_partitioning(init, (None, "model")) if boxed else init
    model = nn.Sequential([nn.Dense(3, kernel_init=init), nn.tanh, nn.Dense(2, kernel_init=init)])
    params = jax.jit(model.init)(jax.random.key(0), INPUTS)

    @jax.jit
    def train(state):
        grads = jax.grad(lambda p: error(state.apply_fn(p, INPUTS)))(state.params)
        return state.apply_gradients(grads=grads)

    ours, theirs = (
        TrainState.create(apply_fn=model.apply, params=params, tx=tx) for tx in both_chains()
    )
    assert jax.tree.structure(ours.opt_state[1][0].mu) == jax.tree.structure(params)
    for _ in range(8):
        ours, theirs = train(ours), train(theirs)
        assert_close(ours.params, theirs.params, 5e-5)


@pytest.mark.full
def test_arrays_sharded_over_four_devices():
    """JAX fixes its devices once, so this needs a process of its own."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    command = [sys.executable, "-m", "tests.interop.on_four_devices"]
    done = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True)
    assert done.stdout.split() == ["Auto", "Explicit", "shard_map"], done.stderr


def test_a_large_tree_is_translated_and_never_offered_to_the_engine():
    x = jnp.linspace(-1, 1, 5000)
    with spying() as seen:
        ours, theirs = (
            jax.jit(tx.update)(x, tx.init(x))[0] for tx in (to_optax(fo.adam(0.1)), optax.adam(0.1))
        )
    assert_close(ours, theirs, 1e-5)
    assert not (seen.finished or seen.refused)

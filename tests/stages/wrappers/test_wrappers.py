"""Lookahead, flatten, the conditional stages and the monitors."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.pure import eager_step


def normal(seed):
    rng = np.random.default_rng(seed)
    return {"a": torch.tensor(rng.normal(size=3)), "b": torch.tensor(rng.normal(size=(2, 2)))}


def to_jax(tree):
    return jax.tree.map(lambda x: jnp.array(x.numpy()), tree)


def assert_like_jax(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)


def compiled(tx):
    return torch.compile(functools.partial(fo.step, tx), backend="aot_eager", fullgraph=True)


PATHS = {
    "eager": lambda tx: functools.partial(eager_step, pickle.loads(pickle.dumps(tx))),
    "fused": lambda tx: fo.fuse(tx, donate=True),
    "compiled": compiled,
}


@pytest.mark.full(path="compiled")
@pytest.mark.parametrize(
    ("path", "reset"), [("eager", False), ("eager", True), ("fused", True), ("compiled", True)]
)
def test_lookahead_in_a_chain_follows_optax(path, reset):
    def build(lib):
        return lib.chain(lib.clip(1.0), lib.lookahead(lib.sgd(0.1, 0.9), 3, 0.3, reset))

    with jax.enable_x64():
        tx, oracle = build(fo), build(optax)
        params = fo.LookaheadParams.init_synced(normal(0))
        wanted = optax.LookaheadParams.init_synced(to_jax(normal(0)))
        state, theirs, step = tx.init(params), oracle.init(wanted), PATHS[path](tx)
        for seed in range(1, 8):
            params, state = step(params, normal(seed), state)
            updates, theirs = oracle.update(to_jax(normal(seed)), theirs, wanted)
            wanted = optax.apply_updates(wanted, updates)
            assert_like_jax(params, wanted)


def test_lookahead_under_a_window_and_a_guard():
    inner = fo.lookahead(fo.sgd(1.0), 2, 0.25)
    tx = fo.accumulate(fo.apply_if_finite(inner), every=2)
    params = fo.LookaheadParams.init_synced({"w": torch.zeros(1)})
    state = tx.init(params)
    for grad in (1.0, 3.0, torch.nan, 1.0, 2.0, 2.0):
        params, state = fo.step(tx, params, {"w": torch.tensor([grad])}, state)
    assert_close(params, fo.LookaheadParams.init_synced({"w": -torch.ones(1)}))


def test_lookahead_leaves_both_copies_of_a_leaf_with_no_gradient():
    tx = fo.lookahead(fo.sgd(1.0), 1, 0.5)
    params = fo.LookaheadParams(normal(0), normal(1))
    new, _ = fo.step(tx, params, normal(2) | {"a": None}, tx.init(params))
    assert new.fast["a"] is params.fast["a"] and new.slow["a"] is params.slow["a"]
    assert_close(new.fast["b"], new.slow["b"])
    with pytest.raises(TypeError, match="init_synced"):
        fo.step(tx, normal(0), normal(1), tx.init(normal(0)))


def test_a_reset_does_not_repeat_random_draws():
    tx = fo.lookahead(fo.privacy.add_noise(1.0, 1.0, 1, key=0), 1, 1.0, reset_state=True)
    params = fo.LookaheadParams.init_synced(torch.zeros(4))
    first, state = tx.update(torch.zeros(4), tx.init(params), params)
    assert (tx.update(torch.zeros(4), state, params)[0].fast != first.fast).all()


def test_flatten_keeps_the_state_of_a_leaf_with_no_gradient():
    params = normal(0) | {"c": torch.ones(2, dtype=torch.bfloat16), "n": torch.arange(2)}
    runs = []
    for tx in (fo.flatten(fo.adamw(0.1)), fo.adamw(0.1)):
        new, state = params, tx.init(params)
        for seed in (1, 2, 3):
            grads = (
                normal(seed) | {"c": params["c"], "n": None} | ({"a": None} if seed == 2 else {})
            )
            new, state = fo.step(tx, new, grads, state)
        runs.append(new)
    assert_close(*runs)
    with pytest.raises(ValueError, match="needs `params`"):
        fo.flatten(fo.identity()).update(grads, fo.EmptyState())


def test_a_condition_on_the_cpu_saves_the_inner_stages_work():
    calls = []
    inner = fo.stateless(lambda updates, params: calls.append(1) or updates)
    tx, grads = fo.conditionally_mask(inner, lambda step: step % 3 == 0), normal(0)
    state = tx.init(grads)
    for _ in range(4):
        _, state = tx.update(grads, state)
    assert len(calls) == 2


def test_a_dropped_gradient_does_not_pass_round_a_window():
    window = fo.conditionally_transform(fo.accumulate(fo.sgd(1.0), 2), lambda step: False)
    tx, params = fo.apply_if_finite(window), [torch.ones(1)]
    assert_close(fo.step(tx, params, [params[0] * torch.nan], tx.init(params))[0], params)


def test_conditions_check_their_extras_and_results():
    grads = normal(0)
    tx = fo.conditionally_mask(fo.identity(), lambda step, loss: loss, forward_extra_args=True)
    with pytest.raises(TypeError, match="takes the extra 'los'"):
        tx.update(grads, tx.init(grads), los=True)
    with pytest.raises(TypeError, match="must return a bool"):
        tx.update(grads, tx.init(grads), loss=torch.ones(()))


def total(updates):
    return sum(u.sum() for u in updates.values() if u is not None)


def by_leaf(updates):
    return {name: None if u is None else u.max() for name, u in updates.items()}


def test_measurements_follow_optax():
    def build(lib):
        measures = {
            "total": total,
            "smooth": lib.measure_with_ema(by_leaf, 0.5),
            "trace": lib.trace(0.5),
            "staged": lib.stateless(lambda updates, params: total(params)),
        }
        return lib.chain(lib.monitor(measures), lib.scale(2.0), lib.snapshot("top", by_leaf))

    with jax.enable_x64():
        tx, oracle, params = build(fo), build(optax), normal(0)
        state, theirs = tx.init(params), oracle.init(to_jax(params))
        assert not any(x.any() for x in jax.tree.leaves(state[0].measurements))
        assert_like_jax(state[2], theirs[2])
        for seed in (1, 2, 3):
            _, state = tx.update(normal(seed), state, params)
            _, theirs = oracle.update(to_jax(normal(seed)), theirs, to_jax(params))
            assert_like_jax(state, theirs)


def test_a_leaf_with_no_gradient_keeps_its_last_measurement():
    tx, params = fo.snapshot("top", by_leaf), normal(0)
    _, state = tx.update(normal(1) | {"a": None}, tx.init(params), params)
    assert_close(state.measurement["top"], {"a": params["a"].max(), "b": normal(1)["b"].max()})


def test_a_measure_may_record_an_extra():
    record = fo.GradientTransformation(lambda _: (), lambda u, s, p, *, value: (value, s))
    tx, grads = fo.monitor({"loss": record}), normal(0)
    assert fo.tree.get(tx.update(grads, tx.init(grads), value=2.5)[1], "loss") == 2.5
    with pytest.raises(ValueError, match=r"'loss' has shape \(2,\)"):
        tx.update(grads, tx.init(grads), value=torch.ones(2))


def test_counts_and_label_functions_are_not_injected():
    def recipe(rate: "float", steps: "int", every_k: int | None, labels):
        inner = fo.partition({"all": fo.sgd(fo.cosine_decay_schedule(rate, steps))}, labels)
        return fo.MultiSteps(inner, every_k)

    params = [torch.ones(1)]
    tx = fo.inject_hyperparams(recipe)(0.5, 10, 1, lambda params: ["all"])
    moved, state = fo.step(tx, params, params, tx.init(params))
    assert list(state.hyperparams) == ["rate"] and moved[0] == 0.5
    assert not fo.inject_hyperparams(fo.MultiSteps)(fo.sgd(0.1), 2).init(params).hyperparams
    with pytest.raises(TypeError, match="the function that makes it"):
        fo.inject_hyperparams(fo.sgd(0.1))

"""The tree functions: beside optax's, with None, and inside a user's stage."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import optree
import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.trees import CASES, ON_ANY

tree = fo.tree


def pair(dtype):
    return [{"w": torch.randn(3, 2, dtype=dtype), "none": None} for _ in range(2)]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float64) for name in CASES] + [(name, torch.complex128) for name in ON_ANY],
    ids=str,
)
def test_values_are_optax_s(name, dtype):
    x, y = [{**t, "b": [torch.randn(3, 2, dtype=dtype)]} for t in pair(dtype)]
    with jax.enable_x64(True):
        arrays = jax.tree.map(lambda leaf: jax.numpy.asarray(leaf.numpy()), (x, y))
        wanted = jax.tree.map(np.asarray, CASES[name](optax.tree, *arrays))
    found = jax.tree.map(np.asarray, CASES[name](tree, x, y))
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, strict=True)


def test_none_on_one_side():
    x, y = [torch.tensor(2.0), torch.tensor(3.0), None], [torch.tensor(5.0), None, torch.ones(())]
    assert tree.add_scale(x, 2.0, y) == [12, 3, None]
    assert tree.mul(x, y) == [10, None, None]
    assert tree.update_moment(y[:2], x[:2], 0.5, 1) == [3.5, 3]
    assert tree.vdot(x, y) == 10
    assert not tree.allclose([x[0], None], [x[0], x[0]])


def test_reductions_at_their_edges():
    for nothing in ({}, [None], [torch.zeros(0)]):
        found = [f(nothing) for f in (tree.sum, tree.norm, tree.max, tree.min, tree.size)]
        assert found == [0, 0, -math.inf, math.inf, 0]
    assert tree.max([torch.ones(1), torch.tensor([math.nan, 2.0])]).isnan()
    assert_close(tree.sum([torch.tensor([2**40, 1]), 2]), torch.tensor(2**40 + 3))
    halves = [torch.tensor([240.0, 320.0], dtype=torch.float16)]
    assert_close(tree.vdot(halves, halves), torch.tensor(160_000.0))
    assert torch.func.grad(tree.norm)(torch.zeros(2)).tolist() == [0, 0]


def test_mismatches_name_the_leaf():
    with pytest.raises(ValueError, match=r"tree_x\['w'\] has shape \(2,\)"):
        tree.vdot({"w": torch.ones(2)}, {"w": torch.ones(1)})
    with pytest.raises(ValueError, match="lacks 'w'"):
        tree.add({"w": torch.ones(2)}, {"v": torch.ones(2)})
    with pytest.raises(TypeError, match=r"tree\['z'\] is complex"):
        tree.max({"z": torch.tensor(1j)})


def test_dtype():
    mixed = tree.cast([torch.ones(1), None], torch.bfloat16) + [torch.ones(1)]  # noqa: RUF005
    found = [tree.dtype(mixed, how) for how in ("lowest", "highest", "promote")]
    assert found == [torch.bfloat16, torch.float32, torch.float32]
    for leaves, how in ((mixed, None), ([mixed[0], mixed[0].half()], "highest")):
        with pytest.raises(ValueError, match="mixed_dtype_handler"):
            tree.dtype(leaves, how)


def test_random_trees():
    like = {"a": torch.empty(20_000), "b": torch.empty(20_000, dtype=torch.bfloat16), "c": None}
    normal = tree.random_like(0, like)
    assert_close(normal, tree.random_like(0, like), rtol=0, atol=0)
    assert normal["b"].dtype == torch.bfloat16 and normal["c"] is None
    keys = tree.split_key_like(0, like)
    others = [tree.random_like(keys[name], like)["a"] for name in "ab"]
    draws = torch.stack([normal["a"], normal["b"].float(), *others])
    assert_close(draws.cov(), torch.eye(4), rtol=0, atol=0.04)
    own = tree.random_like(0, like, lambda key, shape, dtype: key[0].expand(shape), torch.int32)
    assert own["b"][0] == keys["b"][0]
    with pytest.raises(TypeError, match=r"target_tree\['0'\]"):
        tree.random_like(0, [torch.tensor(1)])


@pytest.mark.parametrize(
    "tx",
    [
        fo.adam(0.1),
        fo.masked(fo.adam(0.1), {"w": True, "b": False}),
        fo.inject_hyperparams(fo.adamw)(0.1, mask=fo.match("w")),
        fo.partition({True: fo.adam(0.1), False: fo.sgd(0.1)}, fo.match("w")),
        fo.accumulate(fo.apply_if_finite(fo.adam(0.1)), 2),
    ],
    ids=repr,
)
def test_map_params_reaches_the_per_parameter_leaves_only(tx):
    state = tx.init({"w": torch.zeros(2), "b": torch.zeros(())})
    mapped = tree.map_params(tx, lambda x, k: x + k, state, {"b": 1, "w": 7})
    assert optree.tree_structure(mapped) == optree.tree_structure(state)
    adam = tree.get(mapped, "ScaleByAdamState")
    assert adam.nu["w"].tolist() == [7, 7] and adam.count == 0
    others = tree.map_params(tx.init, lambda x: x, state, transform_non_params=lambda x: "other")
    adam = tree.get(others, "ScaleByAdamState")
    assert adam.count == "other" and adam.mu["w"].tolist() == [0, 0]


def test_a_state_is_found_and_set_by_its_class_name():
    tx, params = fo.adam(0.1), [torch.ones(1)]
    fresh = tree.get(tx.init(params), "ScaleByAdamState")
    state = tree.set(tx.update(params, tx.init(params))[1], ScaleByAdamState=fresh)
    assert tree.get(state, "count") == 0 and tree.get(state, "schedule_count") == 1


class Moments(NamedTuple):
    count: Any
    mu: Any
    nu: Any


def own_clipped_adam(grads, state, params):
    grads = tree.scale((1 / tree.norm(grads)).clamp_max(1), grads)
    count = fo.safe_increment(state.count)
    mu = tree.update_moment(grads, state.mu, 0.9, 1)
    nu = tree.update_moment_per_elem_norm(grads, state.nu, 0.999, 2)
    hats = tree.bias_correction(mu, 0.9, count), tree.bias_correction(nu, 0.999, count)
    return tree.map(lambda g, m, v: m / (v.sqrt() + 1e-8), grads, *hats), Moments(count, mu, nu)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_a_user_s_stage_made_of_tree_functions(compiled):
    def init(params):
        return Moments(torch.tensor(0), tree.zeros_like(params), tree.zeros_like(params))

    own = fo.GradientTransformation(init, own_clipped_adam)
    update = own.update
    if compiled:
        update = torch.compile(update, fullgraph=True, backend="aot_eager")
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.scale_by_adam())
    params = {"w": torch.zeros(3, 2), "none": torch.zeros(1)}
    ours, theirs = own.init(params), tx.init(params)
    for grads in pair(torch.float32):
        found, ours = update(grads, ours, params)
        wanted, theirs = tx.update(grads, theirs, params)
        assert_close(found, wanted)


def test_incremental_update():
    new = {"w": torch.ones(1, dtype=torch.bfloat16), "frozen": None, "n": torch.tensor(5)}
    old = {"w": torch.zeros(1), "frozen": torch.ones(1), "n": torch.tensor(2)}
    wanted = {"w": torch.tensor([1e-3]), "frozen": torch.ones(1), "n": torch.tensor(5)}
    assert_close(fo.incremental_update(new, old, 1e-3), wanted)
    with pytest.raises(ValueError, match=r"new_tensors\['w'\] has shape"):
        fo.incremental_update({**new, "w": torch.ones(2)}, old, 0.1)


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_a_periodic_target_is_a_copy(kind):
    online, target = [torch.zeros(())], [torch.zeros(())]
    seen = []
    for step in range(1, 8):
        online[0] += 1
        target = fo.periodic_update(online, target, kind(step), 3)
        seen.append(target[0].item())
    assert seen == [0, 0, 3, 3, 3, 6, 6]


@pytest.mark.parametrize("f", [tree.size, tree.zeros_like, tree.real, tree.dtype, tree.norm])
def test_a_module_or_its_generator_is_not_one_leaf(f):
    model = torch.nn.Linear(2, 2)
    for given in (model, model.parameters()):
        with pytest.raises(TypeError, match="named_parameters"):
            f(given)


def test_a_lookup_needs_a_state():
    tx = fo.adam(0.1)
    for given in (tx, fo.Optimizer(torch.nn.Linear(2, 2), tx)):
        with pytest.raises(TypeError, match="chain_state"):
            tree.get(given, "count")


def test_a_number_that_is_set_keeps_the_form_of_the_state():
    tx = fo.inject_hyperparams(fo.sgd)(0.1)
    members = torch.func.vmap(tx.init)(torch.ones(3, 2))
    rates = tree.get(tree.set(members, learning_rate=0.5), "learning_rate")
    assert_close(rates, torch.full((3,), 0.5))
    with pytest.raises(ValueError, match=r"`count` is 1\.5"):
        tree.set(members, count=1.5)


def test_numbers_as_leaves_and_a_foreign_dtype():
    assert_close(tree.ones_like([2.0]), [torch.ones(())])
    for f in (tree.cast, tree.zeros_like):
        with pytest.raises(TypeError, match="`dtype` is 'bf16'"):
            f([torch.ones(1)], "bf16")

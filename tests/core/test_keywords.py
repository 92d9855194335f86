"""A rule's extras and its key."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.pure import eager_step
from tests.support.sharding import spread, stepper, whole

SHAPES = {"a": (5, 3), "b": (5, 3), "c": (4,), "d": ()}


class CountState(NamedTuple):
    count: Any


@dataclass(frozen=True)
class Shake(fo.Rule):
    seed: Any = 0
    State = CountState

    def update_leaf(self, grad, param, count, *, key, loss):
        return grad + loss * fo.tree.random_like(key, grad, draw=count)


class WholeShake(Shake):
    elementwise = False


class Sorted(Shake):
    def update_leaf(self, *args, **kwargs):
        return super().update_leaf(*args, **kwargs).sort(0).values


def zeros():
    return {name: torch.zeros(shape) for name, shape in SHAPES.items()}


def run(tx, params, step=None, losses=(1.0, 2.0)):
    step, state = step or stepper("step", tx), tx.init(params)
    for loss in losses:
        params, state = step(params, fo.tree.zeros_like(params), state, loss=loss)
    return params


def test_each_leaf_seed_and_step_has_draws_of_its_own():
    once = run(Shake(), zeros(), losses=[1.0])
    second = run(Shake(), zeros(), losses=[0.0, 1.0])
    others = once["b"], second["a"], run(Shake(1), zeros(), losses=[1.0])["a"]
    assert all((once["a"] != x).all() for x in others)
    assert_close(run(Shake(), zeros(), losses=[2.0]), fo.tree.scale(2.0, once))
    draws = torch.stack(run(Shake(), [torch.zeros(4000), torch.zeros(4000)], losses=[1.0]))
    assert_close(draws.cov(), torch.eye(2), atol=0.07, rtol=0)


def test_a_key_depends_on_the_path_alone():
    x = torch.zeros(3)
    wanted = run(Shake(), {"net.w": x})["net.w"]
    assert_close(run(Shake(), {"a": x + 0, "net": {"w": x}})["net"]["w"], wanted)
    assert_close(run(Shake(), {"module._orig_mod.net.w": x})["module._orig_mod.net.w"], wanted)
    assert_close(
        run(fo.masked(Shake(), fo.match("net.w")), {"a": x + 0, "net.w": x})["net.w"], wanted
    )
    assert_close(run(Shake(torch.tensor(0)), {"net.w": x})["net.w"], wanted)
    both = run(Shake(), {"w": x + 0, "module.w": x})
    assert (both["w"] != both["module.w"]).all()


@pytest.mark.full(path="fuse")
@pytest.mark.full(path="compile")
@pytest.mark.parametrize("path", ["torch", "fuse", "compile"])
def test_every_path_takes_the_same_draws(path):
    rules = Shake(3), Shake(4), Shake(torch.tensor(5)), WholeShake(), WholeShake(1)
    for tx in rules[: 1 if path == "compile" else None]:
        step = stepper(path, tx)
        assert_close(run(tx, zeros(), step), run(tx, zeros()))
        assert path == "compile" or ("fallback" in step.explain()) == (tx.elementwise is False)


@pytest.mark.parametrize("size", [3, pytest.param(5000, marks=pytest.mark.full)])
def test_seeds_and_extras_can_be_mapped_and_differentiated(size):
    def moved(seed, loss):
        tx = Shake(seed)
        return run(tx, [torch.zeros(size)], partial(fo.step, tx), [loss])[0][:3]

    wanted = torch.stack([moved(seed, 1.0) for seed in range(2)])
    assert_close(torch.vmap(moved)(torch.arange(2), torch.ones(2)), wanted)
    assert_close(torch.func.jacrev(moved, 1)(0, torch.tensor(3.0)), wanted[0])


def test_a_draw_from_a_fixed_key_fuses():
    class Fixed(fo.Rule):
        State = CountState

        def update_leaf(self, grad, param, count, *, loss):
            return grad + fo.tree.random_like(0, grad, draw=count)

    step, params = stepper("torch", Fixed()), {"a": torch.zeros(5, 3), "d": torch.zeros(())}
    assert_close(run(Fixed(), fo.tree.zeros_like(params), step), run(Fixed(), params))
    assert "fallback" not in step.explain()


class SumState(NamedTuple):
    count: Any
    total: Any


@dataclass(frozen=True)
class Summing(fo.Rule):
    seed: int = 0
    State = SumState

    def shared(self, count, *, loss, gain=2.0):
        return count, gain * loss

    def update_leaf(self, grad, param, shared, total, *, key):
        total = total + shared[1] * fo.tree.random_like(key, grad, draw=shared[0])
        return total, total


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("is_factory", [False, True])
def test_an_optimizer_gives_a_leaf_its_key_and_its_own_count(backend, is_factory):
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(3)) for name in "ab"})
    wrapped = nn.ModuleDict({"module": model})
    tx = (lambda lr=1.0: fo.chain(Summing(), fo.scale(lr))) if is_factory else Summing()
    optimizer = fo.Optimizer(wrapped, tx, backend=backend)
    for names in ("a", "ab"):
        for name in names:
            model[name].grad = torch.zeros(3)
        optimizer.step(loss=torch.tensor(0.5))
    for name, steps in (("a", 2), ("b", 1)):
        wanted = run(Summing(), {name: torch.zeros(3)}, losses=[0.5] * steps)
        assert_close(model[name].detach(), wanted[name])


def test_shared_takes_the_seeds_key_and_optional_extras():
    class Once(fo.Rule):
        seed = 5

        def shared(self, count, *, key, gain=1.0):
            return gain * fo.tree.random_like(key, torch.zeros(()))

        def update_leaf(self, grad, param, shared):
            return grad + shared

    x, draw = [torch.zeros(())], fo.tree.random_like(5, torch.zeros(()))
    assert_close(Once().update(x, fo.EmptyState())[0], [draw])
    assert_close(stepper("torch", Once())([x[0] + 0], x, fo.EmptyState(), gain=3.0)[0], [3 * draw])


def test_extras_are_kept_from_a_privacy_noise_and_a_key_is_not():
    class Keyed(fo.Rule):
        seed = 0

        def update_leaf(self, grad, param, shared, *, key):
            return grad

    noise = fo.privacy.add_noise(1.0, 1.0, 8)
    fo.chain(noise, Keyed())
    with pytest.raises(ValueError, match="takes an extra that may come from the data"):
        fo.chain(noise, Shake())


def test_bad_input():
    params = zeros()
    with pytest.raises(TypeError, match="needs the extra 'loss'. Pass it"):
        fo.step(Shake(), params, params, Shake().init(params))
    with pytest.raises(TypeError, match="takes the extra 'key'"):
        fo.step(Shake(), params, params, Shake().init(params), loss=1.0, key=0)
    with pytest.raises(TypeError, match="`seed` is a float"):
        Shake(0.5).init(params)
    with pytest.raises(TypeError, match="Give it a field `seed"):
        type("Seedless", (fo.Rule,), {"update_leaf": Shake.update_leaf})().init(params)
    with pytest.raises(TypeError, match="takes `key` and has `elementwise = True`"):
        type("Promising", (Shake,), {"elementwise": True})


@pytest.mark.full
def test_jax_takes_the_same_draws():
    import jax

    from funcopt.interop import from_jax, to_jax, to_optax

    tx, params = to_optax(Shake(3)), to_jax({"net": {"w": torch.zeros(5, 3)}})
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params, loss=2.0)
    wanted = run(Shake(3), {"net.w": torch.zeros(5, 3)}, losses=[2.0])
    assert_close(from_jax(updates)["net"]["w"], wanted["net.w"])


@pytest.mark.full(path="torch")
@pytest.mark.parametrize("path", ["step", "torch"])
@ranks.on(2)
def test_shards_and_replicas_take_the_same_draws(path):
    placed = {"a": Shard(0), "b": Replicate(), "c": Shard(0)}
    plain = {name: torch.zeros(SHAPES[name]) for name in placed}
    losses = [spread(torch.tensor(x), ranks.mesh()) for x in (1.0, 2.0)]
    for tx in (Shake(), Sorted()):
        params = {name: spread(x, ranks.mesh(), placed[name]) for name, x in plain.items()}
        assert_close(whole(run(tx, params, stepper(path, tx), losses)), run(tx, plain))


VECTOR = torch.arange(5.0)[:, None]


@dataclass(frozen=True)
class ByField(fo.Rule):
    vector: Any

    def update_leaf(self, grad, param, shared, *, vector):
        return grad * self.vector


class ByGlobal(ByField):
    def update_leaf(self, grad, param, shared, *, vector):
        return grad * VECTOR


class ByShared(ByField):
    def shared(self, count, *, vector):
        return vector

    def update_leaf(self, grad, param, shared):
        return grad * shared


class ByExtra(ByField):
    elementwise = True

    def update_leaf(self, grad, param, shared, *, vector):
        return grad * vector


@pytest.mark.parametrize("path", ["step", "torch"])
@ranks.on(2)
def test_a_plain_vector_meets_shards(path):
    for kind in (ByField, ByGlobal, ByShared, ByExtra):
        tx, ones = kind(VECTOR), [torch.ones(5, 3), torch.ones(5, 3)]
        params = [spread(x, ranks.mesh(), Shard(axis)) for axis, x in enumerate(ones)]
        found = stepper(path, tx)(params, fo.tree.ones_like(params), tx.init(params), vector=VECTOR)
        assert_close(whole(found[0]), eager_step(tx, ones, ones, tx.init(ones), vector=VECTOR)[0])

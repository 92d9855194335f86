"""Arguments and fields as code written for optax spells them."""

import inspect

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.engine import follow
from tests.support.pure import eager_step

RATES = [0.1, 0.2, 0.4]


def test_the_rates_count():
    tx, params = fo.sgd(fo.linear_schedule(1.0, 0.0, 10)), {"count": torch.ones(2)}
    state = tx.update(params, tx.init(params))[1]
    assert state[-1].count == fo.tree.get(state, "count") == 1
    assert fo.tree.set(state, count=5)[-1].schedule_count == 5
    assert len(fo.tree.get_all_with_path(fo.adam(0.1).init(params), "count")) == 1


def test_every_field_of_optaxs_states_is_one_of_ours():
    optax = pytest.importorskip("optax")
    pairs = [
        (getattr(ours, name), cls)
        for ours, theirs in ((fo, optax), (fo.contrib, optax.contrib))
        for name, cls in vars(theirs).items()
        if hasattr(cls, "_fields") and hasattr(getattr(ours, name, None), "_fields")
    ]
    assert len(pairs) > 40
    for ours, theirs in pairs:
        state = ours._make([0] * len(ours._fields))
        assert all(getattr(state, name) == 0 for name in theirs._fields), theirs


def dtype_arguments():
    for module in (fo, fo.contrib):
        for make in filter(inspect.isfunction, map(vars(module).get, module.__all__)):
            taken = inspect.signature(make).parameters
            needed = {name for name, p in taken.items() if p.default is p.empty}
            if needed <= {"learning_rate", "decay"}:
                given = dict.fromkeys(needed, 0.5)
                yield from [(make, given, name) for name in taken if "dtype" in name]


def test_a_dtype_by_name_in_every_factory():
    params, found = {"w": torch.ones(4, 4)}, list(dtype_arguments())
    assert len(found) > 20
    for make, given, name in found:
        states = [make(**given, **{name: x}).init(params) for x in ("bfloat16", torch.bfloat16)]
        dtypes = [[x.dtype for x in fo.tree.leaves(state)] for state in states]
        assert dtypes[0] == dtypes[1], make


def test_numpys_and_jaxs_dtypes():
    jnp, params = pytest.importorskip("jax.numpy"), [torch.ones(2)]
    for half in (np.float16, np.dtype("float16"), jnp.float16, "float16", "torch.float16"):
        for adam in (fo.adam, fo.inject_hyperparams(fo.adam)):
            assert fo.tree.get(adam(0.1, mu_dtype=half).init(params), "mu")[0].dtype == torch.half
        assert fo.tree.cast(params, half)[0].dtype == fo.tree.zeros_like(params, half)[0].dtype
        assert fo.tree.cast(params, half)[0].dtype == torch.half
    for wrong in ("bf16", "int32", "tensor", np.int8, 16):
        with pytest.raises(TypeError, match="`mu_dtype` is"):
            fo.adam(0.1, mu_dtype=wrong)


CHAINS = {
    "sgd": lambda lib, rates: lib.sgd(rates),
    "adamw": lambda lib, rates: lib.adamw(rates),
    "scale": lambda lib, rates: lib.scale(-rates),
    "schedule": lambda lib, rates: lib.sgd(lambda count: rates / (1 + count)),
    "injected": lambda lib, rates: lib.inject_hyperparams(lib.sgd)(rates),
    "guarded": lambda lib, rates: lib.apply_if_finite(lib.sgd(rates), 3),
}


@pytest.mark.parametrize("make", CHAINS.values(), ids=CHAINS)
def test_a_vector_of_rates(make):
    optax, jnp = pytest.importorskip("optax"), pytest.importorskip("jax.numpy")
    torch.manual_seed(0)
    params = {"w": torch.randn(2, 3), "b": torch.randn(3)}
    arrays = {name: jnp.array(x.numpy()) for name, x in params.items()}
    ours, theirs = make(fo, torch.tensor(RATES)), make(optax, jnp.array(RATES))
    state, other = ours.init(params), theirs.init(arrays)
    for _ in range(2):
        updates, state = ours.update(params, state, params)
        expected, other = theirs.update(arrays, other, arrays)
        assert_close(updates, {name: torch.tensor(np.array(x)) for name, x in expected.items()})
    follow(ours, params, lambda _: fo.tree.ones_like(params), steps=2, backend="torch")


def test_rates_from_numpy_and_rates_that_do_not_fit():
    tx, params = fo.sgd(np.array(RATES)), {"w": torch.ones(3)}
    assert_close(tx.update(params, tx.init(params))[0]["w"], -torch.tensor(RATES))
    for shape in ((), (1,), (3, 2)):
        grads = params | {"b": torch.ones(shape)}
        with pytest.raises(ValueError, match=r"`learning_rate` has shape \(3,\).*updates\['b'\]"):
            tx.update(grads, tx.init(grads))
    for wrong in (-1.0, np.nan):
        with pytest.raises(ValueError, match="`learning_rate` is .* out of range"):
            fo.sgd(np.array([0.1, wrong]))


@pytest.mark.full
@ranks.on(2)
def test_a_vector_of_rates_on_shards():
    tx, whole = fo.sgd(torch.tensor(RATES)), torch.arange(15.0).view(5, 3)
    params = [distribute_tensor(whole, ranks.mesh(), [Shard(axis)]) for axis in (0, 1)]
    state = tx.init(params)
    fused = fo.fuse(tx, backend="torch")
    for new, _ in (eager_step(tx, params, params, state), fused(params, params, state)):
        assert [x.placements for x in new] == [x.placements for x in params]
        assert_close([x.full_tensor() for x in new], [whole * (1 - torch.tensor(RATES))] * 2)

"""optax's stages on torch tensors."""

import functools
import io

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import funcopt as fo
from funcopt._base import pytrees
from funcopt.interop import from_optax, state_from_optax, to_jax, to_optax
from tests.registry import Entry, loss, tiered
from tests.support import ranks
from tests.support.interop import assert_close, jax_step, recipe, run_in_jax
from tests.support.pure import eager_step

pytestmark = pytest.mark.slow

SHAPES = {"bias": (3,), "kernel": (4, 3)}
contrib = optax.contrib


def value(call):
    return {"value": call.loss(call.params)}


def searched(call):
    return value(call) | {"grad": call.grads, "value_fn": call.loss}


def case(name, make, extras=None):
    return Entry(name, lambda _: make(), extras=extras, shapes=SHAPES, steps=5, noise=0)


def sam():
    climb = optax.chain(contrib.normalize(), optax.sgd(0.01))
    return contrib.sam(optax.sgd(0.1), climb, sync_period=2)


def jitter():
    def update(updates, key, params):
        key, used = jax.random.split(key)
        return optax.tree.random_like(used, updates), key

    return optax.GradientTransformation(lambda _: jax.random.PRNGKey(0), update)


ALWAYS = [
    case("recipe", lambda: recipe(optax)),
    case("noisy_sgd", lambda: optax.noisy_sgd(0.1, key=0)),
    case("sam", sam),
    case("backtracking", lambda: optax.scale_by_backtracking_linesearch(3), searched),
]
WITH_A_RATE = (
    "acprop ademamix adopt cocob dadapt_adamw dog dowg galore madgrad muon prodigy "
    "schedule_free_adamw simplified_ademamix"
)
OTHERS = [
    *[case(name, functools.partial(getattr(contrib, name), 0.05)) for name in WITH_A_RATE.split()],
    case("mechanize", lambda: contrib.mechanize(optax.adam(1.0))),
    case("momo_adam", contrib.momo_adam, value),
    case("reduce_on_plateau", contrib.reduce_on_plateau, value),
    case("sophia", lambda: contrib.sophia(0.01), lambda call: {"obj_fn": loss}),
    case("old key", jitter),
    case("lbfgs", optax.lbfgs, searched),
    case("MultiSteps", lambda: optax.MultiSteps(optax.adafactor(0.1), 2)),
    case("inject", lambda: optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 9))),
    case("sm3", lambda: optax.sm3(0.1)),
]


@pytest.mark.parametrize("entry", tiered(ALWAYS + OTHERS, "old key", *map(str, ALWAYS)))
def test_follows_native_optax_across_a_checkpoint(entry):
    theirs, params = entry.make(), entry.params()
    native = jax_step(theirs, jit=entry.extras is None)
    expected = run_in_jax(entry, native, params, theirs.init(to_jax(params)), range(5))[0]

    tx = fo.chain(fo.identity(), from_optax(theirs))
    start, step = tx.init(params), functools.partial(fo.step, tx)
    *_, (params, state) = entry.run(step, params, start, range(3))
    assert [x.dtype for x in pytrees.leaves(state)] == [x.dtype for x in pytrees.leaves(start)]
    file = io.BytesIO()
    torch.save(fo.state_dict(state), file)
    state = fo.load_state_dict(start, torch.load(io.BytesIO(file.getvalue())))
    *_, (params, _) = entry.run(step, params, state, range(3, 5))
    assert_close(params, expected, 2e-5)


@ranks.on(2)
def test_dtensors_are_refused_but_can_receive_a_state():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    whole = torch.arange(4.0)
    params = {"w": distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])}
    with pytest.raises(TypeError, match=r"params\['w'\] is a DTensor.*own stages"):
        from_optax(optax.sgd(0.1)).init(params)
    with pytest.raises(TypeError, match=r"tree\['w'\] is a DTensor.*full_tensor"):
        to_jax(params)
    theirs = optax.TraceState({"w": to_jax(whole)})
    trace = state_from_optax(theirs, fo.trace(0.5).init(params)).trace["w"]
    assert trace.placements == (Shard(0),) and torch.equal(trace.full_tensor(), whole)


def test_in_a_fused_chain_with_donation():
    params = {"w": torch.nn.Parameter(torch.ones(5))}
    tx = fo.chain(fo.clip_by_global_norm(1.0), from_optax(optax.adam(0.1)))
    ours = fo.chain(fo.clip_by_global_norm(1.0), fo.adam(0.1))
    expected = {"w": torch.ones(5)}
    step, state, other = fo.fuse(tx, donate=True), tx.init(params), ours.init(expected)
    for _ in range(3):
        grads = {"w": torch.randn(5)}
        state = step(params, grads, state)[1]
        expected, other = eager_step(ours, expected, grads, other)
    assert_close({"w": params["w"].detach()}, expected, 1e-5)
    assert "runs in JAX" in step.explain()


def test_under_a_guard_a_window_a_mask_and_torch_compile():
    params = {"a": torch.ones(1), "b": torch.ones(1)}
    noisy = from_optax(optax.chain(optax.add_noise(0.0, 0.5, key=0), optax.sgd(1.0, momentum=0.5)))
    tx = fo.accumulate(fo.apply_if_finite(fo.masked(noisy, fo.match("a"))), every=2)
    state = tx.init(params)
    for grad in (torch.nan, 1.0, 2.0, 4.0):
        params, state = fo.step(tx, params, fo.tree.full_like(params, grad), state, count=2)
    assert params == {"a": -2, "b": 4}
    compiled = torch.compile(noisy.update, backend="eager")
    assert compiled(params, noisy.init(params))[0] == {"a": 2, "b": -4}


def test_none_is_not_zero():
    tx = from_optax(optax.adamw(0.1, weight_decay=0.1))
    params = {"b": torch.ones(1), "a": torch.ones(1), "ids": torch.tensor([2**40]), "no": None}
    grads = params | {"ids": None}
    _, state = tx.update(grads, tx.init(params), params)
    moved, new = fo.step(tx, params, grads | {"b": None}, state)
    assert list(moved) == list(params)
    assert (moved["a"].item(), moved["b"].item()) == (pytest.approx(0.89, abs=1e-5), 1)
    assert new[0].mu["b"] == state[0].mu["b"] != new[0].mu["a"]
    with pytest.raises(ValueError, match="needs `params`"):
        tx.update(grads, state)


@pytest.mark.parametrize(
    ("dtype", "kept"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)]
)
def test_moments_are_wide_and_float64_needs_no_setting(dtype, kept):
    tx, params = from_optax(optax.trace(0.5)), [torch.full((2, 3), 1 + 2**-40, dtype=dtype).T]
    updates, state = tx.update(params, tx.init(params), params)
    assert_close((updates, state.trace), ([params[0].to(kept)],) * 2, 0)
    assert not jax.config.jax_enable_x64


def test_state_shares_no_memory():
    def keep(updates, state, params):
        return updates, (updates, updates, params)

    tx, x = from_optax(optax.GradientTransformation(lambda p: (p, p, p), keep)), torch.ones(64)
    start = tx.init(x)
    update, state = tx.update(x, start, x)
    assert len({t.data_ptr() for t in (x, update, *start, *state)}) == 8


def test_refusals():
    tx, x = from_optax(optax.adam(0.1)), torch.ones(2)
    state = tx.init(x)
    with pytest.raises(TypeError, match=r"params requires a gradient.*no_grad"):
        tx.update(x, state, torch.nn.Parameter(x))
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.func.vmap(lambda g: tx.update(g, state)[0])(x[None])
    with pytest.raises(ValueError, match=r"state\['0.mu'\] has shape \(2,\).*shape \(3,\)"):
        tx.update(torch.ones(3), state)
    with pytest.raises(ValueError, match=r"state\['0'\] is a TraceState.*ScaleByAdamState"):
        tx.update(x, fo.sgd(0.1, momentum=0.9).init(x))
    with pytest.raises(TypeError, match="takes the extra 'value'"):
        from_optax(optax.scale(1.0)).update(x, (), value=1.0)
    with pytest.raises(TypeError, match="already a funcopt stage"):
        from_optax(fo.adam(0.1))
    with pytest.raises(TypeError, match=r"optax.adam\(1e-3\)"):
        from_optax(optax.adam)
    with pytest.raises(TypeError, match="use optax's stage itself"):
        to_optax(tx).init(jnp.ones(2))
    growing = from_optax(optax.monitor({"norm": optax.tree.norm}))
    with pytest.raises(ValueError, match=r"changes its structure.*state\['measurements.norm'\]"):
        growing.update(x, growing.init(x))
    search = from_optax(optax.scale_by_backtracking_linesearch(1))
    with pytest.raises(TypeError, match=r"`value_fn` on JAX arrays"):
        search.update(x, search.init(x), x, value=1.0, grad=x, value_fn=lambda p: torch.sum(p))


def test_lookahead_crosses_both_ways():
    ours, theirs = (lib.lookahead(lib.sgd(1.0, momentum=0.5), 2, 0.25) for lib in (fo, optax))
    start, grads = fo.LookaheadParams.init_synced({"w": torch.zeros(1)}), {"w": torch.ones(1)}
    in_jax, wrapped = to_optax(ours), from_optax(theirs)
    for tx, step, params, grad in [
        (wrapped, functools.partial(fo.step, wrapped), start, grads),
        (in_jax, jax_step(in_jax), optax.LookaheadParams(*to_jax(start)), to_jax(grads)),
    ]:
        state = tx.init(params)
        for _ in range(3):
            params, state = step(params, grad, state)
        assert (params.fast["w"].item(), params.slow["w"].item()) == (-2.375, -0.625)

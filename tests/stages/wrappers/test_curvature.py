"""SAM, Sophia, Mechanic and cautious updates, beyond what the registry compares."""

import copy
import logging

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.func import functional_call
from torch.testing import assert_close

import funcopt as fo
from funcopt import contrib
from tests.registry import Entry, loss
from tests.registry.curvature import with_objective, with_slope
from tests.support import ranks
from tests.support.oracle import follow_optax, to_jax
from tests.support.pure import eager_step
from tests.support.sharding import alone, spread, whole

BOTH_WAYS = pytest.mark.parametrize("fused", [False, True])


def stepper(tx, fused):
    return fo.fuse(tx, backend="torch") if fused else lambda *a, **k: eager_step(tx, *a, **k)


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    return model, torch.randn(8, 3, dtype=torch.float64)


def backward(model, x):
    model.zero_grad()
    value = model(x).square().mean()
    value.backward()
    return value


@pytest.mark.full
@pytest.mark.parametrize(
    "entry",
    [
        Entry("mechanize", lambda lib: lib.contrib.mechanize(lib.adam(1.0)), slack=1e3),  # 1e-6·p
        Entry("sophia", lambda lib: lib.contrib.sophia(0.05), extras=with_objective, steps=12),
        Entry("sam", lambda lib: lib.contrib.sam(lib.sgd(0.1), lib.adam(0.1), 3, False)),
        Entry(
            "sam:opaque",
            lambda lib: lib.contrib.sam(lib.sgd(0.1), lib.adam(0.1), opaque_mode=True),
            extras=with_slope,
            steps=3,
        ),
    ],
    ids=str,
)
def test_defaults_and_other_resets_follow_optax(entry):
    follow_optax(entry, torch.float64)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (contrib.cautious, "`inner`.*outside cautious"),
        (contrib.mechanize, "`base_optimizer`.*outside mechanize"),
        (lambda tx: contrib.sam(tx, fo.sgd(0.1)), "`optimizer`.*outside sam"),
        (lambda tx: contrib.sam(fo.sgd(0.1), tx), "`adv_optimizer`.*outside sam"),
        (lambda tx: contrib.galore(0.1, base_optimizer=tx), "`base_optimizer`.*outside galore"),
        (lambda tx: contrib.sophia(0.1, hessian_diagonal_fn=tx), "`hessian_diagonal_fn`.*outside"),
    ],
)
def test_a_window_or_a_privacy_noise_inside_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make(fo.accumulate(fo.sgd(0.1), 2))
    with pytest.raises(ValueError, match="Put the noise"):
        make(fo.chain(fo.privacy.add_noise(1.0, 1.0, 8, key=0), fo.sgd(0.1)))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: contrib.sam(fo.sgd(1), fo.sgd(1), 0), "sync_period"),
        (lambda: contrib.sam(fo.sgd(1), fo.sgd), "adv_optimizer"),
        (lambda: contrib.sam(fo.sgd(1), fo.sgd(1), batch_axis_name="batch"), "batch_axis_name"),
        (lambda: contrib.sophia(0.1, update_interval=0), "update_interval"),
        (lambda: contrib.sophia(0.1, clip_threshold=-1), "clip_threshold"),
        (lambda: contrib.hutchinson_estimator_diag_hessian("a"), "random_seed"),
        (lambda: contrib.mechanize(fo.sgd(1), num_betas=0), "num_betas"),
        (lambda: contrib.mechanize(fo.sgd(1), s_init=0), "s_init"),
    ],
)
def test_a_bad_argument_is_named(make, name):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        make()


OPAQUE = contrib.sam(fo.sgd(0.1), fo.sgd(0.1), opaque_mode=True)


@BOTH_WAYS
@pytest.mark.parametrize(
    ("tx", "extra", "words"),
    [
        (OPAQUE, {}, "needs the extra 'grad_fn'"),
        (OPAQUE, {"grad_fn": lambda p, i: {"w": torch.ones(3)}}, r"grad_fn's result\['w'\] has"),
        (contrib.sophia(0.1), {}, "needs the extra 'obj_fn'"),
        (contrib.sophia(0.1), {"obj_fn": lambda p: p["w"]}, r"`obj_fn` returned shape \(2,\)"),
    ],
)
def test_a_missing_or_wrong_function_is_named(tx, extra, words, fused):
    params = {"w": torch.ones(2)}
    with pytest.raises((TypeError, ValueError), match=words):
        stepper(tx, fused)(params, {"w": torch.ones(2)}, tx.init(params), **extra)


@BOTH_WAYS
@pytest.mark.parametrize(
    "tx",
    [
        contrib.cautious(fo.adam(0.1)),
        contrib.mechanize(fo.adam(1.0), s_init=0.1),
        contrib.sam(fo.adam(0.1), fo.sgd(0.1)),
        contrib.sophia(0.1, update_interval=2, hessian_diagonal_fn=fo.ema(0.5)),
        contrib.galore(0.1, 1, 2),
    ],
    ids=lambda tx: repr(tx).partition("(")[0],
)
def test_a_guard_drops_a_bad_gradient_at_any_step(tx, fused):
    entry, guard = Entry("", None, shapes={"w": (3, 2)}), fo.apply_if_finite(tx)
    step, params = stepper(guard, fused), entry.params()
    state, twin = guard.init(params), (params, tx.init(params))
    for i in range(3):
        params, state = step(params, {"w": torch.full((3, 2), torch.nan)}, state)
        params, state = step(params, entry.grads(twin[0], i), state)
        twin = eager_step(tx, twin[0], entry.grads(twin[0], i), twin[1])
        assert_close((params, state.inner_state), twin)


# Cautious updates.


@BOTH_WAYS
def test_cautious_follows_its_formula(fused):
    entry, inner = Entry("", None, noise=2.0), fo.adamw(0.3, weight_decay=0.5)
    step, params = stepper(contrib.cautious(inner), fused), entry.params(torch.float64)
    state, shares = inner.init(params), set()
    for i in range(5):
        grads = entry.grads(params, i)
        updates, wanted = inner.update(grads, state, params)
        moved, state = step(params, grads, state)
        for name, u in updates.items():
            keep = (u * grads[name] < 0).double()
            shares.add(keep.mean().item())
            assert_close(moved[name], params[name] + u * keep / keep.mean().clamp(min=1e-3))
        assert_close(state, wanted)
        params = moved
    assert len(shares) > 4


def test_cautious_bounds_its_gain_and_hides_no_nan():
    tx = contrib.cautious(fo.sgd(1.0))
    grads = [torch.eye(1, 4000)[0], torch.zeros(2), torch.tensor([1e-30, torch.nan]), None]
    (lone, still, tiny, none), _ = tx.update(grads, tx.init(grads))
    assert_close(lone, -1000 * grads[0])
    assert_close(tiny, -grads[2], rtol=0, atol=0, equal_nan=True)
    assert not still.any() and none is None


def test_cautious_judges_a_complex_element_by_its_slope():
    tx, grads = contrib.cautious(fo.stateless(lambda g, p: p)), [torch.tensor([1j, 1j])]
    updates, _ = tx.update(grads, tx.init(grads), [torch.tensor([5 - 1j, 1j - 5])])
    assert_close(updates[0], torch.tensor([10 - 2j, 0]))


# SAM.


def sam_by_hand(model, x, optimizer, radius):
    backward(model, x)
    start = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        length = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        for p in model.parameters():
            p += radius * p.grad / length
    backward(model, x)
    model.load_state_dict(start)
    optimizer.step()


@BOTH_WAYS
@pytest.mark.parametrize("opaque", [False, True])
def test_sam_in_a_torch_loop_is_the_papers_and_a_scheduler_leaves_the_radius(opaque, fused):
    (model, x), (twin, _) = problem(), problem()
    adversary = fo.chain(fo.normalize_by_update_norm(1.0, 0.0), fo.sgd(0.05))
    tx = contrib.sam(fo.adam(0.1), adversary, opaque_mode=opaque)
    ours, theirs = fo.Optimizer(model, tx, fused=fused), torch.optim.Adam(twin.parameters(), 0.1)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (ours, theirs)]
    for _ in range(3):
        for _ in range(1 if opaque else 2):
            ours.step(lambda: backward(model, x))
        sam_by_hand(twin, x, theirs, 0.05)
        for scheduler in schedulers:
            scheduler.step()
        assert_close(model.state_dict(), twin.state_dict())


@BOTH_WAYS
def test_sam_brings_back_a_leaf_that_loses_its_gradient_and_starts_from_changed_weights(fused):
    tx, one = contrib.sam(fo.sgd(0.25), fo.sgd(1.0)), torch.ones(1)
    step, state = stepper(tx, fused), tx.init([one * 7, one * 8])
    params, state = step([one * 2, one * 3], [one, None], state)
    assert_close(params, [one * 3, one * 3])
    assert_close(step(params, [None, one], state)[0], [one * 2, one * 2.75])


def test_sam_with_a_period_of_one_is_its_optimizer_where_optax_steps_from_stale_weights():
    def run(lib, params):
        tx = lib.contrib.sam(lib.sgd(1.0), lib.sgd(0.1), 1)
        state, grads = tx.init(params), {"w": params["w"] + 1}
        for _ in range(4):
            updates, state = tx.update(grads, state, params)
            params = lib.apply_updates(params, updates)
        return params["w"].item()

    start = {"w": torch.zeros(())}
    assert (run(fo, start), run(optax, to_jax(start))) == (-4, -2)


@pytest.mark.slow
@ranks.on(2)
def test_sam_averages_the_gradients_that_it_asks_for_over_a_group():
    group, params = torch.distributed.group.WORLD, [torch.ones(2)]
    tx = contrib.sam(fo.sgd(1.0), fo.sgd(1.0), opaque_mode=True, batch_axis_name=group)
    for fused in (False, True):
        moved, _ = stepper(tx, fused)(
            params, params, tx.init(params), grad_fn=lambda p, i: [p[0] * (1 + group.rank())]
        )
        assert_close(moved, [torch.full((2,), 1 - 2 * 1.5)])


# Sophia.

HESSIAN = torch.tensor([[2.0, 0.5, 0.125], [0.5, 3.0, -1.0], [0.125, -1.0, 5.0]])


def coupled(params):
    x = torch.cat([params["a"], params["b"]])
    return x @ HESSIAN @ x / 2


def test_hutchinson_draws_all_signs_and_is_unbiased():
    tx = contrib.hutchinson_estimator_diag_hessian(3)
    params = {"a": torch.ones(2), "b": torch.ones(1)}
    state, seen = tx.init(params), set()
    for _ in range(20):
        found, state = tx.update(params, state, params, obj_fn=coupled)
        seen.add(tuple(torch.cat([found["a"], found["b"]]).tolist()))
    signs = [torch.tensor([1.0, i, j]) for i in (1, -1) for j in (1, -1)]
    assert seen == {tuple((z * (HESSIAN @ z)).tolist()) for z in signs}
    assert_close(torch.tensor(list(seen)).mean(0), HESSIAN.diagonal())
    found, _ = tx.update({"a": None, "b": params["b"]}, state, params, obj_fn=coupled)
    assert found["a"] is None and found["b"] == 5


@BOTH_WAYS
def test_sophia_in_a_torch_loop_calls_each_steps_loss_only_when_an_estimate_is_due(fused):
    (model, x), calls = problem(), []
    tx = contrib.sophia(0.05, b2=0.5, gamma=5.0, update_interval=3)
    params = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer, state = fo.Optimizer(model, tx, fused=fused), tx.init(params)
    for i in range(7):

        def objective(params, i=i):
            calls.append(i)
            return functional_call(model, params, x[i:]).square().mean()

        backward(model, x[i:])
        grads = {name: p.grad for name, p in model.named_parameters()}
        params, state = fo.step(tx, params, grads, state, obj_fn=objective)
        optimizer.step(obj_fn=objective)
    assert_close(dict(model.named_parameters()), params)
    assert calls == [0, 0, 3, 3, 6, 6]


@pytest.mark.slow
@ranks.on(2)
def test_hutchinson_on_shards_gives_the_whole_estimate():
    def objective(p):
        return (p["up"] @ p["down"]).tanh().square().sum() + p["linear"].sum()

    shapes = {"down": (4, 3), "linear": (2,), "unused": (2,), "up": (5, 4)}
    tx, plain = contrib.hutchinson_estimator_diag_hessian(), Entry("", None, shapes=shapes).params()
    params = {name: spread(x, ranks.mesh(), Shard(0)) for name, x in plain.items()}
    with alone():
        wanted = tx.update(plain, tx.init(plain), plain, obj_fn=objective)[0]
    found = tx.update(params, tx.init(params), params, obj_fn=objective)[0]
    assert_close(whole(found), wanted)
    assert all(x.placements == (Shard(0),) for x in found.values())


@BOTH_WAYS
def test_sophia_logs_its_win_rate(fused, caplog):
    tx = contrib.sophia(0.0, eps=1.0, verbose=True, print_win_rate_every_n_steps=2)
    step, params = stepper(tx, fused), {"w": torch.tensor([0.5, 2.0, -3.0, 4.0])}
    state = tx.init(params)
    with caplog.at_level(logging.WARNING, "funcopt"):
        for _ in range(5):
            _, state = step(params, params, state, obj_fn=loss)
    assert caplog.messages == [f"Sophia's win rate at step {i} is 0.2500." for i in (2, 4)]


def test_compact_packs_sophias_slots():
    tx, params = contrib.sophia(0.1), {"w": torch.linspace(-1, 1, 4096).view(32, 128)}
    sizes = []
    for each in (tx, fo.compact(tx)):
        _, state = fo.step(each, params, params, each.init(params), obj_fn=loss)
        sizes.append(fo.tree.nbytes(state))
    assert sizes[1] < 0.3 * sizes[0]


# Mechanic.


def test_mechanic_starts_from_the_weights_of_its_first_step():
    tx, params = contrib.mechanize(fo.sgd(1.0), s_init=0.5), [torch.ones(1), torch.ones(1)]
    moved, state = fo.step(tx, params, [params[0], None], tx.init([torch.zeros(1), torch.zeros(1)]))
    assert_close((moved, state.x0), ([params[0] / 2, params[1]], params))


def test_mechanic_keeps_the_digits_of_its_first_step_where_optax_rounds_them_away():
    params = {"w": torch.tensor([100.0])}
    ours, theirs = contrib.mechanize(fo.sgd(0.01)), optax.contrib.mechanize(optax.sgd(0.01))
    found, _ = ours.update(params, ours.init(params), params)
    assert found["w"].item() == pytest.approx(-1e-6, rel=1e-5)
    given = to_jax(params)
    assert np.asarray(jax.jit(theirs.update)(given, theirs.init(given), given)[0]["w"]) == 0


@BOTH_WAYS
@pytest.mark.parametrize("extra", ["obj_fn", "grad_fn"])
def test_a_users_function_sees_the_models_own_frozen_parameters(extra, fused):
    model, x = torch.nn.Linear(1, 2), torch.randn(4, 1)  # a diagonal Hessian: any signs will do
    model.bias.requires_grad_(False).fill_(5.0)

    def loss(params):
        return functional_call(model, params, x).pow(4).mean()

    extras = {extra: loss if extra == "obj_fn" else lambda p, _: torch.func.grad(loss)(p)}
    sam = contrib.sam(fo.sgd(1e-3), fo.sgd(1e-2), opaque_mode=True)
    tx = contrib.sophia(1e-3, clip_threshold=None) if extra == "obj_fn" else sam
    params = {"weight": model.weight.detach().clone()}
    grads = torch.func.grad(loss)(params)
    wanted = eager_step(tx, params, grads, tx.init(params), **extras)[0]
    model.weight.grad = grads["weight"]
    optimizer = fo.Optimizer(dict(model.named_parameters()), tx, fused=fused)
    optimizer.step(**extras)
    assert_close(model.weight, wanted["weight"])

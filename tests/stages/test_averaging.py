"""`average_weights`, cautious decay and the warm-up, stable, decay schedule."""

import collections
import functools
import pickle
import re

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from funcopt._base import pytrees
from tests.registry.recipes import warming
from tests.support.pure import eager_step

same = functools.partial(assert_close, rtol=0, atol=0)


def tree(seed, dtype=torch.float32):
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    return {"b": draw(40).to(dtype), "w": draw(6, 5).to(dtype)}


def run(tx, grads, way="eager", dtype=torch.float32):
    """Copies of the parameters and the average after each step."""
    params = tree(0, dtype)
    step = (
        functools.partial(eager_step, tx)
        if way == "eager"
        else fo.fuse(tx, donate=True, backend=way)
    )
    state, found = tx.init(params), []
    for g in grads:
        params, state = step(params, g, state)
        found.append(fo.tree.map(torch.clone, (params, fo.averaged_params(state))))
    return found


def gradients(count, dtype=torch.float32):
    return [tree(1 + i, dtype) for i in range(count)]


@pytest.mark.parametrize("way", ["eager", "torch"])
@pytest.mark.parametrize(
    ("dtype", "rounding", "decay"),
    [
        (torch.float32, fo.identity(), warming),
        (torch.bfloat16, fo.identity(), fo.linear_schedule(0.5, 0.9, 4)),
        (torch.bfloat16, fo.compensate_rounding(), 0.75),
        (torch.float16, fo.round_stochastically(0), torch.tensor(0.75)),
    ],
)
def test_it_averages_the_parameters_as_they_land(way, dtype, rounding, decay):
    inner, grads = fo.chain(fo.sgd(0.003), rounding), gradients(6, dtype)
    params = tree(0, dtype)
    state, wanted = inner.init(params), fo.tree.cast(params, torch.float64)
    found = run(fo.chain(inner, fo.average_weights(decay)), grads, way, dtype)
    for t, (g, (moved, average)) in enumerate(zip(grads, found)):
        params, state = fo.step(inner, params, g, state)
        assert_close(moved, params)
        d = float(decay(t) if callable(decay) else decay)
        wanted = {k: d * wanted[k] + (1 - d) * moved[k].double() for k in wanted}
        assert_close(average, fo.tree.cast(wanted, torch.float32), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_tie_lands_where_the_parameter_does(dtype):
    eps = torch.finfo(dtype).eps
    params, tx = (1 + eps * torch.arange(100)).to(dtype), fo.average_weights(0.0)
    params, state = fo.step(tx, params, torch.full((100,), eps / 2), tx.init(params))
    same(fo.averaged_params(state), params.float())


WINDOWS = {
    "accumulate": lambda tx: fo.accumulate(tx, 3),
    "MultiSteps": lambda tx: fo.MultiSteps(tx, 3),
    "apply_every": lambda tx: fo.chain(fo.scale(1 / 3), fo.apply_every(3), tx),
    "nested": lambda tx: fo.accumulate(fo.accumulate(tx, 3), 1),
    "partition": lambda tx: fo.partition(
        dict.fromkeys((True, False), fo.accumulate(tx, 3)), fo.match("w")
    ),
}


@pytest.mark.parametrize("way", ["eager", "torch"])
@pytest.mark.parametrize("window", [*WINDOWS, "inside"])
def test_it_moves_once_a_window(window, way):
    average, grads = fo.average_weights(warming), gradients(9)
    grads[3:6] = [fo.tree.zeros_like(grads[0])] * 3  # a real step whose updates are all -0.0
    big = [fo.tree.scale(1 / 3, fo.tree.add(*grads[i : i + 3])) for i in (0, 3, 6)]
    wanted = [(tree(0), tree(0)), *run(fo.chain(fo.sgd(0.1), average), big)]
    if window == "inside":
        tx = fo.accumulate(fo.chain(fo.sgd(0.1), average), 3)
    else:
        tx = fo.named_chain(("step", WINDOWS[window](fo.sgd(0.1))), ("mean", fo.chain(average)))
    assert_close(run(tx, grads, way), [wanted[(i + 1) // 3] for i in range(9)])


def test_a_window_on_other_leaves_does_not_hold_it():
    own = fo.masked(fo.chain(fo.sgd(0.1), fo.average_weights(0.5)), fo.match("w"))
    tx = fo.chain(fo.masked(fo.accumulate(fo.sgd(0.1), 3), fo.match("b")), own)
    same(run(tx, gradients(2))[-1][1], run(own, gradients(2))[-1][1])


@pytest.mark.parametrize("way", ["eager", "torch"])
def test_a_skipped_step_leaves_it(way):
    tx = fo.apply_if_finite(fo.chain(fo.sgd(0.1), fo.average_weights(warming)))
    a, b = gradients(2)
    found = run(tx, [a, fo.tree.scale(torch.nan, a), b], way)
    same(found[1], found[0])
    assert_close(found[2], run(tx, [a, b])[1])


def last(tx):
    return fo.chain(tx, fo.average_weights(0.5))


def guard(tx):
    return fo.apply_if_finite(tx)


DECAYED = fo.chain(fo.add_decayed_weights(0.5), fo.sgd(0.1, momentum=0.5))
# Each chain, and the calls that make one step of it.
WITH_GAPS = {
    "plain": (last(DECAYED), 1),
    "in a guard": (guard(last(DECAYED)), 1),
    "after a guard": (last(guard(DECAYED)), 1),
    "in a window": (fo.accumulate(last(DECAYED), 2), 2),
    "after a window": (last(fo.accumulate(DECAYED, 2)), 2),
    "after apply_every": (last(fo.chain(DECAYED, fo.apply_every(2))), 2),
    "in MultiSteps": (fo.MultiSteps(last(DECAYED), 2), 2),
    "in flatten": (fo.flatten(last(DECAYED)), 1),
    "in a flat window": (fo.flatten(fo.accumulate(last(DECAYED), 2)), 2),
    "flat in a window": (fo.accumulate(fo.flatten(last(DECAYED)), 2), 2),
    "injected in flatten": (
        fo.flatten(fo.chain(DECAYED, fo.inject_hyperparams(fo.average_weights)(0.5))),
        1,
    ),
}


def joined(tree):
    return torch.cat([x.flatten() for x in pytrees.leaves(tree)])


@pytest.mark.parametrize(
    ("name", "way"),
    [(name, way) for name in WITH_GAPS for way in ("eager", "torch")]
    + [pytest.param(name, "compiled", marks=pytest.mark.full) for name in ("plain", "in flatten")],
)
def test_it_follows_a_leaf_with_no_gradient(name, way):
    (tx, period), params = WITH_GAPS[name], tree(0) | {"c": torch.ones(3)}
    state, wanted = tx.init(params), joined(params)
    step = functools.partial(eager_step, tx) if way == "eager" else fo.fuse(tx, backend="torch")
    gaps = ["", "", "bc", "b", "w", "bw", "bw", "bw"]
    if way == "compiled":
        torch.compiler.reset()
        step = torch.compile(functools.partial(fo.step, tx), fullgraph=True, backend="aot_eager")
        gaps = gaps[1:5]
    for i, missing in enumerate(gaps):
        grads = tree(1 + i) | {"c": torch.ones(3)} | dict.fromkeys(missing)
        params, state = step(params, grads, state)
        wanted = wanted.lerp(joined(params), 0.5 * ((i + 1) % period == 0))
        assert_close(joined(fo.averaged_params(state)), wanted)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("where", ["none", "around", "before", "on a part"])
def test_one_trace_serves_the_patterns_of_missing_gradients(where, donate):
    inner, average = fo.adamw(0.1), fo.average_weights(fo.linear_schedule(0.5, 0.9, 8))
    tx = {
        "none": fo.chain(inner, fo.masked(average, ~fo.match("3"))),
        "around": guard(fo.chain(inner, average)),
        "before": fo.chain(guard(inner), average),
        "on a part": fo.chain(fo.masked(guard(inner), fo.match("[01]")), average),
    }[where]
    params, twin = ({str(i): torch.ones(5) for i in range(4)} for _ in range(2))
    step, state, other = fo.fuse(tx, donate=donate, backend="torch"), *map(tx.init, (params, twin))
    for i in range(8 if where == "on a part" else 16):
        grads = {k: None if i >> int(k) & 1 else torch.full((5,), 1.0 + i) for k in params}
        if where != "none" and i == 6:
            grads["0"] = torch.full((5,), torch.nan)
        params, state = step(params, grads, state)
        twin, other = eager_step(tx, twin, grads, other)
        assert_close((params, state), (twin, other))
    assert where == "on a part" or re.search(r"Traced [123] time", step.explain())


@pytest.mark.parametrize("way", ["eager", "torch"])
@pytest.mark.parametrize("guard", [fo.apply_if_finite, fo.dynamic_loss_scale])
def test_it_is_the_same_inside_and_after_guards_and_windows(guard, way):
    def window(tx):
        return fo.accumulate(tx, 2)

    def averaged(tx):
        return fo.chain(tx, fo.average_weights(warming))

    sgd = fo.sgd(0.1 if guard is fo.apply_if_finite else 5000.0)
    grads = [
        fo.tree.scale(torch.nan if i in (3, 4, 5) else 1, g) for i, g in enumerate(gradients(8))
    ]
    for inside, after in [
        (guard(averaged(sgd)), averaged(guard(sgd))),
        (window(guard(averaged(sgd))), averaged(window(guard(sgd)))),
        (guard(window(averaged(sgd))), averaged(guard(window(sgd)))),
        (guard(window(averaged(sgd))), guard(averaged(window(sgd)))),
    ]:
        assert_close(run(after, grads, way), run(inside, grads))


def test_compact_leaves_it_in_floats():
    params = {"w": torch.randn(64, 64)}
    state = fo.compact(fo.chain(fo.adam(0.1), fo.average_weights(0.9))).init(params)
    same(fo.averaged_params(state), params)


def test_averages_of_several_stages_are_merged():
    stages = {w: fo.chain(fo.sgd(0.1), fo.average_weights(float(w))) for w in (True, False)}
    params, average = run(fo.partition(stages, fo.match("w")), gradients(1))[0]
    same(average, {"b": params["b"], "w": tree(0)["w"]})


def passes(tx, steps=1):
    params = tree(0)
    step, state = fo.fuse(tx, donate=True, backend="torch"), tx.init(params)
    for g in gradients(steps):
        params, state = step(params, g, state)
    assert "fallback" not in step.explain()
    return len(re.findall(r"(?im)^\W*pass \d", step.explain()))


def test_it_adds_no_pass():
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1))
    window = fo.accumulate(tx, 2)
    for inner, steps in ((tx, 1), (fo.apply_if_finite(tx), 1), (window, 1), (window, 2)):
        assert passes(fo.chain(inner, fo.average_weights(0.9)), steps) == passes(inner, steps) > 0


@pytest.mark.parametrize(
    "later",
    [
        fo.scale(2.0),
        fo.compensate_rounding(),
        fo.freeze(fo.match("w")),
        fo.zero_nans(),
        fo.keep_params_nonnegative(),
    ],
    ids=repr,
)
def test_a_later_stage_that_changes_the_updates_is_an_error(later):
    with pytest.raises(ValueError, match="average_weights.* needs the final update"):
        fo.chain(fo.chain(fo.sgd(0.1), fo.average_weights(0.9)), later)
    fo.chain(fo.sgd(0.1), later, fo.average_weights(0.9)).init(tree(0))


def test_stages_that_only_look_may_follow():
    watchers = fo.identity(), fo.snapshot("n", fo.global_norm), fo.monitor({"n": fo.global_norm})
    tx = fo.chain(fo.sgd(0.1), fo.average_weights(1.0), *watchers, fo.average_weights(0.0))
    same(*run(tx, gradients(1))[0])


def test_bad_input():
    with pytest.raises(ValueError, match="`decay` is 1.5"):
        fo.average_weights(1.5)
    with pytest.raises(ValueError, match="holds no average"):
        fo.averaged_params(fo.adam(0.1).init(tree(0)))
    with pytest.raises(ValueError, match="needs the final update"):
        fo.lookahead(fo.chain(fo.sgd(0.1), fo.average_weights(0.9)), 2, 0.5)
    with pytest.raises(TypeError, match="`cautious_decay` is 1"):
        fo.adamw(0.1, cautious_decay=1)
    with pytest.raises(ValueError, match="`stable_steps` is -1"):
        fo.warmup_stable_decay_schedule(1.0, 1, -1, 1)


def test_cautious_decay_goes_by_the_signs():
    tx = pickle.loads(pickle.dumps(fo.add_decayed_weights(0.5, cautious=True)))
    updates = torch.tensor([1.0, 1.0, -1.0, 0.0, -1e-30])
    params = torch.tensor([2.0, -2.0, -2.0, 2.0, 1e-30])
    wanted = torch.tensor([2.0, 1.0, -2.0, 1.0, -1e-30])
    same(tx.update(updates, fo.EmptyState(), params)[0], wanted)
    pair = torch.complex(updates, -updates), torch.complex(params, -params)
    same(tx.update(pair[0], fo.EmptyState(), pair[1])[0], torch.complex(wanted, -wanted))
    scheduled = fo.add_decayed_weights(fo.linear_schedule(0.5, 0.0, 1), cautious=True)
    first, state = scheduled.update(updates, scheduled.init(params), params)
    same((first, scheduled.update(updates, state, params)[0]), (wanted, updates))
    assert tx.properties.keeps_bound is scheduled.properties.keeps_bound is False


def test_cautious_decay_under_inject_hyperparams():
    results = []
    for make in (fo.adamw, fo.inject_hyperparams(fo.adamw)):
        tx = make(0.1, weight_decay=0.5, cautious_decay=True)
        results.append(fo.step(tx, tree(0), tree(1), tx.init(tree(0))))
    assert_close(results[0][0], results[1][0])
    assert "cautious_decay" not in results[1][1].hyperparams


@pytest.mark.parametrize(
    ("lengths", "wanted"),
    [
        ((2, 2, 2), [0, 2, 4, 4, 4, 2.5, 1, 1]),
        ((0, 1, 3), [4, 4, 3, 2, 1, 1, 1, 1]),
        ((4, 0, 1), [0, 1, 2, 3, 4, 1, 1, 1]),
        ((1, 2, 0), [0, 4, 4, 1, 1, 1, 1, 1]),
    ],
)
def test_warmup_stable_decay(lengths, wanted):
    schedule = pickle.loads(
        pickle.dumps(fo.schedules.warmup_stable_decay_schedule(4.0, *lengths, 1.0))
    )
    assert [schedule(t) for t in range(8)] == pytest.approx(wanted)
    assert schedule(torch.arange(8)).tolist() == pytest.approx(wanted)
    with pytest.raises(ValueError, match="Give it a counter"):
        fo.describe(mean=fo.Field("slot", follows=True))(collections.namedtuple("State", "mean"))

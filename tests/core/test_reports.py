"""Windows and guards report their steps, and stages say what they read."""

import functools
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.gates import Pairs, SilentPairs

NOISE = fo.privacy.add_noise(1.0, 1.0, 4, key=0)
SAM = fo.contrib.sam(fo.sgd(0.1), fo.sgd(0.05), opaque_mode=True)
ONE = {"w": torch.ones(1)}


def stepper(path, tx):
    step = functools.partial(fo.step, tx)
    if path == "compile":
        torch.compiler.reset()
        return torch.compile(step, backend="eager", fullgraph=True)
    if path == "vmap":  # where both branches of a window run, as on an accelerator

        def batched(params, grads, state):
            given = {k: g for k, g in grads.items() if g is not None}
            args = fo.tree.map(lambda x: x[None], (params, given, state))
            results = torch.vmap(lambda p, g, s: step(p, grads | g, s))(*args)
            return fo.tree.map(lambda x: x[0], results)

        return batched
    return fo.fuse(tx, backend="torch") if path == "fuse" else step


def run(tx, params, grads, path="step"):
    step, state = stepper(path, tx), tx.init(params)
    for g in grads:
        params, state = step(params, g, state)
    return params, state


PATHS = ["step", "fuse", "vmap", pytest.param("compile", marks=pytest.mark.full)]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("window", [fo.apply_every(2), Pairs(), SilentPairs()], ids=repr)
def test_an_average_moves_once_in_any_window(window, path):
    tx = fo.chain(fo.sgd(1.0), window, fo.average_weights(0.5))
    state = run(tx, {"w": torch.zeros(1)}, [ONE] * 4, path)[1]
    assert (state[2].average_count, state[2].average["w"]) == (2, -2.5)


def test_a_reported_step_counts_even_if_it_moves_nothing():
    tx = fo.chain(fo.sgd(0.0), Pairs(), fo.average_weights(0.5))
    assert run(tx, ONE, [ONE] * 4)[1][2].average_count == 2


def test_optaxs_windows_and_guards_report():
    optax = pytest.importorskip("optax")
    window = optax.MultiSteps(optax.apply_if_finite(optax.sgd(1.0), 9), 2)
    tx = fo.chain(fo.interop.from_optax(window), fo.average_weights(0.5))
    grads = [ONE] * 4 + [{"w": torch.tensor([torch.nan])}] * 2
    state = run(tx, {"w": torch.zeros(1)}, grads)[1]
    assert (state[1].average_count, state[1].average["w"]) == (2, -1.25)


@pytest.mark.parametrize("path", ["step", "fuse"])
def test_each_leafs_average_follows_its_own_window(path):
    def parts(stage):
        windows = {"a": fo.accumulate(stage, 2), "b": fo.accumulate(stage, 3), "c": stage}
        return fo.partition(windows, {name: name for name in "abc"})

    params, average = {name: torch.ones(1) for name in "abc"}, fo.average_weights(0.5)
    after = run(fo.chain(parts(fo.sgd(1.0)), average), params, [params] * 7, path)[1]
    inside = run(parts(fo.chain(fo.sgd(1.0), average)), params, [params] * 7)[1]
    assert_close(fo.averaged_params(after), fo.averaged_params(inside))


def test_an_empty_window_is_no_step():
    tx = fo.chain(fo.accumulate(fo.sgd(1.0), 2), fo.average_weights(0.5))
    assert fo.step(tx, ONE, {"w": None}, tx.init(ONE), flush=True)[1][1].average_count == 0


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "window",
    [
        fo.MultiSteps(fo.scale_by_adam(), 2),
        fo.accumulate(fo.scale_by_adam(), 2),
        fo.apply_every(2),
    ],
    ids=repr,
)
def test_a_leaf_that_a_window_never_saw_stays_put(window, path):
    later = fo.chain(fo.add_decayed_weights(0.1), fo.clip_by_global_norm(0.5), fo.trace(0.5))
    tx, one = fo.chain(window, later, fo.scale(-1.0)), torch.ones(1)
    grads = [{"never": None, "once": one}, {"never": None, "once": None}] * 2
    params, state = run(tx, {"never": one.clone(), "once": one}, grads, path)
    assert params["never"] == 1 and fo.tree.get(state, "trace")["never"] == 0
    assert_close(
        params["once"], run(tx, {"once": one}, [{"once": g["once"]} for g in grads])[0]["once"]
    )


@pytest.mark.parametrize("path", ["step", "fuse"])
@pytest.mark.parametrize("inner", [fo.sgd(0.1), fo.lion(0.1)], ids=repr)
def test_a_guard_sees_a_second_gradient(inner, path):
    tx = fo.apply_if_finite(fo.contrib.sam(inner, fo.sgd(0.05), opaque_mode=True))
    state, bad = tx.init(ONE), {"w": torch.tensor([torch.nan])}
    params, new = stepper(path, tx)(ONE, ONE, state, grad_fn=lambda point, _: bad)
    assert params["w"] == 1 and new.total_notfinite == 1
    assert_close(new.inner_state, state.inner_state)


@dataclass(frozen=True)
class ByLoss(fo.Stage):
    def update(self, updates, state, params, *, loss):
        return fo.tree.scale(loss, updates), state


class ByPublicGain(ByLoss):
    properties = fo.Properties(reads=())


@pytest.mark.parametrize(
    "stage",
    [
        SAM,
        fo.contrib.sophia(0.1),
        fo.polyak_sgd(),
        fo.contrib.momo(),
        fo.contrib.momo_adam(),
        fo.contrib.reduce_on_plateau(),
        fo.lbfgs(),
        ByLoss(),
        fo.monitor({"loss": ByLoss()}),
        fo.GradientTransformation(*fo.polyak_sgd()),
        fo.conditionally_mask(fo.sgd(0.1), lambda step, loss: loss < 1, True),
        fo.contrib.sam(fo.sgd(0.1), fo.polyak_sgd()),
    ],
    ids=repr,
)
def test_nothing_after_the_noise_reads_the_data(stage):
    with pytest.raises(ValueError, match="without passing add_noise.*reads=\\(\\)"):
        fo.chain(NOISE, stage)


def test_nor_does_one_before_it_that_keeps_the_bound_of_each_call():
    stage = fo.GradientTransformation(*ByLoss(), properties=fo.Properties(keeps_bound=True))
    with pytest.raises(ValueError, match="without passing add_noise"):
        fo.chain(stage, NOISE)


def test_a_public_extra_may_come_after_the_noise():
    tx = fo.chain(NOISE, ByPublicGain())
    assert fo.step(tx, ONE, ONE, tx.init(ONE), loss=0.0)[0]["w"] == 1


ANY = fo.GradientTransformation(lambda params: (), lambda updates, *_, **extra: (updates, ()))


@pytest.mark.parametrize("path", ["step", "fuse"])
@pytest.mark.parametrize(
    ("tx", "extra"),
    [
        (fo.chain(NOISE, fo.accumulate(fo.sgd(1.0), 2)), {"count": 3}),
        (fo.chain(NOISE, fo.apply_if_finite(fo.sgd(1.0))), {"found_inf": torch.ones(())}),
        (fo.apply_if_finite(NOISE), {"found_inf": torch.ones(())}),
        (fo.chain(NOISE, ANY), {"value": 1.0}),
    ],
)
def test_an_optional_extra_is_refused_in_the_call(tx, extra, path):
    step, state = stepper(path, tx), tx.init(ONE)
    step(ONE, ONE, state)
    with pytest.raises(ValueError, match=f"the extra '{next(iter(extra))}'.*Leave it out"):
        step(ONE, ONE, state, **extra)


def test_a_window_round_the_noise_takes_its_own_extras():
    tx = fo.accumulate(fo.chain(NOISE, fo.apply_if_finite(ANY)), 4, loss="sum")
    assert fo.tree.get(fo.step(tx, ONE, ONE, tx.init(ONE), count=3, flush=True)[1], "draws") == 1


SCALED = fo.dynamic_loss_scale(fo.sgd(0.1))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: fo.dynamic_loss_scale(SAM), "neither unscale"),
        (lambda: fo.chain(SCALED, fo.lbfgs()), "neither unscale"),
        (lambda: fo.accumulate(SAM, 2), "one call's batch"),
        (lambda: fo.chain(fo.apply_every(2), fo.lbfgs()), "one call's batch"),
        (lambda: fo.chain(fo.clip_by_global_norm(1.0), SAM), "would not pass clip"),
        (lambda: fo.chain(fo.freeze(fo.match("w")), SAM), "would not pass"),
        (lambda: fo.apply_if_finite(fo.accumulate(SCALED, 2)), "overflows and all"),
        (lambda: fo.MultiSteps(SCALED, 2, True, fo.skip_not_finite), "overflows and all"),
        (lambda: fo.chain(fo.zero_nans(), SCALED), "overflows and all"),
        (lambda: fo.chain(fo.clip(1.0), SCALED), "overflows and all"),
        (lambda: fo.contrib.sam(SCALED, fo.sgd(0.1), opaque_mode=True), "overflows and all"),
        (
            lambda: fo.contrib.sam(fo.apply_if_finite(fo.sgd(0.1)), fo.sgd(0.1)).init(ONE),
            "around sam",
        ),
        (lambda: fo.chain(fo.average_weights(0.5), fo.stateless(lambda u, p: u)), "read_only=True"),
        (lambda: fo.chain(fo.average_weights(0.5), fo.apply_if_finite(fo.identity())), "replace"),
        (lambda: fo.Properties(reads=("data",)), "`reads`.*'loss'"),
        (lambda: fo.Properties(stepped=True), "`stepped`.*function"),
    ],
)
def test_what_would_be_wrong_is_refused_when_built(build, words):
    with pytest.raises((ValueError, TypeError), match=words):
        build()


def test_a_stage_that_says_that_it_only_looks_may_follow_an_average():
    look = fo.stateless(lambda u, p: u, properties=fo.Properties(read_only=True))
    state = run(fo.chain(fo.sgd(1.0), fo.average_weights(0.5), look), ONE, [ONE])[1]
    assert fo.averaged_params(state)["w"] == 0.5


def test_a_bad_report_names_its_stage():
    stage = fo.stateless(lambda u, p: u, properties=fo.Properties(stepped=lambda *_: 1.0))
    with pytest.raises(TypeError, match="`stepped` of stateless.*0-d bool"):
        run(fo.chain(stage, fo.average_weights(0.5)), ONE, [ONE])

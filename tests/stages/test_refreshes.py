"""A matrix that has no gradient at a refresh is refreshed at its next gradient."""

import functools
import io
import pickle
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from funcopt.contrib import galore, shampoo, soap
from tests.support.checkpoints import assert_same
from tests.support.devices import stepper
from tests.support.paths import Run
from tests.support.simulator import SYNC, UPLOAD, Accelerator

STAGES = {
    "galore": (galore(0.1, 2, 4), "projector"),
    "soap": (soap(0.1, precondition_every=4), "bases"),
    "shampoo": (shampoo(0.1, precondition_every=4, matrix_eps=1e-3), "roots"),
}
each_stage = pytest.mark.parametrize("name", STAGES)

# Who has a gradient at each step. The refreshes are at the steps 0, 4 and 8.
TURNS = ["a", "b", "a", "b", "a", "a", "ab", "ab", "b", "b", "ab"]
REFRESHED = ["a", "b", "", "", "a", "", "b", "", "b", "", "a"]


def weights():
    return {"a": torch.ones(3, 3, dtype=torch.float64), "b": torch.ones(4, 3, dtype=torch.float64)}


def gradients(step, present=None):
    draws = torch.Generator().manual_seed(step)
    grads = {k: torch.randn(p.shape, dtype=p.dtype, generator=draws) for k, p in weights().items()}
    return {
        k: g if k in (TURNS[step] if present is None else present) else None
        for k, g in grads.items()
    }


def solved(state, field):
    return {k: torch.cat([x.flatten() for x in xs]) for k, xs in fo.tree.get(state, field).items()}


def refreshes(run, field, calls, step=None):
    """For each list of gradients, the leaves whose `field` changed."""
    found = []
    for batches in calls:
        before = solved(run.state, field)
        for grads in batches:
            (step or run)(grads)
        after = solved(run.state, field)
        found.append("".join(k for k in after if not torch.equal(after[k], before[k])))
    return found


@each_stage
@pytest.mark.parametrize(
    "path",
    [
        "step",
        "fuse",
        *[pytest.param(x, marks=pytest.mark.full) for x in ("donated", "compile", "Optimizer")],
    ],
)
def test_a_leaf_refreshes_at_its_next_gradient_and_at_no_other(name, path):
    tx, field = STAGES[name]
    run, plain = Run(path, tx, weights()), Run("step", tx, weights())
    assert refreshes(run, field, [[gradients(i)] for i in range(len(TURNS))]) == REFRESHED
    for i in range(len(TURNS)):
        plain(gradients(i))
    assert all((p != 1).all() for p in run.params.values())
    assert_close(run.params, plain.params, rtol=1e-6, atol=1e-6)


@each_stage
@pytest.mark.parametrize("path", ["step", pytest.param("donated", marks=pytest.mark.full)])
@pytest.mark.parametrize("window", [fo.accumulate, fo.MultiSteps])
def test_so_it_does_inside_a_window(name, path, window):
    tx, field = STAGES[name]
    run = Run(path, window(tx, 2), weights())
    calls = [[gradients(i), gradients(i + 20, TURNS[i][0])] for i in range(len(TURNS))]
    assert refreshes(run, field, calls) == REFRESHED


@each_stage
def test_a_step_that_a_guard_skips_refreshes_nothing(name):
    tx, field = STAGES[name]
    spoiled = {"a": None, "b": weights()["b"] * torch.nan}
    calls = [[spoiled, gradients(i)] for i in range(len(TURNS))]
    assert refreshes(Run("step", fo.apply_if_finite(tx), weights()), field, calls) == REFRESHED


def test_a_late_leaf_starts_as_it_would_alone():
    for tx, field in STAGES.values():
        late, alone = Run("step", tx, weights()), Run("step", tx, weights())
        late(gradients(0))
        late(gradients(1))
        alone(gradients(1))
        if field != "roots":  # which are corrected by the count that the leaves share
            assert_same(solved(late.state, field)["b"], solved(alone.state, field)["b"])


@each_stage
def test_a_refresh_that_is_owed_outlasts_a_checkpoint(name):
    tx, field = STAGES[name]
    run = Run("step", tx, weights())
    refreshes(run, field, [[gradients(i) for i in range(6)]])
    run.state = fo.load_state_dict(tx.init(weights()), fo.state_dict(run.state))
    assert refreshes(run, field, [[gradients(i)] for i in range(6, len(TURNS))]) == REFRESHED[6:]


@each_stage
def test_a_state_that_was_saved_without_the_field_keeps_to_the_schedule(name):
    tx, field = STAGES[name]
    run = Run("step", tx, weights())
    refreshes(run, field, [[gradients(i, "ab") for i in range(2)]])
    flat = {k: x for k, x in fo.state_dict(run.state).items() if "refreshed" not in k}
    run.state = fo.load_state_dict(tx.init(weights()), flat)

    own = fo.tree.get(run.state, {"galore": "GaLoreState"}.get(name, f"{name.title()}State"))

    class Shorter:
        def __reduce__(self):
            return type(own), tuple(own[:-1])

    assert_same(pickle.loads(pickle.dumps(Shorter())), own)
    assert refreshes(run, field, [[gradients(i)] for i in range(2, len(TURNS))]) == REFRESHED[2:]


@pytest.mark.parametrize("kind", ["chain", "factory"])
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_an_optimizer_saves_what_is_owed_under_no_key_of_its_own(kind, order):
    def make(names):
        params = {name: torch.nn.Parameter(weights()[name]) for name in names}
        if kind == "chain":
            return params, fo.Optimizer(params, STAGES["soap"][0], fused=False)
        return params, fo.Optimizer(params.items(), soap, lr=0.1, precondition_every=4, fused=False)

    def train(params, optimizer, steps):
        for step in steps:
            for name, grad in gradients(step, None if step else "ab").items():
                params[name].grad = grad
            optimizer.step()

    first, second, file = make("ab"), make(order), io.BytesIO()
    train(*first, range(6))
    torch.save(saved := first[1].state_dict(), file)
    assert not [key for own in saved["state"].values() for key in own if "refreshed" in key]
    second[1].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for name, p in second[0].items():
        p.data.copy_(first[0][name])
    for run in (first, second):
        train(*run, range(6, len(TURNS)))
    assert_same(second[0], first[0])


@pytest.mark.parametrize("path", ["step", "fuse"])
def test_sophia_estimates_a_leafs_curvature_at_its_next_gradient(path):
    run = Run(path, fo.contrib.sophia(0.1, update_interval=4), weights())
    loss = functools.partial(run, obj_fn=lambda p: sum((x**2).sum() for x in p.values()))
    calls = [[gradients(i)] for i in range(len(TURNS))]
    assert refreshes(run, "nu", calls, loss) == REFRESHED


def test_a_matrix_that_is_never_used_costs_a_window_no_refresh():
    run = Run("step", fo.accumulate(STAGES["galore"][0], 2), weights())
    with mock.patch.object(torch.linalg, "svd", wraps=torch.linalg.svd) as svd:
        for step in range(10):
            run(gradients(step, "a"))
    assert svd.call_count == 2


@pytest.mark.parametrize("way", ["eager", pytest.param("donated", marks=pytest.mark.slow)])
def test_on_a_device_only_a_matrixs_first_gradient_waits(way):
    tx, gpu = STAGES["soap"][0], Accelerator()
    with gpu:
        params, step = gpu.put(weights()), stepper(gpu, tx, way)
        with gpu.allowing(UPLOAD):
            state = tx.init(params)
        for i in range(len(TURNS)):
            grads = gpu.put(gradients(i))
            with gpu.allowing(*[SYNC] * (i < 2)):
                params, state = step(params, grads, state)
        assert not gpu.faults

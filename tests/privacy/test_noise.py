"""`add_noise`: how much noise there is, and that none is ever used twice."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import funcopt as fo
from funcopt.privacy import add_noise, clipped_grad
from tests.support.pure import eager_step

SIZE = 40_000
ZEROS = {"w": torch.zeros(SIZE)}

every_path = pytest.mark.parametrize("path", ["step", "fuse"])
# Each of these chains is another kernel, and the generator makes one slow to compile.
fused_when_full = pytest.mark.parametrize(
    "path", ["step", pytest.param("fuse", marks=pytest.mark.full)]
)


def stepper(tx, path):
    return fo.fuse(tx) if path == "fuse" else lambda *args, **extra: eager_step(tx, *args, **extra)


def assert_deviation(noise, wanted):
    assert noise.std().item() == pytest.approx(wanted, rel=0.015)
    assert noise.mean().abs() < 0.02 * wanted


def assert_independent(rows):
    assert (torch.stack(rows).corrcoef() - torch.eye(len(rows))).abs().max() < 0.025


@every_path
def test_an_empty_batch_is_a_step_of_pure_noise(path):
    grads, _ = clipped_grad(lambda p, x: (p["w"] * x).sum(), 2.0)(ZEROS, torch.zeros(0, SIZE))
    tx = fo.accumulate(add_noise(2.0, 1.0, 4, key=0), every=1, loss="sum")
    params, state = stepper(tx, path)(ZEROS, grads, tx.init(ZEROS), count=0)
    assert_deviation(params["w"], 0.5)
    assert state.gradient_step == fo.tree.get(state, "draws") == 1


@every_path
def test_noise_is_added_once_in_a_window(path):
    tx = fo.accumulate(add_noise(1.0, 1.0, 8, key=0), every=4, loss="sum")
    step, params, state = stepper(tx, path), ZEROS, tx.init(ZEROS)
    for _ in range(4):
        assert not params["w"].any()
        params, state = step(params, ZEROS, state, count=2)
    assert_deviation(params["w"], 0.125)


@pytest.mark.parametrize("options", [{}, {"loss": "sum", "target": "mean"}, {"target": "sum"}])
def test_a_window_that_reweights_the_sum_is_refused(options):
    with pytest.raises(ValueError, match="loss=.sum."):
        fo.accumulate(fo.chain(add_noise(1.0, 1.0, 8), fo.sgd(0.1)), every=2, **options)


@pytest.mark.parametrize("earlier", [fo.adam(0.1), fo.sgd(0.1), fo.trace(0.9)])
def test_noise_after_an_optimizer_is_refused(earlier):
    noise = add_noise(1.0, 1.0, 8)
    with pytest.raises(ValueError, match="first in the chain"):
        fo.chain(earlier, fo.chain(noise))
    with pytest.raises(ValueError, match="first in the chain"):
        fo.named_chain(("a", earlier), ("b", noise))
    private = fo.chain(noise, earlier)
    apart = fo.chain(fo.masked(private, [True, False]), fo.masked(private, [False, True]))
    assert len(apart.init([torch.ones(1), torch.ones(2)])) == 2


def test_the_sum_is_kept_and_divided_by_the_expected_size():
    sums = {"w": torch.randn(SIZE).double()}
    tx = add_noise(3.0, 0.5, 2.5, key=0)
    state = tx.init(sums)
    noise = tx.update({"w": 0 * sums["w"]}, state)[0]["w"]
    assert_deviation(noise, 0.6)
    assert_close(tx.update(sums, state)[0]["w"], noise + sums["w"] / 2.5, rtol=0, atol=1e-14)


def test_both_parts_of_a_complex_leaf_get_the_whole_deviation():
    sums, tx = [torch.zeros(SIZE, dtype=torch.complex64)], add_noise(1.0, 2.0, 1, key=0)
    (noise,), _ = tx.update(sums, tx.init(sums))
    assert_deviation(noise.real, 2)
    assert_deviation(noise.imag, 2)


@fused_when_full
@pytest.mark.parametrize("in_a_window", [False, True])
def test_a_missing_gradient_looks_like_a_zero_one(path, in_a_window):
    params = {"a": torch.zeros(SIZE), "b": torch.zeros(SIZE), "steps": torch.tensor(3)}
    tx = add_noise(1.0, 1.0, 1, key=0)
    tx = fo.accumulate(tx, every=1, loss="sum") if in_a_window else tx
    step, state = stepper(tx, path), tx.init(params)
    got, _ = step(params, {"a": params["a"], "b": None, "steps": None}, state)
    assert_close(got, step(params, {**params, "steps": None}, state)[0])
    assert_independent([got["a"], got["b"]])


@fused_when_full
@pytest.mark.parametrize("guard", ["outside", "outside-a-window", "inside-a-window"])
def test_a_skipped_step_uses_up_its_draw(path, guard):
    noisy = add_noise(1.0, 1.0, 1, key=0)
    tx = {
        "outside": lambda: fo.apply_if_finite(noisy),
        "outside-a-window": lambda: fo.apply_if_finite(fo.accumulate(noisy, 1, loss="sum")),
        "inside-a-window": lambda: fo.accumulate(fo.apply_if_finite(noisy), 1, loss="sum"),
    }[guard]()
    step = stepper(tx, path)
    params, state = step(ZEROS, {"w": torch.full((SIZE,), torch.nan)}, tx.init(ZEROS))
    assert not params["w"].any()
    first, after_first = noisy.update(ZEROS, noisy.init(ZEROS))
    params, _ = step(ZEROS, ZEROS, state)
    assert_close(params, noisy.update(ZEROS, after_first)[0])
    assert_independent([first["w"], params["w"]])


def test_a_run_with_its_own_key_resumes_the_sequence():
    tx = add_noise(1.0, 1.0, 1, key=3**80)
    state, draws, saved = tx.init(ZEROS), [], None
    for i in range(4):
        saved = fo.state_dict(state) if i == 2 else saved
        updates, state = tx.update(ZEROS, state)
        draws.append(updates["w"])
    assert (torch.stack(draws).corrcoef() - torch.eye(4)).abs().max() < 0.04
    again = pickle.loads(pickle.dumps(tx))
    state = fo.load_state_dict(again.init(ZEROS), saved)
    for wanted in draws[2:]:
        updates, state = again.update(ZEROS, state)
        assert torch.equal(updates["w"], wanted)


def test_the_default_key_is_new_at_each_init_and_never_printed():
    tx, keys = fo.chain(add_noise(1.0, 1.0, 1), fo.sgd(0.1)), []
    for _ in range(2):
        torch.manual_seed(0)
        state = tx.init(ZEROS)
        keys.append(state[0].noise_key)
        assert not any(str(word) in f"{tx} {state}" for word in keys[-1].tolist())
    assert (keys[0] != keys[1]).all() and keys[0].nbytes == 16


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_compiled_init_gives_whole_keys():
    keyed = add_noise(1.0, 1.0, 1, key=3).init
    assert_close(torch.compile(keyed, backend="eager", fullgraph=True)(ZEROS), keyed(ZEROS))
    secret = torch.compile(add_noise(1.0, 1.0, 1).init, backend="eager")
    assert len(torch.cat([secret(ZEROS).noise_key for _ in range(4)]).unique()) == 16


def test_stages_with_one_key_and_other_leaves_share_no_noise():
    params, noisy = {"a": torch.zeros(SIZE), "b": torch.zeros(SIZE)}, add_noise(1.0, 1.0, 1, key=0)
    tx = fo.partition({"x": noisy, "y": noisy}, {"a": "x", "b": "y"})
    parts, _ = tx.update(params, tx.init(params), params)
    together, _ = noisy.update(params, noisy.init(params))
    assert_independent([*parts.values(), *together.values()])


def test_a_private_step_equals_opacuss_without_noise():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    x, y = torch.randn(6, 5).double().requires_grad_(), torch.arange(6) % 3
    params = {name: p.detach().clone() for name, p in model.named_parameters()}
    grad_fn = clipped_grad(lambda p, b: F.cross_entropy(functional_call(model, p, b[0]), b[1]), 1.5)
    grads, aux = grad_fn(params, (x, y))
    assert aux.norms.min() < 1.5 < aux.norms.max()
    tx = fo.chain(add_noise(1.5, 0.0, 8), fo.sgd(0.3))
    params, _ = fo.step(tx, params, grads, tx.init(params))

    sgd = torch.optim.SGD(model.parameters(), 0.3)
    optimizer = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=1.5, expected_batch_size=8)
    F.cross_entropy(GradSampleModule(model)(x), y).backward()
    optimizer.step()
    assert_close(
        params, dict(model.named_parameters()), rtol=0, atol=1e-6
    )  # It adds 1e-6 to norms.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: add_noise(0, 1, 8), "max_norm.*above 0"),
        (lambda: add_noise(1, -1, 8), "noise_multiplier.*at least 0"),
        (lambda: add_noise(1, 1, 0), "expected_batch_size.*above 0"),
        (lambda: add_noise(1, 1, 8, key="word"), "`key`.*Pass an int"),
        (lambda: torch.vmap(add_noise(1, 1, 8).init)(torch.ones(2, 3)), "vmap.*stack the states"),
        (lambda: add_noise(1, 1, 8, group=2), "process group"),
        (lambda: (tx := add_noise(1, 1, 8)).update([None], tx.init([ZEROS["w"]])), "params"),
        (
            lambda: add_noise(1, 1, 8).init({"b": nn.Parameter(torch.ones(1), False)}),
            "'b'.*requires_grad=False",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("reach", [None, "*"])
def test_a_lost_bound_spreads_through_a_global_clip(reach):
    params = {"a": torch.ones(1), "b": torch.ones(1)}
    loud, clip = fo.masked(fo.scale(100.0), fo.match("a")), fo.clip_by_global_norm(1.0)
    clip = clip if reach is None else fo.masked(clip, fo.match(reach))
    noise = fo.masked(add_noise(1.0, 1.0, 8), fo.match("b"))
    for build in (
        lambda: fo.chain(loud, clip, noise),
        lambda: fo.chain(fo.chain(loud, clip), noise),
        lambda: fo.chain(loud, fo.chain(clip, noise)),
    ):
        with pytest.raises(ValueError, match="through scale"):
            build().init(params)
    assert len(fo.chain(loud, fo.clip(1.0), noise).init(params)) == 3

"""`Optimizer`, checkpoints and process groups on the simulated accelerator."""

import copy
import types

import pytest
import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

import funcopt as fo
from tests.registry import Entry, entries, tiered
from tests.registry.shaped import MIXED
from tests.support.devices import (
    assert_close,
    check,
    excusing_traces,
    fake_ranks,
    misplaced,
    stepper,
)
from tests.support.simulator import SYNC, UPLOAD, Accelerator

MODEL = Entry("model", None, shapes=MIXED)
SCHEDULERS = torch.optim.lr_scheduler


def everything(rate):
    inner = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(rate))
    return fo.dynamic_loss_scale(fo.accumulate(inner, 2), init_scale=2.0)


def decaying(optimizer):
    return SCHEDULERS.ExponentialLR(optimizer, 0.5)


SETUPS = {
    "a scheduler": (lambda: fo.adamw(0.1), lambda o: SCHEDULERS.CosineAnnealingLR(o, 9)),
    "a CPU tensor as rate": (lambda: fo.sgd(torch.tensor(0.1), 0.9), decaying),
    "an injected rate": (lambda: fo.inject_hyperparams(fo.adam)(0.1), decaying),
    "a schedule": (lambda: fo.adam(fo.linear_schedule(0.1, 0.01, 4)), None),
    "two groups": (lambda: fo.contrib.muon(0.02), decaying),
    "a window": (lambda: everything(0.1), decaying),
}


def parameters(put):
    return {name: torch.nn.Parameter(put(x)) for name, x in MODEL.params().items()}


def train(params, optimizer, steps, put, step, scheduler=None):
    for i in steps:
        for name, grad in MODEL.grads(MODEL.params(), i).items():
            params[name].grad = put(grad)
        step(optimizer)
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()


def on(gpu):
    return gpu.put, lambda optimizer: excusing_traces(gpu, optimizer, optimizer.step)


ON_CPU = torch.clone, lambda optimizer: optimizer.step()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", SETUPS)
def test_an_optimizer_steps_without_waiting(name, fused):
    def run(put, step, fused):
        make, schedule = SETUPS[name]
        optimizer = fo.Optimizer(params := parameters(put), make(), fused=fused)
        train(params, optimizer, range(4), put, step, schedule and schedule(optimizer))
        return params, optimizer.chain_state

    with Accelerator() as gpu:
        params, state = run(*on(gpu), fused)
        assert misplaced(state, gpu.devices) == []
        got = gpu.get((params, state))
    assert_close(got, run(*ON_CPU, False), 2e-5)


def with_groups(kind, params, rate):
    named = list(params.items())
    groups = [{"params": named[:2], "lr": rate}, {"params": named[2:], "weight_decay": 0.0}]
    if kind == "drop-in":
        return fo.optim.AdamW(groups, max_grad_norm=1.0)
    return fo.Optimizer(groups, fo.adamw, lr=1e-3, before=fo.clip_by_global_norm(1.0))


@pytest.mark.parametrize("kind", ["drop-in", "factory"])
def test_groups_late_leaves_and_a_scaler_need_no_wait(kind):
    def run(put, step):
        optimizer = with_groups(kind, params := parameters(put), put(torch.tensor(0.1)))
        optimizer.grad_scale, optimizer.found_inf = put(torch.tensor(2.0)), put(torch.zeros(1))
        for i in range(4):
            for k, (name, grad) in enumerate(MODEL.grads(MODEL.params(), i).items()):
                params[name].grad = put(grad) if i > 1 or k % 2 else None
            step(optimizer)
            for group in optimizer.param_groups:
                group["lr"] *= 0.5
        return params, optimizer.state_dict()["state"]

    with Accelerator() as gpu:
        got = gpu.get(run(*on(gpu)))
    assert_close(got, run(*ON_CPU), 2e-5)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("saved_on", ["device", "cpu"])
def test_an_optimizer_resumes_inside_a_window(saved_on, fused):
    expected = parameters(torch.clone)
    train(expected, fo.Optimizer(expected, everything(0.1), fused=False), range(6), *ON_CPU)
    with Accelerator() as gpu:
        first = fo.Optimizer(params := parameters(gpu.put), everything(0.1), fused=fused)
        train(params, first, range(3), *on(gpu))
        saved = first.state_dict()
        saved = gpu.get(saved) if saved_on == "cpu" else saved
        second = fo.Optimizer(params, everything(0.5), fused=fused)
        with gpu.allowing(UPLOAD):
            second.load_state_dict(saved)
        assert misplaced(second.chain_state, gpu.devices) == []
        train(params, second, range(3, 6), *on(gpu))
        got = gpu.get(params)
    assert_close(got, expected, 2e-5)


def test_an_optimizers_state_follows_its_parameters_to_the_device():
    optimizer = fo.Optimizer(params := parameters(torch.clone), everything(0.1), fused=False)
    train(params, optimizer, range(3), *ON_CPU)
    expected = copy.deepcopy(optimizer.chain_state)
    with Accelerator() as gpu:
        for p in params.values():
            torch.utils.swap_tensors(p, torch.nn.Parameter(gpu.put(p.detach())))
        with gpu.allowing(UPLOAD):
            state = optimizer.chain_state
        assert misplaced(state, gpu.devices) == []
        got = gpu.get(state)
    assert_close(got, expected, 0)


@pytest.mark.parametrize("entry", tiered(entries()))
def test_a_checkpoint_loads_to_where_the_fresh_state_is(entry):
    tx, params = entry.make(), entry.params()
    ((_, state),) = entry.run(lambda *a, **k: fo.step(tx, *a, **k), params, tx.init(params), [0])
    flat = fo.state_dict(state)
    with Accelerator() as gpu, gpu.allowing(SYNC, UPLOAD):
        like = tx.init(gpu.put(params))
        # `map_location` puts even the positions on the device.
        for source in (flat, gpu.put(flat)):
            loaded = fo.load_state_dict(like, source)
            assert misplaced(loaded, gpu.devices) == []
            back = fo.load_state_dict(tx.init(params), fo.state_dict(loaded))
            assert misplaced(back, [torch.device("cpu")]) == []
            assert_close(back, state, 0)


def by_leaf(group):
    return {name: group if name == "tall" else None for name in MIXED}


def on_cpu_count(call):
    return {"count": torch.tensor(2 + call.step)}


def with_value(call):
    return {"value": torch.tensor(3.0)}


GROUPED = {
    "clip": (lambda g: fo.clip_by_global_norm(1.0, sharded_over=g), None),
    "clip by leaf": (lambda g: fo.clip_by_global_norm(1.0, sharded_over=by_leaf(g)), None),
    "clip by maximum": (lambda g: fo.clip_by_global_norm(1, norm_type="inf", sharded_over=g), None),
    "guard": (lambda g: fo.apply_if_finite(fo.adam(0.1), sharded_over=g), None),
    "normalize": (lambda g: fo.normalize_by_update_norm(sharded_over=by_leaf(g)), None),
    "polyak": (lambda g: fo.scale_by_polyak(sharded_over=g), with_value),
    "lbfgs": (lambda g: fo.scale_by_lbfgs(2, sharded_over=g), None),
    "prodigy": (lambda g: fo.contrib.prodigy(sharded_over=g), None),
    "window": (lambda g: fo.accumulate(fo.adam(0.1), 2, group=g), on_cpu_count),
    "synced window": (
        lambda g: fo.accumulate(fo.sgd(0.1), 2, loss="sum", target="mean", group=g, synced="mean"),
        on_cpu_count,
    ),
    "loss scale": (
        lambda g: fo.dynamic_loss_scale(fo.accumulate(fo.sgd(0.1), 2, group=g), sharded_over=g),
        on_cpu_count,
    ),
    "muon": (lambda g: fo.contrib.muon(0.02, group=g), None),
    "noise": (lambda g: fo.privacy.add_noise(1.0, 1.0, 4, key=0, group=g), None),
}


@pytest.mark.parametrize("way", ["eager", "donated"])
@pytest.mark.parametrize("name", GROUPED)
def test_stages_hand_their_groups_only_device_tensors(name, way):
    if name == "muon" and torch.__version__ < "2.13":
        pytest.skip("this torch's fake group leaves the result of all_to_all_single unwritten")
    make, extras = GROUPED[name]
    with fake_ranks() as group:
        entry = Entry(name, lambda _: make(group), extras=extras, shapes=MIXED)
        gpu = Accelerator()
        # `add_noise` compares the ranks' trees, once.
        starting = [SYNC] if name == "noise" else []
        check(gpu, entry, way, missing=range(1, 99, 2), cpu_extras=True, starting=starting)
    assert gpu.collectives


SHARDED = [e for e in entries("sharded", "device") if e.name != "contrib.scale_by_muon:spectral"]
COMMUNICATING = ("chain", "lamb", "adafactor:factored", "sm3", "contrib.muon", "accumulate")


@pytest.mark.parametrize("way", ["eager", "donated"])
@pytest.mark.parametrize("entry", tiered(SHARDED, *COMMUNICATING))
def test_sharded_leaves_step_without_waiting(entry, way, monkeypatch):
    """The other rank is not there, so the values mean nothing."""
    backend = types.SimpleNamespace(device_count=lambda: 2)  # DTensor's cost model asks
    monkeypatch.setattr(torch, "meta", backend, raising=False)

    def sharded(x):
        part, placement = (x.chunk(2)[0], Shard(0)) if x.ndim > 1 else (x, Replicate())
        return DTensor.from_local(
            gpu.put(part), mesh, [placement], shape=x.shape, stride=x.stride()
        )

    tx, whole = entry.make(), entry.params()
    with fake_ranks(2) as group:
        mesh = DeviceMesh.from_group(group, "meta")
        with Accelerator() as gpu:
            params, step = fo.tree.map(sharded, whole), stepper(gpu, tx, way)
            with gpu.allowing(UPLOAD):
                state = tx.init(params)
            for i in range(3):
                grads = entry.grads(whole, i)
                extra = entry.extra(whole, grads, i)
                params, state = step(params, fo.tree.map(sharded, grads), state, **extra)
            assert misplaced(state, gpu.devices) == []
    assert gpu.collectives or entry.name not in COMMUNICATING

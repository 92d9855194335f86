"""Skipped steps and each leaf's norms, under each front end."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from tests.support import optimizers, ranks
from tests.support.front_ends import FRONTS, build, draw, give, run, weights
from tests.support.sharding import collectives
from tests.support.simulator import Accelerator

SHAPES = {"b": (3, 2), "a": (40,), "c": (4,)}
EACH = pytest.mark.parametrize("front", FRONTS)


def spoil(model, optimizer, gain, step=99):
    give(model, step)
    model["a"].grad *= gain
    optimizer.step()


def seen(model, optimizer):
    return copy.deepcopy((dict(model), [dict(optimizer.state[p]) for p in model.values()]))


@EACH
@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_a_run_with_skips_is_the_run_without_those_steps(front, backend):
    options = {"max_grad_norm": 1.0, "backend": backend}
    optimizer = build(front, model := weights(SHAPES), skip_spikes=6.0, **options)
    spoil(model, optimizer, torch.nan)
    run(model, optimizer, range(10))
    before = seen(model, optimizer)
    for gain in (100, torch.inf, 50):
        spoil(model, optimizer, gain)
    assert_close(seen(model, optimizer), before, rtol=0, atol=0)
    assert optimizer.skipped_steps == 4 and optimizer.grad_norm > 200
    run(model, optimizer, [10])
    run(twin := weights(SHAPES), build(front, twin, **options), range(11))
    assert_close(dict(model), dict(twin))
    assert "as written" not in optimizer.explain()


@EACH
def test_without_skip_spikes_only_what_is_not_finite_is_skipped(front):
    optimizer = build(front, model := weights(SHAPES), skip_nonfinite=True)
    run(model, optimizer, range(10))
    spoil(model, optimizer, 1e6), spoil(model, optimizer, torch.nan)
    assert optimizer.skipped_steps == 1 and model["a"].isfinite().all()


@EACH
@pytest.mark.parametrize("way", ["state_dict", "pickle", "dcp", "asked"])
def test_the_history_is_saved(front, way, tmp_path):
    optimizer = build(front, model := weights(SHAPES), skip_spikes=6.0)
    run(model, optimizer, range(10))
    spoil(model, optimizer, 100), model.zero_grad()
    loaded = build(front, twin := copy.deepcopy(model), skip_spikes=6.0)
    if way == "state_dict":
        loaded.load_state_dict(optimizers.reloaded(optimizer))
    elif way == "pickle":
        twin, loaded = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        optimizers.save(model, optimizer, tmp_path)
        if way == "dcp":
            optimizers.load(twin, loaded, tmp_path)
        else:
            loaded.load_distributed_checkpoint(tmp_path, "optimizer")
    for pair in (model, optimizer), (twin, loaded):
        spoil(*pair, 100), run(*pair, [11])
    assert loaded.skipped_steps == 2 and "skipping" not in loaded.param_groups[0]
    assert_close(dict(twin), dict(model), rtol=0, atol=0)
    build(front, twin).load_state_dict(optimizers.reloaded(optimizer))


def skipped(norms, **options):
    tx, params = fo.skip_spikes(fo.sgd(1.0), **options), [torch.zeros((), dtype=torch.float64)]
    state, counts = tx.init(params), [0]
    for norm in torch.as_tensor(norms, dtype=torch.float64):
        state = tx.update([norm], state, params)[1]
        counts.append(int(state.skipped_steps))
    return torch.tensor(counts).diff().nonzero().flatten().tolist()


def test_spikes_do_not_hide_each_other_and_clean_steps_pass():
    norms = (0.2 * draw(400, "norms")).exp() * torch.linspace(3, 1, 400)
    norms[50::20] *= 30
    assert skipped(norms) == list(range(50, 400, 20))


@pytest.mark.parametrize("first", [1.0, 0.0])
@pytest.mark.parametrize("period", [1, 2])
def test_a_lasting_rise_is_accepted_within_a_window(first, period):
    found = skipped([first] * 20 + [*[first] * (period - 1), 3.0] * 64, window=32)
    assert max(found, default=0) < 20 + 32


@EACH
@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_norms(front, backend):
    model = weights(SHAPES)
    optimizer = build(front, model, track_norms=True, max_grad_norm=0.1, backend=backend)
    assert optimizer.norms == {}
    for step, without in enumerate(["", "a", "b", "c", "ab", "bc", "ac", ""]):
        before = copy.deepcopy(dict(model))
        give(model, step, without), optimizer.step()
        for name, p in model.items():
            grad = p * 0 if p.grad is None else p.grad
            expected = [x.norm() for x in (grad, before[name], p - before[name])]
            assert_close(list(optimizer.norms[name]), expected)
    assert optimizers.traces(optimizer) <= 4
    assert "as written" not in optimizer.explain()


@EACH
def test_without_names_norms_go_by_position(front):
    model = weights(SHAPES)
    run(model, optimizer := build(front, list(model.parameters()), track_norms=True), [0])
    assert [x.param for x in optimizer.norms.values()] == [
        x.norm() for x in weights(SHAPES).values()
    ]
    assert list(optimizer.norms) == [0, 1, 2]


@EACH
def test_no_wait_for_the_device_and_one_copy_of_the_norms(front):
    with Accelerator() as gpu:
        model = torch.nn.ParameterDict(gpu.put({n: p.detach() for n, p in weights(SHAPES).items()}))
        optimizer = build(front, model, skip_spikes=6.0, track_norms=True, backend="torch")
        for gain in (1, torch.nan, 1):
            for p in model.values():
                p.grad = p.detach() * gain
            optimizer.step()
        assert not gpu.faults
        gpu.made.clear()
        with gpu.allowing("a host sync"):
            assert all(x.update.item() > 0 for x in optimizer.norms.values())
        assert len([x for x in gpu.made if x.source]) == 1
        assert gpu.get(optimizer.skipped_steps) == 1


@pytest.mark.slow
@ranks.on(2)
def test_on_shards():
    whole, places = weights(SHAPES), {"a": Shard(0), "b": Shard(1), "c": Replicate()}
    spread = lambda name, x: distribute_tensor(x.clone(), ranks.mesh(), [places[name]])  # noqa: E731
    model = {name: torch.nn.Parameter(spread(name, p.detach())) for name, p in whole.items()}
    options = {"skip_nonfinite": True, "track_norms": True}
    pair = build("class", list(model.items()), **options), build("class", whole, **options)
    for step in range(3):
        give(whole, step)
        whole["a"].grad[0] *= torch.nan if step == 1 else 1
        for name, p in model.items():
            p.grad = spread(name, whole[name].grad)
        pair[0].step(), pair[1].step()
    assert pair[0].skipped_steps == 1
    assert_close(pair[0].norms, pair[1].norms)
    model["b"].grad = whole["b"].grad = None
    with collectives() as calls:
        pair[0].step()
    pair[1].step()
    assert_close(pair[0].norms, pair[1].norms)
    assert len(calls) == 2  # the guard's, and the norms'


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (fo.accumulate(fo.sgd(0.1), 2), {"skip_spikes": 6.0}, "before the chain's window"),
        (fo.dynamic_loss_scale(fo.sgd(0.1)), {"skip_nonfinite": True}, "loss scale"),
        (fo.privacy.add_noise(1.0, 1.0, 1), {"skip_nonfinite": True}, "privacy noise"),
        (fo.privacy.add_noise(1.0, 1.0, 1), {"track_norms": True}, "privacy noise"),
        (fo.sgd(0.1), {"skip_spikes": True}, "Pass the deviations"),
        (fo.sgd(0.1), {"skip_spikes": -1.0}, "skip_spikes"),
        (fo.sgd(0.1), {"track_norms": True, "in_backward": True}, "Drop one"),
    ],
    ids=range(7),
)
def test_what_would_not_act_rightly_is_refused(tx, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fo.Optimizer(weights(SHAPES), tx, **options)


@pytest.mark.parametrize(
    "inner",
    [fo.privacy.add_noise(1.0, 1.0, 1), fo.dynamic_loss_scale(fo.sgd(0.1))],
    ids=["noise", "scale"],
)
def test_the_stage_is_refused_around_a_noise_or_a_loss_scale(inner):
    with pytest.raises(ValueError, match="SkipSpikes|skip_spikes"):
        fo.skip_spikes(inner)


@pytest.mark.slow
def test_importing_funcopt_makes_no_class_with_one_of_torchs_names():
    check = "import funcopt, torch; assert not torch.optim.AdamW.__subclasses__()"
    subprocess.run([sys.executable, "-c", check], check=True)

"""What users put into `optimizer.state`, or into a checkpoint, and options that they switch."""

import collections
import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import funcopt as fo
from tests.support.front_ends import FRONTS, build, from_stage, give, key_of, run, weights
from tests.support.simulator import Accelerator

SHAPES = {"a": (3,), "b": (2, 2), "c": (4,)}
EACH = pytest.mark.parametrize("front", FRONTS)


def through_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def switch(key, value):
    return lambda model, optimizer: optimizer.param_groups[0].update({key: value})


def put_buffer(model, optimizer):
    optimizer.state[model["a"]]["momentum_buffer"] = torch.full((3,), 2.0).double()


def drop_buffer(model, optimizer):
    optimizer.state[model["a"]].pop("momentum_buffer", None)


def step(model, optimizer):
    run(model, optimizer, [0, 1])


def step_without_a(model, optimizer):
    run(model, optimizer, [2], without="a")


def reload(model, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


OFF, ON, DAMPED = switch("momentum", 0), switch("momentum", 0.9), switch("dampening", 0.5)
SCRIPTS = {
    "paused": [step, OFF, step, ON],
    "paused and loaded": [step, OFF, step, reload, ON],
    "paused and damped": [DAMPED, step, OFF, step, ON],
    "started late": [DAMPED, OFF, step, ON],
    "damped late": [step, DAMPED],
    "damped before a first gradient": [step_without_a, DAMPED],
    "given a buffer": [DAMPED, put_buffer],
    "given a buffer late": [DAMPED, step_without_a, put_buffer],
    "given a buffer after a load": [DAMPED, reload, put_buffer],
    "without its buffer": [DAMPED, step, drop_buffer],
}


@pytest.mark.parametrize("extra", [{}, {"rounding": "stochastic"}, {"in_backward": True}], ids=str)
@pytest.mark.parametrize("script", SCRIPTS)
def test_sgds_buffer_goes_on_as_torchs_does(script, extra):
    def after(make, **extra):
        model = weights(SHAPES)
        groups = [{"params": [model["a"], model["b"]]}, {"params": [model["c"]]}]
        optimizer = make(groups, 0.1, momentum=0.9, **extra)
        for action in [*SCRIPTS[script], step]:
            action(model, optimizer)
        return dict(model)

    assert_close(after(fo.optim.SGD, backend="torch", **extra), after(torch.optim.SGD))


@pytest.mark.parametrize("bits", [32, 8])
def test_a_slot_that_one_group_no_longer_uses_stays(bits):
    model = weights({"a": (64, 64), "b": (64, 64)}, torch.float32)
    groups = [{"params": [p]} for p in model.values()]
    optimizer = fo.optim.Adam(groups, amsgrad=True, state_bits=bits, backend="torch")
    run(model, optimizer, [0])
    held = optimizer.state[model["a"]]["max_exp_avg_sq"].clone()
    optimizer.param_groups[0]["amsgrad"] = False
    run(model, optimizer, [1])
    optimizer.param_groups[0]["amsgrad"] = True
    run(model, optimizer, [2], without="a")
    assert torch.equal(optimizer.state[model["a"]]["max_exp_avg_sq"], held)


@EACH
def test_users_own_entries_are_kept_and_saved(front):
    optimizer = build(front, model := weights(SHAPES))
    run(model, optimizer, [0])
    optimizer.state["epoch"] = 3
    optimizer.state[model["b"]]["anchor"] = torch.ones(2, 2).double()
    run(model, optimizer, [1])
    loaded = build(front, twin := weights(SHAPES))
    loaded.load_state_dict(through_file(optimizer.state_dict()))
    run(twin, loaded, [2])
    for other, p in (loaded, twin["b"]), copy.deepcopy((optimizer, model["b"])):
        assert other.state["epoch"] == 3
        assert other.state[p]["anchor"].sum() == 4


def test_a_load_runs_a_subclasss_setstate():
    class Own(fo.optim.AdamW):
        def __setstate__(self, state):
            super().__setstate__(state)
            for group in self.param_groups:
                group.setdefault("layer", 7)

    model = weights(SHAPES)
    optimizer = Own(model.parameters())
    optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    assert optimizer.param_groups[0]["layer"] == 7


@EACH
@pytest.mark.parametrize(
    ("names", "change", "message"),
    [
        (("exp_avg", "mu"), lambda x: x.to("meta"), "meta device"),
        (("exp_avg", "mu"), lambda x: x.to_sparse(), "not a plain tensor"),
        (("step", "count"), lambda x: x * 0 - 1, "no count of steps"),
        (("step", "count"), lambda x: x * torch.nan, "no count of steps"),
    ],
)
def test_an_entry_that_cannot_be_stepped_on_is_refused(front, names, change, message):
    (model, optimizer), (twin, untouched) = pairs = [
        (x := weights(SHAPES), build(front, x)) for _ in range(2)
    ]
    for pair in pairs:
        run(*pair, [0])
    saved = copy.deepcopy(optimizer.state_dict())
    key = key_of(own := saved["state"][0], *names)
    own[key] = change(own[key])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    run(model, optimizer, [1]), run(twin, untouched, [1])
    assert_close(dict(model), dict(twin), rtol=0, atol=0)


@EACH
def test_moments_that_share_memory_in_a_checkpoint_part(front):
    def after(copy_of):
        run(model := weights(SHAPES), optimizer := build(front, model, backend="torch"), [0])
        saved = copy.deepcopy(optimizer.state_dict())
        own = saved["state"][0]
        own[key_of(own, "exp_avg", "mu")] = copy_of(own[key_of(own, "exp_avg_sq", "nu")])
        optimizer.load_state_dict(saved)
        run(model, optimizer, [1, 2])
        return dict(model)

    assert_close(after(lambda x: x), after(torch.clone))


@EACH
def test_deleting_an_optimizer_frees_its_state_at_once(front):
    run(model := weights(SHAPES), optimizer := build(front, model, backend="torch"), [0, 1])
    own = optimizer.state[model["a"]]
    moment = weakref.ref(own[key_of(own, "exp_avg", "mu")])
    gc.collect(), gc.disable()
    try:
        del optimizer, own
        assert moment() is None
    finally:
        gc.enable()


def offload(optimizer, p):
    optimizer.state[p].update({key: x.clone() for key, x in optimizer.state[p].items()})


REPLACEMENTS = {
    "offloaded": offload,
    "deleted": lambda optimizer, p: optimizer.state.pop(p),
    "cleared": lambda optimizer, p: optimizer.state.clear(),
    "assigned": lambda optimizer, p: setattr(optimizer, "state", collections.defaultdict(dict)),
    "loaded": lambda optimizer, p: reload(None, optimizer),
}


@EACH
@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_state_that_is_replaced_is_freed_at_once(front, how):
    def after(keeps):
        run(model := weights(SHAPES), optimizer := build(front, model, backend="torch"), [0, 1])
        key = key_of(optimizer.state[p := model["a"]], "exp_avg", "mu")
        run(model, optimizer, [2])
        moment = weakref.ref(vars(optimizer)["state"][p][key])
        kept = keeps and moment()
        REPLACEMENTS[how](optimizer, p)
        assert moment() is (kept if keeps else None)
        run(model, optimizer, [3, 4])
        return dict(model)

    gc.disable()
    try:
        assert_close(after(False), after(True), rtol=0, atol=0)
    finally:
        gc.enable()


@EACH
def test_reading_the_state_makes_no_new_view(front):
    run(model := weights(SHAPES), optimizer := build(front, model, backend="torch"), [0, 1])
    view, twin = optimizer._run.view, copy.deepcopy((model, optimizer))
    for step in (2, 3):
        assert optimizer.state[model["a"]]
        run(model, optimizer, [step]), run(*twin, [step])
    assert optimizer._run.view is view and not view._loose
    assert_close(dict(model), dict(twin[0]), rtol=0, atol=0)


def windowed(learning_rate, every=2):
    adam = fo.adam(learning_rate)
    return adam if every is None else fo.accumulate(adam, every)


@pytest.mark.parametrize("front", ["factory", "chain"])
@pytest.mark.parametrize("steps", [2, 3])
def test_a_window_resumes_where_more_parameters_train(front, steps):
    model = weights(SHAPES)
    model["a"].requires_grad_(False)
    run(model, optimizer := from_stage(front, model, windowed, 0.1), range(steps), without="c")
    twin = copy.deepcopy(model).requires_grad_()
    loaded = from_stage(front, twin, windowed, 0.1)
    loaded.load_state_dict(through_file(optimizer.state_dict()))
    for pair in (model.requires_grad_(), optimizer), (twin, loaded):
        run(*pair, [4], without="bc")
        run(*pair, range(5, 8))
    assert_close(dict(twin), dict(model), rtol=0, atol=0)


def test_unfreezing_within_a_window_loses_no_gradient():
    model, start = weights(SHAPES), weights(SHAPES)
    model["a"].requires_grad_(False)
    run(model, optimizer := from_stage("factory", model, windowed, 0.1), [0], without="c")
    run(model.requires_grad_(), optimizer, [1], without="bc")
    assert [not torch.equal(model[n], start[n]) for n in "abc"] == [True, True, False]


def test_a_group_that_is_added_cannot_put_a_window_behind_a_clip():
    model, clip = weights(SHAPES), fo.clip_by_global_norm(1.0)
    optimizer = fo.Optimizer([model["a"]], windowed, lr=0.1, every=None, before=clip)
    with pytest.raises(ValueError, match="before the chain's window"):
        optimizer.add_param_group({"params": [model["b"]], "every": 2})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("options", [{"state_bits": 8}, {"rounding": "stochastic"}], ids=str)
def test_draws_do_not_depend_on_when_other_parameters_joined(options):
    def made():
        model = weights(dict.fromkeys("abcdef", (64, 64)), torch.bfloat16)
        return model, fo.optim.AdamW(model.parameters(), backend="torch", **options)

    (model, optimizer), (twin, loaded) = made(), made()
    for idle in "abcde", "abcd", "abc", "ab":
        run(model, optimizer, [0], without=idle)
    twin.load_state_dict(model.state_dict())
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run(model, optimizer, [1], without="ab"), run(twin, loaded, [1], without="ab")
    run(model, optimizer, [2], without="ab"), run(twin, loaded, [2], without="ab")
    assert_close(dict(twin), dict(model), rtol=0, atol=0)


def test_schedule_frees_average_stays_when_its_momentum_changes():
    def average(b1):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = fo.Optimizer(model, fo.contrib.schedule_free_sgd, lr=0.1, fused=False)
        for step in range(6):
            model.weight.grad = torch.ones(1, 1)
            optimizer.param_groups[0].update({"b1": b1} if step == 3 else {})
            optimizer.step()
        optimizer.eval()
        return model.weight.item()

    assert average(0.5) == pytest.approx(average(0.9)) == pytest.approx(-0.35)


@EACH
def test_many_patterns_of_missing_gradients_on_an_accelerator(front):
    patterns = ["", "a", "b", "c", "ab", "bc", "ac", "a", ""]
    twin = weights(SHAPES)
    theirs = build("torch", twin)
    with Accelerator() as gpu:
        model = nn.ParameterDict(gpu.put({n: p.detach() for n, p in twin.items()}))
        optimizer = build(front, model, backend="torch")
        for number, without in enumerate(patterns):
            give(twin, number, without)
            for name, p in model.items():
                p.grad = gpu.put(twin[name].grad)
            optimizer.step(), theirs.step()
        assert_close(gpu.get(dict(model)), dict(twin))

import copy
import io
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import funcopt as fo
from tests.support.models import adamw, assert_same_weights, eager, loss_at, mlp, train

SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9, cycle_momentum=False),
}
CONSTANT_RATES = {
    "number": adamw,
    "tensor": lambda: adamw(torch.tensor(0.05, dtype=torch.float64)),
    "injected": lambda: fo.inject_hyperparams(fo.adamw)(learning_rate=0.05, weight_decay=0.01),
    "wrapped": lambda: fo.apply_if_finite(fo.MultiSteps(fo.accumulate(adamw(), 1), 1)),
}


def beside_torch(tx, schedule, fused=False):
    ours, theirs = mlp(), mlp()
    optimizer = fo.Optimizer(ours, tx, fused=fused)
    oracle = torch.optim.AdamW(theirs.parameters(), 0.05)
    for model, each in ((ours, optimizer), (theirs, oracle)):
        train(model, each, range(6), schedule(each))
    assert_same_weights(ours, theirs)
    assert float(optimizer.param_groups[0]["lr"]) == pytest.approx(oracle.param_groups[0]["lr"])
    return optimizer


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("build", CONSTANT_RATES.values(), ids=CONSTANT_RATES)
def test_schedulers_drive_a_constant_rate(build, schedule):
    beside_torch(build(), schedule)


def test_a_changing_rate_is_fused_and_traced_once():
    told = beside_torch(adamw(), SCHEDULERS["cosine"], fused=True).explain()
    assert "Traced 1 time" in told and "fell back" not in told


@pytest.mark.parametrize(
    "build",
    [
        fo.fromage,
        fo.adafactor,
        lambda rate: fo.contrib.prodigy(rate),
        lambda rate: fo.contrib.schedule_free(fo.sgd(rate), rate),
    ],
)
def test_a_rate_is_live_wherever_an_optimizer_uses_it(build):
    driven, fixed = mlp(), mlp()
    optimizer = eager(driven, build(0.5))
    optimizer.param_groups[0]["lr"] = 0.25
    train(driven, optimizer, range(3))
    train(fixed, twin := eager(fixed, build(fo.constant_schedule(0.25))), range(3))
    assert_same_weights(driven, fixed)
    assert_close(optimizer.chain_state, twin.chain_state)
    assert twin.param_groups[0]["lr"] == 0.25


def test_each_rate_stage_is_a_group():
    ours, theirs = mlp(), mlp()
    tx = fo.partition({True: adamw(0.1), False: adamw(0.02)}, fo.match("*.bias"))
    biases, weights = ([theirs[i].get_parameter(k) for i in (0, 2)] for k in ("bias", "weight"))
    oracle = torch.optim.AdamW([{"params": biases, "lr": 0.1}, {"params": weights}], 0.02)
    for model, each in ((ours, optimizer := eager(ours, tx)), (theirs, oracle)):
        train(model, each, range(4), lr_scheduler.LambdaLR(each, [lambda t: t, lambda t: 0.5**t]))
    assert optimizer.param_groups[0]["param_names"] == ["0.bias", "2.bias"]
    assert_same_weights(ours, theirs)


def test_a_scheduler_scales_each_update_once():
    params = {name: nn.Parameter(torch.zeros(())) for name in ("head", "body", "still")}
    boost = fo.masked(fo.scale_by_learning_rate(3.0, flip_sign=False), fo.match("head"))
    tx = fo.selective_transform(fo.chain(fo.sgd(1.0), boost), freeze_mask=fo.match("still"))
    optimizer = eager(params, tx)
    lr_scheduler.ConstantLR(optimizer, 0.5)
    sum(params.values()).backward()
    optimizer.step()
    assert [p.item() for p in params.values()] == [-1.5, -0.5, 0]


WARM_UP = fo.linear_schedule(0.0, 0.4, 4)


@pytest.mark.parametrize("factory", [fo.sgd, fo.inject_hyperparams(fo.sgd)])
@pytest.mark.parametrize("constant", [None, lambda step: 1.0])
def test_a_schedule_reports_its_rate(factory, constant):
    optimizer = eager(model := mlp(), factory(WARM_UP))
    scheduler = constant and lr_scheduler.LambdaLR(optimizer, constant)
    for step in range(3):
        train(model, optimizer, [step])
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * step)
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize(
    ("tx", "remedy"),
    [(fo.sgd(WARM_UP), "Give the chain a constant rate"), (fo.scale(-0.1), "scale_by_learning")],
)
def test_a_scheduler_that_cannot_drive_the_rate_is_an_error(schedule, tx, remedy):
    optimizer = eager(model := mlp(), tx)
    with pytest.raises(RuntimeError, match=remedy):
        train(model, optimizer, range(6), schedule(optimizer))


def test_reporting_a_rate_reads_nothing_from_the_device():
    optimizer = eager(model := mlp().to("meta"), fo.sgd(WARM_UP))
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    optimizer.step()
    optimizer.step()
    assert optimizer.param_groups[0]["lr"].is_meta


def test_a_closure_gives_its_loss_to_the_caller_and_to_the_chain():
    optimizer = eager({"w": (w := nn.Parameter(torch.tensor(2.0)))}, fo.polyak_sgd())

    def closure():
        (loss := w * w).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 4
    assert w == 1


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_line_search_takes_its_extras(fused):
    params = {"w": nn.Parameter(torch.tensor([3.0, -1.0], dtype=torch.float64))}
    optimizer = fo.Optimizer(params, fo.lbfgs(), fused=fused)

    def bowl(params):
        return (params["w"] - 1).square().sum()

    for _ in range(2):
        optimizer.zero_grad()
        (loss := bowl(params)).backward()
        optimizer.step(value=loss, grad={"w": params["w"].grad}, value_fn=bowl)
    assert params["w"].tolist() == pytest.approx([1, 1])


def test_arguments_in_the_wrong_place():
    with pytest.raises(TypeError, match=r"Optimizer\(model, tx\)"):
        fo.Optimizer(adamw(), mlp())
    with pytest.raises(TypeError, match=r"step\(count=n\)"):
        eager(mlp()).step(3)


def test_hooks_run():
    optimizer, calls = eager(model := mlp()), []
    kinds = [
        f"{what}_{when}"
        for what in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    ]
    for kind in kinds:
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"note": 1})
    train(model, optimizer, [0])
    optimizer.load_state_dict(saved := optimizer.state_dict())
    assert (calls, saved["note"]) == (kinds, 1)


def test_grad_scaler_unscales_and_skips():
    ours, theirs = mlp(torch.float32), mlp(torch.float32)
    oracle = torch.optim.AdamW(theirs.parameters(), 0.05)
    for model, optimizer in ((ours, fo.Optimizer(ours, adamw())), (theirs, oracle)):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_at(model, step) * (math.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
    assert_same_weights(ours, theirs, 1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_none_is_not_zero(fused):
    params = {name: nn.Parameter(torch.ones(2)) for name in ("one", "none", "zero")}
    params["one"].grad, params["zero"].grad = torch.ones(2), torch.zeros(2)
    fo.Optimizer(params, fo.adamw(0.1, weight_decay=0.1), fused=fused).step()
    assert [p[0].item() for p in params.values()] == pytest.approx([0.89, 1, 0.99])


def windowed():
    return fo.accumulate(fo.chain(adamw(), fo.compensate_rounding()), 2)


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_run_resumes_in_the_middle_of_a_window(dtype):
    optimizer = eager(model := mlp(dtype), windowed())
    train(model, optimizer, range(3))
    optimizer.param_groups[0]["lr"] = 0.01
    saved, resumed = copy.deepcopy((optimizer.state_dict(), model))
    train(model, optimizer, range(3, 6))
    other = eager(dict(reversed(list(resumed.named_parameters()))), windowed())
    other.load_state_dict(through_a_file(saved))
    train(resumed, other, range(3, 6))
    assert_same_weights(model, resumed, 0)
    assert_close(other.chain_state, optimizer.chain_state, rtol=0, atol=0)


def test_a_state_dict_holds_the_state_itself_and_loading_copies_it():
    train(model := mlp(), optimizer := eager(model), range(2))
    saved = optimizer.state_dict()
    (other := eager(twin := mlp())).load_state_dict(saved)
    for own, p, q in zip(saved["state"].values(), model.parameters(), twin.parameters()):
        assert own.keys() == optimizer.state[p].keys()
        for key, x in own.items():
            assert x is optimizer.state[p][key]
            assert x.data_ptr() != other.state[q][key].data_ptr()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("build", "fused"), [(adamw, True), (windowed, False)])
def test_a_distributed_checkpoint_loads_in_place(build, fused, tmp_path):
    train(model := mlp(), optimizer := fo.Optimizer(model, build(), fused=fused), range(3))
    dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    other = fo.Optimizer(twin := copy.deepcopy(model), build(), fused=fused)
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    train(model, optimizer, range(3, 6))
    train(twin, other, range(3, 6))
    assert_same_weights(model, twin, 0)


def test_loading_in_place_keeps_the_groups_rate_and_this_runs_ranks():
    tx = fo.accumulate(CONSTANT_RATES["injected"](), 2)
    train(model := mlp(), optimizer := eager(model, tx), range(2))
    for key, x in optimizer.state_dict()["state"][0].items():
        if key.endswith(("ranks/size", "hyperparams/learning_rate")):
            x.fill_(2)
    train(model, optimizer, [2])
    assert optimizer.chain_state.ranks.tolist() == [0, 1, 1]
    assert fo.tree.get(optimizer.chain_state, "learning_rate") == 0.05


def test_parameters_of_other_names_load_by_position():
    train(model := mlp(), optimizer := eager(model), range(2))
    (other := eager(mlp().parameters())).load_state_dict(optimizer.state_dict())
    assert_close(fo.tree.get(other.chain_state, "mu")["2"], optimizer.chain_state[0].mu["2.weight"])


def test_a_state_dict_that_does_not_fit_changes_nothing():
    train(model := mlp(), optimizer := eager(model), range(2))
    before = copy.deepcopy(optimizer.state_dict())
    wider = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    for saved, words in [
        (torch.optim.AdamW(model.parameters()).state_dict(), "from_torch_optim"),
        (fo.state_dict(optimizer.chain_state), "optimizer.chain_state = "),
        (eager(model, fo.sgd(1.0, 0.9)).state_dict(), "lacks.*scale_by_adam"),
        (eager(wider).state_dict(), "has shape"),
        (eager(model[0]).state_dict(), r"groups of \[2\] parameters"),
    ]:
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(saved)
        assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
        assert optimizer.param_groups[0]["lr"] == 0.05
    with pytest.raises(TypeError, match="torch.load"):
        optimizer.load_state_dict("optimizer.pt")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike(clone):
    train(model := mlp(), optimizer := eager(model, windowed()), range(3))
    twin, other = clone((model, optimizer))
    train(model, optimizer, range(3, 6))
    train(twin, other, range(3, 6))
    assert_same_weights(model, twin, 0)


@pytest.mark.parametrize("fused", [False, True])
def test_the_state_follows_a_cast(fused):
    ours, theirs = mlp(torch.float32), mlp()
    train(ours, optimizer := fo.Optimizer(ours, adamw(), fused=fused), range(2))
    train(ours.double(), optimizer, range(2, 4))
    train(theirs, eager(theirs), range(4))
    assert_same_weights(ours, theirs, 1e-6)
    assert optimizer.chain_state[0].nu["0.bias"].dtype == torch.float64


def test_a_cast_to_bfloat16_gains_a_carry_and_keeps_the_window():
    train(model := mlp(torch.float32), optimizer := eager(model, windowed()), range(3))
    sums = fo.tree.get(optimizer.chain_state, "acc_grads")
    model.bfloat16()
    assert_close(fo.tree.get(optimizer.chain_state, "acc_grads"), sums)
    train(model, optimizer, [3])
    assert fo.tree.get(optimizer.chain_state, "carry")["0.weight"].any()


def test_the_state_follows_parameters_that_a_trainer_swaps_in():
    optimizer, ours, theirs = eager(mlp().to("meta")), mlp(), mlp()
    optimizer.param_groups[0]["params"] = list(ours.parameters())
    train(ours, optimizer, range(2))
    train(theirs, eager(theirs), range(2))
    assert_same_weights(ours, theirs)
    assert set(optimizer.state) == set(ours.parameters())


def test_a_frozen_parameter_gets_state_when_it_is_unfrozen():
    model = mlp()
    model[0].requires_grad_(False)
    tx = fo.adamw(0.05, mask=lambda params: {k: p.ndim > 1 for k, p in params.items()})
    optimizer = fo.Optimizer(model, tx)
    train(model, optimizer, range(2))
    assert set(optimizer.state) == set(model[2].parameters())
    assert "fell back" not in optimizer.explain()
    assert_same_weights(model[0], mlp()[0], 0)
    early, mu = copy.deepcopy((optimizer.state_dict(), optimizer.chain_state[0].mu["2.bias"]))
    model[0].requires_grad_(True)
    assert_close(optimizer.chain_state[0].mu["2.bias"], mu)
    train(model, optimizer, [2])
    assert not torch.equal(model[0].weight, mlp()[0].weight)

    late, still_frozen = optimizer.state_dict(), mlp()
    still_frozen[0].requires_grad_(False)
    (other := eager(still_frozen, tx)).load_state_dict(late)
    assert_close(other.chain_state, optimizer.chain_state)
    optimizer.load_state_dict(early)
    assert not optimizer.chain_state[0].mu["0.weight"].any()
    assert optimizer.chain_state[0].count == 2


def test_edits_of_the_state_take_effect():
    train(model := mlp(), optimizer := eager(model), range(2))
    optimizer.state[model[2].bias]["scale_by_adam.0/mu/*"] = torch.ones(2)
    assert_close(optimizer.chain_state[0].mu["2.bias"], torch.ones(2, dtype=torch.float64))
    assert optimizer.chain_state[0].count == 2
    optimizer.state.clear()
    assert_close(optimizer.chain_state, eager(model).chain_state)


def test_an_injected_rate_set_in_the_state_reaches_the_group():
    optimizer = eager(model := mlp(), CONSTANT_RATES["injected"]())
    optimizer.chain_state = fo.tree.set(optimizer.chain_state, learning_rate=0.0)
    train(model, optimizer, [0])
    assert optimizer.param_groups[0]["lr"] == 0
    assert_same_weights(model, mlp(), 0)


def test_a_compiled_loop_may_call_step():
    ours, theirs = mlp(), mlp()
    optimizer = eager(ours)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(ours, optimizer, range(3))
    train(theirs, eager(theirs), range(3))
    assert_same_weights(ours, theirs, 0)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (lambda m: [{"params": m.parameters()}], "partition"),
        (lambda m: iter(()), "is empty"),
        (lambda m: m[0].weight, "is a Parameter"),
        (lambda m: {"a": m[0].weight, "b": m[0].weight}, "share memory"),
        (lambda m: [*m[0].named_parameters(), *m[2].named_parameters()], "given twice"),
        (lambda m: {"a": {"b": m[0].weight}}, "no tensor"),
        (lambda m: nn.LazyLinear(2), "lazy module"),
    ],
)
def test_bad_parameters(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        eager(given(mlp()))


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [("lr", "1e-3", "text"), ("lr", -1.0, "at least 0"), ("alpha", 0.1, "'alpha'")],
)
def test_bad_groups_change_nothing(key, value, words):
    optimizer = eager(model := mlp())
    optimizer.param_groups[0][key] = value
    with pytest.raises((TypeError, ValueError), match=words):
        train(model, optimizer, [0])
    assert_same_weights(model, mlp(), 0)
    with pytest.raises(TypeError, match="takes its groups from the chain"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})


@pytest.mark.parametrize("fused", [False, True])
def test_a_users_stage_may_keep_the_parameters_and_a_constant(fused):
    start = torch.zeros(1)

    def update(updates, state, params):
        return {"w": state["last"] - params["w"] - 1}, {"last": params["w"].detach()}

    tx = fo.GradientTransformation(lambda params: {"last": start}, update)
    optimizer = fo.Optimizer({"w": (w := nn.Parameter(torch.zeros(1)))}, tx, fused=fused)
    w.grad, seen = torch.ones(1), []
    for _ in range(4):
        optimizer.step()
        seen.append(w.item())
    assert (seen, start) == ([-1, -1, -2, -2], 0)

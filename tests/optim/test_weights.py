"""The model's weights are the truth: loads, edits, buffers, and other models."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.models import assert_same_weights, mlp, train
from tests.support.optimizers import reloaded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
same = functools.partial(assert_close, rtol=0, atol=0)


def averaged(lr, decay=0.75):
    return fo.chain(fo.sgd(lr), fo.average_weights(decay))


TWO_SETS = {
    "schedule_free": lambda lr: fo.contrib.schedule_free_adamw(lr),
    "lookahead": lambda lr: fo.lookahead(fo.sgd(lr), 2, 0.5),
    "average": averaged,
}
COPIERS = TWO_SETS | {
    "cocob": lambda lr: fo.contrib.cocob(lr),
    "dog": lambda lr: fo.contrib.dog(lr),
    "madgrad": lambda lr: fo.contrib.madgrad(lr),
    "mechanic": lambda lr: fo.contrib.mechanize(fo.sgd(lr)),
    "flat": lambda lr: fo.flatten(averaged(lr)),
}
two_sets = pytest.mark.parametrize("make", TWO_SETS.values(), ids=TWO_SETS)


def built(model, make, form="chain", **options):
    if form == "chain":
        return fo.Optimizer(model, make(0.05), **{"fused": False} | options)
    return fo.Optimizer(model, make, lr=0.05, **{"fused": False} | options)


def weights(model):
    return copy.deepcopy(model.state_dict())


def pretrained(model):
    return {name: x + 5 for name, x in model.state_dict().items()}


def evaluated(model, optimizer):
    optimizer.eval()
    found = weights(model)
    optimizer.train()
    return found


def fill(model, values):
    """As DDP's broadcast does, which no hook or version shows."""
    for name, x in model.state_dict(keep_vars=True).items():
        x.data.copy_(values[name])


@pytest.mark.parametrize("name", COPIERS)
@pytest.mark.parametrize("how", ["load", "fill", "after eval", "after Accelerate's round trip"])
def test_weights_that_come_after_the_optimizer_are_its_start(name, how):
    model, twin, form = mlp(), mlp(), "factory" if how == "fill" and name != "flat" else "chain"
    optimizer = built(model.parameters() if how == "after eval" else model, COPIERS[name], form)
    if how == "after eval":
        evaluated(model, optimizer)
    elif how.startswith("after"):
        optimizer.load_state_dict(optimizer.state_dict())
    twin.load_state_dict(values := pretrained(twin))
    fill(model, values) if how == "fill" else model.load_state_dict(values)
    same(evaluated(model, optimizer), values)
    train(model, optimizer, range(3))
    train(twin, other := built(twin, COPIERS[name], form), range(3))
    same(evaluated(model, optimizer), evaluated(twin, other))


def one_weight(wrap=lambda model: model):
    model = nn.ParameterDict({"w": torch.zeros(1)})
    optimizer = fo.Optimizer(wrap(model), fo.contrib.schedule_free_sgd(1.0))

    def steps(count):
        for _ in range(count):
            model["w"].grad = torch.ones(1)
            optimizer.step()

    steps(2)
    best = evaluated(model, optimizer)
    steps(6)
    model.load_state_dict(best)
    return model, optimizer


def test_the_best_weights_are_loaded_at_the_end():
    model, optimizer = one_weight()
    optimizer.eval()
    assert model["w"].item() == pytest.approx(-1.5)


def test_with_bare_parameters_that_is_refused():
    model, optimizer = one_weight(nn.Module.parameters)
    with pytest.raises(RuntimeError, match="Pass the model"):
        optimizer.eval()
    assert model["w"].item() == pytest.approx(-1.5)


LOADS = {
    "whole": lambda model, x: model.load_state_dict(x),
    "assigned": lambda model, x: model.load_state_dict(copy.deepcopy(x), assign=True),
    "distributed": lambda model, x: distributed.set_model_state_dict(model, dict(x)),
    "a submodule": lambda model, x: model[2].load_state_dict(
        {key: x[f"2.{key}"] for key in ("weight", "bias")}
    ),
    "in part": lambda model, x: model.load_state_dict({"2.bias": x["2.bias"]}, strict=False),
}


@two_sets
@pytest.mark.parametrize("how", LOADS)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_later_load_is_both_sets(make, how, mode):
    train(model := mlp(), optimizer := built(model, make), range(3))
    before, values = (weights(model), evaluated(model, optimizer)), pretrained(model)
    getattr(optimizer, mode)()
    LOADS[how](model, values)
    prefix = {"a submodule": "2.", "in part": "2.bias"}.get(how, "")
    loaded = {name: x for name, x in values.items() if name.startswith(prefix)}
    optimizer.train()
    same(weights(model), before[0] | loaded)
    same(evaluated(model, optimizer), before[1] | loaded)


@pytest.mark.parametrize("name", COPIERS)
def test_a_later_load_is_not_moved_by_what_came_before(name):
    train(model := mlp(), optimizer := built(model, COPIERS[name]), range(12))
    model.load_state_dict(values := pretrained(model))
    for _ in range(3):
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        optimizer.step()
    assert_close(evaluated(model, optimizer), values, rtol=0, atol=1e-12)


@two_sets
def test_with_bare_parameters_train_keeps_what_eval_mode_loaded(make):
    train(model := mlp(), optimizer := built(model.parameters(), make), range(3))
    optimizer.eval()
    model.load_state_dict(values := pretrained(model))
    optimizer.train()
    same((weights(model), evaluated(model, optimizer)), (values, values))


def test_a_load_that_fails_is_none():
    train(model := mlp(), optimizer := built(model, averaged), range(3))
    before = evaluated(model, optimizer)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict({"2.bias": torch.zeros(7)}, strict=False)
    same(evaluated(model, optimizer), before)


@pytest.mark.parametrize("bare", [False, True])
def test_a_clamp_at_each_step_is_an_edit(bare):
    model = mlp()
    optimizer = built(model.named_parameters() if bare else model, averaged)
    wanted = weights(model)
    for step in range(3):
        train(model, optimizer, [step])
        wanted = {name: x.lerp(model.state_dict()[name], 0.25) for name, x in wanted.items()}
        with torch.no_grad():
            for p in (model[0] if bare else model).parameters():
                p.clamp_(-0.1, 0.1)
    assert_close(evaluated(model, optimizer), wanted)


def with_statistics(dtype=torch.float64):
    model = nn.Sequential(mlp().append(nn.Tanh()), nn.BatchNorm1d(2)).to(dtype)
    model.register_buffer("mask", torch.full((4,), -torch.inf, dtype=dtype))
    return model


def outcome(model, optimizer):
    optimizer.train()
    train(model, optimizer, range(3, 5))
    return weights(model), evaluated(model, optimizer)


@two_sets
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("way", ["model first", "model last", "in place", "pickle", "deepcopy"])
def test_a_resume_is_no_later_load(make, mode, way, tmp_path):
    pairs = [(model, built(model, make)) for model in (with_statistics(), with_statistics())]
    (model, optimizer), (other, resumed) = pairs
    train(model, optimizer, range(3))
    train(other, resumed, [9])
    getattr(optimizer, mode)()
    if way == "in place":
        dcp.save(dict(zip("mo", distributed.get_state_dict(*pairs[0]))), checkpoint_id=tmp_path)
        saved = dict(zip("mo", distributed.get_state_dict(*pairs[1])))
        dcp.load(saved, checkpoint_id=tmp_path)
        distributed.set_model_state_dict(other, saved["m"])
        distributed.set_optimizer_state_dict(other, resumed, saved["o"])
    elif way.startswith("model"):
        loads = [(other, model.state_dict()), (resumed, reloaded(optimizer))]
        for owner, saved in loads if way == "model first" else loads[::-1]:
            owner.load_state_dict(saved)
    else:
        copied = copy.deepcopy if way == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))
        resumed, other = copied((optimizer, model))
    # `dcp.load` does not ask for schedule-free's training weights, which are then worked out.
    rounding = 1e-10 * ((way, mode, make) == ("in place", "eval", TWO_SETS["schedule_free"]))
    assert_close(outcome(other, resumed), outcome(model, optimizer), rtol=0, atol=rounding)
    other.load_state_dict(values := pretrained(other))
    same(evaluated(other, resumed), values)


def test_the_hook_holds_nothing_and_goes_with_the_optimizer():
    model = with_statistics()
    plain = pickle.dumps(model)
    train(model, optimizer := built(model, averaged), range(2))
    model.zero_grad()
    saved, before = pickle.dumps(model), evaluated(model, optimizer)
    assert b"_weights" not in saved and len(saved) < len(plain) + 500
    for other in (pickle.loads(saved), copy.deepcopy(model)):
        other.load_state_dict(pretrained(other))
    same(evaluated(model, optimizer), before)
    alive = weakref.ref(optimizer), weakref.ref(optimizer.state[model[1].bias].popitem()[1])
    del optimizer
    gc.collect()
    assert [x() for x in alive] == [None, None]
    assert b"funcopt" not in pickle.dumps(model)


def test_an_optimizer_pickles_though_its_model_does_not():
    model = with_statistics()
    model.register_forward_hook(lambda *_: None)
    model[1].register_load_state_dict_pre_hook(lambda *_: None)
    train(model, optimizer := built(model, averaged), range(2))
    copied = pickle.loads(pickle.dumps(optimizer))
    same(fo.averaged_params(copied.chain_state), fo.averaged_params(optimizer.chain_state))


AVERAGES = {
    "chain": lambda model: built(model, averaged),
    "fused factory": lambda model: built(model, averaged, "factory", fused=True, backend="torch"),
    "in_backward": lambda model: built(model, averaged, in_backward=True),
    "injected": lambda model: built(model, fo.inject_hyperparams(averaged)),
    "flat": lambda model: built(model, COPIERS["flat"]),
}


@pytest.mark.parametrize("form", AVERAGES)
def test_float_buffers_are_averaged_as_torch_does(form):
    optimizer = AVERAGES[form](model := with_statistics())
    oracle = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75), use_buffers=True)
    oracle.update_parameters(model)
    for step in range(4):
        train(model, optimizer, [step])
        oracle.update_parameters(model)
    training = weights(model)
    own = {name: training[name] for name in ("mask", "1.num_batches_tracked")}
    assert_close(evaluated(model, optimizer), oracle.module.state_dict() | own)
    same(weights(model), training)


def test_buffers_follow_a_live_decay_and_only_steps_that_are_taken():
    def make(lr, decay=0.5):
        return fo.accumulate(averaged(lr, decay), 2)

    optimizer = built(model := with_statistics(), make, "factory")
    wanted = model[1].running_var.clone()
    for step, decay in enumerate((0.5, 0.5, 0.9, 0.9, 0.1)):
        optimizer.param_groups[0]["decay"] = decay
        train(model, optimizer, [step])
        wanted = wanted.lerp(model[1].running_var, (1 - decay) * (step % 2))
        assert_close(evaluated(model, optimizer)["1.running_var"], wanted)


def test_buffers_that_were_filled_before_the_first_step_start_their_averages():
    optimizer = built(model := with_statistics(), averaged)
    with torch.no_grad():
        for x in model.state_dict().values():
            x.fill_(5)
    train(model, optimizer, [0])
    same(evaluated(model, optimizer)["1.running_mean"], model[1].running_mean)


def test_a_model_that_is_loaded_from_the_meta_device():
    with torch.device("meta"):
        model = with_statistics()
    optimizer, other = built(model, averaged), built(twin := with_statistics(), averaged)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device="cpu").load_state_dict(twin.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    same(outcome(model, optimizer), outcome(twin, other))


def test_large_constants_cost_nothing_and_large_statistics_are_averaged():
    model = mlp()
    for name in ("table", "codebook"):
        model.register_buffer(name, torch.zeros(2**16))
    model.register_buffer("cache", torch.zeros(3), persistent=False)
    optimizer = built(model, averaged)
    train(model, optimizer, range(2))
    model.load_state_dict(model.float().state_dict())
    train(model, optimizer, range(2))
    assert not optimizer._run.weights.buffers.averages
    for step in range(2):
        model.codebook.add_(1)
        train(model, optimizer, [step])
    assert list(optimizer._run.weights.buffers.averages) == ["codebook"]
    assert evaluated(model, optimizer)["codebook"].unique().tolist() == [1.25]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_16_bit_buffers_resume_exactly(mode):
    model, other = with_statistics(torch.bfloat16), with_statistics(torch.bfloat16)
    train(model, optimizer := built(model, averaged), range(3))
    getattr(optimizer, mode)()
    (resumed := built(other, averaged)).load_state_dict(reloaded(optimizer))
    other.load_state_dict(model.state_dict())
    same(outcome(other, resumed), outcome(model, optimizer))


@pytest.mark.parametrize("model_first", [False, True])
def test_a_checkpoint_with_no_averaged_buffers_starts_them_at_the_models(model_first):
    model, other = with_statistics(), with_statistics()
    train(model, optimizer := built(model.named_parameters(), averaged), range(3))
    loads = [(other, model.state_dict()), (resumed := built(other, averaged), reloaded(optimizer))]
    for owner, saved in loads if model_first else loads[::-1]:
        owner.load_state_dict(saved)
    train(other, resumed, [3])
    wanted = model[1].running_mean.lerp(other[1].running_mean, 0.25)
    assert_close(evaluated(other, resumed)["1.running_mean"], wanted)


@two_sets
def test_eval_reaches_into_flatten(make):
    model, twin = mlp(), mlp()
    for x in (model, twin):
        x[0].bias.requires_grad_(False)
    train(model, optimizer := built(model, lambda lr: fo.flatten(make(lr))), range(3))
    train(twin, other := built(twin, make), range(3))
    training = weights(model)
    optimizer.eval(), other.eval()
    assert_same_weights(model, twin)
    if make is averaged:
        trained = [p for _, p in sorted(model.named_parameters()) if p.requires_grad]
        same(fo.averaged_params(optimizer.chain_state), torch.cat([p.flatten() for p in trained]))
    optimizer.train()
    same(weights(model), training)


def test_a_weight_that_is_frozen_is_averaged_to_where_it_stands():
    model = nn.ParameterDict({"w": torch.zeros(1), "other": torch.zeros(1)})
    optimizer = fo.Optimizer(model, averaged(1.0, 0.9))
    for _ in range(201):
        optimizer.zero_grad()
        (model["w"] + model["other"]).backward()
        optimizer.step()
        model["w"].requires_grad_(False)
    assert evaluated(model, optimizer)["w"].item() == pytest.approx(-1)


def opaque_sam():
    return fo.contrib.sam(fo.sgd(0.1), fo.sgd(0.05), opaque_mode=True)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("way", ["sam", "grad_fn", "search"])
def test_a_second_pass_leaves_the_buffers(way, fused):
    model, passes = nn.BatchNorm1d(1), []
    options = {"backend": "torch"} if fused else {"fused": False}
    optimizer = fo.Optimizer(model, fo.lbfgs() if way == "search" else opaque_sam(), **options)

    def closure():
        optimizer.zero_grad()
        passes.append(loss := (model(torch.tensor([[0.0], [2.0]])) - 1).square().sum())
        loss.backward()
        return loss

    def grad_fn(params, _):
        params = {name: x.detach().requires_grad_() for name, x in params.items()}
        passes.append(torch.func.functional_call(model, params, torch.tensor([[0.0], [2.0]])))
        return dict(zip(params, torch.autograd.grad(passes[-1].sum(), list(params.values()))))

    if way == "grad_fn":
        closure()
        optimizer.step(grad_fn=grad_fn)
    else:
        optimizer.step(closure)
    assert len(passes) > 1
    assert (model.running_mean.item(), model.num_batches_tracked) == (pytest.approx(0.1), 1)


@ranks.on(2)
def test_ddp_broadcasts_after_the_optimizer_is_built():
    model, twin = mlp(), mlp()
    if torch.distributed.get_rank():
        fill(model, pretrained(model))
    optimizer, other = (built(x, TWO_SETS["schedule_free"]) for x in (model, twin))
    train(nn.parallel.DistributedDataParallel(model), optimizer, range(3))
    train(twin, other, range(3))
    assert_close(evaluated(model, optimizer), evaluated(twin, other))


@pytest.mark.slow
def test_the_trainer_loads_the_best_model_at_the_end(tmp_path):
    from safetensors.torch import load_file
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    model, every = Model(1, 1), {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    arguments = TrainingArguments(
        tmp_path, max_steps=6, load_best_model_at_end=True, report_to="none", use_cpu=True, **every
    )
    rows, others = ([{"x": torch.ones(1), "labels": torch.tensor([y])}] for y in (9.0, -9.0))
    optimizer = built(model, TWO_SETS["schedule_free"])
    trainer = Trainer(model, arguments, None, rows, others, optimizers=(optimizer, None))
    trainer.train()
    best = load_file(tmp_path / "checkpoint-2" / "model.safetensors")
    same(evaluated(model, optimizer), best)
    same(weights(model), best)


@ranks.on(2)
def test_under_fsdp2_a_load_is_seen_and_only_our_modules_are_resharded():
    model, teacher = (fully_shard(mlp(), mesh=ranks.mesh()) for _ in range(2))
    train(model, optimizer := built(model, averaged), range(2))
    values = pretrained(model)
    model.unshard(), teacher.unshard()
    optimizer.eval()
    assert [hasattr(x[0].weight, "placements") for x in (model, teacher)] == [True, False]
    model.unshard()
    distributed.set_model_state_dict(model, dict(values))
    optimizer.train()
    same((weights(model), evaluated(model, optimizer)), (values, values))


def test_groups_with_the_model_beside_them_see_its_loads():
    model = torch.nn.Linear(1, 1)
    groups = [{"params": [p]} for p in model.parameters()]
    optimizer = fo.Optimizer(groups, fo.contrib.schedule_free_sgd, model=model, fused=False)
    for _ in range(3):
        model(torch.ones(1)).backward()
        optimizer.step()
    model.load_state_dict({name: torch.full_like(x, 5) for name, x in model.state_dict().items()})
    optimizer.eval()
    assert [p.item() for p in model.parameters()] == [5, 5]

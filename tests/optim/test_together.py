"""Own counts, live settings and loads, where they meet other features."""

import copy
import json
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import funcopt as fo
from funcopt.optim import _filling
from tests.support import ranks
from tests.support.models import assert_same_weights, mlp, train

PATHS = pytest.mark.parametrize("how", [{"fused": False}, {"backend": "torch"}], ids=str)


def late_step(tx, steps=6, **how):
    """The first step of a leaf that starts after these."""
    params = {name: nn.Parameter(torch.zeros(())) for name in "ab"}
    optimizer = fo.Optimizer(params, tx, **how)
    for step in range(steps + 1):
        params["a" if step < steps else "b"].grad = torch.ones(())
        optimizer.step()
    return params["b"].item()


@PATHS
def test_a_rule_within_a_plain_stage_has_own_counts(how):
    adam = fo.adam(1.0)
    plain = fo.GradientTransformation(lambda p: adam.init(p), lambda *args: adam.update(*args))
    assert late_step(plain, **how) == pytest.approx(-1)


@dataclass(frozen=True)
class Warmed(fo.Rule):
    gain: object
    State = fo.EmaState

    def shared(self, count):
        return self.gain(count) * 100 + count

    def update_leaf(self, grad, param, shared, ema):
        return grad * shared, ema


@PATHS
def test_a_rules_own_function_of_the_count_follows_the_run(how):
    assert late_step(Warmed(lambda count: count), **how) == 701


def test_a_private_checkpoint_does_not_tell_which_gradients_were_none():
    params = {name: nn.Parameter(torch.zeros(2)) for name in "ab"}
    inner = fo.chain(fo.privacy.add_noise(1.0, 1.0, 4.0), fo.adam(0.1))
    optimizer = fo.Optimizer(params, fo.accumulate(inner, 2, loss="sum"), fused=False)
    params["a"].grad = torch.zeros(2)
    for _ in range(4):
        optimizer.step()
    notes = optimizer.state_dict()["param_groups"][0]["funcopt_format_version"]
    assert "added" not in json.loads(notes)


@pytest.mark.slow
@ranks.on(2)
def test_own_counts_reach_whole_leaves_on_shards():
    def run(shard):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(5, 5).double() for _ in range(2)])
        for layer in layers if shard else ():
            fully_shard(layer, mesh=ranks.mesh())
        optimizer = fo.Optimizer(layers, fo.contrib.shampoo(0.01), fused=False)
        for step in range(3):
            for layer in layers[: 1 + (step > 0)]:
                layer(torch.randn(8, 5).double()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [p.full_tensor() if shard else p for p in layers.parameters()]

    assert_close(run(True), run(False))


@pytest.mark.parametrize(
    "make", [fo.contrib.soap, fo.contrib.prodigy, fo.contrib.schedule_free_adamw]
)
def test_a_setting_that_would_act_in_part_is_refused(make):
    optimizer = fo.Optimizer(model := mlp(), make(0.01), fused=False)
    assert "betas" not in optimizer.defaults
    optimizer.param_groups[0]["betas"] = (0.5, 0.7)
    with pytest.raises(ValueError, match="'betas', but the chain has no one rule"):
        train(model, optimizer, [0])
    assert_same_weights(model, mlp(), 0)


def test_what_a_rule_works_out_from_a_setting_follows_it():
    optimizer = fo.Optimizer(model := mlp(), fo.adan(0.01), fused=False)
    optimizer.param_groups[0]["betas"] = (0.5, 0.7)
    train(model, optimizer, range(3))
    train(twin := mlp(), fo.Optimizer(twin, fo.adan(0.01, 0.5, 0.7), fused=False), range(3))
    assert_same_weights(model, twin)
    optimizer.param_groups[0]["betas"] = 0.5
    with pytest.raises(ValueError, match="two numbers"):
        optimizer.step()


def test_in_backward_refuses_a_late_decay_of_a_finished_chain():
    optimizer = fo.Optimizer(model := nn.Linear(1, 1), fo.adamw(0.1), in_backward=True, fused=False)
    model(torch.ones(1)).backward()
    optimizer.param_groups[0]["weight_decay"] = 0.5
    with pytest.raises(RuntimeError, match="'weight_decay'. was changed"):
        optimizer.step()


def stepped(params, **options):
    optimizer = fo.Optimizer(params, fo.contrib.schedule_free_sgd, lr=0.01, fused=False, **options)
    for _ in range(3):
        for p in optimizer.param_groups[0]["params"]:
            p.grad = torch.ones_like(p)
        optimizer.step()
    return optimizer


def test_a_change_of_mode_ends_a_resume():
    optimizer = stepped(model := nn.Linear(1, 1, bias=False))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.eval(), optimizer.train()
    model.load_state_dict({"weight": torch.full((1, 1), 5.0)})
    optimizer.eval()
    assert model.weight.item() == 5


def test_a_parameter_outside_the_model_is_bare():
    body, head = nn.Linear(1, 1), nn.Linear(1, 1, bias=False)
    optimizer = stepped([*body.parameters(), head.weight], model=body)
    head.load_state_dict({"weight": torch.full((1, 1), 5.0)})
    with pytest.raises(RuntimeError, match="Pass the model"):
        optimizer.eval()


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("tx", [None, fo.adamw, fo.contrib.schedule_free_adamw(0.01)])
def test_a_large_state_that_is_made_lazily_is_the_same(tx, bits, monkeypatch):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Flatten(), nn.Linear(32, 128))
        model.to(memory_format=torch.channels_last)[0].requires_grad_(False)
        options = {"state_bits": bits, "backend": "torch"} | ({"lr": 0.01} if callable(tx) else {})
        optimizer = (
            fo.Optimizer(model, tx, **options)
            if tx
            else fo.optim.AdamW(model.parameters(), **options)
        )
        for _ in range(2):
            model(torch.randn(2, 16, 3, 3)).square().sum().backward()
            optimizer.step()
            model.requires_grad_(True)
        return model.state_dict(), optimizer.state_dict()["state"]

    expected = run()
    monkeypatch.setattr(_filling, "LAZY_FROM", 0)
    assert_close(run(), expected, rtol=0, atol=0, check_stride=True)

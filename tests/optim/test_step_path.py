"""The short cuts of a steady step hide nothing."""

import copy

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import funcopt as fo

FRONT_ENDS = {
    "class": lambda model: fo.optim.AdamW(model.parameters()),
    "factory": lambda model: fo.Optimizer(model, fo.adamw, lr=1e-3),
    "chain": lambda model: fo.Optimizer(model, fo.adamw(1e-3)),
}


@pytest.fixture(params=FRONT_ENDS)
def steady(request):
    model = torch.nn.Linear(3, 3)
    optimizer = FRONT_ENDS[request.param](model)
    model(torch.ones(3)).sum().backward()
    for _ in range(3):
        optimizer.step()
    return model, optimizer


def test_each_kind_of_hook_is_called_for_as_long_as_it_is_there(steady):
    _, optimizer = steady
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in (*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        seen = []
        with register(lambda *args, seen=seen: seen.append(args[0])):
            optimizer.step()
        optimizer.step()
        assert seen == [optimizer]


def test_the_profiler_sees_a_step(steady):
    _, optimizer = steady
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    names = [event.name for event in profile.function_events]
    assert names.count(f"Optimizer.step#{type(optimizer).__name__}.step") == 1


@pytest.mark.parametrize("also", ["nothing", "a clip", "a gap", "the end of a gap"])
def test_a_cast_is_noticed(steady, also):
    model, optimizer = steady
    if also == "the end of a gap":
        model.bias.grad = None
        optimizer.step()
    model.bias.grad = None if also == "a gap" else torch.ones(3)
    if also == "a clip":
        optimizer.max_grad_norm = 1.0
    for dtype in (torch.float64, torch.float32, torch.float64):
        twin = copy.deepcopy(optimizer)
        model.to(dtype)
        for p, own in zip(twin.param_groups[0]["params"], optimizer.param_groups[0]["params"]):
            p.data = p.data.to(dtype)
            p.grad = own.grad
        optimizer.step()
        twin.step()
        slots = [x for x in optimizer.state[model.weight].values() if x.shape == (3, 3)]
        assert [x.dtype for x in slots] == [dtype] * 2
        torch.testing.assert_close(*[x.param_groups[0]["params"] for x in (optimizer, twin)])


def test_one_entry_among_many_that_is_replaced_by_an_equal_one_is_used():
    params = [torch.ones(1, requires_grad=True) for _ in range(40)]
    optimizer = fo.optim.Adam(params, backend="torch")
    sum(params).backward()
    optimizer.step()
    optimizer.step()
    entries = optimizer.state[params[-1]]
    own = entries["exp_avg_sq"] = entries["exp_avg_sq"].clone()
    optimizer.step()
    assert torch.equal(own, optimizer.state[params[0]]["exp_avg_sq"])


def test_a_new_gradient_that_is_a_part_of_a_parameter_is_refused(steady):
    model, optimizer = steady
    model.bias.grad, before = model.weight.detach()[1], model.weight.detach().clone()
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step()
    assert torch.equal(model.weight, before)

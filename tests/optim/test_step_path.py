"""The short cuts of a steady step hide nothing."""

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


def test_a_cast_is_noticed(steady):
    model, optimizer = steady
    model.double()
    optimizer.step()
    slots = [x for x in optimizer.state[model.weight].values() if x.shape == (3, 3)]
    assert [x.dtype for x in slots] == [torch.float64] * 2


def test_a_new_gradient_that_is_a_part_of_a_parameter_is_refused(steady):
    model, optimizer = steady
    model.bias.grad, before = model.weight.detach()[1], model.weight.detach().clone()
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step()
    assert torch.equal(model.weight, before)

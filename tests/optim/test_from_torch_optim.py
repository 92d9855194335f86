import copy
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import funcopt as fo
from tests.support.models import assert_same_weights, eager, loss_at, mlp, train

OPTIMIZERS = [
    partial(SGD),
    partial(SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    partial(SGD, momentum=0.9, dampening=0.3, weight_decay=0.1, maximize=True),
    partial(Adam, betas=(0.8, 0.5), eps=1e-3, amsgrad=True, weight_decay=0.1),
    partial(Adam, decoupled_weight_decay=True, weight_decay=0.1),
    partial(AdamW, fused=True),
    partial(AdamW, maximize=True, weight_decay=0.2),
]
GROUPS = {
    "one": lambda model: model.parameters(),
    "several": lambda model: [
        {"params": [model[0].weight], "lr": 0.01, "weight_decay": 0.0},
        {"params": model[2].parameters()},
        {"params": []},
    ],
}


@pytest.mark.parametrize("make", OPTIMIZERS, ids=lambda m: f"{m.func.__name__}{m.keywords}")
@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_the_run_goes_on_along_the_same_path(make, groups):
    model = mlp()
    train(model, old := make(groups(model), lr=0.05), range(3))
    tx, state = fo.interop.from_torch_optim(old, model.named_parameters())
    optimizer = eager(twin := copy.deepcopy(model), tx)
    train(model, old, range(3, 7))  # first, to show that the two share no buffer
    optimizer.chain_state = state
    train(twin, optimizer, range(3, 7))
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 8),
        partial(lr_scheduler.LinearLR, total_iters=8),
        partial(lr_scheduler.OneCycleLR, max_lr=[0.1, 0.2], total_steps=9, cycle_momentum=False),
    ],
)
def test_a_scheduler_goes_on_as_the_manual_says(schedule):
    model = mlp()
    old = AdamW([{"params": model[2].parameters(), "lr": 0.01}, {"params": model[0].parameters()}])
    train(model, old, range(3), old_scheduler := schedule(old))
    tx, state = fo.interop.from_torch_optim(old, model)
    (optimizer := eager(twin := copy.deepcopy(model), tx)).chain_state = state
    (scheduler := schedule(optimizer)).load_state_dict(old_scheduler.state_dict())
    for group, rate in zip(optimizer.param_groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = rate
    train(model, old, range(3, 7), old_scheduler)
    train(twin, optimizer, range(3, 7), scheduler)
    assert_same_weights(model, twin)


def test_a_clip_is_put_in_front_as_the_manual_says():
    train(model := mlp(), old := AdamW(model.parameters()), range(3))
    tx, state = fo.interop.from_torch_optim(old, model)
    optimizer = eager(twin := copy.deepcopy(model), fo.chain(fo.clip_by_global_norm(1e3), tx))
    for wrong in (state[0], optimizer.state_dict()):
        with pytest.raises((TypeError, ValueError), match="tuple of its stages' states"):
            optimizer.chain_state = wrong
    optimizer.chain_state = optimizer.chain_state[0], state
    train(model, old, range(3, 6))
    train(twin, optimizer, range(3, 6))
    assert_same_weights(model, twin)


def test_many_groups_keep_their_order():
    params = {str(i): torch.nn.Parameter(torch.ones(1)) for i in range(12)}
    old = SGD([{"params": [p], "lr": int(name) + 1.0} for name, p in params.items()])
    optimizer = eager(params, fo.interop.from_torch_optim(old, params)[0])
    assert [group["lr"] for group in optimizer.param_groups] == list(range(1, 13))


def test_a_run_that_has_not_begun_or_has_frozen_layers():
    model = mlp()
    model[0].requires_grad_(False)
    old = AdamW(model.parameters(), torch.tensor(0.5))
    for steps in (0, 2):
        train(model, old, range(steps))
        tx, state = fo.interop.from_torch_optim(old, model)
        eager(model, tx).chain_state = state
        assert state[0].count == steps


def test_half_precision_moments_become_float32():
    train(model := mlp(torch.bfloat16), old := Adam(model.parameters()), range(2))
    nu = fo.tree.get(fo.interop.from_torch_optim(old, model)[1], "nu")["0.bias"]
    assert torch.equal(nu, old.state[model[0].bias]["exp_avg_sq"].float())
    assert nu.dtype == torch.float32


def test_unequal_step_counts_are_refused_within_a_group_only():
    model = mlp()
    together = Adam(model.parameters())
    apart = Adam([{"params": model[i].parameters()} for i in (0, 2)])
    for old in (together, apart):
        train(model, old, range(2))
        loss_at(model, 2).backward()
        model[0].zero_grad()
        old.step()
    with pytest.raises(ValueError, match=r"'0.bias' 2 and '2.bias' 3.*separate groups"):
        fo.interop.from_torch_optim(together, model)
    counts = fo.tree.get_all_with_path(fo.interop.from_torch_optim(apart, model)[1], "count")
    assert [count for _, count in counts] == [2, 3]


def test_what_cannot_go_on_exactly_is_refused():
    model, wave = mlp(), {"z": torch.ones(1, dtype=torch.complex64)}
    for old, params, words in [
        (torch.optim.RMSprop(model.parameters()), model, "SGD, Adam or AdamW"),
        (Adam(model.parameters()), mlp(), "the very tensors"),
        (SGD(model.parameters(), momentum=0.9, dampening=0.5), model, "first step"),
        (Adam(wave.values()), wave, "view_as_real"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            fo.interop.from_torch_optim(old, params)


def test_a_parameter_that_is_frozen_for_now_keeps_its_moments():
    model = mlp()
    model[2].bias.requires_grad_(False)
    train(model, old := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), range(2))
    model[0].requires_grad_(False).zero_grad()
    tx, state = fo.interop.from_torch_optim(old, model)
    (optimizer := fo.Optimizer(twin := copy.deepcopy(model), tx, fused=False)).chain_state = state
    assert not optimizer.state.get(twin[2].bias)  # it never stepped, and so takes no memory
    for each in ((model, old), (twin, optimizer)):
        train(*each, [2])
        each[0][0].requires_grad_(True)
        train(*each, [3])
    assert_same_weights(twin, model)

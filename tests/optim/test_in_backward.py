"""`in_backward=True` takes the ordinary step, or refuses."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcopt as fo
from funcopt.optim._in_backward import check_per_leaf
from tests.registry import entries
from tests.support import ranks
from tests.support.models import assert_same_weights, loss_at, mlp, train

KINDS = {
    "drop-in": lambda m, **x: fo.optim.AdamW(m.parameters(), 0.05, **x),
    "chain": lambda m, **x: fo.Optimizer(m, fo.adamw(0.05, mask=~fo.match("*.bias")), **x),
    "eager": lambda m, **x: fo.Optimizer(m, fo.adamw(0.05), fused=False, **x),
    "factory": lambda m, **x: fo.Optimizer(
        [{"params": [p]} for p in m.parameters()],
        fo.adamw,
        lr=0.05,
        before=fo.clip_by_block_rms(0.1),
        **x,
    ),
}
EACH_KIND = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def is_admitted(entry):
    try:
        check_per_leaf(entry.make())
    except ValueError:
        return False
    return entry.extras is None


@pytest.mark.parametrize("entry", list(filter(is_admitted, entries())), ids=str)
def test_every_admitted_stage_takes_its_ordinary_steps(entry):
    results = []
    for in_backward in (False, True):
        params = {k: nn.Parameter(x) for k, x in entry.params(torch.float64).items()}
        optimizer = fo.Optimizer(params, entry.make(), fused=False, in_backward=in_backward)
        for i in range(3):
            grads = entry.grads({k: p.detach() for k, p in params.items()}, i)
            optimizer.zero_grad()
            torch.autograd.backward(list(params.values()), list(grads.values()))
            optimizer.step()
        results.append((params, fo.state_dict(optimizer.chain_state)))
    assert_close(*results, rtol=1e-12, atol=1e-12, equal_nan=True)


@EACH_KIND
def test_a_scheduled_run_resumes_and_equals_its_twin(make):
    models = mlp(), mlp()
    for model, in_backward in zip(models, (False, True)):
        first = make(model, in_backward=in_backward)
        train(model, first, range(3), torch.optim.lr_scheduler.ExponentialLR(first, 0.5))
        second = make(model, in_backward=in_backward)  # which takes the hooks over
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        train(model, second, range(3, 6))
    assert_same_weights(*models)
    assert "4 parameters step in backward" in second.explain()
    copied, twin = copy.deepcopy((model, second))
    train(copied, twin, range(6, 8))
    train(model, second, range(6, 8))
    assert_same_weights(copied, model)


@EACH_KIND
def test_only_one_gradient_is_held_at_a_time(make):
    model, held = mlp(), []
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(x.grad is not None for x in model.parameters()))
        )
    train(model, make(model, in_backward=True), range(2))
    assert held == [1] * 8 and all(p.grad is None for p in model.parameters())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shared, self.late, self.unused = (nn.Linear(3, 3).double() for _ in range(3))
        self.late.requires_grad_(False)

    def forward(self, x):
        for layer in (self.shared, self.late, self.shared):
            x = checkpoint(layer, x, use_reentrant=False).tanh()
        return x


@pytest.mark.parametrize("kind", ["drop-in", "factory"])
def test_tied_checkpointed_unused_and_late_parameters(kind):
    models = Tied(), Tied()
    for model, in_backward in zip(models, (False, True)):
        train(model, optimizer := KINDS[kind](model, in_backward=in_backward), range(2))
        model.late.requires_grad_(True)
        train(model, optimizer, range(2, 5))
    assert_same_weights(*models)


@pytest.mark.slow
def test_compact_state_and_stochastic_rounding_draw_the_same():
    def tx():
        return fo.chain(fo.compact(fo.adam(1e-3), 4, min_size=8), fo.round_stochastically(0))

    for make in (
        lambda m, **x: fo.Optimizer(m, tx(), **x),
        lambda m, **x: fo.optim.Adam(m.parameters(), state_bits=8, rounding="stochastic", **x),
    ):
        first = nn.Sequential(nn.Linear(3, 128), nn.Linear(128, 40)).bfloat16()
        models = first, copy.deepcopy(first)
        for model, in_backward in zip(models, (False, True)):
            train(model, make(model, in_backward=in_backward), range(4))
        assert_same_weights(*models, 0)


@EACH_KIND
def test_a_second_backward_is_refused_and_changes_nothing(make):
    train(twin := mlp(), make(twin), range(2))
    optimizer = make(model := mlp(), in_backward=True)
    loss_at(model, 0).backward()
    with pytest.raises(RuntimeError, match="second gradient.*drop `in_backward`"):
        loss_at(model, 7).backward()
    with pytest.raises(RuntimeError, match=r"Call optimizer.step\(\) first"):
        optimizer.state_dict()
    optimizer.step()
    train(model, optimizer, [1])
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [("drop-in", "lr", 1), ("drop-in", "betas", (0.5, 0.5)), ("eager", "lr", torch.tensor(0.5))],
)
def test_an_option_that_comes_too_late_is_refused(kind, option, value):
    train(twin := mlp(), ordinary := KINDS[kind](twin), [0])
    optimizer = KINDS[kind](model := mlp(), in_backward=True)
    loss_at(model, 0).backward()
    optimizer.param_groups[0][option] = ordinary.param_groups[0][option] = value
    with pytest.raises(RuntimeError, match=rf"\[0\]\['{option}'\].*Set it before backward"):
        optimizer.step()
    optimizer.step()
    train(model, optimizer, [1]), train(twin, ordinary, [1])
    assert_same_weights(model, twin)


def test_the_hooks_go_with_the_optimizer():
    KINDS["chain"](model := mlp(), in_backward=True)
    gc.collect()
    loss_at(model, 0).backward()
    assert all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (
            lambda m, **x: fo.Optimizer(m, fo.adam(0.1), before=fo.clip_by_global_norm(1.0), **x),
            "clip_by_global_norm",
        ),
        (lambda m, **x: fo.Optimizer(m, fo.contrib.prodigy, **x), "rodigy"),
        (lambda m, **x: fo.Optimizer(m, fo.accumulate(fo.adam(0.1), 2), **x), "accumulate"),
        (lambda m, **x: fo.optim.SGD(m.parameters(), max_grad_norm=1.0, **x), "max_grad_norm"),
    ],
)
def test_a_chain_that_needs_all_gradients_is_refused(make, name):
    with pytest.raises(ValueError, match=f"{name}.*clip_by_block_rms"):
        make(mlp(), in_backward=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["drop-in", "chain"])
@ranks.on(2)
def test_fsdp2_works_and_ddp_is_refused(kind):
    train(twin := mlp(), KINDS[kind](twin), range(3))
    model = mlp()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=ranks.mesh())
    train(model, optimizer := KINDS[kind](model, in_backward=True), range(3))
    assert "4 parameters step in backward" in optimizer.explain()
    assert_close([p.full_tensor() for p in model.parameters()], list(twin.parameters()))
    with pytest.raises(RuntimeError, match="DDP.*fully_shard"):
        KINDS[kind](nn.parallel.DistributedDataParallel(mlp()), in_backward=True)


def test_a_complex_parameter_is_stepped_once():
    found = []
    for in_backward in (False, True):
        params = [torch.full((2,), x, requires_grad=True) for x in (1.0, 1 + 2j)]
        optimizer = fo.optim.AdamW(params, 0.1, in_backward=in_backward)
        for _ in range(3):
            sum(p.abs().square().sum() for p in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append(params)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("make", [fo.optim.SGD, lambda p, lr: fo.Optimizer(p, fo.sgd, lr=lr)])
def test_a_newer_optimizer_takes_the_parameters_over(make):
    p = torch.ones(2, requires_grad=True)
    older, newer = fo.optim.SGD([p], 1.0, in_backward=True), make([p], 0.25)
    p.sum().backward()
    newer.step()
    assert p.tolist() == [0.75, 0.75] and not older.state

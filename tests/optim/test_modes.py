"""`eval` and `train`, and the chains that need more than one gradient or one set of weights."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import funcopt as fo
from tests.support.models import assert_same_weights, loss_at, mlp, train
from tests.support.optimizers import (
    reloaded,
)


def lookahead(lr):
    return fo.lookahead(fo.adam(lr), 3, 0.5)


def schedule_free(lr):
    return fo.contrib.schedule_free_adamw(lr)


def tied():
    model = nn.Sequential(mlp(), nn.Linear(2, 2), nn.Linear(2, 2)).double()
    model[2].weight = model[1].weight
    model[1].bias.requires_grad_(False)
    return model


@pytest.fixture(params=["chain", "factory"])
def build(request):
    def build(model, factory):
        if request.param == "chain":
            return fo.Optimizer(model, factory(0.05))
        return fo.Optimizer(model, factory, lr=0.05)

    return build


def functional_run(factory, steps):
    """The weights to train, and those to evaluate."""
    model, tx = tied(), factory(0.05)
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    both = fo.LookaheadParams.init_synced(params) if factory is lookahead else params
    state, step = tx.init(both), fo.fuse(tx, donate=True, backend="torch")
    for i in range(steps):
        grads = dict(zip(params, torch.autograd.grad(loss_at(model, i), list(params.values()))))
        both, state = step(both, grads, state)
    return params, both.slow if factory is lookahead else fo.contrib.schedule_free_eval_params(
        state, params
    )


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("factory", [lookahead, schedule_free])
class TestTwoSetsOfWeights:
    def test_eval_and_train_swap_them_exactly(self, factory, build):
        model = tied()
        train(model, optimizer := build(model, factory), range(5))
        fast, slow = functional_run(factory, 5)
        before = copy.deepcopy(model)
        for _ in range(2):
            optimizer.eval()
            assert_close(trained(model), slow)
        with pytest.raises(RuntimeError, match=r"optimizer.train\(\)"):
            optimizer.step()
        for _ in range(2):
            optimizer.train()
            assert_same_weights(model, before, 0)
        assert_close(trained(model), fast)

    @pytest.mark.parametrize("saved_in", ["train", "eval"])
    @pytest.mark.parametrize("loaded_in", ["train", "eval"])
    def test_a_checkpoint_from_either_mode_resumes_exactly(
        self, factory, build, saved_in, loaded_in
    ):
        model, resumed = tied(), tied()
        train(model, optimizer := build(model, factory), range(5))
        getattr(optimizer, saved_in)()
        getattr(other := build(resumed, factory), loaded_in)()
        resumed.load_state_dict(model.state_dict())
        other.load_state_dict(reloaded(optimizer))
        copied = copy.deepcopy((model, optimizer))
        for pair in ((model, optimizer), (resumed, other), copied):
            pair[1].train()
            train(*pair, range(5, 8))
            assert_same_weights(model, pair[0], 0)

    @pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
    def test_a_distributed_checkpoint_from_eval_mode(self, factory, build, tmp_path):
        model, resumed = mlp(), mlp()
        train(model, optimizer := build(model, factory), range(5))
        optimizer.eval()
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
        optimizer.train()
        dcp.load(
            saved := dict(zip("mo", get_state_dict(resumed, other := build(resumed, factory)))),
            checkpoint_id=tmp_path,
        )
        set_state_dict(resumed, other, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        other.train()
        assert_same_weights(model, resumed, 1e-14)
        other = fo.Optimizer(resumed, factory(0.05))
        if "betas" not in optimizer.defaults and repr(factory(0.05)) in optimizer.explain():
            dcp.load({"m": resumed.state_dict()}, checkpoint_id=tmp_path)
            other.load_distributed_checkpoint(tmp_path, "o")
            other.train()
            assert_same_weights(model, resumed, 0)


def test_a_programs_own_average_is_right_in_either_mode():
    model = mlp()
    train(model, optimizer := fo.Optimizer(model, schedule_free(0.05)), range(5))
    params = dict(model.named_parameters())
    average = fo.contrib.schedule_free_eval_params(optimizer.chain_state, params)
    for mode in (optimizer.eval, optimizer.train):
        mode()
        assert_close(fo.contrib.schedule_free_eval_params(optimizer.chain_state, params), average)


def test_other_chains_step_in_eval_mode(build):
    model, twin = mlp(), mlp()
    (optimizer := build(model, fo.adam)).eval()
    train(model, optimizer, range(2))
    (other := fo.optim.Adam(twin.parameters(), 0.05)).eval()
    train(twin, other, range(2))
    assert_same_weights(model, twin)


@pytest.mark.full(fused=True)
@pytest.mark.slow
@pytest.mark.parametrize("given", [fo.lbfgs(), fo.lbfgs], ids=["chain", "factory"])
@pytest.mark.parametrize("fused", [True, False])
def test_lbfgs_calls_the_closure_again(given, fused):
    model = nn.ParameterDict({"x": torch.tensor([-1.2, 1.0], dtype=torch.float64)})
    optimizer, calls = fo.Optimizer(model, given, fused=fused), []

    def closure():
        optimizer.zero_grad(set_to_none=False)
        x, y = model["x"]
        calls.append(loss := (1 - x) ** 2 + 100 * (y - x * x) ** 2)
        loss.backward()
        return loss

    assert optimizer.step(closure).item() == pytest.approx(24.2)
    assert len(calls) > 1
    for _ in range(45):
        optimizer.step(closure)
    assert_close(model["x"].data, torch.ones(2, dtype=torch.float64))


def test_a_closure_that_fails_in_a_line_search_leaves_the_weights():
    model = mlp()
    optimizer, calls = fo.Optimizer(model, fo.lbfgs()), [0]

    def closure():
        (loss := loss_at(model, calls.pop())).backward()
        return loss

    with pytest.raises(IndexError):
        optimizer.step(closure)
    assert_same_weights(model, mlp(), 0)

"""`eval` and `train` with `average_weights`, and the options that factories gained later."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.models import assert_same_weights, mlp, train
from tests.support.optimizers import (
    reloaded,
)

same = functools.partial(assert_close, rtol=0, atol=0)


def averaged(lr, decay=0.75):
    return fo.chain(fo.sgd(lr), fo.compensate_rounding(), fo.average_weights(decay))


FORMS = {
    "chain": lambda model, make: fo.Optimizer(model, make(0.05), fused=False),
    "groups": lambda model, make: fo.Optimizer(
        [{"params": [pair]} for pair in model.named_parameters()], make, lr=0.05, fused=False
    ),
    "in_backward": lambda model, make: fo.Optimizer(
        model, make, lr=0.05, in_backward=True, backend="torch"
    ),
}


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize("form", FORMS)
def test_eval_and_train_swap_exactly(form, dtype):
    optimizer = FORMS[form](model := mlp(dtype), averaged)
    wanted = fo.tree.cast(weights(model), torch.float32)
    for step in range(3):
        train(model, optimizer, [step])
        wanted = {k: 0.75 * wanted[k] + 0.25 * p.float() for k, p in weights(model).items()}
    training, average = weights(model), copy.deepcopy(fo.averaged_params(optimizer.chain_state))
    assert_close(average, wanted)
    for mode, inside in (
        (optimizer.eval, fo.tree.cast(average, dtype)),
        (optimizer.train, training),
    ):
        for _ in range(2):
            mode()
            same(weights(model), inside)
            same(fo.averaged_params(optimizer.chain_state), average)
            optimizer.chain_state = optimizer.chain_state


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("form", ["chain", "groups"])
@pytest.mark.parametrize("saved_in", ["train", "eval"])
@pytest.mark.parametrize("loaded_in", ["train", pytest.param("eval", marks=pytest.mark.full)])
def test_a_checkpoint_from_either_mode_resumes_exactly(form, dtype, saved_in, loaded_in, tmp_path):
    def fresh():
        optimizer = FORMS[form](model := mlp(dtype), averaged)
        getattr(optimizer, loaded_in)()
        return model, optimizer

    model, optimizer = fresh()
    optimizer.train()
    train(model, optimizer, range(3))
    getattr(optimizer, saved_in)()
    pairs = [fresh(), fresh(), copy.deepcopy((model, optimizer))]
    pairs[0][1].load_state_dict(reloaded(optimizer))
    pairs[0][0].load_state_dict(model.state_dict())
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
    dcp.load(saved := dict(zip("mo", get_state_dict(*pairs[1]))), checkpoint_id=tmp_path)
    set_state_dict(*pairs[1], model_state_dict=saved["m"], optim_state_dict=saved["o"])
    if form == "chain":
        pairs.append(fresh())
        dcp.load({"m": pairs[-1][0].state_dict()}, checkpoint_id=tmp_path)
        pairs[-1][1].load_distributed_checkpoint(tmp_path, "o")
    for pair in ((model, optimizer), *pairs):
        pair[1].train()
        train(*pair, range(3, 5))
        assert_same_weights(model, pair[0], 0)
        same(fo.averaged_params(pair[1].chain_state), fo.averaged_params(optimizer.chain_state))


@pytest.mark.full
@ranks.on(2)
def test_under_fsdp2(dtype):
    model, twin = fully_shard(mlp(dtype), mesh=ranks.mesh()), mlp(dtype)
    pairs = [(m, fo.Optimizer(m, averaged(0.05), backend="torch")) for m in (model, twin)]
    for mode in ("eval", "train"):
        for pair in pairs:
            train(*pair, range(2) if mode == "eval" else ())
            getattr(pair[1], mode)()
            pair[1].load_state_dict(pair[1].state_dict())
        assert_close({k: p.full_tensor() for k, p in weights(model).items()}, weights(twin))


@pytest.mark.parametrize("form", ["chain", "groups"])
def test_a_checkpoint_that_lost_its_training_weights_is_refused(form):
    optimizer = FORMS[form](mlp(torch.bfloat16), averaged)
    optimizer.eval()
    del (saved := optimizer.state_dict())["state"][1]["training_weights"]
    with pytest.raises(ValueError, match="lacks the 'training_weights'"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    "inner", [fo.lookahead(fo.sgd(0.1), 2, 0.5), fo.contrib.schedule_free_sgd(0.1)], ids=repr
)
def test_it_wins_on_its_leaves_over_another_second_set(inner):
    model, twin = mlp(), mlp()
    tx = fo.chain(inner, fo.masked(fo.average_weights(0.5), fo.match("0.*")))
    train(model, optimizer := fo.Optimizer(model, tx, fused=False), range(3))
    train(twin, other := fo.Optimizer(twin, inner, fused=False), range(3))
    training, average = weights(model), copy.deepcopy(fo.averaged_params(optimizer.chain_state))
    optimizer.eval(), other.eval()
    same(weights(model), {k: average[k] if k[0] == "0" else p for k, p in weights(twin).items()})
    optimizer.train()
    same(weights(model), training)


def test_an_average_that_flatten_has_widened_is_refused_by_eval():
    optimizer = fo.Optimizer(mlp(torch.bfloat16), fo.flatten(averaged(0.1)), fused=False)
    with pytest.raises(ValueError, match="Put average_weights outside that wrapper"):
        optimizer.eval()


def test_a_later_argument_is_an_option_only_where_it_is_named():
    model, twin = mlp(), mlp()
    for make in (fo.adamw, functools.partial(fo.adamw, eps=1e-6)):
        plain = pickle.loads(pickle.dumps(fo.Optimizer(model, make, lr=0.1)))
        assert "cautious_decay" not in plain.state_dict()["param_groups"][0]
    groups = iter([{"params": model.parameters(), "cautious_decay": True}])
    optimizer = fo.Optimizer(groups, fo.adamw, lr=0.1, weight_decay=0.5, fused=False)
    train(model, optimizer, range(2))
    tx = fo.adamw(0.1, weight_decay=0.5, cautious_decay=True)
    train(twin, fo.Optimizer(twin, tx, fused=False), range(2))
    assert_same_weights(model, twin)
    assert copy.deepcopy(optimizer).param_groups[0]["cautious_decay"] is True

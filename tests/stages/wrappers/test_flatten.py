"""The vectors of `flatten` belong to the parameters that they were made for."""

import io
import pickle
from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp

import funcopt as fo
from tests.support.checkpoints import assert_same, stepped

TX = fo.flatten(fo.sgd(1.0, 0.9))
OTHERS = [{"head": 2, "trunk": 2}, {"enc": 1, "head": 3}, {"all": 4}]

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def weights(**sizes):
    return {name: torch.randn(size) for name, size in sizes.items()}


def by_dict(state, like, folder):
    return fo.load_state_dict(like, fo.state_dict(state))


def by_our_reader(state, like, folder):
    dcp.save(fo.state_dict(state), checkpoint_id=folder, no_dist=True)
    return fo.load_distributed_checkpoint(like, folder)


def by_torchs_reader(state, like, folder):
    dcp.save(fo.state_dict(state), checkpoint_id=folder, no_dist=True)
    dcp.load(flat := fo.state_dict(like), checkpoint_id=folder, no_dist=True)
    return fo.load_state_dict(like, flat)


@pytest.mark.parametrize("load", [by_dict, by_our_reader, by_torchs_reader])
@pytest.mark.parametrize("tx", [TX, fo.chain(fo.clip(9.0), fo.flatten(fo.apply_if_finite(TX)))])
def test_a_checkpoint_loads_only_on_its_own_parameters(tx, load, tmp_path):
    params = weights(enc=2, head=2)
    state = stepped(tx, params, 2)
    wrapped = {f"module.{name}": p for name, p in params.items()}
    assert_same(load(state, tx.init(wrapped), tmp_path / "same"), state)
    for i, sizes in enumerate(OTHERS):
        with pytest.raises(ValueError, match="other names or sizes"):
            load(state, tx.init(weights(**sizes)), tmp_path / str(i))


@pytest.mark.parametrize("sizes", OTHERS)
def test_a_pickled_state_steps_only_its_own_parameters(sizes):
    state = pickle.loads(pickle.dumps(stepped(TX, weights(enc=2, head=2))))
    with pytest.raises(ValueError, match="other names or sizes"):
        TX.update(weights(**sizes), state)


def test_a_state_loads_with_weights_only():
    state, file = stepped(TX, weights(enc=2, head=2)), io.BytesIO()
    torch.save(state, file)
    with torch.serialization.safe_globals([type(x).__mro__[1] for x in state]):
        assert_same(torch.load(io.BytesIO(file.getvalue())), state)


def test_an_optimizer_refuses_them_too():
    def make(**sizes):
        return fo.Optimizer({k: p.requires_grad_() for k, p in weights(**sizes).items()}, TX)

    saved = make(enc=2, head=2).state_dict()
    for sizes in OTHERS:
        with pytest.raises(ValueError, match="state_dict (is for|has groups)|same names and sizes"):
            make(**sizes).load_state_dict(saved)


def test_a_checkpoint_with_no_digest_loads():
    params = OrderedDict(weights(head=2, enc=3))
    state = stepped(TX, params)
    flat = {key: x for key, x in fo.state_dict(state).items() if "leaves" not in key}
    assert len(flat) < len(fo.state_dict(state))
    assert_same(fo.load_state_dict(TX.init(params), flat), state)

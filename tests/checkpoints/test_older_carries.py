"""States of 0.1.0 that lack a carry or its count of draws, or hold a slot in another form."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import funcopt as fo

PARAMS = {"w": torch.ones(4, dtype=torch.bfloat16)}


def rounded(dtype):
    return fo.chain(fo.sgd(1.0), fo.compensate_rounding(carry_dtype=dtype))


class OlderPickle:
    def __init__(self, carry):
        self.carry = carry

    def __reduce__(self):
        cls = type(fo.compensate_rounding().init(PARAMS))
        return cls, (self.carry,)


def assert_small_steps_add_up(tx, state, size):
    params = PARAMS
    for _ in range(400):
        params, state = fo.step(tx, params, {"w": torch.full((4,), size)}, state)
    assert params["w"].tolist() == [1 - 2**-8] * 4


def test_an_unpickled_narrow_carry_is_right_on_average():
    tx = rounded(torch.int8)
    first, own = tx.init(PARAMS)
    state = pickle.loads(pickle.dumps((first, OlderPickle(own.carry))))
    assert_small_steps_add_up(tx, state, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("pickled", [False, True])
def test_flatten_gets_the_carry_that_it_lacked(dtype, pickled):
    tx = fo.flatten(rounded(dtype))
    state = rounded(dtype).init(PARAMS["w"].float())  # it saw only float32
    if not pickled:
        state = fo.load_state_dict(tx.init(PARAMS), fo.state_dict(state))
    assert_small_steps_add_up(tx, state, 1e-5)


def stepped(factory, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 8).bfloat16()
    optimizer = fo.Optimizer(model, factory, fused=False, **options)
    model(torch.ones(16).bfloat16()).sum().backward()
    optimizer.step()
    return model, optimizer


def adam_in(lr, bits):
    return fo.compact(fo.adam(lr), bits, min_size=8)


def adam(lr, bits):
    return fo.adam(lr)


def test_a_factory_reads_a_distributed_checkpoint_of_another_form(tmp_path):
    model, saved = stepped(adam_in, lr=0.1, bits=8)
    saved.step()
    dcp.save({"o": get_optimizer_state_dict(model, saved)}, checkpoint_id=tmp_path)
    optimizer = stepped(adam, lr=0.5, bits=8)[1]
    optimizer.load_distributed_checkpoint(tmp_path, "o")
    assert optimizer.param_groups[0]["lr"] == 0.1
    torch.testing.assert_close(optimizer.chain_state, fo.expand(saved.chain_state))


def test_an_unpickled_optimizer_keeps_slots_that_it_now_holds_in_floats():
    saved = stepped(adam_in(0.1, 8))[1]
    pickled = copy.deepcopy(saved.__getstate__())
    pickled["_own"] = (fo.adam(0.1), *pickled["_own"][1:])
    optimizer = object.__new__(fo.Optimizer)
    optimizer.__setstate__(pickled)
    torch.testing.assert_close(optimizer.chain_state, fo.expand(saved.chain_state))


@pytest.mark.parametrize("factory", [False, True])
def test_an_optimizer_saves_its_draws_under_no_key(factory):
    def make(lr):
        return rounded(torch.int8)

    pair = [stepped(make, lr=0.1) if factory else stepped(make(0.1)) for _ in range(2)]
    (_, first), (_, second) = pair
    first.step()
    saved = first.state_dict()
    assert not any("draws" in key for own in saved["state"].values() for key in own)
    second.load_state_dict(saved)
    assert fo.tree.get(second.chain_state, "draws") == 2

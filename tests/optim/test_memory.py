"""`state_bits=` and `rounding=` in `funcopt.optim`, and compact chains under `Optimizer`."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.optimizers import load, save


def wide(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 3)).to(dtype)


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(16, 128, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(x.to(model[0].weight.dtype)).float() - 1).square().mean().backward()
        optimizer.step()
    return torch.cat(
        [getattr(p, "full_tensor", p.detach)().float().flatten() for p in model.parameters()]
    )


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def compact_adam(learning_rate, bits=8):
    return fo.adam(learning_rate) if bits == 32 else fo.compact(fo.adam(learning_rate), bits)


KINDS = {
    "drop-in": lambda m, bits: fo.optim.Adam(m.parameters(), 1e-3, state_bits=bits),
    "chain": lambda m, bits: fo.Optimizer(m, compact_adam(1e-3, bits)),
    "factory": lambda m, bits: fo.Optimizer(
        m, lambda learning_rate: compact_adam(learning_rate, bits), lr=1e-3
    ),
}


def distance(ours, theirs):
    start = train(wide(), None, ())
    return (ours - theirs).norm() / (theirs - start).norm()


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "Adagrad"])
def test_each_class_follows_torchs_in_a_quarter_of_the_bytes(name):
    options = {"lr": 1e-3} | ({"momentum": 0.9} if name in ("SGD", "RMSprop") else {})
    ours = getattr(fo.optim, name)((model := wide()).parameters(), state_bits=8, **options)
    theirs = getattr(torch.optim, name)((twin := wide()).parameters(), **options)
    assert distance(train(model, ours, range(6)), train(twin, theirs, range(6))) < 0.06
    sizes = [fo.tree.nbytes(list(x.state.values())) for x in (ours, theirs)]
    assert sizes[0] < 0.3 * sizes[1] and "fallback" not in ours.explain()


@pytest.mark.parametrize("bits", [32, 8, 4])
@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_bfloat16_keeps_small_steps_and_resumes_bit_equal(bits, rounding):
    def make(model):
        return fo.optim.AdamW(
            model.parameters(), 2e-5, state_bits=bits, rounding=rounding, max_grad_norm=1.0
        )

    train(model := wide(torch.bfloat16), optimizer := make(model), range(3))
    loaded = make(other := copy.deepcopy(model))
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    copies = copy.deepcopy((model, optimizer))
    expected = train(model, optimizer, range(3, 40))
    assert torch.equal(train(other, loaded, range(3, 40)), expected)
    assert torch.equal(train(*copies, range(3, 40)), expected)
    twin = wide(torch.bfloat16).float()
    start = train(twin, None, ())
    move = train(twin, torch.optim.AdamW(twin.parameters(), 2e-5), range(40)) - start
    assert 0.8 < (expected - start).dot(move) / move.dot(move) < 1.2


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("saved", "bits"), [(8, 8), (32, 8), (8, 32), (4, 8)])
def test_a_checkpoint_loads_in_any_bits(kind, saved, bits):
    train(model := wide(), first := KINDS[kind](model, saved), range(3))
    second = KINDS[kind](other := copy.deepcopy(model), bits)
    second.load_state_dict(through_a_file(first.state_dict()))
    packed = [key for key in second.state[other[0].weight] if "-bit codes" in key]
    assert len(packed) == (2 if bits < 32 else 0) and all(f"{bits}-bit" in key for key in packed)
    error = distance(train(other, second, range(3, 5)), train(model, first, range(3, 5)))
    assert error == 0 if saved == bits else error < 0.08


def test_floats_that_a_user_puts_in_replace_the_codes():
    train(model := wide(), optimizer := KINDS["drop-in"](model, 8), range(2))
    weight, keys = model[0].weight, set(optimizer.state[model[0].weight])
    optimizer.state[weight]["exp_avg"] = torch.zeros_like(weight)
    before, weight.grad = weight.detach().clone(), torch.zeros_like(weight)
    optimizer.step()
    assert torch.equal(weight, before) and set(optimizer.state[weight]) == keys


def test_a_scaler_skips_without_touching_a_code():
    train(model := wide(), optimizer := KINDS["drop-in"](model, 4), range(2))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0), torch.ones(1)
    optimizer.step()
    assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@ranks.on(2)
def test_fsdp2_trains_and_resumes(tmp_path, kind):
    expected = train(twin := wide(), KINDS[kind](twin, 8), range(4))
    first, second = (fully_shard(wide(), mesh=ranks.mesh()) for _ in range(2))
    train(first, optimizer := KINDS[kind](first, 8), range(2))
    save(first, optimizer, tmp_path, None)
    load(second, resumed := KINDS[kind](second, 8), tmp_path, None)
    ours = train(second, resumed, range(2, 4))
    assert torch.equal(ours, train(first, optimizer, range(2, 4)))
    assert distance(ours, expected) < 0.01


@pytest.mark.parametrize("option", [{"state_bits": 16}, {"rounding": "kahan"}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=min(option)):
        fo.optim.AdamW(wide().parameters(), **option)


def stepped(make, p, saved=None):
    optimizer, p.grad = make([p], 1e-3), torch.full_like(p, 0.5)
    if saved is not None:
        optimizer.load_state_dict(saved)
    optimizer.step()
    return optimizer


@pytest.mark.slow
def test_a_carry_is_never_read_in_other_units():
    def compensated(bits):
        return functools.partial(fo.optim.AdamW, state_bits=bits, rounding="compensated")

    p = torch.nn.Parameter(torch.linspace(1, 2, 4096).view(64, 64).bfloat16())
    first, saved = p.clone(), None
    for make in (compensated(8), torch.optim.AdamW, compensated(32), fo.optim.AdamW) * 2:
        saved = fo.expand(stepped(make, p, saved).state_dict())
    assert (p - first).abs().max() < 0.03
    carries = [x for key, x in stepped(compensated(8), p, saved).state[p].items() if "carry" in key]
    assert [x.dtype for x in carries] == [torch.int8]


def test_reading_and_measuring_an_optimizers_codes():
    p, q = (torch.nn.Parameter(torch.ones(64, 128)) for _ in range(2))
    optimizer = fo.optim.AdamW([p, q], state_bits=8)
    p.grad, q.grad = torch.ones_like(p), torch.ones_like(q)
    optimizer.step()
    torch.testing.assert_close(fo.expand(optimizer.state[p])["exp_avg"], torch.full_like(p, 0.1))
    assert fo.tree.nbytes(optimizer.state) == 2 * (2 * (64 * 128 + 64 * 4) + 4)


def test_moments_that_cancel_are_not_packed():
    params = [torch.nn.Parameter(torch.ones(64, 64))]
    with pytest.raises(ValueError, match="centered=True.*drop `state_bits`"):
        fo.optim.RMSprop(params, centered=True, state_bits=8)
    for corrected in (False, True):
        tx = fo.rmsprop(0.1, centered=True, bias_correction=corrected)
        assert fo.tree.nbytes(fo.compact(tx).init(params)) == fo.tree.nbytes(tx.init(params))


@pytest.mark.parametrize(
    "option", [{"state_bits": 8}, {"rounding": "stochastic"}, {"in_backward": True}]
)
def test_a_group_has_no_memory_options_of_its_own(option):
    with pytest.raises(ValueError, match="Group 0 has its own"):
        fo.optim.AdamW([{"params": [torch.nn.Parameter(torch.ones(2))], **option}])


@pytest.mark.parametrize(("saved", "bits"), [(32, 8), (8, 32)])
def test_a_carry_of_another_kind_is_converted(saved, bits):
    def make(bits):
        return functools.partial(fo.optim.SGD, state_bits=bits, rounding="compensated")

    p = torch.nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
    optimizer = stepped(make(saved), p)
    for _ in range(2):
        optimizer.step()
    assert (p == 1).all()  # three steps of 0.0005 are owed, and the fourth tips it
    optimizer = stepped(make(bits), p, optimizer.state_dict())
    assert (p == 1 - 2.0**-8).all()
    assert len([key for key in optimizer.state[p] if "carry" in key]) == 1


@pytest.mark.parametrize("dtypes", [(torch.int8, torch.float32), (torch.float32, torch.int8)])
def test_a_factory_refuses_a_carry_in_other_units(dtypes):
    def make(dtype):
        def chain(learning_rate):
            return fo.chain(fo.sgd(learning_rate), fo.compensate_rounding(carry_dtype=dtype))

        return lambda params, lr: fo.Optimizer(params, chain, lr=lr, fused=False)

    p = torch.nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="carry.*torch.int8"):
        stepped(make(dtypes[1]), p, stepped(make(dtypes[0]), p).state_dict())
    assert (p == 1).all()

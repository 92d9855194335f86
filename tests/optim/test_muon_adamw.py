"""`optim.MuonAdamW` beside torch's Muon and AdamW, and the matrix rules under `Optimizer`."""

import contextlib
import copy
import io
import pickle

import gpt
import pytest
import torch
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.testing import assert_close

import funcopt as fo
from funcopt.optim import MuonAdamW
from tests.support.optimizers import WithoutBfloat16


def small():
    torch.manual_seed(0)
    return gpt.GPT(11, 8, 1, context=6).double()


def train(model, optimizers, steps, after=lambda: None):
    for step in steps:
        ids = torch.randint(11, (4, 7), generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        gpt.loss_of(model(ids[:, :-1]), ids[:, 1:]).backward()
        for optimizer in optimizers:
            optimizer.step()
        after()
    return model.state_dict()


@pytest.mark.torch_version
@pytest.mark.parametrize(
    ("scaling", "nesterov"),
    [("match_rms_adamw", True), ("original", False), ("spectral_unclamped", True)],
)
def test_it_is_torchs_muon_and_adamw_under_one_scheduler(scaling, nesterov):
    if scaling not in torch.optim.Muon.__doc__:
        pytest.skip("this torch's Muon lacks that scaling")
    ours, theirs, options = small(), small(), {"adjust_lr_fn": scaling, "nesterov": nesterov}
    hidden = [p for name, p in theirs.named_parameters() if "blocks" in name and p.ndim == 2]
    rest = [p for p in theirs.parameters() if all(p is not x for x in hidden)]
    pair = [
        torch.optim.Muon(hidden, 0.02, eps=1e-14, **options),
        torch.optim.AdamW(rest, 0.02, (0.9, 0.95), weight_decay=0.1),
    ]
    found = []
    for model, optimizers, mode in (
        (ours, [MuonAdamW(ours, 0.02, eps=1e-14, **options)], contextlib.nullcontext()),
        (theirs, pair, WithoutBfloat16()),
    ):
        rates = [torch.optim.lr_scheduler.ExponentialLR(x, 0.7) for x in optimizers]
        with mode:
            found.append(train(model, optimizers, range(5), lambda r=rates: [x.step() for x in r]))
    assert_close(*found)


def test_the_unclamped_scaling_shrinks_only_the_steps_of_wide_matrices():
    start, moves = small().state_dict(), []
    for scaling in ("original", "spectral_unclamped"):
        optimizer = MuonAdamW(model := small(), 0.02, 0.0, adjust_lr_fn=scaling, backend="torch")
        moves.append({k: x - start[k] for k, x in train(model, [optimizer], [0]).items()})
    down = "blocks.0.down.weight"  # 8 outputs and 32 inputs
    assert_close(moves[1], moves[0] | {down: moves[0][down] / 2})


def test_the_clip_and_its_norm():
    model = small()
    optimizer = MuonAdamW(model, max_grad_norm=0.1, backend="torch")
    train(model, [optimizer], [0])
    assert_close(optimizer.grad_norm, fo.tree.norm([p.grad for p in model.parameters()]))
    assert MuonAdamW(model).grad_norm is None


def test_a_mask_spares_parameters_the_decay_and_an_outside_group_takes_adamw():
    model, scale = small(), torch.nn.Parameter(torch.ones(2, 2))
    optimizer = MuonAdamW(model, 0.5, 1.0, mask=~fo.match("*norm*"), backend="torch")
    optimizer.add_param_group({"params": [("scale", scale)], "layout": False})
    before = model.tokens.weight.clone()
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    scale.grad = torch.ones(2, 2)
    optimizer.step()
    assert_close(model.tokens.weight, before / 2)
    assert (model.norm.weight == 1).all() and scale.abs().max() < 1e-6


def with_layout(factory, finished=False, **options):
    def make(model):
        layout = fo.contrib.matrix_layout(model, split={"*.qkv.weight": 3})
        if finished:
            return fo.Optimizer(model, factory(0.02, layout, precondition_every=2), **options)
        return fo.Optimizer(model, factory, lr=0.02, layout=layout, precondition_every=2, **options)

    return make


MAKERS = {
    "MuonAdamW": lambda model: MuonAdamW(model, 0.02, split={"*.qkv.weight": 3}, backend="torch"),
    "soap": with_layout(fo.contrib.soap, backend="torch"),
    "shampoo": with_layout(fo.contrib.shampoo, finished=True, fused=False),
}


@pytest.mark.parametrize("name", MAKERS)
def test_it_resumes_from_a_checkpoint_and_from_a_pickle(name):
    model, other, file = small(), small(), io.BytesIO()
    optimizer, fresh = MAKERS[name](model), MAKERS[name](other)
    assert len(optimizer.param_groups) == 1
    other.load_state_dict(train(model, [optimizer], range(2)))
    torch.save(optimizer.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    pickled = pickle.dumps((model, optimizer))
    assert b"funcopt._" not in pickled and b"_muon" not in pickled.replace(b"by_muon", b"")
    twin, unpickled = pickle.loads(pickled)
    wanted = train(model, [optimizer], range(2, 5))
    assert_close(train(other, [fresh], range(2, 5)), wanted, rtol=0, atol=0)
    assert_close(train(twin, [unpickled], range(2, 5)), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("factory", [fo.contrib.soap, fo.contrib.shampoo])
def test_in_backward(factory):
    models = small(), small()
    found = [
        train(model, [with_layout(factory, in_backward=early, fused=False)(model)], range(4))
        for model, early in zip(models, (True, False))
    ]
    assert_close(*found)


@pytest.mark.parametrize("coefficients", [(3.4, -4.7, 2.0), [(3.4, -4.7, 2.0), (2.0, -1.5, 0.5)]])
def test_it_resumes_from_a_full_state_dict_whose_tuples_became_lists(coefficients):
    full, options = dcp_state.StateDictOptions(full_state_dict=True), {"backend": "torch"}
    first = MuonAdamW(model := small(), ns_coefficients=coefficients, **options)
    train(model, [first], [0])
    second = MuonAdamW(twin := copy.deepcopy(model), ns_coefficients=coefficients, **options)
    saved = copy.deepcopy(dcp_state.get_optimizer_state_dict(model, first, options=full))
    dcp_state.set_optimizer_state_dict(twin, second, saved, options=full)
    assert_close(train(twin, [second], [1]), train(model, [first], [1]), rtol=0, atol=0)


def test_a_frozen_matrix_joins_when_it_is_unfrozen():
    model = small()
    weight = model.blocks[0].up.weight.requires_grad_(False)
    optimizer, start = MuonAdamW(model, 0.1, 0.0, backend="torch"), weight.clone()
    train(model, [optimizer], [0])
    assert torch.equal(weight, start)
    weight.requires_grad_()
    train(model, [optimizer], [1])
    assert 0.6 < torch.linalg.matrix_norm(weight - start, 2) / (0.02 * 32**0.5) < 1.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: MuonAdamW(m.parameters()), "Pass the model itself"),
        (lambda m: MuonAdamW(m, adjust_lr_fn="rms"), "`adjust_lr_fn` is 'rms'"),
        (lambda m: MuonAdamW(m, momentum=1.0), "`momentum` is 1.0"),
        (lambda m: MuonAdamW(m, lr=-1.0), "`lr` is -1.0"),
        (lambda m: MuonAdamW(m, split={}, layout={}), "Both `split` and `layout`"),
        (
            lambda m: MuonAdamW(m, layout=fo.contrib.matrix_layout(gpt.GPT(11, 8, 2, context=6))),
            "has 'blocks.1.qkv.weight', but",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(copy.deepcopy(small()))

"""Each row of the table in docs/from-torch-optim.md."""

from functools import partial

import pytest
import torch
from torch import optim

import funcopt as fo
from tests.support.models import assert_same_weights, eager, mlp, train

# torch's optimizer, the chain that follows it, and a likely guess that does not.
ROWS = {
    "SGD": (partial(optim.SGD, momentum=0.9), fo.sgd(0.05, momentum=0.9), None),
    "Adam with decay": (
        partial(optim.Adam, weight_decay=0.1),
        fo.chain(fo.add_decayed_weights(0.1), fo.adam(0.05)),
        fo.adamw(0.05, weight_decay=0.1),
    ),
    "AdamW": (optim.AdamW, fo.adamw(0.05, weight_decay=1e-2), fo.adamw(0.05)),
    "AMSGrad": (partial(optim.Adam, amsgrad=True), fo.adam(0.05, amsgrad=True), fo.amsgrad(0.05)),
    "RMSprop": (
        optim.RMSprop,
        fo.rmsprop(0.05, decay=0.99, eps_in_sqrt=False),
        fo.rmsprop(0.05, decay=0.99),
    ),
    "Adagrad": (
        partial(optim.Adagrad, eps=0.0),
        fo.adagrad(0.05, initial_accumulator_value=0.0, eps=0.0),
        fo.adagrad(0.05),
    ),
    "Adagrad's eps": (
        partial(optim.Adagrad, eps=1e-3),
        None,
        fo.adagrad(0.05, initial_accumulator_value=0.0, eps=1e-3),
    ),
    "RAdam": (partial(optim.RAdam, eps=0.0), fo.radam(0.05, eps=0.0), None),
    "RAdam's eps": (partial(optim.RAdam, eps=1e-3), None, fo.radam(0.05, eps=1e-3)),
    "NAdam": (optim.NAdam, None, fo.nadam(0.05)),
}


@pytest.mark.parametrize(("theirs", "same", "other"), ROWS.values(), ids=ROWS)
def test_a_row(theirs, same, other):
    train(oracle := mlp(), theirs(oracle.parameters(), lr=0.05), range(12))
    if same is not None:
        train(model := mlp(), eager(model, same), range(12))
        assert_same_weights(model, oracle, 1e-10)
    if other is not None:
        train(model := mlp(), eager(model, other), range(12))
        assert (model[0].weight - oracle[0].weight).abs().max() > 1e-7


def test_complex_adam():
    def first_step(make):
        z = torch.nn.Parameter(torch.zeros(1, dtype=torch.complex128))
        z.grad = torch.full_like(z, 3 + 4j)
        make([z]).step()
        return z.item()

    parts = fo.contrib.split_real_and_imaginary(fo.adam(1.0))
    assert first_step(partial(optim.Adam, lr=1.0)) == pytest.approx(-1 - 1j)
    assert first_step(partial(eager, tx=parts)) == pytest.approx(-1 - 1j)
    assert first_step(partial(eager, tx=fo.adam(1.0))) == pytest.approx(-0.6 - 0.8j)


def test_the_clip():
    w = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))
    grads = [torch.tensor([3e-5, 4e-5], dtype=torch.float64)]
    w.grad = grads[0].clone()
    torch.nn.utils.clip_grad_norm_(w, 1e-5)
    for eps, follows in ((1e-6, True), (0.0, False)):
        tx = fo.clip_by_global_norm(1e-5, eps=eps)
        clipped = tx.update(grads, tx.init(grads))[0][0]
        assert torch.allclose(clipped, w.grad, rtol=1e-12, atol=0) == follows

"""Long iterations, whose rounds must share kernels and memory."""

import pytest
import torch

import funcopt as fo
from funcopt._engine.schedule import batches, builder
from tests.support.engine import follow, tree
from tests.support.kernels import Formula

SHAPES = {"matrix": (6, 5), "bias": (3,), "scalar": (), "empty": (0, 2)}


def gradients(_=None):
    return tree(torch.float64, shapes=SHAPES)


def balanced(rounds, kept=-1):
    def formula(grad, param, count, average):
        iterates = [grad.exp()]
        for k in range(rounds * (grad.ndim == 2 and grad.numel() > 0)):
            iterates.append(iterates[-1] / iterates[-1].sum(k % 2, keepdim=True))
        return iterates[-1], iterates[max(kept, -len(iterates))]

    return Formula(formula)


def lbfgs(rounds):
    return fo.lbfgs(0.1, rounds // 2, linesearch=None)


@pytest.mark.parametrize("make", [balanced, lbfgs])
def test_more_rounds_take_no_more_kernels_or_buffers(make, monkeypatch):
    def costs(rounds):
        buffers = []

        def allocate(self, slot, buffer, original=builder.Builder.allocate):
            buffers.append(buffer.shape)
            original(self, slot, buffer)

        with monkeypatch.context() as patch:
            patch.setattr(builder.Builder, "allocate", allocate)
            fused = follow(make(rounds), gradients(), gradients, steps=3, backend="torch")
        kernels = {text.strip() for text in fused.source().split("def kernel")}
        return len(kernels), buffers.count(SHAPES["matrix"])

    assert costs(20) == costs(8)


@pytest.mark.full(backend="cpp")
@pytest.mark.full(backend="triton")
@pytest.mark.parametrize("budget", [1, batches.BUDGET])
def test_an_iterate_that_is_read_later_is_not_overwritten(backend, budget, monkeypatch):
    monkeypatch.setattr(batches, "BUDGET", budget)
    follow(balanced(10, kept=-5), gradients(), gradients, steps=2)


def test_an_overwritten_iterate_is_worked_out_again():
    """The plain stage makes the trace store the last iterate, before it knows of the slot's."""
    tx = fo.chain(balanced(10, kept=-5), fo.stateless(lambda updates, params: updates))
    follow(tx, gradients(), gradients, steps=2, backend="torch")


def test_a_copy_of_an_iterate_waits_for_the_pass_that_overwrites_it():
    """Sums along axes read a transposed iterate through a copy."""

    def formula(grad, param, count, average):
        x = grad * 2
        for _ in range(8):
            x = x - 0.3 * grad.tanh() * x.mean(-1, keepdim=True)
        return x, x + average

    def transposed(_=None):
        return [torch.randn(5, 5).T]

    follow(Formula(formula), transposed(), transposed, steps=2, backend="torch")

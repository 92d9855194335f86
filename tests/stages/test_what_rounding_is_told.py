"""A user's stage can say all that a built-in one does about rounding, and gets the same."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.pure import eager_step

BF16 = torch.bfloat16


def run(tx, weight, grads, step=None):
    state = tx.init(weight)
    for grad in grads:
        weight, state = (step or (lambda *args: eager_step(tx, *args)))(weight, grad, state)
    return weight, state


class Moments(NamedTuple):
    mu: Any
    v: Any


@dataclass(frozen=True)
class Maximum(fo.Rule):
    State = Moments

    def update_leaf(self, grad, param, shared, mu, v):
        mu, v = 0.9 * mu + 0.1 * grad, torch.maximum(0.999 * v, grad.abs())
        return mu / v, mu, v


class Root(Maximum):
    properties = fo.Properties(squares=("v",))

    def update_leaf(self, grad, param, shared, mu, v):
        mu, v = 0.9 * mu + 0.1 * grad, 0.9 * v + 0.1 * grad * grad
        return mu / v.sqrt(), mu, v


def test_a_slot_is_no_square_for_being_named_v():
    grad = 10 ** torch.linspace(-8, 0, 128).repeat(32)
    grad[::2] *= -1
    ours, wide = [
        run(tx, torch.zeros(4096), [grad] * 10)[0] for tx in (fo.compact(Maximum()), Maximum())
    ]
    assert (ours / wide).max() < 4


def test_a_slot_that_is_said_to_be_a_square_has_its_range():
    grad = torch.full((4096,), 0.003)
    grad[::128] = 1
    ours, wide = [run(tx, torch.zeros(4096), [grad] * 10)[0] for tx in (fo.compact(Root()), Root())]
    assert_close(ours.mean(), wide.mean(), rtol=0.1, atol=0)


@dataclass(frozen=True)
class LastPlace(fo.Rule):
    rounds: bool = True
    needs_params = True
    properties = fo.Properties(rounds_while="rounds")

    def update_leaf(self, grad, param, shared):
        return grad * (2.0 if self.rounds else 1.0)


def test_a_users_stage_may_see_16_bits_inside_flatten():
    def last_place(updates, params):
        return torch.full_like(updates, torch.finfo(params.dtype).eps)

    tx = fo.flatten(fo.stateless(last_place, properties=fo.Properties(sees_rounding=True)))
    params = [torch.ones(2, dtype=BF16)]
    assert run(tx, params, [params])[0][0].tolist() == [1 + 2**-7] * 2


@pytest.mark.parametrize("rounds", [False, True])
def test_only_a_rounding_stage_takes_the_rounding_over(rounds):
    said = fo.Properties(comes_last=True, sees_rounding=rounds)
    tx = fo.chain(LastPlace(), fo.stateless(lambda updates, _: updates, properties=said))
    assert run(tx, torch.zeros(1), [torch.ones(1)])[0] == (1 if rounds else 2)


class Mean(NamedTuple):
    count: torch.Tensor
    mu: Any


class SlowMean(fo.Rule):
    State = Mean

    def init_slot(self, name, param):
        return torch.zeros_like(param, dtype=BF16)

    def update_leaf(self, grad, param, shared, mu):
        mu = mu + 0.01 * (grad - mu)
        return mu, mu


SLOW = {
    "adam": fo.adam(1.0, b1=0.99, mu_dtype=BF16),
    "injected": fo.inject_hyperparams(fo.adam)(1.0, b1=0.99, mu_dtype=BF16),
    "lion": fo.lion(1.0, mu_dtype=BF16),
    "a user's": SlowMean(),
}


@pytest.mark.parametrize("name", SLOW)
@pytest.mark.parametrize("backend", [None, "torch", pytest.param("auto", marks=pytest.mark.slow)])
def test_a_slow_moment_in_16_bits_reaches_its_mean(name, backend):
    """To the nearest, it stops at 0.8."""
    step = backend and fo.fuse(SLOW[name], backend=backend)
    state = run(SLOW[name], torch.zeros(8), [torch.ones(8)] * 300, step)[1]
    mu = fo.tree.get(state, "mu")
    assert_close(mu.float(), torch.full((8,), 1 - 0.99**300), rtol=0, atol=0.02)


def test_a_fast_moment_is_rounded_to_the_nearest():
    grad = torch.linspace(1, 2, 64)
    ours, wide = [run(fo.scale_by_adam(mu_dtype=x), grad, [grad])[1].mu for x in (BF16, None)]
    assert torch.equal(ours, wide.to(BF16))

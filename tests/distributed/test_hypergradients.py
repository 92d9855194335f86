"""A plain hyperparameter gets its whole gradient on every rank, however the leaves are sharded."""

from dataclasses import dataclass

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.sharding import collectives, spread, whole

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Centred(fo.Rule):
    gain: object

    def update_leaf(self, grad, param, shared):
        return self.gain * (grad - self.gain * grad.mean(0, keepdim=True))


@dataclass(frozen=True)
class Normalized(fo.Stage):
    gain: object

    def update(self, updates, state, params):
        factor = self.gain / fo.tree.norm(updates)
        return fo.tree.map(lambda u: u * factor, updates), state


CHAINS = {
    "adamw": lambda h: fo.adamw(h, b1=1 - h, b2=1 - h**2, eps=h, weight_decay=h),
    "schedule": lambda h: fo.sgd(lambda count: h / (1 + count), momentum=h),
    "injected": lambda h: fo.inject_hyperparams(fo.lion)(learning_rate=h, weight_decay=h),
    "clip": lambda h: fo.chain(fo.scale(1 + h), fo.clip_by_global_norm(h), fo.sgd(h)),
    "guarded window": lambda h: fo.accumulate(fo.apply_if_finite(fo.sgd(h)), 2),
    "lamb": lambda h: fo.lamb(h, b1=1 - h, weight_decay=h),
    "adafactor": lambda h: fo.adafactor(h, 2),
    "muon": lambda h: fo.contrib.muon(h, beta=1 - h),
    "a rule with means": Centred,
    "a stage with a norm": Normalized,
}


def hypergradients(name, place, twice=False):
    generator = torch.Generator().manual_seed(0)
    shapes = {"matrix": (5, 4), "one row": (1, 3), "plain": (3,)}
    params = {k: torch.randn(s, generator=generator).double() for k, s in shapes.items()}
    params = {k: x if k == "plain" else place(x) for k, x in params.items()}
    h = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    tx = CHAINS[name](h)
    state = tx.init(params)
    for _ in range(2):
        params, state = fo.step(tx, params, fo.tree.map(torch.sin, params), state)
    loss = sum((x**3).sum() for x in whole(params).values())
    (first,) = torch.autograd.grad(loss, h, create_graph=twice)
    return (first, *torch.autograd.grad(first, h)) if twice else (first,)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
@ranks.on(2)
def test_the_rate_of_sgd(compiled):
    w = spread([1.0, 2.0, 3.0, 4.0], ranks.mesh(), Shard(0))

    def step(rate, w):
        tx = fo.sgd(rate)
        return fo.step(tx, w, w, tx.init(w))[0]

    rate = torch.tensor(0.1, requires_grad=True)
    step = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    step(rate, w).square().sum().full_tensor().backward()
    assert_close(rate.grad, torch.tensor(-54.0))


@pytest.mark.full
@ranks.on(2)
def test_a_compiled_norm():
    w = spread([3.0, 4.0], ranks.mesh(), Shard(0)).requires_grad_()
    torch.compile(fo.global_norm, backend="aot_eager", fullgraph=True)([w]).backward()
    assert_close(w.grad.full_tensor(), torch.tensor([0.6, 0.8]))


@pytest.mark.parametrize("name", CHAINS)
@ranks.on(2)
def test_any_chain_on_uneven_and_empty_shards(name):
    found = hypergradients(name, lambda x: spread(x, ranks.mesh(), Shard(0)))
    assert [type(x) for x in found] == [torch.Tensor] * len(found)
    assert_close(found, hypergradients(name, torch.clone))


@pytest.mark.full
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("first", [Shard(1), Replicate()], ids=str)
@ranks.on(4)
def test_any_chain_on_a_grid(name, first):
    found = hypergradients(name, lambda x: spread(x, ranks.mesh(2, 2), first, Shard(0)))
    assert_close(found, hypergradients(name, torch.clone))


@ranks.on(2)
def test_a_second_derivative_is_right_where_torchs_own_is():
    w = spread([1.0, 2.0], ranks.mesh(), Shard(0)).requires_grad_()
    (slope,) = torch.autograd.grad(w.full_tensor().pow(3).sum(), w, create_graph=True)
    (bend,) = torch.autograd.grad(slope.to_local().sum(), w, materialize_grads=True)
    torchs_is_right = bend.full_tensor().tolist() == [6, 12]
    assert torchs_is_right or torch.__version__ < "2.13"
    found = hypergradients("clip", lambda x: spread(x, ranks.mesh(), Shard(0)), twice=True)
    wanted = hypergradients("clip", torch.clone, twice=True)
    assert_close(found[: 1 + torchs_is_right], wanted[: 1 + torchs_is_right])


@ranks.on(2)
def test_a_gradient_for_the_leaves_alone_sends_nothing():
    w = spread([1.0, 2.0], ranks.mesh(), Shard(0)).requires_grad_()
    tx = fo.adamw(torch.tensor(0.1))
    with collectives() as calls:
        fo.step(tx, w, 2 * w, tx.init(w))[0].to_local().sum().backward()
    assert not calls and w.grad is not None

"""Reshapes, transposes and thin products stay on a rule's local shards."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from research_rules import Apollo, Dion
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import funcopt as fo
from funcopt._core import sharing
from tests.support import ranks
from tests.support.pure import eager_step
from tests.support.sharding import collectives, layouts, spread, stepper, whole
from tests.support.users_stages import Of

HEADS = 4


def thin(g, axis):
    return torch.arange(2.0 * g.shape[axis], dtype=g.dtype).cos().view(-1, 2)


def by_heads(g):
    heads = g.view(HEADS, -1, g.shape[1])
    return (heads / heads.square().mean((1, 2), keepdim=True).sqrt()).view(g.shape)


def cholesky_qr(g):
    p = g @ thin(g, 1)
    factor = torch.linalg.cholesky(p.T @ p + torch.eye(2, dtype=g.dtype))
    return p @ torch.linalg.inv(factor).T @ thin(g, 1).T


def overwritten(g):
    p = g @ thin(g, 1)
    back = p @ thin(g, 1).T
    p.mul_(3)
    return g + back * p.sum()


LOCAL = {
    "heads": by_heads,
    "permuted": lambda g: (
        (g.view(HEADS, -1, g.shape[1]).permute(2, 0, 1).exp()).movedim(0, 2).flatten(0, 1)
    ),
    "right": lambda g: (g @ thin(g, 1)).tanh() @ thin(g, 1).T,
    "left": lambda g: 2 * (thin(g, 0) @ (thin(g, 0).T @ g).tanh()) - 1,
    "power": lambda g: g * (g.T @ (g @ thin(g, 1)[:, 0])),
    "qr": lambda g: (q := torch.linalg.qr(g @ thin(g, 1)).Q) @ (q.T @ g),
    "cholesky": cholesky_qr,
    "added": lambda g: torch.addmm(g, g @ thin(g, 1), thin(g, 1).T, beta=0.5, alpha=-2),
    "einsum": lambda g: torch.einsum(
        "ir,jr->ij", torch.einsum("ij,jr->ir", g, thin(g, 1)), thin(g, 1)
    ),
    "drawn": lambda g: (
        g + fo.tree.random_like(1, g) * fo.tree.random_like(2, g.new_empty(g.shape[1]))
    ),
    "overwritten": overwritten,
}
WHOLE = {
    "gram": lambda g: g @ (g.T @ g) / 10,
    "flat": lambda g: g.flatten().cumsum(0).view(g.shape),
    "across shards": lambda g: (g.view(3, -1) / g.view(3, -1).norm(dim=1, keepdim=True)).view(
        g.shape
    ),
}
PLACED = {
    2: [(Shard(0),), (Shard(1),), (Replicate(),)],
    4: [
        (Shard(0), Shard(1)),
        (Shard(0), Shard(0)),
        (Replicate(), Shard(0)),
        (_StridedShard(0, split_factor=2), Shard(0)),
    ],
}


def placed(x, placements):
    mesh = ranks.mesh(*[2] * len(placements))
    copies = DTensor.from_local(x.clone(), mesh, [Replicate()] * mesh.ndim)
    return copies.redistribute(mesh, placements)


def takes_whole_leaves(tx, path, shape, placements):
    """It also checks the step against one process."""
    plain = [torch.randn(shape, dtype=torch.float64) for _ in placements]
    params, grads = ([placed(x, p) for x, p in zip(plain, placements)] for _ in range(2))
    step, state = stepper(path, tx), tx.init(params)
    before = layouts((params, state))
    with mock.patch.object(sharing, "map_whole", wraps=sharing.map_whole) as shared_out:
        found = step(params, grads, state)
    assert layouts(found) == before
    wanted = eager_step(tx, plain, plain, tx.init(plain))
    assert_close(whole(found), wanted, msg=lambda text: f"{tx}: {text}")
    return shared_out.called if path == "step" else "fallback" in step.explain()


def check_formulas(path):
    placements = PLACED[torch.distributed.get_world_size()]
    for name, formula in (LOCAL | WHOLE).items():
        assert takes_whole_leaves(Of(formula), path, (24, 9), placements) == (name in WHOLE), name


@pytest.mark.full(path="step")
@pytest.mark.full(path="fuse")
@pytest.mark.parametrize("path", ["step", "torch", "fuse"])
@ranks.on(2)
def test_formulas(path):
    check_formulas(path)


@pytest.mark.full
@pytest.mark.parametrize("path", ["step", "torch"])
@ranks.on(4)
def test_formulas_on_a_mesh(path):
    check_formulas(path)
    for tx in (Dion(1 / 4), Apollo(2), AdamMini()):
        assert not takes_whole_leaves(tx, path, (16, 9), PLACED[4][1:])
    for tx in (Dion(1 / 4), Apollo(2)):  # the last rank's shard is empty
        assert not takes_whole_leaves(tx, path, (9, 17), PLACED[4][:3])


@dataclass(frozen=True)
class AdamMini(fo.Rule):
    """One second moment for each head."""

    State = fo.ScaleByAdamState

    def init_slot(self, name, param):
        zeros = super().init_slot(name, param)
        return zeros.new_zeros(HEADS, 1) if name == "nu" else zeros

    def update_leaf(self, grad, param, count, mu, nu):
        mu = mu.lerp(grad, 0.1)
        nu = nu.lerp(grad.view(HEADS, -1).square().mean(1, keepdim=True), 0.01)
        return (mu.view(HEADS, -1) / nu.sqrt()).view(grad.shape), mu, nu


@pytest.mark.parametrize("path", ["step", "torch"])
@ranks.on(2)
def test_what_is_sent_is_small_and_shared_by_the_leaves(path):
    def sent(tx, leaves):
        params = [spread(torch.randn(64, 64), ranks.mesh(), Shard(0)) for _ in range(leaves)]
        step, grads = stepper(path, tx), fo.tree.map(torch.clone, params)
        params, state = step(params, grads, tx.init(params))
        with (
            collectives() as calls,
            mock.patch.object(sharing, "teams", wraps=sharing.teams) as teams,
        ):
            step(params, grads, state)
        assert not teams.called
        return len(calls), sum(size for _, size in calls) / (leaves * 64 * 64 * 4)

    for tx, count, part in ((AdamMini(), 1, 0.01), (Apollo(), 2, 0.1), (Dion(), 2, 1 / 8)):
        calls, share = sent(tx, 2)
        assert calls == count and 0 < share <= part, (tx, calls, share)


@pytest.mark.full
@ranks.on(2)
def test_a_rank_multiplies_only_its_own_rows():
    def flops(params):
        state = Dion().init(params)
        with FlopCounterMode(display=False) as counter:
            eager_step(Dion(), params, params, state)
        return counter.get_total_flops()

    x = torch.randn(64, 64)
    assert 0 < flops([spread(x, ranks.mesh(), Shard(0))]) <= 0.55 * flops([x])


@ranks.on(2)
def test_derivatives_and_autocast():
    tx, x = Of(LOCAL["right"]), torch.randn(24, 9)

    def slope(x):
        moves = tx.update([x.requires_grad_()], fo.EmptyState())[0]
        return whole(torch.autograd.grad(whole(moves)[0].square().sum(), x))

    assert_close(slope(spread(x, ranks.mesh(), Shard(1))), slope(x.clone()), rtol=1e-4, atol=1e-3)
    with torch.autocast("cpu"):
        found = tx.update([spread(x, ranks.mesh(), Shard(0))], fo.EmptyState())[0]
    assert_close(whole(found), tx.update([x], fo.EmptyState())[0])

"""What the shape machinery does on DTensors, beyond giving the unsharded values."""

from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import funcopt as fo
from funcopt._distributed import groups, layout
from funcopt._stages import muon
from tests.support import ranks
from tests.support.grid import LEAVES, gathered, spread, wholes
from tests.support.sharding import alone

pytestmark = pytest.mark.slow


class WhiteningState(NamedTuple):
    average: Any
    gram: Any


@dataclass(frozen=True)
class Whitening(fo.Rule):
    """A user's rule with a slot like the leaf, and a plain one of another shape."""

    State = WhiteningState
    elementwise = False
    needs_params = True

    def init_slot(self, name, param):
        if name == "gram":
            return torch.eye(param.shape[0], dtype=param.dtype)
        return super().init_slot(name, param)

    def update_leaf(self, grad, param, shared, average, gram):
        average, gram = 0.5 * average + grad + param, gram + grad @ grad.mH
        return torch.linalg.solve(gram, average), average, gram


STAGES = {
    "muon": lambda: fo.contrib.muon(0.1),
    "rule": Whitening,
    "adafactor": lambda: fo.adafactor(0.1, 3),
    "sm3": lambda: fo.sm3(0.1),
    "centralize": fo.centralize,
    "units": lambda: fo.adaptive_grad_clip(0.9),
    "lbfgs": lambda: fo.lbfgs(0.1, 2, linesearch=None),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", STAGES)
@ranks.on(4)
def test_any_placement_gives_the_unsharded_run_and_gathers_nothing(name, dtype):
    tx, params = STAGES[name](), wholes(0, dtype)
    sharded = spread(params)
    state, sharded_state = tx.init(params), tx.init(sharded)
    for step in (1, 2, 3):
        grads = wholes(step, dtype)
        missing = {"twice": None} if step == 2 else {}
        params, state = fo.step(tx, params, grads | missing, state)
        grads = spread(grads) | missing
        with mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError):
            sharded, sharded_state = fo.step(tx, sharded, grads, sharded_state)
    assert_close(gathered(sharded), params)
    assert_close(gathered(sharded_state), state)
    for key, (_, placements) in LEAVES.items():
        assert getattr(sharded[key], "placements", None) == placements


@pytest.mark.parametrize("name", ["adafactor", "sm3", "centralize", "units"])
@ranks.on(4)
def test_statistics_take_one_collective_for_each_mesh_dimension(name):
    tx = fo.scale_by_factored_rms(True, 0.8, 0, 1) if name == "adafactor" else STAGES[name]()
    params = spread(wholes(0))
    state = tx.init(params)
    with mock.patch.object(groups, "all_reduce", wraps=groups.all_reduce) as reduce:
        tx.update(params, state, params)
    assert reduce.call_count == 2


def matrices_worked_on(placement):
    """How many of six matrices this rank orthogonalises."""
    generator = torch.Generator().manual_seed(0)
    plain = [torch.randn(6, 4, generator=generator) for _ in range(6)]
    tx = fo.contrib.scale_by_muon(group=dist.group.WORLD if placement is None else None)
    grads = plain
    if placement is not None:
        copies = [DTensor.from_local(x, ranks.mesh(), [Replicate()]) for x in plain]
        grads = [x.redistribute(placements=[placement]) for x in copies]
    with mock.patch.object(muon, "orthogonalized", wraps=muon.orthogonalized) as work:
        updates, _ = tx.update(grads, tx.init(grads))
    unshared = fo.contrib.scale_by_muon()
    assert_close(gathered(updates), unshared.update(plain, unshared.init(plain))[0])
    return sum(type(call.args[0]) is torch.Tensor for call in work.call_args_list)  # no stand-in


@pytest.mark.parametrize("placement", [Shard(0), Replicate(), None], ids=str)
def test_ranks_share_out_muons_matrices(placement):
    assert ranks.run(4, matrices_worked_on, placement) == [2, 2, 1, 1]


@ranks.on(4)
def test_muon_on_dtensors_is_differentiable():
    def slopes(grads):
        tx, grads = fo.contrib.scale_by_muon(), fo.tree.map(lambda g: g.requires_grad_(), grads)
        updates = gathered(tx.update(grads, tx.init(grads))[0])
        return torch.autograd.grad(
            sum((u**3).sum() for u in updates.values()), list(grads.values())
        )

    assert_close(gathered(slopes(spread(wholes(1)))), slopes(wholes(1)))


@ranks.on(4)
def test_lbfgs_searches_along_dtensors():
    def loss(params):
        return sum((layout.gather(p) ** 4).sum() for p in params.values())

    def run(params):
        tx, value_and_grad = fo.lbfgs(), fo.value_and_grad_from_state(loss)
        state = tx.init(params)
        for _ in range(3):
            value, grad = value_and_grad(params, state=state)
            params, state = fo.step(tx, params, grad, state, value=value, grad=grad, value_fn=loss)
        return gathered(params)

    with alone():
        expected = run(wholes(0))
    assert_close(run(spread(wholes(0))), expected)

"""Users' rules and stages give the unsharded result on DTensors."""

from dataclasses import dataclass

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import funcopt as fo
from funcopt._distributed import groups
from tests.support import ranks
from tests.support import sharding as common
from tests.support.grid import gathered, spread, wholes
from tests.support.pure import eager_step
from tests.support.users_stages import REDUCING, SIGNED, WHOLE, Galore, Of, RowAdam, Spikes, Trust
from tests.support.writes import OTHERS, PER_ELEMENT, OfGradient, OfGradients

pytestmark = pytest.mark.slow


def compare(tx, path, steps=2, dtype=torch.float64, tolerance=1e-9):
    step, expected = common.stepper(path, tx), wholes(0, dtype)
    params = spread(expected)
    state, expected_state = tx.init(params), tx.init(expected)
    before = common.layouts((params, state))
    for i in range(steps):
        expected, expected_state = eager_step(tx, expected, wholes(1 + i, dtype), expected_state)
        params, state = step(params, spread(wholes(1 + i, dtype)), state)
    assert common.layouts((params, state)) == before
    assert_close(
        gathered(params), expected, rtol=tolerance, atol=tolerance, msg=lambda m: f"{tx} {m}"
    )
    return step


@pytest.mark.full(path="step")
@pytest.mark.parametrize("path", ["step", "torch"])
@ranks.on(4)
def test_formulas_on_a_mesh(path):
    for formula in REDUCING.values():
        step = compare(Of(formula), path)
        assert path == "step" or "fallback" not in step.explain()
    for formula in WHOLE.values():
        step = compare(Of(formula), path)
        assert path == "step" or "Of needs whole leaves" in step.explain()
    for formula in SIGNED.values():
        compare(Of(formula), path, dtype=torch.float32, tolerance=1e-4)
        compare(Of(formula), path)


@pytest.mark.full(path="fuse")
@pytest.mark.parametrize("path", ["step", "fuse", pytest.param("compile", marks=pytest.mark.full)])
@pytest.mark.parametrize("number", range(5))
@ranks.on(4)
def test_slots_and_stages_on_a_mesh(path, number):
    tx = (RowAdam(), RowAdam(keepdim=False), Trust(), Spikes(5.0), Of(torch.tanh))[number]
    step = compare(tx, path, tolerance=1e-6)
    assert path != "fuse" or "fallback" not in step.explain()


@pytest.mark.parametrize("path", ["step", pytest.param("fuse", marks=pytest.mark.full)])
@ranks.on(4)
def test_a_rule_that_factorises_on_a_mesh(path):
    compare(fo.masked(Galore(), ~fo.match("thin")), path, steps=4)


@pytest.mark.parametrize("path", ["step", "fuse"])
@ranks.on(2)
def test_the_leaves_share_their_collectives(path):
    def count(tx, leaves):
        params = [
            common.spread(torch.ones(3 + i, 4), ranks.mesh(), Shard(0)) for i in range(leaves)
        ]
        step, grads = common.stepper(path, tx), fo.tree.ones_like(params)
        params, state = step(params, grads, tx.init(params))
        with common.collectives() as calls:
            step(params, grads, state)
        return len(calls)

    assert count(Of(torch.tanh), 6) == 0
    for tx in (Of(REDUCING["cautious"]), RowAdam()):
        assert 0 < count(tx, 6) == count(tx, 2) <= (2 if path == "fuse" else 4)


@ranks.on(2)
def test_a_compiled_rule_sees_the_whole_leaf():
    tx, whole = fo.chain(Of(torch.tanh), Of(REDUCING["centred"])), torch.arange(6.0).view(3, 2)
    params = [common.spread(whole, ranks.mesh(), Shard(0))]
    got = common.stepper("compile", tx)(params, params, tx.init(params))[0]
    assert_close(common.whole(got), fo.step(tx, [whole], [whole], tx.init([whole]))[0])


@ranks.on(2)
def test_a_slot_that_keeps_a_sharded_axis_is_sharded():
    params = [common.spread(torch.ones(6, 4), ranks.mesh(), Shard(axis)) for axis in (0, 1)]
    for keepdim in (False, True):
        by_rows, by_columns = RowAdam(keepdim).init(params).nu
        assert by_rows.to_local().numel() == 3 and type(by_columns) is torch.Tensor


class StartsAtItsSum(fo.Rule):
    State = fo.TraceState

    def init_slot(self, name, param):
        return param.detach().sum()

    def update_leaf(self, grad, param, shared, total):
        return grad * total.square(), total + 1


class StartAtTheirSums(fo.Stage):
    def init(self, params):
        return {name: p.detach().sum() for name, p in params.items()}

    def update(self, updates, state, params):
        return {k: u * state[k].square() for k, u in updates.items()}, fo.tree.map(abs, state)


@pytest.mark.parametrize("path", ["step", "torch"])
@ranks.on(4)
def test_a_state_that_starts_as_a_reduction_of_its_leaf(path):
    compare(StartsAtItsSum(), path)
    compare(StartAtTheirSums(), path)


@pytest.mark.full
@ranks.on(4)
def test_totals_along_the_rows_of_a_strided_shard_compile():
    tx, whole = RowAdam(), {"strided": wholes(0)["strided"]}
    params = {"strided": spread(wholes(0))["strided"]}
    torch.compiler.reset()
    step = torch.compile(lambda *args: fo.step(tx, *args), backend="eager", fullgraph=True)
    wanted = eager_step(tx, whole, whole, tx.init(whole))[0]
    assert_close(gathered(step(params, params, tx.init(params))[0]), wanted)


@pytest.mark.parametrize("path", ["step", "torch"])
@ranks.on(2)
def test_writes_to_temporaries_on_uneven_shards(path):
    cases = [(OfGradient, name, fn) for name, fn in (PER_ELEMENT | OTHERS).items()]
    cases += [(OfGradients, "stage", OTHERS["normalised"])]
    cases += [(OfGradient, "vector", lambda g: g * g[:, 0].clone().cumsum_(0).sum())]
    cases += [(OfGradient, "picked", lambda g: g - g[g > 0].mean())]
    whole = [torch.randn(n, 3, generator=torch.Generator().manual_seed(n)) for n in (5, 4)]
    for kind, name, fn in cases:
        tx, leaves = kind(fn), [common.spread(x, ranks.mesh(), Shard(0)) for x in whole]
        found = common.stepper(path, tx)([x.clone() for x in leaves], leaves, tx.init(leaves))[0]
        expected = eager_step(tx, whole, whole, tx.init(whole))[0]
        assert_close(common.whole(found), expected, rtol=1e-4, atol=1e-4, msg=name)


@pytest.mark.parametrize("path", ["step", "torch", pytest.param("compile", marks=pytest.mark.full)])
@ranks.on(2)
def test_a_write_to_a_sharded_vector(path):
    tx = OfGradient(lambda g: g * g.clone().cumsum_(0).sum())
    for size, total in ((4, 10), (5, 20)):
        grads = [common.spread(torch.arange(float(size)), ranks.mesh(), Shard(0))]
        found = common.stepper(path, tx)([grads[0] * 0], grads, tx.init(grads))[0]
        assert common.whole(found)[0].tolist() == [k * total for k in range(size)]


class OfElements(OfGradient):
    elementwise = True


@dataclass(frozen=True)
class OfOneDraw(fo.Rule):
    def shared(self, count):
        return torch.rand(())

    def update_leaf(self, grad, param, shared):
        return grad * shared


@pytest.mark.parametrize(
    "path", ["step", "torch", "autograd", pytest.param("compile", marks=pytest.mark.full)]
)
@ranks.on(2)
def test_replicas_stay_equal_under_draws(path):
    def noisy(g):
        return g + torch.randn_like(g)

    plain = fo.GradientTransformation(
        lambda _: fo.EmptyState(), lambda u, s, p: (fo.tree.map(noisy, u), s)
    )
    stages = [OfGradient(noisy), OfElements(noisy), OfGradients(noisy), fo.pure(plain)]
    stages += [OfGradient(lambda g: g * torch.rand(())), OfOneDraw()]
    for tx in stages:
        step = common.stepper("step" if path == "autograd" else path, tx)
        runs = []
        for stepper in (step, common.stepper("step", tx))[: 1 + (path == "torch")]:
            torch.manual_seed(torch.distributed.get_rank())
            params = [common.spread(torch.zeros(n), ranks.mesh()) for n in (3, (2, 2))]
            params.append(common.spread(torch.zeros(5), ranks.mesh(), Shard(0)))
            for _ in range(2):
                grads = [torch.ones_like(x).requires_grad_(path == "autograd") for x in params]
                params = stepper(params, grads, tx.init(params))[0]
            runs.append(common.whole(params))
            for x in params[:2]:
                first, second = groups.all_gather(x.to_local().detach(), ranks.mesh().get_group())
                assert torch.equal(first, second) and (first != 2).all(), stages.index(tx)
        assert_close(runs[0], runs[-1], msg=repr(tx))

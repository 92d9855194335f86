"""What a stage reads from its own rank's batch is averaged, or its left-out group is refused."""

import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.sharding import spread, stepper, whole

pytestmark = pytest.mark.slow

LEFT_OUT = r"is left out in a job of 2 ranks.*torch.distributed.group.WORLD.*=None"


def sam(**given):
    named = {"batch_axis_name": given["group"]} if given else {}
    return fo.contrib.sam(fo.sgd(0.1), fo.sgd(0.1), opaque_mode=True, **named)


def searching(search):
    return lambda **given: fo.chain(fo.sgd(1.0), search(8, **given))


STAGES = {
    "sophia": lambda **given: fo.contrib.sophia(0.1, gamma=50.0, update_interval=2, **given),
    "hutchinson": lambda **given: fo.chain(
        fo.contrib.hutchinson_estimator_diag_hessian(**given), fo.sgd(0.01)
    ),
    "sam": sam,
    "zoom": searching(fo.scale_by_zoom_linesearch),
    "backtracking": searching(fo.scale_by_backtracking_linesearch),
    "polyak": fo.polyak_sgd,
    "momo": fo.contrib.momo,
    "momo_adam": lambda **given: fo.contrib.momo_adam(1.0, **given),
    "plateau": lambda **given: fo.chain(
        fo.sgd(0.1), fo.contrib.reduce_on_plateau(patience=1, atol=1.0, **given)
    ),
}


def loss_on(*batches):
    def loss(params, gathers=True):
        w = (whole(params) if gathers else params)["w"]
        return sum((1 + 3 * b) * (w - b).pow(4).sum() / 4 for b in batches) / len(batches)

    return loss


def trained(tx, loss, path="step", place=torch.clone):
    """Steps on the gradient of both batches, with extras that come from `loss`."""
    params = {"w": place(torch.tensor([0.5, 1.5, -0.5], dtype=torch.float64))}
    state, step = tx.init(params), stepper(path, tx)

    def gradient(loss, params):
        return {"w": place(torch.func.grad(loss)(whole(params))["w"])}

    for _ in range(4):
        grads = gradient(loss_on(0, 1), params)
        extra = {"value_fn": loss, "value": loss(params), "grad": grads}
        extra["obj_fn"] = lambda point: loss(point, gathers=False)
        extra["grad_fn"] = lambda point, number: gradient(loss, point)
        extra = {name: x for name, x in extra.items() if name in tx._extras()}
        params, state = step(params, grads, state, **extra)
    return whole(params)


@pytest.mark.parametrize("name", STAGES)
@ranks.on(2)
def test_replicas_take_the_steps_of_one_process(name):
    make, own = STAGES[name], loss_on(dist.get_rank())
    wanted = trained(make(group=None), loss_on(0, 1))
    assert not torch.allclose(trained(make(group=None), loss_on(0))["w"], wanted["w"])
    assert_close(trained(make(group=dist.group.WORLD), own), wanted)
    assert_close(trained(make(), own, place=lambda x: spread(x, ranks.mesh(), Replicate())), wanted)
    with pytest.raises(ValueError, match=LEFT_OUT):
        trained(pickle.loads(pickle.dumps(make())), own)


@pytest.mark.parametrize("name", ["sophia", "polyak"])
@pytest.mark.parametrize("path", ["torch", pytest.param("compile", marks=pytest.mark.full)])
@ranks.on(2)
def test_on_the_other_paths(name, path):
    make, own = STAGES[name], loss_on(dist.get_rank())
    wanted = trained(make(group=None), loss_on(0, 1))
    assert_close(trained(make(group=dist.group.WORLD), own, path), wanted)
    with pytest.raises(Exception, match="is left out"):
        trained(make(), own, path)


@ranks.on(2)
def test_shards_step_on_the_mean_of_the_ranks_losses():
    own = loss_on(dist.get_rank())
    found = trained(fo.polyak_sgd(), own, place=lambda x: spread(x, ranks.mesh(), Shard(0)))
    assert_close(found, trained(fo.polyak_sgd(group=None), loss_on(0, 1)))


@pytest.mark.parametrize("path", ["step", "torch"])
@ranks.on(2)
def test_a_condition_on_the_loss_must_hold_on_all_ranks(path):
    def run(loss, **given):
        tx = fo.conditionally_mask(fo.sgd(1.0), lambda step, loss: loss < 10, True, **given)
        return stepper(path, tx)(torch.ones(1), torch.ones(1), tx.init(torch.ones(1)), loss=loss)[0]

    assert run(dist.get_rank(), group=dist.group.WORLD) == 0
    assert run(20 * dist.get_rank(), group=dist.group.WORLD) == 1
    with pytest.raises(ValueError, match=LEFT_OUT):
        run(0)


@ranks.on(2)
def test_sam_on_a_closure_under_ddp_needs_no_group():
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer, first = fo.Optimizer(model, sam(), fused=False), model.module.weight.clone()

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.full((2,), 1.0 + dist.get_rank())).square().sum()).backward()
        return loss

    optimizer.step(closure)
    dist.all_gather(both := [torch.empty_like(first) for _ in range(2)], model.module.weight.data)
    assert torch.equal(*both) and not torch.equal(both[0], first)


def window(tx, counts, path="step", means=(1.0, 3.0)):
    params, step = torch.zeros(1), stepper(path, tx)
    state = tx.init(params)
    for mean, count in zip(means, counts):
        extra = {} if count is None else {"count": torch.tensor(count)}
        params, state = step(params, torch.tensor([mean]), state, **extra)
    return params.item()


@pytest.mark.parametrize("path", ["step", "torch", pytest.param("compile", marks=pytest.mark.full)])
@ranks.on(2)
def test_counts_need_a_group(path):
    counts = [(1, 9), (9, 1)][dist.get_rank()]
    with pytest.raises(Exception, match="`group` is left out"):
        window(fo.accumulate(fo.sgd(1.0), 2), counts, path)
    assert window(fo.accumulate(fo.sgd(1.0), 2), (None, None), path) == -2


@ranks.on(2)
def test_counts_that_weigh_nothing_need_none():
    counts, sgd, world = [(0, 9), (9, 1)][dist.get_rank()], fo.sgd(1.0), dist.group.WORLD
    assert window(fo.accumulate(sgd, 2, loss="sum"), counts) == -4
    assert window(fo.accumulate(sgd, 2, group=None), (1, 9)) == pytest.approx(-2.8)
    assert window(fo.accumulate(fo.accumulate(sgd, 2), 1), (None, None)) == -2
    nested = fo.accumulate(fo.accumulate(sgd, 2), 1, group=world)
    assert window(nested, [(1, 9), (9, 1)][dist.get_rank()]) == pytest.approx(-2)
    for tx in (
        fo.accumulate(sgd, 2, loss="sum", target="mean"),
        fo.accumulate(fo.accumulate(sgd, 2), 1, loss="sum"),
    ):
        with pytest.raises(ValueError, match=LEFT_OUT):
            window(tx, counts)


@ranks.on(2)
def test_a_window_round_a_shared_noise_needs_a_group():
    noise = fo.privacy.add_noise(1.0, 1.0, 1, group=dist.group.WORLD)
    with pytest.raises(ValueError, match=LEFT_OUT):
        fo.accumulate(noise, 1, loss="sum").init(torch.zeros(1))
    with pytest.raises(ValueError, match="knows nothing of ranks"):
        fo.MultiSteps(noise, 1, use_grad_mean=False).init(torch.zeros(1))

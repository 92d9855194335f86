"""Private training on real gloo ranks."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from funcopt.privacy import PoissonSampler, add_noise, clipped_grad
from tests.support import ranks
from tests.support.pure import eager_step


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.full)])
@ranks.on(2)
def test_data_parallel_ranks_take_the_steps_of_one_process(fused):
    group, data, start = dist.group.WORLD, torch.randn(11, 6), {"w": torch.randn(5, 6)}
    grad_fn = clipped_grad(lambda p, x: F.linear(x, p["w"]).sin().sum())
    noisy = add_noise(1.0, 1.0, 2.2, group=group)
    tx = fo.accumulate(noisy, every=2, loss="sum", group=group)
    step = fo.fuse(tx) if fused else lambda *args: eager_step(tx, *args)
    params, state = start, tx.init(start)
    alone = add_noise(1.0, 1.0, 2.2, group=None)
    wanted, alone_state, sizes = start, state.inner_opt_state, []
    for own in PoissonSampler(len(data), 0.2, steps=8, key=0, group=group):
        for part in data[own].tensor_split(2):
            params, state = step(params, grad_fn(params, part)[0], state)
        everyone = [i for indices in gathered(own) for i in indices]
        grads, _ = grad_fn(wanted, data[everyone])
        wanted, alone_state = eager_step(alone, wanted, grads, alone_state)
        assert_close(params, wanted, rtol=1e-4, atol=1e-4)
        wanted = params
        sizes.append(len(own))
    assert_close(*gathered(params), rtol=0, atol=0)
    assert min(sizes) == 0 < max(sizes)


@ranks.on(2)
def test_the_ranks_batches_are_one_poisson_batch():
    present = torch.zeros(2000, 5)
    for row, own in zip(present, PoissonSampler(5, 0.5, 2000, key=0, group=dist.group.WORLD)):
        row[own] = 1
    dist.all_reduce(present)
    assert present.max() == 1 and (present.mean(0) - 0.5).abs().max() < 0.04
    assert (present.T.corrcoef() - torch.eye(5)).abs().max() < 0.08


@ranks.on(4)
def test_noise_is_the_same_on_replicas_and_independent_across_shards():
    mesh, whole = ranks.mesh(2, 2, names=("dp", "tp")), torch.zeros(101, 200)
    params = [distribute_tensor(whole, mesh, [Replicate(), Shard(1)]), whole]
    tx = add_noise(1.0, 1.0, 1, group=dist.group.WORLD)
    state = tx.init(params)
    (sharded, plain), _ = tx.update([None, whole], state, params)
    assert sharded.placements == params[0].placements
    assert_close([sharded.full_tensor(), plain], tx.update([whole, whole], state)[0])
    shards = torch.stack(gathered(sharded.to_local().flatten()))
    assert torch.equal(shards[:2], shards[2:]) and shards[:2].corrcoef()[0, 1].abs() < 0.06


@ranks.on(2)
def test_a_group_that_is_left_out_is_refused():
    params = {"w": torch.ones(4)}
    with pytest.raises(ValueError, match="left out.*more than `epsilon`.*group=None"):
        PoissonSampler(10, 0.5)
    with pytest.raises(ValueError, match="left out.*drift apart.*group=None"):
        add_noise(1.0, 1.0, 1).init(params)
    state = add_noise(1.0, 1.0, 1, group=None).init(params)
    with pytest.raises(ValueError, match="left out"):
        add_noise(1.0, 1.0, 1).update(params, state)
    assert next(iter(PoissonSampler(4, 1.0, group=None))) == [0, 1, 2, 3]


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.full)])
@ranks.on(2)
def test_a_key_that_is_drawn_on_loading_is_shared(fused):
    params, noisy = {"w": torch.zeros(50)}, add_noise(1.0, 1.0, 1, group=dist.group.WORLD)
    step = fo.fuse(noisy) if fused else lambda *args: eager_step(noisy, *args)
    state = noisy.init(params)
    loaded = fo.load_state_dict(state, fo.state_dict(state))
    unpickled = pickle.loads(gathered(pickle.dumps(state))[0])
    optimizer = fo.Optimizer({"w": (w := torch.zeros(50).requires_grad_())}, noisy, fused=fused)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    noises = [*(step(params, params, x)[0]["w"] for x in (state, loaded, unpickled)), w.detach()]
    assert_close(*gathered(noises), rtol=0, atol=0)
    assert len(torch.cat(noises).unique()) == 200


@pytest.mark.full
@ranks.on(2)
def test_a_compiled_window_shares_the_key_too():
    group, params = dist.group.WORLD, {"w": torch.zeros(5)}
    tx = fo.accumulate(add_noise(1.0, 1.0, 1, group=group), 1, loss="sum", group=group)
    state = fo.load_state_dict(like := tx.init(params), fo.state_dict(like))
    step = torch.compile(lambda *args: fo.step(tx, *args), backend="aot_eager", fullgraph=True)
    moved = step(params, params, state)[0]
    assert_close(moved, fo.step(tx, params, params, state)[0])
    assert_close(*gathered(moved), rtol=0, atol=0)


@ranks.on(2)
def test_other_layouts_are_refused():
    params = {"w": distribute_tensor(torch.ones(4), ranks.mesh(), [Shard(0)])}
    with pytest.raises(TypeError, match="'w'.*DTensor.*data parallelism"):
        clipped_grad(lambda p, x: (p["w"] * x).sum())(params, torch.ones(2, 4))
    with pytest.raises(ValueError, match="'w'.*one noise key.*group"):
        add_noise(1.0, 1.0, 1).init(params)
    with pytest.raises(ValueError, match="drift apart.*same `group`"):
        fo.accumulate(add_noise(1.0, 1.0, 1), 1, loss="sum", group=dist.group.WORLD)
    with pytest.raises(ValueError, match="different parameters.*Pipeline"):
        add_noise(1.0, 1.0, 1, group=dist.group.WORLD).init({dist.get_rank(): torch.ones(4)})

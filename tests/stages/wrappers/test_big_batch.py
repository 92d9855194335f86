"""A language model on ragged batches: every way of splitting one gives the same parameters."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcopt as fo
from funcopt._distributed import groups
from tests.support import ranks
from tests.support.bits import bits

pytestmark = pytest.mark.slow

STEPS, TOKENS, PAD = 4, 11, -100


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(TOKENS, 6), nn.Linear(6, TOKENS)
        self.recur = nn.GRU(6, 6, batch_first=True)
        self.double()

    def forward(self, tokens):
        return self.head(self.recur(self.embed(tokens))[0])


def batch(step):
    """Eight padded rows. At step 1, the first quarter has no labels at all."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(TOKENS, (8, 8), generator=generator)
    lengths = torch.randint(1, 8, (8, 1), generator=generator)
    lengths[:2] *= step != 1
    return tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(7) >= lengths, PAD)


def quarters(step):
    return list(zip(*(x.chunk(4) for x in batch(step))))


def backward(model, inputs, labels, reduction):
    F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten(), reduction=reduction).backward()
    return (labels != PAD).sum()


def chain():
    # The decay comes before Adam, so that a gradient of the wrong scale shows.
    rate = fo.cosine_decay_schedule(0.05, STEPS)
    return fo.chain(fo.add_decayed_weights(0.1), fo.clip_by_global_norm(2.0), fo.adamw(rate))


def expect_one_batch(model, reduction):
    whole = Model()
    optimizer = fo.Optimizer(whole, chain(), fused=False)
    for step in range(STEPS):
        optimizer.zero_grad()
        backward(whole, *batch(step), reduction)
        optimizer.step()
    for ours, theirs in zip(model.parameters(), whole.parameters()):
        ours = ours.full_tensor() if hasattr(ours, "full_tensor") else ours
        assert_close(ours, theirs, rtol=0, atol=1e-10)


def train(model, tx, loss, share, sync_last_only=False):
    params = dict(model.named_parameters())
    state = tx.init(params)
    for step in range(STEPS):
        for i, part in enumerate(parts := quarters(step)[share]):
            waits = sync_last_only and i < len(parts) - 1
            with model.no_sync() if waits else contextlib.nullcontext():
                count = backward(model, *part, loss)
            grads = {name: None if waits else p.grad for name, p in params.items()}
            with torch.no_grad():
                moved, state = fo.step(tx, params, grads, state, count=count)
                for name, p in params.items():
                    p.copy_(moved[name])
            if not waits:
                model.zero_grad()


def own_share():
    return slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)


EVERY_CELL = [(loss, target) for loss in ("sum", "mean") for target in ("sum", "mean")]


@pytest.mark.parametrize(("loss", "target"), EVERY_CELL)
def test_four_micro_batches(loss, target):
    train(model := Model(), fo.accumulate(chain(), 4, loss=loss, target=target), loss, slice(4))
    expect_one_batch(model, target)


@pytest.mark.parametrize(("loss", "target"), EVERY_CELL)
@ranks.on(2)
def test_two_ranks_that_sync_nothing_themselves(loss, target):
    tx = fo.accumulate(chain(), 2, loss=loss, target=target, group=dist.group.WORLD)
    with mock.patch.object(groups, "sum_in_buckets", wraps=groups.sum_in_buckets) as crossing:
        train(model := Model(), tx, loss, own_share())
    assert crossing.call_count == STEPS
    expect_one_batch(model, target)


def averaged(target, every=2):
    world = dist.group.WORLD
    return fo.accumulate(chain(), every, loss="sum", target=target, group=world, synced="mean")


@pytest.mark.parametrize("target", ["sum", "mean"])
@pytest.mark.parametrize("no_sync", [False, True])
@ranks.on(2)
def test_distributed_data_parallel(target, no_sync):
    model = nn.parallel.DistributedDataParallel(Model())
    train(model, averaged(target), "sum", own_share(), no_sync)
    expect_one_batch(model, target)


@ranks.on(2)
def test_an_optimizer_that_steps_once_after_no_sync():
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = fo.Optimizer(model, averaged("mean", every=1), fused=False)
    for step in range(STEPS):
        first, second = quarters(step)[own_share()]
        with model.no_sync():
            count = backward(model, *first, "sum")
        optimizer.step(count=count + backward(model, *second, "sum"))
        optimizer.zero_grad()
    expect_one_batch(model, "mean")


@ranks.on(2)
def test_fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Model(), mesh=ranks.mesh())
    with pytest.raises(ValueError, match="Under FSDP2 pass synced='mean'"):
        fo.accumulate(chain(), 2, group=dist.group.WORLD).init(dict(model.named_parameters()))
    train(model, averaged("mean"), "sum", own_share())
    expect_one_batch(model, "mean")


def one_step(tx, grad, step=fo.step, **extra):
    params = [torch.zeros(2)]
    grads = [None if grad is None else torch.full((2,), grad)]
    params, state = step(tx, params, grads, tx.init(params), **extra)
    return -params[0][0].item(), state


@ranks.on(2)
def test_uneven_ranks():
    world, rank = dist.group.WORLD, dist.get_rank()
    grad, count = [(8.0, 1), (0.0, 3)][rank]
    assert one_step(fo.accumulate(fo.sgd(1.0), 1, group=world), grad, count=count)[0] == 2
    summed = fo.accumulate(fo.sgd(1.0), 1, loss="sum", target="mean", group=world, synced="sum")
    assert one_step(summed, 8.0, count=count)[0] == 2
    assert one_step(fo.accumulate(fo.sgd(1.0), 1, group=world), [8.0, None][rank])[0] == 4
    averaging = fo.accumulate(fo.sgd(1.0), 1, group=world, synced="mean")
    assert one_step(averaging, 3.0)[0] == 3
    with pytest.raises(ValueError, match="already synced.*loss='sum', target='mean'"):
        one_step(averaging, 3.0, count=count)


@ranks.on(4)
def test_uneven_ranks_beside_a_tensor_parallel_axis():
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = ranks.mesh(2, 2, names=("dp", "tp"))
    grad, count = [(8.0, 1), (0.0, 3)][mesh.get_local_rank("dp")]
    params, grads = (
        [distribute_tensor(x * torch.tensor([1.0, 2.0]), mesh["tp"], [Shard(0)])] for x in (0, grad)
    )
    tx = fo.accumulate(fo.sgd(1.0), 1, group=mesh.get_group("dp"))
    params, _ = fo.step(tx, params, grads, tx.init(params), count=count)
    assert_close(params[0].full_tensor(), torch.tensor([-2.0, -4.0]))


@ranks.on(2)
def test_a_bad_micro_batch_on_one_rank():
    world, grad = dist.group.WORLD, [4.0, math.nan][dist.get_rank()]
    sgd = fo.sgd(1.0)
    assert one_step(fo.accumulate(fo.apply_if_finite(sgd), 1, group=world), grad)[0] == 0
    assert one_step(fo.apply_if_finite(fo.accumulate(sgd, 1, group=world)), grad)[0] == 4
    guarded = fo.accumulate(fo.apply_if_finite(sgd), 1, group=world)
    assert one_step(guarded, 4.0, found_inf=torch.tensor(dist.get_rank()))[0] == 0
    for tx in (
        fo.accumulate(fo.dynamic_loss_scale(sgd, init_scale=2.0), 1, group=world),
        fo.dynamic_loss_scale(fo.accumulate(sgd, 1, group=world), init_scale=2.0),
    ):
        moved, state = one_step(tx, grad)
        assert (moved, fo.tree.get(state, "loss_scale")) == (0, 1)


@pytest.mark.parametrize(
    "path", ["fuse", *[pytest.param(x, marks=pytest.mark.full) for x in ("aot_eager", "inductor")]]
)
@ranks.on(2)
def test_compiled_gradients_cross_ranks_once_a_window(path):
    tx, rank = fo.accumulate(fo.sgd(1.0), 3, group=dist.group.WORLD), dist.get_rank()

    def plain(params, grads, state, count):
        return fo.step(tx, params, grads, state, count=count)

    torch.compiler.reset()
    step = fo.fuse(tx) if path == "fuse" else torch.compile(plain, backend=path, fullgraph=True)
    params, crossings = [torch.zeros(50), torch.zeros(3, 2).t()], []
    state = tx.init(params)
    grads = [torch.full_like(p, [8.0, 0.0][rank]) for p in params]
    for _ in range(6):
        with torch.profiler.profile(record_shapes=True) as profile:
            params, state = step(params, grads, state, count=torch.tensor(1 + 2 * rank))
        sent = [e.input_shapes[0] for e in profile.events() if e.name == "gloo:all_reduce"]
        crossings.append(sent.count([56]))
    assert crossings[1:] == [0, 1, 0, 0, 1], crossings
    assert bits(params) == bits([torch.full_like(p, -4.0) for p in params])

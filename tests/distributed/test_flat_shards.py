"""On the flat shards of FSDP1 and ZeRO, a chain gives the unsharded result or is refused."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks

pytestmark = pytest.mark.slow

REFUSED = "part of a flattened parameter.*fully_shard"


@dataclass(frozen=True)
class Squash(fo.Rule):
    def update_leaf(self, grad, param, shared):
        return grad.tanh()


@dataclass(frozen=True)
class ByFanIn(fo.Rule):
    def update_leaf(self, grad, param, shared):
        return grad / grad.shape[-1]


def per_element():
    sign = fo.stateless(lambda updates, params: fo.tree.map(torch.sign, updates))
    return [
        fo.adamw(0.1, mask=~fo.match("*bias", allow_unused=True)),
        fo.chain(fo.zero_nans(), Squash(), fo.clip(0.1), fo.lion(fo.cosine_decay_schedule(0.1, 5))),
        fo.accumulate(fo.chain(sign, fo.sgd(0.1, momentum=0.9)), 2),
        fo.inject_hyperparams(fo.rmsprop)(learning_rate=0.1),
    ]


def needing_more():
    return [
        fo.clip_by_global_norm(1e9),
        fo.lamb(0.1),
        fo.adafactor(0.1),
        fo.contrib.muon(0.1),
        fo.apply_if_finite(fo.sgd(0.1)),
        fo.dynamic_loss_scale(fo.sgd(0.1)),
        fo.MultiSteps(fo.sgd(0.1), 4, should_skip_update_fn=fo.skip_not_finite),
        fo.accumulate(fo.lars(0.1), 100),
        fo.accumulate(fo.sgd(0.1), 2, group=dist.group.WORLD),
        fo.inject_hyperparams(fo.lamb)(learning_rate=0.1),
        fo.adamw(0.1, mask=lambda params: fo.tree.map(lambda p: p.ndim > 1, params)),
        fo.stateless(lambda updates, params: fo.tree.map(lambda u: u - u.mean(), updates)),
        fo.contrib.cautious(fo.sgd(0.1)),
        fo.scale_by_factored_rms(),
        ByFanIn(),
    ]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4), nn.Linear(4, 2))


def wrapped(model, use_orig_params=True, **options):
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=use_orig_params, **options
    )


def backward(model):
    model.zero_grad()
    model(torch.arange(6.0).view(2, 3)).square().sum().backward()


def assert_trains_alike(model, make, make_whole=None):
    plain = network()
    for net, optimizer in ((model, make(model)), (plain, (make_whole or make)(plain))):
        for _ in range(2):
            backward(net)
            optimizer.step()
    x = torch.ones(3)
    with torch.no_grad():
        assert_close(model(x), plain(x))
        assert not torch.allclose(plain(x), network()(x))


@ranks.on(2)
def test_lookahead_works_element_by_element():
    assert_trains_alike(wrapped(network()), running(fo.lookahead(fo.adam(0.1), 2, 0.5)))


def running(tx):
    return lambda model: fo.Optimizer(model, tx, backend="torch")


@pytest.mark.parametrize("use_orig_params", [True, False])
@ranks.on(2)
def test_what_needs_more_than_a_shard_is_refused(use_orig_params):
    model = wrapped(network(), use_orig_params)
    params = dict(model.named_parameters())
    calls = [lambda tx=tx: tx.init(params) for tx in needing_more()]
    calls += [
        lambda: fo.optim.AdamW(model.parameters(), max_grad_norm=1.0),
        lambda: fo.optim.MuonAdamW(model),
        lambda: fo.Optimizer(model, fo.lamb, lr=0.1),
        lambda: fo.Optimizer(model, fo.lamb(0.1)),
        lambda: fo.Optimizer(model, fo.adam, lr=0.1, before=fo.clip_by_global_norm(1.0)),
        lambda: fo.global_norm(params),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=REFUSED):
            call()


@pytest.mark.torch_version
@ranks.on(2)
def test_gradients_and_detached_shards_are_known_too():
    backward(model := wrapped(network()))
    grads = [p.grad for p in model.parameters()]
    with pytest.raises(ValueError, match=REFUSED):
        fo.global_norm(grads)
    with pytest.raises(ValueError, match=REFUSED):
        fo.lamb(0.1).init([p.detach() for p in model.parameters()])
    backward(plain := network())
    norm = fo.global_norm(grads, sharded_over=dist.group.WORLD)
    assert_close(norm, fo.global_norm([p.grad for p in plain.parameters()]))
    assert fo.global_norm([torch.ones(4)]) == 2


@ranks.on(2)
def test_wrapping_after_the_optimizer_is_built_is_seen_at_the_step():
    model, tx = network(), fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(0.1))
    params = dict(model.named_parameters())
    state = tx.init(params)
    steps = [
        fo.optim.SGD(model.parameters(), max_grad_norm=1.0).step,
        fo.Optimizer(model, tx).step,
        lambda: fo.step(tx, params, {k: p.grad for k, p in params.items()}, state),
        lambda: fo.fuse(tx, donate=True)(params, {k: p.grad for k, p in params.items()}, state),
    ]
    backward(sharded := wrapped(model))
    before = [p.clone() for p in sharded.parameters()]
    for step in steps:
        with pytest.raises(ValueError, match=REFUSED):
            step()
    assert_close(list(sharded.parameters()), before, rtol=0, atol=0)


@ranks.on(2)
def test_per_element_chains_give_the_unsharded_run():
    for tx in per_element():
        assert_trains_alike(wrapped(network()), running(tx))
    assert_trains_alike(wrapped(network(), False), running(per_element()[1]))
    assert_trains_alike(wrapped(network()), lambda m: fo.Optimizer(m, fo.adam, lr=0.1, fused=False))
    assert_trains_alike(
        wrapped(network()), lambda m: fo.optim.AdamW(m.parameters(), backend="torch")
    )


@pytest.mark.parametrize("use_orig_params", [True, False])
@ranks.on(2)
def test_sharded_over_gives_the_unsharded_run(use_orig_params):
    def guarded(group):
        clip = fo.clip_by_global_norm(1.0, sharded_over=group)
        return running(fo.apply_if_finite(fo.chain(clip, fo.sgd(0.1)), sharded_over=group))

    model = wrapped(network(), use_orig_params)
    assert_trains_alike(model, guarded(dist.group.WORLD), guarded(None))


@ranks.on(2)
def test_whole_parameters_under_fsdp1_are_not_refused():
    model = wrapped(network(), sharding_strategy=ShardingStrategy.NO_SHARD)
    fo.lamb(0.1).init([p for p in model.parameters() if p.ndim == 1])
    assert_trains_alike(model, running(fo.lamb(0.1)))


def partitioned(optimizer):
    """What ZeRO does to an optimizer: each group gets this rank's part of one flat vector."""
    for group in optimizer.param_groups:
        flat = nn.utils.parameters_to_vector(group["params"]).detach()
        part = flat.chunk(2)[dist.get_rank()].clone().requires_grad_()
        group["params"], part.grad = [part], torch.ones_like(part)
    return part


@ranks.on(2)
def test_partitions_that_are_swapped_in():
    model, clip = network(), fo.clip_by_global_norm(1.0)
    for optimizer in (
        fo.optim.AdamW(model.parameters(), max_grad_norm=1.0),
        fo.optim.MuonAdamW(model),
        fo.Optimizer(model, fo.lamb, lr=0.1),
        fo.Optimizer(model, fo.sgd, lr=0.1, before=clip),
        fo.Optimizer([model[0].weight], fo.chain(clip, fo.sgd(0.1))),
    ):
        before = copy.deepcopy(part := partitioned(optimizer))
        with pytest.raises(ValueError, match=REFUSED):
            optimizer.step()
        assert torch.equal(part, before)
    for optimizer in (
        fo.optim.SGD(model.parameters(), lr=0.5, backend="torch"),
        fo.Optimizer(model, fo.sgd, lr=0.5, fused=False),
    ):
        before = copy.deepcopy(part := partitioned(optimizer))
        optimizer.step()
        assert_close(part, before - 0.5)


@ranks.on(2)
def test_parameters_that_zero_3_has_emptied():
    model = network()
    for number, p in enumerate(model.parameters()):
        p.data, p.ds_id = torch.empty(0), number
    with pytest.raises(ValueError, match=REFUSED):
        fo.Optimizer(model, fo.lamb(0.1))

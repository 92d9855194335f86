"""`funcopt.optim` and factories under FSDP2, mixed meshes and ZeRO, beside torch on one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.models import assert_same_weights, mlp, train
from tests.support.optimizers import (
    decayed_groups,
    drop_in,
    from_factory,
    load,
    save,
    torchs,
)

pytestmark = pytest.mark.slow


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def resume(path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    train(twin := mlp(), torchs(decayed_groups(twin)), range(6))
    for k, makers in enumerate([(torchs, drop_in), (drop_in, torchs), (from_factory,) * 2]):
        first, second = (fully_shard(mlp(), mesh=ranks.mesh()) for _ in makers)
        train(first, optimizer := makers[0](decayed_groups(first)), range(3))
        save(first, optimizer, path / str(k), options)
        load(second, optimizer := makers[1](decayed_groups(second)), path / str(k), options)
        train(second, optimizer, range(3, 6))
        assert_close([whole(p) for p in second.parameters()], list(twin.parameters()))


@pytest.mark.parametrize("flatten", [False, True])
def test_fsdp2_resumes_from_the_twins_checkpoint(tmp_path, flatten):
    ranks.run(2, resume, tmp_path, flatten)


@ranks.on(2)
def test_the_clip_takes_any_mixture_of_placements():
    torch.manual_seed(0)
    placements = Shard(0), Shard(1), Replicate(), None

    def placed(values):
        pairs = zip(values, placements)
        return [
            x.clone() if p is None else distribute_tensor(x, ranks.mesh(), [p]) for x, p in pairs
        ]

    plain = [nn.Parameter(torch.randn(3, 5)) for _ in placements]
    mixed = [nn.Parameter(x) for x in placed([p.detach().clone() for p in plain])]
    optimizer, twin = drop_in([{"params": p} for p in mixed], max_grad_norm=1.0), torchs(plain)
    for _ in range(3):
        grads = [torch.randn(3, 5) for _ in plain]
        for p, grad in zip(plain + mixed, copy.deepcopy(grads) + placed(grads)):
            p.grad = grad
        norm = nn.utils.clip_grad_norm_(plain, 1.0)
        optimizer.step()
        twin.step()
        assert_close(optimizer.grad_norm, norm)
    assert_close([whole(p) for p in mixed], plain)


@ranks.on(2)
def test_zero_redundancy_optimizer():
    train(twin := mlp(), torchs(decayed_groups(twin)), range(6))
    for cls, options in ((fo.optim.AdamW, {}), (fo.Optimizer, {"tx": fo.adamw})):
        model, saved = mlp(), []
        for steps in (range(3), range(3, 6)):
            optimizer = ZeroRedundancyOptimizer(decayed_groups(model), cls, lr=0.05, **options)
            for state in saved:
                optimizer.load_state_dict(state)
            train(model, optimizer, steps)
            for rank in range(2):
                optimizer.consolidate_state_dict(rank)
                if rank == torch.distributed.get_rank():
                    saved = [copy.deepcopy(optimizer.state_dict())]
        assert_same_weights(model, twin)
    for cls, options in (
        (fo.optim.AdamW, {"max_grad_norm": 1.0}),
        (fo.Optimizer, {"tx": fo.adamw, "before": fo.clip_by_global_norm(1.0)}),
    ):
        with pytest.raises(ValueError, match="clip_grad_norm_"):
            ZeroRedundancyOptimizer(mlp().parameters(), cls, lr=0.05, **options)

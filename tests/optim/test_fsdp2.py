import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.models import adamw, eager, mlp, train
from tests.support.optimizers import (
    load,
    save,
)

pytestmark = pytest.mark.slow


def chain():
    return fo.chain(fo.clip_by_global_norm(0.5), adamw())


def sharded(tx, fused=False):
    model = fully_shard(mlp(), mesh=ranks.mesh())
    return model, fo.Optimizer(model, tx, fused=fused)


def expect_six_steps(model, tx):
    train(whole := mlp(), eager(whole, tx), range(6))
    for ours, theirs in zip(model.parameters(), whole.parameters()):
        ours = ours.full_tensor() if hasattr(ours, "full_tensor") else ours
        assert_close(ours, theirs, rtol=0, atol=1e-11)


def save_and_resume(path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = sharded(chain(), fused=not flatten)
    get_state_dict(model, optimizer)  # torch takes a step here if the state is empty
    train(model, optimizer, range(3))
    save(model, optimizer, path, options)
    load(*(resumed := sharded(chain())), path, options)
    train(*resumed, range(3, 6))
    expect_six_steps(resumed[0], chain())


@pytest.mark.torch_version
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_resumes_on_two_ranks_and_on_one(tmp_path, flatten):
    ranks.run(2, save_and_resume, tmp_path, flatten)
    optimizer = eager(model := mlp(), chain())
    load(model, optimizer, tmp_path, StateDictOptions(flatten_optimizer_state_dict=flatten))
    train(model, optimizer, range(3, 6))
    expect_six_steps(model, chain())


@ranks.on(2)
def test_a_full_state_dict_is_broadcast_and_sharded():
    train(*(first := sharded(chain())), range(3))
    gathered = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, state = get_state_dict(*first, options=gathered)
    spread = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    second = sharded(chain())
    set_model_state_dict(second[0], weights, options=spread)
    set_optimizer_state_dict(*second, state, options=spread)
    train(*second, range(3, 6))
    expect_six_steps(second[0], chain())


@ranks.on(2)
def test_a_run_resumes_in_the_middle_of_a_window(tmp_path):
    tx = fo.accumulate(chain(), 2, group=dist.group.WORLD, synced="mean")
    train(*(first := sharded(tx)), range(3))
    save(*first, tmp_path)
    load(*(second := sharded(tx)), tmp_path)
    train(*second, range(3, 6))
    expect_six_steps(second[0], fo.accumulate(chain(), 2))


@ranks.on(2)
def test_a_sharded_torch_optimizer_is_taken_over():
    model = fully_shard(mlp(), mesh=ranks.mesh())
    train(model, old := torch.optim.AdamW(model.parameters(), 0.05), range(3))
    tx, state = fo.interop.from_torch_optim(old, model)
    (optimizer := eager(model, tx)).chain_state = state
    train(model, optimizer, range(3, 6))
    expect_six_steps(model, adamw())


def evaluated(shard):
    """Losses in both modes, each right after a forward pass with no backward in the other."""
    model, x = mlp(), torch.ones(2, 3, dtype=torch.float64)
    model = fully_shard(model, mesh=ranks.mesh()) if shard else model
    optimizer, seen = eager(model, fo.chain(fo.adam(0.1), fo.average_weights(0.9))), []
    train(model, optimizer, range(3))
    for switch in (optimizer.train, optimizer.eval, optimizer.train):
        switch()
        with torch.no_grad():
            seen.append(model(x))
    return seen


@ranks.on(2)
def test_a_change_of_mode_reaches_the_weights_that_fsdp_has_gathered():
    assert_close(evaluated(shard=True), wanted := evaluated(shard=False))
    assert not torch.allclose(wanted[0], wanted[1])

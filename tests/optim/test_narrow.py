"""The moments of float16 and bfloat16 parameters under `funcopt.optim`, against float64's."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import funcopt as fo
from tests.support.optimizers import reloaded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

OPTIONS = {
    "Adam": {"lr": 1e-3},
    "AdamW": {"lr": 1e-3, "amsgrad": True},
    "SGD": {"lr": 1e-3, "momentum": 0.999},
    "RMSprop": {"lr": 1e-3, "alpha": 0.999, "momentum": 0.9, "centered": True},
    "Adagrad": {"lr": 1e-3, "initial_accumulator_value": 1e-9},
}
EACH_CLASS = pytest.mark.parametrize("name", OPTIONS)
EACH_DTYPE = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
# The squares of the first underflow in float16, and those of the last overflow.
SIZES = [1e-6, 1e-3, 1.0, 2e4]


def built(module, name, dtype, **options):
    p = torch.nn.Parameter(torch.zeros(len(SIZES), dtype=dtype))
    return p, getattr(module, name)([p], **OPTIONS[name], **options)


def step(p, optimizer, grad):
    p.grad = torch.as_tensor(grad).to(p.dtype).expand_as(p).clone()
    optimizer.step()


def slots(p, optimizer):
    return {k: x for k, x in optimizer.state[p].items() if k != "step"}


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"in_backward": True}], ids=str)
def test_a_second_moment_does_not_underflow(options):
    p, optimizer = built(fo.optim, "Adam", torch.float16, **options)
    for grad in (1e-3, 0.0):
        optimizer.zero_grad()
        (p * grad).sum().backward()
        optimizer.step()
    assert p.tolist() == pytest.approx([-0.00167] * 4, rel=1e-3)


@EACH_CLASS
@EACH_DTYPE
def test_moments_neither_leave_the_range_nor_stall(name, dtype):
    ours, exact = built(fo.optim, name, dtype), built(torch.optim, name, torch.float64)
    for factor in [1.0] * 400 + [0.25] * 50:
        grad = (factor * torch.tensor(SIZES)).to(dtype)
        for p, optimizer in (ours, exact):
            p.data.zero_()  # so that it holds the last step
            step(p, optimizer, grad)
    assert {x.dtype for x in slots(*ours).values()} == {torch.float32}
    assert_close(slots(*ours), slots(*exact), rtol=1e-3, atol=0, check_dtype=False)
    assert_close(ours[0], exact[0].to(dtype), rtol=1e-2, atol=1e-7)


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("way", ["state_dict", "pickle", "dcp"])
@EACH_CLASS
def test_a_run_resumes_exactly(name, way, tmp_path):
    first, second = (built(fo.optim, name, torch.float16) for _ in range(2))
    step(*first, SIZES)
    second[0].data.copy_(first[0])
    if way == "state_dict":
        second[1].load_state_dict(reloaded(first[1]))
    elif way == "pickle":
        second = pickle.loads(pickle.dumps(first))
    else:
        saver, loader = ((torch.nn.ParameterList([p]), x) for p, x in (first, second))
        dcp.save(get_optimizer_state_dict(*saver), checkpoint_id=tmp_path)
        dcp.load(saved := get_optimizer_state_dict(*loader), checkpoint_id=tmp_path)
        set_optimizer_state_dict(*loader, saved)
    step(*first, 0.0), step(*second, 0.0)
    assert_close((second[0], slots(*second)), (first[0], slots(*first)), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")  # torch's does
@EACH_CLASS
@EACH_DTYPE
@pytest.mark.torch_version
def test_checkpoints_go_both_ways(name, dtype):
    theirs, ours, again = (built(x, name, dtype) for x in (torch.optim, fo.optim, torch.optim))
    step(*theirs, [0.5, -1.0, 2.0, 3.0])
    ours[1].load_state_dict(reloaded(theirs[1]))
    assert_close(slots(*ours), {k: x.float() for k, x in slots(*theirs).items()}, rtol=0, atol=0)
    step(*ours, 1.0)
    again[1].load_state_dict(reloaded(ours[1]))
    assert_close(slots(*again), {k: x.to(dtype) for k, x in slots(*ours).items()}, rtol=0, atol=0)
    step(*again, 1.0)
    assert again[0].isfinite().all() and again[0].all()


@pytest.mark.parametrize("way", ["state_dict", "dcp", "from_torch_optim"])
def test_squares_that_a_float16_checkpoint_has_lost_are_estimated(way, tmp_path):
    theirs, exact = (built(torch.optim, "Adam", x) for x in (torch.float16, torch.float64))
    for each in (theirs, exact):
        step(*each, [1e-4, 1e-3, 1.0, 2e4])
        each[0].data.zero_()
    assert slots(*theirs)["exp_avg_sq"][[0, 1, 3]].tolist() == [0, 0, torch.inf]
    p, optimizer = built(fo.optim, "Adam", torch.float16)
    if way == "state_dict":
        optimizer.load_state_dict(reloaded(theirs[1]))
    elif way == "dcp":
        saver, loader = ((torch.nn.ParameterList([p]), x) for p, x in (theirs, (p, optimizer)))
        dcp.save(get_optimizer_state_dict(*saver), checkpoint_id=tmp_path)
        dcp.load(saved := get_optimizer_state_dict(*loader), checkpoint_id=tmp_path)
        set_optimizer_state_dict(*loader, saved)
    else:
        tx, state = fo.interop.from_torch_optim(theirs[1], {"w": theirs[0]})
        (optimizer := fo.Optimizer({"w": p}, tx, fused=False)).chain_state = state
    step(p, optimizer, 0.0), step(*exact, 0.0)
    assert_close(p, exact[0].half(), rtol=1e-2, atol=0)


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("keeps", [None, False, True])
@pytest.mark.torch_version
def test_a_checkpoint_in_another_dtype(keeps):
    source, (p, optimizer) = (built(fo.optim, "Adam", x) for x in (torch.float64, torch.float32))
    step(*source, 1.0)
    saved = copy.deepcopy(source[1].state_dict())
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].bfloat16()
    if keeps is None:
        optimizer.load_state_dict(saved)
    elif not hasattr(torch.optim, "preserve_state_dtype_on_load"):
        pytest.skip("this torch always casts")
    else:
        with torch.optim.preserve_state_dtype_on_load(keeps):
            optimizer.load_state_dict(saved)
    step(p, optimizer, 1.0)
    wanted = [torch.bfloat16, torch.float64] if keeps else [torch.float32] * 2
    assert [x.dtype for x in slots(p, optimizer).values()] == wanted
    assert p.tolist() == pytest.approx([-1e-3] * 4, rel=1e-2)

"""The checks of a call's tensors, in C++ and without it."""

import random
import sys
from array import array

import numpy as np
import pytest
import torch

import funcopt as fo
from funcopt._engine.backends.cpp import tensors
from tests.support.engine import assert_same, assert_unchanged, clipped_adamw, copied
from tests.support.pure import eager_step

pytestmark = pytest.mark.torch_version


class Subclass(torch.Tensor):
    pass


def in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


CHANGES = {
    "shape": lambda x: x[:2],
    "axes": lambda x: x[..., None],
    "fewer axes": lambda x: x[0],
    "strides": lambda x: x.T.contiguous().T,
    "dtype": lambda x: x.view(torch.int32),
    "device": lambda x: x.to("meta"),
    "flag": lambda x: x.clone().requires_grad_(),
    "history": lambda x: x.clone().requires_grad_() * 1,
    "negated": lambda x: x._neg_view(),
    "lazy zero": lambda x: torch._efficientzerotensor(x.shape),
    "sparse": lambda x: x.to_sparse(),
    "inference": in_inference_mode,
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "subclass": lambda x: x.as_subclass(Subclass),
    "no tensor": lambda x: None,
    "container": lambda x: [x],
}


@pytest.fixture(params=[0, tensors.WORTH_A_COMPILER], ids=["python", "native"])
def loops(request):
    found = tensors.fastest(request.param)
    if sys.platform == "linux":
        assert isinstance(found, tensors.Native) == bool(request.param)
    return found


def test_a_guard_sees_every_change(loops):
    def made():
        return [torch.ones(()), torch.ones(3, 4), torch.ones(0), torch.ones([1] * 7)[1:]]

    guard, others = loops.guard(made()), made()
    assert list(guard(others)) == [x.data_ptr() for x in others]
    for name, change in CHANGES.items():
        assert guard([others[0], change(others[1]), *others[2:]]) is None, name
    others[1].data = torch.ones(4, 4)[1:]
    assert guard(others)[1] == others[1].data_ptr()
    others[1].t_()
    assert guard(others) is None


def test_versions_go_up(loops):
    plain, parameter = torch.ones(3), torch.nn.Parameter(torch.ones(()))
    loops.bump_versions((plain[1:], parameter))
    assert (plain._version, parameter._version) == (1, 1)
    loops.bump_versions([in_inference_mode(plain), parameter])  # which has no counter
    assert parameter._version == 2


def test_a_step_on_many_leaves_keeps_its_checks():
    tx, params = clipped_adamw(), [torch.nn.Parameter(torch.randn(3, 2)) for _ in range(60)]
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    grads = [torch.randn(3, 2) for _ in params]
    for last in (grads[-1], grads[-1], torch.randn(2, 3).T, grads[-1]._neg_view(), grads[0]):
        loss = (params[-1] * params[-1]).sum()
        with torch.no_grad():
            wanted = eager_step(tx, copied(params), [*grads[:-1], last], copied(state))
        assert_same(fused(params, [*grads[:-1], last], state), wanted)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    before = copied((params, state))
    with pytest.raises(RuntimeError, match="has a grad_fn"):
        fused(params, [*grads[:-1], params[0] * 2], state)
    grads[5].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        fused(params, grads, state)
    assert_unchanged((params, state), before)


@pytest.mark.parametrize("count", [0, tensors.WORTH_A_COMPILER])
def test_stretches_of_memory_are_apart_just_if_no_two_meet(count):
    loops, draw, outcomes = tensors.fastest(count), random.Random(0), set()
    for size in [*range(1, 40)] * 10:
        starts = [draw.randrange(4 * size**2) for _ in range(size)]
        extents = [draw.randint(1, 8) for _ in starts]
        used = [x for start, n in zip(starts, extents) for x in range(start, start + n)]
        outcomes.add(expected := len(set(used)) == len(used) and 0 not in starts)
        assert loops.apartness(np.array(extents, np.int64))(array("q", starts)) is expected
    assert outcomes == {False, True}

"""Scalar arithmetic on Python numbers agrees with torch's, at the edges too."""

import itertools
import math

import pytest
import torch

from funcopt._engine import scalars

aten = torch.ops.aten
FLOATS = [0.0, -0.0, 0.1, -2.5, 1e-30, 3e38, 800.0, math.inf, -math.inf, math.nan]
VALUES = {
    torch.float64: [*FLOATS, 1e300],
    torch.float32: FLOATS,
    torch.int32: [0, 1, -7, 2**31 - 1],
    torch.bool: [False, True],
}
UNARY = ["neg", "abs", "sqrt", "exp", "expm1", "log", "cos", "reciprocal", "bitwise_not", "clone"]
BINARY = ["add", "sub", "rsub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge"]
BINARY += ["clamp_min", "clamp_max", "bitwise_and", "bitwise_or", "bitwise_xor"]
TENSORS = [torch.tensor(x, dtype=dtype) for dtype, values in VALUES.items() for x in values]


def agrees(packet, args, **kwargs):
    """Compare one call; False if torch refuses it or it has no form on numbers."""
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    try:
        expected = packet(*args, **kwargs)
    except RuntimeError:
        return False
    op = getattr(packet, packet.overloads()[0])
    fn = scalars.translate(op, args, kwargs, expected.dtype, lambda *_: expected)
    if fn is None:
        return False
    actual = scalars.to_tensor(expected.dtype)(fn(*[x.item() for x in tensors]))
    slack = 4 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    assert torch.allclose(actual, expected, rtol=slack, atol=1e-44, equal_nan=True), (packet, args)
    return True


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    assert sum(agrees(getattr(aten, name), (x,)) for x in TENSORS)


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    pairs = itertools.product(TENSORS, [*TENSORS, 0.1, 3, 0])
    assert sum(agrees(getattr(aten, name), pair) for pair in pairs)


def test_casts_and_choices():
    for x in TENSORS:
        for dtype in (torch.float64, torch.bool, *[torch.float32] * x.is_floating_point()):
            assert agrees(aten._to_copy, (x,), dtype=dtype)
        for flag in (torch.tensor(True), torch.tensor(False)):
            assert agrees(aten.where, (flag, x, torch.zeros_like(x)))
            assert agrees(aten.masked_fill, (x, flag, 1))

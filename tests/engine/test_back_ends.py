"""Programs whose form is unusual: with nothing that varies, in their own memory, or near zero."""

import pytest
import torch

import funcopt as fo
from tests.support.engine import follow
from tests.support.formulas import run_all
from tests.support.kernels import Formula, assert_within

UNIFORM = {"fill": torch.zeros_like, "product": lambda g: g.int() * 0}


@pytest.mark.full(bits=8)
@pytest.mark.full(backend="triton", zeros="product")
@pytest.mark.parametrize("zeros", UNIFORM)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_packed_slot_with_one_value_throughout(backend, bits, zeros):
    """A compiler may find that it is so, where the trace does not show it."""
    rule = Formula(lambda g, p, count, slot: (g + slot, UNIFORM[zeros](g) - 0.825 * count))

    def leaves(_=None):
        return [torch.randn(3, 200), torch.randn(2, 9)]

    follow(fo.compact(rule, bits, min_size=8), leaves(), leaves, steps=2)


@pytest.mark.full(backend="cpp")
@pytest.mark.full(backend="triton")
@pytest.mark.parametrize("shape", [(1, 8), (1, 1)])
def test_soap_on_one_row_under_a_guard(backend, shape):
    torch.manual_seed(1)
    tx = fo.apply_if_finite(fo.contrib.soap(0.1))
    follow(tx, [torch.randn(shape)], lambda _: [torch.randn(shape)], steps=2)


VIEWS = {
    "all": lambda x: x[...],
    "reshaped": lambda x: x.flatten().reshape(x.shape),
    "transposed": lambda x: x.transpose(0, -1) if x.shape == x.shape[::-1] else x,
    "first": lambda x: x.flatten()[0].expand(x.shape),
    "bits": lambda x: x.view(torch.int32).view(torch.float32),
}


@pytest.mark.full(backend="triton")
@pytest.mark.parametrize("view", VIEWS)
def test_a_store_onto_its_own_view(backend, view):
    def leaves(_=None):
        return [torch.randn(shape) for shape in [(), (1,), (1, 1), (1, 8), (4, 4)]]

    class Started(Formula):
        def init_slot(self, name, param):
            return param + 1

    rule = Started(lambda g, p, count, slot: (VIEWS[view](p), VIEWS[view](slot)))
    follow(fo.apply_if_finite(rule), leaves(), leaves, steps=2)


@pytest.mark.full(backend="triton")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_sign_of_zero(backend, dtype):
    x = torch.tensor([-0.5, -0.0, 0.0, 0.5, -1.0, 1.0] * 11, dtype=dtype)
    zeros = {
        "int8": lambda x: x.to(torch.int8).to(dtype),
        "int32": lambda x: x.int().to(dtype),
        "int64": lambda x: x.long().to(dtype),
        "flag": lambda x: (x > 0).to(dtype),
        "size": torch.abs,
        "square": lambda x: x * x,
        "itself": lambda x: x,
    }
    uses = {
        "copysign": lambda y: torch.ones_like(y).copysign(y),
        "from zero": lambda y: 0 - y,
        "negated": torch.neg,
        "plus zero": lambda y: -y + 0,
        "times zero": lambda y: y * 0,
        "less itself": lambda y: y - y,
        "half": lambda y: y.half().to(dtype),
    }
    formulas = {
        f"{a} {b}": lambda x, f=f, g=g: g(f(x)) for a, f in zeros.items() for b, g in uses.items()
    }
    for name, found in run_all(formulas, backend, x).items():
        assert_within(found, formulas[name](x), 0, name)

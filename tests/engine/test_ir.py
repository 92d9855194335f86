"""The IR: what the builder simplifies, and that every operation keeps torch's values."""

import functools
import math

import pytest
import torch

import funcopt as fo
from funcopt._engine.ir import lowering
from funcopt._engine.ir.nodes import DTYPES, Builder, live
from tests.support.engine import follow
from tests.support.formulas import (
    FUNCTIONS,
    OF_FLAGS,
    OF_INTEGERS,
    OF_TWO,
    edges,
    run_all,
    samples,
)
from tests.support.kernels import Formula, assert_within, follow_a_random_formula

F = torch.nn.functional


def test_constants_fold_and_equal_expressions_are_shared():
    builder = Builder()
    x = builder.input(0, torch.float32)
    assert (x.like(2) * 3 + 0.1).constant == pytest.approx(6.1, rel=1e-7)
    assert (x * 2 + 1).index == (x * (x.like(1) + 1) + 1).index
    assert (x + 0.0).index != (x + -0.0).index
    assert (x.like(1) < 2).call("where", x, -x).index == x.index


def test_dead_code_is_removed():
    builder = Builder()
    x, unused = builder.input(0, torch.float32), builder.input(1, torch.float32)
    unused.call("exp")
    nodes, results = live(builder.nodes, [(x * x).index])
    assert [node.op for node in nodes] == ["input", "mul"] and results == [1]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_are_right_to_a_few_last_places(backend, dtype):
    x = samples(dtype)
    for name, found in run_all(FUNCTIONS, backend, x).items():
        assert_within(found, FUNCTIONS[name](x), 6, name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_of_two_arguments(backend, dtype):
    x, y = torch.cartesian_prod(edges(dtype), edges(dtype)).T
    x, y = (torch.cat([z, 3 * torch.randn(500, dtype=dtype)]) for z in (x, y))
    for name, found in run_all(OF_TWO, backend, x, y).items():
        # A power's error grows with its logarithm.
        ulps = 300 if name == "pow" and dtype == torch.float64 else 4
        assert_within(found, OF_TWO[name](x, y), ulps, name, floor=float(name == "lerp"))


def test_powers_and_logarithms_of_two_and_ten_are_exact(backend):
    formulas = {"exp2": lambda k, _: 2.0**k, "log2": lambda k, _: (2.0**k).log2()}
    formulas["log10"] = lambda _, tens: tens.log10()
    for dtype in (torch.float32, torch.float64):
        k = torch.arange(-30, 31, dtype=dtype)
        found = run_all(
            formulas,
            backend,
            k,
            torch.tensor([float(f"1e{n}") for n in range(-30, 31)], dtype=dtype),
        )
        assert found["exp2"].tolist() == [2.0**n for n in range(-30, 31)]
        assert found["log2"].tolist() == found["log10"].tolist() == k.tolist()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_integers(backend, dtype):
    info = torch.iinfo(dtype)
    values = torch.tensor([0, 1, 2, 5, 7, 31, 32, 64, 100, -1, -7, info.min, info.max]).to(dtype)
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    for name, found in run_all(OF_INTEGERS, backend, x, y).items():
        assert_within(found, OF_INTEGERS[name](x, y), 2, name)


def test_flags(backend):
    x, y = torch.cartesian_prod(*[torch.tensor([False, True])] * 2).T.contiguous()
    for name, found in run_all(OF_FLAGS, backend, x, y).items():
        assert_within(found, OF_FLAGS[name](x, y), 0, name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_number_and_every_tie_between_two(backend, dtype):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_within(run_all({"": torch.Tensor.float}, backend, halves)[""], halves.float(), 0, "up")
    ties = halves.float() / 2 + halves.roll(1).float() / 2
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), edges(torch.float32)])
    x = torch.cat([x, torch.tensor([65519.0, 65520.0, 3.4e38, 2.0**-25])])
    assert_within(run_all({"": lambda x: x.to(dtype)}, backend, x)[""], x.to(dtype), 0, "down")


@pytest.mark.slow
def test_every_conversion(backend):
    casts = {str(dtype): functools.partial(torch.Tensor.to, dtype=dtype) for dtype in DTYPES}
    for source in DTYPES:
        x = torch.tensor([0, 1, 2.5, 100.75, 127]).to(source)
        for name, found in run_all(casts, backend, x).items():
            assert_within(found, casts[name](x), 0, f"{source} to {name}")


def test_half_precision_arithmetic_rounds_as_torch_does(backend):
    formulas = {
        "mul": lambda x, y: x * y * 1.001,
        "add": lambda x, y: x + y + 0.5,
        "div": lambda x, y: x / y,
        "sqrt": lambda x, y: x.abs().sqrt(),
        "compare": lambda x, y: x > 0.1,
        "mixed": lambda x, y: x.float() * y,
    }
    x, y = torch.randn(2, 300).bfloat16()
    for name, found in run_all(formulas, backend, x, y).items():
        assert_within(found, formulas[name](x, y), 0, name)


@pytest.mark.slow
def test_scalars_have_the_values_that_elements_do(backend):
    for value in (0.3, -2.5, 1e-30, 1e20, math.inf, math.nan):
        x = torch.tensor(value, dtype=torch.float64)
        for name, found in run_all(FUNCTIONS, backend, x).items():
            assert_within(found, FUNCTIONS[name](x), 6, name)


def test_each_lowering_is_tested():
    seen = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    floats, integers = torch.ones(2), torch.ones(2, dtype=torch.int32)
    with Watch():
        for table, args in [
            (FUNCTIONS, [floats]),
            (OF_TWO, [floats] * 2),
            (OF_INTEGERS, [integers] * 2),
        ]:
            for fn in table.values():
                fn(*args)
    # Python's operators for these never reach the dispatcher under their own names.
    assert set(lowering._ARITHMETIC) - seen == {"__and__", "__or__", "__xor__"}


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_in_place(backend, seed):
    follow_a_random_formula(backend, seed)


@pytest.mark.parametrize(
    ("fn", "named"),
    [(torch.lgamma, "aten.lgamma"), (lambda g: g % 0.3, "aten.remainder"), (F.gelu, "aten.gelu")],
)
def test_an_operation_that_the_ir_lacks_runs_through_torch_and_is_named(backend, fn, named):
    tx = fo.chain(Formula(lambda g, p, count, a: (fn(g), a + g)), fo.sgd(0.1, momentum=0.9))
    fused = follow(tx, [torch.randn(9)], lambda _: [torch.randn(9)], backend=backend)
    assert f"kernels lack {named}" in fused.explain()


def test_the_order_of_arithmetic_is_kept(backend):
    tx, params = fo.adam(0.1), [torch.zeros(300), torch.zeros(())]
    grads = [torch.full_like(p, 1e20) for p in params]
    params, state = fo.fuse(tx, backend=backend)(params, grads, tx.init(params))
    for w, nu in zip(params, fo.tree.get(state, "nu")):
        torch.testing.assert_close(w, torch.full_like(w, -0.1))
        torch.testing.assert_close(nu, torch.full_like(w, 1e37))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_residual_of_rounding_is_kept(backend, dtype):
    tx, x = Formula(lambda g, p, count, a: (g, g - g.to(dtype).float())), [torch.randn(3000)]
    _, state = fo.fuse(tx, backend=backend)(x, x, tx.init(x))
    assert torch.equal(state.average[0], x[0] - x[0].to(dtype).float()) and state.average[0].any()


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_tritons_interpreter_rounds_a_fused_product_once(backend):
    x, y = torch.full((3,), 1 + 2.0**-12), torch.full((3,), -1 - 2.0**-11)
    found = run_all({"muladd": lambda x, y: y.addcmul(x, x)}, backend, x, y)["muladd"]
    assert found.tolist() == [2.0**-24] * 3

"""Muon's iteration in 16 bits: its accuracy, its range, and the work that it gives a GPU."""

import collections
import functools
import math
import weakref
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import funcopt as fo
from funcopt._base.compat import hardware
from funcopt._engine.backends import base, choice
from funcopt._engine.backends.triton import launch, tables
from funcopt._engine.schedule.batches import BUDGET
from funcopt._stages.orthogonal import STANDARD, coefficients_of
from funcopt.contrib import MatrixAxes, scale_by_muon
from tests.support import ranks
from tests.support.sharding import spread

HALF, BRAIN = torch.float16, torch.bfloat16


def having(*dtypes):
    """A CPU that is taken to have these products. torch then multiplies in them, if slowly."""
    return mock.patch("funcopt._stages.orthogonal.narrow_products", return_value=dtypes)


def direction(x, **options):
    tx = scale_by_muon(beta=0.0, nesterov=False, debias=False, **options)
    return tx.update(x, tx.init(x))[0]


def torchs_direction(x):
    p = torch.nn.Parameter(torch.zeros_like(x))
    p.grad = x.clone()
    torch.optim.Muon([p], 1.0, weight_decay=0.0, momentum=0.0, nesterov=False).step()
    return -p.detach() / math.sqrt(max(1, x.shape[0] / x.shape[1]))


def with_spectrum(shape, condition, seed):
    """A matrix, and the exact iteration on it."""
    generator, side = torch.Generator().manual_seed(seed), min(shape)
    u, v = [torch.linalg.qr(torch.randn(n, side, generator=generator).double()).Q for n in shape]
    values = torch.logspace(0, -math.log10(condition), side, dtype=torch.float64)
    exact, (a, b, c) = values / values.norm(), STANDARD
    for _ in range(5):
        exact = a * exact + b * exact**3 + c * exact**5
    return ((u * values) @ v.T).float(), (u * exact) @ v.T


@pytest.mark.torch_version
@pytest.mark.parametrize("dtype", [HALF, BRAIN], ids=str)
@pytest.mark.parametrize("sides", [(1, 1), (3, 1), (1, 3), (4, 1), (1, 4)], ids=str)
@pytest.mark.parametrize("width", [48, pytest.param(160, marks=pytest.mark.full)])
def test_it_is_about_as_near_the_exact_iteration_as_torchs(width, sides, dtype):
    for seed, condition in enumerate([1, 3, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6]):
        x, exact = with_spectrum([width * n for n in sides], condition, seed)
        with having(dtype):
            found = direction(x, ns_dtype="auto")
        assert (found - exact).norm() <= 1.5 * (torchs_direction(x) - exact).norm(), condition


def odd_gradients(shape):
    generator = torch.Generator().manual_seed(0)
    noise, corner = torch.randn(shape, generator=generator), torch.zeros(shape)
    corner[0, 0] = 1
    for x in (noise / noise.abs().max(), noise[:, :1].tanh() * noise[:1].tanh(), corner):
        yield from [x * scale for scale in (1e-44, 1e-39, 1e-20, 1.0, 1e20, 3e38)]
    yield from [torch.full(shape, value) for value in (1e-39, 0.3, 1.0, 3e38)]


@pytest.mark.parametrize("dtype", [HALF, BRAIN], ids=str)
@pytest.mark.parametrize("eps", [0.0, 1e-8])
@pytest.mark.parametrize("coefficients", ["standard", "dion", "polar_express"])
@pytest.mark.parametrize("shape", [(12, 12), (10, 44), (60, 17)], ids=str)
def test_tiny_huge_and_rank_one_gradients_give_a_bounded_step(shape, coefficients, eps, dtype):
    options = {"ns_dtype": dtype, "ns_coeffs": coefficients, "eps": eps}
    with having(dtype):
        assert not direction(torch.zeros(shape), **options).any()
        for x in odd_gradients(shape):
            largest = torch.linalg.matrix_norm(direction(x, **options), 2)
            assert largest < 1.35 and (largest > 0.6 or x.abs().max() < 1e-19)


def at_the_limit():
    """A matrix whose largest entry is float32's, which bfloat16 would round to infinity."""
    x = with_spectrum((6, 8), 3, 0)[0]
    return x / x.abs().max() * torch.finfo(torch.float32).max


def directions(tx, x, fused=False):
    step = fo.fuse(tx, backend="torch") if fused else functools.partial(fo.step, tx)
    return step(torch.zeros_like(x), x, tx.init(torch.zeros_like(x)))[0]


LIMITED = {
    "muon": lambda x: scale_by_muon(beta=0.0, nesterov=False, debias=False, ns_dtype=x),
    "normuon": lambda x: fo.contrib.normuon(1.0, b1=0.0, ns_dtype=x),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [HALF, BRAIN], ids=str)
@pytest.mark.parametrize("name", LIMITED)
def test_float32s_largest_momentum_keeps_its_direction(name, dtype, fused):
    tx, x = LIMITED[name](dtype), at_the_limit()
    assert_close(directions(tx, x, fused), directions(tx, x / 2.0**120), rtol=0, atol=0.05)
    x[0, 0] = math.inf
    assert directions(tx, x, fused).isnan().all()


@ranks.on(2)
def test_float32s_largest_momentum_travels():
    tx, x = LIMITED["muon"](BRAIN), at_the_limit()
    for fused in (False, True):
        found = directions(tx, spread(x, ranks.mesh(), Shard(0)), fused).full_tensor()
        assert_close(found, directions(tx, x / 2.0**120), rtol=0, atol=0.05)


@pytest.mark.parametrize("dtype", [HALF, BRAIN, "auto"], ids=str)
@pytest.mark.parametrize("shape", [(8, 8), (6, 20)], ids=str)
@pytest.mark.parametrize(
    ("built", "held"),
    [(STANDARD, (1.5, -0.5, 0.0)), ((1.0, 0.0, 0.0), STANDARD), ("polar_express", "dion")],
    ids=range(3),
)
def test_the_coefficients_are_the_states(built, held, shape, dtype):
    x, tx = with_spectrum(shape, 10, 0)[0], scale_by_muon(built, beta=0.0, ns_dtype=dtype)
    state = fo.tree.set(tx.init(x), ns_coeffs=torch.tensor(coefficients_of(held, 5)))
    wanted = direction(x, ns_coeffs=held)
    with having(HALF):
        found = tx.update(x, state)[0]
    assert (found - wanted).norm() < 0.04 * wanted.norm()


def test_a_fused_step_follows_the_states_coefficients_and_else_keeps_its_bits():
    x, tx = with_spectrum((8, 8), 10, 0)[0], LIMITED["muon"](BRAIN)
    step, p = fo.fuse(tx, backend="torch"), torch.nn.Parameter(torch.zeros_like(x))
    p.grad = x.clone()
    fo.optim.Muon([p], 1.0, 0.0, 0.0, False, ns_dtype=BRAIN, backend="torch").step()
    state = tx.init(x)
    assert torch.equal(step(0 * x, x, state)[0], -p)
    state = fo.tree.set(state, ns_coeffs=torch.tensor([1.0, 0.0, 0.0]))
    assert_close(step(0 * x, x, state)[0], x / x.norm(), rtol=0, atol=0.02)


@pytest.mark.parametrize("dtype", [HALF, BRAIN], ids=str)
@pytest.mark.parametrize("size", [1e-300, 1e300])
def test_float64_keeps_its_range(size, dtype):
    x = with_spectrum((6, 20), 3, 0)[0].double()
    found = direction(x * size, ns_dtype=dtype, eps=0.0)
    assert_close(found, direction(x), rtol=0, atol=0.05)


@pytest.mark.parametrize("way", ["eager", "fused", "vmap within", "forward"])
def test_derivatives_keep_their_range_in_float16(way):
    x, weight = (with_spectrum((6, 20), 3, seed)[0] for seed in range(2))

    def slope(dtype, size):
        tx = scale_by_muon(ns_dtype=dtype)

        def moved(grad):
            if way == "fused":
                return fo.fuse(tx, backend="torch")(weight, grad, tx.init(weight))[0]
            with fo.eager():
                return tx.update(grad, tx.init(weight))[0]

        if way == "forward":
            return torch.func.jvp(moved, (x,), (weight * size,))[1]
        f = (lambda grad: torch.vmap(moved)(grad[None])[0]) if way == "vmap within" else moved
        value, pullback = torch.func.vjp(f, x)
        assert_close(value, f(x), rtol=0, atol=0.01)
        return pullback(weight * size)[0]

    wanted = slope(None, 1.0)
    for size in (1e-10, 1e6):
        with having(HALF):
            assert (slope("auto", size) / size - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("steps", [1, 2, 3, 6, 9])
@pytest.mark.parametrize("method", ["frobenius", "aol", "spectral", "schatten"])
def test_float16_takes_any_number_of_steps(steps, method):
    x = with_spectrum((12, 40), 10, 0)[0]
    options = {"ns_steps": steps, "preconditioning": method}
    options["ns_coeffs"] = coefficients_of("polar_express", steps) if steps > 3 else STANDARD
    wanted = direction(x, **options)
    with having(HALF):
        assert (direction(x, ns_dtype=HALF, **options) - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("dtype", [HALF, BRAIN], ids=str)
@pytest.mark.parametrize("backend", ["torch", pytest.param("cpp", marks=pytest.mark.slow)])
def test_fused_batches_of_matrices_and_of_blocks_agree_with_float32(backend, dtype):
    params = {f"{k}{n}": torch.zeros(24, 8) if k != "wide" else torch.zeros(8, 24) for k in
              ("tall", "wide", "cut") for n in range(3)}  # fmt: skip
    layout = {name: MatrixAxes(blocks=(1, 2) if "cut" in name else 1) for name in params}
    grads = {k: with_spectrum(x.shape, 5, n)[0] for n, (k, x) in enumerate(params.items())}
    wanted = direction(grads, weight_dimension_numbers=layout)
    tx = scale_by_muon(beta=0.0, weight_dimension_numbers=layout, ns_dtype=dtype)
    with having(dtype):
        found = fo.fuse(tx, backend=backend)(params, grads, tx.init(params))[0]
    assert_close(found, wanted, rtol=0, atol=0.01 if dtype == HALF else 0.05)


def test_auto_is_float32_without_such_products_and_leaves_float64_alone():
    x = with_spectrum((8, 20), 10, 0)[0]
    with having():
        assert_close(direction(x, ns_dtype="auto"), direction(x), rtol=0, atol=1e-5)
    with having(HALF, BRAIN):
        assert torch.equal(direction(x, ns_dtype="auto"), direction(x, ns_dtype=HALF))
        assert_close(direction(x.double(), ns_dtype="auto"), direction(x.double()))


@pytest.mark.parametrize(("major", "wanted"), [(6, ()), (7, (HALF,)), (9, (HALF, BRAIN))])
def test_the_products_of_a_gpu(major, wanted):
    with mock.patch("torch.cuda.get_device_capability", return_value=(major, 0)):
        assert hardware._narrow_products.__wrapped__("cuda", 0) == wanted


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("avx512_f avx512_fp16", ()),
        ("avx512_bf16", (BRAIN,)),
        ("amx_bf16 amx_fp16", (HALF, BRAIN)),
    ],
)
def test_the_products_of_an_x86_cpu(flags, wanted):
    has = dict.fromkeys(flags.split(), True)
    with (
        mock.patch("torch.cpu.get_capabilities", return_value=has, create=True),
        mock.patch("torch.backends.mkldnn.is_available", return_value=True),
        mock.patch("platform.machine", return_value="x86_64"),
    ):
        assert hardware._narrow_products.__wrapped__("cpu", None) == wanted


# A step on meta tensors, which is planned as for a GPU.


class Work(TorchDispatchMode):
    """The calls that reach the device, the FLOPs in each dtype, and the most bytes of results."""

    def __init__(self):
        super().__init__()
        self.calls, self.flops = collections.Counter(), collections.Counter()
        self.held = self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if op.is_view or name == "_unsafe_view" or not getattr(result, "is_meta", False):
            return result
        self.calls[name] += "empty" not in name
        if name.endswith("mm"):
            self.flops[result.dtype] += 2 * result.numel() * args[-1].shape[-2]
        if not op._schema.is_mutable:
            self.hold(result.nbytes)
            weakref.finalize(result.untyped_storage(), self.hold, -result.nbytes)
        return result

    def hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def hidden(width, layers):
    sides = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    return {
        f"{layer}.{name}": torch.empty(rows * width, columns * width, device="meta")
        for layer in range(layers)
        for name, (rows, columns) in sides.items()
    }


def planned(monkeypatch, width, layers, blocks=1):
    work, params, grads = Work(), hidden(width, layers), hidden(width, layers)

    def build(passes, *_):
        stages = tables.Tables(passes).stages
        count = len(tables.grids(stages, [stage.small for stage in stages]))
        return base.Launch(lambda: lambda *_: work.calls.update(triton=count), [])

    monkeypatch.setitem(choice._BEST, "meta", "triton")
    monkeypatch.setattr(launch, "require", lambda device: None)
    monkeypatch.setattr(launch, "build", build)
    layout = {name: MatrixAxes(blocks=blocks if "qkv" in name else 1) for name in params}
    tx = fo.contrib.muon(0.1, muon_weight_dimension_numbers=layout, ns_dtype="auto")
    step = fo.fuse(tx, donate=True)
    params, state = step(params, grads, tx.init(params))
    work.calls.clear()
    with work:
        step(params, grads, state)
    return work


def test_gpt2_takes_few_calls_and_fewer_flops_than_torchs(monkeypatch):
    ours, theirs = planned(monkeypatch, 768, 12), Work()
    params = [torch.nn.Parameter(x) for x in hidden(768, 1).values()]
    for p in params:
        p.grad = torch.empty_like(p)
    with theirs:
        torch.optim.Muon(params).step()
    assert list(ours.flops) == [HALF]
    assert ours.flops[HALF] <= 0.75 * 12 * theirs.flops[BRAIN]
    assert 0 < ours.calls["triton"] < ours.calls.total() <= 200
    assert ours.peak <= BUDGET


def test_blocks_share_calls_too(monkeypatch):
    two, three = [planned(monkeypatch, 256, layers, blocks=3) for layers in (2, 3)]
    assert two.calls == three.calls


def test_the_temporaries_of_a_large_model_are_those_of_one_matrix(monkeypatch):
    assert planned(monkeypatch, 4096, 2).peak <= 2 * 4 * 4096 * 16384

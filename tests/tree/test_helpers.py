"""The top-level functions that stages ported from optax call."""

import functools
import typing
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.pure import eager_step
from tests.support.simulator import Accelerator

full = functools.partial(pytest.param, marks=pytest.mark.full)


def matrix(rows=4, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, 6, generator=generator, dtype=torch.float64).to(dtype)


def gram(rows=4, dtype=torch.float64):
    return matrix(rows, dtype) @ matrix(rows, dtype).T


def in_optax(call, *tensors):
    import jax
    import optax

    with jax.enable_x64(True):
        result = call(optax, *[jax.numpy.array(x.numpy()) for x in tensors])
    return jax.tree.map(lambda v: torch.tensor(np.asarray(v)), result)


NORMS = [
    lambda lib, x: lib.safe_norm(x, 0.5),
    lambda lib, x: lib.safe_norm(x, 2.0, axis=1, keepdims=True),
    lambda lib, x: lib.safe_norm(x, 0.5, ord=1),
    lambda lib, x: lib.safe_norm(x, 0.5, ord=float("inf"), axis=0),
    lambda lib, x: lib.safe_root_mean_squares(x, 0.5),
]


@pytest.mark.parametrize("norm", [NORMS[1], NORMS[4], *[full(NORMS[i]) for i in (0, 2, 3)]])
def test_safe_norms(norm):
    assert_close(norm(fo, matrix()), in_optax(norm, matrix()))
    zeros = torch.zeros(4, 6)
    assert_close(torch.func.grad(lambda x: norm(fo, x).sum())(zeros), zeros)


def test_power_iteration_takes_optaxs_steps():
    for options in ({"num_iters": 2}, {"error_tolerance": 1e-2}, {}):

        def call(lib, a, v0, options=options):
            return lib.power_iteration(a, v0=v0, **options)

        given = gram(), matrix()[:, 0]
        assert_close(call(fo, *given), in_optax(call, *given), rtol=1e-12, atol=1e-12)
    v0 = {"a": torch.ones(1), "b": torch.ones(2)}
    value, vector = fo.power_iteration(lambda v: {"a": -3 * v["a"], "b": v["b"]}, v0=v0)
    assert_close((value, vector["a"].abs()), (torch.tensor(-3.0), torch.ones(1)))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "p", "rounds"), [(4, 4, 100), full(4, 2, 3), full(1, 2, 100)])
def test_the_inverse_root_takes_optaxs_steps(rows, p, rounds):
    def call(lib, a):
        return lib.matrix_inverse_pth_root(a, p, rounds)

    assert_close(call(fo, gram(rows)), in_optax(call, gram(rows)), check_dtype=False)


def test_departures():
    """optax rounds p to a power of two in part of its formula, and gives NaN for zeros."""
    values, vectors = torch.linalg.eigh(gram())
    for p in (3, 6):
        root, _ = fo.matrix_inverse_pth_root(gram(), p, ridge_epsilon=0.0, error_tolerance=1e-12)
        assert_close(root, vectors * values ** (-1 / p) @ vectors.T)
    value, vector = fo.power_iteration(torch.zeros(3, 3))
    assert_close((value, vector.norm()), (torch.tensor(0.0), torch.tensor(1.0)))
    assert_close(fo.matrix_inverse_pth_root(torch.zeros(3, 3), 2)[0], 1e11 * torch.eye(3))


@pytest.mark.full
def test_where_no_flag_can_be_read_the_results_are_the_same():
    stack = torch.stack([gram(), gram() + 3 * torch.eye(4)])
    for call in (fo.power_iteration, lambda a: fo.matrix_inverse_pth_root(a, 2, 20)):
        wanted = [torch.stack(column) for column in zip(*map(call, stack))]
        assert_close(list(torch.func.vmap(call)(stack)), wanted)


@pytest.mark.parametrize("scale", [0.0, 1.0, -0.5, torch.tensor(2.0)])
def test_scale_gradient(scale):
    x = torch.tensor([[1.0, torch.inf]])

    def loss(x):
        same = fo.scale_gradient({"x": x, "n": torch.tensor(1), "none": None}, scale)
        return same["x"].sum() + x.sum(), same["x"]

    grads, values = torch.func.vmap(torch.func.grad(loss, has_aux=True))(x)
    assert_close((grads, values), (torch.ones(1, 2) + scale, x))


def on_leaf(g):
    root = fo.matrix_inverse_pth_root(g @ g.T, 2)[0]
    size = fo.power_iteration(g @ g.T)[0] + fo.safe_root_mean_squares(g, 0.1)
    return fo.scale_gradient(root @ g, 0.5) * size / fo.safe_norm(g, 0.1, axis=1, keepdims=True)


@dataclass(frozen=True)
class OnLeaf(fo.Rule):
    def update_leaf(self, grad, param, shared):
        return on_leaf(grad)


def ported():
    def init(params: fo.Params) -> fo.OptState:
        zeros = fo.tree.zeros_like
        return fo.ScaleByAdamState(torch.zeros((), dtype=torch.int32), zeros(params), zeros(params))

    def update(updates: fo.Updates, state: fo.OptState, params: fo.Params | None = None):
        count = fo.safe_increment(state.count)
        mu = fo.update_moment(updates, state.mu, 0.9, 1)
        nu = fo.update_moment_per_elem_norm(updates, state.nu, 0.9, 2)
        nu = fo.update_infinity_moment(updates, nu, 0.9, 1e-3)
        gain = fo.power_iteration(lambda v: fo.tree.mul(v, nu), v0=nu, num_iters=3)[0]
        moves = fo.tree.map(on_leaf, fo.bias_correction(mu, 0.9, count))
        return fo.tree.scale(gain, moves), fo.ScaleByAdamState(count, mu, nu)

    return fo.pure(fo.GradientTransformation(init, update))


def two_steps(tx, fused, place=lambda x: x):
    step = fo.fuse(tx, backend="torch") if fused else lambda *args: eager_step(tx, *args)
    params = {"w": place(matrix())}
    state = tx.init(params)
    for grad in (matrix(), matrix().cos()):
        params, state = step(params, {"w": place(grad)}, state)
    return params["w"], step


@pytest.mark.parametrize("tx", [ported(), OnLeaf()], ids=["pure", "rule"])
def test_in_a_fused_stage(tx):
    found, step = two_steps(tx, True)
    assert_close(found, two_steps(tx, False)[0])
    assert "fallback" not in step.explain()


@pytest.mark.full
@ranks.on(2)
def test_sharded_is_unsharded():
    def place(x):
        return distribute_tensor(x, ranks.mesh(), [Shard(0)])

    for norm in NORMS:
        assert_close(norm(fo, place(matrix())).full_tensor(), norm(fo, matrix()))
    for tx in (ported(), OnLeaf()):
        for fused in (False, True):
            assert_close(two_steps(tx, fused, place)[0].full_tensor(), two_steps(tx, False)[0])


@pytest.mark.full
def test_on_an_accelerator_nothing_waits():
    x = matrix(dtype=torch.float32)
    with Accelerator() as gpu:
        found = gpu.get(on_leaf(gpu.put(x)))
    assert_close(found, on_leaf(x))


def test_the_aliases_serve_as_annotations():
    def stage(rate: fo.ScalarOrSchedule, warm: fo.Schedule | None) -> fo.TransformInitFn: ...

    assert fo.Schedule in typing.get_args(typing.get_type_hints(stage)["rate"])
    assert fo.schedules.Schedule is fo.Schedule


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fo.power_iteration(matrix()), r"`matrix` has shape \(4, 6\)"),
        (lambda: fo.power_iteration(torch.neg), "needs `v0`"),
        (lambda: fo.power_iteration(gram(), v0=torch.ones(3)), r"`v0` must be .* \(4,\)"),
        (lambda: fo.matrix_inverse_pth_root(gram(), 0), "`p` is 0"),
        (lambda: fo.matrix_inverse_pth_root(gram(), 2, precision="high"), "`precision` is"),
        (lambda: fo.safe_norm([matrix()], 0.0), "`x` is a list"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

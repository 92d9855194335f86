"""What a user's stage may do, in JAX beside torch."""

import inspect

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import funcopt as fo
from funcopt.interop import to_jax, to_optax
from tests.support.interop import assert_close

pytestmark = pytest.mark.slow

X = torch.tensor([[0.5, -1.5, 2.0], [0.0, 0.25, -0.75]])


def stage_of(fn):
    """A stage whose new state is the list `fn(update)`."""
    return fo.GradientTransformation(lambda _: (), lambda u, state, params: (u, list(fn(u))))


def in_jax(fn, x):
    return to_optax(stage_of(fn)).update(x, ())[1]


def unary(x):
    names = "abs neg sign sgn ceil floor round trunc frac exp exp2 expm1 sin cos tan sinh cosh tanh"
    yield from (getattr(x, name)() for name in f"{names} atan asinh erf erfc sigmoid relu".split())
    names = "sqrt rsqrt log log2 log10 log1p reciprocal asin acos atanh erfinv square logit"
    yield from (getattr(x.abs() / 4 + 0.1, name)() for name in names.split())
    yield from (F.softplus(x), F.silu(x), F.gelu(x), x.softmax(1), (1 / x).nan_to_num(0, 9))


def binary(x):
    y = x.flip(1) + 0.1
    names = "add sub mul div atan2 hypot maximum minimum fmax fmin fmod remainder floor_divide"
    yield from (getattr(x, name)(y) for name in f"{names} copysign logaddexp".split())
    yield from (x.add(y, alpha=3), torch.rsub(x, y, alpha=2), 1 - x, x**3, 2**x, y.abs() ** x)
    yield from (x.addcmul(x, y, value=2), x.addcdiv(x, y, value=2), y.abs() ** 0.5, y**-2)
    yield from (x.lerp(y, 0.2), x.lerp(y, 0.9), x.lerp(y, y), x.div(y, rounding_mode="trunc"))
    yield from (x.clamp(0, 1), x.clamp(max=y), x.clamp_min(0), x.clamp_max(0.25))
    yield from (torch.where(x > y, x, 2), x.masked_fill(x <= 0, 7), x * y.double().sum())


def integers(x):
    n = (x * 4).int()
    word = (n.long() << 29) * 5 + 2**40
    yield from (n / 4, n // 3, n % 3, n.div(3, rounding_mode="trunc"), n**2, ~n, n >> 1, n * 0.5)
    yield from (n == 2.5, n != 0, n >= x, n < 1, (x > 0) & (n < 5), (x > 0).sum().int())
    yield from ((word >> 30).int(), ((word ^ word >> 7 | 3) & 0xFFFF).int(), n.any(0), n.all())
    yield from ((1 / x).isfinite(), (x / x).isnan(), x.logical_not(), x.view(torch.int32))


def reductions(x):
    yield from (x.sum(), x.sum(0), x.mean((0, 1), keepdim=True), x.prod(1), x.amax(1), x.amin())
    yield from (x.max(), x.min(1).values, x.max(0).indices.int(), x.argmax().int(), x.median())
    yield from (x.var(), x.std(1, correction=0), x.cumsum(1), x.cumprod(0), x.logsumexp(1))
    yield from (*torch.var_mean(x, 1), F.layer_norm(x, (3,)))
    yield from (x.norm(p) for p in (0, 1, 2, 3, torch.inf, "fro"))
    yield from (x.norm(dim=1), x.sort(1, True).values, x.topk(2).values, x[0, 0].sum(0))


def shapes(x):
    i = torch.tensor([2, 0])
    yield from (x.T, x.mT.reshape(-1), x[None, :, -1], x[:, ::2], x.permute(1, 0).contiguous())
    yield from (x[:1].squeeze(), x[0].expand(2, -1), x.repeat(2, 1), x.roll(1, 1), x.roll(1))
    yield from (*x.unbind(1), *x.split(2, 1), *x.split([1, 1]), *x.chunk(2, -1), x.narrow(1, 1, 2))
    yield from (torch.cat([x, x], 1), torch.stack([x, x], -1), x.tril(), x.triu(1), x.diagonal())
    yield from (x[:, i], x.index_select(1, i), x.gather(1, i[:, None]), x.scatter(1, i[:, None], 5))
    yield from (x.scatter_add(1, i[None], x), x.index_copy(1, i, x[:, :2]), x[0].diag())
    yield from (x.index_add(1, i, x[:, :2]), F.pad(x, (1, 0)), x.movedim(0, 1).flatten())


def factories(x):
    yield from (torch.zeros_like(x), torch.full_like(x, 2), x.new_ones(2000), x.new_full((2,), 3))
    yield from (torch.eye(40), torch.arange(1, 3000, 2.0), torch.full((2000,), 0.5))
    yield from (x * torch.tensor([1.0, 2, 3]), x * torch.ones(2).sum().item(), x + X)


def matrices(x):
    gram = x @ x.T + torch.eye(2)
    yield from (gram, x[0] @ x.T, x @ x[0], x[0] @ x[1], x[None] @ x.T, x[0].outer(x[1]))
    yield from (gram.addmm(gram, gram, beta=2, alpha=3), torch.einsum("ij,kj->ki", x, x))
    yield from (gram.inverse(), torch.linalg.cholesky(gram), gram.trace(), F.normalize(x))
    (u, _, vh), (w, v) = torch.linalg.svd(x, False), torch.linalg.eigh(gram)
    yield from (u @ vh, (v * w**-0.25) @ v.T, torch.linalg.qr(x.T)[1].abs())


def solvers(x):
    la, a = torch.linalg, x[:, :2] + 2 * torch.eye(2)
    both, low = torch.stack([a, a.T + 1]), la.cholesky(a @ a.T)
    yield from (la.solve(a, x), la.solve(both, x[:, 0]), la.solve(both, x[:, 1:]))
    yield from (la.solve(a, x.T, left=False), la.solve_triangular(both, x, upper=True))
    yield la.solve_triangular(a, x.T, upper=False, left=False, unitriangular=True)
    yield from (x.cholesky_solve(low), x.cholesky_solve(low.T, True), low.cholesky_inverse())
    yield from (la.pinv(x), la.pinv(x[0].outer(x[1])), la.pinv(both, atol=2.0), x.pinverse())
    yield from (la.pinv(x, rtol=0.5), la.pinv(a @ a.T, hermitian=True), la.qr(x.T, "r").R)
    yield from (*la.qr(x.T), both.det(), *la.slogdet(-both), la.matrix_exp(a / 4))
    yield from (la.cholesky_ex(a @ a.T - k * torch.eye(2)).info != 0 for k in (0, 99))
    yield from (la.cholesky(a + 9 * torch.eye(2), upper=upper) for upper in (False, True))
    yield from (la.solve_ex(a * k, x).info != 0 for k in (0, 1))


def products(x):
    la, a = torch.linalg, x[:, :2] + 2 * torch.eye(2)
    yield from (la.matrix_norm(x, p) for p in ("fro", "nuc", 1, 2, -2, torch.inf))
    yield from (torch.tensordot(a, x[None], ([1], [1])), torch.tensordot(x, x), torch.kron(a, x))
    yield from (torch.einsum("ab,bc,dc->ad", a, x, x), torch.einsum("ii->i", a), x.diag_embed())
    yield from (la.matrix_power(a, 3), la.matrix_power(a, -2), la.multi_dot([a, x, x.T]))
    yield from (la.eigvalsh(a), la.svdvals(x), la.vecdot(x, x), x.addr(x[:, 0], x[1]))
    yield from (x.diagonal_scatter(x[0, :2], 1), x.clone().fill_diagonal_(7), a.clone().triu_())
    damped = a.clone()
    damped.diagonal().add_(1)
    yield from (damped, torch.block_diag(a, x), x.take_along_dim(x.argmax(1, True), 1))


def other_dtypes(x):
    z = torch.complex(x, x.flip(0) + 1)
    yield from (z * z.conj(), z.abs(), z.real, z.imag, z.sgn(), z.angle(), z / 2j, z.norm())
    yield from (torch.view_as_complex(torch.view_as_real(z) * 2), z[0].vdot(z[1]), z @ z.mH)
    yield from (x.bfloat16() * 3, x.half().sum(), x.bfloat16() + x, x.bfloat16() @ x.bfloat16().T)


def in_place(x):
    total, y = torch.zeros(()), x.clone()
    total += x.sum()
    row = y[0]
    y.mul_(2).add_(1).clamp_(max=4)
    y[:, 1] = total
    y.T[2].neg_()
    y[y < -1] = 0
    yield from (total, y, row, x.clone().zero_(), x.clone().unsqueeze_(0), x.clone().fill_(2))


GROUPS = [unary, binary, integers, reductions, shapes, factories, matrices, other_dtypes, in_place]
GROUPS += [solvers, products]


@pytest.mark.parametrize("group", GROUPS)
def test_values(group):
    expected = [y.float() if y.dtype == torch.float64 else y for y in group(X)]
    assert_close(jax.jit(lambda x: in_jax(group, x))(to_jax(X)), expected, 3e-6)


def kinks(x):
    yield from (x.abs(), x.relu(), x.clamp(0, 2), x.maximum(x * 0), x.detach() * x, (x * 0).norm())
    with torch.no_grad():
        fixed = x * 2
    yield from (fixed * x, x**2, x.abs().amax(), (x.double() ** 2).sum().sqrt().float())


def test_derivatives_at_kinks_are_torchs():
    expected = torch.func.jacrev(lambda x: list(kinks(x)))(X)
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_close(jax.jit(jacobian(lambda x: in_jax(kinks, x)))(to_jax(X)), expected)


@pytest.mark.full
def test_the_solvers_have_torchs_derivatives():
    def solved(x):
        la, a = torch.linalg, x[:, :2] + 2 * torch.eye(2)
        yield from (la.solve(a, x), la.solve_triangular(a, x, upper=True), la.cholesky(a), a.det())
        yield from (la.pinv(x), la.pinv(x.T, atol=1e-3), la.pinv(x[0].outer(x[1]), rtol=1e-4))

    expected = torch.func.jacrev(lambda x: list(solved(x)))(X)
    assert_close(jax.jit(jax.jacrev(lambda x: in_jax(solved, x)))(to_jax(X)), expected, 1e-5)


HIDDEN = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: [torch.special.airy_ai(x)], "aten.special_airy_ai.* has no JAX translation"),
        (lambda x: [x if x.sum() > 0 else -x], "reads a value.*torch.where"),
        (lambda x: [x[x > 0]], "aten.index.* reads a value"),
        (lambda x: [x.tolist()], "reads a value"),
        (lambda x: [x.numpy()], "reads a value"),
        (lambda x: [torch.tensor([x.sum()])], "reads a value"),
        (lambda x: [torch.randn_like(x)], "aten.randn_like.*generator.*random_like"),
        (lambda x: [HIDDEN.add_(x)], "aten.add_.* pure form"),
    ],
    ids=lambda value: "" if inspect.isfunction(value) else value,
)
def test_what_cannot_be_translated_is_named_with_its_stage(fn, message):
    def my_update(updates, state, params):
        return updates, fn(updates)

    tx = to_optax(fo.chain(fo.scale(1.0), fo.GradientTransformation(lambda _: (), my_update)))
    with pytest.raises(NotImplementedError, match=rf"translate Gradient.*my_update\): .*{message}"):
        jax.jit(tx.update)(to_jax(X), tx.init(to_jax(X)))
    assert not HIDDEN.any() and type(torch.ones(1)) is torch.Tensor


def test_outside_jit_a_stage_may_read_values():
    def fn(x):
        return [x[x > 0], x * x.sum().item(), torch.tensor(x.tolist())]

    assert_close(in_jax(fn, to_jax(X)), fn(X))


def test_a_constant_cached_in_jax_still_works_in_torch():
    cache = {}

    def fn(x):
        return [x * cache.setdefault("gain", torch.tensor(2.0))]

    assert jax.jit(lambda x: in_jax(fn, x))(jnp.ones(()))[0] == 2
    assert fn(torch.ones(()))[0].item() == 2

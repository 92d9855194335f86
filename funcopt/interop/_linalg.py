"""ATen's factorisations and solvers, written with JAX. Where torch would raise, they give NaN."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import expm


def _status(result: Any, matrices: Any) -> Any:
    """LAPACK's `info` for each of the matrices, as far as a result shows: 1 for a failure."""
    return ~jnp.isfinite(result).reshape(*matrices.shape[:-2], -1).all(-1)


def _adjoint(a: Any) -> Any:
    return jnp.conj(a).mT


def _product(*matrices: Any) -> Any:
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def _lu(a: Any) -> tuple[Any, Any]:
    factors, pivots, _ = lax.linalg.lu(a)
    return factors, pivots + 1


def _svd(x: Any, full_matrices: bool = False, compute_uv: bool = True, **_: Any) -> Any:
    parts = jnp.linalg.svd(x, full_matrices, compute_uv)
    return parts if compute_uv else (jnp.zeros(0), parts, jnp.zeros(0))


def _eigh(x: Any, triangle: str = "L", compute_v: bool = True) -> Any:
    values, vectors = jnp.linalg.eigh(x, triangle, symmetrize_input=False)
    return values, vectors if compute_v else jnp.zeros(0)


def _qr(x: Any, mode: str = "reduced") -> Any:
    return (jnp.zeros(0), jnp.linalg.qr(x, mode)) if mode == "r" else jnp.linalg.qr(x, mode)


def _inv(a: Any, **_: Any) -> Any:
    return (inverse := jnp.linalg.inv(a)), _status(inverse, a)


def _cholesky(a: Any, upper: bool = False, **_: Any) -> Any:
    """As in torch, it reads one triangle, and its gradient is symmetric."""
    mean = (a + _adjoint(a)) / 2
    a = lax.stop_gradient(_adjoint(a) if upper else a) + (mean - lax.stop_gradient(mean))
    low = lax.linalg.cholesky(a, symmetrize_input=False)
    return _adjoint(low) if upper else low, _status(low, a)


def _solve(a: Any, b: Any, left: bool = True, **_: Any) -> Any:
    if b.ndim == 1 or b.shape == a.shape[:-1]:  # torch takes these for vectors
        x = jnp.linalg.solve(a, b[..., None])[..., 0]
    else:
        x = jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT
    factors, pivots = _lu(a)
    return x, factors, pivots, (jnp.diagonal(factors, 0, -2, -1) == 0).any(-1)


def _solve_triangular(
    a: Any, b: Any, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


def _cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    low = _adjoint(factor) if upper else factor
    return _solve_triangular(_adjoint(low), _solve_triangular(low, b, False), True)


def _cholesky_inverse(factor: Any, upper: bool = False) -> Any:
    return _cholesky_solve(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@jax.custom_jvp
def _pseudoinverse(a: Any, atol: Any, rtol: Any) -> Any:
    """JAX's own has no `atol`, and no derivative if `rtol` is traced."""
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    dropped = s <= jnp.maximum(atol[..., None], rtol[..., None] * s[..., :1])
    return _product(_adjoint(vh) / jnp.where(dropped, jnp.inf, s)[..., None, :], _adjoint(u))


@_pseudoinverse.defjvp
def _at_constant_rank(primals: Any, tangents: Any) -> Any:
    (a, *_), p, turned = primals, _pseudoinverse(*primals), _adjoint(tangents[0])
    left, right = _product(p, _adjoint(p), turned), _product(turned, _adjoint(p), p)
    outside = left - _product(left, a, p) + right - _product(p, a, right)
    return p, outside - _product(p, tangents[0], p)


def _pinv(a: Any, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    about, atol = jnp.finfo(a.dtype), 0.0 if atol is None else atol
    rtol = jnp.where(atol > 0, 0, about.eps * max(a.shape[-2:])) if rtol is None else rtol
    a = jnp.tril(a) + _adjoint(jnp.tril(a, -1)) if hermitian else a
    return _pseudoinverse(a, jnp.asarray(atol, about.dtype), jnp.asarray(rtol, about.dtype))


LINALG: dict[str, Callable[..., Any]] = {
    "_linalg_svd": _svd,
    "_linalg_eigh": _eigh,
    "eigh_or_nan": _eigh,
    "linalg_qr": _qr,
    "linalg_inv_ex": _inv,
    "linalg_cholesky_ex": _cholesky,
    "_linalg_solve_ex": _solve,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": _cholesky_inverse,
    "linalg_pinv": _pinv,
    "linalg_matrix_exp": expm,
    "_linalg_det": lambda a: (jnp.linalg.det(a), *_lu(a)),
    "_linalg_slogdet": lambda a: (*jnp.linalg.slogdet(a), *_lu(a)),
    "_linalg_check_errors": lambda *args, **_: None,
}

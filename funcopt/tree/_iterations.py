"""Iterations on a matrix that stop at a tolerance, and never make the host wait."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, compat, numerics, pytrees
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt.tree import _arithmetic, _leafwise, _reductions
from funcopt.tree._draws import random_like

_GROWTH = 1.2  # of Newton's error in one iteration, from which on it has diverged


def _repeat(
    advance: Callable[[Tree], tuple[Tree, Tensor]], state: Tree, goes: Tensor, n: int
) -> Tree:
    """`state, goes = advance(state)` while `goes` holds, at most n times.

    A flag that cannot be read at no cost freezes the state instead, and all n rounds run.
    """
    for _ in range(n):
        if _leafwise.tracer() is None and compat.is_readable(goes):
            if not goes:
                break
            state, goes = advance(state)
        else:
            new, still = advance(state)
            state, goes = _arithmetic.where(goes, new, state), goes & still
    return state


def _square(matrix: Any) -> Tensor:
    if not isinstance(matrix, Tensor):
        raise TypeError(f"`matrix` is a {type(matrix).__name__}. Pass a square tensor.")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.numel():
        raise ValueError(
            f"`matrix` has shape {tuple(matrix.shape)}. Pass one square matrix with at least one "
            "row; for a stack of them, use torch.func.vmap."
        )
    return matrix


def _check_precision(precision: Any) -> None:
    if precision is not None:
        raise ValueError(
            f"`precision` is {precision!r}, but torch has no such setting for one product. Leave "
            "it out, and see torch.set_float32_matmul_precision."
        )


def _unit(vector: Tree, otherwise: Tree) -> Tree:
    norm = _reductions.norm(vector)
    zero = norm == 0
    return _arithmetic.where(
        zero, otherwise, _arithmetic.scale(1 / norm.masked_fill(zero, 1), vector)
    )


def _dominant(product: Callable[[Tree], Tree], v0: Tree, n: int, tolerance: Scalar) -> Any:
    def advance(state: Tree) -> tuple[Tree, Tensor]:
        vector = _unit(state[1], state[2])
        image = product(vector)
        value = _reductions.vdot(vector, image)
        miss = _reductions.norm(_arithmetic.add_scale(image, -value, vector))
        return (value, image, vector), miss >= value.abs() * numerics.scalar_for(tolerance, miss)

    start = _unit(v0, v0)
    value, image, vector = _repeat(advance, *advance((None, product(start), start)), n - 1)
    return value, _unit(image, vector)


def _dominant_of(n: int, matrix: Tensor, v0: Tensor | None, tolerance: Scalar, key: Any) -> Any:
    matrix = numerics.promote(_layout.gather(matrix))
    if v0 is None:
        like = torch.empty(
            len(matrix), dtype=numerics.real_dtype(matrix.dtype), device=matrix.device
        )
        v0 = 2 * random_like(key, like, "uniform") - 1
    v0 = numerics.moved(_layout.gather(v0), matrix.device, matrix.dtype)
    return _dominant(lambda v: matrix @ v, v0, n, tolerance)


def power_iteration(
    matrix: Tensor | Callable[[Tree], Tree],
    *,
    v0: Tree = None,
    num_iters: int = 100,
    error_tolerance: Scalar = 1e-6,
    precision: None = None,
    key: int | Tensor | None = None,
) -> tuple[Tensor, Tree]:
    """The eigenvalue of largest magnitude and its unit eigenvector, by repeating v ← Av / ‖Av‖.

    On an accelerator all `num_iters` rounds run, and those after convergence are dropped, so that
    the host never waits. The same goes for a function under `fuse`, which traces every round.

    Args:
        matrix: A square tensor, or a linear function from a tree to a like tree.
        v0: The first vector, which a function needs. For a tensor it is random by default.
        num_iters: The most rounds.
        error_tolerance: It stops when ‖Av - λv‖ is below this times |λ|.
        precision: Always None, since torch sets the precision of products globally.
        key: An int or a key, for the random `v0`. None is 0.

    >>> fo.power_iteration(torch.tensor([[2.0, 1.0], [1.0, 2.0]]))[0].round(decimals=4)
    tensor(3.)
    """
    _check_precision(precision)
    n = checks.integer("num_iters", num_iters, at_least=1)
    tolerance = checks.non_negative("error_tolerance", error_tolerance)
    if callable(matrix):
        if not pytrees.leaves(v0) or v0 is None:
            raise ValueError("`matrix` is a function, so it needs `v0`: a tree like its input.")
        return _dominant(matrix, v0, n, tolerance)
    size = len(_square(matrix))
    if v0 is not None and getattr(v0, "shape", None) != (size,):
        raise ValueError(f"`matrix` has {size} rows, so `v0` must be a tensor of shape ({size},).")
    key = checks.random_key("key", 0 if key is None else key)
    return _leafwise.callback("", functools.partial(_dominant_of, n), matrix, v0, tolerance, key)


def _inverse_root(p: int, n: int, given: Tensor, ridge: Scalar, tolerance: Scalar) -> Any:
    matrix = numerics.promote(_layout.gather(given))
    eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    largest = _dominant_of(100, matrix, None, 1e-6, 0)[0].real
    damped = matrix + eye * (largest.clamp_min(1e-16) * numerics.scalar_for(ridge, matrix))
    tolerance = numerics.scalar_for(tolerance, matrix)

    # `rest` is rootᵖ·damped throughout, and goes to the identity.
    def advance(state: Tree) -> tuple[Tree, Tensor]:
        root, rest, error = state
        factor = eye + (eye - rest) / p
        rest = torch.linalg.matrix_power(factor, p) @ rest
        new = (rest - eye).abs().amax()
        sound = new < error * _GROWTH
        return (torch.where(sound, root @ factor, root), rest, new), sound & (new > tolerance)

    if len(matrix) == 1:
        root, error = damped ** (-1 / p), torch.zeros_like(largest)
    else:
        gain = ((1 + p) / 2 / numerics.squares(damped).sum().sqrt()).to(largest.dtype)
        error = (damped * gain - eye).abs().amax()
        first = eye * gain ** (1 / p), damped * gain, error
        root, _, error = _repeat(advance, first, error > tolerance, n)
    root = numerics.cast(root, given.dtype) if numerics.is_inexact(given) else root
    return _layout.scatter(root, _layout.layout_of(_layout.summed(given))), error


def matrix_inverse_pth_root(
    matrix: Tensor,
    p: int,
    num_iters: int = 100,
    ridge_epsilon: Scalar = 1e-6,
    error_tolerance: Scalar = 1e-6,
    precision: None = None,
) -> tuple[Tensor, Tensor]:
    """(matrix + ridge·I)^(-1/p) of a positive semidefinite matrix, and the iteration's last error.

    It is the coupled Newton iteration of Higham, "Functions of Matrices", 2008. On an accelerator
    all `num_iters` rounds run, so that the host never waits. A DTensor is gathered.

    Args:
        matrix: A symmetric or Hermitian tensor.
        p: A whole number, at least 1.
        num_iters: The most rounds.
        ridge_epsilon: The ridge, as a share of the largest eigenvalue.
        error_tolerance: It stops when no element of rootᵖ·matrix is further than this from the
            identity's, or when that error grows.
        precision: Always None, since torch sets the precision of products globally.

    >>> fo.matrix_inverse_pth_root(torch.tensor([[4.0, 0.0], [0.0, 16.0]]), 2)[0].diag()
    tensor([0.5000, 0.2500])
    """
    _check_precision(precision)
    counts = checks.integer("p", p, at_least=1), checks.integer("num_iters", num_iters, at_least=0)
    return _leafwise.callback(
        "",
        functools.partial(_inverse_root, *counts),
        _square(matrix),
        checks.non_negative("ridge_epsilon", ridge_epsilon),
        checks.non_negative("error_tolerance", error_tolerance),
    )

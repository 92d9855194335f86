"""Bringing the singular values of matrices towards 1, by Newton-Schulz iteration."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics

PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")

# Each step on the Gram matrix alone multiplies its rounding errors by about 12, so it is formed
# afresh after this many.
STEPS_ON_GRAM = 3


def _gram(x: Tensor) -> Tensor:
    """X·Xᴴ. For a large, long X, the lower left quarter is copied from the upper right."""
    half = x.shape[-2] // 2
    if half < 128 or x.shape[-1] < 4 * half:
        return x @ x.mH
    upper, lower = x[..., :half, :], x[..., half:, :]
    top, corner = upper @ x.mH, lower @ lower.mH
    return torch.cat([top, torch.cat([top[..., half:].mH, corner], -1)], -2)


def _in_range(
    x: Tensor, method: str, eps: float | Tensor, on_rows: bool
) -> tuple[Tensor, float | Tensor, Tensor]:
    """The matrices, `eps` and A, rescaled where A would overflow or underflow."""
    least = 0.0 if method in ("aol", "schatten") else 2.0**-40  # these have a floor of their own
    largest = x.detach().abs().amax((-2, -1), keepdim=True)
    largest = largest.masked_fill(largest == 0, 1)
    shift = largest.clamp(least, 2.0**40) / largest
    x = x * shift
    return x, eps * shift, _gram(x if on_rows else x.mH)


def _first_scale(gram: Tensor, identity: Tensor, method: str, eps: float | Tensor) -> Tensor:
    """Factors, a column for each matrix, that bring its singular values to at most 1."""
    if method == "aol":
        return gram.abs().sum(-1, keepdim=True).clamp_min(1e-8).rsqrt()
    if method == "schatten":
        size = numerics.root(numerics.squares(gram).sum((-2, -1), keepdim=True))
        return size.clamp_min(1e-8).rsqrt().to(gram.real.dtype)
    if method == "spectral":  # the solver raises on NaN, which a guard must be left to handle
        squared = torch.linalg.eigvalsh(torch.where(gram.isfinite(), gram, 0))[
            ..., -1:, None
        ].clamp_min(0)
    else:
        squared = (gram.real * identity.real).sum((-2, -1), keepdim=True)
    size = numerics.root(squared) + eps
    return 1 / size.masked_fill(size == 0, 1)


def orthogonalized(
    x: Tensor, steps: Sequence[Any], method: str, eps: float | Tensor, on_rows: bool
) -> Tensor:
    """A matrix, or a batch, after X ← (a + b·A + c·A²)·X, with A = X·Xᴴ, for each step's (a, b, c).

    Unless `on_rows`, this is done to their transposes. A step's factor P turns A into P·A·P, so
    several steps can be taken on A and applied to X in one product. That is less work when X is
    more than 1.5 times as long as A.
    """
    x, eps, gram = _in_range(x, method, eps, on_rows)
    side, length = x.shape[-2:] if on_rows else x.shape[:-3:-1]
    stride = STEPS_ON_GRAM if 2 * length > 3 * side else 1
    identity = torch.eye(side, dtype=x.dtype, device=x.device)
    scale = _first_scale(gram, identity, method, eps)
    product_plus = torch.addmm if x.ndim == 2 else torch.baddbmm
    for start in range(0, len(steps), stride):
        gram = _gram(x if on_rows else x.mH) if start else gram * (scale * scale.mT)
        product = factor = None
        for a, b, c in steps[start : start + stride]:
            if factor is not None:
                gram = factor @ gram @ factor
            factor = product_plus(a * identity, torch.addcmul(b * identity, gram, c), gram)
            product = factor if product is None else factor @ product
        assert product is not None
        if start == 0:
            product = product * (scale.mT if on_rows else scale)
        x = product @ x if on_rows else x @ product
    return x

"""Bringing the singular values of matrices towards 1, by Newton-Schulz iteration."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.compat.hardware import narrow_products

PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")
STANDARD = (3.4445, -4.775, 2.0315)
# Ahn et al., "Dion: Distributed Orthonormalized Updates", 2025
_DION = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., "The Polar Express", 2025: the best quintics for singular values from 0.001 to 1.
_POLAR_EXPRESS = (
    (8.28721202, -23.59588652, 17.30038731),
    (4.10705911, -2.94784992, 0.54484311),
    (3.94869085, -2.90890212, 0.55181914),
    (3.31841966, -2.48848802, 0.51004894),
    (2.30065202, -1.66890398, 0.41880731),
    (1.89130141, -1.26799583, 0.37680409),
    (1.87500148, -1.25000165, 0.37500016),
)
_LIMIT, _MARGIN = (1.875, -1.25, 0.375), 1.01  # the margin absorbs values that round upwards

# Each step on the Gram matrix alone multiplies its rounding errors by about 12, so it is formed
# afresh after this many.
STEPS_ON_GRAM = 3


def coefficients_of(given: Any, steps: int) -> Any:
    """From `ns_coeffs`, one triple for every step, or a triple for each."""
    express = [(a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5) for a, b, c in _POLAR_EXPRESS]
    presets: dict[str, Any] = {"standard": STANDARD, "dion": _DION}
    presets["polar_express"] = [*express, *[_LIMIT] * steps][:steps]
    if isinstance(given, dict):
        raise TypeError("`ns_coeffs` is a dict. Pass a layout as muon_weight_dimension_numbers=.")
    if isinstance(given, str):
        given = presets[checks.choice("ns_coeffs", given, tuple(presets))]
    given = given.tolist() if hasattr(given, "tolist") else given

    def triple(values: Any) -> tuple[float, ...]:
        if not isinstance(values, (tuple, list)) or len(values) != 3:
            raise ValueError(
                f"`ns_coeffs` is {given!r}. Pass three numbers, a list of such triples, or one of "
                f"{', '.join(map(repr, presets))}."
            )
        return tuple([checks.number("ns_coeffs", value) for value in values])

    if isinstance(given, (tuple, list)) and given and isinstance(given[0], (tuple, list)):
        return tuple([triple(values) for values in given])[-steps:]
    return triple(given)


def iteration_dtype(dtype: Any) -> torch.dtype | str | None:
    """From `ns_dtype`: the dtype to narrow to, "auto", or None."""
    checks.choice("ns_dtype", dtype, (None, "auto", torch.float32, torch.bfloat16, torch.float16))
    return None if dtype == torch.float32 else dtype


def narrow_dtype(dtype: Any, x: Tensor) -> torch.dtype | None:
    """The 16-bit dtype, if any, in which to iterate on `x`. "auto" leaves float64 as it is."""
    if dtype != "auto":
        return None if x.is_complex() else dtype
    found = narrow_products(x.device) if x.dtype == torch.float32 else ()
    return found[0] if found else None


def gram_of(x: Tensor) -> Tensor:
    """X·Xᴴ. For a large, long X on the CPU, the lower left quarter is copied from the upper right.

    On a GPU the added launches would cost more than that saves.
    """
    half = x.shape[-2] // 2
    if half < 128 or x.shape[-1] < 512 or x.device.type != "cpu":
        return x @ x.mH
    upper, lower = x[..., :half, :], x[..., half:, :]
    top, corner = upper @ x.mH, lower @ lower.mH
    return torch.cat([top, torch.cat([top[..., half:].mH, corner], -1)], -2)


def _in_range(x: Tensor, method: str, eps: float | Tensor) -> tuple[Tensor, Tensor]:
    """The matrices and `eps`, rescaled where A would overflow or underflow."""
    least = 0.0 if method in ("aol", "schatten") else 2.0**-40  # these have a floor of their own
    largest = x.detach().abs().amax((-2, -1), keepdim=True)
    largest = largest.masked_fill(largest == 0, 1)
    shift = largest.clamp(least, 2.0**40) / largest
    return x * shift, eps * shift


def _first_scale(gram: Tensor, method: str, eps: float | Tensor) -> Tensor:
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
        identity = torch.eye(gram.shape[-1], dtype=gram.real.dtype, device=gram.device)
        squared = (gram.real * identity).sum((-2, -1), keepdim=True)
    return _over_root(squared, eps)


def _over_root(squared: Tensor, eps: float | Tensor) -> Tensor:
    size = numerics.root(squared) + eps
    return 1 / size.masked_fill(size == 0, 1)


def orthogonalized(
    x: Tensor,
    steps: Sequence[Any],
    method: str,
    eps: float | Tensor,
    on_rows: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    """A matrix, or a batch, after X ← (a + b·A + c·A²)·X, with A = X·Xᴴ, for each step's (a, b, c).

    Unless `on_rows`, this is done to their transposes. A step's factor P turns A into P·A·P, so
    several steps can be taken on A and applied to X in one product. That is less work when X is
    more than 1.5 times as long as A.
    """
    x, eps = _in_range(x, method, eps)
    side, length = x.shape[-2:] if on_rows else x.shape[:-3:-1]
    if dtype is not None:
        return _in_few_digits(x, steps, method, eps, on_rows, dtype)
    gram = gram_of(x if on_rows else x.mH)
    stride = STEPS_ON_GRAM if 2 * length > 3 * side else 1
    identity = torch.eye(side, dtype=x.dtype, device=x.device)
    scale = _first_scale(gram, method, eps)
    product_plus = torch.addmm if x.ndim == 2 else torch.baddbmm
    for start in range(0, len(steps), stride):
        gram = gram_of(x if on_rows else x.mH) if start else gram * (scale * scale.mT)
        product = factor = None
        for a, b, c in steps[start : start + stride]:
            if factor is not None:
                gram = factor @ gram @ factor
            factor = product_plus(a * identity, numerics.add_scaled(b * identity, c, gram), gram)
            product = factor if product is None else factor @ product
        assert product is not None
        if start == 0:
            product = product * (scale.mT if on_rows else scale)
        x = product @ x if on_rows else x @ product
    return x


def _in_few_digits(
    x: Tensor, steps: Sequence[Any], method: str, eps: Tensor, on_rows: bool, dtype: torch.dtype
) -> Tensor:
    """The same steps, one at a time. Their terms nearly cancel, so each sum is within a product."""
    if method == "frobenius":
        scale = _over_root((x * x).sum((-2, -1), keepdim=True), eps)
    else:
        scale = _first_scale(gram_of(x if on_rows else x.mT), method, eps)
    product_plus = torch.addmm if x.ndim == 2 else torch.baddbmm
    # Where a CPU lacks such products, float32's, rounded, give the same values many times faster.
    lacks = x.device.type == "cpu" and dtype not in narrow_products(x.device)
    held = torch.float32 if lacks else dtype

    def rounded(y: Tensor) -> Tensor:
        return y.to(dtype).to(held)

    y = rounded(x * (scale if on_rows else scale.mT))
    for a, b, c in steps:
        gram = rounded(gram_of(y if on_rows else y.mT))
        factor = rounded(product_plus(gram, gram, gram, beta=b, alpha=c))
        y = rounded(product_plus(y, *((factor, y) if on_rows else (y, factor)), beta=a))
    return y.to(x.dtype)

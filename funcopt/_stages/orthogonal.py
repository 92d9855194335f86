"""Bringing the singular values of matrices towards 1, by Newton-Schulz iteration."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.compat.hardware import narrow_products
from funcopt._base.compat.transforms import is_differentiated

PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")
FLOORED = "floored"  # torch's: by the Frobenius norm or by `eps`, whichever is larger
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


def coefficients_of(given: Any, steps: int, name: str = "ns_coeffs") -> Any:
    """From `ns_coeffs`, one triple for every step, or a triple for each."""
    express = [(a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5) for a, b, c in _POLAR_EXPRESS]
    presets: dict[str, Any] = {"standard": STANDARD, "dion": _DION}
    presets["polar_express"] = [*express, *[_LIMIT] * steps][:steps]
    if isinstance(given, dict) and name == "ns_coeffs":
        raise TypeError("`ns_coeffs` is a dict. Pass a layout as muon_weight_dimension_numbers=.")
    if isinstance(given, str):
        given = presets[checks.choice(name, given, tuple(presets))]
    given = given.tolist() if hasattr(given, "tolist") else given

    def triple(values: Any) -> tuple[float, ...]:
        if not isinstance(values, (tuple, list)) or len(values) != 3:
            raise ValueError(
                f"`{name}` is {given!r}. Pass three numbers, a list of such triples, or one of "
                f"{', '.join(map(repr, presets))}."
            )
        return tuple([checks.number(name, value) for value in values])

    if isinstance(given, (tuple, list)) and given and isinstance(given[0], (tuple, list)):
        return tuple([triple(values) for values in given])[-steps:]
    return triple(given)


def iteration_dtype(dtype: Any) -> torch.dtype | str | None:
    """From `ns_dtype`: the dtype to narrow to, "auto", or None."""
    dtype = checks.torch_dtype(dtype)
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
    least = 256 if numerics.is_narrow(x) else 128  # beside 16-bit products, a copy counts for more
    if half < least or x.shape[-1] < 512 or x.device.type != "cpu":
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
    return 1 / _divisor(squared, method, eps)


def _divisor(squared: Tensor, method: str, eps: Any) -> Tensor:
    norm = numerics.root(squared)
    size = norm.clamp_min(eps) if method == FLOORED else norm + eps
    return size.masked_fill(size == 0, 1)


def _narrowed(x: Tensor, method: str, eps: Any, on_rows: bool, dtype: torch.dtype) -> Tensor:
    """The matrices with singular values of at most 1, which is within float16's range."""
    is_frobenius = method in ("frobenius", FLOORED)
    if x.dtype == torch.float64 or not is_frobenius:  # float32's squares are summed in float64
        x, eps = _in_range(x, method, eps)
    if not is_frobenius:
        scale = _first_scale(gram_of(x if on_rows else x.mT), method, eps)
        return x * (scale if on_rows else scale.mT)
    size = _divisor(numerics.squares(x).sum((-2, -1), keepdim=True), method, eps)
    if dtype == torch.bfloat16:  # torch.optim.Muon's norm is rounded
        near = size.to(x.dtype).to(dtype).to(size.dtype)
        size = torch.where((near - size).abs() < size / 128, near, size)
    half = size.rsqrt().to(x.dtype)  # its square may be out of range
    return x * half * half


def _rounding(x: Tensor, dtype: torch.dtype | None) -> Callable[[Tensor], Tensor]:
    """What gives a product's operands the values of `dtype`, in the iteration on `x`."""
    if dtype is None:
        return lambda y: y
    if dtype == torch.float16 and is_differentiated(x):  # derivatives would leave its range
        return lambda y: y.float() + (y.detach().to(dtype).float() - y.detach().float())
    # Where a CPU lacks such products, float32's, rounded, give the same values many times faster.
    lacks = x.device.type == "cpu" and dtype not in narrow_products(x.device)
    return lambda y: y.to(dtype).to(torch.float32 if lacks else dtype)


def _stretches(steps: Sequence[Any], is_long: bool, dtype: torch.dtype | None) -> list[Any]:
    """The steps, cut where the Gram matrix is formed afresh.

    Bfloat16 has too few digits for any step on it. Float16 has too few for a third in the first
    stretch, where the singular values grow most.
    """
    if not is_long or dtype == torch.bfloat16:
        return [[step] for step in steps]
    first = STEPS_ON_GRAM if dtype is None else STEPS_ON_GRAM - 1
    later = range(first, len(steps), STEPS_ON_GRAM)
    return [steps[:first], *[steps[start : start + STEPS_ON_GRAM] for start in later]]


def _as_numbers(step: Sequence[Any], gram: Tensor, wide: torch.dtype) -> tuple[Any, Tensor, Tensor]:
    """Numbers (a, b, c) and matrices T and L, for which the step's factor is a + b·T + c·L·A.

    A product's fused sum takes no tensors as its weights. So it gets the usual numbers, and the
    matrices make up the difference. Where there is none, they are exactly A.
    """
    if len(step) == 3:
        return step, gram, gram
    a, b, c, usual_a, usual_b, usual_c = step
    usual_b, usual_c = [x if abs(x) > 2**-6 else 1.0 for x in (usual_b, usual_c)]
    gram, identity = gram.to(wide), torch.eye(gram.shape[-1], dtype=wide, device=gram.device)
    term = gram * (b / usual_b) + identity * ((a - usual_a) / usual_b)
    return (usual_a, usual_b, usual_c), term, gram * (c / usual_c)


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
    more than 1.5 times as long as A. With a `dtype`, each product is rounded to it, and the result
    may be left in it. Coefficients that are tensors must then be followed by their usual numbers.
    """
    side, length = x.shape[-2:] if on_rows else x.shape[:-3:-1]
    times, product_plus = (torch.mm, torch.addmm) if x.ndim == 2 else (torch.bmm, torch.baddbmm)
    wide, scale = x.dtype, None
    if dtype is None:
        x, eps = _in_range(x, method, eps)
    else:
        x = _narrowed(x, method, eps, on_rows, dtype)
    rounded = _rounding(x, dtype)
    x = rounded(x)

    def on_x(factor: Tensor) -> tuple[Tensor, Tensor]:
        return (factor, x) if on_rows else (x, factor)

    for number, stretch in enumerate(_stretches(steps, 2 * length > 3 * side, dtype)):
        gram = rounded(gram_of(x if on_rows else x.mH))
        if dtype is not None and len(stretch) == 1:  # the terms nearly cancel, so sums are fused
            (a, b, c), term, left = _as_numbers(stretch[0], gram, wide)
            rest = rounded(product_plus(rounded(term), rounded(left), gram, beta=b, alpha=c))
            x = rounded(product_plus(x, *on_x(rest), beta=a))
            continue
        if dtype is None and number == 0:
            scale = _first_scale(gram, method, eps)
            gram = gram * (scale * scale.mT)
        identity = torch.eye(side, dtype=gram.dtype, device=x.device).to(wide)
        product = factor = None
        for a, b, c, *_ in stretch:
            if factor is not None:
                gram = rounded(times(rounded(times(factor, gram)), factor))
            inner = rounded(numerics.add_scaled(b * identity, c, gram.to(wide)))
            factor = rounded(product_plus(rounded(a * identity), inner, gram))
            product = factor if product is None else rounded(times(factor, product))
        assert product is not None
        if scale is not None and number == 0:
            product = product * (scale.mT if on_rows else scale)
        x = rounded(times(*on_x(product)))
    return x

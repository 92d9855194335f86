"""Arithmetic that many rules share, on one leaf or one scalar."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from funcopt._base import compat
from funcopt._base.checks import Scalar

T = TypeVar("T")


def is_inexact(x: Any) -> bool:
    """Whether `x` is a tensor that can have a gradient."""
    return isinstance(x, Tensor) and (x.dtype.is_floating_point or x.dtype.is_complex)


def is_narrow(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.bfloat16, torch.float16)


def loses_kind(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast would drop a fraction or an imaginary part."""
    if source.is_complex:
        return not target.is_complex
    return source.is_floating_point and not (target.is_floating_point or target.is_complex)


def rounds_past_the_end(source: torch.dtype, target: Any) -> bool:
    """Whether `target` has the range of `source`, but for values that it rounds up to infinity."""
    if not (isinstance(target, torch.dtype) and target.is_floating_point):
        return False
    most = torch.finfo(source).max
    return source.is_floating_point and most / 2 < torch.finfo(target).max < most


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x`, with its finite values brought within the range of `dtype`."""
    most = torch.finfo(dtype).max
    return torch.where(x.abs() < math.inf, x.clamp(-most, most), x)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on a leaf is done: its own, but at least float32."""
    if dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32


def is_double(dtype: torch.dtype) -> bool:
    return dtype in (torch.float64, torch.complex128)


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The real working dtype of a leaf."""
    return torch.float64 if is_double(dtype) else torch.float32


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def promote(x: Tensor) -> Tensor:
    return cast(x, working_dtype(x.dtype))


def stored_dtype(param: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype of a slot for values like `param`'s: `dtype`, or its own but at least float32."""
    if dtype is not None and loses_kind(param.dtype, dtype):
        raise TypeError(
            f"A state in {dtype} cannot hold the values of a {param.dtype} parameter. Pass None "
            "or a complex dtype for it, or wrap the optimizer in contrib.split_real_and_imaginary."
        )
    return dtype or working_dtype(param.dtype)


def state_copy(param: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A parameter's first value, for a state: by default in its dtype, but at least float32.

    A module's parameter starts no graph here. Under torch.func, or if `param` was itself computed,
    derivatives flow through the copy.
    """
    if param.is_leaf and not compat.under_torch_func():
        param = param.detach()
    return param.to(stored_dtype(param, dtype), copy=True)


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def widen(x: Tensor) -> Tensor:
    """A real tensor in float64, on every device that has it."""
    return cast(x, widest_dtype(x.device))


def record_dtype(leaves: Iterable[Any]) -> torch.dtype:
    """The dtype of a scalar kept in the state: float64 if a leaf is, else float32."""
    double = any(isinstance(x, Tensor) and is_double(x.dtype) for x in leaves)
    return torch.float64 if double else torch.float32


def device_of(leaves: Iterable[Any]) -> torch.device:
    """Where a stage keeps its scalars: with the first leaf."""
    for x in leaves:
        if isinstance(x, Tensor):
            return x.device
    return torch.device("cpu")


def moved(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`x` on `device` and in `dtype`. The host does not wait for a copy to an accelerator.

    It does wait for one to the CPU, which it could otherwise read too early, and for one to MPS,
    which may read its source after that is freed.
    """
    dtype, source = dtype or x.dtype, x.device
    if source == device:
        return cast(x, dtype)
    if source.type != "cpu":
        return cast(x.to(device), dtype)
    # A copy, since pinned memory is read later, when its owner may have changed it.
    return x.to(dtype, copy=True).to(device, non_blocking=device.type not in ("cpu", "mps"))


def as_scalar(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A new 0-d tensor. A number is filled in on the device, so nothing waits for a copy."""
    if isinstance(value, Tensor):
        return value.to(dtype, copy=True) if value.device == device else moved(value, device, dtype)
    return torch.full((), value, dtype=dtype, device=device)


def scalar_for(scalar: Any, x: Tensor) -> Any:
    """`scalar`, ready for arithmetic with the leaf `x`: on its device and in its precision."""
    if not isinstance(scalar, Tensor):
        return scalar
    if scalar.dtype.is_floating_point:
        scalar = cast(scalar, real_dtype(x.dtype))
    return scalar if scalar.device == x.device else moved(scalar, x.device)


def wide_scalar_for(scalar: Any, x: Tensor) -> Any:
    """`scalar` in float64 if the device of `x` has it, and on that device unless it is the CPU."""
    if not isinstance(scalar, Tensor):
        return scalar
    device = x.device
    return widen(scalar) if device.type == "cpu" else moved(scalar, device, widest_dtype(device))


def per_kind(convert: Callable[[Tensor], T]) -> Callable[[Tensor], T]:
    """`convert`, called once for all the leaves of one dtype and device."""
    known: dict[tuple[torch.dtype, torch.device], T] = {}

    def converted(leaf: Tensor) -> T:
        if (kind := (leaf.dtype, leaf.device)) not in known:
            known[kind] = convert(leaf)
        return known[kind]

    return converted


def constants(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of Python numbers, for which no step waits."""
    if device.type == "cpu" or compat.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return moved(torch.tensor(values, dtype=dtype, device="cpu"), device)


def as_key(key: int | Tensor, device: torch.device | str) -> Tensor:
    """What `checks.random_key` accepted, as a new int32 tensor of shape (4,)."""
    if not isinstance(key, Tensor):
        words = [((key >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32, 64, 96)]
        return constants(words, torch.int32, torch.device(device))
    if key.ndim:
        return key.to(device, copy=True)
    low, high = halves(key.to(device, torch.int64))
    return torch.stack([low, high, torch.zeros_like(low), torch.zeros_like(low)])


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.to(torch.int32), (x >> 32).to(torch.int32)


def zero_count(device: torch.device | str) -> Tensor:
    return torch.zeros((), dtype=torch.int32, device=device)


def safe_increment(count: Any) -> Any:
    """Add one to a counter, stopping at its dtype's largest value where it would wrap round.

    >>> fo.safe_increment(torch.tensor([0, 2**31 - 1], dtype=torch.int32)).tolist()
    [1, 2147483647]
    """
    if not isinstance(count, Tensor) or count.dtype.is_floating_point:
        return count + 1
    return count.clamp_max(torch.iinfo(count.dtype).max - 1) + 1


def abs2(x: Tensor) -> Tensor:
    """|x|², with a finite derivative at zero."""
    return x.real * x.real + x.imag * x.imag if x.is_complex() else x * x


def squares(x: Tensor) -> Tensor:
    """|x|² in float64, where float32 values can neither overflow nor lose digits in a long sum."""
    if x.is_complex():
        return squares(x.real) + squares(x.imag)
    x = widen(x)
    return x * x


def safe_sqrt(x: Tensor) -> Tensor:
    """The square root of a second moment, with derivative 0 at zero in place of infinity.

    Values below the smallest normal number are raised to it, so the root of 0 is 1e-19.
    """
    return x.clamp_min(torch.finfo(x.dtype).tiny).sqrt()


def root(total: Tensor, p: float = 2.0) -> Tensor:
    """total^(1/p), exactly 0 at 0 and with derivative 0 there."""
    zero = total == 0
    safe = total.masked_fill(zero, 1)
    return (safe.sqrt() if p == 2 else safe ** (1 / p)).masked_fill(zero, 0)


def plus(x: Tensor, offset: Scalar) -> Tensor:
    """x + offset, with no work done for a Python zero."""
    return x if not isinstance(offset, Tensor) and offset == 0 else x + scalar_for(offset, x)


def padded_root(second: Tensor, eps: Scalar, eps_root: Scalar) -> Tensor:
    """√(second + eps_root) + eps: what an adaptive rule divides by. It is never zero."""
    return plus(safe_sqrt(plus(second, eps_root)), eps)


def root_terms(correction: Tensor, eps: Scalar, eps_root: Scalar) -> tuple[Any, ...]:
    """The scalars that `corrected_root` needs for a bias correction."""
    padded = isinstance(eps_root, Tensor) or eps_root != 0
    eps = eps if isinstance(eps, Tensor) or eps == 0 else torch.full_like(correction, eps)
    return correction.rsqrt(), eps, correction * eps_root if padded else 0


def corrected_root(second: Tensor, terms: tuple[Any, ...]) -> Tensor:
    """`padded_root` of second / correction. That can overflow, so the root is taken first."""
    gain, eps, eps_root = terms
    root = safe_sqrt(plus(second, eps_root))
    return torch.addcmul(eps, root, gain) if isinstance(eps, Tensor) else root * gain


def sign(x: Tensor) -> Tensor:
    """x / |x|, and 0 at 0. Unlike `torch.sign` it keeps NaN, so a failure is not hidden."""
    return x.sgn() if x.is_complex() else torch.where(x != x, x, x.sign())


def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    """`x` within the bounds; a complex one, in each of its two parts."""
    if x.is_complex():
        return torch.complex(x.real.clamp(low, high), x.imag.clamp(low, high))
    return x.clamp(low, high)


def add_scaled(x: Tensor, scale: Scalar, y: Tensor) -> Tensor:
    """x + scale·y."""
    if isinstance(scale, Tensor):
        return torch.addcmul(x, y, scalar_for(scale, y))
    return torch.add(x, y, alpha=scale)


def add_product(x: Tensor, scale: Scalar, a: Tensor, b: Tensor) -> Tensor:
    """x + scale·Re(conj(a)·b). The scale comes first, since a·b alone may overflow."""
    if a.is_complex():
        return add_product(add_product(x, scale, a.real, b.real), scale, a.imag, b.imag)
    if isinstance(scale, Tensor) or compat.is_compiling():  # Inductor applies `value` last
        return torch.addcmul(x, a * scalar_for(scale, a), b)
    return torch.addcmul(x, a, b, value=scale)


def towards(old: Tensor, new: Tensor, weight: Scalar) -> Tensor:
    """old + weight·(new - old)."""
    if isinstance(weight, Tensor):
        return torch.lerp(old, new, cast(scalar_for(weight, old), old.dtype))
    return torch.lerp(old, new, weight)


def complement(decay: Scalar) -> Scalar:
    """1 - decay, worked out in double."""
    return 1 - (widen(decay) if isinstance(decay, Tensor) else decay)


def moving_average(old: Tensor, new: Tensor, decay: Scalar) -> Tensor:
    """decay·old + (1 - decay)·new."""
    return towards(old, new, complement(decay))


def mean_square(old: Tensor, x: Tensor, decay: Scalar) -> Tensor:
    """The moving average of |x|². One that has overflowed stays infinite, and does not turn NaN."""
    forgets = not isinstance(decay, Tensor) and decay == 0
    kept = torch.zeros_like(old) if forgets else old * scalar_for(decay, old)
    return add_product(kept, complement(decay), x, x)


def bias_correction(decay: Scalar, count: Tensor) -> Tensor:
    """1 - decay^count in float64: the total weight in a moving average that began at zero."""
    steps = widen(count)
    if isinstance(decay, Tensor):
        return 1 - wide_scalar_for(decay, steps) ** steps
    if decay == 0:
        return steps.clamp_max(1)
    is_symbol = not compat.is_compiling() and hasattr(decay, "log")  # `math` would pin its value
    log = decay.log() if is_symbol else math.log(decay)  # type: ignore[attr-defined]
    return -torch.expm1(steps * log)  # keeps its digits where float64 is missing

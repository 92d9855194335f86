"""Checks of arguments. Each returns the value to keep, or raises with the remedy."""

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Scalar: TypeAlias = float | Tensor
ScalarOrSchedule: TypeAlias = Scalar | Callable[[Any], Any]


def number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    allow_inf: bool = False,
) -> Any:
    """A real number in range, as a float, or a 0-d tensor, whose value is never read."""
    if isinstance(value, Tensor):
        if value.ndim != 0 or value.is_complex():
            raise ValueError(
                f"`{name}` must be a real number or 0-d tensor, got a {value.dtype} tensor of "
                f"shape {tuple(value.shape)}. To try several values at once, use torch.func.vmap."
            )
        return value
    value = _real(name, value)
    limits = []
    if at_least is not None:
        limits.append((value >= at_least, f"at least {at_least}"))
    if above is not None:
        limits.append((value > above, f"above {above}"))
    if below is not None:
        limits.append((value < below, f"below {below}"))
    if at_most is not None:
        limits.append((value <= at_most, f"at most {at_most}"))
    if not allow_inf:
        limits.append((-math.inf < value < math.inf, "finite"))
    if value != value or not all(holds for holds, _ in limits):
        wanted = " and ".join(words for _, words in limits) or "a number"
        raise ValueError(f"`{name}` is {value}, which is out of range. It must be {wanted}.")
    return value


def _real(name: str, value: Any) -> float:
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        return float(value)
    if isinstance(value, str):
        try:
            remedy = f"Write {name}={float(value)!r}, or convert it with float()."
        except ValueError:
            remedy = "Pass a number."
        raise TypeError(f"`{name}` is the text {value!r}, not a number. {remedy}")
    if getattr(value, "shape", None) == ():
        try:
            value = value.item()
        except TypeError:
            raise TypeError(
                f"`{name}` is traced by JAX, and so has no value yet. To vary it, use "
                "funcopt.inject_hyperparams inside to_optax."
            ) from None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"`{name}` is {value!r}, a {type(value).__name__}. Pass a number or a 0-d tensor."
        )
    return float(value)


def non_negative(name: str, value: Any) -> Any:
    return number(name, value, at_least=0)


def decay(name: str, value: Any) -> Any:
    """The rate of a moving average that is bias-corrected, and so must stay below 1."""
    return number(name, value, at_least=0, below=1)


def rate(name: str, value: Any) -> Any:
    """A non-negative number, a 0-d tensor or a schedule."""
    return value if callable(value) else non_negative(name, value)


def integer(name: str, value: Any, *, at_least: int | None = None) -> int:
    """A Python int that fixes structure, and so cannot be a tensor."""
    if isinstance(value, Tensor):
        raise TypeError(
            f"`{name}` must be a Python int, not a tensor. Under inject_hyperparams, "
            f"name it in static_args=({name!r},)."
        )
    if not isinstance(value, int) or isinstance(value, bool):
        value = _real(name, value)
        if not value.is_integer():
            raise ValueError(f"`{name}` is {value}. Pass a whole number.")
        value = int(value)
    if at_least is not None and value < at_least:
        raise ValueError(f"`{name}` is {value}. Pass a whole number of at least {at_least}.")
    return value


def flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if type(value).__module__ == "numpy" and value.dtype == bool and value.shape == ():
        return bool(value)
    raise TypeError(f"`{name}` is {value!r}. Pass True or False.")


def choice(name: str, value: Any, options: tuple[Any, ...]) -> Any:
    if value not in options:
        raise ValueError(f"`{name}` is {value!r}. Pass one of {', '.join(map(repr, options))}.")
    return value


def dtype(name: str, value: Any) -> torch.dtype | None:
    """None, or a floating or complex torch dtype."""
    if value is None or (
        isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex)
    ):
        return value
    raise TypeError(f"`{name}` is {value!r}. Pass None or a floating dtype such as torch.bfloat16.")


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"`{name}` is {value!r}. Pass a function.")
    return value

"""Checks of arguments. Each returns the value to keep, or raises with the remedy."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Scalar: TypeAlias = float | Tensor
ScheduleFn: TypeAlias = Callable[[Tensor], Scalar]
ScalarOrSchedule: TypeAlias = Scalar | ScheduleFn
Check: TypeAlias = Callable[[str, Any], Any]  # of an argument's name and its value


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


def factors(name: str, value: Any, check: Check = number) -> Any:
    """What `check` accepts, or a real array, as a tensor that is to broadcast against leaves."""
    if isinstance(value, int | float) or callable(value) or not getattr(value, "ndim", 0):
        return check(name, value)
    if not isinstance(value, Tensor):
        value = torch.tensor(np.asarray(value))
        for x in value.aminmax() if value.numel() and not value.is_complex() else ():
            check(name, x.item())
    if value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"`{name}` is an array of {value.dtype}. Pass real numbers.")
    return value


def rates(name: str, value: Any) -> Any:
    return factors(name, value, rate)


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


def torch_dtype(value: Any) -> Any:
    """torch's dtype for a name such as "bfloat16", or for NumPy's or JAX's; else `value`."""
    if value is None or isinstance(value, torch.dtype):
        return value
    name = value.__name__ if isinstance(value, type) else str(value)
    found = vars(torch).get(name.removeprefix("torch."))
    return found if isinstance(found, torch.dtype) else value


def dtype(name: str, value: Any) -> torch.dtype | None:
    """None, or a floating or complex dtype."""
    found = torch_dtype(value)
    if found is None or (
        isinstance(found, torch.dtype) and (found.is_floating_point or found.is_complex)
    ):
        return found
    raise TypeError(f"`{name}` is {value!r}. Pass None or a floating dtype such as torch.bfloat16.")


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"`{name}` is {value!r}. Pass a function.")
    return value


def fraction(name: str, value: Any) -> Any:
    """The rate of a moving average that is not bias-corrected, and so may be 1."""
    return number(name, value, at_least=0, at_most=1)


def axes(name: str, value: Any) -> tuple[int, ...]:
    """One axis or several, as a tuple."""
    given = value if isinstance(value, (tuple, list)) else (value,)
    return tuple([integer(name, axis) for axis in given])


def axes_of_leaf(
    name: str, axes: Sequence[int], x: Tensor, leaf: Callable[[], str]
) -> tuple[int, ...]:
    """The user's axes for a leaf, counted from the front."""
    if any(not -x.ndim <= axis < x.ndim for axis in axes):
        problem = "an axis that it lacks"
    elif len({axis % x.ndim for axis in axes}) < len(axes):
        problem = "an axis twice"
    else:
        return tuple([axis % x.ndim for axis in axes])
    raise ValueError(
        f"{leaf()} has shape {tuple(x.shape)}, and `{name}` names {problem}: {tuple(axes)}. "
        "Give it other axes, or leave the leaf out with a mask."
    )


def random_key(name: str, key: Any) -> int | Tensor:
    """An int of up to 128 bits, a 0-d integer tensor, or a key. Errors never show its value."""
    if isinstance(key, Tensor):
        is_seed = key.ndim == 0 and key.dtype in (torch.int32, torch.int64)
        if is_seed or (key.shape == (4,) and key.dtype == torch.int32):
            return key
        found = f"a {key.dtype} tensor of shape {tuple(key.shape)}"
    elif isinstance(key, numbers.Integral) and not isinstance(key, bool):
        if 0 <= int(key) < 2**128:
            return int(key)
        raise ValueError(f"`{name}` is out of range. Pass an int from 0 to 2**128 - 1.")
    else:
        found = "None" if key is None else f"a {type(key).__name__}"
    raise TypeError(f"`{name}` is {found}. Pass an int, or a key: an int32 tensor of shape (4,).")


def norm_type(value: Any) -> float:
    if isinstance(value, Tensor):
        raise TypeError("`norm_type` picks the formula, so it must be a Python number.")
    if isinstance(value, str) and value == "inf":
        return math.inf
    return number("norm_type", value, above=0, allow_inf=True)


def is_group(value: Any) -> bool:
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)


def process_group(name: str, value: Any) -> Any:
    if value is not None and not is_group(value):
        raise TypeError(
            f"`{name}` is {value!r}. Pass a process group, such as torch.distributed.group.WORLD "
            "or mesh.get_group('dp')."
        )
    return value


def within(**limits: Any) -> Check:
    return functools.partial(number, **limits)


def whole(*, at_least: int) -> Check:
    return functools.partial(integer, at_least=at_least)


def one_of(*options: Any) -> Check:
    return functools.partial(choice, options=options)


# `@factory` runs the check of each argument that has such a type, or that type or None.
Real: TypeAlias = Annotated[Scalar, number]
NonNegative: TypeAlias = Annotated[Scalar, non_negative]
Positive: TypeAlias = Annotated[Scalar, within(above=0)]
Bound: TypeAlias = Annotated[Scalar, within(at_least=0, allow_inf=True)]
Decay: TypeAlias = Annotated[Scalar, decay]
Fraction: TypeAlias = Annotated[Scalar, fraction]
Rate: TypeAlias = Annotated[ScalarOrSchedule, rate]
Rates: TypeAlias = Annotated[ScalarOrSchedule, rates]
NonNegativeInt: TypeAlias = Annotated[int, whole(at_least=0)]
PositiveInt: TypeAlias = Annotated[int, whole(at_least=1)]
Flag: TypeAlias = Annotated[bool, flag]
Dtype: TypeAlias = Annotated[torch.dtype | None, dtype]
Group: TypeAlias = Annotated[Any, process_group]

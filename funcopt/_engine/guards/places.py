"""Reading a place again, as the code would, to see whether it has changed."""

import operator
import weakref
from collections.abc import Callable, Mapping
from types import MethodType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

ABSENT = object()
PLAIN = frozenset({NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device})


class Guard(NamedTuple):
    """`read(holder, step)` gave `value`. `place` is how the code of `stage` spells it."""

    read: Callable[[Any, Any], Any]
    holder: Any
    step: Any
    value: Any
    place: str
    stage: Any

    def holds(self) -> bool:
        read, holder, step, old, _, _ = self
        return (new := read(holder, step)) is old or same(new, old)


def same(new: Any, old: Any) -> bool:
    if new is old or (kind := type(old)) is not type(new):
        return new is old
    if kind is tuple:
        is_as_long = len(new) == len(old)
        return is_as_long and (all(map(operator.is_, new, old)) or all(map(same, new, old)))
    if kind in (float, complex):
        return repr(new) == repr(old)
    return (kind in PLAIN or hasattr(kind, "__self__")) and bool(new == old)


def attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except Exception:  # the code may not get this far, and if it does, it raises by itself
        return ABSENT


def getter(holder: Any, name: str) -> Any:
    """A user's property as a method, so that it is walked and not run."""
    found = definitions(type(holder), name)[0]
    if isinstance(found, property):
        return MethodType(found.fget, holder)  # type: ignore[arg-type]
    return vars(holder).get(name, MethodType(found.func, holder))


def item(holder: Any, step: tuple[Any]) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(step[0], ABSENT)
    return holder[step[0]] if -len(holder) <= step[0] < len(holder) else ABSENT


def entries(holder: Any, is_mapping: bool) -> tuple[Any, ...]:
    return (*holder, *holder.values()) if is_mapping else tuple(holder)


def array(x: Any, _: Any) -> tuple[Any, ...]:
    return x.dtype.str, x.shape, *(x.ravel() if x.dtype == object else [x.tobytes()])


def form(x: torch.Tensor, _: Any) -> tuple[Any, ...]:
    strides = x.stride() if x.layout == torch.strided else None
    return x.dtype, tuple(x.shape), strides, x.device, x.requires_grad


def draws(generator: Any, _: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    is_numpy = isinstance(generator, np.random.RandomState)
    return repr(generator.get_state() if is_numpy else generator.getstate())


def definitions(kind: type, name: str) -> list[Any]:
    return [vars(base)[name] for base in kind.__mro__ if name in vars(base)]


def fields(x: Any) -> dict[str, Any]:
    """An object's own attributes, wherever it keeps them."""
    slots = [*getattr(type(x), "_fields", ())] if isinstance(x, tuple) else []
    slots += [name for base in type(x).__mro__ for name in vars(base).get("__slots__", ())]
    own = {name: getattr(x, name) for name in slots if name[:2] != "__" and hasattr(x, name)}
    return own | dict(getattr(x, "__dict__", ()))


class Identity:
    """Equal to another of the same object while that lives. It keeps it alive only if it must."""

    def __init__(self, x: Any) -> None:
        self._id, self.is_weak = id(x), type(x).__weakrefoffset__ != 0
        self._get: Any = weakref.ref(x) if self.is_weak else lambda: x

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and None is not self._get() is other._get()

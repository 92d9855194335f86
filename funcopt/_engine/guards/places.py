"""Reading a place as the code would, and telling whose code something is."""

import collections
import functools
import operator
import sys
import sysconfig
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

ABSENT = object()
PLAIN = frozenset({NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device})
CONTAINERS = Mapping, list, tuple, set, frozenset, collections.deque, collections.abc.MappingView


class Guard(NamedTuple):
    """`read(holder, step)` gave `value`. `place` is how the code of `stage` spells it."""

    read: Callable[[Any, Any], Any]
    holder: Any
    step: Any
    value: Any
    place: str
    stage: Any

    def holds(self) -> bool:
        return same(self.read(self.holder, self.step), self.value)


def same(new: Any, old: Any) -> bool:
    if new is old or (kind := type(old)) is not type(new):
        return new is old
    if kind is tuple:
        is_long = len(new) == len(old)
        return is_long and (all(map(operator.is_, new, old)) or all(map(same, new, old)))
    if kind in (float, complex):
        return repr(new) == repr(old)
    return (kind in PLAIN or (callable(old) and hasattr(kind, "__self__"))) and bool(new == old)


def attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except Exception:  # the code may not get this far, and if it does it raises by itself
        return ABSENT


def getter(holder: Any, name: str) -> Any:
    """A user's property as a method, so that it is walked and not run."""
    found = definitions(type(holder), name)[0]
    if isinstance(found, property):
        return MethodType(found.fget, holder)  # type: ignore[arg-type]
    return vars(holder).get(name, MethodType(found.func, holder))


def item(holder: Any, key: Any) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(key, ABSENT)
    return holder[key] if -len(holder) <= key < len(holder) else ABSENT


def cell(holder: Any, _: Any) -> Any:
    return attribute(holder, "cell_contents")


def entries(holder: Any, _: Any) -> tuple[Any, ...]:
    if isinstance(holder, np.ndarray):
        data = holder.ravel().tolist() if holder.dtype == object else [holder.tobytes()]
        return holder.dtype.str, holder.shape, *data
    return (*holder, *holder.values()) if isinstance(holder, Mapping) else tuple(holder)


def form(x: torch.Tensor, _: Any = None) -> tuple[Any, ...]:
    strides = x.stride() if x.layout == torch.strided else x.layout
    return x.dtype, tuple(x.shape), strides, x.device, x.requires_grad


def draws(generator: Any, _: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return repr([np.asarray(x).tolist() for x in generator.get_state()])
    return repr(attribute(generator, "getstate")())


def definitions(kind: type, name: str) -> list[Any]:
    return [vars(base)[name] for base in kind.__mro__ if name in vars(base)]


def package(x: Any) -> str:
    """The top package in which a function, class or module, or else its class, was written."""
    if isinstance(x, FunctionType):
        name = x.__globals__.get("__name__")
    elif isinstance(x, ModuleType):
        name = x.__name__
    else:
        is_named = isinstance(x, type) or type(x) is type(len)
        name = (x.__module__ if is_named else None) or type(x).__module__
    return str(name).partition(".")[0]


@functools.cache
def is_installed(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    if name in sys.stdlib_module_names and (
        not file or file.startswith(sysconfig.get_path("stdlib"))
    ):
        return True
    return name == "funcopt" or "site-packages" in file or "dist-packages" in file


class Identity:
    """Equal to another of the same object while that lives. It keeps it alive only if it must."""

    def __init__(self, x: Any) -> None:
        self._id, self.is_weak = id(x), type(x).__weakrefoffset__ != 0
        self._get: Any = weakref.ref(x) if self.is_weak else lambda: x

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        x = self._get()
        return x is not None and isinstance(other, Identity) and x is other._get()

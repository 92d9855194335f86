"""A function's names bound to values: whose code they lead to, and which of its uses matter."""

import functools
import random
import sys
import sysconfig
from collections import Counter, deque
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from funcopt._engine.guards import places
from funcopt._engine.guards.bytecode import ALL, Use, uses_of
from funcopt._engine.guards.places import ABSENT, PLAIN

GENERATORS = random.Random, np.random.Generator, np.random.RandomState
PURE = frozenset(
    """builtins torch funcopt optree numpy math cmath operator functools itertools collections re
    fnmatch string statistics fractions numbers dataclasses typing types enum abc copy contextlib
    argparse bisect heapq""".split()  # noqa: SIM905
)
_KEEPING = {"append", "appendleft", "extend", "add"}
_IMPURE = print, open, input, eval, exec, globals, __import__, np.random.default_rng


class Ref(NamedTuple):
    """A value, how the code spells it, and the frozen fields that lead to it from the chain."""

    value: Any
    place: str
    route: tuple[Any, ...] | None = None


def package(x: Any) -> str:
    """The top package in which a function, class or module, or else its class, was written."""
    if isinstance(x, FunctionType | ModuleType):
        name = (x.__globals__ if isinstance(x, FunctionType) else vars(x)).get("__name__")
    else:
        name = (x.__module__ if isinstance(x, type | type(len)) else None) or type(x).__module__
    top = str(name).partition(".")[0]
    return top.lstrip("_") if top in sys.stdlib_module_names else top


@functools.cache
def _is_installed(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    if name in sys.stdlib_module_names or f"_{name}" in sys.stdlib_module_names:
        return not file or file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file
    return name == "funcopt" or (name != "__main__" and "-packages" in file)


def is_pure(fn: Any) -> bool:
    return package(fn) in PURE and not any(fn is x for x in _IMPURE)


class Owners(set[str]):
    """The installed packages in which a stage's own code was written, which count as the user's."""

    def add_own(self, x: Any) -> None:
        self.update({package(x)} - PURE - sys.stdlib_module_names)

    def wrote(self, x: Any) -> bool:
        return (name := package(x)) in self or not _is_installed(name)

    def reader(self, x: Any, step: Any) -> Any:
        """How to take a step from `x`, or None if that needs all of it."""
        if isinstance(step, tuple):
            fits = isinstance(x, Mapping) or (isinstance(x, list | tuple) and type(step[0]) is int)
            return places.item if fits and not self.wrote(type(x).__getitem__) else None
        if step in (ALL, ...) or x is ABSENT or type(x) in PLAIN or isinstance(x, np.ndarray):
            return None
        found = [*places.definitions(type(x), step), None][0]
        if isinstance(x, Tensor) and found is not None and step not in ("grad", "requires_grad"):
            return None
        code = found.fget if isinstance(found, property) else getattr(found, "func", None)
        is_property = isinstance(found, property | functools.cached_property)
        return places.getter if is_property and self.wrote(code) else places.attribute


class Frame:
    """A call of `fn` with the arguments that are known. Of a library's, only those are followed."""

    def __init__(self, fn: Any, given: dict[Any, Ref], owners: Owners) -> None:
        code = fn.__code__
        self._fn, self._owners, self._is_users = fn, owners, owners.wrote(fn)
        self.uses, self.mentions = uses_of(code)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        ordered = dict(enumerate(names[: code.co_argcount]))
        given = {ordered.get(key, key): ref for key, ref in given.items()}
        self.given = {name: ref for name, ref in given.items() if name in names}
        self.starred = [ref for name, ref in given.items() if name not in names]
        defaults = zip(reversed(ordered.values()), reversed(fn.__defaults__ or ()))
        pairs = [*defaults, *(fn.__kwdefaults__ or {}).items()] if self._is_users else []
        self._locals = {name: Ref(x, name) for name, x in pairs} | self.given

    def start(self, use: Use) -> tuple[Ref, tuple[Any, ...]] | None:
        """Where a use begins and all its steps from there, or None if only running would tell."""
        fn, name = self._fn, use.name
        if use.scope == "local" and name in self._locals:
            return self._locals[name], use.steps
        if use.scope in ("local", "other") or not self._is_users:
            return None
        if use.scope == "free":
            cell = fn.__closure__[fn.__code__.co_freevars.index(name)]
            return Ref(cell, name), ("cell_contents", *use.steps)
        if use.scope == "import":
            return Ref(sys.modules.get(name, __import__), name), use.steps
        if name in fn.__builtins__ and name not in fn.__globals__:
            return Ref(fn.__builtins__[name], name), use.steps
        return Ref(fn.__globals__, ""), ((name,), *use.steps)

    def peek(self, use: Use) -> Any:
        ref, steps = self.start(use) or (Ref(ABSENT, ""), ())
        x = ref.value
        for step in steps:
            x = read(x, step) if (read := self._owners.reader(x, step)) else ABSENT
        return x

    def outputs(self, helpers: int = 2) -> set[Use]:
        """The calls that leave the formula alone, as logging and `calls.append(1)` do."""
        return {x for x in self.uses if x.kind == "statement" and self._is_output(x, helpers)}

    def _is_output(self, use: Use, helpers: int) -> bool:
        fn, name = self.peek(use), (use.name, *use.steps)[-1]
        owner, inner = places.attribute(fn, "__self__"), getattr(fn, "__func__", fn)
        if fn is ABSENT:
            is_kept = use.steps[-2:] == (..., "append") and self.start(use) is not None
            return is_kept or name in ("debug", "info", "warning")
        if isinstance(owner, list | set | deque | Counter):
            return name in _KEEPING or (name == "update" and isinstance(owner, Counter))
        if isinstance(inner, FunctionType) and self._owners.wrote(inner) and helpers:
            frame = Frame(inner, {} if inner is fn else {0: Ref(owner, "")}, self._owners)
            return frame._only_logs(helpers - 1)
        is_in_place = str(name).endswith("_") or isinstance(owner, (Tensor, *GENERATORS))
        return fn is next or not (is_in_place or is_pure(inner) or self._owners.wrote(inner))

    def _only_logs(self, helpers: int) -> bool:
        acts = [x for x in self.uses if x.kind in ("statement", "store", "tally")]
        is_in_place = any(name[-1] == "_" != name[0] for name in self.mentions)
        keeps = self.mentions & _KEEPING
        return bool(acts) and not is_in_place and not keeps and self.outputs(helpers) >= {*acts}

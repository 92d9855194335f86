"""What a user's code can read.

It rests on one rule: any attribute that the code names may be read of any object that it reaches.
That leads on to more objects and, through their methods, to more code, until nothing is new.
"""

import array
import dataclasses
import enum
import inspect
import io
import operator
import random
import sys
import weakref
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from funcopt._core.protocol import BaseStage
from funcopt._core.recipes import Recipe
from funcopt._core.rule import Rule
from funcopt._engine.guards import closures, places
from funcopt._engine.guards.bytecode import COLLECTING, Names, names_of
from funcopt._engine.guards.findings import PLAIN, Findings, Guard
from funcopt._engine.guards.origins import PURE, is_installed, is_pure, package
from funcopt._engine.guards.places import ABSENT

Route = tuple[Any, ...] | None  # the frozen fields that lead from the chain to a value

_MOST_FUNCTIONS, _DEEPEST = 256, 12
_CONTAINERS: tuple[type, ...] = Mapping, list, tuple, set, frozenset, deque, MappingView, np.ndarray
_CONTAINERS += bytearray, array.array
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_VALUES = int, float, str, enum.Enum
_SOURCES = *_GENERATORS, Iterator
# What a trace asks of a user's stage, and of a module that it runs.
_OF_STAGES = ["State", "properties", "needs_params", "elementwise", "_own_update", "_update"]
_OF_STAGES += ["_run", "shared", "slot_dtype", "slot_decay", "for_leaves", "__post_init__"]
_OF_MODULES = ["forward", "_forward_pre_hooks", "_forward_hooks"]
# Special methods that operators do not run, or that would seem to read every field.
_UNCALLED = {"init", "post_init", "repr", "str", "eq", "hash", "getstate", "setstate", "setattr"}
_UNCALLED |= {"delattr", "reduce", "del", "annotate_func", "setitem", "delitem", "dir"}
# With these, code can tell a float from its stand-in, write to a copy, or make a stage anew.
_SEE_FLOATS = {"type", "id", "__setattr__", "__dict__", "copy", "deepcopy", "pickle"}
# A trace's stand-ins answer these otherwise than the real tensors do.
_UNTRACED = "grad", "grad_fn", "is_leaf", "_version", "is_grad_enabled"


class Reader:
    """Follows the users' code in one stage. Each value that it reaches goes through `visit`.

    Attributes:
        computes: Whether there is a formula, which may run a module. A mask only looks at one.
        sees_floats: Whether the code must get the chain's own floats.
    """

    def __init__(self, found: Findings, stage: Any, visit: Callable[..., None]) -> None:
        self._found, self._stage, self._visit = found, stage, visit
        self.computes = self.sees_floats = self._has_code = False
        self._names = Names()  # of all the code so far
        self._objects: list[tuple[Any, str, Route]] = []
        self._mappings: list[tuple[Any, str, str]] = []  # each with the name that it goes by
        self._packages: set[str] = set()  # installed, and yet the user's
        self._done: set[Any] = set()
        self._functions = 0
        self._members = cache(_members)

    def take(self, x: Any, place: str, route: Route) -> None:
        """`place` is how the code spells `x`."""
        self._found.meet(x)
        if not self._is_new(id(x), route):
            return
        if place.count(".") > _DEEPEST:
            self._can_go_stale("reaches more objects than are followed", is_known=False)
        elif type(x) in weakref.ProxyTypes:
            self._visit(x.__repr__.__self__, place, None)
        elif isinstance(x, weakref.ref):
            self._read(x, f"{place}()", "")
        elif isinstance(x, MethodType):
            self._visit((x.__self__, x.__func__), place.rpartition(".")[0] or "self", None)
        elif isinstance(x, partial):
            self._visit((x.func, x.args, *x.keywords.items()), place, None)
        elif isinstance(x, FunctionType):
            self._function(x, place)
        elif isinstance(x, _SOURCES) and not isinstance(x, io.IOBase) and not callable(x):
            self._source(x, place)
        else:
            self._object(x, place, route)

    def finish(self) -> None:
        size = None
        while size != (size := len(self._done)):
            for x, place, route in list(self._objects):
                for name in self._attributes_of(x):
                    if self._is_new(id(x), route, name):
                        self._attribute(x, name, f"{place}.{name}", route)
            for x, place, label in list(self._mappings):
                self._mapping(x, place, label)
        if not isinstance(self._stage, Rule):  # whose formula gets no attributes of a leaf
            self._found.attributes.update(self._names.attributes)
            self._found.optional |= self._names.optional

    # Code.

    def _function(self, fn: Any, place: str) -> None:
        self._functions += 1
        if self._functions > _MOST_FUNCTIONS:
            return self._can_go_stale("reaches more code than is followed", is_known=False)
        if not self._packages:  # the first code is the user's, wherever it is installed
            self._packages = {"", package(fn)} - PURE - sys.stdlib_module_names
        if not self._is_users(fn):
            if not is_pure(fn):
                self._learn(fn)  # what it reads of its arguments
            return self._opaque(fn, place)
        code, names, self._has_code = fn.__code__, self._learn(fn), True
        self._objects.append((fn, place, None))
        searched = [fn.__globals__.get(name) for name in names.searched]
        in_libraries = all(isinstance(x, ModuleType) and is_pure(x) for x in searched)
        self._names.reads_any |= names.reads_any or not in_libraries
        self.sees_floats |= not _SEE_FLOATS.isdisjoint([*names.variables, *names.attributes])
        if names.effects:
            self._can_go_stale(f"has a side effect on `{names.effects[0]}`")
        for name in filter(names.attributes.__contains__, _UNTRACED):
            self._can_go_stale(f"reads `.{name}`, which a trace does not see")
        if names.catches:
            self._can_go_stale("catches exceptions, which may be the trace's own")
        cells = dict(zip(code.co_freevars, fn.__closure__ or ()))
        settled = closures.settled(fn) if cells else ()
        texts = [x for x in code.co_consts if type(x) is str and "globals" in names.variables]
        for name in (*names.variables, *texts):
            if name in cells:
                self._read(partial(places.contents, cells[name]), name, name, None, name in settled)
            elif name in fn.__globals__ or name not in fn.__builtins__:
                self._read(partial(fn.__globals__.get, name, ABSENT), name, name)
            else:
                self._check_purity(fn.__builtins__[name], name)
        for name in names.imports:
            self._visit(sys.modules.get(name, __import__), name, None)
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (fn.__defaults__ or ())[::-1])
        for name, x in (*defaults, *(fn.__kwdefaults__ or {}).items()):
            if name in names.whole or names.keys_of(name):
                self._value(x, name, name)

    def _learn(self, fn: Any) -> Names:
        self._found.parts.append(fn.__code__)
        names = names_of(fn.__code__)
        self._names.attributes |= names.attributes
        self._names.optional |= names.optional
        self._names.values |= names.values
        self._names.keys |= names.keys
        self._names.whole |= names.whole
        return names

    def _users_stage(self, x: Any, kind: type) -> None:
        self.computes = True
        self._packages |= {"", *map(package, kind.__mro__)} - PURE
        formula = ["update_leaf"]
        if getattr(x, "elementwise", None) is False:  # it runs as written, and is given its tensors
            formula = [name for name, y in places.fields(x).items() if isinstance(y, Tensor)]
            self.sees_floats = True
        asked = _OF_STAGES + ["seed"] * getattr(kind, "_takes_key", False)
        self._names.attributes |= dict.fromkeys(asked + formula)
        self._names.values.update(asked)
        built_in = [base for base in kind.__mro__ if package(base) == "funcopt"]
        self._names.reads_any |= any(map(dataclasses.is_dataclass, built_in))

    # Objects.

    def _object(self, x: Any, place: str, route: Route) -> None:
        is_users, kind = self._is_users(x), _class(x)
        if isinstance(x, _CONTAINERS) or (route and not self.computes and places.is_registered(x)):
            self._container(x, place)
        elif isinstance(x, nn.Module):
            self._visit((x._modules, x._parameters, x._buffers), place, None)
        elif isinstance(x, Tensor) and self.computes:
            self._guard(partial(places.form, x), place)
        elif not isinstance(x, Tensor) and (not is_users or isinstance(x, _VALUES)):
            self._opaque(x, place)
        if issubclass(kind, BaseStage) and is_users:
            self._users_stage(x, kind)
        is_only_tested = x is kind and issubclass(kind, nn.Module)  # by `isinstance`
        is_bare = x is ABSENT or isinstance(x, (type, *_CONTAINERS)) or hasattr(kind, "__self__")
        if not is_only_tested and (is_users or not is_bare):
            self._objects.append((x, place, route))

    def _attributes_of(self, x: Any) -> list[str]:
        """Those that may be read, so far as is known."""
        if not (self._functions or self.computes or callable(x) or self._is_users(x)):
            return []  # such as the mesh of a built-in stage
        known, kind = self._names, _class(x)
        inherited, special = self._members(kind)
        held = getattr(x, "__dict__", {})  # `g.mean()` is no call of a number that is so named
        present = {k for k, y in held.items() if k in known.values or type(y) not in (int, float)}
        present |= known.optional
        names = [name for name in known.attributes if name in present or name in inherited]
        names += [k for k in special if k[2:-2] not in _UNCALLED or (x is kind and "init" in k)]
        if isinstance(x, nn.Module) and self.computes:
            names += _OF_MODULES
        if _is_frozen(x) and not isinstance(x, Recipe):  # it may be compared or hashed
            names += places.fields(x)
        if known.reads_any and (self._is_users(x) or not isinstance(x, ModuleType)):
            own = [name for base in filter(self._is_users, kind.__mro__) for name in vars(base)]
            if not isinstance(x, Recipe):  # only a stage is taken to pick its methods by name
                own = [name for name in own if not callable(inherited.get(name))]
            names += [name for name in (*places.fields(x), *own) if name[:2] != "__"]
        if package(x) == "funcopt" and not isinstance(x, type | ModuleType):  # as an optimizer
            names = [name for name in names if name[:1] != "_"]
        return [name for name in names if name not in ("__dict__", "__class__")]

    def _attribute(self, x: Any, name: str, place: str, route: Route) -> None:
        self._found.meet(x)
        self._found.parts.append(name)
        if isinstance(x, ModuleType) and package(x) in PURE:
            return self._visit(vars(x).get(name), place, None)
        definitions = [vars(base)[name] for base in _class(x).__mro__ if name in vars(base)]
        methods = list(map(places.function, definitions))
        for fn in filter(None, methods):  # those of the bases too, for `super()`
            fn = inspect.unwrap(fn) if package(fn) == "funcopt" else fn  # as `Stage` wraps `update`
            if self._is_users(fn) or hasattr(fn, "__wrapped__"):
                self._visit(fn, place, None)
            elif package(fn) != "funcopt" and fn.__module__ != nn.Module.__module__:
                self._check_purity(fn, place)
                if name == "forward" or not names_of(fn.__code__).effects:  # not a progress bar's
                    self._learn(fn)  # of a library's method, only what it reads of its object
        read = partial(getattr, x, name, ABSENT)
        if not any(methods[:1]) or (not isinstance(x, type) and name in places.fields(x)):
            is_field = _is_frozen(x) and name in x.__dataclass_fields__
            route = (*route, name) if is_field and route is not None else None
            is_fixed = is_field or name in _OF_STAGES or isinstance(x, tuple | enum.Enum)
            self._read(read, place, name, route if isinstance(x, Recipe) else None, is_fixed)
        elif definitions[0] is methods[0] and self._is_users(methods[0]):
            self._guard(read, place)

    def _mapping(self, x: Any, place: str, label: str) -> None:
        """Only the entries that the code names, if it does nothing else with `label`."""
        keys = self._names.keys_of(label)
        has_members = any(hasattr(type(x), key) for key in keys)
        is_whole = not keys or has_members or label in self._names.whole or self._names.reads_any
        if is_whole and self._is_new(id(x), "whole"):
            self._visit(x, place, None)
        for key in keys:
            if self._is_new(id(x), "key", key):
                self._read(partial(x.get, key, ABSENT), f"{place}[{key!r}]", key)
                if hasattr(type(x), "__getattr__") or key in places.fields(x):
                    self._read(partial(getattr, x, key, ABSENT), f"{place}.{key}", key)

    def _container(self, x: Any, place: str) -> None:
        read = partial(places.entries, x, isinstance(x, Mapping))
        entries = read() if type(x) is frozenset else self._guard(read, place)
        is_field = not (self._has_code or self.computes)  # such as a mask, which no code reaches
        if not (is_field or isinstance(x, tuple | frozenset)):
            self._can_go_stale(f"reads `{place}`")
        if isinstance(x, set) and PLAIN.issuperset(map(type, entries)):
            entries = tuple(sorted(entries, key=repr))
        self._visit(entries, place, None)

    def _opaque(self, x: Any, place: str) -> None:
        """A library's object or function."""
        owner = x.__self__ if hasattr(type(x), "__self__") else None
        is_value = type(x).__hash__ not in (None, object.__hash__) and not hasattr(x, "__dict__")
        if isinstance(owner, list | set | deque) and x.__name__ in COLLECTING:
            return self._can_go_stale(f"has a side effect on `{place}`")
        if owner is not None and not isinstance(owner, ModuleType):
            self._visit((x.__name__, owner), place.rpartition(".")[0] or place, None)
            return self._check_purity(owner, place)
        if is_value or isinstance(x, _VALUES):  # such as a pattern
            self._found.parts.append((x, repr(x)))
        elif not isinstance(x, SimpleNamespace | Namespace):
            self._found.by_identity(x)
        if isinstance(x, ContextVar):
            self._read(partial(x.get, ABSENT), f"{place}.get()", "")
        self._names.reads_any |= isinstance(x, operator.attrgetter)
        if callable(x):
            self._check_purity(x, place)
            self._visit(getattr(x, "__dict__", {}).get("__wrapped__"), place, None)

    def _source(self, x: Any, place: str) -> None:
        """An iterator, or a generator of random numbers."""
        self._can_go_stale(f"takes values from `{place}`", is_known=False)
        if not isinstance(x, _GENERATORS) or isinstance(x, random.SystemRandom):
            self._found.iterators += [(place, self._stage)] * (not self._names.reads_any)
        elif "seed" not in self._names.attributes:
            self._found.draws.append(Guard(partial(places.state, x), None, place, self._stage))

    # Places.

    def _read(
        self, read: Any, place: str, name: str, route: Route = None, is_fixed: bool = False
    ) -> None:
        x = self._guard(read, place)
        if not (is_fixed or callable(x) or isinstance(x, ModuleType)):
            self._can_go_stale(f"reads `{place}`")
        self._value(x, place, name, route)

    def _value(self, x: Any, place: str, name: str, route: Route = None) -> None:
        lookups = [getattr(type(x), name, None) for name in ("__getitem__", "__missing__")]
        is_overridden = isinstance(x, dict) and any(map(self._is_users, lookups))
        if isinstance(x, Mapping) and not is_overridden:  # then `get` gives what the code gets
            self._found.meet(x)
            self._mappings.append((x, place, name))
            self._visit(x.default_factory if isinstance(x, defaultdict) else None, place, None)
        else:
            self._visit(x, place, route)

    def _guard(self, read: Callable[[], Any], place: str) -> Any:
        try:
            value = read()
        except Exception:  # the code may never get here, and if it does, it raises by itself
            return self._can_go_stale(f"may read `{place}`, which raises", is_known=False)
        self._found.guards.append(Guard(read, value, place, self._stage))
        return value

    def _check_purity(self, x: Any, place: str) -> None:
        if not is_pure(x) and not self._is_users(x):
            self._can_go_stale(f"calls `{place}`, which is not known to be pure", is_known=False)

    def _can_go_stale(self, reason: str, is_known: bool = True) -> None:
        self._found.stale.setdefault(id(self._stage), (self._stage, reason))
        self._found.shareable &= is_known

    def _is_users(self, x: Any) -> bool:
        return package(x) in self._packages or not is_installed(package(x))

    def _is_new(self, *mark: Any) -> bool:
        is_new = mark not in self._done
        self._done.add(mark)
        return is_new


def _class(x: Any) -> type:
    return x if isinstance(x, type) else type(x)


def _members(kind: type) -> tuple[Any, list[str]]:
    """The names that a class defines, and its special methods. A tensor's lead to no Python."""
    if issubclass(kind, Tensor):
        return dict.fromkeys(["grad", "requires_grad"]), []
    if kind is FunctionType:
        return {}, []
    members = {name: x for base in kind.__mro__ for name, x in vars(base).items()}
    return members, [k for k, x in members.items() if k[:2] == "__" and type(x) is FunctionType]


def _is_frozen(x: Any) -> bool:
    return getattr(getattr(type(x), "__dataclass_params__", None), "frozen", False)

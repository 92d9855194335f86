"""One walk over a chain, through all that its traced code can read."""

import argparse
import dataclasses
import enum
import functools
import io
import logging
import math
import random
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from funcopt._core.protocol import BaseStage, GradientTransformation
from funcopt._core.recipes import Recipe
from funcopt._core.rule import Rule
from funcopt._core.stage import Pure
from funcopt._engine.guards import places
from funcopt._engine.guards.bytecode import ALL, Optional, Use, uses_of
from funcopt._engine.guards.places import ABSENT, CONTAINERS, PLAIN, Guard, Identity, package

Route = tuple[Any, ...] | None  # the fields and positions that lead to a value, if all are frozen

# What the engine asks of a user's stage while it traces.
_ASKED = "State properties needs_params elementwise _own_update _update _run".split()
_ASKED += "shared slot_dtype slot_decay for_leaves".split()
_PURE = """builtins torch funcopt optree numpy math cmath operator _operator functools _functools
itertools collections _collections re fnmatch string statistics fractions numbers dataclasses typing
types enum abc copy contextlib argparse bisect _bisect heapq _heapq""".split()
_IMPURE = print, open, input, eval, exec, globals, np.random.default_rng
_UNCALLED = "init new repr str eq hash setattr delattr getstate setstate reduce del".split()
_CODE = FunctionType, MethodType, ModuleType, type, type(len)
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


class Ref(NamedTuple):
    value: Any
    place: str
    route: Route = None


@dataclasses.dataclass
class _Scope:
    """What is known of one stage's code.

    Attributes:
        packages: The installed ones in which that code was written, which count as the user's.
        loose: The objects that got away, as into a variable. Any attribute in `names` may be read.
        mentions: Every global and attribute that the code spells.
        computes: Whether there is a formula, which may run a module. A mask only looks at one.
    """

    stage: Any
    packages: set[str] = dataclasses.field(default_factory=set)
    seen: set[Any] = dataclasses.field(default_factory=set)
    loose: list[Ref] = dataclasses.field(default_factory=list)
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    mentions: set[str] = dataclasses.field(default_factory=set)
    computes: bool = False


class Walk:
    """A chain as a trace sees it.

    A built-in class may name in `_traced_fields` the only fields that its step reads, and in
    `_as_written` those whose functions and stages it runs through `callback`.

    Attributes:
        key: Equal for two chains if one trace serves both, given `floats`, `tensors` and `objects`.
        floats: The float fields of frozen stages and schedules, unless zero or not finite.
        objects: The stages, the schedules, and the functions that run as written.
        guards: What must hold for `key` to stay right.
        draws: Guards on generators of random numbers, which a trace must leave as they are.
        tallied: The ids of objects that the code adds to, as with `+=` or `append`.
        refusal: The place and stage of an iterator from which the code takes values.
        stale: By id, each stage whose trace can go stale, and the first reason found.
        shareable: Whether the key tells all, so that another chain may use the trace.
    """

    def __init__(self, tx: GradientTransformation) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self.guards: list[Guard] = []
        self.draws: list[Guard] = []
        self.tallied: set[int] = set()
        self.refusal: tuple[str, Any] | None = None
        self.stale: dict[int, tuple[Any, str]] = {}
        self.shareable = True
        self._key: list[Any] = []
        self._floats: dict[Any, float] = {}
        self._met: dict[int, tuple[int, Any]] = {}
        self._scope = _Scope(None)
        self._value(tx, "", ())
        self.key, self.floats = tuple(self._key), list(self._floats.values())

    def with_floats(self, floats: list[Any]) -> tuple[Any, list[Any]]:
        """A copy of the chain with these in the places of `floats`, and its `objects`."""
        copies: dict[int, Any] = {}

        def copy(x: Any, changes: list[tuple[Any, Any]]) -> Any:
            if not changes[0][0]:
                return changes[0][1]
            own = dict(enumerate(x) if type(x) is tuple else x if type(x) is dict else _fields(x))
            for step in dict.fromkeys(route[0] for route, _ in changes):
                own[step] = copy(own[step], [(r[1:], new) for r, new in changes if r[0] == step])
            if type(x) in (tuple, dict):
                return own if type(x) is dict else tuple(own.values())
            copies[id(x)] = new = object.__new__(type(x))
            for name, value in own.items():
                object.__setattr__(new, name, value)
            return new

        tx = self.objects[0]
        tx = copy(tx, list(zip(self._floats, floats, strict=True))) if floats else tx
        return tx, [copies.get(id(x), x) for x in self.objects]

    def lines(self) -> list[str]:
        """For `explain()`."""
        return [f"The trace of {x!r} can go stale: it {why}." for x, why in self.stale.values()]

    # Values.

    def _value(self, x: Any, place: str, route: Route = None) -> None:
        """Take in a value with which the code may do anything."""
        kind = type(x)
        if kind is float and route and type(route[-1]) is str and x and math.isfinite(x):
            self._floats[route] = x
            self._key.append(float)
        elif kind in PLAIN:
            self._key.append((kind, repr(x) if kind in (float, complex) else x))
        elif kind is tuple:
            self._key.append(len(x))
            for index, entry in enumerate(x):
                self._value(entry, place, route and (*route, index))
        elif isinstance(x, Recipe | GradientTransformation) and x is not self._scope.stage:
            self._stage(x, route)
        elif self._meet(x, "whole"):
            self._whole(x, place, route)

    def _meet(self, x: Any, purpose: Any = None) -> bool:
        """Put an object's class in the key, or its number if it is known. Whether that is news."""
        if (met := self._met.get(id(x))) is not None:
            self._key.append(("again", met[0]))
        else:
            self._met[id(x)] = len(self._met), x
            if isinstance(x, type) and "<locals>" in x.__qualname__ and not issubclass(x, tuple):
                self._key.append(x.__qualname__)  # made anew, it is known by what is read of it
                for base in x.__bases__:
                    self._meet(base)
            elif isinstance(x, type | ModuleType | enum.Enum):
                self._key.append(Identity(x))
            elif _built_in(type(x)) is not None:
                self._key.append(type(x))
            else:
                self._meet(type(x))
        is_new = (id(x), purpose) not in self._scope.seen
        self._scope.seen.add((id(x), purpose))
        return is_new

    def _whole(self, x: Any, place: str, route: Route) -> None:
        kind, scope = type(x), self._scope
        if _built_in(kind) is not None and not isinstance(x, enum.Enum):
            return self._built_in(x, None)
        if isinstance(x, FunctionType | MethodType | functools.partial) or kind is type(len):
            return self._call(Ref(x, place), {})
        if isinstance(x, Tensor):
            if self._meet(x, "input") and not any(x is known for known in self.tensors):
                self.tensors.append(x)
            self._key.append((places.form(x), getattr(x, "placements", None)))
            if scope.computes:
                self._guard(places.form, x, None, place)
        elif isinstance(x, _GENERATORS):
            self._unknown(f"draws from `{place}`")
            if not isinstance(x, random.SystemRandom):
                self.draws.append(
                    Guard(places.draws, x, None, places.draws(x, 0), place, scope.stage)
                )
            return None
        elif isinstance(x, Iterator) and not isinstance(x, io.IOBase):
            self._unknown(f"takes values from `{place}`")
            self.refusal = self.refusal if ALL in scope.names else (place, scope.stage)
        elif isinstance(x, (*CONTAINERS, np.ndarray)):
            if not isinstance(x, tuple | frozenset):
                self._can_go_stale(f"reads `{place}`")
                self._guard(places.entries, x, None, place)
            self._value(places.entries(x, None), place)
            self._value(getattr(x, "default_factory", None), place)
        elif isinstance(x, nn.Module):
            for name in ("_modules", "_parameters", "_buffers"):
                self._value(vars(x)[name], f"{place}.{name}")
        elif _is_frozen(x) and x is not scope.stage:
            self._follow(Ref(x, place), (ALL,))
        elif hasattr(kind, "cache_info") or (callable(x) and not self._is_users(x)):
            self._call(Ref(x, place), {})
        elif not self._is_users(x) and not isinstance(x, SimpleNamespace | argparse.Namespace):
            by_value = kind.__hash__ not in (None, object.__hash__) and not hasattr(x, "__dict__")
            self._identity(x) if not by_value else self._key.append((x, repr(x)))
        if self._is_users(x) or not isinstance(x, (type, ModuleType, *CONTAINERS, np.ndarray)):
            scope.loose.append(Ref(x, place, route))
        if self._is_users(x) and not isinstance(x, ModuleType):
            self._special_methods(Ref(x, place, route))
        return None

    def _special_methods(self, ref: Ref) -> None:
        """Operators call these, and calling a class runs those that make an instance."""
        kind = ref.value if isinstance(ref.value, type) else type(ref.value)
        skipped = _UNCALLED[2:] if kind is ref.value else [*_UNCALLED, "post_init"]
        for base in filter(self._is_users, kind.__mro__):
            for name, x in list(vars(base).items()):
                if name[:2] == "__" and isinstance(x, FunctionType) and name[2:-2] not in skipped:
                    self._call(Ref(x, name), {} if kind is ref.value else {0: ref})
        if kind is ref.value and issubclass(kind, BaseStage):
            self._asked(ref, kind)

    def _identity(self, x: Any) -> None:
        self._key.append(identity := Identity(x))
        self.shareable &= identity.is_weak or callable(x) or type(x) is object

    # Stages.

    def _stage(self, x: Any, route: Route) -> None:
        outer = self._scope
        if id(x) not in self._met:
            self.objects.append(x)
        self._meet(x)
        if route is None and (id(x), "stage") in self._met:
            return
        self._met[id(x), "stage"] = 0, x  # type: ignore[index]
        is_stage = isinstance(x, GradientTransformation)
        if is_stage and not isinstance(x, BaseStage | Pure):
            return self._as_written(x, "", None)
        self._scope = scope = _Scope(x) if is_stage or outer.stage is None else outer
        if isinstance(x, Pure):
            scope.computes = True
            self._value((x._functions[1], x._keywords, x.properties), "update")
        elif _built_in(type(x)) is not None:
            self._built_in(x, route)
        else:
            scope.packages.update(package(base) for base in type(x).__mro__)
            scope.packages -= {*_PURE}
            self._asked(Ref(x, "self", route), type(x))
        if scope.loose and scope is not outer:
            self._loose_ends()
        # Other objects cannot pass for floats here, and what is written must not go to a copy.
        if route is not None and scope.mentions & {"type", "id", "__setattr__", "__dict__"}:
            own = [known for known in self._floats if known[: len(route)] == route]
            self._key.append(tuple([self._floats.pop(known) for known in own]))
        self._scope = outer

    def _built_in(self, x: Any, route: Route) -> None:
        fields, owned = _fields(x), _built_in(type(x)) or ()
        written = getattr(x, "_as_written", ())
        for name in getattr(x, "_traced_fields", fields):
            if name == "_call":
                continue
            value, path = fields[name], None if route is None else (*route, name)
            visit = self._as_written if name in written else self._value
            self._key.append(name)
            if name in owned and isinstance(value, dict | list):  # its own, which never changes
                self._key.append(len(value))
                for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
                    self._value(key, name)
                    visit(entry, f"{key}", path and (*path, key) if type(value) is dict else None)
            else:
                visit(value, name, path)

    def _as_written(self, x: Any, place: str, route: Route) -> None:
        """Such code sees changes by itself. A trace knows only what a stage says of itself."""
        if type(x) is tuple:
            self._key.append(len(x))
            for index, entry in enumerate(x):
                self._as_written(entry, place, route and (*route, index))
        elif type(x) in PLAIN or isinstance(x, Tensor) or (isinstance(x, Recipe) and callable(x)):
            self._value(x, place, route)
        else:
            if id(x) not in self._met:
                self.objects.append(x)
                self._met[id(x)] = len(self._met), x
            self._key.append(("as written", self._met[id(x)][0]))
            for stage in x._walk() if isinstance(x, GradientTransformation) else ():
                self._meet(type(stage))
                said = (stage._own_extras(), *vars(stage._known).values())
                self._as_written(said, place, None)

    def _asked(self, ref: Ref, kind: Any) -> None:
        """Start from the methods of a user's stage that a trace calls."""
        x, names = ref.value, _ASKED
        if not issubclass(kind, GradientTransformation):
            names = ["at", "parts"]
        elif issubclass(kind, Rule) and x.elementwise is False:
            names = [*names, *[k for k, v in _fields(x).items() if isinstance(v, Tensor)]]
            ref = ref._replace(route=None)
        elif issubclass(kind, Rule):
            names = [*names, "update_leaf"]
        if any(
            _built_in(base) is not None and dataclasses.is_dataclass(base) for base in kind.__mro__
        ):
            names = [
                *names,
                *kind.__dataclass_fields__,
                *filter(kind.__dict__.__contains__, dir(kind.__base__)),
            ]
        self._scope.computes = True
        for name in names:
            if name[:2] != "__" and (name in _fields(x) or places.definitions(kind, name)):
                self._read(ref, (name,), is_asked=name in _ASKED)

    def _loose_ends(self) -> None:
        """Read each name that the code has on each object that got away, until nothing is new."""
        scope, done = self._scope, set()
        while len(done) < len(scope.loose) * (len(scope.names) + 1):
            for index, ref in enumerate(list(scope.loose)):
                x, asks_all = ref.value, scope.mentions & {"attrgetter", "__getattribute__"}
                for name in [name for name in ("", *scope.names) if (index, name) not in done]:
                    done.add((index, name))
                    name = scope.names.get(name, ALL if asks_all else "")
                    if name and (name == ALL or type(name) is Optional or _has(x, name)):
                        self._read(ref, (name,), is_loose=True)
                if isinstance(x, nn.Module) and scope.computes and self._meet(x, "runs"):
                    for name in ("forward", "_forward_pre_hooks", "_forward_hooks"):
                        self._read(ref, (name,))

    # Code.

    def _is_users(self, x: Any) -> bool:
        name = package(x)
        return name in self._scope.packages or not places.is_installed(name)

    def _call(self, ref: Ref, given: dict[Any, Ref]) -> None:
        """Take in a callable, with those of its arguments that are known, by position or name."""
        fn, place, scope = ref.value, ref.place, self._scope
        if isinstance(fn, MethodType | functools.partial):
            is_method = isinstance(fn, MethodType)
            first = [fn.__self__] if is_method else fn.args
            known = {k + len(first) if type(k) is int else k: x for k, x in given.items()}
            for k, x in [*enumerate(first), *({} if is_method else fn.keywords).items()]:
                owner = place.rpartition(".")[0] if is_method else ""
                known.setdefault(k, Ref(x, owner or place, ref.route))
            self._key.append(tuple(known))
            return self._call(Ref(fn.__func__ if is_method else fn.func, place), known)
        if isinstance(fn, FunctionType) and not scope.mentions and package(fn) not in _PURE:
            scope.packages |= {
                package(fn)
            } - sys.stdlib_module_names  # the first code is the user's
        if isinstance(fn, FunctionType) and self._is_users(fn):
            return self._function(fn, given)
        owner = given[0].value if 0 in given else None
        if (
            isinstance(fn, FunctionType)
            and hasattr(fn, "__wrapped__")
            or hasattr(type(fn), "cache_info")
        ):
            self._identity(fn.__code__ if package(fn) == "funcopt" else fn)
            return self._call(Ref(fn.__wrapped__, place), given)
        if isinstance(fn, FunctionType) and _is_method(fn, owner):
            self._function(fn, given, only_arguments=True)
        elif isinstance(fn, FunctionType) or not (
            self._is_users(fn) or isinstance(fn, nn.Module) or _built_in(type(fn)) is not None
        ):
            bound = places.attribute(fn, "__self__")
            if bound is ABSENT or isinstance(bound, ModuleType | type(None)):
                self._identity(fn)
            else:
                self._key.append(fn.__name__)
                self._value(bound, place.rpartition(".")[0] or place)
            for x in getattr(fn, "__closure__", None) or () if package(fn) == "funcopt" else ():
                self._value(places.cell(x, None), place)
            for x in given.values():
                self._value(*x)
        else:
            scope.computes |= isinstance(fn, nn.Module)
            for x in (ref, *given.values()):
                self._value(*x)
            return None
        if not _is_pure(fn):
            self._unknown(f"calls `{place}`, which is not known to be pure")
        return None

    def _function(self, fn: Any, given: dict[Any, Ref], only_arguments: bool = False) -> None:
        code, scope = fn.__code__, self._scope
        ordered = code.co_varnames[: code.co_argcount]
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        defaults = dict(zip(ordered[::-1], (fn.__defaults__ or ())[::-1])) | (
            fn.__kwdefaults__ or {}
        )
        roots = {name: Ref(x, name) for name, x in defaults.items()}
        known = set()
        for key, ref in given.items():
            name = ordered[key] if type(key) is int and key < len(ordered) else key
            if name in named:
                roots[name] = ref
                known.add(name)
            else:
                self._value(*ref)
        self._key.append(code)
        call = id(fn), *[(name, id(roots[name].value)) for name in sorted(known)]
        if call in scope.seen:
            return
        scope.seen.add(call)
        self._met[call] = 0, (fn, roots)  # type: ignore[index]
        uses, mentions = uses_of(code)
        scope.mentions |= mentions | {""}

        def start(use: Use) -> tuple[Ref, tuple[Any, ...]] | None:
            if use.scope == "local" and use.name in roots:
                return roots[use.name], use.steps
            if only_arguments or use.scope in ("local", "unknown"):
                return None
            if use.scope == "free":
                return Ref(fn.__closure__[code.co_freevars.index(use.name)], use.name), (
                    None,
                    *use.steps,
                )
            if use.scope == "import":
                return Ref(sys.modules.get(use.name, __import__), use.name), use.steps
            is_builtin = use.name not in fn.__globals__ and use.name in fn.__builtins__
            if is_builtin:
                return Ref(fn.__builtins__[use.name], use.name), use.steps
            return Ref(fn.__globals__, ""), ((use.name,), *use.steps)

        def peek(use: Use, stop: int | None = None) -> Any:
            ref, steps = start(use) or (Ref(ABSENT, ""), ())
            for step in steps[:stop]:
                read = self._reader(ref.value, step)
                ref = Ref(ABSENT if read is None else read(ref.value, _plain(step)), "")
            return ref.value

        calls = [x for x in uses if x.kind in ("call", "statement")]
        outputs = {x for x in calls if x.kind == "statement" and self._is_output(peek(x))}
        arguments: dict[Use, dict[Any, Ref]] = {x: {} for x in calls if start(x)}
        for use in sorted(uses, key=arguments.__contains__):  # a call after its arguments
            found, writes = start(use), use.kind in ("store", "tally")
            if any(x in outputs or x.kind == "statement" and x not in calls for x in use.within):
                continue
            if found is None or (use.scope == "local" and use.name not in known):
                self._note(use.steps[: -1 if writes else None])
            if found is None or (writes and not found[1]):
                continue
            if use in outputs or writes:
                self._can_go_stale(f"has a side effect on `{_spelt(*found)}`")
                if use.kind == "tally" or use.steps[-1:] in [("append",), ("extend",), ("pop",)]:
                    self.tallied.update((id(peek(use, -1)), id(peek(use))))
                if not isinstance(peek(use), Tensor):
                    continue
            ref, is_exact = self._follow(*found)
            if is_exact and use in arguments:
                self._call(ref, arguments.pop(use))
            elif (
                is_exact
                and use.passed is not None
                and use.passed[0] in arguments
                and use.passed[0].steps[-1:] != (ALL,)
            ):
                arguments[use.passed[0]][use.passed[1]] = ref
            elif is_exact and use.kind == "test":
                self._key.append(ref.value is None)
            else:
                for x in (ref, *arguments.pop(use, {}).values()):
                    self._value(*x)

    def _is_output(self, fn: Any) -> bool:
        """Whether a call whose result is dropped leaves the formula alone, as logging does."""
        owner = places.attribute(fn, "__self__")
        if fn is ABSENT or isinstance(owner, (Tensor, *_GENERATORS)):
            return False
        if isinstance(owner, (*CONTAINERS, logging.Logger)) or fn is next or fn is setattr:
            return True
        inner = getattr(fn, "__func__", fn)
        if isinstance(inner, FunctionType) and self._is_users(inner):
            code = inner.__code__
            uses, own = uses_of(code)[0], code.co_varnames[inner is not fn : code.co_argcount]
            loud = {
                x
                for x in uses
                if x.kind == "statement"
                and x.scope != "local"
                and x.name in ("print", "logging", "logger", "log")
            }
            reads = [x for x in uses if x.name in own and x.scope == "local"]
            return (
                bool(loud)
                and all(loud.intersection(x.within) for x in reads)
                and all(x.kind not in ("store", "tally") for x in uses)
            )
        return not self._is_users(inner) and not _is_pure(inner) or fn is object.__setattr__

    # Places.

    def _reader(self, x: Any, step: Any) -> Any:
        """How to take a step from `x`, or None if that needs all of it."""
        if step is None:
            return places.cell
        if isinstance(step, tuple):
            fits = isinstance(x, Mapping) or (isinstance(x, list | tuple) and type(step[0]) is int)
            return places.item if fits and not self._is_users(type(x).__getitem__) else None
        if step == ALL or x is ABSENT or type(x) in PLAIN or isinstance(x, np.ndarray):
            return None
        found = [*places.definitions(type(x), step), None][0]
        if isinstance(x, Tensor) and found is not None and step not in ("grad", "requires_grad"):
            return None
        if isinstance(found, property | functools.cached_property) and self._is_users(
            found.fget if isinstance(found, property) else found.func
        ):
            return places.getter
        return places.attribute

    def _follow(self, ref: Ref, steps: tuple[Any, ...], is_asked: bool = False) -> tuple[Ref, bool]:
        """Guard each step. The value where they end, and whether that is at the last of them."""
        for index, step in enumerate(steps):
            x, route = ref.value, ref.route
            if isinstance(x, Recipe | GradientTransformation) and x is not self._scope.stage:
                self._stage(x, route)
            if step == ALL and (self._is_users(x) or not isinstance(x, ModuleType)):
                self._all(ref)
            if (read := self._reader(x, step)) is None:
                self._note(steps[index + (step == ALL) :])
                return ref, False
            value, place = read(x, _plain(step)), _spelt(ref, (step,))
            is_field = _is_frozen(x) and step in x.__dataclass_fields__
            if read is places.attribute and not isinstance(x, Tensor | tuple) and not is_field:
                if not places.same(read(x, step), value):  # it is made anew, so watch its makings
                    self._unknown(f"reads `{place}`, which is worked out")
                    self._note(steps[index:])
                    return ref, False
            if not (isinstance(x, ModuleType) and package(x) in _PURE) and type(x) is not tuple:
                if read is not places.cell and ref.place:
                    self._meet(x)
                self._guard(read, x, _plain(step), place)
                if not (
                    is_asked
                    or is_field
                    or isinstance(x, tuple | enum.Enum)
                    or isinstance(value, _CODE)
                    or (
                        callable(value)
                        and not isinstance(value, nn.Module)
                        and package(value) in _PURE
                    )
                ):
                    self._can_go_stale(f"reads `{place}`")
            if isinstance(value, MethodType) and value.__self__ is x:
                if "super" in self._scope.mentions or "super" in getattr(
                    getattr(value, "__code__", None), "co_names", ()
                ):
                    for base in places.definitions(type(x), step)[1:]:
                        if isinstance(base, FunctionType):
                            self._call(Ref(base, place), {0: ref})
            elif route is not None and type(x) is tuple and value is not ABSENT:
                route = *route, step[0] % len(x)
            else:
                route = (
                    (*route, step)
                    if route is not None and is_field and isinstance(x, Recipe)
                    else None
                )
            ref = Ref(value, place, route)
            if read is places.getter and isinstance(value, MethodType):
                self._note(steps[index + 1 :])
                return ref, False
        return ref, True

    def _read(
        self, ref: Ref, steps: tuple[Any, ...], is_asked: bool = False, is_loose: bool = False
    ) -> None:
        self._key.append(steps)
        found, _ = self._follow(ref, steps, is_asked)
        if is_asked and steps == ("State",):
            self._identity(found.value)
        elif isinstance(found.value, MethodType):
            self._call(found, {})
        else:
            self._value(*found)

    def _all(self, ref: Ref) -> None:
        if self._meet(ref.value, ALL):
            x = ref.value
            bases = filter(self._is_users, (x if isinstance(x, type) else type(x)).__mro__)
            shared = (
                []
                if _is_frozen(x) and x is not self._scope.stage
                else [name for base in bases for name in vars(base)]
            )
            for name in dict.fromkeys([*_fields(x), *shared]):
                if name[:2] != "__":
                    self._read(ref, (name,))
            if hasattr(x, "__dict__") and not _is_frozen(x):
                self._guard(lambda x, _: tuple(vars(x)), x, None, ref.place)

    def _note(self, steps: tuple[Any, ...]) -> None:
        names = self._scope.names
        names.update(
            {x: x for x in steps if type(x) is Optional or (type(x) is str and x not in names)}
        )

    def _guard(self, read: Any, holder: Any, step: Any, place: str) -> None:
        if (mark := (id(holder), step, read)) not in self._met:
            self._met[mark] = 0, holder  # type: ignore[index]
            self.guards.append(
                Guard(read, holder, step, read(holder, step), place, self._scope.stage)
            )

    def _can_go_stale(self, reason: str) -> None:
        self.stale.setdefault(id(self._scope.stage), (self._scope.stage, reason))

    def _unknown(self, reason: str) -> None:
        self._can_go_stale(reason)
        self.shareable = False


@functools.lru_cache(maxsize=1024)
def _built_in(kind: type) -> frozenset[str] | None:
    """For a class of funcopt's, the fields that are declared as dicts or lists."""
    if package(kind) != "funcopt":
        return None
    hints = {k: x for base in kind.__mro__ for k, x in getattr(base, "__annotations__", {}).items()}
    return frozenset(k for k, x in hints.items() if str(x).startswith(("dict", "list")))


def _fields(x: Any) -> dict[str, Any]:
    if isinstance(x, tuple):
        return dict(zip(getattr(x, "_fields", ()), x))
    slots = [
        k for base in type(x).__mro__ for k in vars(base).get("__slots__", ()) if k[:2] != "__"
    ]
    return {**getattr(x, "__dict__", {}), **{k: getattr(x, k) for k in slots if hasattr(x, k)}}


def _is_frozen(x: Any) -> bool:
    return getattr(getattr(type(x), "__dataclass_params__", None), "frozen", False)


def _is_pure(fn: Any) -> bool:
    return package(fn) in _PURE and not any(fn is x for x in _IMPURE)


def _is_method(fn: Any, owner: Any) -> bool:
    if isinstance(owner, (Tensor, type, *CONTAINERS)) or package(fn) == "funcopt":
        return False
    return fn in places.definitions(type(owner), fn.__name__) and fn.__globals__ is not vars(
        nn.modules.module
    )


def _has(x: Any, name: str) -> bool:
    if name in getattr(x, "__dict__", ()) or places.definitions(
        x if isinstance(x, type) else type(x), name
    ):
        return True
    return isinstance(x, nn.Module) and hasattr(x, name)


def _plain(step: Any) -> Any:
    return step[0] if isinstance(step, tuple) else step


def _spelt(ref: Ref, steps: tuple[Any, ...]) -> str:
    place = ref.place
    for step in filter(None, steps):
        place += f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" if place else step[0]
    return place

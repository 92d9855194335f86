"""One walk over a chain, through all that its traced code can read."""

import argparse
import dataclasses
import enum
import functools
import io
import math
import random
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from funcopt._core.protocol import BaseStage, GradientTransformation
from funcopt._core.recipes import Recipe
from funcopt._core.rule import Rule
from funcopt._core.stage import Pure
from funcopt._engine.guards import places
from funcopt._engine.guards.bytecode import ALL, Maybe, Use
from funcopt._engine.guards.frames import GENERATORS, PURE, Frame, Owners, Ref, is_pure, package
from funcopt._engine.guards.places import ABSENT, PLAIN, Guard, Identity, definitions

_STAGES = Recipe, GradientTransformation
_CONTAINERS = Mapping, list, tuple, set, frozenset, deque, bytearray, MappingView
_CALLABLES = FunctionType, MethodType, functools.partial
# What a trace asks of a user's stage, and of a module that it runs.
_OF_STAGES = "State", "properties", "needs_params", "elementwise", "_own_update", "_update", "_run"
_OF_RULES = "shared", "slot_dtype", "slot_decay", "for_leaves", "update_leaf"
_OF_MODULES = "forward", "_forward_pre_hooks", "_forward_hooks"
# Special methods that would seem to read every field, and those that only calling a class runs.
_UNCALLED = (
    "repr",
    "str",
    "eq",
    "hash",
    "getstate",
    "setstate",
    "setattr",
    "delattr",
    "annotate_func",
)
_MAKERS = "init", "post_init"
# With these, code can tell a float from its stand-in, or writes to a copy, or makes a stage anew.
_SEE_FLOATS = {"type", "id", "__setattr__", "__dict__", "copy", "deepcopy", "pickle"}


class _Scope:
    """What is known of one stage's code.

    Attributes:
        loose: The objects that got away, as into a loop's variable. Any of `names` may be read.
        mentions: Every global and attribute that the code spells.
        computes: Whether there is a formula, which may run a module. A mask only looks at one.
    """

    def __init__(self, stage: Any) -> None:
        self.stage, self.owners, self.computes = stage, Owners(), False
        self.seen: set[Any] = set()
        self.loose: list[Ref] = []
        self.names: dict[str, str] = {}
        self.mentions: set[str] = set()


class Walk:
    """A chain as a trace sees it.

    A built-in class may name in `_traced_fields` the only fields that its step reads, and in
    `_as_written` those whose functions and stages it runs through `callback`.

    Attributes:
        key: Equal for two chains if one trace serves both, given `floats`, `tensors` and `objects`.
        floats: The float fields of frozen stages and schedules, unless zero or not finite.
        objects: The stages, the schedules, and the functions that run as written.
        guards: What must hold for `key` to stay right.
        draws: The generators that the code may draw from, each with its place and stage.
        iterators: The place and stage of each from which it takes values.
        tallies: The last names of the places to which it adds, as with `+=`.
        stale: By id, each stage whose trace can go stale, and the first reason found.
        shareable: Whether the key tells all, so that another chain may use the trace.
    """

    def __init__(self, tx: GradientTransformation) -> None:
        self.guards: list[Guard] = []
        self.draws: list[tuple[Any, str, Any]] = []
        self.iterators: list[tuple[str, Any]] = []
        self.tallies: set[str] = set()
        self.stale: dict[int, tuple[Any, str]] = {}
        self.shareable = True
        self._key: list[Any] = []
        self._floats: dict[Any, float] = {}
        self._tensors: dict[int, Tensor] = {}
        self._objects: dict[int, tuple[int, Any]] = {}
        self._met: dict[int, tuple[int, Any]] = {}
        self._done: set[Any] = set()
        self._scope = _Scope(None)
        self._stage(tx, ())
        self.key, self.floats = tuple(self._key), list(self._floats.values())
        self.tensors = list(self._tensors.values())
        self.objects = [x for _, x in self._objects.values()]

    def with_floats(self, floats: list[Any]) -> tuple[Any, list[Any]]:
        """A copy of the chain with these in the places of `floats`, and its `objects`."""
        copies: dict[int, Any] = {}

        def copy(x: Any, changes: list[tuple[Any, Any]]) -> Any:
            if not changes or not changes[0][0]:
                return changes[0][1] if changes else x
            kind = type(x)
            own = dict(enumerate(x) if kind is tuple else x if kind is dict else places.fields(x))
            own = {
                k: copy(y, [(r[1:], z) for r, z in changes if r[0] == k]) for k, y in own.items()
            }
            if kind in (tuple, dict):
                return own if kind is dict else tuple(own.values())
            copies[id(x)] = new = object.__new__(kind)
            for name, value in own.items():
                object.__setattr__(new, name, value)
            return new

        tx = copy(self.objects[0], list(zip(self._floats, floats, strict=True)))
        return tx, [copies.get(id(x), x) for x in self.objects]

    def lines(self) -> list[str]:
        """For `explain()`."""
        return [f"The trace of {x!r} can go stale: it {why}." for x, why in self.stale.values()]

    # Stages.

    def _stage(self, x: Any, route: Any) -> None:
        outer, kind = self._scope, type(x)
        if isinstance(x, GradientTransformation) and not isinstance(x, (BaseStage, Pure)):
            return self._as_written(x, "", None)
        self._key.append(self._number(x))
        route = None if route and len(route) > 64 else route  # a stage may hold its own holder
        if (id(x), route) in self._done:
            return None
        self._done.add((id(x), route))
        self._scope = scope = _Scope(x)
        if kind is Pure:
            scope.computes = True
            self._value((Pure.__name__, x._functions[1], x._keywords, x.properties), "update")
        elif _is_ours(kind):
            self._built_in(x, route)
        else:
            self._asked(Ref(x, "self", route), kind)
        if scope.loose:
            self._loose_ends()
        if route is not None and scope.mentions & _SEE_FLOATS:
            own = [known for known in self._floats if known[: len(route)] == route]
            self._key.append(tuple([self._floats.pop(known) for known in own]))
        self._scope = outer
        return None

    def _built_in(self, x: Any, route: Any) -> None:
        fields = x._asdict() if isinstance(x, tuple) else vars(x)
        names = tuple([name for name in getattr(x, "_traced_fields", fields) if name != "_call"])
        written, own = getattr(x, "_as_written", ()), _own_containers(type(x))
        self._key.append((type(x), names))
        for name in names:
            value, path = fields[name], None if route is None else (*route, name)
            visit = self._as_written if name in written else self._value
            if name in own and isinstance(value, dict):
                self._value(tuple(value), name)
                for key, entry in value.items():
                    visit(entry, str(key), path and (*path, key))
            else:
                visit(tuple(value) if name in own else value, name, None if name in own else path)

    def _as_written(self, x: Any, place: str, route: Any) -> None:
        """Such code sees changes by itself. A trace knows only what a stage says of itself."""
        if type(x) is tuple:
            self._key.append(len(x))
            for index, entry in enumerate(x):
                self._as_written(entry, place, route and (*route, index))
        elif type(x) in PLAIN or isinstance(x, Tensor) or (isinstance(x, Recipe) and callable(x)):
            self._value(x, place, route)
        else:
            fn = x._functions[1] if hasattr(x, "_functions") else x
            self._key.append(("as written", self._number(x), getattr(fn, "__code__", None)))
            for stage in x._walk() if isinstance(x, GradientTransformation) else ():
                self._meet(type(stage))
                self._as_written((stage._own_extras(), *vars(stage._known).values()), place, None)

    def _asked(self, ref: Ref, kind: Any) -> None:
        """Start from what a trace asks of a user's stage."""
        x, scope, names = ref.value, self._scope, [*_OF_STAGES, *_OF_RULES * issubclass(kind, Rule)]
        scope.computes = True
        for base in kind.__mro__:
            scope.owners.add_own(base)
        if issubclass(kind, Rule) and x.elementwise is False:  # the tensors are passed to it
            names[-1:] = [name for name, y in places.fields(x).items() if isinstance(y, Tensor)]
            ref = ref._replace(route=None)
        if not issubclass(kind, BaseStage) or any(
            _is_ours(base) and dataclasses.is_dataclass(base) for base in kind.__mro__
        ):
            names = [ALL, *names]  # a built-in base may read anything
        for name in names:
            if name == ALL or _has(x, name):
                self._read(ref, name, is_asked=True)

    def _loose_ends(self) -> None:
        """Read each name that the code has on each object that got away, until nothing is new."""
        scope, size = self._scope, None
        while size != (size := (len(scope.loose), len(scope.names), scope.computes)):
            self._note([ALL] * bool(scope.mentions & {"attrgetter", "__getattribute__"}))
            for ref in list(scope.loose):
                runs = scope.computes and isinstance(ref.value, nn.Module)
                for name in [*scope.names.values(), *_OF_MODULES * runs]:
                    mark = id(ref.value), ref.route, name
                    if mark not in scope.seen and (name == ALL or _has(ref.value, name)):
                        scope.seen.add(mark)
                        self._meet(ref.value)
                        self._read(ref, name)

    # Values.

    def _value(self, x: Any, place: str, route: Any = None) -> None:
        """Take in a value with which the code may do anything."""
        kind = type(x)
        if kind is float and route and type(route[-1]) is str and x and math.isfinite(x):
            self._floats[route] = x
            self._key.append(float)
        elif kind in PLAIN:
            self._key.append((kind, repr(x) if kind is float or kind is complex else x))
        elif kind is tuple:
            self._key.append(len(x))
            for index, entry in enumerate(x):
                self._value(entry, place, route and (*route, index))
        elif isinstance(x, _STAGES) and x is not self._scope.stage:
            self._stage(x, route)
        elif isinstance(x, _CALLABLES):
            self._call(Ref(x, place), {})
        elif self._meet(x, ("whole", route if x is self._scope.stage else None)):
            self._whole(Ref(x, place, route if x is self._scope.stage else None))

    def _whole(self, ref: Ref) -> None:
        (x, place, _), scope = ref, self._scope
        kind, is_users = type(x), scope.owners.wrote(x)
        if isinstance(x, Tensor):
            self._tensors[id(x)] = x
            self._key.append((places.form(x, None), getattr(x, "placements", None)))
            if scope.computes:
                self._guard(places.form, x, None, place)
        elif isinstance(x, (enum.Enum, ModuleType)):
            pass
        elif _is_ours(kind):
            self._number(x)
            return self._built_in(x, None)
        elif isinstance(x, (*GENERATORS, Iterator)) and not isinstance(x, io.IOBase):
            self._can_go_stale(f"takes values from `{place}`", is_unknown=True)
            if isinstance(x, GENERATORS) and kind is not random.SystemRandom:
                self.draws += [(x, place, scope.stage)] * ("seed" not in scope.mentions)
            elif ALL not in scope.names:
                self.iterators.append((place, scope.stage))
            return None
        elif isinstance(x, (*_CONTAINERS, np.ndarray)):
            read = places.array if isinstance(x, np.ndarray) else places.entries
            found = self._guard(read, x, isinstance(x, Mapping), place)
            if isinstance(x, set | frozenset) and PLAIN.issuperset(map(type, found)):
                found = tuple(sorted(found, key=repr))
            if not isinstance(x, tuple | frozenset):
                self._can_go_stale(f"reads `{place}`")
            self._value(
                (found, getattr(kind, "default_factory", None) and x.default_factory), place
            )
            if not is_users:
                return None
        elif isinstance(x, nn.Module):
            self._value(tuple([vars(x)[k] for k in ("_modules", "_parameters", "_buffers")]), place)
        elif isinstance(x, (int, float, str, np.generic)):
            self._key.append((repr(x), x))
        elif isinstance(x, property | functools.cached_property):
            return self._value(x.fget if isinstance(x, property) else x.func, place)
        elif _is_frozen(x) and x is not scope.stage:
            self._read(ref, ALL)
        elif not is_users and callable(x):
            return self._call(ref, {})
        elif (
            not is_users
            and kind.__hash__ not in (None, object.__hash__)
            and not _has(x, "__dict__")
        ):
            self._key.append(x)  # such as a pattern or a treedef
        elif not is_users and not isinstance(x, SimpleNamespace | argparse.Namespace):
            self._identity(x)
        is_class = isinstance(x, type)
        if (is_class and issubclass(x, nn.Module)) or (package(x) in PURE and kind is ModuleType):
            return None
        scope.loose.append(ref)
        skipped = _UNCALLED if is_class else _UNCALLED + _MAKERS
        for base in filter(scope.owners.wrote, (x if is_class else kind).__mro__):
            for name, fn in list(vars(base).items()):  # what operators and calls run
                if name[:2] == "__" and name[2:-2] not in skipped and isinstance(fn, FunctionType):
                    self._call(Ref(fn, name), {} if is_class else {0: ref})
        if is_class and issubclass(x, BaseStage):
            self._asked(ref, x)
        return None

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
            elif isinstance(x, (type, ModuleType, enum.Enum)):
                self._key.append(Identity(x))
            else:
                self._meet(type(x))
        is_new = (id(x), purpose) not in self._scope.seen
        self._scope.seen.add((id(x), purpose))
        return is_new

    def _number(self, x: Any) -> int:
        return self._objects.setdefault(id(x), (len(self._objects), x))[0]

    def _identity(self, x: Any) -> None:
        self._key.append(identity := Identity(x))
        self.shareable &= identity.is_weak or callable(x) or type(x) is object

    # Code.

    def _call(self, ref: Ref, given: dict[Any, Ref]) -> None:
        """Take in a callable, with those of its arguments that are known, by position or name."""
        (fn, place, route), scope = ref, self._scope
        holder = place.rpartition(".")[0] or "self"
        if isinstance(fn, MethodType | functools.partial):
            first, named, fn = (
                ([Ref(fn.__self__, holder, route)], {}, fn.__func__)
                if isinstance(fn, MethodType)
                else ([Ref(x, place) for x in fn.args], fn.keywords, fn.func)
            )
            later = {k + len(first) if type(k) is int else k: x for k, x in given.items()}
            known = dict(enumerate(first)) | {k: Ref(x, k) for k, x in named.items()}
            self._key.append(tuple(known))
            return self._call(Ref(fn, place), known | later)
        is_function = isinstance(fn, FunctionType)
        if is_function and not scope.mentions:
            scope.owners.add_own(fn)
        if is_function and scope.owners.wrote(fn):
            return self._function(fn, given)
        if (is_function or hasattr(type(fn), "cache_info")) and hasattr(fn, "__wrapped__"):
            self._identity(fn.__code__ if package(fn) == "funcopt" else fn)
            return self._call(Ref(fn.__wrapped__, place), given)
        rest, bound = list(given.values()), places.attribute(fn, "__self__")
        if scope.owners.wrote(fn) or isinstance(fn, nn.Module) or _is_ours(type(fn)):
            scope.computes |= isinstance(fn, nn.Module)
            rest.append(ref)
        else:
            if bound is ABSENT or bound is None or isinstance(bound, ModuleType):
                self._identity(fn)
            else:
                rest += [Ref(fn.__name__, place), Ref(bound, holder)]
            if is_function and package(fn) == "funcopt":
                rest += [Ref(cell.cell_contents, place) for cell in fn.__closure__ or ()]
            elif is_function and 0 in given and _reads_its_object(fn, given[0].value):
                self._function(fn, {0: given[0]})
                rest = [x for x in rest if x is not given[0]]
            if not is_pure(fn):
                self._can_go_stale(f"calls `{place}`, which is not known to be pure", True)
        for x in rest:
            self._value(*x)
        return None

    def _function(self, fn: Any, given: dict[Any, Ref]) -> None:
        scope = self._scope
        frame = Frame(fn, given, scope.owners)
        self._key.append(fn.__code__)
        for ref in frame.starred:
            self._value(*ref)
        for ref in frame.given.values():
            self._meet(ref.value) if type(ref.value) not in PLAIN else self._value(*ref)
        if not self._meet(fn, tuple([(k, id(x.value), x.route) for k, x in frame.given.items()])):
            return
        scope.mentions |= {"", *frame.mentions}
        outputs = frame.outputs()
        uses = [x for x in frame.uses if not any(map(outputs.issuperset, x.feeds))]
        calls: dict[Use, dict[Any, Ref]] = {x: {} for x in uses if x.kind in ("call", "statement")}
        calls = {x: {} for x in calls if frame.start(x) and x not in outputs}
        for use in sorted(uses, key=calls.__contains__):  # a call after its arguments
            start, writes = frame.start(use), use.kind in ("store", "tally") or use in outputs
            if start is None or (use.scope == "local" and use.name not in frame.given):
                self._note(use.steps[:-1] if writes else use.steps)
            if start is None or (writes and use.kind != "statement" and not start[1]):
                continue
            if writes:
                place = functools.reduce(_spelt, start[1], start[0]).place
                self._can_go_stale(f"has a side effect on `{place}`")
                self.tallies.update([place.rpartition(".")[2]] * (use.kind == "tally"))
                if not isinstance(frame.peek(use), Tensor):
                    continue
            ref, is_exact = self._follow(*start)
            if is_exact and use in calls:
                self._call(ref, calls.pop(use))
            elif is_exact and use.passed is not None and use.passed[0] in calls:
                calls[use.passed[0]][use.passed[1]] = ref
            elif is_exact and use.kind == "test":
                self._key.append(ref.value is None)
            else:
                for x in calls.pop(use, {}).values():
                    self._value(*x)
                self._use(ref)

    # Places.

    def _follow(self, ref: Ref, steps: Any, is_asked: bool = False) -> tuple[Ref, bool]:
        """Guard each step. The value where they end, and whether that is at the last of them."""
        scope = self._scope
        for index, step in enumerate(steps):
            x, route = ref.value, ref.route
            if isinstance(x, _STAGES) and x is not scope.stage:
                self._stage(x, route)
            is_known = isinstance(x, ModuleType) and package(x) in PURE
            if step == ALL and not is_known:
                self._all(ref)
            read = scope.owners.reader(x, step)
            value = read and read(x, step)
            # What is made anew at each reading cannot be guarded, but what it is made from can.
            if read is None or not places.same(read(x, step), value):
                self._note(steps[index + (step == ALL) :])
                return ref, False
            new = _spelt(ref, step)._replace(value=value)
            is_method = isinstance(value, MethodType) and value.__self__ is x
            is_field = _is_frozen(x) and step in x.__dataclass_fields__
            if ref.place and not isinstance(x, CellType):
                self._meet(x)
            if not is_known and not (is_method and not scope.owners.wrote(value.__func__)):
                self._guard(read, x, step, new.place)
                is_code = callable(value) or isinstance(value, ModuleType)
                if not (is_asked or is_field or is_code or isinstance(x, tuple | enum.Enum)):
                    self._can_go_stale(f"reads `{new.place}`")
            if is_method and step not in getattr(x, "__dict__", ()):
                new = new._replace(route=route)
                if "super" in {*scope.mentions, *getattr(value, "__code__", _NO_CODE).co_names}:
                    for base in definitions(type(x), step)[1:]:
                        self._call(Ref(getattr(base, "fget", base), new.place), {0: ref})
            elif route is not None and isinstance(value, (float, tuple, Recipe)):
                if type(x) is tuple or (is_field and isinstance(x, Recipe)):
                    new = new._replace(route=(*route, step if is_field else step[0] % len(x)))
            ref = new
            if read is places.getter and is_method:
                self._note(steps[index + 1 :])
                return ref, False
        return ref, True

    def _read(self, ref: Ref, name: str, is_asked: bool = False) -> None:
        self._key.append(name)
        found = self._follow(ref, (name,), is_asked)[0]
        if is_asked and package(fn := getattr(found.value, "__func__", None)) == "funcopt":
            self._key.append(fn.__code__)  # a default, which reads only what is asked anyway
        else:
            self._use(found)

    def _use(self, ref: Ref) -> None:
        self._call(ref, {}) if isinstance(ref.value, MethodType) else self._value(*ref)

    def _all(self, ref: Ref) -> None:
        x = ref.value
        if type(x) not in PLAIN and self._meet(x, (ALL, ref.route)):
            bases = filter(self._scope.owners.wrote, type(x).__mro__)
            for name in {**places.fields(x), **{k: 0 for base in bases for k in vars(base)}}:
                if name[:2] != "__" and name != "_abc_impl":
                    self._read(ref, name)
            if hasattr(x, "__dict__"):
                self._guard(places.entries, vars(x), False, ref.place)

    def _note(self, steps: Any) -> None:
        names = self._scope.names
        names |= {x: x for x in steps if type(x) is Maybe or (type(x) is str and x not in names)}

    def _guard(self, read: Any, holder: Any, step: Any, place: str) -> Any:
        value = read(holder, step)
        if (id(holder), read, step) not in self._done:
            self._done.add((id(holder), read, step))
            self.guards.append(Guard(read, holder, step, value, place, self._scope.stage))
        return value

    def _can_go_stale(self, reason: str, is_unknown: bool = False) -> None:
        self.stale.setdefault(id(self._scope.stage), (self._scope.stage, reason))
        self.shareable &= not is_unknown


_NO_CODE = (lambda: None).__code__


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "funcopt"


@functools.cache
def _own_containers(kind: type) -> set[str]:
    """The fields that a built-in class declares as dicts or lists. Nothing changes those."""
    hints = {k: x for base in kind.__mro__ for k, x in getattr(base, "__annotations__", {}).items()}
    return {name for name, hint in hints.items() if str(hint).startswith(("dict", "list"))}


def _is_frozen(x: Any) -> bool:
    return getattr(getattr(type(x), "__dataclass_params__", None), "frozen", False)


def _has(x: Any, name: str) -> bool:
    """It asks no `__getattr__` but a module's, since one may make up an answer for any name."""
    if type(name) is Maybe or name in getattr(x, "__dict__", ()):
        return True
    is_defined = bool(definitions(x if isinstance(x, type) else type(x), name))
    return is_defined or (isinstance(x, nn.Module) and hasattr(x, name))


def _reads_its_object(fn: Any, x: Any) -> bool:
    """Whether a library's function is a method whose code tells best what it reads of `x`."""
    is_walked = isinstance(x, (Tensor, *_CONTAINERS, *GENERATORS))
    is_generic = fn.__globals__ is vars(nn.modules.module)
    return not is_walked and not is_generic and fn in definitions(type(x), fn.__name__)


def _spelt(ref: Ref, step: Any) -> Ref:
    if isinstance(step, tuple):
        return Ref(None, f"{ref.place}[{step[0]!r}]" if ref.place else step[0])
    return Ref(None, ref.place if step in ("cell_contents", ...) else f"{ref.place}.{step}")

"""One walk over a chain's stages, which hands what users wrote to a `Reader`."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from funcopt._base import pytrees
from funcopt._core.protocol import BaseStage, GradientTransformation
from funcopt._core.recipes import Recipe
from funcopt._core.stage import Pure
from funcopt._engine.guards import places
from funcopt._engine.guards.findings import PLAIN, Findings
from funcopt._engine.guards.origins import package
from funcopt._engine.guards.reader import Reader, Route
from funcopt.schedules._base import Schedule


class Walk(Findings):
    """A chain as a trace sees it.

    A built-in class may name in `_traced_fields` the only fields that its step reads, and in
    `_as_written` those whose functions and stages it runs through `callback`.

    Attributes:
        key: Equal for two chains if one trace serves both, given `floats`, `tensors` and `objects`.
        floats: The float fields of frozen stages and schedules, unless zero or not finite.
        is_opaque: Whether it has a plain stage, or a tensor that `with_values` cannot replace.
    """

    def __init__(self, tx: GradientTransformation) -> None:
        super().__init__()
        self._floats: dict[Any, float] = {}  # by route
        self._tensors: dict[int, tuple[int, Tensor]] = {}
        self._objects: dict[int, tuple[int, Any]] = {}
        self._stage: Any = None  # the innermost, and the reader of its users' code
        self._reader: Reader | None = None
        self._open: set[int] = set()
        self._cycles: set[int] = set()
        self._routes: dict[Any, int] = {}  # to each tensor, with its number
        self._masks: dict[Any, Any] = {}  # as they are now, since a backward pass is traced later
        self.is_opaque = False
        self._visit(tx, "self", ())
        self.key, self.floats = tuple(self.parts), list(self._floats.values())
        self.tensors = [x for _, x in self._tensors.values()]
        self._below = [x for _, x in self._objects.values()][1:]
        self._root: Callable[[], Any] = lambda: tx
        self._objects, self._met = {}, {}

    @property
    def objects(self) -> list[Any]:
        """The stages, the schedules, and the functions that run as written."""
        return [self._root(), *self._below]

    def loosen(self) -> None:
        """Hold the chain weakly, so that it may hold this."""
        self._root = weakref.ref(self._root())

    def with_values(self, floats: Sequence[Any], tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
        """A copy of the chain, and its `objects`. A list that is empty replaces nothing."""
        new, copies = self._masks | dict(zip(self._floats, floats)), {}
        new |= {route: tensors[k] for route, k in self._routes.items() if tensors}
        on_the_way = {route[:n] for route in new for n in range(len(route))}

        def copy(x: Any, route: tuple[Any, ...]) -> Any:
            if route not in on_the_way:
                return new.get(route, x)
            if type(x) is tuple:
                return tuple([copy(y, (*route, k)) for k, y in enumerate(x)])
            if type(x) is dict:
                return {k: copy(y, (*route, k)) for k, y in x.items()}
            copies[id(x)] = made = object.__new__(type(x))
            for name, y in places.fields(x).items():
                object.__setattr__(made, name, copy(y, (*route, name)))
            return made

        return copy(self._root(), ()), [copies.get(id(x), x) for x in self.objects]

    def _visit(self, x: Any, place: str, route: Route, as_written: bool = False) -> None:
        kind = type(x)
        if kind is float and route and type(route[-1]) is str and x and math.isfinite(x):
            self._floats[route] = x
            self.parts.append(float)
        elif kind in PLAIN:
            self.parts.append((kind, repr(x) if kind in (float, complex) else x))
        elif kind is tuple:
            self.parts.append(len(x))
            for index, entry in enumerate(x):
                self._visit(entry, place, route and (*route, index), as_written)
        elif isinstance(x, Tensor):
            self.parts.append((number := _number(self._tensors, x), places.form(x)))
            self._routes[route], self.is_opaque = number, self.is_opaque or not route
            self.by_identity(getattr(x, "device_mesh", Tensor))
            if self._reader is not None:
                self._reader.take(x, place, None)
        elif as_written and not isinstance(x, Schedule):
            self._as_written(x)
        elif isinstance(x, GradientTransformation):
            self._transformation(x, place, route)
        else:
            self._object(x, place, route)

    def _transformation(self, x: Any, place: str, route: Route) -> None:
        is_traced = isinstance(x, (BaseStage, Pure))
        if not is_traced:
            self._as_written(x)
            self.is_opaque = True
        if id(x) in self._open:  # reached from its own code, it is not the copy that is traced
            return self._cycles.add(id(x))
        if self._reader is not None and not _is_built_in(x):
            return self._object(x, place, route)  # the code that holds it may read it as well
        if not is_traced:
            return None
        outer = self._stage, self._reader
        self._stage, self._reader = x, None
        self._open.add(id(x))
        self._object(x, "self", route)
        if self._reader is not None:
            self._reader.finish()
        sees_floats = self._reader is not None and self._reader.sees_floats
        if route is not None and (sees_floats or id(x) in self._cycles):
            below = [known for known in self._floats if known[: len(route)] == route]
            self.parts.append(tuple([self._floats.pop(known) for known in below]))
        self._open.remove(id(x))
        self._stage, self._reader = outer
        return None

    def _object(self, x: Any, place: str, route: Route) -> None:
        is_built_in = _is_built_in(x)
        if is_built_in or isinstance(x, Recipe):
            self.parts.append(_number(self._objects, x))
        if not is_built_in:
            is_tree = isinstance(x, dict | list) or places.is_registered(x)
            if route and is_tree and not self._users().computes:
                self._masks[route] = pytrees.unflatten(*pytrees.flatten(x)[::-1])
            return self._users().take(x, place, route)
        if type(x) is Pure:
            self._users().computes = True
            return self._visit(("pure", x._functions[1], x._keywords, x.properties), "update", None)
        fields = x._asdict() if hasattr(x, "_asdict") else vars(x)
        names = tuple([name for name in getattr(x, "_traced_fields", fields) if name != "_call"])
        written, own = getattr(x, "_as_written", ()), _own_containers(x.__class__)
        self.parts.append((type(x), names))
        for name in names:
            value, path = fields[name], None
            if route is not None and isinstance(x, Recipe):
                path = *route, name
            if name in own and isinstance(value, dict):
                self._visit(tuple(value), name, None)
                for key, entry in value.items():
                    self._visit(entry, str(key), path and (*path, key), name in written)
            elif name in own:
                self._visit(tuple(value), name, None, name in written)
            else:
                self._visit(value, name, path, name in written)

    def _as_written(self, x: Any) -> None:
        """Such code sees changes by itself. A trace knows only what a stage says of itself."""
        fn = getattr(x, "_functions", [x])[-1] if isinstance(x, GradientTransformation) else x
        self.parts.append(("as written", _number(self._objects, x), getattr(fn, "__code__", None)))
        for stage in x._walk() if isinstance(x, GradientTransformation) else ():
            self.meet(type(stage))
            self._visit((stage._own_extras(), *vars(stage._known).values()), "", None, True)

    def _users(self) -> Reader:
        self._reader = self._reader or Reader(self, self._stage, self._visit)
        return self._reader


def _number(known: dict[int, tuple[int, Any]], x: Any) -> int:
    return known.setdefault(id(x), (len(known), x))[0]


def _is_built_in(x: Any) -> bool:
    """Whether it is a part of a chain, and not an optimizer, its group or a fused step."""
    is_ours = package(type(x)) == "funcopt"
    return is_ours and not (isinstance(x, Optimizer | Mapping) or hasattr(type(x), "explain"))


@functools.cache
def _own_containers(kind: type) -> set[str]:
    """The fields that a built-in class declares as dicts or lists. Nothing changes those."""
    hints = {k: x for base in kind.__mro__ for k, x in getattr(base, "__annotations__", {}).items()}
    return {name for name, hint in hints.items() if str(hint).startswith(("dict", "list"))}

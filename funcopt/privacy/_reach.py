"""Find the modules, containers and variables that a loss can reach, and what is bound in them.

No operator shows `self.mean = ...`, so bindings are noted before the loss runs and compared after.
"""

import contextlib
import functools
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from funcopt._base.compat import privacy as compat
from funcopt.privacy import _records

ABSENT: Any = object()

# A loss may capture a whole data set, so a long container is taken for data unless a module holds
# it, and only so many entries and objects are looked at. Modules are followed, however many.
_LONGEST = 64
_MOST_ENTRIES = 500
_MOST_OBJECTS = 2000

_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "optree", "transformers", "_pytest"}


def _never(key: Any) -> bool:
    return False


class Change(NamedTuple):
    key: Any
    old: Any
    new: Any


class Table:
    """Names and the values bound to them, with what those were at the last `accept`.

    `owner` is the table of attributes of the module that this one belongs to, if any.
    """

    of_module = False  # whether it is a module's attributes, parameters, buffers or children
    registered = False  # whether it is a module's parameters or buffers

    def __init__(self, holder: Any, path: str, owner: "Table | None") -> None:
        self.holder, self.path, self.owner = holder, path, owner
        self.is_saved: Callable[[Any], bool] = _never  # whether a name is in `state_dict`
        self.first = self.last = self.read()

    def read(self) -> dict:
        return dict(self.holder)

    def write(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.holder[key]
        else:
            self.holder[key] = value

    def name(self, key: Any) -> str:
        return f"{self.path}.{key}" if self.path else str(key)

    def changes(self, since: dict) -> list[Change]:
        now = self.read()
        if not (now or since):
            return []
        if now.keys() == since.keys() and all(map(operator.is_, now.values(), since.values())):
            return []
        found = ((k, since.get(k, ABSENT), now.get(k, ABSENT)) for k in since | now)
        return [Change(key, old, new) for key, old, new in found if old is not new]

    def accept(self) -> None:
        self.last = self.read()

    def undo(self, changes: list[Change]) -> None:
        for key, old, _ in reversed(changes):
            self.write(key, old)
        if changes:
            self.accept()


class _Sequence(Table):
    def read(self) -> dict:
        return dict(enumerate(tuple(self.holder)))  # At once, since a thread may be appending.

    def write(self, key: Any, value: Any) -> None:
        # If a queue has moved up, the old entry is still in it, and the new one has only to go.
        is_unique = type(value) not in _SCALARS and sum(x is value for x in self.last.values()) < 2
        has_moved = is_unique and any(x is value for x in tuple(self.holder))
        super().write(key, ABSENT if has_moved else value)


class _Attributes(Table):
    """Some attributes of an object that has no `__dict__` to show them."""

    def __init__(self, holder: Any, path: str, owner: Table | None, names: Collection[str]) -> None:
        self.names = names
        super().__init__(holder, path, owner)

    def read(self) -> dict:
        return {name: getattr(self.holder, name, ABSENT) for name in self.names}

    def write(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            delattr(self.holder, key)
        else:
            setattr(self.holder, key, value)


class _Globals(Table):
    """The global variables that one function names."""

    def __init__(self, holder: dict, names: Collection[str]) -> None:
        self.names = names
        super().__init__(holder, "", None)

    def read(self) -> dict:
        return {name: self.holder[name] for name in self.names if name in self.holder}


class _Cells(Table):
    """The variables that a function closes over."""

    def read(self) -> dict:
        found = {}
        for name, cell in self.holder.items():
            with contextlib.suppress(ValueError):  # It is not bound yet.
                found[name] = cell.cell_contents
        return found

    def write(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.holder[key].cell_contents
        else:
            self.holder[key].cell_contents = value


class Reach:
    """The tables and tensors that can be reached from `root`, nearest first."""

    def __init__(self, root: Any) -> None:
        self.tables: list[Table] = []
        self.tensors: list[tuple[Tensor, Table | None, Any]] = []
        self.has_compiled_code = False
        self._seen: dict[int, Any] = {}
        self._entries = _MOST_ENTRIES
        self._pending: deque[tuple[Any, str, Table | None]] = deque([(root, "loss_fn", None)])
        budget = _MOST_OBJECTS
        while self._pending:
            node, path, owner = self._pending.popleft()
            if id(node) in self._seen:
                continue
            self._seen[id(node)] = node
            if isinstance(node, nn.Module):
                self._module(node, path)
            elif budget:
                budget -= 1
                self._object(node, path, owner)

    def _add(self, table: Table, skip: Collection = ()) -> Table:
        self.tables.append(table)
        for key, value in table.first.items():
            if type(value) not in _SCALARS and key not in skip:
                if isinstance(value, Tensor):
                    self.tensors.append((value, table, key))
                else:
                    self._pending.append((value, table.name(key), table.owner))
        return table

    def _follow(self, values: Collection, path: str, owner: Table | None) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self.tensors.append((value, None, path))
            elif type(value) not in _SCALARS:
                self._pending.append((value, path, owner))

    def _follow_class(self, node: Any, path: str) -> None:
        if _is_users(type(node).__module__):
            self._pending.append((type(node), path, None))

    def _module(self, module: nn.Module, path: str) -> None:
        self.has_compiled_code |= compat.is_compiled(module)
        own = Table(vars(module), path, None)
        own.owner, start = own, len(self.tables)
        self._add(own, skip=compat.MODULE_INTERNALS)
        parameters, buffers, children, unsaved = compat.module_tables(module)
        if isinstance(parameters, dict):
            for holder in (parameters, buffers):
                table = self._add(Table(holder, path, own))
                table.registered, table.is_saved = True, lambda key: key not in unsaved
            self._add(Table(children, path, own)).is_saved = lambda key: True
        else:
            names = compat.scripted_attributes(module)
            table = self._add(_Attributes(module, path, own, names))
            table.is_saved = lambda key: key in parameters or key in buffers
            self._pending += [(child, f"{path}.{key}", None) for key, child in children.items()]
        for table in self.tables[start:]:
            table.of_module = True
        self._follow(compat.module_hooks(module), path, None)
        self._follow_class(module, path)

    def _object(self, node: Any, path: str, owner: Table | None) -> None:
        if isinstance(node, (dict, list, deque, tuple)):
            if len(node) > _LONGEST and not (owner or _holds_modules(node)):
                return
            is_constant = type(node) is tuple and _SCALARS.issuperset(map(type, node[:_LONGEST]))
            if is_constant or not self._has_room(len(node)):
                return
            if isinstance(node, tuple):
                self._follow(node, path, owner)
            else:
                self._add((Table if isinstance(node, dict) else _Sequence)(node, path, owner))
        elif isinstance(node, types.FunctionType):
            self._function(node, path)
        elif isinstance(node, types.MethodType):
            self._follow([node.__self__, node.__func__], path, owner)
        elif isinstance(node, functools.partial):
            self._follow([node.func, *node.args, node.keywords], path, owner)
        elif isinstance(node, staticmethod | classmethod):
            self._follow([node.__func__], path, owner)
        elif isinstance(node, type):
            if _is_users(node.__module__):
                names = [n for n, x in vars(node).items() if x is None or isinstance(x, Tensor)]
                self._add(_Attributes(node, node.__name__, None, names))
                rest = [x for n, x in vars(node).items() if n == "__call__" or n[:2] != "__"]
                self._follow([*rest, *node.__bases__], node.__name__, None)
        elif not isinstance(node, types.ModuleType):
            if type(node).__dictoffset__ and isinstance(vars(node), dict):
                if self._has_room(len(vars(node))):
                    self._add(Table(vars(node), path, owner))
            elif _is_users(type(node).__module__):
                names = list(_records.attributes(node))
                if self._has_room(len(names)):
                    self._add(_Attributes(node, path, owner, names))
            self._follow_class(node, path)

    def _has_room(self, entries: int) -> bool:
        if entries >= self._entries:
            return False
        self._entries -= entries + 1
        return True

    def _function(self, function: types.FunctionType, path: str) -> None:
        self.has_compiled_code |= compat.is_compiled(function)
        if function.__closure__:
            self._add(
                _Cells(dict(zip(function.__code__.co_freevars, function.__closure__)), "", None)
            )
        if not _is_users(function.__globals__.get("__name__")):
            return
        self._follow([*(function.__defaults__ or ()), function.__kwdefaults__], path, None)
        names = dict.fromkeys(_names(function.__code__))
        self.has_compiled_code |= {"torch", "compile"} <= names.keys()
        for value in self._add(_Globals(function.__globals__, names)).first.values():
            if isinstance(value, types.ModuleType) and _is_users(value.__name__):
                self._add(_Globals(vars(value), names))


def _holds_modules(node: Any) -> bool:
    if isinstance(node, dict):
        return any(isinstance(x, nn.Module) for x in itertools.islice(node.values(), 1))
    return isinstance(node[0], nn.Module)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES

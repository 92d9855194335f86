"""Copying a call's arguments out of Dynamo, which guards all that is read on the way."""

import builtins
import enum
import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.compat import dynamo
from funcopt._base.compat.dynamo import Variable
from funcopt._core.protocol import GradientTransformation
from funcopt._core.recipes import Recipe
from funcopt._distributed import layout as _layout
from funcopt._engine.guards import places
from funcopt._engine.guards.bytecode import names_of
from funcopt._engine.guards.findings import PLAIN
from funcopt._engine.guards.origins import is_pure, package
from funcopt._engine.trace.errors import AsWritten

_DEEPEST = 60
# What a mask may ask of a leaf, but an operator's inputs do not keep.
NOT_KEPT = {"requires_grad", "grad", "is_leaf", "Parameter"}


def _as_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    return torch.ones((), dtype=dtype, device="cpu") * number


@dataclass(frozen=True)
class Varying:
    """A part of a chain that holds a number which may change. It is `make(parts)`."""

    make: Callable[[list[Any]], Any] | None  # None for the number; its part is then its index
    parts: list[Any]


def settled(x: Any, numbers: list[Any]) -> Any:
    if type(x) is not Varying:
        return x
    return x.make([settled(y, numbers) for y in x.parts]) if x.make else numbers[x.parts[0]]


def _built(make: Any, parts: list[Any], *first: Any) -> Any:
    make = functools.partial(make, *first)
    return Varying(make, parts) if Varying in map(type, parts) else make(parts)


class Snapshot:
    """Its copies hold nothing of the user's but classes, code and constants.

    Attributes:
        parts: All that was read, in order.
        inputs: For each fake tensor in the copies, the variable for its local tensor. One with a
            `number` stands for a Python number, which may change.
        numbers: Those that stand for numbers in the chain, whose copy is then `Varying`.
        wholes: For each, the variable that was copied.
        is_dynamic: Whether later calls may have other sizes or numbers.
    """

    def __init__(self, frame: dynamo.Frame) -> None:
        self.frame, self.mode = frame, dynamo.fake_mode()
        self.parts: list[Any] = []
        self.inputs: dict[Any, Variable] = {}
        self.wholes: dict[Any, Variable] = {}
        self.numbers: list[Any] = []
        self.is_dynamic = False
        self._fakes: dict[int, tuple[int, Any]] = {}

    def copy(self, x: Variable, within: type | None = None, depth: int = 0) -> Any:
        """`within` is None in a tree, `Recipe` in a chain, and `FunctionType` in its functions."""
        frame, kind = self.frame, x.python_type()

        def each(found: Any, within: type | None = within) -> list[Any]:
            found = found if type(found) is list else frame.items(found)
            self.parts.append(len(found))
            return [self.copy(y, within, depth + 1) for y in found]

        if issubclass(kind, Tensor) and within is not FunctionType:
            return self._tensor(x)
        self.parts.append(kind)
        if depth > _DEEPEST:
            raise AsWritten("it is nested too deeply")
        if kind in (int, float) and dynamo.example(x) is not None:
            if within is None:
                return self._number(x, kind)
            if kind is float or within is FunctionType:  # a stage's own ints set its form
                self.numbers.append(self._number(x, kind))
                return Varying(None, [len(self.numbers) - 1])
        if kind in PLAIN:
            return self._constant(x)
        if kind in (dict, OrderedDict):
            keys = each(x, FunctionType)
            values = each(frame.call(lambda x: x.values(), x))
            return _built(lambda values: kind(zip(keys, values)), values)
        if kind in (list, tuple, set, frozenset, torch.Size):
            return _built(kind, each(x))
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return _built(tuple.__new__, each(x), kind)
        if within is None:
            raise AsWritten(f"a tree holds a {kind.__name__}")
        if kind is functools.partial:
            held = each([frame.call(getattr, x, k) for k in ("func", "args", "keywords")])
            return _built(lambda held: kind(held[0], *held[1], **held[2]), held)
        if kind is FunctionType and not _is_library(getattr(x, "fn", None)):
            code, scope, held = frame.function(x)
            used = names_of(code)
            read = [name for name in used.variables if name not in code.co_freevars]
            held += frame.items(frame.call(eval(f"lambda: [{', '.join(read)}]", scope)))
            if used.effects or used.imports or used.optional or NOT_KEPT & {*used.attributes}:
                raise AsWritten(f"{code.co_name} does more than a copy of it would")
            self.parts.append(code)
            return _built(_function, each(held, FunctionType), code, scope.get("__name__"), read)
        is_ours = package(kind) == "funcopt" and not issubclass(kind, GradientTransformation)
        if issubclass(kind, Recipe) or (is_ours and not issubclass(kind, enum.Enum)):
            before, assigned = frame.assigned(x)
            self.parts += (names := sorted({*places.fields(before), *assigned} - {"_call"}))
            return _built(_object, each([frame.call(getattr, x, k) for k in names]), kind, names)
        if not _is_fixed(dynamo.peek(x)):
            raise AsWritten(f"the chain holds a {kind.__name__}")
        return self._constant(x)

    def _constant(self, x: Variable) -> Any:
        self.parts.append(found := self.frame.constant(x))
        return found

    def _number(self, x: Variable, kind: type) -> Any:
        dtype = torch.int64 if kind is int else torch.float64
        made = self._tensor(self.frame.call(_as_tensor, x, dtype))
        made.number, self.is_dynamic = dynamo.hint(dynamo.example(x)), True
        return made

    def _tensor(self, x: Variable) -> Any:
        example = dynamo.example(x)
        if example.requires_grad and torch.is_grad_enabled():
            raise AsWritten("autograd must see it")
        if id(example) not in self._fakes:
            self._fakes[id(example)] = len(self._fakes), self._fake(x, example)
        self.parts.append(self._fakes[id(example)][0])
        return self._fakes[id(example)][1]

    def _fake(self, x: Variable, example: Any) -> Any:
        layout, given = None, x
        known: Any = dynamo.hint
        if _layout.is_sharded(example):
            known = int  # which guards a size
            whole = torch.Size(map(int, example.shape)), tuple(map(int, example.stride()))
            layout = _layout.Layout(example.device_mesh, tuple(example.placements), *whole)
            x, example = self.frame.call(_layout.local, x), _layout.stored(example)
        if x.python_type() not in (Tensor, torch.nn.Parameter) or not dynamo.is_ordinary(example):
            raise AsWritten("kernels cannot read a leaf")
        form = tuple(map(known, example.shape)), tuple(map(known, example.stride()))
        self.is_dynamic |= layout is None and not all(type(n) is int for n in example.shape)
        self.parts.append((*form, example.dtype, example.device, layout))
        with self.mode:
            made = torch.empty_strided(*form, dtype=example.dtype, device=example.device)
            made = _layout.assemble(made, layout)
        self.inputs[made], self.wholes[made] = x, given
        return made


def _function(code: Any, module: Any, read: list[str], held: list[Any]) -> Any:
    cells = held[2 : len(held) - len(read)]
    scope = dict(zip(read, held[2 + len(cells) :]), __name__=module, __builtins__=builtins)
    made = FunctionType(code, scope, None, held[0], tuple(map(CellType, cells)))
    made.__kwdefaults__ = held[1]
    return made


def _object(kind: type, names: list[str], values: list[Any]) -> Any:
    made: Any = object.__new__(kind)
    for name, x in zip(names, values):
        object.__setattr__(made, name, x)
    return made


def _is_library(x: Any) -> bool:
    return x is not None and is_pure(x) and "<locals>" not in getattr(x, "__qualname__", "")


def _is_fixed(x: Any) -> bool:
    """Whether an object does the same for as long as it is the same object."""
    if isinstance(x, type):
        is_data = issubclass(x, tuple | enum.Enum | Recipe)
        return is_data or (is_pure(x) and not issubclass(x, torch.nn.Parameter))
    if isinstance(x, FunctionType | BuiltinFunctionType | ModuleType):
        return _is_library(x) and isinstance(getattr(x, "__self__", None), ModuleType | None)
    return isinstance(x, enum.Enum) or checks.is_group(x) or hasattr(x, "get_coordinate")

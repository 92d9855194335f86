"""Symbolic floats, so that one trace serves chains that differ in their hyperparameters.

A symbol passes for a float, but is no subclass of it, so nothing can read its value unseen. All
that is done with it goes on a tape, which is played again for each new chain. A float that comes of
it is a new symbol. Any other result, such as a comparison's, is a guard: it must come out the same.
To *pin* a symbol is to guard its exact value, which answers every use that is not followed.
"""

import math
import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import numpy as np
import torch

from funcopt._base import pytrees
from funcopt._base.compat.engine import is_intercepted
from funcopt._engine.ir.nodes import HALVES, Builder, Expr, Node, Setting, bits_of

# These operators of a tensor are written in Python, but hand their argument straight to C++.
_OPERATORS = "__rsub__", "__rdiv__", "__rtruediv__", "__rpow__", "__pow__", "pow", "pow_"
_PINNING = "hash", "repr", "str", "format", "int", "round", "floor", "ceil", "trunc"


class Tape:
    """What a trace did with `floats`. A value is known by its place: theirs, then each step's."""

    def __init__(self, floats: Sequence[float]) -> None:
        self.values: list[Any] = list(floats)
        self._inputs, self.is_open = len(floats), True
        self._places: dict[Any, int] = {}
        self._steps: list[tuple[Any, tuple[int, ...], Any]] = []

    def symbols(self) -> list["Symbol"]:
        return [Symbol(self, place) for place in range(self._inputs)]

    def _place(self, x: Any) -> int:
        if type(x) is Symbol and x.tape is self:
            return x.place
        x = pinned(x)
        return self._record((type(x), repr(x)), None, (), x)

    def _record(self, key: Any, fn: Any, operands: tuple[int, ...], value: Any) -> int:
        if key not in self._places:
            self._places[key] = len(self.values)
            self.values.append(value)
            self._steps.append((fn, operands, value))
        return self._places[key]

    def apply(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`, for a pure function of symbols and plain values."""
        if not self.is_open:
            return fn(*[x.hint if type(x) is Symbol and x.tape is self else x for x in args])
        operands = tuple(map(self._place, args))
        try:
            value = fn(*[self.values[k] for k in operands])
        except (ArithmeticError, ValueError):  # the formula may catch it, and go another way
            list(map(pinned, args))
            raise
        place = self._record((fn, operands), fn, operands, value)
        return Symbol(self, place) if type(value) is float else value

    def play(self, floats: Sequence[float]) -> list[Any] | None:
        """All the values for other floats, or None if the trace does not hold for those."""
        values = list(floats)
        for fn, operands, traced in self._steps:
            try:
                value = traced if fn is None else fn(*[values[k] for k in operands])
            except (ArithmeticError, ValueError):
                return None
            if type(value) is not float if type(traced) is float else value != traced:
                return None
            values.append(value)
        return values


class Symbol(torch.SymFloat):
    """A float of a trace. torch hands it on to the tracer, or else calls `guard_float`."""

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape, self.place = tape, place

    __class__ = property(lambda _: float)  # type: ignore[assignment]
    node = property(lambda self: self)  # type: ignore[assignment]

    def is_float(self) -> bool:
        return True

    def guard_float(self, *_: Any) -> float:
        return float.fromhex(self.tape.apply(float.hex, self))

    __float__ = guard_float

    @property
    def hint(self) -> float:
        """Its value, unguarded. That may decide nothing but a result's shape and dtype."""
        return self.tape.values[self.place]  # type: ignore[no-any-return]

    def log(self) -> Any:
        return self.tape.apply(math.log, self)

    def __reduce_ex__(self, _: Any) -> Any:
        return float, (float(self),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(float(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map(pinned, args), **kwargs)

    @classmethod
    def __torch_function__(cls, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """C++ may wrap a SymFloat in a tensor of NaN, which only the tracer knows to unwrap."""
        is_native = isinstance(fn, BuiltinFunctionType | MethodDescriptorType)
        is_followed = is_intercepted() and (is_native or fn.__name__ in _OPERATORS)
        args, kwargs = each(torch.SymFloat if is_followed else float, (args, kwargs or {}))
        return fn(*args, **kwargs)


def _followed(fn: Callable[..., Any], swapped: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        if any(isinstance(x, torch.Tensor) for x in others):
            return NotImplemented
        args = (*others, self) if swapped else (self, *others)
        is_plain = all(type(x) in (Symbol, float, int, bool) for x in others)
        return self.tape.apply(fn, *args) if is_plain else fn(*map(pinned, args))

    return method


def _pinning(name: str) -> Any:
    return property(lambda self: getattr(float(self), name))


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]:
    setattr(Symbol, f"__{_name}__", _followed(getattr(operator, _name)))
    setattr(Symbol, f"__r{_name}__", _followed(getattr(operator, _name), swapped=True))
for _name in ["neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"]:
    setattr(Symbol, f"__{_name}__", _followed(getattr(operator, _name)))
Symbol.__bool__ = _followed(bool)  # type: ignore[method-assign]
for _name in [*_PINNING, "divmod", "rdivmod"]:
    setattr(Symbol, f"__{_name}__", _pinning(f"__{_name}__"))
for _name in [name for name in vars(float) if not name.startswith("_")]:
    setattr(Symbol, _name, _pinning(_name))


class SymbolicBuilder(Builder):
    """It makes a symbol an input of the kernel."""

    def const(self, number: Any, dtype: torch.dtype) -> Expr:
        is_symbol = type(number) is Symbol and number.tape.is_open and dtype.is_floating_point
        if not (is_symbol and abs(number) <= torch.finfo(dtype).max):
            return super().const(pinned(number), dtype)
        wide = torch.float32 if dtype in HALVES else dtype
        setting: Any = Setting(number.place, wide, bits_of(number.hint, wide))
        return self.add(Node("setting", wide, (), setting)).to(dtype)


def recipe(x: Symbol) -> Callable[[Any], float]:
    return lambda given, place=x.place: given.floats[place]  # type: ignore[misc]


# torch's profiler asks this of an operation's arguments.
Symbol.str = lambda self: repr(self.hint)  # type: ignore[attr-defined]


def pinned(x: Any) -> Any:
    return float(x) if type(x) is Symbol else x


def each(fn: Callable[[Symbol], Any], tree: Any) -> Any:
    """`tree` with `fn(symbol)` for each symbol, be it bare or as torch has wrapped it."""
    return pytrees.map_kind(lambda x: fn(x.node), torch.SymFloat, tree)

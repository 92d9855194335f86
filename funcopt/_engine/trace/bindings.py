"""What a trace takes from its chain, and how to take the same from another with an equal key.

The trace runs on a copy of the chain, with symbols for its floats. What it keeps for later steps
is turned into a *recipe*, a function of the chain at hand, so that an executable holds nothing of
the user's. If that cannot be done, the executable is *private* to the chain that was traced.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, pytrees
from funcopt._base.compat.engine import FakeTensor, is_operator_or_placement
from funcopt._core.recipes import Recipe as Data
from funcopt._distributed import layout as _layout
from funcopt._engine.guards.origins import package
from funcopt._engine.ir import lowering
from funcopt._engine.trace import numbers
from funcopt._engine.trace.numbers import Symbol, Tape

_PLAIN = type(None), bool, int, float, complex, str, bytes, slice, range, type(...)
_PLAIN_IN_TORCH = torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size
_PRODUCTS = "addmm", "addmv", "baddbmm"
_POWERS = 0, 1, 2, 3, 0.5, -0.5, -1, -2  # which torch works out otherwise


class Given(NamedTuple):
    """A chain's objects and tensors, as its walk lists them, and the values of the tape."""

    objects: Sequence[Any]
    tensors: Sequence[Tensor]
    floats: Sequence[float]


Recipe = Callable[[Given], Any]


def is_plain(x: Any) -> bool:
    """Whether it is data that keeps nothing else alive, and that its `repr` tells in full."""
    if isinstance(x, tuple | list | frozenset):
        return set(map(type, x)).issubset(_PLAIN) or all(map(is_plain, x))
    if type(x) is dict:
        return is_plain(list(x.items()))
    return type(x) in (*_PLAIN, *_PLAIN_IN_TORCH) or isinstance(x, enum.Enum)


def _is_ours(x: Any) -> bool:
    return package(x) in ("funcopt", "optree", "torch")


class Bindings:
    """`chain` is a `Walk`.

    Attributes:
        is_implicit: Whether the call can run as written, and so must, where the engine falters.
        began: The time before which a proxy is another trace's.
        has_effects: Whether the step draws or communicates, so that no part may be taken twice.
    """

    def __init__(self, chain: Any, is_implicit: bool) -> None:
        self.is_implicit = is_implicit
        self.is_private, self.has_effects = not chain.shareable, False
        self.tape = Tape([] if self.is_private else chain.floats)
        self._chain, self.began = chain, FakeTensor.now()
        self.given = Given(chain.objects, chain.tensors, self.tape.values)
        self._places = {id(x): (n, k) for n in (0, 1) for k, x in enumerate(self.given[n])}
        self._copies: list[Any] = []  # so that their ids stay their own

    def chain_with(self, tensors: Sequence[Tensor] = ()) -> Any:
        """The chain to trace. `tensors` replace its own, which the executable otherwise holds."""
        tx, copies = self._chain.with_values(self.tape.symbols(), tensors)
        self._places |= {id(x): (0, k) for k, x in enumerate(copies)}
        self._copies += copies
        return tx

    def arguments(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Those of an operation, with symbols only if its result's form cannot depend on them."""
        leaves = pytrees.leaves((args, kwargs))
        self.is_private |= any(isinstance(x, torch.Generator | torch.ScriptObject) for x in leaves)
        if not any(isinstance(x, torch.SymFloat) for x in leaves):
            return args, kwargs
        name = op.overloadpacket.__name__.rstrip("_")
        is_followed = torch.Tag.pointwise in op.tags or lowering.is_known(op, args)
        is_followed |= op.namespace == "aten" and name in (*_PRODUCTS, "fill")
        if name == "pow" and isinstance(args[1], torch.SymFloat):
            is_followed = args[1].node not in _POWERS
        return numbers.each((lambda x: x) if is_followed else float, (args, kwargs))

    def constant(self, x: Any) -> Any:
        """A Python value that every step returns."""
        x = numbers.pinned(x)
        self.is_private |= not is_plain(x)
        return x

    def always(self, x: Any) -> Recipe:
        return self.recipe(x) or (lambda _: x)

    def recipe(self, x: Any, within: tuple[int, ...] = ()) -> Recipe | None:
        """How to make `x` for any chain; None if it stays as it is."""
        if type(x) is Symbol:
            return numbers.recipe(x)
        if (place := self._places.get(id(x))) is not None:
            return lambda given: given[place[0]][place[1]]
        if is_plain(x) or _is_global(x):
            return None
        parts, rebuild = ((), None) if id(x) in within else _taken_apart(x)
        self.is_private |= rebuild is None or (isinstance(x, Data) and not _is_ours(type(x)))
        recipes = [self.recipe(part, (*within, id(x))) for part in parts]
        if rebuild is None or not any(recipes):
            return None
        kept = [None if recipe else part for recipe, part in zip(recipes, parts)]
        return lambda given: rebuild(*[f(given) if f else x for f, x in zip(recipes, kept)])


def _is_global(x: Any) -> bool:
    """Whether it is the same for all chains. The cache sees to groups and meshes."""
    if isinstance(x, type | BuiltinFunctionType):
        return _is_ours(x)
    is_of_ranks = checks.is_group(x) or isinstance(x, _layout.Layout)
    return is_of_ranks or is_operator_or_placement(x) or package(type(x)) == "optree"


def _taken_apart(x: Any) -> tuple[Sequence[Any], Any]:
    """Its parts, and a function from other parts to its like, which holds on to none of these."""
    kind = type(x)
    if kind is MethodType and getattr(x.__self__, x.__name__, None) == x:
        return [x.__self__], lambda owner, name=x.__name__: getattr(owner, name)
    if kind is functools.partial:
        return (x.func, x.args, x.keywords), lambda f, a, k: functools.partial(f, *a, **k)
    if kind is FunctionType and package(x) == "funcopt":
        try:
            cells = [cell.cell_contents for cell in x.__closure__ or ()]
        except ValueError:  # one is not filled yet
            return (), None
        make = functools.partial(_function, x.__code__, x.__globals__)
        return [x.__defaults__, x.__kwdefaults__, *cells], make
    if kind is dict:
        return list(x.items()), lambda *items: dict(items)
    if kind in (tuple, list):
        return x, lambda *parts: kind(parts)
    if pytrees.is_named_tuple(x) and _is_ours(kind):
        return x, kind
    if isinstance(x, Data):
        own = {name: part for name, part in vars(x).items() if name != "_call"}
        return [own], functools.partial(_instance, kind)
    return (), None


def _function(code: Any, names: Any, defaults: Any, keywords: Any, *cells: Any) -> Any:
    made = FunctionType(code, names, None, defaults, tuple(map(CellType, cells)))
    made.__kwdefaults__ = keywords
    return made


def _instance(kind: type, fields: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(fields)
    return made

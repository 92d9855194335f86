"""Symbolic floats as 0-d tensors, since autograd's formulas and vmap's rules read a number."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcopt._engine.trace.numbers import Symbol, each

_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "lerp", "addcmul", "addcdiv", "where"}
_ARITHMETIC |= {"radd", "rsub", "rmul", "rdiv", "rtruediv", "lt", "le", "gt", "ge", "eq", "ne"}
_FILLS = "full", "full_like", "new_full"  # which neither looks at


class SymbolsAsTensors(TorchFunctionMode):
    """A symbol for which no tensor can stand is pinned."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[Any, Tensor] = {}

    def _tensor(self, x: Any, like: Tensor) -> Any:
        if type(x) is not Symbol:
            return x
        if (key := (x.place, like.dtype, like.device)) not in self._made:
            self._made[key] = torch.full((), cast(float, x), dtype=like.dtype, device=like.device)
        return self._made[key]

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if Symbol not in map(type, (*args, *kwargs.values())) or fn.__name__ in _FILLS:
            return fn(*args, **kwargs)
        name, tensors = fn.__name__.removeprefix("__").removesuffix("__"), _tensors(args)
        is_plain = {x.dtype for x in tensors} in ({torch.float32}, {torch.float64})
        if not (is_plain and name in _ARITHMETIC and set(kwargs) <= {"alpha", "value"}):
            args, kwargs = each(float, (args, kwargs))
            return fn(*args, **kwargs)
        args, factors = [
            [self._tensor(x, tensors[0]) for x in xs] for xs in (args, kwargs.values())
        ]
        if not factors:
            return fn(*args)
        if name == "add" and len(_tensors([*args, *factors])) == 3:  # it rounds once, as `add` does
            return torch.addcmul(*args, *factors)
        return fn(args[0], args[1] * factors[0], *args[2:])


def _tensors(args: Any) -> list[Tensor]:
    return [x for x in args if isinstance(x, Tensor) and x.dtype != torch.bool]

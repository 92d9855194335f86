"""Adding up many leaves' sums in one reduction.

Code as written sums each leaf and then adds or stacks the results, as does autograd for a scalar
that all leaves read. Taken as they come, those would make a program that grows with the leaves.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._engine.ir.graph import Op, Reduction, Value
from funcopt._engine.ir.program import SUM
from funcopt._engine.trace.proxies import Proxy, proxy

aten = torch.ops.aten

_KEEPING = aten.reshape.default, aten._to_copy.default


class _Sum(NamedTuple):
    """That of some reductions, and of a `rest` that is none."""

    reductions: tuple[Value, ...]
    rest: Tensor | None


class Sums:
    """`apply(op, *args, **kwargs)` traces an operation as it comes."""

    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply = apply
        self._sums: dict[Value, _Sum] = {}
        self._stacks: dict[Value, tuple[Sequence[Tensor], int]] = {}

    def apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else None
        if op is aten.add.Tensor and not kwargs and (made := self._added(args)) is not None:
            return made
        if op.overloadpacket is aten.sum and not kwargs and getattr(x, "value", 0) in self._stacks:
            parts, axis = self._stacks[args[0].value]
            axes = [k % args[0].ndim for k in (args[1:] and args[1]) or range(args[0].ndim)]
            if axes == [axis] and not any(args[2:]) and (made := self._added(parts)) is not None:
                return made
        made = self._apply(op, *args, **kwargs)
        if op is aten.stack.default:
            self._stacks[made.value] = [y.copy() for y in args[0]], (*args, 0)[1] % made.ndim
        known = self.sum_of(x) if op in _KEEPING and _is_alike(made, args[0]) else None
        if known and (known.rest is None or made.shape == args[0].shape):
            self._sums[made.value] = known
        return made

    def sum_of(self, x: Any) -> _Sum | None:
        if not isinstance(x, Proxy):
            return None
        value = x.value
        is_own = value.op is Op.REDUCE and value.arg.action == SUM
        return _Sum((value,), None) if is_own else self._sums.get(value)

    def _added(self, parts: Sequence[Any]) -> Tensor | None:
        first = parts[0]
        if not all(isinstance(x, Proxy) and x.shape == first.shape for x in parts):
            return None
        sums = [self.sum_of(x) or _Sum((), x.copy()) for x in parts]
        reductions = tuple([x for own in sums for x in own.reductions])
        if not (reductions and all(_is_alike(x, first) and x.dtype == first.dtype for x in parts)):
            return None
        rest = None
        for x in [own.rest for own in sums if own.rest is not None]:
            rest = x if rest is None else self._apply(aten.add.Tensor, rest, x)
        total = self._join(reductions, first.shape)
        made = proxy(total) if rest is None else self._apply(aten.add.Tensor, proxy(total), rest)
        made = self._apply(aten._to_copy.default, made, dtype=first.dtype)
        self._sums[made.value] = _Sum(reductions, rest)
        return made  # type: ignore[no-any-return]

    def _join(self, reductions: tuple[Value, ...], shape: torch.Size) -> Value:
        terms = [x for total in reductions for x in total.sources]
        runs = tuple([run for total in reductions for run in total.arg.runs])
        how = Reduction(SUM, None if math.prod(shape) > 1 else (0,) * len(terms), runs)
        return Value(Op.REDUCE, terms, how, shape, torch.float64, terms[0].device)


def _is_alike(x: Tensor, other: Tensor) -> bool:
    return x.dtype in (torch.float32, torch.float64) and x.device == other.device

"""Tracing torch code operation by operation, below `vmap` and autograd, which see it first.

The primitives on trees run as written, since those transformations know nothing of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat.transforms import bare, no_function_modes, no_levels, saved_for
from funcopt._core import samples
from funcopt._core.dispatch import eager
from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.trace.errors import AsWritten
from funcopt._engine.trace.operands import SymbolsAsTensors
from funcopt._engine.trace.proxies import Proxy
from funcopt._engine.trace.repeats import Repeats
from funcopt._engine.trace.sums import Sums
from funcopt._engine.trace.tracer import Tracer
from funcopt.tree import _leafwise

aten = torch.ops.aten


class PlainTracer(Tracer):
    """It is `_leafwise`'s `follower`, and not its `tracer`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._in_formula = True
        self.branched: list[Value] = []
        self.replaced: dict[int, Value] = {}  # for each result that is donated, its input
        self._sums = Sums(self._as_it_comes)
        self._repeats = Repeats(self.operations, self._in_full, self._is_special)
        self._expanded: dict[Value, Proxy] = {}  # what each repeats, with as many axes

    def follow(self, step: Callable[[], Any]) -> Any:
        before = _leafwise.active.follower
        try:
            _leafwise.active.follower = self
            with eager(), SymbolsAsTensors():
                return super().follow(step)
        finally:
            _leafwise.active.follower = before

    def _turn(self, tracer: Any, on: bool) -> None:
        self._interceptor.turn(on)

    def _intercept(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with no_function_modes():
            return self._repeats(op, args, kwargs)

    def _is_special(self, x: Proxy) -> bool:
        return x.born < self._bindings.began or self._sums.sum_of(x) is not None

    def _in_full(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if samples.is_random(op):  # a backward pass would draw other numbers
            raise AsWritten("a stage draws from torch's generator")
        is_literal = op is aten.lift_fresh.default  # `torch.tensor(1.0)`, which must stay real
        if not is_literal and any(map(_is_number, samples.tensors_of(args, kwargs))):
            args, kwargs = pytrees.map_kind(self._constant, Tensor, (args, kwargs))
        return super()._intercept(op, args, kwargs)

    def _constant(self, x: Tensor) -> Tensor:
        """torch's own formulas wrap some numbers in tensors, unseen."""
        if not _is_number(x):
            return x
        return self._as_it_comes(aten.full.default, [], x.item(), dtype=x.dtype, device=x.device)

    def _apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else None
        if op is aten.expand.default and isinstance(x, Proxy):
            return self._broadcast(x, samples.view(op, args, kwargs).shape)
        source = (
            self._expanded.get(args[0].value)
            if op is aten.select.int and type(x) is Proxy
            else None
        )
        if source is not None and source.shape[axis := args[1] % source.ndim] == 1:
            shape, own = [[*y.shape[:axis], *y.shape[axis + 1 :]] for y in (args[0], source)]
            return self._broadcast(self._as_it_comes(aten.reshape.default, source, own), shape)
        return self._sums.apply(op, args, kwargs)

    def _as_it_comes(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._apply(op, args, kwargs)

    def _broadcast(self, x: Proxy, shape: Sequence[int]) -> Proxy:
        """`x.expand(shape)`, as the derivative of a sum takes it. A kernel reads `x` as it goes."""
        if x.shape.numel() == math.prod(shape):
            return self._as_it_comes(aten.reshape.default, x, list(shape))
        always = self._as_it_comes(
            aten.ones.default, list(shape), dtype=torch.bool, device=x.device
        )
        made = self._as_it_comes(aten.where.self, always, x, x)
        padded = [1] * (len(shape) - x.ndim) + list(x.shape)
        self._expanded[made.value] = self._as_it_comes(aten.reshape.default, x, padded)
        return made

    def decide(self, flag: Tensor) -> bool | None:
        if not isinstance(flag := bare(flag, batches_too=False), Proxy):
            return None
        with no_levels():
            return super().decide(flag)

    def _read(self, flag: Tensor) -> bool | None:
        self.branched.append(self.value_of(flag))
        return super()._read(flag)

    def callback(self, reason: str, fn: Callable[..., Any], args: Any) -> Any:
        raise AsWritten(reason or "a stage calls a function that cannot be traced")

    def communicate(self, fn: Callable[[Tensor], Tensor], x: Tensor, may_raise: bool) -> Tensor:
        raise AsWritten("a stage communicates")


def _is_number(x: Tensor) -> bool:
    return type(x) is Tensor and not (x.ndim or x.requires_grad) and x.is_cpu


def in_place(results: list[Tensor], targets: Sequence[Tensor | None]) -> list[Tensor]:
    """Have each result go into its target, if it has one. It gets a value for each member there."""
    follower: Any = _leafwise.active.follower
    for k, old in enumerate(targets):
        if old is not None:
            follower.replaced[k] = bare(old).value  # type: ignore[attr-defined]
            results[k] = torch.where(torch.ones_like(old, dtype=torch.bool), results[k], old)
    return results


def inputs_behind(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[bool]:
    """For each input, whether a backward pass that takes the step again needs its values.

    It does for what autograd has saved, for each branch, and for each operation that could raise.
    """
    follower: Any = _leafwise.active.follower
    if follower is None or (saved := saved_for(outputs)) is None:
        return [True] * len(inputs)

    def values(tensors: Sequence[Tensor]) -> list[Value]:
        return [follower.value_of(x) for x in map(bare, tensors) if isinstance(x, Proxy)]

    risky = [x for x in _behind(values(outputs)) if x.op is Op.TORCH and x.arg.may_raise]
    needed = _behind([*values(saved), *follower.branched, *risky, *follower.operations.effects])
    return [needed.issuperset(values([x])) for x in inputs]


def _behind(pending: list[Value]) -> set[Value]:
    seen = set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.sources
    return seen

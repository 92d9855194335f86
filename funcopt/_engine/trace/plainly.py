"""Tracing torch code operation by operation, below `vmap` and autograd, which see it first.

The primitives on trees run as written, since those transformations know nothing of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from funcopt._base.compat.transforms import bare, no_levels
from funcopt._core import samples
from funcopt._core.dispatch import eager
from funcopt._engine.ir.graph import Value
from funcopt._engine.trace.errors import AsWritten
from funcopt._engine.trace.proxies import Proxy
from funcopt._engine.trace.tracer import Tracer
from funcopt.tree import _leafwise


class PlainTracer(Tracer):
    """It is `_leafwise`'s `follower`, and not its `tracer`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._in_formula = True
        self.branched: list[Value] = []

    def follow(self, step: Callable[[], Any]) -> Any:
        before = _leafwise.active.follower
        try:
            _leafwise.active.follower = self
            with eager():
                return super().follow(step)
        finally:
            _leafwise.active.follower = before

    def _turn(self, tracer: Any, on: bool) -> None:
        self._interceptor.turn(on)

    def _intercept(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if samples.is_random(op):  # a backward pass would draw other numbers
            raise AsWritten("a stage draws from torch's generator")
        return super()._intercept(op, args, kwargs)

    def decide(self, flag: Tensor) -> bool | None:
        if not isinstance(flag := bare(flag, batches_too=False), Proxy):
            return None
        self.branched.append(self.value_of(flag))
        with no_levels():
            return super().decide(flag)

    def callback(self, reason: str, fn: Callable[..., Any], args: Any) -> Any:
        raise AsWritten(reason or "a stage calls a function that cannot be traced")

    def communicate(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        raise AsWritten("a stage communicates")


def inputs_behind(saved: Sequence[Tensor] | None, inputs: Sequence[Tensor]) -> list[bool]:
    """For each input, whether it takes part in working out `saved`, or in choosing a branch."""
    follower: Any = _leafwise.active.follower
    if saved is None or follower is None:
        return [True] * len(inputs)
    pending, seen = [*follower.branched, *[follower.value_of(bare(x)) for x in saved]], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.sources
    return [follower.value_of(bare(x)) in seen or not x.is_floating_point() for x in inputs]

"""Tracing a per-element formula into the IR."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._core import samples
from funcopt._engine.ir import lowering
from funcopt._engine.ir.graph import Subgraph, Value
from funcopt._engine.ir.lowering import Unsupported
from funcopt._engine.ir.nodes import DTYPES, Expr
from funcopt._engine.trace.numbers import SymbolicBuilder
from funcopt._engine.trace.proxies import BaseProxy


class NotPerElement(ValueError):
    """A formula reduces, reshapes or changes a shape."""


def is_pointwise(op: Any, args: Sequence[Any]) -> bool:
    return samples.is_pointwise(op) or lowering.is_known(op, args)


class ElementProxy(BaseProxy):
    """A leaf, or something worked out from one, inside a formula that is being traced."""

    expr: Expr
    is_operand: bool


def dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """`dtype`, unless it is float64 and the device has none."""
    return numerics.widest_dtype(device) if dtype == torch.float64 else dtype


def result_shape(op: Any, args: Sequence[Any]) -> Sequence[int]:
    """The shape that an operation with a lowering gives."""
    shapes: list[Any] = [x for x in args if isinstance(x, list)] if lowering.is_fill(op) else []
    shapes = shapes or [x.shape for x in args if isinstance(x, Tensor)]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Unsupported(f"{op} on shapes that do not broadcast") from None


class SubgraphTrace:
    """Collects the operations on one row. Its proxies have the shapes and strides of `models`."""

    def __init__(
        self,
        row: Sequence[Value],
        device: torch.device,
        value_of: Callable[[Tensor], Value],
        models: Sequence[Tensor] = (),
    ) -> None:
        self.device, self.value_of, self.builder = device, value_of, SymbolicBuilder()
        self.operands = [
            self._proxy(x.shape, self._input(k, value), x.stride())
            for k, (value, x) in enumerate(zip(row, models))
        ]
        for operand in self.operands:
            operand.is_operand = True
        self.captured: list[Value] = []

    def _input(self, number: int, value: Value) -> Expr:
        if value.dtype not in DTYPES:
            raise Unsupported(str(value.dtype))
        if value.device != self.device and value.shape:  # a scalar is brought over
            raise Unsupported("operands on two devices")
        return self.builder.input(number, dtype_on(self.device, value.dtype))

    def _proxy(self, shape: Sequence[int], expr: Expr, strides: Any = None) -> ElementProxy:
        x = ElementProxy.make(shape, expr.dtype, self.device, strides)
        x.expr, x.is_operand = expr, False
        return x

    def same(self, x: ElementProxy) -> ElementProxy:
        """Another proxy for the same value."""
        (other := self._proxy(x.shape, x.expr)).is_operand = x.is_operand
        return other

    def _read(self, x: Tensor) -> Expr:
        if isinstance(x, ElementProxy):
            return x.expr
        value = self.value_of(x)
        if value.literal is not None and dtype_on(self.device, value.dtype) == value.dtype:
            return self.builder.add(value.literal)
        if value not in self.captured:
            self.captured.append(value)
        return self._input(len(self.operands) + self.captured.index(value), value)

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        if not (is_pointwise(op, args) or op.namespace != "aten"):
            raise NotPerElement(
                f"A rule with `elementwise = True` calls {op}, which does not work element by "
                "element, so it would be wrong on a shard. Remove that attribute."
            )
        if kwargs.get("device") not in (None, self.device):
            raise Unsupported("moves between devices")
        expr = lowering.lower(self.builder, op, args, kwargs, self._read)
        return self._proxy(result_shape(op, args), expr)

    def finish(self, results: Sequence[Tensor], shape: torch.Size) -> Subgraph:
        for x in results:
            if x.shape != shape:
                raise NotPerElement(
                    f"A rule with `elementwise = True` returned shape {tuple(x.shape)} for a leaf "
                    f"of shape {tuple(shape)}. Keep the shape, or remove that attribute."
                )
        exprs = [self._read(x) for x in results]
        aliases = [
            expr.node.value if expr.node.op == "input" and getattr(x, "is_operand", True) else None
            for x, expr in zip(results, exprs)
        ]
        nodes, indices = tuple(self.builder.nodes), tuple([expr.index for expr in exprs])
        return Subgraph(nodes, indices, tuple(aliases), self.captured, repr((nodes, indices)))

"""Tracing `tree/_blocks`.

A spread tensor is an operand that a kernel unpacks as it loads. A collected one is a virtual value
in its stored shape, whose call has the leaf's shape: a kernel packs it as it stores.
"""

from collections.abc import Sequence
from typing import Any

import torch

from funcopt._engine.ir.graph import Value
from funcopt._engine.ir.nodes import Node
from funcopt._engine.trace.operations import Operations
from funcopt._engine.trace.subgraphs import Subgraph
from funcopt.tree._blocks import Grid


def spread(
    operations: Operations, stored: Value, kind: str, grid: Grid, shape: Sequence[int]
) -> Value:
    value = Value(shape, stored.dtype, stored.device)
    value.spreads, value.base, value.of_leaf = (stored, kind, grid), stored.base, True
    value.needs = operations.scheduler.stored(stored)
    return value


def on_blocks(
    operations: Operations, op: str, x: Value, scales: Value, shape: Sequence[int]
) -> Value:
    """A primitive that needs the grid, which it gets with its second argument."""
    nodes = (
        Node("input", x.dtype, (), 0),
        Node("input", scales.dtype, (), 1),
        Node(op, x.dtype, (0, 1)),
    )
    body = Subgraph(nodes, (2,), (None,), [], repr(nodes))
    value = operations.call(body, [x, scales], x.shape, x.device, of_leaf=True).result(0, x.device)
    value.shape, value.of_leaf = torch.Size(shape), True
    return value


def lifted(operations: Operations, row: Sequence[Any]) -> tuple[list[Any], Value] | None:
    """A row that has a collected value, in the leaf's shape; and that value.

    So a guard chooses between new and old codes in the kernel that makes them.
    """
    first = next((x for x in row if x is not None and x.packing), None)
    if first is None or any(x is not None and x.shape not in ((), first.shape) for x in row):
        return None
    leaf, scales = first.call.operands

    def in_leafs_shape(x: Value) -> Value:
        if x.call is not None and x.packing:
            return x.call.operands[0]
        return spread(operations, x, first.packing, scales.spreads[2], leaf.shape)

    return [in_leafs_shape(x) if x is not None and x.shape else x for x in row], first

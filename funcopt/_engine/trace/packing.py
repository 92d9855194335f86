"""Tracing `tree/_blocks`.

A spread tensor is an operand that a kernel unpacks as it loads. A collected one is a virtual value
in its stored shape, whose call has the leaf's shape: a kernel packs it as it stores.
"""

from collections.abc import Sequence
from typing import Any

from funcopt._engine.ir.graph import Op, Subgraph, Value
from funcopt._engine.ir.nodes import Node
from funcopt._engine.trace.operations import Operations
from funcopt.tree._blocks import Grid


def spread(stored: Value, kind: str, grid: Grid, shape: Sequence[int]) -> Value:
    return stored.derive(Op.UNPACK, (kind, grid), shape=shape, of_leaf=True)


def on_blocks(
    operations: Operations, op: str, x: Value, scales: Value, shape: Sequence[int]
) -> Value:
    """A primitive that needs the grid, which it gets with its second argument."""
    nodes = (
        Node("input", x.dtype, (), 0),
        Node("input", scales.dtype, (), 1),
        Node(op, x.dtype, (0, 1)),
    )
    subgraph = Subgraph(nodes, (2,), (None,), [], repr(nodes))
    call = operations.call(subgraph, [x, scales], x.shape, x.device, of_leaf=True)
    return Value(Op.MAP, call.operands, (call, 0), shape, x.dtype, x.device, of_leaf=True)


def lifted(row: Sequence[Any]) -> tuple[list[Any], Value] | None:
    """A row that has a collected value, in the leaf's shape; and that value.

    So a guard chooses between new and old codes in the kernel that makes them.
    """
    first = next((x for x in row if x is not None and x.packing), None)
    if first is None or any(x is not None and x.shape not in ((), first.shape) for x in row):
        return None
    (leaf, scales), kind = first.sources, first.packing
    assert kind is not None

    def in_leafs_shape(x: Value) -> Value:
        if x.packing:
            return x.sources[0]
        return spread(x, kind, scales.arg[1], leaf.shape)

    return [in_leafs_shape(x) if x is not None and x.shape else x for x in row], first

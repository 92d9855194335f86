"""What the scheduler hands to a back end: programs, and the rows of memory that each runs on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from funcopt._engine.ir.nodes import Node, live
from funcopt.tree._blocks import BLOCKS, NIBBLES, Grid

# How a program reads an input. BLOCKS and NIBBLES are two more ways.
ELEMENTS, BROADCAST, POSITIONS = "elements", "broadcast", "positions"
SCALAR, CONSTANT = "scalar", "constant"
# What it does with a result. The terms of a maximum are magnitudes, never negative.
STORE, SUM, MAX = "store", "sum", "max"


class Input(NamedTuple):
    kind: str
    dtype: torch.dtype


class Output(NamedTuple):
    """A node to store or to reduce: over the whole row, or `along` some of its axes."""

    action: str
    node: int
    along: bool = False


class Program(NamedTuple):
    """What a kernel computes for one element. It holds no shape, so it serves any number of leaves.

    Every input is read before any output is written, so an output may replace an input. A `single`
    program is for rows of one element, and all its inputs are scalars or constants.
    """

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    single: bool

    def goes_by_position(self) -> bool:
        """Whether it needs the elements in row-major order."""
        kinds = {kind for kind, _ in self.inputs}
        return bool(kinds - {ELEMENTS, SCALAR, CONSTANT}) or any(x.along for x in self.outputs)

    def gridded(self) -> int | None:
        """An input whose place has the grid, if the program works on blocks."""
        return next(
            (k for k, (kind, _) in enumerate(self.inputs) if kind in (BLOCKS, NIBBLES)), None
        )

    def stores(self, output: Output) -> str:
        """BLOCKS, NIBBLES or ELEMENTS."""
        return op if (op := self.nodes[output.node].op) in (BLOCKS, NIBBLES) else ELEMENTS

    def varying(self) -> list[bool]:
        """For each node, whether it differs between the elements of a row."""
        found: list[bool] = []
        for op, _, args, value in self.nodes:
            read = op == "input" and self.inputs[value].kind not in (SCALAR, CONSTANT)
            found.append(read or any(found[k] for k in args))
        return found

    def only(self, chosen: Sequence[int]) -> "Program":
        """The program of some outputs. Its inputs keep their numbers."""
        outputs = [self.outputs[k] for k in chosen]
        nodes, moved = live(self.nodes, [output.node for output in outputs])
        kept = [output._replace(node=node) for output, node in zip(outputs, moved)]
        return self._replace(nodes=nodes, outputs=tuple(kept))


Place = tuple[int, int, int]


class Row(NamedTuple):
    """One leaf's work. Its tensors are dense, in one order in memory, and are named by slot.

    Attributes:
        size: The number of elements, at least 1.
        inputs: For each, `(slot, a, b)`. A scalar is entry `a` of its tensor. A constant has no
            tensor, and its bits stand in place of an address. Element i of a broadcast input is
            entry `i // a % b`. Positions have the slot -1. Blocks and nibbles have the grid
            for `(a, b)`.
        outputs: For each, `(slot, a, b)`. A whole row's total goes to entry `a`, which other rows
            may share. Along axes, element i goes to entry `i // a % b`.
        gate: The slot of the leaf's gradient, or -1. A null address there skips the row.
        shape: The leaf's.
    """

    size: int
    inputs: Sequence[Place]
    outputs: Sequence[Place]
    gate: int = -1
    shape: tuple[int, ...] = (-1,)


class Kernel(NamedTuple):
    program: Program
    rows: list[Row]


# Kernels that may run at once, on one device. A pass overwrites each total that its rows add to,
# with zero if they are all skipped. It adds in an order that only the rows' sizes decide.
Pass = list[Kernel]


def grid_of(program: Program, row: Row) -> Grid | None:
    k = program.gridded()
    return None if k is None else Grid(*row.inputs[k][1:])


def stretches(program: Program, row: Row, length: int) -> list[tuple[int, int]]:
    """The row in parts of about `length` elements, which split no block."""
    if (grid := grid_of(program, row)) is None:
        return [(i, min(i + length, row.size)) for i in range(0, row.size, length)]
    count = grid.stored(BLOCKS)
    blocks, step = row.size // grid.width * count, max(1, length * count // grid.width)
    return [(grid.start(b), grid.start(min(b + step, blocks))) for b in range(0, blocks, step)]


def slots_of(passes: Sequence[Pass]) -> list[int]:
    rows = [row for kernels in passes for kernel in kernels for row in kernel.rows]
    found = {place[0] for row in rows for place in (*row.inputs, *row.outputs, (row.gate,))}
    return sorted(found - {-1})


def repeats(operand: Sequence[int], shape: Sequence[int]) -> tuple[int, int] | None:
    """`(run, count)` if element i of the broadcast operand is its entry `i // run % count`."""
    padded = (1,) * (len(shape) - len(operand)) + tuple(operand)
    kept = [k for k, size in enumerate(padded) if size > 1]
    span = slice(kept[0], kept[-1] + 1) if kept else slice(0, 0)
    if padded[span] != tuple(shape[span]):
        return None
    return math.prod(shape[span.stop :]), math.prod(padded)

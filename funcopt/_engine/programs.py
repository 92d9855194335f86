"""Joining the formulas that meet on one leaf into the program of one kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._engine.bodies import Op, Ref
from funcopt._engine.values import Call, Value

# How a kernel reads an operand.
ELEMENTS, SCALAR, BROADCAST, POSITIONS = "elements", "scalar", "broadcast", "positions"
# What it does with a result. The others are "sum" and "max", each with or without this ending.
STORE, ALONG = "store", " along axes"


class Program(NamedTuple):
    """What one kernel computes. It says nothing of shapes, so it serves any number of leaves."""

    inputs: tuple[tuple[str, torch.dtype], ...]
    ops: tuple[Op, ...]
    outputs: tuple[tuple[str, torch.dtype, Ref], ...]

    def evaluate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results: list[Tensor] = []

        def get(x: Any) -> Any:
            return (inputs if x.is_operand else results)[x.number] if isinstance(x, Ref) else x

        for op, args, kwargs in self.ops:
            results.append(op(*[get(x) for x in args], **{k: get(x) for k, x in kwargs}))
        return [get(ref).to(dtype) for _, dtype, ref in self.outputs]

    def text(self) -> str:
        return repr((self.inputs, [(str(op), *rest) for op, *rest in self.ops], self.outputs))


def kind_of(operand: Value, shape: torch.Size) -> str:
    if operand.vector is not None:
        return SCALAR
    if operand.shape == shape:
        return POSITIONS if operand.positions else ELEMENTS
    return SCALAR if operand.shape.numel() == 1 else BROADCAST


def repeats(operand: Sequence[int], shape: Sequence[int]) -> tuple[int, int] | None:
    """`(run, count)` if element i of the broadcast operand is its entry `i // run % count`."""
    padded = (1,) * (len(shape) - len(operand)) + tuple(operand)
    kept = [k for k, size in enumerate(padded) if size > 1]
    span = slice(kept[0], kept[-1] + 1) if kept else slice(0, 0)
    if padded[span] != tuple(shape[span]):
        return None
    return math.prod(shape[span.stop :]), math.prod(padded)


class Outline:
    """The calls behind some values of one leaf. Leaves with equal `key` share a program."""

    def __init__(self, roots: Sequence[tuple[str, Value]]) -> None:
        self.shape = roots[0][1].shape
        self.operands: dict[Value, int] = {}
        self.calls: dict[Call, int] = {}
        self.steps: list[tuple[str, tuple[Any, ...]]] = []
        self.outputs = tuple((action, value.dtype, self._visit(value)) for action, value in roots)
        self.inputs = tuple((kind_of(value, self.shape), value.dtype) for value in self.operands)
        self.key = (self.inputs, tuple(self.steps), self.outputs)

    def _visit(self, value: Value) -> Any:
        """An operand's number, or the pair of a call's number and its result's."""
        call = value.call
        if call is None:
            return self.operands.setdefault(value, len(self.operands))
        if call not in self.calls:
            sources = tuple([self._visit(operand) for operand in call.operands])
            self.calls[call] = len(self.steps)
            self.steps.append((call.body.text, sources))
        return self.calls[call], value.index

    def program(self) -> tuple[Program, list[int]]:
        """The program, with nothing unused or done twice, and which operands it reads."""
        bodies = [call.body for call in self.calls]
        used: list[int] = []
        ops: list[Op] = []
        known: dict[Any, Ref] = {}

        def of_source(source: Any) -> Ref:
            if not isinstance(source, int):
                return of_ref(source[0], bodies[source[0]].results[source[1]])
            if source not in used:
                used.append(source)
            return Ref(True, used.index(source))

        def of_ref(step: int, ref: Any) -> Any:
            if not isinstance(ref, Ref):
                return ref
            if ref.is_operand:
                return of_source(self.steps[step][1][ref.number])
            if (step, ref) not in known:
                op, args, kwargs = bodies[step].ops[ref.number]
                args = tuple([of_ref(step, x) for x in args])
                new = Op(op, args, tuple([(k, of_ref(step, x)) for k, x in kwargs]))
                if repr(new) not in known:  # as text, since 0.0 == -0.0 == False
                    known[repr(new)] = Ref(False, len(ops))
                    ops.append(new)
                known[step, ref] = known[repr(new)]
            return known[step, ref]

        outputs = tuple(
            (action, _result_dtype(action, dtype), of_source(source))
            for action, dtype, source in self.outputs
        )
        return Program(tuple(self.inputs[i] for i in used), tuple(ops), outputs), used


def _result_dtype(action: str, dtype: torch.dtype) -> torch.dtype:
    if action == STORE:
        return dtype
    # The driver's totals along axes take float64 alone.
    return torch.float32 if action == "max" and dtype.itemsize <= 4 else torch.float64


class Row(NamedTuple):
    """One leaf's work for a kernel. All its tensors are dense, in the same order in memory.

    Attributes:
        size: The number of elements.
        inputs: For each, `(slot, a, b)`. A scalar is entry `a` of its tensor. Element i of a
            broadcast operand is entry `i // a % b`.
        outputs: For each, `(slot, a, b)`. A whole leaf's total goes to entry `a`. Along axes,
            element i goes to entry `i // a % b`.
        gate: The slot of the leaf's gradient, or -1. A null address there skips the row.
    """

    size: int
    inputs: list[tuple[int, int, int]]
    outputs: list[tuple[int, int, int]]
    gate: int

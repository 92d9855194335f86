"""Joining the formulas that meet on one leaf into one program."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from funcopt._base import numerics
from funcopt._engine.ir.graph import Call, Value
from funcopt._engine.ir.nodes import HALVES, Builder, Expr, Node, live, number_of
from funcopt._engine.ir.program import (
    BROADCAST,
    CONSTANT,
    ELEMENTS,
    MAX,
    POSITIONS,
    SCALAR,
    STORE,
    Input,
    Output,
    Program,
)


class Root(NamedTuple):
    """Something that a pass must produce from `value`.

    Attributes:
        action: STORE, or a reduction.
        slot: Where it goes: the new tensor's slot, or that of the totals.
        place: Where among the totals, as in `Row.outputs`.
        replaces: The input that it succeeds, and whose layout it takes.
        in_place: Whether to write into `replaces`, if that lies as the kernel walks.
    """

    action: str
    value: Value
    slot: int
    place: tuple[int, int] = (0, 0)
    replaces: Value | None = None
    in_place: bool = False

    @property
    def along(self) -> bool:
        return self.place[1] > 0


class Joined(NamedTuple):
    """A program, the operand behind each of its first inputs, and the bits of the others."""

    program: Program
    operands: list[int]
    constants: list[int]


class FusionGroup:
    """The calls behind some roots of one shape. Leaves with equal `key` share a program."""

    def __init__(self, roots: Sequence[Root]) -> None:
        first = roots[0].value
        self.shape, self.device = first.call.shape if first.call else first.shape, first.device
        self._positions: Value | None = None
        self.single = self.shape.numel() == 1 and all(root.action == STORE for root in roots)
        self.operands: dict[Value, int] = {}
        self.calls: dict[Call, int] = {}
        self.steps: list[tuple[str, tuple[Any, ...]]] = []
        self._visit([root.value.call for root in roots if root.value.call is not None])
        self.outputs = tuple((r.action, r.along, self._source(r.value)) for r in roots)
        self.inputs = tuple([Input(self._kind(value), value.dtype) for value in self.operands])
        self.key = self.inputs, tuple(self.steps), self.outputs, self.single, self.device

    def _kind(self, operand: Value) -> str:
        if operand.positions:
            return POSITIONS
        if operand.spreads is not None:
            return operand.spreads[1]
        if self.single or operand.vector is not None:
            return SCALAR
        if operand.shape == self.shape and operand.reshaped is None:
            return ELEMENTS
        return SCALAR if operand.shape.numel() == 1 else BROADCAST

    def _source(self, value: Value) -> Any:
        """An operand's number, or the pair of a call's number and its result's."""
        if value.positions:  # they are the same for all, so what follows from them is shared
            value = self._positions = self._positions or value
        if value.call is None:
            return self.operands.setdefault(value, len(self.operands))
        return self.calls[value.call], value.index

    def _visit(self, pending: list[Call]) -> None:
        """Number the calls, each after those that it reads. A long schedule is a deep graph."""
        while pending:
            call = pending[-1]
            below = [x.call for x in call.operands if x.call and x.call not in self.calls]
            if below:
                pending += below
            elif pending.pop() not in self.calls:
                self.calls[call] = len(self.steps)
                self.steps.append((call.body.text, tuple([self._source(x) for x in call.operands])))

    def join(self) -> Joined:
        builder = Builder()
        inputs = [
            builder.add(Node("const", dtype))
            if self.single and kind == POSITIONS
            else builder.input(k, dtype)
            for k, (kind, dtype) in enumerate(self.inputs)
        ]
        made: list[list[Expr]] = []

        def expr(source: Any) -> Expr:
            return inputs[source] if isinstance(source, int) else made[source[0]][source[1]]

        for call, (_, sources) in zip(self.calls, self.steps):
            spliced = builder.splice(call.body.nodes, [expr(source) for source in sources])
            made.append([spliced[k] for k in call.body.results])
        results = [self._result(action, expr(source)) for action, _, source in self.outputs]
        return self._parametrised(*live(builder.nodes, [result.index for result in results]))

    def _result(self, action: str, x: Expr) -> Expr:
        if action == STORE:
            return x
        total = x.to(numerics.widest_dtype(self.device))
        return abs(total) if action == MAX and x.node.op != "abs" else total

    def _parametrised(self, nodes: Sequence[Node], results: Sequence[int]) -> Joined:
        """Make each use of a float an input, so that other hyperparameters reuse the kernel."""
        operands = [node.value for node in nodes if node.op == "input"]
        inputs, constants = [self.inputs[k] for k in operands], []
        numbers = {operand: number for number, operand in enumerate(operands)}
        builder = Builder()
        moved: list[int] = []

        def use(index: int) -> int:
            if not _is_setting(node := nodes[index]):
                return moved[index]
            inputs.append(Input(CONSTANT, node.dtype))
            constants.append(node.value)
            return builder.input(len(inputs) - 1, node.dtype).index

        for node in nodes:
            value = numbers[node.value] if node.op == "input" else node.value
            new = node._replace(args=tuple([use(k) for k in node.args]), value=value)
            moved.append(-1 if _is_setting(node) else builder.add(new).index)
        outputs = [
            Output(action, use(k), along) for (action, along, _), k in zip(self.outputs, results)
        ]
        program = Program(tuple(inputs), tuple(builder.nodes), tuple(outputs), self.single)
        return Joined(program, operands, constants)


def _is_setting(node: Node) -> bool:
    """Whether it is a constant that another choice of hyperparameters might change."""
    if node.op != "const" or not node.dtype.is_floating_point or node.dtype in HALVES:
        return False
    return 0 < abs(number_of(node.value, node.dtype)) < math.inf

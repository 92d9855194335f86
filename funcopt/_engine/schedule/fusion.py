"""Joining the formulas that meet on one leaf into one program."""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from funcopt._base import numerics
from funcopt._engine.ir.graph import Call, Op, Value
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
        slot: Where it goes: the new tensor's slot, or that of the reduction.
        place: Where in the reduction's result, as in `Row.outputs`.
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


def call_of(value: Value, stored: Container[Value]) -> Call | None:
    """The call by which a kernel works `value` out, or None if it loads it."""
    return value.arg[0] if value.op is Op.MAP and value not in stored else None


class FusionGroup:
    """The calls behind some roots of one shape. Leaves with equal `key` share a program."""

    def __init__(self, roots: Sequence[Root], stored: Container[Value]) -> None:
        self._stored, first = stored, roots[0].value
        self.shape, self.device = (call_of(first, stored) or first).shape, first.device
        self._positions: Value | None = None
        self.single = self.shape.numel() == 1 and all(root.action == STORE for root in roots)
        self.operands: dict[Value, int] = {}
        self.calls: dict[Call, int] = {}
        self.steps: list[tuple[str, tuple[Any, ...]]] = []
        self._visit(self._unvisited([root.value for root in roots]))
        self.outputs = tuple((r.action, r.along, self._source(r.value)) for r in roots)
        self.inputs = tuple([Input(self._kind(value), value.dtype) for value in self.operands])
        self.key = self.inputs, tuple(self.steps), self.outputs, self.single, self.device

    def _kind(self, operand: Value) -> str:
        if operand.op is Op.POSITIONS:
            return POSITIONS
        if operand.op is Op.UNPACK:
            return operand.arg[0]
        if self.single or operand.op is Op.ENTRY:
            return SCALAR
        if operand.shape == self.shape and operand.op is not Op.RESHAPE:
            return ELEMENTS
        return SCALAR if operand.shape.numel() == 1 else BROADCAST

    def _source(self, value: Value) -> Any:
        """An operand's number, or the pair of a call's number and its result's."""
        if value.op is Op.POSITIONS:  # they are the same for all, so what follows is shared
            value = self._positions = self._positions or value
        if (call := call_of(value, self._stored)) is None:
            return self.operands.setdefault(value, len(self.operands))
        return self.calls[call], value.arg[1]

    def _unvisited(self, values: Sequence[Value]) -> list[Call]:
        calls = [call_of(value, self._stored) for value in values]
        return [call for call in calls if call is not None and call not in self.calls]

    def _visit(self, pending: list[Call]) -> None:
        """Number the calls, each after those that it reads. A long schedule is a deep graph."""
        while pending:
            call = pending[-1]
            if below := self._unvisited(call.operands):
                pending += below
            elif pending.pop() not in self.calls:
                self.calls[call] = len(self.steps)
                self.steps.append((call.subgraph.text, tuple(map(self._source, call.operands))))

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
            spliced = builder.splice(call.subgraph.nodes, [expr(source) for source in sources])
            made.append([spliced[k] for k in call.subgraph.results])
        results = [self._result(action, expr(source)) for action, _, source in self.outputs]
        return self._parametrised(*live(builder.nodes, [result.index for result in results]))

    def _result(self, action: str, x: Expr) -> Expr:
        if action == STORE:
            return x
        term = x.to(numerics.widest_dtype(self.device))
        return abs(term) if action == MAX and x.node.op != "abs" else term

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
        return node.op == "setting"
    return 0 < abs(number_of(node.value, node.dtype)) < math.inf

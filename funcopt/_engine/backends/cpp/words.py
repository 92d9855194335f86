"""A program whose integers all have 32 bits or more, so that its vectors have one length.

With bytes in a loop, a compiler takes four vectors of floats at a time, and runs out of registers.
Elements come from `widen` and go to `narrow`, in kernel.h. A byte comes with its top bit repeated,
and 16 bits are the high half of a word, where a float32 has those of a bfloat16.
"""

from collections.abc import Sequence

import torch

from funcopt._engine.ir.nodes import COMPARISONS, Builder, Expr, where
from funcopt._engine.ir.program import ELEMENTS, STORE, Program

NARROW = (torch.int16, torch.int8, torch.uint8)


def _arguments(x: Expr) -> list[Expr]:
    return [Expr(x.builder, k) for k in x.node.args]


def _lowered_from(x: Expr) -> Expr | None:
    """The word whose high half `x` is."""
    args = _arguments(x)
    return args[0] if x.node.op == "shr" and args[1].constant == 16 else None


def _raised(x: Expr) -> Expr:
    """A word whose high half is the low half of `x`."""
    if x.node.op == "where":
        flag, a, b = _arguments(x)
        return where(flag, _raised(a), _raised(b))
    return _lowered_from(x) or x << 16


class _Words(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, torch.dtype] = {}  # the nodes that have a narrow input's signed value

    def element(self, number: int, dtype: torch.dtype) -> Expr:
        word = self.input(number, torch.int32)
        value = word >> 16 if dtype == torch.int16 else word
        self.read[value.index] = dtype
        return value

    def extended(self, x: Expr, dtype: torch.dtype) -> Expr:
        """The value of `dtype` in the low bits of `x`."""
        if dtype == torch.uint8:
            return x & 255
        fits = x.index in self.read and self.read[x.index].itemsize <= dtype.itemsize
        spare = 32 - 8 * dtype.itemsize
        return x if fits else x << spare >> spare

    def node(self, op: str, dtype: torch.dtype, args: Sequence[Expr]) -> Expr:
        if op == "shl" and args[1].constant == 16 and self.read.get(args[0].index) == torch.int16:
            return _arguments(args[0])[0]
        return super().node(op, dtype, args)


def in_words(program: Program) -> Program:
    """For a program that is expanded. A narrow value is right only in its own low bits."""
    builder = _Words()
    made: list[Expr] = []
    for node in program.nodes:
        args = [made[k] for k in node.args]
        dtype = torch.int32 if node.dtype in NARROW else node.dtype
        if node.op in ("cast", *COMPARISONS):
            source = program.nodes[node.args[0]].dtype
            args = [builder.extended(x, source) if source in NARROW else x for x in args]
        if node.op == "cast":
            made.append(args[0].to(dtype))
        elif node.op == "bitcast":
            made.append(args[0].view(dtype))
        elif args:
            made.append(builder.node(node.op, dtype, args))
        elif node.op == "const" or dtype == node.dtype:
            made.append(builder.add(node._replace(dtype=dtype)))
        elif program.inputs[node.value].kind == ELEMENTS:
            made.append(builder.element(node.value, node.dtype))
        else:
            made.append(builder.add(node).to(dtype))
    outputs = []
    for output in program.outputs:
        x, is_stored = (
            made[output.node],
            (output.action, program.stores(output)) == (STORE, ELEMENTS),
        )
        is_half = is_stored and program.nodes[output.node].dtype == torch.int16
        outputs.append(output._replace(node=(_raised(x) if is_half else x).index))
    wide = program._replace(nodes=tuple(builder.nodes), outputs=tuple(outputs))
    return wide.only(range(len(outputs)))

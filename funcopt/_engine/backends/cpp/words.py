"""A program whose integers all have 32 bits or more, so that its vectors have one length.

With bytes in a loop, a compiler takes four vectors of floats at a time, and runs out of registers.
"""

import torch

from funcopt._engine.ir.nodes import Builder, Expr
from funcopt._engine.ir.program import ELEMENTS, Program

NARROW = (torch.int16, torch.int8, torch.uint8)


def _extended(x: Expr, dtype: torch.dtype) -> Expr:
    """The value of `dtype` in the low bits of `x`."""
    if dtype == torch.uint8:
        return x & 255
    spare = 32 - 8 * dtype.itemsize
    return x if x.node.op == "input" else x << spare >> spare


def in_words(program: Program) -> Program:
    """Narrow elements must be read with their top bit repeated. Outputs are in the low bits."""
    builder = Builder()
    made: list[Expr] = []
    for node in program.nodes:
        args = [made[k] for k in node.args]
        dtype = torch.int32 if node.dtype in NARROW else node.dtype
        if node.op == "cast":
            source = program.nodes[node.args[0]].dtype
            made.append((_extended(args[0], source) if source in NARROW else args[0]).to(dtype))
        elif node.op == "bitcast":
            made.append(args[0].view(dtype))
        elif args:
            made.append(builder.node(node.op, dtype, args))
        elif node.op == "const" or program.inputs[node.value].kind == ELEMENTS:
            made.append(builder.add(node._replace(dtype=dtype)))
        else:
            made.append(builder.add(node).to(dtype))
    outputs = [output._replace(node=made[output.node].index) for output in program.outputs]
    wide = program._replace(nodes=tuple(builder.nodes), outputs=tuple(outputs))
    return wide.only(range(len(outputs)))

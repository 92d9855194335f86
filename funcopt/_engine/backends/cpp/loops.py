"""Which of a kernel's loops works each node out. A sine or a block's maximum ends a loop."""

from typing import NamedTuple

from funcopt._engine.ir.program import BLOCKS, POSITIONS, Program

QUARTERS = {"sin": 0, "cos": 1}  # these take a whole block at a time
_BETWEEN = (*QUARTERS, "block_max")


class Plan(NamedTuple):
    """For each node: whether it varies within a row, whether within a block, and its loop."""

    varying: list[bool]
    each: list[bool]
    stages: list[int]


def _each(program: Program, varying: list[bool]) -> list[bool]:
    found: list[bool] = []
    for (op, _, args, value), varies in zip(program.nodes, varying):
        if op == "input":
            found.append(varies and program.inputs[value].kind != BLOCKS)
        else:
            differs = op in QUARTERS or any(found[k] for k in args)
            found.append(varies and differs and op != "block_max")
    return found


def _stages(program: Program, varying: list[bool], each: list[bool]) -> list[int]:
    """A node waits for its users if that keeps no more values from one loop to the next.

    An output may replace an input, so no input is read in a later loop than any output is written.
    """
    nodes, stages, counted = program.nodes, list[int](), list[bool]()
    for (op, _, args, value), varies in zip(nodes, varying):
        stage = max([stages[k] for k in args], default=0)
        stages.append(stage + (varies and op in _BETWEEN))
        is_position = op == "input" and program.inputs[value].kind == POSITIONS
        counted.append(is_position or (op != "input" and all(counted[k] for k in args if each[k])))
    # The loop before a maximum takes the roots, and the last one all that can wait, with its
    # quotients. So the divider, which is the slowest unit, works through both.
    late = any(node.op == "block_max" for node in nodes)
    last = max(stages)
    wanted = {x.node: last if late else stages[x.node] for x in program.outputs}
    for k, (op, _, args, _) in reversed(list(enumerate(nodes))):
        waits = op != "sqrt" if late else counted[k] or sum(each[x] for x in args) == 1
        if each[k] and waits and op not in _BETWEEN:
            stages[k] = wanted.get(k, stages[k])
        for x in args:
            needed = stages[x] if op in _BETWEEN else stages[k]
            wanted[x] = min(wanted.get(x, needed), needed)
    return stages


def shared_by_block(program: Program, plan: Plan) -> set[int]:
    """The values of a whole block that pass from one loop to another."""
    nodes, (varying, each, stages) = program.nodes, plan
    found = {k for k, node in enumerate(nodes) if node.op == "block_max"}
    found.update([output.node for output in program.outputs])
    for user, node in enumerate(nodes):
        in_loop = each[user] or node.op == "block_max"
        found.update([k for k in node.args if in_loop or stages[user] > stages[k]])
    return {k for k in found if varying[k] and not each[k]}


def plan_of(program: Program) -> Plan:
    varying = program.varying()
    each = _each(program, varying)
    return Plan(varying, each, _stages(program, varying, each))

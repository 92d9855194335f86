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
    writes: list[int]  # the loop of each output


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

    On a grid, all waits that can, but for roots. So the divider, which is the slowest unit, takes
    the roots in one loop and the quotients in the next.
    """
    nodes, stages, counted = program.nodes, list[int](), list[bool]()
    for (op, _, args, value), varies in zip(nodes, varying):
        stage = max([stages[k] for k in args], default=0)
        stages.append(stage + (varies and op in _BETWEEN))
        is_position = op == "input" and program.inputs[value].kind == POSITIONS
        counted.append(is_position or (op != "input" and all(counted[k] for k in args if each[k])))
    on_grid = program.gridded() is not None
    wanted = {x.node: stage for x, stage in zip(program.outputs, _writes(program, stages))}
    for k, (op, _, args, _) in reversed(list(enumerate(nodes))):
        waits = op != "sqrt" if on_grid else counted[k] or sum(each[x] for x in args) == 1
        if each[k] and waits and op not in _BETWEEN:
            stages[k] = wanted.get(k, stages[k])
        for x in args:
            needed = stages[x] if op in _BETWEEN else stages[k]
            wanted[x] = min(wanted.get(x, needed), needed)
    return stages


def _writes(program: Program, stages: list[int]) -> list[int]:
    """An output may replace an input, and on a grid that may be read as late as the last loop."""
    on_grid = program.gridded() is not None
    return [max(stages) if on_grid else stages[output.node] for output in program.outputs]


def kept_by_element(program: Program, plan: Plan) -> set[int]:
    """The values of each element that pass from one loop to another, or through `sines`."""
    nodes, (varying, each, stages, writes) = program.nodes, plan
    uses = [(k, stages[user]) for user, node in enumerate(nodes) for k in node.args if each[user]]
    uses += [(output.node, stage) for output, stage in zip(program.outputs, writes)]
    sines = [k for k, node in enumerate(nodes) if varying[k] and node.op in QUARTERS]
    kept = {k for k, stage in uses if each[k] and stage > stages[k]}
    return kept.union(sines, [nodes[k].args[0] for k in sines])


def shared_by_block(program: Program, plan: Plan) -> set[int]:
    """The values of a whole block that pass from one loop to another."""
    nodes, (varying, each, stages, _) = program.nodes, plan
    found = {k for k, node in enumerate(nodes) if node.op == "block_max"}
    found.update([output.node for output in program.outputs])
    for user, node in enumerate(nodes):
        in_loop = each[user] or node.op == "block_max"
        found.update([k for k in node.args if in_loop or stages[user] > stages[k]])
    return {k for k in found if varying[k] and not each[k]}


def plan_of(program: Program) -> Plan:
    varying = program.varying()
    each = _each(program, varying)
    stages = _stages(program, varying, each)
    return Plan(varying, each, stages, _writes(program, stages))

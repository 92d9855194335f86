"""The C++ of a program: one loop over a block of elements, inside one over a piece of a row."""

import functools
import math
from importlib import resources

import torch

from funcopt._engine.ir.expansions import expanded, stored_as
from funcopt._engine.ir.nodes import INTEGER_OF_SIZE, Node, number_of
from funcopt._engine.ir.program import (
    BLOCKS,
    BROADCAST,
    CONSTANT,
    ELEMENTS,
    NIBBLES,
    POSITIONS,
    SCALAR,
    STORE,
    Program,
)
from funcopt.tree._blocks import LARGEST

_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "Flag",
}
_IN_MEMORY = _TYPES | {torch.bool: "uint8_t"}
_TEXT = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "quotient": "{} / {}",
    "muladd": "muladd({}, {}, {})",
    "sqrt": "root({})",
    "sin": "sine({}, 0)",
    "cos": "sine({}, 1)",
    "lt": "-Flag({} < {})",
    "le": "-Flag({} <= {})",
    "eq": "-Flag({} == {})",
    "ne": "-Flag({} != {})",
    "where": "where({}, {}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "shl({}, {})",
    "shr": "shr({}, {})",
    "cast": "{type}({})",
    "bitcast": "bitcast<{type}>({})",
    BLOCKS: "{}",
    NIBBLES: "{}",
}
_QUARTERS = {"sin": 0, "cos": 1}  # these take a whole block at a time, between two loops


@functools.cache
def _file(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def runner() -> str:
    return _file("common.h") + _file("runner.cpp")


def tensors() -> str:
    return _file("common.h") + _file("tensors.cpp")


def recycling() -> str:
    return _file("common.h") + _file("recycling.cpp")


def prelude() -> str:
    return _file("common.h") + _file("kernel.h")


def _from_bits(bits: object, dtype: torch.dtype) -> str:
    return f"bitcast<{_TYPES[dtype]}>({_TYPES[INTEGER_OF_SIZE[dtype.itemsize]]}({bits}))"


def _literal(node: Node) -> str:
    number = number_of(node.value, node.dtype)
    if not node.dtype.is_floating_point:
        return "INT64_MIN" if number == -(2**63) else str(-number if number is True else +number)
    return repr(number) if math.isfinite(number) else _from_bits(node.value, node.dtype)


def _rotation(program: Program, node: Node) -> int | None:
    """For a left shift by a constant of what is also shifted right, that constant's node."""
    is_left = node.op == "shl" and program.nodes[node.args[1]].op == "const"
    both = is_left and any(x.op == "shr" and x.args[0] == node.args[0] for x in program.nodes)
    return node.args[1] if both else None


def _truncates(program: Program, node: Node) -> bool:
    from_float = node.op == "cast" and program.nodes[node.args[0]].dtype.is_floating_point
    return from_float and not node.dtype.is_floating_point


def _expression(program: Program, node: Node, args: list[str]) -> str:
    if node.op == "const":
        return _literal(node)
    if node.op == "cast" and program.nodes[node.args[0]].dtype == torch.bool:
        args = [f"{args[0]} & 1"]
    if _truncates(program, node):
        return f"{_TYPES[node.dtype]}({args[0]}) ^ zero"
    if (hidden := _rotation(program, node)) is not None:
        args[1] = f"by{hidden}"
    if node.op == "where" and not node.dtype.is_floating_point and node.dtype != torch.bool:
        test = program.nodes[node.args[0]]
        if test.op == "lt" and {*test.args} == {*node.args[1:]}:  # one instruction, if so written
            return "v{} < v{} ? {} : {}".format(*test.args, *args[1:])
    if node.op != "input":
        return _TEXT[node.op].format(*args, type=_TYPES[node.dtype])
    place, kind = f"places[{node.value}]", program.inputs[node.value].kind
    if kind == CONSTANT:
        return _from_bits(f"int64_t(addresses[{place}.slot])", node.dtype)
    if kind == POSITIONS:
        return "i + k"
    index = {SCALAR: f"{place}.a", BLOCKS: "walk.block"}.get(kind, "k")
    load = f"in{node.value}[{index}]"
    return f"-Flag({load} != 0)" if node.dtype == torch.bool else load


def _per_block(program: Program, varying: list[bool]) -> list[bool]:
    """For each node, whether it varies, but only from one block of the grid to the next."""
    found: list[bool] = []
    for (op, _, args, value), varies in zip(program.nodes, varying):
        if op == "input":
            found.append(program.inputs[value].kind == BLOCKS)
        else:
            derived = varies and all(found[k] or not varying[k] for k in args)
            found.append(op == "block_max" or (derived and op not in _QUARTERS))
    return found


def _stages(program: Program, varying: list[bool], each: list[bool]) -> list[int]:
    """For each node, the loop that works it out. It waits for its users if that keeps no more."""
    nodes, stages, counted = program.nodes, list[int](), list[bool]()
    for (op, _, args, value), varies in zip(nodes, varying):
        stage = max([stages[k] for k in args], default=0)
        stages.append(stage + (varies and op in (*_QUARTERS, "block_max")))
        is_position = op == "input" and program.inputs[value].kind == POSITIONS
        counted.append(is_position or (op != "input" and all(counted[k] for k in args if each[k])))
    wanted: dict[int, int] = {output.node: stages[output.node] for output in program.outputs}
    for k, (op, _, args, _) in reversed(list(enumerate(nodes))):
        between = op in (*_QUARTERS, "block_max")
        if each[k] and not between and (counted[k] or sum(each[x] for x in args) == 1):
            stages[k] = wanted.get(k, stages[k])
        for x in args:
            needed = stages[x] if between else stages[k]
            wanted[x] = min(wanted.get(x, needed), needed)
    return stages


def _loops(program: Program, varying: list[bool], results: list[tuple[int, str]]) -> list[str]:
    """The work on one block. A value that a later loop needs waits in an array.

    `results` has each output's node and statement. All inputs are read in the first loop.
    """
    nodes, once = program.nodes, _per_block(program, varying)
    each = [varies and not alike for varies, alike in zip(varying, once)]
    stages = _stages(program, varying, each)
    maxima = [k for k, node in enumerate(nodes) if node.op == "block_max"]
    uses = [(k, stages[user]) for user, node in enumerate(nodes) for k in node.args if each[user]]
    sines = [k for k, node in enumerate(nodes) if varying[k] and node.op in _QUARTERS]
    kept = {k for k, stage in uses if each[k] and stage > stages[k]}
    kept.update(sines, [nodes[k].args[0] for k in sines])
    lines = [f"alignas(64) {_TYPES[nodes[k].dtype]} kept{k}[BLOCK];" for k in sorted(kept)]
    lines += [f"int32_t v{k} = INT32_MIN;" for k in maxima]
    for stage in range(max(stages) + 1):
        ready = [k for k in sines if stages[k] == stage]
        lines += [
            f"sines(kept{nodes[k].args[0]}, kept{k}, n, {_QUARTERS[nodes[k].op]});" for k in ready
        ]
        body = []
        for k, node in enumerate(nodes):
            if k in ready or (k in kept and each[k] and stages[k] < stage):
                body.append(f"const {_TYPES[node.dtype]} v{k} = kept{k}[k];")
            elif k in maxima and stages[k] == stage + 1:
                body.append(f"v{k} = v{k} > v{node.args[0]} ? v{k} : v{node.args[0]};")
            elif varying[k] and stages[k] == stage and k not in maxima:
                (body if each[k] else lines).append(_statement(program, k))
                body += [f"kept{k}[k] = v{k};"] * (k in kept)
        body += [text for k, text in results if stages[k] == stage]
        lines += ["INDEPENDENT for (int k = 0; k < n; ++k) {", *_indented(body), "}"]
    return lines


def _statement(program: Program, index: int) -> str:
    node = program.nodes[index]
    text = _expression(program, node, [f"v{k}" for k in node.args])
    return f"const {_TYPES[node.dtype]} v{index} = {text};"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _in_order(program: Program) -> bool:
    kinds = [kind for kind, _ in program.inputs]
    return (
        BROADCAST in kinds
        or program.gridded() is not None
        or any(output.along for output in program.outputs)
    )


def _streams(program: Program) -> int:
    """Into how many stretches to cut a piece. A core needs about four reads under way at once."""
    kinds = [kind for kind, _ in program.inputs]
    return 1 if _in_order(program) else {1: 4, 2: 2}.get(kinds.count(ELEMENTS), 1)


@functools.lru_cache(maxsize=1024)
def kernel(program: Program) -> str:
    """The function `work`, which follows the prelude."""
    program = expanded(program)
    varying = program.varying()
    gridded, streams = program.gridded(), sum(kind == ELEMENTS for kind, _ in program.inputs)
    fetches = gridded is not None or (_in_order(program) and streams == 1)
    length = "BLOCK" if gridded is None else LARGEST
    setup, reads, results, reductions, writes = [], [], [], [], []
    for k, (kind, dtype) in enumerate(program.inputs):
        ctype = _IN_MEMORY[stored_as(dtype)]
        pointer = f"const {ctype}* in{k} = (const {ctype}*)addresses[places[{k}].slot]"
        if kind in (SCALAR, BLOCKS):
            setup.append(f"{pointer};")
        elif kind == NIBBLES:
            reads += [
                f"uint8_t in{k}[BLOCK];",
                f"unpack(walk.bytes(addresses[places[{k}].slot]), in{k}, n);",
            ]
        elif kind == ELEMENTS:
            reads += [f"{pointer} + i;", *[f"fetch_ahead<{length}>(in{k});"] * fetches]
        elif kind == BROADCAST:
            setup.append(f"Broadcast<{ctype}> broadcast{k}(places[{k}], addresses, begin);")
            reads.append(f"const {ctype}* in{k} = broadcast{k}.read(n);")
    for k in sorted({n for node in program.nodes if (n := _rotation(program, node)) is not None}):
        ctype = _TYPES[program.nodes[k].dtype]
        setup.append(f"const {ctype} by{k} = opaque<{ctype}>({_literal(program.nodes[k])});")
    if any(_truncates(program, node) for node in program.nodes):
        setup.append("const int32_t zero = opaque(0);")
    setup += [_statement(program, k) for k, varies in enumerate(varying) if not varies]
    for k, (action, node, along) in enumerate(program.outputs, len(program.inputs)):
        dtype, target = program.nodes[node].dtype, f"addresses[places[{k}].slot]"
        if program.nodes[node].op == BLOCKS:
            writes.append(f"(({_IN_MEMORY[dtype]}*){target})[walk.block] = v{node};")
        elif program.nodes[node].op == NIBBLES:
            reads.append(f"uint8_t out{k}[BLOCK];")
            results.append((node, f"out{k}[k] = v{node};"))
            writes.append(f"pack(out{k}, walk.bytes({target}), n);")
        elif action == STORE:
            ctype = _IN_MEMORY[dtype]
            if program.single or gridded is not None:
                reads.append(f"{ctype}* out{k} = ({ctype}*){target} + i;")
            else:
                setup.append(f"Store<{ctype}> store{k}(places[{k}], addresses);")
                reads.append(f"{ctype}* out{k} = store{k}.at(i, n);")
                writes.append(f"store{k}.end_block(i, n);")
            results.append((node, f"out{k}[k] = v{node}{' & 1' * (dtype == torch.bool)};"))
        else:
            reduction = f"{'Along' if along else 'Whole'}<{action.capitalize()}>"
            setup.append(f"{reduction} reduction{k}(places[{k}], begin, end, partials);")
            results.append((node, f"reduction{k}.put(k, v{node});"))
            reductions.append(f"reduction{k}")
    block = [
        *reads,
        *_loops(program, varying, results),
        *writes,
        *[f"{x}.end_block(n);" for x in reductions],
    ]
    if program.single:
        walk = ["const int64_t i = 0;", "const int n = 1;", *block]
    elif gridded is not None:  # a whole block's loops are faster for knowing their length
        whole = [f"if (walk.length() == {length}) {{", f"  const int n = {length};"]
        short = ["} else {", "  const int n = walk.length();"]
        either = [*whole, *_indented(block), *short, *_indented(block), "}"]
        walk = [
            f"for (Blocks walk(places[{gridded}], begin); walk.i < end; walk.advance()) {{",
            *_indented(["const int64_t i = walk.i;", *either]),
            "}",
        ]
    else:
        start = f"const int64_t i = begin + block_start<{_streams(program)}>(done, end - begin);"
        walk = [
            "for (int64_t done = 0; done < end - begin; done += BLOCK) {",
            *_indented([start, "const int n = at_most(BLOCK, end - i);", *block]),
            "}",
        ]
    return "\n".join(
        [
            "EXPORT void work(const Place* places, void* const* addresses, int64_t begin,",
            "                 int64_t end, double* partials) {",
            *_indented([*setup, *walk, *[f"{x}.end_piece();" for x in reductions]]),
            "}\n",
        ]
    )

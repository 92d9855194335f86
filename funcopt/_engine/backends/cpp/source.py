"""The C++ of a program: one loop over a block of elements, inside one over a piece of a row."""

import functools
import math
from importlib import resources
from typing import NamedTuple

import torch

from funcopt._engine.backends.cpp.loops import QUARTERS, kept_by_element, plan_of, shared_by_block
from funcopt._engine.backends.cpp.words import NARROW, in_words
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
    Output,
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


@functools.cache
def _file(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def runner() -> str:
    return _file("common.h") + _file("runner.cpp")


def tensors() -> str:
    return _file("common.h") + _file("tensors.cpp")


def recycling() -> str:
    return _file("common.h") + _file("recycling.cpp")


def rows() -> str:
    return _file("common.h") + _file("rows.cpp")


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


def _converts(program: Program, node: Node, to_float: bool) -> bool:
    is_cast = node.op == "cast" and node.dtype.is_floating_point == to_float
    return is_cast and program.nodes[node.args[0]].dtype.is_floating_point != to_float


def _makes_round_trip(program: Program, index: int) -> bool:
    """Whether it turns a float into an integer, from which a float may be made again."""
    if not _converts(program, program.nodes[index], to_float=False):
        return False
    reached = {index}
    for k, node in enumerate(program.nodes[index:], index):
        if not reached.isdisjoint(node.args):
            if _converts(program, node, to_float=True):
                return True
            reached.add(k)
    return False


def _extreme_test(program: Program, node: Node) -> tuple[int, ...] | None:
    """For a maximum or a minimum of floats, what it compares, and the test for a NaN."""
    either, (_, b, a) = program.nodes[node.args[0]], node.args
    if either.op != "or" or not node.dtype.is_floating_point:
        return None
    less, is_nan = (program.nodes[k] for k in either.args)
    matches = less.op == "lt" and {*less.args} == {a, b} and is_nan[::2] == ("ne", (b, b))
    return (*less.args, either.args[1]) if matches else None


def _expression(program: Program, position: int) -> str:
    node = program.nodes[position]
    args = [f"v{k}" for k in node.args]
    if node.op == "const":
        return _literal(node)
    if node.op == "cast" and program.nodes[node.args[0]].dtype == torch.bool:
        args = [f"{args[0]} & 1"]
    if _makes_round_trip(program, position):
        return f"{_TYPES[node.dtype]}({args[0]}) ^ zero"
    if (hidden := _rotation(program, node)) is not None:
        args[1] = f"by{hidden}"
    if node.op == "where" and not node.dtype.is_floating_point and node.dtype != torch.bool:
        test = program.nodes[node.args[0]]
        if test.op == "lt" and {*test.args} == {*node.args[1:]}:  # one instruction, if so written
            return "v{} < v{} ? {} : {}".format(*test.args, *args[1:])
    if node.op == "where" and (found := _extreme_test(program, node)) is not None:
        return "or_nan(v{} < v{} ? {} : {}, v{})".format(*found[:2], *args[1:], found[2])
    if node.op != "input":
        return _TEXT[node.op].format(*args, type=_TYPES[node.dtype])
    place, kind = f"places[{node.value}]", program.inputs[node.value].kind
    if kind == CONSTANT:
        return _from_bits(f"int64_t(addresses[{place}.slot])", node.dtype)
    if kind == POSITIONS:
        return "i + k"
    index = {SCALAR: f"{place}.a", BLOCKS: "tile.block + b"}.get(kind, "k")
    load = f"in{node.value}[{index}]"
    return f"-Flag({load} != 0)" if node.dtype == torch.bool else load


def _statement(program: Program, index: int) -> str:
    return f"const {_TYPES[program.nodes[index].dtype]} v{index} = {_expression(program, index)};"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _loop(head: str, body: list[str]) -> list[str]:
    return [f"{head} {{", *_indented(body), "}"]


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


def _progressions(program: Program, varying: list[bool]) -> dict[int, tuple[str, str]]:
    """The integers that rise evenly with the position: a block's first, and the difference."""
    found: dict[int, tuple[str, str]] = {}
    for k, (op, dtype, args, value) in enumerate(program.nodes):
        if op == "input" and program.inputs[value].kind == POSITIONS:
            found[k] = "i", "1"
        elif args and args[0] in found and not any(varying[x] for x in args[1:]):
            first, step = found[args[0]]
            if op == "cast" and dtype == torch.int32:
                found[k] = f"int32_t({first})", f"int32_t({step})"
            elif op == "add":
                found[k] = f"({first} + v{args[1]})", step
            elif op == "mul":
                found[k] = f"{first} * v{args[1]}", f"{step} * v{args[1]}"
    return found


class _Stage(NamedTuple):
    """One loop over a block's elements, and the statements that come before and after it."""

    before: list[str]
    body: list[str]
    after: list[str]

    def lines(self) -> list[str]:
        loop = _loop("INDEPENDENT for (int k = 0; k < n; ++k)", self.body)
        return [*self.before, *loop, *self.after]


class _Kernel:
    """Gathers the statements of a program, each in its place among the loops."""

    def __init__(self, program: Program) -> None:
        self.gridded = program.gridded()
        stored = [program.nodes[output.node].dtype for output in program.outputs]
        program = program if self.gridded is None else in_words(program)
        self.program, self.plan = program, plan_of(program)
        self.stages = [_Stage([], [], []) for _ in range(max(self.plan.stages) + 1)]
        self.shared = shared_by_block(program, self.plan)
        self.setup: list[str] = []
        self.finish: list[str] = []
        for node, (op, _, _, value) in enumerate(program.nodes):
            if op == "input":
                self._read(value, self.stages[self.plan.stages[node]])
        self._work()
        for k, (output, stage) in enumerate(zip(program.outputs, self.plan.writes)):
            self._write(len(program.inputs) + k, output, stored[k], self.stages[stage])

    def _read(self, k: int, stage: _Stage) -> None:
        kind, dtype = self.program.inputs[k]
        ctype, address = _IN_MEMORY[stored_as(dtype)], f"addresses[places[{k}].slot]"
        if kind in (SCALAR, BLOCKS):
            self.setup.append(f"const {ctype}* in{k} = (const {ctype}*){address};")
        elif kind == NIBBLES:
            stage.before.append(f"uint8_t in{k}[BLOCK];")
            stage.before.append(f"unpack(tile.bytes(b, {address}), in{k}, n);")
        elif kind == ELEMENTS:
            self.setup.append(f"const {ctype}* all{k} = (const {ctype}*){address};")
            if self.gridded is not None and stored_as(dtype) in NARROW:
                stage.before.append(f"alignas(64) int32_t in{k}[{LARGEST}];")
                stage.before.append(f"widen(all{k} + i, in{k}, n);")
            else:
                stage.before.append(f"const {ctype}* in{k} = all{k} + i;")
            if self.gridded is not None:
                stage.before.append(f"fetch_ahead<{LARGEST}>(all{k} + i);")
            elif [x.kind for x in self.program.inputs].count(ELEMENTS) == 1:
                stage.before.append(f"fetch_ahead<BLOCK>(in{k});")
        elif kind == BROADCAST:
            self.setup.append(f"Broadcast<{ctype}> broadcast{k}(places[{k}], addresses, begin);")
            stage.before.append(f"const {ctype}* in{k} = broadcast{k}.read(n);")

    def _kept(self, k: int) -> str:
        """The array in which this block's values of a node wait for a later loop."""
        return f"kept{k}" if self.gridded is None else f"kept{k}[b]"

    def _work(self) -> None:
        program, nodes, (varying, each, stages, _) = self.program, self.program.nodes, self.plan
        for k in sorted({n for node in nodes if (n := _rotation(program, node)) is not None}):
            ctype = _TYPES[nodes[k].dtype]
            self.setup.append(f"const {ctype} by{k} = opaque<{ctype}>({_literal(nodes[k])});")
        if any(_makes_round_trip(program, k) for k in range(len(nodes))):
            self.setup.append("const int32_t zero = opaque(0);")
        self.setup += [_statement(program, k) for k, varies in enumerate(varying) if not varies]
        sines = [k for k, node in enumerate(nodes) if varying[k] and node.op in QUARTERS]
        kept = kept_by_element(program, self.plan)
        shape = "[BLOCK]" if self.gridded is None else f"[TILE][{LARGEST}]"
        self.setup += [
            f"alignas(64) {_TYPES[nodes[k].dtype]} kept{k}{shape};" for k in sorted(kept)
        ]
        rising = _progressions(program, varying)
        for number, (before, body, _) in enumerate(self.stages):
            for k, (op, dtype, args, _) in enumerate(nodes):
                declared, is_now = f"{_TYPES[dtype]} v{k}", stages[k] == number
                if k in sines and is_now:
                    x, y = self._kept(args[0]), self._kept(k)
                    before.append(f"sines({x}, {y}, n, {QUARTERS[op]});")
                if op == "block_max" and stages[k] == number + 1:
                    self._maximum(k, self.stages[number])
                elif (k in sines and is_now) or (k in kept and each[k] and stages[k] < number):
                    body.append(f"const {declared} = {self._kept(k)}[k];")
                elif each[k] and is_now and op == "mul" and k in rising and dtype == torch.int32:
                    before.append(f"int32_t next{k} = {rising[k][0]};")  # a sum costs less
                    body += [f"const {declared} = next{k};", f"next{k} += {rising[k][1]};"]
                elif each[k] and is_now:
                    body.append(_statement(program, k))
                elif k in self.shared and stages[k] <= number:
                    before.append(f"const {declared} = each{k}[b];")
                if k in kept and k not in sines and is_now:
                    body.append(f"{self._kept(k)}[k] = v{k};")

    def _maximum(self, k: int, stage: _Stage) -> None:
        """The largest of some complements is the complement of the least."""
        nodes = self.program.nodes
        op, _, args, _ = nodes[term := nodes[k].args[0]]
        flips = op == "xor" and nodes[args[1]] == Node("const", torch.int32, (), -1)
        start, wins, term = ("MAX", "<", args[0]) if flips else ("MIN", ">", term)
        stage.before.append(f"int32_t v{k} = INT32_{start};")
        stage.body.append(f"v{k} = v{k} {wins} v{term} ? v{k} : v{term};")
        stage.after.append(f"each{k}[b] = {'~' * flips}v{k};")

    def _write(self, k: int, output: Output, dtype: torch.dtype, stage: _Stage) -> None:
        (action, node, along), (before, body, after) = output, stage
        target = f"addresses[places[{k}].slot]"
        if self.program.stores(output) == BLOCKS:
            after.append(f"(({_IN_MEMORY[dtype]}*){target})[tile.block + b] = v{node};")
        elif self.program.stores(output) == NIBBLES:
            before.append(f"uint8_t out{k}[BLOCK];")
            body.append(f"out{k}[k] = v{node};")
            after.append(f"pack(out{k}, tile.bytes(b, {target}), n);")
        elif action == STORE:
            ctype = _IN_MEMORY[dtype]
            if self.gridded is not None and dtype in NARROW:
                self.setup.append(f"{ctype}* all{k} = ({ctype}*){target};")
                before.append(f"alignas(64) int32_t out{k}[{LARGEST}];")
                after.append(f"narrow(out{k}, all{k} + i, n);")
            elif self.program.single or self.gridded is not None:
                self.setup.append(f"{ctype}* all{k} = ({ctype}*){target};")
                before.append(f"{ctype}* out{k} = all{k} + i;")
            else:
                self.setup.append(f"Store<{ctype}> store{k}(places[{k}], addresses);")
                before.append(f"{ctype}* out{k} = store{k}.at(i, n);")
                after.append(f"store{k}.end_block(i, n);")
            body.append(f"out{k}[k] = v{node}{' & 1' * (dtype == torch.bool)};")
        else:
            reduction = f"{'Along' if along else 'Whole'}<{action.capitalize()}>"
            self.setup.append(f"{reduction} reduction{k}(places[{k}], begin, end, partials);")
            body.append(f"reduction{k}.put(k, v{node});")
            after.append(f"reduction{k}.end_block(n);")
            self.finish.append(f"reduction{k}.end_piece();")

    def _tile(self) -> list[str]:
        """Each stage for all the blocks of a tile, after a loop that works their own values out."""
        nodes, (varying, each, stages, _) = self.program.nodes, self.plan
        once = [k for k, varies in enumerate(varying) if varies and not each[k]]
        lines = [f"{_TYPES[nodes[k].dtype]} each{k}[TILE];" for k in sorted(self.shared)]
        for number, stage in enumerate(self.stages):
            own = []
            for k in once:
                if stages[k] == number and nodes[k].op != "block_max":
                    own += [
                        _statement(self.program, k),
                        *[f"each{k}[b] = v{k};"] * (k in self.shared),
                    ]
                elif stages[k] <= number and k in self.shared:
                    own.append(f"const {_TYPES[nodes[k].dtype]} v{k} = each{k}[b];")
            lines += _loop("INDEPENDENT for (int b = 0; b < tile.count; ++b)", own)
            head = f"tile.each<{LARGEST}>([&](int b, int64_t i, int n) INLINED {{"
            lines += [head, *_indented(stage.lines()), "});"]
        return lines

    def walk(self) -> list[str]:
        if self.gridded is not None:
            head = f"for (Tile tile(places[{self.gridded}], begin); tile.advance(end);)"
            return _loop(head, self._tile())
        block = [line for stage in self.stages for line in stage.lines()]
        if self.program.single:
            return ["const int64_t i = 0;", "const int n = 1;", *block]
        start = f"begin + block_start<{_streams(self.program)}>(done, end - begin)"
        return _loop(
            "for (int64_t done = 0; done < end - begin; done += BLOCK)",
            [f"const int64_t i = {start};", "const int n = at_most(BLOCK, end - i);", *block],
        )


@functools.lru_cache(maxsize=1024)
def kernel(program: Program) -> str:
    """The function `work`, which follows the prelude."""
    parts = _Kernel(expanded(program))
    return "\n".join(
        [
            "EXPORT void work(const Place* places, void* const* addresses, int64_t begin,",
            "                 int64_t end, double* partials) {",
            *_indented([*parts.setup, *parts.walk(), *parts.finish]),
            "}\n",
        ]
    )

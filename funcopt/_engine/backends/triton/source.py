"""The Triton source of a launch.

A launch works through *pieces*, each a few words of a table. The first word picks one of the
kernel's *cases*, so leaves that follow different programs share a launch. Totals go to `parts`,
and a later case joins them. There are no atomics, so the order of a sum is fixed.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from funcopt._engine.ir.expansions import expanded, stored_as
from funcopt._engine.ir.nodes import COMPARISONS, INTEGER_OF_SIZE, Node, number_of
from funcopt._engine.ir.program import (
    BLOCKS,
    BROADCAST,
    CONSTANT,
    ELEMENTS,
    NIBBLES,
    POSITIONS,
    SCALAR,
    STORE,
    SUM,
    Program,
)
from funcopt.tree._blocks import LARGEST

BLOCK, WARPS = 1024, 4
_TILE = BLOCK // LARGEST, LARGEST
WORDS = 6  # of a piece
ALIGNMENT = 16  # bytes, for 128-bit loads and stores
# A tile for totals along axes, by whether it is wide: its entries, and the terms of each.
TILES = {True: (64, 16), False: (4, 256)}


class Walk(NamedTuple):
    """The piece `(case, row, begin, end, number)`: elements of a row, in order.

    On a grid, `begin` and `end` count its blocks.
    """

    program: Program


class WalkAlong(NamedTuple):
    """The piece `(case, row, begin, end, number, entry)`: some terms of a tile of entries."""

    program: Program
    output: int
    wide: bool


class Join(NamedTuple):
    """The piece `(case, slot, begin, end, entry)`: one total, from adjacent parts."""

    action: str


class JoinAlong(NamedTuple):
    """The piece `(case, slot, begin, end, entry, count)`: totals, from parts `count` apart."""

    action: str
    along: bool = True


Case = Walk | WalkAlong | Join | JoinAlong

_TEXT = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "quotient": "{} // {}",
    "muladd": "{} * {} + {}",
    "sqrt": "tl.sqrt({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "where": "tl.where({}, {}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "cast": "{}.to({type})",
    "bitcast": "{}.to({type}, bitcast=True)",
    "block_max": "tl.max(tl.where(inside, {}, -2147483648), 1)[:, None]",
    BLOCKS: "{}",
    NIBBLES: "{}",
}
_BY_DTYPE = {
    torch.float64: _TEXT | {"muladd": "tl.fma({}, {}, {})"},
    # In float32, Triton's plain division and root are approximate.
    torch.float32: _TEXT
    | {"muladd": "tl.fma({}, {}, {})", "div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"},
}
_POINTED = (SCALAR, BROADCAST, BLOCKS, NIBBLES)
_HEAD = """import triton
import triton.language as tl


@triton.jit
def kernel(pieces, rows, addresses, parts):"""


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{str(dtype).removeprefix('torch.')}"


def _pointer(address: str, dtype: torch.dtype) -> str:
    stored = torch.int8 if dtype == torch.bool else stored_as(dtype)
    return f"{address}.to(tl.pointer_type({_type(stored)}))"


def _from_bits(bits: str, dtype: torch.dtype) -> str:
    return f"{bits}.to({_type(INTEGER_OF_SIZE[dtype.itemsize])}).to({_type(dtype)}, bitcast=True)"


def _literal(node: Node) -> str:
    number = number_of(node.value, node.dtype)
    if not math.isfinite(number) or (number == 0 and node.value):
        return _from_bits(f"tl.full((), {node.value}, tl.int64)", node.dtype)
    return f"tl.full((), {+number!r}, {_type(node.dtype)})"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _words(*names: str) -> list[str]:
    return [f"{name} = tl.load(piece + {k})" for k, name in enumerate(names, 1)]


# A maximum is taken of the terms' bits. Those are in the terms' order, and keep a NaN.
def _start(action: str, shape: object) -> str:
    return f"tl.full({shape}, 0, {'tl.float64' if action == SUM else 'tl.int64'})"


def _added(action: str, total: str, terms: str, mask: str | None) -> str:
    terms = terms if mask is None else f"tl.where({mask}, {terms}, 0.0)"
    if action == SUM:
        return f"{total} += {terms}"
    return f"{total} = tl.maximum({total}, {terms}.to(tl.int64, bitcast=True) & {2**63 - 1})"


def _finished(action: str, total: str, axis: int | None) -> str:
    total = total if axis is None else f"tl.{action}({total}, {axis})"
    return total if action == SUM else f"{total}.to(tl.float64, bitcast=True)"


class _Body:
    """The text of a program's nodes, for a row whose words start at `row`."""

    def __init__(self, program: Program, outputs: Sequence[int]) -> None:
        self.program = expanded(program.only(outputs))
        self.varying = self.program.varying()
        places = [len(program.inputs) + k for k in outputs]
        self.outputs = list(zip(places, self.program.outputs))
        read = [node.value for node in self.program.nodes if node.op == "input"]
        self.kinds = {k: program.inputs[k].kind for k in read}
        stored = [k for k, output in self.outputs if output.action == STORE]
        self.streams = [k for k, kind in self.kinds.items() if kind == ELEMENTS] + stored

    @staticmethod
    def word(place: int, field: int) -> str:
        return f"tl.load(row + {1 + 3 * place + field})"

    def setup(self) -> list[str]:
        lines = []
        for k in [*self.streams, *(k for k, x in self.kinds.items() if x in _POINTED)]:
            lines.append(f"at{k} = tl.load(addresses + {self.word(k, 0)})")
            if self.kinds.get(k) == BROADCAST:
                lines += [f"run{k} = {self.word(k, 1)}", f"count{k} = {self.word(k, 2)}"]
        if (grid := self.program.gridded()) is not None:
            lines += [f"width = {self.word(grid, 1)}", f"size = {self.word(grid, 2)}"]
            lines += ["per_row = (width + size - 1) // size"]
        return lines + self.nodes(False, "", {}, None)

    def nodes(
        self, varying: bool, index: str, pointers: dict[int, str], mask: str | None
    ) -> list[str]:
        lines = []
        for k, node in enumerate(self.program.nodes):
            if self.varying[k] != varying:
                continue
            if node.op == "input":
                text = self._load(node, index, pointers, mask)
            elif node.op == "const":
                text = _literal(node)
            else:
                args = [f"v{arg}" for arg in node.args]
                text = _BY_DTYPE.get(node.dtype, _TEXT)[node.op].format(
                    *args, type=_type(node.dtype)
                )
            if node.dtype == torch.bool and not varying and node.op in (*COMPARISONS, "input"):
                # The interpreter would spread a scalar comparison in its operands' dtype.
                text = f"tl.where({text}, tl.full((), 1, tl.int1), tl.full((), 0, tl.int1))"
            lines.append(f"v{k} = {text}")
        return lines

    def _load(self, node: Node, index: str, pointers: dict[int, str], mask: str | None) -> str:
        k, kind = node.value, self.kinds[node.value]
        if kind == CONSTANT:
            return _from_bits(f"tl.load(addresses + {self.word(k, 0)})", node.dtype)
        if kind == POSITIONS:
            return index
        offset = {SCALAR: self.word(k, 1), BROADCAST: f"({index}) // run{k} % count{k}"}
        offset |= {BLOCKS: "block", NIBBLES: "byte"}
        mask = "has_block" if kind == BLOCKS else mask
        pointer = pointers.get(k) or f"{_pointer(f'at{k}', node.dtype)} + {offset.get(kind, index)}"
        load = f"tl.load({pointer})" if mask is None else f"tl.load({pointer}, {mask}, 0)"
        if kind == NIBBLES:
            return f"(({load}.to(tl.int32) >> (column % 2 * 4).to(tl.int32)) & 15).to(tl.uint8)"
        return f"{load} != 0" if node.dtype == torch.bool else load

    def store(self, node: int, pointer: str, mask: str | None) -> str:
        value = f"v{node}{'.to(tl.int8)' * (self.program.nodes[node].dtype == torch.bool)}"
        return f"tl.store({pointer}, {value}{'' if mask is None else f', {mask}'})"

    def block(self, mask: str | None) -> list[str]:
        """The work on BLOCK elements from `i` on. With no mask, every stream is aligned."""
        dtypes = {k: self.program.nodes[output.node].dtype for k, output in self.outputs}
        dtypes |= dict(enumerate(dtype for _, dtype in self.program.inputs))
        pointers = {}
        for k in self.streams:
            start = _pointer(f"(at{k} + i * {dtypes[k].itemsize})", dtypes[k])
            pointers[k] = f"{start if mask else f'tl.multiple_of({start}, {ALIGNMENT})'} + lanes"
        lines = self.nodes(True, "i + lanes", pointers, mask)
        if any(output.action == STORE for _, output in self.outputs):
            # Triton may have one thread load an element, and another store to it.
            lines.append("tl.debug_barrier()")
        for k, (action, node, _) in self.outputs:
            if action == STORE:
                lines.append(self.store(node, pointers[k], mask))
            else:
                lines.append(_added(action, f"total{k}", f"v{node}", mask))
        return [*lines, f"i += {BLOCK}"]

    def blocks(self) -> list[str]:
        """The work on some blocks of a grid from block `i` on, one in each row of a tile."""
        lines = [
            f"block = i + tl.arange(0, {_TILE[0]})[:, None]",
            "has_block = block < end",
            "first = block % per_row * size",
            "column = first + lanes",
            "inside = has_block & (lanes < size) & (column < width)",
            "index = block // per_row * width + column",
            "row_bytes = block // per_row * ((width + 1) // 2)",
            "byte = row_bytes + column // 2",
            *self.nodes(True, "index", {}, "inside"),
            "tl.debug_barrier()",
        ]
        for k, output in self.outputs:
            kind, node = self.program.stores(output), output.node
            start = _pointer(f"at{k}", self.program.nodes[node].dtype)
            if output.action != STORE:
                lines.append(_added(output.action, f"total{k}", f"v{node}", "inside"))
            elif kind == NIBBLES:
                halves = f"tl.where(inside, v{node}.to(tl.int32) << (lanes % 2 * 4), 0)"
                lines += [
                    f"pairs = 2 * tl.arange(0, {_TILE[1] // 2})[None, :]",
                    f"both = tl.sum(tl.reshape({halves}, ({_TILE[0]}, {_TILE[1] // 2}, 2)), 2)",
                    "has_pair = has_block & (pairs < size) & (first + pairs < width)",
                    "at_pair = row_bytes + (first + pairs) // 2",
                    f"tl.store({start} + at_pair, both.to(tl.uint8), has_pair)",
                ]
            else:
                where = ("block", "has_block") if kind == BLOCKS else ("index", "inside")
                lines.append(self.store(node, f"{start} + {where[0]}", where[1]))
        return [*lines, f"i += {_TILE[0]}"]


_OPEN_ROW = ["row = rows + tl.load(piece + 1)", "present = tl.load(addresses + tl.load(row)) != 0"]
_FROM_INDEX = [
    "column = index % width",
    "block = index // width * per_row + column // size",
    "has_block = inside",
    "byte = index // width * ((width + 1) // 2) + column // 2",
]
_OPEN_SPAN = ["i = tl.load(piece + 2)", "end = tl.where(present, tl.load(piece + 3), i)"]


def _walk(program: Program) -> list[str]:
    body = _Body(program, [k for k, output in enumerate(program.outputs) if not output.along])
    if program.single:
        stores = [
            body.store(node, _pointer(f"at{k}", body.program.nodes[node].dtype), None)
            for k, (_, node, _) in body.outputs
        ]
        return [*_OPEN_ROW, "if present:", *_indented([*body.setup(), *stores])]
    totals = [(k, action) for k, (action, _, _) in body.outputs if action != STORE]
    if program.gridded() is not None:
        return _walk_blocks(body, totals)
    addresses = " | ".join(f"at{k}" for k in body.streams) or "i"
    return [
        *_OPEN_ROW,
        *_OPEN_SPAN,
        *body.setup(),
        f"lanes = tl.arange(0, {BLOCK})",
        *[f"total{k} = {_start(action, (BLOCK,))}" for k, action in totals],
        *["own_parts = parts + tl.load(piece + 4)"] * bool(totals),
        f"aligned_end = tl.where((({addresses}) & {ALIGNMENT - 1}) == 0, end, i)",
        f"while i + {BLOCK} <= aligned_end:",
        *_indented(body.block(None)),
        "while i < end:",
        *_indented(
            [f"inside = lanes < tl.minimum(end - i, {BLOCK}).to(tl.int32)", *body.block("inside")]
        ),
        *[
            f"tl.store(own_parts + {body.word(k, 0)}, {_finished(action, f'total{k}', 0)})"
            for k, action in totals
        ],
    ]


def _walk_blocks(body: _Body, totals: list[tuple[int, str]]) -> list[str]:
    return [
        *_OPEN_ROW,
        *_OPEN_SPAN,
        *body.setup(),
        f"lanes = tl.arange(0, {LARGEST})[None, :]",
        *[f"total{k} = {_start(action, _TILE)}" for k, action in totals],
        "while i < end:",
        *_indented(body.blocks()),
        *[
            f"tl.store(parts + tl.load(piece + 4) + {body.word(k, 0)}, "
            f"{_finished(action, f'tl.{action}(total{k}, 1)', 0)})"
            for k, action in totals
        ],
    ]


def _walk_along(program: Program, output: int, wide: bool) -> list[str]:
    body, (width, depth) = _Body(program, [output]), TILES[wide]
    ((k, (action, node, _)),) = body.outputs
    across, down = ("[None, :]", "[:, None]")[:: 1 if wide else -1]
    loop = [
        f"terms = i + tl.arange(0, {depth})",
        f"inside = (entries < count){across} & (terms < end){down}",
        f"index = (entries * run){across} + (terms // run * (run * count) + terms % run){down}",
        *_FROM_INDEX * (program.gridded() is not None),
        *body.nodes(True, "index", {}, "inside"),
        _added(action, "total", f"v{node}", "inside"),
        f"i += {depth}",
    ]
    return [
        *_OPEN_ROW,
        *_OPEN_SPAN,
        *body.setup(),
        f"run = {body.word(k, 1)}",
        f"count = {body.word(k, 2)}",
        f"entries = tl.load(piece + 5) + tl.arange(0, {width})",
        f"total = {_start(action, (depth, width) if wide else (width, depth))}",
        "while i < end:",
        *_indented(loop),
        f"first = parts + {body.word(k, 0)} + tl.load(piece + 4) * count",
        f"totals = {_finished(action, 'total', int(not wide))}",
        "tl.store(first + entries, totals, entries < count)",
    ]


def _join(action: str, along: bool) -> list[str]:
    inside = "lanes < count - entry" if along else "lanes < end - i"
    target = f"{_pointer('tl.load(addresses + slot)', torch.float64)} + entry"
    total = _finished(action, "total", None if along else 0)
    return [
        *_words("slot", "i", "end", "entry", *["count"] * along),
        f"lanes = tl.arange(0, {BLOCK})",
        f"total = {_start(action, (BLOCK,))}",
        "while i < end:",
        f"    {_added(action, 'total', f'tl.load(parts + i + lanes, {inside}, 0.0)', None)}",
        f"    i += {'count' if along else BLOCK}",
        f"tl.store({target} + lanes, {total}, {inside})"
        if along
        else f"tl.store({target}, {total})",
    ]


@functools.lru_cache(maxsize=1024)
def _case(case: Case) -> tuple[str, ...]:
    if isinstance(case, Walk):
        return tuple(_walk(*case))
    if isinstance(case, WalkAlong):
        return tuple(_walk_along(*case))
    return tuple(_join(case.action, isinstance(case, JoinAlong)))


def module(cases: Sequence[Case], serial: bool) -> str:
    """A module that defines `kernel`.

    Each program of a launch takes one piece. If the kernel is `serial`, a single program takes them
    all in turn, up to one whose case is -1, and each piece sees what those before it stored.
    """
    choose = []
    for number, case in enumerate(cases):
        choose += [f"if case == {number}:", *_indented(_case(case))]
    find = [f"piece = pieces + number * {WORDS}", "case = tl.load(piece)"]
    body = ["number = tl.program_id(0).to(tl.int64)"]
    if serial:
        body.append(f"while tl.load(pieces + number * {WORDS}) >= 0:")
        body += _indented([*find, *choose, "tl.debug_barrier()", "number += 1"])
    else:
        body += [*find, *choose]
    return "\n".join([_HEAD, *_indented(body), ""])

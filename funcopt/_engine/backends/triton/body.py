"""The Triton source of a program's loads, arithmetic and stores.

A piece is walked in *tiles*. Each row of a tile is a *group* of neighbours in memory that one
thread holds, so all dtypes have one layout. If a piece is `whole`, each group is aligned and
complete, and one instruction moves it. Only loads and stores differ by that: the arithmetic is
written once, and adds in one order. Places past the end repeat the last elements, so only
reductions need a mask.
"""

import math
from collections.abc import Callable, Sequence

import torch

from funcopt._engine.ir.expansions import expanded, stored_as
from funcopt._engine.ir.nodes import COMPARISONS, INTEGER_OF_SIZE, Node, number_of
from funcopt._engine.ir.program import (
    BLOCKS,
    BROADCAST,
    CONSTANT,
    ELEMENTS,
    MAX,
    NIBBLES,
    POSITIONS,
    SCALAR,
    STORE,
    SUM,
    Program,
)
from funcopt.tree._blocks import LARGEST

WARPS, GROUP = 4, 4
# A tile's groups are in three axes: a thread's turns, and threads `down` and `across`. On a grid,
# each `down` is a block.
TILE = 2, 8, LARGEST // (2 * GROUP), GROUP
THIN_TILE = 1, 8, 16, 1  # for a long program, which would take more registers than it is worth
LONG_BYTES, LONG_READS = 800, 12  # of one element
_GROUPED = POSITIONS, ELEMENTS, BROADCAST, NIBBLES


def reduced(action: str, tile: str, axes: Sequence[int]) -> str:
    for axis in axes:
        tile = f"tl.{action}({tile}, {axis}, keep_dims=True)"
    return tile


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
    "block_max": reduced(MAX, f"tl.broadcast_to({{}}, {TILE})", (0, 3, 2)),
    BLOCKS: "{}",
    NIBBLES: "{}",
}
# One instruction each, where their expansions take three. They put -0 below 0.
_NATIVE = {
    (op, torch.float32): f"tl.{op}({{}}, {{}}, tl.PropagateNan.ALL)"
    for op in ("maximum", "minimum")
}
_BY_DTYPE = {
    torch.float64: _TEXT | {"muladd": "tl.fma({}, {}, {})"},
    # In float32, Triton's plain division and root are approximate.
    torch.float32: _TEXT
    | {"muladd": "tl.fma({}, {}, {})", "div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
    | {op: text for (op, _), text in _NATIVE.items()},
}


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{str(dtype).removeprefix('torch.')}"


def pointer(address: str, dtype: torch.dtype) -> str:
    stored = torch.int8 if dtype == torch.bool else stored_as(dtype)
    return f"{address}.to(tl.pointer_type({_type(stored)}))"


def _from_bits(bits: str, dtype: torch.dtype) -> str:
    return f"{bits}.to({_type(INTEGER_OF_SIZE[dtype.itemsize])}).to({_type(dtype)}, bitcast=True)"


def _literal(node: Node) -> str:
    number = number_of(node.value, node.dtype)
    if not math.isfinite(number) or (number == 0 and node.value):
        return _from_bits(f"tl.full((), {node.value}, tl.int64)", node.dtype)
    return f"tl.full((), {+number!r}, {_type(node.dtype)})"


def _flag(comparison: str) -> str:
    """The interpreter would spread a comparison of scalars in its operands' dtype."""
    return f"tl.where({comparison}, tl.full((), 1, tl.int1), tl.full((), 0, tl.int1))"


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def flat(tile: Sequence[int]) -> tuple[int, int]:
    return math.prod(tile[:3]), tile[3]


def _nibbles(place: int) -> str:
    """The address of the two bytes that hold a whole group."""
    return f"{pointer(f'at{place}', torch.int16)} + start // {GROUP}"


# A maximum is taken of the terms' bits. Those are in the terms' order, and keep a NaN.
def zeros(action: str, shape: object) -> str:
    return f"tl.full({shape}, 0, {'tl.float64' if action == SUM else 'tl.int64'})"


def added(action: str, total: str, terms: str) -> str:
    terms = f"tl.where(inside, {terms}, 0.0)"
    if action == SUM:
        return f"{total} += {terms}"
    return f"{total} = tl.maximum({total}, {terms}.to(tl.int64, bitcast=True) & {2**63 - 1})"


def finished(action: str, total: str) -> str:
    return total if action == SUM else f"{total}.to(tl.float64, bitcast=True)"


class Body:
    """The text of a program's nodes, for a row whose words start at `row`."""

    def __init__(self, program: Program, outputs: Sequence[int]) -> None:
        self.program = expanded(program.only(outputs), list(_NATIVE))
        self.varying = self.program.varying()
        places = [len(program.inputs) + k for k in outputs]
        self.outputs = list(zip(places, self.program.outputs))
        self.stored = {k: output for k, output in self.outputs if output.action == STORE}
        self.reductions = {k: output for k, output in self.outputs if output.action != STORE}
        nodes = self.program.nodes
        self.reads = {node.value: n for n, node in enumerate(nodes) if node.op == "input"}
        self.kinds = {k: program.inputs[k].kind for k in self.reads}
        self.kinds |= {k: self.program.stores(output) for k, output in self.stored.items()}
        self.dtypes = {k: nodes[n].dtype for k, n in self.reads.items()}
        self.dtypes |= {k: nodes[output.node].dtype for k, output in self.stored.items()}

    @staticmethod
    def word(place: int, field: int) -> str:
        return f"tl.load(row + {1 + 3 * place + field}){'.to(INDEX)' * bool(field)}"

    def is_long(self) -> bool:
        nodes = [x for x, own in zip(self.program.nodes, self.varying) if own and x.op != "bitcast"]
        reads = sum(node.op == "input" for node in nodes)
        return reads > LONG_READS or sum(node.dtype.itemsize for node in nodes) > LONG_BYTES

    def setup(self) -> list[str]:
        """What is the same for a whole row."""
        lines = []
        for k, kind in self.kinds.items():
            if kind != POSITIONS:
                lines.append(f"at{k} = tl.load(addresses + {self.word(k, 0)})")
            if kind == BROADCAST:
                lines += [f"run{k} = {self.word(k, 1)}", f"count{k} = {self.word(k, 2)}"]
                lines += [f"by_lane{k} = {_flag(f'run{k} == 1')}"]
        if (grid := self.program.gridded()) is not None:
            lines += [f"width = {self.word(grid, 1)}", f"size = {self.word(grid, 2)}"]
            lines += ["per_row = (width + size - 1) // size"]
        return lines + self._loads(self._load, SCALAR, CONSTANT) + self._nodes(False)

    def whole(self, *sizes: str) -> str:
        """Groups are whole if these sizes are multiples of one, and the tensors allow it too."""
        rests = [f"({size}) % {GROUP}" for size in sizes]
        for k, kind in self.kinds.items():
            rest = f"(at{k} & {min(GROUP * self.dtypes[k].itemsize, 16) - 1})"
            if kind == BROADCAST:
                rests.append(f"tl.where(by_lane{k}, {rest} | count{k} % {GROUP}, run{k} % {GROUP})")
            elif kind in (ELEMENTS, NIBBLES):
                rests.append(rest)
        return f"whole = ({' | '.join(rests)}) == 0"

    def _nodes(self, varying: bool) -> list[str]:
        lines = []
        for k, node in enumerate(self.program.nodes):
            if self.varying[k] != varying or (node.op == "input" and node.dtype != torch.bool):
                continue
            if node.op == "input":
                text = f"v{k} != 0"
            elif node.op == "const":
                text = _literal(node)
            else:
                args = [f"v{arg}" for arg in node.args]
                text = _BY_DTYPE.get(node.dtype, _TEXT)[node.op].format(
                    *args, type=_type(node.dtype)
                )
            if node.dtype == torch.bool and not varying and node.op in (*COMPARISONS, "input"):
                text = _flag(text)
            lines.append(f"v{k} = {text}")
        return lines

    def at(self, k: int) -> str:
        return pointer(f"at{k}", self.dtypes[k])

    def _group(self, k: int, start: str = "start") -> str:
        alignment = min(GROUP * self.dtypes[k].itemsize, 16)
        return f"tl.multiple_of({self.at(k)} + {start}, {[alignment] * 2}) + lane"

    def _loads(self, load: Callable[[int], str], *kinds: str) -> list[str]:
        return [f"v{n} = {load(k)}" for k, n in self.reads.items() if self.kinds[k] in kinds]

    def _load(self, k: int) -> str:
        at, nibble = self.at(k), "(index + pad)"
        return {
            CONSTANT: _from_bits(f"at{k}", self.dtypes[k]),
            SCALAR: f"tl.load({at} + {self.word(k, 1)})",
            POSITIONS: "index.to(tl.int64)",
            ELEMENTS: f"tl.load({at} + index)",
            BROADCAST: f"tl.load({at} + index // run{k} % count{k})",
            BLOCKS: f"tl.load({at} + blocks)",
            NIBBLES: f"(tl.load({at} + {nibble} // 2) >> {nibble} % 2 * 4 & 15).to(tl.uint8)",
        }[self.kinds[k]]

    def _load_group(self, k: int) -> str:
        entry = f"start // run{k} % count{k}"
        row = f"tl.load({self._group(k, entry)}, by_lane{k}, 0)"
        return {
            POSITIONS: "(start + lane).to(tl.int64)",
            ELEMENTS: f"tl.load({self._group(k)})",
            BROADCAST: f"tl.where(by_lane{k}, {row}, tl.load({self.at(k)} + {entry}))",
            NIBBLES: f"(tl.load({_nibbles(k)}).to(tl.uint32) >> lane * 4 & 15).to(tl.uint8)",
        }[self.kinds[k]]

    def _store(self, k: int, whole: bool) -> str:
        if self.kinds[k] == BLOCKS:
            return f"tl.store({self.at(k)} + block, out{k}, turn + across == 0)"
        if self.kinds[k] == ELEMENTS:
            return f"tl.store({self._group(k) if whole else f'{self.at(k)} + index'}, out{k})"
        exists = "(index == first + lane)"
        kept = f"out{k}" if whole else f"tl.where({exists}, out{k}, 0)"
        packed = reduced(SUM, f"{kept}.to(tl.uint32) << lane * 4", [1])
        if whole:
            return f"tl.store({_nibbles(k)}, {packed}.to(tl.int16))"
        pair = f"({packed} >> lane * 4).to(tl.uint8)"
        return f"tl.store({self.at(k)} + (index + pad) // 2, {pair}, {exists} & (lane % 2 == 0))"

    def result(self, node: int) -> str:
        return f"v{node}{'.to(tl.int8)' * (self.program.nodes[node].dtype == torch.bool)}"

    def tile(self, start: str | None, index: list[str], by_blocks: bool = False) -> list[str]:
        """The work on one tile, whose reductions take the places that are `inside`.

        Args:
            start: Where each group starts if the piece is whole, or None if it never is.
            index: Lines that say where each element is otherwise.
            by_blocks: Give the arithmetic a tile's four axes, so that a block's own is done once.
        """

        def either(lines: Callable[[bool], list[str]]) -> list[str]:
            if start is None or not lines(True):
                return [*index, *lines(False)]
            otherwise = indented([*index, *lines(False)])
            return [
                "if whole:",
                *indented([f"start = {start}", *lines(True)]),
                "else:",
                *otherwise,
            ]

        def as_groups(node: int, kind: str = ELEMENTS) -> str:
            shape = (*TILE[:3], 1) if kind == BLOCKS else TILE
            full = f"tl.reshape(tl.broadcast_to({self.result(node)}, {shape}), {flat(shape)})"
            return full if by_blocks else self.result(node)

        lines = either(
            lambda whole: self._loads(self._load_group if whole else self._load, *_GROUPED)
        )
        lines += self._loads(self._load, BLOCKS)
        if by_blocks:
            lines += self._loads(lambda k: f"tl.reshape(v{self.reads[k]}, {TILE})", *_GROUPED)
        lines += self._nodes(True)
        lines += [
            added(x.action, f"total{k}", as_groups(x.node)) for k, x in self.reductions.items()
        ]
        if self.stored:
            lines += [
                f"out{k} = {as_groups(x.node, self.kinds[k])}" for k, x in self.stored.items()
            ]
            lines.append("tl.debug_barrier()")  # one thread may load what another stores to
            lines += either(lambda whole: [self._store(k, whole) for k in self.stored])
        return lines

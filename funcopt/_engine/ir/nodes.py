"""The primitives, and a builder that folds constants and shares common subexpressions.

A node's arguments all have its dtype, but for a comparison's, a conversion's and the condition of
`where`. Arithmetic is in float32, float64, int32 or int64. The other dtypes are only loaded,
converted, chosen between and stored.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
DTYPES = (
    *(torch.float64, torch.float32, *HALVES),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Each primitive means what this function of torch's does. `muladd` may round its product or not.
PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for names in (
            "add sub mul div neg abs sqrt maximum minimum lerp floor round lt le eq ne where",
            "exp expm1 log log2 log10 log1p pow sin cos tanh atan2 erf",
        )
        for name in names.split()
    },
    "muladd": lambda a, b, c: torch.addcmul(c, a, b),
    "quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),  # of integers; b is positive
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,  # by less than the dtype's width, as is `shr`
    "shr": torch.bitwise_right_shift,
}
COMPARISONS = ("lt", "le", "eq", "ne")
_FORMATS = {torch.float32: ("f", "i"), torch.float64: ("d", "q")}


class Node(NamedTuple):
    """One value of a program.

    Attributes:
        op: A primitive, "cast", "bitcast", "input", "const" or "setting". Or one of three whose
            second argument is a BLOCKS input: "block_max" of int32, and "blocks" and "nibbles",
            which change nothing but how an output is stored.
        args: The positions of earlier nodes.
        value: An input's number, or a constant's bits, which tell -0.0 from 0.0.
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    value: int = 0


class Setting(NamedTuple):
    """The value of a "setting" node: a float at `place` among the chain's, and its first bits."""

    place: int
    dtype: torch.dtype
    bits: int


def bits_of(number: float, dtype: torch.dtype) -> int:
    real, integer = _FORMATS[dtype]
    return struct.unpack(integer, struct.pack(real, number))[0]


def apply(op: str, dtype: torch.dtype, args: Sequence[Tensor]) -> Tensor:
    if op == "cast":
        return args[0].to(dtype)
    return args[0].view(dtype) if op == "bitcast" else PRIMITIVES[op](*args)


def tensor_of(bits: int, dtype: torch.dtype) -> Tensor:
    """A constant as a 0-d CPU tensor."""
    if not dtype.is_floating_point:
        return torch.full((), bits, dtype=dtype, device="cpu")
    return torch.full((), bits, dtype=INTEGER_OF_SIZE[dtype.itemsize], device="cpu").view(dtype)


def number_of(bits: int, dtype: torch.dtype) -> Any:
    """A constant that is not of half precision, as a Python number."""
    if dtype not in _FORMATS:
        return bool(bits) if dtype == torch.bool else bits
    real, integer = _FORMATS[dtype]
    return struct.unpack(real, struct.pack(integer, bits))[0]


def _bits_of(x: Tensor) -> int:
    return int(x.view(INTEGER_OF_SIZE[x.element_size()]) if x.is_floating_point() else x)


def _operator(op: str, swapped: bool = False) -> Callable[["Expr", Any], "Expr"]:
    return lambda a, b: a.builder.op(op, *((b, a) if swapped else (a, b)))


class Expr:
    """A node of a builder, with Python's operators. A number beside it takes its dtype."""

    __slots__ = ("builder", "index")

    def __init__(self, builder: "Builder", index: int) -> None:
        self.builder, self.index = builder, index

    @property
    def node(self) -> Node:
        return self.builder.nodes[self.index]

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def constant(self) -> Any:
        """Its value if that is known now, else None."""
        return number_of(self.node.value, self.dtype) if self.node.op == "const" else None

    def call(self, op: str, *others: Any) -> "Expr":
        return self.builder.op(op, self, *others)

    def like(self, number: Any) -> "Expr":
        return self.builder.const(number, self.dtype)

    def to(self, dtype: torch.dtype) -> "Expr":
        return self if dtype == self.dtype else self.builder.node("cast", dtype, [self])

    def view(self, dtype: torch.dtype) -> "Expr":
        if self.node.op == "bitcast":
            return Expr(self.builder, self.node.args[0]).view(dtype)
        return self if dtype == self.dtype else self.builder.node("bitcast", dtype, [self])

    def bits(self) -> "Expr":
        return self.view(INTEGER_OF_SIZE[self.dtype.itemsize])

    def __neg__(self) -> "Expr":
        return self.call("neg")

    def __abs__(self) -> "Expr":
        return self.call("abs")

    def __invert__(self) -> "Expr":
        return self ^ (True if self.dtype == torch.bool else -1)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    eq, ne = _operator("eq"), _operator("ne")


class Builder:
    """Collects nodes. It never reorders arithmetic, so rounding and overflow are as written."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Node, int] = {}

    def add(self, node: Node) -> Expr:
        index = self._positions.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Expr(self, index)

    def input(self, number: int, dtype: torch.dtype) -> Expr:
        return self.add(Node("input", dtype, (), number))

    def const(self, number: Any, dtype: torch.dtype) -> Expr:
        if isinstance(number, int) and number >= 2**63:  # torch takes these as unsigned
            number = float(number) if dtype.is_floating_point else number - 2**64
        exact = torch.float64 if isinstance(number, float) else torch.int64
        rounded = torch.full((), number, dtype=exact, device="cpu").to(dtype)
        return self.add(Node("const", dtype, (), _bits_of(rounded)))

    def op(self, op: str, *args: Any) -> Expr:
        dtype = next(x.dtype for x in args[op == "where" :] if isinstance(x, Expr))
        given = [x if isinstance(x, Expr) else self.const(x, dtype) for x in args]
        assert all(x.dtype == dtype for x in given[op == "where" :]), (op, dtype)
        return self.node(op, torch.bool if op in COMPARISONS else dtype, given)

    def node(self, op: str, dtype: torch.dtype, args: Sequence[Expr]) -> Expr:
        nodes = [x.node for x in args]
        if op == "where" and (nodes[0].op == "const" or args[1].index == args[2].index):
            return args[1] if nodes[0].value else args[2]
        if all(node.op == "const" for node in nodes):
            folded = apply(op, dtype, [tensor_of(node.value, node.dtype) for node in nodes])
            return self.add(Node("const", dtype, (), _bits_of(folded)))
        return self.add(Node(op, dtype, tuple([x.index for x in args])))

    def splice(self, nodes: Sequence[Node], inputs: Sequence[Expr]) -> list[Expr]:
        """Add another builder's nodes, with `inputs` in place of its inputs."""
        made: list[Expr] = []
        for node in nodes:
            if node.args:
                made.append(self.node(node.op, node.dtype, [made[k] for k in node.args]))
            else:
                made.append(inputs[node.value] if node.op == "input" else self.add(node))
        return made


def where(condition: Expr, a: Any, b: Any) -> Expr:
    return condition.call("where", a, b)


def live(nodes: Sequence[Node], results: Sequence[int]) -> tuple[tuple[Node, ...], list[int]]:
    """The nodes that `results` need, and the results' new positions."""
    needed = set(results)
    for index in reversed(range(len(nodes))):
        if index in needed:
            needed.update(nodes[index].args)
    moved = {old: new for new, old in enumerate(sorted(needed))}
    kept = [nodes[old]._replace(args=tuple([moved[k] for k in nodes[old].args])) for old in moved]
    return tuple(kept), [moved[k] for k in results]

"""A step as a graph of whole tensors, with no writes. It says nothing of where they are stored."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from funcopt._engine.ir.nodes import Node
from funcopt.tree._blocks import BLOCKS, NIBBLES


class Op:
    """What a value is, and after the colon, its argument. An enum is far slower to read."""

    # These are in memory when the scheduler meets them.
    INPUT = "a tensor of the step, or one that a stage holds: its slot"
    FIXED = "a constant: the tensor"
    CALLBACK = "a call of code as written, on its sources: None"
    RETURNED = "a result of that call, which may share its source's memory: its slot"
    # These are virtual. A kernel works them out, or reads them from their source, as it goes.
    MAP = "a result of a per-element formula: the `Call`, and the result's number"
    POSITIONS = "0, 1, 2, ... in row-major order: None"
    ENTRY = "one entry of a vector: its index"
    RESHAPE = "its source in another shape: None"
    UNPACK = "its source's blocks or nibbles, spread over a leaf: their kind, and the grid"
    LOAD = "its source, which must be stored first: None"
    # These are always stored.
    REDUCE = "sums or maxima of its sources: the `Reduction`"
    TORCH = "what torch works out between the kernels: the `TorchCall`"


class Subgraph(NamedTuple):
    """A traced per-element formula. `text` is equal for two that differ only in shapes.

    Attributes:
        aliases: For each result, the operand that it is, or None.
        captured: The operands that came from the formula's closure. They follow the row's.
    """

    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    aliases: tuple[int | None, ...]
    captured: list["Value"]
    text: str


class Call:
    """One use of a subgraph, which its results share.

    Attributes:
        row_size: How many of the operands are a leaf's row; 0 for a lone operation.
        recipe: That lone operation as a function, and the values that it takes.
    """

    __slots__ = ("operands", "recipe", "row_size", "shape", "subgraph")

    def __init__(
        self, subgraph: Subgraph, operands: Sequence["Value"], row_size: int, shape: torch.Size
    ) -> None:
        self.subgraph, self.operands, self.row_size = subgraph, tuple(operands), row_size
        self.shape = shape
        self.recipe: tuple[Callable[..., Any], Sequence[Value]] | None = None

    def result(self, index: int, device: torch.device, of_leaf: bool) -> "Value":
        dtype = self.subgraph.nodes[self.subgraph.results[index]].dtype
        return Value(Op.MAP, self.operands, (self, index), self.shape, dtype, device, of_leaf)


class Reduction(NamedTuple):
    """A sum or a maximum.

    Attributes:
        entries: The entry of the result to which each source goes whole. If it is None, a
            source's element i goes to entry `i // run % count`, with its own of the `runs`.
    """

    action: str
    entries: tuple[int, ...] | None
    runs: tuple[int, ...] = ()


class TorchCall(NamedTuple):
    """`fn(*sources)`.

    Attributes:
        view: Whether the result may share the first source's memory.
        may_raise: Whether some values of the sources would make it raise.
        effect: Whether it draws or communicates, and so must run just once.
        after: Effects that must come before it.
        batch: If set, it waits for others with an equal one. `fn(rows, settings)` then gets each
            one's sources and `setting`, and returns a result for each.
        stacks: Whether its batch saves a copy if the rows' sources lie side by side in memory.
        strides: Those that the result probably has.
        keeps_strides: Whether it is sure to have those of the first source.
        patches: If it is `index_copy`, the axis.
    """

    name: str
    fn: Callable[..., Any]
    view: bool = False
    may_raise: bool = False
    effect: bool = False
    collective: bool = False
    after: tuple["Value", ...] = ()
    batch: Any = None
    setting: Any = None
    stacks: bool = False
    strides: tuple[int, ...] | None = None
    keeps_strides: bool = False
    patches: int | None = None


_order = itertools.count()


class Value:
    """One local tensor of a step: an operation, its sources and an argument.

    Attributes:
        of_leaf: Whether it is worked out leaf by leaf. Other scalars share one program.
        order: It is greater than that of all that it depends on.
    """

    __slots__ = ("arg", "device", "dtype", "of_leaf", "op", "order", "shape", "sources")

    def __init__(
        self,
        op: str,
        sources: Sequence["Value"],
        arg: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        of_leaf: bool = False,
    ) -> None:
        self.op, self.sources, self.arg = op, tuple(sources), arg
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device
        self.of_leaf, self.order = of_leaf, next(_order)

    def derive(self, op: str, arg: Any = None, **other: Any) -> "Value":
        """A value whose one source is this, and which is like it but for `other`."""
        own = {name: getattr(self, name) for name in ("shape", "dtype", "device", "of_leaf")}
        return Value(op, (self,), arg, **own | other)

    @property
    def base(self) -> "Value":
        """The value whose memory this one may share, or else itself."""
        value = self
        while value.sources and (value.op in _SHARING or (value.op is Op.TORCH and value.arg.view)):
            value = value.sources[0]
        return value

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def is_step_scalar(self) -> bool:
        """Whether it is a count, a rate, a flag or the like, and not a leaf of no axes."""
        return not self.shape and not self.of_leaf

    @property
    def has_extent(self) -> bool:
        """Whether it has both axes and elements."""
        return bool(self.shape) and self.shape.numel() > 0

    @property
    def node(self) -> Node | None:
        """The last node of its per-element formula, if it has one."""
        if self.op is not Op.MAP:
            return None
        call, index = self.arg
        node: Node = call.subgraph.nodes[call.subgraph.results[index]]
        return node

    @property
    def literal(self) -> Node | None:
        """Its constant, if it is a scalar that the trace knows."""
        node = self.node if self.is_step_scalar else None
        return node if node and node.op in ("const", "setting") else None

    @property
    def packing(self) -> str | None:
        """BLOCKS or NIBBLES if it is packed as it is stored. Its call has the leaf's shape."""
        node = self.node
        return node.op if node and node.op in (BLOCKS, NIBBLES) else None


_SHARING = (Op.RESHAPE, Op.UNPACK, Op.LOAD, Op.RETURNED)


def given(op: str, arg: Any, x: torch.Tensor, of_leaf: bool = False) -> Value:
    """A value with no sources, which is like `x`."""
    return Value(op, (), arg, x.shape, x.dtype, x.device, of_leaf)

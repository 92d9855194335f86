"""What a trace is made of: values, and the work that has still to produce them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from funcopt._distributed.layout import Layout
from funcopt._engine.ir.nodes import Node
from funcopt._engine.trace.errors import Traced
from funcopt.tree._blocks import BLOCKS, NIBBLES

NOTHING: frozenset["Job"] = frozenset()


class Value:
    """One local tensor of a step. At replay it lives in `slot` of a list, if it is ever stored.

    Attributes:
        needs: The jobs that must be done before a kernel can read it.
        call: Set while the value is *virtual*: result `index` of a per-element formula, which each
            kernel that needs it works out again in registers.
        vector: Set if the value is entry `index` of this vector.
        reshaped: Set if it is this value in another shape, which a kernel reads in its place.
        spreads: Set if a kernel unpacks it from another value: that, its kind, and the grid.
        patch: Set if it is `index_copy` along an axis: that, and the tensor, index and source.
        positions: Whether its elements are 0, 1, 2, ..., which a kernel counts for itself.
        literal: Set if it is a scalar that the trace knows.
        fixed: Whether it is a tensor that the plan keeps, and that never changes.
        recipe: The torch call that gives it from other values, for a branch on the host.
        job: The job that stores it, unless it is an input or has not been asked for.
        base: The input of the step whose memory it may share.
        of_leaf: Whether it is worked out leaf by leaf. Other scalars share one program.
        opaque: Whether code that runs as written returned it.
    """

    __slots__ = (
        *("base", "call", "device", "dtype", "fixed", "index", "job", "literal", "needs"),
        *("no_update", "of_leaf", "opaque", "positions", "recipe", "reshaped", "shape", "slot"),
        *("patch", "spreads", "vector"),
    )

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device
        self.slot = -1
        self.index = 0
        self.needs = NOTHING
        self.call: Call | None = None
        self.vector: Value | None = None
        self.reshaped: Value | None = None
        self.literal: Node | None = None
        self.recipe: tuple[Callable[..., Any], Sequence[Value]] | None = None
        self.patch: tuple[int, Value, Value, Value] | None = None
        self.spreads: Any = None
        self.job: Job | None = None
        self.base: Value | None = None
        self.positions = self.no_update = self.fixed = self.of_leaf = self.opaque = False

    @property
    def is_step_scalar(self) -> bool:
        """Whether it is a count, a rate, a flag or the like, and not a leaf of no axes."""
        return not self.shape and not self.of_leaf

    @property
    def packing(self) -> str | None:
        """BLOCKS or NIBBLES if it is virtual, and is packed as it is stored."""
        op = self.call and self.call.body.nodes[self.call.body.results[self.index]].op
        return op if op in (BLOCKS, NIBBLES) else None

    @property
    def has_extent(self) -> bool:
        """Whether it has both axes and elements."""
        return bool(self.shape) and self.shape.numel() > 0


class Call:
    """A traced per-element formula, applied to one row. `operands` ends with what it captured."""

    __slots__ = ("body", "needs", "on_leaf", "operands", "row_size", "shape")

    def __init__(
        self, body: Any, operands: list[Value], row_size: int, shape: torch.Size, on_leaf: bool
    ) -> None:
        self.body, self.operands, self.row_size = body, operands, row_size
        self.shape, self.on_leaf = shape, on_leaf
        self.needs = NOTHING.union(*{value.needs for value in operands})

    def result(self, index: int, device: torch.device) -> Value:
        value = Value(self.shape, self.body.nodes[self.body.results[index]].dtype, device)
        value.call, value.index, value.needs = self, index, self.needs
        return value


_order = itertools.count()


class Job:
    """Work that is put off until something needs it, so that passes over memory can merge."""

    def __init__(self, needs: Iterable["Job"]) -> None:
        self.needs = frozenset(needs)
        self.order = next(_order)
        self.done = False


class Operation(Job):
    """A torch call, replayed as it is."""

    def __init__(self, needs: Iterable[Job], instruction: "Instruction", name: str) -> None:
        super().__init__(needs)
        self.instruction, self.name = instruction, name


class Batched(Job):
    """A torch call that waits for others of its `kind`, and runs with them.

    `run(rows, settings)` gets each job's operands and setting, and returns a result for each.
    """

    def __init__(
        self,
        needs: Iterable[Job],
        name: str,
        kind: Any,
        run: Callable[..., Sequence[Any]],
        reads: Sequence[int],
        slot: int,
        setting: Any,
        collective: bool,
    ) -> None:
        super().__init__(needs)
        self.name, self.kind, self.run, self.reads, self.slot = name, kind, run, reads, slot
        self.setting, self.collective = setting, collective


class Store(Job):
    """Writing a virtual value to memory."""

    def __init__(self, value: Value) -> None:
        super().__init__(value.needs)
        self.value = value


class Totals(Job):
    """Reducing terms, each leaf's to one entry of `result`, or all to a 0-d one."""

    def __init__(self, terms: Sequence[Value | None], op: str, result: Value) -> None:
        super().__init__(NOTHING.union(*{term.needs for term in terms if term is not None}))
        self.terms, self.op, self.result = terms, op, result


class TotalAlong(Job):
    """Reducing one leaf's terms: element i goes to entry `i // run % count` of `result`."""

    def __init__(self, terms: Value, op: str, run: int, result: Value) -> None:
        super().__init__(terms.needs)
        self.terms, self.op, self.run, self.result = terms, op, run, result


class Instruction(NamedTuple):
    """One thing that a replay does: `run(slots, addresses)`."""

    run: Callable[[list[Any], Any], None]
    reads: Sequence[int]


class Proxy(Traced):
    """What stages see in place of a tensor while they are traced."""

    value: Value
    sharding: Layout | None = None

    def assembled(self, layout: Layout) -> "Proxy":
        return proxy(self.value, layout)

    @property
    def is_magnitude(self) -> bool:
        call = self.value.call
        return call is not None and call.body.nodes[call.body.results[self.value.index]].op == "abs"


class ShardedProxy(Proxy):
    """The proxy for a DTensor. It has the logical shape; its value is the local shard."""

    device_mesh: Any
    placements: Any

    def to_local(self) -> Proxy:
        return proxy(self.value)


def proxy(value: Value, sharding: Layout | None = None) -> Proxy:
    if sharding is None:
        x = Proxy.make(value.shape, value.dtype, value.device)
    else:
        x = ShardedProxy.make(sharding.shape, value.dtype, value.device)
        x.sharding, x.device_mesh, x.placements = sharding, sharding.mesh, sharding.placements
    x.value = value
    return x


class Boxed:
    """A Python value that may differ at each step. Only code run as written can open it."""

    def __init__(self, slot: int) -> None:
        self.slot = slot

    def __repr__(self) -> str:
        return "<a Python value, where fuse needs a tensor>"


def is_static(leaf: Any) -> bool:
    """Whether a Python value is fixed in a trace, so that another value means another trace."""
    return isinstance(leaf, (bool, str)) or type(leaf).__name__ in ("bool", "bool_")

"""The primitives under `funcopt.tree`, `Rule` and `cond`.

Each is plain, differentiable torch code that is right on DTensors. While `fuse` traces a step, it
hands its work to the `Tracer` instead, which is all that the engine knows of a stage.

A *column* is a list with an entry for each leaf; a *row* is one leaf's entries in all columns.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._distributed import derivatives as _derivatives
from funcopt._distributed import layout as _layout

T = TypeVar("T")
Column = Sequence[Any]

# The elements of a temporary: on the CPU few enough to stay in cache, and on an accelerator enough
# to hide a launch.
CPU_BLOCK, DEVICE_BLOCK = 2**17, 2**24


Row: TypeAlias = Sequence[Any]
Formula: TypeAlias = Callable[..., Sequence[Tensor]]


class Tracer(Protocol):
    """What the engine does in place of this module's functions of the same names."""

    def map_rows(self, fn: Formula, rows: Sequence[Row | None]) -> list[Any]: ...
    def local_totals(
        self, fn: Callable[..., Tensor], op: str, rows: Sequence[Row | None], device: torch.device
    ) -> Tensor: ...
    def element_indices(self, column: Column) -> list[Any]: ...
    def mark_no_updates(self, column: Column) -> None: ...
    def is_no_update(self, x: Any) -> bool: ...
    def decide(self, flag: Tensor) -> bool | None: ...
    def communicate(self, fn: Callable[[Tensor], Tensor], x: Tensor, may_raise: bool) -> Tensor: ...
    def callback(self, reason: str, fn: Callable[..., T], args: Sequence[Any]) -> T: ...

    # For `_blocks`.
    def spread(self, stored: Tensor, kind: str, grid: Any, shape: torch.Size) -> Tensor: ...
    def on_blocks(self, op: str, x: Tensor, beside: Tensor, shape: torch.Size) -> Tensor: ...

    # For `Rule` and `Stage`.
    def map_leaves(self, fn: Formula, forms: Column, rows: Sequence[Row | None]) -> list[Any]: ...
    def map_whole(
        self, name: str, fn: Formula, forms: Column, rows: Column, terms: Any
    ) -> list[Any]: ...
    def formula(self, fn: Callable[[], T]) -> T | None: ...
    def placed(self, x: Tensor, layout: _layout.Layout | None) -> Tensor: ...
    def as_tensors(self, tree: Any, device: torch.device) -> Any: ...


class _Active(threading.local):
    tracer: Tracer | None = None
    # Under vmap or autograd the engine follows single operations, and takes only what has none.
    follower: Tracer | None = None


active = _Active()


def tracer() -> Tracer | None:
    """The tracer of the `fuse` call that this thread is in, if it is tracing."""
    return None if compat.is_compiling() else active.tracer


def _either() -> Tracer | None:
    return None if compat.is_compiling() else active.tracer or active.follower


def callback(reason: str, fn: Callable[..., T], *args: Any) -> T:
    """Call `fn(*args)` on real values at every step, even on the tuned path.

    This is for code that a trace cannot stand for: a user's function, or one that reads values.
    Whatever changes between steps must reach `fn` through `args`, which are trees, and not through
    its closure. `reason` appears in `explain()`; an empty one marks routine work.
    """
    if (trace := _either()) is not None:
        return trace.callback(reason, fn, args)
    return fn(*args)


def communicate(fn: Callable[[Tensor], Tensor], x: Tensor, may_raise: bool = False) -> Tensor:
    """Call a collective whose result is like `x`. The tuned path keeps these in order."""
    if (trace := _either()) is not None:
        return trace.communicate(fn, x, may_raise)
    return fn(x)


def place(column: Column, placements: Sequence[Any]) -> list[Any]:
    """Redistribute each DTensor that lacks its wanted placements. None wants nothing."""
    moves = [
        (i, wanted)
        for i, (x, wanted) in enumerate(zip(column, placements))
        if wanted is not None and _layout.is_sharded(x) and tuple(x.placements) != tuple(wanted)
    ]
    placed = list(column)
    if moves:
        moved = callback(
            "leaves that arrive Partial or placed unlike their parameters are redistributed",
            lambda xs: [_layout.redistribute(x, wanted) for x, (_, wanted) in zip(xs, moves)],
            [column[i] for i, _ in moves],
        )
        for (i, _), x in zip(moves, moved):
            placed[i] = x
    return placed


def placed_rows(columns: Sequence[Column]) -> list[tuple[Any, ...] | None]:
    """The rows, with None for those that begin with None, and each row's DTensors placed alike."""
    if any(_layout.is_sharded(x) for x in columns[0]):
        wanted = [_common_placements(row) for row in zip(*columns)]
        columns = [
            place(column, [w if _spans(x, first) else None for x, first, w in triples])
            for column in columns
            for triples in [zip(column, columns[0], wanted)]
        ]
    return rows_of(columns)


def rows_of(columns: Sequence[Column]) -> list[Any]:
    return [None if row[0] is None else row for row in zip(*columns)]


def _spans(x: Any, first: Any) -> bool:
    is_alike = first is not None and isinstance(x, Tensor) and x.shape == first.shape
    return is_alike and _layout.is_owned(x) == _layout.is_owned(first)


def _common_placements(row: tuple[Any, ...]) -> Any:
    sharded = [x for x in row if _layout.is_sharded(x) and _spans(x, row[0])]
    if not sharded:
        return None
    last = sharded[-1]  # state and parameters come last, and must keep their placements
    return _layout.summed_placements(last) if _layout.is_partial(last) else last.placements


def map_rows(fn: Formula, *columns: Column) -> list[Any]:
    """The results of a per-element function on each row's local shards, or None for no row.

    Entries broadcast against the row's first, or are None. `fn` may use scalars from its closure,
    and must treat all rows alike.
    """
    rows = placed_rows(columns)
    if (trace := tracer()) is not None:
        return trace.map_rows(fn, rows)
    return [None if row is None else apply_locally(fn, row) for row in rows]


def apply_locally(fn: Callable[..., Sequence[Tensor]], row: Sequence[Any]) -> Sequence[Tensor]:
    layout = _layout.layout_of(row[0])
    if layout is None:
        return fn(*row)
    return [_layout.assemble(x, layout) for x in _derivatives.on_shards(fn, row)]


def map_elements(fn: Callable[..., Any], *columns: Column) -> list[Any]:
    """`map_rows` for a function that returns one tensor, or a tuple of them."""
    is_single = [True]

    def listed(*row: Any) -> Sequence[Tensor]:
        result = fn(*row)
        is_single[0] = isinstance(result, Tensor)
        return (result,) if is_single[0] else result

    rows = map_rows(listed, *columns)
    return [None if row is None else row[0] if is_single[0] else tuple(row) for row in rows]


def local_totals(fn: Callable[..., Tensor], op: str, *columns: Column) -> Tensor:
    """Reduce the per-element terms `fn(*row)` over this rank's part of each leaf.

    `op` is "sum", or "max" for terms that are never negative. Returns a float64 vector with an
    entry for each row, 0 where it begins with None. `_norms` joins the ranks' parts.
    """
    rows = placed_rows(columns)
    device = numerics.device_of([x for column in columns for x in column])
    if (trace := tracer()) is not None:
        return trace.local_totals(fn, op, rows, device)
    return total_rows(fn, op, rows, device)


def total_rows(
    fn: Callable[..., Tensor], op: str, rows: Sequence[Any], device: torch.device
) -> Tensor:
    zero = torch.zeros((), dtype=numerics.widest_dtype(device), device=device)
    totals = []
    for row in rows:
        blocks = [] if row is None else _blocks([_layout.local(x) for x in row])
        is_sharded = row is not None and _layout.is_sharded(row[0])
        parts = [_total_of(fn, op, x) for x in blocks if is_sharded or x[0].numel()] or [zero]
        if is_sharded and parts[0].requires_grad:  # every rank must record the same graph
            parts = [total(_derivatives.on_shards(lambda *xs: [fn(*xs)], row)[0], op)]
        totals.append(parts[0] if len(parts) == 1 else total(torch.stack(parts), op))
    return torch.stack(brought(totals, zero)) if totals else zero.new_zeros(0)


def brought(scalars: Sequence[Tensor], like: Tensor) -> list[Tensor]:
    """0-d tensors on the device of `like`. Those from elsewhere come in one copy a device."""
    found, device = list(scalars), like.device
    elsewhere: dict[torch.device, list[int]] = {}
    for i, x in enumerate(scalars):
        if x.device != device:
            elsewhere.setdefault(x.device, []).append(i)
    for members in elsewhere.values():
        vector = numerics.moved(torch.stack([scalars[i] for i in members]), device, like.dtype)
        for i, x in zip(members, vector.unbind()):
            found[i] = x
    return found


def _total_of(fn: Callable[..., Tensor], op: str, row: Sequence[Any]) -> Tensor:
    x = row[0]
    if fn is numerics.squares and op == "sum" and not x.is_complex() and compat.has_memory(x):
        x = numerics.widen(x).reshape(-1)
        return torch.dot(x, x)  # it stores no terms, which saves an eager step a twentieth
    return total(fn(*row), op)


def total(terms: Tensor, op: str) -> Tensor:
    return (
        numerics.widen(terms).sum()
        if op == "sum" or not terms.numel()
        else numerics.widen(terms.amax())
    )


def block_size(x: Tensor) -> int:
    return CPU_BLOCK if x.device.type == "cpu" else DEVICE_BLOCK


def _blocks(row: list[Any]) -> Sequence[Sequence[Any]]:
    """A large row in parts, so that the terms of a total never fill fresh memory."""
    first = row[0]
    if first.numel() <= 2 * block_size(first) or not compat.has_memory(first):
        return [row]
    if not all(isinstance(x, Tensor) and x.shape == first.shape for x in row):
        return [row]
    step = block_size(first) * len(first) // first.numel()
    if step == 0:  # even one slice is too large, as in a stack of experts
        return [block for part in zip(*[x.unbind() for x in row]) for block in _blocks(list(part))]
    return list(zip(*[x.split(step) for x in row]))


def element_indices(column: Column) -> list[Any]:
    """For each leaf, the int64 row-major positions of its elements in the logical tensor."""
    if (trace := tracer()) is not None:
        return trace.element_indices(column)
    return [None if x is None else _layout.element_index(x) for x in column]


def no_updates(column: Column) -> list[Any]:
    """Updates that change nothing. They are -0.0, since adding +0.0 would change a -0.0."""
    updates = map_elements(
        lambda x: torch.full_like(x, -0.0, dtype=numerics.working_dtype(x.dtype)), column
    )
    if (trace := tracer()) is not None:
        trace.mark_no_updates(updates)
    return updates


def is_no_update(x: Any) -> bool:
    """Whether `x` is known to come from `no_updates`, so that applying it can be left out."""
    trace = tracer()
    return trace is not None and trace.is_no_update(x)


def decide(flag: Tensor) -> bool | None:
    """The value of a CPU flag, or None where it is batched, compiled or on a device."""
    if (trace := _either()) is not None:
        return trace.decide(flag)
    return bool(flag) if compat.is_readable(flag) else None


def promoted(column: Column) -> list[Any]:
    """The column with its half-precision leaves in float32."""
    narrow = [
        x if numerics.is_inexact(x) and x.dtype != numerics.working_dtype(x.dtype) else None
        for x in column
    ]
    if all(x is None for x in narrow):
        return list(column)
    return pytrees.overlay(map_elements(numerics.promote, narrow), column)


def placed_like(column: Column, like: Column) -> list[Any]:
    """Results of a user's code, which may be whole or placed in any way, placed as `like` is."""
    trace, found = tracer(), list(column)
    for i, (x, y) in enumerate(zip(column, like)):
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            continue
        own, wanted = _layout.layout_of(x), _layout.layout_of(y)
        if (own and own[:3]) == (wanted and wanted[:3]):
            continue
        if trace is not None:
            found[i] = trace.placed(x, wanted)
        elif own is not None and wanted is not None and own.mesh == wanted.mesh:
            found[i] = _layout.redistribute(x, wanted.placements)
        else:
            found[i] = _layout.scatter(_layout.gather(x), wanted)
    return found

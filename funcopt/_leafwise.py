"""The few operations on lists of leaves from which every stage is built.

A stage touches its leaves only through these, and does ordinary torch arithmetic on scalars.
Each operation is plain, differentiable torch code that is right on DTensors. While `fuse` traces
a step, it hands its work to the tracer instead, which is all that the tuned path knows of a rule.

A *column* is a list with an entry for each leaf; a *row* is one leaf's entries in all columns.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from funcopt import _compat, _numerics
from funcopt._sharding import layout as _layout

T = TypeVar("T")
Column = Sequence[Any]

# The elements of a temporary: on the CPU few enough to stay in cache, and on an accelerator enough
# to hide a launch.
CPU_BLOCK, DEVICE_BLOCK = 2**17, 2**24


class _Active(threading.local):
    tracer: Any = None


active = _Active()


def tracer() -> Any:
    """The tracer of the `fuse` call that this thread is in, if it is tracing."""
    return None if _compat.is_compiling() else active.tracer


def as_written(reason: str, fn: Callable[..., T], *args: Any) -> T:
    """Call `fn(*args)` on real values at every step, even on the tuned path.

    This is for code that a trace cannot stand for: a user's function, or one that reads values.
    Whatever changes between steps must reach `fn` through `args`, which are trees, and not through
    its closure. `reason` appears in `explain()`; an empty one marks routine work.
    """
    if (trace := tracer()) is not None:
        return trace.as_written(reason, fn, args)
    return fn(*args)


def communicate(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Call a collective whose result is like `x`. The tuned path keeps these in order."""
    if (trace := tracer()) is not None:
        return trace.communicate(fn, x)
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
        moved = as_written(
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
    return first is not None and isinstance(x, Tensor) and x.shape == first.shape


def _common_placements(row: tuple[Any, ...]) -> Any:
    sharded = [x for x in row if _layout.is_sharded(x) and _spans(x, row[0])]
    if not sharded:
        return None
    last = sharded[-1]  # state and parameters come last, and must keep their placements
    return _layout.summed_placements(last) if _layout.is_partial(last) else last.placements


def columns_of(results: Sequence[Any], width: int) -> list[list[Any]]:
    return [[row[k] if row and k < len(row) else None for row in results] for k in range(width)]


def map_rows(fn: Callable[..., Sequence[Tensor]], width: int, *columns: Column) -> list[list[Any]]:
    """Apply a per-element function with `width` results to each row; return the result columns.

    Entries broadcast against the row's first, or are None. A row that begins with None
    gives None. `fn` may use scalars from its closure, and must treat all rows alike. It sees
    local shards.
    """
    rows = placed_rows(columns)
    if (trace := tracer()) is not None:
        return columns_of(trace.map_rows(fn, rows), width)
    return columns_of([None if row is None else apply_locally(fn, row) for row in rows], width)


def apply_locally(fn: Callable[..., Sequence[Tensor]], row: Sequence[Any]) -> Sequence[Tensor]:
    layout = _layout.layout_of(row[0])
    if layout is None:
        return fn(*row)
    return [_layout.assemble(x, layout) for x in fn(*[_layout.local(x) for x in row])]


def map_elements(fn: Callable[..., Tensor], *columns: Column) -> list[Any]:
    """`map_rows` for a function with one result."""
    return map_rows(lambda *row: (fn(*row),), 1, *columns)[0]


def local_totals(fn: Callable[..., Tensor], op: str, *columns: Column) -> Tensor:
    """Reduce the per-element terms `fn(*row)` over this rank's part of each leaf.

    `op` is "sum", or "max" for terms that are never negative. Returns a float64 vector with an
    entry for each row, 0 where it begins with None. `_norms` joins the ranks' parts.
    """
    rows = placed_rows(columns)
    device = _numerics.device_of([x for column in columns for x in column])
    if (trace := tracer()) is not None:
        return trace.local_totals(fn, op, rows, device)
    return total_rows(fn, op, rows, device)


def total_rows(
    fn: Callable[..., Tensor], op: str, rows: Sequence[Any], device: torch.device
) -> Tensor:
    zero = torch.zeros((), dtype=_numerics.widest_dtype(device), device=device)
    totals = []
    for row in rows:
        blocks = [] if row is None else _blocks([_layout.local(x) for x in row])
        parts = [_total_of(fn, op, block) for block in blocks if block[0].numel()] or [zero]
        totals.append(parts[0] if len(parts) == 1 else _total(torch.stack(parts), op))
    return torch.stack(brought(totals, zero)) if totals else zero.new_zeros(0)


def brought(scalars: Sequence[Tensor], like: Tensor) -> list[Tensor]:
    """0-d tensors on the device of `like`. Those from elsewhere come in one copy a device."""
    found, device = list(scalars), like.device
    elsewhere: dict[torch.device, list[int]] = {}
    for i, x in enumerate(scalars):
        if x.device != device:
            elsewhere.setdefault(x.device, []).append(i)
    for members in elsewhere.values():
        vector = _numerics.moved(torch.stack([scalars[i] for i in members]), device, like.dtype)
        for i, x in zip(members, vector.unbind()):
            found[i] = x
    return found


def _total_of(fn: Callable[..., Tensor], op: str, row: Sequence[Any]) -> Tensor:
    x = row[0]
    if fn is _numerics.squares and op == "sum" and not x.is_complex() and _compat.has_memory(x):
        x = _numerics.widen(x).reshape(-1)
        return torch.dot(x, x)  # it stores no terms, which saves an eager step a twentieth
    return _total(fn(*row), op)


def _total(terms: Tensor, op: str) -> Tensor:
    return _numerics.widen(terms).sum() if op == "sum" else _numerics.widen(terms.amax())


def block_size(x: Tensor) -> int:
    return CPU_BLOCK if x.device.type == "cpu" else DEVICE_BLOCK


def _blocks(row: list[Any]) -> Sequence[Sequence[Any]]:
    """A large row in parts, so that the terms of a total never fill fresh memory."""
    first = row[0]
    if first.numel() <= 2 * block_size(first) or not _compat.has_memory(first):
        return [row]
    if not all(isinstance(x, Tensor) and x.shape == first.shape for x in row):
        return [row]
    step = block_size(first) * len(first) // first.numel()
    if step == 0:  # even one slice is too large, as in a stack of experts
        return [block for part in zip(*[x.unbind() for x in row]) for block in _blocks(list(part))]
    return list(zip(*[x.split(step) for x in row]))


def per_leaf(vector: Tensor) -> list[Tensor]:
    """A column of 0-d tensors, from a vector with an entry for each leaf."""
    if (trace := tracer()) is not None:
        return trace.per_leaf(vector)
    return list(vector.unbind()) if vector.shape[0] else []


def constants(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of Python numbers, for which no step waits. A trace keeps it on the device."""
    if device.type == "cpu" or _compat.is_compiling() or tracer() is not None:
        return torch.tensor(values, dtype=dtype, device=device)
    return _numerics.moved(torch.tensor(values, dtype=dtype, device="cpu"), device)


def element_indices(column: Column) -> list[Any]:
    """For each leaf, the int64 row-major positions of its elements in the logical tensor."""
    if (trace := tracer()) is not None:
        return trace.element_indices(column)
    return [None if x is None else _layout.element_index(x) for x in column]


def no_updates(column: Column) -> list[Any]:
    """Updates that change nothing. They are -0.0, since adding +0.0 would change a -0.0."""
    updates = map_elements(
        lambda x: torch.full_like(x, -0.0, dtype=_numerics.working_dtype(x.dtype)), column
    )
    if (trace := tracer()) is not None:
        trace.mark_no_updates(updates)
    return updates


def is_no_update(x: Any) -> bool:
    """Whether `x` is known to come from `no_updates`, so that applying it can be left out."""
    trace = tracer()
    return trace is not None and trace.is_no_update(x)


def read(flag: Tensor) -> bool | None:
    """The value of a CPU flag, or None where it is batched, traced or on a device."""
    if (trace := tracer()) is not None:
        return trace.read(flag)
    return bool(flag) if _compat.is_readable(flag) else None


def decide(flag: Tensor) -> bool | None:
    """As `read`, but the tuned path also waits for a CPU flag that takes work on the leaves."""
    if (trace := tracer()) is not None:
        return trace.decide(flag)
    return read(flag)


def promoted(column: Column) -> list[Any]:
    """The column with its half-precision leaves in float32."""
    narrow = [
        x if _numerics.is_inexact(x) and x.dtype != _numerics.working_dtype(x.dtype) else None
        for x in column
    ]
    if all(x is None for x in narrow):
        return list(column)
    return overlay(map_elements(_numerics.promote, narrow), column)


def overlay(new: Column, old: Column) -> list[Any]:
    """`new`, with `old` wherever it has None."""
    return [o if n is None else n for n, o in zip(new, old)]

"""Summing leaves up along some of their axes.

A *statistic*, such as a leaf's row sums, is a small plain tensor, whole on every rank, so
arithmetic on it needs no thought of sharding. A stage makes statistics with `totals`, works on
them with `_leafwise.map_rows`, and brings them back to their leaves with `for_shards`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt import _compat, _leafwise, _norms, _numerics
from funcopt._leafwise import Column
from funcopt._shaped import Axes
from funcopt._sharding import groups as _groups
from funcopt._sharding import layout as _layout
from funcopt._sharding import pieces as _pieces
from funcopt._sharding.cuts import own_part


def totals(
    fn: Callable[..., Tensor],
    op: str,
    width: int,
    ways: Sequence[Any],
    *columns: Column,
    shared: Any = None,
) -> list[list[Any]]:
    """Reduce each row's terms in up to `width` ways, and return a column for each way.

    A total lacks the axes that were reduced, and is float64 unless it is complex. The work is done
    on local shards, with one collective for each mesh dimension.

    Args:
        fn: `fn(shared, *row)` gives the per-element terms.
        op: "sum", "mean", or "max" for terms that are never negative.
        width: The number of columns to return.
        ways: For each row, a tuple of tuples of axes.
        columns: `_shaped.settled` leaves, then others placed like them or from `for_shards`.
        shared: A tree of the scalars that change between steps, which no closure may hold.
    """
    rows, reduction = _leafwise.rows_of(columns), "max" if op == "max" else "sum"
    found: list[Any] = [None] * len(rows)
    if (trace := _leafwise.tracer()) is not None:
        found = trace.totals_along(functools.partial(fn, shared), reduction, ways, rows)

    def in_blocks(shared: Any, rows: Sequence[Any]) -> list[Any]:
        terms = functools.partial(fn, shared)
        return [row and _reduce(terms, reduction, way, row) for row, way in zip(rows, ways)]

    rest = [row if done is None else None for row, done in zip(rows, found)]
    if any([row is not None for row in rest]):
        reason = "some sums and maxima along axes run a block at a time"
        found = _leafwise.overlay(found, _leafwise.as_written(reason, in_blocks, shared, rest))
    results = _leafwise.columns_of(_joined(found, reduction, ways, columns[0]), width)
    if op == "mean":
        results = [_means(sums, columns[0]) for sums in results]
    return results


def _reduce(fn: Callable[..., Tensor], op: str, ways: Sequence[Axes], row: Any) -> list[Tensor]:
    """The totals of one row's shards. A large one is cut along its first long axis."""
    shards = [_layout.local(x) for x in row]
    first, block = shards[0], _leafwise.block_size(shards[0])
    sizes = list(first.shape)
    if first.numel() <= block or not _compat.has_memory(first):
        terms = fn(*shards)
        found = [_total(terms, op, axes) for axes in ways]
    else:
        enough = min(max(sizes), first.numel() / block)
        cut = next(dim for dim, size in enumerate(sizes) if size >= enough)
        step = max(1, block * sizes[cut] // first.numel())
        parts: list[list[Tensor]] = [[] for _ in ways]
        for start in range(0, sizes[cut], step):
            span = cut, start, min(step, sizes[cut] - start)
            terms = fn(*[x if x is None or x.shape[cut] == 1 else x.narrow(*span) for x in shards])
            for axes, kept in zip(ways, parts):
                total = _total(terms, op, axes)
                if cut in axes and kept:
                    total = kept.pop() + total if op == "sum" else torch.maximum(kept.pop(), total)
                kept.append(total)
        found = [torch.cat(kept, cut) for kept in parts]
    return [x.reshape(without(sizes, axes)) for x, axes in zip(found, ways)]


def without(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def _total(terms: Tensor, op: str, axes: Axes) -> Tensor:
    if axes and op == "max" and terms.numel():
        return _numerics.widen(terms.amax(axes, keepdim=True))
    terms = terms if terms.is_complex() else _numerics.widen(terms)
    return terms.sum(axes, keepdim=True) if axes else terms


def _joined(found: list[Any], op: str, ways: Sequence[Any], leaves: Column) -> list[Any]:
    """From this rank's totals, those over all the groups that split their leaves."""
    splits = [[] if x is None else _groups.mesh_groups(x) for x in leaves]
    layouts: list[Any] = [_layout.layout_of(x) for x in leaves]

    def join(found: Sequence[Any]) -> list[Any]:
        wholes = [
            row and [_pieces.padded(x, layout, axes) for x, axes in zip(row, way)]
            for row, layout, way in zip(found, layouts, ways)
        ]
        kinds = [
            [(group, row[0].dtype, row[0].device) for group in split]
            for row, split in zip(wholes, splits)
        ]
        for kind in _norms.distinct(kinds):
            _all_reduce([row for row, own in zip(wholes, kinds) if kind in own], op, kind[0])
        return wholes

    split = [row if groups else None for row, groups in zip(found, splits)]
    if all([row is None for row in split]):
        return found
    return _leafwise.overlay(_leafwise.as_written("", join, split), found)


def _all_reduce(rows: list[list[Tensor]], op: str, group: Any) -> None:
    """Replace the entries of these lists, in one collective."""
    flat = torch.cat([x.flatten() for row in rows for x in row])
    if flat.is_complex():
        flat = torch.view_as_complex(_groups.all_reduce(torch.view_as_real(flat), op, group))
    else:
        flat = _groups.all_reduce(flat, op, group)
    places = [(row, k) for row in rows for k in range(len(row))]
    for (row, k), x in zip(places, flat.split([row[k].numel() for row, k in places])):
        row[k] = x.view(row[k].shape)


def _over(count: float, total: Tensor) -> Tensor:
    return total / count


def _means(sums: Column, leaves: Column) -> list[Any]:
    counts = [
        None if x is None else max(1, math.prod(leaf.shape) // max(1, x.numel()))
        for x, leaf in zip(sums, leaves)
    ]
    means = list(sums)
    for count in sorted({n for n in counts if n is not None}):
        alike = [x if n == count else None for x, n in zip(sums, counts)]
        divided = _leafwise.map_elements(functools.partial(_over, float(count)), alike)
        means = _leafwise.overlay(divided, means)
    return means


def for_shards(statistics: Column, reduced: Sequence[Any], leaves: Column) -> list[Any]:
    """Statistics that lack their leaves' `reduced` axes, made to broadcast against the shards."""
    trace, found = _leafwise.tracer(), list(statistics)
    layouts: list[Any] = [None] * len(found)
    for i, (x, axes, leaf) in enumerate(zip(statistics, reduced, leaves)):
        if x is not None and x.ndim:
            shape = [1 if axis in axes else size for axis, size in enumerate(leaf.shape)]
            found[i] = x.reshape(shape) if trace is None else trace.reshaped(x, shape)
            layouts[i] = _layout.layout_of(leaf)

    def cut(wholes: Column) -> list[Any]:
        return [None if x is None else own_part(x, layout) for x, layout in zip(wholes, layouts)]

    wholes = [None if layout is None else x for x, layout in zip(found, layouts)]
    if all([x is None for x in wholes]):
        return found
    return _leafwise.overlay(_leafwise.as_written("", cut, wholes), found)

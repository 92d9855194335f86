"""Operations on columns of leaves, for stages that need a leaf's shape.

A *statistic* is a small tensor that sums up a leaf along some axes, such as its row sums. It is a
plain tensor, whole on every rank, so arithmetic on it needs no thought of sharding. A stage makes
statistics with `totals_along`, works on them with `map_alike`, and passes them, through
`for_shards`, to `_leafwise.map_rows`. A stage that needs all of a leaf at once uses `map_whole`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt import _compat, _leafwise, _trees
from funcopt._leafwise import Column
from funcopt._sharding import groups as _groups
from funcopt._sharding import layout as _layout
from funcopt._sharding import pieces as _pieces

Axes = tuple[int, ...]
Formula = Callable[..., Sequence[Tensor]]

# The elements of a temporary: on the CPU few enough to stay in cache, and on an accelerator enough
# to hide a launch.
CPU_BLOCK, DEVICE_BLOCK = 2**18, 2**24

_TOTALS = "sums and maxima along axes run a block at a time"


def other_axes(x: Tensor, *axes: int) -> Axes:
    return tuple([axis for axis in range(x.ndim) if axis not in axes])


def resolved_axes(axes: Sequence[int], x: Tensor, name: str, leaf: Callable[[], str]) -> Axes:
    """The user's axes for a leaf, counted from the front."""
    if any(not -x.ndim <= axis < x.ndim for axis in axes):
        problem = "an axis that it lacks"
    elif len({axis % x.ndim for axis in axes}) < len(axes):
        problem = "an axis twice"
    else:
        return tuple([axis % x.ndim for axis in axes])
    raise ValueError(
        f"{leaf()} has shape {tuple(x.shape)}, and `{name}` names {problem}: {tuple(axes)}. "
        "Give it other axes, or leave the leaf out with a mask."
    )


def _block(x: Tensor) -> int:
    return CPU_BLOCK if x.device.type == "cpu" else DEVICE_BLOCK


def _rows(columns: Sequence[Column]) -> list[Any]:
    return [None if row[0] is None else row for row in zip(*columns)]


def _columns(results: Sequence[Any], width: int) -> list[list[Any]]:
    return [[row[k] if row and k < len(row) else None for row in results] for k in range(width)]


def _batches(rows: Sequence[Any], settings: Sequence[Any]) -> list[list[int]]:
    """The rows in batches of one setting and equal shapes, each batch within a block."""
    batches: list[list[int]] = []
    filling: dict[Any, list[int]] = {}
    for index, (row, setting) in enumerate(zip(rows, settings)):
        if row is None:
            continue
        kind = (setting, *[x if x is None else (x.shape, x.dtype, x.device) for x in row])
        if kind not in filling or (len(filling[kind]) + 1) * row[0].numel() > _block(row[0]):
            filling[kind] = []
            batches.append(filling[kind])
        filling[kind].append(index)
    return batches


def _stack(tensors: Sequence[Any]) -> Any:
    if tensors[0] is None:
        return None
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(list(tensors))


def _unstack(stack: Tensor, copy: bool) -> Sequence[Tensor]:
    if not copy:
        return stack.unbind()
    return torch.unbind_copy(stack) if _compat.has_memory(stack) else [x.clone() for x in stack]


def _in_batches(
    fn: Formula, shared: Any, settings: Sequence[Any], rows: Sequence[Any], keep: int = 0
) -> Any:
    """`fn(shared, setting, *stacks)` for each batch of plain rows, and its results row by row."""
    results: list[Any] = [None] * len(rows)
    for batch in _batches(rows, settings):
        stacks = [_stack(entries) for entries in zip(*[rows[i] for i in batch])]
        found = fn(shared, settings[batch[0]], *stacks)
        for i, row in zip(batch, zip(*[_unstack(x, k < keep) for k, x in enumerate(found)])):
            results[i] = row
    return results


def totals_along(
    fn: Callable[..., Tensor],
    op: str,
    width: int,
    axes: Sequence[Any],
    *columns: Column,
    shared: Any = None,
) -> list[list[Any]]:
    """Reduce the per-element terms `fn(shared, *row)` along axes, in several ways at once.

    `op` is "sum", or "max" for terms that are never negative. `axes[i]` has up to `width` tuples of
    axes for row i. Result column k has each row's statistic along its k-th, with those axes kept at
    length 1. Later entries of a row are placed like its first, or come from `for_shards`. Scalars
    that change between steps must come through `shared`, a tree, and not through the closure.

    The work is done on local shards, a block at a time, with one collective a mesh dimension.
    """
    rows = _rows(columns)
    if all(row is None for row in rows):
        return _columns(rows, width)

    def run(shared: Any, rows: Sequence[Any]) -> list[Any]:
        terms = functools.partial(fn, shared)
        shards = [row and [_layout.local(x) for x in row] for row in rows]
        totals = _in_batches(lambda _, ways, *xs: _reduce(terms, op, ways, xs), None, axes, shards)
        return _join_ranks(totals, op, axes, [row and row[0] for row in rows])

    return _columns(_leafwise.as_written(_TOTALS, run, shared, rows), width)


def _reduce(fn: Callable[..., Tensor], op: str, ways: Sequence[Axes], stacks: Any) -> list[Tensor]:
    """The statistics of a stack of shards. A large one is cut along its first long axis."""
    first = stacks[0]
    dims = [[axis + 1 for axis in axes] for axes in ways]
    if first.numel() <= _block(first) or not _compat.has_memory(first):
        terms = fn(*stacks)
        return [_total(terms, op, along) for along in dims]
    sizes = list(first.shape)
    enough = min(max(sizes), first.numel() / _block(first))
    cut = next(dim for dim, size in enumerate(sizes) if size >= enough)
    step = max(1, _block(first) * sizes[cut] // first.numel())
    parts: list[list[Tensor]] = [[] for _ in dims]
    for start in range(0, sizes[cut], step):
        length = min(step, sizes[cut] - start)
        terms = fn(
            *[x if x is None or x.shape[cut] == 1 else x.narrow(cut, start, length) for x in stacks]
        )
        for along, found in zip(dims, parts):
            total = _total(terms, op, along)
            if cut in along and found:
                total = found.pop() + total if op == "sum" else torch.maximum(found.pop(), total)
            found.append(total)
    return [torch.cat(found, cut) for found in parts]


def _total(terms: Tensor, op: str, dims: list[int]) -> Tensor:
    if not dims:
        return terms
    if op == "sum" or terms.numel() == 0:
        return terms.sum(dims, keepdim=True)
    return terms.amax(dims, keepdim=True)


def _join_ranks(totals: list[Any], op: str, axes: Sequence[Any], leaves: Sequence[Any]) -> Any:
    """Statistics of whole leaves, from those of this rank's shards."""
    buckets: dict[Any, list[tuple[int, int]]] = {}
    for i, leaf in enumerate(leaves):
        if groups := _groups.mesh_groups(leaf):
            layout = _layout.layout_of(leaf)
            totals[i] = [
                _pieces.padded(x, layout, other_axes(leaf, *along))
                for x, along in zip(totals[i], axes[i])
            ]
            for group in groups:
                members = buckets.setdefault((group, totals[i][0].dtype), [])
                members.extend([(i, k) for k in range(len(totals[i]))])
    for (group, _), members in buckets.items():
        parts = [totals[i][k] for i, k in members]
        flat = torch.cat([x.flatten() for x in parts])
        if flat.is_complex():
            flat = torch.view_as_complex(_groups.all_reduce(torch.view_as_real(flat), op, group))
        else:
            flat = _groups.all_reduce(flat, op, group)
        for (i, k), part, x in zip(members, parts, flat.split([x.numel() for x in parts])):
            totals[i][k] = x.view(part.shape)
    return totals


def map_alike(
    fn: Formula,
    width: int,
    settings: Sequence[Any],
    *columns: Column,
    shared: Any = None,
    keep: int = 0,
) -> list[list[Any]]:
    """Apply `fn(shared, setting, *stacks)` to statistics, once for many rows of equal shapes.

    Each stack, and each of the `width` results, has a new first axis over the rows of a batch.
    `settings` has a hashable constant for each row. `shared` is as for `totals_along`. The rows of
    a result share one storage; a state may keep only the first `keep`, which are copied.
    """
    rows = _rows(columns)
    if all(row is None for row in rows):
        return _columns(rows, width)
    found = _leafwise.as_written(
        "", lambda s, r: _in_batches(fn, s, settings, r, keep), shared, rows
    )
    return _columns(found, width)


def together(fn: Callable[..., Any], width: int, leaves: Column, *args: Any) -> list[list[Any]]:
    """`fn(leaves, *args)`, which makes `width` columns by several of the operations above.

    The tuned path runs them as one call, and so does not have to track what passes between them.
    """
    if all(leaf is None for leaf in leaves):
        return _columns(leaves, width)
    return _leafwise.as_written(_TOTALS, fn, leaves, *args)


def kept(new: Column, old: Column) -> list[Any]:
    """For a state: copies of `new` with the shapes and dtypes of `old`, or else `old`."""
    forms = [None if n is None else (o.shape, o.dtype, o.device) for n, o in zip(new, old)]

    def copy(new: Column) -> list[Any]:
        return [f and x.reshape(f[0]).to(f[2], f[1], copy=True) for x, f in zip(new, forms)]

    return _leafwise.overlay(_leafwise.as_written("", copy, list(new)), old)


def for_shards(statistics: Column, leaves: Column) -> list[Any]:
    """Statistics that broadcast against leaves, cut down to broadcast against their shards."""
    layouts = [None if s is None else _layout.layout_of(x) for s, x in zip(statistics, leaves)]
    if all(layout is None for layout in layouts):
        return list(statistics)
    return _leafwise.as_written(
        "", lambda xs: [_pieces.own_part(*pair) for pair in zip(xs, layouts)], list(statistics)
    )


def as_vector(scalars: Column, like: Tensor) -> Tensor:
    """A state's scalar for each leaf, as a vector like `like`. A leaf with none gets 0."""
    dtype, device = like.dtype, like.device

    def stack(xs: Column) -> Tensor:
        zero = torch.zeros((), dtype=dtype, device=device)
        parts = [zero if x is None else x.reshape(()).to(device) for x in xs]
        return torch.stack([*parts, zero])[:-1].to(dtype)

    return _leafwise.as_written("", stack, [x if isinstance(x, Tensor) else None for x in scalars])


def from_vector(vector: Tensor, grads: Column, old: Column) -> list[Any]:
    """The reverse of `as_vector`, for the leaves that have gradients. The others keep `old`."""
    present = [grad is not None for grad in grads]
    new = _leafwise.as_written(
        "", lambda v: [v[i] if here else None for i, here in enumerate(present)], vector
    )
    return kept(new, old)


def map_whole(
    fn: Formula,
    like: Sequence[int],
    *columns: Column,
    shared: Any = None,
    settings: Sequence[Any] | None = None,
    group: Any = None,
) -> list[list[Any]]:
    """Apply `fn(shared, *row)`, which needs whole logical tensors, to each row.

    Result k has the shape, dtype and placements of the row's entry `like[k]`. With `settings`, `fn`
    works on batches as for `map_alike`.

    Each row of DTensors goes to one rank of its mesh, which works on it and sends the results
    back. So the ranks share the work, and each holds about its share of the whole tensors. Plain
    rows, equal on all the ranks of `group`, are shared in the same way. Under autograd and in
    traces, every rank gathers each row in turn instead.
    """

    def apply(shared: Any, rows: Sequence[Any]) -> list[Any]:
        if settings is not None:
            return _in_batches(fn, shared, settings, rows)
        return [row and fn(shared, *row) for row in rows]

    def run(shared: Any, rows: Sequence[Any]) -> list[Any]:
        teams: dict[Any, list[int]] = {}
        for i, row in enumerate(rows):
            if row is not None:
                teams.setdefault(_team_for(row, group, shared), []).append(i)
        results: list[Any] = [None] * len(rows)
        for team, members in teams.items():
            for batch in [[i] for i in members] if team == "gather" else [members]:
                chosen: list[Any] = [None] * len(rows)
                for i in batch:
                    chosen[i] = rows[i]
                found = _by_team(team, lambda rows: apply(shared, rows), like, chosen)
                results = _leafwise.overlay(found, results)
        return results

    reason = "a rule that needs whole leaves runs as written"
    return _columns(_leafwise.as_written(reason, run, shared, _rows(columns)), len(like))


def _team_for(row: Sequence[Any], group: Any, shared: Any) -> Any:
    """The process groups that share a row out; "alone" or "gather" if each rank works on it."""
    sharded = [x for x in row if _layout.is_sharded(x)]
    if not sharded and group is None:
        return "alone"
    tensors = [x for x in (*row, *_trees.leaves(shared)) if isinstance(x, Tensor)]
    if (
        torch.compiler.is_compiling()
        or not all(_compat.has_memory(_layout.local(x)) for x in tensors)
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        or any(_layout.is_partial(x) or x.device_mesh != sharded[0].device_mesh for x in sharded)
    ):
        return "gather"
    return tuple(sharded[0].device_mesh.get_all_groups()) if sharded else (group,)


def _by_team(team: Any, apply: Callable[..., Any], like: Sequence[int], rows: list[Any]) -> Any:
    if team == "alone":
        return apply(rows)
    if team == "gather":
        wholes = apply([row and [_layout.gather(x) for x in row] for row in rows])
        return [
            row and [_layout.scatter(x, _layout.layout_of(row[k])) for x, k in zip(found, like)]
            for row, found in zip(rows, wholes)
        ]
    return _shared_out(_pieces.Team(team), apply, like, rows)


def _shared_out(
    team: _pieces.Team, apply: Callable[..., Any], like: Sequence[int], rows: list[Any]
) -> list[Any]:
    # A matrix's cost is taken to be that of multiplying it by its transpose.
    owners = team.share_out(
        [0 if r is None else r[0].numel() * min(r[0].shape, default=1) for r in rows]
    )
    present = [(i, row) for i, row in enumerate(rows) if row is not None]
    entries = [(i, x) for i, row in present for x in row if x is not None]
    parcels = [team.parcel(x, owners[i]) for i, x in entries]
    wholes = iter(team.collect(parcels, [_layout.local(x) for _, x in entries]))
    arrived = [row and [None if x is None else next(wholes) for x in row] for row in rows]
    found = apply([row if owner == team.me else None for row, owner in zip(arrived, owners)])
    del wholes, arrived
    parcels = [team.parcel(row[k], owners[i]) for i, row in present for k in like]
    results = [x for i, _ in present for x in found[i] or [None] * len(like)]
    shards = iter(team.hand_back(parcels, results))
    return [row and [_placed(next(shards), row[k], k > 0) for k in like] for row in rows]


def _placed(shard: Tensor, like: Tensor, copy: bool) -> Tensor:
    """A shard as a leaf. One that a state may keep leaves the buffer that it arrived in."""
    layout = _pieces.contiguous(_layout.layout_of(like))
    return _layout.assemble(shard.clone() if copy else shard, layout)

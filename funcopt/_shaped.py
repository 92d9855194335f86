"""Operations on columns of leaves, for stages that need a leaf's shape.

A stage that needs all of a leaf at once uses `map_whole`. One that needs only sums along axes uses
`_statistics`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt import _compat, _leafwise, _numerics, _trees
from funcopt._leafwise import Column
from funcopt._sharding import layout as _layout
from funcopt._sharding import pieces as _pieces

Axes = tuple[int, ...]
Formula = Callable[..., Sequence[Tensor]]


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


def _alike(rows: Sequence[Any], settings: Sequence[Any]) -> list[list[int]]:
    """The rows in groups of one setting, and of equal shapes, dtypes and placements."""
    groups: dict[Any, list[int]] = {}
    layouts: list[Any] = []
    for index, (row, setting) in enumerate(zip(rows, settings)):
        if row is None:
            continue
        if (layout := _layout.layout_of(row[0])) not in layouts:
            layouts.append(layout)
        forms = [x if x is None else (tuple(x.shape), x.dtype, x.device) for x in row]
        groups.setdefault((setting, layouts.index(layout), *forms), []).append(index)
    return list(groups.values())


def _batches(rows: Sequence[Any]) -> list[Any]:
    """Rows that are alike, in batches of as many as fit in a block."""
    size = max(1, _leafwise.block_size(rows[0][0]) // max(rows[0][0].numel(), 1))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _stacks(rows: Sequence[Any]) -> list[Any]:
    return [_stack(entries) for entries in zip(*rows)]


def _stack(tensors: Sequence[Any]) -> Any:
    if tensors[0] is None:
        return None
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(list(tensors))


def settled(grads: Column, like: Column) -> list[Any]:
    """Leaves with no pending sums, placed as those of `like` are where these are DTensors."""
    models = [y if _layout.is_sharded(y) else x for x, y in zip(grads, like)]
    wanted = [_layout.summed_placements(y) if _layout.is_sharded(y) else None for y in models]
    return _leafwise.place(grads, wanted)


def placed_like(column: Column, like: Column) -> list[Any]:
    """Results of a user's code, which may be whole or placed in any way, placed as `like` is."""
    trace, found = _leafwise.tracer(), list(column)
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


def as_vector(scalars: Column, like: Tensor) -> Tensor:
    """A state's scalar for each leaf, as a vector like `like`. A leaf with none gets 0."""
    dtype, device = like.dtype, like.device

    def stack(xs: Column) -> Tensor:
        zero = torch.zeros((), dtype=dtype, device=device)
        parts = _leafwise.brought([zero if x is None else x.reshape(()) for x in xs], zero)
        return torch.stack([*parts, zero])[:-1].to(dtype)

    return _leafwise.as_written("", stack, [x if isinstance(x, Tensor) else None for x in scalars])


def from_vector(vector: Tensor, grads: Column, old: Column) -> list[Any]:
    """The reverse of `as_vector`, for the leaves that have gradients. The others keep `old`."""
    forms = [None if g is None else (o.shape, o.dtype, o.device) for g, o in zip(grads, old)]

    def copy(vector: Tensor) -> list[Any]:
        return [f and _numerics.as_scalar(x.reshape(f[0]), *f[1:]) for x, f in zip(vector, forms)]

    return _leafwise.overlay(_leafwise.as_written("", copy, vector), old)


def map_whole(
    fn: Formula,
    like: Sequence[int],
    *columns: Column,
    shared: Any = None,
    settings: Sequence[Any] | None = None,
    group: Any = None,
    reason: str = "a rule that needs whole leaves runs as written",
) -> list[list[Any]]:
    """Apply `fn(shared, *row)`, which needs whole logical tensors, to each row.

    Result k has the shape, dtype and placements of the row's entry `like[k]`. `shared` is a tree
    of the scalars that change between steps, which no closure may hold. With `settings`, a hashable
    constant for each row, the call is `fn(shared, setting, *stacks)`, on rows that are alike.

    Each row of DTensors goes to one rank of its mesh, which works on it and sends the results
    back. So the ranks share the work, and each holds about its share of the whole tensors. Plain
    rows, equal on all the ranks of `group`, are shared in the same way. Under autograd and in
    traces, every rank gathers each row in turn instead.
    """

    def apply(shared: Any, rows: Sequence[Any]) -> list[Any]:
        if settings is None:
            return [row and fn(shared, *row) for row in rows]
        results: list[Any] = [None] * len(rows)
        for members in _alike(rows, settings):
            batches = _batches([rows[i] for i in members])
            found = [fn(shared, settings[members[0]], *_stacks(batch)) for batch in batches]
            each = [row for stacks in found for row in zip(*[x.unbind() for x in stacks])]
            for i, row in zip(members, each):
                results[i] = row
        return results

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

    return _leafwise.columns_of(
        _leafwise.as_written(reason, run, shared, _leafwise.rows_of(columns)), len(like)
    )


def _team_for(row: Sequence[Any], group: Any, shared: Any) -> Any:
    """The process groups that share a row out; "alone" or "gather" if each rank works on it."""
    sharded = [x for x in row if _layout.is_sharded(x)]
    if not sharded and group is None:
        return "alone"
    tensors = [x for x in (*row, *_trees.leaves(shared)) if isinstance(x, Tensor)]
    if (
        _compat.is_compiling()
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
    layout = _layout.contiguous(_layout.layout_of(like))
    return _layout.assemble(shard.clone() if copy else shard, layout)

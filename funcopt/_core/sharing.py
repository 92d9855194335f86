"""Running a formula on whole leaves, which the ranks share out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._core.equal_draws import for_all
from funcopt._core.shards import models
from funcopt._distributed import layout as _layout
from funcopt._distributed import pieces as _pieces

ROUND_BYTES = 2**24  # a rank holds about four times this while whole leaves come and go


def map_whole(
    fn: Callable[..., Sequence[Tensor]],
    cost: Callable[[int], float],
    shared: Any,
    rows: Sequence[Any],
    group: Any,
) -> list[Any]:
    """`fn(index, *row)` for each row, on whole logical tensors.

    Each row of DTensors goes to one rank of its mesh, which works on it and sends the results
    back. So the ranks share the work, by `cost(index)`, and the whole tensors with it. Plain
    rows, equal on all the ranks of `group`, are shared in the same way. Under autograd, of a row
    or of `shared`, and when compiled, every rank gathers each row in turn instead.
    """
    results: dict[int, Any] = {}
    for team, members in teams([row if _can_travel(row, shared) else None for row in rows], group):
        for owners in rounds(team, cost, members):
            results |= for_all(_shared_out, team, fn, owners, {i: members[i] for i in owners})
    for i, row in enumerate(rows):
        if row is not None and i not in results:
            found = zip(fn(i, *[_layout.gather(x) for x in row]), models(row))
            results[i] = [_layout.scatter(x, _layout.layout_of(like)) for x, like in found]
    return [results.get(i) for i in range(len(rows))]


def _can_travel(row: Sequence[Any] | None, shared: Any) -> bool:
    if row is None or compat.is_compiling():
        return False
    tensors = [x for x in (*row, *pytrees.leaves(shared)) if isinstance(x, Tensor)]
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return not tracked and all(compat.has_memory(_layout.local(x)) for x in tensors)


def teams(rows: Sequence[Any], group: Any) -> list[tuple[_pieces.Team, dict[int, Any]]]:
    """The ranks that share out each set of rows. Every rank works on a row that is in none."""
    found: dict[Any, dict[int, Any]] = {}
    for i, row in enumerate(rows):
        if row is None or row[0].is_meta:
            continue
        meshes: list[Any] = [
            None if _layout.is_partial(x) else x.device_mesh for x in row if _layout.is_sharded(x)
        ]
        if not meshes and group is not None:
            found.setdefault((group,), {})[i] = row
        elif meshes and all(mesh is not None and mesh == meshes[0] for mesh in meshes):
            found.setdefault(tuple(meshes[0].get_all_groups()), {})[i] = row
    return [(_pieces.Team(groups), members) for groups, members in found.items()]


def rounds(
    team: _pieces.Team, cost: Callable[[int], float], rows: dict[int, Any]
) -> list[dict[int, tuple[int, ...]]]:
    """The owner of each row, in rounds that give each rank a row, or up to `ROUND_BYTES`."""
    found: list[list[int]] = []
    ranks, room = math.prod(group.size() for group in team.groups), 0
    for i in sorted(rows, key=lambda i: -cost(i)):
        size = sum(x.numel() * x.dtype.itemsize for x in rows[i] if x is not None)
        if not found or (size > room and len(found[-1]) >= ranks):
            found, room = [*found, []], ranks * ROUND_BYTES
        found[-1].append(i)
        room -= size
    return [dict(zip(own, team.share_out(list(map(cost, own))))) for own in map(sorted, found)]


def _shared_out(
    team: _pieces.Team,
    fn: Callable[..., Sequence[Tensor]],
    owners: dict[int, tuple[int, ...]],
    rows: dict[int, Any],
) -> dict[int, list[Tensor]]:
    entries = [(i, x) for i, row in rows.items() for x in row if x is not None]
    parcels = [team.parcel(x, owners[i]) for i, x in entries]
    wholes = iter(team.collect(parcels, [_layout.local(x) for _, x in entries]))
    results: list[Any] = []
    for i, row in rows.items():
        arrived = [None if x is None else next(wholes) for x in row]
        results += fn(i, *arrived) if owners[i] == team.me else [None] * len(models(row))
    del wholes, arrived
    parcels = [team.parcel(x, owners[i]) for i, row in rows.items() for x in models(row)]
    parts = iter(team.hand_back(parcels, results))
    return {
        i: [_placed(next(parts), x, k > 0) for k, x in enumerate(models(row))]
        for i, row in rows.items()
    }


def _placed(shard: Tensor, like: Tensor, copy: bool) -> Tensor:
    """A shard as a leaf. One that a state may keep leaves the buffer that it arrived in."""
    layout = _layout.contiguous(_layout.layout_of(like))
    return _layout.assemble(shard.clone() if copy else shard, layout)

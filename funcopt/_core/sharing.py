"""Running a formula on whole leaves, which the ranks share out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._core.shards import models
from funcopt._distributed import layout as _layout
from funcopt._distributed import pieces as _pieces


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
    or of `shared`, and in traces, every rank gathers each row in turn instead.
    """
    results: list[Any] = [None] * len(rows)
    teams: dict[Any, dict[int, Any]] = {}
    for i, row in enumerate(rows):
        if row is None:
            continue
        if (team := _team_for(row, group, shared)) is not None:
            teams.setdefault(team, {})[i] = row
            continue
        found = fn(i, *[_layout.gather(x) for x in row])
        results[i] = [_layout.scatter(x, _layout.layout_of(y)) for x, y in zip(found, models(row))]
    for team, members in teams.items():
        for i, found in _shared_out(_pieces.Team(team), fn, cost, members).items():
            results[i] = found
    return results


def _team_for(row: Sequence[Any], group: Any, shared: Any) -> Any:
    """The process groups that share a row out, or None if each rank works on it."""
    sharded = [x for x in row if _layout.is_sharded(x)]
    if not sharded and group is None:
        return None
    tensors = [x for x in (*row, *pytrees.leaves(shared)) if isinstance(x, Tensor)]
    if (
        compat.is_compiling()
        or not all(compat.has_memory(_layout.local(x)) for x in tensors)
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        or any(_layout.is_partial(x) or x.device_mesh != sharded[0].device_mesh for x in sharded)
    ):
        return None
    return tuple(sharded[0].device_mesh.get_all_groups()) if sharded else (group,)


def _shared_out(
    team: _pieces.Team,
    fn: Callable[..., Sequence[Tensor]],
    cost: Callable[[int], float],
    rows: dict[int, Any],
) -> dict[int, list[Tensor]]:
    owners = dict(zip(rows, team.share_out([cost(i) for i in rows])))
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

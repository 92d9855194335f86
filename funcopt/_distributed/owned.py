"""Slots that one rank holds whole, and the form in which checkpoints have them.

DTensor has no placement for this. So such a slot is a `Partial` sum to which the other ranks add
one zero, expanded. `full_tensor` and torch's other operations give the right values, and the names
of its mesh's dimensions say who the owner is. `layout.local` gives the others an empty tensor.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base.compat.engine import alone
from funcopt._distributed import layout as _layout
from funcopt._distributed.cuts import OWNER, own_part
from funcopt._distributed.layout import Layout
from funcopt._distributed.pieces import Parcel, Team, at_once

_SHARDS, _REPLICAS = "shards", "replicas"
_meshes: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _mesh_like(x: Any, team: Team, names: Sequence[str]) -> Any:
    """A mesh of the team that holds `x`, with its process groups. No communication."""
    from torch.distributed.device_mesh import DeviceMesh

    like = x.device_mesh if _layout.is_sharded(x) else None
    kind = x.device.type if like is None else like.device_type
    if (mesh := _meshes.get(key := (kind, *team.groups, *names))) is None:
        with alone():
            groups, ranks = (team.groups[0], None) if like is None else (team.groups, like.mesh)
            mesh = DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=tuple(names))
        _meshes[key] = mesh
    return mesh


def on_owner(whole: Tensor, leaf: Any, team: Team, owner: tuple[int, ...]) -> Tensor:
    """A tensor that all the ranks of a leaf's team have, as a slot that only `owner` keeps."""
    from torch.distributed.tensor import Partial

    split = _layout.splitting(leaf)
    names = [
        f"{OWNER}{at} of {_SHARDS if dim in split else _REPLICAS} {dim}"
        for dim, at in enumerate(owner)
    ]
    layout = Layout(_mesh_like(leaf, team, names), (Partial(),) * len(owner), whole.shape, ())
    return _layout.scatter(whole, _layout.contiguous(layout))


def _saved_layout(x: Any) -> Layout | None:
    """Split along its longest axis where its leaf is split. If that is nowhere, it is plain."""
    from torch.distributed.tensor import Replicate, Shard

    names = [name.partition(" of ")[2] for name in x.device_mesh.mesh_dim_names]
    axis = list(x.shape).index(max(x.shape))
    placements = [Shard(axis) if name.startswith(_SHARDS) else Replicate() for name in names]
    if all(p.is_replicate() for p in placements):
        return None
    mesh = _mesh_like(x, Team(x.device_mesh.get_all_groups()), names)
    return _layout.contiguous(Layout(mesh, tuple(placements), x.shape, ()))


def blank(x: Any, dtype: torch.dtype) -> Tensor:
    """`empty_like(saved(x))`, with no communication."""
    if not _layout.is_owned(x):
        return torch.empty_like(x, dtype=dtype)
    layout = _saved_layout(x)
    shape = own_part(torch.empty(x.shape, device="meta"), layout).shape
    return _layout.assemble(torch.empty(shape, dtype=dtype, device=x.device), layout)


def saved(x: Any) -> Any:
    """`x`, or if it is owned, a copy in ordinary placements. All its ranks must make this call."""
    if (owner := _layout.owner_of(x)) is None:
        return x
    team, layout = Team(x.device_mesh.get_all_groups()), _saved_layout(x)
    parcel = Parcel(tuple(x.shape), x.dtype, x.device, team.cuts(layout), owner)
    shard = at_once(team.hand_back([parcel], [_layout.local(x.detach())]))[0]
    return _layout.assemble(shard, layout)

"""How a process group lies across a leaf's mesh.

Each rank works this out alone, from lists of ranks, so a check costs no collective. A traced step
does it once.
"""

import itertools
import math
from typing import Any

import torch

from funcopt._base import compat, pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout


def _ranks(group: Any) -> set[int]:
    return set(torch.distributed.get_process_group_ranks(group))


def _mesh_ranks(mesh: Any) -> list[int]:
    siblings = [] if mesh is None else compat.sibling_meshes(mesh)
    me = torch.distributed.get_rank()
    return next((ranks for ranks in siblings if me in ranks), [])


def _places(mesh: Any, members: list[int], ranks: set[int]) -> list[tuple[int, ...]]:
    """The coordinates of those of a mesh's `members` that are in `ranks`."""
    places = itertools.product(*map(range, mesh.shape))
    return [place for rank, place in zip(members, places) if rank in ranks]


def mesh_of(leaf: Any) -> Any:
    return leaf.device_mesh if _layout.is_sharded(leaf) else None


@compat.constant_result
def counted_twice(mesh: Any, *groups: Any) -> str:
    """What would repeat a rank in a sum over a mesh, or None, and then over groups; else ""."""
    connected = set(_mesh_ranks(mesh))
    reached = max(len(connected), 1)
    for group in groups:
        ranks = _ranks(group)
        if len(shared := ranks & connected) > 1:
            return (
                f"a group whose ranks {sorted(shared)} its placements or another group already "
                "connect"
            )
        connected |= ranks
        reached *= len(ranks)
    # The overlap may lie among other ranks, where this one cannot see it.
    if reached > (world := torch.distributed.get_world_size()):
        return f"groups that, with its placements, add up {reached} ranks where there are {world}"
    return ""


@compat.constant_result
def _mixes_shards(group: Any, mesh: Any, *dims: int) -> bool:
    ranks = _ranks(group)
    places = [at for each in compat.sibling_meshes(mesh) for at in _places(mesh, each, ranks)]
    return any(len({place[dim] for place in places}) > 1 for dim in dims)


def _is_along_dimensions(mesh: Any, ranks: set[int]) -> bool:
    held = _places(mesh, _mesh_ranks(mesh), ranks)
    varying = [size for size, along in zip(mesh.shape, zip(*held)) if len(set(along)) > 1]
    return not held or len(held) == math.prod(varying)


@compat.constant_result
def _first_askew(group: Any, *meshes: Any) -> int:
    """The index of a mesh that the group crosses other than along whole dimensions, or -1.

    A mesh is excused by one that holds its ranks and has the group along dimensions, as the dense
    layers' mesh does for the experts', which arranges the same ranks in another way.
    """
    ranks = _ranks(group)
    covers = [set(_mesh_ranks(mesh)) for mesh in meshes if _is_along_dimensions(mesh, ranks)]
    covered = [any(cover.issuperset(_mesh_ranks(mesh)) for cover in covers) for mesh in meshes]
    return covered.index(False) if False in covered else -1


def check_data_parallel(group: Any, params: Tree, *, sums_shards: bool) -> None:
    """Refuse a group that cannot be the data-parallel ranks of these parameters' meshes."""
    leaves, spec = pytrees.flatten(params)
    cases: list[Any] = []
    names: list[str] = []
    for index, leaf in enumerate(leaves):
        case = mesh_of(leaf), *_layout.splitting(leaf)
        if _layout.is_sharded(leaf) and case not in cases:
            cases.append(case)
            names.append(pytrees.leaf_name("params", spec, index))
    remedy = "Pass the mesh's data-parallel dimensions, such as mesh.get_group('dp')."
    if cases and (askew := _first_askew(group, *[case[0] for case in cases])) >= 0:
        raise ValueError(
            f"`group` crosses the mesh of {names[askew]}, but not along whole dimensions, so its "
            f"shards could be weighted unequally. {remedy}"
        )
    for case, name in zip(cases, names):
        if sums_shards and _mixes_shards(group, *case):
            raise ValueError(
                f"The ranks of `group` hold different shards of {name}, which synced=None would "
                f"add to each other. {remedy}"
            )

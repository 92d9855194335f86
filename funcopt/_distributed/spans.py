"""One process group in which totals that are split along several mesh dimensions can all meet.

No group is made, since torch wants every rank of the job in that call, and the other stages of a
pipeline are elsewhere. Nor is a group of the user's borrowed, which another thread may be using.
Each rank works the answer out alone, from lists of ranks, and all get the same.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import compat, numerics
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout

Parts = list[frozenset[int]]  # sets of ranks, none of which meet
Place = tuple[int, int | str] | None  # a mesh's number and its dimension; or the whole job

# By job. A rank that traces again must do as the others do, even if there is a new group by then.
_known: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


class Span(NamedTuple):
    """A sum over `group` of a table with `size` rows and a column for each leaf.

    Attributes:
        rows: The row to which this rank adds each leaf's total, or -1 if it takes no part. Ranks
            share a row only if they hold parts of one copy of the leaf.
    """

    group: Any
    size: int
    rows: list[int]


def spans(leaves: Sequence[Any]) -> list[Span]:
    """The sums that give these leaves' whole totals: one, unless no group holds all their ranks."""
    kinds: list[Any] = []
    own = [(x.device_mesh, _split(x)) if _split(x) else None for x in leaves]
    for kind in own:
        kinds += [] if kind is None or any([_is_same(kind, x) for x in kinds]) else [kind]
    splits = [[mesh.get_group(dim) for dim in dims] for mesh, dims in kinds]
    groups: list[Any] = []
    for group in [group for split in splits for group in split]:
        groups += [] if group in groups else [group]
    numbers = [-1 if x is None else [_is_same(x, y) for y in kinds].index(True) for x in own]
    flat = [x for mesh, dims in kinds for x in (mesh, sum([2**dim for dim in dims]))]
    if len(groups) > 1 and (found := _plan(*flat)):
        place, size, *rows = found
        group = _groups.whole_job() if place is None else kinds[place[0]][0].get_group(place[1])
        return [Span(group, size, [-1 if k < 0 else rows[k] for k in numbers])]
    return [Span(x, 1, [0 if k >= 0 and x in splits[k] else -1 for k in numbers]) for x in groups]


def summed(route: Sequence[Span], totals: Tensor) -> Tensor:
    """`totals`, whose last axis has an entry for each leaf, joined in a collective a span."""
    for group, size, places in route:
        rows = numerics.constants(places, torch.int64, totals.device)
        is_own = rows == torch.arange(size, device=totals.device)[:, None]
        table = _groups.all_reduce(torch.where(is_own, totals[..., None, :], 0), "sum", group)
        totals = torch.where(rows < 0, totals, torch.where(is_own, table, 0).sum(-2))
    return totals


def _split(x: Any) -> list[int]:
    """A pending sum is done before any total is taken."""
    return [dim for dim in _layout.splitting(x) if not x.placements[dim].is_partial()]


def _is_same(a: Any, b: Any) -> bool:
    return bool(a[1] == b[1] and a[0] == b[0])


@compat.constant_result
def _plan(*flat: Any) -> tuple[Any, ...]:
    """From meshes, each with its split dimensions as bits: a `Place`, the rows, and each one's."""
    kinds = list(zip(map(compat.real_mesh, flat[::2]), flat[1::2]))
    key = tuple([(*[x.group_name for x in mesh.get_all_groups()], bits) for mesh, bits in kinds])
    known = _known.setdefault(_groups.whole_job(), {})
    if key not in known:
        known[key] = _planned(kinds)
    return known[key]  # type: ignore[no-any-return]


def _planned(kinds: list[tuple[Any, int]]) -> tuple[Any, ...]:
    dist, meshes = torch.distributed, [mesh for mesh, _ in kinds]
    me, copies = dist.get_rank(), [_parts(mesh, bits) for mesh, bits in kinds]
    backends = {dist.get_backend_config(x) for mesh in meshes for x in mesh.get_all_groups()}
    for joins in (copies, [_parts(mesh, -1) for mesh in meshes]):  # replicas take the step too
        ranks = _reached(me, [part for parts in joins for part in parts])
        within = [[part for part in parts if part <= ranks] for parts in copies]
        if any(sum(map(len, parts)) < len(ranks) for parts in within):
            continue  # a mesh does not tell what the other ranks have in its place
        for place, group in _candidates(meshes):
            is_alike = backends == {dist.get_backend_config(group)}
            if is_alike and set(dist.get_process_group_ranks(group)) == ranks:
                rows = [[me in part for part in parts].index(True) for parts in within]
                return place, max(map(len, within)), *rows
    return ()


def _parts(mesh: Any, bits: int) -> Parts:
    """The ranks that these dimensions join, in this mesh and its siblings."""
    found: dict[Any, set[int]] = {}
    for number, ranks in enumerate(compat.sibling_meshes(mesh)):
        for rank, at in zip(ranks, itertools.product(*map(range, mesh.shape))):
            others = [x for dim, x in enumerate(at) if not bits >> dim & 1]
            found.setdefault((number, *others), set()).add(rank)
    return sorted(map(frozenset, found.values()), key=min)


def _reached(rank: int, parts: Parts) -> set[int]:
    ranks = {rank}
    while (more := ranks.union(*[x for x in parts if not ranks.isdisjoint(x)])) != ranks:
        ranks = more
    return ranks


def _candidates(meshes: list[Any]) -> Iterator[tuple[Place, Any]]:
    for number, mesh in enumerate(meshes):
        for dim in (*range(mesh.ndim), *compat.flattened_dimensions(mesh)):
            yield (number, dim), mesh.get_group(dim)
    yield None, _groups.whole_job()

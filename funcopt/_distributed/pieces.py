"""Putting the parts of a leaf together: padded, or sent to one rank and back."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._distributed import layout as _layout
from funcopt._distributed.backends import sendable
from funcopt._distributed.cuts import Cut, Shape, cuts
from funcopt._distributed.layout import Layout


def padded(total: Tensor, layout: Layout, reduced: Sequence[int]) -> Tensor:
    """A shard's total, which lacks the `reduced` axes, in its place among zeros."""
    kept = [axis for axis in range(len(layout.shape)) if axis not in reduced]
    for dim, axis in enumerate(kept):
        if total.shape[dim] != (size := layout.shape[axis]):
            positions = torch.arange(size, device=total.device)
            for cut, rank in zip(cuts(layout), layout.mesh.get_coordinate()):
                if cut.axis == axis:
                    positions = Cut(0, cut.ranks, cut.blocks).take(positions, rank)
            zeros = total.new_zeros((*total.shape[:dim], size, *total.shape[dim + 1 :]))
            total = zeros.index_copy(dim, positions, total)
    return total


class Parcel(NamedTuple):
    """A logical tensor on its way to, or from, the rank at the coordinates `owner`."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    cuts: list[Cut]
    owner: tuple[int, ...]


class Team:
    """The ranks of a mesh or a process group, which share out work on whole tensors."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self.groups = list(groups)
        self.me = tuple([group.rank() for group in groups])

    def share_out(self, costs: Sequence[float]) -> list[tuple[int, ...]]:
        """An owner for each job: the dearest first, each to the rank with the least so far."""
        loads = dict.fromkeys(itertools.product(*[range(g.size()) for g in self.groups]), 0.0)
        owners = [self.me] * len(costs)
        for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
            owners[job] = min(loads, key=loads.__getitem__)
            loads[owners[job]] += costs[job]
        return owners

    def parcel(self, x: Tensor, owner: tuple[int, ...]) -> Parcel:
        layout = _layout.layout_of(x)
        split = [Cut(None, g.size()) for g in self.groups] if layout is None else cuts(layout)
        return Parcel(tuple(x.shape), x.dtype, x.device, split, owner)

    def collect(self, parcels: Sequence[Parcel], shards: Sequence[Tensor]) -> list[Any]:
        """Each parcel's whole tensor on its owner, and None on the other ranks."""
        held: list[Any] = list(shards)
        for dim in reversed(range(len(self.groups))):
            ranks, me = range(self.groups[dim].size()), self.me[dim]
            for batch in self._passing(parcels, dim):
                moving = [i for i in batch if parcels[i].cuts[dim].axis is not None]
                if not moving:
                    continue
                mine = {
                    i: self._shape(parcels[i], dim) for i in moving if parcels[i].owner[dim] == me
                }
                outgoing = [[held[i] for i in moving if parcels[i].owner[dim] == r] for r in ranks]
                shapes = [
                    [parcels[i].cuts[dim].shape(s, r) for i, s in mine.items()] for r in ranks
                ]
                incoming = _swap(outgoing, shapes, parcels[batch[0]], self.groups[dim])
                for (i, shape), parts in zip(mine.items(), zip(*incoming)):
                    held[i] = parcels[i].cuts[dim].join(parts, shape)
        return [x if parcel.owner == self.me else None for x, parcel in zip(held, parcels)]

    def hand_back(self, parcels: Sequence[Parcel], wholes: Sequence[Any]) -> list[Tensor]:
        """The reverse of `collect`: this rank's shard of each parcel."""
        held = list(wholes)
        for dim, (group, me) in enumerate(zip(self.groups, self.me)):
            ranks = range(group.size())
            for batch in self._passing(parcels, dim):
                owned = [[i for i in batch if parcels[i].owner[dim] == r] for r in ranks]
                outgoing = [
                    [parcels[i].cuts[dim].take(held[i], r) for i in owned[me]] for r in ranks
                ]
                shapes = [[self._shape(parcels[i], dim + 1) for i in theirs] for theirs in owned]
                for theirs, parts in zip(owned, _swap(outgoing, shapes, parcels[batch[0]], group)):
                    for i, part in zip(theirs, parts):
                        held[i] = part
        return held

    def _passing(self, parcels: Sequence[Parcel], dim: int) -> list[list[int]]:
        """The parcels that pass through this rank's group on a mesh dimension, by their kind."""
        batches: dict[Any, list[int]] = {}
        for i, parcel in enumerate(parcels):
            if parcel.owner[dim + 1 :] == self.me[dim + 1 :]:
                batches.setdefault((parcel.dtype, parcel.device), []).append(i)
        return list(batches.values())

    def _shape(self, parcel: Parcel, dims: int) -> Shape:
        """The shape of this rank's part, once the first `dims` mesh dimensions have cut it."""
        shape = parcel.shape
        for cut, rank in zip(parcel.cuts[:dims], self.me):
            shape = cut.shape(shape, rank)
        return shape


def _swap(
    outgoing: list[list[Tensor]], shapes: list[list[Shape]], kind: Parcel, group: Any
) -> list[list[Tensor]]:
    """Send some tensors to each rank, and get those of `shapes` from each, in one collective."""
    sent_shapes = [[tuple(x.shape) for x in xs] for xs in outgoing]
    sent_sizes, received_sizes = _sections(sent_shapes), _sections(shapes)
    sent = torch.empty(sum(sent_sizes), dtype=kind.dtype, device=kind.device)
    for slot, x in zip(itertools.chain(*_views(sent, sent_shapes)), itertools.chain(*outgoing)):
        slot.copy_(x)
    sent = sendable(sent, [group])
    received = sent.new_empty(sum(received_sizes))
    torch.distributed.all_to_all_single(received, sent, received_sizes, sent_sizes, group=group)
    return _views(numerics.moved(received, kind.device), shapes)


def _sections(shapes: list[list[Shape]]) -> list[int]:
    """The length of each rank's section of a flat buffer."""
    return [sum(map(math.prod, theirs)) for theirs in shapes]


def _views(flat: Tensor, shapes: list[list[Shape]]) -> list[list[Tensor]]:
    counts = [math.prod(shape) for theirs in shapes for shape in theirs]
    parts = iter(flat.split(counts) if counts else ())
    return [[next(parts).view(shape) for shape in theirs] for theirs in shapes]

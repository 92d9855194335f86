"""Putting the parts of a leaf together: padded, or sent to one rank and back."""

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._distributed import layout as _layout
from funcopt._distributed.backends import sendable
from funcopt._distributed.cuts import Cut, Shape, cuts
from funcopt._distributed.layout import Layout

# Tensors on their way. It pauses once for each mesh dimension, while that one's collectives run.
Trip: TypeAlias = Generator[None, None, list[Any]]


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
    """A logical tensor on its way to, or from, the rank at the coordinates `owner`.

    It is sent in the dtype `narrow`, if it has one, and arrives in its own.
    """

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    cuts: list[Cut]
    owner: tuple[int, ...]
    narrow: torch.dtype | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stays(self) -> bool:
        """Whether it is a slot that its owner keeps."""
        return self.owner == tuple([cut.owner for cut in self.cuts])


class Team:
    """The ranks of a mesh or a process group, which share out work on whole tensors."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self.groups = list(groups)
        self.me = tuple([group.rank() for group in groups])
        self.ranks = list(itertools.product(*[range(group.size()) for group in groups]))

    def share_out(self, costs: Sequence[float]) -> list[tuple[int, ...]]:
        """An owner for each job: the dearest first, each to the rank with the least so far."""
        loads = dict.fromkeys(self.ranks, 0.0)
        owners = [self.me] * len(costs)
        for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
            owners[job] = min(loads, key=loads.__getitem__)
            loads[owners[job]] += costs[job]
        return owners

    def cuts(self, layout: Layout | None) -> list[Cut]:
        return [Cut(None, g.size()) for g in self.groups] if layout is None else cuts(layout)

    def parcel(self, x: Tensor, owner: tuple[int, ...], narrow: Any = None) -> Parcel:
        split = self.cuts(_layout.layout_of(x))
        return Parcel(tuple(x.shape), x.dtype, x.device, split, owner, narrow)

    def collect(self, parcels: Sequence[Parcel], held: list[Any]) -> Trip:
        """From this rank's shards, each whole tensor on its owner, and None on the other ranks.

        It works in the list `held`, and so lets go of each tensor that it has sent.
        """
        for dim in reversed(range(len(self.groups))):
            passing = self._passing(parcels, dim)
            cut = [[i for i in own if parcels[i].cuts[dim].axis is not None] for own in passing]
            yield from _pause([self._inwards(parcels, own, held, dim) for own in cut if own])
        return [x.to(own.dtype) if own.owner == self.me else None for x, own in zip(held, parcels)]

    def hand_back(self, parcels: Sequence[Parcel], held: list[Any]) -> Trip:
        """The reverse of `collect`: this rank's shard of each. One that stays is left as it is."""
        for dim in range(len(self.groups)):
            passing = self._passing(parcels, dim)
            yield from _pause([self._outwards(parcels, own, held, dim) for own in passing])
        return [x if own.stays else x.to(own.dtype) for x, own in zip(held, parcels)]

    def _inwards(
        self, parcels: Sequence[Parcel], batch: list[int], held: list[Any], dim: int
    ) -> Callable[[], None]:
        ranks, me = range(self.groups[dim].size()), self.me[dim]
        mine = {i: self._shape(parcels[i], dim) for i in batch if parcels[i].owner[dim] == me}
        outgoing = [[held[i] for i in batch if parcels[i].owner[dim] == r] for r in ranks]
        shapes = [[parcels[i].cuts[dim].shape(s, r) for i, s in mine.items()] for r in ranks]
        incoming = _swap(outgoing, shapes, parcels[batch[0]], self.groups[dim])
        for i in batch:
            held[i] = None

        def finish() -> None:
            for (i, shape), parts in zip(mine.items(), zip(*incoming())):
                held[i] = parcels[i].cuts[dim].join(parts, shape)

        return finish

    def _outwards(
        self, parcels: Sequence[Parcel], batch: list[int], held: list[Any], dim: int
    ) -> Callable[[], None]:
        ranks, me = range(self.groups[dim].size()), self.me[dim]
        owned = [[i for i in batch if parcels[i].owner[dim] == r] for r in ranks]
        outgoing = [[parcels[i].cuts[dim].take(held[i], r) for i in owned[me]] for r in ranks]
        shapes = [[self._shape(parcels[i], dim + 1) for i in theirs] for theirs in owned]
        incoming = _swap(outgoing, shapes, parcels[batch[0]], self.groups[dim])
        for i in batch:
            held[i] = None

        def finish() -> None:
            for i, part in zip(itertools.chain(*owned), itertools.chain(*incoming())):
                held[i] = part

        return finish

    def _passing(self, parcels: Sequence[Parcel], dim: int) -> list[list[int]]:
        """The parcels that pass through this rank's group on a mesh dimension, by their kind."""
        batches: dict[Any, list[int]] = {}
        for i, parcel in enumerate(parcels):
            if parcel.owner[dim + 1 :] == self.me[dim + 1 :] and not parcel.stays:
                batches.setdefault((parcel.narrow or parcel.dtype, parcel.device), []).append(i)
        return list(batches.values())

    def _shape(self, parcel: Parcel, dims: int) -> Shape:
        """The shape of this rank's part, once the first `dims` mesh dimensions have cut it."""
        shape = parcel.shape
        for cut, rank in zip(parcel.cuts[:dims], self.me):
            shape = cut.shape(shape, rank)
        return shape


class Relay:
    """The trips that are under way, in each direction."""

    def __init__(self) -> None:
        self._lanes: tuple[list[Trip], ...] = [], []

    def turn(self, *new: Trip | None) -> list[list[Any]]:
        """Take each trip one pause further, and start the new. Returns each lane's arrivals."""
        arrived: list[list[Any]] = [[] for _ in new]
        for k, (lane, trip) in enumerate(zip(self._lanes, new)):
            lane += [] if trip is None else [trip]
            for moving in list(lane):
                try:
                    next(moving)
                except StopIteration as end:
                    arrived[k] = end.value
                    lane.remove(moving)
        return arrived


def at_once(trip: Trip) -> list[Any]:
    while True:
        try:
            next(trip)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


def _pause(finishes: list[Callable[[], None]]) -> Generator[None, None, None]:
    yield
    for finish in finishes:
        finish()


def _swap(
    outgoing: list[list[Tensor]], shapes: list[list[Shape]], kind: Parcel, group: Any
) -> Callable[[], list[list[Tensor]]]:
    """Start to send some tensors to each rank. The result waits for those of `shapes` from each."""
    sent_shapes = [[tuple(x.shape) for x in xs] for xs in outgoing]
    sent_sizes, received_sizes = _sections(sent_shapes), _sections(shapes)
    sent = torch.empty(sum(sent_sizes), dtype=kind.narrow or kind.dtype, device=kind.device)
    for slot, x in zip(itertools.chain(*_views(sent, sent_shapes)), itertools.chain(*outgoing)):
        slot.copy_(x)
    sent = sendable(sent, [group])
    received = sent.new_empty(sum(received_sizes))
    work: Any = torch.distributed.all_to_all_single(
        received, sent, received_sizes, sent_sizes, group=group, async_op=True
    )

    def incoming() -> list[list[Tensor]]:
        work.wait()
        return _views(numerics.moved(received, kind.device), shapes)

    return incoming


def _sections(shapes: list[list[Shape]]) -> list[int]:
    """The length of each rank's section of a flat buffer."""
    return [sum(map(math.prod, theirs)) for theirs in shapes]


def _views(flat: Tensor, shapes: list[list[Shape]]) -> list[list[Tensor]]:
    counts = [math.prod(shape) for theirs in shapes for shape in theirs]
    parts = iter(flat.split(counts) if counts else ())
    return [[next(parts).view(shape) for shape in theirs] for theirs in shapes]

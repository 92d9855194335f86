"""Which part of a leaf each rank holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import compat

Shape = tuple[int, ...]
OWNER = "owner at "  # it begins the name of each dimension of an owned slot's mesh


def _chunk(size: int, chunks: int, index: int) -> tuple[int, int]:
    """The start and length of one part of `torch.chunk`, which is empty past the last."""
    step = -(-size // chunks)
    start = min(step * index, size)
    return start, min(step, size - start)


class Cut(NamedTuple):
    """How one mesh dimension splits a tensor. With no `axis`, each rank has all of it.

    The axis falls into `blocks` blocks, and each rank holds a run of each. There are several where
    FSDP splits an axis that tensor parallelism splits too. With an `owner`, that rank holds all of
    the axis, and the others none.
    """

    axis: int | None
    ranks: int
    blocks: int = 1
    owner: int | None = None

    def runs(self, size: int, rank: int) -> list[tuple[int, int]]:
        if self.owner is not None:
            return [(0, size if rank == self.owner else 0)]
        blocks = [_chunk(size, self.blocks, block) for block in range(self.blocks)]
        inner = [_chunk(length, self.ranks, rank) for _, length in blocks]
        return [(block[0] + start, length) for block, (start, length) in zip(blocks, inner)]

    def shape(self, whole: Shape, rank: int) -> Shape:
        if self.axis is None:
            return whole
        length = sum([length for _, length in self.runs(whole[self.axis], rank)])
        return (*whole[: self.axis], length, *whole[self.axis + 1 :])

    def take(self, x: Tensor, rank: int) -> Tensor:
        if self.axis is None:
            return x
        parts = [x.narrow(self.axis, *run) for run in self.runs(x.shape[self.axis], rank)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis)

    def join(self, parts: Sequence[Tensor], whole: Shape) -> Tensor:
        """The tensor from which each rank took its part."""
        assert self.axis is not None
        by_rank = [
            part.split([length for _, length in self.runs(whole[self.axis], rank)], self.axis)
            for rank, part in enumerate(parts)
        ]
        return torch.cat([run for block in zip(*by_rank) for run in block], self.axis)


@compat.constant_result
def _blocks(placement: Any) -> int:
    """Dynamo cannot read this attribute of a strided shard."""
    return getattr(placement, "split_factor", 1)


@compat.constant_result
def _named_owner(mesh: Any) -> tuple[int, ...] | None:
    names = mesh.mesh_dim_names or [""]
    if not all(name.startswith(OWNER) for name in names):
        return None
    return tuple([int(name.removeprefix(OWNER).split()[0]) for name in names])


def owner_in(mesh: Any, placements: Sequence[Any]) -> tuple[int, ...] | None:
    """The coordinates of the one rank that holds a tensor placed so, if it is an owned slot."""
    return _named_owner(mesh) if all([p.is_partial() for p in placements]) else None


def cuts(layout: Any) -> list[Cut]:
    """A cut for each mesh dimension, in the order in which they apply."""
    if (owner := owner_in(layout.mesh, layout.placements)) is not None:
        return [Cut(0, layout.mesh.size(dim), 1, at) for dim, at in enumerate(owner)]
    return [
        Cut(
            None if placement.is_replicate() else placement.dim,
            layout.mesh.size(dim),
            _blocks(placement),
        )
        for dim, placement in enumerate(layout.placements)
    ]


def own_part(x: Tensor, layout: Any) -> Tensor:
    """Of a tensor that broadcasts against a leaf, the part that goes with this rank's shard."""
    if layout is None:
        return x
    shape = x.shape
    for cut, rank in zip(cuts(layout), layout.mesh.get_coordinate()):
        if cut.axis is not None and shape[cut.axis] == layout.shape[cut.axis]:
            x = cut.take(x, rank)
    return x

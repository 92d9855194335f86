"""How a leaf is spread over ranks, and moving between a leaf and its local shard."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._sharding.cuts import own_part


class Layout(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size
    stride: tuple[int, ...]


def is_sharded(x: Any) -> bool:
    """Whether `x` is a DTensor, or the tuned path's stand-in for one."""
    return hasattr(x, "placements")


def layout_of(x: Any) -> Layout | None:
    if not is_sharded(x):
        return None
    return Layout(x.device_mesh, tuple(x.placements), x.shape, x.stride())


def local(x: Any) -> Any:
    """This rank's part of a leaf."""
    return x.to_local() if is_sharded(x) else x


def assemble(shard: Tensor, layout: Layout | None) -> Tensor:
    """The leaf of which `shard` is this rank's part. No communication."""
    if layout is None:
        return shard
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        shard,
        layout.mesh,
        layout.placements,
        run_check=False,
        shape=layout.shape,
        stride=layout.stride,
    )


def is_partial(x: Any) -> bool:
    return is_sharded(x) and any(p.is_partial() for p in x.placements)


def summed_placements(x: Any) -> tuple[Any, ...]:
    """The placements of `x` once its pending sums are done."""
    from torch.distributed.tensor import Replicate

    return tuple([Replicate() if p.is_partial() else p for p in x.placements])


def redistribute(x: Any, placements: tuple[Any, ...]) -> Tensor:
    return x.redistribute(x.device_mesh, placements)


def gather(x: Any) -> Any:
    """The whole logical tensor, on every rank."""
    return x.full_tensor() if is_sharded(x) else x


def scatter(whole: Tensor, layout: Layout | None) -> Tensor:
    """Keep this rank's part of a tensor that every rank holds whole. No communication."""
    if layout is None:
        return whole
    from torch.distributed.tensor import DTensor, Replicate

    replicas = DTensor.from_local(
        whole, layout.mesh, [Replicate()] * len(layout.placements), run_check=False
    )
    return redistribute(replicas, layout.placements)


def part_of(x: Any, layout: Layout | None) -> Tensor:
    """This rank's part under `layout` of a plain tensor, or of a DTensor on any mesh."""
    if layout is not None and is_sharded(x) and x.device_mesh == layout.mesh:
        return local(redistribute(x, layout.placements))
    return own_part(gather(x), layout)


def element_index(x: Tensor) -> Tensor:
    """Each element's row-major position in the logical tensor, laid out like `x`."""
    layout = layout_of(x)
    if layout is None:
        return torch.arange(x.numel(), device=x.device).reshape(x.shape)
    return positions(layout, x.device)


def positions(layout: Layout, device: torch.device) -> Tensor:
    """`element_index` of a DTensor. Only this rank's part is ever made."""
    index = torch.zeros((), dtype=torch.int64, device=device)
    for dim, length in enumerate(layout.shape):
        shape = [length if d == dim else 1 for d in range(len(layout.shape))]
        index = index * length + own_part(torch.arange(length, device=device).view(shape), layout)
    return assemble(index, layout)

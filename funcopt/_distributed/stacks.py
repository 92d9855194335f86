"""Several tensors like one leaf, along a new first axis. Each is sharded as the leaf is."""

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._distributed import layout as _layout


def repeated(x: Tensor, times: int) -> Tensor:
    """Copies of a leaf along a new first axis, each of them sharded as the leaf is."""
    shard, layout = _layout.local(x), _layout.layout_of(x)
    copies = shard.repeat(times, *[1] * shard.ndim)
    if layout is None:
        return copies
    placements = [
        p if p.is_replicate() else type(p)(p.dim + 1, **extra)
        for p in layout.placements
        for extra in [{"split_factor": p.split_factor} if hasattr(p, "split_factor") else {}]
    ]
    stacked = _layout.Layout(layout.mesh, tuple(placements), torch.Size([times, *x.shape]), ())
    return _layout.assemble(copies, _layout.contiguous(stacked))


def entry(stack: Tensor, index: Tensor, like: Tensor) -> Tensor:
    """The tensor at the one place in the vector `index`."""
    shard = _layout.local(stack)
    chosen = shard.index_select(0, numerics.moved(index, shard.device)).squeeze(0)
    return _layout.assemble(chosen, _layout.layout_of(like))


def with_entry(stack: Tensor, index: Tensor, new: Tensor) -> Tensor:
    """The stack, with `new` at that place."""
    index, shard = numerics.moved(index, new.device), _layout.local(new).unsqueeze(0)
    return _layout.assemble(
        _layout.local(stack).index_copy(0, index, shard), _layout.layout_of(stack)
    )

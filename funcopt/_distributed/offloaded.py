"""DTensors whose shards are not on their mesh's device, as under FSDP2's `CPUOffloadPolicy`.

`DTensor.from_local` moves such a shard there, and so does the backward pass of `to_local`. These
stand in for the two. Importing this module imports Dynamo, so only such a leaf does it.
"""

from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat
from funcopt._distributed import layout as _layout


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, model: Any) -> Tensor:
        ctx.placements = _layout.summed_placements(model)
        return compat.with_shard(model, shard.detach())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _layout.local(_layout.redistribute(grads[0], ctx.placements)), None


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any) -> Tensor:
        ctx.layout = _layout.Layout(x.device_mesh, _layout.summed_placements(x), x.shape, ())
        return compat.stored_shard(x).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _layout.assemble(grads[0].contiguous(), _layout.contiguous(ctx.layout))


@torch.compiler.allow_in_graph
def assemble(shard: Tensor, model: Tensor) -> Tensor:
    """The DTensor like `model` that holds `shard`."""
    return _Assemble.apply(shard, model)


@torch.compiler.allow_in_graph
def local(x: Tensor) -> Tensor:
    return _Local.apply(x)

"""How a leaf is spread over ranks, and moving between a leaf and its local shard."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import compat, numerics
from funcopt._base.compat.engine import settled_shard
from funcopt._distributed.backends import meeting_device
from funcopt._distributed.cuts import cuts, own_part, owner_in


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
    if compat.is_compiling():
        # Dynamo's `from_local` takes only constants, so fix any size that it has made symbolic.
        # It cannot read the strides of an input whose shard is a view, as FSDP2's gradients are.
        shape = torch.Size([operator.index(size) for size in x.shape])
        strides = tuple([operator.index(step) for step in torch.empty_like(x).stride()])
        return Layout(x.device_mesh, tuple(x.placements), shape, strides)
    return Layout(x.device_mesh, tuple(x.placements), x.shape, x.stride())


def contiguous(layout: Layout | None) -> Layout | None:
    """The layout, for a shard whose elements are in row-major order."""
    if layout is None:
        return None
    sizes = [max(size, 1) for size in layout.shape]
    return layout._replace(stride=tuple([math.prod(sizes[a + 1 :]) for a in range(len(sizes))]))


def with_axes(layout: Layout, shape: Sequence[int], axes: dict[int, int]) -> Layout:
    """For another shape, split along `axes[a]` where this is along a, and repeated otherwise."""
    placements = list(_replicated(layout.mesh))
    for dim, (p, cut) in enumerate(zip(layout.placements, cuts(layout))):
        if cut.axis is not None and (axis := axes.get(cut.axis % len(layout.shape))) is not None:
            options = {"split_factor": cut.blocks} if hasattr(p, "split_factor") else {}
            placements[dim] = type(p)(axis, **options)
    return contiguous(Layout(layout.mesh, tuple(placements), torch.Size(shape), ()))  # type: ignore[return-value]


def _is_offloaded(x: Tensor, mesh: Any) -> bool:
    return x.device.type not in (mesh.device_type, "meta")


def owner_of(x: Any) -> tuple[int, ...] | None:
    """The coordinates of the rank that holds all of `x`, if `owned` made it."""
    return owner_in(x.device_mesh, x.placements) if is_sharded(x) else None


def is_owned(x: Any) -> bool:
    return owner_of(x) is not None


def _is_anothers(mesh: Any, placements: Any) -> bool:
    owner = owner_in(mesh, placements)
    return owner is not None and owner != tuple(mesh.get_coordinate())


def _held(x: Any, shard: Tensor) -> Tensor:
    """Of a slot that another rank owns, this one holds no element."""
    is_filler = _is_anothers(x.device_mesh, x.placements) and shard.shape[0] > 0
    return shard[:0] if is_filler else shard


def stored(x: Any) -> Tensor:
    """`local` of a DTensor, with no autograd node in between."""
    return _held(x, settled_shard(x))


def local(x: Any) -> Any:
    """This rank's part of a leaf."""
    if not is_sharded(x):
        return x
    if x.requires_grad and torch.is_grad_enabled() and _is_offloaded(x, x.device_mesh):
        from funcopt._distributed import offloaded

        return _held(x, offloaded.local(x))
    return _held(x, x.to_local())


def assemble(shard: Tensor, layout: Layout | None) -> Tensor:
    """The leaf of which `shard` is this rank's part, on the shard's device. No communication."""
    if layout is None:
        return shard
    if hasattr(shard, "assembled"):  # the tuned path's stand-in
        return shard.assembled(layout)
    if _is_anothers(layout.mesh, layout.placements):
        shard = shard[:0].sum(dtype=shard.dtype).expand(layout.shape)  # a zero that autograd sees
    if _is_offloaded(shard, layout.mesh):
        from funcopt._distributed import offloaded

        # `from_local` leaves a meta tensor where it is, and that describes the leaf at no cost.
        return offloaded.assemble(shard, assemble(torch.empty_like(shard, device="meta"), layout))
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
    return is_sharded(x) and any(p.is_partial() for p in x.placements) and not is_owned(x)


def summed_placements(x: Any) -> tuple[Any, ...]:
    """The placements of `x` once its pending sums are done."""
    from torch.distributed.tensor import Replicate

    return tuple([Replicate() if p.is_partial() else p for p in x.placements])


def summed(x: Any) -> Any:
    """`x` with its pending sums done. Arithmetic on a shard of a pending sum would be wrong."""
    return redistribute(x, summed_placements(x)) if is_partial(x) else x


def memory_of(x: Any) -> int | None:
    """One number for a leaf and all its views, or None if it has no memory."""
    shard = compat.stored_shard(x) if is_sharded(x) else x
    stored = isinstance(shard, Tensor) and compat.has_memory(shard)
    return (shard.untyped_storage().data_ptr() or None) if stored else None


def _moved(x: Any, device: torch.device) -> Any:
    return x if x.device == device else assemble(numerics.moved(local(x), device), layout_of(x))


def _replicated(mesh: Any) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate

    return tuple([Replicate() for _ in range(mesh.ndim)])


def redistribute(x: Any, placements: tuple[Any, ...]) -> Tensor:
    """`x` placed anew. An offloaded shard visits the device if its mesh's groups need that."""
    mesh = x.device_mesh
    if owner_in(mesh, placements) is not None:  # torch would give each rank a share of the sum
        layout = Layout(mesh, tuple(placements), x.shape, ())
        return x if is_owned(x) else scatter(gather(x), contiguous(layout))
    if not _is_offloaded(x, mesh):
        return x.redistribute(mesh, placements)
    if tuple(x.placements) == tuple(placements):
        return x
    # Replicas are only cut up, but their gradients are gathered.
    sends = x.requires_grad or not all([p.is_replicate() for p in x.placements])
    device = meeting_device(x.device, [mesh.get_group(dim) for dim in range(mesh.ndim) if sends])
    return _moved(_moved(x, device).redistribute(mesh, placements), x.device)


def gather(x: Any) -> Any:
    """The whole logical tensor, on every rank."""
    if not is_sharded(x):
        return x
    if is_owned(x):  # a compiled step's own DTensors have only what `local` gave
        x = assemble(local(x), layout_of(x))
    if _is_offloaded(x, x.device_mesh):
        return local(redistribute(x, _replicated(x.device_mesh)))
    return x.full_tensor()


def scatter(whole: Tensor, layout: Layout | None) -> Tensor:
    """Keep this rank's part of a tensor that every rank holds whole. No communication."""
    if layout is None:
        return whole
    if owner_in(layout.mesh, layout.placements) is not None:
        from funcopt._distributed.derivatives import for_shards

        groups = [layout.mesh.get_group(dim) for dim in range(layout.mesh.ndim)]
        part = own_part(for_shards(whole, groups), layout)
        return assemble(part.clone(memory_format=torch.contiguous_format), layout)
    # With no shape and strides, `from_local` takes those of `whole`.
    replicas = Layout(layout.mesh, _replicated(layout.mesh), torch.Size(), ())
    return redistribute(assemble(whole, replicas), layout.placements)


def copied(x: Tensor) -> Tensor:
    """A row-major copy. `clone` would fill an owned slot out with zeros on the other ranks."""
    shard = local(x).clone(memory_format=torch.contiguous_format)
    return assemble(shard, contiguous(layout_of(x)))


def splitting(x: Any) -> list[int]:
    """The mesh dimensions along which ranks hold different parts of `x`."""
    placed = enumerate(x.placements if is_sharded(x) else ())
    return [dim for dim, p in placed if not p.is_replicate() and x.device_mesh.size(dim) > 1]


def part_of(x: Any, layout: Layout | None) -> Tensor:
    """This rank's part under `layout` of a plain tensor, or of a DTensor on any mesh."""
    if not splitting(x):
        return own_part(local(x), layout)
    if layout is not None and x.device_mesh == layout.mesh:
        # An unpickled mesh is equal, but keeps the coordinate of the rank that pickled it.
        x = assemble(local(x), Layout(layout.mesh, tuple(x.placements), x.shape, x.stride()))
        return local(redistribute(x, layout.placements))
    return own_part(gather(x), layout)


def is_foreign(x: Any) -> bool:
    """Whether `x` holds a part that is not this rank's, as after another rank's `torch.save`."""
    if not is_sharded(x):
        return False
    mesh, dist = x.device_mesh, torch.distributed
    split, theirs = splitting(x), mesh.get_coordinate()
    if theirs is None or not split:
        return theirs is None
    if not dist.is_initialized() or mesh.mesh.max() >= dist.get_world_size():
        return True
    ours = (mesh.mesh == dist.get_rank()).nonzero().tolist()
    return not ours or any(ours[0][d] != theirs[d] for d in split)


def element_index(x: Tensor) -> Tensor:
    """Each element's row-major position in the logical tensor, laid out like `x`."""
    if hasattr(x, "positions"):  # a stand-in, in a formula that is being recorded
        return x.positions(x)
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


def offsets(layout: Layout, device: torch.device) -> Tensor:
    """What to add to the positions in this rank's shard to get `positions`, in few entries."""
    varies = max(
        [cut.axis + (cut.blocks > 1) for cut in cuts(layout) if cut.axis is not None] + [0]
    )
    whole = own = torch.zeros((), dtype=torch.int64, device=device)
    for dim, length in enumerate(layout.shape):
        shape = [length if d == dim else 1 for d in range(len(layout.shape))]
        part = own_part(torch.arange(length, device=device).view(shape), layout)
        size = part.shape[dim]
        part = part if dim < varies else part.narrow(dim, 0, min(size, 1))
        whole = whole * length + part
        own = own * size + torch.arange(part.numel(), device=device).view(part.shape)
    return whole - own


def sharded_like_leaf(slot: Tensor, leaf: Any) -> Tensor:
    """A slot that is whole on each rank, sharded along those of its leaf's axes that it keeps."""
    if not splitting(leaf) or splitting(slot):
        return slot
    from torch.distributed.tensor import Replicate, Shard

    # The slot's axis for each of the leaf's. Where sizes repeat any choice is right, as storage.
    axes: dict[int, int] = {}
    for axis, size in enumerate(leaf.shape):
        own = axis if slot.ndim == leaf.ndim else len(axes)
        if own < slot.ndim and slot.shape[own] == size:
            axes[axis] = own
    placements = [
        p if slot.shape == leaf.shape else Shard(axes[p.dim]) if keeps else Replicate()
        for p in leaf.placements
        for keeps in [type(p) is Shard and p.dim in axes]
    ]
    if all(p.is_replicate() for p in placements):
        return gather(slot)
    whole = numerics.moved(gather(slot), leaf.device)
    return scatter(whole, Layout(leaf.device_mesh, tuple(placements), slot.shape, ()))

"""The process groups over which a leaf is split, and the collectives that join their results."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, compat, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt._distributed import overlaps as _overlaps
from funcopt._distributed.backends import sendable

BUCKET_ELEMENTS = 2**23


class _Default(enum.Enum):
    LEFT_OUT = "left out"

    def __repr__(self) -> str:
        return "<left out>"


# The default of a `group` argument. None, said aloud, means this rank alone.
LEFT_OUT: Any = _Default.LEFT_OUT


@compat.constant_result
def job_size() -> int:
    dist = torch.distributed
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def whole_job() -> Any:
    """The group of all ranks, which is another after each `init_process_group`; or None."""
    return torch.distributed.group.WORLD if torch.distributed.is_available() else None


def checked_group(name: str, value: Any) -> Any:
    """A process group, None or `LEFT_OUT`, for a factory to keep."""
    return value if value is LEFT_OUT else checks.process_group(name, value)


def given_group(name: str, value: Any, why: str) -> Any:
    """The group or None. In a job of several ranks, one that is left out is refused, with `why`.

    Call it where the group is used, and not in a factory: a chain may be built before the job's
    ranks have met, and is built again when it is unpickled.
    """
    if value is not LEFT_OUT:
        return checks.process_group(name, value)
    if job_size() > 1:
        raise ValueError(
            f"`{name}` is left out in a job of {job_size()} ranks. {why} Pass the data-parallel "
            f"ranks, such as {name}=torch.distributed.group.WORLD, or {name}=None for this rank "
            "alone."
        )
    return None


def mesh_groups(x: Any, *, replicas: bool = False) -> list[Any]:
    """The groups of the mesh that split `x`; with `replicas`, those that repeat it too."""
    if not _layout.is_sharded(x):
        return []
    return [
        x.device_mesh.get_group(dim)
        for dim, placement in enumerate(x.placements)
        if x.device_mesh.size(dim) > 1 and (replicas or not placement.is_replicate())
    ]


def _is_entry(value: Any) -> bool:
    return (
        value is None
        or checks.is_group(value)
        or (type(value) is tuple and all(checks.is_group(item) for item in value))
    )


def _listed(entry: Any) -> list[Any]:
    return [] if entry is None else list(entry) if type(entry) is tuple else [entry]


def declared_groups(sharded_over: Any, tree: Tree) -> tuple[list[list[Any]], list[Any]]:
    """Read `sharded_over`: each leaf's groups, and those that a rank joins even with no leaf."""
    leaves, spec = pytrees.flatten(tree)
    for index, leaf in enumerate(leaves):
        if _layout.is_sharded(leaf) and leaf.device_mesh.get_coordinate() is None:
            raise ValueError(
                f"{pytrees.leaf_name('tree', spec, index)} is on {leaf.device_mesh}, which lacks "
                "this rank. Give each rank only its own leaves, and name the group that joins "
                "them in `sharded_over`."
            )
    if sharded_over is None:
        return [[] for _ in leaves], []
    given = sharded_over(tree) if callable(sharded_over) else sharded_over
    if _is_entry(given):
        entries, always = [given for _ in leaves], _listed(given)
    else:
        table: list[Any] = []
        numbers = pytrees.broadcast_prefix(_numbered(given, table), tree, "sharded_over")
        entries, always = [table[number] for number in numbers], []
    groups = [_listed(entry) for entry in entries]
    checked = []
    for index, (leaf, named) in enumerate(zip(leaves, groups)):
        case = mesh_groups(leaf, replicas=True), named
        if case in checked:
            continue
        if named and (problem := _overlaps.counted_twice(_overlaps.mesh_of(leaf), *named)):
            raise ValueError(
                f"`sharded_over` for {pytrees.leaf_name('tree', spec, index)} names {problem}, so "
                "it would be counted twice. Name only splits that placements do not record."
            )
        checked.append(case)
    return groups, always


def _numbered(node: Any, table: list[Any]) -> Any:
    """`node` with each entry moved to `table` and its index left in its place."""
    if _is_entry(node):
        table.append(node)
        return len(table) - 1
    below = pytrees.children(node)
    if below is None:
        raise TypeError(
            f"`sharded_over` holds {node!r}. Pass a process group, a tuple of groups, or a tree "
            "of these and None. A mesh's groups come from mesh.get_group(dim)."
        )
    return below[2]([_numbered(child, table) for child in below[1]])


def _reduced(x: Tensor, op: str, group: Any) -> Tensor:
    """Reduce `x`, in place if it can be. `torch.compile` makes this a functional collective."""
    ops, sent = torch.distributed.ReduceOp, sendable(x, [group])
    torch.distributed.all_reduce(sent, op=ops.SUM if op == "sum" else ops.MAX, group=group)
    return numerics.moved(sent, x.device)


class _NoDerivative(torch.autograd.Function):
    """A result that is equal on all ranks may then be used on replicas or on plain shards, and the
    two need different backward passes. So there is none, and not one that is wrong for either."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, op: str, group: Any) -> Tensor:
        return _reduced(x.clone(), op, group)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(
            "A maximum across ranks, or a sum over `sharded_over` or `group`, cannot be "
            "differentiated. Gather the leaves first, as with .full_tensor(), or detach the result."
        )


def _collective(x: Tensor, op: str, group: Any) -> Tensor:
    """`x` must be a new contiguous tensor, since it may be overwritten."""
    if (x.requires_grad and torch.is_grad_enabled()) or compat.under_torch_func():
        return _NoDerivative.apply(x, op, group)
    return _reduced(x, op, group)


def all_reduce(x: Tensor, op: str, group: Any) -> Tensor:
    """The "sum" or "max" over a group, of a small plain tensor. NaN on any rank gives NaN."""
    if op == "sum":
        return _collective(x.clone(memory_format=torch.contiguous_format), op, group)
    nan = x.isnan()  # a MAX reduction may drop NaN, so it travels as a flag
    both = _collective(torch.stack([x.masked_fill(nan, 0), nan.to(x.dtype)]), op, group)
    return both[0].masked_fill(both[1] > 0, torch.nan)


def all_reduce_in_order(x: Tensor, op: str, group: Any, later: int) -> Tensor:
    """`all_reduce`, which all ranks must follow with the same number of `later` collectives.

    Otherwise one rank is handing over a part that the other takes for a whole. That is an error,
    or NaN where it cannot be known without waiting for a device.
    """
    said = torch.full((1,), later, dtype=x.dtype, device=x.device)
    joined = all_reduce(torch.cat([x.reshape(-1), said, -said]), op, group)
    agreed = joined[-2] == (later * group.size() if op == "sum" else -joined[-1])
    if compat.is_readable(agreed) and not agreed:
        raise ValueError(
            "The ranks of a group in `sharded_over` reach it at different points, so its sum would "
            "be wrong. In each tuple of groups, put the pipeline's last."
        )
    return joined[:-2].reshape(x.shape).masked_fill(~agreed, torch.nan)


def all_gather(x: Tensor, group: Any) -> list[Tensor]:
    """Every rank's `x`, a small plain tensor."""
    sent = sendable(x, [group])
    everyone = [torch.empty_like(sent) for _ in range(group.size())]
    torch.distributed.all_gather(everyone, sent, group)
    return [numerics.moved(theirs, x.device) for theirs in everyone]


def gather_objects(value: Any, group: Any) -> list[Any]:
    """Every rank's `value`, or just this one's in a process that is not distributed."""
    if not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(values, value, group)
    return values


def sum_in_buckets(leaves: Sequence[Tensor], group: Any) -> list[Tensor]:
    """Sum each leaf's local shard over a group, in one collective for many small leaves."""
    shards = [_layout.local(leaf) for leaf in leaves]
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for index, shard in enumerate(shards):
        kind = (shard.dtype, shard.device)
        members, size = filling.get(kind, ([], 0))
        if not members or size + shard.numel() > BUCKET_ELEMENTS:
            members, size = [], 0
            buckets.append(members)
        members.append(index)
        filling[kind] = (members, size + shard.numel())
    sums = list(leaves)
    for members in buckets:
        flat = _collective(torch.cat([shards[i].reshape(-1) for i in members]), "sum", group)
        for i, part in zip(members, flat.split([shards[i].numel() for i in members])):
            sums[i] = _layout.assemble(part.view(shards[i].shape), _layout.layout_of(leaves[i]))
    return sums


def only_if(flag: Tensor, fn: Callable[[Any], list[Tensor]], leaves: list[Tensor]) -> list[Tensor]:
    """`fn` of the leaves' shards where a CPU flag holds, else the leaves. For `torch.compile`.

    A compiled `cond` on DTensors runs both sides. This keeps a collective from running in vain.
    """
    shards = [_layout.local(x) for x in leaves]
    kinds: dict[Any, list[int]] = {}
    for index, shard in enumerate(shards):
        kinds.setdefault((shard.dtype, shard.device), []).append(index)
    chosen = list(leaves)
    for members in kinds.values():
        given = tuple([shards[i] for i in members])
        flat = torch.cond(flag, lambda *xs: _as_vector(fn(xs)), lambda *xs: _as_vector(xs), given)
        for i, part in zip(members, flat.split([x.numel() for x in given])):
            chosen[i] = _layout.assemble(part.view(shards[i].shape), _layout.layout_of(leaves[i]))
    return chosen


def _as_vector(shards: Sequence[Tensor]) -> Tensor:
    """One new vector, since the two sides of a `cond` must agree in strides and offsets."""
    return torch.cat([x.reshape(-1) for x in shards])

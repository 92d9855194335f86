"""The ranks over which a leaf is split, and the collectives that join their results.

A group is a `ProcessGroup`, or a `(mesh, dimension)` pair.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt import _trees
from funcopt._sharding import layout as _layout
from funcopt._trees import Tree

BUCKET_ELEMENTS = 2**23


def is_group(value: Any) -> bool:
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)


def check_group(name: str, value: Any) -> Any:
    if value is not None and not is_group(value):
        raise TypeError(
            f"`{name}` is {value!r}. Pass a process group, such as torch.distributed.group.WORLD "
            "or mesh.get_group('dp')."
        )
    return value


def mesh_groups(x: Any, *, replicas: bool = False) -> list[Any]:
    """The mesh dimensions that split `x`; with `replicas`, those that repeat it too."""
    if not _layout.is_sharded(x):
        return []
    return [
        (x.device_mesh, dim)
        for dim, placement in enumerate(x.placements)
        if x.device_mesh.size(dim) > 1 and (replicas or not placement.is_replicate())
    ]


def _is_entry(value: Any) -> bool:
    return (
        value is None
        or is_group(value)
        or (type(value) is tuple and all(is_group(item) for item in value))
    )


def _listed(entry: Any) -> list[Any]:
    return [] if entry is None else list(entry) if type(entry) is tuple else [entry]


def declared_groups(sharded_over: Any, tree: Tree) -> tuple[list[list[Any]], list[Any]]:
    """Read `sharded_over`: each leaf's groups, and those that a rank joins even with no leaf."""
    leaves, spec = _trees.flatten(tree)
    if sharded_over is None:
        return [[] for _ in leaves], []
    given = sharded_over(tree) if callable(sharded_over) else sharded_over
    if _is_entry(given):
        entries, always = [given for _ in leaves], _listed(given)
    else:
        table: list[Any] = []
        numbers = _trees.broadcast_prefix(_numbered(given, table), tree, "sharded_over")
        entries, always = [table[number] for number in numbers], []
    groups = [_listed(entry) for entry in entries]
    if not torch.compiler.is_compiling():
        for index, (leaf, named) in enumerate(zip(leaves, groups)):
            if clash := _overlap(leaf, named):
                raise ValueError(
                    f"`sharded_over` for {_trees.leaf_name('tree', spec, index)} names a group "
                    f"whose ranks {clash} its placements or another group already connect, so it "
                    "would be counted twice. Name only splits that placements do not record."
                )
    return groups, always


def _numbered(node: Any, table: list[Any]) -> Any:
    """`node` with each entry moved to `table` and its index left in its place."""
    if _is_entry(node):
        table.append(node)
        return len(table) - 1
    below = _trees.children(node)
    if below is None:
        raise TypeError(
            f"`sharded_over` holds {node!r}. Pass a process group, a tuple of groups, or a tree "
            "of these and None. A mesh's groups come from mesh.get_group(dim)."
        )
    return below[2]([_numbered(child, table) for child in below[1]])


def _overlap(leaf: Any, groups: Sequence[Any]) -> list[int]:
    """The ranks that one of `groups` shares with the leaf's mesh or with an earlier group."""
    ranks_of = torch.distributed.get_process_group_ranks if groups else None
    connected: set[int] = set()
    if ranks_of and _layout.is_sharded(leaf):
        for group in leaf.device_mesh.get_all_groups():
            connected.update(ranks_of(group))
    for group in groups:
        assert ranks_of is not None
        ranks = set(ranks_of(group))
        if len(ranks & connected) > 1:
            return sorted(ranks & connected)
        connected |= ranks
    return []


def _collective(x: Tensor, op: str, group: Any) -> Tensor:
    from funcopt._compat import distributed

    return distributed.all_reduce(x, op, group)


def all_reduce(x: Tensor, op: str, group: Any) -> Tensor:
    """The "sum" or "max" over a group, of a small plain tensor. NaN on any rank gives NaN."""
    if op == "sum":
        return _collective(x, op, group)
    nan = x.isnan()  # a MAX reduction may drop NaN, so it travels as a flag
    both = _collective(torch.stack([x.masked_fill(nan, 0), nan.to(x.dtype)]), op, group)
    return both[0].masked_fill(both[1] > 0, torch.nan)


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

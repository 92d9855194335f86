"""Averaging over the ranks what a stage reads from its own rank's batch.

The gradients that enter a chain have been averaged. A loss or a further derivative has not, and
replicas that stepped on their own would drift apart. A stage that reads one has a field `group`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout
from funcopt._distributed import overlaps as _overlaps
from funcopt.tree import _leafwise, _norms


def group_of(stage: Any, params: Tree, name: str = "group") -> Any:
    """The stage's group. If it is left out, all ranks, provided that the parameters span them."""
    if stage.group is not _groups.LEFT_OUT:
        return stage.group
    if (size := _groups.job_size()) == 1:
        return None
    leaves = pytrees.leaves(params)
    declared = _groups.declared_groups(getattr(stage, "sharded_over", None), params)[0]
    for leaf, named in zip(leaves, declared):
        spanning = [*_groups.mesh_groups(leaf, replicas=True), *named]
        if math.prod([group.size() for group in spanning]) == size:
            return torch.distributed.group.WORLD
    why = f"{stage!r} reads this rank's own loss or its derivatives, so replicas would drift apart."
    return _groups.given_group(name, stage.group, why)


def mean_loss(stage: Any, loss: Tensor, params: Tree) -> Tensor:
    """The mean of a plain 0-d tensor over the stage's group."""
    if (group := group_of(stage, params)) is None:
        return loss
    return numerics.cast(
        _norms.across(numerics.widen(loss), "sum", group) / group.size(), loss.dtype
    )


def unanimous(stage: Any, flag: Tensor, params: Tree) -> Tensor:
    """Whether a plain 0-d flag holds on every rank of the stage's group."""
    if (group := group_of(stage, params)) is None:
        return flag
    return _norms.across((~flag).to(torch.int32), "sum", group) == 0


def mean_derivatives(stage: Any, column: list[Any], params: Tree, name: str = "group") -> list[Any]:
    """Each leaf's mean over the ranks of the stage's group that hold the same part of it."""
    if (group := group_of(stage, params, name)) is None:
        return column
    declared = _groups.declared_groups(getattr(stage, "sharded_over", None), params)[0]
    over = [[] if x is None else _repeating(x, group, named) for x, named in zip(column, declared)]

    def averaged(column: list[Any]) -> list[Any]:
        found = list(column)
        for ranks in _norms.distinct(over):
            members = [i for i, own in enumerate(over) if ranks in own]
            sums = _groups.sum_in_buckets([numerics.promote(found[i]) for i in members], ranks)
            for i, total in zip(members, sums):
                found[i] = numerics.cast(total / ranks.size(), found[i].dtype)
        return found

    return _leafwise.callback("", averaged, column)


def _repeating(leaf: Any, group: Any, declared: list[Any]) -> list[Any]:
    """The groups along which a leaf is repeated: its mesh's, and `group` if that lies beside it."""
    splitting = _groups.mesh_groups(leaf)
    found = [x for x in _groups.mesh_groups(leaf, replicas=True) if x not in splitting]
    if (_layout.is_sharded(leaf) or declared) and _overlaps.counted_twice(
        _overlaps.mesh_of(leaf), *declared, group
    ):
        return found
    return [*found, group]

"""Reductions over whole logical leaves and trees, however they are spread over ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.numerics import root, squares
from funcopt._base.pytrees import Tree
from funcopt._distributed import derivatives as _derivatives
from funcopt._distributed import flat_shards as _flat_shards
from funcopt._distributed import groups as _groups
from funcopt._distributed import spans as _spans
from funcopt.tree import _leafwise, _masks, _validate
from funcopt.tree._leafwise import Column


def across(x: Tensor, op: str, group: Any) -> Tensor:
    """The "sum" or "max" of a small plain tensor over a group."""
    return _leafwise.communicate(lambda x: _groups.all_reduce(x, op, group), x)


def _across_in_order(x: Tensor, op: str, group: Any, later: int | None) -> Tensor:
    """`later` is None for a group of a mesh."""
    if later is None and op == "sum":
        return _leafwise.communicate(lambda x: _derivatives.sum_of_shards(x, group), x)
    if later is None:
        return across(x, op, group)
    return _leafwise.communicate(
        lambda x: _groups.all_reduce_in_order(x, op, group, later), x, may_raise=True
    )


def distinct(lists: Sequence[Sequence[Any]]) -> list[Any]:
    found: list[Any] = []
    for items in lists:
        for item in items:
            if item not in found:
                found.append(item)
    return found


def _among(members: list[bool], vector: Tensor) -> Tensor:
    return numerics.constants(members, torch.bool, vector.device)


class Spread:
    """How the leaves of one tree are spread over ranks. It reduces over all of them.

    `like` is the parameters, if known. They show the groups of a leaf whose gradient is None on
    this rank, which must still join each collective.
    """

    def __init__(self, tree: Tree, sharded_over: Any = None, like: Tree = None) -> None:
        reference = tree if like is None else like
        self.references, spec = pytrees.flatten(reference)
        self.declared, self.always = _groups.declared_groups(sharded_over, reference)
        if sharded_over is None and (shards := _flat_shards.among(self.references)):
            where = pytrees.leaf_name("tree", spec, shards[0])
            raise _flat_shards.refusal(where, "a norm or sum", _flat_shards.NAME_THE_RANKS)

    def _local(self, fn: Callable[..., Tensor], op: str, columns: Sequence[Column]) -> Tensor:
        totals = _leafwise.local_totals(fn, op, *columns)
        device = numerics.device_of([*self.references, totals])
        return numerics.moved(totals, device, numerics.widest_dtype(device))

    def _route(self, meshes: list[list[Any]]) -> list[tuple[Any, int | None]]:
        """The groups in order of use, each declared one with the number that come after it.

        Groups that split fewer leaves go first. By the time that pipeline stages meet, each has
        merged its own kinds of leaf into one number, so they need not hold the same kinds.
        """
        declared = distinct([self.always, *self.declared])
        uses = [sum([group in groups for groups in self.declared]) for group in declared]
        order = sorted(range(len(declared)), key=lambda i: uses[i])
        route: list[Any] = [(group, None) for group in distinct(meshes) if group not in declared]
        return route + [(declared[i], len(order) - 1 - k) for k, i in enumerate(order)]

    def sum(self, fn: Callable[..., Tensor], *columns: Column) -> Tensor:
        """The sum of per-element terms over the logical tree, a replicated leaf counted once."""
        totals = self._local(fn, "sum", columns)
        meshes = [_groups.mesh_groups(x) for x in self.references]
        splits = [[*mesh, *declared] for mesh, declared in zip(meshes, self.declared)]
        kinds = distinct([splits]) or [list(self.always)]
        if len(kinds) == 1:
            parts = [(kinds[0], totals.sum())]
        else:
            parts = [
                (kind, totals.masked_fill(_among([s != kind for s in splits], totals), 0).sum())
                for kind in kinds
            ]
        for group, later in self._route(meshes):
            parts = _join(parts, group, later)
        return parts[0][1]

    def max(self, fn: Callable[..., Tensor], *columns: Column) -> Tensor:
        """The largest of non-negative terms, on which all connected ranks agree. Keeps NaN."""
        return self._agreed(_leafwise.total(self._local(fn, "max", columns), "max"))

    def _agreed(self, largest: Tensor) -> Tensor:
        meshes = [_groups.mesh_groups(x, replicas=True) for x in self.references]
        for group, later in self._route(meshes):
            largest = _across_in_order(largest, "max", group, later)
        return largest

    def norm(self, column: Column, p: float) -> Tensor:
        """The p-norm of the logical tree, in float64."""
        if p == 2:
            return root(self.sum(squares, column))
        if p == 1:
            return self.sum(torch.abs, column)
        largest = self.max(torch.abs, column)
        if p == math.inf:
            return largest
        # Powers of values scaled into [0, 1] cannot overflow, whatever p is.
        unit = torch.where((largest > 0) & (largest < math.inf), largest, 1).detach()

        def power(x: Tensor) -> Tensor:
            size = numerics.widen(x.abs())
            return root(size / numerics.moved(unit, size.device, size.dtype), 1 / p)

        return root(self.sum(power, column), p) * unit

    def leaf_norms(self, columns: Sequence[Column]) -> list[Tensor]:
        """For each column, a vector of its logical leaves' 2-norms, with no derivative."""
        totals = [self._local(squares, "sum", [x]).detach() for x in columns]
        if route := _spans.spans(self.references):
            join = functools.partial(_spans.summed, route)
            totals = list(_leafwise.communicate(join, torch.stack(totals)).unbind())
        return [x.sqrt() for x in totals]

    def all_finite(self, column: Column, veto: Tensor | None = None) -> Tensor:
        """Whether every element is finite and `veto` is zero, on all connected ranks."""
        # Widened squares cannot overflow, and `fuse` takes their sums once for this and for a clip.
        wide = [x for x in column if x is not None and not _has_headroom(x)]
        total = self._local(_zero_if_finite if wide else squares, "sum", [column]).detach().sum()
        if veto is not None:
            total = total.masked_fill(numerics.scalar_for(veto.reshape(()) != 0, total), math.inf)
        return self._agreed(total) < math.inf


def _has_headroom(x: Tensor) -> bool:
    return numerics.real_dtype(x.dtype) != numerics.widest_dtype(x.device)


def _zero_if_finite(x: Tensor) -> Tensor:
    parts = (x.real, x.imag) if x.is_complex() else (x,)
    flags = [part.abs() < math.inf for part in parts]
    return torch.where(flags[0] & flags[-1], torch.zeros_like(parts[0]), math.inf)


Parts = list[tuple[list[Any], Tensor]]  # totals, each with the groups that still split it


def _join(parts: Parts, group: Any, later: int | None) -> Parts:
    """Sum over `group` the parts that it splits, and merge those left with the same groups."""
    inside = [total for groups, total in parts if group in groups]
    joined = list(_across_in_order(torch.stack(inside), "sum", group, later).unbind())
    merged: Parts = []
    for groups, total in parts:
        total = joined.pop(0) if group in groups else total
        rest = [other for other in groups if other != group]
        same = [
            i
            for i, (others, _) in enumerate(merged)
            if len(others) == len(rest) and all(other in rest for other in others)
        ]
        if same:
            merged[same[0]] = (rest, merged[same[0]][1] + total)
        else:
            merged.append((rest, total))
    return merged


def global_norm(
    tree: Tree,
    *,
    norm_type: float = 2.0,
    sharded_over: Any = None,
    exclude: Any = None,
    like: Tree = None,
    wide: bool = False,
) -> Tensor:
    """The norm of all the elements of a tree, as a plain 0-d tensor that is equal on every rank.

    It is summed in float64, and returned in float32 unless a leaf is float64.

    Args:
        tree: Tensors, DTensors and None.
        norm_type: Any p above 0, or `math.inf`.
        sharded_over: Splits that placements do not record, as of pipeline stages and hand-sharded
            tensors: a process group, a tuple of groups, or a tree (or a function of the tree) that
            gives these for each leaf. In a tuple, the pipeline's group comes last. Other plain
            tensors count as replicated.
        exclude: A mask of the leaves that another rank counts.
        like: The parameters. They show how a leaf is split even on a rank where it is None, and
            masks and functions are applied to them.
        wide: Return float64, or the widest dtype that the device has. The norm of float32 values
            cannot overflow in it.

    >>> fo.global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0]), "c": None})
    tensor(5.)
    """
    p = checks.norm_type(norm_type)
    if like is not None:
        spec = pytrees.flatten(like, "like")[1]
        tree = pytrees.unflatten(spec, pytrees.line_up(spec, tree, "tree", "like"))
    leaves, spec = _validate.gradients(tree, None, "tree")
    tree, counted = pytrees.unflatten(spec, leaves), _leafwise.promoted(leaves)
    if exclude is not None:
        left_out = _masks.picks(exclude, tree if like is None else like, "exclude")
        counted = [None if out else x for x, out in zip(counted, left_out)]
    norm = Spread(tree, sharded_over, like).norm(counted, p)
    return norm if wide else norm.to(numerics.record_dtype(leaves))

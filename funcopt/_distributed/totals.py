"""Sums and maxima along axes of sharded leaves: each rank's part, and all the leaves' joined."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._distributed import derivatives as _derivatives
from funcopt._distributed import groups as _groups
from funcopt._distributed import pieces as _pieces
from funcopt._distributed.layout import Layout

Axes: TypeAlias = tuple[int, ...]


def kept_shape(shape: Sequence[int], axes: Axes) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def local_total(terms: Tensor, op: str, axes: Axes) -> Tensor:
    """The "sum" of terms, or the "max" of their magnitudes, in float64. It keeps the axes."""
    if not axes:
        return numerics.widen(terms)
    if op == "sum" or not terms.numel():
        return numerics.widen(terms).sum(axes, keepdim=True)
    return numerics.widen(terms).abs().amax(axes, keepdim=True)


def joined(
    op: str, group: Any, totals: Sequence[Tensor], sources: Sequence[tuple[Layout, Axes]]
) -> list[Tensor]:
    """Totals along axes of leaves with these layouts, over a group, in one collective."""
    parts = [
        _pieces.padded(x.squeeze(axes), leaf, axes) for x, (leaf, axes) in zip(totals, sources)
    ]
    own = numerics.widen(torch.cat([x.flatten() for x in parts]))
    flat = (
        _derivatives.sum_of_shards(own, group)
        if op == "sum"
        else _groups.all_reduce(own, op, group)
    )
    each = flat.split([x.numel() for x in parts])
    return [x.view(kept_shape(leaf.shape, axes)) for x, (leaf, axes) in zip(each, sources)]

"""Gathering and summing thin matrices, with one collective for all that are due on a group."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._distributed import groups as _groups
from funcopt._distributed.cuts import Cut, Shape, cuts
from funcopt._distributed.layout import Layout


class Hop(NamedTuple):
    """`run(group, parts, settings)` gives each part's result, and this one's has `shape`."""

    name: str
    run: Callable[[Any, Sequence[Tensor], Sequence[Any]], list[Tensor]]
    group: Any
    setting: Any
    shape: Shape


def _shapes(layout: Layout) -> list[Shape]:
    """What this rank holds before each mesh dimension's cut, and after the last."""
    shapes = [tuple(layout.shape)]
    for cut, rank in zip(cuts(layout), layout.mesh.get_coordinate()):
        shapes.append(cut.shape(shapes[-1], rank))
    return shapes


def local_shape(layout: Layout) -> Shape:
    return _shapes(layout)[-1]


def gathering(layout: Layout) -> list[Hop]:
    """From a shard to the whole tensor."""
    return [
        Hop("all_gather", _gathered, layout.mesh.get_group(dim), (cut, whole), whole)
        for dim, (cut, whole) in enumerate(zip(cuts(layout), _shapes(layout)))
        if cut.axis is not None and cut.ranks > 1
    ][::-1]


def summing(layout: Layout, dims: Sequence[int]) -> list[Hop]:
    """From a term of a shard to the shard, over these mesh dimensions."""
    groups = [layout.mesh.get_group(dim) for dim in dims if layout.mesh.size(dim) > 1]
    return [Hop("all_reduce", _summed, group, None, local_shape(layout)) for group in groups]


def _summed(group: Any, parts: Sequence[Tensor], _: Any) -> list[Tensor]:
    flat = _groups.all_reduce(torch.cat([x.flatten() for x in parts]), "sum", group)
    each = flat.split([x.numel() for x in parts])
    return [x.view(part.shape).clone() for x, part in zip(each, parts)]


def _gathered(
    group: Any, parts: Sequence[Tensor], settings: Sequence[tuple[Cut, Shape]]
) -> list[Tensor]:
    shapes = [[cut.shape(whole, rank) for cut, whole in settings] for rank in range(group.size())]
    sizes = [list(map(math.prod, theirs)) for theirs in shapes]
    padding = parts[0].new_zeros(max(map(sum, sizes)) - sum(x.numel() for x in parts))
    everyone = _groups.all_gather(torch.cat([*[x.flatten() for x in parts], padding]), group)
    by_rank = [
        [x.view(shape) for x, shape in zip(flat[: sum(own)].split(own), theirs)]
        for flat, own, theirs in zip(everyone, sizes, shapes)
    ]
    return [cut.join(pieces, whole) for (cut, whole), pieces in zip(settings, zip(*by_rank))]

"""How a transpose, a reshape or a product with a thin matrix runs on a leaf's local shards.

The eager step and the engine both follow these plans. A plan depends only on logical shapes and
placements, so all ranks find the same one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._core import samples
from funcopt._distributed.cuts import cuts
from funcopt._distributed.hops import Hop, local_shape, summing
from funcopt._distributed.layout import Layout, with_axes

aten = torch.ops.aten

_THIN = 4  # a thin matrix has at most this part of its leaf's elements
_MADE_LIKE = aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full
# The axes of each operand, and then those of the result.
_PRODUCTS = {
    aten.mv.default: ("ik", "k", "i"),
    aten.mm.default: ("ik", "kj", "ij"),
    aten.bmm.default: ("bik", "bkj", "bij"),
    aten.addmm.default: ("ij", "ik", "kj", "ij"),
    aten.baddbmm.default: ("bij", "bik", "bkj", "bij"),
}


class Plan(NamedTuple):
    """Call the operation on the parts `operands` of its tensors and on `rest`, and take the `hops`.

    That gives a shard with the layout `result`; or if that is None, a plain tensor of `shape`.
    """

    operands: Sequence[Layout]
    rest: Sequence[Any]
    shape: Sequence[int]
    result: Layout | None
    hops: Sequence[Hop] = ()


def is_thin(shape: Sequence[int], leaf: torch.Size) -> bool:
    """Whether a tensor is small enough, beside its leaf, for every rank to have it whole."""
    size = math.prod(shape)
    return _THIN * size <= leaf.numel() or size <= max(leaf, default=1) < leaf.numel()


def is_vector(shape: Sequence[int]) -> bool:
    return sum([size > 1 for size in shape]) <= 1


def is_alike(one: Layout, other: Layout) -> bool:
    return one is other or one[:3] == other[:3]


def plan(op: Any, args: Sequence[Any], layouts: Sequence[Any], leaf: torch.Size) -> Plan | None:
    """For tensors with these `layouts`, of which some may be None. None if it needs them whole."""
    given = [x for x in layouts if x]
    if not leaf.numel() or any([p.is_partial() for x in given for p in x.placements]):
        return None
    if op in _PRODUCTS:
        return _product(op, args, layouts, leaf)
    if op.overloadpacket in _MADE_LIKE:
        return Plan(given, args[1:], args[1], None)
    if len(layouts) > 1 or (is_vector(given[0].shape) and is_thin(given[0].shape, leaf)):
        return None  # such a vector travels with the reductions
    if op is aten.reshape.default:
        result = _reshaped(given[0], args[1])
        return result and Plan(given, [list(local_shape(result))], result.shape, result)
    if (order := _order(op, args)) is None:
        return None
    shape = [given[0].shape[axis] for axis in order]
    result = with_axes(given[0], shape, {axis: new for new, axis in enumerate(order)})
    return Plan(given, args[1:], shape, result)


def _order(op: Any, args: Sequence[Any]) -> list[int] | None:
    order = list(range(args[0].ndim))
    if op is aten.permute.default:
        return [order[axis] for axis in args[1]]
    if op not in (aten.t.default, aten.transpose.int):
        return None
    a, b = args[1:] or (0, -1)
    order[a], order[b] = order[b], order[a]
    return order


def _reshaped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """A split axis goes to one that starts at the same place, if that splits the same elements."""
    axes: dict[int, int] = {}
    for axis in {cut.axis % len(layout.shape) for cut in cuts(layout) if cut.axis is not None}:
        old, before = layout.shape[axis], math.prod(layout.shape[:axis])
        fitting = [
            new
            for new, size in enumerate(shape)
            if math.prod(shape[:new]) == before
            and (size == old or _splits_evenly(layout, axis, math.gcd(size, old)))
        ]
        if not fitting or fitting[0] in axes.values():
            return None
        axes[axis] = fitting[0]
    return with_axes(layout, shape, axes)


def _splits_evenly(layout: Layout, axis: int, size: int) -> bool:
    for cut in cuts(layout):
        if cut.axis is not None and cut.axis % len(layout.shape) == axis:
            if size % (cut.ranks * cut.blocks):
                return False
            size //= cut.ranks
    return True


def _follow(lead: Layout, labels: str, shape: Sequence[int], own: str) -> Layout:
    """The layout of a tensor with the axes `own`, split along those that it shares with `lead`."""
    return with_axes(lead, shape, {k: own.index(x) for k, x in enumerate(labels) if x in own})


def _sizes(op: Any, args: Sequence[Tensor]) -> dict[str, int] | None:
    """Those of a product's axes; None if torch would broadcast or refuse."""
    sizes: dict[str, int] = {}
    for x, labels in zip(args, _PRODUCTS[op]):
        known = [sizes.setdefault(label, size) for label, size in zip(labels, x.shape)]
        if len(labels) != x.ndim or known != list(x.shape) or x.dtype != args[0].dtype:
            return None
    return sizes


def _product(op: Any, args: Any, layouts: Sequence[Any], leaf: torch.Size) -> Plan | None:
    *labels, last = _PRODUCTS[op]
    if (sizes := _sizes(op, args)) is None or not any([is_thin(x.shape, leaf) for x in args[-2:]]):
        return None
    shape = [sizes[label] for label in last]
    k = max([k for k, x in enumerate(layouts) if x], key=lambda k: args[k].numel())
    lead, stays_thin = layouts[k], is_thin(shape, leaf)
    if is_thin(lead.shape, leaf) and not stays_thin:
        return None  # its layout shows only where it is used, which is what `backwards` is for
    result = _follow(lead, labels[k], shape, last)
    summed = [dim for dim, p in enumerate(result.placements) if p.is_replicate()]
    summed = [dim for dim in summed if not lead.placements[dim].is_replicate()]
    adds_well = len(args) == 2 and args[0].dtype in (torch.float32, torch.float64)
    if summed and not (stays_thin and adds_well):
        return None
    operands = [_follow(lead, labels[k], x.shape, own) for x, own in zip(args, labels)]
    is_plain = stays_thin and all([p.is_replicate() for p in result.placements])
    return Plan(operands, (), shape, None if is_plain else result, summing(result, summed))


def can_wait(op: Any, args: Sequence[Any], leaf: torch.Size) -> bool:
    """Whether it is a large product of thin matrices, of which a rank may need only its part."""
    if op not in _PRODUCTS or (sizes := _sizes(op, args)) is None:
        return False
    shape = [sizes[label] for label in _PRODUCTS[op][-1]]
    return all([is_thin(x.shape, leaf) for x in args[-2:]]) and not is_thin(shape, leaf)


def backwards(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Layout) -> list[Layout]:
    """The layouts of the tensors from which a product or a per-element operation gives `result`."""
    if op not in _PRODUCTS:
        return [result] * len(samples.tensors_of(args, kwargs))
    *labels, last = _PRODUCTS[op]
    return [_follow(result, last, x.shape, own) for x, own in zip(args, labels)]

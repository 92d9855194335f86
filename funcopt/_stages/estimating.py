"""What the stages share that estimate one rate from sums over the whole tree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import numerics, pytrees
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._stages.common import each
from funcopt._stages.decay import add_decayed_weights
from funcopt.tree import _validate


def slots_for(updates: Updates, state: Any, name: str) -> Tree:
    """A per-leaf field of the state, checked, and with None for leaves that cannot be trained.

    It includes the leaves that have no gradient at this step.
    """
    grads, spec = pytrees.flatten(updates)
    column = _validate.slots(state, name, grads, spec)
    return pytrees.unflatten(spec, [x if isinstance(x, Tensor) else None for x in column])


def filled(new: Tree, old: Tree) -> Tree:
    """`new`, with the leaf of `old` wherever it has None."""
    leaves, spec = pytrees.flatten(new)
    return pytrees.unflatten(spec, pytrees.overlay(leaves, pytrees.line_up(spec, old, "state")))


def visible(
    first: Tensor, params: Params, sharded_over: Any, *, steps: int = 1, whole: bool = False
) -> Tensor:
    """`first`, raised until so many steps of it change the last place of a typical 16-bit weight.

    A rate that grows with the distance moved cannot start from much less. The typical last place is
    a geometric mean over the weights that are trained. With `whole`, it is for a norm over all.
    """
    leaves, spec = pytrees.flatten(params)
    marked = any([isinstance(p, Tensor) and p.requires_grad for p in leaves])
    trained = [
        p.detach() if numerics.is_inexact(p) and (p.requires_grad or not marked) else None
        for p in leaves
    ]
    if not any([numerics.is_narrow(p) for p in trained]):
        return first

    def place(p: Tensor) -> Tensor:
        return numerics.promote(p).abs().nan_to_num(0, 0) * torch.finfo(p.dtype).eps

    def total(term: Callable[[Tensor], Tensor]) -> Tensor:
        terms = pytrees.unflatten(spec, each(term, trained))
        return tree.sum(terms, sharded_over=sharded_over, like=params, wide=True)

    logs = total(lambda p: place(p).where(place(p) > 0, 1.0).log())
    count = total(lambda p: place(p).sign())
    size = total(lambda p: torch.ones_like(place(p))) if whole else torch.ones_like(count)
    least = (logs / count.clamp_min(1)).exp() * count.clamp_max(1) * size.sqrt() / steps
    return torch.maximum(first, numerics.moved(least, first.device, first.dtype))


def downhill(
    steps: Updates, params: Params, rate: Scalar, weight_decay: Scalar, mask: Any = None
) -> Updates:
    """-(steps + rate·weight_decay·p), for steps that have their rate in them already."""
    if isinstance(weight_decay, Tensor) or weight_decay != 0:
        steps, _ = add_decayed_weights(rate * weight_decay, mask).update(steps, None, params)
    return tree.scale(-1.0, steps)

"""Where a sum of gradients came from, so that no noise is added to one that it cannot hide.

The tensor carries the most that one example can have added to it. One that has been through any
other operation says nothing, and is taken on trust.
"""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcopt._base import compat, pytrees
from funcopt._base.pytrees import Spec, Tree

_watched = WeakIdKeyDictionary()


def note(total: Tensor, bound: Any) -> None:
    if (known := _number(bound)) is not None:
        # As text, since torch.compile would make a symbol of a float that changes.
        total._funcopt_bound = repr(known)  # type: ignore[attr-defined]


def watch(params: Iterable[Any]) -> None:
    """From now on, note each `.grad` of these that `backward()` adds to."""
    if compat.is_compiling() or compat.under_torch_func():
        return
    for p in params:
        if isinstance(p, Tensor) and p.requires_grad and p.is_leaf and p not in _watched:
            _watched[p] = True
            p.register_post_accumulate_grad_hook(_note_backward)


def _note_backward(p: Tensor) -> None:
    if p.grad is not None:  # An earlier hook may have freed it.
        note(p.grad, math.inf)


def _number(bound: Any) -> float | None:
    """None for a tensor whose value would take a wait."""
    if not isinstance(bound, Tensor):
        return None if bound is None else float(bound)
    return float(bound.detach()) if compat.is_readable(bound) else None


def check(tx: Any, params: Tree, leaves: list[Any], spec: Spec, state: Tree) -> None:
    """Refuse a gradient that reaches a stage with `needs_sum`, and may exceed its `max_norm`."""
    if compat.is_compiling() and not tx.properties.needs_sum:
        return  # with no guard on any leaf
    bounds = [float(getattr(x, "_funcopt_bound", 0)) for x in leaves]
    if not (any(bounds) and tx.properties.needs_sum):
        return
    from funcopt._core.wrapper import rebuilt, visits  # whose stages call this

    if not compat.is_compiling():  # A wrapper may build its stages from values that change.
        tx = rebuilt(tx, lambda x: x._as_built(state) if hasattr(x, "_as_built") else x)
    noises = [x for x in tx._walk() if not x._children() and x.properties.needs_sum]
    if not any([_exceeds(max(bounds), noise) for noise in noises]):
        return
    paths = pytrees.key_paths(grads := pytrees.unflatten(spec, leaves))
    for visit in visits(tx, grads if params is None else params):
        for index, (path, bound) in enumerate(zip(paths, bounds)):
            reaches = visit.properties.needs_sum and (visit.leaves is None or path in visit.leaves)
            if reaches and _exceeds(bound, visit.stage):
                raise _unclipped(pytrees.leaf_name("grads", spec, index), bound, visit.stage)


def _exceeds(bound: float, noise: Any) -> bool:
    allowed = _number(getattr(noise, "max_norm", None))
    return bound == math.inf or (allowed is not None and bound > allowed * (1 + 1e-6))


def _unclipped(where: str, bound: float, noise: Any) -> ValueError:
    if bound == math.inf:
        return ValueError(
            f"{where} comes from backward(), which clips no example's gradient, so {noise!r} would "
            "protect nothing. Take the sum from privacy.clipped_grad, and assign it, as in "
            "p.grad = grads[name]."
        )
    return ValueError(
        f"{where} was clipped to max_norm={bound:g}, which is more than {noise!r} allows for. "
        "Give clipped_grad and add_noise the same `max_norm`."
    )

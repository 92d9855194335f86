"""Where a sum of gradients came from, so that no noise is added to one that it cannot hide.

The tensor carries the most that one example can have added to it. One that has been through any
other operation says nothing, and is taken on trust.
"""

import math
from collections.abc import Iterable
from itertools import repeat
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcopt._base import compat, pytrees
from funcopt._base.descriptions import Field, field_of
from funcopt._base.pytrees import Spec, Tree

_watched = WeakIdKeyDictionary()
_admitted = WeakIdKeyDictionary()  # by chain, a bound that suits it at every step


class Draws(Field):
    """It counts the draws of a privacy noise."""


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


def has_noise(tx: Any) -> bool:
    return any([stated.needs_sum for stated in tx._stated()])


def shows_noise(state: Tree) -> bool:
    """Whether a noise keeps its state in this one, whatever the stages say."""
    return any([_is_noise(type(x)) for x in pytrees.named_tuples(state)])


@compat.constant_result
def _is_noise(cls: Any) -> bool:
    return any(isinstance(field_of(cls, name), Draws) for name in cls._fields)


def check(tx: Any, params: Tree, leaves: list[Any], spec: Spec, state: Tree) -> None:
    """Refuse a gradient that reaches a stage with `needs_sum`, and may exceed its `max_norm`."""
    is_compiling = compat.is_compiling()
    if is_compiling and not has_noise(tx):
        return  # with no guard on any leaf
    bounds = [getattr(x, "_funcopt_bound", "0") for x in leaves]
    largest = max([0.0] + [float(x) for x in set(bounds)])
    if not largest or (not is_compiling and largest <= _admitted.get(tx, 0)):
        return
    from funcopt._core.wrapper import rebuilt, visits  # whose stages call this

    def as_built(stage: Any) -> Any:
        """A wrapper may build its noise from values that change, which are then tensors."""
        return stage._as_built(state) if hasattr(stage, "_as_built") and has_noise(stage) else stage

    built = tx if is_compiling else rebuilt(tx, as_built)
    noises = [x for x in built._walk() if not x._children() and x.properties.needs_sum]
    if not any([_exceeds(largest, noise) for noise in noises]):
        varies = any([isinstance(getattr(x, "max_norm", 0), Tensor) for x in noises])
        if not (varies or is_compiling):
            _admitted[tx] = largest
        return
    paths = pytrees.key_paths(grads := pytrees.unflatten(spec, leaves))
    for visit in visits(built, grads if params is None else params):
        for index, (path, bound) in enumerate(zip(paths, map(float, bounds))):
            reaches = visit.properties.needs_sum and (visit.leaves is None or path in visit.leaves)
            if reaches and _exceeds(bound, visit.stage):
                raise _unclipped(pytrees.leaf_name("grads", spec, index), bound, visit.stage)


def check_tree(tx: Any, params: Tree, grads: Tree, state: Tree) -> None:
    """`check`, but a steady step on a flat dict only reads each leaf's note."""
    if type(grads) is dict:
        notes = set(map(getattr, grads.values(), repeat("_funcopt_bound"), repeat("inf")))
        if len(notes) == 1 and float(notes.pop()) <= _admitted.get(tx, 0) < math.inf:
            return
    check(tx, params, *pytrees.flatten(grads, "grads"), state)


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

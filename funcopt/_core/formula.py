"""Calling a rule's `update_leaf` on one leaf's row of tensors, and checking what it returns."""

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.descriptions import is_unbiased
from funcopt._core import narrow, own_counts
from funcopt._core.keywords import WithKeywords
from funcopt._core.whole_numbers import WholeNumbers

# For each slot, the length of its list or None; or just None if no slot is a list.
Form: TypeAlias = tuple[int | None, ...] | None


def apply(
    rule: Any, shared: Any, form: Form, grad: Tensor, param: Any, *slots: Tensor
) -> list[Tensor]:
    form, update_leaf = without(shared, form), rule.update_leaf
    if isinstance(shared, WithKeywords):
        shared, update_leaf = shared.shared, functools.partial(update_leaf, **shared.keywords)
    shared, phase = shared if isinstance(shared, narrow.Phased) else (shared, None)
    if isinstance(shared, own_counts.Apart):
        shared, slots = shared.filled(slots, grad), slots[: len(slots) - shared.width]
    weight = None if param is None else numerics.promote(param)
    given = [_for(slot, grad) for slot in slots]
    arguments: Any = grad, weight, shared, *nested(form, given)
    whole = None if all([numerics.is_inexact(slot) for slot in slots]) else WholeNumbers()
    try:
        if whole is None:
            results = compat.without_autocast(update_leaf, *arguments)
        else:
            with whole:
                results = compat.without_autocast(update_leaf, *arguments)
    except (TypeError, AttributeError) as error:
        kind = "a tensor" if rule.needs_params else "None unless `needs_params = True`"
        error.add_note(
            f"{type(rule).__name__}.update_leaf gets grad, param ({kind}), shared, and then "
            f"the slots of its `State`: {rule._slot_names()}."
        )
        raise
    results = (results,) if isinstance(results, Tensor) else results
    if not isinstance(results, (tuple, list)) or len(results) != len(arguments) - 2:
        count = f"{len(results)} values" if isinstance(results, (tuple, list)) else results
        raise ValueError(
            f"{type(rule).__name__}.update_leaf returned {count}. It must return the update "
            f"and then the slots {rule._slot_names()}."
        )
    for x in flat(results):
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{type(rule).__name__}.update_leaf returned a {type(x).__name__}, in "
                f"{_place_of(type(rule).update_leaf)}. The update and each slot are tensors."
            )
    kept = [_stored(rule, results[0], grad.dtype, 0)]
    if form is not None and form_of(results[1:]) != form:
        raise ValueError(
            f"{type(rule).__name__}.update_leaf changed the length of a list slot, in "
            f"{_place_of(type(rule).update_leaf)}. Give it its final length in `init_slot`."
        )
    places = [
        k + 1
        for k, n in enumerate(form or [None] * len(slots))
        for _ in range(1 if n is None else n)
    ]
    for place, new, old, promoted in zip(places, flat(results[1:]), slots, given):
        if new is promoted:
            kept.append(old.clone() if old is kept[0] else old)
            continue
        if rule.elementwise is None and new.shape != old.shape:
            raise ValueError(
                f"{type(rule).__name__}.update_leaf changed the slot "
                f"`{rule._slot_names()[place - 1]}` from the shape {tuple(old.shape)} to "
                f"{tuple(new.shape)}, in {_place_of(type(rule).update_leaf)}. Keep its shape, "
                "as with keepdim=True, or give it this one in `init_slot`."
            )
        if numerics.is_narrow(old) and new.is_floating_point():
            name = rule._slot_names()[place - 1]
            if phase is not None and narrow.is_slow(rule.slot_decay(name)):
                new = narrow.neighbour(new, old.dtype, phase)
            if old.dtype == torch.float16:
                unbiased = is_unbiased(rule.State, name)
                new = narrow.within_float16(new, old, unbiased, flat(results[1:]))
        exact = whole is not None and whole.has(new) and not new.is_complex()
        new = new.to(old.dtype) if exact else _stored(rule, new, old.dtype, place)
        for other in (grad, param, *kept):
            if new is other:  # a state never shares memory with what goes in or comes out
                new = new.clone()
        kept.append(new)
    return kept


def _stored(rule: Any, result: Tensor, dtype: torch.dtype, place: int) -> Tensor:
    """One of `update_leaf`'s results in its dtype, which may only round it."""
    if result.dtype == dtype:
        return result
    if not numerics.loses_kind(result.dtype, dtype):
        return result.to(dtype)
    lost = "imaginary part" if result.is_complex() else "fraction"
    where, remedy = "the update", "Return its real part."
    if place:
        where = f"the slot `{rule._slot_names()[place - 1]}`"
        remedy = (
            "Give the slot a dtype that holds it (`slot_dtype`, `init_slot`, or an argument "
            f"such as `mu_dtype`), or convert the result with .to({dtype})."
        )
    raise TypeError(
        f"{type(rule).__name__}.update_leaf returned {result.dtype} for {where}, which is "
        f"{dtype} and would drop the {lost}. {remedy}"
    )


def form_of(slots: Sequence[Any]) -> Form:
    form = tuple([len(x) if isinstance(x, list) else None for x in slots])
    return form if any([n is not None for n in form]) else None


def without(shared: Any, form: Form) -> Form:
    """The form of the slots alone, where a leaf's own scalars follow them in its row."""
    shared = shared[0] if isinstance(shared, WithKeywords) else shared
    shared = shared[0] if isinstance(shared, narrow.Phased) else shared
    if form is None or not isinstance(shared, own_counts.Apart):
        return form
    return form[: len(form) - shared.width]


def flat(slots: Sequence[Any]) -> list[Tensor]:
    return [x for slot in slots for x in (slot if isinstance(slot, list) else [slot])]


def nested(form: Form, tensors: Sequence[Tensor]) -> Sequence[Any]:
    if form is None:
        return tensors
    rest = iter(tensors)
    return [next(rest) if n is None else [next(rest) for _ in range(n)] for n in form]


def _place_of(function: Any) -> str:
    code = inspect.unwrap(function).__code__
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"


def _for(slot: Tensor, grad: Tensor) -> Tensor:
    """A stored slot in the precision of the arithmetic."""
    if slot.dtype == grad.dtype or not numerics.is_inexact(slot):
        return slot
    return slot.to(grad.dtype if slot.is_complex() else numerics.real_dtype(grad.dtype))


def scalars_for(shared: Any, leaf: Tensor, on_cpu: bool) -> Any:
    """With `on_cpu`, flags and counts stay there, for `cond`."""
    scalars, spec = pytrees.flatten(shared)
    stays = [on_cpu and not numerics.is_inexact(x) for x in scalars]
    moved = [x if stay else numerics.scalar_for(x, leaf) for x, stay in zip(scalars, stays)]
    return pytrees.unflatten(spec, moved)

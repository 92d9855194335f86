"""What the stages that hold gradients back share: the sums, and the step that closes a window."""

from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Spec, Tree
from funcopt._core import GradientTransformation, Properties, cond, reports, skipping
from funcopt._core.protocol import Context
from funcopt._stages.common import each, slot_tree
from funcopt.tree import _leafwise

# A window passes on several steps' gradients at once, so an example may be in it several times.
HOLDS_BACK = Properties(keeps_bound=False, keeps_updates=False, accumulates=True)
ADDS_UP = Properties(keeps_bound=True, keeps_updates=False, linear=True, accumulates=True)
RELEASES = Properties(keeps_bound=False, keeps_updates=True, reads=(), accumulates=True)


def zero_sums(params: Tree, dtype: torch.dtype | None = None) -> Tree:
    """Zeros like the parameters, in `dtype`, or else in theirs but at least float32."""

    def zeros(p: Tensor) -> Tensor:
        if dtype is None or p.is_complex():
            return torch.zeros_like(p, dtype=numerics.working_dtype(p.dtype))
        return torch.zeros_like(p, dtype=dtype)

    return slot_tree(zeros, params)


def tensors_of(sums: list[Any]) -> list[Any]:
    """The column with None for the leaves that keep no sum."""
    return [x if isinstance(x, Tensor) else None for x in sums]


def with_sums(column: list[Any], sums: list[Any]) -> list[Any]:
    """A column's entries for the leaves that keep a sum."""
    return [entry for entry, x in zip(column, sums) if isinstance(x, Tensor)]


def add_to_sums(sums: list[Any], grads: list[Any], weight: Any, keep: Tensor | None) -> list[Any]:
    """sum + weight·grad for each leaf with a gradient; just the sum, NaN or not, unless `keep`."""

    def add(grad: Tensor, total: Tensor) -> Tensor:
        new = total + grad if weight is None else numerics.add_scaled(total, weight, grad)
        new = numerics.cast(new, total.dtype)
        return new if keep is None else torch.where(numerics.scalar_for(keep, new), new, total)

    return pytrees.overlay(each(add, grads, sums), sums)


def emptied(sums: list[Any]) -> list[Any]:
    return pytrees.overlay(each(torch.zeros_like, tensors_of(sums)), sums)


def absent_leaves(grads: list[Any], sums: list[Any]) -> list[bool]:
    """The leaves that may have had no gradient all along: those with none in this micro-step."""
    return [grad is None and isinstance(x, Tensor) for grad, x in zip(grads, sums)]


def step_on_window(
    inner: GradientTransformation,
    totals: list[Any],
    spec: Spec,
    absent: list[bool],
    seen: Any,
    state: Tree,
    params: Tree,
    ctx: Context,
) -> tuple[Tree, Tree, Any]:
    """Run `inner` on a window's gradients, and undo it for the absent leaves never seen.

    `seen` has a flag for each tensor in `totals`, and is needed only if a leaf is absent. The
    third result is `inner`'s outcome, for `report`.
    """
    window = pytrees.unflatten(spec, totals)
    if not any(absent) or inner.properties.fills_none:
        return ctx.relay(inner, window, state, params)
    asked = numerics.constants(with_sums(absent, totals), torch.bool, seen.device)
    if _leafwise.decide(any_seen := (seen & asked).any()) is False:  # nothing is to be undone
        present = [None if is_absent else x for x, is_absent in zip(totals, absent)]
        return ctx.relay(inner, pytrees.unflatten(spec, present), state, params)
    by_index = dict(zip(with_sums(list(range(len(totals))), totals), seen.unbind()))
    flags = [by_index[i] if is_absent else None for i, is_absent in enumerate(absent)]
    rows = zip(pytrees.key_paths(window), flags)  # so that no norm counts an unseen leaf's decay
    own = {path: flag for path, flag in rows if flag is not None}
    ctx = ctx.with_present({**(ctx.present or {}), **own})
    updates, new_state, outcome = ctx.relay(inner, window, state, params)
    undone = skipping.select_per_leaf(window, flags, new_state, state)
    new_state = reports.with_followers_of(new_state, undone)
    given = zip(pytrees.line_up(spec, updates, "updates"), absent)
    left_out = pytrees.unflatten(spec, [None if is_absent else u for u, is_absent in given])
    masked = skipping.mask_updates(flags, updates)  # not in a branch, which takes no two views
    return cond(any_seen, lambda: masked, lambda: left_out), new_state, outcome


def report(ctx: Context, window: GradientTransformation, closes: Tensor, outcome: Any) -> None:
    """Say whether the window closed, and whether its inner stage then stepped."""
    if ctx.log is not None:
        inside = ctx.relayed(window, outcome)
        ctx.report(reports.Report(closes, reports.stepped(inside), None, inside.reads_flags))


def refuse_averaging(inner: GradientTransformation, remedy: str) -> None:
    if inner.properties.needs_sum:
        raise ValueError(
            "privacy.add_noise needs the plain sum of the clipped gradients: averaging or "
            f"weighting them first would break its guarantee. Pass {remedy}."
        )

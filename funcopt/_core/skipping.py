"""Skipping a step, or some of its leaves, by flags that stay on their device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.descriptions import never_rewound
from funcopt._base.pytrees import Tree
from funcopt._core import own_counts
from funcopt.tree import _leafwise, _norms
from funcopt.tree._cond import select_leaves, with_leaves


def select(flag: Tensor, new: Tree, old: Tree) -> Tree:
    leaves, spec = pytrees.flatten(new)
    others = pytrees.line_up(spec, old, "the state before the step", "the state after it")
    return pytrees.unflatten(spec, select_leaves([flag] * len(leaves), leaves, others))


def mask_updates(flags: Any, updates: Tree) -> Tree:
    """`updates` where the flag holds, else updates that change nothing. Takes a flag a leaf too."""
    leaves, spec = pytrees.flatten(updates)
    flags = [flags] * len(leaves) if isinstance(flags, Tensor) else flags
    flagged = [
        None if flag is None or _leafwise.is_no_update(u) else u for u, flag in zip(leaves, flags)
    ]
    masked = _leafwise.map_elements(
        lambda u, flag: torch.where(flag, u, -0.0),
        flagged,
        with_leaves(flags, flagged),
    )
    return pytrees.unflatten(spec, pytrees.overlay(masked, leaves))


def rewind(keep: Tensor, new: Tree, old: Tree) -> Tree:
    """The new state if `keep` holds, else the old, but for fields that never rewind."""
    return select(keep, new, _advanced(new, old))


def _advanced(new: Any, old: Any) -> Any:
    """`old`, with the fields that are described as never rewinding taken from `new`."""
    forward = never_rewound(type(old)) if pytrees.is_named_tuple(old) else ()
    return pytrees.map_fields(
        lambda key, was, now: now if key in forward else _advanced(now, was), old, new
    )


def select_per_leaf(template: Tree, flags: Sequence[Any], new: Tree, old: Tree) -> Tree:
    """Choose each leaf's part of a state by that leaf's flag. Shared fields come from `new`."""
    if pytrees.is_masked(new):
        return new
    if (own := own_counts.beside(old)) is not None:
        own.limit(template, flags)
    if pytrees.mirrors(template, new) and _states_in(new) <= _states_in(template):
        by_leaf = pytrees.unflatten(pytrees.flatten(template)[1], flags)
        return _select_mirrored(by_leaf, new, old)
    return pytrees.map_fields(lambda _, n, o: select_per_leaf(template, flags, n, o), new, old)


def _states_in(tree: Any) -> int:
    """The named tuples in a tree. They tell the state of a chain from a list of leaves as long."""
    nodes = pytrees.named_tuples(tree)
    return len([node for node in nodes if not pytrees.is_masked(node)])


def _select_mirrored(flags: Tree, new: Tree, old: Tree) -> Tree:
    leaves, spec = pytrees.flatten(new)
    each = pytrees.broadcast_prefix(flags, new, "flags")
    return pytrees.unflatten(spec, select_leaves(each, leaves, pytrees.line_up(spec, old, "state")))


def found_inf_of(extra: dict[str, Any]) -> Tensor | None:
    found_inf = extra.get("found_inf")
    if found_inf is not None and not (isinstance(found_inf, Tensor) and found_inf.numel() == 1):
        raise TypeError("`found_inf` must be a tensor of one element, non-zero to skip the step.")
    return found_inf


def all_finite(
    updates: Tree, params: Tree, sharded_over: Any, extra: dict[str, Any], device: torch.device
) -> Tensor:
    """Whether every gradient is finite and no `found_inf=` says otherwise, on every rank."""
    spread = _norms.Spread(updates, sharded_over, params)
    veto = found_inf_of(extra)
    if veto is not None and veto.device != device:
        veto = numerics.moved(veto != 0, device)
    return numerics.moved(spread.all_finite(pytrees.leaves(updates), veto), device)

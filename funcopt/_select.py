"""Choosing between two results by a flag that stays on its device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt import _leafwise, _numerics, _trees
from funcopt._descriptions import never_rewound
from funcopt._sharding import layout as _layout
from funcopt._trees import Tree


def where(new: Tensor, old: Tensor, flag: Tensor) -> Tensor:
    return torch.where(_numerics.beside(flag, new), new, old)


def _chosen(new: Tensor, old: Tensor, flag: Tensor) -> Tensor:
    return torch.where(flag, new, old)


def _with_leaves(flags: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    """Each flag on its leaf's device. One that neighbours share is moved once."""
    found: list[Any] = []
    source: Any = None
    copy: Any = None
    for flag, x in zip(flags, leaves):
        if x is not None and flag.device != x.device:
            if flag is not source or copy.device != x.device:
                source, copy = flag, _numerics.moved(flag, x.device)
            flag = copy
        found.append(flag)
    return found


def select_leaves(flags: Sequence[Any], new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """Each leaf of `new` where its flag holds or is None, and of `old` where it does not."""
    differing = []
    for flag, n, o in zip(flags, new, old):
        choose = flag is not None and n is not o
        if choose and not (isinstance(n, Tensor) and isinstance(o, Tensor)):
            raise TypeError(
                f"A stage that may be skipped has a {type(o).__name__} in its state, which cannot "
                "be restored on the device. Keep only tensors in a state."
            )
        differing.append(n if choose else None)
    chosen = _leafwise.map_elements(_chosen, differing, old, _with_leaves(flags, differing))
    return _leafwise.overlay(chosen, new)


def select(flag: Tensor, new: Tree, old: Tree) -> Tree:
    leaves, spec = _trees.flatten(new)
    others = _trees.line_up(spec, old, "the state before the step", "the state after it")
    return _trees.unflatten(spec, select_leaves([flag] * len(leaves), leaves, others))


def mask_updates(flags: Any, updates: Tree) -> Tree:
    """`updates` where the flag holds, else updates that change nothing. Takes a flag a leaf too."""
    leaves, spec = _trees.flatten(updates)
    flags = [flags] * len(leaves) if isinstance(flags, Tensor) else flags
    flagged = [
        None if flag is None or _leafwise.is_no_update(u) else u for u, flag in zip(leaves, flags)
    ]
    masked = _leafwise.map_elements(
        lambda u, flag: _chosen(u, torch.full_like(u, -0.0), flag),
        flagged,
        _with_leaves(flags, flagged),
    )
    return _trees.unflatten(spec, _leafwise.overlay(masked, leaves))


def rewind(keep: Tensor, new: Tree, old: Tree) -> Tree:
    """The new state if `keep` holds, else the old, but for fields that never rewind."""
    return select(keep, new, _advanced(new, old))


def _advanced(new: Any, old: Any) -> Any:
    """`old`, with the fields that are described as never rewinding taken from `new`."""
    below = _trees.children(old)
    if below is None:
        return old
    keys, values, rebuild = below
    newer = _trees.children(new)
    if newer is None or len(newer[0]) != len(keys):
        return old  # `select` names the mismatch
    by_key = dict(zip(newer[0], newer[1]))
    forward = never_rewound(type(old)) if _trees.is_named_tuple(old) else ()
    return rebuild(
        [by_key[k] if k in forward else _advanced(by_key.get(k), v) for k, v in zip(keys, values)]
    )


def branch(
    flag: Tensor,
    if_true: Callable[[], tuple[Tree, Tree]],
    if_false: Callable[[], tuple[Tree, Tree]],
) -> tuple[Tree, Tree]:
    """The `(updates, state)` of one of two branches. Both run if the flag cannot be read."""
    known = _leafwise.decide(flag)
    if known is not None:
        return if_true() if known else if_false()
    (updates, state), (other_updates, other_state) = if_true(), if_false()
    first, spec = _trees.flatten(updates)
    second = _trees.line_up(spec, other_updates, "updates")
    first, second = _without_gaps(first, second), _without_gaps(second, first)
    chosen = select_leaves([flag] * len(first), first, second)
    return _trees.unflatten(spec, chosen), select(flag, state, other_state)


def only_if(flag: Tensor, fn: Callable[[Any], list[Tensor]], leaves: list[Tensor]) -> list[Tensor]:
    """`fn` of the leaves' shards where a CPU flag holds, else the leaves. For `torch.compile`.

    A compiled `branch` runs both sides. This keeps a costly part of one from running in vain.
    """
    shards = [_layout.local(x) for x in leaves]
    kinds: dict[Any, list[int]] = {}
    for index, shard in enumerate(shards):
        kinds.setdefault((shard.dtype, shard.device), []).append(index)
    chosen = list(leaves)
    for members in kinds.values():
        given = tuple([shards[i] for i in members])
        flat = torch.cond(flag, lambda *xs: _joined(fn(xs)), lambda *xs: _joined(xs), given)
        for i, part in zip(members, flat.split([x.numel() for x in given])):
            chosen[i] = _layout.assemble(part.view(shards[i].shape), _layout.layout_of(leaves[i]))
    return chosen


def _joined(shards: Sequence[Tensor]) -> Tensor:
    """One new vector, since the two sides of a `cond` must agree in strides and offsets."""
    return torch.cat([x.reshape(-1) for x in shards])


def _without_gaps(column: list[Any], other: list[Any]) -> list[Any]:
    gaps = [o if x is None else None for x, o in zip(column, other)]
    return _leafwise.overlay(column, _leafwise.no_updates(gaps))


def select_per_leaf(template: Tree, flags: Sequence[Any], new: Tree, old: Tree) -> Tree:
    """Choose each leaf's part of a state by that leaf's flag. Shared fields come from `new`."""
    if _trees.mirrors(template, new) and _states_in(new) <= _states_in(template):
        by_leaf = _trees.unflatten(_trees.flatten(template)[1], flags)
        return _select_mirrored(by_leaf, new, old)
    below, older = _trees.children(new), _trees.children(old)
    if below is None or older is None:
        return new
    return below[2]([select_per_leaf(template, flags, n, o) for n, o in zip(below[1], older[1])])


def _states_in(node: Any) -> int:
    """The named tuples in a tree. They tell the state of a chain from a list of leaves as long."""
    below = _trees.children(node)
    if below is None or _trees.is_masked(node):
        return 0
    return int(_trees.is_named_tuple(node)) + sum([_states_in(child) for child in below[1]])


def _select_mirrored(flags: Tree, new: Tree, old: Tree) -> Tree:
    leaves, spec = _trees.flatten(new)
    each = _trees.broadcast_prefix(flags, new, "flags")
    return _trees.unflatten(spec, select_leaves(each, leaves, _trees.line_up(spec, old, "state")))

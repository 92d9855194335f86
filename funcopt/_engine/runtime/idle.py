"""Moving the slots that follow a leaf with no gradient, when kernels pass over that leaf.

The step is run once more as written, with no gradient at all and only those slots.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.descriptions import fields_of, followers
from funcopt._base.pytrees import MaskedNode, Tree
from funcopt._core.combine import Masked, Partition
from funcopt._core.dispatch import Function, Trees, eager
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._engine.trace.errors import NoRehearsal


def with_idle_leaves(
    run: Callable[[], tuple[Tree, Tree]], function: Function, tx: Any, trees: Trees, donate: bool
) -> tuple[Tree, Tree]:
    """`run()`, a step that passes over the leaves with no gradient, and what those are owed."""
    if not any(stated.tracks_params for stated in tx._stated()):
        return run()
    if any(isinstance(x, Masked | Partition) and x._known.guards for x in tx._walk()):
        raise NoRehearsal  # a counter would not tell which leaves have stepped
    params, grads, state, extra = trees
    spec = pytrees.flatten(params)[1]
    given = pytrees.line_up(spec, grads, "grads")
    stepping = {path for path, x in zip(pytrees.key_paths(params), given) if x is not None}

    def only_idle(node: Any) -> Any:
        own = followers(type(node))
        return pytrees.map_fields(
            lambda key, x: _without(stepping, x) if key in own else only_idle(x), node
        )

    with eager():
        none = pytrees.unflatten(spec, [None] * len(given))
        idle = function.run(tx, params, none, only_idle(state), extra)[1]

    def merged(node: Any, other: Any) -> Any:
        if not (own := followers(type(node))):
            return pytrees.map_fields(lambda _, x, y: merged(x, y), node, other)
        counter = fields_of(type(node), "counter")[0]
        taken = getattr(node, counter) == getattr(other, counter)  # or a guard has skipped

        def moved(old: Any, new: Any) -> Any:
            if not isinstance(new, Tensor):
                return pytrees.map_fields(lambda _, x, y: moved(x, y), old, new)
            return torch.where(taken.to(old.device), new, old, out=old if donate else None)

        return node._replace(**{x: moved(getattr(node, x), getattr(other, x)) for x in own})

    def whole() -> tuple[Tree, Tree]:
        first, new = run()
        caught_up = merged(new, idle)
        return first, new if donate else caught_up

    return uninterrupted(whole)


def _without(paths: set[Any], slot: Tree) -> Tree:
    leaves, spec = pytrees.flatten(slot)
    rows = zip(pytrees.key_paths(slot), leaves)
    return pytrees.unflatten(spec, [MaskedNode() if path in paths else x for path, x in rows])

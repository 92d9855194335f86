"""Donation under vmap: which of the members' tensors a step's results may go into."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat.transforms import bare, batch_levels, no_levels
from funcopt._base.pytrees import Tree
from funcopt._core.dispatch import Trees
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt.tree._validate import is_expanded


def targets(trees: Trees, results: Tree) -> list[Tensor | None]:
    """For each leaf of the results, the input to overwrite. A shared scalar has none."""
    olds = dict(zip(pytrees.key_paths(given := trees[:3:2]), pytrees.leaves(given)))
    uses = Counter([id(bare(x)) for x in pytrees.leaves(trees) if isinstance(x, Tensor)])
    found: list[Any] = []
    for path, x in zip(pytrees.key_paths(results), pytrees.leaves(results)):
        old: Any = olds.get(path)
        is_new = old is not x and isinstance(x, Tensor) and isinstance(old, Tensor)
        is_own = is_new and batch_levels(x) <= batch_levels(old) and uses[id(bare(old))] == 1
        if is_own and (old.shape, old.dtype) == (x.shape, x.dtype) and not _is_expanded(bare(old)):
            found.append(old)
        elif is_new and (x.ndim or not path[0]):
            where = pytrees.describe(("params", "state")[path[0]], path[1:])
            raise ValueError(
                f"{where} is shared, by the members of a vmap or with another leaf, so it cannot "
                "be updated in place. Give each its own copy, or pass donate=False."
            )
        else:
            found.append(None)
    return found


def _is_expanded(x: Tensor) -> bool:
    return is_expanded(x.shape, x.stride())


def spread(state: Tree) -> None:
    """Give each member its own counts, which `vmap(tx.init)` returns as one that is expanded."""
    stacked = [bare(x) for x in pytrees.leaves(state) if isinstance(x, Tensor)]
    with no_levels(), torch.no_grad():
        for x in filter(_is_expanded, stacked):
            x.data = x.contiguous()


def written(trees: Trees, results: Tree) -> Tree:
    """The new state, once the results that kernels have not put in place are copied there."""
    (leaves, spec), olds = pytrees.flatten(results), targets(trees, results)
    pairs = [(old, x) for old, x in zip(olds, leaves) if old is not None]
    if copies := [(old, x) for old, x in pairs if bare(old).data_ptr() != bare(x).data_ptr()]:
        uninterrupted(lambda: [old.copy_(x) for old, x in copies])
    return pytrees.unflatten(spec, pytrees.overlay(olds, leaves))[1]

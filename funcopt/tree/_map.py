"""Mapping a function over trees."""

from collections.abc import Callable
from typing import Any

from funcopt import _trees
from funcopt._trees import Tree


def map(f: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Apply `f` to each leaf of `tree` and the matching leaves of `rest`. None stays None.

    >>> fo.tree.map(torch.add, {"a": torch.ones(1), "b": None}, {"b": 5, "a": 2})
    {'a': tensor([3.]), 'b': None}
    """
    leaves, spec = _trees.flatten(tree)
    others = [_trees.line_up(spec, t, f"tree {i + 2}", "tree") for i, t in enumerate(rest)]
    return _trees.unflatten(
        spec, [None if row[0] is None else f(*row) for row in zip(leaves, *others)]
    )

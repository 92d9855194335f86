"""Mapping a function over trees, and over the per-parameter fields of a state."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed.derivatives import on_dtensors
from funcopt.tree import _leafwise, _validate


def flattened(tree: Tree, name: str = "tree") -> tuple[list[Any], pytrees.Spec]:
    """Leaves may be anything, but a module or `model.parameters()` must not pass for one leaf."""
    leaves, spec = pytrees.flatten(tree, name)
    if len(leaves) == 1 and isinstance(tree, (nn.Module, Iterator)):
        _validate.check_dense(leaves, spec, name)
    return leaves, spec


def map(f: Callable[..., Any], tree: Tree, *rest: Tree, elementwise: bool = False) -> Tree:
    """Apply `f` to each leaf of `tree` and the matching leaves of `rest`. None stays None.

    `elementwise=True` promises that `f` works element by element, treats all leaves alike, and
    returns a tensor or a tuple of them. It then runs on each rank's own shards, and `fuse` traces
    it once for all the leaves of one shape. The leaves must be tensors or None.

    >>> fo.tree.map(torch.add, {"a": torch.ones(1), "b": None}, {"b": 5, "a": 2})
    {'a': tensor([3.]), 'b': None}
    """
    leaves, spec = flattened(tree)
    others = [pytrees.line_up(spec, t, f"tree {i + 2}", "tree") for i, t in enumerate(rest)]
    if elementwise:
        return pytrees.unflatten(spec, _leafwise.map_elements(f, leaves, *others))
    return pytrees.unflatten(
        spec, [None if row[0] is None else on_dtensors(f, row) for row in zip(leaves, *others)]
    )


class _Params(NamedTuple):
    """Stands for the parameters, and so for each field that `init` builds from them."""


def _map_until(is_leaf: Any, f: Callable[..., Any], node: Any, *rest: Tree) -> Tree:
    below = pytrees.children(node)
    if is_leaf(node) or (below is None and node is not None):
        return f(node, *rest)
    if below is None or not below[0]:
        return node
    level = pytrees.flatten(below[2]([None] * len(below[0])))[1]
    others = [pytrees.line_up(level, t, f"tree {i + 2}", "state") for i, t in enumerate(rest)]
    return below[2]([_map_until(is_leaf, f, *row) for row in zip(below[1], *others)])


def map_params(
    initable: Any,
    f: Callable[..., Any],
    state: Tree,
    /,
    *rest: Tree,
    transform_non_params: Callable[..., Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Tree:
    """Apply `f` to each leaf of a state that belongs to one parameter, such as Adam's moments.

    Args:
        initable: The stage whose state this is, or its `init`.
        f: Takes a leaf, and that parameter's leaf in each of `rest`.
        state: The state.
        *rest: Trees with the structure of the parameters.
        transform_non_params: Applied to the other leaves, such as counts.
        is_leaf: Picks subtrees to pass to `f` whole.

    >>> tx = fo.scale_by_adam()
    >>> state = fo.tree.map_params(tx, lambda x: x + 1, tx.init([torch.zeros(1)]))
    >>> state.count, state.mu
    (tensor(0, dtype=torch.int32), [tensor([1.])])
    """

    def visit(pattern: Any, node: Any) -> Any:
        if isinstance(pattern, _Params):
            return _map_until(is_leaf or (lambda node: False), f, node, *rest)
        expected, given = pytrees.children(pattern), pytrees.children(node)
        if expected is None:
            return node if transform_non_params is None else transform_non_params(node)
        if given is None or len(given[0]) != len(expected[0]) or set(given[0]) - set(expected[0]):
            raise ValueError(
                f"`state` holds a {type(node).__name__} that is unlike the "
                f"{type(pattern).__name__} of {initable!r}. {_validate.STATE_REMEDY}"
            )
        patterns = dict(zip(expected[0], expected[1]))
        return given[2]([visit(patterns[key], child) for key, child in zip(given[0], given[1])])

    return visit(getattr(initable, "init", initable)(_Params()), state)

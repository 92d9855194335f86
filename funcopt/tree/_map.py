"""Flattening trees, and mapping a function over them or a state's per-parameter fields."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed.derivatives import on_dtensors
from funcopt.tree import _leafwise, _validate

IsLeaf = Callable[[Any], bool] | None


def flattened(
    tree: Tree, name: str = "tree", is_leaf: IsLeaf = None
) -> tuple[list[Any], pytrees.Spec]:
    """Leaves may be anything, but what holds tensors passes for one only if `is_leaf` says so."""
    leaves, spec = pytrees.flatten(tree, name, is_leaf)
    for index, x in enumerate(leaves):
        if isinstance(x, Tensor) or (is_leaf is not None and is_leaf(x)):
            continue
        if _validate.hides_tensors(x):
            error = _validate.no_tensor(x, pytrees.leaf_name(name, spec, index))
            error.add_note("To map over such objects or list them, pick them with `is_leaf`.")
            raise error
    return leaves, spec


def flatten(tree: Tree, is_leaf: IsLeaf = None) -> tuple[list[Any], Any]:
    """The leaves, and a `treedef` from which `unflatten` builds the tree again.

    As in `jax.tree`, a dict goes in the order of its sorted keys, None is no leaf, and `is_leaf`
    picks subtrees to keep whole.

    >>> leaves, treedef = fo.tree.flatten({"b": 2, "a": [1, None]})
    >>> leaves, treedef.num_leaves
    ([1, 2], 2)
    """
    flattened(tree, "tree", is_leaf)
    return pytrees.flatten(tree, "tree", is_leaf, none_is_leaf=False)


def leaves(tree: Tree, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, as `flatten` lists them.

    >>> fo.tree.leaves({"b": 2, "a": [1, None]})
    [1, 2]
    """
    return flatten(tree, is_leaf)[0]


def unflatten(treedef: Any, leaves: Iterable[Any]) -> Tree:
    """The tree that `flatten` gave this `treedef` for, with these leaves.

    >>> fo.tree.unflatten(fo.tree.flatten({"b": 2, "a": [1, None]})[1], [10, 20])
    {'b': 20, 'a': [10, None]}
    """
    if not hasattr(treedef, "num_leaves"):
        raise TypeError(
            f"`treedef` is a {type(treedef).__name__}. Pass what `flatten` returned second, and "
            "then the leaves."
        )
    values = list(leaves)
    if len(values) != treedef.num_leaves:
        raise ValueError(
            f"`leaves` has {len(values)} entries, but the tree has {treedef.num_leaves} leaves. "
            "Pass one for each that `flatten` listed."
        )
    return pytrees.unflatten(treedef, values)


def map(
    f: Callable[..., Any],
    tree: Tree,
    *rest: Tree,
    elementwise: bool = False,
    is_leaf: IsLeaf = None,
) -> Tree:
    """Apply `f` to each leaf of `tree` and the matching leaves of `rest`. None stays None.

    `elementwise=True` promises that `f` works element by element, treats all leaves alike, and
    returns a tensor or a tuple of them. It then runs on each rank's own shards, and `fuse` traces
    it once for all the leaves of one shape. The leaves must be tensors or None. `is_leaf` picks
    subtrees, or objects such as modules, to pass to `f` whole.

    >>> fo.tree.map(torch.add, {"a": torch.ones(1), "b": None}, {"b": 5, "a": 2})
    {'a': tensor([3.]), 'b': None}
    """
    leaves, spec = flattened(tree, "tree", is_leaf)
    others = [pytrees.line_up(spec, t, f"tree {i + 2}", "tree") for i, t in enumerate(rest)]
    if elementwise:
        return pytrees.unflatten(spec, _leafwise.map_elements(f, leaves, *others))
    return pytrees.unflatten(
        spec, [None if row[0] is None else on_dtensors(f, row) for row in zip(leaves, *others)]
    )


def map_with_path(f: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None) -> Tree:
    """`map`, with each leaf's path as the first argument: a tuple of keys, fields and indices.

    >>> fo.tree.map_with_path(lambda path, x: path, {"layers": [{"bias": torch.ones(1)}]})
    {'layers': [{'bias': ('layers', 0, 'bias')}]}
    """
    found, spec = pytrees.flatten(tree, "tree", is_leaf)
    every = pytrees.key_paths(pytrees.unflatten(spec, [None] * len(found)))
    paths = iter([path for path, x in zip(every, found) if x is not None])
    return map(lambda *row: f(next(paths), *row), tree, *rest, is_leaf=is_leaf)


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

"""Trees on both sides: containers that only one side knows cross as dicts of their children."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree

Path = tuple[Any, ...]


class Level(NamedTuple):
    """One node of a tree. It is `shared` if JAX and optree both know its type."""

    keys: list[Any]
    values: list[Any]
    rebuild: Callable[[list[Any]], Any]
    shared: bool

    @property
    def is_box(self) -> bool:
        """Whether it only labels a value, as `nnx.Param` and Linen's `Partitioned` do.

        Flax strips such boxes for some calls and not for others, so they are no part of a path.
        """
        return not self.shared and self.keys == ["value"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    """Holds a slot of several arrays in place of an `nnx.Variable`, which `nnx.update` would fill
    with a `State` of them. In here, each array becomes a variable of its own."""

    value: Any


def level(node: Any) -> Level | None:
    """The top node of a tree of either side, or None for a leaf."""
    if node is None or isinstance(node, (jax.Array, np.ndarray)):
        return None
    shared = type(node) in (dict, OrderedDict, list, tuple) or pytrees.is_named_tuple(node)
    if not shared:
        pairs, spec = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
        if not (pairs and pairs[0][1] is node):
            keys = [_bare(path[0]) for path, _ in pairs]
            return Level(
                keys,
                [value for _, value in pairs],
                functools.partial(jax.tree.unflatten, spec),
                False,
            )
    below = pytrees.children(node)
    return None if below is None else Level(*below, shared)


def _bare(key: Any) -> Any:
    return next((getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)), key)


def plain(tree: Tree, fn: Callable[[Path, Any], Any] = lambda _, x: x, path: Path = ()) -> Tree:
    """The tree in containers that both sides know, with `fn(path, leaf)` for each leaf."""
    top = level(tree)
    if top is None:
        return fn(path, tree)
    if top.is_box:
        return plain(top.values[0], fn, path)
    values = [plain(value, fn, (*path, key)) for key, value in zip(top.keys, top.values)]
    return top.rebuild(values) if top.shared else dict(zip(top.keys, values))


def dressed(tree: Tree, like: Tree) -> Tree:
    """A plain tree in the containers of `like`, as far down as the two have the same keys."""
    top, given = level(like), level(tree)
    if top is None or pytrees.is_masked(tree):
        return tree
    if top.is_box:
        if given is not None and level(top.values[0]) is None and hasattr(like, "set_value"):
            return Box(tree)
        return top.rebuild([dressed(tree, top.values[0])])
    if given is None or set(given.keys) != set(top.keys):
        return tree
    values = dict(zip(given.keys, given.values))
    return top.rebuild([dressed(values[key], value) for key, value in zip(top.keys, top.values)])


def map_mirrors(fn: Callable[..., Tree], params: Tree, state: Tree, *others: Tree) -> Tree:
    """Apply `fn` to each part of a plain state that has an entry for every parameter."""
    if pytrees.mirrors(params, state):
        return fn(state, *others)
    top = level(state)
    if top is None:
        return state
    beside = [dict(zip(*below[:2])) for other in others if (below := level(other)) is not None]
    return top.rebuild(
        [
            map_mirrors(fn, params, value, *[other[key] for other in beside])
            for key, value in zip(top.keys, top.values)
        ]
    )


def entries(node: Any) -> dict[str, Any] | None:
    """What a container holds, by keys as a checkpoint spells them, or None for a leaf."""
    top = level(node)
    return None if top is None else dict(zip(map(str, top.keys), top.values))


def unboxed(node: Any) -> Any:
    """What is inside any boxes. A checkpoint has a dict of one "value" for each."""
    while list(inside := entries(node) or {}) == ["value"]:
        node = inside["value"]
    return node


def has_leaves(node: Any) -> bool:
    top = level(node)
    return node is not None if top is None else any(map(has_leaves, top.values))


def restructure(
    source: Tree,
    like: Tree,
    leaf: Callable[[Path, Any, Any], Any],
    adapt: Callable[[Any, Any], Any] = lambda source, like: source,
    path: Path = (),
) -> Tree:
    """A state shaped as `like`, with `leaf(path, source's leaf, like's leaf)` for each leaf.

    The two must have the same state classes, fields and keys, once `adapt(source, like)` has
    rewritten each node of `source`. Anything with no leaves stands for anything else with none.
    `source` may be as a checkpoint reader gives it: dicts for classes and boxes, strings for
    numbered keys, and None or no entry for what has no leaves.
    """
    want, have = level(like), level(source)
    if have is not None and have.is_box:
        return restructure(have.values[0], like, leaf, adapt, path)
    if want is not None and want.is_box:
        return want.rebuild([restructure(source, want.values[0], leaf, adapt, path)])
    if want is None or "value" not in want.keys:
        source = unboxed(source)
    source = adapt(source, like)
    if not (has_leaves(source) or has_leaves(like)):
        return like
    if source is None and want is not None and not pytrees.is_named_tuple(like):
        source = {}  # its parts may need nothing
    have = level(source)
    if want is None and have is None and source is not None and like is not None:
        return leaf(path, source, like)
    if want is None or have is None or _differ_in_class(source, like):
        expected = "None" if like is None else _kind(like, want)
        raise mismatch(path, f"is {_kind(source, have)}", expected)
    given, values = dict(zip(map(str, have.keys), have.values)), []
    is_whole = isinstance(source, (list, tuple))  # only a dict leaves out what is empty
    for key, value in zip(want.keys, want.values):
        if is_whole and str(key) not in given:
            raise mismatch((*path, key), "is missing", "an entry")
        values.append(restructure(given.pop(str(key), None), value, leaf, adapt, (*path, key)))
    if surplus := [key for key, value in given.items() if is_whole or has_leaves(value)]:
        raise mismatch((*path, surplus[0]), "is there", "no such entry")
    return want.rebuild(values)


def _differ_in_class(a: Any, b: Any) -> bool:
    named = pytrees.is_named_tuple(a) and pytrees.is_named_tuple(b)
    return named and type(a).__name__ != type(b).__name__


def _kind(node: Any, top: Level | None) -> str:
    if node is None:
        return "missing"
    return "an array" if top is None else f"a {type(node).__name__}"


def mismatch(path: Path, found: str, expected: str) -> ValueError:
    return ValueError(
        f"{pytrees.describe('state', path)} {found}, where `init` gives {expected}. Make both "
        "states from the same chain, on parameters with the same names and shapes."
    )


def check_shape(path: Path, x: Any, like: Any) -> None:
    found, expected = (tuple(getattr(leaf, "shape", ())) for leaf in (x, like))
    if found != expected:
        raise mismatch(path, f"has shape {found}", f"shape {expected}")

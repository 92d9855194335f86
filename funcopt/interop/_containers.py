"""Trees on both sides: containers that only one side knows cross as dicts of their children."""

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
    """
    want, have = level(like), level(source)
    if have is not None and have.is_box:
        return restructure(have.values[0], like, leaf, adapt, path)
    if want is not None and want.is_box:
        return want.rebuild([restructure(source, want.values[0], leaf, adapt, path)])
    source = adapt(source, like)
    have = level(source)
    if _is_empty(source, have) and _is_empty(like, want):
        return like
    if want is None and have is None and source is not None and like is not None:
        return leaf(path, source, like)
    if want is None or have is None or _differ_in_class(source, like):
        raise mismatch(path, f"is {_kind(source, have)}", f"{_kind(like, want)}")
    given = dict(zip(have.keys, have.values))
    values = []
    for key, value in zip(want.keys, want.values):
        if key not in given:
            raise mismatch((*path, key), "is missing", "an entry")
        values.append(restructure(given.pop(key), value, leaf, adapt, (*path, key)))
    if given:
        raise mismatch((*path, next(iter(given))), "is there", "no such entry")
    return want.rebuild(values)


def _is_empty(node: Any, top: Level | None) -> bool:
    return node is None or (top is not None and not top.keys)


def _differ_in_class(a: Any, b: Any) -> bool:
    named = pytrees.is_named_tuple(a) and pytrees.is_named_tuple(b)
    return named and type(a).__name__ != type(b).__name__


def _kind(node: Any, top: Level | None) -> str:
    if node is None:
        return "None"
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

"""Walking trees: flattening, lining one tree up with another, and naming leaves.

`None` is a leaf throughout, since a `None` gradient has a meaning. Dict keys are visited in
sorted order, as in optree and JAX. The containers that only torch knows come from `nodes`.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from optree.utils import total_order_sorted

from funcopt._base import compat, nodes

# Any nesting of containers that optree or torch knows. The names say what the leaves are.
Tree: TypeAlias = Any
Params: TypeAlias = Tree
Updates: TypeAlias = Tree
Spec: TypeAlias = Any

WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
DEEPEST = 100  # walks of a state recurse in Python, and must stay within its limit


class MaskedNode(NamedTuple):
    """Stands where a stage keeps nothing for a leaf. It is a tree with no leaves."""


def flatten(
    tree: Tree, name: str = "tree", is_leaf: Any = None, *, none_is_leaf: bool = True
) -> tuple[list[Any], Spec]:
    if compat.is_compiling():
        found: list[Any] = []
        spec = _TracedSpec(tree, found, is_leaf, none_is_leaf)
        return found, spec
    try:
        return optree.tree_flatten(
            tree, is_leaf, none_is_leaf=none_is_leaf, namespace=nodes.namespace()
        )
    except RecursionError:
        raise too_deep(name) from None


def too_deep(name: str) -> ValueError:
    return ValueError(
        f"`{name}` contains itself, or is nested more than {DEEPEST} levels deep. "
        "Pass a flat tree, such as dict(model.named_parameters())."
    )


def leaves(tree: Tree) -> list[Any]:
    return flatten(tree)[0]


def unflatten(spec: Spec, values: Sequence[Any]) -> Tree:
    return spec.unflatten(values)


def map_kind(fn: Callable[[Any], Any], kind: Any, tree: Tree) -> Tree:
    """`tree` with `fn(x)` for each leaf that is an instance of `kind`."""
    found, spec = flatten(tree)
    return unflatten(spec, [fn(x) if isinstance(x, kind) else x for x in found])


def is_masked(node: Any) -> bool:
    return isinstance(node, MaskedNode)


def is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def children(node: Any) -> tuple[list[Any], list[Any], Callable[[list[Any]], Any]] | None:
    """The keys and values one level down, and how to rebuild `node`; None for a leaf."""
    if node is None or isinstance(node, (torch.Tensor, int, float, str)):
        return None
    if is_named_tuple(node):
        return list(node._fields), list(node), lambda values: type(node)(*values)
    if type(node) in (list, tuple):
        return list(range(len(node))), list(node), lambda values: type(node)(values)
    if type(node) in (dict, OrderedDict):
        given = list(node)
        keys = total_order_sorted(given) if type(node) is dict else given

        def rebuild(values: list[Any]) -> Any:
            by_key = dict(zip(keys, values))
            items = [(key, by_key[key]) for key in given]
            return dict(items) if type(node) is dict else OrderedDict(items)  # named, for Dynamo

        return keys, [node[key] for key in keys], rebuild
    if nodes.is_container(type(node)):
        values, form = nodes.opened(node)
        return list(form.keys), values, form.filled
    if optree.tree_is_leaf(node):
        return None
    below, metadata, entries, build = optree.tree_flatten_one_level(node, none_is_leaf=True)
    return list(entries), below, lambda values: build(metadata, values)


def walk(node: Any, keys: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """Each container and leaf of a state with its keys, a container before what it holds."""
    found = [(keys, node)]
    if (below := children(node)) is not None:
        for key, child in zip(below[0], below[1]):
            found += walk(child, (*keys, key))
    return found


def at(node: Any, keys: Sequence[Any], default: Any = None) -> Any:
    """What these keys lead to."""
    for key in keys:
        names, values, _ = children(node) or ([], [], None)
        node = values[names.index(key)] if key in names else default
    return node


def named_tuples(state: Any) -> list[Any]:
    """The stages' own states, at any depth."""
    return [node for _, node in walk(state) if is_named_tuple(node)]


def map_fields(fn: Callable[..., Any], node: Any, *others: Any) -> Any:
    """A container with `fn(key, child, *theirs)` for each child. A leaf stays as it is.

    `theirs` is what each of `others` holds under that key, or None. To go deeper, `fn` recurses.
    """
    if (below := children(node)) is None:
        return node
    tables = [dict(zip(*(children(other) or ([], []))[:2])) for other in others]
    rows = zip(below[0], below[1])
    return below[2]([fn(key, child, *[table.get(key) for table in tables]) for key, child in rows])


class _TracedSpec:
    """What we use of optree's `PyTreeSpec`, in Python that `torch.compile` can follow.

    Dynamo's own stand-in is slow to trace, and fails on a dict of constants, such as a mask.
    """

    def __init__(self, node: Any, found: list[Any], is_leaf: Any, none_is_leaf: bool) -> None:
        before, below = len(found), None
        if is_leaf is None or not is_leaf(node):
            below = children(node) if none_is_leaf or node is not None else ([], [], lambda _: None)
        if below is None:
            found.append(node)
        self.keys = None if below is None else below[0]
        self.rebuild: Any = None if below is None else below[2]
        values = [] if below is None else below[1]
        self.below = [_TracedSpec(child, found, is_leaf, none_is_leaf) for child in values]
        self.num_leaves = len(found) - before

    def unflatten(self, values: Sequence[Any], start: int = 0) -> Tree:
        if self.keys is None:
            return values[start]
        built = []
        for spec in self.below:
            built.append(spec.unflatten(values, start))
            start += spec.num_leaves
        return self.rebuild(built)


def key_paths(tree: Tree, *, with_masked: bool = False) -> list[tuple[Any, ...]]:
    """Each leaf's keys, in flattening order. Fields of named tuples go by name."""
    paths: list[tuple[Any, ...]] = []
    pending: list[tuple[tuple[Any, ...], Any]] = [((), tree)]
    while pending:
        keys, node = pending.pop()
        below = None if with_masked and is_masked(node) else children(node)
        if below is None:
            paths.append(keys)
        elif len(keys) > 2 * DEEPEST:  # a state is deeper than its parameters
            raise too_deep("tree")
        else:
            pending += [((*keys, key), child) for key, child in zip(below[0], below[1])][::-1]
    return paths


def path_to(spec: Spec, position: int) -> tuple[Any, ...]:
    """The keys down to one leaf, found without visiting the others."""
    path = []
    while not spec.is_leaf():
        names = getattr(spec.type, "_fields", None) or spec.entries()
        for name, spec in zip(names, spec.children()):  # noqa: B020
            if position < spec.num_leaves:
                path.append(name)
                break
            position -= spec.num_leaves
    return tuple(path)


def dotted(keys: Sequence[Any]) -> str:
    return ".".join([str(key) for key in keys])


def bare(name: str) -> str:
    """Without what DDP, `torch.compile` and the like put into a name."""
    *modules, last = name.split(".")
    return ".".join([*[module for module in modules if module not in WRAPPERS], last])


def describe(name: str, keys: Sequence[Any]) -> str:
    """A leaf as errors name it, such as `grads['encoder.weight']`."""
    return f"{name}[{dotted(keys)!r}]" if keys else name


def leaf_name(name: str, spec: Spec, index: int) -> str:
    return describe(name, key_paths(unflatten(spec, [None] * spec.num_leaves))[index])


def line_up(spec: Spec, tree: Tree, name: str, reference: str = "params") -> list[Any]:
    """What `tree` holds at each leaf of `spec`.

    Keys may come in any order, any dict may stand for another, and so may lists and tuples. One of
    torch's containers goes with anything that has its keys.
    """
    if not isinstance(spec, _TracedSpec):
        with contextlib.suppress(ValueError):
            return spec.flatten_up_to(tree)
    found: list[Any] = []
    _line_up(unflatten(spec, [None] * spec.num_leaves), tree, (), name, reference, found)
    return found


def _line_up(
    template: Any, node: Any, keys: tuple[Any, ...], name: str, reference: str, found: list[Any]
) -> None:
    expected = children(template)
    if expected is None:
        found.append(None if nodes.is_container(type(node)) and nodes.is_none(node) else node)
        return
    if is_masked(template):
        return
    given = children(node)
    is_torchs = nodes.is_container(type(node))
    by_keys = is_torchs or nodes.is_container(type(template))
    if given is None or not (by_keys or isinstance(template, dict) == isinstance(node, dict)):
        here, there, remedy = _wording(keys, name, reference)
        raise ValueError(
            f"{here} is a {type(node).__name__}, but {there} is a {type(template).__name__}. "
            f"{remedy}."
        )
    values, known = dict(zip(given[0], given[1])), set(expected[0])
    for key in expected[0] if is_torchs else ():  # some drop an attribute that is None
        if key not in values and isinstance(key, str) and getattr(node, key, 0) is None:
            values[key] = None
    missing = [key for key in expected[0] if key not in values]
    surplus = [key for key in values if key not in known]
    if missing or surplus:
        here, there, remedy = _wording(keys, name, reference)
        raise ValueError(
            f"{here} does not match {there}: "
            + " and ".join(
                f"it {verb} {some(listed)}"
                for verb, listed in (("lacks", missing), ("also has", surplus))
                if listed
            )
            + f". {remedy}."
        )
    for key, child in zip(expected[0], expected[1]):
        _line_up(child, values[key], (*keys, key), name, reference, found)


def _wording(keys: tuple[Any, ...], name: str, reference: str) -> tuple[str, str, str]:
    remedy = f"Give `{name}` the structure of `{reference}`"
    if name == "state":
        remedy = "Use the state that this chain's `init` made from these parameters"
    elif name in ("grads", "updates"):
        remedy += ", with None for a leaf that has no gradient"
    return describe(name, keys), describe(reference, keys), remedy


def some(items: Sequence[Any], limit: int = 6) -> str:
    """The first few items, for an error."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(repr(item) for item in items[:limit]) + rest


def broadcast_prefix(prefix: Tree, tree: Tree, name: str) -> list[Any]:
    """One value for each leaf of `tree`, where a leaf of `prefix` may stand for a subtree."""
    values, spec = flatten(prefix, name)
    own = flatten(tree)[1]
    numbered = unflatten(own, list(range(own.num_leaves)))
    found: list[Any] = [None] * own.num_leaves
    try:
        subtrees = line_up(spec, numbered, "params", name)
    except ValueError as error:
        mismatch = str(error).rpartition(". ")[0]
        raise ValueError(
            f"{mismatch}. Give `{name}` the structure of the parameters, or pass a function."
        ) from None
    for value, subtree in zip(values, subtrees):
        for index in leaves(subtree):
            found[index] = value
    return found


def mirrors(template: Tree, node: Any) -> bool:
    """Whether `node` has an entry for each leaf of `template`, as Adam's `mu` has for params."""
    if is_masked(node) or is_masked(template):
        return is_masked(node)
    expected = children(template)
    if expected is None:
        return not is_named_tuple(node)
    given = children(node)
    if given is None or is_named_tuple(node) != is_named_tuple(template):
        return False
    values = dict(zip(given[0], given[1]))
    return len(values) == len(expected[0]) and all(
        key in values and mirrors(child, values[key]) for key, child in zip(*expected[:2])
    )


def overlay(new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """`new`, with `old` wherever it has None."""
    return [o if n is None else n for n, o in zip(new, old)]


def unzip(rows: Sequence[Any], width: int) -> list[list[Any]]:
    """From a list of tuples and None, a list for each place in the tuples."""
    return [[None if row is None else row[k] for row in rows] for k in range(width)]

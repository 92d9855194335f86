"""Flattening and building a tree whose structure is already known, faster than optree can."""

import functools
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import optree
from torch import Tensor

from funcopt._base import nodes, pytrees
from funcopt._base.pytrees import Tree

_SPELLED_OUT = 8  # leaves of one container; for more, a slice is as quick and compiles faster


class TreeDef:
    """A tree's containers. Dicts go in their own key order, so nothing is sorted at each step."""

    def __init__(self, node: Any) -> None:
        self.type = type(node)
        self.is_dict = self.type in (dict, OrderedDict, defaultdict)
        self.factory = [node.default_factory] if self.type is defaultdict else []
        self.is_sequence = self.type in (list, tuple) or pytrees.is_named_tuple(node)
        below = pytrees.children(node)
        self.is_leaf = below is None
        self.keys: list[Any] = list(node) if self.is_dict else below[0] if below else []
        values = list(node.values()) if self.is_dict else below[1] if below else []
        self.below = [_LEAF if isinstance(x, Tensor) else TreeDef(x) for x in values]
        self.is_flat = all(child.is_leaf for child in self.below)
        self.size: int = 1 if self.is_leaf else sum(child.size for child in self.below)
        if below and not (self.is_dict or self.is_sequence):  # a registered class
            self.form, self.rebuild = _opened(node)[1], below[2]

    @functools.cached_property
    def collect(self) -> Callable[[Any, list[Any]], bool]:
        """`collect(node, leaves)` appends the leaves of `node`, if its containers are these.

        It is straight-line code, since a call for each container would take most of a small step.
        Keys reach it as objects, never as text.
        """
        lines: list[str] = []
        names: dict[str, Any] = {"opened": _opened}
        self._write("node", lines, names)
        exec("\n    ".join(["def collect(node, leaves):", *lines, "return True"]), names)
        return names.pop("collect")

    def _write(self, node: str, lines: list[str], names: dict[str, Any]) -> None:
        if self.is_leaf:
            lines.append(f"leaves.append({node})")
            return
        n = len(lines)
        expected: Any
        if self.is_dict:
            shape, expected, values = f"list({node})", self.keys, f"{node}.values()"
        elif self.is_sequence:
            shape, expected, values = f"len({node})", len(self.keys), node
        else:
            shape, expected, values = f"(in{n} := opened({node}))[1]", self.form, f"in{n}[0]"
        names.update({f"type{n}": self.type, f"is{n}": expected})
        lines.append(f"if type({node}) is not type{n} or {shape} != is{n}: return False")
        if not self.is_flat:
            lines.append(f"[{', '.join(f'x{n}_{i}' for i in range(len(self.below)))}] = {values}")
            for i, child in enumerate(self.below):
                child._write(f"x{n}_{i}", lines, names)
        elif self.below:
            lines.append(f"leaves += {values}")

    @functools.cached_property
    def build(self) -> Callable[[Sequence[Any]], Tree]:
        """The tree of some leaves, likewise."""
        lines: list[str] = []
        names: dict[str, Any] = {}
        tree = self._write_build(0, lines, names)
        exec("\n    ".join(["def build(leaves):", *lines, f"return {tree}"]), names)
        return names.pop("build")

    def _write_build(self, start: int, lines: list[str], names: dict[str, Any]) -> str:
        if self.is_leaf:
            return f"leaves[{start}]"
        is_slice = self.is_flat and self.size > _SPELLED_OUT
        children = zip(self.below, itertools.accumulate([start, *[x.size for x in self.below]]))
        items = [] if is_slice else [x._write_build(at, lines, names) for x, at in children]
        values = f"leaves[{start}:{start + self.size}]" if is_slice else f"[{', '.join(items)}]"
        n = len(lines)
        names.update({f"type{n}": self.type, f"keys{n}": self.keys, f"factory{n}": self.factory})
        if self.type is dict and not is_slice:
            text = "{" + ", ".join(f"keys{n}[{i}]: {x}" for i, x in enumerate(items)) + "}"
        elif self.is_dict:
            text = f"type{n}(*factory{n}, zip(keys{n}, {values}))"
        elif self.is_sequence:
            text = f"type{n}({'*' * (self.type not in (list, tuple))}{values})"
        else:
            names[f"rebuild{n}"], text = self.rebuild, f"rebuild{n}({values})"
        lines.append(f"x{n} = {text}")
        return f"x{n}"

    def leaves(self, node: Any) -> list[Any]:
        found: list[Any] = []
        self.collect(node, found)
        return found

    def paths(self) -> list[tuple[Any, ...]]:
        if self.is_leaf:
            return [()]
        return [(key, *rest) for key, child in zip(self.keys, self.below) for rest in child.paths()]


_LEAF = TreeDef(None)


def _opened(node: Any) -> tuple[list[Any], Any]:
    """Its children, and all else that there is to it."""
    if nodes.is_container(type(node)):
        return nodes.opened(node)
    values, metadata, keys, _ = optree.tree_flatten_one_level(node, none_is_leaf=True)
    return values, (metadata, keys)

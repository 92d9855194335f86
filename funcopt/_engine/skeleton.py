"""Flattening a tree whose structure is already known, faster than optree can discover it."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree


class Skeleton:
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
        self.below = [Skeleton(value) for value in values]
        self.is_flat = all(child.is_leaf for child in self.below)
        self.size: int = 1 if self.is_leaf else sum(child.size for child in self.below)
        if not (self.is_leaf or self.is_dict or self.is_sequence):  # a registered class
            self.spec = _one_level(node)

    def collect(self, node: Any, leaves: list[Any]) -> bool:
        """Append the leaves of `node`, if its containers are these. Their types are not checked."""
        if self.is_leaf:
            leaves.append(node)
            return True
        if type(node) is not self.type:
            return False
        if self.is_dict:
            if list(node) != self.keys:
                return False
            values = node.values()
        elif self.is_sequence:
            if len(node) != len(self.keys):
                return False
            values = node
        elif _one_level(node) == self.spec:
            values = self.spec.flatten_up_to(node)
        else:
            return False
        if self.is_flat:
            leaves += values
            return True
        for child, value in zip(self.below, values):  # noqa: SIM110
            if not child.collect(value, leaves):
                return False
        return True

    def build(self, leaves: Sequence[Any], start: int = 0) -> Tree:
        if self.is_leaf:
            return leaves[start]
        if self.is_flat:
            values = leaves[start : start + self.size]
        else:
            values = []
            for child in self.below:
                values.append(child.build(leaves, start))
                start += child.size
        if self.is_dict:
            return self.type(*self.factory, zip(self.keys, values))
        if not self.is_sequence:
            return self.spec.unflatten(values)
        return self.type(values) if self.type in (list, tuple) else self.type(*values)

    def leaves(self, node: Any) -> list[Any]:
        found: list[Any] = []
        self.collect(node, found)
        return found

    def paths(self) -> list[tuple[Any, ...]]:
        if self.is_leaf:
            return [()]
        return [(key, *rest) for key, child in zip(self.keys, self.below) for rest in child.paths()]


def _one_level(node: Any) -> Any:
    return pytrees.flatten(node)[1].one_level()

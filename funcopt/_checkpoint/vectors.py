"""The vectors of `flatten`, which hold all the leaves one after another and have no names in them.

Vectors are saved in the sorted order of the names, less wrappers' names. An `OrderedDict` is joined
in its own order. Where the two differ, the state keeps the order in the classes of its named
tuples, so that it outlasts every step and copy, and shows in no field.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.descriptions import Stacked, field_of
from funcopt._base.pytrees import Tree
from funcopt._checkpoint.keys import unwrapped

# For each leaf in the vector's order: its place in the sorted order, and its size.
Order: TypeAlias = tuple[tuple[int, int], ...]


def order_of(tree: Tree, sizes: list[int]) -> Order | None:
    """The order in which a tree's leaves are joined, unless it is the sorted one."""
    numbers = list(range(len(sizes)))
    by_place = pytrees.leaves(_sorted(pytrees.unflatten(pytrees.flatten(tree)[1], numbers)))
    places = {number: place for place, number in enumerate(by_place)}
    return None if by_place == numbers else tuple([(places[n], sizes[n]) for n in numbers])


def _sorted(node: Any) -> Any:
    below = pytrees.children(node)
    if below is None:
        return node
    values = [_sorted(child) for child in below[1]]
    if type(node) not in (dict, OrderedDict):
        return below[2](values)
    named = all([type(key) is str for key in below[0]])
    return dict(zip(_saved_names(*below[0]) if named else below[0], values))


@compat.constant_result
def _saved_names(*names: str) -> tuple[str, ...]:
    return tuple(unwrapped(list(names)))


def with_order(state: Tree, order: Order | None) -> Tree:
    """The same state, in classes that remember the order of its vectors."""
    below = pytrees.children(state)
    if order is None or below is None or not below[0]:
        return state
    values = [with_order(child, order) for child in below[1]]
    if not pytrees.is_named_tuple(state):
        return below[2](values)
    return _class_with(getattr(type(state), "_plain", type(state)), order)(*values)


@compat.constant_result
def _class_with(cls: type, order: Order) -> type:
    return _subclass(cls, order)


@functools.cache
def _subclass(cls: type, order: Order) -> type:
    def reduce(state: Any) -> Any:
        return with_order, (cls(*state), order)

    members = {"_plain": cls, "_order": order, "__reduce__": reduce, "__slots__": ()}
    return type(cls.__name__, (cls,), members | {"__module__": cls.__module__})


def known_order(state: Tree) -> Order | None:
    if hasattr(type(state), "_order"):
        return type(state)._order
    below = pytrees.children(state)
    known = [] if below is None else [known_order(child) for child in below[1]]
    return next(iter([order for order in known if order is not None]), None)


def to_sorted(state: Tree) -> Tree:
    def arrange(x: Tensor, axis: int, order: Order) -> list[Tensor]:
        parts = dict(zip([place for place, _ in order], x.split([n for _, n in order], axis)))
        return [parts[place] for place in range(len(order))]

    return _rearranged(arrange, state)


def from_sorted(state: Tree) -> Tree:
    def arrange(x: Tensor, axis: int, order: Order) -> list[Tensor]:
        parts = x.split([n for _, n in sorted(order)], axis)
        return [parts[place] for place, _ in order]

    return _rearranged(arrange, state)


def _rearranged(
    arrange: Callable[[Tensor, int, Order], list[Tensor]],
    node: Any,
    order: Order | None = None,
    first_axis: int = 0,
) -> Any:
    """Arrange each axis of a slot that runs over all the leaves. A matrix may have two."""
    below = pytrees.children(node)
    if below is None:
        if order is not None and isinstance(node, Tensor):
            for axis in range(first_axis, node.ndim):
                if node.shape[axis] == sum(size for _, size in order):
                    node = torch.cat(arrange(node, axis, order), axis)
        return node
    if not pytrees.is_named_tuple(node):
        return below[2]([_rearranged(arrange, child, order, first_axis) for child in below[1]])
    fields, values = [field_of(type(node), name) for name in below[0]], []
    for field, child in zip(fields, below[1]):
        own = getattr(node, "_order", None) if field.kind in ("slot", "inner") else None
        values.append(_rearranged(arrange, child, own, int(isinstance(field, Stacked))))
    return below[2](values)

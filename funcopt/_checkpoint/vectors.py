"""The vectors of `flatten`, which hold all the leaves one after another and have no names in them.

Vectors are saved in the sorted order of the names, less wrappers' names. An `OrderedDict` is joined
in its own order. The state keeps its leaves' names and sizes, and that order where it differs, in
the classes of its named tuples, so that they outlast every step and copy, and show in no field.
A checkpoint has a digest of the names and sizes.
"""

import functools
import hashlib
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.compat import registry
from funcopt._base.descriptions import Stacked, field_of
from funcopt._base.pytrees import Tree
from funcopt._checkpoint.keys import Place, unwrapped

# For each leaf in the vector's order: its place in the sorted order, and its size.
Order: TypeAlias = tuple[tuple[int, int], ...]
# For each leaf that has elements, in the sorted order: its name and its size.
Leaves: TypeAlias = tuple[tuple[str, int], ...]

_DIGEST = "/[leaves]"
OTHER_LEAVES = (
    "The state of `flatten` was made for parameters of other names or sizes, so its vectors would "
    "give one leaf the values of another. Use it with the parameters that it was made for."
)


def contents_of(tree: Tree, sizes: list[int]) -> tuple[Order | None, Leaves]:
    """The order in which a tree's leaves are joined, unless it is the sorted one, and `Leaves`."""
    numbers = list(range(len(sizes)))
    ordered = _sorted(pytrees.unflatten(pytrees.flatten(tree)[1], numbers))
    by_place = pytrees.leaves(ordered)
    named = zip(pytrees.key_paths(ordered), by_place)
    leaves = [(pytrees.dotted(keys), operator.index(sizes[n])) for keys, n in named if sizes[n]]
    places = {number: place for place, number in enumerate(by_place)}
    order = None if by_place == numbers else tuple([(places[n], sizes[n]) for n in numbers])
    return order, tuple(leaves)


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


def with_order(state: Tree, order: Order | None, leaves: Leaves | None = None) -> Tree:
    """The same state, in classes that remember what its vectors hold; with None, in plain ones."""
    state = pytrees.map_fields(lambda _, child: with_order(child, order, leaves), state)
    if not pytrees.is_named_tuple(state) or len(state) == 0:
        return state
    cls: Any = getattr(type(state), "_plain", type(state))
    return (cls if order is None and leaves is None else _class_with(cls, order, leaves))(*state)


def _flattened_state(state: Tree, order: Order | None, leaves: Leaves | None) -> Tree:
    """What a pickle calls, by a path that outlives a move of this file."""
    return with_order(state, order, leaves)


_flattened_state.__module__ = "funcopt"
torch.serialization.add_safe_globals([_flattened_state])


@compat.constant_result
def _class_with(cls: type, order: Order | None, leaves: Leaves | None) -> type:
    return _subclass(cls, order, leaves)


@functools.cache
def _subclass(cls: type, order: Order | None, leaves: Leaves | None) -> type:
    def reduce(state: Any) -> Any:
        return _flattened_state, (cls(*state), order, leaves)

    members = {"_plain": cls, "_order": order, "_leaves": leaves, "__reduce__": reduce}
    made = type(cls.__name__, (cls,), members | {"__slots__": (), "__module__": cls.__module__})
    registry.name_for_export(made, repr((order, leaves)))
    return made


def _known(state: Tree, what: str) -> list[Any]:
    found = [getattr(type(node), what, None) for _, node in pytrees.walk(state)]
    return [x for x in found if x is not None]


def known_order(state: Tree) -> Order | None:
    return next(iter(_known(state, "_order")), None)


def known_leaves(state: Tree) -> Leaves | None:
    return next(iter(_known(state, "_leaves")), None)


def sizes_in(state: Tree) -> list[int]:
    """The sizes of the leaves in each of its vectors, for a reader that has the names."""
    return [size for leaves in dict.fromkeys(_known(state, "_leaves")) for _, size in leaves]


def digests(places: list[Place]) -> dict[str, Tensor]:
    """What a checkpoint holds beside these places: a number for each stage that keeps vectors."""
    found = {}
    for place in places:
        holder = place.holders[0] if place.holders else None
        leaves = holder and getattr(holder.node, "_leaves", None)
        if holder and leaves and getattr(place.value, "ndim", 0) and not place.is_in("record"):
            digest = hashlib.sha256(ascii(leaves).encode()).digest()
            number = int.from_bytes(digest[:4], "little", signed=True)
            found[holder.key + _DIGEST] = torch.tensor(number, dtype=torch.int32, device="cpu")
    return found


def is_digest(key: Any) -> bool:
    return str(key).endswith(_DIGEST)


def differences(places: list[Place], flat: Mapping[str, Any]) -> list[str]:
    """A line if the checkpoint's vectors are of other leaves. One with no digest cannot tell."""
    own = digests(places)
    return [OTHER_LEAVES] * any(int(flat[key]) != int(x) for key, x in own.items() if key in flat)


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
    if order is not None and isinstance(node, Tensor):
        for axis in range(first_axis, node.ndim):
            if node.shape[axis] == sum(size for _, size in order):
                node = torch.cat(arrange(node, axis, order), axis)

    def below(name: Any, child: Any) -> Any:
        if not pytrees.is_named_tuple(node):
            return _rearranged(arrange, child, order, first_axis)
        field = field_of(type(node), name)
        own = getattr(node, "_order", None) if field.kind in ("slot", "inner") else None
        return _rearranged(arrange, child, own, int(isinstance(field, Stacked)))

    return pytrees.map_fields(below, node)

"""The key under which each leaf of a state is saved. Changing any of this breaks checkpoints."""

import enum
import numbers
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.descriptions import Field, Kind, field_of, is_known_record, stage_name
from funcopt._base.pytrees import WRAPPERS, Tree

_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "@": "%40", "[": "%5B"})
_NOT_AS_SPELT = re.compile("|".join(map(re.escape, [*map(chr, _ESCAPES), *WRAPPERS])))


class Holder(NamedTuple):
    """A named tuple in a state, its key, and the field through which a leaf is reached."""

    node: Any
    key: str
    field: str

    @property
    def description(self) -> Field:
        return field_of(type(self.node), self.field)


class Place(NamedTuple):
    """A leaf, its key, and the named tuples of its own stage that hold it, outermost first."""

    key: str
    value: Any
    holders: tuple[Holder, ...] = ()

    def is_in(self, kind: Kind) -> bool:
        return any(holder.description.kind == kind for holder in self.holders)

    @property
    def is_nameless(self) -> bool:
        """Whether it is a slot that no parameter's name leads to, as under `flatten`."""
        direct = len(self.holders) == 1 and self.key == "/".join(self.holders[0][1:])
        is_slot = self.is_in("slot") or self.is_in("inner")  # which a name can wrongly suggest
        return direct and is_slot and getattr(self.value, "ndim", 0) > 0


def names_a_record(key: str) -> bool:
    """Whether a checkpoint's key is that of a record, though perhaps of a stage that we lack."""
    fields = re.findall(r"(?:^|/)(\w+)\.\d+(?=/(\w+))", key)
    return any(is_known_record(stage, field) for stage, field in fields)


def places(state: Tree) -> list[Place]:
    """A `Place` for each leaf, in flattening order."""
    found = list(_stages(state, "", Counter()))
    if twice := [key for key, n in Counter(place.key for place in found).items() if n > 1]:
        raise ValueError(f"Two leaves would be saved as {pytrees.some(twice)}. Rename one of them.")
    return found


def _stages(node: Any, scope: str, counts: Counter[str]) -> Iterator[Place]:
    """The leaves of what `init` returned. `counts` numbers each kind of stage in this scope."""
    if type(node) is tuple:
        for child in node:
            yield from _stages(child, scope, counts)
    elif isinstance(node, dict) and _holds_stages(node):
        for name, child in _items(node):
            yield from _stages(child, f"{scope}{_segment(name)}/", Counter())
    else:
        kind = _kind(node)
        key = f"{scope}{kind}.{counts[kind]}"
        counts[kind] += 1
        if not pytrees.is_named_tuple(node):
            yield from _leaves(Place(key, node))
            return
        for field, child in zip(node._fields, node):
            if field_of(type(node), field).kind == "inner" and _holds_stages(child):
                yield from _stages(child, scope, counts)
            else:
                yield from _leaves(Place(f"{key}/{field}", child, (Holder(node, key, field),)))


def _items(node: Any) -> list[tuple[Any, Any]]:
    below = pytrees.children(node)
    return [] if below is None else list(zip(below[0], below[1]))


def _holds_stages(node: Any) -> bool:
    if pytrees.is_named_tuple(node):
        return not pytrees.is_masked(node)
    return any(_holds_stages(child) for _, child in _items(node))


def _kind(state: Any) -> str:
    if not pytrees.is_named_tuple(state):
        # Nothing is saved of a state that is only None, so it must not take another's ordinal.
        return "custom" if any(x is not None for x in pytrees.leaves(state)) else ""
    return stage_name(type(state))


def _leaves(place: Place) -> Iterator[Place]:
    node = place.value
    if (below := pytrees.children(node)) is None:
        yield place
        return
    is_holder = pytrees.is_named_tuple(node)
    for name, segment, child in zip(below[0], segments(below[0]), below[1]):
        holder = (Holder(node, place.key, name),) if is_holder else ()
        own = Place(f"{place.key}/{segment}", child, place.holders + holder)
        yield from (own,) if isinstance(child, Tensor) else _leaves(own)


def segments(names: list[Any]) -> list[str]:
    """The keys of one container, as a checkpoint spells them."""
    if set(map(type, names)) == {str} and not _NOT_AS_SPELT.search("".join(names)):
        return names
    return list(map(_segment, unwrapped(names)))


def _segment(name: Any) -> str:
    if isinstance(name, str) and not isinstance(name, enum.Enum):
        return name.translate(_ESCAPES)
    return f"[{_spelled(name).translate(_ESCAPES)}]"


def _spelled(name: Any) -> str:
    if isinstance(name, enum.Enum):
        return f"{type(name).__name__}.{name.name}"
    if name is None or type(name) in (bool, float, str, bytes):
        return repr(name)
    if isinstance(name, numbers.Integral):
        return str(int(name))
    if isinstance(name, tuple):
        return f"({','.join(_spelled(item) for item in name)})"
    raise TypeError(
        f"The state has a {type(name).__name__} as a key, which has no name that another process "
        "would know. Key parameters and labels by strings, as dict(model.named_parameters()) does."
    )


def unwrapped(names: list[Any]) -> list[Any]:
    """The keys of one dict, without what DDP, `torch.compile` and the like put into them."""
    alike = defaultdict(list)
    for name in names:
        if isinstance(name, str) and not isinstance(name, enum.Enum):
            alike[pytrees.bare(name)].append(name)
    renamed: dict[str, str] = {}
    for bare, group in alike.items():
        renamed.update(zip(group, [bare] if len(group) == 1 else _kept_apart(group)))
    return [renamed.get(name, name) for name in names]


def _kept_apart(names: list[str]) -> list[str]:
    """Names that differ only in wrappers lose just those with which all of them begin."""
    for wrapper in WRAPPERS:
        if all(name.startswith(f"{wrapper}.") for name in names):
            return _kept_apart([name.removeprefix(f"{wrapper}.") for name in names])
    return names

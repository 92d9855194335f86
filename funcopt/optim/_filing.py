"""Where each leaf of a chain's state stands in `optimizer.state`."""

from collections.abc import Iterable

from funcopt._base.descriptions import fields_of
from funcopt._checkpoint import keys as _keys
from funcopt._checkpoint.windows import part_key, split_key

OWN_NAME = "*"  # stands for the parameter's name in the keys of its state


class Filing:
    """For parameters of these names. `segments` has each as a checkpoint's keys spell it."""

    def __init__(self, names: Iterable[str]) -> None:
        places = _keys.places({name: name for name in names})
        self._names = {place.key.partition("/")[2]: place.value for place in places}
        self.segments = {name: segment for segment, name in self._names.items()}

    def split(self, key: str) -> tuple[str | None, str]:
        """The parameter that a checkpoint's key names, if any, and the key without that name."""
        base, rank = split_key(key)
        parts = base.split("/")
        for i in range(len(parts) - 1, 1, -1):  # the first two are a stage and a field
            if (name := self._names.get(parts[i])) is not None:
                return name, part_key("/".join([*parts[:i], OWN_NAME, *parts[i + 1 :]]), rank)
        return None, key


def names_no_parameter(key: str) -> bool:
    return OWN_NAME not in split_key(key)[0].split("/")[2:]


def ages_slots(place: _keys.Place) -> bool:
    """Whether it is a count of how long slots have been filled, as for Adam's bias correction."""
    if not place.is_in("counter"):
        return False
    state = type(place.holders[-1].node)
    has_slots = bool(fields_of(state, "slot")) and not fields_of(state, "inner")
    return has_slots and not place.holders[-1].description.position

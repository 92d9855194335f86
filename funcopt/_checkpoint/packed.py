"""Loading a slot that was saved in another form: as floats, as codes, or in other blocks."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from funcopt._core import codes
from funcopt._core.codes import SCALES

_CODES = re.compile(r"[84]-bit codes of b?float\d\d \d+(x\d+)*")
_FIELD = re.compile(r"(\.\d+)/\w+")


def slot_of(key: Any) -> str | None:
    """If `key` is that of some codes or scales, the key that their slot would have in floats."""
    base, _, last = str(key).rpartition("/")
    return base if last == SCALES or _CODES.fullmatch(last) else None


def by_slot(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The same entries, with codes and their scales together under their slot's key."""
    found: dict[str, Any] = {}
    for key, value in flat.items():
        if (base := slot_of(key)) is None or base in flat:
            found[key] = value
        else:
            found.setdefault(base, {})[key[len(base) + 1 :]] = value
    return found


def by_part(slots: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `by_slot`."""
    parts = [_parts(key, x) for key, x in slots.items()]
    return {key: x for own in parts for key, x in own}


def _parts(key: str, slot: Any) -> Iterable[tuple[str, Any]]:
    is_dict = isinstance(slot, dict) and slot and all(slot_of(f"_/{part}") for part in slot)
    return [(f"{key}/{part}", x) for part, x in slot.items()] if is_dict else [(key, slot)]


def logical_shape(slot: Any) -> tuple[int, ...] | None:
    """None for anything but a float tensor, or codes and scales that fit each other."""
    if isinstance(slot, Tensor):
        return tuple(slot.shape) if slot.is_floating_point() else None
    if (
        not codes.is_packed(slot)
        or len(slot) != 2
        or not all(isinstance(x, Tensor) and x.ndim for x in slot.values())
    ):
        return None
    form = codes.form_of(slot)
    if form.axis >= len(form.shape) or not form.count:
        return None
    wanted = form.shape if form.bits == 8 else form.stored(codes.NIBBLES)
    fits = (slot[form.key].shape, slot[SCALES].shape) == (wanted, form.stored(codes.BLOCKS))
    return form.shape if fits else None


def differs(like: Any, saved: Any) -> bool:
    """Whether `saved` holds the values for `like` in another form."""
    if not (codes.is_packed(like) or codes.is_packed(saved)):
        return False
    if logical_shape(saved) is None or logical_shape(saved) != logical_shape(like):
        return False
    return not (codes.is_packed(like) and codes.is_packed(saved)) or codes.form_of(
        like
    ) != codes.form_of(saved)


def in_floats(slot: Any) -> Tensor:
    return codes.as_floats(slot) if codes.is_packed(slot) else slot


def converted(like: Mapping[str, Any], flat: Mapping[str, Any]) -> Mapping[str, Any]:
    """`flat`, with each slot in the form that it has in `like`. What cannot fit stays as it is."""
    if not any(map(slot_of, (*like, *flat))):
        return flat
    own, saved = by_slot(like), by_slot(flat)
    together: dict[Any, list[str]] = {}  # the slots that one stage has for one parameter
    for key in [key for key, x in saved.items() if differs(own.get(key), x)]:
        if codes.is_packed(own[key]):
            together.setdefault((_FIELD.sub(r"\1", key, 1), codes.form_of(own[key])), []).append(
                key
            )
        else:
            saved[key] = in_floats(saved[key]).to(own[key].dtype)
    for keys in together.values():
        values = [in_floats(saved[key]) for key in keys]
        use = codes.use_of(dict, keys[0])  # which only torch's names of slots tell
        saved.update(zip(keys, codes.packed_like([own[key] for key in keys], values, use)))
    return by_part(saved)

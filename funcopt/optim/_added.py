"""Slots that are described as `Added`, which a checkpoint holds in its groups' notes.

`dcp.load` fails on a key that a file lacks, so they cannot lie beside a parameter's other slots.
Each is one int32.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base.descriptions import Added
from funcopt._base.pytrees import Tree
from funcopt._checkpoint.keys import places
from funcopt.optim._naming import matched


def ids_in(states: Iterable[Tree]) -> set[int]:
    """The identities of the tensors of such slots."""
    return {
        id(place.value)
        for state in states
        for place in places(state)
        if any(isinstance(holder.description, Added) for holder in place.holders)
    }


def taken(states: Sequence[dict[str, Any]], ids: set[int]) -> dict[str, Any]:
    """Take them out of the entries of a group's parameters, and return the note that holds them."""
    found = [{k: int(own.pop(k)) for k, x in list(own.items()) if id(x) in ids} for own in states]
    return {"added": found} if any(found) else {}


def restored(
    notes: dict[str, Any], theirs: Sequence[str] = (), ours: Sequence[str] = ()
) -> list[dict[str, Tensor]]:
    """For each parameter of a group, its entries. They go by name if both sides have names."""
    found = notes.get("added", [])
    if found and theirs and ours and (names := matched(list(theirs), list(ours))):
        by_name = {names[name]: own for name, own in zip(theirs, found)}
        found = [by_name[name] for name in ours]
    return [
        {key: torch.tensor(x, dtype=torch.int32, device="cpu") for key, x in own.items()}
        for own in found
    ]

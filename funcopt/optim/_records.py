"""What an optimizer keeps beside its chain's state: its skips and its norms."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._checkpoint.names import are_numbers
from funcopt._core import EmptyState
from funcopt._distributed.layout import is_sharded
from funcopt._stages.wrappers.spikes import SkipSpikesState
from funcopt.optim._checks import Group, each_once, names_in

HISTORY = "skipping"  # the key of the first saved group that holds it


class Norms(NamedTuple):
    """The 2-norms of a parameter's gradient, of its weights before the step, and of its update."""

    grad: Tensor
    param: Tensor
    update: Tensor


class Records(NamedTuple):
    """The states of the stages that options add, with nothing inside them, or else empty ones."""

    clip: Any = EmptyState()
    skip: Any = EmptyState()
    norms: Any = EmptyState()

    def carried_to(self, fresh: "Records") -> "Records":
        """`fresh`, with each of our values that fits."""

        def carried(old: Any, new: Any) -> Any:
            fits = isinstance(new, Tensor) and old.shape == new.shape
            return numerics.moved(old, new.device, new.dtype) if fits else new

        pairs = zip(self, fresh)
        return Records(*[y._make(map(carried, x, y)) if x and y else y for x, y in pairs])

    def history(self) -> list[float]:
        return [x.item() for x in self.skip[:5]] if self.skip else [0, 0.0, 0.0, 0.0, 0]

    def with_history(self, saved: Any) -> "Records":
        """A checkpoint that has none starts it afresh."""
        saved = Records().history() if saved is None else saved
        is_list = isinstance(saved, list | tuple) and len(saved) == 5
        if not (is_list and all(isinstance(x, int | float) and 0 <= x < math.inf for x in saved)):
            raise ValueError(
                f"The state_dict's first group has {saved!r} under {HISTORY!r}. Delete that entry "
                "to start the history of norms afresh."
            )
        kinds = torch.int32, *[torch.float64] * 3, torch.int32, torch.float64
        values = [torch.tensor(x, dtype=kind, device="cpu") for x, kind in zip([*saved, 0], kinds)]
        return self._replace(skip=SkipSpikesState._make([*values, ()]))


def by_name(
    norms: Sequence[Tensor], leaves: Sequence[Tensor], idle: Collection[int], groups: list[Group]
) -> dict[Any, Norms]:
    """Each of `norms` has an entry for each of `leaves`. A step may pass the `idle` over."""
    table = torch.stack(list(norms), 1)
    for i, p in enumerate(leaves):
        if id(p) in idle and numerics.is_inexact(p) and not is_sharded(p):
            table[i, 1].copy_(torch.linalg.vector_norm(numerics.promote(p.detach())))
    entries = table.cpu().flatten().unbind()
    own = {id(p): Norms(*entries[3 * i : 3 * i + 3]) for i, p in enumerate(leaves)}
    names, found = list(map(names_in, groups)), {}
    is_named = all(x or not g["params"] for x, g in zip(names, groups))
    is_named = is_named and not are_numbers([name for x in names for name in x or ()])
    for place, (number, position, p) in enumerate(each_once(groups)):
        name = (names[number] or [])[position] if is_named else place
        if id(p) in own:
            found[place if name in found else name] = own[id(p)]
    return found

"""Cohorts: the parameters of a group that took their first step together, and so share counts.

`optimizer.state` is the truth. Each parameter's entry has its own slots and all that its cohort
shares, so the cohorts can be found again from any state that is loaded, moved or edited.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees, secrecy
from funcopt._base.descriptions import Added
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import keys as _keys
from funcopt._checkpoint import packed
from funcopt._core.protocol import GradientTransformation
from funcopt._distributed import layout as _layout
from funcopt.optim._filing import Filing, ages_slots, names_no_parameter
from funcopt.optim._stepper import Named

STARTED, BEFORE = "started", "before/"
States = Mapping[Tensor, Mapping[str, Any]]

_ODD = 0x2545F491  # spreads the numbers of cohorts over a word of a key


def is_shared(key: Any) -> bool:
    return key == STARTED or (isinstance(key, str) and "/" in key and names_no_parameter(key))


def shared_of(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {k: x for k, x in entries.items() if is_shared(k) and not k.startswith(BEFORE)}


def by_value(shared: Mapping[str, Any]) -> Hashable:
    """Equal for the members of one cohort. It reads the values."""
    kept = [(k, x) for k, x in shared.items() if not _keys.names_a_record(k)]
    return repr(sorted([(k, x.tolist() if isinstance(x, Tensor) else x) for k, x in kept]))


class Cohort:
    """A stage's state for some parameters. `prefix` begins each of its keys.

    Attributes:
        homes: For each leaf, the name of its parameter or None, and its key.
    """

    def __init__(self, tx: GradientTransformation, params: Named, prefix: str = "") -> None:
        self.params, self._prefix, self._filing = params, prefix, Filing(params)
        self.identity = identity(tx, params)
        self._tx = tx  # so that its id stays its own
        self.started, self._flag = False, torch.tensor(False, device="cpu")
        self.keep(tx.init(params))
        for entry in _flat.entries(self.state, "state"):
            if entry.place.is_nameless or (entry.sum is not None and entry.sum.size > 1):
                raise ValueError(
                    f"{tx!r} keeps {entry.key!r} for all leaves or ranks together, so it cannot "
                    "serve parameter groups. Pass Optimizer the finished chain."
                )

    def keep(self, state: Tree) -> None:
        self.state, self._places = state, _keys.places(state)
        self.homes = [
            (n, self._prefix + k) for n, k in (self._filing.split(x.key) for x in self._places)
        ]

    def shared(self) -> dict[str, Any]:
        found = {key: x.value for (name, key), x in zip(self.homes, self._places) if name is None}
        found = {key: x for key, x in found.items() if x is not None}
        return found if self._prefix else {STARTED: self._flag} | found

    def counts_age_slots(self) -> bool:
        return any(x.is_in("counter") and ages_slots(x) for x in self._places)

    def show(self, states: Any) -> None:
        shared = self.shared()
        for p in self.params.values():
            states[p].update(shared)
        own = [
            (states[self.params[name]], key, x.value)
            for (name, key), x in zip(self.homes, self._places)
            if name is not None and x.value is not None
        ]
        for entries, key, _ in own:
            if key not in entries:  # it may be there in another form
                slot = packed.slot_of(key) or key
                for other in [k for k in entries if (packed.slot_of(k) or k) == slot]:
                    del entries[other]
        for entries, key, x in own:
            entries[key] = x

    def is_all_in(self, states: States) -> bool:
        return all(self._source(name, key, states) is not None for name, key in self.homes)

    def _source(self, name: str | None, key: str, states: States) -> Tensor | None:
        candidates = self.params.values() if name is None else [self.params[name]]
        return next((p for p in candidates if key in states.get(p, ())), None)

    def _in_our_forms(self, states: States) -> States:
        """With floats for the slots that were saved as codes, and the reverse."""
        likes: dict[str, dict[str, Any]] = {}
        for (name, key), place in zip(self.homes, self._places):
            if name is not None:
                likes.setdefault(name, {})[key] = place.value
        found = {p: states[p] for p in self.params.values() if p in states}
        for name, like in likes.items():
            if (p := self.params[name]) in found:
                found[p] = packed.converted(like, found[p])
        return found

    def filled(
        self,
        states: States,
        started: bool,
        refuse: Callable[[Tensor, str], Exception],
        loading: bool,
    ) -> "Cohort":
        """A copy with the values in `states`. Nothing of a checkpoint's is shared or left out."""
        leaves, states = [], self._in_our_forms(states)
        for (name, key), place in zip(self.homes, self._places):
            source, like = self._source(name, key, states), place.value
            if source is None:
                owners = self.params.values() if name is None else [self.params[name]]
                owner = next((p for p in owners if states.get(p)), None)
                is_added = any(isinstance(x.description, Added) for x in place.holders)
                if is_added and owner is not None and not all(map(is_shared, states[owner])):
                    like = torch.zeros_like(like)
                elif (
                    loading and owner is not None and like is not None and not place.is_in("record")
                ):
                    raise refuse(owner, f"lacks {key!r}")
                leaves.append(like)
                continue
            value = states[source][key]
            if not isinstance(like, Tensor) or not isinstance(value, Tensor):
                leaves.append(torch.full_like(like, value) if isinstance(like, Tensor) else value)
            elif place.is_in("key") and secrecy.is_blank(value):
                leaves.append(like)
            elif value.is_meta or (value.shape != like.shape and name is None and not loading):
                leaves.append(like)  # such as a flag for each leaf, when the leaves have changed
            elif value.shape != like.shape:
                raise refuse(
                    source, f"has {key!r} of shape {tuple(value.shape)}, not {tuple(like.shape)}"
                )
            elif loading and (value.dtype == torch.int8) != (like.dtype == torch.int8):
                # Such as a carry, which then counts other units.
                raise refuse(source, f"has {key!r} in {value.dtype}, not {like.dtype}")
            elif _layout.is_foreign(value):
                raise refuse(source, f"has only another rank's shard of {key!r}")
            elif value is like or (
                name is not None and not loading and _kind(value) == _kind(like)
            ):
                leaves.append(value)
            else:
                leaves.append(_flat.loaded(like, [value]))
        new = copy.copy(self)
        new.keep(pytrees.unflatten(pytrees.flatten(self.state)[1], leaves))
        new.started, new._flag = started, torch.tensor(started, device="cpu")
        return new

    def _beside(self, others: list["Cohort"]) -> dict[int, Tensor]:
        """The leaves that change: to the others' point of a schedule or window, and other noise."""
        counts = {k: x for other in others[::-1] for k, x in other.shared().items()}
        changes = {}
        for i, ((name, key), place) in enumerate(zip(self.homes, self._places) if others else ()):
            if name is None and isinstance(x := place.value, Tensor):
                if place.is_in("counter") and not ages_slots(place) and key in counts:
                    changes[i] = counts[key].to(x.device, x.dtype, copy=True)
                elif place.is_in("key") and x.dtype == torch.int32:
                    changes[i] = x ^ (len(others) * _ODD % 2**31)
        return changes

    def join(self, others: list["Cohort"]) -> None:
        """Start beside these, with new tensors for what that changes."""
        if changes := self._beside(others):
            leaves = [changes.get(i, place.value) for i, place in enumerate(self._places)]
            self.keep(pytrees.unflatten(pytrees.flatten(self.state)[1], leaves))

    def start(self, others: list["Cohort"]) -> None:
        """The same in place, for one that is shown in the optimizer's state."""
        for i, x in self._beside(others).items():
            self._places[i].value.copy_(x)
        self.started = True
        self._flag.fill_(True)


def _kind(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device, getattr(x, "placements", None)


def identity(tx: GradientTransformation, params: Named) -> Hashable:
    """Equal wherever `tx.init(params)` has the same structure."""
    return id(tx), *[(name, id(p), *_kind(p)) for name, p in params.items()]


def foreign_keys(keys: Iterable[Any], slots: set[str]) -> list[str]:
    """Those of another chain's state. Records and a user's own keys pass."""
    others = [k for k in keys if (packed.slot_of(k) or k) not in slots and "/" in str(k)]
    return [k for k in others if not _keys.names_a_record(k)]

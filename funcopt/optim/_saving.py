"""torch's layout of an optimizer's checkpoint: writing it, and taking up its state."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import vectors
from funcopt._stages.wrappers.flatten import Flatten
from funcopt.optim import _added
from funcopt.optim._binding import Binding, by_key
from funcopt.optim._group_checks import Group
from funcopt.optim._groups import Tie
from funcopt.optim._modes import TRAINING_WEIGHTS, Mode
from funcopt.optim._notes import Stamp


def settings(group: Group) -> Group:
    own = ("params", "param_names", _flat.VERSION_KEY)
    return copy.deepcopy({key: value for key, value in group.items() if key not in own})


def written(binding: Binding, ties: list[Tie], groups: list[Group], mode: Mode) -> dict[str, Any]:
    # torch takes the numbers to run through the groups in order.
    numbers = {name: n for n, name in enumerate(name for tie in ties for name in tie.names)}
    state: dict[int, Any] = {number: {} for number in numbers.values()}
    added = _added.ids_in([binding.state])
    for key, value in binding.lend().items():
        name, key = binding.split(key)
        state[numbers[binding.owner if name is None else name]][key] = value
    kept = mode.to_save([(binding.state, binding.params)])
    for name, p in binding.params.items():
        state[numbers[name]] |= {TRAINING_WEIGHTS: kept[p]} if p in kept else {}
    # set_state_dict drops the state of a parameter that is frozen at loading, even the owner's.
    shared = {key: x.clone() for key, x in binding.small_shared().items()}
    saved, sizes = [], vectors.sizes_in(binding.state)
    for tie, group in zip(ties, groups):
        notes = {
            "lr_is_record": not tie.is_driven(binding.rates),
            "frozen": [i for i, name in enumerate(tie.names) if name not in binding.trained],
            "owner": tie.names.index(binding.owner) if binding.owner in tie.names else None,
        } | ({"eval": True} if mode.evaluating else {})
        notes |= {"sizes": sizes} if sizes else {}
        notes |= _added.taken([state[numbers[name]] for name in tie.names], added)
        listed = {"params": [numbers[name] for name in tie.names], "param_names": list(tie.names)}
        saved.append(settings(group) | listed | {_flat.VERSION_KEY: Stamp.of(notes, shared)})
    return {"state": state, "param_groups": saved}


class Saved(NamedTuple):
    """A checkpoint, in terms of the optimizer that loads it.

    Attributes:
        groups: For each tie, the saved group, or None if there is none.
        states: By our name, the entries of each parameter that the checkpoint delivers.
        names: Our name for each saved name.
    """

    groups: list[Group | None]
    states: dict[str, dict[str, Any]]
    names: dict[str, str]

    def _listed(self, note: str) -> set[str]:
        found = set()
        for group in filter(None, self.groups):
            given = notes_of(group).get(note)
            positions = [] if given is None else given if isinstance(given, list) else [given]
            found |= {self.names[group["param_names"][i]] for i in positions}
        return found

    @property
    def is_evaluating(self) -> bool:
        return any(notes_of(group).get("eval") for group in filter(None, self.groups))

    @property
    def _has_notes(self) -> bool:
        return any(notes_of(group) for group in filter(None, self.groups))

    def loaded(self, old: Binding, loader: Callable[[Tree, Any], Tree]) -> Binding:
        """`old` with this state, or a new binding if other parameters have state."""
        frozen = self._listed("frozen")
        given = {name for name in self.states if name not in frozen}
        had = {name for name in given if not all(map(old.is_shared, self.states[name]))}
        dropped = set(old.params) - given - frozen
        # `dcp.load` fills the optimizer's own tensors, those of a frozen parameter included.
        own = {id(x) for x in old.leaves}
        in_place = any(id(x) in own for state in self.states.values() for x in state.values())
        kept = dropped & old.trained if in_place else set()
        if self._has_notes and (lost := _with_slots(dropped - kept, old)):
            raise ValueError(
                f"{pytrees.some(sorted(lost))} had state when this checkpoint was saved, "
                "but it did not arrive. torch's set_state_dict drops that of a frozen parameter. "
                "Freeze after loading, or read the checkpoint with "
                "Optimizer.load_distributed_checkpoint."
            )
        fresh = old.trained - given - kept
        binding = old.anew(old.params, had) if fresh or not had <= old.trained else old
        self._check_vectors(binding)
        still = {k: x for k, x in by_key(old.state).items() if old.split(k)[0] in kept}
        binding.load(still | self._flat(binding), binding.trained - given - kept, loader)
        return binding

    def _flat(self, binding: Binding) -> dict[str, Any]:
        """The entries under the keys of `funcopt.state_dict`."""
        owners, frozen, join = self._listed("owner"), self._listed("frozen"), binding.joiner()
        found = {}
        for name, state in self.states.items():
            for key, value in state.items():
                # After a partial `dcp.load`, the others are just what the template held.
                if binding.is_shared(key):
                    if not owners or name in owners:
                        found[key] = value
                elif name not in frozen:
                    found[join(name, key)] = value
        dtypes = {key: x.dtype for key, x in by_key(binding.state).items()}
        for group in filter(None, self.groups):
            for name, own in zip(group["param_names"], _added.restored(notes_of(group))):
                filed = {
                    key if binding.is_shared(key) else join(self.names[name], key): x
                    for key, x in own.items()
                }
                found |= {key: x for key, x in filed.items() if key in dtypes}
            for key, value in notes_of(group).get("shared", {}).items():
                if key not in found or not owners:
                    found[key] = torch.as_tensor(value, dtype=dtypes.get(key))
        return found

    def _check_vectors(self, binding: Binding) -> None:
        if not any(isinstance(stage, Flatten) for stage in binding.given._walk()):
            return
        in_order = [self.names[name] for name in sorted(self.names)] == sorted(binding.params)
        frozen = set(binding.params) - binding.trained
        sizes = vectors.sizes_in(binding.state)
        if any(notes_of(x).get("sizes", sizes) != sizes for x in filter(None, self.groups)):
            in_order = False
        if not in_order or (self._has_notes and frozen != self._listed("frozen")):
            raise ValueError(
                "The chain keeps one vector for all the trained parameters, in the order of their "
                "names. Load it with the same names and sizes, and with the same parameters frozen."
            )


def _with_slots(names: set[str], binding: Binding) -> set[str]:
    """Those for which the chain keeps anything while they are trained."""
    if not names <= binding.trained:
        binding = binding.anew(binding.params, names)
    return names.intersection(binding.owners)


def notes_of(group: Group) -> dict[str, Any]:
    """Of a group that `matching` has read."""
    return group.get(_flat.VERSION_KEY, {})

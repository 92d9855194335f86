"""Matching the parameters and groups of a checkpoint to an optimizer's, by name."""

from collections.abc import Mapping
from typing import Any

from funcopt._base import pytrees
from funcopt._checkpoint import flat as _flat
from funcopt.optim import _misfiled
from funcopt.optim._group_checks import Group
from funcopt.optim._groups import Tie
from funcopt.optim._misfiled import Held
from funcopt.optim._naming import are_numbers, matched
from funcopt.optim._notes import parsed
from funcopt.optim._saving import Saved, notes_of


def read(state_dict: Mapping[str, Any], ties: list[Tie], held: Held | None) -> Saved:
    """`held` is None if the dict is just as saved."""
    groups = _checked_groups(state_dict)
    own = [tie.names for tie in ties if tie.names]
    full = [group for group in groups if group["params"]]
    if held is not None and _sizes(full) == [len(names) for names in own]:
        full = _as_saved(full, state_dict["state"], own, held)
    if any(len(group.get("param_names", ())) != len(group["params"]) for group in full):
        # Without names, ours stand in by position.
        _check_sizes(full, own)
        full = [group | {"param_names": names} for group, names in zip(full, own)]
    full = _with_models_names(full, own)
    names = _our_names(full, own)
    by_members = {frozenset(names[n] for n in group["param_names"]): group for group in full}
    if strays := [names for names in own if frozenset(names) not in by_members]:
        raise ValueError(
            f"No group of the state_dict has the parameters of our group "
            f"{pytrees.some(strays[0])}. "
            "Build the optimizer with the model and the chain that were saved."
        )
    states = {
        names[name]: delivered(state_dict["state"][key])
        for group in full
        for name, key in zip(group["param_names"], group["params"])
        if key in state_dict["state"]
    }
    # Newer versions of `set_state_dict` leave out a flattened parameter that has no entries.
    states = {name: {} for name, keys in (held or {}).items() if keys == set()} | states
    empty = iter([group for group in groups if not group["params"]])
    found = [by_members[frozenset(t.names)] if t.names else next(empty, None) for t in ties]
    return Saved(found, states, names)


def delivered(state: Mapping[str, Any]) -> dict[str, Any]:
    """A flattened dict comes back with {} for each entry that we have and it has not."""
    return {key: x for key, x in state.items() if not (isinstance(x, dict) and not x)}


def _checked_groups(state_dict: Mapping[str, Any]) -> list[Group]:
    groups = state_dict.get("param_groups")
    if not groups or "state" not in state_dict:
        raise ValueError(
            "This is no optimizer's state_dict. For a dict from funcopt.state_dict, assign "
            "optimizer.chain_state = funcopt.load_state_dict(optimizer.chain_state, flat)."
        )
    key = _flat.VERSION_KEY
    if not any(key in group for group in groups):
        raise ValueError(
            "This state_dict is not from a funcopt.Optimizer. Load it into the class of "
            "funcopt.optim that has its optimizer's name, or into that optimizer, and go on from "
            "there with funcopt.interop.from_torch_optim."
        )
    groups = [group | {key: parsed(group.get(key, _flat.VERSION))} for group in groups]
    if "options" in notes_of(groups[0]):
        raise ValueError(
            "This state_dict is from an Optimizer that was given a factory, and this one has a "
            "finished chain. Build it as the one that was saved."
        )
    return groups


def _as_saved(groups: list[Group], state: Any, own: list[list[str]], held: Held) -> list[Group]:
    """Groups in which `params` and `param_names` run side by side, as `written` made them.

    `set_state_dict` lists the model's names in our order, and leaves `param_names` as saved.
    """
    keys = [key for group in groups for key in group["params"]]
    ours = [name for names in own for name in names]
    if not all(isinstance(key, str) for key in keys):
        return groups
    if (known := matched(keys, ours)) is not None and [known[key] for key in keys] != ours:
        return groups  # straight from get_state_dict
    key_of = dict(zip(ours, keys))
    seen = [group.get("param_names", ()) for group in groups]
    renamed = matched([name for names in seen for name in names], ours, partly=True)
    if ours != list(held) and not any(map(notes_of, groups)):
        return _misfiled.recovered(groups, state, renamed, own, held)
    if any(seen) and not all(seen):
        raise _misfiled.regrouped(own[[bool(names) for names in seen].index(False)])
    if renamed is None or are_numbers(ours) or not any(seen):
        return [_by_the_model(group, names, state) for group, names in zip(groups, own)]
    lined_up = []
    for group, names, listed in zip(groups, own, seen):
        if {renamed[name] for name in listed} != set(names):
            raise _misfiled.regrouped(names)
        lined_up.append(group | {"params": [key_of[renamed[name]] for name in listed]})
    return lined_up


def _by_the_model(group: Group, names: list[str], state: Any) -> Group:
    """A group that torch has matched by names that we lack. Its notes' positions mean nothing."""
    notes = dict(notes_of(group))
    if notes:
        blank = [i for i, key in enumerate(group["params"]) if not delivered(state.get(key, {}))]
        notes |= {"owner": None, "frozen": blank if len(blank) == len(notes["frozen"]) else []}
    return group | {"param_names": names, _flat.VERSION_KEY: notes}


def _with_models_names(groups: list[Group], own: list[list[str]]) -> list[Group]:
    """If the saving optimizer had no names, those that `get_state_dict` gave its parameters."""
    saved = [name for group in groups for name in group["param_names"]]
    keys = [key for group in groups for key in group["params"]]
    ours = [name for names in own for name in names]
    if not (are_numbers(saved) and all(isinstance(key, str) for key in keys)):
        return groups
    if are_numbers(ours) or matched(keys, ours) is None:
        return groups
    key_of = dict(zip(saved, keys))
    if not any(map(notes_of, groups)):  # see `misfiled`
        key_of = {name: key_of[str(position)] for position, name in enumerate(saved)}
    return [group | {"param_names": [key_of[n] for n in group["param_names"]]} for group in groups]


def _our_names(groups: list[Group], own: list[list[str]]) -> dict[str, str]:
    saved = [name for group in groups for name in group["param_names"]]
    ours = [name for names in own for name in names]
    if len(set(saved)) < len(saved):
        raise several_optimizers()
    if (names := matched(saved, ours)) is not None:
        return names
    are_indices = all(map(str.isdigit, saved + ours))  # as a ParameterList's, and so names
    if len(saved) != len(ours) or ((are_numbers(saved) or are_numbers(ours)) and not are_indices):
        _check_sizes(groups, own)
        return dict(zip(saved, ours))
    raise ValueError(
        f"The state_dict is for {pytrees.some(sorted(set(saved) - set(ours)))}, where this "
        f"optimizer has {pytrees.some(sorted(set(ours) - set(saved)))}. Rename them in each "
        "group's 'param_names', or delete that entry to load by position."
    )


def several_optimizers() -> ValueError:
    return ValueError(
        "The checkpoint holds several optimizers whose parameters have the same names. Load it "
        "with set_state_dict, or save each optimizer under a key of its own."
    )


def _sizes(groups: list[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _check_sizes(groups: list[Group], own: list[list[str]]) -> None:
    saved, ours = _sizes(groups), [len(names) for names in own]
    if saved != ours:
        raise ValueError(
            f"The state_dict has groups of {saved} parameters, and this optimizer of {ours}. Build "
            "it with the model and the chain that were saved."
        )

"""An optimizer's checkpoint: its notes, and whose each of its entries is.

`dcp.load` fails on any key that a file lacks, so a layout can never gain one, and torch takes
apart any container in it. So all else is JSON, in the value of each group's version key.
"""

import codecs
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import bare
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._checkpoint.flat import VERSION_KEY, check_known
from funcopt._checkpoint.names import are_numbers, matched
from funcopt.optim._checks import Group, names_in

VERSION = 2
_GROUPS, _STATE = "param_groups.", "state."
_REMEDY = "Build the optimizer with the model and the groups that were saved."


class Stamp(str):
    """The notes as text. The tensors of `shared` join it when it is pickled, so nothing syncs."""

    shared: dict[str, Tensor]

    @classmethod
    def of(cls, notes: dict[str, Any], shared: dict[str, Tensor]) -> "Stamp":
        stamp = cls(json.dumps({"version": VERSION, **notes}))
        stamp.shared = shared
        return stamp

    def __reduce_ex__(self, protocol: Any) -> Any:
        notes = json.loads(self) | {"shared": {key: x.tolist() for key, x in self.shared.items()}}
        return codecs.encode, (json.dumps(notes), "latin1")  # as `weights_only` reads any bytes


def notes_of(group: Group | None) -> dict[str, Any]:
    """Version 1 has none, and nor has torch's layout."""
    stamp = (group or {}).get(VERSION_KEY, 1)
    notes = json.loads(stamp) if isinstance(stamp, str | bytes) else {"version": stamp}
    check_known(notes.pop("version"))
    return notes | {"shared": stamp.shared} if isinstance(stamp, Stamp) else notes


class Saved(NamedTuple):
    """A checkpoint, in terms of the optimizer that loads it.

    Attributes:
        groups: For each of our groups, the saved one. An empty group may have None.
        notes: Their notes.
        listed: For each, our parameters in the order in which the notes list them.
        states: The entries of each parameter that the checkpoint delivers.
        is_sure: Whether `listed` is known. If not, it is our own order.
        others: What a user has put into `optimizer.state` under keys that are no parameters.
    """

    groups: list[Any]
    notes: list[dict[str, Any]]
    listed: list[list[Tensor]]
    states: dict[Tensor, dict[Any, Any]]
    is_sure: bool
    others: dict[Any, Any]


def of_no_parameter(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: x for key, x in state.items() if not isinstance(key, Tensor)}


def saved_groups(state_dict: Mapping[str, Any]) -> list[Group]:
    if not state_dict.get("param_groups") or "state" not in state_dict:
        raise ValueError(
            f"This dict has {pytrees.some(list(state_dict))}, so it is no optimizer's state_dict. "
            "Pass the one with 'state' and 'param_groups'. For a dict from funcopt.state_dict, "
            "assign optimizer.chain_state = funcopt.load_state_dict(optimizer.chain_state, flat)."
        )
    return list(state_dict["param_groups"])


def filled(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if group["params"]]


def is_from_set_state_dict(saved: Sequence[Group], groups: Sequence[Group]) -> bool:
    """It lists the model's names in our order, and leaves `param_names` as they were saved."""
    full, own = filled(saved), filled(groups)
    keys, ours = _keys(full), _names(own)
    if _sizes(full) != _sizes(own) or not all(isinstance(key, str) for key in keys):
        return False
    known = None if ours is None else matched(keys, ours)
    return known is None or [known[key] for key in keys] == ours


def match(saved: list[Group], state: Any, groups: Sequence[Group], in_order: bool) -> Saved:
    """Names decide where both sides have them, unless torch has put the keys `in_order`."""
    full, own = filled(saved), filled(groups)
    in_turn = [list(group["params"]) for group in own]
    by_name: list[Any] = []
    if in_order:
        by_name = [_by_name([theirs], [ours]) for theirs, ours in zip(full, own)]
        by_name = [None] * len(own) if are_numbers(_names(own) or []) else by_name
        keyed, listed = in_turn, [x[0] if x else mine for x, mine in zip(by_name, in_turn)]
    else:
        full = _with_models_names(full, own)
        keyed = listed = _by_name(full, own) or _by_group(full, own, len(saved), len(groups))
    states = {
        p: _delivered(state[key])
        for group, params in zip(full, keyed)
        for key, p in zip(group["params"], params)
        if key in state
    }
    members = {frozenset(map(id, params)): (g, params) for g, params in zip(full, listed)}
    empty: Any = iter([group for group in saved if not group["params"]])
    found: list[Any] = []
    for group in groups:
        if group["params"] and (ids := frozenset(map(id, group["params"]))) not in members:
            home = next(x for x in members if id(group["params"][0]) in x)
            moved = [n for n, p in zip(group["param_names"], group["params"]) if id(p) not in home]
            raise ValueError(
                "No group of the state_dict has just the parameters of our group "
                f"{pytrees.some(group['param_names'])}"
                + f", as it has {pytrees.some(moved)}, which the state_dict has in another group"
                * bool(moved)
                + f". {_REMEDY}"
            )
        found.append(members[ids] if group["params"] else (next(empty, None), []))
    theirs, listed = [group for group, _ in found], [params for _, params in found]
    others = {key: state[key] for key in state.keys() - _keys(full) if not isinstance(key, int)}
    return Saved(theirs, list(map(notes_of, theirs)), listed, states, all(by_name), others)


def _delivered(own: Mapping[Any, Any]) -> dict[Any, Any]:
    """A flattened dict comes back with {} for each entry that we have and it has not."""
    if dict not in map(type, own.values()):
        return dict(own)
    return {k: x for k, x in own.items() if not (type(x) is dict and not x)}


def _keys(groups: Sequence[Group]) -> list[Any]:
    return [key for group in groups for key in group["params"]]


def _sizes(groups: Sequence[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _names(groups: Sequence[Group]) -> list[str] | None:
    """Those of all their parameters, if they have any."""
    names = list(map(names_in, groups))
    return [name for own in names for name in own or ()] if all(names) else None


def _by_name(full: Sequence[Group], own: Sequence[Group]) -> list[list[Tensor]] | None:
    """For each saved group, our parameters in its order."""
    theirs, ours = _names(full), _names(own)
    if not (theirs and ours and len({*ours}) == len(ours) == len(theirs)):
        return None
    params, names = dict(zip(ours, _keys(own))), matched(theirs, ours)
    return names and [[params[names[n]] for n in group["param_names"]] for group in full]  # type: ignore[return-value]


def _by_group(full: list[Group], own: list[Group], *counts: int) -> list[list[Tensor]]:
    """The same, where names are missing, or are unique only within a group."""
    theirs, ours = _names(full) or [], _names(own) or []
    if len(full) != len(own):
        if len(set(theirs)) < len(theirs) and len(set(ours)) == len(ours) > 0:
            raise _several_optimizers()
        raise other_groups(*counts)
    for number, (size, wanted) in enumerate(zip(_sizes(full), _sizes(own))):
        if size != wanted:
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {number} has {size} parameters there, and {wanted} "
                f"here. The state_dict has groups of {_sizes(full)} parameters. {_REMEDY}"
            )
    are_indices = all(str(name).isdigit() for name in theirs + ours)  # as a ParameterList's
    in_turn = not (theirs and ours) or (not are_indices and any(map(are_numbers, (theirs, ours))))
    found = []
    for number, (saved, group) in enumerate(zip(full, own)):
        if in_turn or names_in(saved) == names_in(group):
            found.append(list(group["params"]))
        elif named := _by_name([saved], [group]):
            found += named
        else:
            a, b = ({*x["param_names"]} for x in (saved, group))
            raise ValueError(
                f"Group {number} of the state_dict is for {pytrees.some(sorted(a - b))}, where "
                f"this optimizer has {pytrees.some(sorted(b - a))}. Rename them in its "
                "'param_names', or delete that entry to load by position."
            )
    return found


def other_groups(theirs: int, ours: int) -> ValueError:
    return ValueError(
        f"loaded state dict has a different number of parameter groups: {theirs}, where this "
        f"optimizer has {ours}. {_REMEDY}"
    )


def _with_models_names(full: list[Group], own: list[Group]) -> list[Group]:
    """With the names that `get_state_dict` gave the parameters, if the saved ones are not ours."""
    keys, ours = _keys(full), _names(own)
    if not ours or are_numbers(ours) or not all(isinstance(key, str) for key in keys):
        return full
    if _by_name(full, own) or matched(keys, ours) is None:
        return full
    return [group | {"param_names": list(group["params"])} for group in full]


def outline(checkpoint: Checkpoint, ours: list[str], option: str) -> dict[str, Any]:
    """The saved dict, with each tensor of the state replaced by its name in the checkpoint."""
    names = [name for name in checkpoint.names if name.startswith(_GROUPS)]
    stamp = f".{option}"  # a key that each group has
    ids = [name[len(_GROUPS) : -len(stamp)] for name in names if name.endswith(stamp)]
    checkpoint.require(bool(ids), rf"{_GROUPS}.*{stamp}", "get_state_dict or Optimizer.state_dict")
    groups = list(_by_id(checkpoint.values(names), _GROUPS, ids).items())
    found = [g for _, g in groups] if "params" in groups[0][1] else _unflattened(groups)
    # The file may hold the groups of other optimizers, or of other stages of a pipeline.
    wanted = {bare(name) for name in ours}
    others = [g for g in found if g["params"] and wanted.isdisjoint(_bare_names(g))]
    if ours and len(others) < sum(bool(group["params"]) for group in found):
        found = [group for group in found if all(group is not other for other in others)]
    keys = {str(key): key for group in found for key in group["params"]}
    tensors = {name: name for name in checkpoint.names if name.startswith(_STATE)}
    state = {keys[key]: entries for key, entries in _by_id(tensors, _STATE, list(keys)).items()}
    if not any(map(notes_of, found)) and sum(map(bool, state.values())) > 1:
        state = {key: entries for key, entries in state.items() if entries}  # the rest were frozen
    return {"state": state, "param_groups": found}


def _bare_names(group: Group) -> list[str]:
    names = (*group.get("param_names", ()), *group["params"])
    return [bare(name) for name in names if isinstance(name, str)]


def _by_id(values: dict[str, Any], prefix: str, ids: list[str]) -> dict[str, dict[str, Any]]:
    """Split each `prefix + id + "." + key`, where both the id and the key may hold dots."""
    found: dict[str, dict[str, Any]] = {name: {} for name in ids}
    for name, value in values.items():
        parts = name.removeprefix(prefix).split(".")
        for cut in range(len(parts) - 1, 0, -1):
            if (owner := pytrees.dotted(parts[:cut])) in found:
                found[owner][pytrees.dotted(parts[cut:])] = value
                break
    return found


def _unflattened(by_parameter: list[tuple[str, Group]]) -> list[Group]:
    """Flattening repeats a group's settings under each of its `params`, in their order."""
    groups: dict[tuple[str, ...], Group] = {}
    for key, settings in by_parameter:
        if "param_names" not in settings:
            raise ValueError(
                "The checkpoint is flattened, and its groups have no names. Load it with torch's "
                "get_state_dict, dcp.load and set_state_dict."
            )
        group = groups.setdefault(tuple(settings["param_names"]), settings | {"params": []})
        group["params"].append(key)
        if len(group["params"]) > len(group["param_names"]):
            raise _several_optimizers()
    return list(groups.values())


def _several_optimizers() -> ValueError:
    return ValueError(
        "The checkpoint holds several optimizers whose parameters have the same names. Load it "
        "with set_state_dict, or save each optimizer under a key of its own."
    )

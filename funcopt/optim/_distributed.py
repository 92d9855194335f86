"""Finding an optimizer's `state_dict` in a distributed checkpoint, flattened or not."""

from typing import Any

from funcopt._base import pytrees
from funcopt._base.pytrees import bare
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._checkpoint.flat import VERSION_KEY
from funcopt.optim._group_checks import Group
from funcopt.optim._matching import several_optimizers
from funcopt.optim._notes import parsed

_GROUPS, _STATE = "param_groups.", "state."


def outline(checkpoint: Checkpoint, ours: list[str]) -> dict[str, Any]:
    """The saved dict, with each tensor of the state replaced by its name in the checkpoint."""
    stamp = f".{VERSION_KEY}"
    names = [name for name in checkpoint.names if name.startswith(_GROUPS)]
    ids = [name[len(_GROUPS) : -len(stamp)] for name in names if name.endswith(stamp)]
    checkpoint.require(bool(ids), rf"{_GROUPS}.*{stamp}", "get_state_dict or Optimizer.state_dict")
    groups = list(_by_id(checkpoint.values(names), _GROUPS, ids).items())
    found = [g for _, g in groups] if "params" in groups[0][1] else _unflattened(groups)
    # The file may hold the groups of other optimizers, or of other stages of a pipeline.
    wanted = {bare(name) for name in ours}
    others = [g for g in found if g["params"] and wanted.isdisjoint(_names(g))]
    if ours and len(others) < sum(bool(group["params"]) for group in found):
        found = [group for group in found if all(group is not other for other in others)]
    keys = {str(key): key for group in found for key in group["params"]}
    tensors = {name: name for name in checkpoint.names if name.startswith(_STATE)}
    state = {keys[key]: entries for key, entries in _by_id(tensors, _STATE, list(keys)).items()}
    if (
        not any(parsed(group[VERSION_KEY]) for group in found)
        and sum(map(bool, state.values())) > 1
    ):
        state = {key: entries for key, entries in state.items() if entries}  # the rest were frozen
    return {"state": state, "param_groups": found}


def _names(group: Group) -> list[str]:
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
            raise several_optimizers()
    return list(groups.values())

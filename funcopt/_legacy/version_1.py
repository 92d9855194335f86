"""An `Optimizer`'s checkpoints of format version 1, which have no notes.

That version numbered the parameters in the model's order, and `get_state_dict` named the numbers in
the order of the groups. So the state of the model's i-th parameter lies under the name of the
groups' i-th. As saved, each group's `params` and `param_names` show this side by side.
`set_state_dict` replaces `params`, and hands each group the settings of whichever saved group holds
its names.
"""

import math
import warnings
from typing import Any, TypeAlias

from funcopt._base import pytrees
from funcopt._checkpoint.windows import split_key

Group: TypeAlias = dict[str, Any]
# Our names in the model's order, each with the keys that its state needs, or None if it is frozen.
Held: TypeAlias = dict[str, set[str] | None]

_LOST = "lost settings"  # marks a group between `recovered` and `check_rates`
_FAULT = (
    "funcopt 0.1.0 filed this state under wrong names, as its groups were out of the model's order"
)
_REMEDY = (
    "Pass the saved dict straight to Optimizer.load_state_dict, or read its directory with "
    "Optimizer.load_distributed_checkpoint."
)


def recovered(
    groups: list[Group],
    state: dict[str, Any],
    renamed: dict[str, str] | None,
    own: list[list[str]],
    held: Held,
) -> list[Group]:
    """The groups as saved, if they look as a misfiled checkpoint of this optimizer would."""
    ours = [name for names in own for name in names]
    key_of = dict(zip(ours, [key for group in groups for key in group["params"]]))
    filed_under = dict(zip(held, ours))
    member = {name: index for index, names in enumerate(own) for name in names}
    holder = {filed_under[name]: index for name, index in member.items()}
    # The saved group from which each of ours gets its settings, in torch's two layouts.
    nested: list[int | None] = [None] * len(own)
    for index, names in enumerate(own):
        nested[max(member[filed_under[name]] for name in names)] = index
    flattened: list[int | None] = [holder[names[0]] for names in own]
    seen = [[(renamed or {}).get(n) for n in group.get("param_names", ())] for group in groups]
    fitting = [x for x in (nested, flattened) if seen == [[] if i is None else own[i] for i in x]]
    if not fitting:
        raise regrouped(own[0])
    for name, needed in held.items():
        # A flattened entry that it could not find is {}, or in newer versions absent.
        entries = state.get(key_of[filed_under[name]], {} if needed == set() else {"": {}})
        lacking = (needed or set()) - {split_key(key)[0] for key in entries}
        if lacking or any(isinstance(x, dict) for x in entries.values()):
            raise ValueError(f"{_FAULT}, and set_state_dict has dropped part of it. {_REMEDY}")
    settings = dict(zip(fitting[0], groups))
    return [
        settings.get(index, {_LOST: True})
        | {"param_names": names, "params": [key_of[filed_under[name]] for name in names]}
        for index, names in enumerate(own)
    ]


def check_rates(rows: list[tuple[Any, Any, Group, Any]]) -> None:
    """A group whose settings were dropped keeps its rate, if the state shows that it is right.

    Each row has a group's tie, the saved group, ours, and the rate that its state last used. That
    is the saved one unless a scheduler has moved on.
    """
    lost = [tie for tie, group, *_ in rows if group and group.pop(_LOST, False)]
    for tie, group, ours, used in rows if any(tie.is_driven for tie in lost) else ():
        if group and tie.names and tie.is_driven:
            lr = (ours if tie in lost else group)["lr"]
            if "initial_lr" in group or used is None or not math.isclose(lr, used, rel_tol=1e-6):
                raise ValueError(
                    f"{_FAULT}, and set_state_dict has dropped the rate of the group of "
                    f"{pytrees.some(lost[0].names)}. {_REMEDY}"
                )


def was_record(names: list[str], saved: Group, ours: Group, used: Any) -> bool:
    """Whether a saved rate only reported a schedule. If so, it is, to the bit, the last `used`."""
    lr = saved.get("lr")
    if lr is None or used is None or float(lr) != float(used) or float(lr) == float(ours["lr"]):
        return False
    if "initial_lr" in saved:
        if float(saved["initial_lr"]) != float(ours.get("initial_lr") or ours["lr"]):
            return True
        if "initial_lr" in ours:  # a scheduler that starts where the saved one did
            return False
    warnings.warn(
        f"The checkpoint sets the rate of {pytrees.some(names, 3)} to {float(lr):g}. If "
        "that is only where a schedule in its chain had got to, set param_groups[i]['lr'].",
        stacklevel=5,
    )
    return False


def with_models_names(groups: list[Group]) -> list[Group]:
    """Of an optimizer that had only numbers for names, after `get_state_dict`."""
    saved = [name for group in groups for name in group["param_names"]]
    key_of = dict(zip(saved, [key for group in groups for key in group["params"]]))
    key_of = {name: key_of[str(position)] for position, name in enumerate(saved)}
    return [group | {"param_names": [key_of[n] for n in group["param_names"]]} for group in groups]


def regrouped(names: list[str]) -> ValueError:
    return ValueError(
        f"After set_state_dict, the group of {pytrees.some(names)} cannot be matched to a saved "
        f"one. Either the groups differ from those saved, or {_FAULT}. {_REMEDY}"
    )

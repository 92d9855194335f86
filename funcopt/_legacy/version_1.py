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
from funcopt._checkpoint.names import are_numbers, matched
from funcopt._checkpoint.windows import split_key

Group: TypeAlias = dict[str, Any]
# Our names in the model's order, each with the keys that its state needs, or None if it is frozen.
Held: TypeAlias = dict[str, set[str] | None]

_LOST = "lost settings"  # marks a group between `refiled` and `records`
_FAULT = (
    "funcopt 0.1.0 filed this state under wrong names, as its groups were out of the model's order"
)
_REMEDY = (
    "Pass the saved dict straight to Optimizer.load_state_dict, or read its directory with "
    "Optimizer.load_distributed_checkpoint."
)


def refiled(
    groups: list[Group], state: Any, own: list[list[str]], held: Held, in_order: bool
) -> tuple[list[Group], bool]:
    """Groups that name each parameter's state rightly, and whether that is still `in_order`."""
    ours = [name for names in own for name in names]
    theirs = [name for group in groups for name in group.get("param_names", ())]
    keys = [key for group in groups for key in group["params"]]
    if in_order and ours != list(held):
        return _recovered(groups, state, matched(theirs, ours, partly=True), own, held), False
    is_numbered = theirs and are_numbers(theirs) and not are_numbers(ours)
    if not in_order and is_numbered and {*map(type, keys)} == {str} and matched(keys, ours):
        # `get_state_dict` has given names to an optimizer that had only numbers.
        key_of = dict(zip(theirs, keys))
        key_of = {name: key_of[str(position)] for position, name in enumerate(theirs)}
        groups = [g | {"param_names": [key_of[n] for n in g["param_names"]]} for g in groups]
    return groups, in_order


def check_groups(groups: list[Group], own: list[list[str]]) -> None:
    """After `set_state_dict`, each group must have got the settings of one with its parameters."""
    ours = [name for names in own for name in names]
    seen = [group.get("param_names", ()) for group in groups]
    renamed = matched([name for names in seen for name in names], ours, partly=True)
    for listed, names in zip(seen, own) if any(seen) else ():
        is_known = renamed and not are_numbers(ours)
        if not listed or (is_known and {(renamed or {})[n] for n in listed} != set(names)):
            raise _regrouped(names)


def _recovered(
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
        raise _regrouped(own[0])
    for name, needed in held.items():
        # A flattened entry that it could not find is {}, or in newer versions absent.
        entries = state.get(key_of[filed_under[name]], {} if needed == set() else {"": {}})
        lacking = {split_key(k)[0] for k in needed or ()} - {split_key(k)[0] for k in entries}
        if lacking or any(isinstance(x, dict) for x in entries.values()):
            raise ValueError(f"{_FAULT}, and set_state_dict has dropped part of it. {_REMEDY}")
    settings = dict(zip(fitting[0], groups))
    return [
        settings.get(index, {_LOST: True})
        | {"param_names": names, "params": [key_of[filed_under[name]] for name in names]}
        for index, names in enumerate(own)
    ]


def records(rows: list[tuple[Any, Any, Group, Any]]) -> list[bool]:
    """Whether each saved rate only reported a schedule.

    Each row has a group's tie, the saved group, ours, and the rate that its state last used. That
    is the saved one unless a scheduler has moved on. So a group whose settings were dropped keeps
    its rate, if the state shows that it is right.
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
    return [not tie.is_driven or _was_record(tie.names, x or {}, *rest) for tie, x, *rest in rows]


def _was_record(names: list[str], saved: Group, ours: Group, used: Any) -> bool:
    """A schedule's "lr" is, to the bit, the rate last `used`."""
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


def _regrouped(names: list[str]) -> ValueError:
    return ValueError(
        f"After set_state_dict, the group of {pytrees.some(names)} cannot be matched to a saved "
        f"one. Either the groups differ from those saved, or {_FAULT}. {_REMEDY}"
    )

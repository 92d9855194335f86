"""Version 1 checkpoints that went through `get_state_dict` with groups out of the model's order.

That version numbered the parameters in the model's order, and torch named the numbers in the order
of the groups. So the state of the model's i-th parameter lies under the name of the groups' i-th.
As saved, each group's `params` and `param_names` show this side by side. `set_state_dict` replaces
`params`, and hands each group the settings of whichever saved group holds its names.
"""

import math
from typing import Any, TypeAlias

from funcopt._base import pytrees
from funcopt._checkpoint.windows import split_key
from funcopt.optim._binding import Binding
from funcopt.optim._group_checks import Group
from funcopt.optim._groups import Tie
from funcopt.optim._saving import Saved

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


def check_rates(saved: Saved, ties: list[Tie], groups: list[Group], binding: Binding) -> None:
    """A group whose settings were dropped keeps its rate, if the state shows that it is right.

    The state has each rate as last used. That is the saved one unless a scheduler has moved on.
    """
    lost = [tie for tie, group in zip(ties, saved.groups) if group and group.pop(_LOST, False)]
    if not any(tie.is_driven(binding.rates) for tie in lost):
        return
    entries = {key: x for own in saved.states.values() for key, x in own.items()}
    for tie, group, ours in zip(ties, saved.groups, groups):
        if group and tie.rate is not None and (rate := binding.rates[tie.rate]).is_constant:
            used = None if rate.position is None else entries.get(binding.homes[rate.position][1])
            lr = (ours if tie in lost else group)["lr"]
            if "initial_lr" in group or used is None or not math.isclose(lr, used, rel_tol=1e-6):
                raise ValueError(
                    f"{_FAULT}, and set_state_dict has dropped the rate of the group of "
                    f"{pytrees.some(lost[0].names)}. {_REMEDY}"
                )


def regrouped(names: list[str]) -> ValueError:
    return ValueError(
        f"After set_state_dict, the group of {pytrees.some(names)} cannot be matched to a saved "
        f"one. Either the groups differ from those saved, or {_FAULT}. {_REMEDY}"
    )

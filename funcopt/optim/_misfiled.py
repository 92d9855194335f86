"""Version 1 checkpoints that went through `get_state_dict` with groups out of the model's order.

That version numbered the parameters in the model's order, and torch named the numbers in the order
of the groups. So the state of the model's i-th parameter lies under the name of the groups' i-th.
As saved, each group's `params` and `param_names` show this side by side. `set_state_dict` replaces
`params`, and hands each group the settings of whichever saved group holds its names.
"""

import warnings
from typing import Any

from funcopt._base import pytrees
from funcopt.optim._group_checks import Group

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
    order: list[str],
) -> list[Group]:
    """The groups as saved, if they look as a misfiled checkpoint of this optimizer would."""
    ours = [name for names in own for name in names]
    key_of = dict(zip(ours, [key for group in groups for key in group["params"]]))
    filed_under = dict(zip(order, ours))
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
    entries = [x for key in key_of.values() for x in state.get(key, {"": {}}).values()]
    if any(isinstance(x, dict) for x in entries):
        raise ValueError(f"{_FAULT}, and set_state_dict has dropped part of it. {_REMEDY}")
    settings = dict(zip(fitting[0], groups))
    if lost := [names[0] for index, names in enumerate(own) if index not in settings]:
        warnings.warn(
            f"{_FAULT}. The state is recovered, but set_state_dict has dropped the settings of "
            f"the groups of {pytrees.some(lost)}, which keep their present rates. {_REMEDY}",
            stacklevel=5,
        )
    return [
        settings.get(index, {})
        | {"param_names": names, "params": [key_of[filed_under[name]] for name in names]}
        for index, names in enumerate(own)
    ]


def regrouped(names: list[str]) -> ValueError:
    return ValueError(
        f"After set_state_dict, the group of {pytrees.some(names)} cannot be matched to a saved "
        f"one. Either the groups differ from those saved, or {_FAULT}. {_REMEDY}"
    )

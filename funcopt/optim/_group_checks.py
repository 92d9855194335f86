"""Checks of parameter groups, and of a checkpoint's against an optimizer's."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._checkpoint.flat import VERSION_KEY
from funcopt.optim._naming import matched

Group: TypeAlias = dict[str, Any]

_TORCH_SPELLINGS = {"learning_rate": "lr", "wd": "weight_decay", "epsilon": "eps"} | dict.fromkeys(
    ("b1", "b2", "beta1", "beta2"), "betas"
)
_FOR_ALL_GROUPS = ("max_grad_norm", "before")


def parameter_name(groups: Sequence[Group], group: int, position: int) -> str:
    names = groups[group].get("param_names", ())
    known = len(names) == len(groups[group]["params"])
    return f"parameter {names[position] if known else position!r} of group {group}"


def listed(group: Any, groups: Sequence[Group]) -> None:
    """Before a group joins `groups`: list its parameters, and refuse one that they have."""
    if not isinstance(group, dict) or isinstance(group.get("params"), set):
        return  # torch says what is wrong
    if "params" not in group:
        raise KeyError(f"Group {len(groups)} has no 'params'. Put its parameters under that key.")
    given = group["params"]
    group["params"] = [given] if isinstance(given, Tensor) else list(given)
    homes = {id(p): number for number, other in enumerate(groups) for p in other["params"]}
    for position, item in enumerate(group["params"]):
        name, p = item if isinstance(item, tuple) and len(item) == 2 else (position, item)
        if id(p) in homes:
            raise ValueError(
                f"some parameters appear in more than one parameter group: parameter {name!r} of "
                f"group {len(groups)} is also in group {homes[id(p)]}. Keep it in one; tied "
                "weights are one parameter."
            )
    for name in _FOR_ALL_GROUPS:
        if group.get(name) is not None:
            raise ValueError(
                f"Group {len(groups)} has `{name}`, which acts on all groups together. Pass it to "
                "the optimizer. Under ZeroRedundancyOptimizer, where each rank's optimizer has "
                "only some of the parameters, call torch.nn.utils.clip_grad_norm_ instead."
            )


def meant(key: Any, options: Collection[str]) -> str | None:
    """The option of which `key` is a misspelling. A name built on one, as "max_lr" is, is none."""
    word = str(key).lower()
    if key in options or any(f"_{x}_" in f"_{word}_" and x != word for x in options):
        return None
    close = difflib.get_close_matches(word, options, cutoff=0.85)
    return next((x for x in (_TORCH_SPELLINGS.get(word), *close) if x in options), None)


def unknown_option(where: str, key: Any, options: Collection[str], otherwise: str = "") -> str:
    if key == "max_grad_norm":
        return f"{where} has no option {key!r}. Pass before=funcopt.clip_by_global_norm(...)."
    guess = meant(key, options)
    remedy = f"Write {guess!r}" if guess else f"The options are {', '.join(options)}"
    return f"{where} has the unknown option {key!r}. {remedy}.{otherwise}"


def aligned(state_dict: Mapping[str, Any], groups: Sequence[Group]) -> dict[str, Any]:
    """The checkpoint with its parameters in our order: by name, if both sides have names."""
    if "param_groups" not in state_dict or "state" not in state_dict:
        raise ValueError(
            f"This dict has {pytrees.some(list(state_dict))}, so it is no optimizer's state_dict. "
            "Pass the one with 'state' and 'param_groups'."
        )
    saved = state_dict["param_groups"]
    remedy = "Build the optimizer with the model and the groups that were saved."
    if len(saved) != len(groups):
        raise ValueError(
            f"loaded state dict has a different number of parameter groups: {len(saved)}, where "
            f"this optimizer has {len(groups)}. {remedy}"
        )
    for number, (theirs, ours) in enumerate(zip(saved, groups)):
        if len(theirs["params"]) != len(ours["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {number} has {len(theirs['params'])} parameters there, "
                f"and {len(ours['params'])} here. {remedy}"
            )
    lined_up = _by_keys(saved, groups) or map(_by_name, range(len(saved)), saved, groups)
    return {**state_dict, "param_groups": list(lined_up)}


def _by_keys(saved: Sequence[Group], groups: Sequence[Group]) -> list[Group] | None:
    """`get_state_dict` lists a group's parameters by the model's names, which may be ours too."""
    keys = [key for group in saved for key in group["params"]]
    ours = [name for group in groups for name in group.get("param_names", ())]
    if len(ours) != len(keys) or not all(isinstance(key, str) for key in keys):
        return None
    if len(set(ours)) < len(ours) or (names := matched(keys, ours)) is None:
        return None
    found = []
    for number, (theirs, group) in enumerate(zip(saved, groups)):
        key_of, own = {names[key]: key for key in theirs["params"]}, group.get("param_names", [])
        if moved := [name for name in own if name not in key_of]:
            raise ValueError(
                f"Group {number} has {pytrees.some(moved)}, which the state_dict has in another "
                "group. Build the optimizer with the groups that were saved."
            )
        found.append(theirs | {"params": [key_of[name] for name in own], "param_names": own})
    return found


def _by_name(number: int, saved: Group, group: Group) -> Group:
    keys, theirs, ours = saved["params"], saved.get("param_names"), group.get("param_names")
    if not theirs or not ours or len(theirs) != len(keys) or len(ours) != len(keys):
        return saved
    if theirs == ours or all(isinstance(key, str) for key in keys):  # `set_state_dict` has matched
        return saved | {"param_names": ours}
    if (names := matched(theirs, ours)) is None:
        raise ValueError(
            f"Group {number} of the state_dict is for {pytrees.some(sorted({*theirs} - {*ours}))}, "
            f"where this optimizer has {pytrees.some(sorted({*ours} - {*theirs}))}. Rename them "
            "in its 'param_names', or delete that entry to load by position."
        )
    key_of = {names[name]: key for name, key in zip(theirs, keys)}
    return saved | {"params": [key_of[name] for name in ours], "param_names": ours}


def check_not_swapped(optimizer: torch.optim.Optimizer, shown_in: Any) -> None:
    """`shown_in` was `optimizer.state`. A group with text for a version is a state_dict's."""
    is_stamped = isinstance(optimizer.param_groups[0].get(VERSION_KEY), str | bytes)
    if is_stamped and shown_in is not None and shown_in is not optimizer.state:
        raise RuntimeError(
            "A state_dict has been swapped in, as by swap_in_optimizer_params_and_state, but a "
            "funcopt.Optimizer cannot advance its counts in place. To step other parameters and "
            "state, call funcopt.step, or use a class such as funcopt.optim.AdamW."
        )


def is_plain(value: Any, *, tensors: bool = True) -> bool:
    """Whether `torch.load(weights_only=True)` reads it, as it does no schedule or mask."""
    if type(value) in (tuple, list):
        return all(is_plain(x, tensors=tensors) for x in value)
    is_number = isinstance(value, int | float) or (tensors and isinstance(value, Tensor))
    return value is None or is_number or isinstance(value, str | torch.dtype)

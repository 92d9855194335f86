"""Checks of the parameters and the groups that an optimizer is given."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._checkpoint.flat import VERSION_KEY

Group: TypeAlias = dict[str, Any]

LAYOUTS = ("layout", "muon_weight_dimension_numbers")  # the factories' names for one
_TORCH_SPELLINGS = {"learning_rate": "lr", "wd": "weight_decay", "epsilon": "eps"} | dict.fromkeys(
    ("b1", "b2", "beta1", "beta2"), "betas"
)
_FOR_ALL_GROUPS = ("max_grad_norm", "before")
_FOR_GOOD = (
    "state_bits",
    "rounding",
    "in_backward",
    "skip_nonfinite",
    "skip_spikes",
    "track_norms",
)
# A key like these is meant to act, whichever optimizer it is given to.
_TORCH_OPTIONS = (
    *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "alpha"),
    *("amsgrad", "centered", "maximize", "lr_decay", "ns_steps", "ns_coefficients"),
    *("adjust_lr_fn", "adamw_lr", "adamw_lr_ratio", "adamw_eps"),
)


def named(given: Any, argument: str) -> dict[str, Tensor]:
    """Parameters by name, from a module, a dict, pairs, or tensors that are then numbered."""
    remedy = "Pass the model, or model.named_parameters()."
    if isinstance(given, torch.nn.Module):
        given = given.named_parameters()
    elif isinstance(given, Mapping):
        given = given.items()
    elif isinstance(given, (Tensor, set, str)) or not isinstance(given, Iterable):
        raise TypeError(f"`{argument}` is a {type(given).__name__}. {remedy}")
    found: dict[str, Tensor] = {}
    for index, item in enumerate(given):
        if isinstance(item, Mapping):
            raise TypeError(
                f"`{argument}` holds parameter groups. To keep them, pass a factory, as in "
                "Optimizer(groups, funcopt.adamw, lr=1e-3). A finished chain takes the model, and "
                "has partition(...) or mask=match(...) for groups."
            )
        name, p = item if isinstance(item, tuple) and len(item) == 2 else (str(index), item)
        where = pytrees.describe(argument, [name])
        if not isinstance(name, str) or not isinstance(p, Tensor):
            raise TypeError(f"{where} is no tensor with a string for its name. {remedy}")
        if isinstance(p, torch.nn.UninitializedParameter):
            raise ValueError(f"{where} has no shape yet. Run a lazy module once before this.")
        if name in found:
            raise ValueError(f"{where} is given twice. Put the models in one nn.ModuleDict.")
        found[name] = p
    if not found:
        raise ValueError(
            f"`{argument}` is empty, as an iterator is once it has been used. {remedy}"
        )
    return found


def parameters_in(*arguments: Any) -> Any:
    """The first that is given, in a form that can be read twice."""
    given = from_config(next((x for x in arguments if x is not None), None))
    return list(given) if isinstance(given, Iterator) else given


def keys_of_groups(given: Any) -> set[Any]:
    items = given if isinstance(given, list | tuple) else ()
    return {key for x in items if isinstance(x, dict) for key in x}


def each_once(groups: Sequence[Group]) -> Iterator[tuple[int, int, Tensor]]:
    """The group, position and tensor of each parameter. torch lets one, or a group, repeat."""
    seen: dict[int, int] = {}
    for number, group in enumerate(groups):
        for position, p in enumerate(group["params"]):
            if id(p) not in seen:
                yield number, position, p
            if groups[first := seen.setdefault(id(p), number)] is not group:
                raise ValueError(
                    f"{parameter_name(groups, number, position)} is also in group {first}. "
                    "Keep it in one group."
                )


def names_in(group: Group) -> list[Any] | None:
    names = group.get("param_names")
    return list(names) if names and len(names) == len(group["params"]) else None


def parameter_name(groups: Sequence[Group], group: int, position: int) -> str:
    names = names_in(groups[group])
    return f"parameter {names[position] if names else position!r} of group {group}"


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


def check_known(where: str, keys: Iterable[Any], own: Collection[str]) -> None:
    """Refuse another optimizer's option, or a misspelt one. Any other key is the user's own."""
    for key in [key for key in keys if key not in own and not str(key).startswith("_")]:
        # MuonAdamW and its kin have two parts, but few options for just one of them.
        is_split = not set(own).isdisjoint(LAYOUTS)
        bare = re.sub("^(adamw?|muon)_", "", str(key)) if is_split else key
        if guess := meant(key, (*_FOR_GOOD, *_FOR_ALL_GROUPS, *["use_muon"] * is_split)):
            raise ValueError(unknown_option(where, key, [guess]))
        if bare in _TORCH_OPTIONS or meant(bare, (*own, *_TORCH_OPTIONS)):
            raise ValueError(unknown_option(where, key, own))


def from_config(value: Any) -> Any:
    """Hydra passes OmegaConf's containers, which a checkpoint cannot hold."""
    if not type(value).__module__.startswith("omegaconf."):
        return value
    if isinstance(value, Mapping):
        return {key: from_config(x) for key, x in value.items()}
    items = list(map(from_config, value))
    is_pair = len(items) == 2 and isinstance(items[0], str) and isinstance(items[1], Tensor)
    return tuple(items) if is_pair else items  # as `named_parameters` gave it


def check_keys(number: int, group: Group, own: Collection[str], known: Any, options: Any) -> None:
    """Refuse a key that is meant to act and would not. `known` are those accepted earlier."""
    check_known(f"Group {number}", [key for key in group if key not in known], own)
    for name in _FOR_GOOD:
        if name in group and name not in own and group[name] != getattr(options, name):
            raise ValueError(
                f"Group {number} has its own `{name}`, which holds for all groups. Pass it "
                "to the optimizer, or use one optimizer for each value."
            )
    for name in _FOR_ALL_GROUPS:
        if group.get(name) is not None and name not in own:
            raise ValueError(
                f"Group {number} has `{name}`, which acts on all groups together. Pass it to "
                "the optimizer. Under ZeroRedundancyOptimizer, where each rank's optimizer has "
                "only some of the parameters, call torch.nn.utils.clip_grad_norm_ instead."
            )


def check_betas(betas: Any) -> Sequence[Any]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ValueError(f"`betas` is {betas!r}. Pass two numbers, as in (0.9, 0.999).")
    return betas


def meant(key: Any, options: Collection[str]) -> str | None:
    """The option of which `key` is a misspelling. A name built on one, as "max_lr" is, is none."""
    word = str(key).lower()
    if (
        key in options
        or key == "params"
        or any(f"_{x}_" in f"_{word}_" and x != word for x in options)
    ):
        return None
    close = difflib.get_close_matches(word, options, cutoff=0.85)
    return next((x for x in (_TORCH_SPELLINGS.get(word), *close) if x in options), None)


def unknown_option(where: str, key: Any, options: Collection[str]) -> str:
    guess = meant(key, options)
    remedy = f"Write {guess!r}" if guess else f"The options are {', '.join(options)}"
    return f"{where} has the unknown option {key!r}. {remedy}."


def check_not_swapped(optimizer: torch.optim.Optimizer, shown_in: int | None) -> None:
    """`shown_in` was the state's id. A group with text for a version is a state_dict's."""
    is_stamped = isinstance(optimizer.param_groups[0].get(VERSION_KEY), str | bytes)
    if is_stamped and shown_in not in (None, id(optimizer.state)):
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

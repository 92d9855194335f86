"""The ways in which parameters may be given, and in which their names may differ."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import bare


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


def are_numbers(names: list[str]) -> bool:
    """Whether these are what `named` gives to parameters that have no names."""
    return set(names) == set(map(str, range(len(names))))


def matched(theirs: list[str], ours: list[str], *, partly: bool = False) -> dict[str, str] | None:
    """Our name for each of theirs, or None. With `partly`, ours may be more.

    Wrappers' names are passed over, and so is a prefix that all of one side have, as when a
    trainer holds the model in an attribute.
    """
    for spell in (str, bare):
        for prefix, stem in [("", ""), *_prefixes(theirs, ours, spell)]:
            known = {prefix + spell(name): name for name in ours}
            found = {name: known.get(stem + spell(name)) for name in theirs}
            hits = set(found.values()) - {None}
            if len(hits) == len(found) and (partly or len(hits) == len(ours)):
                return found  # type: ignore[return-value]
    return None


def _prefixes(
    theirs: list[str], ours: list[str], spell: Callable[[str], str]
) -> Iterator[tuple[str, str]]:
    """What to put before our names, or before theirs, that the other side's all begin with."""
    for side, names in enumerate((theirs, ours)):
        prefix = ""
        for column in zip(*[spell(name).split(".")[:-1] for name in names]):
            if len(set(column)) > 1:
                break
            prefix += f"{column[0]}."
            yield ("", prefix) if side else (prefix, "")

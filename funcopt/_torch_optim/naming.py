"""The ways in which parameters may be given."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt import _trees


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
                f"`{argument}` holds parameter groups. {remedy} Put the groups in the chain, with "
                "partition(...) or mask=match(...)."
            )
        name, p = item if isinstance(item, tuple) and len(item) == 2 else (str(index), item)
        where = _trees.describe(argument, [name])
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

"""Reading what a place holds now. None of these runs a user's property."""

import random
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base import pytrees

ABSENT = object()


def fields(x: Any) -> dict[str, Any]:
    """An object's own attributes, wherever it keeps them."""
    slots = [name for base in type(x).__mro__ for name in vars(base).get("__slots__", ())]
    own = {name: getattr(x, name) for name in slots if name[:2] != "__" and hasattr(x, name)}
    return own | dict(getattr(x, "__dict__", ()))


def function(definition: Any) -> Any:
    """The function behind a class's method or property, or None."""
    for name in ("fget", "func", "__func__") if hasattr(type(definition), "__get__") else ():
        definition = getattr(definition, name, definition)
    return definition if isinstance(definition, FunctionType) else None


def is_registered(x: Any) -> bool:
    """Whether it is a tree only by its registration. As a mask it is read whole, by no code."""
    return not isinstance(x, dict | list | tuple) and pytrees.children(x) is not None


def entries(x: Any, is_mapping: bool) -> tuple[Any, ...]:
    if not is_mapping and is_registered(x) and (below := pytrees.children(x)):
        return *below[0], *below[1]
    if isinstance(x, np.ndarray):
        return x.dtype.str, x.shape, *(x.ravel() if x.dtype == object else [x.tobytes()])
    return (*x, *x.values()) if is_mapping else tuple(x)


def contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def form(x: Tensor) -> tuple[Any, ...]:
    shape = None if x.is_nested or torch.nn.parameter.is_lazy(x) else tuple(x.shape)
    strides = x.stride() if shape and x.layout == torch.strided else x.layout
    return x.dtype, shape, strides, x.device, x.requires_grad, getattr(x, "placements", None)


def state(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    is_pythons = isinstance(generator, random.Random)
    return repr(generator.getstate() if is_pythons else generator.get_state())

"""The private torch APIs behind `funcopt.privacy`: looking underneath one level of `vmap`."""

import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack


def transform_level() -> int | None:
    """How deep in `torch.func` transforms the caller is, or `None` outside them."""
    return _functorch.maybe_current_level()


def is_batched(value: object) -> bool:
    """Whether `value` is a tensor that has one value for each example of a `vmap`."""
    return isinstance(value, Tensor) and _functorch.is_batchedtensor(value)


def needs_gradient(tensor: Tensor) -> bool:
    """`requires_grad` of a batched tensor, which itself always says False."""
    while is_batched(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def stack_examples(tensor: Tensor, level: int, size: int) -> Tensor:
    """A view of every example's value of `tensor`, along a new first axis."""
    return _functorch._remove_batch_dim(tensor, level, size, 0)


def split_examples(tensor: Tensor, level: int) -> Tensor:
    """The inverse of `stack_examples`."""
    return _functorch._add_batch_dim(tensor, 0, level)


def outside_vmap() -> AbstractContextManager[None]:
    """Leave the innermost transform, to work on what `stack_examples` gave."""
    return temporarily_pop_interpreter_stack()


def without_override(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of torch that does not hand itself to a mode.

    A `TorchFunctionMode` sees such a function as one call. Through the copy, it sees the calls
    that the body makes.
    """
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

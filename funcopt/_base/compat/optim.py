"""What a subclass of `torch.optim.Optimizer` needs, and torch keeps private."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(fn: F) -> F:
    """`torch.compiler.disable`, without importing Dynamo until the first call."""
    return torch._disable_dynamo(fn)  # type: ignore[return-value]


def hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """The registered hooks of a kind such as "state_dict_pre" or "load_state_dict_post"."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def writes_to(x: Tensor) -> int:
    """How often `x` has been changed in place."""
    return x._version

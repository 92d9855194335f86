"""What a subclass of `torch.optim.Optimizer` needs, and torch keeps private."""

import sys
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


def keeps_saved_dtypes() -> bool:
    """Whether this is within `preserve_state_dtype_on_load()`, which an older torch lacks."""
    setting = getattr(sys.modules["torch.optim.optimizer"], "_preserve_state_dtype_on_load", None)
    return setting is not None and bool(setting.get())


def writes_to(x: Tensor) -> int:
    """How often `x` has been changed in place."""
    return x._version


def aliases_of(x: Tensor) -> int:
    """A number that falls by one when a tensor stops using the memory of `x`."""
    return torch._C._storage_Use_Count(x.untyped_storage()._cdata)


def drop_gathered_weights() -> None:
    """Make FSDP2 gather anew. A root keeps its whole weights after a forward with no backward."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in list(torch.distributed._composable_state._module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()

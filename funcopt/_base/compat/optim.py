"""What a subclass of `torch.optim.Optimizer` needs, and torch keeps private."""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_LONG, _WORD = 128, ctypes.sizeof(ctypes.c_void_p)
set_grad_mode = torch._C._set_grad_enabled  # the public one makes an object


def never_compiled(fn: F) -> F:
    """`torch.compiler.disable`, without importing Dynamo until the first call."""
    return torch._disable_dynamo(fn)  # type: ignore[return-value]


def hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """The registered hooks of a kind such as "state_dict_pre" or "load_state_dict_post"."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def when_observed(step: F) -> F:
    """torch's wrapper for hooks and the profiler, which is passed by while there are none."""
    wrapped: Any = torch.optim.Optimizer.profile_hook_step(step)
    module, profiler = sys.modules["torch.optim.optimizer"], torch.autograd.profiler

    @functools.wraps(step)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            profiler._is_profiler_enabled
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or module._global_optimizer_pre_hooks
            or module._global_optimizer_post_hooks
        )
        return (wrapped if is_observed else step)(self, *args, **kwargs)

    return wrapper  # type: ignore[return-value]


def are_same(these: list[Any], those: list[Any]) -> bool:
    """Whether two lists hold the very same objects. Long ones are compared as memory."""
    if len(these) != len(those) or len(these) < _LONG:
        return len(these) == len(those) and all(map(operator.is_, these, those))
    return _pointers(these) == _pointers(those)


def _pointers(items: list[Any]) -> bytes:
    start = ctypes.c_size_t.from_address(id(items) + list.__basicsize__ - 2 * _WORD).value
    return ctypes.string_at(start, _WORD * len(items))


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


def drop_gathered_weights(params: Iterable[Tensor]) -> None:
    """Make FSDP2 gather these anew. A root keeps them whole after a forward with no backward."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    ids = set(map(id, params))
    for module in list(torch.distributed._composable_state._module_state_mapping):
        if isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            if any(id(x.sharded_param) in ids for own in groups if own for x in own.fsdp_params):
                module.reshard()


class Insides(NamedTuple):
    """A module's own dicts. Copied or pickled along with the module, they stay the same objects.

    `load_state_dict` calls each of `load_hooks` with the dict and the prefix first.
    """

    prefix: str
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    unsaved: set[str]
    load_hooks: dict[Any, Any]


def insides(model: torch.nn.Module) -> list[Insides]:
    """Of each module that has parameters or buffers."""
    return [
        Insides(
            f"{name}." if name else "",
            x._parameters,
            x._buffers,
            x._non_persistent_buffers_set,
            x._load_state_dict_pre_hooks,
        )
        for name, x in model.named_modules()
        if len(x._parameters) + len(x._buffers)
    ]

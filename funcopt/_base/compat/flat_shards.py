"""What FSDP1 and DeepSpeed leave on the tensors that they shard, which no public API tells."""

import gc
import sys
import weakref
from typing import Any

from torch import Tensor

_handles: weakref.WeakSet[Any] = weakref.WeakSet()
_other_references = [0]


def is_marked(x: Tensor) -> bool:
    """Whether FSDP1 or ZeRO-3 manages this parameter. It may be whole for the moment."""
    marks = vars(x)
    return "_fsdp_flattened" in marks or "ds_id" in marks or is_flat_parameter(x)


def is_flat_parameter(x: Tensor) -> bool:
    """Whether FSDP1 has joined many parameters into this one."""
    return "_is_flat_param" in vars(x)


def fsdp1_memory() -> dict[int, bool]:
    """For the address of each flat parameter and gradient of FSDP1, whether it is a shard."""
    module = sys.modules.get("torch.distributed.fsdp._flat_param")
    if module is None:
        return {}
    # Nothing leads from a tensor to its handle. Each handle refers to its class, so the search of
    # the heap is repeated only if that has gained or lost a reference that is not accounted for.
    if sys.getrefcount(module.FlatParamHandle) - len(_handles) != _other_references[0]:
        _handles.update(
            x for x in gc.get_referrers(module.FlatParamHandle) if type(x) is module.FlatParamHandle
        )
        _other_references[0] = sys.getrefcount(module.FlatParamHandle) - len(_handles)
    return {
        address: handle.is_sharded(x)
        for handle in _handles
        if (flat := getattr(handle, "flat_param", None)) is not None
        for x in (flat, flat.grad, getattr(flat, "_saved_grad_shard", None))
        if x is not None and (address := x.untyped_storage().data_ptr())
    }

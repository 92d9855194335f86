"""Every private torch API that funcopt calls lives in this package.

This module holds the few that the eager path needs; it must stay cheap to import.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_OLD_DYNAMO = torch.__version__ < "2.13"


class _Aside(threading.local):
    is_on = False


aside = _Aside()  # on while Dynamo waits for code of ours that it does not follow


def is_compiling() -> bool:
    """`torch.compiler.is_compiling`, but false while it is another thread that compiles."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return (torch.compiler.is_compiling() and not aside.is_on) and (
        torch._guards.TracingContext.try_get() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def drops_curvature(loss: Tensor) -> bool:
    """Whether a DTensor is taken apart on the way to `loss`, and gives one derivative only."""
    pending, seen = [loss.grad_fn] if torch.__version__ < "2.13" else [], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return any(node.name() in ("_ToTorchTensorBackward", "RedistributeBackward") for node in seen)


def hides_attributes(x: Any) -> bool:
    """Whether `vars(x)` would fail, as it does on a frozen dataclass in an older Dynamo."""
    return _OLD_DYNAMO and is_compiling() and hasattr(type(x), "__dataclass_fields__")


def attributes(x: Any) -> dict[str, Any]:
    """`vars(x)`, or just its fields where the rest is hidden."""
    if hides_attributes(x):
        return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    return vars(x)


def under_torch_func() -> bool:
    """Whether `grad`, `vmap`, `jvp` or another torch.func transform is running."""
    return torch._C._are_functorch_transforms_active()


def without_autocast(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)` in its own dtypes, though the step was called under `torch.autocast`."""
    if torch._C._is_any_autocast_enabled():
        for kind in ("cpu", "cuda", "xpu", "mps"):
            if torch.is_autocast_enabled(kind):
                with torch.autocast(kind, enabled=False):
                    return without_autocast(fn, *args)
    return fn(*args)


def has_memory(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor whose elements are at an address."""
    return (
        not is_compiling()
        and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not x.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
        and not torch._C._functorch.is_legacy_batchedtensor(x)
        and not torch._is_functional_tensor(x)
    )


def fills_storage(x: Tensor) -> bool:
    return has_memory(x) and x.untyped_storage().nbytes() == x.nbytes


def is_readable(x: Tensor) -> bool:
    """Whether Python can branch on `x` without waiting for a device or freezing a trace."""
    if is_compiling():
        return False
    while torch._C._functorch.is_gradtrackingtensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return x.is_cpu and has_memory(x) and not tracing


def constant_result(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def stored_shard(x: Any) -> Tensor:
    """The very tensor that holds a DTensor's shard, with no autograd node in between."""
    return x._local_tensor


def with_shard(model: Any, shard: Tensor) -> Tensor:
    """A DTensor like `model` that holds `shard`, on whatever device. It records no history."""
    return type(model)(shard, model._spec, requires_grad=False)


def real_mesh(mesh: Any) -> Any:
    """Dynamo may hand a `constant_result` function a stand-in, which hides most methods."""
    return getattr(mesh, "real_obj", mesh)


def flattened_dimensions(mesh: Any) -> list[str]:
    """The names of the meshes that were flattened from its root, which `get_group` takes."""
    return sorted(mesh._get_root_mesh()._flatten_mapping)


def sibling_meshes(mesh: Any) -> list[list[int]]:
    """The ranks, row by row, of a mesh and of those that are sliced from its root as it is.

    torch works them out on tensors, which must be hidden from whatever is tracing.
    """
    with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
        return mesh._layout.remap_to_tensor(mesh._rank_map).flatten(1).tolist()

"""The dispatcher hooks and fast checks on which the tuned path's tracer is built."""

import ctypes
import functools
import operator
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch


class FakeTensor(Tensor):
    """A tensor with a shape, a dtype and a device, but no elements."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def make(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "A stand-in tensor was used outside the trace that `fuse` made it for. A rule, mask or "
            "schedule must not keep its arguments between calls."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<{self.dtype} tensor of shape {tuple(self.shape)}, traced by fuse>"


def disguise(fake: Tensor, real: Tensor) -> None:
    """Make `fake` answer as `real` does when asked for its class, flag or attributes."""
    fake.requires_grad_(real.requires_grad)
    attributes = {**vars(real), "_is_param": isinstance(real, torch.nn.Parameter)}
    vars(fake).update(attributes | vars(fake))


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo, which takes seconds


class Interceptor(DispatchMode):
    """Hands every ATen operation to `handle(op, args, kwargs)`, while it is turned on."""

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(op, args, kwargs or {})

    def is_on(self) -> bool:
        return _python_dispatch._get_current_dispatch_mode() is self

    def turn(self, on: bool) -> None:
        """On or off for this thread alone. A mode's own `with` sets flags that all threads read."""
        if self.is_on() != on:
            _python_dispatch._push_mode(self) if on else _python_dispatch._pop_mode()


def is_intercepted() -> bool:
    return isinstance(_python_dispatch._get_current_dispatch_mode(), Interceptor)


# `torch.inference_mode` in C++, so that no interrupt can skip its exit. It restores grad mode too.
inference_mode: Any = torch._C._InferenceMode


def fast_call(op: Any) -> Callable[..., Any]:
    return getattr(op, "_op", op)


def mutates(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def out_of_place(op: Any) -> Any:
    """The operation that returns what an in-place one writes, or None."""
    name = op.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    return getattr(packet, op._overloadname, None)


def under_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


sharding_spec = operator.attrgetter("_spec")
shard_as_stored = operator.attrgetter("_local_tensor")
# Equal for two tensors if one is a view of the other.
storage_of = torch._C._storage_address  # type: ignore[attr-defined]
is_lazy_zero = Tensor._is_zerotensor  # what autograd gives for a flat function; it has no memory


def settled_shard(x: Any) -> Tensor:
    """A DTensor's stored shard, once any collective that fills it has finished."""
    shard = x._local_tensor
    return shard.wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard


def wrapped(x: Any) -> tuple[list[Tensor], Any]:
    """The tensors inside a subclass, and all else that makes it up, if it tells."""
    names, rest = x.__tensor_flatten__() if hasattr(x, "__tensor_flatten__") else ([], None)
    return [getattr(x, name) for name in names], (names, rest)


def quick_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test in C++ that tensors have these types, shapes, strides, dtypes and devices.

    It may say no to tensors that do, for instance when one is listed twice.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    ).check


def point_at(target: Tensor, source: Tensor) -> None:
    """`target.data = source`, as Dynamo takes it for both inputs and tensors made in the graph."""
    torch.ops.aten.set_.source_Tensor(target, source)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def gathered(tensors: list[Tensor]) -> Tensor:
    """The elements of several tensors, in one new vector."""
    if all([x.ndim == 1 for x in tensors]):
        return torch.cat(tensors)
    return torch._C._nn.flatten_dense_tensors(tensors)  # type: ignore[attr-defined]


def scattered(flat: Tensor, like: list[Tensor]) -> Sequence[Tensor]:
    """Views that undo `gathered`."""
    if all([x.ndim == 1 for x in like]):
        return flat.split_with_sizes([x.numel() for x in like])
    return torch._C._nn.unflatten_dense_tensors(flat, like)  # type: ignore[attr-defined]


@functools.cache
def parallel_for() -> int | None:
    """The address of `torch_parallel_for`, from torch's stable C interface."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform)
    bundled = Path(torch.__file__).with_name("lib") / (name or "libtorch_cpu.so")
    library = ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value


def data_ptr_function() -> int | None:
    """The address of the C function that gives `data_ptr()` of a tensor's Python object."""
    return getattr(torch._C._dynamo.guards, "_torchinductor_pyobject_tensor_data_ptr", None)


_first_process = os.getpid()


def usable_threads() -> int:
    """torch's threads, but one in a forked process, where OpenMP would hang waiting for its own."""
    return torch.get_num_threads() if os.getpid() == _first_process else 1


def arguments_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An ATen operation's arguments by name."""
    return {x.name: value for x, value in zip(op._schema.arguments, args)} | kwargs


def alone() -> Any:
    """A context in which whatever watches this thread's operations sees none."""
    return _python_dispatch._disable_current_modes()

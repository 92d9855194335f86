"""The private torch APIs behind `to_optax`: tensors with no memory, and catching each ATen call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

not_intercepted = _disable_current_modes


class Hollow(Tensor):
    """A CPU tensor that has a shape, strides and a dtype, and no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, *args: Any) -> Any:
        return Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )

    def take_shape(self, like: Tensor) -> None:
        """Change shape in place, as `squeeze_` does."""
        with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            self.as_strided_(like.shape, like.stride())


class Intercept(TorchDispatchMode):
    """Hands every ATen call in this thread to `handle(op, args, kwargs)`, factories too."""

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(op, args, kwargs or {})


class Traits(NamedTuple):
    namespace: str
    name: str
    is_view: bool
    writes: bool
    pure_twin: Any  # for `add_`, the matching overload of `add`
    composite: bool  # defined by other operations, and so never translated itself
    decomposition: Callable[..., Any] | None


@functools.cache
def traits(op: Any) -> Traits:
    namespace, name = op._schema.name.split("::")
    writes = op._schema.is_mutable
    twin = _pure_twin(op, namespace, name) if writes else None
    composite = op._can_decompose()
    decomposition = op.decompose if composite else decomposition_table.get(op)
    return Traits(namespace, name, op.is_view, writes, twin, composite, decomposition)


def _pure_twin(op: Any, namespace: str, name: str) -> Any:
    pure = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, namespace), pure, None)
    if pure == name or packet is None:
        return None
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    return next((other for other in overloads if _takes(other) == _takes(op)), None)


def _takes(op: Any) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments]

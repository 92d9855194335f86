"""What stages see in place of tensors and numbers while they are traced."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from funcopt._base.compat.engine import FakeTensor, alone
from funcopt._distributed.layout import Layout
from funcopt._engine.ir.graph import Value
from funcopt._engine.trace.conditions import constant
from funcopt._engine.trace.errors import reads_values


class BaseProxy(FakeTensor):
    """These uses of a tensor reach no operator, so they are answered here."""

    def known(self, how: Any = "as a number, a list, an array or text") -> Tensor:
        """The real tensor, if it is a constant."""
        current = self.detach() if self.storage_ else self  # which brings a view up to date
        if not isinstance(current, Proxy) or (found := constant(current.value)) is None:
            raise reads_values(how)
        return found

    def tolist(self) -> Any:
        found = self.known()
        with alone():
            return found.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        found = self.known()
        with alone():
            return found.numpy(force=True).copy()

    # `torch.tensor([x])` calls these with dispatch turned off.
    def __float__(self) -> float:
        return float(self.numpy().item())

    def __index__(self) -> int:
        return operator.index(self.numpy().item())

    def __format__(self, spec: str) -> str:
        return format(self.tolist(), spec) if spec else repr(self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        self.set_(new)  # type: ignore[call-overload]


class Proxy(BaseProxy):
    """A whole tensor of the graph."""

    value: Value
    sharding: Layout | None = None

    def assembled(self, layout: Layout) -> "Proxy":
        return proxy(self.value, layout)

    @property
    def is_magnitude(self) -> bool:
        return self.value.node is not None and self.value.node.op == "abs"


class ShardedProxy(Proxy):
    """The proxy for a DTensor. It has the logical shape; its value is the local shard."""

    device_mesh: Any
    placements: Any

    def to_local(self) -> Proxy:
        shard = proxy(self.value)
        shard.born = -1  # a write to it would not reach this one
        return shard


def proxy(
    value: Value, sharding: Layout | None = None, strides: Sequence[int] | None = None
) -> Proxy:
    """`strides` are those that the tensor has in an eager step. Shards count as row-major."""
    if sharding is None:
        x = Proxy.make(value.shape, value.dtype, value.device, strides)
    else:
        x = ShardedProxy.make(sharding.shape, value.dtype, value.device)
        x.sharding, x.device_mesh, x.placements = sharding, sharding.mesh, sharding.placements
    x.value = value
    return x


class Boxed:
    """A Python value that may differ at each step. Only code run as written can open it."""

    def __init__(self, slot: int) -> None:
        self.slot = slot

    def __repr__(self) -> str:
        return "<a Python value, where fuse needs a tensor>"


def is_static(leaf: Any) -> bool:
    """Whether a Python value is fixed in a trace, so that another value means another trace."""
    return isinstance(leaf, (bool, str)) or type(leaf).__name__ in ("bool", "bool_")

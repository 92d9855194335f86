"""What stages see in place of tensors and numbers while they are traced."""

from typing import Any

from funcopt._distributed.layout import Layout
from funcopt._engine.ir.graph import Value
from funcopt._engine.trace.errors import Traced


class Proxy(Traced):
    """What stages see in place of a tensor while they are traced."""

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
        return proxy(self.value)


def proxy(value: Value, sharding: Layout | None = None) -> Proxy:
    if sharding is None:
        x = Proxy.make(value.shape, value.dtype, value.device)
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

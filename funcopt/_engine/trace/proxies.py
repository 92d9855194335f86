"""What stages see in place of tensors and numbers while they are traced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat.engine import FakeTensor, alone, mutates
from funcopt._core.functionalize import freeze, is_stale
from funcopt._distributed.layout import Layout
from funcopt._engine.ir.graph import Op, Value, given
from funcopt._engine.trace.conditions import constant
from funcopt._engine.trace.errors import Untraceable, reads_values

_INDICES = torch.int64, torch.int32


class _HasNoLength(Untraceable, TypeError):
    pass


class BaseProxy(FakeTensor):
    """These uses of a tensor reach no operator, so they are answered here."""

    def known(self, how: Any = "as a number, a list, an array or text") -> Tensor:
        """The real tensor, if it is a constant."""
        current = self.detach() if self.storage_ else self  # which brings a view up to date
        if not isinstance(current, Proxy) or (found := constant(current.value)) is None:
            raise reads_values(how)
        return found

    def outlived(self) -> Tensor | None:
        """The real tensor, for one that a memo has kept since an earlier trace.

        There is none if it came of that step's arguments.
        """
        if not isinstance(self, Proxy) or is_stale(self):
            return None
        if (found := constant(self.value, held=True)) is not None:
            self.value = given(Op.FIXED, found, found)
        return found

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """It is used outside any trace."""

        def real(x: BaseProxy) -> Tensor:
            found = None if mutates(op) else x.outlived()
            return FakeTensor.__torch_dispatch__() if found is None else found  # which raises

        args, kwargs = pytrees.map_kind(real, BaseProxy, (args, kwargs or {}))
        return op(*args, **kwargs)

    def tolist(self) -> Any:
        found = self.known()
        with alone():
            return found.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        found = self.known()
        with alone():
            return found.numpy(force=True).copy()

    def __len__(self) -> int:
        if not self.ndim:  # `torch.tensor([x])` asks this, before it would read the value
            raise reads_values("as an entry of a list", _HasNoLength)
        return self.shape[0]

    def __format__(self, spec: str) -> str:
        return format(self.tolist(), spec) if spec else repr(self)

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.detach().clone()

    def __getitem__(self, key: Any) -> Tensor:
        front, indices = _picked(self, key)
        if not indices:
            return super().__getitem__(key)
        freeze(front, entry := front[indices][0])  # torch would give a view
        return entry

    def __setitem__(self, key: Any, value: Any) -> None:
        front, indices = _picked(self, key)
        Tensor.__setitem__(front, indices or key, value)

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


def _picked(x: Tensor, key: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
    """A view with the axes first that `key` indexes by 0-d proxies; and those, as vectors.

    torch would read such an index on the host.
    """
    key = key if type(key) is tuple else (key,)
    own = [isinstance(k, Proxy) and k.dtype in _INDICES and not k.ndim for k in key]
    is_basic = all(o or k is None or k is ... or type(k) in (int, slice) for o, k in zip(own, key))
    if not (is_basic and any(o and constant(k.value) is None for o, k in zip(own, key))):
        return x, ()
    spanned = x.ndim - sum(k is not None and k is not ... for k in key)
    widths = [spanned if k is ... else type(k) is not int for k in key]
    axes = [sum(widths[:n]) for n in range(len(key)) if own[n]]
    view = x[tuple([slice(None) if o else k for o, k in zip(own, key)])]
    return view.movedim(axes, list(range(len(axes)))), tuple(
        [k[None] for o, k in zip(own, key) if o]
    )


class Boxed:
    """A Python value that may differ at each step. Only code run as written can open it."""

    def __init__(self, slot: int) -> None:
        self.slot = slot

    def __repr__(self) -> str:
        return "<a Python value, where fuse needs a tensor>"


def is_static(leaf: Any) -> bool:
    """Whether a Python value is fixed in a trace, so that another value means another trace."""
    return isinstance(leaf, (bool, str)) or type(leaf).__name__ in ("bool", "bool_")

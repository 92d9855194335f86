"""Running `init` so that a tensor with one value throughout takes no memory."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat.engine import DispatchMode, mutates
from funcopt._distributed import layout as _layout

aten = torch.ops.aten

_LIKE = (aten.zeros_like, aten.ones_like, aten.full_like)
_SIZED = {
    aten.zeros: 0,
    aten.ones: 0,
    aten.full: 0,
    aten.new_zeros: 1,
    aten.new_ones: 1,
    aten.new_full: 1,
}
_COPIES = (aten._to_copy, aten.clone)


def fill_of(x: Any) -> Tensor | None:
    """The one value of a tensor that `LazyFills` made."""
    shard = (
        _layout.local(x.detach()) if isinstance(x, Tensor) and x.layout == torch.strided else None
    )
    return None if shard is None or not shard.ndim or any(shard.stride()) else _first(shard)


def _first(x: Tensor) -> Tensor:
    return x.as_strided((), ()) if x.ndim else x


class LazyFills(DispatchMode):
    """Fills, and per-element operations on them, give one element that is expanded."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket
        tensors = [x for x in pytrees.leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(map(_layout.is_sharded, tensors)):
            return NotImplemented  # DTensor comes back with its shards
        if types or any(x.layout != torch.strided for x in tensors):
            return op(*args, **kwargs)
        if mutates(op):
            for x in [x for x in (args[0], kwargs.get("out")) if fill_of(x) is not None]:
                x.set_(x.clone(memory_format=torch.contiguous_format))
            return op(*args, **kwargs)
        if name in _LIKE:
            model = args[0].new_empty(())
            options = {key: x for key, x in kwargs.items() if key != "memory_format"}
            return op(model, *args[1:], **options).expand(args[0].shape)
        if name in _SIZED:
            k = _SIZED[name]
            return op(*args[:k], [], *args[k + 1 :], **kwargs).expand(args[k])
        lazy = [x for x in tensors if x.ndim]
        each = torch.Tag.pointwise in op.tags or name in _COPIES
        if not (each and lazy and all(fill_of(x) is not None for x in lazy)):
            return op(*args, **kwargs)
        # With an axis, since a tensor with none has less say in the dtype of a result.
        ones = [_first(x)[None] if fill_of(x) is not None else x for x in args]
        result = op(*ones, **{key: x for key, x in kwargs.items() if key != "memory_format"})
        shape = torch.broadcast_shapes(*[x.shape for x in lazy])
        return _first(result).expand(shape) if isinstance(result, Tensor) else op(*args, **kwargs)


class Copies(LazyFills):
    """It also notes which tensors are worked out from the values of `sources`."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        super().__init__()
        self._found = {_layout.memory_of(x): x for x in sources}  # alive, so none is reused

    def has(self, x: Any) -> bool:
        return (memory := _layout.memory_of(x)) is not None and memory in self._found

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = super().__torch_dispatch__(op, types, args, kwargs), op.__name__
        reads_values = "_like" not in name and not name.startswith("new_")
        if reads_values and any(map(self.has, pytrees.leaves((args, kwargs)))):
            self._found |= {_layout.memory_of(x): x for x in pytrees.leaves(result)}
        return result

"""How tensors lie in memory, and whether kernels can read them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import compat
from funcopt._base.compat.engine import inference_mode, is_lazy_zero, quick_check, settled_shard
from funcopt._distributed import layout as _layout

Strides = tuple[int, ...]


class Buffer(NamedTuple):
    """A tensor that is still to be allocated."""

    shape: torch.Size
    strides: Strides
    dtype: torch.dtype
    device: torch.device
    zeroed: bool = False

    def make(self) -> Tensor:
        x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return x.zero_() if self.zeroed else x

    def can_stack(self) -> bool:
        """Whether each of a stack would be as well aligned for vector loads as one alone."""
        return not self.zeroed and self.shape.numel() * self.dtype.itemsize % 64 == 0

    def make_stack(self, count: int) -> tuple[Tensor, ...]:
        shape, strides = torch.Size((count, *self.shape)), (self.shape.numel(), *self.strides)
        return self._replace(shape=shape, strides=strides).make().unbind()

    def fits(self, x: Tensor) -> bool:
        """Whether a kernel may read `x` in its place."""
        alike = x.shape == self.shape and x.dtype == self.dtype and not x.is_neg()
        return alike and lie_alike(self.shape, x.stride(), self.strides)

    def make_lasting(self) -> Tensor:
        """One that outlives the step, and so is never an inference tensor."""
        with inference_mode(False):
            return self.make()


def contiguous_strides(shape: Sequence[int]) -> Strides:
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def is_dense(shape: Sequence[int], strides: Strides) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order."""
    expected = 1
    for step, size in sorted((step, size) for step, size in zip(strides, shape) if size > 1):
        if step != expected:
            return 0 in shape
        expected *= size
    return True


def lie_alike(shape: Sequence[int], own: Strides, other: Strides) -> bool:
    return own == other or 0 in shape or all(a == b or n == 1 for a, b, n in zip(own, other, shape))


def traits(tensors: Sequence[Tensor]) -> list[Any]:
    """All that an executable takes for granted of the tensors that it is given."""
    return [
        x.layout == torch.strided
        and not is_lazy_zero(x)
        and (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg(), x.is_conj())
        for x in tensors
    ]


def likeness(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A test that others have the same traits."""
    known = traits(tensors)
    alike = quick_check(tensors) if all(known) and not unsupported(tensors) else lambda *_: False
    return lambda others: alike(*others) or traits(others) == known


def unsupported(leaves: Sequence[Any]) -> str | None:
    """Why kernels cannot read one of the leaves, if so."""
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            x = settled_shard(leaf) if _layout.is_sharded(leaf) else leaf
            on_meta = x.is_meta and type(x) in (Tensor, torch.nn.Parameter)
            if x.layout != torch.strided or x.is_nested or not (compat.has_memory(x) or on_meta):
                return f"a leaf is a {type(x).__name__} with no dense memory of its own"
            if is_lazy_zero(x):
                return "a leaf is a zero from autograd, with no memory of its own"
    return None

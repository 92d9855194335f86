"""Derivatives through work on local shards.

A plain tensor is equal on all ranks, and so is its gradient. Where it meets a shard, each rank
finds only a part of that gradient, so the backward pass adds the parts up. A sum over the shards is
the mirror image: its result is plain, so each part gets the result's gradient as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcopt._base import compat
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout


def _tracked(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


class _MeetsShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return sum_of_shards(grad, ctx.group), None


class _SumOfShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        # Dynamo in torch 2.11 gives no gradient to a result that was written in place.
        return _groups.all_reduce(x.detach(), "sum", group).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return for_shards(_layout.gather(grad), [ctx.group]), None


def sum_of_shards(x: Tensor, group: Any) -> Tensor:
    """The sum of a small plain tensor over one of a mesh's groups."""
    if _tracked(x) and not compat.under_torch_func():
        return _SumOfShards.apply(x, group)
    return _groups.all_reduce(x, "sum", group)


def for_shards(x: Any, groups: Sequence[Any]) -> Any:
    """A plain tensor, for use with the shards of a leaf that these groups split."""
    for group in groups if _tracked(x) else ():
        x = _MeetsShards.apply(x, group)
    return x


class _MeetsDTensors(torch.autograd.Function):
    """DTensor's own operations give a plain operand a DTensor for its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _layout.gather(grad)


class _Scalars(TorchFunctionMode):
    """Passes each plain 0-d tensor that needs a gradient through `meet`, where it meets a leaf."""

    def __init__(self, meet: Callable[[Tensor], Tensor], is_leaf: Callable[[Any], bool]) -> None:
        super().__init__()
        self.meet, self.is_leaf = meet, is_leaf

    def _given(self, x: Any) -> Any:
        return self.meet(x) if _tracked(x) and not (x.ndim or _layout.is_sharded(x)) else x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any([self.is_leaf(x) for x in (*args, *kwargs.values())]):
            args = [self._given(x) for x in args]
            kwargs = {name: self._given(x) for name, x in kwargs.items()}
        return func(*args, **kwargs)


def on_shards(fn: Callable[..., Sequence[Tensor]], row: Sequence[Any]) -> Sequence[Tensor]:
    """A per-element function of this rank's part of a row, which begins with a DTensor."""
    shards = [_layout.local(x) for x in row]
    if not any([_tracked(x) for x in shards]):
        results = fn(*shards)
        if not any([_tracked(x) for x in results]):
            return results
    elif compat.is_compiling():  # the compiler drops this trial
        trial = fn(*[x.detach() if _layout.is_sharded(y) else x for x, y in zip(shards, row)])
        if not any([_tracked(x) for x in trial]):
            return fn(*shards)
    groups = _groups.mesh_groups(row[0])
    with _Scalars(lambda x: for_shards(x, groups), _has_axes):
        return fn(*shards)


def _has_axes(x: Any) -> bool:
    """In a per-element formula, all that is not 0-d comes from the shards."""
    return isinstance(x, Tensor) and x.ndim > 0


def on_dtensors(fn: Callable[..., Any], row: Sequence[Any]) -> Any:
    """Any function of a row, with plain gradients for the plain scalars that meet its DTensors."""
    if not (_layout.is_sharded(row[0]) and torch.is_grad_enabled()) or compat.is_compiling():
        return fn(*row)
    with _Scalars(_MeetsDTensors.apply, _layout.is_sharded):
        return fn(*row)

"""Keeping a DTensor's replicas equal under a user's stage that draws, however ranks are seeded."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcopt._base import compat, pytrees
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise


class _Local(threading.local):
    for_all = False  # whether this rank works on leaves whose results the others will be sent


_local = _Local()


def for_all(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, in which one rank draws for all."""
    before, _local.for_all = _local.for_all, True
    try:
        return fn(*args)
    finally:
        _local.for_all = before


@compat.constant_result
def _draws(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    packet = getattr(torch.ops.aten, "dropout" if "dropout" in name else name, None)
    ops = [getattr(packet, name) for name in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in ops)


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.drew = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _draws(func) and (compat.is_compiling() or not _local.for_all):
            self.drew = True
        return result


def _repeating(x: Any) -> list[int]:
    """The mesh dimensions along which ranks hold the same part of `x`."""
    placed = enumerate(x.placements if _layout.is_sharded(x) else ())
    return [dim for dim, p in placed if p.is_replicate() and x.device_mesh.size(dim) > 1]


def run(fn: Callable[..., Any], updates: Any, *args: Any) -> Any:
    """`fn(updates, *args)`. If it draws, all replicas of a result take the first one's value."""
    if _groups.job_size() == 1 or not any([_repeating(x) for x in pytrees.leaves(updates)]):
        return fn(updates, *args)
    with (watch := _Watch()):
        results = fn(updates, *args)
    if not watch.drew:
        return results
    leaves, spec = pytrees.flatten(results)
    firsts = _leafwise.callback("", _firsts, [x if _repeating(x) else None for x in leaves])
    return pytrees.unflatten(spec, pytrees.overlay(firsts, leaves))


def _firsts(column: Sequence[Any]) -> list[Tensor | None]:
    def first(x: Any) -> Tensor:
        own = _layout.local(x)
        shard = own.detach()
        for dim in _repeating(x):
            shard = torch.full_like(shard, -0.0) if x.device_mesh.get_local_rank(dim) else shard
            shard = _groups.all_reduce(shard, "sum", x.device_mesh.get_group(dim))
        shard = shard + (own - own.detach()) if own.requires_grad else shard
        return _layout.assemble(shard, _layout.contiguous(_layout.layout_of(x)))

    return [None if x is None else first(x) for x in column]

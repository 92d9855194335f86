"""Keeping a DTensor's replicas equal under a user's stage that draws, however ranks are seeded."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.compat.engine import Interceptor, compiled_calls
from funcopt._core.samples import is_random
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise


class _Count(threading.local):
    draws = 0  # those of this thread that have been seen, by a tracer or by `_watch`


count = _Count()


def for_all(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, in which one rank draws for all, so that its draws do not count."""
    before, results = count.draws, fn(*args)
    count.draws = before
    return results


def _watch(op: Any, args: Any, kwargs: Any) -> Any:
    count.draws += is_random(op)
    return op(*args, **kwargs)


@compat.constant_result
def _compiled_draws() -> int:
    packets = [getattr(torch.ops.aten, name, None) for name in compiled_calls()]
    ops = [getattr(x, name) for x in packets for name in getattr(x, "overloads", list)()]
    return sum(map(is_random, ops))


def _counted(fn: Callable[..., Any], *args: Any) -> tuple[Any, bool]:
    """`fn(*args)`, and whether it drew."""
    if torch.compiler.is_dynamo_compiling():
        before, results = _compiled_draws(), fn(*args)
        return results, _compiled_draws() > before
    before, watch = count.draws, Interceptor(_watch)
    try:
        watch.turn(_leafwise.tracer() is None)
        return fn(*args), count.draws > before
    finally:
        watch.turn(False)


def _repeating(x: Any) -> list[int]:
    """The mesh dimensions along which ranks hold the same part of `x`."""
    placed = enumerate(x.placements if _layout.is_sharded(x) else ())
    return [dim for dim, p in placed if p.is_replicate() and x.device_mesh.size(dim) > 1]


def run(fn: Callable[..., Any], updates: Any, *args: Any) -> Any:
    """`fn(updates, *args)`. If it draws, all replicas of a result take the first one's value."""
    if _groups.job_size() == 1 or not any([_repeating(x) for x in pytrees.leaves(updates)]):
        return fn(updates, *args)
    results, drew = _counted(fn, updates, *args)
    if not drew:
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

"""Admitting a chain to flat shards, which show neither their leaf's shape nor the other ranks.

A stage is right on them if it joins the ranks through `sharded_over`, or works element by element.
One that says neither is tried: a part of a leaf must get the same result alone as within the whole,
whatever the rest holds.
"""

import math
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Spec, Tree
from funcopt._core.dispatch import eager
from funcopt._core.recipes import changed
from funcopt._distributed import flat_shards
from funcopt.tree import _leafwise

_PART = 4  # the last elements of each leaf
_SIDE = 256  # of the first leaf, since a rule may spare small matrices

_admitted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def check(tx: Any, params: Tree, *, all_are_shards: bool = False) -> None:
    """Refuse a chain that would take a flat shard among `params` for a whole tensor."""
    if not flat_shards.may_be_here() or id(tx) in _admitted:
        return
    leaves, spec = pytrees.flatten(params)
    shards = list(range(len(leaves))) if all_are_shards else flat_shards.among(leaves)
    if not shards:
        return
    for stage in reversed(tx._walk()):
        if remedy := _remedy(stage, leaves, spec, shards):
            where = pytrees.leaf_name("params", spec, shards[0])
            raise flat_shards.refusal(where, repr(stage), remedy)
    _admitted[id(tx)] = tx


def _remedy(stage: Any, leaves: list[Any], spec: Spec, shards: list[int]) -> str | None:
    if hasattr(stage, "sharded_over"):
        return flat_shards.NAME_THE_RANKS if stage.sharded_over is None else None
    if getattr(stage, "elementwise", None):
        return None
    if stage._children() or not stage.properties.needs_sum:  # or all shards would get one noise
        alone = _own_work(stage)
        for extra in ({}, dict.fromkeys(alone._own_extras(), torch.ones((), device="cpu"))):
            try:
                if _is_per_element(alone, leaves, spec, shards, extra):
                    return None
                break
            except Exception:  # It may need its extras. If it cannot be tried, it is not known.
                continue
    return (
        "Use stages that work element by element, with masks that go by names. One of your own "
        "may promise that with `elementwise = True`"
    )


def _own_work(stage: Any) -> Any:
    """The stage on this rank alone, with each stage that it wraps replaced by a simple one."""
    from funcopt._core.protocol import GradientTransformation

    def times(factor: int) -> GradientTransformation:
        def update(updates: Tree, state: Any, params: Tree) -> tuple[Tree, Tree]:
            leaves, spec = pytrees.flatten(updates)
            moves = _leafwise.map_elements(lambda x: x.abs() * factor, leaves)  # with and against x
            return pytrees.unflatten(spec, moves), state

        return GradientTransformation(lambda params: (), update)

    fields: dict[str, Any] = {"group": None} if hasattr(stage, "group") else {}
    if inner := tuple([times(k + 2) for k in range(len(stage._children()))]):
        fields |= {"inner": inner[0]} if hasattr(stage, "inner") else {"stages": inner}
    return changed(stage, **fields) if fields else stage


@torch.no_grad()
def _is_per_element(
    stage: Any, leaves: list[Any], spec: Spec, shards: list[int], extra: dict[str, Any]
) -> bool:
    from funcopt._core.protocol import Context

    def sample(index: int, step: int, rest: float | None) -> Tensor | None:
        if not numerics.is_inexact(leaf := leaves[index]):
            return None if step else leaf
        part = torch.arange(_PART, dtype=torch.float32, device=leaf.device).add(step + 1).cos()
        if index not in shards:
            return part[0].reshape([1] * leaf.ndim)
        if rest is None:
            return part
        side = _SIDE if index == shards[0] else _PART
        return torch.cat([part.new_full([side * side - _PART], rest), part]).view(side, side)

    def run(rest: float | None) -> list[Any]:
        params, *steps = [
            pytrees.unflatten(spec, [sample(i, step, rest) for i in range(len(leaves))])
            for step in range(3)
        ]
        state, seen = stage._init(params), []
        for grads in steps:
            updates, state = stage._run(grads, state, params, Context(extra))
            seen += [x.flatten()[-_PART:] for x in pytrees.leaves(updates) if x is not None]
        kept = [x for x in pytrees.leaves(state) if isinstance(x, Tensor) and not x.ndim]
        return seen + [x for x in kept if x.dtype != torch.bool]  # a flag may tell of the shard

    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), eager():
        alone = run(None)
        return all(
            torch.allclose(x, y, rtol=1e-4, equal_nan=True)
            for rest in (1e12, math.nan)
            for x, y in zip(run(rest), alone, strict=True)
        )

"""Keeping a second copy of the parameters, such as a target network or an average."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Scalar
from funcopt.tree import _leafwise, _validate

Params = TypeVar("Params")


def _follow(blend: Any, new_tensors: Any, old_tensors: Any) -> Any:
    """`blend(new, old)` for each leaf that has a new value, placed like the old one."""
    old, spec = _validate.tensors(old_tensors, "old_tensors")
    new = pytrees.line_up(spec, new_tensors, "new_tensors", "old_tensors")
    _validate.check_dense(new, spec, "new_tensors")
    for index, (x, y) in enumerate(zip(new, old)):
        if x is None:
            continue
        if differs := ("is a tensor", "is None") if y is None else _validate.difference(x, y):
            here, there = [
                pytrees.leaf_name(n, spec, index) for n in ("new_tensors", "old_tensors")
            ]
            raise ValueError(f"{here} {differs[0]}, but {there} {differs[1]}. Make them match.")
    return pytrees.unflatten(spec, pytrees.overlay(_leafwise.map_elements(blend, new, old), old))


def incremental_update(new_tensors: Params, old_tensors: Params, step_size: Scalar) -> Params:
    """A moving average of parameters: step_size·new + (1 - step_size)·old.

    Keep `old_tensors` in float32, since half precision rounds small steps away. A leaf that is
    None in `new_tensors` keeps its old value; an integer leaf, such as a batch norm's count, takes
    the new one. It follows the grad mode, so call it under `no_grad` on a module's parameters.
    Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992.

    >>> fo.incremental_update([torch.ones(1)], [torch.zeros(1)], 0.25)
    [tensor([0.2500])]
    """
    weight = checks.number("step_size", step_size, at_least=0, at_most=1)

    def blend(new: Tensor, old: Tensor) -> Tensor:
        if not numerics.is_inexact(old):
            return new.clone()
        dtype = torch.promote_types(new.dtype, old.dtype)
        wide = numerics.working_dtype(dtype)
        return numerics.towards(old.to(wide), new.to(wide), weight).to(dtype)

    return _follow(blend, new_tensors, old_tensors)


def periodic_update(
    new_tensors: Params, old_tensors: Params, steps: int | Tensor, update_period: int
) -> Params:
    """A copy of `new_tensors` if `steps` is a multiple of `update_period`, else `old_tensors`.

    A tensor `steps` is never read, so there is no sync. Mnih and others, "Human-level control
    through deep reinforcement learning", 2015.

    >>> [fo.periodic_update(torch.ones(()), torch.zeros(()), t, 2) for t in range(3)]
    [tensor(1.), tensor(0.), tensor(1.)]
    """
    period = checks.integer("update_period", update_period, at_least=1)
    due = checks.number("steps", steps, at_least=0) % period == 0

    def blend(new: Tensor, old: Tensor) -> Tensor:
        if isinstance(due, Tensor):
            return torch.where(numerics.scalar_for(due, new), new, old)
        return new.to(torch.promote_types(new.dtype, old.dtype), copy=True) if due else old

    return _follow(blend, new_tensors, old_tensors)

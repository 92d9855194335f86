"""Keeping the part of an update that a half-precision parameter would round away."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _numerics, _stalls, _trees, _validate
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen
from funcopt._numerics import is_narrow
from funcopt._properties import Properties
from funcopt._trees import Tree

_FLOAT32 = torch.finfo(torch.float32)


class CompensateRoundingState(NamedTuple):
    """What each half-precision parameter is still owed. Wider leaves have a `MaskedNode`."""

    carry: Any


def nearest(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A nearest value of `dtype`, in float32, for |x| below 2**100.

    torch.compile and XLA may drop a cast down that is followed by a cast up, so this is Veltkamp's
    splitting.
    """
    narrow = torch.finfo(dtype)
    shifted = x * (narrow.eps / _FLOAT32.eps) + x
    rounded = shifted - (shifted - x)
    if narrow.tiny == _FLOAT32.tiny:
        return rounded
    spacing = narrow.tiny * narrow.eps  # of the subnormal numbers
    on_grid = x + ((x * (1 / spacing)).round() * spacing - x).detach()
    return torch.where(x.abs() < narrow.tiny, on_grid, rounded)


def _compensate(update: Tensor, param: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
    weight, owed = _numerics.promote(param), update + _numerics.promote(carry)
    target = weight + owed
    paid = nearest(target, param.dtype) - weight
    # A skipped or an accumulating step arrives as zeros, and must change nothing.
    moves = (update != 0) & (target.abs() < 2.0**100)
    rest = _numerics.cast(owed - paid, carry.dtype)
    return torch.where(moves, paid, update), torch.where(moves, rest, carry)


@frozen
class CompensateRounding(BaseStage):
    dtype: torch.dtype
    State = CompensateRoundingState
    needs_params = True
    properties = Properties(keeps_bound=False, keeps_updates=False, comes_last=True)

    def _init(self, params: Tree) -> Tree:
        _stalls.carries(params)
        leaves, spec = _trees.flatten(params)
        carries = [
            torch.zeros_like(p, dtype=self.dtype) if is_narrow(p) else _trees.MaskedNode()
            for p in leaves
        ]
        return self.State(_trees.unflatten(spec, carries))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        given, spec = _trees.flatten(updates)
        weights = _trees.leaves(params)
        narrow = [
            u if is_narrow(p) and not _leafwise.is_no_update(u) else None
            for u, p in zip(given, weights)
        ]
        carries = _validate.slots(state, "carry", narrow, spec)
        paid, rest = _leafwise.map_rows(_compensate, 2, narrow, weights, carries)
        new_state = self.State(_trees.unflatten(spec, _leafwise.overlay(rest, carries)))
        return _trees.unflatten(spec, _leafwise.overlay(paid, given)), new_state


@factory
def compensate_rounding(*, carry_dtype: torch.dtype = torch.float32) -> GradientTransformation:
    """Carry over the part of each update that a bfloat16 or float16 parameter cannot hold.

    Put it last in the chain. A parameter plus its carry then follows the float32 sum of its
    updates, as with master weights. Wider parameters get no carry. Zamirai, Zhang, Aberger and
    De Sa, "Revisiting BFloat16 Training", 2020.

    Args:
        carry_dtype: `torch.bfloat16` saves two bytes a parameter, and still loses updates below
            about 1e-5 of the parameter.

    >>> tx, params = fo.compensate_rounding(), [torch.ones(1, dtype=torch.bfloat16)]
    >>> state = tx.init(params)
    >>> for _ in range(100):
    ...     params, state = fo.step(tx, params, [torch.tensor([0.001])], state)
    >>> params
    [tensor([1.1016], dtype=torch.bfloat16)]
    """
    choices = (torch.float32, torch.bfloat16)  # float16 would flush a small parameter's carry
    return CompensateRounding(_checks.choice("carry_dtype", carry_dtype, choices))

"""Keeping the part of an update that a half-precision parameter would round away."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.numerics import is_narrow
from funcopt._base.pytrees import Params, Updates
from funcopt._core import GradientTransformation, MaskedNode, Properties, Stage, stalls
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import each
from funcopt.tree import _leafwise, _validate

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
    weight, owed = numerics.promote(param), update + numerics.promote(carry)
    target = weight + owed
    paid = nearest(target, param.dtype) - weight
    # A skipped or an accumulating step arrives as zeros, and must change nothing.
    moves = (update != 0) & (target.abs() < 2.0**100)
    rest = numerics.cast(owed - paid, carry.dtype)
    return torch.where(moves, paid, update), torch.where(moves, rest, carry)


@frozen
class CompensateRounding(Stage):
    dtype: torch.dtype
    State = CompensateRoundingState
    needs_params = True
    properties = Properties(keeps_bound=False, keeps_updates=False, comes_last=True)

    def init(self, params: Params) -> Any:
        stalls.carries(params)
        leaves, spec = pytrees.flatten(params)
        carries = [
            torch.zeros_like(p, dtype=self.dtype) if is_narrow(p) else MaskedNode() for p in leaves
        ]
        return self.State(pytrees.unflatten(spec, carries))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        given, spec = pytrees.flatten(updates)
        weights = pytrees.leaves(params)
        narrow = [
            u if is_narrow(p) and not _leafwise.is_no_update(u) else None
            for u, p in zip(given, weights)
        ]
        carries = _validate.slots(state, "carry", narrow, spec)
        paid, rest = pytrees.unzip(each(_compensate, narrow, weights, carries), 2)
        new_state = self.State(pytrees.unflatten(spec, pytrees.overlay(rest, carries)))
        return pytrees.unflatten(spec, pytrees.overlay(paid, given)), new_state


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
    return CompensateRounding(checks.choice("carry_dtype", carry_dtype, choices))

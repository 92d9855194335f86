"""Two ways not to lose the part of an update that a half-precision parameter would round away."""

import math
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.descriptions import Added, Owed, last_optional
from funcopt._base.numerics import is_narrow
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._core import (
    GradientTransformation,
    MaskedNode,
    Properties,
    Stage,
    describe,
)
from funcopt._core.narrow import phase
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import each
from funcopt.tree import _leafwise, _validate

_FLOAT32 = torch.finfo(torch.float32)
_EXPONENT = 0x7F800000
_CARRY_UNITS = 254  # in a last place, so that half of one either way fits an int8
_LAST = Properties(
    keeps_bound=False,
    keeps_updates=False,
    comes_last=True,
    sees_rounding=True,
    skips_none=True,
    per_leaf=True,
)


def _first_draws(carry: Tree) -> Any:
    held = [x for x in pytrees.leaves(carry) if isinstance(x, Tensor) and x.dtype != torch.float32]
    return numerics.zero_count(numerics.device_of(held)) if held else MaskedNode()


# `draws` only seeds the rounding, so any value will do. It is a record: a checkpoint may lack it.
@last_optional(_first_draws, like="carry")
@describe(carry=Owed("slot", exact=True), draws=Added("record"))
class CompensateRoundingState(NamedTuple):
    """What each half-precision parameter is still owed. Wider leaves have a `MaskedNode`.

    `draws` counts the steps if a carry is narrower than float32, and so is itself rounded.
    """

    carry: Any
    draws: Any = MaskedNode()


def nearest(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A nearest value of `dtype`, in float32, for |x| below 2**100.

    torch.compile and XLA may drop a cast down that is followed by a cast up, so this is Veltkamp's
    splitting.
    """
    narrow = torch.finfo(dtype)
    shifted = torch.add(x, x, alpha=narrow.eps / _FLOAT32.eps)
    rounded = shifted - (shifted - x)
    if narrow.tiny == _FLOAT32.tiny:
        return rounded
    spacing = narrow.tiny * narrow.eps  # of the subnormal numbers
    on_grid = x + ((x * (1 / spacing)).round() * spacing - x).detach()
    return torch.where(x.abs() < narrow.tiny, on_grid, rounded)


def _binade(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of the power of two that sets the last place of `x` in `dtype`."""
    least = 127 + max(round(math.log2(torch.finfo(dtype).tiny)), -100)
    return (x.detach().view(torch.int32) & _EXPONENT).clamp_min(least << 23)


def _owed(carry: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A carry in float32."""
    if carry.dtype != torch.int8:
        return carry.to(torch.float32)
    unit = torch.finfo(dtype).eps / _CARRY_UNITS
    return carry.to(torch.float32) * unit * _binade(weight, dtype).view(torch.float32)


def _units(owed: Tensor, weight: Tensor, dtype: torch.dtype, offset: Any = 0.5) -> Tensor:
    """What an int8 carry holds for `owed`: the floor of its units plus `offset`."""
    inverse = (0x7F000000 - _binade(weight, dtype)).view(torch.float32)
    units = owed.detach() * inverse * (_CARRY_UNITS / torch.finfo(dtype).eps)
    return ((units + (offset + 128)).to(torch.int32) - 128).clamp_max(127)


def carry_as(dtype: torch.dtype, carry: Tensor, param: Tensor) -> Tensor:
    """The same carry of `param`, in another dtype."""

    def converted(carry: Tensor, weight: Tensor) -> Tensor:
        owed = _owed(carry, weight := weight.float(), param.dtype)
        return _units(owed, weight, param.dtype).clamp_min(-127) if dtype == torch.int8 else owed

    return carry if carry.dtype == dtype else each(converted, carry, param.detach()).to(dtype)


def _compensate(update: Tensor, param: Tensor, carry: Tensor, count: Tensor | None = None) -> Any:
    weight = numerics.promote(param)
    owed = update + _owed(carry, weight, param.dtype)
    target = weight + owed
    rounded = nearest(target, param.dtype)
    paid = rounded - weight
    # A skipped or an accumulating step arrives as zeros, and must change nothing.
    moves = (update != 0) & (target.abs() < 2.0**100)
    rest = owed - paid
    # To the nearest, a narrow carry would lose a small update just as the parameter does.
    drawn = None if count is None else phase(numerics.scalar_for(count, weight))
    if carry.dtype == torch.int8:
        offset = 0.5 if drawn is None else drawn.to(torch.float32) * 2.0**-16
        rest = _units(torch.where(moves, rest, 0.0), rounded, param.dtype, offset)
    elif carry.dtype == torch.bfloat16 and drawn is not None:
        rest = ((rest.detach().view(torch.int32) + drawn) >> 16).to(torch.int16).view(carry.dtype)
    return torch.where(moves, paid, update), torch.where(
        moves, numerics.cast(rest, carry.dtype), carry
    )


def _on_narrow(updates: list[Any], weights: list[Any]) -> list[Any]:
    return [
        u if is_narrow(p) and not _leafwise.is_no_update(u) else None
        for u, p in zip(updates, weights)
    ]


@frozen
class CompensateRounding(Stage):
    dtype: torch.dtype
    State = CompensateRoundingState
    needs_params = True
    properties = _LAST

    def init(self, params: Params) -> Any:
        leaves, spec = pytrees.flatten(params)
        carries = [
            torch.zeros_like(p, dtype=self.dtype) if is_narrow(p) else MaskedNode() for p in leaves
        ]
        return self.State(pytrees.unflatten(spec, carries), _first_draws(carries))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        given, spec = pytrees.flatten(updates)
        weights = pytrees.leaves(params)
        narrow = _on_narrow(given, weights)
        carries = _validate.slots(state, "carry", narrow, spec)
        draws, counts = state.draws, []
        if isinstance(draws, Tensor):  # one count, or one for each leaf
            draws, counts = (
                draws + 1,
                [list(draws.unbind()) if draws.ndim else [draws] * len(given)],
            )
        paid, rest = pytrees.unzip(each(_compensate, narrow, weights, carries, *counts), 2)
        new_state = self.State(pytrees.unflatten(spec, pytrees.overlay(rest, carries)), draws)
        return pytrees.unflatten(spec, pytrees.overlay(paid, given)), new_state


def with_carry(state: Tree, stage: Any, vector: Any) -> Tree:
    """A state from a pickle of 0.1.0, whose `flatten` made no carry for 16-bit weights."""

    def lacks(node: Any) -> bool:
        return isinstance(node, CompensateRoundingState) and pytrees.is_masked(node.carry)

    def filled(old: Any, fresh: Any) -> Any:
        if lacks(old):
            return fresh
        return pytrees.map_fields(lambda _, a, b: filled(a, b), old, fresh)

    if not (is_narrow(vector) and any([lacks(node) for _, node in pytrees.walk(state)])):
        return state
    return filled(state, stage._init(vector))


@factory
def compensate_rounding(*, carry_dtype: torch.dtype = torch.float32) -> GradientTransformation:
    """Carry over the part of each update that a bfloat16 or float16 parameter cannot hold.

    Put it last in the chain. A parameter plus its carry then follows the float32 sum of its
    updates, as with master weights. Wider parameters get no carry. Zamirai, Zhang, Aberger and
    De Sa, "Revisiting BFloat16 Training", 2020.

    Args:
        carry_dtype: `torch.bfloat16` saves two bytes a parameter, and `torch.int8`, which holds a
            fraction of the parameter's last place, three. Both are rounded so that they are right
            on average.

    >>> tx, params = fo.compensate_rounding(), [torch.ones(1, dtype=torch.bfloat16)]
    >>> state = tx.init(params)
    >>> for _ in range(100):
    ...     params, state = fo.step(tx, params, [torch.tensor([0.001])], state)
    >>> params
    [tensor([1.1016], dtype=torch.bfloat16)]
    """
    choices = (torch.float32, torch.bfloat16, torch.int8)  # float16 would flush a small carry
    carry_dtype = checks.torch_dtype(carry_dtype)
    return CompensateRounding(checks.choice("carry_dtype", carry_dtype, choices))


@describe(rounding_count="counter", rounding_key="key")
class RoundStochasticallyState(NamedTuple):
    """The steps taken, and the key. Together they fix the next draw."""

    rounding_count: Tensor
    rounding_key: Tensor


def _round_at_random(update: Tensor, param: Tensor, draw: Tensor) -> Tensor:
    """Add a random fraction of the last place to the magnitude, and cut off all below it."""
    narrow = torch.finfo(param.dtype)
    target = numerics.cast((numerics.promote(param) + update).detach(), torch.float32)
    places = int(narrow.eps / _FLOAT32.eps)
    lifted, moves = target, target.abs() < narrow.max
    if narrow.tiny != _FLOAT32.tiny:  # subnormal numbers are as far apart as the next binade's
        lift = torch.where(target.abs() < narrow.tiny, target.sign() * narrow.tiny, 0.0)
        lifted, moves = target + lift, moves & (update != 0)
    cut = (lifted.view(torch.int32) + (draw * places).to(torch.int32)) & -places
    rounded = cut.view(torch.float32) if lifted is target else cut.view(torch.float32) - lift
    return torch.where(moves, update - (target - rounded), update)


def landed_at_random(updates: Updates, params: Tree, count: Any, key: int | Tensor) -> Updates:
    """Updates that take each 16-bit leaf to a value that it holds, and on average are `updates`."""
    (given, spec), weights = pytrees.flatten(updates), pytrees.leaves(params)
    narrow = _on_narrow(given, weights)
    if not any([u is not None for u in narrow]):
        return updates
    draws = tree.random_like(key, narrow, "hashed", draw=count)
    landed = each(_round_at_random, narrow, weights, draws)
    return pytrees.unflatten(spec, pytrees.overlay(landed, given))


@frozen
class RoundStochastically(Stage):
    key: int | Tensor
    State = RoundStochasticallyState
    needs_params = True
    properties = _LAST

    def init(self, params: Params) -> Any:
        device = numerics.device_of(pytrees.leaves(params))
        return self.State(numerics.zero_count(device), numerics.as_key(self.key, device))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        count, key = state
        return landed_at_random(updates, params, count, key), self.State(count + 1, key)


@factory
def round_stochastically(key: Annotated[int | Tensor, checks.random_key]) -> GradientTransformation:
    """Round each bfloat16 or float16 parameter up or down, with the odds that make it unbiased.

    Put it last in the chain. It keeps nothing for a leaf, and leaves wider ones alone. A draw
    depends only on the key, the step and the element, so replicas with one key stay equal. Gupta
    and others, "Deep Learning with Limited Numerical Precision", 2015.

    Args:
        key: An int, or a key from `tree.split_key_like`.

    >>> tx, params = fo.round_stochastically(0), [torch.ones(100_000, dtype=torch.bfloat16)]
    >>> params, _ = fo.step(tx, params, [torch.full((100_000,), 0.001)], tx.init(params))
    >>> params[0].float().mean().round(decimals=3)
    tensor(1.0010)
    """
    return RoundStochastically(key)

"""What the stages share. Like them, it is written in the public language."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Scalar
from funcopt._base.numerics import root, squares
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._core import EmptyState, Field, MaskedNode, Properties, Rule, set_to_zero

RESHAPES = Properties(keeps_bound=False, keeps_updates=False)
CONTRACTS = Properties(keeps_bound=True, keeps_updates=False)
PASSES = Properties(keeps_bound=True, keeps_updates=True)
PER_LEAF = replace(RESHAPES, per_leaf=True)
APPLIES_RATE = replace(RESHAPES, rate="rate")
UNBIASED = Field("slot", unbiased=True)

_REACH = 2.0**100


class PerElement(Rule):
    elementwise = True


def magnitudes(param: Tensor, value: Scalar = 0.0) -> Tensor:
    """A slot filled with `value`, which is real even for a complex leaf."""
    return numerics.plus(torch.zeros_like(param, dtype=numerics.real_dtype(param.dtype)), value)


def statistic(param: Tensor, *shape: int) -> Tensor:
    """A slot of zeros in another shape than its leaf's."""
    return torch.zeros(shape, dtype=numerics.real_dtype(param.dtype), device=param.device)


class Moments(PerElement):
    """A rule with some slots that hold magnitudes, such as second moments."""

    real_slots: ClassVar[tuple[str, ...]] = ()

    def first_magnitude(self) -> Scalar:
        return 0.0

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        if name in self.real_slots:
            return magnitudes(param, self.first_magnitude())
        return super().init_slot(name, param)


def slot_tree(fn: Callable[[Tensor], Any], params: Tree) -> Tree:
    """A per-leaf field of a state. Leaves that cannot be trained get a `MaskedNode`."""
    leaves, spec = pytrees.flatten(params)
    return pytrees.unflatten(
        spec, [fn(p) if numerics.is_inexact(p) else MaskedNode() for p in leaves]
    )


def zero_slots(params: Tree, dtype: torch.dtype | None = None, *, real: bool = False) -> Tree:
    """A field of zeros like the parameters; by default in their dtypes, but at least float32."""

    def zeros(p: Tensor) -> Tensor:
        kept = numerics.real_dtype(p.dtype) if real else numerics.stored_dtype(p, dtype)
        return torch.zeros_like(p, dtype=kept)

    return slot_tree(zeros, params)


def at_least(x: Tensor, floor: Scalar) -> Tensor:
    return x.clamp_min(numerics.moved(floor, x.device) if isinstance(floor, Tensor) else floor)


def shrink_factor(norm: Tensor, bound: Scalar) -> Tensor:
    """min(1, bound / norm). It is 1 for a norm of 0, with a finite derivative; NaN stays NaN."""
    within = norm <= bound
    return (bound / norm.masked_fill(within, 1)).masked_fill(within, 1)


def over_root(x: Scalar, squared: Tensor, eps: Scalar = 0.0) -> Tensor:
    """x / (√squared + eps), or x where that divides by 0, since the gradient is then 0 too."""
    divisor = numerics.root(squared) + eps
    return x / divisor.masked_fill(divisor == 0, 1)


def each(f: Callable[..., Any], first: Tree, *rest: Tree) -> Tree:
    return tree.map(f, first, *rest, elementwise=True)


def no_updates(like: Tree) -> Tree:
    return set_to_zero().update(like, EmptyState())[0]


def other_axes(x: Tensor, *axes: int) -> tuple[int, ...]:
    return tuple([axis for axis in range(x.ndim) if axis not in axes])


def norm_of(x: Tensor) -> Tensor:
    """The 2-norm of one leaf, in float64."""
    return root(squares(x).sum())


def dot(x: Tree, y: Tree, sharded_over: Any, params: Tree) -> Tensor:
    """The real inner product of two trees, in float64."""
    return tree.vdot(x, y, sharded_over=sharded_over, like=params, wide=True).real


def in_range(ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors whose product is `ratio`, and which float32 can hold.

    A ratio of norms may be out of its range where the scaled update is not. The first factor is a
    power of two, so it changes no digit.
    """
    size = ratio.detach().abs()
    shift = torch.ones_like(size).masked_fill(size > _REACH, _REACH)
    shift = shift.masked_fill((size < 1 / _REACH) & (size > 0), 1 / _REACH)
    return shift, ratio / shift


def times_ratio(x: Tensor, ratio: Tensor) -> Tensor:
    shift, rest = in_range(ratio)
    return x * numerics.scalar_for(shift, x) * numerics.scalar_for(rest, x)


def scaled_by_ratio(updates: Tree, ratio: Tensor) -> Tree:
    shift, rest = in_range(ratio)
    return tree.scale(rest, tree.scale(shift, updates))


def new_scalars(params: Tree, *values: Scalar) -> list[Tensor]:
    """For a new state: a count of 0, and these values in the precision of the parameters."""
    leaves = pytrees.leaves(params)
    dtype, device = numerics.record_dtype(leaves), numerics.device_of(leaves)
    return [numerics.zero_count(device), *[numerics.as_scalar(x, dtype, device) for x in values]]


def loss_value(value: Any, like: Tensor) -> Tensor:
    """The extra `value=` as a plain 0-d tensor with the dtype and device of `like`."""
    if not isinstance(value, float):  # a loss may be NaN, which `number` refuses
        value = checks.number("value", value, allow_inf=True)
    if isinstance(value, Tensor) and hasattr(value, "placements"):
        value = tree.sum(value)
    return numerics.as_scalar(value, like.dtype, like.device)


def require(stage: Any, **extras: Any) -> None:
    """Check that a step was given the extras that `stage` cannot do without."""
    if missing := [name for name, value in extras.items() if value is None]:
        raise TypeError(
            f"{stage!r} needs the extra {pytrees.some(missing)}. Call update(grads, state, params, "
            f"{', '.join([f'{name}=...' for name in extras])}), or pass the same to a step."
        )


def as_gradients(params: Params) -> Updates:
    """The parameters in a gradient's dtype, with None for those that cannot be trained."""
    trained = tree.map(lambda p: p.detach() if numerics.is_inexact(p) else None, params)
    return each(numerics.promote, trained)

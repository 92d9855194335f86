"""Scaling all updates by one number, which comes from their global norm."""

from typing import Any

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _norms, _numerics, _trees
from funcopt._checks import Scalar
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen
from funcopt._sharding import layout as _layout
from funcopt._transforms.scaling import scaled_by_ratio
from funcopt._trees import Tree


def required(stage: BaseStage, ctx: Context, *names: str) -> None:
    """Check that a step was given the extras that `stage` cannot do without."""
    if missing := [name for name in names if ctx.extra.get(name) is None]:
        raise TypeError(
            f"{stage!r} needs the extra {_trees.some(missing)}. Call update(grads, state, params, "
            f"{', '.join([f'{name}=...' for name in names])}), or pass the same to a step."
        )


def loss_value(value: Any, like: Tensor) -> Tensor:
    """The extra `value=` as a plain 0-d tensor with the dtype and device of `like`."""
    dtype, device = like.dtype, like.device

    def convert(value: Any) -> Tensor:
        if not isinstance(value, float):  # a loss may be NaN, which `number` refuses
            value = _layout.gather(_checks.number("value", value))
        return _numerics.as_scalar(value, dtype, device)

    return _leafwise.as_written("", convert, value)


@frozen
class Normalize(BaseStage):
    scale_factor: Scalar
    eps: Scalar
    sharded_over: Any

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        norm = _norms.tree_norm(updates, 2.0, self.sharded_over, None, params) + self.eps
        return scaled_by_ratio(updates, self.scale_factor / norm.masked_fill(norm == 0, 1)), state


@factory
def normalize_by_update_norm(
    scale_factor: Scalar = 1.0, eps: Scalar = 1e-6, *, sharded_over: Any = None
) -> GradientTransformation:
    """Scale all updates by scale_factor / (norm + eps), where norm is their `global_norm`.

    `sharded_over` is as for `global_norm`.

    >>> fo.normalize_by_update_norm(-1.0).update([torch.tensor([3.0, 4.0])], fo.EmptyState())[0]
    [tensor([-0.6000, -0.8000])]
    """
    factor = _checks.number("scale_factor", scale_factor)
    return Normalize(factor, _checks.non_negative("eps", eps), sharded_over)


@frozen
class Polyak(BaseStage):
    f_min: Scalar
    max_rate: Scalar
    eps: Scalar
    never_uphill: bool
    sharded_over: Any
    _takes = ("value",)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        required(self, ctx, "value")
        grads = _trees.leaves(updates)
        squared = _norms.Spread(updates, self.sharded_over, params).sum(_numerics.squares, grads)
        gap = loss_value(ctx.extra["value"], squared) - self.f_min
        gap = gap.clamp_min(0) if self.never_uphill else gap
        squared = squared + self.eps
        flat = squared <= torch.finfo(_numerics.record_dtype(grads)).eps
        rate = (gap / squared.masked_fill(flat, 1)).clamp_max(_numerics.beside(self.max_rate, gap))
        return scaled_by_ratio(updates, rate.masked_fill(flat, 0)), state


@factory
def scale_by_polyak(
    f_min: Scalar = 0.0,
    max_learning_rate: Scalar = 1.0,
    eps: Scalar = 0.0,
    variant: str = "sps",
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """Scale all updates u by min((value - f_min) / (‖u‖² + eps), max_learning_rate).

    Each step takes the loss as the extra `value=`. The scale is 0 where ‖u‖² + eps is below the
    machine epsilon. Loizou, Vaswani, Laradji and Lacoste-Julien, "Stochastic Polyak Step-size for
    SGD: An Adaptive Learning Rate for Fast Convergence", 2021.

    Args:
        f_min: The least that the loss can be.
        max_learning_rate: The greatest scale.
        eps: Added to the squared norm.
        variant: `"sps+"` takes no step where the loss is below `f_min`.
        sharded_over: As for `global_norm`.

    >>> fo.scale_by_polyak().update([torch.tensor([3.0, 4.0])], fo.EmptyState(), value=5.0)[0]
    [tensor([0.6000, 0.8000])]
    """
    return Polyak(
        _checks.number("f_min", f_min),
        _checks.number("max_learning_rate", max_learning_rate, at_least=0, allow_inf=True),
        _checks.non_negative("eps", eps),
        _checks.choice("variant", variant, ("sps", "sps+")) == "sps+",
        sharded_over,
    )

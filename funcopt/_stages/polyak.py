"""Scaling all updates by one number, which comes from their global norm."""

from typing import Annotated, Any

import torch

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Bound, NonNegative, Rate, Real, Scalar
from funcopt._base.pytrees import Params, Updates
from funcopt._core import EmptyState, GradientTransformation, Stage, chain, replicas
from funcopt._core.recipes import factory, frozen
from funcopt._distributed.groups import LEFT_OUT, checked_group
from funcopt._stages.common import RESHAPES, loss_value, require, scaled_by_ratio
from funcopt._stages.sgd import sgd


@frozen
class Normalize(Stage):
    scale_factor: Scalar
    eps: Scalar
    sharded_over: Any
    State = EmptyState
    properties = RESHAPES

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        norm = tree.norm(updates, sharded_over=self.sharded_over, like=params, wide=True) + self.eps
        return scaled_by_ratio(updates, self.scale_factor / norm.masked_fill(norm == 0, 1)), state


@factory
def normalize_by_update_norm(
    scale_factor: Real = 1.0, eps: NonNegative = 1e-6, *, sharded_over: Any = None
) -> GradientTransformation:
    """Scale all updates by scale_factor / (norm + eps), where norm is their `global_norm`.

    `sharded_over` is as for `global_norm`.

    >>> fo.normalize_by_update_norm(-1.0).update([torch.tensor([3.0, 4.0])], fo.EmptyState())[0]
    [tensor([-0.6000, -0.8000])]
    """
    return Normalize(scale_factor, eps, sharded_over)


NormalizeState = EmptyState


@factory
def normalize(*, sharded_over: Any = None) -> GradientTransformation:
    """Divide all updates by their `global_norm`. Zeros stay zeros.

    `sharded_over` is as for `global_norm`.

    >>> fo.contrib.normalize().update([torch.tensor([3.0, 4.0])], fo.EmptyState())[0]
    [tensor([0.6000, 0.8000])]
    """
    return normalize_by_update_norm(1.0, 0.0, sharded_over=sharded_over)


@frozen
class Polyak(Stage):
    f_min: Scalar
    max_rate: Scalar
    eps: Scalar
    never_uphill: bool
    sharded_over: Any
    group: Any
    State = EmptyState
    properties = RESHAPES

    def update(
        self, updates: Updates, state: Any, params: Params, *, value: Any = None
    ) -> tuple[Updates, Any]:
        require(self, value=value)
        squared = tree.norm(
            updates, squared=True, sharded_over=self.sharded_over, like=params, wide=True
        )
        like = updates if params is None else params
        gap = replicas.mean_loss(self, loss_value(value, squared), like) - self.f_min
        gap = gap.clamp_min(0) if self.never_uphill else gap
        squared = squared + self.eps
        flat = squared <= torch.finfo(numerics.record_dtype(pytrees.leaves(updates))).eps
        rate = (gap / squared.masked_fill(flat, 1)).clamp_max(
            numerics.scalar_for(self.max_rate, gap)
        )
        return scaled_by_ratio(updates, rate.masked_fill(flat, 0)), state


@factory
def scale_by_polyak(
    f_min: Real = 0.0,
    max_learning_rate: Bound = 1.0,
    eps: NonNegative = 0.0,
    variant: Annotated[str, checks.one_of("sps", "sps+")] = "sps",
    *,
    sharded_over: Any = None,
    group: Annotated[Any, checked_group] = LEFT_OUT,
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
        group: The data-parallel ranks, over which `value` is averaged. In a job of several ranks
            it is needed, unless placements and `sharded_over` span the job.

    >>> fo.scale_by_polyak().update([torch.tensor([3.0, 4.0])], fo.EmptyState(), value=5.0)[0]
    [tensor([0.6000, 0.8000])]
    """
    return Polyak(f_min, max_learning_rate, eps, variant == "sps+", sharded_over, group)


@factory
def polyak_sgd(
    max_learning_rate: Scalar = 1.0,
    scaling: Rate = 1.0,
    f_min: Scalar = 0.0,
    eps: Scalar = 0.0,
    variant: str = "sps",
    *,
    sharded_over: Any = None,
    group: Annotated[Any, checked_group] = LEFT_OUT,
) -> GradientTransformation:
    """SGD with Polyak's step: -min((value - f_min) / (‖u‖² + eps), max_learning_rate)·u.

    u is scaling·g, and each step takes the loss as the extra `value=`. See `scale_by_polyak`.
    Loizou, Vaswani, Laradji and Lacoste-Julien, "Stochastic Polyak Step-size for SGD: An Adaptive
    Learning Rate for Fast Convergence", 2021.

    >>> tx, params = fo.polyak_sgd(), [torch.tensor([3.0])]  # the loss is p²
    >>> fo.step(tx, params, [torch.tensor([6.0])], tx.init(params), value=9.0)[0]
    [tensor([1.5000])]
    """
    return chain(
        sgd(scaling),
        scale_by_polyak(
            f_min, max_learning_rate, eps, variant, sharded_over=sharded_over, group=group
        ),
    )

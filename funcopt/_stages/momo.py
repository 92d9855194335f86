"""MoMo: momentum with Polyak's step, on a model that averages the loss's tangent planes."""

import sys
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import (
    Decay,
    Flag,
    Fraction,
    NonNegative,
    Rate,
    Real,
    Scalar,
    ScalarOrSchedule,
)
from funcopt._base.numerics import bias_correction, moving_average, scalar_for, widen
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._core import Field, GradientTransformation, Stage, describe, replicas
from funcopt._core.recipes import factory, frozen
from funcopt._distributed.groups import LEFT_OUT, checked_group
from funcopt._stages.common import (
    APPLIES_RATE,
    at_least,
    dot,
    each,
    loss_value,
    new_scalars,
    require,
    scaled_by_ratio,
    zero_slots,
)
from funcopt._stages.estimating import downhill, filled, slots_for
from funcopt.schedules._base import ReadsSchedules, value_at

_FLAT = sys.float_info.epsilon

_described = describe(
    exp_avg=Field("slot", exact=True),  # ⟨m, p⟩ - gamma is far smaller than either
    barf="shared",
    gamma="shared",
    lb="shared",
    count="counter",
)


@_described
class MomoState(NamedTuple):
    """Moving averages of g, of the loss and of ⟨g, p⟩, the lower bound, and the steps taken."""

    exp_avg: Any
    barf: Tensor
    gamma: Tensor
    lb: Tensor
    count: Tensor  # type: ignore[assignment]


@_described
class MomoAdamState(NamedTuple):
    """MoMo's state, and Adam's second moment."""

    exp_avg: Any
    exp_avg_sq: Any
    barf: Tensor
    gamma: Tensor
    lb: Tensor
    count: Tensor  # type: ignore[assignment]


@frozen
class Momo(ReadsSchedules, Stage):
    rate: ScalarOrSchedule
    beta: Scalar
    lower_bound: Scalar
    weight_decay: Scalar
    adapts: bool
    sharded_over: Any
    group: Any
    State: ClassVar[Any] = MomoState
    needs_params = True
    properties = APPLIES_RATE

    def first_slots(self, params: Params) -> list[Tree]:
        return [zero_slots(params)]

    def weights(self, count: Tensor) -> tuple[Tensor, Scalar]:
        """The decay of the averages at this step, and the total weight that they then hold."""
        return widen(count > 1) * self.beta, 1.0

    def direction(self, mu: Tree, updates: Updates, state: Any, count: Tensor) -> tuple[Tree, ...]:
        """The direction for this momentum, and then the new slots other than the momentum."""
        return (mu,)

    def init(self, params: Params) -> Any:
        count, *scalars = new_scalars(params, 0.0, 0.0, self.lower_bound)
        return self.State(*self.first_slots(params), *scalars, count)

    def update(
        self, updates: Updates, state: Any, params: Params, *, value: Any = None
    ) -> tuple[Updates, Any]:
        require(self, value=value)
        count, old = numerics.safe_increment(state.count), slots_for(updates, state, "exp_avg")
        beta, mass = self.weights(count)
        mu = each(lambda g, m: moving_average(m, g, beta), updates, old)
        direction, *slots = self.direction(mu, updates, state, count)
        slope = dot(mu, direction, self.sharded_over, params)

        # A leaf with no gradient keeps its momentum, as if that were its gradient.
        latest = (1 - beta) * dot(filled(updates, old), params, self.sharded_over, params)
        past, gamma = dot(old, params, self.sharded_over, params), widen(state.gamma)
        value = replicas.mean_loss(self, loss_value(value, gamma), params)
        loss = beta * widen(state.barf) + (1 - beta) * value
        model = loss + beta * (past - gamma)  # `latest` is in both ⟨m, p⟩ and γ, and cancels

        rate = scalar_for(value_at(self.rate, state.count), gamma)
        shrink = 1 + rate * scalar_for(self.weight_decay, gamma)
        height = model - (1 - 1 / shrink) * (beta * past + latest)  # where the decay alone leads
        bound = widen(state.lb)
        if self.adapts:
            lowered = at_least(height / (2 * mass), self.lower_bound)
            bound = torch.where(height < mass * bound, lowered, bound)
        flat = slope <= _FLAT
        size = shrink * (height - mass * bound).clamp_min(0) / slope.masked_fill(flat, 1)
        size = size.clamp_max(rate / mass).masked_fill(flat, 0)
        if self.adapts:
            bound = at_least((model - size * slope / 2) / mass, self.lower_bound)

        moves = downhill(scaled_by_ratio(direction, size), params, rate / shrink, self.weight_decay)
        slots = [filled(new, kept) for new, kept in zip((mu, *slots), state)]
        return moves, self.State(*slots, loss, beta * gamma + latest, bound, count)


@frozen
class MomoAdam(Momo):
    b2: Scalar
    eps: Scalar
    State = MomoAdamState

    def first_slots(self, params: Params) -> list[Tree]:
        return [zero_slots(params), zero_slots(params, real=True)]

    def weights(self, count: Tensor) -> tuple[Tensor, Scalar]:
        mass = bias_correction(self.beta, count)
        return torch.ones_like(mass) * self.beta, mass

    def direction(self, mu: Tree, updates: Updates, state: Any, count: Tensor) -> tuple[Tree, ...]:
        terms = numerics.root_terms(bias_correction(self.b2, count), self.eps, 0)

        def over_rms(m: Tensor, v: Tensor) -> Tensor:
            return m / numerics.corrected_root(v, tuple([scalar_for(x, v) for x in terms]))

        old = slots_for(updates, state, "exp_avg_sq")
        nu = each(lambda g, v: numerics.mean_square(v, g, self.b2), updates, old)
        return each(over_rms, mu, nu), nu


@factory
def momo(
    learning_rate: Rate = 1.0,
    beta: Fraction = 0.9,
    lower_bound: Real = 0.0,
    weight_decay: NonNegative = 0.0,
    adapt_lower_bound: Flag = False,
    *,
    sharded_over: Any = None,
    group: Annotated[Any, checked_group] = LEFT_OUT,
) -> GradientTransformation:
    """SGD with momentum m, at the rate min(max(h - lower_bound, 0) / ‖m‖², learning_rate).

    Each step takes the loss f as the extra `value=`. h = f̄ + ⟨m, p⟩ - γ models it, where f̄, m and γ
    are moving averages of f, g and ⟨g, p⟩ that start at their first values. The rate is 0 where
    ‖m‖² is below 2.2e-16. Schaipp and others, "MoMo: Momentum Models for Adaptive Learning Rates",
    2023.

    Args:
        learning_rate: The greatest rate, α.
        beta: The decay of the averages.
        lower_bound: The least that the loss can be.
        weight_decay: Each step divides the parameters by 1 + α·weight_decay, and its rate allows
            for that.
        adapt_lower_bound: Estimate the bound during the run, never below `lower_bound`.
        sharded_over: As for `global_norm`.
        group: As for `scale_by_polyak`.

    >>> tx, params = fo.contrib.momo(), [torch.tensor([3.0])]  # the loss is p²
    >>> fo.step(tx, params, [torch.tensor([6.0])], tx.init(params), value=9.0)[0]
    [tensor([1.5000])]
    """
    return Momo(
        learning_rate, beta, lower_bound, weight_decay, adapt_lower_bound, sharded_over, group
    )


@factory
def momo_adam(
    learning_rate: Rate = 1e-2,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    lower_bound: Real = 0.0,
    weight_decay: NonNegative = 0.0,
    adapt_lower_bound: Flag = False,
    *,
    sharded_over: Any = None,
    group: Annotated[Any, checked_group] = LEFT_OUT,
) -> GradientTransformation:
    """Adam's direction u, at the rate min(max(h - lower_bound, 0) / ⟨m̂, u⟩, learning_rate).

    Each step takes the loss as the extra `value=`. h is `momo`'s model of it, from averages that
    are bias-corrected as m̂ is. See `scale_by_adam` for `b1`, `b2` and `eps`, and `momo` for the
    rest. Schaipp and others, "MoMo: Momentum Models for Adaptive Learning Rates", 2023.

    >>> tx, params = fo.contrib.momo_adam(10.0), [torch.tensor([3.0])]  # the loss is p²
    >>> fo.step(tx, params, [torch.tensor([6.0])], tx.init(params), value=9.0)[0]
    [tensor([1.5000])]
    """
    return MomoAdam(
        learning_rate,
        b1,
        lower_bound,
        weight_decay,
        adapt_lower_bound,
        sharded_over,
        group,
        b2,
        eps,
    )

"""D-Adaptation: AdamW whose rate grows while the gradients agree with their past."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics
from funcopt._base.checks import NonNegative, Positive, Rate, Scalar, ScalarOrSchedule
from funcopt._base.numerics import bias_correction, moving_average, scalar_for, widen
from funcopt._base.pytrees import Params, Updates
from funcopt._core import Field, GradientTransformation, Stage, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import APPLIES_RATE, dot, each, new_scalars, zero_slots
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.estimating import downhill, filled, slots_for
from funcopt.schedules._base import ReadsSchedules, value_at


@describe(
    grad_sum=Field("slot", exact=True),
    estim_lr="shared",
    numerator_weighted="shared",
    count="counter",
)
class DAdaptAdamWState(NamedTuple):
    """The moving averages m, v and s, the estimate d, the average r, and the steps taken."""

    exp_avg: Any
    exp_avg_sq: Any
    grad_sum: Any
    estim_lr: Tensor
    numerator_weighted: Tensor
    count: Tensor  # type: ignore[assignment]


@frozen
class DAdaptAdamW(ReadsSchedules, Stage):
    rate: ScalarOrSchedule
    b1: Scalar
    b2: Scalar
    eps: Scalar
    first: Scalar
    decay: tuple[Scalar, Any]  # its strength and mask, which may be a function but is no schedule
    sharded_over: Any
    State: ClassVar[Any] = DAdaptAdamWState
    needs_params = True
    properties = APPLIES_RATE

    def init(self, params: Params) -> Any:
        count, first, numerator = new_scalars(params, self.first, 0.0)
        add_decayed_weights(*self.decay).init(params)  # checks the mask
        slots = zero_slots(params), zero_slots(params, real=True), zero_slots(params)
        return self.State(*slots, first, numerator, count)

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        mu, nu, old_sums = [slots_for(updates, state, name) for name in state._fields[:3]]
        count, d = numerics.safe_increment(state.count), widen(state.estim_lr)
        correction = bias_correction(self.b2, count).sqrt() / bias_correction(self.b1, count)
        rate = d * value_at(self.rate, state.count) * correction
        slow = scalar_for(self.b2, d) ** 0.5

        def over_rms(x: Tensor, second: Tensor) -> Tensor:
            return x / numerics.padded_root(second, self.eps, 0)

        past = each(lambda _, s, v: over_rms(s, v), updates, old_sums, nu)
        agreement = rate * dot(updates, past, self.sharded_over, params)
        numerator = slow * widen(state.numerator_weighted) + (1 - slow) * agreement

        steps = tree.scale(rate, updates)
        mu = each(lambda x, m: moving_average(m, x, self.b1), steps, mu)
        nu = each(lambda g, v: numerics.mean_square(v, g, self.b2), updates, nu)
        sums = each(lambda x, s: moving_average(s, x, slow), steps, old_sums)

        # The numerator remembers leaves that have no gradient at this step, so this must too.
        size = tree.norm(
            filled(sums, old_sums), 1, sharded_over=self.sharded_over, like=params, wide=True
        )
        unknown = (size == 0) | (numerator.abs() == math.inf)  # its stored value has overflowed
        estimate = (numerator / ((1 - slow) * size).masked_fill(unknown, 1)).masked_fill(unknown, 0)
        moves = downhill(each(over_rms, mu, nu), params, rate, *self.decay)
        slots = [filled(new, old) for new, old in zip((mu, nu, sums), state)]
        return moves, self.State(*slots, torch.maximum(d, estimate), numerator, count)


@factory
def dadapt_adamw(
    learning_rate: Rate = 1.0,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    estim_lr0: Positive = 1e-6,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Any = None,
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """AdamW whose rate is `learning_rate` times d, a lower bound on the distance to the solution.

    With γ the bias-corrected learning rate, m averages γ·d·g, and the step is m / (√v + eps). At a
    decay of β, the root of the second beta, r averages γ·d·⟨g, s / (√v + eps)⟩ and then s averages
    γ·d·g. Then d ← max(d, r / ((1 - β)·‖s‖₁)). Defazio and Mishchenko, "Learning-Rate-Free Learning
    by D-Adaptation", 2023.

    d does not depend on how far the parameters have moved, so it grows in half precision too.

    Args:
        learning_rate: Usually 1, or a schedule that peaks at 1.
        betas: The decays of Adam's moments.
        eps: Added to the root of the second moment.
        estim_lr0: The first d.
        weight_decay: Decoupled decay, as in AdamW.
        weight_decay_mask: The leaves to decay, as for `masked`.
        sharded_over: As for `global_norm`.

    >>> tx, params = fo.contrib.dadapt_adamw(), [torch.zeros(1)]
    >>> state = tx.init(params)
    >>> for _ in range(100):
    ...     params, state = fo.step(tx, params, [params[0] - 50], state)
    >>> bool(state.estim_lr > 1)
    True
    """
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"`betas` is {betas!r}. Pass two numbers, such as (0.9, 0.999).")
    return DAdaptAdamW(
        learning_rate,
        checks.decay("betas", betas[0]),
        checks.decay("betas", betas[1]),
        eps,
        estim_lr0,
        (weight_decay, weight_decay_mask),
        sharded_over,
    )

"""Prodigy: Adam that estimates its own learning rate."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import (
    Flag,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    ScalarOrSchedule,
)
from funcopt._base.numerics import bias_correction, moving_average, scalar_for
from funcopt._base.pytrees import Params, Updates
from funcopt._core import Field, GradientTransformation, Stage, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import APPLIES_RATE, dot, each, new_scalars, slot_tree, zero_slots
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.estimating import visible
from funcopt._stages.rounding import landed_at_random
from funcopt.schedules._base import ReadsSchedules, value_at
from funcopt.tree import _validate


@describe(
    grad_sum=Field("slot", unbiased=True),
    estim_lr="shared",
    numerator_weighted="shared",
    count="counter",
)
class ProdigyState(NamedTuple):
    """Adam's moments of d·g, the sum s, the first parameters, d, the sum r, and the steps taken."""

    exp_avg: Any
    exp_avg_sq: Any
    grad_sum: Any
    params0: Any
    estim_lr: Tensor
    numerator_weighted: Tensor
    count: Tensor  # type: ignore[assignment]


@frozen
class Prodigy(ReadsSchedules, Stage):
    rate: ScalarOrSchedule
    b1: Scalar
    b2: Scalar
    b3: Scalar
    eps: Scalar
    first: Scalar
    gain: Scalar
    safeguard: bool
    decay: GradientTransformation
    sharded_over: Any
    rounds_weights: bool = True  # until a later stage of the chain takes that on
    State = ProdigyState
    needs_params = True
    properties = replace(APPLIES_RATE, sees_rounding=True, rounds_while="rounds_weights")

    def init(self, params: Params) -> Any:
        count, first, numerator = new_scalars(params, self.first, 0.0)
        self.decay.init(params)  # checks the mask
        return self.State(
            zero_slots(params),
            zero_slots(params, real=True),
            zero_slots(params),
            slot_tree(numerics.state_copy, params),
            visible(first, params, self.sharded_over, steps=32),
            numerator,
            count,
        )

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        grads, spec = pytrees.flatten(updates)
        *olds, _ = [_validate.slots(state, name, grads, spec) for name in state._fields[:4]]
        count, d = numerics.safe_increment(state.count), numerics.widen(state.estim_lr)
        correction = bias_correction(self.b2, count).sqrt() / bias_correction(self.b1, count)
        rate = d * value_at(self.rate, state.count) * correction
        growth = d / self.first
        weight = growth * (d if self.safeguard else rate)

        def moments(grad: Tensor, mu: Tensor, nu: Tensor, total: Tensor) -> list[Tensor]:
            step = grad * scalar_for(d, grad)
            return [
                moving_average(mu, step, self.b1),
                numerics.mean_square(nu, step, self.b2),
                numerics.add_scaled(total * scalar_for(self.b3, grad), weight, grad),
            ]

        news = pytrees.unzip(each(moments, grads, *olds), 3)
        fields = [pytrees.overlay(new, old) for new, old in zip(news, olds)]
        moved = each(
            lambda _, p, start: start - numerics.promote(p), updates, params, state.params0
        )
        progress = dot(updates, moved, self.sharded_over, params)
        numerator = self.b3 * numerics.widen(state.numerator_weighted) + growth * rate * progress
        # The numerator remembers leaves that have no gradient at this step, so this must too.
        sums = pytrees.unflatten(spec, [x if isinstance(x, Tensor) else None for x in fields[2]])
        size = tree.norm(sums, 1, sharded_over=self.sharded_over, like=params, wide=True)
        unknown = (size == 0) | (numerator.abs() == math.inf)  # its stored value has overflowed
        estimate = (self.gain * numerator / size.masked_fill(unknown, 1)).masked_fill(unknown, 0)
        new_d = torch.maximum(d, estimate)
        padding = new_d * self.eps
        directions = each(
            lambda mu, nu: mu / (numerics.safe_sqrt(nu) + scalar_for(padding, nu)), *news[:2]
        )
        updates, _ = self.decay.update(pytrees.unflatten(spec, directions), None, params)
        trees = [pytrees.unflatten(spec, field) for field in fields]
        moves = tree.scale(-rate, updates)
        if self.rounds_weights:  # or d would see no progress
            moves = landed_at_random(moves, params, count, 4)
        return moves, self.State(
            exp_avg=trees[0],
            exp_avg_sq=trees[1],
            grad_sum=trees[2],
            params0=state.params0,
            estim_lr=new_d.to(state.estim_lr.dtype),
            numerator_weighted=numerator.to(state.estim_lr.dtype),
            count=count,
        )


@factory
def prodigy(
    learning_rate: Rate = 1.0,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    beta3: Fraction | None = None,
    eps: NonNegative = 1e-8,
    estim_lr0: Positive = 1e-6,
    estim_lr_coef: NonNegative = 1.0,
    weight_decay: NonNegative = 0.0,
    safeguard_warmup: Flag = False,
    weight_decay_mask: Any = None,
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """AdamW whose rate is `learning_rate` times d, an estimate of the distance to the solution.

    With γ the bias-corrected learning rate, r ← beta3·r + γ·d²·⟨g, p₀ - p⟩ and
    s ← beta3·s + γ·d²·g, and d ← max(d, estim_lr_coef·r / ‖s‖₁). Mishchenko and Defazio, "Prodigy:
    An Expeditiously Adaptive Parameter-Free Learner", 2024.

    16-bit parameters are rounded stochastically, unless the chain ends in a rounding stage.

    Args:
        learning_rate: Usually 1, or a schedule that peaks at 1.
        betas: The decays of Adam's moments.
        beta3: The decay of r and s; by default the root of the second beta.
        eps: Added, times d, to the root of the second moment.
        estim_lr0: The first d. On 16-bit weights it is at least 1/32 of a typical last place.
        estim_lr_coef: Multiplies each estimate.
        weight_decay: Decoupled decay, as in AdamW.
        safeguard_warmup: Leave γ out of s, so that a warm-up does not inflate d.
        weight_decay_mask: The leaves to decay, as for `masked`.
        sharded_over: As for `global_norm`. On 16-bit weights, all its ranks must call `init`.

    >>> tx, params = fo.contrib.prodigy(), [torch.zeros(1)]
    >>> state = tx.init(params)
    >>> for _ in range(100):
    ...     params, state = fo.step(tx, params, [params[0] - 50], state)
    >>> bool(state.estim_lr > 1)
    True
    """
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"`betas` is {betas!r}. Pass two numbers, such as (0.9, 0.999).")
    b1, b2 = [checks.decay("betas", beta) for beta in betas]
    return Prodigy(
        learning_rate,
        b1,
        b2,
        b2**0.5 if beta3 is None else beta3,
        eps,
        estim_lr0,
        estim_lr_coef,
        safeguard_warmup,
        add_decayed_weights(weight_decay, weight_decay_mask),
        sharded_over,
    )

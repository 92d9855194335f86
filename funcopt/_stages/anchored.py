"""COCOB and MADGRAD, which place each weight at its start plus a function of the gradients' sum."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import Decay, NonNegative, Rate, Rates, Scalar, ScalarOrSchedule
from funcopt._base.numerics import add_product, add_scaled, plus, scalar_for
from funcopt._core import Field, GradientTransformation, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import APPLIES_RATE, Moments, at_least, magnitudes
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import scale_by_learning_rate
from funcopt.schedules._base import ReadsSchedules, value_at

_EXACT = Field("slot", exact=True)


@describe(
    init_particles=_EXACT,
    cumulative_gradients=_EXACT,
    scale=_EXACT,
    subgradients=_EXACT,
    reward=_EXACT,
)
class COCOBState(NamedTuple):
    """The first parameters, the sum of -g, the largest |g|, the sum of |g|, and the winnings."""

    init_particles: Any
    cumulative_gradients: Any
    scale: Any
    subgradients: Any
    reward: Any


@frozen
class Cocob(Moments):
    alpha: Scalar
    eps: Scalar
    State = COCOBState
    real_slots = ("subgradients", "reward")
    needs_params = True

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        if name == "init_particles":
            return numerics.state_copy(param)
        return magnitudes(param, self.eps) if name == "scale" else super().init_slot(name, param)

    def shared(self, count: Any) -> Any:
        return self.alpha

    def update_leaf(self, grad: Tensor, param: Tensor, alpha: Any, *slots: Tensor) -> Any:
        start, total, largest, sizes, reward = slots
        back, size = start - param, grad.abs()
        total, largest, sizes = total - grad, torch.maximum(largest, size), sizes + size
        reward = add_product(reward, 1.0, grad, back).clamp_min(0)
        # Two ratios, since the square of `largest` may be out of range.
        unit = largest.masked_fill(largest == 0, 1)
        share = total / unit / at_least(sizes / unit + 1, alpha)
        return back + share * (reward / unit + 1), start, total, largest, sizes, reward


@factory
def scale_by_cocob(alpha: NonNegative = 100.0, eps: NonNegative = 1e-8) -> GradientTransformation:
    """COCOB's step, which takes each weight to p₀ - (1 + R / L)·Σg / max(Σ|g| + L, alpha·L).

    L is the largest |g| so far, and at least `eps`, and R ← max(R + g·(p₀ - p), 0). The first step
    is 1 / alpha. It goes downhill as it is, so put no rate after it. Orabona and Tommasi, "Training
    Deep Networks without Learning Rates Through Coin Betting", 2017.

    >>> tx, params = fo.contrib.scale_by_cocob(), [torch.zeros(2)]
    >>> tx.update([torch.tensor([0.1, -50.0])], tx.init(params), params)[0]
    [tensor([-0.0100,  0.0100])]
    """
    return Cocob(alpha, eps)


@factory
def cocob(
    learning_rate: Rates = 1.0,
    alpha: Scalar = 100.0,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> GradientTransformation:
    """COCOB, which needs no rate: `scale_by_cocob` on learning_rate·(g + weight_decay·p).

    A constant rate cancels out, and a schedule weighs the steps' gradients against each other.
    `mask` picks the leaves to decay. Orabona and Tommasi, "Training Deep Networks without Learning
    Rates Through Coin Betting", 2017.

    >>> tx, params = fo.contrib.cocob(), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9900])]
    """
    return chain(
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate, flip_sign=False),
        scale_by_cocob(alpha, eps),
    )


@describe(count="counter", grad_sum_sq=_EXACT, s=_EXACT, x0=_EXACT)
class MadgradState(NamedTuple):
    """The steps taken, weighted sums of |g|² and of g, and the first parameters."""

    count: Tensor  # type: ignore[assignment]
    grad_sum_sq: Any
    s: Any
    x0: Any


@frozen
class Madgrad(ReadsSchedules, Moments):
    rate: ScalarOrSchedule
    momentum: Scalar
    eps: Scalar
    State = MadgradState
    real_slots = ("grad_sum_sq",)
    needs_params = True
    properties = APPLIES_RATE

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        return numerics.state_copy(param) if name == "x0" else super().init_slot(name, param)

    def shared(self, count: Any) -> Any:
        steps = numerics.widen(count)
        rate = scalar_for(value_at(self.rate, count - 1), steps) + scalar_for(self.eps, steps)
        return rate * steps.sqrt(), numerics.complement(self.momentum), self.eps

    def update_leaf(self, grad: Tensor, param: Tensor, shared: Any, *slots: Tensor) -> Any:
        (weight, pull, eps), (squared, total, start) = shared, slots
        squared, total = add_product(squared, weight, grad, grad), add_scaled(total, weight, grad)
        # As in `safe_sqrt`, the floor keeps the root above zero and its derivative finite.
        divisor = plus(squared.clamp_min(torch.finfo(squared.dtype).tiny) ** (1 / 3), eps)
        return (start - param - total / divisor) * pull, squared, total, start


@factory
def scale_by_madgrad(
    learning_rate: Rate, momentum: Decay = 0.9, eps: NonNegative = 1e-6
) -> GradientTransformation:
    """MADGRAD's step: (1 - momentum)·(z - p), where z = p₀ - Σλ·g / (∛(Σλ·|g|²) + eps).

    At step t, λ = (learning_rate + eps)·√t. It goes downhill as it is, so put no rate after it.
    Defazio and Jelassi, "Adaptivity without Compromise: A Momentumized, Adaptive, Dual Averaged
    Gradient Method for Stochastic Optimization", 2021.

    >>> tx, params = fo.contrib.scale_by_madgrad(1.0), [torch.zeros(1)]
    >>> tx.update([torch.tensor([8.0])], tx.init(params), params)[0]
    [tensor([-0.2000])]
    """
    return Madgrad(learning_rate, momentum, eps)


@factory
def madgrad(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
    eps: Scalar = 1e-6,
) -> GradientTransformation:
    """MADGRAD: `scale_by_madgrad` on g + weight_decay·p.

    Defazio and Jelassi, "Adaptivity without Compromise: A Momentumized, Adaptive, Dual Averaged
    Gradient Method for Stochastic Optimization", 2021.

    >>> tx, params = fo.contrib.madgrad(1.0), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([8.0])], tx.init(params))[0]
    [tensor([0.8000])]
    """
    return chain(add_decayed_weights(weight_decay), scale_by_madgrad(learning_rate, momentum, eps))

"""Rules that look ahead along the gradient's last change: Adan and optimistic descent."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.checks import Decay, NonNegative, Real, Scalar, ScalarOrSchedule
from funcopt._base.numerics import (
    add_scaled,
    bias_correction,
    corrected_root,
    mean_square,
    moving_average,
    root_terms,
)
from funcopt._base.pytrees import Params, Updates
from funcopt._core import GradientTransformation, Properties, Stage, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.common import PER_LEAF, UNBIASED, Moments, PerElement, new_scalars, zero_slots
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import descend


def _change(grad: Tensor, previous: Tensor, is_first: Tensor) -> Tensor:
    return torch.where(is_first, 0.0, grad - previous)


@describe(t="counter", m=UNBIASED, v=UNBIASED, g=UNBIASED)
class ScaleByAdanState(NamedTuple):
    """Adan's three moving averages, the last gradient, and the steps taken."""

    m: Any
    v: Any
    n: Any
    g: Any
    t: Tensor


@frozen
class Adan(Moments):
    b1: Scalar
    b2: Scalar
    b3: Scalar
    eps: Scalar
    eps_root: Scalar
    ahead: Scalar | None
    State = ScaleByAdanState
    properties = Properties(squares=("n",))
    real_slots = ("n",)

    def shared(self, count: Any) -> Any:
        first, second, third = [bias_correction(b, count) for b in (self.b1, self.b2, self.b3)]
        terms = root_terms(third, self.eps, self.eps_root)
        ahead = self.b2 if self.ahead is None else self.ahead
        return count == 1, ahead, 1 / first, ahead / second, terms

    def update_leaf(
        self, grad: Tensor, param: Any, shared: Any, m: Tensor, v: Tensor, n: Tensor, last: Tensor
    ) -> Any:
        is_first, ahead, of_m, of_v, terms = shared
        change = _change(grad, last, is_first)
        m = moving_average(m, grad, self.b1)
        v = moving_average(v, change, self.b2)
        n = mean_square(n, add_scaled(grad, ahead, change), self.b3)
        return (m * of_m + v * of_v) / corrected_root(n, terms), m, v, n, grad


@factory
def scale_by_adan(
    b1: Decay = 0.98,
    b2: Decay = 0.92,
    b3: Decay = 0.99,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    *,
    extrapolation: Scalar | None = None,
) -> GradientTransformation:
    """Adan's direction: (m̂ + w·v̂) / (√(n̂ + eps_root) + eps).

    With d the change in g since the last step (0 at the first), m, v and n are bias-corrected
    moving averages of g, of d and of |g + w·d|², with decays b1, b2 and b3. Xie, Zhou, Li, Lin and
    Yan, "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models", 2022.

    w is `extrapolation`, by default b2, as in the paper, which writes each decay as 1 - β. optax
    uses 1 - b2: pass that to follow a run of its own.

    >>> tx, grads = fo.scale_by_adan(), [torch.tensor([0.01, -5.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([ 1.0000, -1.0000])]
    """
    ahead = None if extrapolation is None else checks.non_negative("extrapolation", extrapolation)
    return Adan(b1, b2, b3, eps, eps_root, ahead)


@describe(is_initial_step="shared", previous_gradient=UNBIASED)
class ScaleByOptimisticGradientState(NamedTuple):
    """Whether no step has been taken, and the last gradient."""

    is_initial_step: Tensor
    previous_gradient: Any


class _Last(NamedTuple):
    previous_gradient: Any


@frozen
class OptimisticRule(PerElement):
    scalars: tuple[Any, ...]
    State = _Last

    def shared(self, count: None) -> Any:
        return self.scalars

    def update_leaf(self, grad: Tensor, param: None, shared: Any, last: Tensor) -> Any:
        alpha, beta, is_first = shared
        return grad * alpha + _change(grad, last, is_first) * beta, grad


@frozen
class Optimistic(Stage):
    alpha: Scalar
    beta: Scalar
    State = ScaleByOptimisticGradientState
    properties = PER_LEAF

    def init(self, params: Params) -> Any:
        return self.State(new_scalars(params)[0] == 0, zero_slots(params))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        is_first, last = state
        rule = OptimisticRule((self.alpha, self.beta, is_first))
        updates, (last,) = rule.update(updates, _Last(last))
        return updates, self.State(torch.zeros_like(is_first), last)


@factory
def scale_by_optimistic_gradient(alpha: Real = 1.0, beta: Real = 1.0) -> GradientTransformation:
    """The optimistic gradient, alpha·g + beta·(g - the last g). On the first step it is alpha·g.

    Mokhtari, Ozdaglar and Pattathil, "A Unified Analysis of Extra-gradient and Optimistic Gradient
    Methods for Saddle Point Problems: Proximal Point Approach", 2020.

    >>> tx, grads = fo.scale_by_optimistic_gradient(), [torch.ones(1)]
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> tx.update([torch.tensor([3.0])], state)[0]
    [tensor([5.])]
    """
    return Optimistic(alpha, beta)


@factory
def adan(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    extrapolation: Scalar | None = None,
) -> GradientTransformation:
    """Adan: the update is -rate·((m̂ + b2·v̂) / (√n̂ + eps) + weight_decay·p). See `scale_by_adan`.

    `extrapolation=1 - b2` gives optax's values. Xie, Zhou, Li, Lin and Yan, "Adan: Adaptive
    Nesterov Momentum Algorithm for Faster Optimizing Deep Models", 2022.

    >>> tx, params = fo.adan(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(
        scale_by_adan(b1, b2, b3, eps, eps_root, extrapolation=extrapolation),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )


@factory
def optimistic_gradient_descent(
    learning_rate: ScalarOrSchedule, alpha: Scalar = 1.0, beta: Scalar = 1.0
) -> GradientTransformation:
    """For min-max games: the update is -rate·(alpha·g + beta·(g - the last g)).

    Mokhtari, Ozdaglar and Pattathil, "A Unified Analysis of Extra-gradient and Optimistic Gradient
    Methods for Saddle Point Problems: Proximal Point Approach", 2020.

    >>> tx, params = fo.optimistic_gradient_descent(0.1), [torch.ones(1)]
    >>> params, state = fo.step(tx, params, [torch.tensor([1.0])], tx.init(params))
    >>> fo.step(tx, params, [torch.tensor([2.0])], state)[0]
    [tensor([0.6000])]
    """
    return chain(scale_by_optimistic_gradient(alpha, beta), descend(learning_rate))


@factory
def optimistic_adam_v2(
    learning_rate: ScalarOrSchedule,
    *,
    alpha: Scalar = 1.0,
    beta: Scalar = 1.0,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    nesterov: bool = True,
) -> GradientTransformation:
    """Optimistic Adam: -rate·(alpha·d + beta·(d - the last d)), where d is Adam's direction.

    Daskalakis, Ilyas, Syrgkanis and Zeng, "Training GANs with Optimism", 2018.

    >>> tx, params = fo.optimistic_adam_v2(0.1, nesterov=False), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(alpha, beta),
        descend(learning_rate),
    )

"""Rules that look ahead along the gradient's last change: Adan and optimistic descent."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _numerics, _trees
from funcopt._checks import Scalar
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen
from funcopt._descriptions import describe
from funcopt._numerics import (
    add_scaled,
    bias_correction,
    corrected_root,
    mean_square,
    moving_average,
    root_terms,
)
from funcopt._rule import PerElement
from funcopt._transforms.moments import Moments
from funcopt._trees import Tree


def _change(grad: Tensor, previous: Tensor, is_first: Tensor) -> Tensor:
    return torch.where(is_first, 0.0, grad - previous)


@describe(t="counter")
class ScaleByAdanState(NamedTuple):
    """Adan's three moving averages, the last gradient, and the steps taken."""

    m: Any
    v: Any
    n: Any
    g: Any
    t: Tensor


class _AdanSlots(NamedTuple):
    m: Any
    v: Any
    n: Any
    g: Any
    count: Tensor  # type: ignore[assignment]


@frozen
class AdanRule(Moments):
    b1: Scalar
    b2: Scalar
    b3: Scalar
    eps: Scalar
    eps_root: Scalar
    ahead: Scalar
    State = _AdanSlots
    real_slots = ("n",)

    def shared(self, count: Any) -> Any:
        first, second, third = [bias_correction(b, count) for b in (self.b1, self.b2, self.b3)]
        terms = root_terms(third, self.eps, self.eps_root)
        return count == 1, self.ahead, 1 / first, self.ahead / second, terms

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        is_first, ahead, of_m, of_v, terms = shared
        change = _change(grad, slots[3], is_first)
        m = moving_average(slots[0], grad, self.b1)
        v = moving_average(slots[1], change, self.b2)
        n = mean_square(slots[2], add_scaled(grad, ahead, change), self.b3)
        return (m * of_m + v * of_v) / corrected_root(n, terms), m, v, n, grad


@frozen
class Adan(BaseStage):
    """The rule, with its count under the name `t`."""

    rule: AdanRule
    State = ScaleByAdanState

    def _init(self, params: Tree) -> Tree:
        return self.State(*self.rule._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        updates, slots = self.rule._update(updates, _AdanSlots(*state), params, ctx)
        return updates, self.State(*slots)


@factory
def scale_by_adan(
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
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
    decays = _checks.decay("b1", b1), _checks.decay("b2", b2), _checks.decay("b3", b3)
    pads = _checks.non_negative("eps", eps), _checks.non_negative("eps_root", eps_root)
    ahead = _checks.non_negative("extrapolation", b2 if extrapolation is None else extrapolation)
    return Adan(AdanRule(*decays, *pads, ahead))


@describe(is_initial_step="shared")
class ScaleByOptimisticGradientState(NamedTuple):
    """Whether no step has been taken, and the last gradient."""

    is_initial_step: Tensor
    previous_gradient: Any


class _Previous(NamedTuple):
    previous_gradient: Any


@frozen
class OptimisticRule(PerElement):
    alpha: Scalar
    beta: Scalar
    is_first: Any = None
    State = _Previous

    def shared(self, count: Any) -> Any:
        return self.alpha, self.beta, self.is_first

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        alpha, beta, is_first = shared
        return grad * alpha + _change(grad, slots[0], is_first) * beta, grad


@frozen
class Optimistic(BaseStage):
    alpha: Scalar
    beta: Scalar
    State = ScaleByOptimisticGradientState

    def _init(self, params: Tree) -> Tree:
        is_first = _numerics.as_scalar(True, torch.bool, _numerics.device_of(_trees.leaves(params)))
        return self.State(is_first, *OptimisticRule(self.alpha, self.beta)._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        rule = OptimisticRule(self.alpha, self.beta, state.is_initial_step)
        updates, slots = rule._update(updates, _Previous(state.previous_gradient), params, ctx)
        return updates, self.State(torch.zeros_like(state.is_initial_step), *slots)


@factory
def scale_by_optimistic_gradient(alpha: Scalar = 1.0, beta: Scalar = 1.0) -> GradientTransformation:
    """The optimistic gradient, alpha·g + beta·(g - the last g). On the first step it is alpha·g.

    Mokhtari, Ozdaglar and Pattathil, "A Unified Analysis of Extra-gradient and Optimistic Gradient
    Methods for Saddle Point Problems: Proximal Point Approach", 2020.

    >>> tx, grads = fo.scale_by_optimistic_gradient(), [torch.ones(1)]
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> tx.update([torch.tensor([3.0])], state)[0]
    [tensor([5.])]
    """
    return Optimistic(_checks.number("alpha", alpha), _checks.number("beta", beta))

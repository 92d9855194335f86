"""AdEMAMix: Adam with a second, much slower, average of the gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.checks import Decay, Dtype, Fraction, NonNegative, Rate, Scalar, ScalarOrSchedule
from funcopt._base.numerics import (
    add_scaled,
    bias_correction,
    corrected_root,
    mean_square,
    moving_average,
    root_terms,
    towards,
)
from funcopt._base.pytrees import Params, Updates
from funcopt._core import GradientTransformation, Properties, Stage, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import PER_LEAF, UNBIASED, Moments
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import descend
from funcopt.schedules._base import ReadsSchedules, value_at


@describe(count="counter", count_m2="counter", m1=UNBIASED, m2=UNBIASED)
class ScaleByAdemamixState(NamedTuple):
    """The steps taken, the step that the schedules read, both means, and the second moment."""

    count: Tensor  # type: ignore[assignment]
    count_m2: Tensor
    m1: Any
    m2: Any
    nu: Any


@describe(m1=UNBIASED)
class _Slots(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    m1: Any
    m2: Any
    nu: Any


@frozen
class AdemamixRule(Moments):
    b3: Any
    alpha: Any
    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    mu_dtype: torch.dtype | None
    State = _Slots
    real_slots = ("nu",)

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype if name == "m1" else None

    def shared(self, count: Any) -> Any:
        terms = root_terms(bias_correction(self.b2, count), self.eps, self.eps_root)
        return numerics.complement(self.b3), 1 / bias_correction(self.b1, count), self.alpha, terms

    def update_leaf(
        self, grad: Tensor, param: Any, shared: Any, m1: Tensor, m2: Tensor, nu: Tensor
    ) -> Any:
        slow, of_m1, of_m2, terms = shared
        m1, m2 = moving_average(m1, grad, self.b1), towards(m2, grad, slow)
        nu = mean_square(nu, grad, self.b2)
        return (m1 * of_m1 + m2 * of_m2) / corrected_root(nu, terms), m1, m2, nu


@frozen
class Ademamix(ReadsSchedules, Stage):
    """The rule, with `b3` and `alpha` read from their schedules at `count_m2`."""

    b3: ScalarOrSchedule
    alpha: ScalarOrSchedule
    fixed: tuple[Any, ...]
    State = ScaleByAdemamixState
    properties = PER_LEAF

    def init(self, params: Params) -> Any:
        count, *slots = AdemamixRule(self.b3, self.alpha, *self.fixed).init(params)
        return self.State(count, count.clone(), *slots)

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        at = state.count_m2
        rule = AdemamixRule(value_at(self.b3, at), value_at(self.alpha, at), *self.fixed)
        old = _Slots(state.count, state.m1, state.m2, state.nu)
        updates, (count, *slots) = rule.update(updates, old)
        return updates, self.State(count, numerics.safe_increment(at), *slots)


@factory
def scale_by_ademamix(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: Rate = 6.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Dtype = None,
) -> GradientTransformation:
    """AdEMAMix's direction: (m̂ + alpha·s) / (√(v̂ + eps_root) + eps).

    m̂ and v̂ are Adam's, and s ← b3·s + (1 - b3)·g has no bias correction. `b3` and `alpha` may be
    schedules. `mu_dtype` applies to m alone, since half precision would round s's steps away.
    Pagliardini, Ablin and Grangier, "The AdEMAMix Optimizer: Better, Faster, Older", 2024.

    >>> tx, grads = fo.contrib.scale_by_ademamix(b3=0.75, alpha=2.0), [torch.ones(1)]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([1.5000])]
    """
    return Ademamix(
        b3 if callable(b3) else checks.fraction("b3", b3), alpha, (b1, b2, eps, eps_root, mu_dtype)
    )


@factory
def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> GradientTransformation:
    """AdEMAMix: the update is -rate·((m̂ + alpha·s) / (√v̂ + eps) + weight_decay·p).

    s is a slow average of the gradient; see `scale_by_ademamix`. Pagliardini, Ablin and Grangier,
    "The AdEMAMix Optimizer: Better, Faster, Older", 2024.

    >>> tx, params = fo.contrib.ademamix(0.1, b3=0.9), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8500])]
    """
    return chain(
        scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )


@describe(t="counter", m=UNBIASED)
class ScaleBySimplifiedAdEMAMixState(NamedTuple):
    """The steps taken, the momentum, and the second moment."""

    t: Tensor
    m: Any
    n: Any


@frozen
class SimplifiedAdemamix(ReadsSchedules, Moments):
    b1: Scalar
    b2: Scalar
    alpha: ScalarOrSchedule
    eps: Scalar
    eps_root: Scalar
    State = ScaleBySimplifiedAdEMAMixState
    properties = Properties(squares=("n",))
    real_slots = ("n",)

    def shared(self, count: Any) -> Any:
        terms = root_terms(bias_correction(self.b2, count), self.eps, self.eps_root)
        return value_at(self.alpha, count - 1), terms

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, m: Tensor, n: Tensor) -> Any:
        alpha, terms = shared
        m, n = add_scaled(grad, self.b1, m), mean_square(n, grad, self.b2)
        return add_scaled(m, alpha, grad) / corrected_root(n, terms), m, n


@factory
def scale_by_simplified_ademamix(
    b1: Fraction = 0.99,
    b2: Decay = 0.95,
    alpha: Rate = 0.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
) -> GradientTransformation:
    """Simplified AdEMAMix's direction: (m + alpha·g) / (√(v̂ + eps_root) + eps).

    v̂ is Adam's, and m ← b1·m + g, which grows to 1 / (1 - b1) times Adam's. `alpha` may be a
    schedule. Morwani and others, "Connections between Schedule-Free Optimizers, AdEMAMix, and
    Accelerated SGD Variants", 2025.

    >>> tx, grads = fo.contrib.scale_by_simplified_ademamix(alpha=0.5), [torch.tensor([4.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([1.5000])]
    """
    return SimplifiedAdemamix(b1, b2, alpha, eps, eps_root)


@factory
def simplified_ademamix(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.99,
    b2: Scalar = 0.95,
    alpha: ScalarOrSchedule = 0.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> GradientTransformation:
    """AdEMAMix with one momentum: -rate·((m + alpha·g) / (√v̂ + eps) + weight_decay·p).

    See `scale_by_simplified_ademamix`. Morwani and others, "Connections between Schedule-Free
    Optimizers, AdEMAMix, and Accelerated SGD Variants", 2025.

    >>> tx, params = fo.contrib.simplified_ademamix(0.1, alpha=0.5), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8500])]
    """
    return chain(
        scale_by_simplified_ademamix(b1, b2, alpha, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )

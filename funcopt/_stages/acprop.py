"""ACProp: the gradient, over the spread that earlier gradients had."""

from typing import Any

from torch import Tensor

from funcopt._base.checks import Decay, NonNegative, Scalar, ScalarOrSchedule
from funcopt._base.numerics import (
    bias_correction,
    corrected_root,
    mean_square,
    moving_average,
    plus,
    root_terms,
)
from funcopt._core import GradientTransformation, chain
from funcopt._core.recipes import factory, frozen
from funcopt._stages.adam import Adam
from funcopt._stages.adam_variants import ScaleByBeliefState
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import descend


@frozen
class Acprop(Adam):
    State = ScaleByBeliefState

    def shared(self, count: Tensor) -> Any:
        before = bias_correction(self.b2, (count - 1).clamp_min(1))
        return root_terms(before, self.eps, 0), before.new_ones(()) + self.eps

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, mu: Tensor, nu: Tensor) -> Any:
        terms, at_first = shared
        # The count cannot tell a leaf's first step, since its earlier gradients may have been None.
        update = grad / corrected_root(nu, terms).where(nu != 0, at_first)
        nu = plus(mean_square(nu, grad - mu, self.b2), self.eps_root)
        return update, moving_average(mu, grad, self.b1), nu


@factory
def scale_by_acprop(
    b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-16, eps_root: NonNegative = 1e-16
) -> GradientTransformation:
    """ACProp's direction: g / (√ŝ + eps), with the bias-corrected s of the step before.

    Then s ← b2·s + (1 - b2)·|g - m|² + eps_root, and after it m ← b1·m + (1 - b1)·g. Where s is
    still 0, as at a leaf's first step, ŝ counts as 1. Zhuang and others, "Momentum Centering and
    Asynchronous Update for Adaptive Gradient Methods", 2021.

    >>> tx, grads = fo.contrib.scale_by_acprop(), [torch.tensor([4.0])]
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> tx.update([torch.tensor([2.0])], state)[0]
    [tensor([0.5000])]
    """
    return Acprop(b1, b2, eps, eps_root, None, False)


@factory
def acprop(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> GradientTransformation:
    """ACProp: the update is -rate·(g / (√ŝ + eps) + weight_decay·p). See `scale_by_acprop`.

    `mask` picks the leaves to decay. Zhuang and others, "Momentum Centering and Asynchronous Update
    for Adaptive Gradient Methods", 2021.

    >>> tx, params = fo.contrib.acprop(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([2.0])], tx.init(params))[0]
    [tensor([0.8000])]
    """
    return chain(
        scale_by_acprop(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )

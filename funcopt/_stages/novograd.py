"""NovoGrad: momentum on gradients that are divided by their leaf's recent norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import Dtype, Fraction, NonNegative, Scalar, ScalarOrSchedule
from funcopt._base.numerics import add_scaled, complement, squares, widen
from funcopt._core import GradientTransformation, Rule, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import over_root, statistic, times_ratio
from funcopt._stages.scaling import descend


@describe(count="counter")
class ScaleByNovogradState(NamedTuple):
    """The steps taken, each leaf's momentum, and a moving average of its squared norm."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any


@frozen
class Novograd(Rule):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    weight_decay: Scalar
    mu_dtype: torch.dtype | None
    State = ScaleByNovogradState
    needs_params = True

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype if name == "mu" else None

    def slot_decay(self, name: str) -> Scalar:
        return self.b1

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        if name == "mu":
            return torch.zeros_like(param, dtype=numerics.stored_dtype(param, self.mu_dtype))
        return statistic(param)

    def shared(self, count: Tensor) -> Tensor:
        return count == 1

    def update_leaf(
        self, grad: Tensor, param: Tensor, is_first: Tensor, mu: Tensor, nu: Tensor
    ) -> Any:
        squared = squares(grad).sum()
        b2 = numerics.wide_scalar_for(self.b2, grad)
        nu = torch.where(is_first, squared, b2 * widen(nu) + complement(b2) * squared)
        step = times_ratio(grad, over_root(1.0, nu + self.eps_root, self.eps))
        mu = add_scaled(add_scaled(step, self.weight_decay, param), self.b1, mu)
        return mu, mu, nu


@factory
def scale_by_novograd(
    b1: Fraction = 0.9,
    b2: Fraction = 0.25,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    mu_dtype: Dtype = None,
) -> GradientTransformation:
    """NovoGrad's direction: m ← b1·m + g / (√(v + eps_root) + eps) + weight_decay·p.

    v is one number for each leaf: ‖g‖² at the first step, and then b2·v + (1 - b2)·‖g‖². Ginsburg
    et al., "Stochastic Gradient Methods with Layer-wise Adaptive Moments for Training of Deep
    Networks", 2019.

    >>> tx, grads = fo.scale_by_novograd(), [torch.tensor([3.0, 4.0])]
    >>> tx.update(grads, tx.init(grads), grads)[0]
    [tensor([0.6000, 0.8000])]
    """
    return Novograd(b1, b2, eps, eps_root, weight_decay, mu_dtype)


@factory
def novograd(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.25,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
) -> GradientTransformation:
    """NovoGrad: momentum on gradients divided by their recent norms. See `scale_by_novograd`.

    Ginsburg et al., "Stochastic Gradient Methods with Layer-wise Adaptive Moments for Training of
    Deep Networks", 2019.

    >>> tx, params = fo.novograd(0.1), [torch.ones(2)]
    >>> fo.step(tx, params, [torch.tensor([3.0, 4.0])], tx.init(params))[0]
    [tensor([0.9400, 0.9200])]
    """
    return chain(scale_by_novograd(b1, b2, eps, eps_root, weight_decay), descend(learning_rate))

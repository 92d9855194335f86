"""Adam's scaling."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks
from funcopt._checks import Scalar
from funcopt._core import GradientTransformation, factory, frozen
from funcopt._descriptions import describe
from funcopt._numerics import (
    add_scaled,
    bias_correction,
    complement,
    mean_square,
    moving_average,
    plus,
    real_dtype,
    root_terms,
    safe_sqrt,
)
from funcopt._rule import PerElement


@describe(count="counter")
class ScaleByAdamState(NamedTuple):
    """The steps taken, and moving averages of each leaf's gradient and of its square."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any


@describe(count="counter")
class ScaleByAmsgradState(NamedTuple):
    """Adam's state, and the largest second moment so far."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any
    nu_max: Any


@frozen
class AdamFamily(PerElement):
    """Adam's hyperparameters, slots and bias corrections, which its variants share."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    mu_dtype: torch.dtype | None
    nesterov: bool
    State = ScaleByAdamState

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype if name == "mu" else None

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        if name == "mu":
            return super().init_slot(name, param)
        return torch.zeros_like(param, dtype=real_dtype(param.dtype))

    def shared(self, count: Any) -> Any:
        """The weights of mu and of the gradient in the first moment, and nu's `root_terms`."""
        first, second = 1 / bias_correction(self.b1, count), self.second_terms(count)
        if not self.nesterov:
            return first, None, second
        return self.b1 / bias_correction(self.b1, count + 1.0), (1 - self.b1) * first, second

    def second_terms(self, count: Tensor) -> Any:
        return root_terms(bias_correction(self.b2, count), self.eps, self.eps_root)


@frozen
class Adam(AdamFamily):
    """With c1 and c2 the bias corrections, m̂ / (√v̂ + eps) is m / (√v·c1/√c2 + c1·eps).

    The second form takes two passes fewer over a leaf.
    """

    def shared(self, count: Any) -> Any:
        c1, c2 = bias_correction(self.b1, count), bias_correction(self.b2, count)
        ahead = self.b1 * c1 / bias_correction(self.b1, count + 1.0) if self.nesterov else None
        padded = isinstance(self.eps_root, Tensor) or self.eps_root != 0
        return ahead, c1 * c2.rsqrt(), c1 * self.eps, c2 * self.eps_root if padded else 0

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        ahead, correction, eps, eps_root = shared
        mu = moving_average(slots[0], grad, self.b1)
        nu = mean_square(slots[1], grad, self.b2)
        first = mu if ahead is None else add_scaled(mu * ahead, complement(self.b1), grad)
        second = self.second_moments(nu, *slots[2:])
        root = safe_sqrt(plus(second[-1], eps_root))
        return first / torch.addcmul(eps, root, correction), mu, *second

    def second_moments(self, nu: Tensor, *slots: Tensor) -> list[Tensor]:
        """The new slots from `nu` on. The update is divided by the root of the last."""
        return [nu]


@frozen
class AdamWithMaximum(Adam):
    """torch.optim's AMSGrad, which takes the maximum before the bias correction."""

    State = ScaleByAmsgradState  # type: ignore[assignment]

    def second_moments(self, nu: Tensor, *slots: Tensor) -> list[Tensor]:
        return [nu, torch.maximum(slots[0], nu)]


def adam_fields(
    b1: Scalar, b2: Scalar, eps: Scalar, eps_root: Scalar, mu_dtype: Any, nesterov: bool
) -> tuple[Any, ...]:
    return (
        _checks.decay("b1", b1),
        _checks.decay("b2", b2),
        _checks.non_negative("eps", eps),
        _checks.non_negative("eps_root", eps_root),
        _checks.dtype("mu_dtype", mu_dtype),
        _checks.flag("nesterov", nesterov),
    )


@factory
def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
) -> GradientTransformation:
    """Adam's direction: m̂ / (√(v̂ + eps_root) + eps).

    m ← b1·m + (1 - b1)·g and v ← b2·v + (1 - b2)·|g|², and at step t, m̂ = m / (1 - b1ᵗ) and
    v̂ = v / (1 - b2ᵗ). Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    Args:
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: Added outside the root.
        eps_root: Added inside the root. Derivatives at a zero gradient are finite without it.
        mu_dtype: The dtype in which m is stored; by default the leaf's, but at least float32.
        nesterov: Look one step of momentum ahead, as NAdam does.
        amsgrad: Divide by the largest v so far, as torch.optim does. This adds a third buffer.

    >>> tx, grads = fo.scale_by_adam(), [torch.tensor([0.01, -5.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([ 1.0000, -1.0000])]
    """
    rule = AdamWithMaximum if _checks.flag("amsgrad", amsgrad) else Adam
    return rule(*adam_fields(b1, b2, eps, eps_root, mu_dtype, nesterov))

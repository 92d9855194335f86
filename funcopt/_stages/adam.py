"""Adam, AdamW and NAdam."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.checks import Scalar, ScalarOrSchedule
from funcopt._base.numerics import (
    add_scaled,
    bias_correction,
    corrected_root,
    mean_square,
    moving_average,
    root_terms,
)
from funcopt._core import GradientTransformation, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import Moments
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import descend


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
class AdamFamily(Moments):
    """Adam's hyperparameters, slots and bias corrections, which its variants share."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    mu_dtype: torch.dtype | None
    nesterov: bool
    State = ScaleByAdamState
    real_slots = ("nu", "nu_max")

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype if name == "mu" else None

    def shared(self, count: Tensor) -> Any:
        return mean_weights(self.b1, count, self.nesterov), self.second_terms(count)

    def second_terms(self, count: Tensor) -> Any:
        return root_terms(bias_correction(self.b2, count), self.eps, self.eps_root)


def mean_weights(b1: Scalar, count: Tensor, nesterov: bool) -> tuple[Tensor, Tensor | None]:
    """The weights of m and of g in m̂."""
    correction = 1 / bias_correction(b1, count)
    if not nesterov:
        return correction, None
    return b1 / bias_correction(b1, count + 1.0), (1 - b1) * correction


def corrected_mean(mu: Tensor, grad: Tensor, weights: Any) -> Tensor:
    of_mu, of_grad = weights
    mu = mu if of_mu is None else mu * of_mu
    return mu if of_grad is None else add_scaled(mu, of_grad, grad)


class Adam(AdamFamily):
    def shared(self, count: Tensor) -> Any:
        first, (gain, eps, eps_root) = terms = super().shared(count)
        if self.nesterov:
            return terms
        # m's correction divides the denominator's scalars, which spares each element a product.
        eps = eps / first[0] if isinstance(eps, Tensor) else eps
        return (None, None), (gain / first[0], eps, eps_root)

    def update_leaf(self, grad: Tensor, param: None, shared: Any, mu: Tensor, nu: Tensor) -> Any:
        first, second = shared
        mu = moving_average(mu, grad, self.b1)
        nu = mean_square(nu, grad, self.b2)
        return corrected_mean(mu, grad, first) / corrected_root(nu, second), mu, nu


class AdamWithMaximum(Adam):
    """torch.optim's AMSGrad, which takes the maximum before the bias correction."""

    State = ScaleByAmsgradState  # type: ignore[assignment]

    def update_leaf(self, grad: Tensor, param: None, shared: Any, *slots: Tensor) -> Any:
        (first, second), (mu, nu, nu_max) = shared, slots
        mu = moving_average(mu, grad, self.b1)
        nu = mean_square(nu, grad, self.b2)
        nu_max = torch.maximum(nu_max, nu)
        return corrected_mean(mu, grad, first) / corrected_root(nu_max, second), mu, nu, nu_max


def adam_fields(
    b1: Scalar, b2: Scalar, eps: Scalar, eps_root: Scalar, mu_dtype: Any, nesterov: bool
) -> tuple[Any, ...]:
    return (
        checks.decay("b1", b1),
        checks.decay("b2", b2),
        checks.non_negative("eps", eps),
        checks.non_negative("eps_root", eps_root),
        checks.dtype("mu_dtype", mu_dtype),
        checks.flag("nesterov", nesterov),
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
    rule = AdamWithMaximum if checks.flag("amsgrad", amsgrad) else Adam
    return rule(*adam_fields(b1, b2, eps, eps_root, mu_dtype, nesterov))


@factory
def adam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
) -> GradientTransformation:
    """Adam: the update is -rate·m̂ / (√v̂ + eps). See `scale_by_adam` for the arguments.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> tx, params = fo.adam(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, amsgrad=amsgrad),
        descend(learning_rate),
    )


@factory
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
    cautious_decay: bool = False,
) -> GradientTransformation:
    """Adam with decoupled decay: the update is -rate·(m̂ / (√v̂ + eps) + weight_decay·p).

    `mask` picks the leaves to decay. The default decay is optax's 1e-4; torch.optim's is 1e-2.
    `cautious_decay` decays only the elements where m̂·p ≥ 0, as in `add_decayed_weights`.
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    >>> tx, params = fo.adamw(0.1, weight_decay=0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8900])]
    """
    cautious = {"cautious": True} if checks.flag("cautious_decay", cautious_decay) else {}
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, amsgrad=amsgrad),
        add_decayed_weights(weight_decay, mask, **cautious),
        descend(learning_rate),
    )


@factory
def nadam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """`adam` with Nesterov's momentum: m̂ = b1·m / (1 - b1ᵗ⁺¹) + (1 - b1)·g / (1 - b1ᵗ).

    b1 is constant, where torch.optim's NAdam warms it up. Dozat, "Incorporating Nesterov Momentum
    into Adam", 2016.

    >>> tx, params = fo.nadam(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8526])]
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@factory
def nadamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """`nadam` with `adamw`'s decay: the update is -rate·(m̂ / (√v̂ + eps) + weight_decay·p).

    Dozat, "Incorporating Nesterov Momentum into Adam", 2016.

    >>> tx, params = fo.nadamw(0.1, weight_decay=0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8426])]
    """
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )

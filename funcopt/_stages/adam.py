"""Adam, AdamW and NAdam."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from funcopt._base.checks import Decay, Dtype, Flag, NonNegative, Scalar, ScalarOrSchedule
from funcopt._base.numerics import (
    add_scaled,
    bias_correction,
    corrected_root,
    mean_square,
    moving_average,
    root_terms,
)
from funcopt._core import GradientTransformation, Rule, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import magnitudes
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


class Corrections(NamedTuple):
    """A step's bias corrections: m̂ = of_mu·m + of_grad·g, over gain·√(v + eps_root) + eps.

    Without `of_mu`, m is taken as it is, and without `of_grad`, g is left out.
    """

    gain: Tensor
    eps: Scalar
    eps_root: Scalar
    of_mu: Any = None
    of_grad: Any = None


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


def direction(mu: Tensor, nu: Tensor, grad: Tensor, by: Corrections) -> Tensor:
    mean = corrected_mean(mu, grad, (by.of_mu, by.of_grad))
    return mean / corrected_root(nu, (by.gain, by.eps, by.eps_root))


@frozen
class Adam(Rule):
    """Adam's formula. Its variants keep its hyperparameters and slots."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    mu_dtype: torch.dtype | None
    nesterov: bool
    State: ClassVar[Any] = ScaleByAdamState
    elementwise = True

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype if name == "mu" else None

    def slot_decay(self, name: str) -> Scalar:
        return self.b1

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        return super().init_slot(name, param) if name == "mu" else magnitudes(param)

    def corrections(self, count: Tensor, eps_root: Scalar) -> Corrections:
        of_mu, of_grad = mean_weights(self.b1, count, self.nesterov)
        gain, eps, eps_root = root_terms(bias_correction(self.b2, count), self.eps, eps_root)
        return Corrections(gain, eps, eps_root, of_mu, of_grad)

    def shared(self, count: Tensor) -> Any:
        by = self.corrections(count, self.eps_root)
        if self.nesterov:
            return by
        # m's correction divides the denominator's scalars, which spares each element a product.
        eps = by.eps / by.of_mu if isinstance(by.eps, Tensor) else by.eps
        return Corrections(by.gain / by.of_mu, eps, by.eps_root)

    def update_leaf(self, grad: Tensor, param: None, shared: Any, mu: Tensor, nu: Tensor) -> Any:
        mu = moving_average(mu, grad, self.b1)
        nu = mean_square(nu, grad, self.b2)
        return direction(mu, nu, grad, shared), mu, nu


class AdamWithMaximum(Adam):
    """torch.optim's AMSGrad, which takes the maximum before the bias correction."""

    State = ScaleByAmsgradState

    def update_leaf(self, grad: Tensor, param: None, shared: Any, *slots: Tensor) -> Any:
        mu, nu, nu_max = slots
        mu = moving_average(mu, grad, self.b1)
        nu = mean_square(nu, grad, self.b2)
        nu_max = torch.maximum(nu_max, nu)
        return direction(mu, nu_max, grad, shared), mu, nu, nu_max


@factory
def scale_by_adam(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Dtype = None,
    *,
    nesterov: Flag = False,
    amsgrad: Flag = False,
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
    rule = AdamWithMaximum if amsgrad else Adam
    return rule(b1, b2, eps, eps_root, mu_dtype, nesterov)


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
    cautious_decay: Flag = False,
) -> GradientTransformation:
    """Adam with decoupled decay: the update is -rate·(m̂ / (√v̂ + eps) + weight_decay·p).

    `mask` picks the leaves to decay. The default decay is optax's 1e-4; torch.optim's is 1e-2.
    `cautious_decay` decays only the elements where m̂·p ≥ 0, as in `add_decayed_weights`.
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    >>> tx, params = fo.adamw(0.1, weight_decay=0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8900])]
    """
    cautious = {"cautious": True} if cautious_decay else {}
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

"""Rules that keep Adam's first moment and change what it is divided by."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.checks import Decay, Dtype, Flag, Fraction, NonNegative, Scalar, ScalarOrSchedule
from funcopt._base.numerics import (
    abs2,
    add_product,
    bias_correction,
    complement,
    corrected_root,
    mean_square,
    moving_average,
    padded_root,
    plus,
    wide_scalar_for,
    widen,
)
from funcopt._core import GradientTransformation, Properties, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.adam import (
    Adam,
    ScaleByAdamState,
    ScaleByAmsgradState,
    corrected_mean,
    direction,
)
from funcopt._stages.common import Moments, magnitudes
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import descend


@frozen
class Amsgrad(Adam):
    correct_mu: bool
    correct_nu: bool
    State = ScaleByAmsgradState

    def shared(self, count: Any) -> Any:
        of_mu = 1 / bias_correction(self.b1, count) if self.correct_mu else 1.0
        return of_mu, 1 / bias_correction(self.b2, count) if self.correct_nu else 1.0

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        (of_mu, of_nu), (mu, nu, nu_max) = shared, slots
        mu = moving_average(mu, grad, self.b1)
        nu = mean_square(nu, grad, self.b2)
        nu_max = torch.maximum(nu_max, nu * of_nu)
        return mu * of_mu / padded_root(nu_max, self.eps, self.eps_root), mu, nu, nu_max


@factory
def scale_by_amsgrad(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Dtype = None,
    bias_correction_mu: Flag = True,
    bias_correction_nu: Flag = True,
) -> GradientTransformation:
    """`scale_by_adam` with the largest v̂ so far in place of v̂.

    The maximum is taken after the bias correction. `scale_by_adam(amsgrad=True)` takes it before,
    as torch.optim does. The last two flags turn off the correction of m and of v, which the paper
    does without. Reddi, Kale and Kumar, "On the Convergence of Adam and Beyond", 2018.

    >>> tx, grads = fo.scale_by_amsgrad(b1=0.0), [torch.tensor([4.0])]
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> tx.update([torch.tensor([1.0])], state)[0]
    [tensor([0.2500])]
    """
    return Amsgrad(b1, b2, eps, eps_root, mu_dtype, False, bias_correction_mu, bias_correction_nu)


@frozen
class Adamax(Moments):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    State = ScaleByAdamState
    real_slots = ("nu",)
    properties = Properties(squares=())

    def shared(self, count: Any) -> Any:
        return 1 / bias_correction(self.b1, count), self.b2

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, mu: Tensor, nu: Tensor) -> Any:
        of_mu, b2 = shared
        mu = moving_average(mu, grad, self.b1)
        nu = torch.maximum(plus(grad.abs(), self.eps), nu * b2)
        return mu * of_mu / nu.clamp_min(torch.finfo(nu.dtype).tiny), mu, nu


@factory
def scale_by_adamax(
    b1: Decay = 0.9, b2: Fraction = 0.999, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """Adam in the infinity norm: m̂ / u, where u ← max(b2·u, |g| + eps).

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> tx, grads = fo.scale_by_adamax(), [torch.tensor([0.01, -5.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([ 1.0000, -1.0000])]
    """
    return Adamax(b1, b2, eps)


@describe(count="counter")
class ScaleByBeliefState(NamedTuple):
    """The steps taken, and moving averages of the gradient and of its squared surprise."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any


@frozen
class Belief(Adam):
    State = ScaleByBeliefState

    def shared(self, count: Tensor) -> Any:
        return self.corrections(count, 0)

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, mu: Tensor, nu: Tensor) -> Any:
        mu = moving_average(mu, grad, self.b1)
        nu = plus(mean_square(nu, grad - mu, self.b2), self.eps_root)
        return direction(mu, nu, grad, shared), mu, nu


@factory
def scale_by_belief(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    *,
    nesterov: Flag = False,
) -> GradientTransformation:
    """AdaBelief's direction: m̂ / (√ŝ + eps), where s ← b2·s + (1 - b2)·|g - m|² + eps_root.

    Zhuang and others, "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
    Gradients", 2020.

    >>> tx, grads = fo.scale_by_belief(b1=0.7), [torch.tensor([3.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([1.4286])]
    """
    return Belief(b1, b2, eps, eps_root, None, nesterov)


@frozen
class Yogi(Adam):
    first_nu: Scalar

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        return magnitudes(param, self.first_nu) if name == "nu" else super().init_slot(name, param)

    def shared(self, count: Tensor) -> Any:
        return self.corrections(count, self.eps_root)

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, mu: Tensor, nu: Tensor) -> Any:
        mu, sign = moving_average(mu, grad, self.b1), (abs2(grad) - nu).sign()
        nu = add_product(nu, complement(self.b2), sign * grad, grad)
        return direction(mu, nu, grad, shared), mu, nu


@factory
def scale_by_yogi(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-3,
    eps_root: NonNegative = 0.0,
    initial_accumulator_value: NonNegative = 1e-6,
) -> GradientTransformation:
    """`scale_by_adam` with an additive second moment: v ← v + (1 - b2)·sign(|g|² - v)·|g|².

    v begins at `initial_accumulator_value`. Zaheer, Reddi, Sachan, Kale and Kumar, "Adaptive
    Methods for Nonconvex Optimization", 2018.

    >>> tx, grads = fo.scale_by_yogi(eps=1.0), [torch.tensor([3.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([0.7500])]
    """
    return Yogi(b1, b2, eps, eps_root, None, False, initial_accumulator_value)


@frozen
class Radam(Adam):
    threshold: Scalar

    def shared(self, count: Any) -> Any:
        by, of_nu = self.corrections(count, self.eps_root), 1 / bias_correction(self.b2, count)
        longest = 2 / (1 - wide_scalar_for(self.b2, count)) - 1
        length = longest - 2 * widen(count) * (of_nu - 1)  # b/(1 - b) = 1/(1 - b) - 1
        tractable = length >= self.threshold
        # Until then the ratio has no real root, and its derivative must not be NaN.
        above = torch.where(tractable, (length - 4) * (length - 2) * longest, 1)
        below = torch.where(tractable, (longest - 4) * (longest - 2) * length, 1)
        return tractable, (above / below).sqrt(), by

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, mu: Tensor, nu: Tensor) -> Any:
        tractable, rectifier, by = shared
        mu = moving_average(mu, grad, self.b1)
        nu = mean_square(nu, grad, self.b2)
        plain = corrected_mean(mu, grad, (by.of_mu, by.of_grad))
        adaptive = plain / corrected_root(nu, (by.gain, by.eps, by.eps_root))
        return torch.where(tractable, adaptive * rectifier, plain), mu, nu


@factory
def scale_by_radam(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: Annotated[Scalar, checks.within(at_least=4)] = 5.0,
    *,
    nesterov: Flag = False,
) -> GradientTransformation:
    """Rectified Adam: m̂ while ρ < threshold, and from then on r times Adam's direction.

    ρ∞ = 2/(1 - b2) - 1, ρ = ρ∞ - 2t·b2ᵗ/(1 - b2ᵗ), and r² = (ρ - 4)(ρ - 2)ρ∞ / ((ρ∞ - 4)(ρ∞ - 2)ρ).
    Liu and others, "On the Variance of the Adaptive Learning Rate and Beyond", 2020.

    >>> tx, grads = fo.scale_by_radam(), [torch.tensor([4.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([4.])]
    """
    return Radam(b1, b2, eps, eps_root, None, nesterov, threshold)


@factory
def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> GradientTransformation:
    """AMSGrad: the update is -rate·m̂ / (√(the largest v̂ so far) + eps). See `scale_by_amsgrad`.

    For torch.optim's variant, use `adam(amsgrad=True)`. Reddi, Kale and Kumar, "On the Convergence
    of Adam and Beyond", 2018.

    >>> tx, params = fo.amsgrad(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(
        scale_by_amsgrad(b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu),
        descend(learning_rate),
    )


@factory
def adamax(
    learning_rate: ScalarOrSchedule, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> GradientTransformation:
    """AdaMax: the update is -rate·m̂ / u, where u ← max(b2·u, |g| + eps).

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> tx, params = fo.adamax(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(scale_by_adamax(b1, b2, eps), descend(learning_rate))


@factory
def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
) -> GradientTransformation:
    """`adamax` with decoupled decay: the update is -rate·(m̂ / u + weight_decay·p).

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    >>> tx, params = fo.adamaxw(0.1, weight_decay=0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8900])]
    """
    return chain(
        scale_by_adamax(b1, b2, eps),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )


@factory
def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """AdaBelief: Adam with |g - m|² in place of |g|², and decoupled decay. See `scale_by_belief`.

    Zhuang and others, "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
    Gradients", 2020.

    >>> tx, params = fo.adabelief(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8889])]
    """
    decay = [] if weight_decay is None else [add_decayed_weights(weight_decay, weight_decay_mask)]
    return chain(
        scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov), *decay, descend(learning_rate)
    )


@factory
def yogi(
    learning_rate: ScalarOrSchedule, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-3
) -> GradientTransformation:
    """Yogi: Adam with v ← v + (1 - b2)·sign(|g|² - v)·|g|². See `scale_by_yogi`.

    Zaheer, Reddi, Sachan, Kale and Kumar, "Adaptive Methods for Nonconvex Optimization", 2018.

    >>> tx, params = fo.yogi(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(scale_by_yogi(b1, b2, eps), descend(learning_rate))


@factory
def radam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """RAdam: -rate·m̂ for the first few steps, then Adam's update times r. See `scale_by_radam`.

    Liu and others, "On the Variance of the Adaptive Learning Rate and Beyond", 2020.

    >>> tx, params = fo.radam(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.3000])]
    """
    return chain(
        scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov), descend(learning_rate)
    )

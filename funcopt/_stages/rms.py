"""Dividing by the size of past gradients: Adagrad, RMSProp and Adadelta."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.checks import Flag, Fraction, NonNegative, Positive, Scalar, ScalarOrSchedule
from funcopt._base.numerics import (
    abs2,
    corrected_root,
    mean_square,
    moving_average,
    padded_root,
    plus,
)
from funcopt._core import Field, GradientTransformation, Properties, chain, describe, identity
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import UNBIASED, Moments
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import descend
from funcopt._stages.sgd import trace


class ScaleByRssState(NamedTuple):
    """The sum of each element's squared gradients."""

    sum_of_squares: Any


@frozen
class Rss(Moments):
    first: Scalar
    eps: Scalar
    eps_outside: Scalar = 0.0
    State = ScaleByRssState
    real_slots = ("sum_of_squares",)

    def first_magnitude(self) -> Scalar:
        return self.first

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, total: Tensor) -> Any:
        total = total + abs2(grad)
        return grad / padded_root(total, self.eps_outside, self.eps), total


@factory
def scale_by_rss(
    initial_accumulator_value: NonNegative = 0.1, eps: NonNegative = 1e-7
) -> GradientTransformation:
    """Adagrad's direction: g / √(s + eps), where s ← s + |g|².

    s begins at `initial_accumulator_value`. Duchi, Hazan and Singer, "Adaptive Subgradient Methods
    for Online Learning and Stochastic Optimization", 2011.

    >>> tx, grads = fo.scale_by_rss(16.0), [torch.tensor([3.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([0.6000])]
    """
    return Rss(initial_accumulator_value, eps)


class ScaleByRmsState(NamedTuple):
    """A moving average of the squared gradient."""

    nu: Any


@describe(count="counter")
class ScaleByRmsWithCountState(NamedTuple):
    """`ScaleByRmsState`, and the steps taken, for the bias correction."""

    count: Tensor  # type: ignore[assignment]
    nu: Any


_CANCELS = Field("slot", exact=True)  # nu - mu² is far smaller than either


@describe(mu=_CANCELS, nu=_CANCELS)
class ScaleByRStdDevState(NamedTuple):
    """Moving averages of the gradient and of its square."""

    mu: Any
    nu: Any


@describe(count="counter", mu=_CANCELS, nu=_CANCELS)
class ScaleByRStdDevWithCountState(NamedTuple):
    """`ScaleByRStdDevState`, and the steps taken, for the bias correction."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any


@frozen
class Rms(Moments):
    """It centres if its state has `mu`, and corrects the bias if its state has `count`."""

    decay: Scalar
    eps: Scalar
    first: Scalar
    eps_in_sqrt: bool
    real_slots = ("nu",)

    def first_magnitude(self) -> Scalar:
        return self.first

    def _pads(self) -> tuple[Scalar, Scalar]:
        """What is added outside the root, and inside it."""
        return (0, self.eps) if self.eps_in_sqrt else (self.eps, 0)

    def shared(self, count: Any) -> Any:
        if count is None:
            return None
        return numerics.root_terms(numerics.bias_correction(self.decay, count), *self._pads())

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        means = [moving_average(mu, grad, self.decay) for mu in slots[:-1]]
        spread = nu = mean_square(slots[-1], grad, self.decay)
        if means:
            centre = abs2(means[0] if shared is None else means[0] * shared[0])
            # Both may have overflowed, and rounding can take the difference below zero.
            spread = (nu - centre.clamp_max(torch.finfo(nu.dtype).max)).clamp_min(0)
        if shared is None:
            return grad / padded_root(spread, *self._pads()), *means, nu
        return grad / corrected_root(spread, shared), *means, nu


class PlainRms(Rms):
    State = ScaleByRmsState


class CorrectedRms(Rms):
    State = ScaleByRmsWithCountState


class CentredRms(Rms):
    State = ScaleByRStdDevState


class CorrectedCentredRms(Rms):
    State = ScaleByRStdDevWithCountState


def _rms(
    rules: tuple[type[Rms], type[Rms]], decay: Any, eps: Any, first: Any, inside: Any, correct: Any
) -> Rms:
    corrected = checks.flag("bias_correction", correct)
    return rules[corrected](
        checks.decay("decay", decay) if corrected else checks.fraction("decay", decay),
        checks.non_negative("eps", eps),
        checks.non_negative("initial_scale", first),
        checks.flag("eps_in_sqrt", inside),
    )


@factory
def scale_by_rms(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """RMSProp's direction: g / √(v + eps), where v ← decay·v + (1 - decay)·|g|².

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.

    Args:
        decay: The decay of v.
        eps: Keeps the divisor above zero.
        initial_scale: The first value of v.
        eps_in_sqrt: False divides by √v + eps, as torch.optim does.
        bias_correction: Use v / (1 - decayᵗ) in place of v.

    >>> tx, grads = fo.scale_by_rms(0.75), [torch.tensor([3.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([2.])]
    """
    return _rms((PlainRms, CorrectedRms), decay, eps, initial_scale, eps_in_sqrt, bias_correction)


@factory
def scale_by_stddev(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """Centred RMSProp: `scale_by_rms` with v - |m|² for v, where m ← decay·m + (1 - decay)·g.

    Graves, "Generating Sequences With Recurrent Neural Networks", 2013.

    >>> tx, grads = fo.scale_by_stddev(0.5), [torch.tensor([3.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([2.])]
    """
    rules = (CentredRms, CorrectedCentredRms)
    return _rms(rules, decay, eps, initial_scale, eps_in_sqrt, bias_correction)


@describe(e_x=UNBIASED)
class ScaleByAdaDeltaState(NamedTuple):
    """Moving averages of the squared gradient and of the squared update."""

    e_g: Any
    e_x: Any


@frozen
class Adadelta(Moments):
    rho: Scalar
    eps: Scalar
    State = ScaleByAdaDeltaState
    properties = Properties(squares=("e_g",))
    real_slots = ("e_g", "e_x")

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, e_g: Tensor, e_x: Tensor) -> Any:
        e_g = mean_square(e_g, grad, self.rho)
        update = grad * (plus(e_x, self.eps) / plus(e_g, self.eps)).sqrt()
        return update, e_g, mean_square(e_x, update, self.rho)


@factory
def scale_by_adadelta(rho: Fraction = 0.9, eps: Positive = 1e-6) -> GradientTransformation:
    """Adadelta's direction: u = g·√((E[u²] + eps) / (E[g²] + eps)).

    Both means are moving averages with decay `rho`, and E[u²] leaves out this step. `eps` sets
    the size of the first steps, so it must be above zero. Zeiler, "ADADELTA: An Adaptive Learning
    Rate Method", 2012.

    >>> tx, grads = fo.scale_by_adadelta(0.0, eps=9.0), [torch.tensor([4.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([2.4000])]
    """
    return Adadelta(rho, eps)


@factory
def adagrad(
    learning_rate: ScalarOrSchedule, initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> GradientTransformation:
    """Adagrad: the update is -rate·g / √(initial_accumulator_value + Σ|g|² + eps).

    torch.optim adds eps outside the root, and begins the sum at 0. Duchi, Hazan and Singer,
    "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization", 2011.

    >>> tx, params = fo.adagrad(0.1, 16.0), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([3.0])], tx.init(params))[0]
    [tensor([0.9400])]
    """
    return chain(scale_by_rss(initial_accumulator_value, eps), descend(learning_rate))


@factory
def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: Flag = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> GradientTransformation:
    """RMSProp: the update is -rate·g / √(v + eps), or its `trace` under `momentum`.

    See `scale_by_rms`, and `scale_by_stddev` for `centered`. `decay=0.99, eps_in_sqrt=False` gives
    torch.optim's RMSprop while the rate is constant. Tieleman and Hinton, "Neural Networks for
    Machine Learning", lecture 6.5, 2012.

    >>> tx, params = fo.rmsprop(0.1, decay=0.75), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.8000])]
    """
    if momentum is None and checks.flag("nesterov", nesterov):
        raise ValueError("`nesterov` needs momentum. Pass momentum=0.9, say.")
    direction = scale_by_stddev if centered else scale_by_rms
    return chain(
        direction(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        descend(learning_rate),
        identity() if momentum is None else trace(checks.fraction("momentum", momentum), nesterov),
    )


@factory
def adadelta(
    learning_rate: ScalarOrSchedule | None = None,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
) -> GradientTransformation:
    """Adadelta: the update is -rate·g·√((E[u²] + eps) / (E[g²] + eps)). See `scale_by_adadelta`.

    With no rate it goes downhill at rate 1. The decay is added to the gradient first. Zeiler,
    "ADADELTA: An Adaptive Learning Rate Method", 2012.

    >>> tx, params = fo.adadelta(), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.9968])]
    """
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps),
        descend(1.0 if learning_rate is None else learning_rate),
    )

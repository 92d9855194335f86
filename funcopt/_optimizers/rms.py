"""Adagrad, RMSProp and Adadelta."""

from typing import Any

from funcopt import _checks
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain, identity
from funcopt._core import GradientTransformation, factory
from funcopt._transforms.decay import add_decayed_weights
from funcopt._transforms.moments import fraction
from funcopt._transforms.momentum import trace
from funcopt._transforms.rms import scale_by_adadelta, scale_by_rms, scale_by_rss, scale_by_stddev
from funcopt._transforms.scaling import descend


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
    centered: bool = False,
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
    if momentum is None and _checks.flag("nesterov", nesterov):
        raise ValueError("`nesterov` needs momentum. Pass momentum=0.9, say.")
    direction = scale_by_stddev if _checks.flag("centered", centered) else scale_by_rms
    return chain(
        direction(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        descend(learning_rate),
        identity() if momentum is None else trace(fraction("momentum", momentum), nesterov),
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

"""Optimizers that size each leaf's step by that leaf's norms."""

from typing import Any

import torch
from torch import Tensor

from funcopt import _checks, _numerics
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain, masked
from funcopt._core import GradientTransformation, factory, frozen
from funcopt._properties import FOLLOWS_RATE
from funcopt._rule import PerElement
from funcopt._transforms.adam import scale_by_adam
from funcopt._transforms.blocks import scale_by_novograd, scale_by_trust_ratio
from funcopt._transforms.decay import WeightDecaySchedule, add_decayed_weights
from funcopt._transforms.momentum import trace
from funcopt._transforms.scaling import descend
from funcopt.schedules._base import is_user_code, value_at


@factory
def lamb(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> GradientTransformation:
    """LAMB: each leaf's update is -rate·‖p‖·u / ‖u‖, where u is AdamW's direction.

    `mask` picks the leaves to decay. You et al., "Large Batch Optimization for Deep Learning:
    Training BERT in 76 minutes", 2020.

    >>> tx, params = fo.lamb(0.1), [torch.tensor([20.0])]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([18.])]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        descend(learning_rate),
    )


@factory
def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = True,
    trust_coefficient: Scalar = 0.001,
    eps: Scalar = 0.0,
    trust_ratio_mask: Any = True,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
) -> GradientTransformation:
    """LARS: momentum on -rate·trust_coefficient·‖p‖·u / (‖u‖ + eps), with u = g + weight_decay·p.

    The masks pick the leaves to decay and those to scale by their norms. You, Gitman and Ginsburg,
    "Large Batch Training of Convolutional Networks", 2017.

    >>> tx, params = fo.lars(1.0, trust_coefficient=0.1), [torch.tensor([20.0])]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([18.])]
    """
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        masked(scale_by_trust_ratio(0.0, trust_coefficient, eps), trust_ratio_mask),
        descend(learning_rate),
        trace(_checks.number("momentum", momentum, at_least=0, at_most=1), nesterov),
    )


@frozen
class Shrink(PerElement):
    """Divides the moved parameter by √(1 + rate²), the growth that a step at right angles gives."""

    rate: ScalarOrSchedule
    State = WeightDecaySchedule
    needs_params = True
    properties = FOLLOWS_RATE

    @property
    def _calls_user_code(self) -> bool:
        return is_user_code(self.rate)

    def shared(self, count: Any) -> Any:
        rate = value_at(self.rate, count - 1)
        rate = _numerics.as_scalar(rate, _numerics.widest_dtype(count.device), count.device)
        return torch.expm1(-0.5 * torch.log1p(rate * rate))

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        return _numerics.add_scaled(grad, shared, param + grad)


@factory
def fromage(learning_rate: ScalarOrSchedule, min_norm: Scalar = 1e-6) -> GradientTransformation:
    """Fromage: each leaf becomes (p - rate·‖p‖·g / ‖g‖) / √(1 + rate²).

    Both norms are first raised to `min_norm`. Bernstein, Vahdat, Yue and Liu, "On the distance
    between two neural networks and the stability of learning", 2020.

    >>> tx, params = fo.fromage(0.75), [torch.tensor([5.0, 0.0])]
    >>> fo.step(tx, params, [torch.tensor([0.0, 1.0])], tx.init(params))[0]
    [tensor([ 4., -3.])]
    """
    rate = _checks.rate("learning_rate", learning_rate)
    return chain(scale_by_trust_ratio(min_norm), descend(rate), Shrink(rate))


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

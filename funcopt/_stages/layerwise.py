"""Optimizers that size each leaf's step by that leaf's norms."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import Fraction, NonNegative, Rate, Scalar, ScalarOrSchedule
from funcopt._core import GradientTransformation, Rule, chain, masked
from funcopt._core.recipes import factory, frozen
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.common import RESHAPES, PerElement, at_least, norm_of, times_ratio
from funcopt._stages.decay import WeightDecaySchedule, add_decayed_weights
from funcopt._stages.scaling import descend
from funcopt._stages.sgd import trace
from funcopt.schedules._base import ReadsSchedules, value_at


@frozen
class TrustRatio(Rule):
    min_norm: Scalar
    coefficient: Scalar
    eps: Scalar
    needs_params = True
    properties = RESHAPES

    def update_leaf(self, grad: Tensor, param: Tensor, shared: None) -> Tensor:
        of_param, of_update = [at_least(norm_of(x), self.min_norm) for x in (param, grad)]
        zero = (of_param == 0) | (of_update == 0)
        ratio = self.coefficient * of_param / (of_update + self.eps).masked_fill(zero, 1)
        return times_ratio(grad, ratio.masked_fill(zero, 1))


@factory
def scale_by_trust_ratio(
    min_norm: NonNegative = 0.0, trust_coefficient: NonNegative = 1.0, eps: NonNegative = 0.0
) -> GradientTransformation:
    """Scale each leaf's update u by trust_coefficient·‖p‖ / (‖u‖ + eps), or by 1 if a norm is 0.

    Both norms are first raised to `min_norm`. You et al., "Large Batch Optimization for Deep
    Learning: Training BERT in 76 minutes", 2020.

    >>> grads, params = [torch.tensor([3.0, 4.0])], [torch.tensor([0.0, 10.0])]
    >>> fo.scale_by_trust_ratio().update(grads, fo.EmptyState(), params)[0]
    [tensor([6., 8.])]
    """
    return TrustRatio(min_norm, trust_coefficient, eps)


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
    momentum: Fraction = 0.9,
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
        trace(momentum, nesterov),
    )


@frozen
class Shrink(ReadsSchedules, PerElement):
    """Divides the moved parameter by √(1 + rate²), the growth that a step at right angles gives."""

    rate: ScalarOrSchedule
    State = WeightDecaySchedule
    needs_params = True
    properties = replace(RESHAPES, follows_rate="rate")

    def shared(self, count: Any) -> Any:
        rate = value_at(self.rate, count - 1)
        rate = numerics.as_scalar(rate, numerics.widest_dtype(count.device), count.device)
        return torch.expm1(-0.5 * torch.log1p(rate * rate))

    def update_leaf(self, grad: Tensor, param: Any, shared: Any) -> Any:
        return numerics.add_scaled(grad, shared, param + grad)


@factory
def fromage(learning_rate: Rate, min_norm: Scalar = 1e-6) -> GradientTransformation:
    """Fromage: each leaf becomes (p - rate·‖p‖·g / ‖g‖) / √(1 + rate²).

    Both norms are first raised to `min_norm`. Bernstein, Vahdat, Yue and Liu, "On the distance
    between two neural networks and the stability of learning", 2020.

    >>> tx, params = fo.fromage(0.75), [torch.tensor([5.0, 0.0])]
    >>> fo.step(tx, params, [torch.tensor([0.0, 1.0])], tx.init(params))[0]
    [tensor([ 4., -3.])]
    """
    return chain(scale_by_trust_ratio(min_norm), descend(learning_rate), Shrink(learning_rate))

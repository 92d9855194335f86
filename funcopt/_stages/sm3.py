"""SM3: second moments that are kept for each index of each axis."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base.checks import Fraction, NonNegative, Scalar, ScalarOrSchedule
from funcopt._base.numerics import add_product, moving_average, safe_sqrt
from funcopt._core import Field, GradientTransformation, Rule, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import magnitudes, other_axes, statistic
from funcopt._stages.scaling import descend


@describe(mu=Field("slot", whole=True))
class ScaleBySM3State(NamedTuple):
    """For each leaf, a list of accumulators with one for each axis, and its momentum.

    The accumulators of a leaf of two axes or more are whole on every rank.
    """

    mu: Any
    nu: Any


@frozen
class SM3(Rule):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    State = ScaleBySM3State

    def init_slot(self, name: str, param: Tensor) -> Any:
        if name == "nu":
            return super().init_slot(name, param)
        return [statistic(param, n) for n in param.shape] if param.ndim > 1 else [magnitudes(param)]

    def shared(self, count: None) -> Any:
        return self.b2, 1 - self.b2 + (self.b2 == 1), self.eps  # b2 = 1 means a plain sum

    def update_leaf(
        self, grad: Tensor, param: None, shared: Any, mu: list[Tensor], nu: Tensor
    ) -> Any:
        if not grad.numel():
            return grad, mu, nu
        (of_old, of_new, eps), covers = shared, mu
        if grad.ndim > 1:
            covers = [
                x.reshape([size if k == axis else 1 for k, size in enumerate(grad.shape)])
                for axis, x in enumerate(mu)
            ]
        sums = [
            add_product(x if _is_one(of_old) else x * of_old, of_new, grad, grad) for x in covers
        ]
        total = functools.reduce(torch.minimum, sums)
        nu = moving_average(nu, grad / safe_sqrt(total + eps), self.b1)
        if grad.ndim < 2:
            return nu, [total], nu
        return nu, [total.abs().amax(other_axes(grad, axis)) for axis in range(grad.ndim)], nu


def _is_one(weight: Scalar) -> bool:
    return not isinstance(weight, Tensor) and weight == 1


@factory
def scale_by_sm3(
    b1: Fraction = 0.9, b2: Fraction = 1.0, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """SM3's direction: a moving average, with decay b1, of g / √(s + eps).

    A leaf keeps one accumulator for each index of each axis. s is |g|² plus the least of those that
    cover the element, and each accumulator becomes the greatest s that it covers. With b2 below 1,
    the two terms of s are weighted 1 - b2 and b2. Anil, Gupta, Koren and Singer, "Memory-Efficient
    Adaptive Optimization", 2019.

    >>> tx, grads = fo.scale_by_sm3(), [torch.tensor([[1.0, 2.0], [3.0, 0.0]])]
    >>> tx.update(grads, tx.init(grads))[1].mu
    [[tensor([4., 9.]), tensor([9., 4.])]]
    """
    return SM3(b1, b2, eps)


@factory
def sm3(
    learning_rate: ScalarOrSchedule, momentum: Fraction = 0.9, eps: Scalar = 1e-8
) -> GradientTransformation:
    """SM3: Adagrad with one accumulator for each index of each axis. See `scale_by_sm3`.

    Anil, Gupta, Koren and Singer, "Memory-Efficient Adaptive Optimization", 2019.

    >>> tx, params = fo.sm3(1.0), [torch.ones(1, 2)]
    >>> fo.step(tx, params, [torch.tensor([[3.0, -4.0]])], tx.init(params))[0]
    [tensor([[0.9000, 1.1000]])]
    """
    return chain(scale_by_sm3(momentum, eps=eps), descend(learning_rate))

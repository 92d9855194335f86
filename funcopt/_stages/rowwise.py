"""Adagrad with one sum for each row."""

from typing import Any, NamedTuple

from torch import Tensor

from funcopt._base.checks import NonNegative, Scalar, ScalarOrSchedule
from funcopt._base.numerics import abs2, padded_root, plus
from funcopt._core import GradientTransformation, Rule, chain
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import RESHAPES, other_axes, statistic
from funcopt._stages.scaling import descend
from funcopt._stages.wrappers.sparse import sparse_rows


class RowwiseAdagradState(NamedTuple):
    """For each row, the sum of its gradients' mean squares."""

    sum_of_squares: Any


@frozen
class RowwiseRss(Rule):
    first: Scalar
    eps: Scalar
    State = RowwiseAdagradState
    properties = RESHAPES

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        return plus(statistic(param, *param.shape[:1], *[1] * (param.ndim - 1)), self.first)

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, total: Tensor) -> Any:
        squared = abs2(grad)
        if grad.ndim > 1 and grad.numel():
            total = total + squared.mean(other_axes(grad, 0), keepdim=True)
        elif grad.numel():
            total = total + squared
        return grad / padded_root(total, self.eps, 0.0), total


@factory
def rowwise_adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: NonNegative = 0.0,
    eps: NonNegative = 1e-10,
) -> GradientTransformation:
    """Adagrad with one sum for each row: the update is -rate·g / (√s + eps), s ← s + mean(|g|²).

    The mean is over all axes but the first, so a table's state is one number a row. It is inside
    `sparse_rows` already, and so takes sparse gradients.

    >>> tx, params = fo.contrib.rowwise_adagrad(1.0), [torch.zeros(1, 2)]
    >>> fo.step(tx, params, [torch.tensor([[1.0, 7.0]])], tx.init(params))[0]
    [tensor([[-0.2000, -1.4000]])]
    """
    return sparse_rows(chain(RowwiseRss(initial_accumulator_value, eps), descend(learning_rate)))

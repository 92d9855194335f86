"""Stages that work on each unit of a layer: a row of a weight, or a filter."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import NonNegative, Scalar
from funcopt._base.numerics import root, squares, widen
from funcopt._base.pytrees import Params, Updates
from funcopt._core import EmptyState, GradientTransformation, Rule, Stage
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import CONTRACTS, at_least, other_axes
from funcopt._stages.layouts import convention


@frozen
class Centralize(Rule):
    properties = CONTRACTS

    def update_leaf(self, grad: Tensor, param: None, shared: None) -> Tensor:
        if grad.ndim < 2 or not grad.numel():
            return grad
        terms = grad if grad.is_complex() else widen(grad)
        return grad - terms.mean(other_axes(grad, 0), keepdim=True).to(grad.dtype)


@factory
def centralize() -> GradientTransformation:
    """Subtract from each unit its mean, which is over all axes but the first. Vectors pass.

    Yong, Huang, Hua and Zhang, "Gradient Centralization: A New Optimization Technique for Deep
    Neural Networks", 2020.

    >>> fo.centralize().update([torch.tensor([[1.0, 3.0], [5.0, 5.0]])], fo.EmptyState())[0]
    [tensor([[-1.,  1.],
            [ 0.,  0.]])]
    """
    return Centralize()


@frozen
class ClipUnits(Rule):
    clipping: Scalar
    eps: Scalar
    axes: tuple[int, ...] | None
    needs_params = True

    def update_leaf(self, grad: Tensor, param: Tensor, shared: None) -> Tensor:
        is_vector = sum([size != 1 for size in grad.shape]) <= 1
        unit = other_axes(grad) if is_vector else other_axes(grad, 0)
        if convention.inputs_first and not is_vector:  # three axes are inputs, heads and outputs
            unit = (0,) if grad.ndim == 3 else other_axes(grad, grad.ndim - 1)
        unit = unit if self.axes is None else self.axes
        norm, size = [
            root(squares(x).sum(unit, keepdim=True) if unit else squares(x)) for x in (grad, param)
        ]
        bound = numerics.scalar_for(self.clipping, norm) * at_least(size, self.eps)
        factor = (bound / norm.clamp_min(1e-6)).masked_fill(norm < bound, 1)
        return grad * numerics.scalar_for(factor, grad)


@frozen
class AdaptiveClip(Stage):
    """The rule, with a check of its axes that names the leaf."""

    rule: ClipUnits
    State = EmptyState
    needs_params = True
    properties = replace(CONTRACTS, per_leaf=True)

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        grads, spec = pytrees.flatten(updates)
        for index, grad in enumerate(grads):
            if grad is not None and self.rule.axes is not None:
                leaf = functools.partial(pytrees.leaf_name, "params", spec, index)
                checks.axes_of_leaf("axis", self.rule.axes, grad, leaf)
        return self.rule.update(updates, state, params)


@factory
def adaptive_grad_clip(
    clipping: NonNegative,
    eps: NonNegative = 1e-3,
    axis: int | Sequence[int] | None = None,
) -> GradientTransformation:
    """Clip each unit's gradient to the norm clipping·max(‖p‖, eps), where p is that unit's weights.

    Brock, De, Smith and Simonyan, "High-Performance Large-Scale Image Recognition Without
    Normalization", 2021.

    Args:
        clipping: The greatest ratio of the two norms.
        eps: The least norm that weights are taken to have, so that zeros can move.
        axis: The axes that one unit spans. By default all but the first, which is the output axis
            of `nn.Linear` and `nn.Conv2d`, and a vector is one unit. Under `to_optax` the default
            is optax's, for Flax's kernels.

    >>> grads, params = [torch.tensor([[3.0, 4.0], [0.1, 0.0]])], [torch.eye(2)]
    >>> fo.adaptive_grad_clip(0.5).update(grads, fo.EmptyState(), params)[0]
    [tensor([[0.3000, 0.4000],
            [0.1000, 0.0000]])]
    """
    rule = ClipUnits(clipping, eps, None if axis is None else checks.axes("axis", axis))
    return AdaptiveClip(rule)

"""Stages that work on each unit of a layer: a row of a weight, or a filter."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from funcopt import _checks, _leafwise, _norms, _numerics, _shaped, _statistics, _trees
from funcopt._checks import Scalar
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen
from funcopt._properties import CONTRACTS
from funcopt._transforms.blocks import at_least, times, weights_for
from funcopt._trees import Tree


def check_axes(name: str, value: Any) -> tuple[int, ...]:
    """One axis or several, as a tuple."""
    axes = value if isinstance(value, (tuple, list)) else (value,)
    return tuple([_checks.integer(name, axis) for axis in axes])


@frozen
class Centralize(BaseStage):
    properties = CONTRACTS

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        wide = [g if g is not None and g.ndim > 1 and g.numel() else None for g in grads]
        wide = _shaped.settled(wide, wide)
        axes = [None if g is None else _shaped.other_axes(g, 0) for g in wide]
        (means,) = _statistics.totals(lambda _, g: g, "mean", 1, [(a,) for a in axes], wide)
        centred = _leafwise.map_elements(
            lambda g, mean: g - _numerics.cast(mean, g.dtype),
            wide,
            _statistics.for_shards(means, axes, wide),
        )
        return _trees.unflatten(spec, _leafwise.overlay(centred, grads)), state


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
class AdaptiveClip(BaseStage):
    clipping: Scalar
    eps: Scalar
    axes: tuple[int, ...] | None
    needs_params = True
    properties = CONTRACTS

    def _unit(self, grad: Tensor, spec: Any, index: int) -> _shaped.Axes:
        """The axes that one unit spans."""
        if self.axes is not None:
            leaf = functools.partial(_trees.leaf_name, "params", spec, index)
            return _shaped.resolved_axes(self.axes, grad, "axis", leaf)
        is_vector = sum([size != 1 for size in grad.shape]) <= 1
        return _shaped.other_axes(grad) if is_vector else _shaped.other_axes(grad, 0)

    def _factor(self, of_grad: Tensor, of_param: Tensor) -> Tensor:
        norm = _norms.root(of_grad)
        bound = _numerics.beside(self.clipping, norm) * at_least(_norms.root(of_param), self.eps)
        return (bound / norm.clamp_min(1e-6)).masked_fill(norm < bound, 1)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        grads = _shaped.settled(grads, _trees.leaves(params))
        axes = [None if g is None else self._unit(g, spec, i) for i, g in enumerate(grads)]
        both, ways = [*grads, *weights_for(grads, params)], [(unit,) for unit in axes] * 2
        (sums,) = _statistics.totals(lambda _, x: _numerics.squares(x), "sum", 1, ways, both)
        factors = _leafwise.map_elements(self._factor, sums[: len(grads)], sums[len(grads) :])
        factors = _statistics.for_shards(factors, axes, grads)
        clipped = _leafwise.map_elements(times, grads, factors)
        return _trees.unflatten(spec, clipped), state


@factory
def adaptive_grad_clip(
    clipping: Scalar, eps: Scalar = 1e-3, axis: int | Sequence[int] | None = None
) -> GradientTransformation:
    """Clip each unit's gradient to the norm clipping·max(‖p‖, eps), where p is that unit's weights.

    Brock, De, Smith and Simonyan, "High-Performance Large-Scale Image Recognition Without
    Normalization", 2021.

    Args:
        clipping: The greatest ratio of the two norms.
        eps: The least norm that weights are taken to have, so that zeros can move.
        axis: The axes that one unit spans. By default all but the first, which is the output axis
            of `nn.Linear` and `nn.Conv2d`, and a vector is one unit. (optax expects Flax's layout,
            with the output axis last.)

    >>> grads, params = [torch.tensor([[3.0, 4.0], [0.1, 0.0]])], [torch.eye(2)]
    >>> fo.adaptive_grad_clip(0.5).update(grads, fo.EmptyState(), params)[0]
    [tensor([[0.3000, 0.4000],
            [0.1000, 0.0000]])]
    """
    return AdaptiveClip(
        _checks.non_negative("clipping", clipping),
        _checks.non_negative("eps", eps),
        None if axis is None else check_axes("axis", axis),
    )

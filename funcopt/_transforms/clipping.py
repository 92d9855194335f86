"""Clipping updates by value, and by the norm of the whole tree."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _norms, _numerics, _trees
from funcopt._checks import Scalar
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen
from funcopt._descriptions import describe
from funcopt._properties import CONTRACTS, PASSES, RESHAPES, Properties
from funcopt._rule import PerElement
from funcopt._transforms.scaling import scaled
from funcopt._trees import Tree


@frozen
class Clip(PerElement):
    bound: Scalar
    properties = CONTRACTS

    def shared(self, count: Any) -> Any:
        return -self.bound, self.bound

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        return _numerics.clamp(grad, *shared)


@factory
def clip(max_delta: Scalar) -> GradientTransformation:
    """Clip each element to [-max_delta, max_delta]; a complex one, in each of its two parts.

    >>> fo.clip(1.0).update([torch.tensor([-3.0, 0.5])], fo.EmptyState())[0]
    [tensor([-1.0000,  0.5000])]
    """
    return Clip(_checks.number("max_delta", max_delta, at_least=0, allow_inf=True))


def shrink_factor(norm: Tensor, bound: Scalar) -> Tensor:
    """min(1, bound / norm). It is 1 for a norm of 0, with a finite derivative; NaN stays NaN."""
    within = norm <= bound
    return (bound / norm.masked_fill(within, 1)).masked_fill(within, 1)


@describe(grad_norm="record")
class ClipByGlobalNormState(NamedTuple):
    """The norm of the last gradients, before clipping."""

    grad_norm: Tensor


@frozen
class ClipByGlobalNorm(BaseStage):
    max_norm: Scalar
    norm_type: float
    eps: Scalar
    sharded_over: Any
    exclude: Any
    State = ClipByGlobalNormState
    _minds_none = False

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        # Only then is it the projection onto a ball, which brings any two points closer.
        projects = self.norm_type == 2 and self.exclude is None
        only_records = not isinstance(self.max_norm, Tensor) and self.max_norm == math.inf
        return PASSES if only_records else CONTRACTS if projects else RESHAPES

    def _init(self, params: Tree) -> Tree:
        leaves = _trees.leaves(params)
        dtype, device = _numerics.record_dtype(leaves), _numerics.device_of(leaves)
        return self.State(torch.zeros((), dtype=dtype, device=device))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        norm = _norms.tree_norm(updates, self.norm_type, self.sharded_over, self.exclude, params)
        padded = norm + self.eps if isinstance(self.eps, Tensor) or self.eps else norm
        record = _numerics.moved(norm.detach(), state.grad_norm.device, state.grad_norm.dtype)
        return scaled(updates, shrink_factor(padded, self.max_norm)), self.State(record)


@factory
def clip_by_global_norm(
    max_norm: Scalar,
    *,
    norm_type: float = 2.0,
    eps: Scalar = 0.0,
    sharded_over: Any = None,
    exclude: Any = None,
) -> GradientTransformation:
    """Scale all updates by min(1, max_norm / (norm + eps)), where norm is their `global_norm`.

    `tree.get(state, "grad_norm")` is the norm before clipping. Pascanu, Mikolov and Bengio, "On
    the difficulty of training recurrent neural networks", 2013.

    Args:
        max_norm: The bound. `math.inf` only records the norm.
        norm_type: Any p above 0, or `math.inf`.
        eps: 1e-6 gives the scale of `torch.nn.utils.clip_grad_norm_`.
        sharded_over: As for `global_norm`.
        exclude: As for `global_norm`. Excluded leaves are still scaled.

    >>> tx = fo.clip_by_global_norm(1.0)
    >>> grads = [torch.tensor([3.0, 4.0])]
    >>> tx.update(grads, tx.init(grads))
    ([tensor([0.6000, 0.8000])], ClipByGlobalNormState(grad_norm=tensor(5.)))
    """
    return ClipByGlobalNorm(
        _checks.number("max_norm", max_norm, at_least=0, allow_inf=True),
        _norms.check_norm_type(norm_type),
        _checks.non_negative("eps", eps),
        sharded_over,
        exclude,
    )

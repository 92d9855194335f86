"""Clipping updates by value, and by the norm of the whole tree."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics
from funcopt._base.checks import Bound, NonNegative, Scalar
from funcopt._base.pytrees import Params, Updates
from funcopt._core import GradientTransformation, Properties, Stage, describe, global_norm
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import CONTRACTS, PerElement, new_scalars, shrink_factor


@frozen
class Clip(PerElement):
    bound: Scalar
    properties = CONTRACTS

    def shared(self, count: Any) -> Any:
        return -self.bound, self.bound

    def update_leaf(self, grad: Tensor, param: Any, shared: Any) -> Any:
        return numerics.clamp(grad, *shared)


@factory
def clip(max_delta: Bound) -> GradientTransformation:
    """Clip each element to [-max_delta, max_delta]; a complex one, in each of its two parts.

    >>> fo.clip(1.0).update([torch.tensor([-3.0, 0.5])], fo.EmptyState())[0]
    [tensor([-1.0000,  0.5000])]
    """
    return Clip(max_delta)


@describe(grad_norm="record")
class ClipByGlobalNormState(NamedTuple):
    """The norm of the last gradients, before clipping."""

    grad_norm: Tensor


_RECORDS = Properties(keeps_bound=True, keeps_updates=True, skips_none=True)
_PROJECTS = Properties(keeps_bound=True, keeps_updates=False, skips_none=True)
_SHRINKS = Properties(keeps_bound=False, keeps_updates=False, skips_none=True)


@frozen
class ClipByGlobalNorm(Stage):
    max_norm: Scalar
    norm_type: float
    eps: Scalar
    sharded_over: Any
    exclude: Any
    State = ClipByGlobalNormState

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        # Only then is it the projection onto a ball, which brings any two points closer.
        projects = self.norm_type == 2 and self.exclude is None
        only_records = not isinstance(self.max_norm, Tensor) and self.max_norm == math.inf
        return _RECORDS if only_records else _PROJECTS if projects else _SHRINKS

    def init(self, params: Params) -> Any:
        return self.State(new_scalars(params, 0.0)[1])

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        norm = global_norm(
            updates,
            norm_type=self.norm_type,
            sharded_over=self.sharded_over,
            exclude=self.exclude,
            like=params,
            wide=True,
        )
        padded = norm + self.eps if isinstance(self.eps, Tensor) or self.eps else norm
        record = numerics.moved(norm.detach(), state.grad_norm.device, state.grad_norm.dtype)
        return tree.scale(shrink_factor(padded, self.max_norm), updates), self.State(record)


@factory
def clip_by_global_norm(
    max_norm: Bound,
    *,
    norm_type: float = 2.0,
    eps: NonNegative = 0.0,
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
    return ClipByGlobalNorm(max_norm, checks.norm_type(norm_type), eps, sharded_over, exclude)

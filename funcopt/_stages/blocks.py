"""Scaling each leaf, or block, by a function of its own norms."""

from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import Bound, NonNegative, Scalar
from funcopt._base.numerics import root, squares
from funcopt._core import GradientTransformation, Rule
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import CONTRACTS, RESHAPES, at_least, norm_of, shrink_factor


def _rms(x: Tensor) -> Tensor:
    return root(squares(x).sum() / float(max(x.numel(), 1)))


@frozen
class ClipByBlockRms(Rule):
    threshold: Scalar
    properties = CONTRACTS

    def update_leaf(self, grad: Tensor, param: None, shared: None) -> Tensor:
        return grad * numerics.scalar_for(shrink_factor(_rms(grad), self.threshold), grad)


@factory
def clip_by_block_rms(threshold: Bound) -> GradientTransformation:
    """Scale each leaf's update u by min(1, threshold / rms(u)).

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018.

    >>> fo.clip_by_block_rms(1.0).update([torch.tensor([1.0, 7.0])], fo.EmptyState())[0]
    [tensor([0.2000, 1.4000])]
    """
    return ClipByBlockRms(threshold)


@frozen
class ParamScale(Rule):
    min_scale: Scalar
    rms: bool
    needs_params = True
    properties = RESHAPES

    def update_leaf(self, grad: Tensor, param: Tensor, shared: None) -> Tensor:
        size = at_least(_rms(param) if self.rms else norm_of(param), self.min_scale)
        return grad * numerics.scalar_for(size, grad)


@factory
def scale_by_param_block_norm(min_scale: NonNegative = 1e-3) -> GradientTransformation:
    """Scale each leaf's update by max(‖p‖, min_scale).

    >>> params = [torch.tensor([3.0, 4.0])]
    >>> fo.scale_by_param_block_norm().update([torch.ones(2)], fo.EmptyState(), params)[0]
    [tensor([5., 5.])]
    """
    return ParamScale(min_scale, False)


@factory
def scale_by_param_block_rms(min_scale: NonNegative = 1e-3) -> GradientTransformation:
    """Scale each leaf's update by max(rms(p), min_scale), as Adafactor's relative steps do.

    >>> params = [torch.tensor([1.0, 7.0])]
    >>> fo.scale_by_param_block_rms().update([torch.ones(2)], fo.EmptyState(), params)[0]
    [tensor([5., 5.])]
    """
    return ParamScale(min_scale, True)

"""Norms whose derivatives are finite at zero, and scaling a derivative."""

from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt.tree._map import map as tree_map


def _tensor(x: Any) -> Tensor:
    if isinstance(x, (int, float, complex)):
        return torch.tensor(x)
    if not isinstance(x, Tensor):
        raise TypeError(
            f"`x` is a {type(x).__name__}. Pass one tensor; for a tree, use tree.map or tree.norm."
        )
    return _layout.summed(x)


def _at_least(size: Tensor, floor: Scalar, x: Tensor) -> Tensor:
    size = numerics.cast(size, numerics.real_dtype(x.dtype))
    floor = numerics.scalar_for(floor, size)
    return torch.where(size <= floor, floor, size)


def safe_norm(
    x: Tensor,
    min_norm: Scalar,
    ord: float | str | None = None,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
) -> Tensor:
    """max(‖x‖, min_norm) in at least float32, with derivative 0 at zero.

    `ord`, `axis` and `keepdims` are as in `numpy.linalg.norm`.

    >>> fo.safe_norm(torch.tensor([[3.0, 4.0], [0.0, 0.0]]), 0.5, axis=1)
    tensor([5.0000, 0.5000])
    """
    x, floor = _tensor(x), checks.number("min_norm", min_norm)
    axes = None if axis is None else checks.axes("axis", axis)
    keepdims = checks.flag("keepdims", keepdims)
    if ord is None:
        norm = numerics.root(_layout.summed(numerics.squares(x).sum(axes, keepdim=keepdims)))
    else:
        norm = _layout.summed(torch.linalg.norm(numerics.promote(x), ord, axes, keepdims))
    return _at_least(norm, floor, x)


def safe_root_mean_squares(x: Tensor, min_rms: Scalar) -> Tensor:
    """max(√mean(|x|²), min_rms) in at least float32, with derivative 0 at zero.

    >>> fo.safe_root_mean_squares(torch.tensor([1.0, -7.0]), 0.5)
    tensor(5.)
    """
    x, floor = _tensor(x), checks.number("min_rms", min_rms)
    total = _layout.summed(numerics.squares(x).sum())
    return _at_least(numerics.root(total / max(x.numel(), 1)), floor, x)


class _ScaleGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, scale: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return numerics.cast(grad * ctx.saved_tensors[0], grad.dtype), None


def scale_gradient(inputs: Tree, scale: Scalar) -> Tree:
    """The same values, whose gradients are multiplied by `scale` in the backward pass.

    >>> x = torch.ones(1, requires_grad=True)
    >>> fo.scale_gradient(x, -0.5).backward()
    >>> x.grad
    tensor([-0.5000])
    """
    scale = checks.number("scale", scale)

    def scaled(x: Any) -> Any:
        if not numerics.is_inexact(x):
            return x
        if not isinstance(scale, Tensor) and scale in (0, 1):
            return x if scale else x.detach()
        factor = numerics.as_scalar(scale, numerics.real_dtype(x.dtype), x.device)
        return _ScaleGradient.apply(x, factor)

    return tree_map(scaled, inputs)

"""Solving a linear system that is given by its products, on lists of tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from funcopt._autodiff import reverse
from funcopt._autodiff.reverse import Flat, Tensors
from funcopt._base import numerics
from funcopt._base.compat import transforms
from funcopt._distributed import layout

_PATIENCE = 100  # iterations in which the residual must fall by a hundredth
Vector = Callable[[Tensor], Tensor]


def ravel(tensors: Tensors) -> Tensor:
    """One plain vector, which is whole on every rank, so that all stop at the same iteration."""
    return numerics.promote(torch.cat([layout.gather(x).reshape(-1) for x in tensors]))


def precision(tensors: Tensors) -> float:
    return max(torch.finfo(x.dtype).eps for x in tensors)


def for_any(flags: Tensor) -> bool:
    """Whether it holds for any member of the running `vmap`s."""
    with transforms.no_levels():
        return bool(transforms.bare(flags).any())


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return torch.vdot(x, y).real


def _over(x: Tensor, y: Tensor) -> Tensor:
    return x / y.masked_fill(y == 0, torch.inf)


def least_residual(matvec: Flat, b: Tensors) -> Tensors:
    """Conjugate gradients on the normal equations.

    A symmetric system, such as a Hessian's, first gets conjugate residuals: the same recurrence
    with half the products, and the root of the condition number.
    """

    def unravel(x: Tensor) -> Tensors:
        parts = zip(x.split([y.numel() for y in b]), b)
        wholes = [(p if y.is_complex() else p.real).view(y.shape).to(y.dtype) for p, y in parts]
        return list(map(layout.scatter, wholes, layouts))

    def times(x: Tensor) -> Tensor:
        return ravel(matvec(unravel(x)))

    layouts = [layout.layout_of(layout.summed(y)) for y in b]
    eps, size = precision(b), torch.linalg.vector_norm(whole := ravel(b))
    goal = eps**1.5
    x, rest = _descend(times, None, torch.zeros_like(whole), _over(whole, size), goal)
    if for_any(_dot(rest, rest) > goal):
        pull = reverse.linearized(lambda x: [times(*x)], [rest], [True], reuses=True)

        def transposed(r: Tensor) -> Tensor:
            return torch.zeros_like(r) if (found := pull([r])[0]) is None else found

        x, rest = _descend(times, transposed, x, rest, goal)
    return unravel(x * size)


def _descend(times: Vector, lift: Vector | None, x: Tensor, rest: Tensor, goal: float) -> Tensors:
    """Lower the squared residual to `goal`, by steps whose images are orthogonal.

    With no `lift`, it gives up if its second product shows that the system is not symmetric.
    """
    step = image = torch.zeros_like(x)
    first = rest
    left = _dot(rest, rest)
    mark, last = 2 * left, torch.zeros_like(left)
    for count in range(10 * len(x) + 10):
        is_open = left > goal
        if count % _PATIENCE == 0:
            is_open, mark = is_open & (left < 0.98 * mark), left
        if not for_any(is_open):
            break
        product = times(direction := rest if lift is None else lift(rest))
        if count == 1 and lift is None:
            skew = _dot(first, product) ** 2 > goal**0.5 * _dot(product, product)
            if for_any(skew & is_open):
                break
        gain = _dot(rest, product) * is_open
        share, last = _over(gain, last), gain
        step, image = direction.addcmul(share, step), product.addcmul(share, image)
        length = _over(gain, _dot(image, image))
        x, rest = x.addcmul(length, step), rest.addcmul(-length, image)
        left = _dot(rest, rest)
    return [x, rest]

"""Arithmetic on trees, leaf by leaf."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise
from funcopt.tree._map import flattened
from funcopt.tree._map import map as tree_map


def summed(tree: Tree, name: str = "tree") -> Tree:
    """The tree, with the pending sums of its `Partial` leaves done."""
    leaves, spec = flattened(tree, name)
    wanted = [_layout.summed_placements(x) if _layout.is_partial(x) else None for x in leaves]
    return pytrees.unflatten(spec, _leafwise.place(leaves, wanted))


def each(f: Callable[..., Any], *trees: Tree) -> Tree:
    return tree_map(f, *[summed(tree) for tree in trees])


def _added(f: Callable[[Any, Any], Any], tree_x: Tree, tree_y: Tree) -> Tree:
    return each(lambda x, y: x if y is None else f(x, y), tree_x, tree_y)


def _paired(f: Callable[[Any, Any], Any], tree_x: Tree, tree_y: Tree) -> Tree:
    return each(lambda x, y: None if y is None else f(x, y), tree_x, tree_y)


def _scalar_for(scalar: Any, x: Any) -> Any:
    return numerics.scalar_for(scalar, x) if isinstance(x, Tensor) else scalar


def add(tree_x: Tree, tree_y: Tree, *other_trees: Tree) -> Tree:
    """x + y + ..., where None stays None in the first tree, and adds nothing in the others.

    >>> fo.tree.add([torch.ones(1), torch.ones(1), None], [torch.ones(1), None, torch.ones(1)])
    [tensor([2.]), tensor([1.]), None]
    """
    for tree in (tree_y, *other_trees):
        tree_x = _added(operator.add, tree_x, tree)
    return tree_x


def sub(tree_x: Tree, tree_y: Tree) -> Tree:
    """x - y, with None as in `add`.

    >>> fo.tree.sub([torch.tensor(3.0)], [torch.tensor(1.0)])
    [tensor(2.)]
    """
    return _added(operator.sub, tree_x, tree_y)


def add_scale(tree_x: Tree, scalar: Scalar, tree_y: Tree) -> Tree:
    """x + scalar·y, with None as in `add`.

    >>> fo.tree.add_scale([torch.tensor(3.0)], 2.0, [torch.tensor(1.0)])
    [tensor(5.)]
    """
    return _added(lambda x, y: x + y * _scalar_for(scalar, y), tree_x, tree_y)


def mul(tree_x: Tree, tree_y: Tree) -> Tree:
    """x·y, or None where either is None.

    >>> fo.tree.mul([torch.tensor(3.0), torch.tensor(3.0)], [torch.tensor(2.0), None])
    [tensor(6.), None]
    """
    return _paired(operator.mul, tree_x, tree_y)


def div(tree_x: Tree, tree_y: Tree) -> Tree:
    """x / y, or None where either is None.

    >>> fo.tree.div([torch.tensor(3.0)], [torch.tensor(2.0)])
    [tensor(1.5000)]
    """
    return _paired(operator.truediv, tree_x, tree_y)


def scale(scalar: Scalar, tree: Tree) -> Tree:
    """scalar·x.

    >>> fo.tree.scale(2.0, [torch.tensor(3.0), None])
    [tensor(6.), None]
    """
    leaves, spec = flattened(tree)
    one_number = not _layout.is_sharded(scalar) and getattr(scalar, "ndim", 0) == 0
    if not one_number or not all([x is None or isinstance(x, Tensor) for x in leaves]):
        return each(lambda x: x * _laid_like(_scalar_for(scalar, x), x), tree)
    factor = numerics.per_kind(lambda x: numerics.scalar_for(scalar, x))
    products = _leafwise.map_rows(lambda x: (x * factor(x),), leaves)
    return pytrees.unflatten(spec, pytrees.unzip(products, 1)[0])


def _laid_like(factor: Any, x: Any) -> Any:
    """A plain array that broadcasts against a DTensor is cut as that is. A trace needs no help."""
    is_array = isinstance(factor, Tensor) and factor.ndim and not _layout.is_sharded(factor)
    if is_array and _layout.is_sharded(x) and _leafwise.tracer() is None:
        return _layout.scatter(factor.expand(x.shape), _layout.contiguous(_layout.layout_of(x)))
    return factor


def clip(tree: Tree, min_value: Scalar | None = None, max_value: Scalar | None = None) -> Tree:
    """Each element within the bounds that are given.

    >>> fo.tree.clip([torch.tensor([-3.0, 3.0])], max_value=1.0)
    [tensor([-3.,  1.])]
    """

    def clipped(x: Tensor) -> Tensor:
        for bound, limits in ((min_value, torch.clamp_min), (max_value, torch.clamp_max)):
            x = x if bound is None else limits(x, _scalar_for(bound, x))
        return x

    return each(clipped, tree)


def where(condition: bool | Tensor, tree_x: Tree, tree_y: Tree) -> Tree:
    """x if the one flag `condition` holds, else y, with no sync. None where either is None.

    >>> fo.tree.where(torch.tensor(False), [torch.ones(1)], [torch.zeros(1)])
    [tensor([0.])]
    """
    if not isinstance(condition, Tensor):
        return _paired(lambda x, y: x if condition else y, tree_x, tree_y)
    return _paired(lambda x, y: torch.where(_scalar_for(condition, x), x, y), tree_x, tree_y)


def conj(tree: Tree) -> Tree:
    """The complex conjugates. They make torch's gradients of complex leaves JAX's, and back.

    >>> fo.tree.conj([torch.tensor([1 + 2j])])
    [tensor([1.-2.j])]
    """
    return tree_map(lambda x: torch.as_tensor(x).conj().resolve_conj(), tree, elementwise=True)


def real(tree: Tree) -> Tree:
    """The real parts.

    >>> fo.tree.real([torch.tensor([1 + 2j])])
    [tensor([1.])]
    """
    return tree_map(lambda x: x.real, tree, elementwise=True)


def _moments(f: Callable[[Tensor, Tensor], Tensor], updates: Tree, moments: Tree) -> Tree:
    def new(old: Tensor, grad: Tensor | None) -> Tensor:
        return old if grad is None else f(numerics.promote(grad), numerics.promote(old))

    return each(new, moments, updates)


def _averaged(old: Tensor, new: Tensor, decay: Scalar) -> Tensor:
    return old * _scalar_for(decay, old) + new * _scalar_for(numerics.complement(decay), new)


def update_moment(updates: Tree, moments: Tree, decay: Scalar, order: float) -> Tree:
    """decay·m + (1 - decay)·g^order, in at least float32. Where g is None, m is kept.

    To pass the moments on as updates, keep the None: `tree.map(lambda g, m: m, updates, moments)`.

    >>> fo.tree.update_moment([torch.tensor(2.0), None], [torch.tensor(0.0)] * 2, 0.5, 2)
    [tensor(2.), tensor(0.)]
    """
    return _moments(lambda g, m: _averaged(m, g**order, decay), updates, moments)


def update_moment_per_elem_norm(updates: Tree, moments: Tree, decay: Scalar, order: float) -> Tree:
    """`update_moment` of |g|.

    >>> fo.tree.update_moment_per_elem_norm([torch.tensor(3 + 4j)], [torch.tensor(0.0)], 0.5, 2)
    [tensor(12.5000)]
    """
    sizes = tree_map(lambda g: numerics.promote(g).abs(), updates, elementwise=True)
    return update_moment(sizes, moments, decay, order)


def update_infinity_moment(updates: Tree, moments: Tree, decay: Scalar, eps: Scalar) -> Tree:
    """max(|g| + eps, decay·m), in at least float32. Where g is None, m is kept.

    >>> fo.tree.update_infinity_moment([torch.tensor(-2.0)], [torch.tensor(3.0)], 0.5, 0.0)
    [tensor(2.)]
    """
    sizes = tree_map(
        lambda g: numerics.plus(numerics.promote(g).abs(), eps), updates, elementwise=True
    )
    return _moments(lambda g, m: torch.maximum(g, m * _scalar_for(decay, m)), sizes, moments)


def bias_correction(moment: Tree, decay: Scalar, count: int | Tensor) -> Tree:
    """m / (1 - decay^count), with the divisor worked out in double.

    >>> fo.tree.bias_correction([torch.tensor(1.5)], 0.5, 2)
    [tensor(2.)]
    """
    weight = numerics.bias_correction(decay, torch.as_tensor(count))
    return each(lambda m: m / _scalar_for(weight, m), moment)

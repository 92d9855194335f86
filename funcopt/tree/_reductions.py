"""Reducing a tree to one plain 0-d tensor, equal on every rank. None counts for nothing."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise, _norms, _validate
from funcopt.tree._arithmetic import summed
from funcopt.tree._map import flattened


def _tensors(tree: Tree, name: str = "tree") -> tuple[list[Any], pytrees.Spec]:
    leaves, spec = pytrees.flatten(summed(tree, name), name)
    leaves = [torch.tensor(x) if isinstance(x, (int, float, complex)) else x for x in leaves]
    _validate.check_dense(leaves, spec, name)
    return leaves, spec


def _pairs(tree_x: Tree, tree_y: Tree, names: tuple[str, str]) -> tuple[list[Any], list[Any]]:
    """The leaves of both trees, each pair of one shape, and placed alike."""
    xs, spec = _tensors(tree_x, names[0])
    ys = _tensors(pytrees.unflatten(spec, pytrees.line_up(spec, tree_y, *names[::-1])), names[1])[0]
    for index, (x, y) in enumerate(zip(xs, ys)):
        if x is not None and y is not None and (differs := _validate.difference(x, y)):
            first, second = [pytrees.leaf_name(name, spec, index) for name in names]
            raise ValueError(f"{first} {differs[0]}, but {second} {differs[1]}. Make them match.")
    return xs, _leafwise.place(ys, [getattr(x, "placements", None) for x in xs])


def _total(
    term: Callable[..., Tensor], spread: _norms.Spread, wide: bool, *columns: list[Any]
) -> Tensor:
    """The sum of `term(*row)` over the rows with no None, in the leaves' kind of number."""
    present = [x for column in columns for x in column if x is not None]
    first = [None if any(x is None for x in row) else row[0] for row in zip(*columns)]
    total = spread.sum(lambda *row: term(*row).real, first, *columns[1:])
    if present and not wide and not any(numerics.is_inexact(x) for x in present):
        return total.to(torch.int64)
    total = total if wide else total.to(numerics.record_dtype(present))
    if not any(x.is_complex() for x in present):
        return total
    imaginary = spread.sum(lambda *row: _imaginary(term(*row)), first, *columns[1:])
    return torch.complex(total, imaginary.to(total.dtype))


def _spread(tree: Tree, leaves: list[Any], sharded_over: Any, like: Tree) -> _norms.Spread:
    """`leaves` are those of `tree`, with no pending sums."""
    spec = pytrees.flatten(tree)[1]
    if like is not None:
        like = pytrees.unflatten(spec, pytrees.line_up(spec, like, "like", "tree"))
    return _norms.Spread(pytrees.unflatten(spec, leaves), sharded_over, like)


def _imaginary(x: Tensor) -> Tensor:
    return x.imag if x.is_complex() else torch.zeros_like(x)


def _wide(x: Tensor) -> Tensor:
    return (
        x.to(numerics.widest_dtype(x.device).to_complex()) if x.is_complex() else numerics.widen(x)
    )


def sum(
    tree: Tree,
    associative_reduction: bool = False,
    *,
    sharded_over: Any = None,
    like: Tree = None,
    wide: bool = False,
) -> Tensor:
    """The sum of all elements, taken in float64. `associative_reduction` changes nothing here.

    The keyword arguments are those of `global_norm`.

    >>> fo.tree.sum([torch.ones(2), None, torch.ones(3)])
    tensor(5.)
    """
    leaves = _tensors(tree)[0]
    return _total(_wide, _spread(tree, leaves, sharded_over, like), wide, leaves)


def vdot(
    tree_x: Tree, tree_y: Tree, *, sharded_over: Any = None, like: Tree = None, wide: bool = False
) -> Tensor:
    """The inner product Σ conj(x)·y, taken in float64. The keywords are those of `global_norm`.

    >>> fo.tree.vdot([torch.tensor([1.0, 2.0])], [torch.tensor([3.0, 4.0])])
    tensor(11.)
    """
    columns = _pairs(tree_x, tree_y, ("tree_x", "tree_y"))
    return _total(
        lambda x, y: _wide(x).conj() * _wide(y),
        _spread(tree_x, columns[0], sharded_over, like),
        wide,
        *columns,
    )


def norm(
    tree: Tree,
    ord: float | str | None = None,
    squared: bool = False,
    *,
    sharded_over: Any = None,
    like: Tree = None,
    wide: bool = False,
) -> Tensor:
    """The `ord`-norm of all elements, by default the 2-norm, or its square. See `global_norm`.

    >>> fo.tree.norm([torch.tensor([3.0]), torch.tensor([-4.0])], ord=1)
    tensor(7.)
    """
    p = 2 if ord is None else math.inf if ord in ("inf", "infinity") else ord
    p = checks.number("ord", p, above=0, allow_inf=True)
    leaves = _tensors(tree)[0]
    spread = _spread(tree, leaves, sharded_over, like)
    if squared and p == 2:
        value = spread.sum(numerics.squares, leaves)
    else:
        value = spread.norm(leaves, p) ** (2 if squared else 1)
    return value if wide else value.to(numerics.record_dtype(leaves))


def _extreme(tree: Tree, sign: int) -> Tensor:
    leaves, spec = _tensors(tree)
    device = numerics.device_of(leaves)
    best = torch.full((), -math.inf, dtype=numerics.widest_dtype(device), device=device)
    candidates = [best]
    for index, x in enumerate(leaves):
        if x is not None and x.is_complex():
            where = pytrees.leaf_name("tree", spec, index)
            raise TypeError(f"{where} is complex, and has no order. Map abs or real over the tree.")
        if x is not None and (shard := _layout.local(x)).numel():
            candidates.append(sign * numerics.widen(shard.amax() if sign > 0 else shard.amin()))
    best = torch.stack(_leafwise.brought(candidates, best)).amax()
    for group in _norms.distinct([_groups.mesh_groups(x) for x in leaves]):
        best = _norms.across(best, "max", group)
    filled = [x for x in leaves if x is not None and x.numel()]
    whole = filled and not any(numerics.is_inexact(x) for x in filled)
    return (sign * best).to(torch.int64 if whole else numerics.record_dtype(leaves))


def max(tree: Tree) -> Tensor:
    """The largest element, NaN if there is one, and -inf for a tree with no elements.

    >>> fo.tree.max([torch.tensor([-3.0]), torch.tensor([-2.0, -5.0])])
    tensor(-2.)
    """
    return _extreme(tree, 1)


def min(tree: Tree) -> Tensor:
    """The smallest element, NaN if there is one, and inf for a tree with no elements.

    >>> fo.tree.min([torch.tensor([-3.0]), torch.tensor([-2.0, -5.0])])
    tensor(-5.)
    """
    return _extreme(tree, -1)


def allclose(
    a: Tree, b: Tree, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |a - b| ≤ atol + rtol·|b| everywhere. None is close only to None.

    >>> fo.tree.allclose([torch.ones(1), None], [torch.ones(1) + 1e-6, None])
    tensor(True)
    """

    def far(x: Tensor, y: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, y.dtype)
        return (~torch.isclose(x.to(dtype), y.to(dtype), rtol, atol, equal_nan)).float()

    xs, ys = _pairs(a, b, ("a", "b"))
    worst = _norms.Spread(xs).max(far, [None if y is None else x for x, y in zip(xs, ys)], ys)
    return (worst == 0) & all((x is None) == (y is None) for x, y in zip(xs, ys))


def _is_by_parameter(tree: Tree) -> bool:
    return isinstance(tree, dict) and any(isinstance(key, Tensor) for key in tree)


def nbytes(tree: Tree) -> int:
    """The bytes of a tree's tensors on this rank, where a DTensor counts as its shard.

    It also takes a torch optimizer's `state`.

    >>> fo.tree.nbytes([torch.ones(2, 3), None, torch.ones(4, dtype=torch.bfloat16)])
    32
    """
    tree = list(tree.values()) if _is_by_parameter(tree) else tree
    tree = pytrees.map_kind(dict, dict, tree)  # such as a subclass in an optimizer's `state`
    tensors = [x for x in pytrees.leaves(tree) if isinstance(x, Tensor)]
    _validate.check_dense(*pytrees.flatten(tree), "tree")
    return builtins.sum([_layout.local(x.detach()).nbytes for x in tensors])


def size(tree: Tree) -> int:
    """The number of elements, on all ranks together.

    >>> fo.tree.size([torch.ones(2, 3), None, torch.ones(())])
    7
    """
    leaves, spec = flattened(tree)
    for index, x in enumerate(leaves):
        if not (x is None or isinstance(x, (int, float, complex)) or hasattr(x, "shape")):
            raise _validate.no_tensor(x, pytrees.leaf_name("tree", spec, index))
    return builtins.sum([math.prod(getattr(x, "shape", ())) for x in leaves if x is not None])

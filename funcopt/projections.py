"""Euclidean projections: the nearest point of a set, with all of a tree's leaves as one vector.

Apply one to the parameters after a step. They can be differentiated, and never make the host wait.
A leaf keeps its floating dtype and its sharding, and None stays None and counts for nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt import tree as _tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Scalar
from funcopt._base.numerics import scalar_for
from funcopt._base.pytrees import Spec, Tree
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise, _reductions

__all__ = [
    "projection_box",
    "projection_halfspace",
    "projection_hypercube",
    "projection_hyperplane",
    "projection_l1_ball",
    "projection_l1_sphere",
    "projection_l2_ball",
    "projection_l2_sphere",
    "projection_linf_ball",
    "projection_non_negative",
    "projection_simplex",
    "projection_vector",
]


def _leaves(tree: Tree, name: str = "tree", *, real: bool = False) -> tuple[list[Any], Spec]:
    """As tensors with no pending sums. Integers become float32."""
    leaves, spec = _reductions._tensors(tree, name)
    for index, x in enumerate(leaves if real else ()):
        if x is not None and x.is_complex():
            raise TypeError(
                f"{pytrees.leaf_name(name, spec, index)} is complex, and this set has only real "
                "points. Project torch.view_as_real of it."
            )
    return [x if x is None or numerics.is_inexact(x) else x.float() for x in leaves], spec


def _each(fn: Callable[..., Tensor], leaves: list[Any], *others: list[Any]) -> list[Any]:
    """A per-element function, worked out in at least float32, in the dtypes of `leaves`."""

    def on_leaf(x: Tensor, *rest: Any) -> Tensor:
        result = fn(numerics.promote(x), *rest)
        return result if numerics.loses_kind(result.dtype, x.dtype) else result.to(x.dtype)

    return _leafwise.map_elements(on_leaf, leaves, *others)


def projection_non_negative(tree: Tree) -> Tree:
    """The nearest point with no negative element.

    >>> fo.projections.projection_non_negative({"w": torch.tensor([-1.0, 2.0])})
    {'w': tensor([0., 2.])}
    """
    leaves, spec = _leaves(tree, real=True)
    return pytrees.unflatten(spec, _each(torch.relu, leaves))


def _bounds(name: str, bound: Tree, leaves: list[Any], spec: Spec) -> list[Any]:
    """For each leaf a number, a 0-d tensor, a tensor laid out like it, or None."""
    given = pytrees.broadcast_prefix(bound, pytrees.unflatten(spec, leaves), name)
    found: list[Any] = []
    for index, (value, x) in enumerate(zip(given, leaves)):
        if x is None or value is None:
            found.append(None)
        elif not isinstance(value, Tensor) or not (value.ndim or value.requires_grad):
            found.append(checks.number(name, _layout.gather(value), allow_inf=True))
        elif value.ndim > x.ndim or any(
            [n not in (1, m) for n, m in zip(value.shape[::-1], x.shape[::-1])]
        ):
            raise ValueError(
                f"{pytrees.leaf_name('tree', spec, index)} has shape {tuple(x.shape)}, but its "
                f"`{name}` has shape {tuple(value.shape)}. Pass one that broadcasts to the leaf."
            )
        else:  # cut from a whole tensor, so that its gradient adds up the ranks' parts
            whole = numerics.moved(value, x.device).expand(x.shape)
            found += _leafwise.placed_like([whole], [x])
    return found


def _clipped(low: Any, high: Any, x: Tensor, *whole: Any) -> Tensor:
    """A bound that is like the leaf comes in `whole`, as this rank's shard."""
    for limit, bound, shard in zip((torch.maximum, torch.minimum), (low, high), whole):
        if bound is not None:
            x = limit(x, numerics.as_scalar(bound if shard is None else shard, x.dtype, x.device))
    return x


def _spans(bound: Tensor, x: Tensor) -> bool:
    return bound.shape == x.shape and _layout.is_sharded(bound) == _layout.is_sharded(x)


def _boxed(leaves: list[Any], spec: Spec, lows: list[Any], highs: list[Any]) -> Tree:
    found = []
    for index, (x, low, high) in enumerate(zip(leaves, lows, highs)):
        if isinstance(low, float) and isinstance(high, float) and low > high:
            raise ValueError(
                f"{pytrees.leaf_name('tree', spec, index)} would be at least {low} and at most "
                f"{high}. Pass `lower` up to `upper`, or a `scale` of at least 0."
            )
        whole = [[b if isinstance(b, Tensor) and _spans(b, x) else None] for b in (low, high)]
        found += _each(functools.partial(_clipped, low, high), [x], *whole)
    return pytrees.unflatten(spec, found)


def projection_box(tree: Tree, lower: Tree, upper: Tree) -> Tree:
    """The nearest point with lower ≤ x ≤ upper.

    A bound is a number, a tensor that broadcasts, None for no bound, or a tree of these that is
    like `tree` or a prefix of it.

    >>> fo.projections.projection_box([torch.tensor([-3.0, 3.0])], -1.0, [torch.tensor(2.0)])
    [tensor([-1.,  2.])]
    """
    leaves, spec = _leaves(tree, real=True)
    lows, highs = _bounds("lower", lower, leaves, spec), _bounds("upper", upper, leaves, spec)
    return _boxed(leaves, spec, lows, highs)


def projection_hypercube(tree: Tree, scale: Tree = 1) -> Tree:
    """The nearest point with 0 ≤ x ≤ scale. `scale` is a bound, as in `projection_box`.

    >>> fo.projections.projection_hypercube(torch.tensor([-3.0, 0.5, 3.0]))
    tensor([0.0000, 0.5000, 1.0000])
    """
    leaves, spec = _leaves(tree, real=True)
    return _boxed(leaves, spec, [0.0] * len(leaves), _bounds("scale", scale, leaves, spec))


def projection_linf_ball(tree: Tree, scale: Scalar = 1) -> Tree:
    """The nearest point with max |x| ≤ scale.

    >>> fo.projections.projection_linf_ball(torch.tensor([-3.0, 0.5]))
    tensor([-1.0000,  0.5000])
    """
    scale = _radius(scale, allow_inf=True)
    return projection_box(tree, -scale, scale)


def _radius(scale: Any, allow_inf: bool = False) -> Any:
    return checks.number("scale", _layout.gather(scale), at_least=0, allow_inf=allow_inf)


def _wide(scalar: Any, x: Tensor) -> Any:
    """Totals are float64 for float32 leaves too, so that differences keep their digits."""
    return numerics.moved(scalar, x.device, x.dtype) if isinstance(scalar, Tensor) else scalar


def _on_simplex(leaves: list[Any], scale: Scalar) -> list[Any]:
    """max(x - θ, 0) in float64, where θ makes the sum `scale`."""
    present = [x.detach() for x in leaves if x is not None and x.numel()]
    if not present:
        return leaves
    if _leafwise.tracer() is None:  # a trace gathers for itself
        present = [_layout.gather(x) for x in present]
    device = present[0].device
    whole = [numerics.moved(x.reshape(-1), device, numerics.widest_dtype(device)) for x in present]
    ordered = torch.cat(whole).sort(descending=True).values
    top, scale = ordered[0], _wide(scale, ordered)
    # θ is the largest of the values that would be right if just the k largest elements stayed.
    places = torch.ones_like(ordered).cumsum(0)
    level = (((ordered - top).cumsum(0) - scale) / places).amax().detach()

    def split(x: Tensor) -> tuple[Tensor, Tensor]:
        gap = numerics.widen(x)
        gap = gap - _wide(top, gap)
        out = gap <= _wide(level, gap)
        return gap.masked_fill(out, 0), (~out).to(gap.dtype)

    # Now that the elements that stay are known, θ again, this time with its derivative.
    gaps, stays = pytrees.unzip(_leafwise.map_elements(split, leaves), 2)
    shift = (_tree.sum(gaps, wide=True) - scale) / _tree.sum(stays, wide=True).clamp_min(1)
    return _leafwise.map_elements(
        lambda gap, stay: ((gap - _wide(shift, gap)) * stay).relu(), gaps, stays
    )


def projection_simplex(tree: Tree, scale: Scalar = 1) -> Tree:
    """The nearest point with no negative element whose sum is `scale`.

    It sorts all the elements, so each rank gathers the DTensors. Duchi, Shalev-Shwartz, Singer and
    Chandra, "Efficient Projections onto the l1-Ball for Learning in High Dimensions", 2008.

    >>> fo.projections.projection_simplex([torch.tensor([1.0, 1.5]), torch.tensor(-2.0)])
    [tensor([0.2500, 0.7500]), tensor(0.)]
    """
    leaves, spec = _leaves(tree, real=True)
    points = _on_simplex(leaves, _radius(scale))
    return pytrees.unflatten(spec, _each(lambda _, point: point, leaves, points))


def _on_l1_sphere(leaves: list[Any], scale: Scalar) -> list[Any]:
    def signed(x: Tensor, size: Tensor) -> Tensor:
        sign = x.sgn() if x.is_complex() else x.sign()
        return sign.masked_fill(x == 0, 1) * size.to(numerics.real_dtype(x.dtype))

    sizes = _leafwise.map_elements(lambda x: numerics.promote(x).abs(), leaves)
    return _each(signed, leaves, _on_simplex(sizes, scale))


def projection_l1_sphere(tree: Tree, scale: Scalar = 1) -> Tree:
    """A nearest point with Σ|x| = scale. A zero that has to move goes up.

    It sorts and gathers as `projection_simplex` does.

    >>> fo.projections.projection_l1_sphere(torch.tensor([-0.5, 0.0]))
    tensor([-0.7500,  0.2500])
    """
    leaves, spec = _leaves(tree)
    return pytrees.unflatten(spec, _on_l1_sphere(leaves, _radius(scale)))


def projection_l1_ball(tree: Tree, scale: Scalar = 1) -> Tree:
    """The nearest point with Σ|x| ≤ scale. It sorts and gathers as `projection_simplex` does.

    >>> fo.projections.projection_l1_ball(torch.tensor([-1.5, 1.0]))
    tensor([-0.7500,  0.2500])
    """
    (leaves, spec), scale = _leaves(tree), _radius(scale, allow_inf=True)
    norm = _tree.norm(leaves, 1, wide=True)
    scale = _wide(scale, norm)
    inside = norm <= scale
    outside = _on_l1_sphere(leaves, torch.where(inside, norm, scale))
    chosen = _each(lambda x, y: torch.where(scalar_for(inside, x), x, y), leaves, outside)
    return pytrees.unflatten(spec, chosen)


def _times(x: Tensor, factor: Tensor) -> Tensor:
    """In float64, since the factor may be out of float32's range where the product is not."""
    x = _reductions._wide(x)
    return x * (numerics.moved(factor, x.device) if factor.is_complex() else scalar_for(factor, x))


def projection_l2_sphere(tree: Tree, scale: Scalar = 1) -> Tree:
    """A nearest point with ‖x‖ = scale. From the origin, that with equal positive elements.

    >>> fo.projections.projection_l2_sphere([torch.tensor(0.3), torch.tensor(-0.4)])
    [tensor(0.6000), tensor(-0.8000)]
    """
    (leaves, spec), scale = _leaves(tree), _radius(scale)
    norm = _tree.norm(leaves, wide=True)
    zero = norm == 0
    factor = _wide(scale, norm) / norm.masked_fill(zero, math.sqrt(max(_tree.size(leaves), 1)))
    points = _each(lambda x: _times(torch.where(scalar_for(zero, x), 1, x), factor), leaves)
    return pytrees.unflatten(spec, points)


def projection_l2_ball(tree: Tree, scale: Scalar = 1) -> Tree:
    """The nearest point with ‖x‖ ≤ scale.

    >>> fo.projections.projection_l2_ball([torch.tensor(3.0), torch.tensor(-4.0)])
    [tensor(0.6000), tensor(-0.8000)]
    """
    (leaves, spec), scale = _leaves(tree), _radius(scale, allow_inf=True)
    norm = _tree.norm(leaves, wide=True)
    scale = _wide(scale, norm)
    inside = norm <= scale
    factor = (scale / norm.masked_fill(inside, 1)).masked_fill(inside, 1)
    return pytrees.unflatten(spec, _each(lambda x: _times(x, factor), leaves))


def _with_normal(x: Tree, a: Tree, real: bool = False) -> tuple[list[Any], list[Any], Spec]:
    """The leaves of both, placed alike. Those of `a` are None wherever those of `x` are."""
    leaves, spec = _leaves(x, "x", real=real)
    normal = _leaves(pytrees.unflatten(spec, pytrees.line_up(spec, a, "a", "x")), "a", real=real)[0]
    trees = [pytrees.unflatten(spec, column) for column in (leaves, normal)]
    normal = _reductions._pairs(trees[0], trees[1], ("x", "a"))[1]
    return leaves, [None if p is None else n for p, n in zip(leaves, normal)], spec


def _along(normal: list[Any], amount: Tensor) -> list[Any]:
    """normal·amount / ‖normal‖² in float64, where 0 / 0 is 0."""
    square = _tree.norm(normal, squared=True, wide=True)
    factor = amount / square.masked_fill((square == 0) & (amount == 0), 1)
    return _leafwise.map_elements(lambda a: _times(a, factor), normal)


def projection_vector(x: Tree, a: Tree) -> Tree:
    """The nearest multiple of `a`: a·⟨a, x⟩ / ⟨a, a⟩. A None in `a` is zero.

    >>> fo.projections.projection_vector(torch.tensor([3.0, 1.0]), torch.tensor([1.0, 1.0]))
    tensor([2., 2.])
    """
    leaves, normal, spec = _with_normal(x, a)
    parts = _along(normal, _tree.vdot(normal, leaves, wide=True))
    points = _each(lambda x, part: torch.zeros_like(x) if part is None else part, leaves, parts)
    return pytrees.unflatten(spec, points)


def _to_plane(x: Tree, a: Tree, b: Scalar, one_sided: bool) -> Tree:
    leaves, normal, spec = _with_normal(x, a, real=one_sided)
    product = _tree.vdot(normal, leaves, wide=True)
    gap = _wide(checks.number("b", _layout.gather(b), allow_inf=one_sided), product) - product
    parts = _along(normal, torch.minimum(gap, torch.zeros_like(gap)) if one_sided else gap)
    return pytrees.unflatten(spec, _each(lambda x, y: x if y is None else x + y, leaves, parts))


def projection_hyperplane(x: Tree, a: Tree, b: Scalar) -> Tree:
    """The nearest point with ⟨a, x⟩ = b. A None in `a` is zero.

    >>> fo.projections.projection_hyperplane(torch.tensor([3.0, 1.0]), torch.ones(2), 2.0)
    tensor([2., 0.])
    """
    return _to_plane(x, a, b, one_sided=False)


def projection_halfspace(x: Tree, a: Tree, b: Scalar) -> Tree:
    """The nearest point with ⟨a, x⟩ ≤ b. A None in `a` is zero.

    >>> fo.projections.projection_halfspace(torch.tensor([3.0, 1.0]), torch.ones(2), 5.0)
    tensor([3., 1.])
    """
    return _to_plane(x, a, b, one_sided=True)

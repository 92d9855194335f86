"""L-BFGS's estimate of the inverse Hessian."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _norms, _numerics, _trees, _validate
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen, slot_tree
from funcopt._descriptions import Stacked, describe
from funcopt._leafwise import Column
from funcopt._sharding import layout as _layout
from funcopt._sharding import pieces as _pieces
from funcopt._transforms.blocks import zero_slots
from funcopt._transforms.scaling import scaled, scaled_by_ratio
from funcopt._trees import Tree


def products(x: Tensor, y: Tensor) -> Tensor:
    """The terms of a real inner product, in float64."""
    if x.is_complex():
        return products(x.real, y.real) + products(x.imag, y.imag)
    return _numerics.widen(x) * _numerics.widen(y)


@describe(
    count="counter",
    weights_memory="shared",
    diff_params_memory=Stacked("slot"),
    diff_updates_memory=Stacked("slot"),
)
class ScaleByLBFGSState(NamedTuple):
    """The steps taken, the last parameters and gradients, and a ring of their last changes.

    The changes s and y are stacked along a new first axis. `weights_memory` holds each 1 / ⟨s, y⟩.
    """

    count: Tensor  # type: ignore[assignment]
    params: Any
    updates: Any
    diff_params_memory: Any
    diff_updates_memory: Any
    weights_memory: Tensor


def _written(ring: Any, place: Tensor, new: Tensor) -> Tensor:
    """A ring of leaves, with `new` where the vector `place` is true."""
    flags = _numerics.moved(place, new.device).reshape(-1, *[1] * new.ndim)
    shard = torch.where(flags, _layout.local(new), _layout.local(ring))
    return _layout.assemble(shard, _layout.layout_of(ring))


def _read(rings: Column, place: Tensor, like: Column) -> list[Any]:
    """The leaves at one place of the rings."""
    return [
        None
        if x is None
        else _layout.assemble(
            _layout.local(ring).index_select(0, _numerics.moved(place, x.device)).squeeze(0),
            _layout.layout_of(x),
        )
        for ring, x in zip(rings, like)
    ]


def _plus(column: Column, scale: Tensor, other: Column) -> list[Any]:
    return _leafwise.map_elements(lambda x, y: _numerics.add_scaled(x, scale, y), column, other)


def _balanced(
    s: list[Any], y: list[Any], curvature: Tensor, dtype: torch.dtype
) -> tuple[list[Any], list[Any], Tensor]:
    """s, y and ⟨s, y⟩, rescaled if `dtype` cannot hold 1 / ⟨s, y⟩.

    A factor common to s and y leaves the estimate as it is.
    """
    size, tiny = curvature.detach().abs(), torch.finfo(dtype).tiny
    held = (size == 0) | ((size >= tiny) & (size <= 1 / tiny))
    if _leafwise.read(held):
        return s, y, curvature
    factor = size.masked_fill(held, 1).rsqrt().clamp(2.0**-120, 2.0**120)
    return scaled(s, factor), scaled(y, factor), curvature * factor * factor


@frozen
class LBFGS(BaseStage):
    size: int
    scale_first: bool
    sharded_over: Any
    State = ScaleByLBFGSState
    needs_params = True

    def _init(self, params: Tree) -> Tree:
        leaves = _trees.leaves(params)
        dtype, device = _numerics.record_dtype(leaves), _numerics.device_of(leaves)
        return self.State(
            _numerics.zero_count(device),
            zero_slots(params),
            zero_slots(params),
            slot_tree(self._ring, zero_slots(params)),
            slot_tree(self._ring, zero_slots(params)),
            torch.zeros(self.size, dtype=dtype, device=device),
        )

    def _ring(self, zeros: Tensor) -> Tensor:
        return _pieces.repeated(zeros, self.size)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        if state.weights_memory.shape != (self.size,):
            raise ValueError(
                f"The state has a memory of {state.weights_memory.shape[0]}, but {self!r} has "
                f"{self.size}. {_validate.STATE_REMEDY}"
            )
        reason = "each inner product of L-BFGS needs the one before"
        return _leafwise.as_written(reason, self._step, updates, state, params)

    def _step(self, updates: Tree, state: Any, params: Tree) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        spread = _norms.Spread(updates, self.sharded_over, params)
        olds = [_validate.slots(state, name, grads, spec) for name in ("params", "updates")]
        rings = [
            _validate.slots(state, name, grads, spec, same_shape=False)
            for name in ("diff_params_memory", "diff_updates_memory")
        ]
        begun = state.count > 0

        def changes(grad: Tensor, param: Tensor, *old: Tensor) -> list[Tensor]:
            new = [param.to(grad.dtype, copy=True), grad.clone()]
            flag = _numerics.beside(begun, grad)
            return [*new, *[torch.where(flag, n - o, 0) for n, o in zip(new, old)]]

        *news, s, y = _leafwise.map_rows(changes, 4, grads, _trees.leaves(params), *olds)
        s, y, curvature = _balanced(s, y, spread.sum(products, s, y), state.weights_memory.dtype)
        flat = curvature == 0
        weight = (1 / curvature.masked_fill(flat, 1)).masked_fill(flat, 0)
        oldest_first = (
            state.count % self.size + torch.arange(self.size, device=begun.device)
        ) % self.size
        newest = torch.arange(self.size, device=begun.device) == oldest_first[-1]
        weights = torch.where(newest, weight.to(state.weights_memory.dtype), state.weights_memory)
        rings = [
            [r if x is None else _written(r, newest, x) for r, x in zip(ring, change)]
            for ring, change in zip(rings, (s, y))
        ]
        scale = self._first_guess(spread, grads, y, curvature, begun) if self.scale_first else None
        direction = _two_loops(spread, grads, rings, weights, oldest_first.split(1), scale)
        fields = [*[_leafwise.overlay(new, old) for new, old in zip(news, olds)], *rings]
        trees = [_trees.unflatten(spec, field) for field in fields]
        values = [_numerics.safe_increment(state.count), *trees, weights]
        return _trees.unflatten(spec, direction), self.State(*values)

    def _first_guess(
        self, spread: _norms.Spread, grads: Column, y: Column, curvature: Tensor, begun: Tensor
    ) -> Tensor:
        """The multiple of the identity from which the estimate starts."""
        squared = spread.sum(_numerics.squares, y)
        secant = (curvature / squared.masked_fill(squared == 0, 1)).masked_fill(squared == 0, 1)
        return torch.where(begun, secant, 1 / spread.norm(grads, 2).clamp_min(1))


def _two_loops(
    spread: _norms.Spread, q: list[Any], rings: Any, weights: Tensor, places: Any, scale: Any
) -> list[Any]:
    alphas = []
    for place in reversed(places):
        s, y = [_read(ring, place, q) for ring in rings]
        alphas.append(weights.index_select(0, place)[0] * spread.sum(products, s, q))
        q = _plus(q, -alphas[-1], y)
    q = q if scale is None else scaled_by_ratio(q, scale)
    for place, alpha in zip(places, reversed(alphas)):
        s, y = [_read(ring, place, q) for ring in rings]
        q = _plus(q, alpha - weights.index_select(0, place)[0] * spread.sum(products, y, q), s)
    return q


@factory
def scale_by_lbfgs(
    memory_size: int = 10, scale_init_precond: bool = True, *, sharded_over: Any = None
) -> GradientTransformation:
    """Multiply the gradient by L-BFGS's estimate H of the inverse Hessian.

    Each remembered change s of the parameters, with its change y of the gradient, turns H into
    Vᵀ·H·V + s·sᵀ / ⟨s, y⟩, where V = I - y·sᵀ / ⟨s, y⟩. Liu and Nocedal, "On the limited memory
    BFGS method for large scale optimization", 1989.

    Args:
        memory_size: How many changes to remember. Each takes twice the parameters' memory.
        scale_init_precond: Start from ⟨s, y⟩ / ‖y‖² times the identity, for the last change; at the
            first step, from min(1, 1 / ‖g‖) times it. False starts from the identity.
        sharded_over: As for `global_norm`.

    >>> tx, params = fo.scale_by_lbfgs(), [torch.tensor([2.0])]  # the loss is 2·p²
    >>> _, state = tx.update([4 * params[0]], tx.init(params), params)
    >>> tx.update([torch.tensor([4.0])], state, [torch.tensor([1.0])])[0]  # Newton's step
    [tensor([1.])]
    """
    return LBFGS(
        _checks.integer("memory_size", memory_size, at_least=1),
        _checks.flag("scale_init_precond", scale_init_precond),
        sharded_over,
    )

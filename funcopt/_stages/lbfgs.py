"""L-BFGS's estimate of the inverse Hessian."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import numerics, pytrees
from funcopt._base.checks import Flag, PositiveInt, ScalarOrSchedule
from funcopt._base.descriptions import Stacked
from funcopt._base.numerics import root
from funcopt._base.pytrees import Params, Updates
from funcopt._core import Field, GradientTransformation, Stage, chain, describe, identity
from funcopt._core.protocol import check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._distributed import stacks
from funcopt._stages.common import (
    RESHAPES,
    dot,
    each,
    new_scalars,
    scaled_by_ratio,
    slot_tree,
    zero_slots,
)
from funcopt._stages.linesearch.zoom import scale_by_zoom_linesearch
from funcopt._stages.scaling import descend, scale
from funcopt.tree import _validate


@describe(
    count="counter",
    weights_memory="shared",
    params=Field("slot", exact=True),
    updates=Field("slot", exact=True),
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


def _balance(curvature: Tensor, dtype: torch.dtype) -> Tensor:
    """A factor for s and y, which is 1 unless `dtype` cannot hold 1 / ⟨s, y⟩.

    A factor common to both leaves the estimate as it is.
    """
    size, tiny = curvature.detach().abs(), torch.finfo(dtype).tiny
    held = (size == 0) | ((size >= tiny) & (size <= 1 / tiny))
    return size.masked_fill(held, 1).rsqrt().clamp(2.0**-120, 2.0**120)


def _plus(x: Updates, scale: Tensor, y: Updates) -> Updates:
    return each(lambda x, y: numerics.add_scaled(x, scale, y), x, y)


@frozen
class LBFGS(Stage):
    size: int
    scale_first: bool
    sharded_over: Any
    State: ClassVar[Any] = ScaleByLBFGSState
    needs_params = True
    properties = RESHAPES

    def init(self, params: Params) -> Any:
        count, zero = new_scalars(params, 0.0)
        lasts = [zero_slots(params) for _ in range(2)]
        rings = [slot_tree(lambda x: stacks.repeated(x, self.size), last) for last in lasts]
        return self.State(count, *lasts, *rings, zero.repeat(self.size))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        if state.weights_memory.shape != (self.size,):
            raise ValueError(
                f"The state has a memory of {state.weights_memory.shape[0]}, but {self!r} has "
                f"{self.size}. {_validate.STATE_REMEDY}"
            )
        grads, spec = pytrees.flatten(updates)
        olds = [_validate.slots(state, name, grads, spec) for name in state._fields[1:3]]
        rings = [
            _validate.slots(state, n, grads, spec, same_shape=False) for n in state._fields[3:5]
        ]
        begun, dtype = state.count > 0, state.weights_memory.dtype

        def inner(x: list[Any], y: list[Any]) -> Tensor:
            return dot(
                pytrees.unflatten(spec, x), pytrees.unflatten(spec, y), self.sharded_over, params
            )

        def changes(grad: Tensor, param: Tensor, *old: Tensor) -> list[Tensor]:
            new = [param.to(grad.dtype, copy=True), grad.clone()]
            return [
                *new,
                *[
                    torch.where(numerics.scalar_for(begun, grad), n - o, 0)
                    for n, o in zip(new, old)
                ],
            ]

        *lasts, s, y = pytrees.unzip(each(changes, grads, pytrees.leaves(params), *olds), 4)
        factor = _balance(curvature := inner(s, y), dtype)
        s, y, curvature = tree.scale(factor, s), tree.scale(factor, y), curvature * factor * factor
        weight = (1 / curvature.masked_fill(curvature == 0, 1)).masked_fill(curvature == 0, 0)
        positions = torch.arange(self.size, device=begun.device)
        places = ((state.count % self.size + positions) % self.size).split(1)  # the oldest first
        weights = torch.where(positions == places[-1], weight.to(dtype), state.weights_memory)

        def remembered(age: int) -> list[Any]:
            """s, y and 1 / ⟨s, y⟩."""
            if age == self.size - 1:
                return [s, y, weight.to(dtype)]
            pair = [tree.map(lambda g, r: stacks.entry(r, places[age], g), grads, r) for r in rings]
            return [*pair, weights.index_select(0, places[age]).reshape(())]

        direction, alphas = grads, {}
        for age in reversed(range(self.size)):
            step, change, rho = remembered(age)
            alphas[age] = rho * inner(step, direction)
            direction = _plus(direction, -alphas[age], change)
        if self.scale_first:
            squared = inner(y, y)
            secant = (curvature / squared.masked_fill(squared == 0, 1)).masked_fill(squared == 0, 1)
            first = 1 / root(inner(grads, grads)).clamp_min(1)
            direction = scaled_by_ratio(direction, torch.where(begun, secant, first))
        for age in range(self.size):
            step, change, rho = remembered(age)
            direction = _plus(direction, alphas[age] - rho * inner(change, direction), step)

        written = [
            tree.map(lambda new, ring: stacks.with_entry(ring, places[-1], new), *pair)
            for pair in zip((s, y), rings)
        ]
        fields = [
            pytrees.unflatten(spec, pytrees.overlay(*pair))
            for pair in zip(lasts + written, olds + rings)
        ]
        count = numerics.safe_increment(state.count)
        return pytrees.unflatten(spec, direction), self.State(count, *fields, weights)


@factory
def scale_by_lbfgs(
    memory_size: PositiveInt = 10, scale_init_precond: Flag = True, *, sharded_over: Any = None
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
    return LBFGS(memory_size, scale_init_precond, sharded_over)


_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


@factory
def lbfgs(
    learning_rate: ScalarOrSchedule | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | None = _ZOOM,
) -> GradientTransformation:
    """L-BFGS: the update is -η·rate·H·g, with H from `scale_by_lbfgs` and η from a line search.

    With a line search, each step takes the extras `value=`, `grad=` and `value_fn=`. Liu and
    Nocedal, "On the limited memory BFGS method for large scale optimization", 1989.

    Args:
        learning_rate: None means 1.
        memory_size: As for `scale_by_lbfgs`.
        scale_init_precond: As for `scale_by_lbfgs`.
        linesearch: By default `scale_by_zoom_linesearch(20, initial_guess_strategy="one")`. With
            None, η is 1. On several ranks, pass one that has a `group`.

    >>> def rosenbrock(p):
    ...     return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2
    >>> tx, p = fo.lbfgs(), torch.tensor([-1.2, 1.0])
    >>> state, value_and_grad = tx.init(p), fo.value_and_grad_from_state(rosenbrock)
    >>> for _ in range(45):
    ...     value, grad = value_and_grad(p, state=state)
    ...     p, state = fo.step(tx, p, grad, state, value=value, grad=grad, value_fn=rosenbrock)
    >>> torch.allclose(p, torch.ones(2), atol=1e-4)
    True
    """
    return chain(
        scale_by_lbfgs(memory_size, scale_init_precond),
        scale(-1.0) if learning_rate is None else descend(learning_rate),
        identity() if linesearch is None else check_stage("linesearch", linesearch),
    )

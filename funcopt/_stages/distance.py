"""DoG and DoWG: a rate from the distance moved, by each leaf or by the whole tree."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics
from funcopt._base.checks import Dtype, NonNegative, Real, Scalar, ScalarOrSchedule
from funcopt._base.numerics import scalar_for, squares, widen
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._core import (
    Field,
    GradientTransformation,
    Rule,
    Stage,
    chain,
    describe,
    global_norm,
    identity,
)
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import (
    RESHAPES,
    as_gradients,
    each,
    new_scalars,
    norm_of,
    over_root,
    scaled_by_ratio,
    slot_tree,
    statistic,
    times_ratio,
)
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.estimating import slots_for, visible
from funcopt._stages.scaling import descend


@describe(grad_sum_of_squares=Field("slot", whole=True))
class ScaleByDistanceOverGradientsState(NamedTuple):
    """For each leaf, its greatest distance from the start, the sum of ‖g‖², and the start."""

    max_dist: Any
    grad_sum_of_squares: Any
    init_params: Any


@frozen
class DistanceRule(Rule):
    reps_rel: Scalar
    eps: Scalar
    param_dtype: torch.dtype | None
    global_scale: Scalar
    State = ScaleByDistanceOverGradientsState
    needs_params = True
    properties = replace(RESHAPES, sees_rounding=True)

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.param_dtype if name == "init_params" else None

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        if name == "max_dist":
            first = self.reps_rel * (1 + global_norm(numerics.state_copy(param), wide=True))
            return visible(first.to(numerics.real_dtype(param.dtype)), param, None, whole=True)
        if name == "grad_sum_of_squares":
            return statistic(param, 1)
        dtype = self.param_dtype
        if dtype is not None and param.is_complex():
            dtype = torch.promote_types(dtype, torch.complex64)
        return numerics.state_copy(param, dtype)

    def update_leaf(self, grad: Tensor, param: Tensor, shared: None, *slots: Tensor) -> Any:
        reach, total, start = slots
        reach = torch.maximum(widen(reach), norm_of(param - start))
        total = widen(total).reshape(()) + squares(grad).sum()
        rate = over_root(self.global_scale * reach, total + self.eps)
        return times_ratio(grad, rate), reach, total.reshape(1), start


@factory
def scale_by_distance_over_gradients(
    reps_rel: NonNegative = 1e-6,
    eps: NonNegative = 1e-8,
    param_dtype: Dtype = torch.float32,
    global_scale: Real = 1.0,
) -> GradientTransformation:
    """Layer-wise DoG: scale each leaf's gradient by global_scale·r / √(Σ‖g‖² + eps).

    r is the leaf's greatest distance so far from its start p₀, which is kept in `param_dtype`, and
    is at least reps_rel·(1 + ‖p₀‖). Follow it with `scale(-1)`. Ivgi, Hinder and Carmon, "DoG is
    SGD's Best Friend: A Parameter-Free Dynamic Step Size Schedule", 2023.

    For a 16-bit leaf, r starts no lower than where a step changes its last place.

    >>> tx, params = fo.scale_by_distance_over_gradients(0.1), [torch.zeros(2)]
    >>> tx.update([torch.tensor([3.0, 4.0])], tx.init(params), params)[0]
    [tensor([0.0600, 0.0800])]
    """
    return DistanceRule(reps_rel, eps, param_dtype, global_scale)


@frozen
class FromTheStart(Stage):
    """A stage that measures the whole tree's distance from `init_params`."""

    first: Scalar
    eps: Scalar
    sharded_over: Any
    needs_params = True
    properties = replace(RESHAPES, sees_rounding=True)

    def squared_norm(self, x: Tree, params: Params) -> Tensor:
        return tree.norm(x, squared=True, sharded_over=self.sharded_over, like=params, wide=True)

    def squared_distance(self, updates: Updates, state: Any, params: Params) -> Tensor:
        """A leaf with no gradient at this step counts too, since it may have moved before."""
        starts = slots_for(updates, state, "init_params")
        return self.squared_norm(each(lambda x, p: x - numerics.promote(p), starts, params), params)


@describe(
    is_init_step="shared",
    init_params=Field("slot", exact=True),
    max_dist="shared",
    sum_sq_norm_grads="shared",
)
class DoGState(NamedTuple):
    """Whether no step was taken, the start, the greatest distance from it, and the sum of ‖g‖²."""

    is_init_step: Tensor
    init_params: Any
    max_dist: Tensor
    sum_sq_norm_grads: Tensor


@frozen
class DoG(FromTheStart):
    kind: str
    State = DoGState

    def init(self, params: Params) -> Any:
        starts = slot_tree(numerics.state_copy, params)
        _, reach, total = new_scalars(params, 0 if self.kind == "learning_rate" else self.first, 0)
        state = self.State(torch.ones_like(total, dtype=torch.bool), starts, reach, total)
        if self.kind == "heuristic":
            weights = slots_for(as_gradients(params), state, "init_params")
            reach = (reach * (1 + numerics.root(self.squared_norm(weights, params)))).to(
                reach.dtype
            )
        return state._replace(max_dist=visible(reach, params, self.sharded_over, whole=True))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        distance = numerics.root(self.squared_distance(updates, state, params))
        reach = torch.maximum(widen(state.max_dist), distance)
        total = widen(state.sum_sq_norm_grads) + self.squared_norm(updates, params)
        rate = over_root(reach, total + self.eps)
        if self.kind == "learning_rate":
            rate = torch.where(state.is_init_step, scalar_for(self.first, rate), rate)
        begun = torch.zeros_like(state.is_init_step)
        return scaled_by_ratio(updates, rate), self.State(begun, state.init_params, reach, total)


def _between_decay_and_rate(
    stage: Stage, learning_rate: ScalarOrSchedule, weight_decay: ScalarOrSchedule | None, mask: Any
) -> GradientTransformation:
    decay = identity() if weight_decay is None else add_decayed_weights(weight_decay, mask)
    return chain(decay, stage, descend(learning_rate))


@factory
def dog(
    learning_rate: ScalarOrSchedule = 1.0,
    init_step: tuple[str, Scalar] = ("heuristic", 1e-6),
    eps: NonNegative = 1e-8,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """DoG: SGD at the rate learning_rate·r / √(Σ‖g‖² + eps), with norms over the whole tree.

    r is the greatest distance so far from p₀, the parameters that `init` was given. Ivgi, Hinder
    and Carmon, "DoG is SGD's Best Friend: A Parameter-Free Dynamic Step Size Schedule", 2023.

    On 16-bit weights, r starts no lower than where a step changes their last place.

    Args:
        learning_rate: Usually 1, or a schedule that peaks at 1.
        init_step: `("heuristic", x)` starts r at x·(1 + ‖p₀‖), and `("distance", x)` at x.
            `("learning_rate", x)` takes the first step at the rate x.
        eps: Added to the sum of squares.
        weight_decay: This times p is added to g.
        mask: The leaves to decay, as for `masked`.
        sharded_over: As for `global_norm`. With `"heuristic"` or 16-bit weights, all its ranks
            must call `init`.

    >>> tx, params = fo.contrib.dog(init_step=("distance", 0.1)), [torch.zeros(2)]
    >>> fo.step(tx, params, [torch.tensor([3.0, 4.0])], tx.init(params))[0]
    [tensor([-0.0600, -0.0800])]
    """
    if not isinstance(init_step, (tuple, list)) or len(init_step) != 2:
        raise TypeError(
            f"`init_step` is {init_step!r}. Pass a kind and a number, such as ('heuristic', 1e-6)."
        )
    kind = checks.choice("init_step[0]", init_step[0], ("heuristic", "distance", "learning_rate"))
    first = checks.number("init_step[1]", init_step[1], above=0)
    stage = DoG(first, eps, sharded_over, kind)
    return _between_decay_and_rate(stage, learning_rate, weight_decay, mask)


@describe(
    init_params=Field("slot", exact=True), weighted_sq_norm_grads="shared", estim_sq_dist="shared"
)
class DoWGState(NamedTuple):
    """The start, the sum of r²·‖g‖², and r², the greatest squared distance from the start."""

    init_params: Any
    weighted_sq_norm_grads: Tensor
    estim_sq_dist: Tensor


@frozen
class DoWG(FromTheStart):
    State = DoWGState

    def init(self, params: Params) -> Any:
        _, total, reach = new_scalars(params, 0, self.first)
        least = visible(total, params, self.sharded_over, whole=True)
        reach = torch.maximum(reach, least * least)
        return self.State(slot_tree(numerics.state_copy, params), total, reach)

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        distance = self.squared_distance(updates, state, params)
        reach = torch.maximum(widen(state.estim_sq_dist), distance)
        total = widen(state.weighted_sq_norm_grads) + reach * self.squared_norm(updates, params)
        rate = over_root(reach, total, self.eps)
        return scaled_by_ratio(updates, rate), self.State(state.init_params, total, reach)


@factory
def dowg(
    learning_rate: ScalarOrSchedule = 1.0,
    init_estim_sq_dist: Scalar | None = None,
    eps: NonNegative = 1e-4,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """DoWG: SGD at the rate learning_rate·r² / (√(Σr²·‖g‖²) + eps), with r as in `dog`.

    Khaled, Mishchenko and Jin, "DoWG Unleashed: An Efficient Universal Parameter-Free Gradient
    Descent Method", 2023.

    On 16-bit weights, r starts no lower than where a step changes their last place.

    Args:
        learning_rate: Usually 1, or a schedule that peaks at 1.
        init_estim_sq_dist: The first r²; by default `eps`.
        eps: Added to the root.
        weight_decay: This times p is added to g.
        mask: The leaves to decay, as for `masked`.
        sharded_over: As for `global_norm`. On 16-bit weights, all its ranks must call `init`.

    >>> tx, params = fo.contrib.dowg(init_estim_sq_dist=0.01), [torch.zeros(2)]
    >>> fo.step(tx, params, [torch.tensor([30.0, 40.0])], tx.init(params))[0]
    [tensor([-0.0600, -0.0800])]
    """
    if init_estim_sq_dist is None and not isinstance(eps, Tensor) and eps == 0:
        raise ValueError(
            "`eps` is 0, and is also the first squared distance, so no step would ever be taken. "
            "Pass `init_estim_sq_dist`, such as 1e-4."
        )
    first = eps if init_estim_sq_dist is None else init_estim_sq_dist
    stage = DoWG(checks.number("init_estim_sq_dist", first, above=0), eps, sharded_over)
    return _between_decay_and_rate(stage, learning_rate, weight_decay, mask)

"""DoG: a rate for each leaf, from the distance that it has moved."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.checks import Scalar
from funcopt._base.numerics import squares, widen
from funcopt._base.pytrees import Params, Updates
from funcopt._core import Field, GradientTransformation, Rule, Stage, describe, global_norm, stalls
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import RESHAPES, norm_of, over_root, statistic, times_ratio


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

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.param_dtype if name == "init_params" else None

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        if name == "max_dist":
            first = self.reps_rel * (1 + global_norm(numerics.state_copy(param), wide=True))
            return first.to(numerics.real_dtype(param.dtype))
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


@frozen
class DistanceOverGradients(Stage):
    """The rule, with a warning if rounding would keep it from starting."""

    rule: DistanceRule
    State = ScaleByDistanceOverGradientsState
    needs_params = True
    properties = RESHAPES

    def init(self, params: Params) -> Any:
        stalls.starts_small(self, params, "reps_rel", self.rule.reps_rel)
        return self.rule.init(params)

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        return self.rule.update(updates, state, params)


@factory
def scale_by_distance_over_gradients(
    reps_rel: Scalar = 1e-6,
    eps: Scalar = 1e-8,
    param_dtype: torch.dtype | None = torch.float32,
    global_scale: Scalar = 1.0,
) -> GradientTransformation:
    """Layer-wise DoG: scale each leaf's gradient by global_scale·r / √(Σ‖g‖² + eps).

    r is the leaf's greatest distance so far from its start p₀, which is kept in `param_dtype`, and
    is at least reps_rel·(1 + ‖p₀‖). Follow it with `scale(-1)`. Ivgi, Hinder and Carmon, "DoG is
    SGD's Best Friend: A Parameter-Free Dynamic Step Size Schedule", 2023.

    bfloat16 and float16 parameters round the first steps away. Raise `reps_rel`, or end the chain
    with `compensate_rounding()`; `init` warns if neither is done.

    >>> tx, params = fo.scale_by_distance_over_gradients(0.1), [torch.zeros(2)]
    >>> tx.update([torch.tensor([3.0, 4.0])], tx.init(params), params)[0]
    [tensor([0.0600, 0.0800])]
    """
    rule = DistanceRule(
        checks.non_negative("reps_rel", reps_rel),
        checks.non_negative("eps", eps),
        checks.dtype("param_dtype", param_dtype),
        checks.number("global_scale", global_scale),
    )
    return DistanceOverGradients(rule)

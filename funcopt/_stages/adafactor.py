"""Adafactor: a second moment that is kept as two factors."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.checks import Flag, NonNegative, NonNegativeInt, Scalar, ScalarOrSchedule
from funcopt._base.numerics import (
    add_product,
    safe_sqrt,
    squares,
    widen,
)
from funcopt._core import Field, GradientTransformation, Rule, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.averaging import ema
from funcopt._stages.blocks import clip_by_block_rms, scale_by_param_block_rms
from funcopt._stages.common import magnitudes, other_axes, statistic
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import scale, scale_by_learning_rate
from funcopt.schedules._base import ReadsSchedules, value_at

_WHOLE = Field("slot", whole=True)


@describe(count="counter", v_row=_WHOLE, v_col=_WHOLE, v=_WHOLE)
class FactoredState(NamedTuple):
    """The steps taken, and each leaf's second moment: as two factors, or else whole in `v`.

    The fields that a leaf does not use hold one zero. The factors are whole on every rank.
    """

    count: Tensor  # type: ignore[assignment]
    v_row: Any
    v_col: Any
    v: Any


@frozen
class FactoredRms(ReadsSchedules, Rule):
    factored: bool
    decay_rate: Scalar
    step_offset: int
    min_size: int
    eps: Scalar
    decay_fn: Callable[..., Any] | None
    State = FactoredState

    def _axes(self, x: Tensor) -> tuple[int, int] | None:
        """The longest axis, which `v_row` lacks, and the next, which `v_col` lacks."""
        if not self.factored or x.ndim < 2:
            return None
        longest, second = (1, 0) if x.shape[1] >= x.shape[0] else (0, 1)
        for axis in range(2, x.ndim):  # Dynamo cannot sort sizes that vary
            if x.shape[axis] >= x.shape[longest]:
                longest, second = axis, longest
            elif x.shape[axis] >= x.shape[second]:
                second = axis
        return (longest, second) if x.shape[second] >= max(self.min_size, 1) else None

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        axes = self._axes(param)
        if (name == "v") != (axes is None):
            return statistic(param, 1)
        if axes is None:
            return magnitudes(param)
        return statistic(param, *[param.shape[k] for k in other_axes(param, axes[name == "v_col"])])

    def _decay(self, count: Tensor) -> Tensor:
        last = torch.iinfo(count.dtype).max + min(self.step_offset, 0)  # or the step would wrap
        step = count.clamp(self.step_offset, last) - self.step_offset if self.step_offset else count
        if self.decay_fn is None:
            return 1 - (numerics.widen(step) + 1) ** -self.decay_rate
        return value_at(lambda step: self.decay_fn(step, self.decay_rate), step)  # type: ignore[misc]

    def shared(self, count: Tensor) -> Any:
        decay = self._decay(count - 1)
        return decay, 1 - decay, (1 - decay) * self.eps

    def update_leaf(self, grad: Tensor, param: None, shared: Any, *slots: Tensor) -> Any:
        (of_old, of_new, floor), (row, column, v) = shared, slots
        if (axes := self._axes(grad)) is None:
            v = add_product(torch.addcmul(floor, v, of_old), of_new, grad, grad)
            return grad / safe_sqrt(v), row, column, v
        squared = squares(grad)  # in float64, since a mean may fit its slot only once weighted
        row, column = [
            torch.addcmul(torch.addcmul(floor, old, of_old), squared.mean(axis), of_new).to(
                old.dtype
            )
            for old, axis in zip((row, column), axes)
        ]
        mean = widen(row).mean(axes[1] - (axes[1] > axes[0]), keepdim=True).to(row.dtype)
        by_row = safe_sqrt(mean).masked_fill(mean == math.inf, 0) / safe_sqrt(row)
        by_column = safe_sqrt(column).reciprocal()
        return grad * by_row.unsqueeze(axes[0]) * by_column.unsqueeze(axes[1]), row, column, v


@factory
def scale_by_factored_rms(
    factored: Flag = True,
    decay_rate: NonNegative = 0.8,
    step_offset: Annotated[int, checks.integer] = 0,
    min_dim_size_to_factor: NonNegativeInt = 128,
    epsilon: NonNegative = 1e-30,
    decay_rate_fn: Annotated[Callable[..., Any], checks.function] | None = None,
) -> GradientTransformation:
    """Adafactor's direction: g / √v, where v = R·C / mean(R) is kept as its two factors.

    R and C are moving averages of the mean of |g|² + epsilon along each of a leaf's two longest
    axes. Their decay at step t is 1 - t^(-decay_rate). Shazeer and Stern, "Adafactor: Adaptive
    Learning Rates with Sublinear Memory Cost", 2018.

    Args:
        factored: False keeps v whole for every leaf.
        decay_rate: The exponent in the decay.
        step_offset: Steps to take off t, which stays at least 1.
        min_dim_size_to_factor: A leaf is factored if two of its axes are at least this long.
        epsilon: Added to each squared gradient.
        decay_rate_fn: `(t - 1, decay_rate) -> decay`, in place of the formula above.

    >>> tx, grads = fo.scale_by_factored_rms(), [torch.full((128, 256), 3.0)]
    >>> updates, state = tx.update(grads, tx.init(grads))
    >>> updates[0].mean(), state.v_row[0].shape, state.v_col[0].shape
    (tensor(1.), torch.Size([128]), torch.Size([256]))
    """
    return FactoredRms(
        factored, decay_rate, step_offset, min_dim_size_to_factor, epsilon, decay_rate_fn
    )


@factory
def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: Annotated[int, checks.integer] = 0,
    multiply_by_parameter_scale: Flag = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: Scalar | None = None,
    dtype_momentum: torch.dtype | None = torch.float32,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: NonNegative = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> GradientTransformation:
    """Adafactor: the update is -rate·max(rms(p), 1e-3)·u / max(1, rms(u) / clipping_threshold).

    u comes from `scale_by_factored_rms`. Shazeer and Stern, "Adafactor: Adaptive Learning Rates
    with Sublinear Memory Cost", 2018.

    Args:
        learning_rate: None means 1.
        min_dim_size_to_factor: A leaf is factored if two of its axes are at least this long.
        decay_rate: The second moment's decay at step t is 1 - t^(-decay_rate).
        decay_offset: Steps to take off t.
        multiply_by_parameter_scale: False leaves out the factor with rms(p).
        clipping_threshold: None leaves out the clip.
        momentum: The decay of a moving average of the updates, which costs a full buffer.
        dtype_momentum: The dtype of that buffer.
        weight_decay_rate: The share of each parameter lost at each step, whatever the rate.
        eps: Added to each squared gradient.
        factored: False keeps every second moment whole.
        weight_decay_mask: The leaves to decay, as for `masked`.

    >>> tx, params = fo.adafactor(0.1), [torch.full((2,), 20.0)]
    >>> fo.step(tx, params, [torch.tensor([3.0, -4.0])], tx.init(params))[0]
    [tensor([18., 22.])]
    """
    stages = [
        scale_by_factored_rms(factored, decay_rate, decay_offset, min_dim_size_to_factor, eps)
    ]
    if clipping_threshold is not None:
        bound = checks.number("clipping_threshold", clipping_threshold, at_least=0, allow_inf=True)
        stages.append(clip_by_block_rms(bound))
    if learning_rate is not None:
        stages.append(scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        stages.append(scale_by_param_block_rms())
    if momentum is not None:
        dtype = checks.dtype("dtype_momentum", dtype_momentum)
        stages.append(ema(checks.decay("momentum", momentum), False, dtype))
    if weight_decay_rate is not None:
        decay = checks.rate("weight_decay_rate", weight_decay_rate)
        stages.append(add_decayed_weights(decay, weight_decay_mask))
    return chain(*stages, scale(-1.0))

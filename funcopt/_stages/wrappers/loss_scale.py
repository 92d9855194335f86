"""Dynamic loss scaling, for float16 gradients."""

import math
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import PositiveInt, Scalar
from funcopt._base.descriptions import Skips, Tally
from funcopt._base.pytrees import Tree
from funcopt._core import Field, GradientTransformation, Properties, cond, describe
from funcopt._core.protocol import Context, both, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.skipping import all_finite
from funcopt._core.wrapper import Wrapper
from funcopt._stages.common import RESHAPES
from funcopt._stages.wrappers.accumulate import Accumulate, as_count
from funcopt.tree import _norms


# If a guard outside could undo a back-off, the scale would overflow for ever.
@describe(
    loss_scale=Field("shared", rewinds=False),
    growth_tracker=Field("counter", rewinds=False),
    total_overflows=Skips("counter", rewinds=False),
    window_overflowed=Tally("shared"),
    inner_state="inner",
)
class DynamicLossScaleState(NamedTuple):
    """The state of `dynamic_loss_scale`.

    Attributes:
        loss_scale: What to multiply the next loss by.
        growth_tracker: Good steps in a row since the scale last changed.
        total_overflows: Steps skipped.
        window_overflowed: Whether the open accumulation window has had an overflow.
        inner_state: The inner stage's state.
    """

    loss_scale: Tensor
    growth_tracker: Tensor
    total_overflows: Tensor
    window_overflowed: Tensor
    inner_state: Any


@frozen
class DynamicLossScale(Wrapper):
    inner: GradientTransformation
    sharded_over: Any
    init_scale: Scalar
    growth_factor: Scalar
    backoff_factor: Scalar
    growth_interval: int
    State = DynamicLossScaleState
    _takes = ("found_inf",)
    _before = replace(RESHAPES, unscales=True)
    _after = Properties(keeps_bound=True, keeps_updates=True, guards=True)

    def _init(self, params: Tree) -> Tree:
        leaves = pytrees.leaves(params)
        device = numerics.device_of(leaves)
        return self.State(
            loss_scale=numerics.as_scalar(self.init_scale, numerics.record_dtype(leaves), device),
            growth_tracker=numerics.zero_count(device),
            total_overflows=numerics.zero_count(device),
            window_overflowed=torch.zeros((), dtype=torch.bool, device=device),
            inner_state=self.inner._init(params),
        )

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        updates = tree.scale(1 / numerics.widen(state.loss_scale), updates)
        finite = all_finite(updates, params, self.sharded_over, ctx.extra, state.loss_scale.device)
        keep, windows = both(ctx.keep, finite), self.inner._windows()
        if not windows:
            guarded = ctx.guarded(keep, ctx.keep_window)
            updates, inner = guarded.run(self.inner, updates, state.inner_state, params)
            return updates, self._adapted(state, ~finite, inner)

        overflows, count = ~finite, ctx.extra.get("count")
        if count is not None and all(window.synced is None for window in windows):
            overflows = overflows & (as_count(count, state.loss_scale) > 0)  # else it is discarded
        overflowed = state.window_overflowed | overflows
        guarded = ctx.guarded(keep, both(ctx.keep_window, ~overflowed))
        updates, inner, log = guarded.follow(self.inner, updates, state.inner_state, params)
        ctx.report(*log)
        closed = None
        for report in [x for x in log if x.reads_flags]:
            closed = both(closed, report.closed)
        scale, streak, total = state[:3]
        held = self.State(scale, streak, total, overflowed, ())
        scale, streak, total, remembered, _ = cond(
            True if closed is None else closed,
            lambda: self._adapted(state, _on_any_rank(overflowed, windows), ()),
            lambda: held,
        )
        return updates, self.State(scale, streak, total, remembered, inner)

    def _adapted(self, state: Any, overflowed: Tensor, inner: Tree) -> Tree:
        scale, streak = state.loss_scale, state.growth_tracker + 1
        due = streak >= self.growth_interval
        grown, shrunk = (
            (numerics.widen(scale) * factor).to(scale.dtype)
            for factor in (self.growth_factor, self.backoff_factor)
        )
        scale = torch.where(overflowed, shrunk, torch.where(due & (grown < math.inf), grown, scale))
        total = state.total_overflows
        return self.State(
            scale,
            streak.masked_fill(due | overflowed, 0),
            torch.where(overflowed, numerics.safe_increment(total), total),
            torch.zeros_like(state.window_overflowed),
            inner,
        )


def _on_any_rank(flag: Tensor, windows: list[Accumulate]) -> Tensor:
    for window in windows:
        if window.group is not None:
            flag = _norms.across(flag.to(torch.float32), "sum", window.group) > 0
    return flag


@factory
def dynamic_loss_scale(
    inner: GradientTransformation,
    *,
    sharded_over: Any = None,
    init_scale: Scalar = 2.0**16,
    growth_factor: Annotated[Scalar, checks.within(above=1)] = 2.0,
    backoff_factor: Annotated[Scalar, checks.within(above=0, below=1)] = 0.5,
    growth_interval: PositiveInt = 2000,
) -> GradientTransformation:
    """Unscale the gradients, skip a step that overflowed and adapt the scale, as `GradScaler` does.

    Multiply the loss by `tree.get(state, "loss_scale")` before the backward pass. Inside or outside
    `accumulate`, an overflow skips the whole window, and the scale changes only between windows.
    Inside costs less, since it looks at the gradients once a window. It takes `found_inf=`, as
    `apply_if_finite` does.

    Micikevicius and others, "Mixed Precision Training", 2018.

    Args:
        inner: The chain that gets the unscaled gradients.
        sharded_over: As for `global_norm`. Ranks that it or placements connect skip together.
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` good steps in a row.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: See `growth_factor`.

    >>> tx, params = fo.dynamic_loss_scale(fo.sgd(1.0), init_scale=8.0), [torch.zeros(1)]
    >>> params, state = fo.step(tx, params, [torch.tensor([torch.inf])], tx.init(params))
    >>> fo.tree.get(state, "loss_scale")
    tensor(4.)
    >>> fo.step(tx, params, [torch.tensor([4.0])], state)[0]
    [tensor([-1.])]
    """
    return DynamicLossScale(
        check_stage("inner", inner),
        sharded_over,
        checks.number("init_scale", init_scale, above=0, at_most=torch.finfo(torch.float32).max),
        growth_factor,
        backoff_factor,
        growth_interval,
    )

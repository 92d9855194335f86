"""Skipping a step whose gradients' norm is far above its recent values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.descriptions import Skips
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, Properties, describe, global_norm, skipping
from funcopt._core.protocol import Context, both, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._stages.common import new_scalars

_WARM_UP = 8  # norms, before which there is no deviation to speak of
_ROUNDING = 1e-4  # so that a norm that stands still is no spike


@describe(
    seen="counter",
    mean="shared",
    deviation="shared",
    recent_spikes="shared",
    skipped_steps=Skips("counter"),
    last_norm="record",
    inner_state="inner",
)
class SkipSpikesState(NamedTuple):
    """How many norms were seen and their statistics, the recent spikes, and all skips."""

    seen: Tensor
    mean: Tensor
    deviation: Tensor
    recent_spikes: Tensor
    skipped_steps: Tensor
    last_norm: Tensor
    inner_state: Any


@frozen
class SkipSpikes(Wrapper):
    inner: GradientTransformation
    deviations: float
    window: int
    sharded_over: Any
    State = SkipSpikesState
    _before = Properties(keeps_bound=False, read_only=True, linear=False, skips_none=True)
    _after = Properties(keeps_bound=False, keeps_updates=True, guards=True, skips_none=True)

    def _init(self, params: Tree) -> Tree:
        seen, mean, deviation, spikes, norm = new_scalars(params, 0.0, 0.0, 0.0, 0.0)
        return self.State(
            seen, mean, deviation, spikes, seen.clone(), norm, self.inner._init(params)
        )

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        norm = global_norm(updates, sharded_over=self.sharded_over, like=params, wide=True)
        norm = numerics.moved(norm.detach(), state.mean.device)
        mean, deviation = state.mean.to(norm.dtype), state.deviation.to(norm.dtype)
        bound = mean * (1 + _ROUNDING) + self.deviations * deviation
        is_spike = (state.seen >= min(self.window, _WARM_UP)) & (norm > bound)
        is_finite = norm < torch.finfo(state.mean.dtype).max
        keep = is_finite & ~is_spike
        guarded = ctx.guarded(both(ctx.keep, keep), ctx.keep_window)
        updates, inner = guarded.run(self.inner, updates, state.inner_state, params)

        # A spike counts as if it were at the bound, so it hides no later one.
        gap = torch.where(is_spike, bound, norm) - mean
        share = (1 / (state.seen.to(norm.dtype) + 1)).clamp_min(2 / (self.window + 1))
        deviation = ((1 - share) * (deviation * deviation + share * gap * gap)).sqrt()
        spikes = state.recent_spikes * (1 - 1 / self.window) + is_spike
        has_lasted = spikes > max(1.5, self.window / 8)
        history: Any = (
            numerics.safe_increment(state.seen).masked_fill(has_lasted, 0),
            (mean + share * gap).to(state.mean.dtype),
            deviation.to(state.mean.dtype),
            spikes.masked_fill(has_lasted, 0),
        )
        counts: Any = both(ctx.keep, is_finite & (norm > 0))
        history = skipping.select(counts, history, tuple(state[:4]))
        skipped = state.skipped_steps
        skipped = torch.where(keep, skipped, numerics.safe_increment(skipped))
        return updates, self.State._make([*history, skipped, norm.to(state.mean.dtype), inner])


@factory
def skip_spikes(
    inner: GradientTransformation,
    deviations: float = 6.0,
    window: int = 128,
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """Skip a step if its gradients' norm is not finite, or is far above its recent mean.

    A skipped step leaves the parameters and the inner state bit-equal, as `apply_if_finite` does,
    and is counted in `skipped_steps`. A clip inside it shares its sum. The first 8 norms are taken
    as they come, and so again once an eighth of a window has been spikes.

    Args:
        inner: The chain to guard. A window or a loss scale belongs outside.
        deviations: The standard deviations above the mean at which a spike begins.
        window: The steps that the mean and the deviation follow, as moving averages.
        sharded_over: As for `global_norm`. Ranks that it or placements connect skip together.

    >>> tx, params = fo.skip_spikes(fo.sgd(1.0)), [torch.zeros(1)]
    >>> state = tx.init(params)
    >>> for size in [1.0] * 10 + [50.0]:
    ...     params, state = fo.step(tx, params, [torch.tensor([size])], state)
    >>> params, state.skipped_steps
    ([tensor([-10.])], tensor(1, dtype=torch.int32))
    """
    deviations = checks.number("deviations", deviations, above=0, allow_inf=True)
    window = checks.integer("window", window, at_least=2)
    return SkipSpikes(check_stage("inner", inner), deviations, window, sharded_over)

"""Skipping a step whose gradients are not finite, without reading a flag on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, describe
from funcopt._core.protocol import Context, both, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.skipping import all_finite
from funcopt._core.wrapper import Wrapper


@describe(
    notfinite_count="counter", last_finite="shared", total_notfinite="counter", inner_state="inner"
)
class ApplyIfFiniteState(NamedTuple):
    """Bad steps in a row, whether the last was finite, bad steps in all, and the inner state."""

    notfinite_count: Tensor
    last_finite: Tensor
    total_notfinite: Tensor
    inner_state: Any


@frozen
class ApplyIfFinite(Wrapper):
    inner: GradientTransformation
    patience: int | None
    sharded_over: Any
    State = ApplyIfFiniteState
    _takes = ("found_inf",)
    _minds_none = False

    def _init(self, params: Tree) -> Tree:
        device = numerics.device_of(pytrees.leaves(params))
        finite = torch.ones((), dtype=torch.bool, device=device)
        in_a_row, total = numerics.zero_count(device), numerics.zero_count(device)
        return self.State(in_a_row, finite, total, self.inner._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        finite = all_finite(updates, params, self.sharded_over, ctx.extra, state.last_finite.device)
        in_a_row = numerics.safe_increment(state.notfinite_count).masked_fill(finite, 0)
        total = state.total_notfinite
        total = torch.where(finite, total, numerics.safe_increment(total))
        keep = finite if self.patience is None else finite | (in_a_row > self.patience)
        guarded = Context(ctx.extra, both(ctx.keep, keep), ctx.keep_window)
        updates, inner = guarded.run(self.inner, updates, state.inner_state, params)
        return updates, self.State(in_a_row, finite, total, inner)


@factory
def apply_if_finite(
    inner: GradientTransformation,
    max_consecutive_errors: int | None = None,
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """Skip a step if any element of its gradients is NaN or infinite.

    A skipped step leaves the parameters and the inner state bit-equal, and is counted in
    `total_notfinite`. Inside `accumulate` it skips the whole window; outside, it drops the one
    micro-batch and its count. The extra `found_inf=`, a tensor, does the same when it is not zero.

    Args:
        inner: The chain to guard.
        max_consecutive_errors: After this many skips in a row, give up and apply the bad step.
            None never gives up.
        sharded_over: As for `global_norm`. Ranks that it or placements connect skip together.

    >>> tx, params = fo.apply_if_finite(fo.adamw(0.1)), [torch.ones(1)]
    >>> params, state = fo.step(tx, params, [torch.tensor([torch.nan])], tx.init(params))
    >>> params, state.total_notfinite
    ([tensor([1.])], tensor(1, dtype=torch.int32))
    """
    patience = max_consecutive_errors
    if patience is not None:
        patience = checks.integer("max_consecutive_errors", patience, at_least=0)
    return ApplyIfFinite(check_stage("inner", inner), patience, sharded_over)

"""Skipping a step whose gradients are not finite, without reading a flag on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _norms, _numerics, _trees
from funcopt._core import Context, GradientTransformation, both, check_stage, factory, frozen
from funcopt._descriptions import describe
from funcopt._trees import Tree
from funcopt._wrapper import Wrapper


@describe(
    notfinite_count="counter", last_finite="shared", total_notfinite="counter", inner_state="inner"
)
class ApplyIfFiniteState(NamedTuple):
    """Bad steps in a row, whether the last was finite, bad steps in all, and the inner state."""

    notfinite_count: Tensor
    last_finite: Tensor
    total_notfinite: Tensor
    inner_state: Any


def found_inf_of(ctx: Context) -> Tensor | None:
    found_inf = ctx.extra.get("found_inf")
    if found_inf is not None and not (isinstance(found_inf, Tensor) and found_inf.numel() == 1):
        raise TypeError("`found_inf` must be a tensor of one element, non-zero to skip the step.")
    return found_inf


def all_finite(
    updates: Tree, params: Tree, sharded_over: Any, ctx: Context, device: torch.device
) -> Tensor:
    """Whether every gradient is finite and no `found_inf=` says otherwise, on every rank."""
    spread = _norms.Spread(updates, sharded_over, params)
    veto = found_inf_of(ctx)
    if veto is not None and veto.device != device:
        veto = _numerics.moved(veto != 0, device)
    return _numerics.moved(spread.all_finite(_trees.leaves(updates), veto), device)


@frozen
class ApplyIfFinite(Wrapper):
    inner: GradientTransformation
    patience: int | None
    sharded_over: Any
    State = ApplyIfFiniteState
    _takes = ("found_inf",)
    _minds_none = False

    def _init(self, params: Tree) -> Tree:
        device = _numerics.device_of(_trees.leaves(params))
        finite = torch.ones((), dtype=torch.bool, device=device)
        in_a_row, total = _numerics.zero_count(device), _numerics.zero_count(device)
        return self.State(in_a_row, finite, total, self.inner._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        finite = all_finite(updates, params, self.sharded_over, ctx, state.last_finite.device)
        in_a_row = _numerics.safe_increment(state.notfinite_count).masked_fill(finite, 0)
        total = state.total_notfinite
        total = torch.where(finite, total, _numerics.safe_increment(total))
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
        patience = _checks.integer("max_consecutive_errors", patience, at_least=0)
    return ApplyIfFinite(check_stage("inner", inner), patience, sharded_over)

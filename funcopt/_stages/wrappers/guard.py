"""Skipping a step whose gradients are not finite, without reading a flag on the host."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.descriptions import Skips, fields_of
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, Properties, describe, skipping
from funcopt._core.protocol import Context, both, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.reports import Report
from funcopt._core.wrapper import Wrapper
from funcopt._stages.common import each


@describe(
    notfinite_count="counter",
    last_finite="shared",
    total_notfinite=Skips("counter"),
    inner_state="inner",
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
    _after = Properties(
        keeps_bound=True, keeps_updates=True, guards=True, skips_none=True, per_leaf=True
    )
    _checks_results: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._check_order(None)
        if self.inner._extras():  # what `inner` finds out for itself shows only in its results
            object.__setattr__(self, "_checks_results", bool(self.inner._known.reads))

    @property
    def _before(self) -> Properties:  # type: ignore[override]
        """A loss scale hears of an overflow through a guard, but not through a window in one."""
        hides = any([p.accumulates for p in self.inner._stated()])
        return Properties(keeps_bound=True, read_only=True, linear=not hides, skips_none=True)

    def _init(self, params: Tree) -> Tree:
        device = numerics.device_of(pytrees.leaves(params))
        finite = torch.ones((), dtype=torch.bool, device=device)
        in_a_row, total = numerics.zero_count(device), numerics.zero_count(device)
        return self.State(in_a_row, finite, total, self.inner._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        def is_finite(tree: Tree) -> Tensor:
            device = state.last_finite.device
            return skipping.all_finite(tree, params, self.sharded_over, ctx.extra, device)

        finite, old = is_finite(updates), state.inner_state
        in_a_row = numerics.safe_increment(state.notfinite_count)

        def unless_patient(finite: Tensor) -> Tensor:
            return finite if self.patience is None else finite | (in_a_row > self.patience)

        guarded = ctx.guarded(both(ctx.keep, unless_patient(finite)), ctx.keep_window)
        updates, inner = guarded.run(self.inner, updates, old, params)
        if self._checks_results:
            sound = is_finite(_with_slots(updates, inner))
            finite, keep = finite & sound, unless_patient(sound)
            updates, inner = skipping.mask_updates(keep, updates), skipping.rewind(keep, inner, old)
            ctx.report(Report(None, keep))
        total = state.total_notfinite
        total = torch.where(finite, total, numerics.safe_increment(total))
        return updates, self.State(in_a_row.masked_fill(finite, 0), finite, total, inner)


def _with_slots(updates: Tree, state: Tree) -> Tree:
    """The updates, but NaN wherever a slot of their shape is not finite."""
    (probes, spec), paths = pytrees.flatten(updates), pytrees.key_paths(updates)
    nodes = pytrees.named_tuples(state)
    for slot in [getattr(node, name) for node in nodes for name in fields_of(type(node), "slot")]:
        by_path = dict(pytrees.walk(slot))
        alike = [by_path[k] if _is_like(by_path.get(k), u) else None for k, u in zip(paths, probes)]
        probes = pytrees.overlay(each(lambda x, u: u + 0 * x, alike, probes), probes)
    return pytrees.unflatten(spec, probes)


def _is_like(slot: Any, update: Any) -> bool:
    return numerics.is_inexact(slot) and update is not None and slot.shape == update.shape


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
    So does a result that is not finite, if `inner` reads the loss or takes gradients of its own.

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

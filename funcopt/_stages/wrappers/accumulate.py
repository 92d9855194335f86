"""Accumulating micro-batches into the gradient of one big batch."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, compat, numerics, pytrees
from funcopt._base.descriptions import Summed, Tally
from funcopt._base.pytrees import Spec, Tree
from funcopt._core import Field, GradientTransformation, cond, describe
from funcopt._core.protocol import Context, both, check_stage
from funcopt._core.recipes import changed, factory, frozen
from funcopt._core.skipping import found_inf_of
from funcopt._core.wrapper import Wrapper, rebuilt
from funcopt._distributed import flat_shards as _flat_shards
from funcopt._distributed import groups as _groups
from funcopt._distributed import overlaps as _overlaps
from funcopt._stages.common import each, no_updates
from funcopt._stages.wrappers import window as _window
from funcopt.tree import _leafwise, _norms, _validate

_SPOILED = -(2**20)  # stays negative when later micro-steps, or other ranks' counts, are added


@describe(
    mini_step=Field("counter", position=True),
    gradient_step="counter",
    inner_opt_state="inner",
    acc_grads=Summed("slot"),
    window_count=Tally("shared"),
    window_kept=Tally("counter"),
    seen=Tally("shared"),
    ranks="shared",
)
class AccumulateState(NamedTuple):
    """The open window, and the inner stage's state.

    Attributes:
        mini_step: Micro-steps in the open window. On the CPU.
        gradient_step: Windows closed. On the CPU.
        inner_opt_state: The inner stage's state.
        acc_grads: The weighted sum of the window's gradients. It is this rank's own with
            `synced=None`, and otherwise already the sum over all ranks.
        window_count: The sum of this rank's counts.
        window_kept: This rank's micro-steps that had gradients and that no guard dropped.
            Negative once one of them has passed `found_inf` for a guard inside the window.
        seen: For each tensor of `acc_grads`, whether this rank gave it a dense gradient. On the
            CPU.
        ranks: This rank's index in `group`, the group's size, and 1 if `acc_grads` is this rank's
            own. Checkpoints need it to add up the ranks' parts. On the CPU.
    """

    mini_step: Tensor
    gradient_step: Tensor
    inner_opt_state: Any
    acc_grads: Any
    window_count: Tensor
    window_kept: Tensor
    seen: Tensor
    ranks: Tensor


def as_count(count: Any, like: Tensor) -> Tensor:
    """The extra `count=` as a 0-d tensor like `like`. Only a number is range-checked."""
    dtype, device = like.dtype, like.device
    if isinstance(count, Tensor):
        if count.ndim or count.is_complex():
            raise ValueError(
                f"`count` is a {count.dtype} tensor of shape {tuple(count.shape)}. Pass the "
                "micro-batch's total as a number or a 0-d tensor, such as mask.sum()."
            )
        return numerics.moved(count, device, dtype)
    return _leafwise.callback(
        "",
        lambda n: numerics.as_scalar(checks.integer("count", n, at_least=0), dtype, device),
        count,
    )


def _mark_seen(seen: Tensor, grads: list[Any], sums: list[Any]) -> Tensor:
    given = [grad is not None for grad in _window.with_sums(grads, sums)]
    if all(given):
        return torch.ones_like(seen)
    return seen | numerics.constants(given, torch.bool, seen.device)


@frozen
class Accumulate(Wrapper):
    inner: GradientTransformation
    every: int
    loss: str
    target: str
    group: Any
    synced: str | None
    group_left_out: bool
    State = AccumulateState
    elementwise = True
    _takes = ("count", "flush")
    _before, _after = _window.ADDS_UP, _window.RELEASES

    def _windows(self) -> list[Any]:
        return [self]

    def _init(self, params: Tree) -> Tree:
        leaves = pytrees.leaves(params)
        device = numerics.device_of(leaves)
        if self.inner.properties.needs_sum and not self.inner.properties.differs_by_rank:
            self._need_group("would leave one noise on each rank's own sum, which gives it away")
        if self.group is not None and self.synced is None:
            _refuse_spread_over(self.group, params)
        if self.group is not None:
            _overlaps.check_data_parallel(self.group, params, sums_shards=self.synced is None)
        sums = _window.zero_sums(params)
        place = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        return self.State(
            mini_step=numerics.zero_count("cpu"),
            gradient_step=numerics.zero_count("cpu"),
            inner_opt_state=self.inner._init(params),
            acc_grads=sums,
            window_count=torch.zeros((), dtype=numerics.record_dtype(leaves), device=device),
            window_kept=numerics.zero_count(device),
            seen=torch.zeros(len(pytrees.leaves(sums)), dtype=torch.bool, device="cpu"),
            ranks=torch.tensor([*place, int(self.synced is None)], dtype=torch.int32, device="cpu"),
        )

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = pytrees.flatten(updates)
        count = self._count(ctx.extra.get("count"), state.window_count)
        flush, adds = ctx.extra.get("flush"), self._adds(count, ctx)
        closes = flushed(state.mini_step >= self.every - 1, flush)
        sums = _validate.slots(state, "acc_grads", grads, spec)
        sums = _window.add_to_sums(sums, grads, self._weight(count), adds)
        counted: Any = 1 if count is None else count
        kept: Any = int(any(grad is not None for grad in grads))
        if count is None and not kept and flush is not None:  # a bare flush is no micro-batch
            counted = ~flush if isinstance(flush, Tensor) else int(not flush)
        if ctx.keep is not None:
            counted, kept = ctx.keep * counted, ctx.keep * kept
        kept = (state.window_kept + kept).to(torch.int32)
        if self._guards_inside() and (found_inf := found_inf_of(ctx.extra)) is not None:
            found = numerics.moved(found_inf.reshape(()) != 0, kept.device)
            kept = torch.where(found if adds is None else found & adds, _SPOILED, kept)
        filled = AccumulateState(
            state.mini_step + 1,
            state.gradient_step,
            state.inner_opt_state,
            pytrees.unflatten(spec, sums),
            state.window_count + counted,
            kept,
            _mark_seen(state.seen, grads, sums),
            state.ranks,
        )
        updates, new, outcome = cond(
            closes,
            lambda: self._close(closes, grads, sums, spec, filled, params, ctx),
            lambda: (pytrees.unflatten(spec, no_updates(grads)), filled, (None, None)),
        )
        _window.report(ctx, self, closes, outcome)
        return updates, new

    def _need_group(self, why: str) -> None:
        if self.group_left_out and _groups.job_size() > 1:
            _groups.given_group(
                "group",
                _groups.LEFT_OUT,
                f"{self!r} {why}. It must add up the ranks' parts, with synced='mean' and "
                "loss='sum' under DDP or FSDP2.",
            )

    def _guards_inside(self) -> bool:
        return "found_inf" in self.inner._extras()

    def _count(self, count: Any, like: Tensor) -> Tensor | None:
        if count is None:
            return None
        if "mean" in (self.loss, self.target) or self.inner._windows():
            self._need_group("would weigh its micro-steps by this rank's `count` alone")
        if self.loss == "mean" and self.synced is not None:
            raise ValueError(
                "`count` cannot reweight mean losses whose gradients are already synced: they were "
                "mixed across ranks with equal weights. Sum the loss over its tokens instead, and "
                "use accumulate(..., loss='sum', target='mean')."
            )
        return as_count(count, like)

    def _weight(self, count: Tensor | None) -> Any:
        if self.synced == "mean":
            return float(self.group.size())
        return count if self.loss == "mean" else None

    def _may_be_synced(self) -> bool:
        return self.synced is not None or (self.group_left_out and _groups.job_size() > 1)

    def _adds(self, count: Tensor | None, ctx: Context) -> Tensor | None:
        if count is None or self._may_be_synced():  # synced gradients hold other ranks' work
            return ctx.keep
        return both(ctx.keep, count > 0)

    def _close(
        self,
        closes: Tensor,
        grads: list[Any],
        sums: list[Any],
        spec: Spec,
        state: Any,
        params: Tree,
        ctx: Context,
    ) -> tuple[Tree, Tree, Any]:
        totals, absent = _window.tensors_of(sums), _window.absent_leaves(grads, sums)
        count, kept, seen, keep = state.window_count, state.window_kept, state.seen, ctx.keep_window
        kept, spoiled = kept != 0, kept < 0
        if self.group is not None:
            vetoed = torch.zeros_like(kept) if keep is None else ~keep
            count, flags = self._tally(count, kept, spoiled, vetoed, seen)
            kept, spoiled, seen = flags[0], flags[1], flags[3:]
            keep = None if keep is None else ~flags[2]
            if self.synced is None:
                totals = self._sum_over_ranks(totals, closes)
        may_be_empty = all(grad is None for grad in grads) and not self.inner.properties.fills_none
        if ctx.keep is not None or may_be_empty:
            keep = both(keep, kept)
        if self.target == "mean":
            keep = both(keep, count > 0)
            share = 1 / numerics.widen(count).masked_fill(count == 0, 1)
            totals = each(lambda x: x * numerics.scalar_for(share, x), totals)
        extra = {name: value for name, value in ctx.extra.items() if name not in self._takes}
        if self.inner._windows():  # to which this whole window is one micro-step
            extra = {**ctx.extra, "count": count}
        if self._guards_inside():
            extra["found_inf"] = spoiled
        inner_ctx, old = ctx.within_window(extra, keep), state.inner_opt_state
        updates, new, outcome = _window.step_on_window(
            self.inner, totals, spec, absent, seen, old, params, inner_ctx
        )
        emptied = AccumulateState(
            torch.zeros_like(state.mini_step),
            numerics.safe_increment(state.gradient_step),
            new,
            pytrees.unflatten(spec, _window.emptied(sums)),
            torch.zeros_like(state.window_count),
            torch.zeros_like(state.window_kept),
            torch.zeros_like(state.seen),
            state.ranks,
        )
        return updates, emptied, outcome

    def _tally(self, count: Tensor, *flags: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the ranks' counts, and the flags that any rank has set, in one collective."""
        parts = [numerics.moved(x, count.device, count.dtype).reshape(-1) for x in (count, *flags)]
        tally = _norms.across(torch.cat(parts), "sum", self.group)
        return tally[0], tally[1:] > 0

    def _sum_over_ranks(self, totals: list[Any], closes: Tensor) -> list[Any]:
        def across(xs: Any) -> list[Tensor]:
            return _groups.sum_in_buckets(xs, self.group)

        present = [i for i, x in enumerate(totals) if x is not None]
        own = [totals[i] for i in present]
        if compat.is_compiling():
            summed = _groups.only_if(closes, across, own)
        else:
            summed = _leafwise.callback("", across, own)
        by_index = dict(zip(present, summed))
        return [by_index.get(i) for i in range(len(totals))]


def _refuse_spread_over(group: Any, params: Tree) -> None:
    leaves, spec = pytrees.flatten(params)
    if shards := _flat_shards.among(leaves):
        where = pytrees.leaf_name("params", spec, shards[0])
        raise _flat_shards.refusal(where, "a sum over `group`", "Pass accumulate synced='mean'")
    try:
        _groups.declared_groups(group, params)
    except ValueError:
        raise ValueError(
            "The parameters are DTensors on ranks of `group`, so their gradients have already been "
            "joined across it, and synced=None would add them again. Under FSDP2 pass "
            "synced='mean'; under tensor parallelism pass the data-parallel group alone."
        ) from None


def _within_a_window(stage: Any) -> Any:
    """The outer window answers for the ranks, and passes on a count that all of them share."""
    return changed(stage, group_left_out=False) if isinstance(stage, Accumulate) else stage


def flushed(full: Tensor, flush: Any) -> Tensor:
    if flush is None:
        return full
    if not isinstance(flush, Tensor):
        return torch.ones_like(full) if checks.flag("flush", flush) else full
    if flush.device.type != "cpu" or flush.dtype != torch.bool or flush.ndim:
        raise ValueError(
            f"`flush` is a {flush.dtype} tensor of shape {tuple(flush.shape)} on {flush.device}. "
            "Pass a bool, or a 0-d bool tensor on the CPU, where branching on it is no sync."
        )
    return full | flush


@factory
def accumulate(
    inner: GradientTransformation,
    every: int,
    *,
    loss: str = "mean",
    target: str | None = None,
    group: Any = _groups.LEFT_OUT,
    synced: Annotated[str | None, checks.one_of(None, "mean", "sum")] = None,
) -> GradientTransformation:
    """Step `inner` once in `every` micro-steps, on the gradient that one big batch would give.

    Each micro-step may pass the extras `count=` (its tokens or examples, a number or a 0-d tensor;
    1 by default) and `flush=True`, which closes a short window. A flush with no gradients and no
    `count` only closes it.

    | `loss` | `target` | `inner` receives |
    |---|---|---|
    | `"sum"` | `"sum"` | Σ g |
    | `"sum"` | `"mean"` | Σ g / Σ count |
    | `"mean"` | `"mean"` | Σ count·g / Σ count |
    | `"mean"` | `"sum"` | Σ count·g |

    Args:
        inner: The chain to step. Its clip, schedules, counts and decay move once a window.
        every: The micro-steps in a window.
        loss: Whether each micro-loss is a `"sum"` or a `"mean"` over its `count` items.
        target: The same for the big batch's loss. By default, as `loss`.
        group: The data-parallel ranks, over which the sums also run, or None for this rank alone.
            In a job of several ranks, a `count` that weighs or a privacy noise needs one of these.
        synced: What has already happened to the gradients across `group`: None for nothing,
            `"mean"` if averaged, as by DDP and FSDP2, or `"sum"`.

    >>> tx, params = fo.accumulate(fo.sgd(1.0), every=2), [torch.zeros(1)]
    >>> params, state = fo.step(tx, params, [torch.tensor([4.0])], tx.init(params), count=1)
    >>> fo.step(tx, params, [torch.tensor([0.0])], state, count=3)[0]
    [tensor([-1.])]
    """
    loss, left_out = checks.choice("loss", loss, ("mean", "sum")), group is _groups.LEFT_OUT
    group = None if left_out else checks.process_group("group", group)
    if synced is not None and group is None:
        raise ValueError(
            f"synced={synced!r} needs `group`, to add up the ranks' counts. Pass the data-parallel "
            "group, such as torch.distributed.group.WORLD."
        )
    inner, every = check_stage("inner", inner), checks.integer("every", every, at_least=1)
    target = checks.choice("target", target, (None, "mean", "sum")) or loss
    if (loss, target) != ("sum", "sum"):
        _window.refuse_averaging(inner, "loss='sum' and no `target`")
    if group is not None and inner.properties.differs_by_rank:
        raise ValueError(
            "privacy.add_noise would draw other noise on each rank of accumulate's `group`, and "
            "the replicas would drift apart. Pass add_noise the same `group`."
        )
    inner = rebuilt(inner, _within_a_window) if inner._windows() else inner
    return Accumulate(inner, every, loss, target, group, synced, left_out)

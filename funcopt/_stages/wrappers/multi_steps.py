"""optax's two ways of accumulating, which weigh all micro-steps alike."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import PositiveInt, Scalar
from funcopt._base.pytrees import Params, Spec, Tree, Updates
from funcopt._core import (
    EmptyState,
    Field,
    GradientTransformation,
    Rule,
    Stage,
    cond,
    describe,
    identity,
    skipping,
)
from funcopt._core.dispatch import eager
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.reports import Report
from funcopt._core.wrapper import Wrapper
from funcopt._distributed.groups import job_size
from funcopt._stages.common import as_gradients, each, no_updates
from funcopt._stages.wrappers import window as _window
from funcopt.schedules._base import is_user_code, value_at
from funcopt.tree import _leafwise, _validate


@describe(
    mini_step=Field("counter", position=True),
    gradient_step="counter",
    inner_opt_state="inner",
    skip_state="record",
)
class MultiStepsState(NamedTuple):
    """The position in the window, the windows closed, the inner state and the open window.

    `skip_state` is what `should_skip_update_fn` last reported.
    """

    mini_step: Tensor
    gradient_step: Tensor
    inner_opt_state: Any
    acc_grads: Any
    skip_state: Any = ()


class _Flags(NamedTuple):
    nonzero: Any


class _AnyNonzero(Rule):
    State = _Flags

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        return numerics.as_scalar(False, torch.bool, param.device)

    def update_leaf(self, grad: Tensor, param: None, shared: None, nonzero: Tensor) -> Any:
        return grad, (grad != 0).any()


def _nonzero(sums: list[Any], absent: list[bool]) -> Tensor | None:
    """optax's states do not record which leaves had gradients, so their sums must show it."""
    if not any(absent):
        return None
    asked = _window.with_sums(
        [x if is_absent else None for x, is_absent in zip(sums, absent)], sums
    )
    no = numerics.as_scalar(False, torch.bool, numerics.device_of(asked))
    _, (flags,) = _AnyNonzero().update(asked, _Flags([no] * len(asked)))
    return torch.stack([numerics.moved(flag, no.device) for flag in flags])


def _in_precision(totals: list[Any], grads: list[Any], params: Tree) -> list[Any]:
    """Sums of any dtype, in the one that the chain works in."""
    likes = pytrees.overlay(grads, totals if params is None else pytrees.leaves(params))
    return each(lambda x, like: numerics.cast(x, numerics.working_dtype(like.dtype)), totals, likes)


class MultiSteps(Wrapper):
    """Step `opt` once in k micro-steps, on the mean or the sum of their gradients.

    This is optax's wrapper. Prefer `accumulate`, which weighs micro-batches by their counts and
    knows about ranks. Here a skipped micro-step does not advance the window, so the position
    lives on the parameters' device; on an accelerator, `opt` runs at every micro-step and its
    result is dropped until the window closes. A None gradient counts as zero, and a leaf that ends
    a window on None with a sum of zero takes no step.

    Args:
        opt: The chain to step.
        every_k_schedule: k, or a function of the windows closed so far that returns it.
        use_grad_mean: False passes on the sum.
        should_skip_update_fn: `(updates, gradient_step, params) -> (skip, report)`, such as
            `skip_not_finite`. `skip` is a 0-d boolean tensor, and `report` a tree of tensors.
        accumulator_dtype: By default the leaf's, but at least float32.

    >>> tx, params = fo.MultiSteps(fo.sgd(1.0), 2), [torch.zeros(1)]
    >>> params, state = fo.step(tx, params, [torch.tensor([4.0])], tx.init(params))
    >>> params, state = fo.step(tx, params, [torch.tensor([2.0])], state)
    >>> params, tx.has_updated(state)
    ([tensor([-3.])], tensor(True))
    """

    State = MultiStepsState
    _after = _window.RELEASES

    def __init__(
        self,
        opt: GradientTransformation,
        every_k_schedule: int | Callable[[Tensor], Any],
        use_grad_mean: bool = True,
        should_skip_update_fn: Callable[..., tuple[Tensor, Tree]] | None = None,
        accumulator_dtype: torch.dtype | None = None,
    ) -> None:
        every, skip = every_k_schedule, should_skip_update_fn
        self.inner = check_stage("opt", opt)
        self._every = (
            every if callable(every) else checks.integer("every_k_schedule", every, at_least=1)
        )
        self._averages = checks.flag("use_grad_mean", use_grad_mean)
        self._skip = None if skip is None else checks.function("should_skip_update_fn", skip)
        self._dtype = checks.dtype("accumulator_dtype", accumulator_dtype)
        if self._averages:
            _window.refuse_averaging(self.inner, "use_grad_mean=False")
        options = [
            ("use_grad_mean", self._averages, True),
            ("should_skip_update_fn", skip, None),
            ("accumulator_dtype", self._dtype, None),
        ]
        given = {name: value for name, value, default in options if value is not default}
        self._call = (type(self), (opt, every), given)
        # Skipping a whole micro-batch for one example's sake moves the sum by any amount.
        self._before = replace(
            _window.ADDS_UP if skip is None or skip is skip_not_finite else _window.HOLDS_BACK,
            linear=skip is None,
            guards=skip is not None,
            calls_user_code=skip is not None or is_user_code(every),
        )
        self._check_order(None)

    @property
    def inner_opt(self) -> GradientTransformation:
        """The wrapped chain."""
        return self.inner

    def has_updated(self, state: MultiStepsState) -> Tensor:
        """Whether the state stands at the start of a window other than the first."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> GradientTransformation:
        """This same object, which is a stage already."""
        return self

    def _init(self, params: Tree) -> Tree:
        inner = self.inner.properties
        if inner.needs_sum and not inner.differs_by_rank and job_size() > 1:
            raise ValueError(
                f"{self!r} knows nothing of ranks, so it would leave one noise on each rank's own "
                "sum, which gives it away. Use accumulate(..., loss='sum', group=...)."
            )
        device = numerics.device_of(pytrees.leaves(params))
        position, closed = numerics.zero_count(device), numerics.zero_count(device)
        report = ()
        if self._skip is not None:
            with eager():  # one call is not worth a kernel
                report = self._ask(no_updates(as_gradients(params)), closed, params)[1]
        sums = _window.zero_sums(params, self._dtype)
        return self.State(position, closed, self.inner._init(params), sums, report)

    @property
    def _as_written(self) -> tuple[str, ...]:
        is_ours = getattr(self._skip, "func", self._skip) in (skip_not_finite, skip_large_updates)
        return ("_every",) if is_ours else ("_every", "_skip")

    def _ask(self, updates: Tree, closed: Tensor, params: Tree) -> tuple[Tensor, Tree]:
        assert self._skip is not None
        if "_skip" not in self._as_written:
            return self._skip(updates, closed, params)
        reason = "a `should_skip_update_fn` of the user's runs as written"
        skip, report = _leafwise.callback(reason, self._skip, updates, closed, params)
        if not (isinstance(skip, Tensor) and skip.dtype == torch.bool and skip.ndim == 0):
            raise TypeError(
                f"`should_skip_update_fn` gave {skip!r} as its verdict. Return a 0-d bool tensor."
            )
        return skip, report

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        if self._skip is None:
            return self._advance(updates, state, params, ctx)
        skip, report = self._ask(updates, state.gradient_step, params)
        updates, new = self._advance(updates, state, params, ctx)
        keep = ~numerics.moved(skip, state.mini_step.device)
        position, closed, inner, sums, _ = skipping.rewind(keep, new, state)
        new = self.State(position, closed, inner, sums, report)
        ctx.report(Report(None, keep))
        return skipping.mask_updates(keep, updates), new

    def _advance(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = pytrees.flatten(updates)
        sums = _validate.slots(state, "acc_grads", grads, spec)
        position = state.mini_step + 1

        def add(total: Tensor, grad: Any) -> Tensor:
            total = numerics.promote(total)
            if not self._averages:
                return total if grad is None else total + grad
            gap = -total if grad is None else grad - total
            return total + gap / numerics.scalar_for(position, total)

        totals = each(add, _window.tensors_of(sums), grads)

        def hold() -> tuple[Tree, Tree, Any]:
            kept = each(lambda x, old: numerics.cast(x, old.dtype), totals, sums)
            new = self.State(
                position,
                state.gradient_step,
                state.inner_opt_state,
                pytrees.unflatten(spec, pytrees.overlay(kept, sums)),
                state.skip_state,
            )
            return pytrees.unflatten(spec, no_updates(grads)), new, (None, None)

        def close() -> tuple[Tree, Tree, Any]:
            absent = _window.absent_leaves(grads, sums)
            seen, old = _nonzero(totals, absent), state.inner_opt_state
            window = totals if self._dtype is None else _in_precision(totals, grads, params)
            inside = ctx.within_window(ctx.extra, ctx.keep, ctx.keep_window)
            updates, new, outcome = _window.step_on_window(
                self.inner, window, spec, absent, seen, old, params, inside
            )
            new = self.State(
                torch.zeros_like(position),
                numerics.safe_increment(state.gradient_step),
                new,
                pytrees.unflatten(spec, _window.emptied(sums)),
                state.skip_state,
            )
            return updates, new, outcome

        closes = position >= value_at(self._every, state.gradient_step)
        updates, new, outcome = cond(closes, close, hold)
        _window.report(ctx, self, closes, outcome)
        return updates, new


def skip_not_finite(updates: Tree, gradient_step: Any, params: Tree) -> tuple[Tensor, Tree]:
    """For `MultiSteps`: skip a micro-step that has a NaN or an infinity, and count them.

    >>> fo.skip_not_finite([torch.tensor([1.0, torch.nan])], 0, None)[1]
    {'should_skip': tensor(True), 'num_not_finite': tensor(1, dtype=torch.int32)}
    """
    found = tree.sum(each(lambda x: ~x.isfinite(), updates), like=params, wide=True)
    count = found.clamp_max(2**31 - 128).to(torch.int32)  # the bound is exact in float32 too
    return found > 0, {"should_skip": found > 0, "num_not_finite": count}


def skip_large_updates(
    updates: Tree, gradient_step: Any, params: Tree, max_squared_norm: Scalar
) -> tuple[Tensor, Tree]:
    """For `MultiSteps`: skip a micro-step unless its squared global norm is below the bound.

    Bind the bound with `functools.partial`.

    >>> fo.skip_large_updates([torch.tensor([3.0, 4.0])], 0, None, max_squared_norm=20.0)[1]
    {'should_skip': tensor(True), 'norm_squared': tensor(25.)}
    """
    bound = checks.number("max_squared_norm", max_squared_norm, at_least=0, allow_inf=True)
    total = tree.norm(updates, squared=True, like=params, wide=True).detach()
    skip = ~(total < bound)
    return skip, {
        "should_skip": skip,
        "norm_squared": total.to(numerics.record_dtype(pytrees.leaves(updates))),
    }


@describe(count=Field("counter", position=True))
class ApplyEvery(NamedTuple):
    """The position in the window, and the sum of its updates so far."""

    count: Tensor  # type: ignore[assignment]
    grad_acc: Any


def _has_closed(before: ApplyEvery, after: ApplyEvery) -> Tensor:
    return after.count == 0


@frozen
class EveryKth(Stage):
    k: int
    State = ApplyEvery
    properties = replace(_window.HOLDS_BACK, stepped=_has_closed)

    def init(self, params: Params) -> Any:
        count = numerics.zero_count(numerics.device_of(pytrees.leaves(params)))
        return self.State(count, _window.zero_sums(params))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        grads, spec = pytrees.flatten(updates)
        sums = _validate.slots(state, "grad_acc", grads, spec)
        # As in optax, a window's sum stays in the state until the next window opens.
        opens = state.count == 0
        kept = each(
            lambda x: torch.where(numerics.scalar_for(opens, x), 0, x), _window.tensors_of(sums)
        )
        sums = pytrees.overlay(kept, sums)
        sums = _window.add_to_sums(sums, grads, None, None)
        closes = state.count >= self.k - 1
        new = self.State((state.count + 1).masked_fill(closes, 0), pytrees.unflatten(spec, sums))
        return cond(
            closes,
            lambda: (self._emit(grads, sums, spec), new),
            lambda: (pytrees.unflatten(spec, no_updates(grads)), new),
        )

    def _emit(self, grads: list[Any], sums: list[Any], spec: Spec) -> Tree:
        totals = each(torch.clone, _window.tensors_of(sums))
        absent = _window.absent_leaves(grads, sums)
        seen, passed = _nonzero(totals, absent), identity()
        return _window.step_on_window(
            passed, totals, spec, absent, seen, EmptyState(), None, Context({})
        )[0]


@factory
def apply_every(k: PositiveInt = 1) -> GradientTransformation:
    """Add up the updates and release their sum at every k-th step.

    The other stages of the chain still run at every step, so this is no larger batch. For that,
    use `accumulate`.

    >>> tx, grads = fo.apply_every(2), [torch.ones(1)]
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> tx.update(grads, state)[0]
    [tensor([2.])]
    """
    return EveryKth(k)

"""Running a stage only at some steps."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.pytrees import Tree
from funcopt._core import (
    GradientTransformation,
    Properties,
    cond,
    describe,
    replicas,
    reports,
    skipping,
)
from funcopt._core.protocol import ANY_EXTRA, Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._distributed import layout as _layout
from funcopt._distributed.groups import LEFT_OUT, checked_group
from funcopt._stages.common import no_updates
from funcopt._stages.wrappers.functions import keywords_after, only
from funcopt.tree import _leafwise


@describe(inner_state="inner", step="counter")
class ConditionallyTransformState(NamedTuple):
    """The inner stage's state, and the steps so far, on the CPU."""

    inner_state: Any
    step: Tensor


@describe(inner_state="inner", step="counter")
class ConditionallyMaskState(NamedTuple):
    """The steps so far, on the CPU, and the inner stage's state."""

    step: Tensor
    inner_state: Any


@frozen
class ConditionallyTransform(Wrapper):
    inner: GradientTransformation
    condition: Callable[..., Any]
    keywords: tuple[str, ...]
    group: Any
    State: ClassVar[Any] = ConditionallyTransformState
    _as_written = ("condition",)

    @property
    def _before(self) -> Properties:  # type: ignore[override]
        """A condition that reads extras, such as the loss, may depend on the data."""
        return Properties(
            keeps_bound=None if self.keywords else True,
            read_only=True,
            reads=("loss",) if self.keywords and ANY_EXTRA not in self.keywords else None,
            calls_user_code=True,
        )

    def _own_extras(self) -> tuple[str, ...]:
        return self.keywords

    def _init(self, params: Tree) -> Tree:
        return self.State(inner_state=self.inner._init(params), step=numerics.zero_count("cpu"))

    def _flag(self, step: Tensor, extra: dict[str, Any]) -> Tensor:
        flag = self.condition(step, **extra)
        if not isinstance(flag, Tensor):
            return torch.tensor(checks.flag("should_transform_fn's result", flag), device="cpu")
        if flag.dtype != torch.bool or flag.ndim:
            raise TypeError(
                f"`should_transform_fn` returned a {flag.dtype} tensor of shape "
                f"{tuple(flag.shape)}. It must return a bool, or a 0-d bool tensor."
            )
        return _layout.gather(flag)

    def _otherwise(self, updates: Tree, ctx: Context) -> Tree:
        return updates if ctx.keep is None else skipping.mask_updates(ctx.keep, updates)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        flag = _leafwise.callback("", self._flag, state.step, only(self.keywords, ctx.extra))
        if self.keywords:
            flag = replicas.unanimous(self, flag, updates if params is None else params)
        result, inner, outcome = cond(
            flag,
            lambda: ctx.relay(self.inner, updates, state.inner_state, params),
            lambda: (self._otherwise(updates, ctx), state.inner_state, (None, None)),
        )
        if ctx.log is not None:
            closed, kept, _, reads_flags = ctx.relayed(self.inner, outcome)
            if self.inner._known.accumulates:
                closed = reports.both(closed, flag)
            kept = reports.both(kept, flag) if self._after.guards else kept
            ctx.report(reports.Report(closed, kept, None, reads_flags))
        return result, self.State(inner_state=inner, step=numerics.safe_increment(state.step))


@frozen
class ConditionallyMask(ConditionallyTransform):
    State = ConditionallyMaskState
    _after = Properties(keeps_bound=True, keeps_updates=True, linear=True, guards=True)

    def _otherwise(self, updates: Tree, ctx: Context) -> Tree:
        return no_updates(updates)


def _fields(inner: Any, condition: Any, forward: Any, group: Any) -> tuple[Any, ...]:
    checks.function("should_transform_fn", condition)
    keywords = keywords_after(1, condition) if checks.flag("forward_extra_args", forward) else ()
    return check_stage("inner", inner), condition, keywords, checked_group("group", group)


@factory
def conditionally_transform(
    inner: GradientTransformation,
    should_transform_fn: Callable[..., Any],
    forward_extra_args: bool = False,
    *,
    group: Any = LEFT_OUT,
) -> GradientTransformation:
    """Run `inner` at the steps that a function picks. At the others, updates pass through.

    Args:
        inner: The stage. Its state moves only when it runs.
        should_transform_fn: Gets the step as a 0-d tensor, 0 first, and returns a bool or a 0-d
            bool tensor. If that is not on the CPU, `inner` always runs and its result is selected.
        forward_extra_args: Also pass the function those extras that it takes.
        group: The data-parallel ranks. If the function takes extras, `inner` runs only when it
            holds on all of them. In a job of several ranks it is then needed, unless the parameters
            are DTensors that span the job.

    >>> tx = fo.conditionally_transform(fo.scale(2.0), lambda step: step >= 1)
    >>> first, state = tx.update([torch.ones(1)], tx.init([torch.ones(1)]))
    >>> first, tx.update([torch.ones(1)], state)[0]
    ([tensor([1.])], [tensor([2.])])
    """
    stage = ConditionallyTransform(*_fields(inner, should_transform_fn, forward_extra_args, group))
    if stage.properties.needs_sum:
        raise ValueError(
            f"`inner` is {inner!r}, so at the other steps the gradients would pass with no noise. "
            "Put the noise before conditionally_transform, or use conditionally_mask."
        )
    return stage


@factory
def conditionally_mask(
    inner: GradientTransformation,
    should_transform_fn: Callable[..., Any],
    forward_extra_args: bool = False,
    *,
    group: Any = LEFT_OUT,
) -> GradientTransformation:
    """As `conditionally_transform`, but the updates are zeros when `inner` does not run.

    >>> tx = fo.conditionally_mask(fo.sgd(1.0), lambda step, loss: loss < 10, True)
    >>> params = [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params), loss=torch.tensor(99.0))[0]
    [tensor([1.])]
    """
    return ConditionallyMask(*_fields(inner, should_transform_fn, forward_extra_args, group))

"""Running a stage only at some steps."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, Properties, cond, describe, skipping
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._distributed import layout as _layout
from funcopt._stages.common import PASSES, no_updates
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
    State: ClassVar[Any] = ConditionallyTransformState

    @property
    def _calls_user_code(self) -> bool:
        return True

    @property
    def _before(self) -> Properties:  # type: ignore[override]
        """A condition that reads extras, such as the loss, may depend on the data."""
        return Properties(keeps_updates=True) if self.keywords else PASSES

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
        result, inner = cond(
            flag,
            lambda: ctx.run(self.inner, updates, state.inner_state, params),
            lambda: (self._otherwise(updates, ctx), state.inner_state),
        )
        return result, self.State(inner_state=inner, step=numerics.safe_increment(state.step))


@frozen
class ConditionallyMask(ConditionallyTransform):
    State = ConditionallyMaskState

    def _otherwise(self, updates: Tree, ctx: Context) -> Tree:
        return no_updates(updates)


def _fields(inner: Any, condition: Any, forward: Any) -> tuple[Any, ...]:
    checks.function("should_transform_fn", condition)
    keywords = keywords_after(1, condition) if checks.flag("forward_extra_args", forward) else ()
    return check_stage("inner", inner), condition, keywords


@factory
def conditionally_transform(
    inner: GradientTransformation,
    should_transform_fn: Callable[..., Any],
    forward_extra_args: bool = False,
) -> GradientTransformation:
    """Run `inner` at the steps that a function picks. At the others, updates pass through.

    Args:
        inner: The stage. Its state moves only when it runs.
        should_transform_fn: Gets the step as a 0-d tensor, 0 first, and returns a bool or a 0-d
            bool tensor. If that is not on the CPU, `inner` always runs and its result is selected.
        forward_extra_args: Also pass the function those extras that it takes.

    >>> tx = fo.conditionally_transform(fo.scale(2.0), lambda step: step >= 1)
    >>> first, state = tx.update([torch.ones(1)], tx.init([torch.ones(1)]))
    >>> first, tx.update([torch.ones(1)], state)[0]
    ([tensor([1.])], [tensor([2.])])
    """
    stage = ConditionallyTransform(*_fields(inner, should_transform_fn, forward_extra_args))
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
) -> GradientTransformation:
    """As `conditionally_transform`, but the updates are zeros when `inner` does not run.

    >>> tx = fo.conditionally_mask(fo.sgd(1.0), lambda step, loss: loss < 10, True)
    >>> params = [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params), loss=torch.tensor(99.0))[0]
    [tensor([1.])]
    """
    return ConditionallyMask(*_fields(inner, should_transform_fn, forward_extra_args))

"""The loss along a direction, and what both line searches share."""

import inspect
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, compat, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import apply_updates, replicas
from funcopt._core.protocol import ANY_EXTRA, BaseStage, Context
from funcopt._core.recipes import frozen
from funcopt._distributed import layout as _layout
from funcopt._stages.common import dot, loss_value, no_updates, require
from funcopt.tree import _leafwise, _validate

NEEDED = ("value", "grad", "value_fn")
_OF_OTHER_STAGES = ("count", "flush", "found_inf")


def _checked_loss(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.ndim or not value.is_floating_point():
        found = (
            f"a {value.dtype} tensor of shape {tuple(value.shape)}"
            if isinstance(value, Tensor)
            else repr(value)
        )
        raise TypeError(f"`value_fn` returned {found}. It must return the loss, a real 0-d tensor.")
    return _layout.gather(value)


def evaluate(fn: Callable[[Tree], Any], params: Tree) -> tuple[Tensor, Callable[[], Tree]]:
    """The loss, and a function that gives its gradient, whatever the caller's grad mode is."""
    leaves, spec = pytrees.flatten(params)
    with torch.enable_grad():
        inputs = [p.detach().requires_grad_() if numerics.is_inexact(p) else None for p in leaves]
        value = _checked_loss(fn(pytrees.unflatten(spec, pytrees.overlay(inputs, leaves))))

    def gradient() -> Tree:
        if not value.requires_grad:
            raise ValueError(
                "The loss from `value_fn` has no gradient. It must use the parameters that it is "
                "given, as through torch.func.functional_call, outside no_grad and inference_mode."
            )
        wanted = [x for x in inputs if x is not None]
        found = iter(torch.autograd.grad(value, wanted, materialize_grads=True))
        grads = pytrees.unflatten(spec, [None if x is None else next(found) for x in inputs])
        return pytrees.unflatten(spec, _validate.gradients(grads, params, "grad")[0])

    return value.detach(), gradient


class Point(NamedTuple):
    """A step's length, and there the loss, its slope along the line, and its gradient."""

    step: float
    value: float
    slope: float
    grad: Tree


class Line:
    """The loss at `params + step·updates`."""

    def __init__(
        self, updates: Tree, params: Tree, extra: dict[str, Any], like: Tensor, stage: Any
    ) -> None:
        self.updates, self.params, self.like = updates, params, like
        self.stage = stage
        self.value_fn = checks.function("value_fn", extra["value_fn"])
        self.kwargs = _arguments_for(self.value_fn, extra)
        leaves, spec = _validate.gradients(extra["grad"], params, "grad")
        value = self._mean(loss_value(extra["value"], like))
        self.start = self.point(0.0, value, self._mean_gradient(pytrees.unflatten(spec, leaves)))

    def _mean(self, value: Tensor) -> Tensor:
        return replicas.mean_loss(self.stage, value, self.params)

    def _mean_gradient(self, grad: Tree) -> Tree:
        leaves, spec = pytrees.flatten(grad)
        return pytrees.unflatten(spec, replicas.mean_derivatives(self.stage, leaves, self.params))

    def point(self, step: float, value: Tensor, grad: Tree) -> Point:
        slope = dot(self.updates, grad, self.stage.sharded_over, self.params)
        return Point(step, float(value), float(slope), grad)

    def move(self, step: float) -> Tree:
        """The updates for a step. Those for 0 change nothing, even if the direction has NaN."""
        return tree.scale(step, self.updates) if step != 0 else no_updates(self.updates)

    def loss(self, params: Tree) -> Tensor:
        return self.value_fn(params, **self.kwargs)

    def value(self, step: float) -> float:
        value = _checked_loss(self.loss(apply_updates(self.params, self.move(step))))
        return float(self._mean(value))

    def value_and_gradient(self, step: float) -> tuple[Tensor, Callable[[], Tree]]:
        value, gradient = evaluate(self.loss, apply_updates(self.params, self.move(step)))
        return self._mean(value), lambda: self._mean_gradient(gradient())

    def at(self, step: float) -> Point:
        value, gradient = self.value_and_gradient(step)
        return self.point(step, value, gradient())

    def scalar(self, value: float, dtype: torch.dtype | None = None) -> Tensor:
        return numerics.moved(
            torch.tensor(value, dtype=dtype or self.like.dtype, device="cpu"), self.like.device
        )

    def stored(self, grad: Tree, old: Tree) -> Tree:
        """A gradient for the state. Leaves that took no step keep the old one."""
        updates, spec = pytrees.flatten(self.updates)
        olds = pytrees.line_up(spec, old, "state")
        new = [
            o if u is None or g is None else g.to(o.dtype, copy=True)
            for u, g, o in zip(updates, pytrees.leaves(grad), olds)
        ]
        return pytrees.unflatten(spec, new)


def _arguments_for(value_fn: Callable[..., Any], extra: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in extra.items() if name not in NEEDED}
    if not given:
        return given
    parameters = inspect.signature(value_fn).parameters
    if any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        return {k: v for k, v in given.items() if k in parameters or k not in _OF_OTHER_STAGES}
    if unknown := [k for k in given if k not in parameters and k not in _OF_OTHER_STAGES]:
        raise TypeError(
            f"A line search passes its other extras to `value_fn`, which does not take "
            f"{pytrees.some(unknown)}. Remove the argument, or add it to `value_fn`."
        )
    return {name: value for name, value in given.items() if name in parameters}


def shortfall(excess: float) -> float:
    """By how much a condition `excess <= 0` fails. NaN fails by infinity."""
    return math.inf if math.isnan(excess) else max(excess, 0.0)


@frozen
class LineSearch(BaseStage):
    verbose: bool
    sharded_over: Any
    group: Any
    needs_params = True
    _takes = (*NEEDED, ANY_EXTRA)

    def _shown(self) -> dict[str, Any]:
        return {"calls_user_code": True}

    def _search(self, line: Line, state: Any) -> Any:
        """The new state, whose `learning_rate` is the step."""
        raise NotImplementedError

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        require(self, **{name: ctx.extra.get(name) for name in NEEDED})
        reason = "a line search calls the loss until it finds a step"
        return _leafwise.callback(reason, self._step, updates, state, params, ctx.extra)

    def _step(self, updates: Tree, state: Any, params: Tree, extra: Any) -> tuple[Tree, Tree]:
        if compat.under_torch_func():
            raise RuntimeError(
                f"{self!r} branches on the loss, so it cannot run under a torch.func transform. "
                "Use a learning rate there, as in lbfgs(1.0, linesearch=None)."
            )
        with torch.no_grad():
            line = Line(updates, params, extra, state.value, self)
            state = self._search(line, state)
            return line.move(float(state.learning_rate)), state

    def _report(self, line: Line, tries: int, step: float) -> None:
        if self.verbose:
            logging.getLogger("funcopt").warning(
                "%r met its conditions at none of %d steps, and takes %g. The loss is %g, and its "
                "slope along the updates, which must be negative, is %g.",
                *(self, tries, step, line.start.value, line.start.slope),
            )


def value_and_grad_from_state(value_fn: Callable[..., Tensor]) -> Callable[..., tuple[Any, Tree]]:
    """Make `fn(params, *args, state, **kwargs)`, which gives the loss and its gradient.

    A line search has already worked out both at the step that it took, so they come from `state`
    when it has a finite loss. This is right only if the loss is the same function at every step.

    >>> def loss(params):
    ...     return (params[0] ** 2).sum()
    >>> params = [torch.tensor([3.0])]
    >>> fo.value_and_grad_from_state(loss)(params, state=fo.lbfgs().init(params))
    (tensor(9.), [tensor([6.])])
    """
    checks.function("value_fn", value_fn)

    def value_and_grad(params: Tree, *args: Any, state: Tree, **kwargs: Any) -> tuple[Any, Tree]:
        value, grad = tree.get(state, "value"), tree.get(state, "grad")
        if value is None or grad is None or pytrees.is_masked(grad):
            raise ValueError(
                "`state` holds no loss and gradient. Use a chain with scale_by_zoom_linesearch, or "
                "with scale_by_backtracking_linesearch(..., store_grad=True)."
            )
        if not math.isfinite(value):
            value, gradient = evaluate(lambda p: value_fn(p, *args, **kwargs), params)
            return value, gradient()
        spec = pytrees.flatten(params)[1]
        # Copies, so that a step may donate the state while it reads these.
        grads = [
            g.clone() if isinstance(g, Tensor) else None
            for g in pytrees.line_up(spec, grad, "state")
        ]
        return value.clone(), pytrees.unflatten(spec, grads)

    return value_and_grad

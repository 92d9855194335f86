"""Sharpness-aware minimisation: stepping on the gradient from a worse point nearby."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Flag, PositiveInt
from funcopt._base.numerics import promote
from funcopt._base.pytrees import Tree
from funcopt._core import (
    Field,
    GradientTransformation,
    MaskedNode,
    Properties,
    apply_updates,
    cond,
    describe,
    replicas,
    reports,
    skipping,
)
from funcopt._core.protocol import Context
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._distributed.groups import LEFT_OUT, checked_group
from funcopt._stages.common import RESHAPES, each, slot_tree
from funcopt._stages.linesearch.line import evaluate
from funcopt._stages.wrappers.stepping import first_state, if_stepped, stepping_stage
from funcopt.tree import _leafwise, _validate


@describe(
    steps_since_sync=Field("counter", on_cpu=True, position=True),
    opt_state="inner",
    adv_state="inner",
    cache=Field("slot", exact=True),
)
class SAMState(NamedTuple):
    """The steps uphill so far, on the CPU, both optimizers' states, and where those steps began.

    In opaque mode the count stays 0, and `cache` is empty.
    """

    steps_since_sync: Tensor
    opt_state: Any
    adv_state: Any
    cache: Any


@frozen
class SharpnessAware(Wrapper):
    """The adversary is not among its children, so `Optimizer` takes no radius for a rate."""

    inner: GradientTransformation
    adversary: GradientTransformation
    period: int
    resets: bool
    State = SAMState
    needs_params = True
    _reads: ClassVar[Any] = ()

    @property
    def _before(self) -> Properties:  # type: ignore[override]
        """The adversary reads the gradients that `inner` gets, whatever that adds or takes off."""
        own = self.adversary._known
        calls = own.calls_user_code or len(self._reads) > 0
        return replace(RESHAPES, reads=(*self._reads, *(own.reads or ())), calls_user_code=calls)

    def _own_extras(self) -> tuple[str, ...]:
        return (*self._takes, *self.adversary._extras())

    def _uphill(self, grads: Tree, state: Tree, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        moves, state = Context(ctx.extra).run(self.adversary, grads, state, params)
        return each(torch.neg, moves), state

    def _after_sync(self, state: Tree, params: Tree) -> Tree:
        """The adversary's next state. What never rewinds, such as a count of draws, goes on."""
        if not self.resets:
            return state
        no = torch.zeros((), dtype=torch.bool, device="cpu")
        return skipping.rewind(no, state, _leafwise.callback("", self.adversary._init, params))


def _without_grad_fn(ctx: Context) -> Context:
    return ctx.with_extra({name: x for name, x in ctx.extra.items() if name != "grad_fn"})


@frozen
class Transparent(SharpnessAware):
    _takes = ("grad_fn",)

    @property
    def _after(self) -> Properties:  # type: ignore[override]
        """A leaf that went uphill comes back, even if it has no gradient there."""
        return replace(RESHAPES, reads=(), fills_none=True, accumulates=self.period > 1)

    def _init(self, params: Tree) -> Tree:
        states = [first_state(stage, params, "sam") for stage in (self.inner, self.adversary)]
        cache = slot_tree(lambda p: numerics.state_copy(p, p.dtype), params)
        return SAMState(numerics.zero_count("cpu"), states[0], states[1], cache)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = pytrees.flatten(updates)
        weights, held = pytrees.leaves(params), _validate.slots(state, "cache", grads, spec)
        cached = [x if isinstance(x, Tensor) else None for x in held]
        since, ctx = state.steps_since_sync, _without_grad_fn(ctx)

        def cache_of_params() -> Tree:
            copies = each(lambda _, p: p.clone(), cached, weights)
            return pytrees.unflatten(spec, pytrees.overlay(copies, held))

        def climb() -> tuple[Tree, Tree]:
            moves, adversary = self._uphill(updates, state.adv_state, params, ctx)
            cache = cond(since == 0, cache_of_params, lambda: state.cache)
            return moves, SAMState(since + 1, state.opt_state, adversary, cache)

        def descend() -> tuple[Tree, Tree]:
            start = pytrees.unflatten(spec, pytrees.overlay(cached, weights))
            steps, inner = Context(ctx.extra).run(self.inner, updates, state.opt_state, start)
            back = each(lambda x, p: promote(x) - promote(p), cached, weights)
            moves = pytrees.overlay(each(torch.add, pytrees.leaves(steps), back), back)
            adversary = self._after_sync(state.adv_state, params)
            new = SAMState(torch.zeros_like(since), inner, adversary, state.cache)
            return pytrees.unflatten(spec, moves), new

        if self.period == 1:
            moves, inner = ctx.run(self.inner, updates, state.opt_state, params)
            return moves, SAMState(since, inner, state.adv_state, cache_of_params())
        descends = since >= self.period - 1
        ctx.report(reports.Report(descends))
        return cond(descends, descend, climb)


@frozen
class Opaque(SharpnessAware):
    group: Any
    _after = RESHAPES
    _takes = ("grad_fn", "value_fn", "grad")  # `Optimizer` makes the last two from a closure
    _reads = ("gradients",)

    def _init(self, params: Tree) -> Tree:
        states = self.inner._init(params), self.adversary._init(params)
        return SAMState(numerics.zero_count("cpu"), *states, MaskedNode())

    def _gradient(self, grad_fn: Any, value_fn: Any, point: Tree, number: int) -> list[Any]:
        if grad_fn is None:
            found = evaluate(checks.function("value_fn", value_fn), point)[1]()
        else:
            with torch.enable_grad():
                found = checks.function("grad_fn", grad_fn)(point, number)
        grads = _validate.gradients(found, point, "grad_fn's result")[0]
        from_closure = grad_fn is None and hasattr(value_fn, "syncs_as_the_loop_does")
        if from_closure and self.group is LEFT_OUT:
            return grads
        return replicas.mean_derivatives(self, each(promote, grads), point, "batch_axis_name")

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        functions: list[Callable[..., Any] | None] = [ctx.extra.get(x) for x in self._takes[:2]]
        if all([fn is None for fn in functions]):
            raise TypeError(
                f"{self!r} needs the extra 'grad_fn'. Call update(grads, state, params, "
                "grad_fn=...), or pass the same to a step, or call an Optimizer's step(closure)."
            )
        first, spec = pytrees.flatten(updates)
        point, adversary, ctx = params, state.adv_state, _without_grad_fn(ctx)
        for number in range(self.period - 1):
            moves, adversary = self._uphill(updates, adversary, point, ctx)
            point = apply_updates(point, moves)
            found = _leafwise.callback("", self._gradient, *functions, point, number)
            grads = [None if given is None else x for x, given in zip(found, first)]
            updates = pytrees.unflatten(spec, each(promote, grads))
        moves, inner, log = ctx.follow(self.inner, updates, state.opt_state, params)
        new = SAMState(state[0], inner, self._after_sync(adversary, params), state.cache)
        return if_stepped(ctx, log, moves, new, SAMState(state[0], inner, *state[2:]))


@factory
def sam(
    optimizer: GradientTransformation,
    adv_optimizer: GradientTransformation,
    sync_period: PositiveInt = 2,
    reset_state: Flag = True,
    opaque_mode: Flag = False,
    batch_axis_name: Any = LEFT_OUT,
) -> GradientTransformation:
    """Go uphill with `adv_optimizer`, and step from the start on the gradient that is found there.

    With `chain(normalize(), sgd(rho))` as the adversary, `optimizer` gets the gradient at
    p + rho·g / ‖g‖. Foret, Kleiner, Mobahi and Neyshabur, "Sharpness-Aware Minimization for
    Efficiently Improving Generalization", 2021.

    By default each call is one move: `sync_period - 1` go uphill, and the next comes back and takes
    the step. Repeat a batch for all of them, and evaluate only after the last. In opaque mode one
    call does it all, with the extra `grad_fn(params, i)` for the gradient after move i. It may
    instead be given `value_fn(params)`, the loss, as an `Optimizer`'s `step(closure)` does. Those
    gradients would pass no stage before this one, so a clip belongs inside `optimizer`.

    Args:
        optimizer: A whole optimizer. `Optimizer` shows only this one's rate to schedulers.
        adv_optimizer: Another, whose updates are negated.
        sync_period: The gradients that one step takes.
        reset_state: Start `adv_optimizer` afresh after each step.
        opaque_mode: Take all of a step's moves in one call.
        batch_axis_name: A process group over which opaque mode averages the gradients that it asks
            for, or None if they come averaged. In a job of several ranks it is needed, unless the
            parameters are DTensors that span the job, or the gradients come from `step(closure)`.

    >>> tx, params = fo.contrib.sam(fo.sgd(0.1), fo.sgd(0.5)), [torch.ones(1)]
    >>> state = tx.init(params)
    >>> for _ in range(2):  # the loss is p² / 2
    ...     params, state = fo.step(tx, params, params, state)
    ...     print(params)
    [tensor([1.5000])]
    [tensor([0.8500])]
    """
    adversary = stepping_stage("adv_optimizer", adv_optimizer, "sam")
    if adversary.properties.needs_sum:
        raise ValueError(
            f"`adv_optimizer` is {adversary!r}, so `optimizer` would get the gradients with no "
            "noise. Put the noise before sam, without `opaque_mode`."
        )
    fields = (
        stepping_stage("optimizer", optimizer, "sam"),
        adversary,
        sync_period,
        reset_state,
    )
    group = checked_group("batch_axis_name", batch_axis_name)
    return Opaque(*fields, group) if opaque_mode else Transparent(*fields)

"""Lookahead: fast weights that explore, and slow weights that follow them."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import numerics, pytrees
from funcopt._base.checks import Flag, NonNegative, PositiveInt, Scalar
from funcopt._base.descriptions import leaves_of_kind
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, Properties, cond, describe, reports, skipping
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Visit, Wrapper, repacked_visits
from funcopt._stages.common import CONTRACTS, each, no_updates
from funcopt._stages.rounding import landed_at_random
from funcopt.tree import _leafwise


class LookaheadParams(NamedTuple):
    """The parameters of `lookahead`. Take gradients at `fast`, and evaluate with `slow`."""

    fast: Any
    slow: Any

    @classmethod
    def init_synced(cls, params: Tree) -> "LookaheadParams":
        """`params` as the fast weights, and a copy of them as the slow."""
        leaves, spec = pytrees.flatten(params)
        copies = [p.detach().clone() if isinstance(p, Tensor) else p for p in leaves]
        return cls(params, pytrees.unflatten(spec, copies))

    def _as_gradients(self, grads: Tree) -> "LookaheadParams":
        """Gradients of the fast weights, in the structure of both."""
        if isinstance(grads, LookaheadParams):
            return grads
        spec = pytrees.flatten(self.slow)[1]
        return LookaheadParams(grads, pytrees.unflatten(spec, [None] * spec.num_leaves))


@describe(fast_state="inner", steps_since_sync="counter")
class LookaheadState(NamedTuple):
    """The fast optimizer's state, and its steps since the weights last met."""

    fast_state: Any
    steps_since_sync: Tensor


@frozen
class Lookahead(Wrapper):
    inner: GradientTransformation
    period: int
    slow_step: Scalar
    resets: bool
    State = LookaheadState
    needs_params = elementwise = True
    # It moves the slow weights, which have no gradients. Between meetings it changes no update.
    _after = Properties(keeps_bound=False, keeps_updates=True, fills_none=True)
    _before = replace(CONTRACTS, read_only=True)

    def _turns(self, params: Tree) -> list[list[Visit]]:
        return [repacked_visits(self.inner)]

    def _init(self, params: Tree) -> Tree:
        fast = params.fast if isinstance(params, LookaheadParams) else params
        # Whether a window or a guard has stepped may be known only on the leaves' device.
        may_skip = any([p.accumulates or p.guards for p in self.inner._stated()])
        device = numerics.device_of(pytrees.leaves(fast)) if may_skip else "cpu"
        return self.State(self.inner._init(fast), numerics.zero_count(device))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        if not isinstance(params, LookaheadParams):
            raise TypeError(
                f"{self!r} needs both sets of weights, but `params` is a {type(params).__name__}. "
                "Pass LookaheadParams.init_synced(params)."
            )
        updates, inner, log = ctx.follow(self.inner, updates.fast, state.fast_state, params.fast)
        ctx.report(outcome := reports.outcome(log, updates))
        steps, spec = pytrees.flatten(updates)
        slow = pytrees.line_up(spec, params.slow, "params.slow", "params.fast")
        stepped, since = reports.stepped(outcome), state.steps_since_sync
        since = since + (1 if stepped is None else numerics.moved(stepped, since.device))

        def meet(step: Tensor, fast: Tensor, slow: Tensor) -> list[Tensor]:
            lead = numerics.promote(fast) - numerics.promote(slow)
            return [lead, (lead + step) * numerics.scalar_for(self.slow_step, step)]

        def both(*columns: Any) -> LookaheadParams:
            return LookaheadParams(*[pytrees.unflatten(spec, column) for column in columns])

        def sync() -> tuple[Tree, Tree]:
            leads, follow = pytrees.unzip(each(meet, steps, pytrees.leaves(params.fast), slow), 2)
            if any([numerics.is_narrow(x) for x in slow]):  # a share of a short lead would be lost
                follow = landed_at_random(follow, slow, self._draw(inner, steps), 3)
            moves = both(each(torch.sub, follow, leads), follow)
            new = self._reset(inner, params.fast, updates) if self.resets else inner
            return moves, self.State(new, torch.zeros_like(since))

        return cond(
            since >= self.period,
            sync,
            lambda: (both(steps, no_updates(steps)), self.State(inner, since)),
        )

    def _draw(self, state: Tree, steps: Tree) -> Any:
        """A number that differs from one meeting to the next."""
        counts = [] if self.resets else [x for x in leaves_of_kind(state, "counter") if not x.ndim]
        return sum(counts) if counts else tree.sum(steps).detach().float().view(torch.int32)

    def _reset(self, state: Tree, fast: Tree, updates: Tree) -> Tree:
        """A fresh state, but for idle leaves and what never rewinds, such as a count of draws."""
        no = torch.zeros((), dtype=torch.bool, device="cpu")
        fresh = skipping.rewind(no, state, _leafwise.callback("", self.inner._init, fast))
        flags = [no if update is None else None for update in pytrees.leaves(updates)]
        return skipping.select_per_leaf(updates, flags, fresh, state)


@factory
def lookahead(
    fast_optimizer: GradientTransformation,
    sync_period: PositiveInt,
    slow_step_size: NonNegative,
    reset_state: Flag = False,
) -> GradientTransformation:
    """Step the fast weights, and after every `sync_period` steps move both sets to one point.

    That point is slow + slow_step_size·(fast - slow). The parameters and the updates are
    `LookaheadParams`, and the gradients are those of the fast weights. With `reset_state`, the fast
    optimizer starts afresh at each meeting. A call that it skips or holds back is no step.

    Zhang, Lucas, Hinton and Ba, "Lookahead Optimizer: k
    steps forward, 1 step back", 2019.

    >>> tx = fo.lookahead(fo.sgd(1.0), sync_period=2, slow_step_size=0.25)
    >>> params = fo.LookaheadParams.init_synced(torch.zeros(1))
    >>> state = tx.init(params)
    >>> for _ in range(3):
    ...     params, state = fo.step(tx, params, torch.ones(1), state)
    >>> params
    LookaheadParams(fast=tensor([-1.5000]), slow=tensor([-0.5000]))
    """
    return Lookahead(
        check_stage("fast_optimizer", fast_optimizer), sync_period, slow_step_size, reset_state
    )

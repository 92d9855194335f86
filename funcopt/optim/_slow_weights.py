"""Running `lookahead` on a model."""

from typing import Any, NamedTuple

from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import Field, GradientTransformation, describe
from funcopt._core.protocol import Context
from funcopt._core.recipes import frozen
from funcopt._core.step import add_update
from funcopt._core.wrapper import Wrapper, rebuilt
from funcopt._stages.common import each, slot_tree
from funcopt._stages.wrappers.lookahead import Lookahead, LookaheadParams
from funcopt.tree import _leafwise


@describe(slow=Field("slot", raw=False), inner_state="inner")
class SlowWeightsState(NamedTuple):
    slow: Any
    inner_state: Any


@frozen
class SlowWeights(Wrapper):
    """A `lookahead` whose slow weights are in the state, since a model holds only one set."""

    inner: GradientTransformation
    State = SlowWeightsState
    elementwise = True

    def __repr__(self) -> str:
        return repr(self.inner)

    def _init(self, params: Tree) -> Tree:
        slow = slot_tree(lambda p: numerics.state_copy(p, p.dtype), params)
        return self.State(slow, self.inner._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        fast, spec = pytrees.flatten(params)
        held = pytrees.line_up(spec, state.slow, "state")
        slow = [x if isinstance(x, Tensor) else p for x, p in zip(held, fast)]
        both = LookaheadParams(params, pytrees.unflatten(spec, slow))
        moves, inner = ctx.run(self.inner, both._as_gradients(updates), state.inner_state, both)
        follow = [None if _leafwise.is_no_update(x) else x for x in pytrees.leaves(moves.slow)]
        moved = pytrees.overlay(each(add_update, follow, slow), held)
        return moves.fast, self.State(pytrees.unflatten(spec, moved), inner)


def with_slow_weights(tx: GradientTransformation) -> GradientTransformation:
    if not any(isinstance(stage, Lookahead) for stage in tx._walk()):
        return tx
    return rebuilt(tx, lambda stage: SlowWeights(stage) if isinstance(stage, Lookahead) else stage)

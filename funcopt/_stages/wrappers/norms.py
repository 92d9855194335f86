"""Recording each leaf's norms, in the passes that a step makes anyway."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, Properties, describe
from funcopt._core.properties import WATCHES
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._stages.common import new_scalars
from funcopt.tree._norms import Spread


@describe(grad_norms="record", param_norms="record", update_norms="record", inner_state="inner")
class TrackNormsState(NamedTuple):
    """Three vectors with an entry for each leaf, and the inner state."""

    grad_norms: Tensor
    param_norms: Tensor
    update_norms: Tensor
    inner_state: Any


@frozen
class TrackNorms(Wrapper):
    inner: GradientTransformation
    skips_none: bool = False  # if so, a leaf with no gradient may get 0 for its weights
    State = TrackNormsState
    needs_params = True

    @property
    def _before(self) -> Properties:  # type: ignore[override]
        return replace(WATCHES, skips_none=self.skips_none)

    def _init(self, params: Tree) -> Tree:
        zero, count = new_scalars(params, 0.0)[1], len(pytrees.leaves(params))
        grads, weights, moves = [zero.new_zeros(count) for _ in range(3)]
        return self.State(grads, weights, moves, self.inner._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        moves, inner = ctx.run(self.inner, updates, state.inner_state, params)
        weights = [x if numerics.is_inexact(x) else None for x in pytrees.leaves(params)]
        columns = pytrees.leaves(updates), weights, pytrees.leaves(moves)
        norms = Spread(updates, None, params).leaf_norms(columns)
        device, dtype = state.grad_norms.device, state.grad_norms.dtype
        of_grads, of_weights, of_moves = [numerics.moved(x, device, dtype) for x in norms]
        return moves, self.State(of_grads, of_weights, of_moves, inner)


@factory
def track_norms(inner: GradientTransformation) -> GradientTransformation:
    """Record the 2-norms of each leaf's gradient, its weights before the step, and its update.

    The state has a vector of each, in the order of `tree.leaves(params)`. A gradient that is None
    gives 0. On DTensors they are those of the whole leaves, for one collective. In a pipeline, a
    stage whose leaves are split along several dimensions needs those flattened into one mesh, or
    has one collective for each.

    >>> tx, params = fo.track_norms(fo.sgd(0.1)), {"w": torch.tensor([3.0, 4.0])}
    >>> fo.step(tx, params, {"w": torch.tensor([0.0, 2.0])}, tx.init(params))[1][:3]
    (tensor([2.]), tensor([5.]), tensor([0.2000]))
    """
    return TrackNorms(check_stage("inner", inner))

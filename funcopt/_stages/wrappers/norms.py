"""Recording each leaf's norms, in the passes that a step makes anyway."""

from typing import Any, NamedTuple

from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, describe
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._stages.common import new_scalars
from funcopt.tree._norms import Spread


@describe(norms="record", inner_state="inner")
class TrackNormsState(NamedTuple):
    """Rows of norms for the gradients, the parameters and the updates, with a column a leaf."""

    norms: Tensor
    inner_state: Any


@frozen
class TrackNorms(Wrapper):
    inner: GradientTransformation
    State = TrackNormsState
    needs_params = True

    def _init(self, params: Tree) -> Tree:
        norms = new_scalars(params, 0.0)[1].new_zeros(3, len(pytrees.leaves(params)))
        return self.State(norms, self.inner._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        moves, inner = ctx.run(self.inner, updates, state.inner_state, params)
        weights = [x if numerics.is_inexact(x) else None for x in pytrees.leaves(params)]
        columns = pytrees.leaves(updates), weights, pytrees.leaves(moves)
        norms = Spread(updates, None, params).leaf_norms(columns)
        return moves, self.State(
            numerics.moved(norms, state.norms.device, state.norms.dtype), inner
        )


@factory
def track_norms(inner: GradientTransformation) -> GradientTransformation:
    """Record the 2-norms of each leaf's gradient, its weights before the step, and its update.

    They are the three rows of the state's `norms`, in the order of `tree.leaves(params)`, so one
    copy brings them all to the host. A gradient that is None gives 0. On DTensors they are those
    of the whole leaves, for one collective on each axis of the mesh.

    >>> tx, params = fo.track_norms(fo.sgd(0.1)), {"w": torch.tensor([3.0, 4.0])}
    >>> fo.step(tx, params, {"w": torch.tensor([0.0, 2.0])}, tx.init(params))[1].norms.T
    tensor([[2.0000, 5.0000, 0.2000]])
    """
    return TrackNorms(check_stage("inner", inner))

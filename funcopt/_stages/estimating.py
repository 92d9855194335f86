"""What the stages share that estimate one rate from sums over the whole tree."""

from typing import Any

from torch import Tensor

from funcopt import tree
from funcopt._base import pytrees
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._stages.decay import add_decayed_weights
from funcopt.tree import _validate


def slots_for(updates: Updates, state: Any, name: str) -> Tree:
    """A per-leaf field of the state, checked, and with None for leaves that cannot be trained.

    It includes the leaves that have no gradient at this step.
    """
    grads, spec = pytrees.flatten(updates)
    column = _validate.slots(state, name, grads, spec)
    return pytrees.unflatten(spec, [x if isinstance(x, Tensor) else None for x in column])


def filled(new: Tree, old: Tree) -> Tree:
    """`new`, with the leaf of `old` wherever it has None."""
    leaves, spec = pytrees.flatten(new)
    return pytrees.unflatten(spec, pytrees.overlay(leaves, pytrees.line_up(spec, old, "state")))


def downhill(
    steps: Updates, params: Params, rate: Scalar, weight_decay: Scalar, mask: Any = None
) -> Updates:
    """-(steps + rate·weight_decay·p), for steps that have their rate in them already."""
    if isinstance(weight_decay, Tensor) or weight_decay != 0:
        steps, _ = add_decayed_weights(rate * weight_decay, mask).update(steps, None, params)
    return tree.scale(-1.0, steps)

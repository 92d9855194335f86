"""Cautious optimizers: only the part of an update that goes downhill."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import EmptyState, GradientTransformation, Rule
from funcopt._core.protocol import Context
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._stages.common import PER_LEAF
from funcopt._stages.wrappers.stepping import stepping_stage

LEAST_SHARE = 1e-3


@frozen
class Downhill(Rule):
    """It gets the gradients in place of the parameters."""

    needs_params = True

    def update_leaf(self, update: Tensor, grad: Tensor, shared: None) -> Tensor:
        # By the gradient's sign, since its product with the update may underflow.
        slope = (update * grad.sgn().conj()).real if grad.is_complex() else update * grad.sign()
        dropped = slope >= 0  # a NaN is kept, so that a failure is not hidden
        share = (~dropped).to(slope.dtype).mean().clamp_min(LEAST_SHARE)
        return torch.where(dropped, -0.0, update / share)


@frozen
class Cautious(Wrapper):
    inner: GradientTransformation
    State = object
    # It reads the gradients that `inner` gets, whatever that adds, but only for their signs.
    _before, _after = replace(PER_LEAF, read_only=True), PER_LEAF

    def _init(self, params: Tree) -> Tree:
        return self.inner._init(params)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = pytrees.flatten(updates)
        moves, state = ctx.run(self.inner, updates, state, params)
        steps = pytrees.leaves(moves)
        judged = [None if grad is None else step for step, grad in zip(steps, grads)]
        kept, _ = ctx.run(Downhill(), judged, EmptyState(), grads)
        return pytrees.unflatten(spec, pytrees.overlay(kept, steps)), state


@factory
def cautious(inner: GradientTransformation) -> GradientTransformation:
    """Keep only the elements of `inner`'s update that go against the gradient, and scale them up.

    With k = 1 where u·g < 0 and 0 elsewhere, a leaf's update is u·k / max(mean(k), 1e-3). `inner`
    is a whole optimizer, with its rate and so its minus sign, and the state is its own. A weight
    decay in it is part of u. Liang, Chen, Liu and Liu, "Cautious Optimizers: Improving Training
    with One Line of Code", 2024.

    >>> tx, params = fo.contrib.cautious(fo.sgd(1.0, momentum=0.5)), [torch.zeros(2)]
    >>> _, state = tx.update([torch.tensor([4.0, 4.0])], tx.init(params))
    >>> tx.update([torch.tensor([1.0, -1.0])], state)[0]
    [tensor([-6., -0.])]
    """
    return Cautious(stepping_stage("inner", inner, "cautious"))

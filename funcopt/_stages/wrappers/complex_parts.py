"""Showing a stage each complex leaf as two real ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, describe
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Visit, Wrapper, repacked_visits
from funcopt._stages.common import each


class SplitRealAndImaginaryArrays(NamedTuple):
    """A complex leaf, as the inner stage sees it."""

    real: Any
    imaginary: Any


@describe(inner_state="inner")
class SplitRealAndImaginaryState(NamedTuple):
    """The inner stage's state, with a pair of entries for each complex leaf."""

    inner_state: Any


def _complex_leaves(tree: Tree) -> list[bool]:
    return [x is not None and x.dtype.is_complex for x in pytrees.leaves(tree)]


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    x = numerics.promote(x)
    return x.real.clone(), x.imag.clone()


def _split(tree: Tree, picked: list[bool]) -> Tree:
    leaves, spec = pytrees.flatten(tree)
    parts = pytrees.unzip(each(_parts, [x if pick else None for x, pick in zip(leaves, picked)]), 2)
    pairs = [SplitRealAndImaginaryArrays(*pair) for pair in zip(*parts)]
    return pytrees.unflatten(spec, [p if pick else x for p, x, pick in zip(pairs, leaves, picked)])


@frozen
class SplitParts(Wrapper):
    inner: GradientTransformation
    State = SplitRealAndImaginaryState

    def _turns(self, params: Tree) -> list[list[Visit]]:
        return [repacked_visits(self.inner)]

    def _init(self, params: Tree) -> Tree:
        return self.State(self.inner._init(_split(params, _complex_leaves(params))))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        spec = pytrees.flatten(updates)[1]
        picked = _complex_leaves(updates if params is None else params)
        parts = None if params is None else _split(params, picked)
        given = _split(updates, picked)
        updates, inner, outcome = ctx.relay(self.inner, given, state.inner_state, parts)
        ctx.report(ctx.relayed(self.inner, outcome))
        results = pytrees.line_up(spec, updates, "updates")
        real, imaginary = [
            [x[k] if pick else None for x, pick in zip(results, picked)] for k in (0, 1)
        ]
        joined = each(torch.complex, real, imaginary)
        merged = [z if pick else x for z, x, pick in zip(joined, results, picked)]
        return pytrees.unflatten(spec, merged), self.State(inner)


@factory
def split_real_and_imaginary(inner: GradientTransformation) -> GradientTransformation:
    """Run `inner` with each complex leaf split into its real and imaginary parts.

    Each part then has its own statistics, as in torch.optim; without this, the two share |g|².
    Pass `params` to `update` if a complex leaf's gradient may be None.

    >>> tx = fo.contrib.split_real_and_imaginary(fo.scale_by_sign())
    >>> grads = [torch.tensor([3 - 4j])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([1.-1.j])]
    """
    return SplitParts(check_stage("inner", inner))

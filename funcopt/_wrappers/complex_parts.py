"""Showing a stage each complex leaf as two real ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _leafwise, _numerics, _trees
from funcopt._core import Context, GradientTransformation, check_stage, factory, frozen
from funcopt._descriptions import describe
from funcopt._trees import Tree
from funcopt._wrapper import Visit, Wrapper, repacked_visits


class SplitRealAndImaginaryArrays(NamedTuple):
    """A complex leaf, as the inner stage sees it."""

    real: Any
    imaginary: Any


@describe(inner_state="inner")
class SplitRealAndImaginaryState(NamedTuple):
    """The inner stage's state, with a pair of entries for each complex leaf."""

    inner_state: Any


def _complex_leaves(tree: Tree) -> list[bool]:
    return [x is not None and x.dtype.is_complex for x in _trees.leaves(tree)]


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    x = _numerics.promote(x)
    return x.real.clone(), x.imag.clone()


def _split(tree: Tree, picked: list[bool]) -> Tree:
    leaves, spec = _trees.flatten(tree)
    parts = _leafwise.map_rows(_parts, 2, [x if pick else None for x, pick in zip(leaves, picked)])
    pairs = [SplitRealAndImaginaryArrays(*pair) for pair in zip(*parts)]
    return _trees.unflatten(spec, [p if pick else x for p, x, pick in zip(pairs, leaves, picked)])


@frozen
class SplitParts(Wrapper):
    inner: GradientTransformation
    State = SplitRealAndImaginaryState

    def _turns(self, params: Tree) -> list[list[Visit]]:
        return [repacked_visits(self.inner)]

    def _init(self, params: Tree) -> Tree:
        return self.State(self.inner._init(_split(params, _complex_leaves(params))))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        spec = _trees.flatten(updates)[1]
        picked = _complex_leaves(updates if params is None else params)
        parts = None if params is None else _split(params, picked)
        updates, inner = ctx.run(self.inner, _split(updates, picked), state.inner_state, parts)
        results = _trees.line_up(spec, updates, "updates")
        real, imaginary = [
            [x[k] if pick else None for x, pick in zip(results, picked)] for k in (0, 1)
        ]
        joined = _leafwise.map_elements(torch.complex, real, imaginary)
        merged = [z if pick else x for z, x, pick in zip(joined, results, picked)]
        return _trees.unflatten(spec, merged), self.State(inner)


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

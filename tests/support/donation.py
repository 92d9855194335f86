"""States that kernels cannot write in place, and a loop that ignores what a step returns."""

from typing import Any, NamedTuple

import torch

import funcopt as fo
from tests.support.engine import assert_same, tree
from tests.support.pure import eager_step


def make():
    return tree(shapes={"a": (6, 5), "b": (3,)})


def copied(values):
    return fo.tree.map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, values)


class Trace(NamedTuple):
    steps: Any
    trace: Any


def _trace(updates, state, params):
    trace = fo.tree.map(lambda u, t: u + 0.5 * t, updates, state.trace)
    return fo.tree.map(lambda t: -0.1 * t / (state.steps + 1), trace), Trace(state.steps + 1, trace)


def as_written(zero=lambda: torch.tensor(0), trace=fo.tree.zeros_like):
    return fo.GradientTransformation(lambda params: Trace(zero(), trace(params)), _trace)


def ignoring(tx, params, state, step, steps=3):
    """Step `params` and `state` with no rebinding, and check them against eager steps."""
    expected = copied((params, state))
    for _ in range(steps):
        grads = fo.tree.map(torch.randn_like, params)
        expected = eager_step(tx, expected[0], grads, expected[1])
        step(params, grads, state)
        assert_same((params, state), expected)


def gapped(params):
    return fo.tree.map(lambda p: torch.zeros(*p.shape, 2)[..., 0], params)

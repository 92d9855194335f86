"""The ways of taking a step, behind one interface, so that a case is written once."""

import functools

import pytest
import torch

import funcopt as fo
from tests.support.pure import eager_step

PATHS = ["step", "fuse", "donated", "compile", "Optimizer"]
# Dynamo takes seconds for each case. By default, tests/testing/test_stages.py stands for these.
on_every_path = pytest.mark.parametrize(
    "path", [pytest.param(x, marks=pytest.mark.full) if x == "compile" else x for x in PATHS]
)


def tensors(dtype=torch.float32, **values):
    return {k: None if v is None else torch.tensor(v, dtype=dtype) for k, v in values.items()}


def assert_values(tree, rtol=1e-6, atol=1e-7, **expected):
    for name, value in expected.items():
        wanted = torch.tensor(value, dtype=tree[name].dtype)
        torch.testing.assert_close(tree[name].detach(), wanted, rtol=rtol, atol=atol)


def compiled(fn, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(fn, fullgraph=True, backend=backend)


class Run:
    """Call it with gradients to take a step on one of `PATHS`. It returns the parameters."""

    def __init__(self, path, tx, params):
        self.params = {name: leaf.clone() for name, leaf in params.items()}
        self.step = functools.partial(eager_step, tx)
        if path in ("donated", "Optimizer"):
            self.params = {name: torch.nn.Parameter(p) for name, p in self.params.items()}
        self.state = tx.init(self.params)
        if path in ("fuse", "donated"):
            self.step = fo.fuse(tx, donate=path == "donated")
        elif path == "compile":
            self.step = compiled(lambda *args, **extra: fo.step(tx, *args, **extra))
        elif path == "Optimizer":
            self.step = functools.partial(_optimizer_step, fo.Optimizer(self.params, tx))

    def __call__(self, grads, **extra):
        self.params, self.state = self.step(self.params, grads, self.state, **extra)
        return {name: leaf.detach().clone() for name, leaf in self.params.items()}


def _optimizer_step(optimizer, params, grads, state, **extra):
    for name, param in params.items():
        param.grad = grads[name]
    optimizer.step(**extra)
    return params, optimizer.chain_state

import functools

import pytest
import torch

import funcopt as fo


def make_step(path, tx):
    if path == "fuse":
        return fo.fuse(tx)
    step = functools.partial(fo.step, tx)
    if path == "compile":
        torch.compiler.reset()
        return torch.compile(step, backend="aot_eager", fullgraph=True)
    return step


class Run:
    """A chain on one leaf, `w`, or on a dict of leaves, stepped along one of the paths."""

    def __init__(self, path, tx, params):
        self.params = params if isinstance(params, dict) else {"w": params}
        if path == "Optimizer":
            self.params = {k: torch.nn.Parameter(p.clone()) for k, p in self.params.items()}
            self.optimizer = fo.Optimizer(self.params, tx, fused=False)
            self.state = self.optimizer.chain_state
        else:
            self.optimizer, self.step, self.state = None, make_step(path, tx), tx.init(self.params)

    def __call__(self, grads, **extra):
        grads = grads if isinstance(grads, dict) else {"w": grads}
        grads = {
            k: None
            if g is None
            else torch.as_tensor(g).to(self.params[k]).expand_as(self.params[k])
            for k, g in grads.items()
        }
        grads = fo.tree.map(torch.clone, grads)
        if self.optimizer is None:
            self.params, self.state = self.step(self.params, grads, self.state, **extra)
        else:
            for name, grad in grads.items():
                self.params[name].grad = grad
            self.optimizer.step(**extra)
            self.state = self.optimizer.chain_state
        return self

    @property
    def w(self):
        return self.params["w"].detach().clone()


@pytest.fixture(
    params=["step", "fuse", pytest.param("compile", marks=pytest.mark.full), "Optimizer"]
)
def on_each_path(request):
    return functools.partial(Run, request.param)


@pytest.fixture
def eagerly():
    return functools.partial(Run, "step")

"""Small tables, their sparse gradients, and the dense steps that are their oracle."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import funcopt as fo
from tests.support.pure import eager_step

ROWS, WIDTH = 50, 4


def sparse(ids, rows=ROWS, width=WIDTH, dtype=torch.float64):
    ids = torch.as_tensor(ids, dtype=torch.int64)
    values = torch.randn(len(ids), width).to(dtype)
    return torch.sparse_coo_tensor(ids[None], values, (rows, width), check_invariants=True)


def tree():
    return {"dense": torch.randn(ROWS, WIDTH).double(), "table": torch.randn(ROWS, WIDTH).double()}


def lazily(tx, params, grads, state):
    """A dense step, which is then undone for the table's rows that the gradient does not hold."""
    is_held = torch.zeros(ROWS, 1, dtype=torch.bool)
    is_held[grads["table"].coalesce().indices()[0]] = True
    new = eager_step(tx, params, {k: x.to_dense() for k, x in grads.items()}, state)
    return torch.utils._pytree.tree_map_with_path(
        lambda path, x, old: x.where(is_held, old) if "'table'" in str(path) else x,
        new,
        (params, state),
    )


def stepper(way, tx, params):
    """A function of the gradients and extras that returns the new parameters and state."""
    params = copy.deepcopy(params)
    if way in ("Optimizer", "eager Optimizer"):
        params = {k: nn.Parameter(x) for k, x in params.items()}
        options = {"backend": "torch"} if way == "Optimizer" else {"fused": False}
        optimizer = fo.Optimizer(params, tx, **options)

        def step(grads, **extra):
            for k, p in params.items():
                p.grad = grads[k]
            optimizer.step(**extra)
            return params, optimizer.chain_state

        return step
    run, now = fo.fuse(tx, donate=way == "donated", backend="torch"), [params, tx.init(params)]

    def step(grads, **extra):
        trees, before = (now[0], grads, now[1]), copy.deepcopy(now)
        results = fo.step(tx, *trees, **extra) if way == "step" else run(*trees, **extra)
        assert_close(now, list(results) if way == "donated" else before, rtol=0, atol=0)
        now[:] = results
        return results

    return step


def lazy():
    return fo.sparse_rows(fo.adam(0.1))

"""`add_noise` refuses a sum that is known to have been clipped to a larger bound, or to none."""

import pytest
import torch
from torch import nn

import funcopt as fo
from funcopt.privacy import add_noise, clipped_grad


def make(learning_rate=1.0, max_norm=0.1):
    return fo.chain(add_noise(max_norm, 1.0, 1, key=0), fo.sgd(learning_rate))


def loss(params, x):
    return sum((p * x).sum() for p in params.values())


def problem():
    return {name: nn.Parameter(torch.zeros(2)) for name in "ab"}, torch.full((3, 2), 1e4)


def by_optimizer(tx, **options):
    def start(params):
        optimizer = fo.Optimizer(params, tx, **options)

        def step(grads):
            for name, p in params.items():
                p.grad = grads[name]
            optimizer.step()

        return step

    return start


def by_function(tx, path=lambda tx: lambda *args: fo.step(tx, *args)):
    def start(params):
        state, step = tx.init(params), path(tx)
        return lambda grads: step(params, grads, state)

    return start


def compiled(tx):
    return torch.compile(lambda *args: fo.step(tx, *args), backend="eager")


PATHS = {
    "step": by_function(make()),
    "window": by_function(fo.accumulate(make(), 2, loss="sum")),
    "injected": by_function(fo.inject_hyperparams(make)(max_norm=0.1)),
    "fuse": by_function(make(), lambda tx: fo.fuse(tx, donate=True, backend="torch")),
    "compile": pytest.param(by_function(make(), compiled), marks=pytest.mark.full),
    "chain": by_optimizer(make(), backend="torch"),
    "flatten": by_optimizer(fo.flatten(make()), fused=False),
    "factory": by_optimizer(make, fused=False),
}


@pytest.mark.parametrize("start", PATHS.values(), ids=PATHS)
def test_only_a_sum_within_the_bound_is_taken(start):
    params, x = problem()
    step = start(params)
    for bound in (0.1, 0.05):
        step(clipped_grad(loss, bound)(params, x)[0])
    before = [p.clone() for p in params.values()]
    with pytest.raises(ValueError, match=r"grads\['a'\] was clipped to max_norm=1,.*the same"):
        step(clipped_grad(loss)(params, x)[0])
    loss(params, x).backward()
    with pytest.raises(ValueError, match=r"grads\['a'\] comes from backward.*clipped_grad"):
        step({name: p.grad for name, p in params.items()})
    assert all(map(torch.equal, before, params.values()))


@pytest.mark.full
def test_the_check_breaks_no_graph():
    params, x = problem()
    tx = fo.partition({"x": make(), "y": make(max_norm=0.05)}, {"a": "x", "b": "y"})
    grads = clipped_grad(loss, 0.05)(params, x)[0] | {
        "a": clipped_grad(loss, 0.1)(params, x)[0]["a"]
    }
    step = torch.compile(lambda *args: fo.step(tx, *args), backend="eager", fullgraph=True)
    arguments = params, grads, tx.init(params)
    torch.testing.assert_close(step(*arguments), fo.step(tx, *arguments))


def test_a_leaf_that_gets_no_noise_may_come_from_anywhere():
    params, x = problem()
    tx = fo.partition({"private": make(), "public": fo.sgd(1.0)}, {"a": "private", "b": "public"})
    step = by_optimizer(tx, fused=False)(params)
    loss(params, x).backward()
    with pytest.raises(ValueError, match="'a'.*backward"):
        step({name: p.grad for name, p in params.items()})
    step(clipped_grad(loss, 0.1)(params, x)[0] | {"b": params["b"].grad})
    assert params["a"].abs().max() < 1 and params["b"].tolist() == [-3e4] * 2


def test_the_bound_is_the_one_that_the_step_will_use():
    params, x = problem()
    grads = clipped_grad(loss, 0.5)(params, x)[0]
    tx = fo.inject_hyperparams(make)(max_norm=0.1)
    fo.step(tx, params, grads, fo.tree.set(tx.init(params), max_norm=0.5))
    optimizer = fo.Optimizer(params, make, max_norm=0.1, fused=False)
    for name, p in params.items():
        p.grad = grads[name]
    optimizer.param_groups[0]["max_norm"] = 0.5
    optimizer.step()
    optimizer.param_groups[0]["max_norm"] = 0.2
    with pytest.raises(ValueError, match="max_norm=0.5"):
        optimizer.step()

"""The meta-gradient of examples/maml.py beside TorchOpt's. Writes out/benchmarks/maml.md."""

import argparse
import functools
import sys
from pathlib import Path

import common
import torch
import torchopt
from torch.func import grad

sys.path.append(str(Path(__file__).parents[1]))
import maml
import mlp

THEIRS = torchopt.adam(maml.INNER_RATE, eps=maml.INNER_EPS, moment_requires_grad=False)


def adapt_with_torchopt(params, x, y):
    state = None
    for _ in range(maml.INNER_STEPS):
        grads = grad(mlp.loss)(params, x, y)
        if state is None:  # it adds into its moments, so they must be batched from the start
            state = THEIRS.init(grads)
        updates, state = THEIRS.update(grads, state, inplace=False)
        params = torchopt.apply_updates(params, updates, inplace=False)
    return params


def in_a_loop(params, xs, ys):
    """TorchOpt's `FuncOptimizer`, which uses autograd and so takes one task at a time."""
    start = {name: p.detach().requires_grad_() for name, p in params.items()}
    total = 0
    for x, y in zip(xs, ys):
        optimizer, weights = torchopt.FuncOptimizer(THEIRS), start
        for _ in range(maml.INNER_STEPS):
            loss = mlp.loss(dict(weights), x[:10], y[:10])
            weights = dict(zip(start, optimizer.step(loss, tuple(weights.values()))))
        total = total + mlp.loss(weights, x[10:], y[10:]) / len(xs)
    return dict(zip(start, torch.autograd.grad(total, list(start.values()))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="add torch.compile, slow to start")
    contenders = {
        "funcopt, vmap": grad(maml.meta_loss),
        "TorchOpt, vmap": grad(functools.partial(maml.meta_loss, adapt=adapt_with_torchopt)),
        "TorchOpt, FuncOptimizer in a loop": in_a_loop,
    }
    if parser.parse_args().compile:
        contenders["funcopt, vmap, compiled"] = torch.compile(grad(maml.meta_loss), fullgraph=True)
    torch.manual_seed(0)
    inputs = mlp.init(*maml.WIDTHS), *maml.waves(16, 20)
    results = [fn(*inputs) for fn in contenders.values()]
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=1e-3, atol=1e-3)
    steps = {name: functools.partial(fn, *inputs) for name, fn in contenders.items()}
    times = common.time_in_turn(steps, rounds=15)
    rows = [(name, ms, times["TorchOpt, vmap"] / ms) for name, ms in times.items()]
    common.write_table("maml", ("16 tasks, 3 Adam steps", "ms", "Against TorchOpt, vmap"), rows)


if __name__ == "__main__":
    main()

"""`scan` beside a Python loop, and `custom_root` beside TorchOpt's.

python examples/benchmarks/unrolls.py [--parts scan root] [--steps 1000]

Each figure of `scan` is from a new process, whose peak is taken above that of a short run.
"""

import argparse
import functools
import subprocess
import sys
import time
import warnings
from pathlib import Path

import common
import startup
import torch
from torch.func import grad

import funcopt as fo

sys.path.append(str(Path(__file__).parents[1]))
import mlp

WIDTHS = 64, 256, 128, 10


def loop(f, carry, length, args):
    for _ in range(length):
        carry, _ = f(carry, None, *args)
    return carry, None


def final_loss(scan, steps, start, rate, x, y):
    def step(carry, _, rate):
        params, state = carry
        return fo.step(fo.adam(rate, eps=1e-3), params, grad(mlp.loss)(params, x, y), state), None

    (params, _), _ = scan(step, (start, fo.adam(rate).init(start)), length=steps, args=(rate,))
    return mlp.loss(params, x, y)


def derivative(way, fn, *inputs):
    """With respect to the first two inputs."""
    if way == "torch.func":
        return grad(fn, (0, 1))(*inputs)
    own = fo.tree.map(lambda x: x.detach().requires_grad_(), inputs[:2])
    fn(*own, *inputs[2:]).backward()
    return fo.tree.map(lambda x: x.grad, own)


def one_unroll(name, way, steps):
    """Seconds, bytes, and the derivative by the rate."""
    torch.manual_seed(0)
    inputs = mlp.init(*WIDTHS), torch.tensor(1e-5), torch.randn(32, 64), torch.randn(32, 10)
    run = functools.partial(final_loss, fo.scan if name == "scan" else loop)
    derivative(way, functools.partial(run, 4), *inputs)
    idle, start = startup.peak_bytes(), time.perf_counter()
    slope = derivative(way, functools.partial(run, int(steps)), *inputs)[1]
    return time.perf_counter() - start, startup.peak_bytes() - idle, slope.item()


def unrolls(steps):
    rows = []
    for way in ("autograd", "torch.func"):
        calls = [[sys.executable, __file__, "--one", x, way, str(steps)] for x in ("scan", "loop")]
        ours, theirs = ([*map(float, subprocess.check_output(x).split())] for x in calls)
        torch.testing.assert_close(ours[2], theirs[2], rtol=1e-3, atol=0)
        ratios = f"{ours[1] / theirs[1]:.3f}", ours[0] / theirs[0]
        rows.append([way, *ratios, ours[1] / 1e6, theirs[1] / 1e6, ours[0], theirs[0]])
    header = ["Under", "Peak over the loop's", "Time over it", "MB", "Its MB", "s", "Its s"]
    common.write_table("unrolls", header, rows)


def loss(params, x, y):
    """TorchOpt takes tuples."""
    names = [f"{i}.{kind}" for i in range(len(params) // 2) for kind in ("weight", "bias")]
    return mlp.loss(dict(zip(names, params)), x, y)


def proximal(params, start, pull, x, y):
    return loss(params, x, y) + pull / 2 * sum(
        (p - q).square().sum() for p, q in zip(params, start)
    )


def adapt(params, start, pull, x, y):
    for _ in range(10):
        grads = grad(proximal)(params, start, pull, x, y)
        params = tuple(p - 0.05 * g for p, g in zip(params, grads))
    return params


def implicit_maml():
    """One task, with the same ten steps as the solver, and each library's default linear solve."""
    import torchopt

    warnings.simplefilter("ignore", FutureWarning)
    solvers = {
        "funcopt": fo.custom_root(grad(proximal))(adapt),
        "TorchOpt": torchopt.diff.implicit.custom_root(grad(proximal), (1, 2))(adapt),
    }
    rows = []
    for widths in (1, 40, 40, 1), WIDTHS:
        torch.manual_seed(0)
        x, y = torch.randn(2, 20, widths[0]), torch.randn(2, 20, widths[-1])

        def outer(solver, start, pull, x=x, y=y):
            first = fo.tree.map(torch.detach, start)
            return loss(solver(first, start, pull, x[0], y[0]), x[1], y[1])

        inputs = tuple(mlp.init(*widths).values()), torch.tensor(4.0)
        steps = {
            name: functools.partial(derivative, "autograd", functools.partial(outer, x), *inputs)
            for name, x in solvers.items()
        }
        torch.testing.assert_close(*[step() for step in steps.values()], rtol=1e-2, atol=1e-4)
        first = fo.tree.map(torch.detach, inputs[0])
        steps["solver"] = functools.partial(adapt, first, *inputs, x[0], y[0])
        ours, theirs, same = common.time_in_turn(steps, 9, warm_up=1).values()
        ratios = [f"{(theirs - x) / (ours - x):.2f}x" for x in (0, same)]
        rows.append(["-".join(map(str, widths)), *ratios, ours, theirs, same])
    header = ["Widths", "Speed-up", "Without the solver", "ms", "TorchOpt, ms", "The solver, ms"]
    common.write_table("implicit_maml", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["scan", "root"], default=["scan", "root"])
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    if "scan" in args.parts:  # first, since a child process starts with its parent's peak
        unrolls(args.steps)
    if "root" in args.parts:
        implicit_maml()


if __name__ == "__main__":
    print(*one_unroll(*sys.argv[2:])) if sys.argv[1:2] == ["--one"] else main()

"""Clip to 1 + AdamW inside `torch.compile`: the time of a step, and the time to compile one.

python examples/benchmarks/compiled.py [--trees small gpt2] [--compile-trees small many]

The caches begin empty, and each compilation begins once Inductor has started. It includes the first
step, and so the building of funcopt's kernels. From 200 leaves on, only `fo.step` is timed.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import common
import step as peers
import torch

import funcopt as fo

Tensors = peers.Tensors


def donated(values: Tensors, grads: Tensors) -> Callable[[], object]:
    params, tx = peers.with_grads(values, grads), peers.chain()
    fused, state = fo.fuse(tx, donate=True), tx.init(params)

    @torch.compile(fullgraph=True, dynamic=False)
    def step() -> None:
        fused(params, {name: p.grad for name, p in params.items()}, state)

    return step


def pure(values: Tensors, grads: Tensors) -> Callable[[], object]:
    tx = peers.chain()
    compiled = torch.compile(lambda *args: fo.step(tx, *args), fullgraph=True, dynamic=False)
    run = [values, tx.init(values)]

    def step() -> None:
        run[:] = compiled(run[0], grads, run[1])

    return step


def foreach(values: Tensors, grads: Tensors) -> Callable[[], object]:
    return torch.compile(peers.torch_optim(values, grads, False, foreach=True)[0], dynamic=False)


def step_times(tree: str) -> list[object]:
    torch.compiler.reset()
    given = common.make_tree(tree, 0), common.make_tree(tree, 1)
    steps = {
        "torch": peers.torch_optim(*given, False, fused=True)[0],
        "fuse": peers.funcopt_fused(*given, False)[0],
        "compiled": donated(*given),
    }
    is_large = sum(x.numel() for x in given[0].values()) > 10**7
    times = common.time_in_turn(steps, rounds=7 if is_large else 30, repeats=1 if is_large else 20)
    return [tree, *times.values(), f"{times['torch'] / times['compiled']:.2f}x"]


def seconds_to_compile(make: Callable[..., Callable[[], object]], tree: str) -> float:
    torch.compiler.reset()
    step = make(common.make_tree(tree, 0), common.make_tree(tree, 1))
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def compile_times(tree: str, with_others: bool) -> list[object]:
    ours = seconds_to_compile(pure, tree)
    if not with_others:
        return [tree, ours, "", "", ""]
    others = [seconds_to_compile(make, tree) for make in (donated, foreach)]
    return [tree, ours, *others, f"{others[1] / ours:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="*", choices=common.TREES, default=["small", "gpt2"])
    parser.add_argument(
        "--compile-trees", nargs="*", choices=common.TREES, default=["small", "many"]
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if trees := args.compile_trees:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
            torch.compile(lambda x: x.sin() + 1)(torch.ones(9))
            rows = [compile_times(tree, len(common.TREES[tree]) < 200) for tree in trees]
            header = ["Tree", "fo.step, s", "Donated, s", "torch foreach, s", "torch over fo.step"]
            common.write_table("compile_time", header, rows)
        if args.trees:
            header = ["Tree", "torch fused, ms", "fuse, ms", "Compiled, ms", "torch over compiled"]
            common.write_table("compiled", header, [step_times(tree) for tree in args.trees])


if __name__ == "__main__":
    main()

"""Clip + AdamW: the first step, peak memory, and how both time and memory grow.

Each figure comes from a process of its own.

python examples/benchmarks/startup.py [first] [memory] [scaling]
"""

import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import common
import step
import torch

import funcopt as fo

OVER_NEEDED = "Over parameters + gradients + two moments"
common.TREES |= {
    "1,000 leaves of 1,024": common.TREES["many"],
    "10,000 leaves of 1,024": {f"leaf{i}": (8, 128) for i in range(10_000)},
    "100 leaves of 100,000": {f"leaf{i}": (100, 1000) for i in range(100)},
    "100 leaves of 1,000,000": {f"leaf{i}": (1000, 1000) for i in range(100)},
}


def first_step(tree: str, contender: str) -> float:
    values, grads = common.make_tree(tree, 0), common.make_tree(tree, 1)
    start = time.perf_counter()
    if contender == "fuse":
        step.funcopt_fused(values, grads, False)[0]()
    else:
        torch.compile(step.torch_optim(values, grads, False)[0])()
    return time.perf_counter() - start


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def steady(tree: str) -> tuple[float, float, float]:
    """Milliseconds a step, peak bytes above an idle process, and the bytes that must be held."""
    tx, warm = step.chain(), [torch.ones(64)]
    fo.fuse(tx, donate=True)(warm, [torch.ones(64)], tx.init(warm))
    idle = peak_bytes()
    params, grads = common.make_tree(tree, 0), common.make_tree(tree, 1)
    fused, run = fo.fuse(tx, donate=True), [params, tx.init(params)]

    def once() -> None:
        run[:] = fused(run[0], grads, run[1])

    milliseconds = common.time_in_turn({"fuse": once}, rounds=15)["fuse"]
    return milliseconds, peak_bytes() - idle, 4 * sum(x.nbytes for x in params.values())


def uncompiled_peak(tree: str, contender: str) -> tuple[float, float]:
    """Peak bytes above an idle process, and the bytes that must be held, for one of `step`'s."""
    make = step.CONTENDERS[contender][1]
    make({"w": torch.ones(64)}, {"w": torch.ones(64)}, False)[0]()
    idle = peak_bytes()
    # The contender makes its own copies, so these must take no memory.
    values = {name: torch.ones(()).expand(shape) for name, shape in common.TREES[tree].items()}
    once, _ = make(values, values, False)
    for _ in range(5):
        once()
    return peak_bytes() - idle, 4 * sum(x.nbytes for x in values.values())


def apart(*call: str, **environment: str):
    """Run one of the functions above in a new process."""
    command = [sys.executable, __file__, "--one", *call]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def first() -> None:
    rows = []
    for tree, contender in (("small", "fuse"), ("many", "fuse"), ("small", "torch.compile")):
        with tempfile.TemporaryDirectory() as cache:
            folders = {"TORCHINDUCTOR_CACHE_DIR": cache}
            if contender == "torch.compile":  # Inductor keeps its precompiled headers under TMPDIR
                folders["TMPDIR"] = cache
            times = [apart("first_step", tree, contender, **folders) for _ in ("cold", "warm")]
        rows.append([contender, tree, *times])
    common.write_table("first-step", ["", "Tree", "Cold cache, s", "Warm cache, s"], rows)


def footprint(name: str, trees: list[str]) -> None:
    rows = []
    for tree in trees:
        milliseconds, peak, needed = apart("steady", tree)
        rows.append([tree, milliseconds, peak / 1e6, f"{peak / needed:.3f}x"])
    common.write_table(name, ["Tree", "ms a step", "Peak MB", OVER_NEEDED], rows)


def memory() -> None:
    footprint("memory", ["gpt2"])
    rows = []
    for tree, contender in itertools.product(("small", "gpt2"), ("backend-torch", "foreach")):
        peak, needed = apart("uncompiled_peak", tree, contender)
        rows.append([tree, step.CONTENDERS[contender][0], peak / 1e6, f"{peak / needed:.3f}x"])
    common.write_table("memory-torch", ["Tree", "", "Peak MB", OVER_NEEDED], rows)


PARTS = {
    "first": first,
    "memory": memory,
    "scaling": lambda: footprint("scaling", [tree for tree in common.TREES if "leaves" in tree]),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measures = {"first_step": first_step, "steady": steady, "uncompiled_peak": uncompiled_peak}
        print(json.dumps(measures[sys.argv[2]](*sys.argv[3:])))
    elif set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    else:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()

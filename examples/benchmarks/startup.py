"""Clip + AdamW: the first step, peak memory, and how both time and memory grow.

Each figure comes from a process of its own. `again` times the first step of an optimizer that is
built anew with other hyperparameters, and `rules` that of the rules that take longest to compile.

python examples/benchmarks/startup.py [first] [again] [rules] [memory] [scaling]
"""

import functools
import itertools
import json
import os
import resource
import statistics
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


RULES = {
    "L-BFGS": lambda: fo.lbfgs(1e-3, linesearch=None),
    "L-BFGS, zoom line search": fo.lbfgs,
    "SOAP": lambda: fo.contrib.soap(1e-3),
    "Shampoo": lambda: fo.contrib.shampoo(1e-3),
    "GaLore": lambda: fo.contrib.galore(1e-3),
    "Muon": lambda: fo.contrib.muon(0.02),
    "Adafactor": lambda: fo.adafactor(1e-3),
    "SM3": lambda: fo.sm3(0.1),
    "Prodigy": fo.contrib.prodigy,
    "AdamW, 4 bits": lambda: fo.compact(fo.adamw(1e-3), 4),
}


def first_step_of_rule(name: str) -> float:
    def loss(params):
        return sum((x * x).sum() for x in params.values())

    tx, params = RULES[name](), common.make_tree("small", 0)
    state, grads = tx.init(params), fo.tree.scale(2.0, params)
    extra = {"value": loss(params), "grad": grads, "value_fn": loss} if "search" in name else {}
    start = time.perf_counter()
    fo.fuse(tx, donate=True)(params, grads, state, **extra)
    return time.perf_counter() - start


def task_chain(x):
    return fo.chain(fo.clip_by_global_norm(1 + x), fo.adamw(x, 0.9 - x, weight_decay=10 * x))


def task_fused(params, x):
    tx, grads = task_chain(x), {name: p.grad for name, p in params.items()}
    return functools.partial(fo.fuse(tx, donate=True), params, grads, tx.init(params))


# The last two make their state in their first step, as torch's optimizers do.
TASKS = {
    "fuse": task_fused,
    "fuse, tensor hyperparameters": lambda params, x: task_fused(params, torch.tensor(x)),
    "Optimizer, a chain": lambda params, x: fo.Optimizer(params.items(), task_chain(x)).step,
    "Optimizer, a factory": lambda params, x: (
        fo.Optimizer(
            params.items(), fo.adamw, lr=x, b1=0.9 - x, before=fo.clip_by_global_norm(1 + x)
        ).step
    ),
    "optim.AdamW": lambda params, x: (
        fo.optim.AdamW(params.values(), x, (0.9 - x, 0.999), max_grad_norm=1 + x).step
    ),
    "torch.optim.AdamW, fused, no clip": lambda params, x: (
        torch.optim.AdamW(params.values(), x, fused=True).step
    ),
}


def later_tasks(tree: str, contender: str) -> list[float]:
    """The median milliseconds of a task's first step, and of its fourth."""
    params = step.with_grads(common.make_tree(tree, 0), common.make_tree(tree, 1))
    tasks = []
    for task in range(22):
        once, times = TASKS[contender](params, 1e-3 * (1 + task)), []
        for _ in range(4):
            start = time.perf_counter()
            once()
            times.append(1e3 * (time.perf_counter() - start))
        tasks.append(times)
    return [statistics.median(times[k] for times in tasks[1:]) for k in (0, 3)]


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


def again() -> None:
    rows = []
    for tree, contender in itertools.product(("small", "many"), TASKS):
        new, usual = apart("later_tasks", tree, contender)
        rows.append([contender, tree, new, usual, f"{new / usual:.1f}x"])
    common.write_table("again", ["", "Tree", "First step, ms", "Steady step, ms", "Ratio"], rows)


def rules() -> None:
    rows = []
    for name in RULES:
        with tempfile.TemporaryDirectory() as cache:
            folders = {"TORCHINDUCTOR_CACHE_DIR": cache}
            rows.append([name, *[apart("first_step_of_rule", name, **folders) for _ in range(2)]])
    common.write_table("first-step-rules", ["Rule", "Cold cache, s", "Warm cache, s"], rows)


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
    "again": again,
    "rules": rules,
    "memory": memory,
    "scaling": lambda: footprint("scaling", [tree for tree in common.TREES if "leaves" in tree]),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    elif set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    else:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()

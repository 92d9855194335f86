"""AdamW through `fo.optim`, a factory and a finished chain, beside torch's fused AdamW.

python examples/benchmarks/optimizer_class.py [--rows clip new] [--trees six] [--fronts optim]

A cell has the speed-up over torch, and then the milliseconds.
"""

import copy
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import common
import step
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import funcopt as fo

GROUPS = 50
OPTIONS = {"lr": step.RATE, "weight_decay": step.DECAY}
Fronts = dict[str, Callable[..., Any]]
Row = dict[str, Any]  # for each contender, milliseconds or a finished cell


class TorchAdamW(torch.optim.AdamW):
    def __init__(self, params: Any, clip: bool = False, **mode: bool) -> None:
        super().__init__(params, **OPTIONS, **(mode or {"fused": True}))
        self.clipped = self.param_groups[0]["params"] if clip else None

    def clip_and_step(self) -> None:
        if self.clipped:
            torch.nn.utils.clip_grad_norm_(self.clipped, 1.0, foreach=True)
        self.step()


def drop_in(params: Any, clip: bool = False, **options: Any) -> Any:
    return fo.optim.AdamW(params, **OPTIONS, max_grad_norm=1.0 if clip else None, **options)


def factory(params: Any, clip: bool = False, **options: Any) -> Any:
    before = fo.clip_by_global_norm(1.0) if clip else None
    return fo.Optimizer(params, fo.adamw, **OPTIONS, before=before, **options)


def chain(params: Any, clip: bool = False, **options: Any) -> Any:
    tx = step.chain() if clip else fo.adamw(step.RATE, weight_decay=step.DECAY)
    return fo.Optimizer(params, tx, **options)


FRONTS: Fronts = {"torch": TorchAdamW, "optim": drop_in, "factory": factory, "chain": chain}


def named(tree: str) -> list[tuple[str, Any]]:
    return list(step.with_grads(common.make_tree(tree, 0), common.make_tree(tree, 1)).items())


def step_of(optimizer: Any) -> Callable[[], object]:
    return getattr(optimizer, "clip_and_step", optimizer.step)


def timed(tree: str, steps: dict[str, Callable[[], object]], **options: Any) -> Row:
    repeats = {"six": 50, "small": 10, "many": 5, "": 10}.get(tree, 1)
    return common.time_in_turn(steps, 15, repeats, **{"warm_up": 4} | options)


def traces(optimizer: Any) -> str:
    return re.findall(r"Traced (\d+)", optimizer.explain())[0]


def steady(tree: str, fronts: Fronts, clip: bool = True, renew: bool = False) -> Row:
    """If `renew`, each step gets new gradient tensors, which are made outside the time."""
    if tree == "gpt2" and len(fronts) > 2:  # in heats, to fit in 16 GB
        heats = {x: steady(tree, {k: fronts[k] for k in ("torch", x)}, clip, renew) for x in fronts
                 if x != "torch"}  # fmt: skip
        first = next(iter(heats.values()))
        return first | {x: row[x] * first["torch"] / row["torch"] for x, row in heats.items()}
    params = {name: dict(named(tree)) for name in fronts}
    steps = {name: step_of(make(params[name].items(), clip)) for name, make in fronts.items()}
    if clip:
        trees = common.make_tree(tree, 0), common.make_tree(tree, 1)
        steps["fuse"], fused = step.funcopt_fused(*trees, False)
        params["fuse"] = fused()

    def new_gradients(name: str) -> None:
        for p in params[name].values() if renew else ():
            p.grad = p.grad.clone()

    row = timed(tree, steps, before=new_gradients)
    for own in params.values():
        torch.testing.assert_close(own, params["torch"], rtol=1e-3, atol=1e-3)
    return row


def new(tree: str, fronts: Fronts, clip: bool = True) -> Row:
    def life(make: Callable[..., Any], params: Any) -> None:
        take_step = step_of(make(params, clip))
        for _ in range(10):
            take_step()

    lives = {k: lambda make=make, p=named(tree): life(make, p) for k, make in fronts.items()}  # noqa: B008
    return common.time_in_turn(lives, 15, 3)


def load(tree: str, fronts: Fronts) -> Row:
    optimizers = {name: make(named(tree), True) for name, make in fronts.items()}
    saved = {}

    def save(name: str) -> None:
        step_of(optimizers[name])()
        saved[name] = copy.deepcopy(optimizers[name].state_dict())

    def resume(name: str) -> None:
        optimizers[name].load_state_dict(saved[name])
        step_of(optimizers[name])()

    return common.time_in_turn({k: lambda k=k: resume(k) for k in fronts}, 7, before=save)


def in_backward(layers: str, fronts: Fronts) -> Row:
    """A whole iteration. torch's is the ordinary loop."""

    def loop(name: str, **options: bool) -> Callable[[], None]:
        model = torch.nn.Sequential(*[torch.nn.Linear(32, 32) for _ in range(int(layers))])
        optimizer, inputs = fronts[name](model.named_parameters(), **options), torch.randn(16, 32)

        def iterate() -> None:
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return iterate

    ours = [name for name in fronts if name != "torch"]
    loops = {name: loop(name, in_backward=True) for name in ours}
    row = timed("", loops | {f"{name} after": loop(name) for name in fronts})
    own = {x: f"; {row[f'{x} after'] / row[x]:.2f}x of its own ordinary loop" for x in ours}
    return {"torch": row["torch after"]} | {
        x: cell(row[x], row["torch after"]) + own[x] for x in ours
    }


def first_in_backward(layers: str, fronts: Fronts) -> Row:
    """The first iteration with four times the layers, over that with `layers`."""

    def first(name: str, count: int) -> float:
        model = torch.nn.Sequential(*[torch.nn.Linear(32, 32) for _ in range(count)])
        optimizer = fronts[name](model.named_parameters(), in_backward=True)
        run = {"": lambda: (model(torch.randn(16, 32)).sum().backward(), optimizer.step())}
        return common.time_in_turn(run, 1, warm_up=0)[""]

    counts = int(layers) - 1, int(layers) + 1, 4 * int(layers) + 4  # the first builds the kernels
    times = {name: [first(name, n) for n in counts] for name in fronts if name != "torch"}
    return {name: f"{b / a:.1f} times {common.figure(a)}" for name, (_, a, b) in times.items()}


def foreach(fronts: Fronts, params: Callable[[], Any]) -> dict[str, Callable[[], object]]:
    modes = {
        name: {"foreach": True} if name == "torch" else {"backend": "torch"} for name in fronts
    }
    return {name: make(params(), **modes[name]).step for name, make in fronts.items()}


def calls(tree: str, fronts: Fronts) -> Row:
    """On the meta device, which is treated as an accelerator. Reads of a number are left out."""
    counted: list[Any] = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
            counted.extend([func] * (func.namespace == "aten" and "_local_scalar" not in str(func)))
            return func(*args, **kw or {})

    def params() -> Any:
        values = {k: torch.empty(shape, device="meta") for k, shape in common.TREES[tree].items()}
        return step.with_grads(values, values).items()

    row = {}
    for name, take_step in foreach(fronts, params).items():
        take_step()
        take_step()
        counted.clear()
        with Counting():
            take_step()
        row[name] = f"{len(counted)} calls"
    return row


def groups(tree: str, fronts: Fronts) -> Row:
    """The time with many groups, whose rates change at each step, over that with one."""

    def scheduled(name: str, count: int) -> tuple[Any, Callable[[], None]]:
        params, clock = named(tree), itertools.count(1)
        optimizer = fronts[name]([{"params": params[k::count]} for k in range(count)])

        def take_step() -> None:
            rate = 1e-3 / next(clock)
            for k, group in enumerate(optimizer.param_groups, 1):
                group["lr"] = rate * k
            optimizer.step()

        return optimizer, take_step

    row = {}
    for name in fronts.keys() & {"optim", "factory"}:
        (_, one), (optimizer, many) = (scheduled(name, count) for count in (1, GROUPS))
        times = timed(tree, {"one": one, "many": many})
        row[name] = f"{times['many'] / times['one']:.2f} times one's; traces: {traces(optimizer)}"
    return row


def missing(tree: str, fronts: Fronts) -> Row:
    """Another half of the leaves has no gradient at each step."""
    params, grads = {name: named(tree) for name in fronts}, common.make_tree(tree, 1)
    optimizers = {name: make(params[name]) for name, make in fronts.items()}

    def drop_half(name: str) -> None:
        for (key, p), place in zip(params[name], torch.randperm(len(grads)).tolist()):
            p.grad = grads[key] if place % 2 else None

    return timed(tree, {k: x.step for k, x in optimizers.items()}, warm_up=10, before=drop_half)


def watching(tree: str, fronts: Fronts) -> Row:
    """The time with skipping and all norms, over that with the clip alone."""
    row = {}
    for name in fronts.keys() - {"torch"}:
        options = {"plain": {}, "watched": {"skip_spikes": 6.0, "track_norms": True}}
        times = timed(
            tree, {k: fronts[name](named(tree), True, **x).step for k, x in options.items()}
        )
        row[name] = f"{times['watched'] / times['plain']:.2f} times"
    return row


def other_class(name: str, tree: str, fronts: Fronts) -> Row:
    """With no clip, beside the faster of torch's two modes."""
    steps = {
        x: getattr(torch.optim, name)(named(tree), foreach=x == "foreach").step
        for x in ("foreach", "loop")
    }
    times = timed(tree, steps | {"optim": getattr(fo.optim, name)(named(tree)).step})
    return {"optim": times.pop("optim"), "torch": min(times.values())}


STEADY = ["six", "small", "many"]
ROWS: dict[str, tuple[str, Callable[[str, Fronts], Row], list[str]]] = {
    "clip": ("A step with a clip", steady, STEADY),
    "grads": ("The same, with new gradients", lambda *x: steady(*x, renew=True), STEADY),
    "plain": ("A step with no clip", lambda *x: steady(*x, clip=False), STEADY),
    "new": ("A new optimizer and ten steps with a clip", new, ["six"]),
    "new-plain": ("The same, with no clip", lambda *x: new(*x, clip=False), ["six"]),
    "load": ("`load_state_dict` and a step", load, ["many"]),
    "backward": ("An iteration with `in_backward`", in_backward, ["74"]),
    "first": ("Its first, with four times the layers", first_in_backward, ["74"]),
    "calls": ('`backend="torch"` and torch foreach, on meta', calls, ["gpt2"]),
    "foreach": (
        "The same two, on the CPU",
        lambda tree, fronts: timed(tree, foreach(fronts, lambda: named(tree))),
        ["small", "many", "medium"],
    ),
    "groups": (f"{GROUPS} groups", groups, ["small", "many"]),
    "watching": ("Skipping and all norms", watching, ["medium", "many"]),
    **{
        name: (name, functools.partial(other_class, name), ["small", "medium"])
        for name in ("NAdam", "RAdam", "Adamax", "Adadelta")
    },
    "missing": ("Half of the gradients missing", missing, ["many"]),
}


def cell(time: float, torchs: float) -> str:
    return f"{torchs / time:.2f}x ({time:.3g})"


def main() -> None:
    parser = common.parser(__doc__, [])
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--fronts", nargs="+", choices=[*FRONTS][1:], default=[*FRONTS][1:])
    args, lines = parser.parse_args(), []
    fronts = {name: FRONTS[name] for name in ("torch", *args.fronts)}
    for title, measure, trees in map(ROWS.__getitem__, args.rows):
        for tree in trees if trees[0].isdigit() else args.trees or trees:
            row = measure(tree, fronts)
            cells = [row.get(name, "") for name in (*args.fronts, "fuse")]
            cells = [x if isinstance(x, str) else cell(x, row["torch"]) for x in cells]
            lines.append([title, f"{tree} layers" if tree.isdigit() else tree, *cells])
            lines[-1].append(row.get("torch", ""))
    header = ["Measure", "Tree", *args.fronts, "`fuse`", "torch, ms"]
    common.write_table("optimizer_class", header, lines)


if __name__ == "__main__":
    main()

"""Clip to 1 + AdamW: the time of a step, beside torch.optim, optax, TorchOpt and the memory floor.

python examples/benchmarks/step.py [--trees small many] [--peers fused floor] [--device cuda]

On a GPU it also gives the share of a device copy's bandwidth that the fused step reaches.
pure_step.py times the forms that change no input.
"""

from collections.abc import Callable, Iterable
from typing import Any

import common
import torch

import funcopt as fo

RATE, DECAY = 1e-3, 0.1
STEP_WORDS, COPY_WORDS = 8, 2  # read or written, for each parameter
Tensors = dict[str, torch.Tensor]
Contender = tuple[Callable[[], object], Callable[[], Tensors] | None]  # a step, and its parameters


def chain(masked: bool = False) -> fo.GradientTransformation:
    mask = ~fo.match("*.bias") if masked else None
    return fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(RATE, weight_decay=DECAY, mask=mask))


def with_grads(values: Tensors, grads: Tensors) -> dict[str, Any]:
    params = common.parameters(values)
    for name, param in params.items():
        param.grad = grads[name].clone()
    return params


def funcopt_fused(
    values: Tensors, grads: Tensors, masked: bool, backend: str = "auto"
) -> Contender:
    params, tx = with_grads(values, grads), chain(masked)
    fused, state = fo.fuse(tx, donate=True, backend=backend), tx.init(params)

    def step() -> None:
        nonlocal state
        _, state = fused(params, {name: p.grad for name, p in params.items()}, state)

    return step, lambda: params


def funcopt_eager(values: Tensors, grads: Tensors, masked: bool) -> Contender:
    tx = chain(masked)
    run = [values, tx.init(values)]

    def step() -> None:
        with fo.eager():
            run[:] = fo.step(tx, run[0], grads, run[1])

    return step, lambda: run[0]


def torch_optim(values: Tensors, grads: Tensors, masked: bool, **mode: bool) -> Contender:
    params = with_grads(values, grads)
    leaves = list(params.values())
    plain = [p for name, p in params.items() if masked and name.endswith(".bias")]
    decayed = [p for name, p in params.items() if not (masked and name.endswith(".bias"))]
    groups = [{"params": decayed}, {"params": plain, "weight_decay": 0.0}][: 1 + bool(plain)]
    optimizer = torch.optim.AdamW(groups, RATE, weight_decay=DECAY, **mode)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(leaves, 1.0, foreach=True)
        optimizer.step()

    return step, lambda: params


def optax_jit(values: Tensors, grads: Tensors, masked: bool, donate: bool = True) -> Contender:
    import jax
    import numpy as np
    import optax

    mask = {name: not name.endswith(".bias") for name in values} if masked else None
    tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(RATE, weight_decay=DECAY, mask=mask))
    params, given = ({k: jax.numpy.array(v.numpy()) for k, v in t.items()} for t in (values, grads))
    run = [params, tx.init(params)]

    def update(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    jitted = jax.jit(update, donate_argnums=(0, 1) if donate else ())

    def step() -> None:
        run[:] = jax.block_until_ready(jitted(*run, given))

    return step, lambda: {k: torch.from_numpy(np.array(v)) for k, v in run[0].items()}


def torchopt_eager(values: Tensors, grads: Tensors, masked: bool) -> Contender:
    import torchopt

    mask = (lambda _: {name: not name.endswith(".bias") for name in values}) if masked else None
    tx = torchopt.chain(
        torchopt.clip_grad_norm(1.0), torchopt.adamw(RATE, weight_decay=DECAY, mask=mask)
    )
    run = [values, tx.init(values)]

    def step() -> None:  # not in place, like funcopt.step
        updates, state = tx.update(grads, run[1], params=run[0], inplace=False)
        run[:] = torchopt.apply_updates(run[0], updates, inplace=False), state

    return step, lambda: run[0]


def floor(values: Tensors, grads: Tensors, masked: bool) -> Contender:
    """Eight words a parameter over flat buffers: g read twice; p, m and v read and written."""
    g = torch.cat([x.flatten() for x in grads.values()])
    p, m, v = (torch.ones_like(g) for _ in range(3))

    def step() -> None:
        g.sum()
        m.add_(g)
        v.neg_()
        p.neg_()

    return step, None


def device_copy(values: Tensors, grads: Tensors, masked: bool) -> Contender:
    """A flat copy that moves as many words as a step, so both pay for one launch and one wait."""
    source = torch.cat([x.flatten() for x in values.values()]).repeat(STEP_WORDS // COPY_WORDS)
    target = torch.empty_like(source)
    return lambda: target.copy_(source), None


CONTENDERS: dict[str, tuple[str, Callable[..., Contender]]] = {
    "fuse": ("funcopt fuse", funcopt_fused),
    "floor": ("memory floor", floor),
    "copy": ("device copy", device_copy),
    "fused": ("torch fused", lambda *args: torch_optim(*args, fused=True)),
    "foreach": ("torch foreach", lambda *args: torch_optim(*args, foreach=True)),
    "backend-torch": ('funcopt backend="torch"', lambda *args: funcopt_fused(*args, "torch")),
    "optax": ("optax jit", optax_jit),
    "eager": ("funcopt eager", funcopt_eager),
    "torchopt": ("TorchOpt", torchopt_eager),
}
# Heats, so that the gpt2 tree fits in 16 GB. Each ratio is between peers of one heat.
HEATS = [
    ["fuse", "floor", "copy", "fused", "foreach", "optax"],
    ["backend-torch", "foreach"],
    ["eager", "torchopt"],
]
RATIOS = {  # the peers whose times a column divides, and its format
    "Speed-up over torch fused": ("fused", "fuse", "{:.2f}x"),
    'Speed-up of backend="torch" over torch foreach': ("foreach", "backend-torch", "{:.2f}x"),
    "Share of a copy's bandwidth": ("copy", "fuse", "{:.0%}"),
}
MAIN_TREES = ["gpt2", "small", "many"]
OTHER_TREES = ["mid-sized", "conv", "channels-last", "gpt2-masked", "small-masked"]


def check_agreement(contenders: Iterable[Contender]) -> None:
    first, *others = [params for _, params in contenders if params is not None]
    for other in others:
        torch.testing.assert_close(first(), other(), rtol=1e-3, atol=RATE / 4)


def measure(tree: str, peers: set[str], device: str) -> dict[str, float]:
    """Each contender's milliseconds in its first heat, and each of `RATIOS` that they give."""
    shapes = tree.removesuffix("-masked")
    values, grads = (
        {k: v.to(device) for k, v in common.make_tree(shapes, seed).items()} for seed in (0, 1)
    )
    large = sum(x.numel() for x in values.values()) > 5e6
    times: dict[str, float] = {}
    for heat in HEATS:
        names = [name for name in heat if name in peers or name == "fuse"]
        if set(names) <= set(times):
            continue
        made = {name: CONTENDERS[name][1](values, grads, shapes != tree) for name in names}
        steps = {name: step for name, (step, _) in made.items()}
        rounds = (5 if "eager" in names else 21) if large else 30
        new = common.time_in_turn(steps, rounds, repeats=1 if large else 10)
        ratios = {title: new[a] / new[b] for title, (a, b, _) in RATIOS.items() if {a, b} <= {*new}}
        times = new | ratios | times
        check_agreement(made.values())
        del made, steps
    return times


def plot(results: dict[str, dict[str, float]]) -> None:
    import matplotlib.pyplot as plt

    trees = [tree for tree in MAIN_TREES if tree in results]
    figure, panels = plt.subplots(1, len(trees), figsize=(11, 2.8), sharey=True, squeeze=False)
    for panel, tree in zip(panels[0], trees):
        shown = [n for n in ("fuse", "floor", "fused", "optax", "foreach") if n in results[tree]]
        colours = [{"fuse": "#d95f02", "floor": "#cccccc"}.get(n, "#607d8b") for n in shown]
        times = [results[tree][name] for name in shown]
        bars = panel.barh([CONTENDERS[name][0] for name in shown], times, color=colours)
        panel.bar_label(bars, [common.figure(t) for t in times], padding=3)
        sizes = [torch.Size(shape).numel() for shape in common.TREES[tree].values()]
        panel.set_title(f"{tree}: {len(sizes):,} leaves, {sum(sizes) / 1e6:.3g}M parameters")
        panel.set(xlabel="ms a step (less is better)", xlim=(0, max(times) * 1.18))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0][0].invert_yaxis()
    figure.suptitle(f"Clip + AdamW. {common.machine()}", fontsize=10)
    figure.tight_layout()
    figure.savefig(common.OUT / "step.png", dpi=110)


def main() -> None:
    trees = MAIN_TREES + OTHER_TREES
    parser = common.parser(__doc__, trees, choices=trees)
    parser.add_argument("--peers", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    on_cpu = torch.device(args.device).type == "cpu"
    peers = {*args.peers, "fused", "copy"} - {"copy" if on_cpu else "optax"}
    if "backend-torch" in peers:
        peers.add("foreach")
    results = {}
    for tree in args.trees:
        chosen = peers if tree in MAIN_TREES else peers & {"floor", "copy", "fused"}
        results[tree] = measure(tree, chosen, args.device)
    columns = [name for name in CONTENDERS if name in peers or name == "fuse"]
    ratios = [title for title in RATIOS if any(title in times for times in results.values())]
    rows = [
        [
            tree,
            *[RATIOS[title][2].format(times[title]) if title in times else "" for title in ratios],
            *[times.get(name, "") for name in columns],
        ]
        for tree, times in results.items()
    ]
    header = ["Tree", *ratios, *[CONTENDERS[name][0] for name in columns]]
    common.write_table("step", header, rows)
    if set(results) & set(MAIN_TREES):
        plot(results)


if __name__ == "__main__":
    main()

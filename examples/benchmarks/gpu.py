"""Donated steps on a CUDA device, beside torch.optim's and a device copy.

python examples/benchmarks/gpu.py [--trees gpt2 small]

A time runs from the call until the device is idle, so the host's work is in it. The share of the
bandwidth counts the fewest bytes that a step can move: its gradients once, or twice with a clip,
and its parameters and state in and out. Peak memory is what a step takes beyond those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import common
import torch

import funcopt as fo

RATE, DECAY = 1e-3, 0.1
Tensors = dict[str, torch.Tensor]


class Contender(NamedTuple):
    step: Callable[[], object]
    bytes: int = 0  # the fewest that it can move; 0 if arithmetic sets its time


Make = Callable[[Tensors], Contender]


def fused(
    tx: fo.GradientTransformation, reads: int = 2, dtype: torch.dtype = torch.float32
) -> Make:
    """`tx`, which must read its gradients so many times."""

    def make(values: Tensors) -> Contender:
        params = {name: x.to(dtype, copy=True) for name, x in values.items()}
        grads = {name: 0.02 * torch.randn_like(x) for name, x in params.items()}
        step, state = fo.fuse(tx, donate=True), tx.init(params)

        def run() -> None:
            nonlocal state
            _, state = step(params, grads, state)

        moved = reads * fo.tree.nbytes(grads) + 2 * fo.tree.nbytes((params, state))
        return Contender(run, moved if reads else 0)

    return make


def optimizer(cls: Any, clip: bool = False, **options: Any) -> Make:
    def make(values: Tensors) -> Contender:
        params = list(common.parameters(values).values())
        for param in params:
            param.grad = 0.02 * torch.randn_like(param)
        made = cls(params, lr=RATE, **options)

        def run() -> None:
            if clip:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            made.step()

        return Contender(run, 8 * fo.tree.nbytes(values))  # as clip + AdamW

    return make


ADAMW = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(RATE, weight_decay=DECAY))
HALF = torch.bfloat16
PLAIN = {
    "Clip + AdamW, `fuse`": fused(ADAMW),
    "Clip + AdamW, `optim.AdamW`": optimizer(fo.optim.AdamW, weight_decay=DECAY, max_grad_norm=1.0),
}
EIGHT = {"8-bit state": fused(fo.compact(ADAMW, 8))}
OTHERS = {
    "4-bit state": fused(fo.compact(ADAMW, 4)),
    "bfloat16, stochastic": fused(fo.chain(ADAMW, fo.round_stochastically(0)), 2, HALF),
    "bfloat16, compensated": fused(fo.chain(ADAMW, fo.compensate_rounding()), 2, HALF),
    "bfloat16, stochastic, 8-bit state": fused(
        fo.chain(fo.compact(ADAMW, 8), fo.round_stochastically(0)), 2, HALF
    ),
    "LAMB": fused(fo.lamb(RATE), 1),
}
ADAFACTOR = {"Adafactor": fused(fo.adafactor(RATE), 1)}
MUON = {
    "Muon": fused(fo.contrib.muon(RATE), 0),
    "Muon, iterating in bfloat16": fused(fo.contrib.muon(RATE, ns_dtype=HALF), 0),
}
PEERS = {
    "clip + fused AdamW": optimizer(torch.optim.AdamW, True, weight_decay=DECAY, fused=True),
    "Adafactor": optimizer(torch.optim.Adafactor),
    "Muon": optimizer(torch.optim.Muon),
}
TREES = {name: common.TREES[name] for name in ("gpt2", "small", "many")} | {
    "llama": common.llama_shapes(2048, 5632, 256, layers=4, tokens=32000),  # 39 leaves, 307M
    "gpt2-hidden": {
        name: shape
        for name, shape in common.TREES["gpt2"].items()
        if name.startswith("blocks") and len(shape) == 2
    },
}
HEATS = [
    ("gpt2", "clip + fused AdamW", PLAIN | EIGHT | OTHERS),
    ("small", "clip + fused AdamW", PLAIN),
    ("many", "clip + fused AdamW", PLAIN),
    ("llama", "clip + fused AdamW", PLAIN | EIGHT),
    ("gpt2", "Adafactor", ADAFACTOR),
    ("llama", "Adafactor", ADAFACTOR),
    ("gpt2-hidden", "Muon", MUON),
]


def bandwidth() -> float:
    """The bytes that a large copy reads and writes in a millisecond."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / common.time_in_turn({"": lambda: target.copy_(source)}, 21)[""]


def peak(step: Callable[[], object]) -> str:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return f"{(torch.cuda.max_memory_allocated() - before) / 1e6:,.0f}"


def heat(tree: str, peer: str, ours: dict[str, Make], rate: float) -> list[list[object]]:
    values = {name: 0.02 * torch.randn(shape, device="cuda") for name, shape in TREES[tree].items()}
    made = {name: make(values) for name, make in (ours | {"peer": PEERS[peer]}).items()}
    times = common.time_in_turn({name: x.step for name, x in made.items()}, rounds=7, repeats=5)
    return [
        [
            *(name, tree, times[name], peer, times["peer"], f"{times['peer'] / times[name]:.2f}x"),
            f"{made[name].bytes / times[name] / rate:.0%}" if made[name].bytes else "",
            f"{peak(made[name].step)}; {peak(made['peer'].step)}",
        ]
        for name in ours
    ]


def main() -> None:
    parser = common.parser(__doc__, list(TREES), choices=TREES)
    trees = parser.parse_args().trees
    if not torch.cuda.is_available():
        parser.exit(2, "This benchmark needs a CUDA device. step.py times the CPU.\n")
    rate = bandwidth()
    print(f"A copy on {torch.cuda.get_device_name()} moves {rate / 1e9:.2f} TB/s.\n")
    rows = [row for tree, *rest in HEATS if tree in trees for row in heat(tree, *rest, rate)]
    header = ["Step", "Tree", "ms", "torch's peer, in float32", "Its ms", "Speed-up"]
    header += ["Share of a copy's bandwidth", "Peak MB: ours; torch's"]
    common.write_table("gpu", header, rows)


if __name__ == "__main__":
    main()

"""Compact state, bfloat16 weights and a step inside backward: bytes, time and peak memory.

python examples/benchmarks/memory.py [--trees medium] [--parts speed 8bit peak gradients]

`ATEN_CPU_CAPABILITY=avx2` keeps torch's kernels and ours to AVX2. Each table says which ran.
The peers are bitsandbytes' and torchao's 8-bit AdamW, where they are installed.
"""

import importlib.util
import json
import subprocess
import sys
import weakref
from collections.abc import Callable
from typing import Any

import common
import startup
import step
import torch

import funcopt as fo

# The weights' dtype, the bits of the state, and the last stage.
RECIPES: dict[str, tuple[torch.dtype, int, fo.GradientTransformation]] = {
    "float32": (torch.float32, 32, fo.identity()),
    "float32, 8 bits": (torch.float32, 8, fo.identity()),
    "float32, 4 bits": (torch.float32, 4, fo.identity()),
    "compensated": (torch.bfloat16, 32, fo.compensate_rounding()),
    "compensated in bfloat16, first moment too": (
        torch.bfloat16,
        16,
        fo.compensate_rounding(carry_dtype=torch.bfloat16),
    ),
    "compensated in int8": (torch.bfloat16, 32, fo.compensate_rounding(carry_dtype=torch.int8)),
    "compensated in int8, 8 bits": (
        torch.bfloat16,
        8,
        fo.compensate_rounding(carry_dtype=torch.int8),
    ),
    "stochastic": (torch.bfloat16, 32, fo.round_stochastically(0)),
    "stochastic, 8 bits": (torch.bfloat16, 8, fo.round_stochastically(0)),
    "stochastic, 4 bits": (torch.bfloat16, 4, fo.round_stochastically(0)),
}
# The recipes that are also timed through `fo.optim.AdamW(state_bits=8)`, and its `rounding`.
ROUNDINGS = {
    "float32, 8 bits": "nearest",
    "stochastic, 8 bits": "stochastic",
    "compensated in int8, 8 bits": "compensated",
}
PEERS = {"bitsandbytes": "bitsandbytes.optim", "torchao": "torchao.optim"}


class Recipe:
    def __init__(self, name: str, tree: str) -> None:
        dtype, bits, last = RECIPES[name]
        moments = torch.bfloat16 if bits == 16 else None
        tx = fo.chain(
            fo.clip_by_global_norm(1.0),
            fo.adamw(step.RATE, weight_decay=step.DECAY, mu_dtype=moments),
        )
        tx = fo.chain(tx if bits >= 16 else fo.compact(tx, bits), last)
        shapes = common.TREES[tree].items()
        self.params, self.grads = (
            {k: torch.empty(shape, dtype=dtype).normal_(0, 0.02) for k, shape in shapes}
            for _ in range(2)
        )
        self.fused, self.state = fo.fuse(tx, donate=True), tx.init(self.params)

    def __call__(self) -> None:
        _, self.state = self.fused(self.params, self.grads, self.state)

    def bytes_each(self, *trees: Any) -> float:
        return fo.tree.nbytes(trees) / fo.tree.size(self.params)


def optimizer_class(name: str, tree: str) -> Callable[[], object]:
    dtype, rounding = RECIPES[name][0], ROUNDINGS[name]
    params = step.with_grads(common.make_tree(tree, 0, dtype), common.make_tree(tree, 1, dtype))
    options = {"weight_decay": step.DECAY, "max_grad_norm": 1.0, "rounding": rounding}
    return fo.optim.AdamW(params.values(), step.RATE, state_bits=8, **options).step


def peer(module: str, tree: str) -> Callable[[], None]:
    params = list(step.with_grads(common.make_tree(tree, 0), common.make_tree(tree, 1)).values())
    optimizer = importlib.import_module(module).AdamW8bit(
        params, step.RATE, weight_decay=step.DECAY
    )

    def once() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return once


def torch_fused(tree: str) -> Callable[[], object]:
    values, grads = common.make_tree(tree, 0), common.make_tree(tree, 1)
    return step.torch_optim(values, grads, False, fused=True)[0]


def speed(tree: str) -> list[list[object]]:
    theirs = torch_fused(tree)
    rows: list[list[object]] = []
    for name in RECIPES:
        ours = Recipe(name, tree)
        mine, base = common.time_in_turn({"ours": ours, "torch": theirs}, 15).values()
        sizes = ours.bytes_each(ours.state), ours.bytes_each(ours.params, ours.state)
        rows.append([tree, name, *sizes, mine, f"{base / mine:.2f}x"])
    return rows


def eight_bits(tree: str) -> list[list[object]]:
    theirs = torch_fused(tree)
    rows: list[list[object]] = []
    for name in ROUNDINGS:
        steps = {"torch": theirs, "fuse": Recipe(name, tree), "class": optimizer_class(name, tree)}
        base, *ours = common.time_in_turn(steps, 9).values()
        rows.append([tree, name, base, *[f"{base / x:.2f}x" for x in ours]])
    return rows


def peers(tree: str) -> list[list[object]]:
    steps = {name: peer(x, tree) for name, x in PEERS.items() if importlib.util.find_spec(name)}
    times = common.time_in_turn({"funcopt": Recipe("float32, 8 bits", tree), **steps}, 3, warm_up=1)
    return [[tree, name, x, f"{x / times['funcopt']:.1f}x"] for name, x in times.items()]


def peak_of(name: str, tree: str) -> float:
    """Peak bytes of `init` and some steps, over those of parameters, gradients and state."""
    Recipe(name, "small")()
    idle, ours = startup.peak_bytes(), Recipe(name, tree)
    for _ in range(3):
        ours()
    return (startup.peak_bytes() - idle) / fo.tree.nbytes((ours.params, ours.grads, ours.state))


def peak(tree: str) -> list[list[object]]:
    rows: list[list[object]] = []
    for name in ("float32, 8 bits", "compensated in int8, 8 bits", "stochastic, 4 bits"):
        done = subprocess.run(
            [sys.executable, __file__, "--one", name, tree], stdout=subprocess.PIPE, check=True
        )
        rows.append([tree, name, f"{json.loads(done.stdout):.3f}x"])
    return rows


def gradients(_: str) -> list[list[object]]:
    """The most bytes of gradients alive at one time, on a GPT of 12 layers."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True)
    rows: list[list[object]] = []
    for in_backward in (False, True):
        model = torch.nn.TransformerEncoder(layer, 12)
        params, seen, held = list(model.parameters()), [], [0]

        def note(p: Any, seen: list[Any] = seen, held: list[int] = held) -> None:
            seen.append(weakref.ref(p.grad))
            held.append(fo.tree.nbytes([x() for x in seen]))

        for p in params:
            p.register_post_accumulate_grad_hook(note)
        optimizer = fo.optim.AdamW(params, in_backward=in_backward)
        model(torch.randn(4, 64, 256)).square().mean().backward()
        optimizer.step()
        rows.append(
            [in_backward, max(held) / 1e6, sum(sorted(p.nbytes for p in params)[-2:]) / 1e6]
        )
    return rows


PARTS = {
    "speed": (
        speed,
        ["Tree", "Recipe", "State, bytes", "With weights", "ms", "Over torch fused + clip"],
    ),
    "8bit": (eight_bits, ["Tree", "Recipe", "torch fused + clip, ms", "fuse", "fo.optim.AdamW"]),
    "peers": (peers, ["Tree", "Clip + 8-bit AdamW", "ms", "Time over funcopt's"]),
    "peak": (peak, ["Tree", "Recipe", "Peak over parameters + gradients + state"]),
    "gradients": (
        gradients,
        ["in_backward", "Most MB of gradients", "MB of the two largest leaves"],
    ),
}


def main() -> None:
    parser = common.parser(__doc__, ["gpt2", "conv"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    # A child process starts with its parent's peak, so that part must come while ours is small.
    for part in sorted(args.parts, key=lambda part: part != "peak"):
        measure, header = PARTS[part]
        common.write_table(
            f"memory_{part}", header, [x for tree in args.trees for x in measure(tree)]
        )


if __name__ == "__main__":
    print(peak_of(*sys.argv[2:])) if sys.argv[1:2] == ["--one"] else main()

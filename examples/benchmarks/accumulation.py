"""What accumulating, guarding and compensated bfloat16 cost on the tuned path.

python examples/benchmarks/accumulation.py [--trees small] [--parts window guard bfloat16]
"""

from collections.abc import Callable
from typing import Any

import common
import optree
import step
import torch

import funcopt as fo


class Stepper:
    """A fused chain with its own parameters and state."""

    def __init__(self, tx: fo.GradientTransformation, values: step.Tensors, grads: step.Tensors):
        self.params, self.grads = common.parameters(values), grads
        self.state, self.fused = tx.init(self.params), fo.fuse(tx, donate=True)

    def __call__(self, **extra: Any) -> None:
        _, self.state = self.fused(self.params, self.grads, self.state, **extra)


def trees(tree: str, dtype: torch.dtype = torch.float32) -> list[step.Tensors]:
    return [common.make_tree(tree, seed, dtype) for seed in (0, 1)]


def timed(tree: str, steps: dict[str, Callable[[], object]]) -> list[float]:
    return list(common.time_in_turn(steps, 21, repeats=1 if tree == "gpt2" else 20).values())


def window(tree: str) -> list[list[object]]:
    run = Stepper(fo.accumulate(step.chain(), 2**30), *trees(tree))
    count = torch.tensor(1000)
    adds, closes = timed(
        tree, {"adds": lambda: run(count=count), "closes": lambda: run(count=count, flush=True)}
    )
    return [[tree, adds, closes, f"{adds / closes:.2f}x"]]


def guard(tree: str) -> list[list[object]]:
    values, grads = trees(tree)
    guarded = Stepper(fo.apply_if_finite(step.chain()), values, grads)
    plain = Stepper(step.chain(), values, grads)
    ours, base = timed(tree, {"guarded": guarded, "plain": plain})
    torch.testing.assert_close(guarded.params, plain.params)
    return [[tree, ours, base, f"{ours / base:.2f}x"]]


def bytes_a_parameter(params: step.Tensors, state: Any) -> str:
    total = sum(x.nbytes for x in optree.tree_leaves((params, state)))
    return f"{total / sum(p.numel() for p in params.values()):.0f}"


def bfloat16(tree: str) -> list[list[object]]:
    values, grads = trees(tree, torch.bfloat16)
    steps: dict[str, Callable[[], object]] = {}
    sizes = []
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        adamw = fo.adamw(step.RATE, mu_dtype=dtype, weight_decay=step.DECAY)
        run = Stepper(fo.chain(adamw, fo.compensate_rounding(carry_dtype=dtype)), values, grads)
        steps[f"funcopt, compensated; carry and first moment in {name}"] = run
        sizes.append(bytes_a_parameter(run.params, run.state))
    for name, dtype in (("bfloat16, which loses small updates", None), ("float32", torch.float32)):
        params = step.with_grads(*({k: x.to(dtype) for k, x in t.items()} for t in (values, grads)))
        theirs = torch.optim.AdamW(params.values(), step.RATE, weight_decay=step.DECAY, fused=True)
        theirs.step()
        steps[f"torch fused, all in {name}"] = theirs.step
        sizes.append(bytes_a_parameter(params, list(theirs.state.values())))
    return [[tree, *row] for row in zip(steps, timed(tree, steps), sizes)]


PARTS = {
    "window": (window, ["Micro-step that only adds, ms", "One that also steps, ms", "Ratio"]),
    "guard": (guard, ["Guard + clip + AdamW, ms", "Clip + AdamW, ms", "Ratio"]),
    "bfloat16": (bfloat16, ["AdamW", "ms", "Bytes a parameter, with its state"]),
}


def main() -> None:
    parser = common.parser(__doc__, ["gpt2", "small"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    for part in args.parts:
        measure, header = PARTS[part]
        rows = [row for tree in args.trees for row in measure(tree)]
        common.write_table(f"accumulation_{part}", ["Tree", *header], rows)


if __name__ == "__main__":
    main()

"""`fo.optim.AdamW` beside torch's: with and without a clip, groups, and missing gradients.

python examples/benchmarks/drop_in.py [--trees small]
"""

import itertools
import re
from collections.abc import Callable
from typing import Any

import common
import step
import torch

import funcopt as fo

GROUPS = 50


def leaves(tree: str) -> list[torch.Tensor]:
    return list(step.with_grads(common.make_tree(tree, 0), common.make_tree(tree, 1)).values())


def timed(tree: str, steps: dict[str, Callable[[], object]]) -> list[float]:
    return list(common.time_in_turn(steps, 15, 1 if tree == "gpt2" else 10, warm_up=6).values())


def traces(optimizer: Any) -> str:
    return re.findall(r"Traced (\d+)", optimizer.explain())[0]


def against_torch(tree: str) -> list[object]:
    values, grads = common.make_tree(tree, 0), common.make_tree(tree, 1)
    ours, options = step.with_grads(values, grads), {"weight_decay": step.DECAY}
    theirs, their_params = step.torch_optim(values, grads, False, fused=True)
    clipping = fo.optim.AdamW(ours.values(), step.RATE, max_grad_norm=1.0, **options)
    clipped = timed(tree, {"ours": clipping.step, "torch": theirs})
    torch.testing.assert_close(ours, their_params(), rtol=1e-3, atol=1e-3)
    del ours, theirs, their_params, clipping
    makers = {
        "ours": fo.optim.AdamW,
        "default": torch.optim.AdamW,
        "fused": lambda params: torch.optim.AdamW(params, fused=True),
    }
    plain = timed(tree, {name: make(leaves(tree)).step for name, make in makers.items()})
    ratios = [f"{time / plain[0]:.2f}x" for time in plain[1:]]
    return [tree, clipped[0], f"{clipped[1] / clipped[0]:.2f}x", plain[0], *ratios]


def scheduled(make: Callable[[Any], Any], tree: str, count: int) -> tuple[Any, Callable[[], None]]:
    params, clock = leaves(tree), itertools.count(1)
    optimizer = make([{"params": params[k::count]} for k in range(count)])

    def take_step() -> None:
        rate = 1e-3 / next(clock)
        for k, group in enumerate(optimizer.param_groups, 1):
            group["lr"] = rate * k
        optimizer.step()

    return optimizer, take_step


def with_groups(tree: str) -> list[list[object]]:
    makers = {
        "optim.AdamW": fo.optim.AdamW,
        "Optimizer(groups, adamw)": lambda groups: fo.Optimizer(groups, fo.adamw, lr=1e-3),
    }
    rows: list[list[object]] = []
    for name, make in makers.items():
        (_, one), (optimizer, many) = (scheduled(make, tree, count) for count in (1, GROUPS))
        times = timed(tree, {"one": one, "many": many})
        rows.append([tree, name, *times, f"{times[1] / times[0]:.2f}x", traces(optimizer)])
    return rows


def with_missing_gradients() -> list[object]:
    """Setting `.grad` is left out of the time."""
    optimizers = fo.optim.AdamW(leaves("many")), torch.optim.AdamW(leaves("many"), fused=True)
    grads, times = [p.grad for p in leaves("many")], []
    for _ in range(100):
        kept = (torch.randperm(len(grads)) % 2 == 0).tolist()
        for optimizer in optimizers:
            for p, grad, keep in zip(optimizer.param_groups[0]["params"], grads, kept):
                p.grad = grad if keep else None
        steps = {str(k): optimizer.step for k, optimizer in enumerate(optimizers)}
        times.append(list(common.time_in_turn(steps, 1, warm_up=0).values()))
    ours, theirs = torch.tensor(times).median(0).values.tolist()
    return [ours, theirs, f"{theirs / ours:.2f}x", traces(optimizers[0])]


def main() -> None:
    trees = common.parser(__doc__, step.MAIN_TREES).parse_args().trees
    header = ["Tree", "With a clip, ms", "Over torch fused + clip", "With none, ms"]
    header += ["Over torch's default", "Over torch fused"]
    common.write_table("drop_in", header, [against_torch(tree) for tree in trees])
    header = ["Tree", "Optimizer", "One group, ms", f"{GROUPS} groups, ms", "Ratio", "Traces"]
    common.write_table("drop_in_groups", header, [x for tree in trees for x in with_groups(tree)])
    header = ["funcopt, ms", "torch fused, ms", "Speed-up", "Traces in 100 steps"]
    common.write_table("drop_in_missing", header, [with_missing_gradients()])


if __name__ == "__main__":
    main()

"""Clip to 1 + AdamW: `fo.Optimizer` beside bare `fuse` and torch's fused AdamW.

python examples/benchmarks/optimizer_class.py [--trees small]
"""

import common
import step
import torch

import funcopt as fo


def measure(tree: str) -> dict[str, float]:
    values, grads = common.make_tree(tree, 0), common.make_tree(tree, 1)
    params = step.with_grads(values, grads)
    bare, bare_params = step.funcopt_fused(values, grads, False)
    steps = {
        "Optimizer": fo.Optimizer(params, step.chain()).step,
        "fuse": bare,
        "torch": step.torch_optim(values, grads, False, fused=True)[0],
    }
    times = common.time_in_turn(steps, 21, repeats=1 if tree == "gpt2" else 20)
    torch.testing.assert_close(params, bare_params())
    return times


def main() -> None:
    parser = common.parser(__doc__, step.MAIN_TREES)
    rows = []
    for tree in parser.parse_args().trees:
        ours, bare, theirs = measure(tree).values()
        rows.append([tree, ours, bare, theirs, f"{ours / bare:.2f}x", f"{theirs / ours:.2f}x"])
    header = ["Tree", "Optimizer, ms", "fuse, ms", "torch fused, ms"]
    common.write_table(
        "optimizer_class", [*header, "Time over fuse's", "Speed-up over torch fused"], rows
    )


if __name__ == "__main__":
    main()

"""Clip to 1 + AdamW with no input changed, beside torch's foreach step and optax with no donation.

python examples/benchmarks/pure_step.py [--trees small medium conv]
"""

import common
import step

import funcopt as fo


def pure(values: step.Tensors, grads: step.Tensors, in_two_calls: bool) -> step.Contender:
    tx = step.chain()
    params, state = values, tx.init(values)

    def one_call() -> None:
        nonlocal params, state
        params, state = fo.step(tx, params, grads, state)

    def two_calls() -> None:
        nonlocal params, state
        updates, state = tx.update(grads, state, params)
        params = fo.apply_updates(params, updates)

    return two_calls if in_two_calls else one_call, lambda: params


STEP, UPDATE, FOREACH, OPTAX = "fo.step", "update + apply_updates", "torch foreach", "optax jit"
RATIOS = [(ours, peer) for ours in (STEP, UPDATE) for peer in (FOREACH, OPTAX)]


def measure(tree: str) -> dict[str, float]:
    values, grads = (common.make_tree(tree, seed) for seed in (0, 1))
    made = {
        STEP: pure(values, grads, in_two_calls=False),
        UPDATE: pure(values, grads, in_two_calls=True),
        "fuse, donated": step.funcopt_fused(values, grads, masked=False),
        FOREACH: step.torch_optim(values, grads, masked=False, foreach=True),
        OPTAX: step.optax_jit(values, grads, masked=False, donate=False),
    }
    large = sum(x.numel() for x in values.values()) > 5e6
    steps = {name: one for name, (one, _) in made.items()}
    times = common.time_in_turn(steps, rounds=11, repeats=2 if large else 20)
    step.check_agreement(made.values())
    return times


def main() -> None:
    trees = ["small", "medium", "conv", "many", "mid-sized", "channels-last"]  # gpt2 takes 16 GB
    results = {tree: measure(tree) for tree in common.parser(__doc__, trees).parse_args().trees}
    rows = [
        [tree, *[f"{times[peer] / times[ours]:.2f}x" for ours, peer in RATIOS], *times.values()]
        for tree, times in results.items()
    ]
    names = next(iter(results.values()))
    header = ["Tree", *[f"{ours} over {peer}" for ours, peer in RATIOS], *names]
    common.write_table("pure_step", header, rows)


if __name__ == "__main__":
    main()

"""Muon and SOAP beside torch's and heavyball's, and what a weight average adds to a step.

python examples/benchmarks/matrices.py [--trees small medium] [--parts muon soap average]

Muon and SOAP get the hidden matrices of a tree. torch's Muon always multiplies in bfloat16, so for
the row in float32 its one cast is turned into a copy. A SOAP step is the mean over ten, of which
one refreshes the bases.
"""

import functools
from unittest import mock

import common
import torch

import funcopt as fo

EVERY = 10


def hidden(tree: str, seed: int) -> dict[str, torch.Tensor]:
    leaves = common.make_tree(tree, seed).items()
    return {name: x for name, x in leaves if x.ndim == 2 and name.startswith("blocks")}


def ours(tx, values, batches):
    """A function that steps once for each batch of gradients."""
    params = {name: x.clone() for name, x in values.items()}
    step, state = fo.fuse(tx, donate=True), tx.init(params)

    def run():
        nonlocal state
        for grads in batches:
            state = step(params, grads, state)[1]

    return run


def theirs(make, values, batches):
    params = common.parameters(values)
    optimizer = make(list(params.values()))

    def run():
        for grads in batches:
            for name, p in params.items():
                p.grad = grads[name]
            optimizer.step()

    return run


def muon(tree: str):
    values, batches = hidden(tree, 0), [hidden(tree, 1)]
    make = functools.partial(fo.contrib.muon, 1e-3, weight_decay=0.1, debias=False)
    peer = theirs(torch.optim.Muon, values, batches)
    with mock.patch.object(torch.Tensor, "bfloat16", lambda x: x.clone()):
        yield "Muon, float32", "torch.optim.Muon", ours(make(), values, batches), peer, 1
    if tree == "small":  # a CPU with no bfloat16 products takes minutes on larger ones
        narrow = ours(make(ns_dtype=torch.bfloat16), values, batches)
        yield "Muon, bfloat16", "torch.optim.Muon", narrow, peer, 1


def soap(tree: str):
    import heavyball

    values, batches = hidden(tree, 0), [hidden(tree, seed) for seed in range(1, EVERY + 1)]
    options = {"betas": (0.95, 0.95), "precondition_frequency": EVERY, "max_precond_dim": 8192}
    # It writes to the gradients, so it gets its own.
    copies = [{name: x.clone() for name, x in grads.items()} for grads in batches]
    peer = theirs(lambda p: heavyball.SOAP(p, 1e-3, merge_dims=False, **options), values, copies)
    own = ours(fo.contrib.soap(1e-3, weight_decay=0.01), values, batches)
    yield "SOAP", "heavyball", own, peer, EVERY


def average(tree: str):
    values, batches = common.make_tree(tree, 0), [common.make_tree(tree, 1)]
    plain = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(1e-3))
    averaged = ours(fo.chain(plain, fo.average_weights(0.999)), values, batches)
    yield "Clip, AdamW, average", "No average", averaged, ours(plain, values, batches), 1


PARTS = {"muon": muon, "soap": soap, "average": average}


def main(argv=None) -> None:
    parser = common.parser(__doc__, ["small", "medium"], ["small", "medium", "gpt2"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args, rows = parser.parse_args(argv), []
    for part in args.parts:
        for tree in ["gpt2"] if part == "average" else args.trees:
            for name, peer, own, other, steps in PARTS[part](tree):
                rounds = 15 if tree == "small" or part == "average" else 3
                times = common.time_in_turn({"own": own, "other": other}, rounds)
                ratio = f"{times['other'] / times['own']:.2f}x"
                rows.append([name, tree, times["own"] / steps, peer, times["other"] / steps, ratio])
    common.write_table("matrices", ["Step", "Tree", "ms", "Beside", "Its ms", "Speed-up"], rows)


if __name__ == "__main__":
    main()

"""Sweep the learning rate over an ensemble of networks under one `vmap`, and time a loop too."""

import time

import mlp
import options
import plots
import torch
from torch.func import grad, vmap
from tqdm import tqdm

import funcopt as fo

X = torch.linspace(-3, 3, 64)[:, None]
Y = (2 * X).sin()


def train(params, rate, steps):
    """One member's final loss. The rate is a 0-d tensor, so `vmap` can batch it."""
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adam(fo.cosine_decay_schedule(rate, steps)))
    state, step = tx.init(params), fo.fuse(tx)  # fo.step would run one such small net as written
    for _ in range(steps):
        params, state = step(params, grad(mlp.loss)(params, X, Y), state)
    return mlp.loss(params, X, Y)


def main(argv=None):
    args = options.parser(__doc__, rates=9, seeds=4, steps=150).parse_args(argv)

    torch.manual_seed(0)
    rates = torch.logspace(-4, 0, args.rates)
    members = [mlp.init(1, 32, 32, 1) for _ in range(args.seeds)]
    stacked = fo.tree.map(lambda *leaves: torch.stack(leaves), *members)
    sweep = vmap(vmap(train, in_dims=(0, None, None)), in_dims=(None, 0, None))
    sweep(stacked, rates, 2)  # so that neither side pays for imports or kernels
    train(members[0], rates[0], 2)

    start = time.perf_counter()
    losses = sweep(stacked, rates, args.steps)
    middle = time.perf_counter()
    progress = tqdm(rates, "The same runs in a loop")
    looped = torch.tensor([[train(m, rate, args.steps) for m in members] for rate in progress])
    together, in_turn = middle - start, time.perf_counter() - middle
    print(f"{losses.numel()} runs: {together:.2f} s under vmap, {in_turn:.2f} s in a loop")
    print(f"Best rate: {rates[losses.log().mean(1).argmin()]:.2g}")

    figure, axes = plots.panels()
    axes.loglog(rates, losses, "o", color="C0", alpha=0.35)
    axes.loglog(rates, losses.log().mean(1).exp(), color="C0", label="geometric mean of the seeds")
    axes.set(title=f"{losses.numel()} runs in one vmap", xlabel="peak rate", ylabel="final loss")
    plots.save(figure, args.out / "ensemble_sweep.png")
    return losses, looped


if __name__ == "__main__":
    main()

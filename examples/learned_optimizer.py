"""Meta-train an optimizer: a small network turns each element's moments into its step.

The meta-gradient goes through whole runs, by `fo.scan`. --horizon is the number of steps in a run.
Metz et al., "Understanding and correcting pathologies in the training of learned optimizers", 2019.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlp
import options
import plots
import torch
from torch.func import grad_and_value, vmap
from tqdm import trange

import funcopt as fo


class Moments(NamedTuple):
    count: Any
    mean: Any
    square: Any


@dataclass(frozen=True)
class Learned(fo.Rule):
    network: dict
    State = Moments

    def update_leaf(self, grad, param, count, mean, square):
        mean, square = 0.8 * mean + 0.2 * grad, 0.9 * square + 0.1 * grad**2
        size = (square + 1e-6).sqrt()
        age = (count / 10).tanh().expand_as(grad)
        features = torch.stack([grad / size, mean / size, size.log() / 5, age], -1)
        of_grad, of_mean, log_rate = mlp.predict(self.network, features).unbind(-1)
        direction = (of_grad * grad + (1 + of_mean) * mean) / size
        return -0.01 * log_rate.exp() * direction, mean, square


def tasks(count, horizon):
    """For each, a start and batches of a regression with weights of its own."""
    x = torch.randn(count, horizon, 32, 4)
    starts = vmap(lambda _: mlp.init(4, 8, 1), randomness="different")(x)
    return starts, x, (x @ torch.randn(count, 1, 4, 1)).tanh()


def log_losses(make, settings, batch):
    """The mean over tasks of the log of the loss, at each step of `make(settings)`."""

    def train_step(carry, data, settings):
        params, state = carry
        grads, loss = grad_and_value(mlp.loss)(params, *data)
        return fo.step(make(settings), params, grads, state), loss.log()

    def run(start, x, y):
        first = start, make(settings).init(start)
        return fo.scan(train_step, first, (x, y), args=(settings,))[1]

    return vmap(run)(*batch).mean(0)


def main(argv=None):
    args = options.parser(__doc__, horizon=40, steps=100).parse_args(argv)

    torch.manual_seed(0)
    network, unseen = fo.tree.scale(0.3, mlp.init(4, 16, 3)), tasks(64, args.horizon)
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adam(fo.cosine_decay_schedule(0.03, args.steps)))
    state, curves = tx.init(network), {"at first": log_losses(Learned, network, unseen)}
    meta_gradient = torch.func.grad(lambda *x: log_losses(Learned, *x).mean())
    for _ in trange(args.steps, mininterval=0.5):
        grads = meta_gradient(network, tasks(16, args.horizon))
        network, state = fo.step(tx, network, grads, state)
    curves["learned"] = log_losses(Learned, network, unseen)
    adams = [log_losses(fo.adam, rate, unseen) for rate in (0.01, 0.03, 0.1, 0.3)]
    curves["Adam at its best rate"] = min(adams, key=torch.mean)

    figure, axes = plots.panels()
    for name, curve in curves.items():
        print(f"Mean log loss on new tasks, {name}: {curve.mean():.2f}")
        axes.semilogy(curve.exp(), label=name)
    axes.set(title="New tasks", xlabel="step", ylabel="loss")
    plots.save(figure, args.out / "learned_optimizer.png")
    return curves["at first"].mean(), curves["learned"].mean()


if __name__ == "__main__":
    main()

"""Tune a weight decay for each feature of a logistic regression, by implicit gradients.

Only the first ten of 100 features bear on the label. `fo.custom_root` differentiates the loss on
held-out data through the trained weights, with no record of the training.
Lorraine, Vicol and Duvenaud, "Optimizing Millions of Hyperparameters by Implicit
Differentiation", 2020.
"""

import options
import plots
import torch
import torch.nn.functional as F
from torch.func import grad
from tqdm import trange

import funcopt as fo

FEATURES, USEFUL = 100, 10


def sample(count):
    x = torch.randn(count, FEATURES)
    return x, x[:, :USEFUL].sum(-1).sigmoid().bernoulli()


def loss(w, x, y):
    return F.binary_cross_entropy_with_logits(x @ w, y)


def objective(w, log_decays, data):
    return loss(w, *data) + (log_decays.exp() * w**2).sum() / 2


@fo.custom_root(grad(objective))
def train(w, log_decays, data):
    tx = fo.adam(fo.cosine_decay_schedule(0.1, 100))
    state = tx.init(w)
    for _ in range(100):
        w, state = fo.step(tx, w, grad(objective)(w, log_decays, data), state)
    return w


def main(argv=None):
    args = options.parser(__doc__, steps=30).parse_args(argv)

    torch.manual_seed(0)
    training, held_out, test = sample(150), sample(1000), sample(10_000)

    def loss_on(data, log_decays):
        return loss(train(torch.zeros(FEATURES), log_decays, training), *data)

    flat = [torch.full((FEATURES,), x) for x in (-6.0, -5.0, -4.0, -3.0, -2.0)]
    best_flat = log_decays = min(flat, key=lambda x: loss_on(held_out, x))
    tx = fo.adam(0.2)
    state = tx.init(log_decays)
    for _ in trange(args.steps, mininterval=0.5):
        slope = grad(loss_on, 1)(held_out, log_decays)
        log_decays, state = fo.step(tx, log_decays, slope, state)
    before, after = (loss_on(test, x).item() for x in (best_flat, log_decays))
    print(f"Test loss: {before:.3f} with the best single decay, {after:.3f} with one a feature")

    figure, axes = plots.panels()
    axes.semilogy(best_flat.exp(), "--", label="best single decay")
    axes.semilogy(log_decays.exp(), ".", label="tuned")
    axes.set(title="Weight decay", xlabel="feature")
    plots.save(figure, args.out / "tune_decay.png")
    return before, after


if __name__ == "__main__":
    main()

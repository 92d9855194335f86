"""MAML on sinusoids: learn weights from which a few Adam steps fit any new wave.

Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks", 2017.
benchmarks/meta_gradient.py times the meta-gradient beside TorchOpt.
"""

import math

import mlp
import options
import plots
import torch
from torch.func import grad, grad_and_value, vmap
from tqdm import trange

import funcopt as fo

WIDTHS = (1, 40, 40, 1)
INNER_STEPS, INNER_RATE, INNER_EPS = 3, 0.02, 0.1
INNER = fo.adam(INNER_RATE, eps=INNER_EPS)  # a large eps keeps the step smooth in the gradient


def waves(tasks, points, dtype=torch.float32):
    """`(x, y)`, each of shape (tasks, points, 1), with an amplitude and a phase for each task."""
    amplitude, phase = torch.rand(2, tasks, 1, 1, dtype=dtype)
    x = 10 * torch.rand(tasks, points, 1, dtype=dtype) - 5
    return x, (0.1 + 4.9 * amplitude) * (x + math.pi * phase).sin()


def adapt(params, x, y):
    state = INNER.init(params)
    for _ in range(INNER_STEPS):
        params, state = fo.step(INNER, params, grad(mlp.loss)(params, x, y), state)
    return params


def meta_loss(params, x, y, adapt=adapt):
    """Each task adapts on its first ten points, and is judged on the rest."""

    def task_loss(x, y):
        return mlp.loss(adapt(params, x[:10], y[:10]), x[10:], y[10:])

    return vmap(task_loss)(x, y).mean()


def slopes():
    """The slope along a random direction: by the meta-gradient, and by finite differences."""
    params, direction = (mlp.init(*WIDTHS, dtype=torch.float64) for _ in range(2))
    tasks = waves(4, 20, torch.float64)
    exact = fo.tree.vdot(grad(meta_loss)(params, *tasks), direction)
    up, down = (meta_loss(fo.tree.add_scale(params, h, direction), *tasks) for h in (1e-7, -1e-7))
    return exact.item(), ((up - down) / 2e-7).item()


def meta_train(params, steps, tasks):
    tx = fo.chain(fo.clip_by_global_norm(10.0), fo.adam(fo.cosine_decay_schedule(0.01, steps)))
    state, losses = tx.init(params), []
    for _ in trange(steps, mininterval=0.5):
        grads, loss = grad_and_value(meta_loss)(params, *waves(tasks, 20))
        params, state = fo.step(tx, params, grads, state)
        losses.append(loss.item())
    return params, losses


def main(argv=None):
    args = options.parser(__doc__, steps=500, tasks=16).parse_args(argv)

    torch.manual_seed(0)
    print("Slope by the meta-gradient: {:.6f}; by finite differences: {:.6f}".format(*slopes()))
    start, unseen = mlp.init(*WIDTHS), waves(100, 200)
    params, losses = meta_train(start, args.steps, args.tasks)
    before, after = (meta_loss(p, *unseen).item() for p in (start, params))
    print(f"Loss on new waves, after adapting: {before:.3f} at first, {after:.3f} meta-trained")

    figure, left, right = plots.panels(2)
    left.plot(losses, linewidth=0.6)
    left.set(title="Meta-training", xlabel="step", ylabel="loss after adapting", ylim=0)
    x, y = unseen[0][0], unseen[1][0]
    line, order = x.sort(0)
    right.plot(line, y[order[:, 0]], "k", linewidth=0.8)
    right.plot(x[:10], y[:10], "ko", label="the ten points given")
    for label, weights in (("from random weights", start), ("from learned weights", params)):
        right.plot(line, mlp.predict(adapt(weights, x[:10], y[:10]), line), label=label)
    right.set(title=f"A new wave, after {INNER_STEPS} Adam steps", xlabel="x", ylim=(-5.5, 9))
    plots.save(figure, args.out / "maml.png")
    return before, after


if __name__ == "__main__":
    main()

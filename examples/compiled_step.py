"""Forward, backward, clip and AdamW as one graph under `torch.compile`, beside the eager step."""

import statistics
import time

import options
import plots
import torch
from torch import nn
from torch.func import functional_call, grad_and_value

import funcopt as fo


def make_step(model, tx):
    def loss(params, x, y):
        return (functional_call(model, params, x) - y).square().mean()

    def train_step(params, state, x, y):
        grads, value = grad_and_value(loss)(params, x, y)
        return *fo.step(tx, params, grads, state), value

    return train_step


def run(train_step, params, state, inputs):
    """The losses, and the seconds that each step took."""
    losses, seconds = [], []
    for x in inputs:
        y = x.sin().prod(-1, keepdim=True)
        start = time.perf_counter()
        params, state, loss = train_step(params, state, x, y)
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def main(argv=None):
    args = options.parser(__doc__, steps=500).parse_args(argv)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 128), nn.Tanh(), nn.Linear(128, 1))
    params = {name: p.detach() for name, p in model.named_parameters()}
    rate = fo.warmup_cosine_decay_schedule(0.0, 0.015, args.steps // 10, args.steps)
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(rate, mask=~fo.match("*.bias")))
    eager = make_step(model, tx)
    steps = {"eager": eager, "compiled": torch.compile(eager, fullgraph=True)}

    inputs, losses = torch.rand(args.steps, 128, 2) * 6 - 3, {}
    figure, axes = plots.panels()
    for (name, step), style in zip(steps.items(), ("-", "--")):
        losses[name], seconds = run(step, params, tx.init(params), inputs)
        label = f"{name}: {1e3 * statistics.median(seconds):.2f} ms a step"
        print(f"{label}, after a first step of {seconds[0]:.1f} s. Loss {losses[name][-1]:.5f}")
        axes.semilogy(losses[name], style, linewidth=0.9, label=label)
    axes.set(title="A whole training step in one graph", xlabel="step", ylabel="loss")
    plots.save(figure, args.out / "compiled_step.png")
    return losses


if __name__ == "__main__":
    main()

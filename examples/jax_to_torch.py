"""Start training in JAX with optax, then move the weights and the optimizer's state to torch.

The run goes on as if it had stayed in JAX: Adam's moments and the place in the schedule cross too.
For contrast, a second run in torch takes only the weights, so its schedule starts again.
Needs `pip install ".[examples,jax]"`.
"""

import options
import plots
import torch
from torch import nn

import funcopt as fo

try:
    import jax
    import jax.numpy as jnp
    import optax

    from funcopt.interop import load_flax, to_jax
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}: pip install ".[jax]"') from None

WIDTH = 32
X = torch.linspace(-3, 3, 256)[:, None]
Y = (2 * X).sin()


def recipe(lib, steps):
    """The same words make the optimizer in either library."""
    rate = lib.warmup_cosine_decay_schedule(0.0, 0.02, steps // 10, steps)
    return lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(rate, weight_decay=0.01))


def train_in_jax(steps):
    """The losses of a whole run, and its `(params, state)` half way."""
    x, y = to_jax((X, Y))
    first, second = jax.random.normal(jax.random.key(0), (2, WIDTH))
    params = {
        "hidden": {"kernel": first[None, :], "bias": jnp.linspace(-2, 2, WIDTH)},
        "out": {"kernel": second[:, None] / WIDTH, "bias": jnp.zeros(1)},
    }
    tx = recipe(optax, steps)

    def loss_of(params):
        hidden = jnp.tanh(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
        return jnp.mean((hidden @ params["out"]["kernel"] + params["out"]["bias"] - y) ** 2)

    @jax.jit
    def step(params, state):
        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, losses = tx.init(params), []
    for i in range(steps):
        if i == steps // 2:
            half_way = params, state
        params, state, loss = step(params, state)
        losses.append(loss.item())
    return losses, half_way


def finish_in_torch(steps, weights, opt_state=None):
    model = nn.Sequential(nn.Linear(1, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
    optimizer = fo.Optimizer(model, recipe(fo, steps))
    resumed = None if opt_state is None else optimizer
    load_flax(model, resumed, weights, opt_state, names={"0": "hidden", "2": "out"})

    losses = []
    for _ in range(steps // 2, steps):
        optimizer.zero_grad()
        loss = (model(X) - Y).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(argv=None):
    parser = options.parser(__doc__, steps=300)
    args = parser.parse_args(argv)
    if args.steps < 2:
        parser.error("--steps must be at least 2, for one in each framework")

    in_jax, (weights, state) = train_in_jax(args.steps)
    half = args.steps // 2
    moved = {
        "torch, with the state": finish_in_torch(args.steps, weights, state),
        "torch, weights only": finish_in_torch(args.steps, weights),
    }
    figure, axes = plots.panels()
    axes.semilogy(in_jax, color="0.75", linewidth=5, label="JAX throughout")
    gaps = []
    for label, losses in moved.items():
        gaps.append(max(abs(ours / theirs - 1) for ours, theirs in zip(losses, in_jax[half:])))
        print(f"{label}: the loss is at most {gaps[-1]:.1e} of JAX's away from it")
        axes.semilogy(range(half, args.steps), losses, linewidth=1.2, label=label)
    axes.set(title=f"A run that moves to torch at step {half}", xlabel="step", ylabel="loss")
    plots.save(figure, args.out / "jax_to_torch.png")
    return gaps


if __name__ == "__main__":
    main()

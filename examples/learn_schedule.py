"""Learn a learning-rate schedule by differentiating the final loss through a whole run.

The run is SGD with momentum on a quadratic, with noisy gradients. The schedule starts flat.
--horizon is the number of steps in that run, and --steps the number of hypergradient steps.
"""

import options
import plots
import torch
from torch.func import grad_and_value
from tqdm import trange

import funcopt as fo

CURVATURES = torch.logspace(-2, 0, 32)


def log_final_loss(log_rates, noise):
    """`noise` has shape (steps, runs, 32). Since the rule is per element, runs share one leaf."""
    tx = fo.sgd(lambda count: log_rates[count].exp(), momentum=0.5)
    w = torch.ones_like(noise[0])
    state = tx.init(w)
    for error in noise:
        w, state = fo.step(tx, w, CURVATURES * w + 0.3 * CURVATURES.sqrt() * error, state)
    return (CURVATURES * w.square() / 2).sum(-1).mean().log()


def main(argv=None):
    args = options.parser(__doc__, horizon=50, steps=100).parse_args(argv)

    torch.manual_seed(0)
    unseen = torch.randn(args.horizon, 256, 32)
    flat = [torch.full((args.horizon,), value) for value in torch.linspace(-4, 0, 17).tolist()]
    best_flat = min(flat, key=lambda log_rates: log_final_loss(log_rates, unseen))

    tx = fo.adam(fo.cosine_decay_schedule(0.05, args.steps))
    log_rates, state, losses = best_flat, tx.init(best_flat), []
    for _ in trange(args.steps, mininterval=0.5):
        slope, value = grad_and_value(log_final_loss)(log_rates, torch.randn_like(unseen))
        log_rates, state = fo.step(tx, log_rates, slope, state)
        losses.append(value.exp().item())
    before, after = (log_final_loss(r, unseen).exp().item() for r in (best_flat, log_rates))
    print(f"Final loss: {before:.4f} with the best constant rate, {after:.4f} with the learned one")

    figure, left, right = plots.panels(2)
    left.plot(best_flat.exp(), "--", label="best constant")
    left.plot(log_rates.exp(), label="learned")
    left.set(title="The schedule", xlabel="inner step", ylabel="learning rate", ylim=0)
    right.plot(losses)
    right.set(title="Learning it", xlabel="hypergradient step", ylabel="the run's final loss")
    plots.save(figure, args.out / "learn_schedule.png")
    return before, after


if __name__ == "__main__":
    main()

"""Train the GPT with several optimizers on the same batches, each at the best of the same rates.

It plots the held-out loss against steps and against time. With the defaults that takes about 25
minutes on two cores; --learning-rate tries one rate, and --optimizers fewer optimizers.
"""

import itertools
import math

import plots
import train_gpt

GRID = [2e-3, 4e-3, 8e-3]
COMPARED = ["adamw", "muon", "normuon", "soap", "shampoo"]
EVALUATIONS = 40


def own_options(add) -> None:
    add("--optimizers", nargs="+", choices=train_gpt.RATES, default=COMPARED)
    add("--rates", nargs="+", type=train_gpt.peak_rate, default=GRID, help="the peaks to try")


def final(run: train_gpt.History) -> float:
    """The last held-out loss. A run that diverged counts as the worst."""
    loss = run.held_out[len(run.losses)]
    return loss if math.isfinite(loss) else math.inf


def clock(run: train_gpt.History) -> dict[int, float]:
    """The seconds up to each evaluation, compiling included."""
    elapsed = list(itertools.accumulate(run.seconds))
    return {step: elapsed[step - 1] for step in run.held_out}


def summary(name: str, peak: float, run: train_gpt.History, goal: float) -> str:
    step = next((step for step, loss in run.held_out.items() if loss <= goal), None)
    reached = "never | never" if step is None else f"{step} | {clock(run)[step]:.0f}"
    return f"| {name} | {peak:g} | {final(run):.3f} | {reached} |"


def main(argv=None) -> dict[str, train_gpt.History]:
    args = train_gpt.parse(argv, __doc__, own_options, steps=500)
    corpus = train_gpt.load(args)
    grid = args.rates if args.learning_rate is None else [args.learning_rate]
    runs, peaks = {}, {}
    for name in args.optimizers:
        args.optimizer = name
        tried = {}
        for args.learning_rate in grid:
            model = train_gpt.make_model(corpus, args)
            tried[args.learning_rate] = run = train_gpt.train(model, corpus, args, EVALUATIONS)
            print(f"{name} at {args.learning_rate:g}: {final(run):.3f}")
        peaks[name], runs[name] = min(tried.items(), key=lambda x: final(x[1]))
        print(f"Back end: {run.backend}")

    first, goal = args.optimizers[0], final(runs[args.optimizers[0]])
    print(f"\n| Optimizer | Best rate | Held-out loss | Steps to {first}'s | Seconds |")
    print("|---|---|---|---|---|")
    figure, by_step, by_time = plots.panels(2)
    for name, run in runs.items():
        print(summary(name, peaks[name], run, goal))
        label = f"{name} at {peaks[name]:g}: {final(run):.3f}"
        by_step.plot(run.held_out.keys(), run.held_out.values(), label=label)
        by_time.plot(clock(run).values(), run.held_out.values())
    lowest = min(map(final, runs.values()))
    for axes, unit in ((by_step, "step"), (by_time, "seconds")):
        axes.set(xlabel=unit, ylabel="held-out loss")
        if math.isfinite(goal):
            axes.axhline(goal, color="grey", linestyle=":")
            axes.set_ylim(lowest - 0.05, goal + 0.7)
    plots.save(figure, args.out / "compare_optimizers.png")
    return runs


if __name__ == "__main__":
    main()

"""Train the GPT with AdamW, Lion, Muon and schedule-free AdamW on the same batches.

The rates are plausible, not tuned, so this ranks nothing.
"""

import plots
import train_gpt


def main(argv=None) -> dict[str, train_gpt.History]:
    args = train_gpt.parse(argv, __doc__, one_optimizer=False, steps=400, width=64, layers=2)
    corpus = train_gpt.load(args)
    figure, axes = plots.panels()
    runs = {}
    for name in train_gpt.RATES:
        args.optimizer = name
        runs[name] = train_gpt.train(train_gpt.make_model(corpus, args), corpus, args)
        print(f"Back end: {runs[name].backend}")
        losses = runs[name].held_out
        axes.plot(losses.keys(), losses.values(), "o-", label=f"{name}: {losses[args.steps]:.3f}")
    axes.set(title="Four optimizers on one GPT", xlabel="step", ylabel="held-out loss")
    plots.save(figure, args.out / "compare_optimizers.png")
    return runs


if __name__ == "__main__":
    main()

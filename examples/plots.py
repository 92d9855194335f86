"""The line plots that the examples save."""

from pathlib import Path

from matplotlib.figure import Figure


def panels(count: int = 1):
    """A figure, and a row of `count` axes."""
    figure = Figure(figsize=(1.5 + 4.5 * count, 3.8), layout="constrained")
    row = figure.subplots(1, count, squeeze=False)[0]
    for axes in row:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, *row


def save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Saved {path}")

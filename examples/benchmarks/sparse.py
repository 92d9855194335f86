"""Steps on the sparse gradient of a large EmbeddingBag, beside torch's sparse optimizers."""

import argparse

import torch
from common import time_in_turn, write_table

import funcopt as fo

WIDTH, BAGS, IN_A_BAG = 32, 1000, 10


class Run:
    """A table and its optimizer. Each gradient is for new indices."""

    def __init__(self, rows: int, make) -> None:
        weight = torch.full((rows, WIDTH), 0.01)
        self.table = torch.nn.EmbeddingBag.from_pretrained(
            weight, freeze=False, mode="sum", sparse=True
        )
        self.optimizer = make(self.table)
        self.slopes = torch.randn(BAGS, WIDTH)

    def draw(self) -> None:
        self.ids = torch.randint(self.table.num_embeddings, (BAGS, IN_A_BAG))

    def backward(self) -> None:
        self.optimizer.zero_grad()
        self.table(self.ids).backward(self.slopes)

    def iteration(self) -> None:
        self.backward()
        self.optimizer.step()


def lazy_adam(table: torch.nn.Module) -> fo.Optimizer:
    return fo.Optimizer(table, fo.sparse_rows(fo.adam(1e-3)))


def largest_temporary(run: Run) -> float:
    """In megabytes."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run.optimizer.step()
    return max(x.self_cpu_memory_usage for x in profile.events()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    torch.manual_seed(0)
    runs = {
        "torch": Run(rows, lambda table: torch.optim.Adagrad(table.parameters())),
        "ours": Run(rows, lambda table: fo.optim.Adagrad(table.parameters())),
    }
    steps = {name: run.iteration for name, run in runs.items()}
    whole = time_in_turn(steps, 20, 5, before=lambda name: runs[name].draw())
    runs = {
        "torch": Run(rows, lambda table: torch.optim.SparseAdam(table.parameters())),
        "ours": Run(rows, lazy_adam),
        "large": Run(10 * rows, lazy_adam),
    }
    steps = {name: run.optimizer.step for name, run in runs.items()}
    alone = time_in_turn(steps, 20, 5, before=lambda x: (runs[x].draw(), runs[x].backward()))
    table = [
        ("An iteration with Adagrad", whole["ours"], "torch's Adagrad", whole["torch"]),
        ("The step of sparse_rows(adam)", alone["ours"], "SparseAdam", alone["torch"]),
        ("The same on ten times the rows", alone["large"], "the row above", alone["ours"]),
    ]
    header = ["Measure", "ms", "Beside", "Its ms", "Speed-up"]
    write_table("sparse", header, [[*row, f"{row[3] / row[1]:.2f}x"] for row in table])
    print(f"The largest temporary on the large table: {largest_temporary(runs['large']):.1f} MB")


if __name__ == "__main__":
    main()

"""Steps on the sparse gradient of a large EmbeddingBag, beside torch's sparse optimizers."""

import argparse

import torch
from common import time_in_turn, write_table

import funcopt as fo

IN_A_BAG = 10


class Run:
    """Tables and their optimizer. Each gradient is for new indices."""

    def __init__(self, make, rows: int, width: int = 32, indices: int = 10_000, tables: int = 1):
        weights = [torch.full((rows, width), 0.01) for _ in range(tables)]
        self.tables = torch.nn.ModuleList(
            torch.nn.EmbeddingBag.from_pretrained(x, freeze=False, mode="sum", sparse=True)
            for x in weights
        )
        self.optimizer = make(self.tables.parameters())
        self.slopes = torch.randn(indices // IN_A_BAG, width)

    def draw(self) -> None:
        shape = len(self.slopes), IN_A_BAG
        self.ids = [torch.randint(x.num_embeddings, shape) for x in self.tables]

    def backward(self) -> None:
        self.optimizer.zero_grad()
        for table, ids in zip(self.tables, self.ids):
            table(ids).backward(self.slopes)

    def iteration(self) -> None:
        self.backward()
        self.optimizer.step()


def lazy_adam(params) -> fo.Optimizer:
    return fo.Optimizer(params, fo.sparse_rows(fo.adam(1e-3)))


RULES = {
    "sparse_rows(adam)": (torch.optim.SparseAdam, lazy_adam),
    "Adagrad": (torch.optim.Adagrad, fo.optim.Adagrad),
    "SGD": (torch.optim.SGD, fo.optim.SGD),
}


def steps_alone(runs: dict[str, Run]) -> dict[str, float]:
    steps = {name: run.optimizer.step for name, run in runs.items()}
    return time_in_turn(steps, 20, 5, before=lambda x: (runs[x].draw(), runs[x].backward()))


def other_sizes(rows: int) -> None:
    table = []
    for size in [
        (rows, 32, 60, 1),
        (rows // 20, 16, 130, 26),
        (rows // 20, 64, 2000, 26),
        (rows // 20, 768, 4000, 1),
        (rows, 64, 200_000, 1),
    ]:
        table.append([f"{size[3]} of {size[0]:,} × {size[1]}", f"{size[2]:,}"])
        for theirs, ours in RULES.values():
            ms = steps_alone({"torch": Run(theirs, *size), "ours": Run(ours, *size)})
            table[-1].append(f"{ms['torch'] / ms['ours']:.2f}x")
    write_table("sparse_sizes", ["Tables", "Indices a table", *RULES], table)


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
    runs = {"torch": Run(torch.optim.Adagrad, rows), "ours": Run(fo.optim.Adagrad, rows)}
    steps = {name: run.iteration for name, run in runs.items()}
    whole = time_in_turn(steps, 20, 5, before=lambda name: runs[name].draw())
    runs = {
        "torch": Run(torch.optim.SparseAdam, rows),
        "ours": Run(lazy_adam, rows),
        "large": Run(lazy_adam, 10 * rows),
    }
    alone = steps_alone(runs)
    table = [
        ("An iteration with Adagrad", whole["ours"], "torch's Adagrad", whole["torch"]),
        ("The step of sparse_rows(adam)", alone["ours"], "SparseAdam", alone["torch"]),
        ("The same on ten times the rows", alone["large"], "the row above", alone["ours"]),
    ]
    header = ["Measure", "ms", "Beside", "Its ms", "Speed-up"]
    write_table("sparse", header, [[*row, f"{row[3] / row[1]:.2f}x"] for row in table])
    print(f"The largest temporary on the large table: {largest_temporary(runs['large']):.1f} MB")
    other_sizes(rows)


if __name__ == "__main__":
    main()

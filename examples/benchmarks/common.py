"""What the benchmarks share: parameter trees, their option, timing in turn, and tables."""

import argparse
import platform
import statistics
import sys
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch

OUT = Path("out/benchmarks")
Shapes = dict[str, tuple[int, ...]]


def gpt_shapes(width: int, layers: int, tokens: int, context: int) -> Shapes:
    shapes: Shapes = {"tokens.weight": (tokens, width), "positions.weight": (context, width)}
    linears = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    norms = [f"blocks.{i}.norm{k}" for i in range(layers) for k in (1, 2)] + ["norm"]
    for i in range(layers):
        for name, (rows, columns) in linears.items():
            shapes[f"blocks.{i}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"blocks.{i}.{name}.bias"] = (rows * width,)
    return shapes | {f"{norm}.{kind}": (width,) for norm in norms for kind in ("weight", "bias")}


def conv_shapes() -> Shapes:
    """Sixteen 3 x 3 convolutions of 64 to 512 channels, each with a norm: 12.5M parameters."""
    shapes: Shapes = {}
    for i, channels in enumerate(c for c in (64, 128, 256, 512) for _ in range(4)):
        shapes[f"conv{i}.weight"] = (channels, channels, 3, 3)
        shapes[f"norm{i}.weight"] = shapes[f"norm{i}.bias"] = (channels,)
    return shapes


TREES: dict[str, Shapes] = {
    "gpt2": gpt_shapes(768, 12, 50257, 1024),  # 148 leaves, 124M
    "medium": gpt_shapes(512, 8, 10000, 512),  # 100 leaves, 30.6M
    "small": gpt_shapes(128, 4, 1000, 128),  # 52 leaves, 0.94M
    "six": {f"leaf{i}": (32,) if i % 2 else (32, 32) for i in range(6)},
    "many": {f"leaf{i}": (8, 128) if i % 2 else (128, 8) for i in range(1000)},
    "mid-sized": {f"leaf{i}": (256, 256) for i in range(200)},
    "conv": conv_shapes(),
    "channels-last": conv_shapes(),
}


def parser(
    description: str, trees: Sequence[str], choices: Collection[str] = TREES
) -> argparse.ArgumentParser:
    """A parser with `--trees`, for which `trees` is the default."""
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--trees", nargs="+", choices=choices, default=trees)
    return made


def make_tree(tree: str, seed: int, dtype: torch.dtype = torch.float32) -> dict[str, torch.Tensor]:
    """Separately allocated normal leaves of deviation 0.02."""
    generator = torch.Generator().manual_seed(seed)
    leaves = {}
    for name, shape in TREES[tree].items():
        leaf = torch.empty(shape).normal_(0, 0.02, generator=generator).to(dtype)
        if tree == "channels-last" and leaf.ndim == 4:
            leaf = leaf.contiguous(memory_format=torch.channels_last)
        leaves[name] = leaf
    return leaves


def parameters(values: dict[str, torch.Tensor]) -> dict[str, torch.nn.Parameter]:
    """Copies of `values`, as a model would hold them."""
    return {name: torch.nn.Parameter(value.clone()) for name, value in values.items()}


def time_in_turn(
    steps: dict[str, Callable[[], object]],
    rounds: int,
    repeats: int = 1,
    warm_up: int = 2,
    before: Callable[[str], object] = lambda name: None,
) -> dict[str, float]:
    """Median milliseconds a call. In each round, each contender makes `repeats` calls in turn.

    `before(name)` precedes each call, and is not timed.
    """
    for name, step in steps.items():
        for _ in range(warm_up):
            before(name)
            step()
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            if "jax" in sys.modules:  # XLA frees memory for a while after a call, on our cores
                time.sleep(0.08)
            for _ in range(repeats):
                before(name)
                start = time.perf_counter()
                step()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(values) for name, values in times.items()}


def machine() -> str:
    cpu = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        cpu = names[0].split(":")[1].strip() if names else cpu
    vectors = torch.backends.cpu.get_cpu_capability()
    if torch.cuda.is_initialized():
        cpu = f"{torch.cuda.get_device_name()}; {cpu}"
    return f"{cpu} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def write_table(name: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table, and save it as out/benchmarks/NAME.md."""
    cells = [[figure(c) if isinstance(c, float) else str(c) for c in row] for row in rows]
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells)]
    text = "\n".join([*lines, "", machine(), ""])
    OUT.mkdir(parents=True, exist_ok=True)
    (OUT / f"{name}.md").write_text(text, encoding="utf-8")
    print(text)

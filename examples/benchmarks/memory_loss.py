"""What each way to save memory does to the held-out loss, beside float32.

python examples/benchmarks/memory_loss.py [--runs adamw lion muon distilgpt2] [--seeds 3]

A run is `train_gpt.py` with that optimizer, or distilgpt2 fine-tuned by `fo.optim.AdamW` on the
same text. Nothing is timed, so each core takes a run.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
from pathlib import Path
from typing import Any

import common
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import funcopt as fo

sys.path.append(str(Path(__file__).parents[1]))
import train_gpt
from textfile import read_text

# The bits of the state, and how bfloat16 weights are rounded.
RECIPES: dict[str, tuple[int, str | None]] = {
    "float32": (32, None),
    "float32, 8 bits": (8, None),
    "float32, 4 bits": (4, None),
    "compensated": (32, "compensated"),
    "compensated in int8, 8 bits": (8, "compensated"),
    "stochastic": (32, "stochastic"),
    "stochastic, 4 bits": (4, "stochastic"),
}
PRODUCTS = F.linear, F.scaled_dot_product_attention, torch.addmm
RUNS = ["adamw", "lion", "muon", "distilgpt2"]
TUNING_STEPS, TUNING_BATCH, TUNING_RATE, HELD_OUT = 40, (2, 64), 5e-5, 8


class WideProducts(TorchFunctionMode):
    """Multiplies as bfloat16 hardware does: in float32, with a rounded result.

    On a CPU that has none, torch's own products are ten times as slow.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and args[0].dtype == torch.bfloat16:
            wide = [x.float() if isinstance(x, torch.Tensor) else x for x in args]
            return func(*wide, **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def with_wide_products(model: Any) -> Any:
    forward = model.forward

    def wide(*args: Any, **kwargs: Any) -> Any:
        with WideProducts():
            return forward(*args, **kwargs)

    model.forward = wide
    return model


def pretrained(optimizer: str, bits: int, rounding: str | None, seed: int) -> float:
    options = f"--optimizer {optimizer} --state-bits {bits} --seed {seed}".split()
    args = train_gpt.parse(options + (["--rounding", rounding] if rounding else []))
    corpus = train_gpt.load(args)
    model = with_wide_products(train_gpt.make_model(corpus, args))
    return train_gpt.train(model, corpus, args).held_out[args.steps]


def tuned(name: str, bits: int, rounding: str | None, seed: int) -> float:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = f"distilbert/{name}", read_text(None)[:100_000]
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    batches = torch.stack(ids.split(TUNING_BATCH[0] * TUNING_BATCH[1])[:-1]).view(-1, *TUNING_BATCH)
    model = AutoModelForCausalLM.from_pretrained(name).to(torch.bfloat16 if rounding else None)
    optimizer = fo.optim.AdamW(
        with_wide_products(model).parameters(),
        TUNING_RATE,
        max_grad_norm=1.0,
        state_bits=bits,
        rounding=rounding or "nearest",
    )
    torch.manual_seed(seed)
    for x in batches[torch.randperm(len(batches) - HELD_OUT)[:TUNING_STEPS]]:
        model(x, labels=x).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return statistics.fmean(model.float()(x, labels=x).loss for x in batches[-HELD_OUT:])


def loss_of(run: str, recipe: str, seed: int) -> float:
    loss = (tuned if run == "distilgpt2" else pretrained)(run, *RECIPES[recipe], seed)
    print(f"{run}, {recipe}, seed {seed}: {loss:.4f}", flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    args = parser.parse_args()
    jobs = [(recipe, seed) for recipe in RECIPES for seed in range(args.seeds)]
    with multiprocessing.get_context("spawn").Pool(
        args.processes, torch.set_num_threads, [1]
    ) as pool:
        for run in args.runs:
            losses = pool.starmap(functools.partial(loss_of, run), jobs, chunksize=1)
            by_recipe = torch.tensor(losses).view(len(RECIPES), -1).tolist()
            base = statistics.fmean(by_recipe[0])
            rows: list[list[object]] = [
                [name, f"{mean:.3f}", f"{mean / base - 1:+.1%}", f"{max(own) - min(own):.3f}"]
                for name, own, mean in zip(RECIPES, by_recipe, map(statistics.fmean, by_recipe))
            ]
            header = ["Recipe", "Held-out loss", "Over float32", "Range of the seeds"]
            common.write_table(f"memory_loss_{run}", header, rows)


if __name__ == "__main__":
    main()

"""Muon and SOAP beside torch's and heavyball's, and what a weight average adds to a step.

python examples/benchmarks/matrices.py [--parts muon soap average] [--widths 320 768] [--layers 1]

Muon and SOAP get the hidden matrices of a GPT. torch's Muon always multiplies in bfloat16, which
takes minutes for many layers on a CPU with no such products. A SOAP step is the mean over ten, of
which one refreshes the bases.
"""

import argparse
import importlib.metadata

import common
import torch

import funcopt as fo

EVERY = 10


def normal(shapes: common.Shapes, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.empty(x).normal_(0, 0.02, generator=generator) for k, x in shapes.items()}


def hidden(width: int, layers: int, seed: int) -> dict[str, torch.Tensor]:
    shapes = common.gpt_shapes(width, layers, 1, 1).items()
    return normal({k: x for k, x in shapes if len(x) == 2 and k.startswith("blocks")}, seed)


def ours(tx, values, batches):
    """A function that steps once for each batch of gradients."""
    params = {name: x.clone() for name, x in values.items()}
    step, state = fo.fuse(tx, donate=True), tx.init(params)

    def run():
        nonlocal state
        for grads in batches:
            state = step(params, grads, state)[1]

    return run


def stepping(make, values, batches):
    params = common.parameters(values)
    optimizer = make(list(params.values()))

    def run():
        for grads in batches:
            for name, p in params.items():
                p.grad = grads[name]
            optimizer.step()

    return run


def with_adamw(params):
    model = torch.nn.Module()
    model.matrices = torch.nn.ParameterList(params)
    layout = {name: fo.contrib.MatrixAxes() for name, _ in model.named_parameters()}
    return fo.optim.MuonAdamW(model, layout=layout)


def muon(width: int, layers: int):
    values, batches = hidden(width, layers, 0), [hidden(width, layers, 1)]
    makers = {
        "`optim.Muon`": fo.optim.Muon,
        "`optim.MuonAdamW`": with_adamw,
        "`torch.optim.Muon`": torch.optim.Muon,
    }
    return {name: stepping(make, values, batches) for name, make in makers.items()}


def soap(width: int, layers: int):
    import heavyball

    values, *batches = [hidden(width, layers, seed) for seed in range(EVERY + 1)]
    options = {"betas": (0.95, 0.95), "precondition_frequency": EVERY, "max_precond_dim": 8192}
    # It writes to the gradients, so it gets its own.
    copies = [{name: x.clone() for name, x in grads.items()} for grads in batches]
    peer = stepping(lambda p: heavyball.SOAP(p, 1e-3, merge_dims=False, **options), values, copies)
    own = ours(fo.contrib.soap(1e-3, weight_decay=0.01), values, batches)
    return {"SOAP": own, f"heavyball {importlib.metadata.version('heavyball')}": peer}


def average(width: int, layers: int):
    shapes = common.gpt_shapes(width, layers, 50257, 1024)
    values, *batches = normal(shapes, 0), normal(shapes, 1)
    plain = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(1e-3))
    averaged = ours(fo.chain(plain, fo.average_weights(0.999)), values, batches)
    return {"Clip, AdamW, average": averaged, "No average": ours(plain, values, batches)}


# A function that gives the contenders, the peer last; the widths and layers; the steps of a call.
PARTS = {
    "muon": (muon, [(320, 2), (768, 1)], 1),
    "soap": (soap, [(128, 4), (512, 8)], EVERY),
    "average": (average, [(768, 12)], 1),
}


def instructions() -> str:
    """Those that decide how fast a CPU multiplies matrices."""
    names = ["avx2", "avx512_f", "avx512_bf16", "amx_bf16", "amx_fp16", "neon", "sve", "bf16"]
    if not hasattr(torch.cpu, "get_capabilities"):
        return f"The CPU has {torch.backends.cpu.get_cpu_capability()}; this torch tells no more."
    has = torch.cpu.get_capabilities()
    said = [f"{name}: {'yes' if has[name] else 'no'}" for name in names if name in has]
    return f"The CPU's instructions: {', '.join(said)}."


def main(argv=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--widths", nargs="+", type=int, help="in place of each part's own")
    parser.add_argument("--layers", type=int, default=1, help="with --widths")
    parser.add_argument("--rounds", type=int, help="by default 15 up to a width of 128, or else 3")
    args, rows = parser.parse_args(argv), []
    print(instructions())
    for make, sizes, steps in map(PARTS.get, args.parts):
        for width, layers in [(x, args.layers) for x in args.widths] if args.widths else sizes:
            rounds = args.rounds or (15 if width <= 128 or make is average else 3)
            times = common.time_in_turn(make(width, layers), rounds, warm_up=1 + (make is not muon))
            *own, (peer, its) = times.items()
            for name, ms in own:
                rows.append(
                    [name, width, layers, ms / steps, peer, its / steps, f"{its / ms:.2f}x"]
                )
    header = ["Step", "Width", "Layers", "ms", "Beside", "Its ms", "Speed-up"]
    common.write_table("matrices", header, rows)


if __name__ == "__main__":
    main()

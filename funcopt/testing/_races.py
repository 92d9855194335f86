"""What the check of a machine times.

A step's fewest bytes are its gradients once, or twice with a clip, and its parameters and state in
and out.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt import contrib, optim, tree
from funcopt._core.combine import chain
from funcopt._core.dispatch import eager
from funcopt._core.protocol import GradientTransformation
from funcopt._core.step import step
from funcopt._engine.runtime.fused import fuse
from funcopt._stages.adafactor import adafactor
from funcopt._stages.adam import adamw
from funcopt._stages.clipping import clip_by_global_norm
from funcopt._stages.layerwise import lamb
from funcopt._stages.rounding import compensate_rounding, round_stochastically
from funcopt._stages.wrappers.compact import compact
from funcopt.testing import _cuda
from funcopt.testing._compare import compiled
from funcopt.testing._timing import Contender, Make, Race, is_large

Shapes = list[tuple[int, ...]]
Step = Callable[..., Any]

RATE, DECAY = 1e-3, 0.1
MODELS = 4  # under vmap


def _hidden(width: int, layers: int) -> Shapes:
    return [(a * width, b * width) for a, b in ((3, 1), (1, 1), (4, 1), (1, 4)) * layers]


def _gpt(width: int, layers: int, tokens: int, context: int) -> Shapes:
    linears = [shape for weight in _hidden(width, layers) for shape in (weight, weight[:1])]
    return [(tokens, width), (context, width), *linears, *[(width,)] * (4 * layers + 2)]


def _llama(width: int, hidden: int, keys: int, layers: int, tokens: int) -> Shapes:
    block: Shapes = [(width, width), (keys, width), (hidden, width), (width,)] * 2
    return [*[(tokens, width)] * 2, (width,), *[*block, (width, hidden)] * layers]


TREES: dict[str, Shapes] = {
    "gpt2": _gpt(768, 12, 50257, 1024),
    "medium": _gpt(512, 8, 10000, 512),
    "small": _gpt(128, 4, 1000, 128),
    "many": [(128, 8), (8, 128)] * 500,
    "llama": _llama(2048, 5632, 256, 4, 32000),
    "gpt2-hidden": _hidden(768, 12),
    "small-hidden": _hidden(128, 4),
}


def _functional(
    tx: GradientTransformation,
    reads: int = 2,
    dtype: torch.dtype = torch.float32,
    through: Callable[[Step], Step] | None = None,
    models: int = 0,
    as_written: bool = False,
) -> Make:
    """`tx`, which reads its gradients so many times. It is donated, unless it goes `through`."""

    def make(params: list[Tensor], grads: list[Tensor], backend: str) -> Contender:
        params, grads = (
            [torch.stack([x] * models) if models else x.to(dtype) for x in own]
            for own in (params, grads)
        )
        state = (torch.vmap(tx.init) if models else tx.init)(params)
        fused = fuse(tx, donate=through is None, backend=backend)
        call: Step = (lambda *trees: step(tx, *trees)) if as_written else fused
        call = through(call) if through else call

        def run() -> None:
            nonlocal params, state
            with eager() if as_written else contextlib.nullcontext():
                params, state = call(params, grads, state)

        traffic = reads and reads * tree.nbytes(grads) + 2 * tree.nbytes((params, state))
        return Contender(run, lambda: params, lambda: traffic, fused)

    return make


def _differentiated(call: Step) -> Step:
    """`call`, with the slope of the new parameters' size along the gradients."""

    def size(*trees: Any) -> Any:
        params, state = call(*trees)
        return sum(x.square().sum() for x in params), (params, state)

    return lambda *trees: torch.func.grad(size, argnums=1, has_aux=True)(*trees)[1]


def _ours(cls: Any, reads: int = 2, **options: Any) -> Make:
    def make(params: list[Tensor], grads: list[Tensor], backend: str) -> Contender:
        made = cls(_holding(params, grads), lr=RATE, backend=backend, **options)

        def traffic() -> int:
            state = [dict(made.state[x]) for x in params]
            return reads and reads * tree.nbytes(grads) + 2 * tree.nbytes((params, state))

        return Contender(made.step, lambda: params, traffic, made)

    return make


def _torchs(cls: Any, clip: bool = False, **options: Any) -> Make:
    def make(params: list[Tensor], grads: list[Tensor], _: str) -> Contender:
        made = cls(_holding(params, grads), lr=RATE, **options)

        def run() -> None:
            if clip:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            made.step()

        return Contender(run, lambda: params)

    return make


def _holding(params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    for param, grad in zip(params, grads):
        param.requires_grad_().grad = grad
    return params


def _in_a_graph(make: Make) -> Make:
    def graphed(*arguments: Any) -> Contender:
        made = make(*arguments)
        return made._replace(step=_cuda.graphed(made.step))

    return graphed


def _fastest(device: torch.device) -> str:
    """The best mode that torch's AdamW has there."""
    x = torch.ones(1, device=device)
    try:
        torch.optim.AdamW(_holding([x], [x.clone()]), fused=True).step()
    except RuntimeError:
        return "foreach"
    return "fused"


def races(device: torch.device, quick: bool) -> list[dict[str, Race]]:
    """By name: the most important, the others, and those that capture a graph."""
    mode, half, large = _fastest(device), torch.bfloat16, is_large(device)
    options: dict[str, Any] = {"weight_decay": DECAY, mode: True}
    peer = f"torch's clip and {mode} AdamW", _torchs(torch.optim.AdamW, True, **options)
    usual = chain(clip_by_global_norm(1.0), adamw(RATE, weight_decay=DECAY))
    eight, stochastic = compact(usual, 8), round_stochastically(0)
    main, hidden = ("gpt2", "gpt2-hidden") if large else ("medium", "small-hidden")

    def on(trees: str, name: str, ours: Make, slack: Any, beside: Any = peer) -> dict[str, Race]:
        return {
            f"time of {name}, {x} ({sum(map(math.prod, TREES[x])) / 1e6:.1f}M)": Race(
                ours, beside[0], beside[1], TREES[x], slack
            )
            for x in trees.split()
        }

    def transformed(name: str, through: Callable[[Step], Step], models: int = 0) -> dict[str, Race]:
        """torch's optimizers have no such form."""
        ours, plain = (
            _functional(usual, 2, torch.float32, through, models, x) for x in (False, True)
        )
        return on("medium" if large else "small", name, ours, 0.01, ("torch's operations", plain))

    def drop_in(**more: Any) -> Make:
        return _ours(optim.AdamW, weight_decay=DECAY, max_grad_norm=1.0, **more)

    if quick:
        return [on("small", "clip + AdamW", _functional(usual), 0.01), {}, {}]
    muon = "torch's Muon", _torchs(torch.optim.Muon)
    factored = "torch's Adafactor", _torchs(torch.optim.Adafactor)
    first = [
        on(main, "clip + AdamW", _functional(usual), 0.01),
        on(main, "optim.AdamW", drop_in(), 0.01),
        on(main, "8-bit state", _functional(eight), 0.1),
        on(hidden, "optim.Muon", _ours(optim.Muon, 0), 0.1, muon),
    ]
    rest = [
        on(main, "a pure step", _functional(usual, through=lambda call: call), 0.01),
        on(main, "stochastic bfloat16", _functional(chain(usual, stochastic), 2, half), 0.1),
        on(
            main,
            "compensated bfloat16",
            _functional(chain(usual, compensate_rounding()), 2, half),
            0.1,
        ),
        on(main, "8-bit state, bfloat16", _functional(chain(eight, stochastic), 2, half), 0.1),
        on(main, "4-bit state", _functional(compact(usual, 4)), 0.4),
        on(main, "optim.AdamW, 8 bits", drop_in(state_bits=8), 0.1),
        on(main, "a step under compile", _functional(usual, through=compiled), 0.01),
        transformed(f"{MODELS} steps under vmap", torch.vmap, MODELS),
        transformed("a step under grad", _differentiated),
        on("small many" + " llama" * large, "clip + AdamW", _functional(usual), 0.01),
        on("small many" + " llama" * large, "optim.AdamW", drop_in(), 0.01),
        on("llama" * large, "8-bit state", _functional(eight), 0.1),
        on(main, "LAMB", _functional(lamb(RATE), 1), None),
        on(main + " llama" * large, "Adafactor", _functional(adafactor(RATE), 1), None, factored),
        on(hidden, "contrib.muon", _functional(contrib.muon(RATE), 0), None, muon),
    ]
    graph = _in_a_graph(_torchs(torch.optim.AdamW, True, capturable=True, **options))
    trees, beside = f"{main} small" * (device.type == "cuda"), (f"{peer[0]}, replayed", graph)
    last = [on(trees, "a replayed graph", _in_a_graph(_functional(usual)), 0.01, beside)]
    return [{k: x for own in part for k, x in own.items()} for part in (first, rest, last)]

"""The time of clip + AdamW, beside torch's."""

import statistics
import time
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from funcopt._core.combine import chain
from funcopt._engine.runtime.fused import fuse
from funcopt._stages.adam import adamw
from funcopt._stages.clipping import clip_by_global_norm
from funcopt.testing._compare import ways
from funcopt.testing._trial import copied

ROUNDS, REPEATS = 9, 3


def shapes(width: int, layers: int) -> list[tuple[int, ...]]:
    """The weights and biases of a transformer's linear layers."""
    linears = [(a * width, b * width) for a, b in ((3, 1), (1, 1), (4, 1), (1, 4))] * layers
    return [shape for weight in linears for shape in (weight, weight[:1])]


def _torch_step(params: list[Tensor], grads: list[Tensor]) -> tuple[str, Callable[[], None]]:
    for param, grad in zip(params, grads):
        param.grad = grad
    try:
        kind, optimizer = "fused", torch.optim.AdamW(params, 1e-3, weight_decay=0.1, fused=True)
        optimizer.step()
    except RuntimeError:  # the device has none
        kind, optimizer = "foreach", torch.optim.AdamW(params, 1e-3, weight_decay=0.1, foreach=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return kind, step


def race(sizes: list[tuple[int, ...]], device: torch.device, backend: str, ran: list[str]) -> str:
    """The median times of steps that are taken in turn. How ours ran is added to `ran`."""
    params, grads = ([torch.randn(size, device=device) for size in sizes] for _ in range(2))
    kind, theirs = _torch_step(copied(params), copied(grads))
    tx = chain(clip_by_global_norm(1.0), adamw(1e-3, weight_decay=0.1))
    fused, state = fuse(tx, donate=True, backend=backend), tx.init(params)

    def ours() -> None:
        nonlocal state
        _, state = fused(params, grads, state)

    def clock() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    timers = [timeit.Timer(step, timer=clock) for step in (ours, theirs)]
    rounds = [[1e3 * t.timeit(REPEATS) / REPEATS for t in timers] for _ in range(1 + ROUNDS)]
    mine, other = (statistics.median(times) for times in zip(*rounds[1:]))  # the first compiles
    ran += ways(fused, device)
    return f"{mine:.2f} ms; torch's clip and {kind} AdamW: {other:.2f} ms ({other / mine:.2f}x)"

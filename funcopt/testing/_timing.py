"""Timing a step beside torch's, and beside a copy on the same device."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt.testing._compare import ways
from funcopt.testing._trial import expect_same_move

ROUNDS, REPEATS, WARM_UP = 7, 5, 2
ENOUGH = 3.0  # seconds, after which no round begins


class Contender(NamedTuple):
    """A step on tensors of its own.

    Attributes:
        params: Gives the latest parameters.
        traffic: Gives the fewest bytes that a step can move; 0 if arithmetic sets its time.
        explains: Has `explain()`, if the step is ours.
    """

    step: Callable[[], object]
    params: Callable[[], Sequence[Tensor]]
    traffic: Callable[[], int] = lambda: 0
    explains: Any = None


Make = Callable[[list[Tensor], list[Tensor], str], Contender]  # of params, grads and a back end


class Race(NamedTuple):
    """Our step and its peer.

    Attributes:
        slack: If both follow one formula, the part of their way by which they may end apart.
    """

    ours: Make
    peer: str
    theirs: Make
    shapes: Sequence[tuple[int, ...]]
    slack: float | None = None


def is_large(device: torch.device) -> bool:
    """Whether it has the speed and the memory for a real model's leaves."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > 15e9


def _in_turn(steps: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Each step's median seconds from its call until the device is idle."""

    def timed(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    for step in [*steps] * WARM_UP:
        timed(step)
    times: list[list[float]] = [[] for _ in steps]
    while len(times[0]) < ROUNDS * REPEATS and sum(map(sum, times)) < ENOUGH:
        for step, own in zip(steps, times):
            own += [timed(step) for _ in range(REPEATS)]
    return [statistics.median(own) for own in times]


@functools.cache
def bandwidth(device: torch.device) -> float:
    """The bytes that a large copy reads and writes in a second."""
    source = torch.ones(2**29 if is_large(device) else 2**25, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _in_turn([lambda: target.copy_(source)], device)[0]


def _peak(step: Callable[[], object], device: torch.device) -> str:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return f"{(torch.cuda.max_memory_allocated(device) - before) / 1e6:,.0f} MB"


def run(race: Race, device: torch.device, backend: str, ran: list[str]) -> str:
    """Time both steps, and raise if they disagree. How ours ran is added to `ran`."""
    rate = bandwidth(device)

    def normal(seed: int) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(seed)
        return [0.02 * torch.randn(x, generator=generator, device=device) for x in race.shapes]

    both = ours, theirs = [make(normal(0), normal(1), backend) for make in (race.ours, race.theirs)]
    mine, other = _in_turn([x.step for x in both], device)
    ran += ways(ours.explains, device)
    if race.slack is not None:
        expect_same_move(ours.params(), theirs.params(), normal(0), race.slack)
    found = [f"{1e3 * mine:.2f} ms", f"{race.peer}: {1e3 * other:.2f} ms ({other / mine:.2f}x)"]
    if traffic := ours.traffic():
        found.append(f"{traffic / mine / rate:.0%} of a copy's {rate / 1e9:,.0f} GB/s")
    if device.type == "cuda":
        found.append(f"temporaries of {' against '.join([_peak(x.step, device) for x in both])}")
    return "; ".join(found)

"""Other ways to call a step on CUDA."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from funcopt._base.pytrees import Tree
from funcopt.testing._trial import copied, each

Step = Callable[..., Any]


def _after_one(first: Step, later: Step) -> Step:
    waiting = [first]
    return lambda *trees: (waiting.pop() if waiting else later)(*trees)


def strictly(step: Step) -> Step:
    """`step`, which raises if it makes the host wait for the device."""

    def call(*trees: Tree) -> Any:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            return step(*trees)
        finally:
            torch.cuda.set_sync_debug_mode(before)

    return call


def unsynced(step: Step) -> Step:
    """`step`, which may make the host wait only the first time."""
    return _after_one(step, strictly(step))


def graphed(step: Callable[[], object]) -> Callable[[], object]:
    """A step on fixed tensors: as it is once, and from then on as a graph's replay."""
    graph, is_captured = torch.cuda.CUDAGraph(), False

    def replay() -> None:
        nonlocal is_captured
        if not is_captured:
            with torch.cuda.graph(graph):
                step()
            is_captured = True
        graph.replay()

    return _after_one(step, replay)


def replayed(step: Step) -> Step:
    """A donated step: as it is once, and from then on a graph's replay on the new gradients."""
    latest: list[Any] = []

    def in_place() -> None:
        latest[0], latest[2] = step(*latest)

    run = graphed(in_place)

    def replay(params: Tree, grads: Tree, state: Tree) -> Any:
        if not latest:
            latest.extend([params, copied(grads), state])
        each(torch.Tensor.copy_, latest[1], grads)
        run()
        return latest[0], latest[2]

    return replay

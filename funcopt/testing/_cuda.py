"""Other ways to call a donated step on CUDA. Each takes one ordinary step first."""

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


def unsynced(step: Step) -> Step:
    """`step`, which raises if it makes the host wait for the device."""

    def strictly(*trees: Tree) -> Any:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            return step(*trees)
        finally:
            torch.cuda.set_sync_debug_mode(before)

    return _after_one(step, strictly)


def replayed(step: Step) -> Step:
    """`step`, captured in a graph once and replayed on each new set of gradients."""
    graph, static, results = torch.cuda.CUDAGraph(), None, None

    def replay(params: Tree, grads: Tree, state: Tree) -> Any:
        nonlocal static, results
        if static is None:
            static = copied(grads)
            with torch.cuda.graph(graph):
                results = step(params, static, state)
        each(torch.Tensor.copy_, static, grads)
        graph.replay()
        return results

    return _after_one(step, replay)

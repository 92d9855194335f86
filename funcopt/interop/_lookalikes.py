"""Finding the slots that have a weight's shape only because its sizes are equal.

A factor for the rows of a square matrix is one. No shape tells it from a moment, so `init` is run
on weights whose sizes differ, to see which axes of each slot follow.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.descriptions import Stacked, field_of
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation
from funcopt.interop._slots import Weights, is_slots
from funcopt.interop._weights import Weight

# A sum seldom crosses a threshold, a product keeps divisors, and some code needs real tensors.
_TRIALS = (operator.add, "meta"), (operator.mul, "meta"), (operator.add, "cpu")


def with_lookalikes(tx: GradientTransformation, like: Tree, weights: Weights) -> Weights:
    """The weights, each told which tensors of `like`, the state of `tx`, must not turn with it."""
    slots: dict[tuple[Any, ...], Tensor] = {}
    users = set()
    for path, node in pytrees.walk(like):
        if not is_slots(node, weights):
            continue
        holder = type(pytrees.at(like, path[:-1]))
        field = field_of(holder, str(path[-1]) if path else "state")
        is_known = holder.__module__.startswith(("funcopt.", "optax.")) and field.kind != "inner"
        for name, x in node.items():
            axes = weights[name].tensor.ndim + isinstance(field, Stacked)
            if isinstance(x, Tensor) and x.ndim == axes and _is_ambiguous(weights[name]):
                slots[(*path, name)] = x
                users.update([] if is_known else [(*path, name)])
    follows: dict[tuple[Any, ...], bool] = {}
    for grow, device in _TRIALS:
        if all(follows.get(path, path not in users) for path in slots) and (follows or not slots):
            break
        shapes = {name: _grown(x, grow) for name, x in weights.items()}
        found = dict(pytrees.walk(_tried(tx, weights, shapes, device)))
        for path, x in slots.items():
            if isinstance(y := found.get(path), Tensor) and y.ndim == x.ndim:
                sizes = zip(x.shape[::-1], y.shape[::-1], shapes[path[-1]][::-1])
                agrees = all(new == (1 if old == 1 else whole) for old, new, whole in sizes)
                follows[path] = follows.get(path, False) or agrees
    unlike = frozenset(id(x) for at, x in slots.items() if not follows.get(at, at not in users))
    return {name: x._replace(lookalikes=unlike) for name, x in weights.items()}


def _is_ambiguous(weight: Weight) -> bool:
    sizes = [size for size in weight.value.shape if size > 1]
    return weight.is_turned and len(set(sizes)) < len(sizes)


def _grown(weight: Weight, grow: Callable[[int, int], int]) -> list[int]:
    """A shape in which each size of an ambiguous weight has changed, and no two are equal."""
    if not _is_ambiguous(weight):
        return list(weight.tensor.shape)
    found: list[int] = []
    for size in weight.tensor.shape:
        step = 2
        while size > 1 and grow(size, step) in found:
            step += 1
        found.append(grow(size, step) if size > 1 else size)
    return found


def _tried(tx: GradientTransformation, weights: Weights, shapes: Any, device: str) -> Tree:
    """The state for weights of these shapes, or None if `init` takes none such."""
    params = {
        name: torch.zeros(shapes[name], dtype=x.tensor.dtype, device=device)
        for name, x in weights.items()
    }
    try:
        with torch.random.fork_rng(devices=[]):
            return tx.init(params)
    except Exception:  # a user's code, on shapes that it was not written for
        return None

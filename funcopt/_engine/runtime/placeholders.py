"""Serving every pattern of None gradients from one trace.

A pattern is part of a step's signature, so a model whose experts come and go would be traced at
each step. If every stage just leaves such a leaf out, the executable for a full set of gradients
will do: a missing one is replaced by a tensor with no memory, and kernels pass over its leaf.
"""

from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.pytrees import Tree


class Placeholders:
    def __init__(self) -> None:
        self._blanks: dict[Any, Tensor] = {}
        self.ids: set[int] = set()
        self._at: dict[Any, Tensor] = {}  # the last one for each key or index of a flat tree

    def fill_as_before(self, grads: Tree) -> Tree:
        """A quick guess at `fill`, or None. It is right if a known signature matches it."""
        if type(grads) is list:
            return [self._at.get(i) if x is None else x for i, x in enumerate(grads)]
        if type(grads) is dict and self._at:
            return {k: self._at.get(k) if x is None else x for k, x in grads.items()}
        return None

    def fill(self, params: Tree, grads: Tree, *, with_zeros: bool = False) -> Tree:
        weights, spec = pytrees.flatten(params, "params")
        leaves = pytrees.line_up(spec, grads, "grads")
        for i in [i for i, grad in enumerate(leaves) if grad is None]:
            if _fits_a_kernel(weights[i]):
                blank = self._blank(i, weights[i])
                leaves[i] = _like(blank).zero_() if with_zeros else blank
        filled = pytrees.unflatten(spec, leaves)
        if type(filled) in (list, dict):
            items = filled.items() if type(filled) is dict else enumerate(filled)
            self._at.update({k: x for k, x in items if id(x) in self.ids})
        return filled

    def _blank(self, index: int, param: Tensor) -> Tensor:
        key = index, param.shape, param.stride(), param.dtype, param.device
        if key not in self._blanks:
            self._blanks[key] = blank = torch.empty_like(param, requires_grad=False)
            blank.untyped_storage().resize_(0)
            self.ids.add(id(blank))
        return self._blanks[key]


def without(updates: Tree, grads: Tree) -> Tree:
    """The updates, with None for each gradient that was missing."""
    leaves, spec = pytrees.flatten(updates)
    given = pytrees.line_up(spec, grads, "grads")
    return pytrees.unflatten(spec, [None if g is None else u for u, g in zip(leaves, given)])


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _fits_a_kernel(x: Any) -> bool:
    plain = isinstance(x, Tensor) and x.layout == torch.strided and compat.has_memory(x)
    return plain and x.is_floating_point() and x.ndim > 0 and x.numel() > 0

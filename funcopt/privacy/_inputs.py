"""Check what the user passes to `funcopt.privacy`, and flatten it."""

import functools
from collections import UserDict
from typing import Any

import torch
from torch import Tensor, nn

from funcopt import _checks, _numerics, _trees
from funcopt._sharding import layout
from funcopt._trees import Spec, Tree


def probability(name: str, value: Any, meaning: str, **upper: Any) -> float:
    try:
        return float(_checks.number(name, host_value(value), above=0, **upper))
    except ValueError as error:
        raise ValueError(f"{error} Pass {meaning}.") from None


def sample_rate(value: Any) -> float:
    meaning = "the expected batch size over the number of examples"
    return probability("sample_rate", value, meaning, at_most=1)


def host_value(value: Any) -> Any:
    """A 0-d tensor as a number, for what is worked out on the host anyway."""
    return value.item() if isinstance(value, Tensor) and value.dim() == 0 else value


def scalar_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"loss_fn returned a {type(loss).__name__}. Return the example's loss alone, "
            "as a scalar tensor."
        )
    if loss.dim() or not loss.is_floating_point():
        raise ValueError(
            f"loss_fn returned a {loss.dtype} tensor of shape {tuple(loss.shape)}. Reduce it to "
            "a floating-point scalar, with .sum() or .mean()."
        )
    return loss


def is_frozen(leaf: object) -> bool:
    return isinstance(leaf, nn.Parameter) and not leaf.requires_grad


def _flatten(argument: str, tree: Tree, remedy: str) -> tuple[list[Any], Spec]:
    leaves, spec = _trees.flatten(tree, argument)
    for index, leaf in enumerate(leaves):
        if leaf is not None and not isinstance(leaf, Tensor):
            where = _trees.leaf_name(argument, spec, index)
            raise TypeError(f"{where} is a {type(leaf).__name__}, not a tensor. {remedy}.")
        if layout.is_sharded(leaf):
            raise TypeError(
                f"{_trees.leaf_name(argument, spec, index)} is a DTensor, but clipped_grad needs "
                "the whole model on each rank. Use plain tensors, with data parallelism."
            )
    return leaves, spec


def _filled(structure: Spec, leaves: list, places: list[int], values: list) -> Any:
    leaves = list(leaves)
    for place, value in zip(places, values):
        leaves[place] = value
    return structure.unflatten(leaves)


class Params:
    """The leaves of `params` that get a gradient, detached, and the way back to a tree."""

    def __init__(self, params: Tree) -> None:
        remedy = "For a module, pass dict(model.named_parameters())"
        leaves, self.spec = _flatten("params", params, remedy)
        self.leaves = [None if leaf is None else leaf.detach() for leaf in leaves]
        self.places = [
            i for i, leaf in enumerate(leaves) if _numerics.is_inexact(leaf) and not is_frozen(leaf)
        ]
        if not self.places:
            raise ValueError(f"`params` has no floating-point leaf to train. {remedy}.")
        self.values: list[Tensor] = [leaves[i].detach() for i in self.places]
        self.device_types = {value.device.type for value in self.values}

    def tree(self, values: list[Tensor]) -> Tree:
        return _filled(self.spec, self.leaves, self.places, values)

    def gradient_tree(self, grads: list[Tensor]) -> Tree:
        return _filled(self.spec, [None] * len(self.leaves), self.places, grads)


class Batch:
    """The tensors of a batch, which all have `size` examples."""

    def __init__(self, batch: Tree, mask: Any) -> None:
        if isinstance(batch, UserDict):  # What Hugging Face tokenizers return.
            batch = dict(batch)
        remedy = "Stack the examples along a first axis, and let loss_fn capture what they share"
        self._leaves, self._spec = _flatten("batch", batch, remedy)
        self._places = [i for i, leaf in enumerate(self._leaves) if leaf is not None]
        self.tensors: list[Tensor] = [self._leaves[i].detach() for i in self._places]
        if not self.tensors:
            raise ValueError("`batch` has no tensor. For an empty batch, pass tensors of length 0.")
        name = functools.partial(_trees.leaf_name, "batch", self._spec)
        for i, tensor in zip(self._places, self.tensors):
            if tensor.dim() == 0:
                raise ValueError(f"{name(i)} has no axis of examples. {remedy}.")
            if len(tensor) != len(self.tensors[0]):
                raise ValueError(
                    f"{name(self._places[0])} has {len(self.tensors[0])} examples, but {name(i)} "
                    f"has {len(tensor)}. {remedy}."
                )
        self.size = len(self.tensors[0])
        self.mask = mask = None if mask is None else torch.as_tensor(mask)
        if mask is not None and (mask.dtype != torch.bool or mask.shape != (self.size,)):
            raise ValueError(
                f"`mask` is {mask.dtype} of shape {tuple(mask.shape)}. Pass one boolean for each "
                f"of the {self.size} examples."
            )

    def tree(self, tensors: list[Tensor]) -> Tree:
        return _filled(self._spec, self._leaves, self._places, tensors)

"""Check what the user passes to `funcopt.privacy`, and flatten it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from funcopt._base import checks, nodes, numerics, pytrees
from funcopt._base.pytrees import Spec, Tree
from funcopt._distributed import layout
from funcopt.privacy import _records


def probability(name: str, value: Any, meaning: str, **upper: Any) -> float:
    try:
        return float(checks.number(name, host_value(value), above=0, **upper))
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
    leaves, spec = pytrees.flatten(tree, argument)
    for index, leaf in enumerate(leaves):
        if leaf is not None and not isinstance(leaf, Tensor):
            where = pytrees.leaf_name(argument, spec, index)
            raise TypeError(f"{where} is a {type(leaf).__name__}, not a tensor. {remedy}.")
        if leaf is not None and nn.parameter.is_lazy(leaf):
            raise ValueError(
                f"{pytrees.leaf_name(argument, spec, index)} belongs to a lazy module, and has no "
                "shape yet. Run the model once on made-up data first."
            )
        if layout.is_sharded(leaf):
            raise TypeError(
                f"{pytrees.leaf_name(argument, spec, index)} is a DTensor, but clipped_grad needs "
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
            i for i, leaf in enumerate(leaves) if numerics.is_inexact(leaf) and not is_frozen(leaf)
        ]
        if not self.places:
            raise ValueError(f"`params` has no floating-point leaf to train. {remedy}.")
        self.values: list[Tensor] = [leaves[i].detach() for i in self.places]
        self.device_types = {value.device.type for value in self.values}

    def tree(self, values: list[Tensor]) -> Tree:
        return _filled(self.spec, self.leaves, self.places, values)

    def gradient_tree(self, grads: list[Tensor]) -> Tree:
        return _filled(self.spec, [None] * len(self.leaves), self.places, grads)


def _as_tree(batch: Any, depth: int = 0) -> tuple[Tree, Callable[[Tree], Any]]:
    """`batch` with a dict for each record in it, and how to turn back all but the mappings."""
    if depth > pytrees.DEEPEST:
        raise pytrees.too_deep("batch")
    # What torch registers may keep examples outside its children, so it too is opened here.
    leaves, spec = pytrees.flatten(batch, "batch", lambda x: nodes.is_container(type(x)))
    records: dict[int, tuple[Callable, Callable]] = {}
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Mapping):
            leaves[i], close = _as_tree(dict(leaf), depth + 1)
            records[i] = (dict, close)
        elif not isinstance(leaf, Tensor) and (fields := _records.attributes(leaf)):
            leaves[i], close = _as_tree(fields, depth + 1)
            records[i] = (functools.partial(_records.with_attributes, leaf), close)

    def close_all(tree: Tree) -> Any:
        values = spec.flatten_up_to(tree)
        for i, (build, close) in records.items():
            values[i] = build(close(values[i]))
        return spec.unflatten(values)

    return spec.unflatten(leaves), close_all


def _holds_no_examples(batch: Tree) -> bool:
    columns = [x for x in pytrees.leaves(batch) if isinstance(x, Tensor) and x.dim()]
    return not all(map(len, columns)) and not any(x.numel() for x in columns)


class Batch:
    """The tensors of a batch, which all have `size` examples."""

    def __init__(self, batch: Tree, mask: Any) -> None:
        batch, self._close = _as_tree(batch)
        if _holds_no_examples(batch):  # No loss will run, so its other fields do not matter.
            batch = torch.empty(0)
        remedy = "Stack the examples along a first axis, and let loss_fn capture what they share"
        self._leaves, self._spec = _flatten("batch", batch, remedy)
        self._places = [i for i, leaf in enumerate(self._leaves) if leaf is not None]
        self.tensors: list[Tensor] = [self._leaves[i].detach() for i in self._places]
        if not self.tensors:
            raise ValueError("`batch` has no tensor. For an empty batch, pass tensors of length 0.")
        name = functools.partial(pytrees.leaf_name, "batch", self._spec)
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
        return self._close(_filled(self._spec, self._leaves, self._places, tensors))

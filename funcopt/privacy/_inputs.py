"""Check what the user passes to `funcopt.privacy`, and flatten it."""

import functools
import math
import numbers
from collections import UserDict
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor, nn


def real(name: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> float:
    """`value` as a float, if it is a finite number for which `holds` is true."""
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}: pass {wanted}.")
    if not (math.isfinite(value) and holds(float(value))):
        raise ValueError(f"{name} is {value}: pass {wanted}.")
    return float(value)


def whole(name: str, value: Any, least: int) -> int:
    wanted = f"a whole number, {least} or more"
    return int(real(name, value, wanted, lambda x: x >= least and x.is_integer()))


def sample_rate(value: Any) -> float:
    wanted = "a probability in (0, 1], the expected batch size over the number of examples"
    return real("sample_rate", value, wanted, lambda x: 0 < x <= 1)


def bound(value: Any) -> float | Tensor:
    if isinstance(value, Tensor) and value.dim() == 0:
        return value
    return real("max_norm", value, "a finite bound above 0, such as 1.0", lambda x: x > 0)


def scalar_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"loss_fn returned a {type(loss).__name__}: return the example's loss alone, "
            "as a scalar tensor."
        )
    if loss.dim() or not loss.is_floating_point():
        raise ValueError(
            f"loss_fn returned a {loss.dtype} tensor of shape {tuple(loss.shape)}: reduce it to "
            "a floating-point scalar, with .sum() or .mean()."
        )
    return loss


def is_frozen(leaf: object) -> bool:
    return isinstance(leaf, nn.Parameter) and not leaf.requires_grad


def _flatten(argument: str, tree: Any, remedy: str) -> tuple[list[str], list, optree.PyTreeSpec]:
    paths, leaves, structure = optree.tree_flatten_with_path(tree, none_is_leaf=True)
    names = [".".join(map(str, path)) or argument for path in paths]
    for name, leaf in zip(names, leaves):
        if leaf is not None and not isinstance(leaf, Tensor):
            raise TypeError(
                f"{argument} must be a tree of tensors, but {name!r} is a "
                f"{type(leaf).__name__}: {remedy}."
            )
        if hasattr(leaf, "placements"):
            raise TypeError(
                f"{name!r} in {argument} is a DTensor, and clipped_grad needs whole examples and "
                "a whole model on each rank: use plain tensors, with data parallelism."
            )
    return names, leaves, structure


def _filled(structure: optree.PyTreeSpec, leaves: list, places: list[int], values: list) -> Any:
    leaves = list(leaves)
    for place, value in zip(places, values):
        leaves[place] = value
    return structure.unflatten(leaves)


class Params:
    """The leaves of `params` that get a gradient, detached, and the way back to a tree."""

    def __init__(self, params: Any) -> None:
        remedy = "for a module, pass dict(model.named_parameters())"
        self.all_names, leaves, self._structure = _flatten("params", params, remedy)
        self._leaves = [None if leaf is None else leaf.detach() for leaf in leaves]
        self._places = [
            i
            for i, leaf in enumerate(leaves)
            if leaf is not None
            and not is_frozen(leaf)
            and (leaf.is_floating_point() or leaf.is_complex())
        ]
        if not self._places:
            raise ValueError(f"params has no floating-point leaf to train: {remedy}.")
        self.names = [self.all_names[i] for i in self._places]
        self.values: list[Tensor] = [leaves[i].detach() for i in self._places]
        self.device_types = {value.device.type for value in self.values}
        dtypes = {value.dtype.to_real() for value in self.values}
        self.norm_dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)

    def tree(self, values: list[Tensor]) -> Any:
        return _filled(self._structure, self._leaves, self._places, values)

    def gradient_tree(self, grads: list[Tensor]) -> Any:
        return _filled(self._structure, [None] * len(self._leaves), self._places, grads)


class Batch:
    """The tensors of a batch, which all have `size` examples."""

    def __init__(self, batch: Any, mask: Any) -> None:
        if isinstance(batch, UserDict):  # What Hugging Face tokenizers return.
            batch = dict(batch)
        remedy = "stack the examples into a tensor, and let loss_fn capture what they share"
        names, self._leaves, self._structure = _flatten("batch", batch, remedy)
        self._places = [i for i, leaf in enumerate(self._leaves) if leaf is not None]
        self.tensors: list[Tensor] = [self._leaves[i].detach() for i in self._places]
        if not self.tensors:
            raise ValueError("batch has no tensor: for an empty batch, pass tensors of length 0.")
        for i, tensor in zip(self._places, self.tensors):
            if tensor.dim() == 0:
                raise ValueError(f"{names[i]!r} in batch has no axis of examples: {remedy}.")
            if len(tensor) != len(self.tensors[0]):
                raise ValueError(
                    f"{names[self._places[0]]!r} in batch has {len(self.tensors[0])} examples and "
                    f"{names[i]!r} has {len(tensor)}: put the examples along every tensor's first "
                    "axis, and let loss_fn capture what they share."
                )
        self.size = len(self.tensors[0])
        self.mask = None if mask is None else torch.as_tensor(mask)
        if self.mask is not None and (self.mask.dtype, self.mask.shape) != (
            torch.bool,
            (self.size,),
        ):
            raise ValueError(
                f"mask is {self.mask.dtype} of shape {tuple(self.mask.shape)}: pass one boolean "
                f"for each of the {self.size} examples."
            )

    def tree(self, tensors: list[Tensor]) -> Any:
        return _filled(self._structure, self._leaves, self._places, tensors)

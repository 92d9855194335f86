"""Finding each of a model's tensors among Flax's variables, and the order of its axes there."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt.interop._arrays import is_key, leaf_from_jax
from funcopt.interop._containers import Path, entries, unboxed
from funcopt.interop._state import keeps_digits

_STATISTICS = {"running_mean": ("mean",), "running_var": ("var",)}
_FLAX_NAMES = {"weight": ("kernel", "scale", "embedding"), **_STATISTICS}


class Weight(NamedTuple):
    """One of the model's tensors, and Flax's `value` for it, which `axes` put in torch's order.

    Attributes:
        lookalikes: The ids of the state's tensors whose axes are not known to be their weight's.
    """

    name: str
    tensor: Tensor
    path: Path
    value: Tensor
    axes: tuple[int, ...]
    lookalikes: frozenset[int] = frozenset()

    @property
    def is_merged(self) -> bool:
        return self.value.ndim != self.tensor.ndim

    @property
    def is_turned(self) -> bool:
        return self.is_merged or self.axes != tuple(range(self.value.ndim))

    def turned(self, x: Tensor) -> Tensor:
        """`x` ends in the axes of `value`."""
        first = x.ndim - self.value.ndim
        x = x.permute([*range(first), *[first + axis for axis in self.axes]])
        return x.reshape((*x.shape[:first], *self.tensor.shape))

    def slot_in(self, tree: Tree) -> Any:
        """What a tree like Flax's parameters holds for it, or None."""
        while "params" in (inside := entries(tree) or {}) and self.path[0] not in inside:
            tree = inside["params"]
        for key in self.path:
            tree = (entries(tree) or {}).get(key)
        return unboxed(tree)


def _arrays(tree: Tree, path: Path = ()) -> dict[Path, Any]:
    """By path, without boxes or the names of Linen's collections."""
    if entries(inner := unboxed(tree)) is None:
        return {path: inner} if hasattr(inner, "dtype") and not is_key(inner) else {}
    inside = entries(tree) or {}
    is_top = not path and "params" in inside
    is_top = is_top and all(entries(unboxed(x)) is not None for x in inside.values())
    below = [_arrays(x, path if is_top else (*path, key)) for key, x in inside.items()]
    return {path: x for found in below for path, x in found.items()}


def _guesses(name: str, names: Mapping[str, str]) -> list[str]:
    """The paths that Flax may have for a tensor. The longest prefix in `names` is replaced."""
    if name in names:
        return [names[name]]
    *modules, last = name.split(".")
    for size in range(len(modules), -1, -1):
        if (prefix := ".".join(modules[:size])) in names:
            modules[:size] = filter(None, [names[prefix]])
            break
    return [".".join([*modules, own]) for own in (last, *_FLAX_NAMES.get(last, ()))]


def _usual_axes(layer: nn.Module, path: Path, shape: Sequence[int]) -> Sequence[int] | None:
    count = len(shape)
    if path[-1] != "kernel":
        return range(count)
    if isinstance(layer, nn.Linear):  # a `DenseGeneral` may have several axes on either side
        inputs = next((n for n in range(1, count) if math.prod(shape[:n]) == layer.in_features), 1)
        return [*range(inputs, count), *range(inputs)]
    if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        return [count - 1, count - 2, *range(count - 2)]
    return None


def _checked(weight: Weight) -> Weight:
    name, tensor, path, value, axes, _ = weight
    where = f"{pytrees.describe('variables', path)} has shape {tuple(value.shape)}"
    if sorted(axes) != list(range(value.ndim)):
        raise ValueError(
            f"{where}, but its axes are to be {axes}. In `transposes`, name each once."
        )
    shape = [value.shape[axis] for axis in axes]
    theirs, ours = ({1, *itertools.accumulate(x, operator.mul)} for x in (shape, tensor.shape))
    is_merged = weight.is_merged and ours <= theirs and value.numel() == tensor.numel()
    if not (is_merged or shape == list(tensor.shape)):
        raise ValueError(
            f"{where}, and with its axes in the order {axes} does not fit the {tuple(tensor.shape)}"
            f" of {name!r}. Correct `names`, or give the order as transposes={{{name!r}: ...}}."
        )
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device. Call model.to_empty(device=...) first.")
    if value.dtype != tensor.dtype and not keeps_digits(value, tensor.dtype):
        raise ValueError(
            f"{pytrees.describe('variables', path)} is {value.dtype}, and would lose digits in the "
            f"{tensor.dtype} of {name!r}. Widen the model, or round the variables yourself first."
        )
    return weight


def _check_keys(argument: str, given: Any, known: Sequence[str], kind: Any, what: str) -> None:
    if not isinstance(given, Mapping) or not all(isinstance(x, kind) for x in given.values()):
        raise TypeError(f"`{argument}` is {given!r}. Pass a dict from the model's names to {what}.")
    if unknown := [key for key in given if key not in known]:
        raise ValueError(
            f"`{argument}` has {pytrees.some(unknown)}, which the model lacks. Its keys are "
            f"torch's names, such as {pytrees.some(known)}."
        )


def matched(model: nn.Module, variables: Tree, names: Any, transposes: Any) -> list[Weight]:
    """Each parameter, and each buffer that Flax has too. No array of floats may be left over."""
    params, arrays = dict(model.named_parameters()), _arrays(variables)
    tensors = params | dict(model.named_buffers())
    own = [pytrees.bare(name) for name in tensors]
    layers = [pytrees.bare(f"{name}.")[:-1] for name, _ in model.named_modules()]
    _check_keys("names", names, own + layers, str, "Flax's paths, such as {'fc': 'Dense_0'}")
    _check_keys("transposes", transposes, own, (tuple, list), "axes, such as {'w': (1, 0)}")
    left, found = {pytrees.dotted(path): path for path in arrays}, []
    for name, (full, tensor) in zip(own, tensors.items()):
        guesses, (layer, _, last) = _guesses(name, names), full.rpartition(".")
        if (path := next((left.pop(x) for x in guesses if x in left), None)) is None:
            if full in params or last in _STATISTICS or name in names:
                raise ValueError(
                    f"`variables` has nothing for {name!r} at {pytrees.some(guesses)}. Give its "
                    "path, or its layer's, in `names`, and pass Linen's batch_stats too. The paths "
                    f"that are left are {pytrees.some(list(left), 12) or 'none'}."
                )
            continue
        value = leaf_from_jax(arrays[path], "variables", path, copy=False)
        axes = transposes.get(name, _usual_axes(model.get_submodule(layer), path, value.shape))
        if axes is None:
            raise ValueError(
                f"{name!r} is of no Linear or Conv layer, so the order of its kernel's axes is not "
                f"known. Give it, as in transposes={{{name!r}: (1, 0)}}, or (0, 1) to keep it."
            )
        found.append(_checked(Weight(name, tensor, path, value, tuple(axes))))
    if spare := [name for name, path in left.items() if arrays[path].dtype.kind not in "iub"]:
        raise ValueError(
            f"The model has nothing for {pytrees.some(spare)} of `variables`. Add the layers and "
            "give them in `names`, or delete those entries."
        )
    return found

"""An optimizer's slots from Flax, under torch's names and with torch's order of axes."""

from typing import Any

from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.descriptions import Stacked, field_of
from funcopt._base.pytrees import Tree
from funcopt._stages.adafactor import FactoredState
from funcopt._stages.shampoo import ShampooState
from funcopt._stages.sm3 import ScaleBySM3State
from funcopt._stages.soap import SoapState
from funcopt._stages.wrappers.galore import GaLoreState
from funcopt.interop._arrays import leaf_from_jax
from funcopt.interop._containers import Path, entries, has_leaves, plain, unboxed
from funcopt.interop._state import into_torch
from funcopt.interop._weights import Weight

Weights = dict[Any, Weight]  # by the names that the chain sees


def is_slots(node: Any, weights: Weights) -> bool:
    return isinstance(node, dict) and node.keys() == weights.keys()


def moved(source: Tree, like: Tree, weights: Weights, path: Path = ()) -> Tree:
    """A state from Flax as `like`, which is for these weights."""
    done: set[int] = set()
    projected: set[int] = set()  # GaLore's matrices are inputs by outputs in either layout
    for state in pytrees.named_tuples(like):
        if getattr(type(state), "_leaves", None) is not None:
            raise ValueError(
                "The vectors of `flatten` follow Flax's order of leaves, and cannot be moved. Pass "
                "None for the optimizer, to load only the weights."
            )
        if isinstance(state, GaLoreState):
            names = [k for k, x in state.projector.items() if isinstance(x, Tensor) and x.numel()]
            for slots in [x for _, x in pytrees.walk(state) if is_slots(x, weights)]:
                projected |= {id(slots[k]) for k in names if weights[k].value.ndim == 2}

    def each(given: Any, state: Any, field: str, slots: dict[Any, Any]) -> Any:
        done.add(id(slots))
        is_ours = is_slots(given[field], weights)
        if is_ours and not any(getattr(x, "ndim", 0) for x in pytrees.leaves(given[field])):
            return given[field]  # what optax lacks has been filled in
        return {
            name: _slot(weights[name], given, state, field, slot, id(slot) in projected)
            for name, slot in slots.items()
            if has_leaves(slot) or weights[name].tensor.requires_grad
        }

    def turn(node: Any, like: Any) -> Any:
        if is_slots(like, weights) and id(like) not in done:
            return each({"state": node}, None, "state", like)
        if not pytrees.is_named_tuple(like) or (given := entries(node)) is None:
            return node
        if pytrees.is_named_tuple(node) and type(node).__name__ != type(like).__name__:
            return node
        own = {k: x for k, x in like._asdict().items() if k in given and is_slots(x, weights)}
        return given | {field: each(given, like, field, slots) for field, slots in own.items()}

    return into_torch(source, like, turn, path)


def _slot(
    weight: Weight, given: dict[str, Any], state: Any, field: str, like: Any, as_it_is: bool
) -> Any:
    """One weight's entry in a field, for `like`. `given` has all the fields, as `state` does."""

    def read(field: str) -> Any:
        found = weight.slot_in(given[field])
        return plain(found, lambda _, x: leaf_from_jax(x, field, weight.path, copy=False))

    x, shape = read(field), weight.value.shape
    if as_it_is or not (weight.is_turned and has_leaves(x)):
        return x
    fault = "does not have its weight's shape"
    if id(like) in weight.lookalikes and like.numel() > 1:
        fault = "may fit its weight only because sizes happen to be equal"
    elif isinstance(x, Tensor):
        if x.shape[isinstance(field_of(type(state), field), Stacked) :] == shape:
            return weight.turned(x)
        if x.numel() <= 1:
            return x
        broadcasts = all(size in (1, whole) for size, whole in zip(x.shape, shape))
        if broadcasts and x.ndim == len(shape) and not weight.is_merged:
            return x.permute(weight.axes)
        if isinstance(state, FactoredState) and not weight.is_merged:
            lacks = weight.axes[_factored(weight.tensor.shape)[field]]
            for other in [k for k, axis in _factored(shape).items() if axis == lacks]:
                return (
                    read(other)
                    .unsqueeze(lacks)
                    .permute(weight.axes)
                    .squeeze(weight.axes.index(lacks))
                )
    elif not weight.is_merged:
        parts = [unboxed(part) for _, part in sorted((entries(x) or {}).items())]
        if isinstance(state, ScaleBySM3State) and len(parts) == len(shape):
            return [parts[axis] for axis in weight.axes]
        is_kronecker = isinstance(state, (SoapState, ShampooState))
        if is_kronecker and {len(shape), *[part.ndim for part in parts]} == {2}:
            return parts[::-1]
    raise ValueError(
        f"The state's {pytrees.describe(field, weight.path)} {fault}, so it cannot be "
        f"transposed with it for {weight.name!r}. Keep Flax's layout for that weight, or pass None "
        "for the optimizer, to load only the weights."
    )


def _factored(shape: Any) -> dict[str, int]:
    """The axis that each of Adafactor's factors lacks. Of equal axes, the later is longer."""
    return dict(zip(("v_col", "v_row"), sorted(range(len(shape)), key=shape.__getitem__)[-2:]))

"""The containers that torch knows, as nodes for optree in a namespace of our own.

We fill the parameters' tree with None, masks, labels and lists, which not every container can hold.
A `StandIn` then takes its place, and turns back into it when it is filled with tensors.
"""

import enum
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from funcopt._base import compat
from funcopt._base.compat import registry

_NAMESPACE = "funcopt"
_LEAVES = (Tensor, torch.Size, slice, enum.Enum)  # whatever torch makes of them


class Form(NamedTuple):
    """A container without its children."""

    cls: type
    keys: tuple[Any, ...]
    context: Any

    def filled(self, values: Sequence[Any]) -> Any:
        values = list(values)
        if all([isinstance(x, Tensor) or _is_like_a_tensor(type(x)) for x in values]):
            return registry.unflatten(self.cls, self.context, values)
        if not _is_like_a_tensor(self.cls):  # as a TensorDict is, which holds nothing else
            try:
                node = registry.unflatten(self.cls, self.context, values)
                if type(node) is self.cls and _tensors(opened(node)[0]) == _tensors(values):
                    return node
            except Exception:  # its constructor checks its arguments
                pass
        return StandIn(self, values)


def _tensors(values: list[Any]) -> list[bool]:
    return [isinstance(x, Tensor) for x in values]


@compat.constant_result
def _is_like_a_tensor(cls: type) -> bool:
    return hasattr(cls, "__torch_function__")


class StandIn(Mapping):
    """What a container would hold under each key, if it could."""

    def __init__(self, form: Form, below: Sequence[Any]) -> None:
        self.form, self.below = form, list(below)

    def __getitem__(self, key: Any) -> Any:
        if key not in self.form.keys:
            raise KeyError(key)
        return self.below[self.form.keys.index(key)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.form.keys)

    def __len__(self) -> int:
        return len(self.below)

    def __repr__(self) -> str:
        return f"StandIn[{self.form.cls.__name__}]({dict(self)})"


registry.register_mapping(StandIn, lambda x: (x.below, x.form), lambda x, form: StandIn(form, x))


def opened(node: Any) -> tuple[list[Any], Form]:
    if type(node) is StandIn:
        return list(node.below), node.form
    values, keys, context = registry.flatten(node)
    return values, Form(type(node), keys, context)


def _for_optree(node: Any) -> Any:
    values, form = opened(node)
    return values, form, form.keys


_ours: set[type] = set()
_newest: Any = None  # of torch's types, when we last looked
_lock = threading.Lock()


def namespace() -> str:
    """Ours, brought up to date. A type that optree knows is left as optree has it."""
    global _newest
    if next(reversed(registry.TYPES)) is not _newest:
        with _lock:
            now = list(registry.TYPES)
            for cls in _ours.difference(now):
                optree.unregister_pytree_node(cls, namespace=_NAMESPACE)
                _ours.remove(cls)
            for cls in filter(_is_new, now):
                optree.register_pytree_node(cls, _for_optree, Form.filled, namespace=_NAMESPACE)  # type: ignore[arg-type]
                _ours.add(cls)
            _newest = now[-1]
    return _NAMESPACE


def _is_new(cls: Any) -> bool:
    if not isinstance(cls, type) or issubclass(cls, _LEAVES):
        return False
    return optree.register_pytree_node.get(cls, namespace=_NAMESPACE) is None  # type: ignore[attr-defined]


@compat.constant_result
def is_container(cls: type) -> bool:
    """Whether it is one of these nodes."""
    namespace()
    return cls in _ours


def batch_axes(node: Any) -> int | None:
    """How many first axes a container like a TensorDict has as its own. None for anything else.

    Such a one must be cut and stacked by its own methods. Built from leaves of other shapes, it
    would guess which axes are which.
    """
    if not (is_container(type(node)) and _is_like_a_tensor(type(node))) or is_none(node):
        return None
    return len(node.batch_size) if hasattr(node, "batch_size") else None


def is_none(node: Any) -> bool:
    """Whether it is what a TensorDict wraps None in."""
    return getattr(type(node), "_is_non_tensor", False) and node.data is None

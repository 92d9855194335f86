"""What is kept out of a saved state that has a secret key, so that nobody can undo its noise.

That is the key, and whatever the stages before and around the key's stage hold of the gradients,
which have no noise yet. Each is saved as a blank of its own shape, so the layout is the usual one.
"""

import contextlib
import contextvars
import copyreg
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.descriptions import COPIES, Field, field_of, positions, secrets_of
from funcopt._base.pytrees import Tree

_BLANK = 2**31 - 1  # in each word of a key
_COPYING = contextvars.ContextVar("copying", default=False)


@contextlib.contextmanager
def copying() -> Iterator[None]:
    """A copy in memory takes a pickle's path, but keeps everything."""
    token = _COPYING.set(True)
    try:
        yield
    finally:
        _COPYING.reset(token)


def has_secret(state: Tree) -> bool:
    return any([len(secrets_of(type(x))) > 0 for x in pytrees.named_tuples(state)])


def must_withhold(state: Tree) -> bool:
    return not _COPYING.get() and has_secret(state)


def withheld(state: Tree) -> Tree:
    """The state as it may be saved. It raises inside a window whose sum has no noise yet."""
    return without_keys(_without_data(state, False)) if must_withhold(state) else state


def without_keys(state: Tree) -> Tree:
    return _with_keys(lambda key: key * 0 + _BLANK, state)


def redrawn(state: Tree) -> Tree:
    return _with_keys(drawn_like, state)


def is_blank(key: Any) -> bool:
    is_key = isinstance(key, Tensor) and key.dtype == torch.int32 and not key.is_meta
    return is_key and key.numel() > 0 and bool((key == _BLANK).all())


@torch.inference_mode(False)
def drawn_like(key: Any) -> Any:
    """A key from the operating system, as a tensor or as an array of JAX's."""
    words = np.frombuffer(bytearray(os.urandom(4 * math.prod(key.shape))), np.int32)
    words = words.reshape(key.shape)
    return torch.tensor(words, device=key.device) if isinstance(key, Tensor) else key * 0 + words


def _with_keys(change: Callable[[Any], Any], node: Tree) -> Tree:
    if not must_withhold(node):
        return node
    own = secrets_of(type(node))
    return pytrees.map_fields(lambda k, x: change(x) if k in own else _with_keys(change, x), node)


def _without_data(node: Tree, exposed: bool) -> Tree:
    """`exposed` says that a noise comes after `node`."""
    below = pytrees.children(node)
    if below is None:
        return node
    names, values, rebuild = below
    noisy = [has_secret(child) for child in values]
    if not pytrees.is_named_tuple(node):
        # A plain dict is a partition's, whose stages run side by side.
        last = 0 if type(node) is dict else max([i for i, x in enumerate(noisy) if x], default=0)
        return rebuild([_without_data(x, exposed or i < last) for i, x in enumerate(values)])
    kept = []
    for name, child, holds_noise in zip(names, values, noisy):
        field = field_of(type(node), name)
        if any(noisy) and not holds_noise and field.kind == "slot" and field.raw is not False:
            _check_closed(node, name)
        elif (exposed or any(noisy)) and _is_report(field):
            child = _zeros(child)
        else:
            child = _without_data(child, exposed)
        kept.append(child)
    return rebuild(kept)


def _is_report(field: Field) -> bool:
    return field.kind == "record" if field.raw is None else field.raw


def _zeros(tree: Tree) -> Tree:
    def zero(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.zeros_like(x)
        if isinstance(x, int | float):
            return type(x)()
        return x.__array_namespace__().zeros_like(x) if hasattr(x, "__array_namespace__") else x

    leaves, spec = pytrees.flatten(tree)
    return pytrees.unflatten(spec, [zero(x) for x in leaves])


def _check_closed(wrapper: Any, name: str) -> None:
    """The position counts too, so that neither the data nor the rank decides."""
    leaves = pytrees.leaves(getattr(wrapper, name))
    sums = [x for x in leaves if numerics.is_inexact(x) or hasattr(x, "__array_namespace__")]
    for x in (*[getattr(wrapper, field) for field in positions(type(wrapper))], *sums):
        if hasattr(x, "any") and not getattr(x, "is_meta", False) and _any(x):
            raise ValueError(
                f"{type(wrapper).__name__}.{name} holds a sum with no noise, which a saved state "
                "would give away. Save after the step that closes the window. If the field holds "
                "nothing of the gradients, describe it with Field('slot', raw=False)."
            )


def _any(x: Any) -> bool:
    return bool((x.to_local() if hasattr(x, "to_local") else x).any())


def reduce(state: Any) -> Any:
    """`__reduce__` of a state that has a secret, or may wrap one."""
    make = unpickled if secrets_of(type(state)) else copyreg.__newobj__  # type: ignore[attr-defined]
    return make, (type(state), *withheld(state))


def unpickled(cls: Any, *values: Any) -> Any:
    """Pickles name this function."""
    return redrawn(cls._make(values))


def marked(states: list[Tree]) -> list[Tree]:
    """A chain's states, with those before a secret noise in classes that pickle no reports.

    A chain's state is a plain tuple, so each of its parts is pickled with no sight of the others.
    """
    last = max([0] + [i for i, state in enumerate(states) if has_secret(state)])
    return [mark(state) if i < last else state for i, state in enumerate(states)]


def mark(node: Tree) -> Tree:
    """Pickles name this function."""
    node = pytrees.map_fields(lambda _, child: mark(child), node)
    return _marked_class(type(node))(*node) if pytrees.is_named_tuple(node) and len(node) else node


@compat.constant_result
def _marked_class(cls: Any) -> Any:
    return _subclass(cls)


@functools.cache
def _subclass(cls: Any) -> Any:
    if hasattr(cls, "_is_marked") or not any(_is_report(field_of(cls, x)) for x in cls._fields):
        return cls
    members = {
        "__reduce__": lambda state: (mark, (cls(*_without_data(state, True)),)),
        "__module__": cls.__module__,
        "__slots__": (),
        "_is_marked": True,
    }
    return type(cls.__name__, (cls,), members | COPIES)

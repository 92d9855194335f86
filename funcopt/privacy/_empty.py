"""The batch of no examples, which few `collate` functions can make themselves.

It is cut down from a batch of one. What grows when that example is given twice is a column of
examples, and is emptied. Any other value is kept only if other examples give it too.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sized
from numbers import Number
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt.privacy import _records

_WITNESSES = 7  # other examples that must agree on a value
_ABSENT = object()


def empty_batch(dataset: Any, collate: Callable) -> Any:
    last = len(dataset) - 1 if isinstance(dataset, Sized) else 0
    rows = sorted({last * (i + 1) // _WITNESSES for i in range(_WITNESSES)} - {0})
    one, twice = collate([dataset[0]]), collate([dataset[0], dataset[0]])
    return _emptied(one, twice, [collate([dataset[i]]) for i in rows])


def _emptied(one: Any, twice: Any, others: list) -> Any:
    if isinstance(one, Tensor | np.ndarray) and one.ndim:
        return _no_rows(one, twice)
    if hasattr(one, "iloc"):  # pandas
        return one.iloc[:0].copy()
    if isinstance(one, dict | MappingProxyType):
        return _mapping(one, twice, others)
    if isinstance(one, list | tuple | deque):
        return _sequence(one, twice, others)
    if isinstance(one, set | frozenset):
        return type(one)()
    if others and all(_same(one, other) for other in (twice, *others)):
        return one
    if isinstance(one, Tensor):
        return torch.zeros_like(one)
    if isinstance(one, np.ndarray):
        return np.zeros_like(one)
    if _records.attributes(one):
        return _record(one, twice, others)
    blank = isinstance(one, Number | str | bytes | np.generic) and not hasattr(one, "__dict__")
    return type(one)() if blank else None


def _no_rows(one: Any, twice: Any) -> Any:
    """A new array, since a slice would keep the example in its memory."""
    shape, sizes = list(one.shape), enumerate(zip(one.shape, getattr(twice, "shape", ())))
    shape[next((axis for axis, (a, b) in sizes if (a, b) == (1, 2)), 0)] = 0
    return one.new_empty(shape) if isinstance(one, Tensor) else np.empty_like(one, shape=shape)


def _fields(one: Any, twice: Any, others: list) -> dict:
    """Each entry, emptied."""
    return {
        key: _emptied(value, twice.get(key, _ABSENT), [x.get(key, _ABSENT) for x in others])
        for key, value in one.items()
    }


def _record(one: Any, twice: Any, others: list) -> Any:
    own, doubled, *rest = map(_records.attributes, (one, twice, *others))
    return _records.with_attributes(one, _fields(own, doubled, rest))


def _mapping(one: Any, twice: Any, others: list) -> Any:
    alike: list = [x if isinstance(x, type(one)) else {} for x in (twice, *others)]
    doubled, *rest = alike
    # A key that the others lack may be the example's own, such as its id.
    items = _fields({k: v for k, v in one.items() if all(k in x for x in rest)}, doubled, rest)
    if isinstance(one, MappingProxyType):
        return MappingProxyType(items)
    is_own_dict = getattr(one, "__dict__", None) is one
    node = _records.with_attributes(one, {}) if is_own_dict else _record(one, twice, others)
    if is_own_dict:
        node.__dict__ = node
    if isinstance(one, defaultdict):
        node.default_factory = one.default_factory
    for key, value in items.items():
        (OrderedDict if isinstance(one, OrderedDict) else dict).__setitem__(node, key, value)
    return node


def _sequence(one: Any, twice: Any, others: list) -> Any:
    def entries(node: Any) -> dict:
        return dict(enumerate(node)) if isinstance(node, type(one)) else {}

    values = []
    if all(len(entries(other)) == len(one) for other in (twice, *others)):
        values = list(_fields(entries(one), entries(twice), list(map(entries, others))).values())
    return one._make(values) if pytrees.is_named_tuple(one) else type(one)(values)


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    plain = Number | str | bytes | np.generic | np.ndarray | Tensor | torch.device
    return type(a) is type(b) and isinstance(a, plain) and bool(a == b)

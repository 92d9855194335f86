"""Checking many tensors, and raising their versions. With many leaves, that is most of a step."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from funcopt._base.compat.engine import quick_check
from funcopt._base.compat.native import tensor_interface
from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import cache, source

WORTH_A_COMPILER = 200  # tensors

# The addresses of tensors that are like those that the guard was made from, or else None. Alike
# are their types, shapes, strides, dtypes, devices, dispatch keys and `requires_grad`.
Guard: TypeAlias = Callable[[list[Any]], "array[int] | None"]
# True only if each stretch of memory, from its address for its extent, is there and meets no other.
Apart: TypeAlias = Callable[["array[int]"], bool]

_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
_LIST = _POINTER, ctypes.py_object, _SIZE


def addresses_of(tensors: Sequence[Tensor]) -> "array[int]":
    return array("q", struct.pack(f"{len(tensors)}q", *map(Tensor.data_ptr, tensors)))


class InPython:
    bump_versions = staticmethod(torch.autograd.graph.increment_version)

    def guard(self, tensors: list[Tensor]) -> Guard:
        alike = quick_check(tensors)
        return lambda others: addresses_of(others) if alike(*others) else None

    def apartness(self, extents: Any) -> Apart:
        def lie_apart(addresses: "array[int]") -> bool:
            starts = np.frombuffer(addresses[:], np.int64)
            ends = starts + extents
            starts.sort()
            ends.sort()  # the k-th to end must have ended when the next begins
            return bool(starts[0]) and not np.count_nonzero(starts[1:] < ends[:-1])

        return lie_apart


class Native:
    """The same, several times faster. Its calls hold the GIL."""

    def __init__(self, interface: Any) -> None:
        # One after the other, so that the later ones find the library built.
        names = "check", "bump", "apart"
        (check,), (bump,), (apart,) = [cache.functions([(x, source.tensors())]) for x in names]
        self._apart = ctypes.cast(
            apart, ctypes.PYFUNCTYPE(_INT, _POINTER, _POINTER, _SIZE, _POINTER)
        )
        self._check = ctypes.cast(check, ctypes.PYFUNCTYPE(_INT, *_LIST, _POINTER, _INT, _POINTER))
        self._bump, self._torch = ctypes.cast(bump, ctypes.PYFUNCTYPE(_INT, *_LIST)), interface

    def guard(self, tensors: list[Tensor]) -> Guard:
        count, types = len(tensors), {*map(type, tensors)}  # `words` has the types' addresses
        words = (ctypes.c_int64 * sum(6 + 2 * x.ndim for x in tensors))()

        def check(others: list[Any], record: bool = False, _alive: Any = types) -> Any:
            found = array("q", bytes(8 * count))
            alike = self._check(self._torch, others, count, words, record, found.buffer_info()[0])
            return found if alike else None

        return check if check(tensors, record=True) else InPython().guard(tensors)

    def apartness(self, extents: Any) -> Apart:
        count = len(extents)
        sizes = (ctypes.c_int64 * count).from_buffer_copy(extents)
        order = (_INT * count)(*range(count))
        return lambda addresses: bool(self._apart(addresses.buffer_info()[0], sizes, count, order))

    def bump_versions(self, tensors: Sequence[Tensor]) -> None:
        if not self._bump(self._torch, list(tensors), len(tensors)):
            InPython.bump_versions(tensors)


def fastest(count: int) -> InPython | Native:
    """For lists of `count` tensors."""
    if count < WORTH_A_COMPILER or (interface := tensor_interface()) is None:
        return InPython()
    try:
        return Native(interface)
    except Unavailable:
        return InPython()

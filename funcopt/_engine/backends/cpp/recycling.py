"""Allocating a step's new CPU tensors in one native call, in memory that older ones gave up."""

import ctypes
from array import array
from collections.abc import Callable, Mapping
from typing import Any

from funcopt._base.compat.native import allocator_interface, dtype_code
from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import cache, source

# It fills the slots and their addresses, and tells whether there was memory for all.
Allocate = Callable[[list[Any], "array[int]"], bool]

_POINTER = ctypes.c_void_p
_MAKE = ctypes.PYFUNCTYPE(
    ctypes.c_bool, _POINTER, _POINTER, ctypes.c_int64, ctypes.py_object, _POINTER
)


def allocator(buffers: Mapping[int, Any]) -> Allocate | None:
    """For the shapes, strides and dtypes that `buffers` has by slot, if this machine can."""
    if (interface := allocator_interface()) is None:
        return None
    try:
        make = ctypes.cast(cache.functions([("make", source.recycling())])[0], _MAKE)
    except Unavailable:
        return None
    words, count = array("q"), len(buffers)
    for slot, x in buffers.items():
        words.extend((slot, dtype_code(x.dtype), len(x.shape), *x.shape, *x.strides))
    return lambda slots, addresses: make(
        interface, words.buffer_info()[0], count, slots, addresses.buffer_info()[0]
    )

"""Reading many tensors' addresses in one native call. With many leaves, that is much of a step."""

import ctypes
import struct
from array import array
from collections.abc import Callable

from torch import Tensor

from funcopt._base.compat.engine import data_ptr_function
from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import cache, source

WORTH_A_COMPILER = 200  # tensors

Reader = Callable[[list[Tensor]], "array[int]"]


def in_python(count: int) -> Reader:
    pack = struct.Struct(f"{count}q").pack
    return lambda tensors: array("q", pack(*map(Tensor.data_ptr, tensors)))


def fastest(count: int) -> Reader:
    """A reader for lists of `count` tensors. It gives the same with a compiler or without."""
    slowly, data_ptr = in_python(count), data_ptr_function()
    if count < WORTH_A_COMPILER or data_ptr is None:
        return slowly
    try:
        (function,) = cache.functions([("read_addresses", source.address_reader())])
    except Unavailable:
        return slowly
    pointer = ctypes.c_void_p
    guards = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_ssize_t, *[pointer] * 3)
    native, zeros = ctypes.cast(function, guards), bytes(8 * count)
    item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, pointer)

    def read(tensors: list[Tensor]) -> "array[int]":
        found = array("q", zeros)
        done = native(tensors, count, found.buffer_info()[0], item, data_ptr)
        return found if done else slowly(tensors)  # which raises torch's own error

    return read

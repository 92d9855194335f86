"""Allocating a step's new CPU tensors in one native call, in memory that older ones gave up."""

import ctypes
import functools
import weakref
from array import array
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from funcopt._base.compat.native import allocator_interface, dtype_code
from funcopt._base.compat.transforms import bare
from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import cache, source

# It fills the slots and their addresses, and tells whether there was memory for all.
Allocate = Callable[[list[Any], "array[int]"], bool]

_POINTER = ctypes.c_void_p
_MAKE = ctypes.PYFUNCTYPE(
    ctypes.c_bool, _POINTER, _POINTER, ctypes.c_int64, ctypes.py_object, _POINTER, ctypes.c_bool
)


class _Lease:
    """While the last call's parameters live, another may follow that finds its results dropped."""

    def __init__(self) -> None:
        self.held: weakref.ref[Any] | None = None
        self.pools: dict[int, Callable[..., bool]] = {}

    def renew(self, tree: Any) -> None:
        while type(tree) in (dict, list, tuple) and tree:
            tree = next(iter(tree.values() if type(tree) is dict else tree))
        if isinstance(tree, Tensor):
            self.held = weakref.ref(bare(tree), self._end)

    def _end(self, _: Any) -> None:
        self.held = None
        for make in tuple(self.pools.values()):
            make(None, 0, None, None, False)


lease = _Lease()


def allocator(buffers: Mapping[int, Any]) -> Allocate | None:
    """For the shapes, strides and dtypes that `buffers` has by slot, if this machine can."""
    if (interface := allocator_interface()) is None:
        return None
    try:
        (found,) = cache.functions([("make", source.recycling())])
    except Unavailable:
        return None
    make = lease.pools[id(found)] = functools.partial(ctypes.cast(found, _MAKE), interface)
    words, count = array("q"), len(buffers)
    for slot, x in buffers.items():
        words.extend((slot, dtype_code(x.dtype), len(x.shape), *x.shape, *x.strides))
    return lambda slots, addresses: make(
        words.buffer_info()[0], count, slots, addresses.buffer_info()[0], lease.held is not None
    )

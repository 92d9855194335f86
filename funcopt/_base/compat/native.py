"""What C++ needs to read tensors and to make them, with none of torch's headers."""

import ctypes
import functools
import sys
from typing import Any

import torch

_GETTERS = ("dim", "sizes", "strides", "dtype", "device_index", "data_ptr")  # of the stable C API
_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
_BUMP_VERSION = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
_USUAL_ALLOCATOR = "_ZN3c1022GetDefaultCPUAllocatorEv"
_CHOSEN_ALLOCATOR = "_ZN3c1015GetCPUAllocatorEv"
_FOURTH_METHOD = "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE"
_MAKERS = (
    "_ZN3c1022memoryProfilingEnabledEv",
    "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_"
    "PNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE",
    *("aoti_torch_get_data_ptr", "aoti_torch_delete_tensor_object"),
    "_Z16THPVariable_WrapRKN2at10TensorBaseE",
)
_WORD, _IMPL_WORDS, _STORAGE_WORDS = 8, 26, 8


def _offsets(start: int, words: int, wanted: int) -> set[int]:
    found = (ctypes.c_uint64 * words).from_address(start)
    return {_WORD * k for k, word in enumerate(found) if word == wanted}


def _address(function: Any) -> Any:
    return ctypes.cast(function, ctypes.c_void_p).value


def _words(*words: int) -> Any:
    return (ctypes.c_int64 * len(words))(*words)


@functools.cache
def tensor_interface() -> Any:
    """An array of torch's functions, then offsets; or None if this build is not as expected.

    The offsets are found by looking for known values in tensors of three kinds.
    """
    try:
        library = ctypes.CDLL(torch._C.__file__)
        names = *[f"aoti_torch_get_{name}" for name in _GETTERS], _REQUIRES_GRAD, _BUMP_VERSION
        functions = [ctypes.pythonapi.PyList_GetItem, *[library[name] for name in names]]
        plain, head = torch.empty(1, device="cpu"), torch._C.TensorBase.__basicsize__ // _WORD
        places = [
            [
                _offsets(id(x), head, id(type(x))),
                _offsets(id(x), head, x._cdata),
                _offsets(x._cdata, _IMPL_WORDS, torch._C._dispatch_keys(x).raw_repr()),
            ]
            for x in (plain, plain._neg_view(), torch.empty(1, device="meta"))
        ]
        offsets = [offset for sets in zip(*places) for (offset,) in [set.intersection(*sets)]]
    except (AttributeError, OSError, ValueError):
        return None
    return _words(*map(_address, functions), *offsets)


@functools.cache
def allocator_interface() -> Any:
    """An array of torch's CPU allocator and keys, then functions; or None, likewise.

    An allocator's methods must be in the known order, and a storage must have its deleter between
    two copies of its address.
    """
    if sys.platform != "linux":
        return None
    try:
        library, getter = ctypes.CDLL(torch._C.__file__), ctypes.CFUNCTYPE(ctypes.c_void_p)
        usual, chosen = [getter((x, library))() for x in (_USUAL_ALLOCATOR, _CHOSEN_ALLOCATOR)]
        methods = ctypes.POINTER(ctypes.c_void_p).from_address(usual)
        storage = torch.UntypedStorage(1, device="cpu")
        first, last = sorted(_offsets(storage._cdata, _STORAGE_WORDS, storage.data_ptr()))
        if (chosen, methods[3], last - first) != (usual, _address(library[_FOURTH_METHOD]), 16):
            return None
        functions = [library[name] for name in _MAKERS]
        functions += [
            ctypes.pythonapi[f"Py{x}"] for x in ("List_SetItem", "GC_Disable", "GC_Enable")
        ]
    except (AttributeError, OSError, ValueError):
        return None
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).raw_repr()
    return _words(usual, keys, *map(_address, functions))


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    name = str(dtype).removeprefix("torch.")
    return ctypes.CDLL(torch._C.__file__)[f"aoti_torch_dtype_{name}"]()

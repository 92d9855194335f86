"""What C++ needs to read a tensor from its Python object, with none of torch's headers."""

import ctypes
import functools
from typing import Any

import torch

_GETTERS = ("dim", "sizes", "strides", "dtype", "device_index", "data_ptr")  # of the stable C API
_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
_BUMP_VERSION = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
_WORD, _IMPL_WORDS = 8, 26


def _offsets(start: int, words: int, wanted: int) -> set[int]:
    found = (ctypes.c_uint64 * words).from_address(start)
    return {_WORD * k for k, word in enumerate(found) if word == wanted}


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
    words: list[Any] = [*[ctypes.cast(x, ctypes.c_void_p).value for x in functions], *offsets]
    return (ctypes.c_int64 * len(words))(*words)

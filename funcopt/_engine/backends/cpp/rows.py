"""Moving the rows of all of a step's tables in one native call, which fetches them ahead."""

import ctypes
import functools
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat
from funcopt._base.compat.engine import parallel_for, usable_threads
from funcopt._base.compat.transforms import is_recorded
from funcopt._base.rows import Held, Mover
from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import cache, launch, source

_TAKE, _PUT = 0, 1
_SUMS = {torch.float32: 2, torch.float64: 3}
_WORDS = 8  # in a `Move`
_BYTES_PER_THREAD = 2**16


@functools.cache
def _native() -> Callable[[int, int, int], None] | None:
    """None with no compiler, which the step's own kernels tell of."""
    try:
        launch.require(torch.device("cpu"))
        (run,) = cache.functions([("run", source.rows())])
    except Unavailable:
        return None
    pointer, integer, share_out = ctypes.c_void_p, ctypes.c_int64, parallel_for()
    run.argtypes, run.restype = (pointer, integer, integer, pointer), None
    return lambda *moves: run(*moves, share_out)


def _is_plain(x: Tensor) -> bool:
    is_dense = type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.is_contiguous()
    return is_dense and not (x.is_neg() or x.is_conj()) and x.data_ptr() != 0


class NativeMover(Mover):
    """It leaves to torch the tensors that are not plain rows in the CPU's memory."""

    def __init__(self) -> None:
        self._words, self._bytes = array("q"), 0
        self._alive: list[Any] = []
        self._written: list[Tensor] = []

    def _add(self, kind: int, whole: Tensor, part: Tensor, rows: Tensor, *rest: int) -> bool:
        """`rest` is the address of the starts, the number of rows, and the length to fill."""
        if not (_is_plain(whole) and _native()):
            return False
        places = whole.data_ptr(), part.data_ptr(), rows.data_ptr()
        self._words.extend((kind, *places, *rest, part.nbytes // part.shape[0]))
        self._bytes += part.nbytes
        self._alive += whole, part, rows
        return True

    def take(self, table: Tensor, rows: Tensor, part: Tensor) -> None:
        if not self._add(_TAKE, table, part, rows, 0, rows.shape[0], part.shape[0]):
            super().take(table, rows, part)

    def put(self, table: Tensor, rows: Tensor, part: Tensor) -> None:
        count = rows.shape[0]
        fits = part.shape[1:] == table.shape[1:] and part.shape[0] >= count
        fits = fits and part.dtype == table.dtype and _is_plain(part)
        if fits and self._add(_PUT, table, part, rows, 0, count, count):
            self._written.append(table)
        else:
            super().put(table, rows, part)

    def add_up(self, held: Held, length: int, spare: Tensor | None) -> Tensor | None:
        _, values, order, starts = held
        if values is None or order is None or starts is None or values.dtype not in _SUMS:
            return super().add_up(held, length, spare)
        part, kind = self.part(values, length, spare), _SUMS[values.dtype]
        rest = starts.data_ptr(), held.rows.shape[0], length
        if not self._add(kind, values.contiguous(), part, order, *rest):
            return super().add_up(held, length, spare)
        self._alive.append(starts)
        return part

    def finish(self) -> None:
        if self._words and (run := _native()):
            threads = min(usable_threads(), 1 + self._bytes // _BYTES_PER_THREAD)
            torch.autograd.graph.increment_version(self._written)
            run(self._words.buffer_info()[0], len(self._words) // _WORDS, threads)
        self._words, self._bytes, self._alive, self._written = array("q"), 0, [], []


def mover_for(backend: str | None) -> Mover:
    """For one step."""
    is_native = backend in ("auto", "cpp") and not (compat.under_torch_func() or is_recorded())
    return NativeMover() if is_native else Mover()

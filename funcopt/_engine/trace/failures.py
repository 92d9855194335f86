"""Which operations work for all values. Only those may run after a step's first write."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base.compat.engine import arguments_of
from funcopt._core import reductions, samples
from funcopt._engine.ir.graph import Op, Value

_ANY_DTYPE = {
    *("cat", "stack", "repeat", "reshape", "flip", "roll", "triu", "tril", "constant_pad_nd"),
    *("eye", "arange", "linspace", "diag_embed", "_to_copy", "clone", "copy", "empty_strided"),
    *("select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter"),
    *("rand", "randn", "rand_like", "randn_like", "normal__", "uniform__"),
}
_SOME_DTYPES = {
    *("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "linalg_qr", "trace"),
    *("sort", "topk", "median", "max", "min", "argmax", "argmin", "cumsum", "cumprod", "prod"),
    *("gelu", "leaky_relu", "native_layer_norm", "_softmax", "_log_softmax"),
}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}  # of integers, by zero


class Failures:
    def __init__(self) -> None:
        self._limits: dict[Value, int] = {}  # the indices from a sort are less than this

    def may_raise(self, op: Any, args: Any, kwargs: Any, values: Sequence[Value]) -> bool:
        name = op.overloadpacket.__name__
        if op.namespace != "aten":  # whatever its name and tags are
            return (op.namespace, name) != ("funcopt", "eigh_or_nan")
        if name == "gather" and args[0].ndim:
            return not self._limits.get(values[1].base, 2**63) <= args[0].shape[args[1]]
        if name in _DIVISIONS:
            return not any(x.is_floating_point() for x in args if isinstance(x, Tensor))
        if op.is_view or name in _ANY_DTYPE:
            return bool(name == "as_strided")  # its window may pass the end of the storage
        is_plain = torch.Tag.pointwise in op.tags or reductions.is_reduction(op)
        return not ((is_plain or name in _SOME_DTYPES) and _takes_dtypes(op, args, kwargs))

    def note(self, op: Any, args: Any, kwargs: Any, made: Sequence[Value]) -> None:
        if op.overloadpacket.__name__ in ("sort", "topk") and args[0].ndim:
            self._limits[made[1]] = args[0].shape[arguments_of(op, args, kwargs).get("dim", -1)]


def _takes_dtypes(op: Any, args: Any, kwargs: Any) -> bool:
    """A meta kernel may take dtypes that the real one refuses, and a late leaf may have those."""
    if {x.dtype for x in samples.tensors_of(args, kwargs)} in ({torch.float32}, {torch.float64}):
        return True
    try:
        samples.tiny(op, args, kwargs)
    except (RuntimeError, IndexError, ValueError):
        return False
    return True


def risk(goals: Iterable[Value], since: int) -> str | None:
    """The name of a call that could raise, among those made `since` that lead to `goals`."""
    seen, stack = set(), list(goals)
    while stack:
        if (value := stack.pop()) not in seen and value.order > since:
            if value.op is Op.TORCH and value.arg.may_raise:
                return str(value.arg.name)
            seen.add(value)
            stack += value.sources
    return None

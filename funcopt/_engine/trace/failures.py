"""Which operations work for all values. Only those may run after a step's first write."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base.compat.engine import arguments_of
from funcopt._core import reductions
from funcopt._engine.ir.graph import Value

_NEVER_RAISE = {
    *("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "linalg_qr", "eigh_or_nan"),
    *("cat", "stack", "repeat", "reshape", "flip", "roll", "triu", "tril", "constant_pad_nd"),
    *("eye", "arange", "linspace", "diag_embed", "trace", "_to_copy", "clone", "copy"),
    *("select_scatter", "slice_scatter", "diagonal_scatter", "cumsum", "cumprod", "prod"),
    *("sort", "topk", "median", "max", "min", "argmax", "argmin", "_softmax", "_log_softmax"),
    *("gelu", "leaky_relu", "native_layer_norm", "rand", "randn", "rand_like", "randn_like"),
    *("empty_strided", "as_strided_scatter", "normal__", "uniform__"),
}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}  # of integers, by zero


class Failures:
    def __init__(self) -> None:
        self._limits: dict[Value, int] = {}  # the indices from a sort are less than this

    def may_raise(self, op: Any, args: Sequence[Any], values: Sequence[Value]) -> bool:
        name = op.overloadpacket.__name__
        if name == "gather" and args[0].ndim:
            return not self._limits.get(values[1].base, 2**63) <= args[0].shape[args[1]]
        if name in _DIVISIONS:
            return not any(x.is_floating_point() for x in args if isinstance(x, Tensor))
        is_plain = op.is_view or torch.Tag.pointwise in op.tags or reductions.is_reduction(op)
        return not (is_plain or name in _NEVER_RAISE)

    def note(self, op: Any, args: Any, kwargs: Any, made: Sequence[Value]) -> None:
        if op.overloadpacket.__name__ in ("sort", "topk") and args[0].ndim:
            self._limits[made[1]] = args[0].shape[arguments_of(op, args, kwargs).get("dim", -1)]

"""Telling which floating results of a formula can only be whole numbers, without reading them.

An integer slot may take `grad.sign()` or `(127 * x).round().clamp(-127, 127)`, but not `grad / 10`.
"""

# ruff: noqa: SIM905

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcopt._base import compat, numerics, pytrees

_ROUNDS = "sign sgn round floor ceil trunc fix floordiv floor_divide zeros_like ones_like".split()
# These give whole numbers if their first argument has them, and the next if all their arguments do.
_MOVES = """to type_as float double half bfloat16 clone detach contiguous view reshape expand
    expand_as flatten getitem sum amax amin copysign""".split()
_KEEPS = """add radd sub rsub mul rmul neg abs square mod remainder fmod clamp clamp_min clamp_max
    clip maximum minimum relu where masked_fill nan_to_num""".split()


@compat.constant_result
def _name(func: Any) -> str:
    return getattr(func, "__name__", "").strip("_")


class WholeNumbers(TorchFunctionMode):
    """Follows the operations that run under it."""

    def __init__(self) -> None:
        super().__init__()
        self._found: list[Tensor] = []

    def has(self, x: Any) -> bool:
        if isinstance(x, Tensor):
            return not numerics.is_inexact(x) or any([x is other for other in self._found])
        return not isinstance(x, float) or x == float("inf") or x % 1 == 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        name = _name(func)
        if name in _ROUNDS or kwargs.get("rounding_mode"):
            whole = not kwargs.get("decimals")
        elif name in _MOVES:
            whole = self.has(args[0])
        elif name in ("full_like", "new_full"):
            whole = self.has(kwargs.get("fill_value", args[-1]))
        elif name == "pow":
            whole = self.has(args[0]) and args[1:] in ((2,), (3,))
        else:
            whole = name in _KEEPS and all([self.has(x) for x in pytrees.leaves((args, kwargs))])
        if whole:
            self._found.append(result)
        return result

"""Finding out whether a rule may run on each shard alone, by trying it on a tiny leaf.

It may if it works element by element, and never asks for the leaf's size.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from funcopt import _compat, _trees
from funcopt._compat.engine import Interceptor, alone

# These work element by element, though torch does not tag them so in every release.
UNTAGGED = ("complex", "polar", "log_sigmoid_forward", "_to_copy", "detach", "alias", "clone")
UNTAGGED += ("where", "masked_fill", "zeros_like", "ones_like", "full_like", "empty_like", "_conj")
_SIZES = (Tensor.shape.__get__, Tensor.size, Tensor.numel, torch.numel, Tensor.__len__)  # type: ignore[attr-defined]
_SIDE = 3

_answers = WeakIdKeyDictionary()


class _SeesShapes(Exception):
    pass


class _NoSizes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SIZES and args[0].ndim:
            raise _SeesShapes
        return func(*args, **(kwargs or {}))


def _only_pointwise(op: Any, args: Any, kwargs: Any) -> Any:
    pointwise = torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in UNTAGGED
    has_axes = any(isinstance(x, Tensor) and x.ndim for x in _trees.leaves((args, kwargs)))
    if has_axes and not pointwise:
        raise _SeesShapes
    return op(*args, **kwargs)


@_compat.constant_result
def is_per_element(rule: Any, ndim: int, device: torch.device, *dtypes: Any) -> bool:
    """`dtypes` are those of the gradient, of the parameter or None, and of the slots."""
    known = _answers.setdefault(rule, {})
    if (key := (ndim, device, dtypes)) not in known:
        with alone(), torch.no_grad():
            row = [d and torch.ones((_SIDE,) * ndim, dtype=d, device=device) for d in dtypes]
            count = torch.ones((), dtype=torch.int32, device=device) if rule._counter() else None
            watcher = Interceptor(_only_pointwise)
            try:
                shared = rule.shared(count)
                watcher.turn(True)
                with _NoSizes():
                    rule.update_leaf(*row[:2], shared, *row[2:])
                known[key] = True
            except Exception:  # The whole leaf is right for any rule, and shows any real fault.
                known[key] = False
            finally:
                watcher.turn(False)
    return known[key]

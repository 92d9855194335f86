"""Refuse layers that let the data into the model by another way than the clipped gradient."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _argument(args: tuple, kwargs: dict, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _batch_norm(args: tuple, kwargs: dict) -> str | None:
    if not _argument(args, kwargs, 5, "training"):
        return None
    return (
        "BatchNorm in training mode mixes the examples of a batch, so no example has a gradient "
        "of its own to clip. Use GroupNorm or LayerNorm, or call .eval() on a BatchNorm whose "
        "running statistics came from public data."
    )


def _instance_norm(args: tuple, kwargs: dict) -> str | None:
    tracked = _argument(args, kwargs, 1, "running_mean") is not None
    if not (tracked and _argument(args, kwargs, 5, "use_input_stats")):
        return None
    return (
        "InstanceNorm in training mode writes the data to its running statistics, which are not "
        "private. Build it with track_running_stats=False."
    )


def _embedding(args: tuple, kwargs: dict) -> str | None:
    if _argument(args, kwargs, 3, "max_norm") is None:
        return None
    return (
        "An embedding with max_norm rescales the rows that the data looks up, which is not "
        "private. Build it with max_norm=None."
    )


_CHECKS: dict[Callable, Callable[[tuple, dict], str | None]] = {
    F.batch_norm: _batch_norm,
    torch.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    torch.instance_norm: _instance_norm,
    F.embedding: _embedding,
    F.embedding_bag: _embedding,
}


class Guard(TorchFunctionMode):
    """Runs a loss as written, and stops it before an unsafe layer changes anything."""

    _counter: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.add_:
            counts = args[0].shape == () and args[0].dtype == torch.long
            self._counter = args[0] if counts else None
        elif func in _CHECKS and (problem := _CHECKS[func](args, kwargs)):
            if func is F.batch_norm and args[1] is not None and self._counter is not None:
                self._counter.sub_(1)  # The module has already counted the batch.
            raise ValueError(problem)
        return self.call(func, args, kwargs)

    def call(self, func: Any, args: tuple, kwargs: dict) -> Any:
        return func(*args, **kwargs)

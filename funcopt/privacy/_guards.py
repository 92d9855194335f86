"""See each torch function that a loss calls, and say what is wrong with the usual unsafe layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcopt._base.compat.privacy import is_wrapped, needs_dynamo, not_traced
from funcopt.privacy._memory import Memory, tensors_in

BATCH_NORM = (
    "BatchNorm in training mode mixes the examples of a batch, so no example has a gradient "
    "of its own to clip. Use GroupNorm or LayerNorm, or call .eval() on a BatchNorm whose "
    "running statistics came from public data."
)


def _argument(args: tuple, kwargs: dict, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _batch_norm(args: tuple, kwargs: dict) -> str | None:
    return BATCH_NORM if _argument(args, kwargs, 5, "training") else None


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


def _functions(names: str) -> set[Callable]:
    return {getattr(x, n) for n in names.split() for x in (torch, Tensor, F) if hasattr(x, n)}


# These take only a type, a device or a shape from any argument but the first.
_CASTS = _functions("to type_as expand_as view_as")

# These may take a size from the values of a second tensor, and only their operators show that.
_SIZED = _functions("__getitem__ view reshape unflatten expand repeat chunk split pad")

# These write to no argument unless given `out` or `inplace`, so their operators need no watching.
# The list is only for speed: a function that it lacks is watched.
_READERS = (
    _CASTS
    | _SIZED
    | _functions(
        """
    linear matmul __matmul__ mm bmm addmm einsum conv1d conv2d conv3d embedding
    scaled_dot_product_attention layer_norm group_norm rms_norm dropout
    relu gelu silu tanh sigmoid softmax log_softmax exp log sin cos sqrt rsqrt square abs
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool2d
    cross_entropy nll_loss mse_loss binary_cross_entropy_with_logits sum mean
    add sub mul div pow neg __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __pow__
    flatten squeeze unsqueeze transpose permute contiguous float
    unbind cat stack masked_fill clone __bool__
    """
    )
)

# What these return lets code other than torch's reach a tensor's memory.
_EXPORTS = _functions("numpy __array__ __dlpack__ data_ptr")
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_PLAIN = {Tensor, torch.nn.Parameter}


class Guard(TorchFunctionMode):
    """Runs a loss as written, and tells `memory` what no operator would."""

    is_recording = True  # so a step within the loss uses no kernel, which `memory` would miss

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory

    @not_traced
    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, memory = kwargs or {}, self.memory
        if func in _CHECKS and (problem := _CHECKS[func](args, kwargs)):
            raise ValueError(problem)
        if torch.compiler.is_dynamo_compiling():  # The graph's operators are watched as it runs.
            return self.call(func, args, kwargs)
        if func in _READERS and _only_reads(types, kwargs):
            inputs = tensors_in((*args, *kwargs.values()))
            if len(inputs) < 2 or func not in _SIZED:
                private = memory.note_reads(inputs[:1] if func in _CASTS else inputs)
                memory.branched |= private and func is Tensor.__bool__
                result = memory.unseen(self.call, func, args, kwargs)
                memory.note_results(result, inputs, private)
                return result
        if func in _EXPORTS or func is Tensor.tolist:
            memory.escaped |= memory.note_reads(args[:1])
            if func in _EXPORTS:
                memory.unseen(memory.export, args[0])
        elif func == _SET_DATA:
            memory.unseen(memory.before_rebinding, args[0])
        elif memory.uncompiled and needs_dynamo(func, args):
            raise ValueError(
                f"clipped_grad runs compiled code as written, to see what it writes, and then "
                f"{func.__name__} would lose gradients. Take torch.compile out of loss_fn."
            )
        try:
            return self.call(func, args, kwargs)
        except RuntimeError:  # To read what a `vmap` left behind fails before any operator runs.
            memory.note_reads([x for x in tensors_in((*args, *kwargs.values())) if is_wrapped(x)])
            raise

    def call(self, func: Any, args: tuple, kwargs: dict) -> Any:
        return func(*args, **kwargs)


def _only_reads(types: Any, kwargs: dict) -> bool:
    return _PLAIN.issuperset(types) and kwargs.get("out") is None and not kwargs.get("inplace")

"""What hooks within a backward pass need, and torch keeps private."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward pass ends without an error, or now if there is none."""
    if torch._C._current_graph_task_id() == -1:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def reattach_hooks(p: Tensor) -> None:
    """`swap_tensors` leaves a tensor its post-accumulate hooks, but autograd forgets them."""
    p._post_accumulate_grad_hooks = p._post_accumulate_grad_hooks


def as_python(hook: F) -> F:
    """`torch.compiler.disable` with no wrapper, which would cost as much as the hook."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
    hook._torchdynamo_disable = True  # type: ignore[attr-defined]
    return hook

"""What a step must know of an accelerator's streams. The CPU has none."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def selected(device: torch.device) -> Any:
    """A context in which launches go to `device`, on its current stream."""
    if not has_streams(device) or device.index == torch.accelerator.current_device_index():
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def current(device: torch.device) -> Any:
    return torch.accelerator.current_stream(device.index)


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a graph, and not run."""
    if not has_streams(device):
        return False
    capturing = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    with selected(device):
        return capturing is not None and bool(capturing())


def pinned_like(x: Tensor) -> Tensor:
    """Host memory from which a copy to `x` does not make the host wait."""
    return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=has_streams(x.device))


class Uploads:
    """Copies from the host to tensors like one, on the current stream and without waiting.

    A captured graph repeats its upload at each replay, so it gets pinned memory that nothing
    changes or frees. `captured` holds that.
    """

    def __init__(self) -> None:
        self._spare: Tensor | None = None  # pinned ahead, since a capture may forbid pinning
        self.captured: list[Tensor] = []

    def prepare(self, target: Tensor) -> None:
        if self._spare is None:
            self._spare = pinned_like(target)

    def send(self, values: Any, target: Tensor) -> Tensor:
        self.prepare(target)
        if is_capturing(target.device):
            staged: Any = self._spare
            self._spare = None
            self.captured.append(staged)
        else:
            staged = pinned_like(target)  # torch reuses pinned memory only once its copy has run
        staged.numpy()[...] = values
        # MPS may read its source after that is freed.
        return target.copy_(staged, non_blocking=target.device.type != "mps")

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


def pinned_words(count: int, device: torch.device) -> Tensor:
    """Host memory from which a copy to `device` does not make the host wait."""
    return torch.empty(count, dtype=torch.int64, device="cpu", pin_memory=has_streams(device))

"""Which devices a process group can communicate from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, numerics


@compat.constant_result
def _device_for_cpu_tensors(group: Any) -> str:
    config = torch.distributed.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"
    kinds = [pair.partition(":")[0] for pair in config.split(",")]
    return "cpu" if "cpu" in kinds else kinds[0]


def meeting_device(device: torch.device, groups: Sequence[Any]) -> torch.device:
    """Where tensors of `device` must be for these groups' collectives. NCCL takes no CPU ones."""
    for group in groups if device.type == "cpu" else ():
        if (kind := _device_for_cpu_tensors(group)) != "cpu":
            return torch.device(kind)
    return device


def sendable(x: Tensor, groups: Sequence[Any]) -> Tensor:
    """`x`, or a copy on the device that these groups need."""
    return numerics.moved(x, meeting_device(x.device, groups))

"""The device's copy of the table of addresses."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from funcopt._engine.backends import streams


class Addresses:
    """Uploads a table when it changes. A captured graph gets one of its own, in its own pool."""

    def __init__(self, slots: Sequence[int], device: torch.device) -> None:
        self._slots, self._device = np.array(slots), device
        self._table = torch.empty(len(slots), dtype=torch.int64, device=device)
        self._uploads, self._uploaded = streams.Uploads(), b""

    def on_device(self, addresses: "array[int]") -> Tensor:
        wanted = np.frombuffer(addresses, np.int64)[self._slots]
        wanted[0] = 1
        if streams.is_capturing(self._device):
            return self._uploads.send(wanted, torch.empty_like(self._table))
        self._uploads.prepare(self._table)
        if wanted.tobytes() != self._uploaded:
            self._uploaded = b""  # or an interrupt could leave a table that passes for the old
            self._uploads.send(wanted, self._table)
            self._uploaded = wanted.tobytes()
        return self._table

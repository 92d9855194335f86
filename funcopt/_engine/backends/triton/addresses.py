"""The device's copy of the table of addresses."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from funcopt._engine.backends import streams


class Addresses:
    """Uploads a table when it changes, on the current stream and without waiting.

    A captured graph repeats its upload at each replay. So it gets a temporary table in its own
    pool, and pinned memory that nothing changes or frees.
    """

    def __init__(self, slots: Sequence[int], device: torch.device) -> None:
        self._slots, self._device = np.array(slots), device
        self._table = torch.empty(len(slots), dtype=torch.int64, device=device)
        self._uploaded = b""
        self._spare: Tensor | None = None  # pinned ahead, since a capture may forbid pinning
        self._captured: list[Tensor] = []

    def _staging(self) -> Tensor:
        return streams.pinned_words(len(self._slots), self._device)

    def on_device(self, addresses: "array[int]") -> Tensor:
        wanted = np.frombuffer(addresses, np.int64)[self._slots]
        wanted[0] = 1
        if streams.is_capturing(self._device):
            staged, self._spare = self._staging() if self._spare is None else self._spare, None
            staged.numpy()[:] = wanted
            self._captured.append(staged)
            return torch.empty_like(self._table).copy_(staged, non_blocking=True)
        if self._spare is None:
            self._spare = self._staging()
        if wanted.tobytes() != self._uploaded:
            staged = self._staging()  # torch reuses pinned memory only once its copy has run
            staged.numpy()[:] = wanted
            self._uploaded = b""  # or an interrupt could leave a table that passes for the old
            self._table.copy_(staged, non_blocking=True)
            self._uploaded = wanted.tobytes()
        return self._table

"""Live options: from `param_groups` to the tensors that a fused step reads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._engine.backends.streams import Uploads

PLAIN = frozenset((float, int, bool))


def numbers(given: Sequence[Any], name_of: Callable[[int], str]) -> tuple[Any, dict[int, Tensor]]:
    """As floats, with 1 for a tensor on an accelerator, which is never read; and those tensors."""
    plain, elsewhere = list(given), {}
    for k, x in () if PLAIN.issuperset(map(type, given)) else enumerate(given):
        if isinstance(x, Tensor):
            x = checks.number(name_of(k), x.detach().squeeze())
            plain[k] = float(x) if x.is_cpu else 1.0
            elsewhere.update({} if x.is_cpu else {k: x})
        elif type(x) not in PLAIN and not isinstance(x, np.bool_):
            plain[k] = checks.number(name_of(k), x, allow_inf=True)
    return np.array(plain, np.float64), elsewhere


class Table:
    """A tensor on a device, whose values come from the host with no wait."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(shape, dtype=dtype, device=device)
        self._memory = self.tensor.numpy() if self.tensor.is_cpu else None
        self._written: Any = None
        self._uploads = Uploads()

    def write(self, values: Any) -> None:
        if self._memory is not None:
            self._memory[...] = values
        elif self._written is None or not np.array_equal(values, self._written):
            self._uploads.send(values, self.tensor)
            self._written = None if self._uploads.captured else values  # a replay writes too

    def put(self, places: Any, value: Tensor) -> None:
        """Write a 0-d tensor at these ascending places, with one copy for each run of them."""
        for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1) if len(places) else ():
            self.tensor[run[0] : run[-1] + 1].copy_(numerics.moved(value, self.tensor.device))

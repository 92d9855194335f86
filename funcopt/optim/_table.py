"""Live options: from `param_groups` to the tensors that a fused step reads."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base import checks, numerics

_PLAIN = frozenset((float, int, bool))


class Numbers:
    """The options that were last read.

    Attributes:
        values: As floats, with 1 for a tensor on an accelerator, which is never read on the host.
        elsewhere: Those tensors, by position.
    """

    def __init__(self) -> None:
        self._given: Sequence[Any] | None = None
        self.values = np.zeros(0)
        self.elsewhere: dict[int, Tensor] = {}

    def read(self, given: Sequence[Any], name_of: Callable[[int], str]) -> bool:
        """Take these, and say whether any may have changed."""
        last = self._given
        if last is not None and len(last) == len(given) and all(map(operator.is_, given, last)):
            return False
        plain, elsewhere, has_tensors = list(given), {}, False
        if not _PLAIN.issuperset(map(type, given)):
            for k, x in enumerate(given):
                if isinstance(x, Tensor):
                    x = checks.number(name_of(k), x.detach().squeeze())
                    plain[k], has_tensors = float(x) if x.is_cpu else 1.0, True
                    elsewhere.update({} if x.is_cpu else {k: x})
                elif type(x) not in _PLAIN and not isinstance(x, np.bool_):
                    plain[k] = checks.number(name_of(k), x, allow_inf=True)
        self.values, self.elsewhere = np.array(plain, np.float64), elsewhere
        self._given = None if has_tensors else given  # a tensor may be filled in place
        return True


class Table:
    """A tensor on a device, whose values come from the host with no wait."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(shape, dtype=dtype, device=device)
        self._memory = self.tensor.numpy() if self.tensor.is_cpu else None
        self._written: Any = None

    def write(self, values: Any) -> None:
        if self._memory is not None:
            self._memory[...] = values
        elif self._written is None or not np.array_equal(values, self._written):
            x = self.tensor  # equal values are not sent again, which a graph could not capture
            x.copy_(numerics.moved(torch.as_tensor(values, device="cpu"), x.device, x.dtype))
            self._written = values

    def put(self, index: Any, value: Tensor) -> None:
        self.tensor[index].copy_(numerics.moved(value, self.tensor.device))

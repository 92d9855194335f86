"""A factory's state in release 0.1, where only parameters that started together shared entries.

Each parameter keeps its own counts. All else that a group shares is that of its eldest parameter.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

STARTED = "started"


def shared_of_eldest(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of one group's entries."""

    def age(shared: Mapping[str, Any]) -> tuple[bool, int]:
        counts = [x for x in shared.values() if isinstance(x, Tensor) and not x.ndim]
        return bool(shared.get(STARTED)), sum(int(x) for x in counts if x.dtype == torch.int32)

    owns = [{k: x for k, x in own.items() if k == STARTED or _is_shared(k)} for own in states]
    return {k: x for k, x in max(owns, key=age, default={}).items() if k != STARTED}


def _is_shared(key: Any) -> bool:
    return isinstance(key, str) and "/" in key and "*" not in key.split("/")[2:]

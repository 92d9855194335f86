"""torch's functional collectives: the ones that `torch.compile` can trace."""

from typing import Any

import torch.distributed._functional_collectives as collectives
from torch import Tensor


def all_reduce(x: Tensor, op: str, group: Any) -> Tensor:
    result = collectives.all_reduce(x, op, group)
    return result.wait() if isinstance(result, collectives.AsyncCollectiveTensor) else result

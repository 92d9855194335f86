"""Whether ranks that save under one key hold the same thing there."""

import zlib
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout


def _fingerprint(x: Any) -> Any:
    """What must be equal on two ranks for their `x` to be the same logical tensor."""
    if _layout.is_sharded(x):
        return tuple(x.shape), zlib.crc32(x.device_mesh.mesh.flatten().cpu().numpy().tobytes())
    return tuple(x.shape), zlib.crc32(x.reshape(-1).cpu().view(torch.uint8).numpy())


def check(flat: dict[str, Tensor], group: Any) -> None:
    seen = defaultdict(set)
    for prints in _groups.gather_objects({k: _fingerprint(x) for k, x in flat.items()}, group):
        for key, fingerprint in prints.items():
            seen[key].add(fingerprint)
    if differing := [key for key, found in seen.items() if len(found) > 1]:
        raise ValueError(
            f"The ranks of `check_across` hold different things under {pytrees.some(differing)}, "
            "and a distributed checkpoint would keep only one. Save each rank's state under a key "
            "of its own, such as f'optimizer{stage}'."
        )

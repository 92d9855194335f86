"""Shards that look like whole tensors: the flat vectors of FSDP1 and of DeepSpeed's ZeRO."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from funcopt._base import compat
from funcopt._base.compat import flat_shards as _theirs
from funcopt._distributed.groups import job_size

NAME_THE_RANKS = "Pass it `sharded_over=`, the group of the ranks that hold the shards"


def may_be_here() -> bool:
    return not compat.is_compiling() and job_size() > 1


def among(leaves: Sequence[Any]) -> list[int]:
    """The places of the leaves that are flat shards, or views or gradients of them."""
    if not may_be_here():
        return []
    plain = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor) and compat.has_memory(x)}
    marked = {i for i, x in plain.items() if x.ndim == 1 and _theirs.is_marked(x)}
    if not marked and any(x.ndim != 1 for x in plain.values() if x.is_floating_point()):
        return []
    memory = _theirs.fsdp1_memory() if plain else {}
    return [
        i
        for i, x in plain.items()
        if _theirs.is_flat_parameter(x) or memory.get(x.untyped_storage().data_ptr(), i in marked)
    ]


def refusal(leaf: str, what: str, remedy: str) -> ValueError:
    return ValueError(
        f"{leaf} is this rank's part of a flattened parameter, as under FSDP1 or DeepSpeed's ZeRO, "
        f"but {what} needs whole tensors or all ranks. {remedy}, or shard the model with "
        "torch.distributed.fsdp.fully_shard."
    )

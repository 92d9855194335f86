"""What a sparse tensor holds before it is coalesced."""

from torch import Tensor


def entries(x: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices, which may repeat, and its values, which have no derivative."""
    return x._indices(), x._values()

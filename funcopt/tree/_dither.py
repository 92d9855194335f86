"""Cheap noise for rounding: a hash of a seed, a leaf's number and an element's logical position.

It is uniform for any one element, which is all that unbiased rounding needs. It is no source of
secrecy, and costs a twentieth of `_random`'s.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_GOLDEN, _FIRST, _SECOND = -0x61C88647, 0x21F0AAAD, 0x735A2D97


def _mixed(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _SECOND
    return x ^ ((x >> 15) & 0x1FFFF)


def numbers(count: int, device: torch.device) -> Sequence[Tensor]:
    """0, 1, 2, ... as tensors, so that leaves with different numbers share a kernel."""
    return torch.arange(count, dtype=torch.int32, device=device).unbind()


def dither(position: Tensor, seed: Tensor, leaf: Tensor, stream: Tensor | int, bits: int) -> Tensor:
    """An int32 from -2^(bits - 1) up to 2^(bits - 1). A leaf's streams share most of the work."""
    x = (position.to(torch.int32) + _mixed(_mixed(seed) + leaf * _GOLDEN)) * _FIRST
    odd = (_SECOND + 2 * stream * _GOLDEN) if isinstance(stream, Tensor) else _SECOND
    return ((x ^ (x >> 15)) * odd) >> (32 - bits)

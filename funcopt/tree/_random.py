"""Counter-based random numbers: Threefry-2x32 with 20 rounds, in per-element int32 arithmetic.

A draw is a function of the key, the draw count, the leaf's number and the element's position in
the logical tensor. So it is the same eagerly, fused, under `vmap`, sharded and in JAX.

A key is four int32 words: two key the cipher, and two are XORed into its counter.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt.tree import _dither, _leafwise
from funcopt.tree._leafwise import Column

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def split(key: Tensor, count: int, draw: Tensor | int = 0) -> Tensor:
    """`count` independent keys, as the rows of a matrix. Each `draw` gives other ones."""
    return torch.stack(_half_keys(key, count, draw), 1).reshape(count, 4)


def _half_keys(key: Tensor, count: int, draw: Tensor | int) -> list[Tensor]:
    """Two vectors. Key i is entry 2i of each, and then entry 2i + 1 of each."""
    numbers = torch.arange(2 * count, dtype=torch.int32, device=key.device)
    words = key.unbind()
    return list(_leafwise.map_elements(lambda x: _keyed(words, x, draw), [numbers])[0])


def normal(key: Tensor, draw: Tensor | int, column: Column) -> list[Any]:
    """Standard normal values like each leaf, in at least float32. None gives None.

    Complex values have variance 1 in all, as in `torch.randn`. The tails reach 7.5 deviations.
    """
    return _sample(_box_muller, key, draw, column)


def uniform(key: Tensor, draw: Tensor | int, column: Column) -> list[Any]:
    """Real values in [0, 1) like each leaf, in at least float32. None gives None."""
    return _sample(_unit_interval, key, draw, column)


def hashed(key: Tensor, draw: Tensor | int, column: Column) -> list[Any]:
    """`uniform` with 24 bits, in which only two scalars come from the cipher, and need no pass."""

    def on_leaf(leaf: Tensor, index: Tensor, *words: Tensor) -> Tensor:
        seed, offset, number = [numerics.scalar_for(word, leaf) for word in words]
        bits = _dither.dither(index, seed, number + offset, 0, 24)
        return torch.rsub(bits.to(numerics.real_dtype(leaf.dtype)), 0.5, alpha=-(2.0**-24))

    words = _keyed(key.unbind(), numerics.zero_count(key.device), draw)
    seeds = [[word] * len(column) for word in words]
    numbers = _dither.numbers(len(column), key.device)
    return _leafwise.map_elements(
        on_leaf, column, _leafwise.element_indices(column), *seeds, numbers
    )


def threefry(k0: Tensor, k1: Tensor, x0: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
    """Encrypt the counter (x0, x1) under the key (k0, k1). Sums wrap round."""
    schedule = (k0, k1, k0 ^ k1 ^ _PARITY)
    x0, x1 = x0 + k0, x1 + k1
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            x0 = x0 + x1
            x1 = x0 ^ ((x1 << bits) | ((x1 >> (32 - bits)) & (2**bits - 1)))
        x0, x1 = x0 + schedule[block % 3], x1 + (schedule[(block + 1) % 3] + block)
    return x0, x1


def _keyed(words: Sequence[Tensor], x0: Tensor, x1: Tensor | int) -> tuple[Tensor, Tensor]:
    return threefry(words[0], words[1], words[2] ^ x0, words[3] ^ x1)


def _sample(
    shape_bits: Callable[[Tensor, Tensor, torch.dtype], Tensor],
    key: Tensor,
    draw: Tensor | int,
    column: Column,
) -> list[Any]:
    def on_leaf(leaf: Tensor, index: Tensor, *words: Tensor) -> Tensor:
        bits = _keyed([numerics.scalar_for(word, leaf) for word in words], *numerics.halves(index))
        return shape_bits(*bits, leaf.dtype)

    a, b = [half.unbind() for half in _half_keys(key, len(column), draw)]
    words = a[::2], b[::2], a[1::2], b[1::2]
    return _leafwise.map_elements(on_leaf, column, _leafwise.element_indices(column), *words)


def _box_muller(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """40 bits go to the radius, since they decide how far the tails reach, and 23 to the angle."""
    real = numerics.real_dtype(dtype)
    u = ((a & (2**31 - 1)).to(real) + ((b & 511).to(real) + 0.5) * 2.0**-9) * 2.0**-31
    angle = ((b >> 9).to(real) + 0.5) * (math.pi * 2.0**-22)
    if dtype.is_complex:
        radius = (-u.log()).sqrt()
        return torch.complex(radius * angle.cos(), radius * angle.sin())
    return (-2 * u.log()).sqrt() * angle.cos()


def _unit_interval(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    real = numerics.real_dtype(dtype)
    u = (a & (2**24 - 1)).to(real) * 2.0**-24
    return u + (b & (2**29 - 1)).to(real) * 2.0**-53 if real == torch.float64 else u

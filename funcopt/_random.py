"""Counter-based random numbers: Threefry-2x32 with 20 rounds, in per-element int32 arithmetic.

A draw is a function of the key, the draw count, the leaf's number and the element's position in
the logical tensor. So it is the same eagerly, fused, under `vmap`, sharded and in JAX.

A key is four int32 words: two key the cipher, and two are XORed into its counter.
"""

import math
import numbers
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt import _leafwise, _numerics
from funcopt._leafwise import Column

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def check_key(name: str, key: Any) -> int | Tensor:
    """An int of up to 128 bits, a 0-d integer tensor, or a key. Errors never show its value."""
    if isinstance(key, Tensor):
        is_seed = key.ndim == 0 and key.dtype in (torch.int32, torch.int64)
        if is_seed or (key.shape == (4,) and key.dtype == torch.int32):
            return key
        found = f"a {key.dtype} tensor of shape {tuple(key.shape)}"
    elif isinstance(key, numbers.Integral) and not isinstance(key, bool):
        if 0 <= int(key) < 2**128:
            return int(key)
        raise ValueError(f"`{name}` is out of range. Pass an int from 0 to 2**128 - 1.")
    else:
        found = "None" if key is None else f"a {type(key).__name__}"
    raise TypeError(f"`{name}` is {found}. Pass an int, or a key: an int32 tensor of shape (4,).")


def secret_seed() -> int:
    """128 bits from the operating system."""
    return secrets.randbits(128)


def as_key(key: int | Tensor, device: torch.device | str) -> Tensor:
    """What `check_key` accepted, as a new int32 tensor of shape (4,)."""
    if not isinstance(key, Tensor):
        words = [((key >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32, 64, 96)]
        return _leafwise.constants(words, torch.int32, torch.device(device))
    if key.ndim:
        return key.to(device, copy=True)
    low, high = _halves(key.to(device, torch.int64))
    return torch.stack([low, high, torch.zeros_like(low), torch.zeros_like(low)])


def split(key: Tensor, count: int, draw: Tensor | int = 0) -> Tensor:
    """`count` independent keys, as the rows of a matrix. Each `draw` gives other ones."""
    return torch.stack(_half_keys(key, count, draw), 1).reshape(count, 4)


def _half_keys(key: Tensor, count: int, draw: Tensor | int) -> list[Tensor]:
    """Two vectors. Key i is entry 2i of each, and then entry 2i + 1 of each."""
    numbers = torch.arange(2 * count, dtype=torch.int32, device=key.device)
    words = _leafwise.per_leaf(key)
    return [x for (x,) in _leafwise.map_rows(lambda x: _keyed(words, x, draw), 2, [numbers])]


def normal(key: Tensor, draw: Tensor | int, column: Column) -> list[Any]:
    """Standard normal values like each leaf, in at least float32. None gives None.

    Complex values have variance 1 in all, as in `torch.randn`. The tails reach 7.5 deviations.
    """
    return _sample(_box_muller, key, draw, column)


def uniform(key: Tensor, draw: Tensor | int, column: Column) -> list[Any]:
    """Real values in [0, 1) like each leaf, in at least float32. None gives None."""
    return _sample(_unit_interval, key, draw, column)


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


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.to(torch.int32), (x >> 32).to(torch.int32)


def _sample(
    shape_bits: Callable[[Tensor, Tensor, torch.dtype], Tensor],
    key: Tensor,
    draw: Tensor | int,
    column: Column,
) -> list[Any]:
    def on_leaf(leaf: Tensor, index: Tensor, *words: Tensor) -> Tensor:
        bits = _keyed([_numerics.beside(word, leaf) for word in words], *_halves(index))
        return shape_bits(*bits, leaf.dtype)

    a, b = [_leafwise.per_leaf(half) for half in _half_keys(key, len(column), draw)]
    words = a[::2], b[::2], a[1::2], b[1::2]
    return _leafwise.map_elements(on_leaf, column, _leafwise.element_indices(column), *words)


def _box_muller(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """40 bits go to the radius, since they decide how far the tails reach, and 23 to the angle."""
    real = _numerics.real_dtype(dtype)
    u = ((a & (2**31 - 1)).to(real) + ((b & 511).to(real) + 0.5) * 2.0**-9) * 2.0**-31
    angle = ((b >> 9).to(real) + 0.5) * (math.pi * 2.0**-22)
    if dtype.is_complex:
        radius = (-u.log()).sqrt()
        return torch.complex(radius * angle.cos(), radius * angle.sin())
    return (-2 * u.log()).sqrt() * angle.cos()


def _unit_interval(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    real = _numerics.real_dtype(dtype)
    u = (a & (2**24 - 1)).to(real) * 2.0**-24
    return u + (b & (2**29 - 1)).to(real) * 2.0**-53 if real == torch.float64 else u

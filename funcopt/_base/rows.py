"""Moving the rows that a sparse gradient holds between a table and a small dense tensor."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from funcopt._base import numerics
from funcopt._base.compat.sparse import entries


class Held(NamedTuple):
    """A sparse gradient by its distinct `rows`, in order.

    With `order`, row k is the sum of `values[order[starts[k] : starts[k + 1]]]`.
    """

    rows: Tensor
    values: Tensor | None
    order: Tensor | None = None
    starts: Tensor | None = None

    def padded(self, length: int) -> Tensor | None:
        """Each row's gradient, and then rows of zeros."""
        if self.values is None or self.order is None or self.starts is None:
            return None if self.values is None else _padded(self.values, length)
        starts = self.starts.new_full([length], len(self.order))
        starts[: len(self.rows)] = self.starts[:-1]
        sums = embedding_bag(self.order, as_matrix(self.values).contiguous(), starts, mode="sum")
        return sums.view(length, *self.values.shape[1:])


def with_rows(held: Held, others: Tensor) -> Held:
    """With no gradient for those of `others` that it lacks."""
    rows = torch.cat([held.rows, others]).unique()
    if (own := held.padded(len(held.rows))) is None:
        return Held(rows, None)
    zeros = own.new_zeros(len(rows), *own.shape[1:])
    return Held(rows, zeros.index_copy(0, torch.searchsorted(rows, held.rows), own))


def held_by(grad: Tensor) -> Held:
    """Repeated indices are added up in at least float32."""
    grad = numerics.promote(grad)
    if grad.is_cpu and grad.sparse_dim() == 1 and not (grad.requires_grad or grad.is_complex()):
        indices, values = entries(grad)
        count = values.shape[0]
        if values.numel() and (bits := count.bit_length()) + grad.shape[0].bit_length() < 63:
            # Far faster than torch's sort. Each key ends in its position, so it is stable.
            keys = indices.numpy()[0] << bits | np.arange(count)
            keys.sort()
            rows, order = keys >> bits, keys & (2**bits - 1)
            is_start = np.ones(count + 1, bool)
            np.not_equal(rows[1:], rows[:-1], out=is_start[1:-1])
            starts = is_start.nonzero()[0]
            return Held(
                torch.from_numpy(rows[starts[:-1]]), values, *map(torch.from_numpy, (order, starts))
            )
    grad = grad.coalesce()
    indices, values = grad.indices(), grad.values()
    if grad.sparse_dim() == 1:
        return Held(indices[0].contiguous(), values)
    rows, places = indices[0].unique_consecutive(return_inverse=True)
    zeros = values.new_zeros(len(rows), *grad.shape[1:])
    return Held(rows, zeros.index_put((places, *indices[1:]), values))


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def _padded(x: Tensor, length: int) -> Tensor:
    return torch.cat([x, x.new_zeros(length - len(x), *x.shape[1:])])


def gathered(table: Tensor, rows: Tensor, length: int) -> Tensor:
    """Those rows, and then rows of zeros."""
    return _padded(table.index_select(0, rows), length)


class Mover:
    """It moves rows with no derivative. A subclass may put the work off until `finish`."""

    def part(self, like: Tensor, length: int, spare: Tensor | None) -> Tensor:
        """Memory for some rows: `spare`, if that fits."""
        shape = length, *like.shape[1:]
        if spare is not None and like.is_cpu and (spare.shape, spare.dtype) == (shape, like.dtype):
            return spare
        return like.new_empty(shape)

    def take(self, table: Tensor, rows: Tensor, part: Tensor) -> None:
        """Fill `part` with those rows, and then rows of zeros."""
        count = rows.shape[0]
        torch.index_select(table.detach(), 0, rows, out=part[:count])
        part[count:].zero_()

    def put(self, table: Tensor, rows: Tensor, part: Tensor) -> None:
        """Put the first rows of `part` back."""
        pair = [table.detach(), part[: rows.shape[0]]]
        if table.dtype == part.dtype and all(map(_has_wide_words, pair)):
            pair = [x.view(torch.complex128) for x in pair]  # torch copies one element at a time
        pair[0].index_copy_(0, rows, pair[1])

    def add_up(self, held: Held, length: int, spare: Tensor | None) -> Tensor | None:
        return held.padded(length)

    def finish(self) -> None:
        pass


def _has_wide_words(x: Tensor) -> bool:
    if not (x.is_cpu and x.ndim > 1 and x.numel() and x.is_floating_point() and x.stride(-1) == 1):
        return False
    sizes = x.shape[-1], x.storage_offset(), *x.stride()[:-1]
    return math.gcd(x.data_ptr(), *[n * x.element_size() for n in sizes]) % 16 == 0

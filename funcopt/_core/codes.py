"""A float slot in 8 or 4 bits, with a float32 scale for each block of a row.

A code stands for (z - 1) / (top - 1) of its block's largest magnitude, where z is a float from 1 to
`top` with four bits of mantissa, or one. So codes are evenly spaced near zero and in proportion
further out, and a shift converts them. A block with no negative value, as of a second moment, gives
its sign bit to the range. Its scale is stored negated.

Rounding is stochastic. To the nearest code, a slot that moves by a thousandth would never move.
A slot that may be a divisor has a floor: in such a block, it rounds nothing but zero to zero.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.descriptions import is_unbiased
from funcopt._base.pytrees import Tree
from funcopt._core.narrow import VANISHING
from funcopt._distributed import layout as _layout
from funcopt._distributed.cuts import cuts
from funcopt.tree import _blocks, _dither, _leafwise
from funcopt.tree._blocks import BLOCKS, LARGEST, NIBBLES, Grid

# The codes are under a key such as "8-bit codes of float32 64x256". It says what only they would
# not, and as a key it is fixed under every transformation of a tree.
Packed: TypeAlias = dict[str, Tensor]
Path: TypeAlias = tuple[Any, ...]
# What a step may do with a slot: never divide by it, divide by its root, or anything.
Use: TypeAlias = Literal["factor", "square", "any"]
SCALES = "block scales"

_ONE = 0x3F800000
_SHIFTS = {8: 19, 4: 22}
_LIKE_SIGNED = {8: 64, 4: 6}  # the code with no sign that is about as large as code 1 with one
_SQUARES = ("nu", "nu_max", "exp_avg_sq", "max_exp_avg_sq", "square_avg")
_SMALLEST_SCALE = 2.0**-100  # so that the first code is a normal number
_LARGEST = torch.finfo(torch.float32).max
_NARROWEST = 8  # a shorter row would take as many bytes as in bfloat16
_LONG_VECTOR = 2**16


class Form(NamedTuple):
    """A packed slot. Its rows run over the axes from `axis` on, and have `count` blocks."""

    bits: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    axis: int
    count: int  # type: ignore[assignment]

    @property
    def key(self) -> str:
        sizes = "x".join([str(size) for size in self.shape])
        return f"{self.bits}-bit codes of {str(self.dtype).removeprefix('torch.')} {sizes}"

    def grid(self, parts: int = 1) -> Grid:
        """For one of so many equal parts of each row."""
        width = math.prod(self.shape[self.axis :])
        return Grid(width // parts, LARGEST if width % (2 * self.count) else width // self.count)

    def stored(self, kind: str) -> tuple[int, ...]:
        return *self.shape[: self.axis], self.grid().stored(kind)


def is_packed(node: Any) -> bool:
    return isinstance(node, dict) and SCALES in node


def form_of(slot: Mapping[str, Tensor]) -> Form:
    bits, _, _, dtype, sizes = min(slot).split()
    shape, scales = tuple([int(size) for size in sizes.split("x")]), slot[SCALES]
    return Form(int(bits[0]), getattr(torch, dtype), shape, scales.ndim - 1, int(scales.shape[-1]))


def form_for(x: Tensor, bits: int, dtype: torch.dtype) -> Form | None:
    """How to pack a slot that is laid out like `x`, or None if its rows or shards do not suit.

    No block crosses from one rank to another, or from one index of the leading axis to the next.
    """
    layout, shape = _layout.layout_of(x), tuple(x.shape)
    split = [] if layout is None else [cut for cut in cuts(layout) if cut.axis is not None]
    axis = max([min(1, x.ndim - 1), *[cut.axis or 0 for cut in split]])
    width, parts = math.prod(shape[axis:]), math.prod([c.ranks for c in split if c.axis == axis])
    if not x.ndim or not dtype.is_floating_point or width < _NARROWEST or shape[axis] % parts:
        return None
    if parts == 1 and not (split and x.ndim == 1):
        return Form(bits, dtype, shape, axis, -(-width // LARGEST))
    size = next((n for n in range(LARGEST, _NARROWEST - 1, -2) if width // parts % n == 0), None)
    # A model's vectors must have the same form on any number of ranks, for `dcp.load`.
    if size is None or (x.ndim == 1 and (size < LARGEST or width < _LONG_VECTOR)):
        return None
    return Form(bits, dtype, shape, axis, width // size)


def use_of(cls: type, name: str, squares: Sequence[str] | None = None) -> Use:
    if is_unbiased(cls, name):
        return "factor"
    return "square" if name in (_SQUARES if squares is None else squares) else "any"


def map_slots(fn: Callable[[Path, Any], Any], node: Tree, path: Path = ()) -> Tree:
    """Apply `fn` to each leaf of a state, where a packed slot is one leaf."""
    below = None if is_packed(node) else pytrees.children(node)
    if below is None:
        return fn(path, node)
    return below[2]([map_slots(fn, child, (*path, key)) for key, child in zip(below[0], below[1])])


def slots_of(state: Tree) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    map_slots(found.setdefault, state)
    return found


# One element.


def _top(bits: int, unsigned: Tensor) -> tuple[Tensor, Tensor]:
    """The largest code of a magnitude, and its level."""
    code = unsigned.to(torch.int32) * 2 ** (bits - 1) + (2 ** (bits - 1) - 1)
    return code, _level(code << _SHIFTS[bits])


def _level(shifted: Tensor) -> Tensor:
    """32·(z - 1), so that every level but 0 is at least 2."""
    return (shifted + (_ONE + (5 << 23))).view(torch.float32) - 32


def _decoded(bits: int, dtype: torch.dtype, code: Tensor, scale: Tensor) -> Tensor:
    mask, top = _top(bits, scale < 0)
    # With its top bit repeated, one shift puts both a code's magnitude and its sign in place.
    wide = code.view(torch.int8).to(torch.int32) if bits == 8 else code.to(torch.int32) << 28 >> 28
    shifted, mask_of_sign = wide << _SHIFTS[bits], ~mask << (32 - bits)
    # Under a scale of -inf, the code 0 is still zero, and all others overflow.
    unit = (scale / top).clamp_min(-_LARGEST).abs()
    size = _level(shifted & (mask << _SHIFTS[bits])) * unit
    signed = size.view(torch.int32) | (shifted & mask_of_sign)
    return numerics.cast(signed.view(torch.float32), dtype)


def _orders(x: Tensor) -> tuple[Tensor, Tensor]:
    """Integers in the order of |x|, with NaN last; and ones that are negative unless x is."""
    raw = numerics.cast(x, torch.float32).view(torch.int32)
    return raw & 0x7FFFFFFF, ~raw


def _encoded(
    bits: int, x: Tensor, largest: Tensor, signs: Tensor, noise: Any, floor: Any
) -> tuple[Tensor, Tensor]:
    """`floor` is a code, or None. A NaN or an infinity becomes the scale, so its block shows it."""
    x, unsigned, shift = numerics.cast(x, torch.float32), signs < 0, _SHIFTS[bits]
    scale = largest.view(torch.float32).clamp_min(_SMALLEST_SCALE)
    unsigned = unsigned & (scale <= _LARGEST) if floor is None else unsigned  # code 0 would hide it
    most, top = _top(bits, unsigned)
    size = _orders(x)[0]
    z = torch.addcmul(torch.ones_like(scale), size.view(torch.float32), top * (1 / 32) / scale)
    code = torch.minimum((z.view(torch.int32) + noise + (2 ** (shift - 1) - _ONE)) >> shift, most)
    if floor is None:
        code = code.clamp_min(0)  # for a NaN
    else:
        code = torch.maximum(code, torch.minimum(size, unsigned.to(torch.int32) * floor))
    code = code | ((x.view(torch.int32) >> (32 - bits)) & 2 ** (bits - 1))
    return code.to(torch.uint8), torch.where(unsigned, -scale, scale)


def _floor_among(bits: int, at_random: bool, values: Sequence[Tensor], signs: Any) -> Tensor:
    """The floor of a slot of any use, from all the slots of its element.

    A signed one may be rounded up to its first code. Its divisor must then be as large, since it
    may be no square.
    """
    size = functools.reduce(torch.maximum, [_orders(x)[0] for x in values])
    signed = (functools.reduce(torch.maximum, signs) >= 0).to(torch.int32)
    return (size.view(torch.float32) > VANISHING) * (
        1 + signed * (_LIKE_SIGNED[bits] - 1) * at_random
    )


# Whole slots.


class Opened(NamedTuple):
    """A packed slot as this rank sees it. `scales` and `codes` have an entry for each element."""

    slot: Packed
    form: Form
    grid: Grid
    scales: Tensor
    codes: Tensor

    def whole(self, shard: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        return _placed(shard, self.slot[SCALES], self.form.shape if shape is None else shape)


def _placed(shard: Tensor, like: Tensor, shape: Sequence[int]) -> Tensor:
    layout = _layout.layout_of(like)
    return _layout.assemble(
        shard, layout and _layout.contiguous(layout._replace(shape=torch.Size(shape)))
    )


def opened(slot: Packed) -> Opened:
    form = form_of(slot)
    scales, codes = _layout.local(slot[SCALES]), _layout.local(slot[form.key])
    parts, axis = form.count // scales.shape[-1], form.axis
    grid = form.grid(parts)
    shape = torch.Size((*scales.shape[:-1], form.shape[axis] // parts, *form.shape[axis + 1 :]))
    codes = codes if form.bits == 8 else _blocks.spread(codes, NIBBLES, grid, shape)
    return Opened(slot, form, grid, _blocks.spread(scales, BLOCKS, grid, shape), codes)


def decoded(slots: Sequence[Opened]) -> list[Tensor]:
    found: list[Any] = [None] * len(slots)
    for kind in dict.fromkeys([(x.form.bits, x.form.dtype) for x in slots]):
        codes = [x.codes if (x.form.bits, x.form.dtype) == kind else None for x in slots]
        new = _leafwise.map_elements(
            functools.partial(_decoded, *kind), codes, [x.scales for x in slots]
        )
        found = pytrees.overlay(new, found)
    return [slot.whole(x) for slot, x in zip(slots, found)]


def encoded(
    olds: Sequence[Opened],
    values: Sequence[Tensor],
    uses: Sequence[Use],
    owners: Sequence[Any],
    *seeds: Sequence[Tensor],
) -> list[Packed]:
    """Slots of one width, like `olds`. With no `seeds` for `dither`, it rounds to the nearest.

    Slots with equal `owners` are those of one parameter.
    """
    if not olds:
        return []
    bits, shards = olds[0].form.bits, [_layout.local(x) for x in values]
    orders = pytrees.unzip(_leafwise.map_elements(_orders, shards), 2)
    largest, signs = [
        [_blocks.block_max(x, old.grid, old.scales) for x, old in zip(own, olds)] for own in orders
    ]
    positions = [[_layout.local(x) for x in _leafwise.element_indices(values)]] if seeds else []
    together: dict[Any, list[int]] = {}
    for index, owner in enumerate(owners):
        together.setdefault(owner, []).append(index)
    peers = [
        together[k] if use == "any" and together[k][1:] else [] for use, k in zip(uses, owners)
    ]
    kinds = [(use != "factor", len(own)) for use, own in zip(uses, peers)]

    def encode(floored: bool, n: int, x: Tensor, largest: Tensor, signs: Tensor, *rest: Any) -> Any:
        drawn = [numerics.scalar_for(word, x) for word in rest[2 * n :]]
        noise = _dither.dither(*drawn, _SHIFTS[bits]) if drawn else 0  # type: ignore[call-arg, arg-type]
        floor = _floor_among(bits, bool(drawn), rest[:n], rest[n : 2 * n]) if n else 1
        return _encoded(bits, x, largest, signs, noise, floor if floored else None)

    def stored(old: Opened, key: str, kind: str | None, x: Tensor) -> Tensor:
        if kind is not None:
            x = _blocks.collect(x, kind, old.grid, _layout.local(old.slot[key]).shape, old.scales)
        return old.whole(x if _leafwise.tracer() else x.contiguous(), old.slot[key].shape)

    rows: list[Any] = [None] * len(olds)
    for kind in dict.fromkeys(kinds):
        alike = [x if own == kind else None for x, own in zip(shards, kinds)]
        beside = [
            [None if x is None else column[own[i]] for x, own in zip(alike, peers)]
            for column in (shards, signs)
            for i in range(kind[1])
        ]
        columns: Any = alike, largest, signs, *beside, *positions, *seeds
        new = _leafwise.map_elements(functools.partial(encode, *kind), *columns)
        rows = pytrees.overlay(new, rows)
    return [
        {
            old.form.key: stored(old, old.form.key, NIBBLES if bits == 4 else None, codes),
            SCALES: stored(old, SCALES, BLOCKS, scales),
        }
        for old, (codes, scales) in zip(olds, rows)
    ]


def filled(form: Form, like: Tensor, value: Tensor) -> Packed:
    """A slot laid out as `like` is, that holds one value throughout."""
    shard = _layout.local(like.detach())
    code, scale = _encoded(form.bits, value, *_orders(value), 0, 1)
    grid = form.grid(form.shape[form.axis] // shard.shape[form.axis])

    def full(x: Tensor, kind: str | None) -> Tensor:
        shape = shard.shape if kind is None else (*shard.shape[: form.axis], grid.stored(kind))
        own = x.expand(shape).clone(memory_format=torch.contiguous_format)
        return _placed(own, like, form.shape if kind is None else form.stored(kind))

    codes = full(code, None) if form.bits == 8 else full(code * 17, NIBBLES)
    return {form.key: codes, SCALES: full(scale, BLOCKS)}


def as_floats(slot: Packed) -> Tensor:
    return decoded([opened(slot)])[0]


def packed_like(likes: Sequence[Packed], values: Sequence[Tensor], use: Use) -> list[Packed]:
    """One parameter's slots, whole or sharded in any way, in the forms and layouts of `likes`."""
    olds, own = [opened(like) for like in likes], []
    for old, value in zip(olds, values):
        shard = _layout.part_of(value.detach(), _layout.layout_of(old.whole(old.scales)))
        own.append(old.whole(shard.to(old.scales.device)))
    return encoded(olds, own, [use] * len(olds), [None] * len(olds))

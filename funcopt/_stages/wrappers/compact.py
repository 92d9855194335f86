"""Keeping a stage's slots in 8 or 4 bits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import NonNegativeInt
from funcopt._base.compat.optim import never_compiled
from funcopt._base.descriptions import field_of
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import packed
from funcopt._core import GradientTransformation, Rule, codes, describe, ownership
from funcopt._core.codes import Path
from funcopt._core.lazy_fills import LazyFills, fill_of
from funcopt._core.properties import TRANSPARENT
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import changed, factory, frozen
from funcopt._core.wrapper import Wrapper, rebuilt
from funcopt._distributed import layout as _layout
from funcopt._stages.wrappers.inject import Injected
from funcopt.tree import _dither

MIN_SIZE = 4096


# `draws` only seeds the rounding, so any value will do. It is a record: a checkpoint may lack it.
@describe(draws="record", inner_state="inner")
class CompactState(NamedTuple):
    """The steps taken, and a stage's state in which a packed slot is a dict of codes and scales."""

    draws: Tensor
    inner_state: Any


def _owner(path: Path, leaves: dict[Path, Any]) -> Path | None:
    """The parameter that a slot is for: the longest of their paths with which its own ends."""
    for start in range(len(path) + 1):
        if path[start:] in leaves:
            return path[start:]
    return None


def _is_loose(cls: Any, name: str) -> bool:
    field = field_of(cls, name)
    return field.kind in ("slot", "inner") and not field.exact


def _holders(state: Any, path: Path) -> list[tuple[Any, Any]]:
    """Each node on the way to a slot, and the key under which it holds the next."""
    found = []
    for key in path:
        found.append((state, key))
        if pytrees.is_named_tuple(state):
            state = getattr(state, key)
        elif isinstance(state, dict | list | tuple):
            state = state[key]
        else:
            keys, values, _ = pytrees.children(state) or ([], [], None)
            state = values[keys.index(key)]
    return found


def _may_pack(state: Any, path: Path) -> bool:
    """Whether all the fields that lead there are slots that need not be exact."""
    holders = _holders(state, path)
    return all([_is_loose(type(x), key) for x, key in holders if pytrees.is_named_tuple(x)])


def _use(stage: Any, state: Any, field: Path) -> codes.Use:
    names = [(type(x), key) for x, key in _holders(state, field) if isinstance(key, str)]
    return codes.use_of(*names[-1], stage.properties.squares) if names else "any"


@frozen
class Coded(Wrapper):
    """One stage that wraps no other. Guards and windows stay outside, and choose between codes."""

    inner: GradientTransformation
    bits: int
    min_size: int
    State = object
    _before = TRANSPARENT

    def __post_init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return repr(self.inner)

    @never_compiled
    def _init(self, params: Tree) -> Tree:
        with LazyFills(), ownership.only_exact():
            state = self.inner._init(params)
        leaves = codes.slots_of(params)

        def stored(path: Path, slot: Any) -> Any:
            if _layout.is_owned(slot):
                return _layout.copied(slot)
            if (value := fill_of(slot)) is None:  # such as a copy of the parameter
                return slot
            param = leaves.get(_owner(path, leaves))  # type: ignore[arg-type]
            if not isinstance(param, Tensor) or param.shape != slot.shape:
                return slot.clone(memory_format=torch.contiguous_format)
            wanted = slot.numel() >= self.min_size and _may_pack(state, path)
            if wanted and (form := codes.form_for(slot, self.bits, slot.dtype)) is not None:
                return codes.filled(form, slot, value)
            alike = getattr(param, "placements", None) == getattr(slot, "placements", None)
            return torch.empty_like(
                param if alike else slot, dtype=slot.dtype, device=slot.device
            ).copy_(slot)

        state = codes.map_slots(stored, state)
        if not any(map(codes.is_packed, codes.slots_of(state).values())):
            return state
        return CompactState(numerics.zero_count(numerics.device_of(leaves.values())), state)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        if not isinstance(state, CompactState):
            return ctx.run(self.inner, updates, state, params)
        slots = codes.slots_of(state.inner_state)
        olds = {path: codes.opened(x) for path, x in slots.items() if codes.is_packed(x)}
        values = dict(zip(olds, codes.decoded(list(olds.values()))))
        floats = codes.map_slots(lambda path, x: values.get(path, x), state.inner_state)
        moves, new = ctx.run(self.inner, updates, floats, params)

        news = codes.slots_of(new)
        paths = [path for path in olds if news[path] is not values[path]]
        leaves = {path: number for number, path in enumerate(codes.slots_of(updates))}
        owners = {path: _owner(path, leaves) or () for path in olds}
        fields = {path: path[: len(path) - len(owner)] for path, owner in owners.items()}
        streams = list(dict.fromkeys(fields.values()))
        numbers = _dither.numbers(len(leaves), state.draws.device)
        # Apart from those, or a leaf with a stream's number would have a program of its own.
        stream_numbers = _dither.numbers(len(streams), state.draws.device)
        uses = {field: _use(self.inner, state.inner_state, field) for field in streams}
        encoded = codes.encoded(
            [olds[path] for path in paths],
            [news[path] for path in paths],
            [uses[fields[path]] for path in paths],
            [(owners[path], olds[path].form) for path in paths],
            [state.draws for _ in paths],
            [numbers[leaves[owners[path]]] for path in paths],
            [stream_numbers[streams.index(fields[path])] for path in paths],
        )
        kept = {path: old.slot for path, old in olds.items()}
        kept.update(dict(zip(paths, encoded)))
        return moves, CompactState(
            state.draws + 1, codes.map_slots(lambda path, x: kept.get(path, x), new)
        )


@frozen
class Compact(Wrapper):
    inner: GradientTransformation  # with each of its stages in a `Coded`
    State = object
    _before = TRANSPARENT

    def _init(self, params: Tree) -> Tree:
        return self.inner._init(params)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return ctx.run(self.inner, updates, state, params)


@frozen
class _Coder:
    bits: int
    min_size: int

    def __call__(self, tx: GradientTransformation) -> GradientTransformation:
        return rebuilt(tx, self._coded)

    def _coded(self, stage: Any) -> Any:
        if isinstance(stage, Injected):
            return changed(stage, inner=self(stage.inner), finishes=(*stage.finishes, self))
        if isinstance(stage, Coded):  # an inner `compact` has chosen
            return changed(stage, inner=stage.inner.inner)  # type: ignore[attr-defined]
        has_none = not stage._slot_names() if isinstance(stage, Rule) else _is_slotless(stage)
        return stage if stage._children() or has_none else Coded(stage, self.bits, self.min_size)


def _is_slotless(stage: Any) -> bool:
    state = getattr(stage, "State", object)
    return hasattr(state, "_fields") and not any([_is_loose(state, x) for x in state._fields])


def check_bits(name: str, bits: Any, choices: tuple[int, ...]) -> int:
    return checks.choice(name, checks.integer(name, bits), choices)


@factory
def compact(
    inner: GradientTransformation, bits: int = 8, *, min_size: NonNegativeInt = MIN_SIZE
) -> GradientTransformation:
    """Store the slots of `inner`, such as Adam's moments, in 8 or 4 bits. Arithmetic stays float32.

    Each block of up to 128 elements of a row has a float32 scale. Under `fuse`, the step's own
    kernel decodes and encodes, so no float copy is made. Dettmers and others, "8-bit Optimizers via
    Block-wise Quantization", 2022.

    A slot is packed if it has its parameter's shape and starts with one value throughout. So a copy
    of the weights stays as it is, as do a slot that is described as `exact`, and a wrapper's own
    state, such as `accumulate`'s sums.

    Args:
        inner: Any chain.
        bits: 8 or 4.
        min_size: Leaves with fewer elements keep float slots.

    >>> params = {"w": torch.zeros(256, 256)}
    >>> state = fo.compact(fo.adamw(1e-3)).init(params)
    >>> round(fo.tree.nbytes(state) / 256**2, 2)
    2.06
    """
    coder = _Coder(check_bits("bits", bits, (8, 4)), min_size)
    return Compact(coder(check_stage("inner", inner)))


def _is_entries(node: Any) -> bool:
    return type(node) is dict or (isinstance(node, dict) and pytrees.children(node) is None)


def expand(state: Tree) -> Tree:
    """The state of a `compact` chain as the chain inside would hold it, with its slots in floats.

    It also takes an `optimizer.state[p]`, or a `state_dict`, which torch's class can then load.

    >>> state = fo.compact(fo.scale_by_adam()).init([torch.zeros(64, 64)])
    >>> fo.expand(state).mu[0].shape
    torch.Size([64, 64])
    """
    if isinstance(state, CompactState):
        return expand(state.inner_state)
    if codes.is_packed(state):
        return codes.as_floats(state)
    slots = packed.by_slot(state) if _is_entries(state) else state
    return pytrees.map_fields(lambda _, child: expand(child), slots)

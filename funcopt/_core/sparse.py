"""A step on sparse gradients: the ordinary step, on trees in which some rows stand for each table.

The rows that a gradient holds are taken from its weight and from each of that weight's slots, and
put back afterwards. So a global norm or a guard sees them beside the dense leaves, and the engine
sees no sparse tensor. Rows of zeros pad them to a length that has been used before, if one will do.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcopt._base import compat, pytrees, rows
from funcopt._base.compat.sparse import entries
from funcopt._base.descriptions import field_of
from funcopt._base.pytrees import Spec, Tree
from funcopt._core.dispatch import Trees
from funcopt._core.gathered import Fix, Gathered
from funcopt._core.window_rows import OpenWindows, Window
from funcopt._distributed.layout import is_sharded
from funcopt.tree import _validate

Path: TypeAlias = tuple[Any, ...]
Lengths: TypeAlias = dict[int, int]  # by a table's place among the leaves
_Flat: TypeAlias = tuple[list[Any], list[Any], list[Any], Spec]  # of params, grads and state

_FEWEST = 2**11  # elements, in the rows that stand for a table
_SHORTEST, _SLACK = 8, 4
_TREES_KEPT, _LENGTHS_KEPT = 8, 16
_of_chains: Any = WeakIdKeyDictionary()


class _Known(NamedTuple):
    """Of one kind of tree.

    Attributes:
        slots: For a leaf, the places of its slots among the state's leaves.
        tables: The leaves whose rows may step alone.
        lengths: Those that were used, the newest first.
        spare: The last step's copies of rows on the CPU, where new memory costs page faults. Those
            of leaf i's gradient are under ~i.
    """

    key: Any
    slots: dict[int, list[int]]
    tables: set[int]
    lengths: list[Lengths]
    spare: dict[int, Tensor]


class Tables:
    """What is known of one chain's tables. A subclass, which knows the stages, says what is lazy.

    Attributes:
        exist: Whether any stage that takes sparse gradients has been built.
    """

    exist: ClassVar[bool] = False

    def __init__(self, tx: Any) -> None:
        self._trees: list[_Known] = []

    def refusal(self, tx: Any, params: Tree, state: Tree, index: int) -> str | None:
        """Why a leaf's rows cannot step alone, and the remedy."""
        raise NotImplementedError

    def check_masks(self, tx: Any, params: Tree, parts: Tree, state: Tree) -> None:
        """Refuse a chain that treats `parts`, which stands for `params`, in another way."""

    def windows(self, state: Tree, extra: dict[str, Any]) -> dict[int, tuple[Window, int]]:
        """By the id of each sum of gradients in the state, its window and its place there."""
        return {}

    def fixes(self, state: Tree, tables: dict[int, Tensor]) -> dict[int, Fix]:
        """By the id of a record in the state, what turns its next value into that for `tables`."""
        return {}

    def gather(self, tx: Any, trees: Trees, mover: rows.Mover | None) -> Gathered | None:
        """None if there is nothing sparse. Nothing is changed. For autograd, `mover` is None."""
        params, grads, state, extra = trees
        odd = [x for x in pytrees.flatten(grads, "grads")[0] if x is None or is_sparse(x)]
        windows = self.windows(state, extra) if odd else {}
        if not (windows or (odd and self._trees)) and all(x is None for x in odd):
            return None
        (weights, spec), (kept, state_spec) = pytrees.flatten(params), pytrees.flatten(state)
        _validate.check_dense(weights, spec, "params")
        given = list(pytrees.line_up(spec, grads, "grads"))
        known, opened = self._known(weights, spec, state_spec), OpenWindows(windows, kept)
        flat = weights, given, kept, spec
        if not (held := self._held(tx, trees, flat, known, opened, detach=bool(mover))):
            return None
        lengths = _lengths(known.lengths, {i: x.rows.shape[0] for i, x in held.items()}, weights)
        whole, parts = [*weights, *kept], [*weights, *kept]
        moves: dict[int, Tensor | None] = {}
        shapes: dict[int, torch.Size] = {}
        spare, used, first = known.spare, {}, len(weights)
        for i, x in held.items():
            given[i] = used[~i] = (mover or rows.Mover()).add_up(x, lengths[i], spare.pop(~i, None))
            if given[i] is not None:
                shapes[id(given[i])] = weights[i].shape
            moved = None if given[i] is None and not x.rows.numel() else x.rows
            for k in (i, *[first + k for k in known.slots[i]]):
                if mover is None:
                    parts[k] = rows.gathered(whole[k], x.rows, lengths[i])
                else:
                    parts[k] = used[k] = mover.part(whole[k], lengths[i], spare.pop(k, None))
                    mover.take(whole[k], x.rows, parts[k])
                moves[k], shapes[id(parts[k])] = moved, whole[k].shape
        if mover is not None:
            mover.finish()

        def recycle() -> None:
            if not torch.is_inference_mode_enabled():
                spare.update({k: x for k, x in used.items() if x is not None and x.is_cpu})

        small = pytrees.unflatten(spec, parts[:first])
        if lengths not in known.lengths:
            self.check_masks(tx, params, small, state)
            known.lengths[:] = [lengths, *known.lengths[: _LENGTHS_KEPT - 1]]
        fixes, placed = self.fixes(state, {i: weights[i] for i in held}), {}
        for k, x in enumerate(whole) if fixes or opened.flags else ():
            if id(x) in fixes:
                placed[k] = fixes[id(x)]
            elif id(x) in opened.flags and opened.closes:
                parts[k], moves[k] = opened.with_flags(x, x), torch.arange(len(x), device=x.device)
            elif id(x) in opened.flags:
                placed[k] = functools.partial(opened.with_flags, x)
        own_state = pytrees.unflatten(state_spec, parts[first:])
        own_trees = small, pytrees.unflatten(spec, given), own_state, extra
        sums = {first + k: x for k, x in opened.open_sums.items()}
        return Gathered(
            own_trees, shapes, (params, state), whole, moves, sums, placed, mover, recycle
        )

    def _held(
        self, tx: Any, trees: Trees, flat: _Flat, known: _Known, opened: OpenWindows, detach: bool
    ) -> dict[int, rows.Held]:
        """The rows to step of each table, once it has been checked."""
        (params, _, state, _), (weights, given, kept, spec) = trees, flat
        held: dict[int, rows.Held] = {}
        for i, grad in enumerate(given):
            # A table with no gradient has no rows, so its step is like the others.
            if is_sparse(grad):
                _check_gradient(grad, weights[i], spec, i)
                _check_indices(grad, spec, i)
            elif grad is not None or weights[i] is None or not (i in known.tables or opened.closes):
                continue
            if i not in known.slots:
                known.slots[i] = _slots_of(params, state, i)
            if i not in known.tables:
                if grad is None and not opened.has_sparse_rows(known.slots[i]):
                    continue
                if refusal := self._refusal(tx, params, state, i):
                    name = pytrees.leaf_name("grads", spec, i)
                    raise ValueError(f"{name} is sparse, but {refusal}")
                known.tables.add(i)
            _check_slots([kept[k] for k in known.slots[i]], weights[i], spec, i)
            if grad is None:
                held[i] = rows.Held(weights[i].new_empty(0, dtype=torch.int64), None)
            else:
                held[i] = rows.held_by(grad.detach() if detach and grad.requires_grad else grad)
            held[i] = opened.rows_to_step(held[i], known.slots[i])
        return held

    def _known(self, weights: list[Any], *specs: Spec) -> _Known:
        key = specs, [x is not None and (type(x), x.shape) for x in weights]
        if (found := next((x for x in self._trees if x.key == key), None)) is None:
            self._trees = [found := _Known(key, {}, set(), [], {}), *self._trees[: _TREES_KEPT - 1]]
        return found

    def _refusal(self, tx: Any, params: Tree, state: Tree, index: int) -> str | None:
        if is_sharded(table := pytrees.leaves(params)[index]):
            return "its table is sharded. Leave it out of the sharding, or use sparse=False."
        if not table.ndim:
            return "it has no rows. Call .to_dense() on it."
        return self.refusal(tx, params, state, index)


def _slots_of(params: Tree, state: Tree, index: int) -> list[int]:
    paths = pytrees.key_paths(params)
    path, tops = paths[index], {x[0] for x in paths if x}
    return [
        place
        for place, keys in enumerate(_slot_keys(state))
        if keys is not None
        # A field may hold a dict of slots by their names.
        and keys[bool(path and keys and keys[0] not in tops) :][: len(path)] == path
    ]


def _lengths(used: list[Lengths], counts: Lengths, weights: list[Tensor]) -> Lengths:
    """The shortest that have been used and will do, or new ones that shorten few of them.

    None may take far more memory than the step's largest gradient.
    """
    widths = {i: math.prod(weights[i].shape[1:]) for i in counts}
    most = _SLACK * max(_FEWEST, *[max(n, _SHORTEST) * widths[i] for i, n in counts.items()])
    alike = [x for x in used if x.keys() == counts.keys()]
    alike = [x for x in alike if all(n * widths[i] <= most for i, n in x.items())]
    if enough := [x for x in alike if all(n <= x[i] for i, n in counts.items())]:
        return min(enough, key=lambda x: sum(x.values()))
    last = alike[0] if alike else {}
    return {i: max(last.get(i, 0), _roomy(n, weights[i].shape)) for i, n in counts.items()}


def _roomy(count: int, shape: torch.Size) -> int:
    """One of four lengths in each octave, or all the rows."""
    least = max(int(count * 1.1), _FEWEST // max(math.prod(shape[1:]), 1), _SHORTEST)
    unit = 2 ** ((least - 1).bit_length() - 3)
    return min(-(-least // unit) * unit, shape[0])


def tables_of(tx: Any) -> Tables | None:
    """None if no stage of the chain takes sparse gradients."""
    if not Tables.exist:
        return None
    if (found := _of_chains.get(tx, tx)) is tx:
        kinds = [x._tables for x in tx._walk() if hasattr(x, "_tables")]
        found = _of_chains[tx] = kinds[0](tx) if kinds else None
    return found  # type: ignore[no-any-return]


def is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_sparse


def _slot_keys(node: Any) -> Iterator[Path | None]:
    """For each leaf of a state, its keys within the slot that holds it, or None."""
    if (below := pytrees.children(node)) is None:
        yield None
        return
    for key, child in zip(below[0], below[1]):
        if pytrees.is_named_tuple(node) and field_of(type(node), key).kind == "slot":
            yield from pytrees.key_paths(child)
        else:
            yield from _slot_keys(child)


def _check_gradient(grad: Tensor, param: Any, spec: Spec, index: int) -> None:
    if param is None or (grad.shape, grad.device) != (param.shape, param.device):
        here, there = (pytrees.leaf_name(name, spec, index) for name in ("grads", "params"))
        ours, its = (param is not None and _validate.difference(grad, param)) or (
            "is given",
            "is None",
        )
        raise ValueError(f"{here} {ours}, but {there} {its}. Make it match its parameter.")


def _check_indices(grad: Tensor, spec: Spec, index: int) -> None:
    """torch does not check them when it makes a sparse tensor, and may crash on them later."""
    if not grad.is_cpu or compat.under_torch_func():
        return
    for own, size in zip(entries(grad)[0].numpy(), grad.shape):
        if own.size and own.view(np.uint64).max() >= size:
            raise IndexError(
                f"{pytrees.leaf_name('grads', spec, index)} has the index "
                f"{own[own.view(np.uint64).argmax()]}, on an axis of size {size}. Build it with "
                "check_invariants=True to find the cause."
            )


def _check_slots(slots: list[Any], table: Tensor, spec: Spec, index: int) -> None:
    for x in slots:
        if not isinstance(x, Tensor) or x.shape[:1] != table.shape[:1]:
            raise ValueError(
                f"{pytrees.leaf_name('grads', spec, index)} is sparse and has {len(table)} rows, "
                f"but a slot of its state has the shape {tuple(getattr(x, 'shape', ()))}. "
                f"{_validate.STATE_REMEDY} Its rules must keep their state row by row."
            )

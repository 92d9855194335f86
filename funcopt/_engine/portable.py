"""Running a program on any device: through `torch.compile`, or one operation at a time.

A launch costs more than a small leaf does, so small leaves that read the same scalars are
gathered into one flat tensor. Large ones run where they lie.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._compat.engine import copy_each
from funcopt._engine.programs import (
    ALONG,
    BROADCAST,
    ELEMENTS,
    POSITIONS,
    SCALAR,
    STORE,
    Program,
    Row,
)

GATHER_BELOW = 2**17
GATHER_AT_MOST = 2**22

_compiled: dict[Any, Callable[..., list[Tensor]]] = {}


def _function(
    program: Program, reduces: bool, compiled: bool, in_place: tuple[int | None, ...]
) -> Callable[..., list[Tensor]]:
    """`f(inputs, targets)` on flat tensors. It stores results, and returns the other ones.

    `in_place` gives each stored result's input, or None for the next of `targets`. One tensor
    passed as both would be more aliasing than torch.compile takes.
    """
    actions = [action for action, _, _ in program.outputs]

    def apply(inputs: list[Tensor], targets: list[Tensor]) -> list[Tensor]:
        results = list(zip(actions, program.evaluate(inputs)))
        stored = [x.clone() for action, x in results if action == STORE]
        rest = [
            _reduced(x, action) if reduces and not action.endswith(ALONG) else x.clone()
            for action, x in results
            if action != STORE
        ]
        others = iter(targets)
        for k, x in zip(in_place, stored):
            (next(others) if k is None else inputs[k]).copy_(x)
        return rest

    if not compiled:
        return apply
    from funcopt._compat import inductor

    key = program.text(), reduces, in_place
    if key not in _compiled:
        _compiled[key] = inductor.compile_dynamic(apply)
    return _compiled[key]


def _reduced(x: Tensor, action: str, dims: tuple[int, ...] = (0,)) -> Tensor:
    return x.sum(dims) if action.startswith("sum") else x.amax(dims)


def _flat(x: Tensor) -> Tensor:
    return x.detach().as_strided((x.numel(),), (1,))


def _read(kind: str, slots: list[Any], row: Row, k: int, device: torch.device) -> Tensor:
    slot, a, b = row.inputs[k]
    if kind == POSITIONS:
        return torch.arange(row.size, device=device)
    x = _flat(slots[slot])
    if kind == BROADCAST:
        return x[:, None].expand(row.size // (a * b), b, a).reshape(-1)
    return x[a] if kind == SCALAR else x


def _batches(program: Program, rows: Sequence[Row]) -> list[list[Row]]:
    batches: list[list[Row]] = []
    filling: dict[Any, tuple[list[Row], int]] = {}
    for row in rows:
        scalars = tuple(x for x, (kind, _) in zip(row.inputs, program.inputs) if kind != ELEMENTS)
        key = scalars if row.size < GATHER_BELOW else id(row)
        batch, size = filling.get(key, ([], 0))
        if not batch or size + row.size > GATHER_AT_MOST:
            batch, size = [], 0
            batches.append(batch)
        batch.append(row)
        filling[key] = batch, size + row.size
    return batches


def launcher(
    program: Program, rows: Sequence[Row], device: torch.device, compiled: bool
) -> Callable[[list[Any], Any], None]:
    kinds = [kind for kind, _ in program.inputs]
    stores = [k for k, (action, _, _) in enumerate(program.outputs) if action == STORE]
    reductions = [k for k in range(len(program.outputs)) if k not in stores]
    actions = [action for action, _, _ in program.outputs]
    along = [k for k in reductions if actions[k].endswith(ALONG)]
    direct = functools.cache(functools.partial(_function, program, True, compiled))
    gathered = _function(program, not reductions, compiled, (None,) * len(stores))

    def alone(slots: list[Any], row: Row) -> list[list[Tensor]]:
        inputs = [_read(kind, slots, row, k, device) for k, kind in enumerate(kinds)]
        read = {row.inputs[k][0]: k for k, kind in enumerate(kinds) if kind == ELEMENTS}
        written = [row.outputs[k][0] for k in stores]
        targets = [_flat(slots[slot]) for slot in written if slot not in read]
        return [[x] for x in direct(tuple(map(read.get, written)))(inputs, targets)]

    def together(slots: list[Any], batch: list[Row]) -> list[list[Tensor]]:
        sizes = [row.size for row in batch]
        inputs = [
            _read(kind, slots, batch[0], k, device)
            if kind == SCALAR
            else torch.cat([_read(kind, slots, row, k, device) for row in batch])
            for k, kind in enumerate(kinds)
        ]
        flats = [
            torch.empty(sum(sizes), dtype=program.outputs[k][1], device=device) for k in stores
        ]
        terms = gathered(inputs, flats)
        for k, flat in zip(stores, flats):
            copy_each([_flat(slots[row.outputs[k][0]]) for row in batch], flat.split(sizes))
        return [
            [part if k in along else _reduced(part, actions[k]) for part in x.split(sizes)]
            for k, x in zip(reductions, terms)
        ]

    batches = _batches(program, rows)

    def launch(slots: list[Any], addresses: Any) -> None:
        for whole in batches:
            batch = [row for row in whole if row.gate < 0 or addresses[row.gate]]
            if not batch:
                continue
            totals = alone(slots, batch[0]) if len(batch) == 1 else together(slots, batch)
            for k, column in zip(reductions, totals):
                places = [row.outputs[k] for row in batch]
                if k in along:
                    for (slot, run, count), x in zip(places, column):
                        _flat(slots[slot]).copy_(
                            _reduced(x.view(-1, count, run), actions[k], (0, 2))
                        )
                else:
                    copy_each([slots[slot][entry] for slot, entry, _ in places], column)

    return launch

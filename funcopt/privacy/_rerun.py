"""Find state that no operator shows, by its effect: an example must give the same at the end."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt.privacy._factors import ExampleGradients


class Witness:
    """The first example of a loop whose gradient can show a change: finite, and not zero."""

    def __init__(self, leaves: list[Tensor]) -> None:
        self.row: int | None = None
        self._leaves = leaves
        self._is_telling = False
        self._draws: Any = None
        self._results: list[Tensor | None] = []

    def order(self, rows: list[int], batch: list[Tensor]) -> list[int]:
        """An example of middling size goes first. The extreme one would not see a running peak."""
        if self._is_telling:
            return rows
        sizes = torch.tensor(
            [sum(float(x[i].sum().real) for x in batch) for i in rows], device="cpu"
        )
        typical = rows[int((sizes == sizes.nanmedian()).int().argmax())]
        return [typical, *[row for row in rows if row != typical]]

    def before(self, row: int) -> None:
        if not self._is_telling:
            self._next = row, self._generators()

    def after(self, loss: Tensor, gradients: list[ExampleGradients]) -> None:
        if not self._is_telling:
            results = [loss, *(x.dense for x in gradients)]
            norm = _norm(results[1:])
            self._is_telling = 0 < norm < np.inf and bool(loss.isfinite())
            if self._is_telling or self.row is None:
                self.row, self._draws = self._next
                self._results = [None if x is None else x.clone() for x in results]

    @contextlib.contextmanager
    def same_draws(self) -> Iterator[None]:
        """The global generators go back to where they were, and then on to where they are."""
        now = self._generators()
        self._set_generators(self._draws)
        try:
            yield
        finally:
            self._set_generators(now)

    def check(self, loss: Tensor, gradients: list[ExampleGradients]) -> None:
        tolerance = max(1e-5, *(torch.finfo(x.dtype).eps for x in self._leaves))
        pairs = list(zip(self._results, [loss, *(x.dense for x in gradients)]))
        if _differ(pairs[:1], tolerance) or _differ(pairs[1:], tolerance):
            raise ValueError(
                f"Example {self.row} gave another loss or gradient when it was run again after the "
                "rest. So loss_fn keeps state, as in a NumPy array or a dict, through which one "
                "example can reach the others unclipped. That state may now hold private data. "
                "Update it outside loss_fn, from public data, and draw any random numbers from the "
                "global generators."
            )

    def _devices(self) -> list[tuple[Any, torch.device]]:
        devices = dict.fromkeys(x.device for x in self._leaves if not x.is_cpu)
        found = [(getattr(torch, device.type, None), device) for device in devices]
        return [(module, device) for module, device in found if hasattr(module, "get_rng_state")]

    def _generators(self) -> Any:
        on_devices = [module.get_rng_state(device) for module, device in self._devices()]
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_devices

    def _set_generators(self, states: Any) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        for (module, device), state in zip(self._devices(), states[3]):
            module.set_rng_state(state, device)


def _norm(parts: list[Tensor | None]) -> float:
    """The largest entry, which no square can overflow."""
    largest = [x.abs().max().cpu().double() for x in parts if x is not None and x.numel()]
    return torch.stack(largest).max().item() if largest else 0.0


def _differ(pairs: list[tuple[Any, Any]], tolerance: float) -> bool:
    if any((old is None) != (new is None) for old, new in pairs):
        return True
    finite = [[x.nan_to_num(0, 0, 0) for x in pair] for pair in pairs if pair[0] is not None]
    change = _norm([new - old for old, new in finite])
    return change > tolerance * _norm([old for old, _ in finite])

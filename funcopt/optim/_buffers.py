"""A model's buffers: averaging them with its weights, and holding them in a second pass."""

import base64
import contextlib
import io
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.compat.optim import Insides, writes_to
from funcopt._base.descriptions import fields_of
from funcopt._base.pytrees import Tree
from funcopt._stages.averaging import AverageWeights, AverageWeightsState
from funcopt.optim._saved import matched
from funcopt.schedules._base import value_at

# Elements, from which a buffer counts as a constant until torch has seen it change. It does not
# see the writes of batch_norm, or those to `.data`.
_LARGE = 2**16
Named = dict[str, Tensor]


def _stages(tx: Any, state: Tree) -> list[AverageWeights]:
    """With the values that the next step will give them."""
    tx = tx._as_built(state) if hasattr(tx, "_as_built") else tx
    below = [x for child in tx._children() for x in _stages(child, state)]
    return [tx] if isinstance(tx, AverageWeights) else below


def _last_count(state: Any) -> Any:
    """That of the last `average_weights`."""
    if isinstance(state, AverageWeightsState):
        return state.average_count
    if pytrees.is_named_tuple(state):
        state = [getattr(state, name) for name in fields_of(type(state), "inner")]
    state = list(state.values()) if isinstance(state, dict) else state
    found = map(_last_count, reversed(state) if isinstance(state, tuple | list) else ())
    return next((x for x in found if x is not None), None)


class Buffers:
    """Those that are in the model's `state_dict`, by name.

    Attributes:
        training: In eval mode, what the averages have overwritten.
        unsure: Those whose averages begin at the next step, and are only copies till then.
    """

    def __init__(self, averages: Named | None = None, training: Named | None = None) -> None:
        self.averages, self.training = averages or {}, training or {}
        self.unsure: set[str] = set()
        self.places: dict[str, tuple[dict[str, Any], str]] = {}
        self._seen: dict[str, Any] = {}

    def watch(self, modules: list[Insides]) -> None:
        rows = [(x, key) for x in modules for key, _ in x.buffers.items() if key not in x.unsaved]
        self.places = {x.prefix + key: (x.buffers, key) for x, key in rows}

    def current(self) -> Named:
        found = {name: own[key] for name, (own, key) in self.places.items() if key in own}
        return {name: x for name, x in found.items() if _is_writable(x)}

    def _averaged(self) -> list[tuple[str, Tensor, Tensor]]:
        """The buffers that differ from their averages, with those."""
        own = self.averages
        rows = [(n, x, own[n].to(x.device)) for n, x in self.current().items() if n in own]
        rows = [(n, x, a) for n, x, a in rows if n not in self.unsure and a.shape == x.shape]
        return [(n, x, a) for n, x, a in rows if not a.equal(x.to(a))]

    def start(self, names: set[str]) -> None:
        """Have these averages begin at the buffers as they are now."""
        self.unsure |= names
        own = self.current().items()
        self.averages |= {n: numerics.state_copy(x) for n, x in own if n in names and _is_small(x)}

    def load(self, name: str, value: Tensor, is_resume: bool) -> None:
        """The model is about to load this value."""
        self._seen.pop(name, None)
        if name in self.unsure or not is_resume:
            self.training.pop(name, None)
            had = self.averages.pop(name, None) is not None
            if _is_writable(value) and (had or (name in self.unsure and _is_small(value))):
                self.averages[name] = numerics.state_copy(value)
            self.unsure.discard(name)

    def _moving(self) -> tuple[Named, Named]:
        """At a step: the buffers that may have changed since the last, and those known to."""
        found, last = self.current(), self._seen
        large = {n: x for n, x in found.items() if x.numel() >= _LARGE and n not in self.averages}
        self._seen = {n: (x.dtype, x.device, id(x), writes_to(x)) for n, x in large.items()}
        new = {n for n, now in self._seen.items() if last.get(n, ())[:2] != now[:2]}
        found = {n: x for n, x in found.items() if n not in large or last.get(n) != self._seen[n]}
        return found, {n: x for n, x in found.items() if n not in new and x.is_floating_point()}

    @contextlib.contextmanager
    def stepping(self, run: Any, tx: Any, closure: Any, runs_model: Any) -> Iterator[Any]:
        """Round a step. It gives the closure for second passes, and then moves the averages."""
        moving, floats = self._moving()
        count: Any = _last_count(state := run.view.chain_state) if floats else None
        if stages := [] if count is None else _stages(tx, state):
            count, share = count.clone(), numerics.complement(value_at(stages[-1].decay, count))
        with self._held(moving if runs_model else {}):
            yield closure and self._held(moving)(closure)
        if stages:  # the count stands still if no step was taken
            share = numerics.as_scalar(share, numerics.widest_dtype(count.device), count.device)
            self._follow(floats, share * (_last_count(run.view.chain_state) != count))

    def _follow(self, buffers: Named, share: Tensor) -> None:
        shares = numerics.per_kind(lambda x: numerics.scalar_for(share, x))
        for name, x in buffers.items():
            new, old = numerics.promote(x.detach()), self.averages.get(name)
            old = old.to(new) if old is not None and old.shape == x.shape else new
            self.averages[name] = numerics.towards(old, new, shares(new))

    @contextlib.contextmanager
    def _held(self, buffers: Named) -> Iterator[None]:
        copies = [(*self.places[name], x, x.detach().clone()) for name, x in buffers.items()]
        try:
            yield
        finally:
            for own, key, x, copy in copies:
                own[key] = x
                x.data.copy_(copy)

    def eval(self) -> None:
        for name, x, average in self._averaged():
            self.training[name] = x.clone()
            x.copy_(
                average.where(average.isfinite(), x.to(average))
            )  # a mask or a running bound has inf

    def train(self) -> None:
        for name, x in self.current().items():
            if name in self.training and self.training[name].shape == x.shape:
                x.copy_(self.training[name])
        self.training = {}

    def notes(self) -> dict[str, str]:
        """An average that equals its buffer is left out, and starts from that again."""
        names = {name for name, *_ in self._averaged()} | self.training.keys()
        saved = [{n: own[n].cpu() for n in sorted(names & own.keys())} for own in self.pickled()]
        if not names:
            return {}
        torch.save(saved, file := io.BytesIO())
        return {"buffers": base64.b64encode(file.getvalue()).decode()}

    def read(self, notes: list[dict[str, Any]]) -> list[Named]:
        """The `pickled` form of those of a checkpoint."""
        if (text := next((x["buffers"] for x in notes if "buffers" in x), None)) is None:
            return []
        saved = torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)
        names = matched(list(saved[0]), list(self.places), partly=True) or {}
        return [{names.get(n, n): x for n, x in own.items()} for own in saved]

    def pickled(self) -> tuple[Named, Named]:
        return dict(self.averages), dict(self.training)


def _is_small(x: Tensor) -> bool:
    return x.is_floating_point() and x.numel() < _LARGE


def _is_writable(x: Any) -> bool:
    is_plain = type(x) is Tensor and x.layout == torch.strided
    return is_plain and not (x.is_meta or x.is_inference()) and all(x.stride())

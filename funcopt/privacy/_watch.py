"""Refuse a loss that leaves anything of an example outside its gradient, and undo what it did."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from funcopt import _trees
from funcopt._compat.privacy import SPECTRAL_VECTORS, is_wrapped, memory_id, version
from funcopt.privacy import _inputs
from funcopt.privacy._guards import BATCH_NORM
from funcopt.privacy._memory import SPARE_BYTES, Contents, Layout, Memory, same_values
from funcopt.privacy._reach import Change, Reach, Table

# Larger memory that NumPy holds is compared once a call.
_EVERY_PASS_BYTES = 2**18

_REMEDY = (
    "so one example can reach the model, or the next example, unclipped. Nothing was changed. "
    "Running statistics and spectral_norm do so in training mode: call .eval() on such a layer, "
    "and update it outside loss_fn. Disable quantization observers. Initialize layers and fill "
    "caches beforehand, from public data. Make scratch tensors inside loss_fn."
)


class Watch:
    """Checks each pass of one call. If the call fails, leaving it puts everything back."""

    def __init__(self, loss_fn: Callable, params: _inputs.Params, batch: _inputs.Batch) -> None:
        self._params, self._batch = params, batch
        reach = Reach(loss_fn)
        self._tables = reach.tables
        self._reached = [x for x in reach.tensors if not nn.parameter.is_lazy(x[0])]
        reached = [x for x, _, _ in self._reached if not is_wrapped(x)]
        self._grads = [(x, x.grad) for x in reached if x.requires_grad and x.is_leaf]
        known = [*reached, *(x for x in params.leaves if x is not None)]
        self._versions = [(x, version(x)) for x in known]
        self.memory = Memory(known, uncompiled=reach.has_compiled_code)
        self.memory.export_aliased(SPARE_BYTES)
        # What the loss has stored of its examples, and where. That is safe while nothing reads it.
        self._kept: dict[int, tuple[Tensor, Table, Any]] = {}
        self._caches: list[Contents] = []
        # spectral_norm's vectors stand still once they converge, and move again after a step.
        self._iterated = {memory_id(x) for x, _, key in self._reached if key in SPECTRAL_VECTORS}

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        if kind is None:
            self._drop_kept()
            return
        self._undo_writes()
        for saved in reversed(self._caches):
            saved.put_back()
        for table in self._tables:
            changes = table.changes(table.first)
            if table.owner or any(_held((old, new)) for _, old, new in changes):
                table.put_back(table.first)
        # A scripted BatchNorm may object to a batch of one before any of its operators runs.
        if isinstance(error, torch.jit.Error) and "more than 1 value per channel" in str(error):
            raise ValueError(BATCH_NORM) from error

    def abandon(self) -> None:
        """Undo a pass that will be run again, down to flags such as `initialized`."""
        self._undo_writes()
        for table in self._tables:
            table.put_back(table.last)
        self.memory.next_pass()

    def check(self) -> None:
        """Judge the pass that has just ended."""
        memory = self.memory
        if memory.batch_norm:
            raise ValueError(BATCH_NORM)
        self.check_kept()
        for saved in memory.saved():
            if saved.changed() or (saved.id in self._iterated and isinstance(saved, Contents)):
                self._check_write(saved)
        self._check_exported(_EVERY_PASS_BYTES)
        for tensor, grad in self._grads:
            if tensor.grad is not grad:
                name = next(name for x, name in self._named() if x is tensor)
                self._refuse(f"{name}.grad", tensor.shape)
        changed = {t: changes for t in self._tables if (changes := t.changes(t.last))}
        caches = [t for t, found in changed.items() for x in found if self._check_binding(t, x)]
        for layout in memory.layouts.values():
            layout.put_back()
        # Whether a cache is filled may itself tell of the example, if the loss has looked at it.
        for table in caches if memory.branched or memory.escaped else ():
            self._undo_with_owner(table)
        for table in changed:
            table.accept()
        memory.next_pass()

    def finish(self, forward: Callable[[], Any]) -> None:
        """Judge the call. `forward` runs the loss on one example."""
        if self._kept:
            self._rehearse(forward)
        self._check_exported(math.inf)
        for tensor, before in self._versions:
            if version(tensor) != before and not self.memory.accounts_for(tensor):
                name = next(name for x, name in self._named() if x is tensor)
                raise ValueError(
                    f"`{name}` was written while loss_fn ran, by another thread or a compiled "
                    "kernel, and could not be put back. It may hold private data: "
                    "reload it, and keep loss_fn from writing to it."
                )

    def _rehearse(self, forward: Callable[[], Any]) -> None:
        """Run the loss once more, to see if the next call would read what this one has stored."""
        device = self._params.values[0].device
        devices = [] if device.type == "cpu" else [device]
        try:
            with torch.random.fork_rng(devices, device_type=device.type):
                forward()
        except RuntimeError:  # To read what a `vmap` left behind fails before any operator runs.
            self.memory.read.update(key for key, (x, _, _) in self._kept.items() if is_wrapped(x))
            self.check_kept()
            raise
        self.abandon()

    def _check_exported(self, most_bytes: float) -> None:
        for saved in self.memory.exported.values():
            if len(saved.copy) <= most_bytes and saved.changed():
                self._refuse_write(saved)

    def check_kept(self) -> None:
        """Refuse a pass that has read what an earlier one stored."""
        for key in self._kept.keys() & self.memory.read:
            tensor, table, name = self._kept[key]
            self._refuse(table.name(name), tensor.shape)

    def _check_write(self, saved: Contents | Layout) -> None:
        """Only a cache may be written: an unsaved buffer, refilled from nothing private."""
        memory = self.memory
        places = [(t, key) for x, t, key in self._reached if memory_id(x) == saved.id]
        unsaved = [t for t, key in places if t and t.registered and not t.is_saved(key)]
        is_cache = saved.overwritten and saved.id not in memory.private
        if not (isinstance(saved, Contents) and is_cache and 0 < len(unsaved) == len(places)):
            self._refuse_write(saved)
        memory.exported.pop(saved.id, None)
        if memory.branched or memory.escaped:
            saved.put_back()
            for table in unsaved:
                self._undo_with_owner(table)
        else:
            self._caches.append(saved)

    def _check_binding(self, table: Table, change: Change) -> bool:
        """Returns whether it fills a cache."""
        key, old, new = change
        memory, before, after = self.memory, _held([old]), _held([new])
        if not (before or after):
            return False
        if table.is_saved(key):
            if not same_values(old, new):
                self._refuse(table.name(key), (before or after)[0].shape)
            table.write(key, old)
            return False
        if any(map(nn.parameter.is_lazy, before + after)):
            return False
        private = [x for x in after if memory_id(x) in memory.private]
        still_held = set(map(memory_id, after))
        was_read = [x for x in before if memory_id(x) in memory.read - still_held]
        made = [x for x in after if memory_id(x) in memory.own]
        # A table that grows may be built on the old one. A value that is updated is state.
        updated = any(x.shape == y.shape or private for x in was_read for y in made)
        if updated or (private and table.registered):
            if not same_values(old, new):
                self._refuse(table.name(key), (before or after)[0].shape)
            table.write(key, old)
            return False
        self._kept.update({memory_id(x): (x, table, key) for x in private})
        return not private

    def _undo_with_owner(self, table: Table) -> None:
        """A module notes what its cache holds in attributes, which must go back with it."""
        for other in self._tables:
            if other is table or (table.owner and other.owner is table.owner):
                other.put_back(other.last)

    def _undo_writes(self) -> None:
        memory = self.memory
        for saved in memory.saved():
            saved.put_back()
        for saved in memory.exported.values():
            saved.put_back()
        for tensor, grad in self._grads:
            if tensor.grad is not grad:
                tensor.grad = grad

    def _drop_kept(self) -> None:
        """Leave no example in a module, which may be published whole."""
        for _, table, key in self._kept.values():
            if table.owner:
                table.put_back_one(key)

    def _refuse_write(self, saved: Contents | Layout) -> NoReturn:
        self._undo_writes()  # A tensor is known by the memory that it had.
        named = ((name, x.shape) for x, name in self._named() if memory_id(x) == saved.id)
        self._refuse(*next(named, ("", saved.shape)))

    def _named(self) -> Iterator[tuple[Tensor, str]]:
        for tensor, table, key in sorted(self._reached, key=lambda x: not (x[1] and x[1].owner)):
            yield tensor, table.name(key) if table else key
        for i, leaf in enumerate(self._params.leaves):
            if leaf is not None:
                yield leaf, _trees.leaf_name("params", self._params.spec, i)
        for tensor in self._batch.tensors:
            yield tensor, "batch"

    def _refuse(self, name: str, shape: Any) -> NoReturn:
        what = f"`{name}`, a tensor" if name else "a tensor"
        raise ValueError(
            f"loss_fn changes {what} of shape {tuple(shape)} that the examples share, {_REMEDY}"
        )


def _held(values: Any, depth: int = 3) -> list[Tensor]:
    """The tensors among `values`, or a few containers down."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif depth and isinstance(value, (list, tuple, dict)):
            found += _held(value.values() if isinstance(value, dict) else value, depth - 1)
        elif isinstance(value, nn.Module):
            found += [*value.parameters(), *value.buffers()]
    return found

"""Refuse a loss that leaves anything of an example outside its gradient, and undo what it did."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from funcopt._base import pytrees
from funcopt._base.compat.privacy import SPECTRAL_VECTORS, is_wrapped, memory_id, version
from funcopt.privacy import _inputs
from funcopt.privacy._guards import BATCH_NORM
from funcopt.privacy._memory import SPARE_BYTES, Contents, Layout, Memory, is_left_over, same_values
from funcopt.privacy._reach import ABSENT, Change, Reach, Table

# Larger memory that NumPy holds is compared once a call, and only if it is the model's.
_EVERY_PASS_BYTES = 2**18

# How much of a model that NumPy also holds a loop will copy, to see if it changes.
_LOOP_BYTES = 2**26

_REMEDY = (
    "so one example can reach the model, or the next example, unclipped. Nothing was changed. "
    "Running statistics and spectral_norm do so in training mode: call .eval() on such a layer, "
    "and update it outside loss_fn. Disable quantization observers. Initialize layers and fill "
    "caches beforehand, from public data. Make scratch tensors inside loss_fn."
)


class Watch:
    """Checks each pass of one call. If the call fails, leaving it undoes what the passes did.

    Outside the modules, a signal handler or another thread may be at work too. A binding there is
    taken for the loss's only if it holds a tensor that a pass made.
    """

    def __init__(self, loss_fn: Callable, params: _inputs.Params, batch: _inputs.Batch) -> None:
        self._params, self._batch = params, batch
        reach = Reach(loss_fn)
        self._tables = reach.tables
        self._modules = [table for table in reach.tables if table.of_module]
        self._reached = [x for x in reach.tensors if not nn.parameter.is_lazy(x[0])]
        self._model = [x for x in params.leaves if x is not None]
        captured: list[Tensor] = []
        for tensor, table, _ in self._reached:
            if not is_wrapped(tensor):
                (self._model if table and table.registered else captured).append(tensor)
        self._model_ids = set(map(memory_id, self._model))
        known = [*self._model, *captured]
        self._grads = [(x, x.grad) for x in known if x.requires_grad and x.is_leaf]
        self._versions = [(x, version(x)) for x in known]
        self.memory = Memory(known, uncompiled=reach.has_compiled_code)
        self.memory.export_aliased(self._model, SPARE_BYTES)
        self.memory.export_aliased(captured, _EVERY_PASS_BYTES)
        self._keeping: set[Table] = set()  # where in a module the loss has stored its results
        self._caches: list[Contents] = []
        # spectral_norm's vectors stand still once they converge, and move again after a step.
        self._iterated = {memory_id(x) for x, _, key in self._reached if key in SPECTRAL_VECTORS}

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        if kind is None:
            for table in self._keeping:  # A module may be published whole.
                table.undo(_holding(table.changes(table.first), is_left_over))
            return
        self._undo_writes()
        for saved in reversed(self._caches):
            saved.put_back()
        for table in self._tables:
            changes = table.changes(table.first)
            table.undo(changes if table.of_module else _holding(changes, self.memory.ever_made))
        self.memory.next_pass()
        # A scripted BatchNorm may object to a batch of one before any of its operators runs.
        if isinstance(error, torch.jit.Error) and "more than 1 value per channel" in str(error):
            raise ValueError(BATCH_NORM) from error

    def before_loop(self) -> None:
        """Only in a loop can an example reach NumPy, and there a copy costs little time."""
        self.memory.export_aliased(self._model, _LOOP_BYTES)

    def abandon(self) -> None:
        """Undo a pass that will be run again, down to a module's flags such as `initialized`."""
        self._undo_writes()
        for table in self._tables:
            self._undo_pass(table)
        self.memory.next_pass()

    def check(self) -> None:
        """Judge the pass that has just ended."""
        memory = self.memory
        if memory.batch_norm:
            raise ValueError(BATCH_NORM)
        self.check_reads()
        for saved in memory.saved():
            if saved.changed() or (saved.id in self._iterated and isinstance(saved, Contents)):
                self._check_write(saved)
        self._check_exported(_EVERY_PASS_BYTES)
        for tensor, grad in self._grads:
            if tensor.grad is not grad:
                name = next(name for x, name in self._named() if x is tensor)
                self._refuse(f"{name}.grad", tensor.shape)
        tables = self._tables if memory.stored_any() else self._modules
        changed = {t: changes for t in tables if (changes := t.changes(t.last))}
        caches = [t for t, found in changed.items() for x in found if self._check_binding(t, x)]
        for layout in memory.layouts.values():
            layout.put_back()
        # Whether a cache is filled may itself tell of the example, if the loss has looked at it.
        if memory.branched or memory.escaped:
            for table in caches:
                self._undo_with_owner(table)
            for table in filter(changed.__contains__, self._modules):  # So may a Python value.
                table.undo([x for x in table.changes(table.last) if not _held([x.old, x.new])])
        for table in changed:
            table.accept()
        memory.next_pass()

    def finish(self) -> None:
        """Judge the call."""
        self._check_exported(math.inf)
        for tensor, before in self._versions:
            is_unseen = version(tensor) != before and not self.memory.accounts_for(tensor)
            if is_unseen and self._matters(memory_id(tensor)):
                name = next(name for x, name in self._named() if x is tensor)
                raise ValueError(
                    f"`{name}` was written while loss_fn ran, by another thread or a compiled "
                    "kernel, and could not be put back. It may hold private data: "
                    "reload it, and keep loss_fn from writing to it."
                )

    def check_reads(self) -> None:
        """Refuse a pass that has read what an earlier one, of any call, made from an example."""
        if (tensor := self.memory.left_over) is not None:
            held = (
                (t, k, x) for t in self._tables for k, v in t.read().items() for x in _held([v])
            )
            places = [(t, k) for t, k, x in held if memory_id(x) == memory_id(tensor)]
            self._refuse(places[-1][0].name(places[-1][1]) if places else "", tensor.shape)

    def _matters(self, key: int) -> bool:
        """A write that no operator showed may be a thread's, to what the loss has no use for."""
        return key in self._model_ids or self.memory.ever_read(key)

    def _exported(self) -> list[Contents]:
        return [saved for saved in self.memory.exported.values() if self._matters(saved.id)]

    def _check_exported(self, most_bytes: float) -> None:
        for saved in self._exported():
            if len(saved.copy) <= most_bytes and saved.changed():
                self._refuse_write(saved)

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
        made = list(filter(memory.made, after))
        if not (made or (table.of_module and (before or after))):
            return False
        private = any(memory_id(x) in memory.private for x in made)
        if not private and _is_cast(old, new):
            return True
        is_saved = table.is_saved(key)
        if not is_saved and any(map(nn.parameter.is_lazy, before + after)):
            return False
        # An attribute may be an alias of a weight, which is read under its own name.
        read = memory.read - set(map(memory_id, after))
        was_read = [x for x in before if memory_id(x) in read and not self._is_alias(x, table)]
        # A table that grows may be built on the old one. A value that is updated is state.
        if is_saved or any(private or x.shape == y.shape for x in was_read for y in made):
            if not same_values(old, new):
                self._refuse(table.name(key), (before or after)[0].shape)
            table.write(key, old)
            return False
        if private and table.owner:
            self._keeping.add(table)
            if isinstance(new, Tensor) and is_wrapped(new):
                # Outside its `vmap`, it could not even lend the next pass its shape.
                blank = torch.zeros(new.shape, dtype=new.dtype, device=new.device)
                memory.note_examples([blank])
                table.write(key, blank)
        return not private

    def _is_alias(self, tensor: Tensor, table: Table) -> bool:
        return not table.registered and memory_id(tensor) in self._model_ids

    def _undo_with_owner(self, table: Table) -> None:
        """A module notes what its cache holds in attributes, which must go back with it."""
        for other in self._tables:
            if other is table or (table.owner and other.owner is table.owner):
                self._undo_pass(other)

    def _undo_pass(self, table: Table) -> None:
        changes = table.changes(table.last)
        if not table.of_module:
            # Any other change may be another thread's, or a note that must agree with the cache.
            bound = [change for change in changes if change.new is not ABSENT]
            changes = bound if len(_holding(bound, self.memory.made)) == len(bound) else []
        table.undo(changes)

    def _undo_writes(self) -> None:
        memory = self.memory
        for saved in memory.saved():
            saved.put_back()
        for saved in self._exported():
            saved.put_back()
        for tensor, grad in self._grads:
            if tensor.grad is not grad:
                tensor.grad = grad

    def _refuse_write(self, saved: Contents | Layout) -> NoReturn:
        self._undo_writes()  # A tensor is known by the memory that it had.
        named = ((name, x.shape) for x, name in self._named() if memory_id(x) == saved.id)
        self._refuse(*next(named, ("", saved.shape)))

    def _named(self) -> Iterator[tuple[Tensor, str]]:
        for tensor, table, key in sorted(self._reached, key=lambda x: not (x[1] and x[1].owner)):
            yield tensor, table.name(key) if table else key
        for i, leaf in enumerate(self._params.leaves):
            if leaf is not None:
                yield leaf, pytrees.leaf_name("params", self._params.spec, i)
        for tensor in self._batch.tensors:
            yield tensor, "batch"

    def _refuse(self, name: str, shape: Any) -> NoReturn:
        what = f"`{name}`, a tensor" if name else "a tensor"
        raise ValueError(
            f"loss_fn changes {what} of shape {tuple(shape)} that the examples share, {_REMEDY}"
        )


def _is_cast(old: Any, new: Any) -> bool:
    """Whether `new` is `old` in another dtype or on another device."""
    if not all(type(x) is Tensor and not is_wrapped(x) for x in (old, new)):
        return False
    return (old.dtype, old.device) != (new.dtype, new.device) and same_values(old.to(new), new)


def _holding(changes: list[Change], test: Callable[[Tensor], bool]) -> list[Change]:
    return [change for change in changes if any(map(test, _held([change.new])))]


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

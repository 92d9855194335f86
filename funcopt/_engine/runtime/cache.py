"""Executables, by the structure of a chain and the signature of a step's arguments.

An entry holds no tensor, stage or function of the user's, and no scratch memory: each caller binds
it to its own chain, in a workspace of its own. One that would have to is kept in a private cache.
"""

import atexit
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from funcopt._base.compat.engine import inference_mode
from funcopt._core import dispatch
from funcopt._distributed import groups as _groups
from funcopt._engine.guards import Identity, Walk
from funcopt._engine.runtime.signature import Arguments, Signature
from funcopt._engine.schedule.executable import Executable, Workspace
from funcopt._engine.schedule.lengths import Resizer
from funcopt._engine.trace.bindings import Given, is_plain
from funcopt._engine.trace.numbers import Tape

SIZE = 64


@dataclass(frozen=True, eq=False)
class Entry:
    """An executable, and all that it takes for granted.

    Attributes:
        context: What `context` said of the step that was traced.
        tape: What must hold of the chain's floats, and what the executable needs of them.
        has_effects: Whether it draws or communicates.
        streams: Those on which its constants were uploaded.
        chain: If it is private, the walk whose objects its key knows by their ids.
        tables: For each input that is some rows of a table, by slot, the table's shape.
    """

    key: Any
    context: Any
    signature: Signature
    tape: Tape
    executable: Executable
    has_effects: bool
    streams: dict[torch.device, Any]
    chain: Walk | None
    tables: dict[int, torch.Size]
    resizer: Resizer | None

    def may_resize(self, arguments: Arguments) -> bool:
        """Whether they differ from its own in no more than the tables' numbers of rows."""
        is_alike = bool(self.tables) and self.tables == tables_among(arguments)
        return is_alike and self.signature.but_for_rows(arguments, self.tables)

    def bind(self, chain: Walk, resized_for: Arguments | None) -> Workspace | None:
        """A new workspace for a chain with this key; None if that needs another trace."""
        if (floats := self.tape.play(chain.floats if chain.shareable else [])) is None:
            return None
        executable: Executable | None = self.executable
        if resized_for and self.resizer:
            executable = self.resizer.resized(lengths_of(resized_for, self.tables))
        if executable is None:
            return None
        given, recipes = Given(chain.objects, chain.tensors, floats), executable.bound
        bound = {slot: recipe(given) for slot, recipe in recipes.items()}
        with inference_mode(False), torch.no_grad():  # its scratch memory outlives the mode
            return Workspace(executable, bound, floats)


def tables_among(arguments: Arguments) -> dict[int, torch.Size]:
    shapes = dispatch.mode.tables
    return {k: shapes[id(x)] for k, x in enumerate(arguments.inputs) if id(x) in shapes}


def lengths_of(arguments: Arguments, slots: Iterable[int]) -> dict[int, int]:
    return {k: len(arguments.inputs[k]) for k in slots}


class Cache:
    """The last `SIZE` entries to be used.

    Its tuple is only ever replaced, so it needs no lock that a fork or an interrupt could leave
    held. If two threads add at once, the worst outcome is one more trace.

    Attributes:
        runners, operators: What pure calls keep, which rests on the entries.
        epoch: It is another after each `clear`.
    """

    _entries: tuple[Entry, ...]

    def __init__(self) -> None:
        self.clear()

    def __len__(self) -> int:
        return len(self._entries)

    def under(self, key: Any) -> Iterator[Entry]:
        """The most recently used first."""
        return (entry for entry in self._entries if entry.key == key)

    def use(self, entry: Entry) -> None:
        self._entries = entry, *[x for x in self._entries if x is not entry][: SIZE - 1]

    def clear(self) -> None:
        self._entries, self.epoch = (), object()
        self.runners: dict[Any, Any] = {}
        self.operators: tuple[Any, ...] = ()


_shared, _job = Cache(), weakref.ref(Cache)
clear = atexit.register(_shared.clear)  # process groups must not outlive the interpreter


def shared() -> Cache:
    """The process's cache. A trace knows its job's groups, so a new job begins with none."""
    global _job
    if (job := _groups.whole_job() or Cache) is not _job():
        _shared.clear()
        _job = weakref.ref(job)
    return _shared


def context(arguments: Arguments, chain: Walk) -> Any:
    """What else a trace may read. It starts with None if the arguments hold a user's object."""
    signature, leaves = arguments.signature, arguments.leaves
    notes: list[Any] = list(map(vars, map(leaves.__getitem__, signature.tensors)))
    notes = [(k, x) for k, x in enumerate(notes) if x] if chain.attributes else []  # as of a mask
    is_shareable = signature.is_plain and is_plain(notes)
    meshes = [Identity(leaves[i].device_mesh) for i in signature.sharded]
    casts = [
        torch.is_autocast_enabled(x.type) and torch.get_autocast_dtype(x.type)
        for x in signature.devices
        if torch.amp.is_autocast_available(x.type)
    ]
    defaults = torch.get_default_dtype(), torch.get_default_device()
    return repr(notes) if is_shareable else None, meshes, casts, defaults

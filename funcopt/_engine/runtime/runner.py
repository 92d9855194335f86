"""Finding the executable for a step: among one caller's own, in the cache, or by a trace."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from funcopt._base import pytrees
from funcopt._base.compat.engine import is_any_autocast_on
from funcopt._base.pytrees import Tree
from funcopt._core.dispatch import Function, Trees
from funcopt._distributed.layout import is_sharded
from funcopt._engine.backends import streams
from funcopt._engine.guards import Walk
from funcopt._engine.runtime import cache
from funcopt._engine.runtime.idle import with_idle_leaves
from funcopt._engine.runtime.memory import check_allocated
from funcopt._engine.runtime.placeholders import Placeholders, without
from funcopt._engine.runtime.recording import record
from funcopt._engine.runtime.replay import STEP_FIRST, Keep, Replay, no_capture
from funcopt._engine.runtime.signature import ARGUMENTS, Arguments, Signature
from funcopt._engine.schedule.branches import NOTHING_FOUND, Found, OtherBranch
from funcopt._engine.schedule.builder import Builder
from funcopt._engine.schedule.executable import Executable, GuardFailure, Workspace
from funcopt._engine.schedule.layouts import unsupported
from funcopt._engine.schedule.lengths import Resizer
from funcopt._engine.trace.bindings import Bindings
from funcopt._engine.trace.errors import AsWritten, NoRehearsal
from funcopt._engine.trace.proxies import is_static
from funcopt.tree import _validate

_AS_IT_IS = contextlib.nullcontext()
_SIGNATURES_KEPT = 32
_PATTERNS_BEFORE_GAPS = 2  # of None gradients; one that stays the same is faster traced as it is


class HasHistory(Exception):
    """Autograd must see the step. Nothing has run."""


class Unseen(Exception):
    """The trees match no known signature, and the caller asked to hear of that. Nothing has run."""


class Runner:
    """One caller's steps with one chain; or if it `is_implicit`, with any that equals it.

    An implicit call can run as written, so the runner never warns, and keeps the failures to trace.

    Attributes:
        last: The executable that ran last.
        needed: How many traces it has used, and `shared`, how many of them the cache gave.
        traced: It is called after a trace, and says whether that may be used again.
        captured: What it keeps alive for CUDA graphs; None if it may not live as long as one.
        is_bound: Whether it holds something of one chain's, and so can serve no other.
        is_watching: Whether the next step that matches no signature raises `Unseen`.
    """

    def __init__(self, function: Any, donate: bool, backend: str, is_implicit: bool) -> None:
        self._kind = function, donate, backend, is_implicit
        self._function, self._donate, self._backend, self._is_implicit = self._kind
        self.last: Executable | None = None
        self.needed = self.shared = 0
        self.chain: Any = None
        self.is_watching = False
        self.traced: Callable[[], bool] = lambda: True
        self.is_bound, self._private = False, cache.Cache()
        self._signatures: list[Signature] = []  # the most recently used first
        self._replays: dict[Signature, list[Replay]] = {}
        self._watches: dict[Signature, Any] = {}  # on the leaves' attributes that a mask reads
        self._modes: Any = None
        self.captured: set[Replay] | None = None if is_implicit else set()
        self._counted: weakref.WeakSet[Executable] = weakref.WeakSet()
        self._placeholders: Placeholders | None = None
        self._may_use_placeholders = True

    def step(self, chain: Walk, trees: Trees, keep: Keep | None) -> Any:
        """`(params, state)`, or None if kernels cannot read the leaves."""
        casts = bool(chain.attributes) and is_any_autocast_on()  # which reaches no rule's formula
        self.chain, modes = chain, (torch.get_default_dtype(), casts, self._is_implicit or chain)
        if modes != self._modes:
            self._modes, self._replays = modes, {}
        arguments = self._known(trees) if self._placeholders is None else None
        if arguments is None and (results := self._with_placeholders(trees, keep)) is not None:
            return results
        if (arguments := self._checked(trees, arguments)) is None:
            return None
        with torch.no_grad() if torch.is_grad_enabled() else _AS_IT_IS:
            found = NOTHING_FOUND
            while replay := self._own(arguments, found) or self._cached(arguments, found):
                try:
                    self.last = replay.executable
                    return replay.run(arguments, keep, found)
                except GuardFailure:
                    own = self._replays.get(arguments.signature, [])
                    own[:] = [x for x in own if x is not replay]
                    break
                except OtherBranch as branch:  # nothing is written yet
                    found = branch.found
                    self._replays.get(arguments.signature, []).sort(key=lambda x: x is replay)
            replay, builder = self._traced(arguments, found)
            self.last = replay.executable
            return replay.run(arguments, keep, found, begun=builder)

    # Signatures.

    def tell_watcher(self) -> None:
        if self.is_watching:
            self.is_watching = False
            raise Unseen

    def _known(self, trees: Trees) -> Arguments | None:
        for rank, signature in enumerate(self._signatures):
            if (arguments := signature.match(trees)) is not None:
                if rank:
                    self._put_first(signature)
                return arguments
        return None

    def _put_first(self, signature: Signature) -> None:
        others = [x for x in self._signatures if x is not signature]
        self._signatures = [signature, *others[: _SIGNATURES_KEPT - 1]]
        for dropped in others[_SIGNATURES_KEPT - 1 :]:
            self._replays.pop(dropped, None)
            self._watches.pop(dropped, None)

    def _new(self, trees: Trees) -> Arguments | None:
        self.tell_watcher()
        shared, key = self._place(is_private=False)
        for entry in shared.under(key):
            if (arguments := copy.copy(entry.signature).match(trees)) is not None:
                return arguments
        _validate.tensors(trees[0], "params")
        _validate.tensors(trees[1], "grads")
        if self._is_implicit:
            _check_ordinary(trees)
        if unsupported(
            [x for tree, n in zip(trees, ARGUMENTS) for x in pytrees.flatten(tree, n)[0]]
        ):
            return None
        return Signature(trees, may_compile=self._backend != "torch").match(trees)

    def _checked(self, trees: Trees, known: Arguments | None = None) -> Arguments | None:
        arguments = known or self._known(trees)
        if arguments is None and (arguments := self._new(trees)) is not None:
            self._put_first(arguments.signature)
        mark = "requires_grad" if self._is_implicit else "grad_fn"
        is_seen = torch.is_grad_enabled() and type(self._function) is Function  # no operator is
        if arguments and is_seen and arguments.have(mark):
            raise HasHistory
        return arguments

    # Executables.

    def _place(self, is_private: bool) -> tuple[cache.Cache, Any]:
        """A cache, and the chain's key there."""
        chain = self.chain
        if not is_private:
            return cache.shared(), (self._kind, chain.key)
        return self._private, (chain.key, chain.floats, [*map(id, chain.objects + chain.tensors)])

    def _own(self, arguments: Arguments, found: Found) -> Replay | None:
        if (holds := self._watches.get(arguments.signature)) and not holds(arguments.leaves):
            self._replays.pop(arguments.signature, None)
            self._private.clear()
        for replay in self._replays.get(arguments.signature, ()):
            if replay.workspace.applies(arguments.inputs, found):
                return replay
        return None

    def _cached(
        self, arguments: Arguments, found: Found, is_rehearsal: bool = False
    ) -> Replay | None:
        _refuse_capture(arguments)  # a new workspace must allocate and upload first
        context = cache.context(arguments, self.chain)
        for place, key in map(self._place, (True, False) if self._private else (False,)):
            for entry in place.under(key):
                if entry.context != context:
                    continue
                if not ((fits := arguments.fit(entry.signature)) or entry.may_resize(arguments)):
                    continue
                if is_rehearsal and (entry.has_effects or entry.executable.flags):
                    continue  # a trace would refuse, and ranks must agree whatever they have cached
                workspace = entry.bind(self.chain, None if fits else arguments)
                if workspace is not None and workspace.applies(arguments.inputs, found):
                    place.use(entry)
                    self.shared += entry.executable not in self._counted
                    return self._adopt(arguments, entry, workspace)
        return None

    def _traced(
        self, arguments: Arguments, found: Found, is_rehearsal: bool = False
    ) -> tuple[Replay, Builder]:
        _refuse_capture(arguments)
        check_allocated(arguments)
        bindings = Bindings(self.chain, self._is_implicit)
        context = cache.context(arguments, self.chain)
        executable, builder = record(
            self._function, bindings, self._donate, self._backend, arguments, is_rehearsal, found
        )
        signature = copy.copy(arguments.signature)
        used = {device: streams.current(device) for device in signature.accelerators}
        own = self.chain if bindings.is_private or context[0] is None else None
        place, key = self._place(is_private=own is not None)
        tables = cache.tables_among(arguments) if type(self._function) is Function else {}
        resizer = (
            Resizer(builder, executable, cache.lengths_of(arguments, tables)) if tables else None
        )
        traced = bindings.tape, executable, bindings.has_effects
        entry = cache.Entry(key, context, signature, *traced, used, own, tables, resizer)
        if self.traced():
            place.use(entry)
        return self._adopt(arguments, entry, builder.workspace(executable)), builder

    def _adopt(self, arguments: Arguments, entry: cache.Entry, workspace: Workspace) -> Replay:
        self.needed += entry.executable not in self._counted
        self._counted.add(entry.executable)
        self.is_bound |= entry.chain is not None or workspace.holds_objects
        self._watches[arguments.signature] = self.chain.watching(arguments.leaves)
        replay = Replay(workspace, entry.streams, self._donate, self.captured)
        self._replays.setdefault(arguments.signature, []).append(replay)
        return replay

    # Missing gradients.

    def _with_placeholders(self, trees: Trees, keep: Keep | None) -> Any:
        """The results, if the executable for a full set of gradients is to serve; or None."""
        if trees[0] is None:
            return None
        if self._placeholders is None:
            varied = self._may_use_placeholders and len(self._signatures) >= _PATTERNS_BEFORE_GAPS
            gaps = varied and any(x is None for x in pytrees.flatten(trees[1], "grads")[0])
            if not (gaps and self.chain.objects[0]._known.skips_none):
                return None
            self._placeholders, spec = Placeholders(), pytrees.flatten(trees[0])[1]
            # So that a quick guess leaves no gap, and never matches a trace that has one.
            self._placeholders.fill(trees[0], pytrees.unflatten(spec, [None] * spec.num_leaves))
        with contextlib.suppress(NoRehearsal, GuardFailure):
            arguments, replay = self._filled(self._placeholders, *trees)
            if replay.executable.allows_missing:
                self.last = replay.executable
                run = functools.partial(
                    replay.run, arguments, keep, NOTHING_FOUND, self._placeholders.ids
                )
                with torch.no_grad():
                    first, state = with_idle_leaves(
                        run, self._function, self.chain.objects[0], trees, self._donate
                    )
                return without(first, trees[1]) if self._function.succeeds else first, state
        self._placeholders, self._may_use_placeholders = None, False
        return None

    def _filled(
        self, placeholders: Placeholders, params: Tree, grads: Tree, *rest: Tree
    ) -> tuple[Arguments, Replay]:
        guess = placeholders.fill_as_before(grads)
        known = None if guess is None else self._known((params, guess, *rest))
        filled = guess if known else placeholders.fill(params, grads)
        arguments = self._checked((params, filled, *rest), known)
        if arguments is None or arguments.signature.sharded:
            raise NoRehearsal
        replay = self._own(arguments, NOTHING_FOUND)
        if (replay := replay or self._cached(arguments, NOTHING_FOUND, is_rehearsal=True)) is None:
            full = self._checked((params, placeholders.fill(params, grads, with_zeros=True), *rest))
            assert full is not None
            with torch.no_grad():
                replay = self._traced(full, NOTHING_FOUND, is_rehearsal=True)[0]
        return arguments, replay


def _check_ordinary(trees: Trees) -> None:
    """A trace would show a stage a stand-in for any other leaf, and return another kind."""
    for name, tree in zip(ARGUMENTS, trees):
        for x in pytrees.leaves(tree):
            is_tensor = type(x) in (torch.Tensor, torch.nn.Parameter) or is_sharded(x)
            is_number = name == "extra" and type(x) in (int, float)
            if not (is_tensor or is_number or x is None or is_static(x)):
                reason = f"`{name}` holds a {type(x).__name__}"
                raise AsWritten(reason, has_parts=not isinstance(x, torch.Tensor))


def _refuse_capture(arguments: Arguments) -> None:
    if any(map(streams.is_capturing, arguments.signature.accelerators)):
        raise no_capture("it has not been traced", STEP_FIRST)

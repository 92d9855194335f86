"""A call as a `torch.library` operator on lists of tensors, which names its plan."""

import concurrent.futures
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.compat.dynamo import is_warming_up
from funcopt._base.compat.engine import storage_of
from funcopt._core.dispatch import Function
from funcopt._distributed import layout as _layout
from funcopt._engine.backends import streams
from funcopt._engine.guards import Walk
from funcopt._engine.runtime.pure import as_written
from funcopt._engine.runtime.runner import Runner
from funcopt._engine.schedule.executable import Executable, picker
from funcopt._engine.schedule.layouts import Buffer
from funcopt._engine.trace.errors import AsWritten

WIDTH = 256  # of a list of results, since Inductor's time goes with its square

plans: weakref.WeakValueDictionary[str, "Plan"] = weakref.WeakValueDictionary()


class Plan:
    """What an operator runs. The compiled code keeps it alive, and it holds only fake tensors.

    Args:
        build: It makes the chain from those of its numbers that may change.
        trees: The arguments, and then the chain's tensors and those numbers.
        inputs: Those of their leaves that the operator gets. The ones that it writes come first.
        results: What the call returns for `trees`.
        made: By their places among its leaves, the results that the operator makes or writes.
            Each has its form, and the input whose sizes it takes if those may change.
    """

    def __init__(
        self,
        kind: tuple[Function, bool, str],
        build: Callable[[list[Any]], Any],
        trees: Any,
        inputs: list[Any],
        results: Any,
        made: dict[int, tuple[Buffer, int | None]],
    ) -> None:
        self.key: Any = None
        self._kind, self._build = kind, build
        self._take([x.number for x in trees[5]])
        leaves, self._spec = pytrees.flatten(trees)
        self._constants = [x for x in leaves if not isinstance(x, Tensor)]
        places = {id(x): k for k, x in enumerate(inputs + self._constants)}
        self._pick = picker([places[id(x)] for x in leaves])
        self._sharded = [(k, x) for k, x in enumerate(inputs) if _layout.is_sharded(x)]
        self._numbers = [k for k, x in enumerate(inputs) if hasattr(x, "number")]
        self._devices = [x for x in {x.device for x in inputs} if streams.has_streams(x)]
        self._result_spec, self._pick_made = pytrees.flatten(results)[1], picker(list(made))
        self._forms, self._lock = list(made.values()), threading.Lock()
        self._as_promised: weakref.WeakSet[Executable] = weakref.WeakSet()

    def _take(self, numbers: list[Any]) -> None:
        """A new runner finds its executable in the cache, as that of a chain built anew does."""
        self.chain, self._values = Walk(self._build(numbers)), numbers
        self.runner = Runner(*self._kind, is_implicit=self._kind[2] == "auto")
        self.runner.captured = set()  # it lives as long as the compiled code

    def blanks(self, tensors: list[Tensor]) -> list[Tensor]:
        return [
            form.make() if k is None else torch.empty_like(tensors[k], dtype=form.dtype)
            for form, k in self._forms
        ]

    def step(self, tensors: list[Tensor]) -> list[Tensor]:
        """Results with the strides of `blanks`, which share no memory with anything."""
        with self._lock:
            made = self._made(self._run(self._trees(tensors)))
            last = None if any(map(is_warming_up, self._devices)) else self.runner.last
            if last is not None and last in self._as_promised:
                return made
        taken, owned = set(map(storage_of, tensors)), []
        for x, blank in zip(made, self.blanks(tensors)):
            if x is None:  # the branch that ran has no update for this leaf
                x = blank.fill_(-0.0)
            elif last is None or storage_of(x) in taken or not _lies_like(x, blank):
                x = blank.copy_(x)
            taken.add(storage_of(x))
            owned.append(x)
        if last is not None and all([x is y for x, y in zip(made, owned)]):
            self._as_promised.add(last)
        return owned

    def step_(self, written: list[Tensor], read: list[Tensor]) -> None:
        """What no kernel could write in place is copied: the graph may hold views of it."""
        trees = self._trees(written + read)
        with self._lock:
            results = self._run(trees)
        if results[0] is not trees[0] or results[1] is not trees[2]:
            moves = [(old, x) for old, x in zip(written, self._made(results)) if x is not old]
            changing = {storage_of(old) for old, _ in moves}
            moves = [(old, x.clone() if storage_of(x) in changing else x) for old, x in moves]
            for old, x in moves:
                old.detach().copy_(x)

    def _trees(self, tensors: list[Tensor]) -> Any:
        given = tensors + self._constants
        for k, model in self._sharded:
            given[k] = compat.with_shard(model, given[k])
        for k in self._numbers:
            given[k] = given[k].item()
        return self._spec.unflatten(self._pick(given))

    def _made(self, results: Any) -> list[Any]:
        made = self._pick_made(pytrees.line_up(self._result_spec, results, "the results"))
        if self._sharded:
            return [_layout.stored(x) if _layout.is_sharded(x) else x for x in made]
        return list(made)

    def _run(self, trees: Any) -> Any:
        trees, numbers = trees[:5], trees[5]
        if numbers != self._values:
            self._take(numbers)
        if any(map(is_warming_up, self._devices)):
            return _outside_pools(functools.partial(self._here, trees), self._devices)
        return self._here(trees)

    def _here(self, trees: Any) -> Any:
        with contextlib.suppress(AsWritten):
            if results := self.runner.step(self.chain, trees, None):
                return results
        self.runner.last = None
        tx = self.chain.with_values((), trees[4])[0]
        with torch.no_grad():  # a CUDA graph would not keep the stages' own runners alive
            has_parts = not any(map(streams.is_capturing, self._devices))
            return as_written(self._kind[0], tx, trees[:4], has_parts)


def _lies_like(x: Tensor, blank: Tensor) -> bool:
    form = Buffer(blank.shape, blank.stride(), blank.dtype, blank.device)
    return form.fits(x) and x.device == blank.device and not (x.storage_offset() or x.is_conj())


def _outside_pools(fn: Any, devices: Sequence[torch.device]) -> Any:
    """`fn()` on this thread's streams. A private pool takes only what its own thread allocates."""
    current, mode = list(map(streams.current, devices)), torch.is_inference_mode_enabled()

    def run() -> Any:
        with contextlib.ExitStack() as stack, torch.inference_mode(mode), torch.no_grad():
            for stream in current:
                stack.enter_context(stream)
            return fn()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@functools.cache
def operator(donate: bool, is_capturable: bool, lists: int) -> Any:
    """`funcopt::step`, whose results come in so many lists, or `funcopt::step_`."""

    def split(made: list[Tensor]) -> Any:
        return made if lists == 1 else tuple([made[k * WIDTH :][:WIDTH] for k in range(lists)])

    overload = ("capturable" if is_capturable else "uncapturable") + str(lists) * (lists > 1)
    name = f"funcopt::step{'_' * donate}.{overload}"
    tags = [torch.Tag.needs_exact_strides, *[torch.Tag.cudagraph_unsafe] * (not is_capturable)]
    if donate:
        torch.library.define(
            name, "(str plan, Tensor(a!)[] written, Tensor[] read) -> ()", tags=tags
        )
        torch.library.impl(name, "default", lambda plan, *given: plans[plan].step_(*given))
        torch.library.register_fake(name, lambda *_: None)
    else:
        returns = ", ".join(["Tensor[]"] * lists)
        torch.library.define(name, f"(str plan, Tensor[] tensors) -> ({returns})", tags=tags)
        torch.library.impl(name, "default", lambda plan, given: split(plans[plan].step(given)))
        torch.library.register_fake(name, lambda plan, given: split(plans[plan].blanks(given)))
    return getattr(getattr(torch.ops.funcopt, "step_" if donate else "step"), overload)

"""`fuse`: find or make the plan for a call, and run it."""

import functools
from collections.abc import Callable, Set
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcopt._base import checks, compat, pytrees
from funcopt._base.compat.engine import under_forward_ad
from funcopt._base.pytrees import Tree
from funcopt._core import per_element, sums
from funcopt._core.protocol import GradientTransformation, check_stage
from funcopt._core.step import step
from funcopt._engine.backends import streams
from funcopt._engine.backends.choice import NAMES
from funcopt._engine.guards import Walk
from funcopt._engine.runtime.donation import alias, alias_traced
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._engine.runtime.placeholders import Placeholders
from funcopt._engine.runtime.recording import record
from funcopt._engine.runtime.signature import ARGUMENTS, Call, Signature
from funcopt._engine.runtime.stale import StaleState, first_difference, model_of
from funcopt._engine.schedule.branches import NOTHING_FOUND, Found, OtherBranch
from funcopt._engine.schedule.builder import Builder
from funcopt._engine.schedule.executable import GuardFailure, Workspace
from funcopt._engine.schedule.layouts import unsupported
from funcopt._engine.trace.bindings import Bindings
from funcopt._engine.trace.tracer import NoRehearsal
from funcopt.tree import _validate

Params = TypeVar("Params")
Keep = Callable[[Tree], None]

_SIGNATURES_KEPT = 32
_PATTERNS_BEFORE_GAPS = 2  # of None gradients; one that stays the same is faster traced as it is
_STEP_FIRST = "Take an ordinary step first, and capture one on the state that it returns"
_NO_AUTOGRAD = (
    "`fuse` records no autograd history. Call it under torch.no_grad(), or use funcopt.step to "
    "differentiate or vmap through the step."
)


class FusedStep:
    """What `fuse` returns. Call it as `step(params, grads, state, **extra)`."""

    def __init__(self, tx: GradientTransformation, donate: bool, backend: str = "auto") -> None:
        self._tx, self._donate, self._backend = tx, donate, backend
        self._signatures: list[Signature] = []  # the most recently used first
        self._last: Workspace | str = "It has not run yet."
        self._traces = 0
        self._may_use_placeholders = tx._known.skips_none
        self._may_keep_params = tx._known.calls_user_code
        self._needs_sum = tx.properties.needs_sum
        self._placeholders: Placeholders | None = None
        self._captured: set[Workspace] = set()  # a graph goes on using their memory
        self._stale: Any = None  # for each model, the last state that could not be updated in place

    def __repr__(self) -> str:
        backend = f", backend={self._backend!r}" * (self._backend != "auto")
        return f"fuse({self._tx!r}{', donate=True' * self._donate}{backend})"

    def __reduce__(self) -> Any:
        return functools.partial(fuse, donate=self._donate, backend=self._backend), (self._tx,)

    def explain(self) -> str:
        """How the last call ran: its passes and kernels, and each fallback, with the reason."""
        if isinstance(self._last, str):
            return f"{self!r}\n{self._last}"
        traces = f"Traced {self._traces} time{'s' * (self._traces != 1)} so far."
        return "\n".join([repr(self), *self._last.executable.report.lines(), traces])

    def source(self) -> str:
        """The generated code of the last call. It is empty if that had none."""
        return "" if isinstance(self._last, str) else self._last.executable.report.source()

    def __call__(
        self, params: Params, grads: Tree, state: Tree, **extra: Any
    ) -> tuple[Params, Tree]:
        if compat.is_compiling():
            return self._traced(params, grads, state, extra)
        if not self._traces:  # FSDP1 may have wrapped the model since `init`
            per_element.check(self._tx, params)
        last = self._stale and self._stale.get(model_of(params))
        noted: list[StaleState] = []

        def keep(new: Tree) -> None:
            if (path := first_difference(state, new)) is not None:
                noted.append(StaleState(state, new, path))
                self._stale = self._stale or WeakIdKeyDictionary()
                self._stale[model_of(params)] = noted[0]

        results = self._step((params, grads, last.current(state) if last else state, extra), keep)
        if noted:
            noted[0].successor = None
        return results

    def _step(self, trees: tuple[Tree, ...], keep: Keep) -> Any:
        """A donated step calls `keep(state)` as one of its writes, if that is a new object."""
        if self._needs_sum:
            sums.check_tree(self._tx, *trees[:3])
        grad_mode = torch.is_grad_enabled()
        try:
            return self._planned(trees, keep)
        except BaseException:
            torch.set_grad_enabled(grad_mode)  # an interrupt can skip the exit of `no_grad`
            raise

    def _planned(self, trees: tuple[Tree, ...], keep: Keep) -> Any:
        if compat.under_torch_func() or under_forward_ad():
            raise RuntimeError(f"This call is under a torch.func transform, but {_NO_AUTOGRAD}")
        known = self._known(trees) if self._placeholders is None else None
        if known is None and self._should_use_placeholders(trees[1]):
            self._placeholders = self._placeholders or Placeholders()
            if (results := self._with_placeholders(self._placeholders, trees, keep)) is not None:
                return results
            self._placeholders, self._may_use_placeholders = None, False
        call = self._open(trees, known)
        if call is None:
            return self._as_step(trees, keep)
        with torch.no_grad():
            found = NOTHING_FOUND
            while (plan := _plan_for(call, found)) is not None:
                try:
                    return self._replay(call, plan, trees, keep, found=found)
                except GuardFailure:
                    call.signature.forget(plan)
                    break
                except OtherBranch as branch:  # nothing is written yet
                    found = branch.found
                    call.signature.plans.sort(key=lambda other: other is plan)
            plan, builder = self._record(call, found=found)
            with plan.in_use:
                call.signature.memory.check(plan, call)
                prepared = builder.resume(plan, call.inputs, call.addresses)
                call.signature.plans.append(plan)
                return self._finish(call, plan, trees, keep, prepared, None)

    def _as_step(self, trees: tuple[Tree, ...], keep: Keep) -> Any:
        leaves = pytrees.leaves(trees)
        reason = unsupported(leaves)
        if self._backend != "auto":
            raise RuntimeError(
                f"backend={self._backend!r} cannot take this step, since {reason}. Pass "
                "backend='auto', which falls back to funcopt.step."
            )
        dense = [x for x in leaves if isinstance(x, Tensor) and not unsupported([x])]
        if any(map(streams.is_capturing, {x.device for x in dense})):
            raise _no_capture(reason)
        self._last = f"fallback: it fell back to `step`, since {reason}."
        params, grads, state, extra = trees

        def write(moved: Tree, new: Tree) -> Any:
            _copy_into(params, moved)
            return params, _kept(state, new, pytrees.leaves((params, grads, extra)), keep)

        with torch.no_grad():
            results = self._unfused(*trees)
            return uninterrupted(write, *results) if self._donate else results

    def _record(
        self, call: Call, rehearse: bool = False, found: Found = NOTHING_FOUND
    ) -> tuple[Workspace, Builder]:
        if any(map(streams.is_capturing, call.signature.accelerators)):
            raise _no_capture("it has not been traced", _STEP_FIRST)
        call.signature.memory.check(None, call)
        executable, builder = record(
            Bindings(Walk(self._tx)), self._donate, self._backend, call, rehearse, found
        )
        plan = builder.workspace(executable)
        plan.streams = {device: streams.current(device) for device in call.signature.accelerators}
        self._traces += 1
        return plan, builder

    def _replay(
        self,
        call: Call,
        plan: Workspace,
        trees: tuple[Tree, ...],
        keep: Keep,
        blanks: Set[int] = frozenset(),
        found: Found = NOTHING_FOUND,
    ) -> Any:
        with plan.in_use:
            renewed = call.signature.memory.check(plan, call, blanks)
            for device, last in plan.streams.items():
                if streams.is_capturing(device):
                    if plan.executable.uncapturable is not None:
                        raise _no_capture(plan.executable.uncapturable)
                    if renewed:
                        raise _no_capture("a count in its state must be replaced", _STEP_FIRST)
                    self._captured.add(plan)
                elif (current := streams.current(device)) != last:
                    current.wait_stream(last)  # which may still be using the plan's temporaries
                    plan.streams[device] = current
            prepared = plan.prepare(call.inputs, call.addresses, found)
            return self._finish(
                call, plan, trees, keep, prepared, call.addresses if blanks else None
            )

    def _finish(
        self,
        call: Call,
        plan: Workspace,
        trees: tuple[Tree, ...],
        keep: Keep,
        prepared: Any,
        addresses: Any,
    ) -> Any:
        """Make all of a step's writes, or none."""
        self._last = plan
        call.signature.bump_versions(plan.executable.changed(call.leaves, call.inputs, addresses))
        if not self._donate or (plan.executable.atomic and call.trees is not None):
            plan.write(*prepared)
            return plan.executable.results(prepared[0], call, addresses)

        def write() -> Any:
            plan.write(*prepared)
            params, new = plan.executable.results(prepared[0], call, addresses)
            if new is not trees[2]:
                others = [*call.leaves[: call.signature.state_start], *pytrees.leaves(trees[3])]
                new = _kept(trees[2], new, others + plan.held, keep)
            return params, new

        return uninterrupted(write)

    def _should_use_placeholders(self, grads: Tree) -> bool:
        if self._placeholders is not None:
            return True
        varied = self._may_use_placeholders and len(self._signatures) >= _PATTERNS_BEFORE_GAPS
        return varied and any(grad is None for grad in pytrees.flatten(grads, "grads")[0])

    def _with_placeholders(
        self, placeholders: Placeholders, trees: tuple[Tree, ...], keep: Keep
    ) -> Any:
        """Run the plan for a full set of gradients; None if that cannot leave leaves out."""
        params, grads, *rest = trees
        filled = placeholders.fill_as_before(grads)
        known = None if filled is None else self._known((params, filled, *rest))
        filled = filled if known else placeholders.fill(params, grads)
        call = self._open((params, filled, *rest), known)
        if call is None or call.signature.sharded:
            return None
        if (plan := _plan_for(call)) is None:
            full = self._open((params, placeholders.fill(params, grads, with_zeros=True), *rest))
            assert full is not None
            try:
                with torch.no_grad():
                    plan = self._record(full, rehearse=True)[0]
            except NoRehearsal:
                return None
            full.signature.plans.append(plan)
        if not plan.executable.allows_missing:
            return None
        with torch.no_grad():
            try:
                return self._replay(call, plan, trees, keep, placeholders.ids)
            except GuardFailure:
                return None

    def _open(self, trees: tuple[Tree, ...], known: Call | None = None) -> Call | None:
        """The checked call, or None if kernels cannot read its leaves."""
        call = known or self._known(trees) or self._learn(trees)
        if torch.is_grad_enabled() and (call is None or call.signature.has_history(call.leaves)):
            _refuse_history(trees)
        return call

    def _known(self, trees: tuple[Tree, ...]) -> Call | None:
        for rank, signature in enumerate(self._signatures):
            if (call := signature.match(trees)) is not None:
                if rank:
                    self._signatures = [
                        signature,
                        *(x for x in self._signatures if x is not signature),
                    ]
                return call
        return None

    def _learn(self, trees: tuple[Tree, ...]) -> Call | None:
        _validate.tensors(trees[0], "params")
        _validate.tensors(trees[1], "grads")
        if unsupported(
            [x for tree, n in zip(trees, ARGUMENTS) for x in pytrees.flatten(tree, n)[0]]
        ):
            return None
        signature = Signature(trees, may_compile=self._backend != "torch")
        self._signatures = [signature, *self._signatures[: _SIGNATURES_KEPT - 1]]
        return self._known(trees)

    def _unfused(self, params: Any, grads: Tree, state: Tree, extra: dict[str, Any]) -> Any:
        moved, state = step(self._tx, params, grads, state, **extra)
        if self._donate and self._may_keep_params:  # in its state, which writes must not reach
            kept, spec = pytrees.flatten(state)
            kept = [x.clone() if isinstance(x, Tensor) else x for x in kept]
            state = pytrees.unflatten(spec, kept)
        return moved, state

    def _traced(self, params: Any, grads: Tree, state: Tree, extra: dict[str, Any]) -> Any:
        with torch.no_grad():
            moved, new = self._unfused(params, grads, state, extra)
            if not self._donate:
                return moved, new
            _copy_into(params, moved)
            return params, alias_traced(state, new, (params, grads, extra))


def _copy_into(params: Tree, moved: Tree) -> None:
    for param, value in zip(pytrees.leaves(params), pytrees.leaves(moved)):
        if value is not param:
            param.copy_(value)


def _kept(state: Tree, new: Tree, others: list[Any], keep: Keep) -> Tree:
    new = alias(state, new, others)
    if new is not state:
        keep(new)
    return new


def _plan_for(call: Call, found: Found = NOTHING_FOUND) -> Workspace | None:
    for plan in call.signature.plans:
        if plan.applies(call.inputs, found):
            return plan
    return None


def _no_capture(reason: Any, remedy: str = "Take the step outside the graph") -> RuntimeError:
    return RuntimeError(f"This step cannot be captured in a graph, since {reason}. {remedy}.")


def _refuse_history(trees: tuple[Tree, ...]) -> None:
    for name, tree in zip(ARGUMENTS, trees):
        leaves, spec = pytrees.flatten(tree)
        for index, leaf in enumerate(leaves):
            if getattr(leaf, "grad_fn", None) is not None:
                where = pytrees.leaf_name(name, spec, index)
                made = " If `init` made it from a parameter, detach that." * (name == "state")
                raise RuntimeError(f"{where} has a grad_fn, but {_NO_AUTOGRAD}{made}")


def fuse(tx: GradientTransformation, *, donate: bool = False, backend: str = "auto") -> FusedStep:
    """`step` for this chain, compiled into a few passes over memory.

    The result is called as `step(params, grads, state, **extra)` and returns `(params, state)`
    with `funcopt.step`'s values, to rounding. It records no autograd history. Its `explain()` says
    how the last call ran, and its `source()` gives the generated code.

    Args:
        tx: Any chain.
        donate: Update `params` in place, so that a module sees the step, and reuse the memory of
            `state`, counts and records included. Go on with what is returned. `grads` is never
            changed. An error changes nothing, and an interrupt leaves all of a step or none.
        backend: "cpp" for generated C++ on the CPU, "triton" for generated GPU kernels, or "torch"
            for torch's own operations on any device. One that cannot serve is an error. "auto"
            picks the fastest for each device, and warns once if it must do with "torch".

    >>> tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1))
    >>> params = {"w": torch.nn.Parameter(torch.ones(2))}
    >>> step = fo.fuse(tx, donate=True)
    >>> _, state = step(params, {"w": torch.tensor([3.0, -4.0])}, tx.init(params))
    >>> params["w"].data
    tensor([0.9000, 1.1000])
    """
    tx, donate = check_stage("tx", tx), checks.flag("donate", donate)
    return FusedStep(tx, donate, checks.choice("backend", backend, NAMES))

"""`fuse`: a step on the engine, or as written where the engine cannot take it."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcopt._base import checks, compat, pytrees
from funcopt._base.compat import transforms as _levels
from funcopt._base.compat.engine import under_forward_ad
from funcopt._base.pytrees import Tree
from funcopt._core import per_element, sparse, sums
from funcopt._core.dispatch import Function, Trees, eager
from funcopt._core.protocol import GradientTransformation, check_stage
from funcopt._core.step import STEP
from funcopt._engine.backends import streams
from funcopt._engine.backends.choice import NAMES
from funcopt._engine.backends.cpp.recycling import lease
from funcopt._engine.backends.cpp.rows import mover_for
from funcopt._engine.guards import Guarded
from funcopt._engine.runtime import members, pure
from funcopt._engine.runtime.callers import Caller
from funcopt._engine.runtime.compiled import calls as compiled
from funcopt._engine.runtime.donation import alias
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._engine.runtime.replay import Keep, no_capture
from funcopt._engine.runtime.runner import HasHistory, Runner
from funcopt._engine.runtime.signature import ARGUMENTS
from funcopt._engine.runtime.stale import StaleState, first_difference, model_of
from funcopt._engine.schedule.layouts import unsupported
from funcopt._engine.trace.errors import AsWritten

Params = TypeVar("Params")

_DONATED = STEP._replace(donates=True)


class FusedStep:
    """What `fuse` returns. Call it as `step(params, grads, state, **extra)`."""

    def __init__(self, tx: GradientTransformation, donate: bool, backend: str = "auto") -> None:
        self._tx, self._donate, self._backend = tx, donate, backend
        self._guarded = Guarded(tx)
        self._derived: dict[Any, Any] = {}  # the last call's reports, if it was transformed
        self._needs_sum = sums.has_noise(tx)
        self._why_no_kernels = "It has not run yet."
        self._notes: Sequence[str] = ()  # on the last call, if it was compiled
        self._stale: Any = None  # for each model, the last state that could not be updated in place

    @functools.cached_property
    def _runner(self) -> Runner:
        """It is made late, so that Dynamo need not follow that where `fuse` is called."""
        runner = Runner(STEP, self._donate, self._backend, False)
        runner.traced = self._guarded.traced
        return runner

    @functools.cached_property
    def _tables(self) -> sparse.Tables | None:
        return sparse.tables_of(self._tx)

    @property
    def _may_keep_params(self) -> bool:
        return self._tx._known.calls_user_code

    def __repr__(self) -> str:
        backend = f", backend={self._backend!r}" * (self._backend != "auto")
        return f"fuse({self._tx!r}{', donate=True' * self._donate}{backend})"

    def __reduce__(self) -> Any:
        return functools.partial(fuse, donate=self._donate, backend=self._backend), (self._tx,)

    def explain(self) -> str:
        """How the last call ran: its passes and kernels, and each fallback, with the reason."""
        runner = self._runner
        if self._notes:
            return "\n".join([repr(self), *[x for y in self._notes for x in compiled.lines(y)]])
        if self._derived:
            parts = [[f"For {f.title}:", *x.lines()] for f, x in self._derived.items()]
            return "\n".join([repr(self), *map("\n".join, parts)])
        if runner.last is None:
            return f"{self!r}\n{self._why_no_kernels}"
        traces = f"Traced {runner.needed} time{'s' * (runner.needed != 1)} so far."
        traces += f" The cache of executables gave {runner.shared}." * bool(runner.shared)
        return "\n".join([repr(self), *runner.last.report.lines(), *runner.chain.lines(), traces])

    def source(self) -> str:
        """The generated code of the last call. It is empty if that had none."""
        if self._notes:
            return "\n".join([x.source() for x in map(compiled.report, self._notes) if x])
        last = self._runner.last
        return "\n".join([x.source() for x in ([last.report] if last else self._derived.values())])

    def __call__(
        self, params: Params, grads: Tree, state: Tree, **extra: Any
    ) -> tuple[Params, Tree]:
        if compat.is_compiling():
            trees = params, grads, state, extra
            notes: list[str] = []
            results = compiled.fused(
                self._tx, trees, self._donate, self._backend, self._may_keep_params, notes
            )
            if notes:  # Dynamo repeats this at each call
                self._notes = notes
            return results
        self._notes = ()
        if not self._runner.needed:  # FSDP1 may have wrapped the model since `init`
            per_element.check(self._tx, params)
        last = self._stale and self._stale.get(model_of(params))
        noted: list[StaleState] = []

        def keep(new: Tree) -> None:
            if (path := first_difference(state, new)) is not None:
                noted.append(StaleState(state, new, path))
                self._stale = self._stale or WeakIdKeyDictionary()
                self._stale[model_of(params)] = noted[0]

        trees = params, grads, last.current(state) if last else state, extra
        results = self._step(trees, keep) if self._tables is None else self._on_rows(trees, keep)
        if noted:
            noted[0].successor = None
        return results

    def _on_rows(self, trees: Trees, keep: Keep) -> Any:
        """A step whose gradients may be sparse."""
        has_history = torch.is_grad_enabled() and (
            compat.under_torch_func()
            or any(getattr(x, "grad_fn", None) for x in pytrees.leaves(trees))
        )
        mover = None if has_history else mover_for(self._backend)
        if (rows := self._tables.gather(self._tx, trees, mover)) is None:  # type: ignore[union-attr]
            return self._step(trees, keep)
        if not self._donate:
            return rows.merged(lambda own: self._step(own, keep))
        if has_history:
            _refuse_derivatives(trees)
        return uninterrupted(rows.in_place, self._step, keep)

    def _step(self, trees: Trees, keep: Keep) -> Any:
        if self._needs_sum:
            sums.check_tree(self._tx, *trees[:3])
        grad_mode, chain = torch.is_grad_enabled(), self._guarded.current()
        is_learnt = grad_mode and not self._donate and any(x.requires_grad for x in chain.tensors)
        if is_learnt or compat.under_torch_func() or under_forward_ad():
            return self._transformed(trees, keep)
        if self._derived:
            self._derived = {}
        try:
            if _levels.is_recorded():
                return self._as_written(trees, keep, "torch is recording its operations")
            if self._donate:
                return self._runner.step(chain, trees, keep) or self._as_written(trees, keep)
            lease.renew(trees[0])
            results = pure.watching_history(self._runner.step, chain, trees, keep)
            return results or self._as_written(trees, keep)
        except (HasHistory, AsWritten):
            pass
        except BaseException:
            torch.set_grad_enabled(grad_mode)  # an interrupt can skip the exit of `no_grad`
            raise
        return self._transformed(trees, keep)

    def _transformed(self, trees: Trees, keep: Keep) -> Any:
        """A step under autograd or torch.func."""
        self._runner.tell_watcher()
        self._runner.last, self._derived = None, {}
        if not self._donate:
            return self._as_operator(STEP, trees)
        _refuse_derivatives(trees)
        members.spread(trees[2])
        with torch.no_grad():
            keep(state := members.written(trees, self._as_operator(_DONATED, trees)))
        return trees[0], state

    def _as_operator(self, function: Function, trees: Trees) -> Any:
        try:
            return pure.on_engine(function, Caller(self._tx, self._backend, self._derived), trees)
        except AsWritten as refusal:
            self._why_no_kernels = (
                f"fallback: it ran stage by stage, since {str(refusal).rstrip('.')}."
            )
            has_parts = refusal.has_parts
        return pure.as_written(STEP, self._tx, trees, has_parts)

    def _as_written(self, trees: Trees, keep: Keep, why: str | None = None) -> Any:
        self._runner.tell_watcher()
        leaves = pytrees.leaves(trees)
        if torch.is_grad_enabled() and any(getattr(x, "grad_fn", None) for x in leaves):
            raise HasHistory
        reason = why or unsupported(leaves)
        if self._backend != "auto" and not why:
            raise RuntimeError(
                f"backend={self._backend!r} cannot take this step, since {reason}. Pass "
                "backend='auto', which falls back to funcopt.step."
            )
        dense = [x for x in leaves if isinstance(x, Tensor) and not unsupported([x])]
        if any(map(streams.is_capturing, {x.device for x in dense})):
            raise no_capture(reason)
        self._runner.last = None
        self._why_no_kernels = f"fallback: it fell back to `step`, since {reason}."
        params, grads, state, extra = trees

        def write(moved: Tree, new: Tree) -> Any:
            _copy_into(params, moved)
            if (new := alias(state, new, pytrees.leaves((params, grads, extra)))) is not state:
                keep(new)
            return params, new

        with torch.no_grad():
            results = self._unfused(*trees)
            return uninterrupted(write, *results) if self._donate else results

    def _unfused(self, params: Any, grads: Tree, state: Tree, extra: dict[str, Any]) -> Any:
        with eager():
            moved, state = STEP.run(self._tx, params, grads, state, extra)
        if self._donate and self._may_keep_params:  # in its state, which writes must not reach
            state = pytrees.map_kind(lambda x: x.clone(), Tensor, state)
        return moved, state


def _refuse_derivatives(trees: Trees) -> None:
    remedy = (
        "a donated step has no derivative. Call it under torch.no_grad(), or leave out `donate`."
    )
    for name, tree in zip(ARGUMENTS, trees if torch.is_grad_enabled() else ()):
        leaves, spec = pytrees.flatten(tree)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and _levels.bare(leaf).grad_fn is not None:
                where = pytrees.leaf_name(name, spec, index)
                made = " If `init` made it from a parameter, detach that." * (name == "state")
                raise RuntimeError(f"{where} has a grad_fn, but {remedy}{made}")
    if under_forward_ad() or not _levels.are_all(_levels.VMAP):
        raise RuntimeError(
            "This call is under a torch.func transform that differentiates, but a donated step has "
            "no derivative. Leave out `donate`."
        )


def _copy_into(params: Tree, moved: Tree) -> None:
    for param, value in zip(pytrees.leaves(params), pytrees.leaves(moved)):
        if value is not param:
            param.copy_(value)


def fuse(tx: GradientTransformation, *, donate: bool = False, backend: str = "auto") -> FusedStep:
    """`step` for this chain, compiled into a few passes over memory.

    The result is called as `step(params, grads, state, **extra)` and returns `(params, state)`
    with `funcopt.step`'s values, to rounding. Its `explain()` says how the last call ran, and its
    `source()` gives the generated code. Outside `torch.func` it records history only if an input
    has a `grad_fn` or a hyperparameter requires a gradient, so a model's loop keeps none.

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

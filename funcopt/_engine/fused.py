"""`fuse`: find or make the plan for a call, and run it."""

import functools
from array import array
from collections.abc import Collection
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from funcopt import _checks, _compat, _trees, _validate
from funcopt._compat.engine import under_forward_ad
from funcopt._core import GradientTransformation, check_stage
from funcopt._engine.gaps import Gaps
from funcopt._engine.plan import NoRehearsal, Plan, Stale
from funcopt._engine.recording import record
from funcopt._engine.signature import ARGUMENTS, Signature, unsupported
from funcopt._step import step
from funcopt._trees import Tree

Params = TypeVar("Params")
_Match = tuple[Signature, list[Any], list[Tensor]]

_SIGNATURES_KEPT = 32
_PATTERNS_BEFORE_GAPS = 2  # of None gradients; one that stays the same is faster traced as it is
_NO_AUTOGRAD = (
    "`fuse` records no autograd history. Call it under torch.no_grad(), or use funcopt.step to "
    "differentiate or vmap through the step."
)


class FusedStep:
    """What `fuse` returns. Call it as `step(params, grads, state, **extra)`."""

    def __init__(self, tx: GradientTransformation, donate: bool) -> None:
        self._tx, self._donate = tx, donate
        self._signatures: list[Signature] = []  # the most recently used first
        self._last: Plan | str = "It has not run yet."
        self._traces = 0
        self._may_fill_gaps = not tx._has("_minds_none")
        self._may_keep_params = tx._has("_calls_user_code")
        self._gaps: Gaps | None = None

    def __repr__(self) -> str:
        return f"fuse({self._tx!r}{', donate=True' * self._donate})"

    def __reduce__(self) -> Any:
        return functools.partial(fuse, donate=self._donate), (self._tx,)

    def explain(self) -> str:
        """How the last call ran: its passes and kernels, and what fell back, with the reason."""
        if isinstance(self._last, str):
            return f"{self!r}\n{self._last}"
        traces = f"Traced {self._traces} time{'s' * (self._traces != 1)} so far."
        return "\n".join([repr(self), *self._last.describe(), traces])

    def __call__(
        self, params: Params, grads: Tree, state: Tree, **extra: Any
    ) -> tuple[Params, Tree]:
        trees = params, grads, state, extra
        if torch.compiler.is_compiling():
            return self._unfused(*trees)
        if _compat.under_torch_func() or under_forward_ad():
            raise RuntimeError(f"This call is under a torch.func transform, but {_NO_AUTOGRAD}")
        known = self._known(trees) if self._gaps is None else None
        if known is None and self._should_fill_gaps(grads):
            self._gaps = self._gaps or Gaps()
            if (results := self._with_gaps(self._gaps, trees)) is not None:
                return results
            self._gaps, self._may_fill_gaps = None, False
        call = self._open(trees, known)
        if call is None:
            self._last = f"It fell back to `step`, since {unsupported(_trees.leaves(trees))}."
            return self._unfused(*trees)
        with torch.no_grad():
            if (plan := call.plan()) is not None:
                try:
                    return self._finish(call, plan, call.replay(plan))
                except Stale:
                    call.signature.forget(plan)
            return self._finish(call, *self._record(call))

    def _record(self, call: "_Call", rehearse: bool = False) -> tuple[Plan, Any]:
        done = record(self._tx, self._donate, *call, rehearse)
        self._traces += 1
        return done

    def _finish(self, call: "_Call", plan: Plan, results: Any, gaps: Any = None) -> Any:
        torch.autograd.graph.increment_version(plan.changed(call.leaves, call.inputs, gaps))
        self._last = plan
        return results

    def _should_fill_gaps(self, grads: Tree) -> bool:
        if self._gaps is not None:
            return True
        varied = self._may_fill_gaps and len(self._signatures) >= _PATTERNS_BEFORE_GAPS
        return varied and any(grad is None for grad in _trees.flatten(grads, "grads")[0])

    def _with_gaps(self, gaps: Gaps, trees: tuple[Tree, ...]) -> Any:
        """Run the plan for a full set of gradients; None if that cannot leave leaves out."""
        params, grads, *rest = trees
        call = self._open((params, gaps.fill(params, grads), *rest))
        if call is None or call.signature.sharded:
            return None
        if (plan := call.plan()) is None:
            full = self._open((params, gaps.fill(params, grads, with_zeros=True), *rest))
            assert full is not None
            try:
                with torch.no_grad():
                    plan = self._record(full, rehearse=True)[0]
            except NoRehearsal:
                return None
        if not plan.allows_gaps:
            return None
        with torch.no_grad():
            try:
                return self._finish(call, plan, call.replay(plan, gaps.ids), call.addresses)
            except Stale:
                return None

    def _open(self, trees: tuple[Tree, ...], known: _Match | None = None) -> "_Call | None":
        """The checked call, or None if kernels cannot read its leaves."""
        found = known or self._known(trees) or self._learn(trees)
        if torch.is_grad_enabled() and (found is None or found[0].has_history(found[1])):
            _refuse_history(trees)
        if found is None:
            return None
        signature, leaves, tensors = found
        inputs = tensors + [leaves[i] for i in signature.boxed] if signature.boxed else tensors
        return _Call(signature, leaves, inputs, array("q", map(Tensor.data_ptr, tensors)))

    def _known(self, trees: tuple[Tree, ...]) -> _Match | None:
        for rank, signature in enumerate(self._signatures):
            if (found := signature.match(trees)) is not None:
                if rank:
                    self._signatures.insert(0, self._signatures.pop(rank))
                return signature, *found
        return None

    def _learn(self, trees: tuple[Tree, ...]) -> _Match | None:
        _validate.tensors(trees[0], "params")
        _validate.tensors(trees[1], "grads")
        if unsupported(
            [x for tree, n in zip(trees, ARGUMENTS) for x in _trees.flatten(tree, n)[0]]
        ):
            return None
        self._signatures = [Signature(trees), *self._signatures[: _SIGNATURES_KEPT - 1]]
        return self._known(trees)

    def _unfused(self, params: Any, grads: Tree, state: Tree, extra: dict[str, Any]) -> Any:
        with torch.no_grad():
            new, state = step(self._tx, params, grads, state, **extra)
            if not self._donate:
                return new, state
            if self._may_keep_params:  # in its state, which the copies below must not reach
                kept, spec = _trees.flatten(state)
                kept = [x.clone() if isinstance(x, Tensor) else x for x in kept]
                state = _trees.unflatten(spec, kept)
            for param, value in zip(_trees.leaves(params), _trees.leaves(new)):
                if value is not param:
                    param.copy_(value)
        return params, state


class _Call(NamedTuple):
    signature: Signature
    leaves: list[Any]
    inputs: list[Any]
    addresses: "array[int]"

    def plan(self) -> Plan | None:
        for plan in self.signature.plans:
            if plan.applies(self.inputs):
                return plan
        return None

    def replay(self, plan: Plan, blanks: Collection[int] = ()) -> Any:
        self.signature.check_memory(plan, self.inputs, self.addresses, blanks)
        slots = plan.run(self.inputs, self.addresses)
        return plan.results(slots, self.leaves, self.addresses if blanks else None)


def _refuse_history(trees: tuple[Tree, ...]) -> None:
    for name, tree in zip(ARGUMENTS, trees):
        leaves, spec = _trees.flatten(tree)
        for index, leaf in enumerate(leaves):
            if getattr(leaf, "grad_fn", None) is not None:
                where = _trees.leaf_name(name, spec, index)
                raise RuntimeError(f"{where} has a grad_fn, but {_NO_AUTOGRAD}")


def fuse(tx: GradientTransformation, *, donate: bool = False) -> FusedStep:
    """`step` for this chain, compiled into a few passes over memory.

    The result is called as `step(params, grads, state, **extra)` and returns `(params, state)`
    with `funcopt.step`'s values, to rounding. It records no autograd history. Its `explain()` says
    how the last call ran.

    Args:
        tx: Any chain.
        donate: Update `params` in place, so that a module sees the step, and reuse the memory of
            `state`. Go on with what is returned. `grads` is never changed, and nor is anything
            else if the call raises.

    >>> tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1))
    >>> params = {"w": torch.nn.Parameter(torch.ones(2))}
    >>> step = fo.fuse(tx, donate=True)
    >>> _, state = step(params, {"w": torch.tensor([3.0, -4.0])}, tx.init(params))
    >>> params["w"].data
    tensor([0.9000, 1.1000])
    """
    return FusedStep(check_stage("tx", tx), _checks.flag("donate", donate))

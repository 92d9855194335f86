"""`fuse`: find or make the plan for a call, and run it."""

import functools
from array import array
from typing import Any, TypeVar

import torch
from torch import Tensor

from funcopt import _checks, _compat, _trees, _validate
from funcopt._compat.engine import under_forward_ad
from funcopt._core import GradientTransformation, check_stage
from funcopt._engine.plan import Plan, Stale
from funcopt._engine.recording import record
from funcopt._engine.signature import ARGUMENTS, Signature, unsupported
from funcopt._step import step
from funcopt._trees import Tree

Params = TypeVar("Params")

_SIGNATURES_KEPT = 32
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
        found = self._find(trees)
        if torch.is_grad_enabled() and (found is None or found[0].has_history(found[1])):
            _refuse_history(trees)
        if found is None:
            self._last = f"It fell back to `step`, since {unsupported(_trees.leaves(trees))}."
            return self._unfused(*trees)
        signature, leaves, tensors = found
        addresses = array("q", map(Tensor.data_ptr, tensors))
        inputs = tensors + [leaves[i] for i in signature.boxed] if signature.boxed else tensors
        with torch.no_grad():
            done = _replay(signature, leaves, inputs, addresses)
            if done is None:
                done = record(self._tx, self._donate, signature, leaves, inputs, addresses)
                self._traces += 1
        self._last, results = done
        torch.autograd.graph.increment_version(done[0].changed(leaves, inputs))
        return results

    def _find(self, trees: tuple[Tree, ...]) -> tuple[Signature, list[Any], list[Tensor]] | None:
        for rank, signature in enumerate(self._signatures):
            if (found := signature.match(trees)) is not None:
                if rank:
                    self._signatures.insert(0, self._signatures.pop(rank))
                return signature, *found
        _validate.tensors(trees[0], "params")
        _validate.tensors(trees[1], "grads")
        if unsupported(
            [x for tree, n in zip(trees, ARGUMENTS) for x in _trees.flatten(tree, n)[0]]
        ):
            return None
        signature = Signature(trees)
        self._signatures = [signature, *self._signatures[: _SIGNATURES_KEPT - 1]]
        found = signature.match(trees)
        assert found is not None
        return signature, *found

    def _unfused(self, params: Any, grads: Tree, state: Tree, extra: dict[str, Any]) -> Any:
        with torch.no_grad():
            new, state = step(self._tx, params, grads, state, **extra)
            if not self._donate:
                return new, state
            for param, value in zip(_trees.leaves(params), _trees.leaves(new)):
                if value is not param:
                    param.copy_(value)
        return params, state


def _replay(
    signature: Signature, leaves: list[Any], inputs: list[Any], addresses: "array[int]"
) -> tuple[Plan, Any] | None:
    for plan in signature.plans:
        if plan.applies(inputs):
            signature.check_memory(plan, inputs, addresses)
            try:
                return plan, plan.results(plan.run(inputs, addresses), leaves)
            except Stale:
                signature.forget(plan)
                break
    return None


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

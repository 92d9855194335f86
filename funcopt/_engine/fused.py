"""`fuse`: find or make the plan for a call, and run it."""

import functools
import operator
from array import array
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor

from funcopt import _checks, _compat, _trees, _validate
from funcopt._compat.engine import under_forward_ad
from funcopt._core import GradientTransformation, check_stage
from funcopt._engine.plan import Plan, Stale
from funcopt._engine.results import deliver
from funcopt._engine.signature import Signature, unsupported
from funcopt._engine.tracer import Tracer
from funcopt._engine.values import Boxed, Value, stand_in
from funcopt._sharding import layout as _layout
from funcopt._step import step
from funcopt._trees import Tree

Params = TypeVar("Params")

_NAMES = ("params", "grads", "state", "extra")
_SIGNATURES_KEPT = 64
_grad_fn = operator.attrgetter("grad_fn")
_NO_AUTOGRAD = (
    "`fuse` records no autograd history. Call it under torch.no_grad(), or use funcopt.step to "
    "differentiate or vmap through the step."
)


class _Call:
    """The arguments of one call, flattened. Here None is part of the structure, not a leaf."""

    def __init__(self, trees: tuple[Tree, ...]) -> None:
        self.trees = trees
        self.leaves: list[Any] = []
        self.specs: list[Any] = []
        for name, tree in zip(_NAMES, trees):
            try:
                leaves, spec = optree.tree_flatten(tree)
            except RecursionError:
                _trees.flatten(tree, name)  # says what is wrong
                raise
            self.leaves += leaves
            self.specs.append(spec)

    def name(self, position: int) -> str:
        names = [
            _trees.describe(name, keys)
            for name, tree in zip(_NAMES, self.trees)
            for keys, leaf in zip(_trees.key_paths(tree), _trees.leaves(tree))
            if leaf is not None
        ]
        return names[position]

    def split(self, leaves: list[Any]) -> list[list[Any]]:
        rest = iter(leaves)
        return [[next(rest) for _ in range(spec.num_leaves)] for spec in self.specs]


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
        if torch.compiler.is_compiling():
            return self._unfused(params, grads, state, extra)
        if _compat.under_torch_func() or under_forward_ad():
            raise RuntimeError(f"This call is under a torch.func transform, but {_NO_AUTOGRAD}")
        call = _Call((params, grads, state, extra))
        signature, tensors = self._signature(call)
        if torch.is_grad_enabled():
            _refuse_history(call, signature)
        if signature is None:
            self._last = f"It fell back to `step`, since {unsupported(call.leaves)}."
            return self._unfused(params, grads, state, extra)
        addresses = array("q", map(Tensor.data_ptr, tensors))
        signature.check_memory(addresses, call.name)
        inputs = tensors + [call.leaves[i] for i in signature.boxed]
        with torch.no_grad():
            plan, results = self._replay(signature, call, inputs, addresses) or self._trace(
                signature, call, inputs, addresses
            )
        if plan.written:
            changed = [tensors[slot] for slot in plan.written]
            if signature.sharded:  # a DTensor counts its versions apart from its shard
                changed += [call.leaves[signature.tensors[slot]] for slot in plan.written]
            torch.autograd.graph.increment_version(changed)
        self._last = plan
        count = call.specs[0].num_leaves
        return call.specs[0].unflatten(results[:count]), plan.state_spec.unflatten(results[count:])

    def _signature(self, call: _Call) -> tuple[Signature | None, Any]:
        types = list(map(type, call.leaves))
        for rank, signature in enumerate(self._signatures):
            if (tensors := signature.match(call.specs, call.leaves, types)) is not None:
                if rank:
                    self._signatures.insert(0, self._signatures.pop(rank))
                return signature, tensors
        _validate.tensors(call.trees[0], "params")
        _validate.tensors(call.trees[1], "grads")
        if unsupported(call.leaves):
            return None, None
        signature = Signature(call.specs, call.leaves)
        self._signatures = [signature, *self._signatures[: _SIGNATURES_KEPT - 1]]
        return signature, signature.local_tensors(call.leaves)

    def _replay(
        self, signature: Signature, call: _Call, inputs: list[Any], addresses: "array[int]"
    ) -> tuple[Plan, list[Any]] | None:
        for plan in signature.plans:
            if plan.applies(inputs):
                signature.check_writes(plan, inputs, addresses, call.name)
                try:
                    return plan, plan.results(plan.run(inputs, addresses), call.leaves)
                except Stale:
                    signature.forget(plan)
                    break
        return None

    def _trace(
        self, signature: Signature, call: _Call, inputs: list[Any], addresses: "array[int]"
    ) -> tuple[Plan, list[Any]]:
        plan = Plan(inputs, addresses)
        leaves, positions = list(call.leaves), {}
        for slot, i in enumerate(signature.tensors):
            value = Value(inputs[slot].shape, inputs[slot].dtype, inputs[slot].device)
            value.slot, value.base, positions[value] = slot, value, i
            leaves[i] = stand_in(value, _layout.layout_of(leaves[i]))
        for slot, i in enumerate(signature.boxed, len(signature.tensors)):
            leaves[i] = Boxed(slot)
        parts = call.split(leaves)
        old_params, _, old_state, _ = parts
        given = [*old_params, *old_state] if self._donate else []
        tracer = Tracer(plan, {x.value for x in given if isinstance(x, Tensor)})
        params, grads, state, extra = (s.unflatten(part) for s, part in zip(call.specs, parts))
        with tracer.tracing():
            params, state = step(self._tx, params, grads, state, **extra)
        new_state, plan.state_spec = optree.tree_flatten(state)
        if plan.state_spec != call.specs[2]:
            old_state = [None] * len(new_state)

        def before_writing() -> None:
            for slot in plan.written:
                x = inputs[slot]
                if any(stride == 0 and size > 1 for stride, size in zip(x.stride(), x.shape)):
                    raise ValueError(
                        f"{call.name(signature.tensors[slot])} is expanded, so its elements share "
                        "memory and cannot be updated in place. Clone it, or pass donate=False."
                    )
            signature.check_writes(plan, inputs, addresses, call.name)

        new, old = [*optree.tree_leaves(params), *new_state], [*old_params, *old_state]
        kept = deliver(tracer, new, old, len(old_params), positions, before_writing)
        results = plan.results(plan.slots, call.leaves)
        plan.seal(kept)
        signature.plans.append(plan)
        self._traces += 1
        return plan, results

    def _unfused(self, params: Any, grads: Tree, state: Tree, extra: dict[str, Any]) -> Any:
        with torch.no_grad():
            new, state = step(self._tx, params, grads, state, **extra)
            if not self._donate:
                return new, state
            for param, value in zip(_trees.leaves(params), _trees.leaves(new)):
                if value is not param:
                    param.copy_(value)
        return params, state


def _refuse_history(call: _Call, signature: Signature | None) -> None:
    leaves = call.leaves
    if signature is None or len(signature.tensors) < len(leaves):
        leaves = [x for x in leaves if isinstance(x, Tensor)]
    if any(map(_grad_fn, leaves)):
        first = next(i for i, x in enumerate(call.leaves) if getattr(x, "grad_fn", None))
        raise RuntimeError(f"{call.name(first)} has a grad_fn, but {_NO_AUTOGRAD}")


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

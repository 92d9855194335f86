"""Stepping a model's parameters in place, fused or eagerly, and calling its closure again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import per_element
from funcopt._core.dispatch import Trees, eager
from funcopt._core.protocol import GradientTransformation
from funcopt._core.sparse import Tables
from funcopt._core.step import STEP
from funcopt._distributed import layout as _layout
from funcopt._engine.backends.cpp.rows import mover_for
from funcopt._engine.runtime.fused import fuse
from funcopt._engine.runtime.interrupts import uninterrupted

Closure = Callable[[], Any]
Named = dict[str, Tensor]


class Stepper:
    """A `backend` of None steps eagerly. With `tables`, gradients may be sparse."""

    def __init__(
        self, tx: GradientTransformation, backend: str | None, tables: Tables | None = None
    ) -> None:
        self.tx, self.tables, self._has_checked = tx, tables, False
        self._backend = backend
        self._may_keep_params = backend is None and tx._known.calls_user_code
        self.fused = None if backend is None else fuse(tx, donate=True, backend=backend)

    def step(
        self,
        params: Named,
        state: Tree,
        extra: dict[str, Any],
        closure: Closure | None,
        keep: Callable[[Tree], None],
        grads: dict[str, Any],
    ) -> None:
        """All of a step or none. If the state gets new leaves, `keep(state)` is part of it."""
        if not self._has_checked:  # FSDP1 may have wrapped the model since `init`
            per_element.check(self.tx, params)
            self._has_checked = True
        if closure is not None and "value_fn" in self.tx._extras():
            extra = {"grad": grads, "value_fn": _loss_at(params, closure)} | extra
        run = self._eagerly if self.fused is None else self.fused._step
        trees = params, grads, state, extra
        tables = self.tables
        if not tables or not (rows := tables.gather(self.tx, trees, mover_for(self._backend))):
            run(trees, keep)
        else:
            uninterrupted(rows.in_place, run, keep)

    def _eagerly(self, trees: Trees, keep: Callable[[Tree], None]) -> None:
        def write(moved: Named, state: Tree) -> None:
            for name, p in trees[0].items():
                if moved[name] is not p:
                    p.copy_(moved[name])
            keep(state)

        with eager():
            moved, state = STEP.run(self.tx, *trees)
        uninterrupted(write, moved, _apart(state, trees[0]) if self._may_keep_params else state)


def _apart(state: Tree, params: Named) -> Tree:
    """The state with copies of the parameters that a user's stage has kept in it."""
    own = {_layout.memory_of(p) for p in params.values()} - {None}
    leaves, spec = pytrees.flatten(state)
    return pytrees.unflatten(
        spec, [x.clone() if _layout.memory_of(x) in own else x for x in leaves]
    )


def _loss_at(params: Named, closure: Closure) -> Callable[[Any], Tensor]:
    def value_fn(trial: Any) -> Tensor:
        names = [name for name, p in params.items() if p.requires_grad]
        names = [name for name in names if isinstance(trial[name], Tensor)]  # not masked
        return _Trial.apply(
            closure, list(params.values()), [params[n] for n in names], *[trial[n] for n in names]
        )

    value_fn.syncs_as_the_loop_does = True  # type: ignore[attr-defined]
    return value_fn


class _Trial(torch.autograd.Function):
    """The closure's loss as a function of the parameters, which it leaves as they were."""

    @staticmethod
    def forward(
        ctx: Any, closure: Closure, every: list[Tensor], moved: list[Tensor], *values: Tensor
    ) -> Tensor:
        weights, grads = [p.clone() for p in moved], [p.grad for p in every]

        def put(values: Any, grads: list[Any]) -> None:
            for p, value in zip(moved, values):
                p.copy_(value)
            for p, grad in zip(every, grads):
                p.grad = grad

        try:
            put(values, [None] * len(every))  # or `zero_grad` might overwrite the step's own
            with torch.enable_grad():
                loss = closure()
            ctx.grads = [p.grad for p in moved]
        finally:
            uninterrupted(put, weights, grads)
        if isinstance(loss, Tensor):
            return loss.detach().reshape(()).clone()
        return torch.tensor(loss, dtype=torch.float64, device="cpu")

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        return None, None, None, *[None if grad is None else grad * scale for grad in ctx.grads]

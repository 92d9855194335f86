"""Stages on whole trees that promise to be pure, and so are traced, fused and sharded."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import equal_draws
from funcopt._core.properties import UNSTATED
from funcopt._core.protocol import (
    BaseStage,
    Context,
    EmptyState,
    GradientTransformation,
    check_stage,
    keywords_of,
)
from funcopt._core.recipes import Recipe, changed, factory
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise


class Stage(BaseStage):
    """A stage written as pure code on whole trees. `fuse` traces it, and it is right on DTensors.

    Subclass it as a frozen dataclass of hyperparameters, and write `init` and `update` with the
    functions of `funcopt.tree` and any torch operations. For a formula on one leaf, `Rule` is
    shorter. `update` must not change its inputs, or read a tensor's value in Python: branch with
    `cond`. If a Python value that it reads changes, `fuse` traces it again.

    Attributes:
        State: The class of its state, if a state of another class is to be refused.
        properties: What the stage is, as `Properties`. By default it promises nothing.
        needs_params: Whether a call with no `params` is an error.

    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class Normalize(fo.Stage):
    ...     def update(self, updates, state, params):
    ...         norm = fo.tree.norm(updates)
    ...         return fo.tree.map(lambda u: u / norm, updates), state
    >>> Normalize().update([torch.tensor([3.0, 4.0])], fo.EmptyState())[0]
    [tensor([0.6000, 0.8000])]
    """

    properties = UNSTATED
    State: ClassVar[Any] = object

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # The user's methods become the inside of the usual ones, which check their arguments.
        super().__init_subclass__(**kwargs)
        if "init" in vars(cls):
            cls._own_init, cls.init = cls.init, _checked_init(cls.init)  # type: ignore[method-assign, assignment]
        if "update" in vars(cls):
            cls._takes = keywords_of(functools.partial(cls.update, None))  # type: ignore[arg-type]
            cls._own_update, cls.update = cls.update, _checked_update(cls.update)  # type: ignore[method-assign, assignment]

    def init(self, params: Tree) -> Tree:
        """The state, a tree of tensors whose structure never changes. By default it is empty."""
        return super().init(params)

    def update(self, updates: Tree, state: Tree, *args: Any, **extra: Any) -> tuple[Tree, Tree]:
        """`(updates, state, params) -> (updates, state)`. Keyword-only parameters are its extras.

        A leaf with no gradient is None. The others are at least float32.
        """
        return super().update(updates, state, *args, **extra)

    def _own_init(self, params: Tree) -> Tree:
        return EmptyState()

    def _own_update(self, updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        raise NotImplementedError(f"{type(self).__name__} must define update.")

    def _init(self, params: Tree) -> Tree:
        return _first_state(self._own_init(params), params)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return _traced(self, updates, state, params, ctx.extra)


def _checked_init(init: Callable[..., Tree]) -> Callable[..., Tree]:
    @functools.wraps(init)
    def checked(self: Any, params: Tree) -> Tree:
        if type(self)._own_init is not init:  # a subclass has called `super().init`
            return init(self, params)
        return GradientTransformation.init(self, params)

    return checked


def _checked_update(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def checked(self: Any, updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> Any:
        if type(self)._own_update is not update:
            return update(self, updates, state, params, **extra)
        return GradientTransformation.update(self, updates, state, params, **extra)

    return checked


class Pure(Recipe, GradientTransformation):
    def __init__(self, tx: GradientTransformation) -> None:
        self._functions, self._keywords = tx._functions, tx._keywords
        self.properties = tx.properties

    def _own_update(self, *args: Any, **extra: Any) -> Any:
        return self._functions[1](*args, **extra)

    def _shown(self) -> dict[str, Any]:
        return {"skips_none": False, "calls_user_code": False}

    def _init(self, params: Tree) -> Tree:
        return _first_state(self._functions[0](params), params)

    def _run(self, updates: Tree, state: Tree, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return equal_draws.run(functools.partial(_traced, self), updates, state, params, ctx.extra)


@factory
def pure(tx: GradientTransformation) -> GradientTransformation:
    """Promise that a `GradientTransformation` is pure, so that it is treated as a `Stage` is.

    This is how a stage from optax is ported: change its imports, and wrap it in `pure`.

    >>> def update(updates, state, params=None):
    ...     return fo.tree.scale(1 / fo.tree.norm(updates), updates), state
    >>> tx = fo.pure(fo.GradientTransformation(lambda params: fo.EmptyState(), update))
    >>> fo.fuse(tx)([torch.zeros(2)], [torch.tensor([3.0, 4.0])], fo.EmptyState())[0]
    [tensor([0.6000, 0.8000])]
    """
    if isinstance(tx := check_stage("tx", tx), BaseStage):
        raise TypeError(
            f"`tx` is {tx!r}, which is traced already, as far as it can be. Pass `pure` the "
            "GradientTransformation(init, update) itself, and chain the result."
        )
    return Pure(tx)


def _first_state(state: Tree, params: Tree) -> Tree:
    leaves, spec = pytrees.flatten(state, "state")
    if any([_layout.is_partial(x) for x in leaves]):
        state = pytrees.unflatten(spec, [_layout.summed(x) for x in leaves])
    return _own_memory(state, params)


def _traced(
    stage: Any,
    updates: Tree,
    state: Tree,
    params: Tree,
    extra: dict[str, Any],
) -> tuple[Tree, Tree]:
    extra, update = stage._taken(extra), stage._own_update
    if (trace := _leafwise.tracer()) is None:
        result = update(updates, state, params, **extra)
    else:
        state, extra = trace.as_tensors((state, extra), numerics.device_of(pytrees.leaves(updates)))
        traced = trace.formula(lambda: [update(updates, state, params, **extra)])
        if traced is not None:
            result = traced[0]
        else:
            fields = {k: x for k, x in compat.attributes(stage).items() if isinstance(x, Tensor)}
            reason = f"{stage!r} makes a tensor whose shape depends on values"
            run = functools.partial(_as_written, stage)
            result = _leafwise.callback(reason, run, fields, updates, state, params, extra)
    moves, new = stage._checked_result(updates, result)
    given, spec = pytrees.flatten(updates)
    moves = pytrees.unflatten(
        spec, _leafwise.placed_like(_in_dtypes(pytrees.leaves(moves), given), given)
    )
    return moves, _own_memory(_like(stage, new, state), (moves, updates, params))


def _as_written(stage: Any, fields: dict[str, Tensor], *args: Any) -> Any:
    """`fields` are its tensors, since a hyperparameter that was injected is one of the trace."""
    return (changed(stage, **fields) if fields else stage)._own_update(*args[:3], **args[3])


def _like(stage: GradientTransformation, new: Tree, old: Tree) -> Tree:
    """The new state in the old one's dtypes and placements. A slot that is None stays as it was."""
    olds, spec = pytrees.flatten(old)
    try:
        news = pytrees.line_up(spec, new, "the new state", "the old one")
    except ValueError as error:
        raise ValueError(f"{stage!r} changed the structure of its state: {error}") from None
    news = [y if x is None and isinstance(y, Tensor) else x for x, y in zip(news, olds)]
    for index, (x, y) in enumerate(zip(news, olds)):
        if isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape != y.shape:
            raise ValueError(
                f"{stage!r} changed {pytrees.leaf_name('state', spec, index)} from the shape "
                f"{tuple(y.shape)} to {tuple(x.shape)}. Give it its final shape in `init`."
            )
    return pytrees.unflatten(spec, _leafwise.placed_like(_in_dtypes(news, olds), olds))


def _in_dtypes(column: list[Any], like: list[Any]) -> list[Any]:
    """Each tensor in its model's dtype, unless that would drop a fraction or an imaginary part."""
    found = list(column)
    for index, (x, y) in enumerate(zip(column, like)):
        differs = isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype != y.dtype
        if differs and not numerics.loses_kind(x.dtype, y.dtype):
            found[index] = _leafwise.map_elements(functools.partial(_cast, y.dtype), [x])[0]
    return found


def _cast(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.to(dtype)


def _own_memory(state: Tree, others: Tree) -> Tree:
    """The state, sharing no memory with `others` or within itself. A trace sees to that itself."""
    if _leafwise.tracer() is not None or compat.is_compiling():
        return state
    leaves, spec = pytrees.flatten(state, "state")
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    if not tensors:
        return state
    # A scalar that is no view can only be another name for a leaf of one element.
    scalars = all(not x.ndim and compat.fills_storage(x) for x in tensors)
    given = [x for x in pytrees.leaves(others) if isinstance(x, Tensor)]
    taken = {_layout.memory_of(x) for x in given if not scalars or x.numel() == 1}
    seen: set[int] = set()
    for index, x in enumerate(leaves):
        if (memory := _layout.memory_of(x)) and (memory in taken or id(x) in seen):
            leaves[index] = numerics.state_copy(x, x.dtype)
        seen.add(id(x))
    return pytrees.unflatten(spec, leaves)

"""Stages made from a user's functions."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from torch import Tensor

from funcopt._base import checks, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import EmptyState, GradientTransformation, Properties
from funcopt._core.properties import TRANSPARENT, UNSTATED, check_properties
from funcopt._core.protocol import ANY_EXTRA, Context, check_stage
from funcopt._core.recipes import Recipe, factory, frozen
from funcopt._core.wrapper import Wrapper


def keywords_after(positional: int, fn: Callable[..., Any]) -> tuple[str, ...]:
    """The extras that a function takes beside its first few arguments."""
    parameters = list(inspect.signature(fn).parameters.values())
    named = [p.name for p in parameters[positional:] if p.kind != p.VAR_POSITIONAL]
    return (ANY_EXTRA,) if any(p.kind == p.VAR_KEYWORD for p in parameters) else tuple(named)


def only(keywords: tuple[str, ...], extra: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in extra.items() if k in keywords or ANY_EXTRA in keywords}


class Stateless(Recipe, GradientTransformation):
    def __init__(self, fn: Callable[[Tree, Tree], Tree], properties: Properties | None) -> None:
        self._functions = _no_state, functools.partial(_apply, fn)
        self.properties = check_properties("properties", properties or UNSTATED)
        self._keywords = ()


def _no_state(params: Tree) -> EmptyState:
    return EmptyState()


def _apply(fn: Callable[[Tree, Tree], Tree], updates: Tree, state: Tree, params: Tree) -> Any:
    return fn(updates, params), EmptyState()


def _map(fn: Callable[[Tensor, Any], Tensor], updates: Tree, params: Tree) -> Tree:
    grads, spec = pytrees.flatten(updates)
    weights = [None] * len(grads) if params is None else pytrees.leaves(params)
    return pytrees.unflatten(
        spec, [None if g is None else fn(g, p) for g, p in zip(grads, weights)]
    )


@factory
def stateless(
    f: Annotated[Callable[[Tree, Tree], Tree], checks.function],
    *,
    properties: Properties | None = None,
) -> GradientTransformation:
    """A stage with no state, whose updates are `f(updates, params)`. `fuse` runs it as written.

    A leaf with no gradient is None in `updates`, and `params` is None if the caller gave none.

    >>> tx = fo.stateless(lambda updates, params: [updates[0] + params[0]])
    >>> tx.update([torch.ones(1)], fo.EmptyState(), [torch.ones(1)])[0]
    [tensor([2.])]
    """
    return Stateless(f, properties)


@factory
def stateless_with_tree_map(
    f: Annotated[Callable[[Tensor, Any], Tensor], checks.function],
    *,
    properties: Properties | None = None,
) -> GradientTransformation:
    """`stateless`, with `f(update, param)` called on each leaf that has a gradient.

    `f` may reduce or reshape, so `fuse` runs it as written. To be fused, subclass `Rule`.

    >>> tx = fo.stateless_with_tree_map(lambda update, param: update / update.max())
    >>> tx.update([torch.tensor([1.0, 4.0]), None], fo.EmptyState())[0]
    [tensor([0.2500, 1.0000]), None]
    """
    return Stateless(functools.partial(_map, f), properties)


@frozen
class WithExtras(Wrapper):
    inner: GradientTransformation
    State = object
    _takes = (ANY_EXTRA,)
    _before = _after = replace(TRANSPARENT, reads=())

    def _init(self, params: Tree) -> Tree:
        return self.inner._init(params)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return ctx.run(self.inner, updates, state, params)


@factory
def with_extra_args_support(tx: GradientTransformation) -> GradientTransformation:
    """`tx`, but extras that it does not take are ignored, where they would be an error.

    >>> tx, grads = fo.with_extra_args_support(fo.scale(2.0)), [torch.ones(1)]
    >>> tx.update(grads, tx.init(grads), value=1.0)[0]
    [tensor([2.])]
    """
    return WithExtras(check_stage("tx", tx))

"""Hyperparameters that live in the state."""

import functools
import inspect
import numbers
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, Properties, describe, own_counts
from funcopt._core.properties import TRANSPARENT
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import frozen, show_call
from funcopt._core.wrapper import Visit, Wrapper, visits
from funcopt.schedules._base import Schedule, is_user_code, value_at
from funcopt.tree import _leafwise


@describe(count="counter", hyperparams="setting", hyperparams_states="inner", inner_state="inner")
class InjectStatefulHyperparamsState(NamedTuple):
    """The steps taken, the hyperparameters last used, and the inner stage's state.

    `hyperparams_states` is empty, since every schedule reads `count`.
    """

    count: Tensor  # type: ignore[assignment]
    hyperparams: dict[str, Tensor]
    hyperparams_states: dict[str, Any]
    inner_state: Any


@frozen
class Injected(Wrapper):
    injector: "Injector"
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # as they were given
    fixed: dict[str, Any]
    injected: dict[str, Any]
    inner: GradientTransformation  # built from the arguments as given; it shows the extras
    finishes: tuple[Callable[[Any], Any], ...] = ()  # what wrappers do to each stage that it builds
    State = InjectStatefulHyperparamsState
    elementwise = True
    _traced_fields = ("injector", "fixed", "injected", "inner", "finishes")

    def __repr__(self) -> str:
        return show_call(repr(self.injector), *self.arguments)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return functools.partial(self.injector, *self.arguments[0], **self.arguments[1]), ()

    @property
    def _before(self) -> Properties:  # type: ignore[override]
        calls = any([is_user_code(value) for value in self.injected.values()])
        return replace(TRANSPARENT, calls_user_code=calls)

    @property
    def _as_written(self) -> tuple[str, ...]:
        return self._traced_fields if self.inner._known.calls_user_code else ("injected",)

    def _with_children(self, change: Callable[[Any], Any]) -> GradientTransformation:
        """`inner` only describes what is built at each step, so changing it would do nothing."""
        return self

    def _turns(self, params: Tree) -> list[list[Visit]]:
        """With tensors, as in a step, since a promise must not rest on a value that may change."""
        start = numerics.zero_count("cpu")
        values = {name: torch.as_tensor(value_at(x, start)) for name, x in self.injected.items()}
        return [visits(self._build(values), params)]

    def _build(self, values: dict[str, Any]) -> GradientTransformation:
        stage = check_stage("inner_factory's result", self.injector.factory(**self.fixed, **values))
        for finish in self.finishes:
            stage = finish(stage)
        return stage

    def _as_built(self, whole: Tree) -> GradientTransformation:
        """The stage that the next step will build, if `whole` has one state that can be ours."""
        found = [x for x in _states_in(whole) if x.hyperparams.keys() == self.injected.keys()]
        if len(found) != 1:
            return self
        return self._build({name: self._value(name, found[0], ()) for name in self.injected})

    def _init(self, params: Tree) -> Tree:
        leaves = pytrees.leaves(params)
        count = numerics.zero_count(numerics.device_of(leaves))
        dtype = self.injector.dtype or numerics.record_dtype(leaves)
        values = {
            name: numerics.as_scalar(value_at(value, count), dtype, count.device)
            for name, value in self.injected.items()
        }
        return self.State(count, values, {}, self._build(values)._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        if sorted(state.hyperparams) != sorted(self.injected):
            raise ValueError(
                f"The state holds the hyperparameters {sorted(state.hyperparams)}, but {self!r} "
                f"has {sorted(self.injected)}. Use this chain's own state, and tree.set on it."
            )
        values = {name: self._value(name, state, updates) for name in self.injected}

        def relay(values: dict[str, Any], ctx: Context, *args: Tree) -> tuple[Tree, Tree, Any]:
            return ctx.relay(self._build(values), *args)

        args = (updates, state.inner_state, params)
        if _leafwise.tracer() is not None and self.inner._known.calls_user_code:
            reason = "an injected hyperparameter may be in the closure of a user's function"
            updates, inner, outcome = own_counts.callback(reason, relay, values, ctx, *args)
            ctx.report(ctx.relayed(self.inner, outcome))
        else:
            updates, inner = ctx.run(self._build(values), *args)
        return updates, self.State(numerics.safe_increment(state.count), values, {}, inner)

    def _value(self, name: str, state: Any, updates: Tree) -> Tensor:
        kept, device = state.hyperparams[name], state.count.device
        if not numerics.is_inexact(kept):  # a number assigned straight into `state.hyperparams`
            dtype = self.injector.dtype or numerics.record_dtype(pytrees.leaves(updates))
            kept = _leafwise.callback(
                "", lambda x: numerics.as_scalar(checks.number(name, x), dtype, device), kept
            )
        if callable(self.injected[name]):
            return value_at(self.injected[name], state.count).to(kept.dtype)
        return kept


def _states_in(node: Tree) -> list[Any]:
    return [x for _, x in pytrees.walk(node) if isinstance(x, InjectStatefulHyperparamsState)]


# These pick a formula or a shape, or are functions that are no schedules.
_NEVER_INJECTED = ("mask", "exclude", "sharded_over", "norm_type", "key", "every")
_NO_SCHEDULES = ("_mask", "_fn", "_numbers", "labels")


def _is_count(annotation: Any) -> bool:
    """Whether it allows an int and no float. It is text under `from __future__ import ...`."""
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    words = re.findall(r"\w+", text)
    return "int" in words and not any(word.startswith(("float", "Scalar")) for word in words)


@frozen
class Injector:
    factory: Callable[..., GradientTransformation]
    static_args: tuple[str, ...]
    dtype: torch.dtype | None

    def __repr__(self) -> str:
        static = f", static_args={self.static_args}" if self.static_args else ""
        dtype = f", hyperparam_dtype={self.dtype}" if self.dtype else ""
        name = getattr(self.factory, "__name__", repr(self.factory))
        return f"inject_hyperparams({name}{static}{dtype})"

    def __reduce__(self) -> Any:
        return inject_hyperparams, (self.factory, self.static_args, self.dtype)

    def __call__(self, *args: Any, **kwargs: Any) -> GradientTransformation:
        signature = inspect.signature(self.factory)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            self.factory(*args, **kwargs)  # its own error says what to write
            raise
        bound.apply_defaults()
        given: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            spread = signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
            given.update(value if spread else {name: value})
        injected = {k: v for k, v in given.items() if self._injects(k, v, signature)}
        fixed = {k: v for k, v in given.items() if k not in injected}
        start = numerics.zero_count("cpu")
        first = {k: value_at(v, start) for k, v in injected.items()}
        inner = check_stage("inner_factory's result", self.factory(**fixed, **first))
        return Injected(self, (args, kwargs), fixed, injected, inner)

    def _injects(self, name: str, value: Any, signature: inspect.Signature) -> bool:
        if name in self.static_args or name in _NEVER_INJECTED or isinstance(value, (bool, type)):
            return False
        if callable(value):
            return isinstance(value, Schedule) or not name.endswith(_NO_SCHEDULES)
        if name in signature.parameters and _is_count(signature.parameters[name].annotation):
            return False
        return isinstance(value, (Tensor, numbers.Real))


def inject_hyperparams(
    inner_factory: Callable[..., GradientTransformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: torch.dtype | None = None,
) -> Callable[..., GradientTransformation]:
    """Keep an optimizer's hyperparameters in its state, where `tree.set` can change them.

    Any of them may be a schedule. Changing one recompiles nothing.

    Args:
        inner_factory: A function that returns a stage, such as `adamw`.
        static_args: Names of arguments to pass on as they are. Booleans, masks, labels and
            numbers annotated as `int` always are.
        hyperparam_dtype: Their dtype; by default float32, or float64 if a leaf is.

    >>> tx, params = fo.inject_hyperparams(fo.sgd)(learning_rate=0.1), [torch.ones(1)]
    >>> state = fo.tree.set(tx.init(params), learning_rate=0.5)
    >>> fo.step(tx, params, [torch.ones(1)], state)[0]
    [tensor([0.5000])]
    """
    if isinstance(inner_factory, GradientTransformation):
        raise TypeError(
            f"`inner_factory` is the stage {inner_factory!r}. Pass the function that makes it, and "
            "its arguments afterwards: inject_hyperparams(adam)(learning_rate=1e-3)."
        )
    static = (static_args,) if isinstance(static_args, str) else tuple(static_args)
    known = inspect.signature(checks.function("inner_factory", inner_factory)).parameters
    open_ended = any(p.kind == p.VAR_KEYWORD for p in known.values())
    if not open_ended and (unknown := [name for name in static if name not in known]):
        raise ValueError(f"`static_args` has {unknown}. Pick from {', '.join(known)}.")
    return Injector(inner_factory, static, checks.dtype("hyperparam_dtype", hyperparam_dtype))

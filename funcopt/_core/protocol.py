"""The protocol: a transformation is a pure `init` and a pure `update`."""

import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, compat, pytrees
from funcopt._base.compat import registry
from funcopt._base.descriptions import only_records
from funcopt._base.pytrees import Tree
from funcopt._core import dispatch, equal_draws, own_counts, per_element, reports, skipping, sums
from funcopt._core.properties import (
    RESHAPES,
    UNSTATED,
    Properties,
    amended,
    check_properties,
    combined,
    read_through,
)
from funcopt._core.recipes import Recipe, changed, show
from funcopt._core.reports import Flag, Report, both
from funcopt.tree import _leafwise, _validate

ANY_EXTRA = "**"


class EmptyState(NamedTuple):
    """The state of a stage that keeps nothing."""


class _Stack(threading.local):
    stages: list["GradientTransformation"] | None = None


stack = _Stack()  # whatever needs to name a stage sets `stages` to a list, while it runs a step


def running_stages() -> list["GradientTransformation"] | None:
    """The stages that this thread is in, outermost first, if anything has asked for them."""
    return None if compat.is_compiling() else stack.stages


class Context(NamedTuple):
    """What flows down a chain beside the updates.

    Attributes:
        extra: The keyword arguments of the step.
        keep: A guard's flag. If it is false, this call's gradients are dropped.
        keep_window: Another. If it is false, an accumulation window that closes takes no step.
        log: What earlier windows and guards have reported, or None if nothing listens.
        present: By path, whether a leaf's update stands for a gradient, and not for None.
    """

    extra: dict[str, Any]
    keep: Flag = None
    keep_window: Flag = None
    log: list[Report] | None = None
    present: dict[tuple[Any, ...], Tensor] | None = None

    def run(
        self, stage: "GradientTransformation", updates: Tree, state: Tree, params: Tree
    ) -> tuple[Tree, Tree]:
        """Run a stage, and undo it if the flags say so. A window reads the flags itself."""
        keep = both(self.keep, self.keep_window)
        if keep is not None and not stage._windows():
            updates, new = self.guarded(None, None).run(stage, updates, state, params)
            self.report(Report(None, keep))
            return skipping.mask_updates(keep, updates), skipping.rewind(keep, new, state)
        if keep is None and self.log is None and self.present is None:  # the engine may take it
            return dispatch.call(RUN, stage, params, updates, state, self.extra)
        updates, new = self.call(stage, updates, state, params)
        if self.log is not None and not stage._children():
            stated, is_traced = stage.properties, isinstance(stage, BaseStage)
            if stated.tracks_params:
                return updates, reports.held(self.log, updates, new, state)
            self.report(*reports.of_stage(stage, stated, is_traced, updates, state, new))
        return updates, new

    def call(
        self, stage: "GradientTransformation", updates: Tree, state: Tree, params: Tree
    ) -> tuple[Tree, Tree]:
        """Run a stage, and nothing else. One that raises stays on the stack of running stages."""
        if (stages := running_stages()) is None:
            return stage._run(updates, state, params, self)
        depth = len(stages)
        stages.append(stage)
        results = stage._run(updates, state, params, self)
        del stages[depth:]
        return results

    def follow(
        self, stage: "GradientTransformation", updates: Tree, state: Tree, params: Tree
    ) -> tuple[Tree, Tree, list[Report]]:
        """`run`, but the stage's reports are returned, and not logged."""
        log = list(self.log or ())
        known = len(log)
        updates, state = self.logging(log).run(stage, updates, state, params)
        return updates, state, log[known:]

    def relay(
        self, stage: "GradientTransformation", updates: Tree, state: Tree, params: Tree
    ) -> tuple[Tree, Tree, tuple[Any, Any]]:
        """`run` within a `cond` or a callback, from which only tensors come back.

        The third result is the stage's outcome, for `relayed`. `(None, None)` is a plain step.
        """
        if self.log is None:
            return *self.run(stage, updates, state, params), (None, None)
        moves, state, log = self.follow(stage, updates, state, params)
        closed, kept = reports.outcome(log, updates)[:2]
        return moves, state, (reports.from_branch(closed), reports.from_branch(kept))

    def relayed(self, stage: "GradientTransformation", outcome: tuple[Any, Any]) -> Report:
        """The report in what `relay` returned for this stage."""
        closed, kept = [None if failed is None else failed == 0 for failed in outcome]
        return Report(closed, kept, None, len(stage._windows()) > 0)

    def report(self, *said: Report) -> None:
        if self.log is not None:
            self.log.extend(said)

    # Dynamo cannot follow `_replace`.

    def guarded(self, keep: Flag, keep_window: Flag) -> "Context":
        return Context(self.extra, keep, keep_window, self.log, self.present)

    def logging(self, log: list[Report] | None) -> "Context":
        return Context(self.extra, self.keep, self.keep_window, log, self.present)

    def with_present(self, present: dict[tuple[Any, ...], Tensor] | None) -> "Context":
        return Context(self.extra, self.keep, self.keep_window, self.log, present)

    def with_extra(self, extra: dict[str, Any]) -> "Context":
        return Context(extra, self.keep, self.keep_window, self.log, self.present)

    def within_window(
        self, extra: dict[str, Any], keep: Flag, keep_window: Flag = None
    ) -> "Context":
        """For a window's inner stage, to which what happened in this one call means nothing."""
        return Context(extra, keep, keep_window, None if self.log is None else [])


class GradientTransformation:
    """A stage of an optimizer: a pure `init` and a pure `update`.

    Every built-in stage is one. Call it to make your own from two functions. `fuse` runs such a
    stage as written and still fuses its neighbours; wrap it in `pure` to be fused as well.

    Args:
        init: `init(params) -> state`, a tree of tensors.
        update: `update(updates, state, params) -> (updates, state)`. A leaf with no gradient is
            None. Its keyword-only parameters are the extras that it takes; with `**kwargs` it
            takes all of them.
        properties: What the stage is, such as that it may come before a privacy noise. Given the
            two functions of another stage, they add to what that one says.

    >>> def update(updates, state, params, *, gain):
    ...     return fo.tree.map(lambda u: gain * u, updates), state
    >>> tx = fo.GradientTransformation(lambda params: fo.EmptyState(), update)
    >>> tx.update([torch.ones(2)], tx.init([torch.zeros(2)]), gain=3.0)[0]
    [tensor([3., 3.])]
    """

    __slots__ = ("__dict__", "__walk__", "__weakref__")  # the engine keeps what it knows of it
    properties: Properties = UNSTATED

    def __init__(
        self,
        init: Callable[..., Tree],
        update: Callable[..., tuple[Tree, Tree]],
        *,
        properties: Properties | None = None,
    ) -> None:
        self._functions = checks.function("init", init), checks.function("update", update)
        self._keywords = keywords_of(update)
        wrapped: Any = getattr(update, "__self__", None)
        inherited = getattr(update, "__func__", None) is GradientTransformation.update
        if inherited or (
            isinstance(wrapped, BaseStage) and update == wrapped.update
        ):  # as in `*tx`
            self._keywords, self.properties = wrapped._extras(), restated(wrapped)
        if properties is not None:
            self.properties = amended(self.properties, check_properties("properties", properties))

    def init(self, params: Tree) -> Tree:
        """The whole state for these parameters, before the first step."""
        _validate.parameters(params)
        per_element.check(self, params)
        state = self._init(params)
        if sums.has_noise(self):
            sums.watch(pytrees.leaves(params))
        elif any([x.keeps_bound is None for x in self._stated()]) and sums.shows_noise(state):
            self._check_unsaid_noise(state)
        return state

    if TYPE_CHECKING:  # so that a `Stage` may name its extras

        def update(
            self, updates: Tree, state: Tree, *args: Any, **extra: Any
        ) -> tuple[Tree, Tree]: ...

    else:

        def update(
            self, updates: Tree, state: Tree, params: Tree = None, **extra: Any
        ) -> tuple[Tree, Tree]:
            """Turn gradients into updates for `apply_updates`. Returns `(updates, state)`."""
            return dispatch.call(UPDATE, self, params, updates, state, extra)

    def __getstate__(self) -> Any:
        if type(state := super().__getstate__()) is not tuple:
            return state
        slots = {name: x for name, x in state[1].items() if name != "__walk__"}
        return (state[0], slots) if slots else state[0]

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))

    def __repr__(self) -> str:
        if isinstance(wrapped := getattr(self._functions[1], "__self__", None), Recipe):
            return f"{type(self).__name__}(*{wrapped!r})"
        init, update = (getattr(f, "__qualname__", None) or repr(f) for f in self._functions)
        return f"{type(self).__name__}({init}, {update})"

    def _init(self, params: Tree) -> Tree:
        # Views, since donation points a state's tensors elsewhere, and `init` may have kept them.
        state = self._functions[0](params)
        leaves, spec = pytrees.flatten(state, "state")
        views = {x: x.view_as(x) for x in leaves if _is_plain(x)}
        leaves = [views[x] if _is_plain(x) else x for x in leaves]
        return pytrees.unflatten(spec, leaves) if views else state

    def _check_unsaid_noise(self, state: Tree) -> None:
        """`state` has a noise that no stage declares. A stage that wraps none answers for it."""

    def _run(self, updates: Tree, state: Tree, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        """`update` on checked trees: in the parameters' order and at least float32."""
        extra = self._taken(ctx.extra)
        reason = "" if _leafwise.tracer() is None else f"{self!r} is not declared `pure`"
        return own_counts.callback(reason, self._call_update, updates, state, params, extra)

    def _call_update(
        self, updates: Tree, state: Tree, params: Tree, extra: dict[str, Any]
    ) -> tuple[Tree, Tree]:
        return self._checked_result(updates, self._functions[1](updates, state, params, **extra))

    def _taken(self, extra: dict[str, Any]) -> dict[str, Any]:
        own = self._own_extras()
        return {name: value for name, value in extra.items() if name in own or ANY_EXTRA in own}

    def _needed(self, extra: dict[str, Any]) -> dict[str, Any]:
        """The extras that it or a stage within it takes."""
        names = self._extras() if extra else ()
        return extra if ANY_EXTRA in names else {k: x for k, x in extra.items() if k in names}

    def _checked_result(self, updates: Tree, result: Any) -> tuple[Tree, Tree]:
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"{self!r} must return the pair (updates, state) from its update.")
        given, spec = pytrees.flatten(updates)
        leaves = pytrees.line_up(spec, result[0], "the updates that a stage returned", "its input")
        _validate.check_dense(leaves, spec, "updates")
        for index, (new, old) in enumerate(zip(leaves, given)):
            if new is not None and old is not None and new.shape != old.shape:
                raise ValueError(
                    f"From {self!r}, {pytrees.leaf_name('updates', spec, index)} has shape "
                    f"{tuple(new.shape)}. Return the shape that came in, {tuple(old.shape)}."
                )
        return pytrees.unflatten(spec, _leafwise.promoted(leaves)), result[1]

    def _children(self) -> tuple["GradientTransformation", ...]:
        return ()

    def _own_extras(self) -> tuple[str, ...]:
        return self._keywords

    def _with_children(self, change: Callable[[Any], Any]) -> "GradientTransformation":
        if not (children := tuple([change(child) for child in self._children()])):
            return self
        fields = {"inner": children[0]} if hasattr(self, "inner") else {"stages": children}
        return changed(self, **fields)

    def _stated(self) -> list[Properties]:
        """What this stage and each that it wraps say of themselves. It is quick to find."""
        return [self.properties]

    @property
    def _known(self) -> Properties:
        """Its properties, with what its class and its extras show."""
        stated, shown = self.properties, self._shown()
        if stated.reads is None:
            shown["reads"] = read_through([x for x in self._extras() if x != ANY_EXTRA])
        # `replace` checks every field again, which is slow, but Dynamo can follow it.
        return (dataclasses.replace if compat.is_compiling() else changed)(stated, **shown)

    def _shown(self) -> dict[str, Any]:
        return {"skips_none": False, "calls_user_code": True}

    def _walk(self) -> list["GradientTransformation"]:
        """This stage, and all that it wraps."""
        return [self, *[stage for child in self._children() for stage in child._walk()]]

    def _windows(self) -> list[Any]:
        """The outermost stages that read a guard's flags themselves."""
        return [window for child in self._children() for window in child._windows()]

    def _extras(self) -> tuple[str, ...]:
        below = [name for child in self._children() for name in child._extras()]
        return (*self._own_extras(), *below)

    def _check_extras(self, extra: dict[str, Any]) -> None:
        taken = self._extras()
        unknown = [name for name in extra if name not in taken]
        if unknown and ANY_EXTRA not in taken:
            known = f"It takes {pytrees.some(sorted(set(taken)))}" if taken else "It takes none"
            raise TypeError(
                f"No stage of {self!r} takes the extra {pytrees.some(unknown)}. {known}. "
                "Remove the argument, or add the stage that uses it."
            )


def _update(
    tx: GradientTransformation, params: Tree, grads: Tree, state: Tree, extra: dict[str, Any]
) -> tuple[Tree, Tree]:
    if extra:
        tx._check_extras(extra)
    # A lookahead's pair, of which one half has gradients. Dynamo cannot ask a dict.
    if not isinstance(params, dict) and hasattr(params, "_as_gradients"):
        grads = params._as_gradients(grads)
    leaves, spec = _validate.gradients(grads, params, "grads")
    sums.check(tx, params, leaves, spec, state)
    per_element.check(tx, grads if params is None else params)
    return _run(tx, params, pytrees.unflatten(spec, _leafwise.promoted(leaves)), state, extra)


def _run(
    tx: GradientTransformation, params: Tree, updates: Tree, state: Tree, extra: dict[str, Any]
) -> tuple[Tree, Tree]:
    return Context(extra).call(tx, updates, state, params)


UPDATE, RUN = dispatch.Function(_update, 1), dispatch.Function(_run, 1)


def _is_plain(x: Any) -> bool:
    return type(x) is Tensor and x.layout == torch.strided and not x.requires_grad


class GradientTransformationExtraArgs(GradientTransformation):
    """optax's name for a `GradientTransformation` that takes extras, as any here may."""


def keywords_of(update: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(update).parameters.values()
    kinds = [p.kind for p in parameters]
    positional = [k for k in kinds if k <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    if len(positional) < 3 and inspect.Parameter.VAR_POSITIONAL not in kinds:
        raise TypeError("`update` must take (updates, state, params). Add `params=None` to it.")
    return tuple(
        [
            p.name if p.kind == p.KEYWORD_ONLY else ANY_EXTRA
            for p in parameters
            if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
        ]
    )


class BaseStage(Recipe, GradientTransformation):
    """The base of `Rule`, `Stage` and `Wrapper`: plain data that checks the state it gets."""

    properties = RESHAPES
    State: ClassVar[Any] = EmptyState
    needs_params: ClassVar[bool] = False
    _takes: ClassVar[tuple[str, ...]] = ()  # the names of its extras

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        registry.name_for_export(cls.State)

    def __init__(self) -> None:
        pass

    def _init(self, params: Tree) -> Tree:
        return EmptyState()

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        raise NotImplementedError

    def _run(self, updates: Tree, state: Tree, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        if not isinstance(state, self.State):
            state = self._in_place_of(state, updates if params is None else params)
        if self.needs_params and params is None:
            raise ValueError(f"{self!r} needs `params`. Call update(grads, state, params).")
        if type(self).__module__.startswith("funcopt.") or self._children():
            return self._update(updates, state, params, ctx)
        return equal_draws.run(self._update, updates, state, params, ctx)

    def _in_place_of(self, state: Any, params: Tree) -> Tree:
        """Code written for optax passes no state to a stage that has none there."""
        if state is None or (isinstance(state, tuple) and not state):
            fresh = self._init(params)
            if only_records(fresh):
                return fresh
        raise _validate.other_state(state, self.State, self)

    def _own_extras(self) -> tuple[str, ...]:
        return self._takes

    def _shown(self) -> dict[str, Any]:
        return {}


def restated(stage: GradientTransformation) -> Properties:
    """The properties of a stage that runs this one, on the same state."""
    return dataclasses.replace(combined([stage._known]), stepped=stage.properties.stepped)


def check_stage(name: str, value: Any) -> GradientTransformation:
    """`value` as a stage. Any object with `init` and `update` on tensors will do."""
    if isinstance(value, GradientTransformation):
        if not value._children():
            check_properties(f"{type(value).__name__}.properties", value.properties)
        return value
    if type(value).__module__.startswith("optax"):
        remedy = "Wrap an optax transformation in funcopt.interop.from_optax."
    elif hasattr(value, "init") and hasattr(value, "update") and not isinstance(value, type):
        stated = getattr(value, "properties", None)
        return GradientTransformation(
            value.init, value.update, properties=stated if isinstance(stated, Properties) else None
        )
    elif callable(value):
        remedy = f"Call it first, as in {getattr(value, '__name__', 'adam')}(...)."
    else:
        remedy = "Pass a stage, such as funcopt.adam(1e-3); unpack a list of them with *."
    raise TypeError(f"`{name}` is {show(value)}, not a GradientTransformation. {remedy}")

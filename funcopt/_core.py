"""The protocol: a transformation is a pure `init` and a pure `update`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, ParamSpec, TypeVar, dataclass_transform

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _numerics, _select, _stalls, _trees, _validate
from funcopt._descriptions import only_records
from funcopt._properties import RESHAPES, UNSTATED, Properties, check_properties, combined
from funcopt._trees import Tree

P = ParamSpec("P")
T = TypeVar("T")

ANY_EXTRA = "**"


class EmptyState(NamedTuple):
    """The state of a stage that keeps nothing."""


class Context(NamedTuple):
    """What flows down a chain beside the updates.

    A guard sets the flags, which are 0-d boolean tensors. If `keep` is false this call's gradients
    are dropped. If `keep_window` is false, an accumulation window that closes takes no step.
    """

    extra: dict[str, Any]
    keep: Tensor | None = None
    keep_window: Tensor | None = None

    def run(
        self, stage: "GradientTransformation", updates: Tree, state: Tree, params: Tree
    ) -> tuple[Tree, Tree]:
        """Run a stage, and undo it if the flags say so. A window reads the flags itself."""
        keep = both(self.keep, self.keep_window)
        if keep is None or stage._windows():
            return stage._run(updates, state, params, self)
        updates, new_state = stage._run(updates, state, params, self.unguarded())
        return _select.mask_updates(keep, updates), _select.rewind(keep, new_state, state)

    def unguarded(self) -> "Context":
        return Context(self.extra)


def both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The conjunction of two flags, where None stands for true."""
    return b if a is None else a if b is None else a & b


class GradientTransformation:
    """A stage of an optimizer: a pure `init` and a pure `update`.

    Every built-in stage is one. Call it to make your own from two functions. `fuse` runs such a
    stage as written and still fuses its neighbours; wrap it in `pure` to be fused as well.

    Args:
        init: `init(params) -> state`, a tree of tensors.
        update: `update(updates, state, params) -> (updates, state)`. A leaf with no gradient is
            None. Its keyword-only parameters are the extras that it takes; with `**kwargs` it
            takes all of them.
        properties: What the stage is, such as that it may come before a privacy noise.

    >>> def update(updates, state, params, *, gain):
    ...     return fo.tree.map(lambda u: gain * u, updates), state
    >>> tx = fo.GradientTransformation(lambda params: fo.EmptyState(), update)
    >>> tx.update([torch.ones(2)], tx.init([torch.zeros(2)]), gain=3.0)[0]
    [tensor([3., 3.])]
    """

    properties: Properties = UNSTATED
    _minds_none: ClassVar[bool] = True  # may do more with a None gradient than leave the leaf out

    def __init__(
        self,
        init: Callable[..., Tree],
        update: Callable[..., tuple[Tree, Tree]],
        *,
        properties: Properties | None = None,
    ) -> None:
        self._functions = _checks.function("init", init), _checks.function("update", update)
        self._keywords = keywords_of(update)
        if getattr(update, "__func__", None) is GradientTransformation.update:  # as in `*tx`
            wrapped = update.__self__  # type: ignore[attr-defined]
            self._keywords, self.properties = wrapped._extras(), combined([wrapped.properties])
        if properties is not None:
            self.properties = check_properties("properties", properties)

    def init(self, params: Tree) -> Tree:
        """The whole state for these parameters, before the first step."""
        _validate.parameters(params)
        return _stalls.checked_init(self._init, params)

    def update(
        self, updates: Tree, state: Tree, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Tree]:
        """Turn gradients into updates for `apply_updates`. Returns `(updates, state)`."""
        if extra:
            self._check_extras(extra)
        # A lookahead's pair, of which one half has gradients. Dynamo cannot ask an OrderedDict.
        if not isinstance(params, dict) and hasattr(params, "_as_gradients"):
            updates = params._as_gradients(updates)
        leaves, spec = _validate.gradients(updates, params, "grads")
        updates = _trees.unflatten(spec, _leafwise.promoted(leaves))
        return self._run(updates, state, params, Context(extra))

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))

    def __repr__(self) -> str:
        init, update = (getattr(f, "__qualname__", None) or repr(f) for f in self._functions)
        return f"{type(self).__name__}({init}, {update})"

    def _init(self, params: Tree) -> Tree:
        # Views, since donation points a state's tensors elsewhere, and `init` may have kept them.
        state = self._functions[0](params)
        leaves, spec = _trees.flatten(state, "state")
        views = {x: x.view_as(x) for x in leaves if _is_plain(x)}
        leaves = [views[x] if _is_plain(x) else x for x in leaves]
        return _trees.unflatten(spec, leaves) if views else state

    def _run(self, updates: Tree, state: Tree, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        """`update` on checked trees: in the parameters' order and at least float32."""
        extra = self._taken(ctx.extra)
        reason = "" if _leafwise.tracer() is None else f"{self!r} is not declared `pure`"
        return _leafwise.as_written(reason, self._call_update, updates, state, params, extra)

    def _call_update(
        self, updates: Tree, state: Tree, params: Tree, extra: dict[str, Any]
    ) -> tuple[Tree, Tree]:
        return self._checked_result(updates, self._functions[1](updates, state, params, **extra))

    def _taken(self, extra: dict[str, Any]) -> dict[str, Any]:
        own = self._own_extras()
        return {name: value for name, value in extra.items() if name in own or ANY_EXTRA in own}

    def _checked_result(self, updates: Tree, result: Any) -> tuple[Tree, Tree]:
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"{self!r} must return the pair (updates, state) from its update.")
        given, spec = _trees.flatten(updates)
        leaves = _trees.line_up(spec, result[0], "the updates that a stage returned", "its input")
        _validate.check_dense(leaves, spec, "updates")
        for index, (new, old) in enumerate(zip(leaves, given)):
            if new is not None and old is not None and new.shape != old.shape:
                raise ValueError(
                    f"From {self!r}, {_trees.leaf_name('updates', spec, index)} has shape "
                    f"{tuple(new.shape)}. Return the shape that came in, {tuple(old.shape)}."
                )
        return _trees.unflatten(spec, _leafwise.promoted(leaves)), result[1]

    def _children(self) -> tuple["GradientTransformation", ...]:
        return ()

    def _own_extras(self) -> tuple[str, ...]:
        return self._keywords

    @property
    def _calls_user_code(self) -> bool:
        return True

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
            known = f"It takes {_trees.some(sorted(set(taken)))}" if taken else "It takes none"
            raise TypeError(
                f"No stage of {self!r} takes the extra {_trees.some(unknown)}. {known}. "
                "Remove the argument, or add the stage that uses it."
            )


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


class Recipe:
    """Plain data that prints and pickles as the call that made it."""

    _call: Any = None

    def __repr__(self) -> str:
        if self._call is not None:
            name, args, kwargs = self._call[0].__name__, self._call[1], self._call[2]
        else:
            fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
            name, args = type(self).__name__, ()
            kwargs = {f.name: getattr(self, f.name) for f in fields if f.repr}
        return show_call(name, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._call is None:
            return super().__reduce_ex__(protocol)
        make, args, kwargs = self._call
        return functools.partial(make, *args, **kwargs), ()


def show_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    shown = [_show(a) for a in args] + [f"{k}={_show(v)}" for k, v in kwargs.items()]
    return f"{name}({', '.join(shown)})"


def _show(value: Any) -> str:
    return value.__name__ if inspect.isfunction(value) else repr(value)


class BaseStage(Recipe, GradientTransformation):
    """The base of built-in stages, which reach their leaves only through `_leafwise`.

    Subclasses are `@frozen`, set `State`, and write `_init` and `_update`.
    """

    properties = RESHAPES
    State: ClassVar[Any] = EmptyState
    needs_params: ClassVar[bool] = False
    _takes: ClassVar[tuple[str, ...]] = ()  # the names of its extras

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
        return self._update(updates, state, params, ctx)

    def _in_place_of(self, state: Any, params: Tree) -> Tree:
        """Code written for optax passes no state to a stage that has none there."""
        if state is None or (isinstance(state, tuple) and not state):
            fresh = self._init(params)
            if only_records(fresh):
                return fresh
        raise _validate.other_state(state, self.State, self)

    def _own_extras(self) -> tuple[str, ...]:
        return self._takes

    @property
    def _calls_user_code(self) -> bool:
        """Whether a function of the user's, which may hold anything in its closure, runs here."""
        return False


@dataclass_transform(frozen_default=True, eq_default=False)
def frozen(cls: type[T]) -> type[T]:
    # Making dataclasses is half of the time to import funcopt. One with no new field needs none.
    if dataclasses.is_dataclass(cls) and not inspect.get_annotations(cls):
        return cls
    cls.__doc__ = cls.__doc__ or cls.__name__  # or one is made from its signature
    return dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)


_OTHER_SPELLINGS = {
    "lr": ("learning_rate",),
    "betas": ("b1", "b2"),
    "beta1": ("b1",),
    "beta2": ("b2",),
    "epsilon": ("eps",),
    "wd": ("weight_decay",),
}


def factory(fn: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function that returns a new `Recipe`, so that it remembers the call."""
    code = fn.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    @functools.wraps(fn)
    def make(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in kwargs:
            if name not in names:
                meant = [f"{n}=" for n in _OTHER_SPELLINGS.get(name, ()) if n in names]
                remedy = f"Write {' and '.join(meant)}" if meant else f"It has {', '.join(names)}"
                raise TypeError(f"{fn.__name__}() has no argument `{name}`. {remedy}.")
        made = fn(*args, **kwargs)
        object.__setattr__(made, "_call", (make, args, kwargs))
        return made

    return make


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
    raise TypeError(f"`{name}` is {_show(value)}, not a GradientTransformation. {remedy}")


def slot_tree(fn: Callable[[Tensor], Any], params: Tree) -> Tree:
    """A per-leaf field of a state. Leaves that cannot be trained get a `MaskedNode`."""
    leaves, spec = _trees.flatten(params)
    return _trees.unflatten(
        spec, [fn(p) if _numerics.is_inexact(p) else _trees.MaskedNode() for p in leaves]
    )

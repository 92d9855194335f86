"""Stages and schedules as plain data, which prints and pickles as the call that made it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, dataclass_transform

from funcopt._base.checks import Check
from funcopt._base.compat import registry
from funcopt._base.exports import list_exports

P = ParamSpec("P")
T = TypeVar("T")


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
    shown = [show(a) for a in args] + [f"{k}={show(v)}" for k, v in kwargs.items()]
    return f"{name}({', '.join(shown)})"


def show(value: Any) -> str:
    if getattr(value, "is_cpu", None) is False:  # its value would have to be waited for
        return f"<a tensor on {value.device}>"
    return value.__name__ if inspect.isfunction(value) else repr(value)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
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


def _or_none(check: Check, name: str, value: Any) -> Any:
    return None if value is None else check(name, value)


def _take_checks(hints: dict[str, Any]) -> dict[str, Check]:
    """Take the checks out of `Annotated` types, so that `help` and `inspect` see plain ones."""
    found = {}
    for name, hint in hints.items():
        options: Any = getattr(hint, "__args__", ())
        if hasattr(hint, "__metadata__"):
            hints[name], found[name] = options[0], hint.__metadata__[0]
        elif options[1:] == (type(None),) and hasattr(options[0], "__metadata__"):
            hints[name] = options[0].__args__[0] | None
            found[name] = functools.partial(_or_none, options[0].__metadata__[0])
    return found


def factory(fn: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function that returns a new `Recipe`, so that it remembers the call.

    An argument that is given, and has a type such as `checks.Decay`, arrives checked.
    """
    code = fn.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    checks = _take_checks(fn.__annotations__)
    positional = code.co_varnames[: code.co_argcount]

    def checked(name: str, value: Any) -> Any:
        return checks[name](name, value) if name in checks else value

    @functools.wraps(fn)
    def make(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in kwargs:
            if name not in names:
                meant = [f"{n}=" for n in _OTHER_SPELLINGS.get(name, ()) if n in names]
                remedy = f"Write {' and '.join(meant)}" if meant else f"It has {', '.join(names)}"
                raise TypeError(f"{fn.__name__}() has no argument `{name}`. {remedy}.")
        first = [checked(name, x) for name, x in zip(positional, args)]
        named = {name: checked(name, x) for name, x in kwargs.items()}
        made = fn(*first, *args[len(first) :], **named)  # type: ignore[arg-type]
        object.__setattr__(made, "_call", (make, args, kwargs))
        return made

    return make


def changed(stage: Any, **fields: Any) -> Any:
    """A copy that still prints as the user's call. `copy.copy` would repeat that call."""
    new = object.__new__(type(stage))
    vars(new).update(vars(stage), **fields)
    return new


def publish(namespace: dict[str, Any], *lazy: str) -> None:
    """List a package's exports, and give them its path, so that pickles outlive a file's move."""
    list_exports(namespace, *lazy)
    for name in namespace["__all__"]:
        value = namespace.get(name)
        registry.name_for_export(value)
        if getattr(value, "__qualname__", None) == name and "._" in value.__module__:
            value.__module__ = namespace["__name__"]

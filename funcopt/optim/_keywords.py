"""A constructor's answer to a keyword that it lacks."""

import difflib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from funcopt.optim._checks import meant


def explained(init: Callable[..., None]) -> Callable[..., None]:
    """`init`, with its signature, which frameworks read, and with a remedy in Python's error."""
    if inspect.getfullargspec(init).varkw:
        return init
    options = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(self: Any, /, *args: Any, **kwargs: Any) -> None:
        for key in [key for key in kwargs if key not in options]:
            raise TypeError(
                f"{init.__qualname__}() got an unexpected keyword argument {key!r}. "
                f"{_remedy(key, options)}."
            )
        init(self, *args, **kwargs)

    return checked


def _remedy(key: str, options: list[str]) -> str:
    if key == "use_muon":
        return "Put it into each group, and pass those to MuonAdamW"
    module = importlib.import_module("funcopt.optim")
    classes = {name: getattr(module, name) for name in module.__all__}
    having = [
        name
        for name, x in classes.items()
        if isinstance(x, type) and key in inspect.signature(x).parameters
    ]
    if having:
        return f"Drop it, or use a class that has it: {', '.join(having)}"
    guess = meant(key, options) or next(
        iter(difflib.get_close_matches(key, options, 1, 0.75)), None
    )
    return f"Write {guess!r}" if guess else f"The options are {', '.join(options[1:])}"

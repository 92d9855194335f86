"""Whose code something is: the user's, which is read, or a library's, which is pure or unknown."""

import functools
import sys
import sysconfig
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

PURE = {"builtins", "torch", "funcopt", "optree", "numpy", "math", "cmath", "operator", "re"}
PURE |= {"functools", "itertools", "collections", "fnmatch", "string", "statistics", "fractions"}
PURE |= {"numbers", "dataclasses", "typing", "types", "enum", "abc", "copy", "contextlib"}
_IMPURE = print, open, input, eval, exec, globals, __import__, np.random.default_rng


def package(x: Any) -> str:
    """The top package in which a function, class or module, or else its class, was written."""
    name = x.__module__ if isinstance(x, type | BuiltinFunctionType) else None
    if isinstance(x, FunctionType | ModuleType):
        name = (x.__globals__ if isinstance(x, FunctionType) else vars(x)).get("__name__", "?")
    top = str(name or type(x).__module__).partition(".")[0]
    return top[1:] if top[1:] in PURE else top  # `operator` is written in `_operator`


def is_pure(x: Any) -> bool:
    return package(x) in PURE and not any(x is fn for fn in _IMPURE)


@functools.cache
def is_installed(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    if name in sys.stdlib_module_names:
        return not file or file.startswith(sysconfig.get_path("stdlib"))
    return name == "funcopt" or (name != "__main__" and "-packages" in file)

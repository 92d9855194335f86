"""The public names and signatures, one a line. Run this module to write them to the pinned file."""

import importlib
import inspect
import typing
from pathlib import Path

import torch

PINNED = Path(__file__).with_name("public_api.txt")


def signature(fn):
    plain = inspect.signature(fn)
    parameters = [
        p.replace(annotation=p.empty, default=... if inspect.isfunction(p.default) else p.default)
        for p in plain.parameters.values()
    ]
    return str(plain.replace(parameters=parameters, return_annotation=plain.empty))


def describe(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            if getattr(value, member) is not getattr(torch.optim, member, None):
                yield from describe(f"{name}.{member}", getattr(value, member))
    elif value is typing.Any or typing.get_origin(value):  # a type alias
        yield name
    elif inspect.isclass(value) and hasattr(value, "_fields"):
        yield f"{name}[{', '.join(value._fields)}]"
    elif inspect.isclass(value):
        yield f"{name}{signature(value)}"
        # Inherited ones too: torch copies `step` to the class of each optimizer that is made.
        bases = [base for base in value.__mro__[::-1] if base.__module__.startswith("funcopt")]
        for member, method in sorted({k: x for b in bases for k, x in vars(b).items()}.items()):
            if member == "__call__" or not member.startswith("_"):
                shown = signature(method) if inspect.isfunction(method) else ""
                yield f"{name}.{member}{shown}"
    else:
        yield f"{name}{signature(value) if callable(value) else ''}"


def current():
    return list(describe("funcopt", importlib.import_module("funcopt")))


if __name__ == "__main__":
    PINNED.write_text("\n".join(current()) + "\n", encoding="utf-8")

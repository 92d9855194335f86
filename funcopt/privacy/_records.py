"""Take apart and rebuild the objects that batches come in, such as dataclasses."""

import enum
import types
from typing import Any

_NOT_RECORDS = (type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


def attributes(node: Any) -> dict[str, Any]:
    """What an instance holds, in its `__dict__` and its slots."""
    if isinstance(node, _NOT_RECORDS):
        return {}
    found = dict(getattr(node, "__dict__", {}))
    for kind in type(node).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(node, name):
                    found[name] = getattr(node, name)
    return found


def with_attributes(like: Any, values: dict[str, Any]) -> Any:
    """An instance of the class of `like` that holds only `values`.

    Its `__init__` does not run: it may take other arguments, or change them a second time.
    """
    made_by: Any = next(k for k in type(like).__mro__ if _is_built_in(vars(k).get("__new__")))
    node = made_by.__new__(type(like))
    for name, value in values.items():
        object.__setattr__(node, name, value)
    return node


def _is_built_in(function: Any) -> bool:
    return isinstance(function, types.BuiltinFunctionType)

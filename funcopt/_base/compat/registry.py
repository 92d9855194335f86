"""torch's registry of pytree nodes."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree

from funcopt._base import compat

TYPES = _pytree.SUPPORTED_NODES  # in the order of their registration


@compat.constant_result
def _fields(cls: type) -> tuple[str, ...]:
    """Those given to `register_dataclass`, whose own function skips any that holds None."""
    flatten: Any = TYPES[cls].flatten_fn
    if not getattr(flatten, "__qualname__", "").startswith("register_dataclass."):
        return ()
    cell = dict(zip(flatten.__code__.co_freevars, flatten.__closure__)).get("field_names")
    return tuple(cell.cell_contents) if cell else ()


def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...], Any]:
    """The children, their keys, and what `unflatten` needs beside them."""
    if names := _fields(type(node)):
        return [getattr(node, name) for name in names], names, None
    functions = TYPES[type(node)]
    values, context = functions.flatten_fn(node)
    values = list(values)
    if functions.flatten_with_keys_fn is None:
        return values, tuple(range(len(values))), context
    return values, tuple([_key(x) for x, _ in functions.flatten_with_keys_fn(node)[0]]), context


def _key(entry: Any) -> Any:
    if isinstance(entry, _pytree.MappingKey):
        return entry.key
    if isinstance(entry, _pytree.GetAttrKey):
        return entry.name
    return entry.idx if isinstance(entry, _pytree.SequenceKey) else str(entry)


def unflatten(cls: type, context: Any, values: list[Any]) -> Any:
    if names := _fields(cls):
        return cls(**dict(zip(names, values)))
    # A TensorDict may write to its context.
    return TYPES[cls].unflatten_fn(values, dict(context) if type(context) is dict else context)


def register_mapping(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    def with_keys(node: Any) -> Any:
        return [(_pytree.MappingKey(key), x) for key, x in node.items()], flatten(node)[1]

    _pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=with_keys)


def name_for_export(cls: Any, suffix: str = "") -> None:
    """Let `torch.export.save` write a class of named tuple, unless it has a name already.

    torch takes every named tuple for a node, so only the name is entered. The class's owner can
    still register it. Ours go by the package's name, so that their files may move.
    """
    if not _pytree.is_namedtuple_class(cls) or cls in _pytree.SUPPORTED_SERIALIZED_TYPES:
        return
    module = "funcopt" if cls.__module__.startswith("funcopt.") else cls.__module__
    name = f"{module}.{cls.__qualname__}{suffix}"
    _pytree.SUPPORTED_SERIALIZED_TYPES[cls] = _pytree._SerializeNodeDef(cls, name, None, None)
    _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name] = cls

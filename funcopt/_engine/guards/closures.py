"""The variables of a closure that nothing can rebind, such as the arguments of its factory."""

import dis
import functools
import inspect
from types import CodeType
from typing import Any

from funcopt._engine.guards import places


def settled(fn: Any) -> frozenset[str]:
    """None are known if the function round it cannot be found by name."""
    first, *rest = fn.__code__.co_qualname.partition(".<locals>")[0].split(".")
    found = fn.__globals__.get(first)
    for name in rest:
        found = inspect.getattr_static(found, name, None)
    outer = places.function(found)
    return frozenset() if outer is None else _settled(inspect.unwrap(outer).__code__, fn.__code__)


@functools.lru_cache(maxsize=1024)
def _settled(outer: CodeType, inner: CodeType) -> frozenset[str]:
    """Those that only `outer` assigns, before it makes `inner` and in no loop round that."""
    ops = list(dis.get_instructions(outer))
    made = next((op for op in ops if inner in _nested(op.argval)), None)
    if made is None:
        return frozenset()
    loops = [op.argval for op in ops if "JUMP_BACKWARD" in op.opname and op.offset > made.offset]
    later = [op for op in ops if op.offset >= min([made.offset, *loops])]
    own = set(outer.co_cellvars).intersection(inner.co_freevars) - _assigned(later)
    for code in _nested(outer)[1:]:  # by `nonlocal`, or as a variable that hides this one
        own -= _assigned(dis.get_instructions(code)).union(code.co_cellvars)
    return frozenset(own) | (frozenset() if made.argval == inner else _settled(made.argval, inner))


def _nested(code: Any) -> list[CodeType]:
    is_code = isinstance(code, CodeType)
    return [code, *[x for part in code.co_consts for x in _nested(part)]] if is_code else []


def _assigned(ops: Any) -> set[str]:
    return {op.argval for op in ops if op.opname in ("STORE_DEREF", "DELETE_DEREF")}

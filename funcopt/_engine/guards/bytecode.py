"""The names that a function's code reads, found without running it.

An *expression* here is the instructions that begin at one place in the source, as do those of
`self.calls[key].append`. Where Python keeps no such places, everything counts as a read.
"""

import dataclasses
import dis
import functools
import itertools
from collections import defaultdict
from dis import Instruction
from types import CodeType
from typing import Any

COLLECTING = ("append", "appendleft", "extend", "add", "update")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_DEREF", "STORE_GLOBAL")
_PADDING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOT_TAKEN", "NOP")
_LOGGING = ("print", "debug", "info", "warning", "warn")
_RETURN = ("LOAD_CONST", "RETURN_VALUE", "RETURN_CONST")


@dataclasses.dataclass
class Names:
    """What a function reads, with the functions that it defines.

    Attributes:
        variables: Its globals, and those of its closure.
        attributes: Of any object. Those in `optional` may be absent, as with `hasattr`.
        values: The attributes that it does more with than call them.
        keys: For `config["lr"]` or `config.lr`, the pair of "config" and "lr".
        whole: The names whose values it uses in any other way than that.
        effects: The names to which it only writes or logs.
        searched: The globals of which it reads an attribute whose name it works out.
        reads_any: Whether it reads attributes that it does not name, as with `vars`.
        catches: Whether it has an `except` or a `finally`.
    """

    variables: dict[str, None] = dataclasses.field(default_factory=dict)
    attributes: dict[str, None] = dataclasses.field(default_factory=dict)
    optional: set[str] = dataclasses.field(default_factory=set)
    values: set[str] = dataclasses.field(default_factory=set)
    imports: list[str] = dataclasses.field(default_factory=list)
    keys: dict[tuple[str, str], None] = dataclasses.field(default_factory=dict)
    whole: set[str] = dataclasses.field(default_factory=set)
    effects: list[str] = dataclasses.field(default_factory=list)
    searched: set[str] = dataclasses.field(default_factory=set)
    reads_any: bool = False
    catches: bool = False

    def keys_of(self, name: str) -> list[str]:
        return [key for holder, key in self.keys if holder == name]


@functools.lru_cache(maxsize=4096)
def names_of(code: CodeType) -> Names:
    names = Names()
    _collect(code, names, {"__class__"})
    return names


def _collect(code: CodeType, names: Names, local: set[str]) -> None:
    """`local` has the variables of the enclosing functions, which belong to one call."""
    ops = [x for x in dis.get_instructions(code) if x.opname not in _PADDING]
    local = local | {*code.co_cellvars}
    unread = _unread(ops, local)
    for index, op in enumerate(ops):
        name, after = op.argval, ops[index + 1 :]
        is_variable = op.opname in (*_VARIABLES, *_STORES[2:]) and name not in local
        names.catches |= op.opname == "PUSH_EXC_INFO" and after[0].opname != "WITH_EXCEPT_START"
        if index in unread:
            names.effects += [name] * (is_variable or op.opname in (*_ATTRIBUTES, "STORE_ATTR"))
        elif isinstance(name, CodeType):
            _collect(name, names, local)
        elif op.opname == "IMPORT_NAME":
            names.imports += [name, name.partition(".")[0]]
        elif op.opname in _VARIABLES + _ATTRIBUTES or "LOAD_FAST" in op.opname:
            if is_variable:
                names.variables[name] = None
            elif op.opname in _ATTRIBUTES:
                names.attributes[name] = None
                if op.opname != "LOAD_METHOD" and "NULL|self" not in op.argrepr:
                    names.values.add(name)
            _note_use(name, after, names)


def _note_use(name: Any, after: list[Instruction], names: Names) -> None:
    """See from the next instructions whether only one key or attribute is wanted of a value."""
    if isinstance(name, tuple):  # two variables in one instruction
        names.whole.add(name[0])
        name = name[1]
    if name in ("getattr", "hasattr"):
        rest = list(itertools.dropwhile(lambda x: x.opname == "LOAD_ATTR", after[1:]))
        if asked := _text_argument(rest, 2):
            names.attributes[asked] = None
            names.optional.add(asked)
            names.values.add(asked)
            names.whole.add(asked)
        elif after[0].opname == "LOAD_GLOBAL":
            names.searched.add(after[0].argval)
        else:
            names.reads_any = True
    names.reads_any |= name in ("vars", "asdict", "astuple", "attrgetter", "__dict__")
    if _is_text(after[0]) and (after[1].opname == "BINARY_SUBSCR" or after[1].argrepr == "[]"):
        names.keys[name, after[0].argval] = None
        _note_use(after[0].argval, after[2:], names)
    elif after[0].argval == "get" and (key := _text_argument(after[1:], 1)):
        names.keys[name, key] = None
        names.whole.add(key)
    elif after[0].opname in _ATTRIBUTES:
        names.keys[name, after[0].argval] = None
    elif (after[0].opname, after[0].argval) != ("STORE_FAST", name):  # `config = self.config`
        names.whole.add(name)


def _is_text(op: Instruction) -> bool:
    return op.opname == "LOAD_CONST" and isinstance(op.argval, str)


def _text_argument(ops: list[Instruction], count: int) -> str | None:
    """The string that is a call's argument number `count`, if at most a simple default follows."""
    for n, call in enumerate(ops[1:3]):
        if call.opname == "CALL" and call.arg == count + n and _is_text(ops[0]):
            return str(ops[0].argval)
    return None


def _unread(ops: list[Any], local: set[str]) -> set[int]:
    """The instructions whose values cannot reach a formula: those of tallies and of logging."""
    expressions = defaultdict(list)
    for index, op in enumerate(ops):
        at = op.positions
        expressions[index if at.col_offset is None else (at.lineno, at.col_offset)].append(index)
    ending_at = {own[-1]: own for own in expressions.values()}

    def spelt(expression: list[int]) -> list[str]:
        return [ops[k].argval for k in expression if isinstance(ops[k].argval, str)]

    unread: set[int] = set()
    for own in expressions.values():
        first, last, names = ops[own[0]], ops[own[-1]], spelt(own)
        calls = [k for k in own if ops[k].opname.startswith("CALL")]
        other_calls = len(calls) - len({"type", "setdefault"}.intersection(names))
        is_local = last.opname == "STORE_DEREF" and last.argval in local
        if last.opname in _STORES and not is_local and not other_calls:
            unread.update(own)  # `self.calls += 1`
            is_only_stored = ops[own[0] - 1].opname == "BINARY_OP" and first.opname != "COPY"
            if is_only_stored and spelt(ending_at.get(own[0] - 1, [])) in (names, [*names, "get"]):
                unread.update(ending_at.get(own[0] - 1, []))  # `self.calls = self.calls + 1`
        elif names and calls:
            is_dropped = ops[calls[-1] + 1].opname == "POP_TOP"
            adds = names[-1] == "append" or (is_dropped and names[-1] in COLLECTING)
            inside = range(own[0], calls[-1] + 2)
            if is_dropped and names[-1] in _LOGGING:  # `print(step)`
                unread.update(inside)
            elif is_dropped and names == ["next"]:  # of a counter
                unread.update(inside[:-2])
            elif is_dropped and names[-1] in ("setattr", "__setattr__"):  # `self.calls + 1`
                stored = [ops[k].argval for k in inside if _is_text(ops[k])][:1]
                unread.update(k for k in inside if ops[k].argval in stored)
            elif adds and other_calls == 1:  # `calls` in `calls.append(x)`
                unread.update(k for k in own if k < calls[-1] and ops[k].argval != names[-1])
    return _with_conditions(ops, unread)


def _with_conditions(ops: list[Any], unread: set[int]) -> set[int]:
    """Add those that decide nothing else, as in `if step % 100 == 0: print(step)`."""
    end = len(ops)  # of the code, less its copies of the last `return None`
    while end and ops[end - 1].opname in _RETURN and ops[end - 1].argval is None:
        end -= 1
    for index, op in reversed(list(enumerate(ops))):
        if op.opname.startswith("POP_JUMP"):
            body = {k for k in range(index + 1, end) if ops[k].offset < op.argval}
            if body and body <= unread:
                line = op.positions.lineno
                unread.update(k for k in range(index + 1) if ops[k].positions.lineno == line)
    return unread

"""What a function's code does with the names that it loads, found without running it.

The stack is followed only far enough to tell `self.config["lr"]` from all of `self`. Whatever is
not understood counts as a read of the whole value.
"""

import dataclasses
import dis
import functools
from collections import Counter
from types import CodeType
from typing import Any

ALL = "*"  # the step of `vars(x)`, or of `getattr` with a name that is worked out

_IDLE = ("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "MAKE_CELL", "COPY_FREE", "JUMP_")
_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE")


class Optional(str):
    """The name of an attribute that may be absent, as in `getattr(x, "name", None)`."""


@dataclasses.dataclass(eq=False)
class Use:
    """A name and the steps taken from it, such as `self.config["lr"]`.

    Attributes:
        scope: "global", "free", "import", "local", "constant", or "unknown" for any other value.
        steps: A string for an attribute, and `(key,)` for an item.
        kind: What is done with the value: "read" for anything, "call", "statement" for a call whose
            result is dropped, "store", "tally" for a store such as `+=`, or "test" for `is None`.
        passed: The callee that gets it as it is, and the argument's position or name.
        within: The statements that it only feeds.
    """

    scope: str
    name: Any = None
    steps: tuple[Any, ...] = ()
    kind: str = "read"
    passed: tuple["Use", int | str] | None = None
    within: tuple["Use", ...] = ()


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> tuple[list[Use], frozenset[str]]:
    """The uses in a function and in those that it defines, and all the names that they mention."""
    uses: list[Use] = []
    names: set[str] = set()
    _scan(code, "local", dict.fromkeys(code.co_freevars, "free"), uses, names)
    stores = Counter(x.name for x in uses if (x.scope, x.steps, x.kind) == ("local", (), "store"))
    for use in uses:  # after `config = self.config`, the one stands for the other
        for store in use.within[:1] if use.kind == "assigned" else ():
            if stores[store.name] == 1 and store.name not in parameters(code):
                for x in [x for x in uses if x is not store and x.scope == "local"]:
                    if x.name == store.name:
                        x.scope, x.name, x.steps = use.scope, use.name, use.steps + x.steps
                use.kind = "test"
    return [x for x in uses if x.scope != "constant" and not _feeds_itself(x)], frozenset(names)


def parameters(code: CodeType) -> tuple[str, ...]:
    starred = (code.co_flags & 12).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def _feeds_itself(use: Use) -> bool:
    path = use.scope, use.name, *use.steps
    tallies = [(x.scope, x.name, *x.steps) for x in use.within if x.kind == "tally"]
    return any(path[: len(tally)] == tally for tally in tallies)


def _scan(code: CodeType, own: str, free: dict[str, str], uses: list[Use], names: set[str]) -> None:
    scopes = dict.fromkeys(code.co_varnames + code.co_cellvars, own) | free
    names.update(code.co_names)
    # For each value, the first of the uses that it comes from, and the use that it is, if any.
    stack: list[tuple[int, Use | None]] = []
    jumps: dict[int, list[tuple[int, Use | None]]] = {}
    last, keywords, callee, arithmetic = "", (), Use("unknown"), False

    def push(use: Use | None = None, start: int | None = None) -> None:
        stack.append((len(uses) if start is None else start, use))
        if use is not None and use not in uses[start or 0 :]:
            uses.append(use)

    def pop(count: int) -> tuple[int, list[Any]]:
        stack[:0] = [(len(uses), None)] * (count - len(stack))  # as in an exception's handler
        taken = [stack.pop() for _ in range(count)][::-1]
        return min([start for start, _ in taken], default=len(uses)), [use for _, use in taken]

    def step(use: Use | None, *steps: Any) -> Use:
        if use is None or use.scope == "constant":
            uses.append(use := Use("unknown"))
        use.steps += steps
        return use

    def end(start: int, statement: Use, kind: str) -> None:
        statement.kind = kind
        for use in uses[start:]:
            use.within += (statement,) * (use is not statement)

    def name(op: str, name: str) -> Use:
        return Use("global" if op.endswith(("GLOBAL", "NAME")) else scopes[name], name)

    for op, value, effect, target in _instructions(code):
        if op == "TARGET":
            if last.startswith(_ENDS):
                stack[:] = jumps.get(value, [])
            elif stack and value in jumps:  # it is one of two values, as in `a or b`
                push(None, pop(1)[0])
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push(Use("constant", value))
            if isinstance(value, CodeType):
                _scan(value, "unknown", {x: scopes[x] for x in value.co_freevars}, uses, names)
        elif op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FAST"):
            is_cell = op == "LOAD_FAST" and value in code.co_cellvars + code.co_freevars
            push(None if is_cell else name(op, value))
        elif op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            start, (*others, owner) = pop(3 if op == "LOAD_SUPER_ATTR" else 1)
            uses[:] = [x for x in uses if x not in others]
            push(step(owner, value), start)
            effect += len(others) + 1
        elif op == "IMPORT_NAME":
            start, (level, wanted) = pop(2)
            push(Use("import", "." * level.name + (value if wanted.name else value.split(".")[0])))
        elif op in ("COPY", "IMPORT_FROM"):
            start, taken = pop(value if op == "COPY" else 1)
            for use in (*taken, taken[0] and dataclasses.replace(taken[0])):
                push(use, start)
            if op == "IMPORT_FROM":
                step(stack[-1][1], value)
        elif op == "SWAP":
            start, taken = pop(value)
            for use in (taken[-1], *taken[1:-1], taken[0]):
                push(use, start)
        elif op == "BINARY_SUBSCR":
            start, (owner, key) = pop(2)
            push(step(owner, (key.name,)) if _is_constant(key) else None, start)
        elif op in ("CALL", "CALL_KW"):
            start, taken = pop(value + 2 + (op == "CALL_KW"))
            keywords = taken.pop().name if op == "CALL_KW" else keywords
            callee, args = taken[0] or taken[1] or Use("unknown"), taken[2:]
            called = callee.steps[-1] if callee.steps else callee.name
            first = [*args, None][0]
            if called == "get" and callee.steps and _is_constant(first):
                callee.steps = *callee.steps[:-1], (first.name,)
                push(callee, start)
            elif called in ("getattr", "hasattr") and args[1:] and _is_constant(args[1]):
                push(step(first, Optional(args[1].name)), start)
            elif called == "type" and len(args) == 1:
                push(step(first, "__class__"), start)
            elif called == "super" and code.co_argcount:
                push(first if args[1:] and (first := args[1]) else name("", code.co_varnames[0]))
            else:
                if called in ("getattr", "hasattr", "vars", "asdict", "astuple"):
                    step(first, ALL)
                callee.kind, op = "call", "CALLED"
                for place, use in zip([*range(len(args) - len(keywords)), *keywords], args):
                    if use is not None:
                        use.passed = callee, place
                push(None, start)
            keywords = ()
        elif op == "KW_NAMES":
            keywords = value
        elif op in ("POP_TOP", "RAISE_VARARGS"):
            start, _ = pop(-effect)
            if last == "CALLED" or op != "POP_TOP":
                end(start, callee if op == "POP_TOP" else Use("global", "print"), "statement")
        elif op.startswith("STORE_") and op != "STORE_SLICE":
            start, (stored, *place) = pop(-effect)
            if place:
                item = [(key.name,) for key in place[1:] if _is_constant(key)]
                store = step(place[0], *([value] if op == "STORE_ATTR" else item or [ALL]))
            else:
                uses.append(store := name(op, value))
            is_variable = not place and store.scope in ("local", "unknown")
            if is_variable and store.scope == "local" and stored and stored.scope != "constant":
                stored.kind, stored.within = "assigned", (store,)
            store.kind = "store"
            if arithmetic and not is_variable:
                store.steps = store.steps[: -1 if store.steps[-1:] == (ALL,) else None]
                end(start, store, "tally")
        elif op.startswith(("POP_", "DELETE_", "END_FOR", "JUMP_IF")):
            for use in pop(max(-effect, 0))[1]:
                if use is not None and op.endswith("_NONE"):
                    use.kind = "test"
        elif not op.startswith(_IDLE):
            only_pushes = op.startswith(("LOAD_", "BUILD_", "PUSH_")) and effect > 0
            start = pop(0 if only_pushes else max(1 - effect, 1))[0]
            for _ in range(effect if only_pushes else max(1 + effect, 1)):
                push(None, start)
        if op in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") and effect == 2:
            push()  # the empty place that a call has beside its function
        if target is not None:
            jumps[target] = stack + [(0, None)] * op.endswith("OR_POP")
        if op != "SWAP":
            last, arithmetic = op, op == "BINARY_OP"


def _is_constant(use: Use | None) -> bool:
    return use is not None and use.scope == "constant" and isinstance(use.name, str | int)


def _instructions(code: CodeType) -> Any:
    """Name, argument, stack effect and target of each, spelt the same way for every Python."""
    for x in dis.get_instructions(code):
        op, value = x.opname.replace("_BORROW", "").removesuffix("_CHECK"), x.argval
        if x.is_jump_target:
            yield "TARGET", x.offset, 0, None
        if op.count("_FAST") == 2:
            for part, name in zip(op.split("_")[::2], value):
                yield f"{part}_FAST", name, 1 if part == "LOAD" else -1, None
        elif op not in ("EXTENDED_ARG", "PRECALL"):
            op = "BINARY_SUBSCR" if op == "BINARY_OP" and x.argrepr == "[]" else op
            value = code.co_consts[x.arg or 0] if op == "KW_NAMES" else value
            effect = dis.stack_effect(x.opcode, x.arg, jump=False)
            yield op, value, effect, value if x.opcode in dis.hasjrel else None

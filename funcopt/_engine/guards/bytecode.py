"""What a function's code does with the names that it loads, found without running it.

The stack is followed only far enough to tell `self.config["lr"]` from all of `self`. Whatever is
not understood counts as a read of the whole value.
"""

import dataclasses
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

ALL = "*"  # the step of `vars(x)`, or of `getattr` with a name that is worked out

_IDLE = ("NOP", "RESUME", "NOT_TAKEN", "MAKE_CELL", "COPY_FREE_VARS", "JUMP_")
_EXITS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE")
_ATTRIBUTES = {"LOAD_ATTR": 1, "LOAD_METHOD": 1, "LOAD_SUPER_ATTR": 3}  # and the values each takes


class Maybe(str):
    """The name of an attribute that may be absent, as in `getattr(x, "name", None)`."""


@dataclasses.dataclass(eq=False)
class Use:
    """A name and the steps taken from it, such as `self.config["lr"]`.

    Attributes:
        scope: "global", "free", "import", "local", "constant", or "other" for any other value.
        steps: A string for an attribute, `(key,)` for an item, and `...` for an unknown one.
        kind: What is done with the value: "read" for anything, "call", "statement" for a call whose
            result is dropped, "store", "tally" for a store such as `+=`, or "test" for `is None`.
        passed: The callee that gets it as it is, and the argument's position or name.
        feeds: Groups of statements. If those of a group do not matter, neither does this.
    """

    scope: str
    name: Any = None
    steps: tuple[Any, ...] = ()
    kind: str = "read"
    passed: tuple["Use", int | str] | None = None
    feeds: tuple[list["Use"], ...] = ()


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> tuple[list[Use], frozenset[str]]:
    """The uses in a function and in those that it defines, and all the names that they mention."""
    scan = _Scan()
    scan.run(code, "local", dict.fromkeys(code.co_freevars, "free"))
    uses = [x for x in scan.uses if x.scope != "constant"]
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    for store, value in scan.assigned:  # after `config = self.config`, one stands for the other
        own = [x for x in uses if x.scope == "local" and x.name == store.name and x is not store]
        if store.name not in parameters and all(x.steps or x.kind != "store" for x in own):
            for x in own:
                x.scope, x.name, x.steps = value.scope, value.name, value.steps + x.steps
            value.kind = "test"
    for tally, sources in scan.tallies:  # what it reads of itself is no read
        path = tally.scope, tally.name, *tally.steps
        if own := [x for x in sources if (x.scope, x.name, *x.steps)[: len(path)] == path]:
            tally.kind, uses = "tally", [x for x in uses if x not in own]
    return uses, frozenset(scan.mentions)


class _Scan:
    """Each entry of `stack` is the first of the uses that a value comes from, and the one it is."""

    def __init__(self) -> None:
        self.uses: list[Use] = []
        self.mentions: set[str] = set()
        self.assigned: list[tuple[Use, Use]] = []
        self.tallies: list[tuple[Use, list[Use]]] = []

    def run(self, code: CodeType, own: str, free: dict[str, str]) -> None:
        uses, scopes = self.uses, dict.fromkeys(code.co_varnames + code.co_cellvars, own) | free
        self.mentions.update(code.co_names)
        stack: list[tuple[int, Any]] = []
        jumps: dict[int, list[tuple[int, Any, Any]]] = {}
        sums: dict[Use, list[Use]] = {}  # the results of operators, and what they come from
        conditions: list[tuple[int, int, int]] = []  # the target, and the span of their uses
        last, keywords, callee = "", (), None

        def new(*fields: Any) -> Use:
            uses.append(Use(*fields))
            return uses[-1]

        def step(use: Any, *steps: Any) -> Use:
            use = new("other") if use is None or use.scope == "constant" else use
            use.steps += steps
            return use

        def store(value: Any, owner: Any, steps: list[Any]) -> None:
            (place := step(owner, *steps)).kind = "store"
            if value in sums and (place.steps or place.scope in ("free", "global")):
                self.tallies.append((place, [x for x in sums[value] if x is not place]))

        for op, arg, pops, pushes in _instructions(code):
            stack[:0] = [(len(uses), None)] * (pops - len(stack))  # as in an exception's handler
            entries = [stack.pop() for _ in range(pops)][::-1]
            start = min([first for first, _ in entries], default=len(uses))
            taken = [use for _, use in entries]
            results: list[Any] = []
            if op == "TARGET":
                if last.startswith("RETURN"):  # the branch before has used these up
                    stack[:] = [
                        (k, x and new(x.scope, x.name, s)) for k, x, s in jumps.get(arg, [])
                    ]
                elif last.startswith(_EXITS):
                    stack[:] = [(k, x) for k, x, _ in jumps.get(arg, [])]
                elif stack and arg in jumps and last != "POP_TOP":  # as after `a or b`
                    stack[-1] = stack[-1][0], None
                for first, end in [span for target, *span in conditions if target == arg][::-1]:
                    body = [x for x in uses[end:] if x.kind == "statement"]
                    if body and all(x.feeds or x in body for x in uses[end:]):
                        _feed(uses[first:end], body)
            elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
                results = [new("constant", arg)]
                if isinstance(arg, CodeType):
                    self.run(arg, "other", {name: scopes[name] for name in arg.co_freevars})
            elif op in ("LOAD_GLOBAL", "LOAD_NAME"):
                results = [None, new("global", arg)][-pushes:]
            elif op in ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FAST"):
                results = [new(scopes[arg], arg)]
            elif op in _ATTRIBUTES:
                for use in filter(None, taken[:-1]):
                    use.kind = "test"
                results = [step(taken[-1], arg)]
            elif op == "IMPORT_NAME":
                name = "." * taken[0].name + (arg if taken[1].name else arg.partition(".")[0])
                results = [new("import", name, (), "test" if taken[1].name else "read")]
            elif op in ("COPY", "IMPORT_FROM"):
                copy = taken[0] and new(taken[0].scope, taken[0].name, taken[0].steps)
                results = [*taken, copy if op == "COPY" else step(copy, arg)]
            elif op == "SWAP":
                results = [taken[-1], *taken[1:-1], taken[0]]
            elif op == "BINARY_SUBSCR":
                results = [step(taken[0], (taken[1].name,) if _is_key(taken[1]) else ...)]
            elif op == "BINARY_OP":
                results = [new("other")]
                sums[results[0]] = uses[start:]
            elif op == "KW_NAMES":
                keywords = arg
            elif op in ("CALL", "CALL_KW"):
                keywords = taken.pop().name if op == "CALL_KW" else keywords
                callee, args = step(taken[0] or taken[1]), taken[2:]
                name, (first, second, *_) = (callee.name, *callee.steps)[-1], [*args, None, None]
                if callee.steps and (name == "setdefault" or (name == "get" and _is_key(first))):
                    item = (first.name,) if name == "get" else ...
                    callee.steps, results = (*callee.steps[:-1], item), [callee]
                elif name in ("getattr", "hasattr") and _is_key(second):
                    results = [step(first, Maybe(second.name))]
                elif name in ("setattr", "__setattr__") and _is_key(second):
                    store(args[-1], first, [second.name])
                elif name == "type" and len(args) == 1:
                    results = [step(first, "__class__")]
                elif name == "super" and code.co_argcount:
                    results = [second or new(own, code.co_varnames[0])]
                else:
                    if name in ("getattr", "hasattr", "vars", "asdict", "astuple"):
                        step(first, ALL)
                    for place, use in zip([*range(len(args) - len(keywords)), *keywords], args):
                        if use is not None:
                            use.passed = callee, place
                    callee.kind, op = "call", "CALLED"
                    if name in ("append", "print"):  # as in `calls.append(1) or g`
                        self._drop(callee, start)
                keywords = ()
            elif op == "RAISE_VARARGS":
                _feed(uses[start:], [])
            elif op == "POP_TOP" and last == "CALLED" and callee is not None:
                self._drop(callee, start)
            elif op in ("STORE_ATTR", "STORE_SUBSCR"):
                key = [(x.name,) for x in taken[2:] if _is_key(x)]
                store(*taken[:2], [arg] if op == "STORE_ATTR" else key)
            elif op in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"):
                store(taken[0], variable := new(scopes.get(arg, "global"), arg), [])
                if (
                    variable.scope == "local"
                    and taken[0]
                    and taken[0].scope not in ("constant", "other")
                ):
                    self.assigned.append((variable, taken[0]))
            elif op.startswith("POP_JUMP"):
                conditions.append((arg, start, len(uses)))
                if taken[0] and op.endswith("_NONE"):
                    taken[0].kind = "test"
            stack += [(start, use) for use in [*results, *[None] * pushes][:pushes]]
            if "JUMP" in op or op == "FOR_ITER":
                kept = stack + [(start, None)] * op.endswith("OR_POP")
                jumps[arg] = [(k, x, x and x.steps) for k, x in kept]
            if op.startswith(_EXITS):
                conditions.clear()
            last = op

    def _drop(self, callee: Use, start: int) -> None:
        callee.kind = "statement"
        _feed([x for x in self.uses[start:] if x is not callee], [callee])


def _feed(uses: list[Use], statements: list[Use]) -> None:
    for use in uses:
        use.feeds += (statements,)


def _is_key(use: Use | None) -> bool:
    return use is not None and use.scope == "constant" and isinstance(use.name, str | int)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any, int, int]]:
    """The name and argument of each, and the values it pops and pushes, alike in every Python."""
    for x in dis.get_instructions(code):
        op, arg = x.opname.replace("_BORROW", "").removesuffix("_CHECK"), x.argval
        effect = dis.stack_effect(x.opcode, x.arg, jump=False)
        if x.is_jump_target:
            yield "TARGET", x.offset, 0, 0
        if op.count("_FAST") == 2 or op == "LOAD_FAST":
            for part, name in zip(op.split("_")[::2], [arg] if op == "LOAD_FAST" else arg):
                is_load, is_cell = part == "LOAD", name in code.co_cellvars + code.co_freevars
                yield "" if is_cell else f"{part}_FAST", name, int(not is_load), int(is_load)
        elif op in ("CALL", "CALL_KW"):
            yield op, arg, arg + 2 + (op == "CALL_KW"), 1
        elif op == "KW_NAMES":
            yield op, code.co_consts[x.arg or 0], 0, 0
        elif op not in ("EXTENDED_ARG", "PRECALL"):
            pops = _ATTRIBUTES.get(op, max(1 - effect, 1))
            if op in ("COPY", "SWAP"):
                pops = arg
            elif op.startswith(("POP_", "STORE_", "DELETE_", "END_FOR", "RAISE", *_IDLE)):
                pops = max(-effect, 0)
            elif op.startswith(("LOAD_", "BUILD_", "PUSH_")) and effect > 0:
                pops = _ATTRIBUTES.get(op, 0)
            yield "BINARY_SUBSCR" if x.argrepr == "[]" else op, arg, pops, pops + effect

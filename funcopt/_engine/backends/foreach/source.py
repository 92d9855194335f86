"""A program as a Python function of `_foreach_` operations, in place wherever that is safe.

A value that varies is a list with a tensor for each part of a chunk. Any other is a 0-d tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._engine.ir.nodes import Node, apply, tensor_of
from funcopt._engine.ir.program import CONSTANT, STORE, SUM, Program

# These have a `_foreach_` form. The others take the tensors of a list one at a time.
_UNARY = "neg abs sqrt floor round exp expm1 log log2 log10 log1p sin cos tanh erf".split()  # noqa: SIM905
_EITHER_ORDER = ("add", "mul", "maximum", "minimum")
_BINARY = (*_EITHER_ORDER, "sub", "div")


def _each(op: str, dtype: torch.dtype, *args: Any) -> list[Tensor]:
    count = max(len(x) for x in args if isinstance(x, list))
    columns = [x if isinstance(x, list) else [x] * count for x in args]
    return [apply(op, dtype, row) for row in zip(*columns)]


def squared_node(program: Program, k: int) -> int | None:
    """If output k is a whole sum of squares, the node that is squared. That is a dot product."""
    action, index, along = program.outputs[k]
    op, _, args, _ = program.nodes[index]
    return args[0] if action == SUM and not along and op == "mul" and args[0] == args[1] else None


class _Writer:
    def __init__(self, program: Program, replaced: Sequence[int | None]) -> None:
        self.program, self.varying = program, program.varying()
        self.results = [
            output.node if (squared := squared_node(program, k)) is None else squared
            for k, output in enumerate(program.outputs)
        ]
        self.last_use = dict.fromkeys(self.results, len(program.nodes))
        for index, node in reversed(list(enumerate(program.nodes))):
            for k in node.args if index in self.last_use else ():
                self.last_use.setdefault(k, index)
        # A view shares its argument's memory, so neither may be overwritten.
        views = [(i, *node.args) for i, node in enumerate(program.nodes) if node.op == "bitcast"]
        self.borrowed = {k for pair in views for k in pair}
        self.inputs = {i: node.value for i, node in enumerate(program.nodes) if node.op == "input"}
        self.overwrites: dict[int, int] = {}  # for each node made in place, the one whose it takes
        self.stored: set[int] = set()  # the outputs that are made where they belong
        for k, number in enumerate(replaced):
            if number is not None and (path := self._path(self.results[k], number)):
                self.overwrites.update(path)
                self.stored.add(k)

    def _may_overwrite(self, index: int) -> list[int]:
        """The arguments into which a node could be written, since nothing else will read them."""
        op, _, args, _ = self.program.nodes[index]
        if op == "muladd":  # with a scalar to add, it is a product and then a sum
            places = [2] if self.varying[args[2]] else [0, 1]
        else:
            places = [0, 1] if op in _EITHER_ORDER else [0] * (op in (*_UNARY, *_BINARY, "lerp"))
        found = [args[place] for place in places]
        free = [k for k in found if self.last_use[k] == index and k not in self.borrowed]
        return [k for k in free if self.varying[k] and k not in self.overwrites.values()]

    def _path(self, result: int, number: int) -> dict[int, int]:
        """A run of operations in place that turns input `number` into `result`, if there is one."""
        paths: list[tuple[int, dict[int, int]]] = [(result, {})] * (result not in self.overwrites)
        while paths:
            index, path = paths.pop()
            if self.inputs.get(index) == number:
                return path
            paths += [(k, path | {index: k}) for k in self._may_overwrite(index)]
        return {}

    def _number(self, index: int) -> str | None:
        """A constant as a Python number, which takes torch's quickest path on a GPU."""
        number = self.inputs.get(index)
        is_constant = number is not None and self.program.inputs[number].kind == CONSTANT
        return f"numbers[{number}]" if is_constant else None

    def _listed(self, index: int, like: int) -> str:
        return f"v{index}" if self.varying[index] else f"[v{index}] * len(v{like})"

    def _second(self, op: str, index: int, first: int) -> str:
        """The last argument of a call. Only `mul` and `div` take a 0-d tensor for a whole list."""
        given = f"v{index}" if op in ("mul", "div") else self._listed(index, first)
        return self._number(index) or given

    def _calls(self, index: int, node: Node, into: int | None) -> list[tuple[str, list[str]]]:
        """`_foreach_` calls for a node, each on the result of the one before. None may fit."""
        op, (first, *rest) = node.op, node.args
        swaps = op in (*_EITHER_ORDER, "muladd") and into != first
        if swaps and (into == rest[0] or not self.varying[first]):
            first, rest[0] = rest[0], first
        if op == "muladd" and self.varying[rest[1]]:
            factor, total = rest
            if self.varying[first] and (alpha := self._number(factor)):
                return [("add", [f"v{total}", f"v{first}", f"alpha={alpha}"])]
            return [("addcmul", [self._listed(k, total) for k in (total, first, factor)])]
        if not self.varying[first] or op not in (*_UNARY, *_BINARY, "lerp", "muladd"):
            return []
        if op == "muladd":
            product = "mul", [f"v{first}", self._second("mul", rest[0], first)]
            return [product, ("add", [f"v{index}", self._second("add", rest[1], index)])]
        lists = [self._listed(k, first) for k in (first, *rest[:-1])]
        return [(op, lists + [self._second(op, k, first) for k in rest[-1:]])]

    def _lines(self, index: int, node: Node) -> list[str]:
        name, args = f"v{index}", ", ".join(f"v{k}" for k in node.args)
        if node.op == "const":
            return [f"{name} = literals[{index}]"]
        if node.op == "input":
            return [f"{name} = inputs[{node.value}]"]
        if not self.varying[index]:
            return [f"{name} = apply({node.op!r}, {node.dtype}, [{args}])"]
        temporaries = [k for k in self._may_overwrite(index) if k not in self.inputs]
        into = self.overwrites.get(index, temporaries[0] if temporaries else None)
        lines: list[str] = []
        for op, given in self._calls(index, node, into):
            if lines or into is not None:
                lines += [f"{name} = {given[0]}"] * (not lines)
                lines.append(f"torch._foreach_{op}_({', '.join(given)})")
            else:
                lines.append(f"{name} = list(torch._foreach_{op}({', '.join(given)}))")
        lines = lines or [f"{name} = each({node.op!r}, {node.dtype}, {args})"]
        dead = sorted({k for k in node.args if self.last_use[k] == index and self.varying[k]})
        return lines + [f"del v{k}" for k in dead]

    def text(self) -> str:
        lines = []
        for index, node in enumerate(self.program.nodes):
            lines += self._lines(index, node) if index in self.last_use else []
        results = []
        for k, index in enumerate(self.results):
            # Storing one result must not change another, which is an input or a view of one.
            copied = self.program.outputs[k].action == STORE and len(self.results) > 1
            copied &= index in self.inputs or index in self.borrowed
            clone = f"[x.clone() for x in v{index}]" if self.varying[index] else f"v{index}.clone()"
            results.append("None" if k in self.stored else clone if copied else f"v{index}")
        lines.append(f"return [{', '.join(results)}]")
        return "def kernel(inputs, numbers, literals):\n" + "".join(f"    {x}\n" for x in lines)


@functools.lru_cache(maxsize=1024)
def function(program: Program, replaced: tuple[int | None, ...]) -> tuple[Callable[..., Any], str]:
    """`kernel(inputs, numbers, literals)`, and its text.

    `replaced` has the input that each output goes into, if any. The kernel returns each output's
    value, or None if that is already in place. For a sum of squares it returns what is squared.
    """
    text = _Writer(program, replaced).text()
    names: dict[str, Any] = {"torch": torch, "apply": apply, "each": _each}
    exec(text, names)
    return names["kernel"], text


def literals(program: Program, device: torch.device) -> dict[int, Tensor]:
    constants = [(k, node) for k, node in enumerate(program.nodes) if node.op == "const"]
    return {k: tensor_of(node.value, node.dtype).to(device) for k, node in constants}

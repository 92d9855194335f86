"""A program as a Python function of `_foreach_` operations, in place wherever that is safe.

A value that varies is a list with a tensor for each segment of a chunk. Any other is a 0-d tensor,
or a vector if each segment has its own.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._engine.ir.nodes import Node, apply, tensor_of
from funcopt._engine.ir.program import CONSTANT, STORE, SUM, Program
from funcopt.tree._blocks import BLOCKS, NIBBLES, Grid, block_max

GRIDS = -1  # the input that has each segment's grid

# These have a `_foreach_` form. The others take the tensors of a list one at a time.
_UNARY = "neg abs sqrt floor round exp expm1 log log2 log10 log1p sin cos tanh erf".split()  # noqa: SIM905
_EITHER_ORDER = ("add", "mul", "maximum", "minimum")
_BINARY = (*_EITHER_ORDER, "sub", "div")


def _each(op: str, dtype: torch.dtype, *args: Any) -> list[Tensor]:
    count = max(len(x) for x in args if isinstance(x, list))
    columns = [x if isinstance(x, list) else [x] * count for x in args]
    return [apply(op, dtype, row) for row in zip(*columns)]


def _maxima(tensors: list[Tensor], grids: list[Grid]) -> list[Tensor]:
    return [block_max(x, grid, x).contiguous() for x, grid in zip(tensors, grids)]


def _onto_second(fn: Any, first: list[Tensor], second: list[Tensor], **options: Any) -> Any:
    return [fn(a, b, out=b, **options) for a, b in zip(first, second)]


def squared_node(program: Program, k: int) -> int | None:
    """If output k is a whole sum of squares, what is squared, before it is widened."""
    action, index, along = program.outputs[k]
    op, _, args, _ = program.nodes[index]
    if action != SUM or along or op != "mul" or args[0] != args[1]:
        return None
    op, dtype, below, _ = program.nodes[args[0]]
    widens = (
        op == "cast" and dtype == torch.float64 and program.nodes[below[0]].dtype == torch.float32
    )
    return below[0] if widens else args[0]


def _contracted(program: Program, is_number: Callable[[int], bool]) -> Program:
    """Fold a product by a number into the sum that takes it, as `alpha=` or `value=` do.

    An "addcmul" node of (a, b, c, value) is c + (value·a)·b.
    """
    nodes, varying = list(program.nodes), program.varying()
    uses = Counter([k for node in nodes for k in node.args] + [x.node for x in program.outputs])

    def scaled(index: int) -> tuple[int, ...] | None:
        op, _, args, _ = nodes[index]
        pairs = [args, args[::-1]] if op == "mul" and uses[index] == 1 else []
        return next((pair for pair in pairs if varying[pair[0]] and is_number(pair[1])), None)

    for index, (op, dtype, args, _) in enumerate(program.nodes):
        if op == "add" and (product := scaled(args[1])):
            nodes[index] = Node("muladd", dtype, (*product, args[0]))
        elif op == "muladd" and all(varying[k] for k in args) and (product := scaled(args[0])):
            nodes[index] = Node("addcmul", dtype, (product[0], *args[1:], product[1]))
    return program._replace(nodes=tuple(nodes))


class _Writer:
    def __init__(
        self, program: Program, replaced: Sequence[int | None], apart: Sequence[int], on_host: bool
    ) -> None:
        self.program, self.varying, self.on_host = program, program.varying(), on_host
        self.inputs = {i: node.value for i, node in enumerate(program.nodes) if node.op == "input"}
        self.vectors = {i for i, number in self.inputs.items() if number in apart}
        for index, node in enumerate(program.nodes):
            if not (self.varying[index] or self.vectors.isdisjoint(node.args)):
                self.vectors.add(index)
        self.program = program = _contracted(program, lambda k: self._number(k) is not None)
        self.results = [
            output.node if (squared := squared_node(program, k)) is None else squared
            for k, output in enumerate(program.outputs)
        ]
        self.last_use = dict.fromkeys(self.results, len(program.nodes))
        for index, node in reversed(list(enumerate(program.nodes))):
            for k in node.args if index in self.last_use else ():
                self.last_use.setdefault(k, index)
        # A view shares its argument's memory, so neither may be overwritten.
        aliases = ("bitcast", BLOCKS, NIBBLES)
        views = [(i, *node.args) for i, node in enumerate(program.nodes) if node.op in aliases]
        self.borrowed = {k for pair in views for k in pair}
        self.overwrites: dict[int, int] = {}  # for each node made in place, the one whose it takes
        self.stored: set[int] = set()  # the outputs that are made where they belong
        for k, number in enumerate(replaced):
            if number is not None and (path := self._path(self.results[k], number)):
                self.overwrites.update(path)
                self.stored.add(k)

    def _may_overwrite(self, index: int) -> list[int]:
        """The arguments into which a node could be written, since nothing else will read them."""
        op, _, args, _ = self.program.nodes[index]
        if op in ("muladd", "addcmul"):  # with a scalar to add, a product and then a sum
            places = [2] if self.varying[args[2]] else [] if self.on_host else [0, 1]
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
        """A scalar as a Python number, if that takes no wait for a device."""
        number, node = self.inputs.get(index), self.program.nodes[index]
        if number is not None and self.program.inputs[number].kind == CONSTANT:
            return f"numbers[{number}]"
        readable = self.on_host and not self.varying[index] and node.dtype.is_floating_point
        return f"v{index}.tolist()" if readable and index not in self.vectors else None

    def _operand(self, index: int) -> str:
        return f"list(v{index}.unbind())" if index in self.vectors else f"v{index}"

    def _listed(self, index: int, like: int) -> str:
        is_list = self.varying[index] or index in self.vectors
        return self._operand(index) if is_list else f"[v{index}] * len(v{like})"

    def _second(self, op: str, index: int, first: int) -> str:
        """A call's last argument. A GPU is quickest with a number, and the CPU with a tensor."""
        given = self._operand(index) if op in ("mul", "div") else self._listed(index, first)
        return given if self.on_host and op != "lerp" else self._number(index) or given

    def _calls(self, index: int, node: Node, into: int | None) -> list[tuple[str, list[str]]]:
        """`_foreach_` calls for a node, each on the result of the one before. None may fit."""
        op, (first, *rest) = node.op, node.args
        if op == "addcmul":
            return [(op, [f"v{rest[1]}", f"v{first}", f"v{rest[0]}", str(self._number(rest[2]))])]
        swaps = op in (*_EITHER_ORDER, "muladd") and into != first
        if swaps and (into == rest[0] or not self.varying[first]):
            first, rest[0] = rest[0], first
        if op == "muladd" and self.varying[rest[1]]:
            factor, addend = rest
            if self.varying[first] and (alpha := self._number(factor)):
                return [("add", [f"v{addend}", f"v{first}", f"alpha={alpha}"])]
            return [("addcmul", [self._listed(k, addend) for k in (addend, first, factor)])]
        if not self.varying[first] or op not in (*_UNARY, *_BINARY, "lerp", "muladd"):
            return []
        if op == "muladd" and self.on_host and (alpha := self._number(rest[0])):
            return [("add", [self._listed(rest[1], first), f"v{first}", f"alpha={alpha}"])]
        if op == "muladd":
            product = "mul", [f"v{first}", self._second("mul", rest[0], first)]
            return [product, ("add", [f"v{index}", self._second("add", rest[1], index)])]
        lists = [self._listed(k, first) for k in (first, *rest[:-1])]
        return [(op, lists + [self._second(op, k, first) for k in rest[-1:]])]

    def _has_spare(self, index: int, op: str, given: list[str]) -> bool:
        """Whether nothing else needs a call's second argument. The CPU is quicker to reuse it."""
        args = self.program.nodes[index].args
        dead = {k for k in args if self.last_use[k] == index and self.varying[k]}
        spare = dead.difference(self.inputs, self.borrowed, self.overwrites)
        return op in ("add", "sub", "div") and any(f"v{k}" == given[1] for k in spare)

    def _lines(self, index: int, node: Node) -> list[str]:
        name, args = f"v{index}", ", ".join(f"v{k}" for k in node.args)
        if node.op == "const":
            return [f"{name} = literals[{index}]"]
        if node.op == "input":
            return [f"{name} = inputs[{node.value}]"]
        if not self.varying[index]:
            value = f"apply({node.op!r}, {node.dtype}, [{args}])"
            if index in self.vectors or not any(self.varying):
                return [f"{name} = {value}"]
            kept = f"numbers[{name!r}]"  # for the other chunks
            return [f"{name} = {kept} = {kept} if {name!r} in numbers else {value}"]
        if node.op in (BLOCKS, NIBBLES, "block_max"):
            x, like = node.args
            full = f"v{x}" if self.varying[x] else f"[v{x}.expand_as(x) for x in v{like}]"
            maxima = f"maxima({full}, inputs[{GRIDS}])"
            return [f"{name} = {maxima if node.op == 'block_max' else full}"]
        temporaries = [k for k in self._may_overwrite(index) if k not in self.inputs]
        into = self.overwrites.get(index, temporaries[0] if temporaries else None)
        lines: list[str] = []
        for op, given in self._calls(index, node, into):
            if self.on_host and into is None and self._has_spare(index, op, given):
                lines.append(f"{name} = onto_second(torch.{op}, {', '.join(given)})")
            elif lines or into is not None:
                lines += [f"{name} = {given[0]}"] * (not lines)
                lines.append(f"torch._foreach_{op}_({', '.join(given)})")
            else:
                lines.append(f"{name} = list(torch._foreach_{op}({', '.join(given)}))")
        args = ", ".join(map(self._operand, node.args))
        lines = lines or [f"{name} = each({node.op!r}, {node.dtype}, {args})"]
        dead = sorted({k for k in node.args if self.last_use[k] == index and self.varying[k]})
        return lines + [f"del v{k}" for k in dead]

    def text(self) -> str:
        lines = []
        for index, node in enumerate(self.program.nodes):
            lines += self._lines(index, node) if index in self.last_use else []
        results = []
        for k, index in enumerate(self.results):
            # A result that is an input, or a view of one, may lie where it or another is stored.
            copied = self.program.outputs[k].action == STORE
            copied &= len(self.results) > 1 or not self.varying[index]
            copied &= index in self.inputs or index in self.borrowed
            clone = f"[x.clone() for x in v{index}]" if self.varying[index] else f"v{index}.clone()"
            results.append("None" if k in self.stored else clone if copied else f"v{index}")
        lines.append(f"return [{', '.join(results)}]")
        return "def kernel(inputs, numbers, literals):\n" + "".join(f"    {x}\n" for x in lines)


@functools.lru_cache(maxsize=1024)
def function(
    program: Program, replaced: tuple[int | None, ...], apart: tuple[int, ...], on_host: bool
) -> tuple[Callable[..., Any], str]:
    """`kernel(inputs, numbers, literals)`, and its text.

    `replaced` has the input that each output goes into, if any. The kernel returns each output's
    value, or None if that is already in place. For a sum of squares it returns what is squared.
    The scalar inputs in `apart` are vectors.
    """
    text = _Writer(program, replaced, apart, on_host).text()
    names: dict[str, Any] = {
        "torch": torch,
        "apply": apply,
        "each": _each,
        "maxima": _maxima,
        "onto_second": _onto_second,
    }
    exec(text, names)
    return names["kernel"], text


def literals(program: Program, device: torch.device) -> dict[int, Tensor]:
    constants = [(k, node) for k, node in enumerate(program.nodes) if node.op == "const"]
    return {k: numerics.moved(tensor_of(node.value, node.dtype), device) for k, node in constants}

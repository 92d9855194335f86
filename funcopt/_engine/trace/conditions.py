"""Values that a step can work out on the host, before it does anything else."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from funcopt._base.compat.engine import alone
from funcopt._engine.ir.graph import Op, Value


class Held(Value):
    """An input that is the chain's own. `read()` gives its tensor or float."""

    __slots__ = ("read",)

    def __init__(self, slot: int, like: Any, read: Callable[[], Any]) -> None:
        super().__init__(Op.INPUT, (), slot, like.shape, like.dtype, like.device)
        self.read = read


def _recipe(value: Value) -> tuple[Callable[..., Any], Sequence[Value]] | None:
    """A torch call that gives `value`, and its arguments; None if there is no pure one."""
    match value.op:
        case Op.MAP:
            return value.arg[0].recipe
        case Op.FIXED:
            return lambda tensor=value.arg: tensor, ()
        case Op.ENTRY:
            return operator.itemgetter(value.arg), value.sources
        case Op.RESHAPE | Op.LOAD:
            return operator.methodcaller("reshape", value.shape), value.sources
        case Op.TORCH if not (value.arg.effect or value.arg.batch):
            return value.arg.fn, value.sources
    return None


def constant(value: Value, held: bool = False) -> Any:
    """Its tensor, if it depends on no input; or with `held`, on none but the chain's own."""
    with alone():
        return (read := reader(value, inputs=False, held=held)) and read([])


def reader(wanted: Value, inputs: bool = True, held: bool = False) -> Callable[..., Any] | None:
    """A function from a step's first slots to `wanted`; None if that takes a leaf or an effect."""
    numbers: dict[Value, int] = {}
    steps: list[tuple[Any, Any]] = []  # a function and its arguments' numbers, or None and a slot
    pending = [wanted]
    while pending:
        value = pending[-1]
        recipe = (value.read, ()) if held and isinstance(value, Held) else _recipe(value)
        if recipe is None and not (inputs and value.op is Op.INPUT and not value.of_leaf):
            return None
        fn, operands = recipe or (None, ())
        if missing := [x for x in operands if x not in numbers]:
            pending += missing
        elif pending.pop() not in numbers:
            numbers[value] = len(steps)
            steps.append((fn, value.arg if fn is None else [numbers[x] for x in operands]))

    def read(slots: list[Any]) -> Any:
        found: list[Any] = []
        for fn, given in steps:
            found.append(slots[given] if fn is None else fn(*[found[k] for k in given]))
        return found[-1]

    return read

"""Working on the frame that Dynamo is tracing, from a `constant_result` function that it calls.

Such a function runs as ordinary Python. A *variable* is Dynamo's stand-in for a value. What is read
of one through `Frame.call` is guarded, as if the compiled code had read it.
"""

import contextlib
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import guards, source, variables
from torch._dynamo.exc import RestartAnalysis as RestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses import FakeTensorMode

Variable = Any


class Frame:
    """That of the caller. Index it by name for its local variables.

    Attributes:
        is_portable: Whether the graph is to run in a process that does not trace it.
        may_assign: Whether code may change outer objects, as that in a `torch.cond` may not.
    """

    def __init__(self) -> None:
        self._output = output = InstructionTranslator.current_tx().output
        self._tx: Any = output.current_tx
        is_exported = output.export or torch.compiler.is_exporting()
        self.is_portable = is_exported or output.package is not None
        self.may_assign = output.current_tracer.parent is None

    def __getitem__(self, name: str) -> Variable:
        return self._tx.symbolic_locals[name].realize()

    def __setitem__(self, name: str, value: Any) -> None:
        self._tx.symbolic_locals[name] = self._variable(value)

    def _variable(self, value: Any) -> Variable:
        if isinstance(value, torch._ops.OpOverload):
            return variables.TorchInGraphFunctionVariable(value)
        return variables.VariableTracker.build(self._tx, value)

    def call(self, fn: Any, *args: Any) -> Variable:
        """Trace `fn(*args)`. Each argument is a tree of variables and constants."""
        given = list(map(self._variable, args))
        return self._variable(fn).call_function(self._tx, given, {}).realize()

    def items(self, iterable: Variable) -> list[Variable]:
        return [x.realize() for x in self.call(tuple, iterable).items]

    def constant(self, x: Variable) -> Any:
        """A number is fixed at its present value, and any other object by its identity."""
        if isinstance(x, variables.SymNodeVariable):
            return x.evaluate_expr()
        if x.source is not None and not isinstance(x, variables.ConstantVariable):
            guards.install_guard(x.source.make_guard(guards.GuardBuilder.ID_MATCH))
        return peek(x)

    def assigned(self, x: Variable) -> tuple[Any, list[str]]:
        """An object as it was before the compiled code began, and the attributes set since."""
        return x.value, list(self._output.side_effects.store_attr_mutations.get(x, ()))

    def function(self, fn: Variable) -> tuple[Any, dict[str, Any], list[Variable]]:
        """Its code and globals; and its defaults, its keywords' and what its closure holds."""
        code, none = fn.get_code(), self._variable(None)
        keywords = dict.fromkeys(
            code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount], none
        )
        bound = fn.bind_args(self._tx, [none] * code.co_argcount, keywords)
        cells = [self._output.side_effects.load_cell(bound[name]) for name in code.co_freevars]
        if isinstance(fn, variables.NestedUserFunctionVariable):
            defaults = [none if x is None else x for x in (fn.defaults, fn.kwdefaults)]
        else:
            defaults = [self.call(getattr, fn, name) for name in ("__defaults__", "__kwdefaults__")]
        return code, fn.get_globals(), [x.realize() for x in (*defaults, *cells)]

    def make_room(self, frames: int) -> None:
        """Let Python go this many frames deeper than it is now, until Dynamo's trace has ended."""
        limit = sys.getrecursionlimit()
        if (wanted := sum(1 for _ in traceback.walk_stack(None)) + frames) > limit:
            sys.setrecursionlimit(wanted)
            self._output.add_cleanup_hook(lambda: _lower_limit(limit))

    def guard(self, holds: Callable[[], bool], text: str) -> None:
        """Compile again unless `holds()`, which lives as long as the compiled code."""
        self._output.install_global_by_id("__funcopt", holds)
        weak = weakref.ref(holds)  # a guard is never freed

        def add(builder: Any, _: Any) -> None:
            builder.guard_manager.root.add_lambda_guard(lambda _: (weak() or bool)(), [text], None)

        guards.install_guard(source.GlobalStateSource().make_guard(add))


def _lower_limit(limit: int) -> None:
    with contextlib.suppress(RecursionError):  # a graph that ends within a call may be deeper
        sys.setrecursionlimit(limit)


def peek(x: Variable) -> Any:
    """The object for which a variable stands, with no guard on it; or None."""
    return x.as_python_constant() if x.is_python_constant() else getattr(x, "value", None)


def example(x: Variable) -> Any:
    """The fake tensor or the symbol for which a variable stands; None if it is neither."""
    is_node = isinstance(x, variables.TensorVariable | variables.SymNodeVariable)
    return x.as_proxy().node.meta["example_value"] if is_node else None


def hint(x: Any) -> Any:
    """The value that a symbol has in this call, with no guard on it."""
    return x.node.hint if isinstance(x, torch.SymInt | torch.SymFloat) else x


def is_ordinary(x: Tensor) -> bool:
    """Whether a fake tensor stands for a dense one of no subclass."""
    is_dense = x.layout == torch.strided and not (x.is_nested or x.is_conj() or x.is_neg())
    return isinstance(x, torch._subclasses.FakeTensor) and is_dense and not x.is_meta


def fake_mode() -> Any:
    """One that shares nothing with Dynamo's, and in which reading a value raises."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def is_warming_up(device: torch.device) -> bool:
    """Whether Inductor is running a graph in its private pool of memory, before it captures it."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees") if device.type == "cuda" else None
    manager = trees and trees.get_manager(device.index, create_if_none_exists=False)
    return bool(manager and manager.in_warmup)

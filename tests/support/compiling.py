"""Compiling a step, and seeing what its graphs hold."""

import operator

import torch

import funcopt as fo
from funcopt._engine.runtime.compiled.plan import plans
from tests.support.engine import assert_same, copied


class Compiled:
    """`torch.compile(fn, fullgraph=True)`. `graphs` has the calls of each graph that has run."""

    def __init__(self, fn, backend="aot_eager", **options):
        torch.compiler.reset()
        self.graphs = []

        def record(graph, inputs):
            run = torch._dynamo.lookup_backend(backend)(graph, inputs)
            ignored = operator.getitem, torch._C._set_grad_enabled
            nodes = [x for x in graph.graph.nodes if x.op.startswith("call_")]
            self.graphs.append([x for x in nodes if x.target not in ignored])
            return run

        self.fn, self._compiled = fn, torch.compile(fn, fullgraph=True, backend=record, **options)

    def __call__(self, *args, **extra):
        return self._compiled(*args, **extra)

    def operators(self):
        return [x for x in self.graphs[-1] if getattr(x.target, "namespace", "") == "funcopt"]

    def names(self):
        """Those of the last graph's operators, whose kernels must have run."""
        assert all(plans[x.args[0]].runner.last is not None for x in self.operators())
        return [x.target.overloadpacket.__name__ for x in self.operators()]

    def check(self, *args, **extra):
        """Call it, and compare the results with those of the code as written."""
        with fo.eager():
            expected = self.fn(*[_copied(x) for x in args], **extra)
        assert_same(results := self(*args, **extra), expected)
        return results


def _copied(x):
    return x if isinstance(x, fo.GradientTransformation) else copied(x)

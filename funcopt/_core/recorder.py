"""Recording what a rule's formula does to a sharded leaf, on fake tensors of the logical shapes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch

from funcopt._base import compat, pytrees
from funcopt._base.compat.engine import FakeTensor, Interceptor, alone
from funcopt._core import reductions, samples, shardwise
from funcopt._core.functionalize import Function, Functionalizer
from funcopt._core.samples import is_pointwise
from funcopt._distributed import hops, totals
from funcopt._distributed.totals import Axes

aten = torch.ops.aten

_SIZES = (Tensor.shape.__get__, Tensor.size, Tensor.numel, torch.numel, Tensor.__len__)  # type: ignore[attr-defined]

# A node is (name, arguments, place, round, the nodes that it reads). "%3" among arguments is node
# 3; the inputs come first. Its place is False if it is plain, and else its `Layout`. If the record
# was given no layouts it is True, and all is literals, which torch.compile can take as a constant.
Node: TypeAlias = tuple[str, Any, Any, int, tuple[int, ...]]
Record: TypeAlias = tuple[tuple[Node, ...], tuple[int, ...], tuple[int, ...]]  # results, and checks
PER_ELEMENT, WHOLE = "per element", "whole"
_PLAIN: Node = "input", None, False, 0, ()


class _Recorder(TorchFunctionMode):
    """With the shape of the `leaf`, it follows the plans of `shardwise` too.

    NotImplementedError says that the formula needs whole leaves.
    """

    def __init__(self, compiling: bool, leaf: torch.Size | None) -> None:
        super().__init__()
        self.compiling, self.leaf = compiling, leaf
        self.nodes: list[Node] = []
        self.checks: list[int] = []
        self.per_element = self.replayable = True
        self.has_derivatives = False
        self.interceptor = Interceptor(self._intercept)
        self.functionalizer = Functionalizer(self._apply, self._resumed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.per_element &= not (func in _SIZES and args[0].ndim)
        return func(*args, **(kwargs or {}))

    def add(
        self, node: Node, shape: Any, dtype: torch.dtype, device: torch.device, strides: Any = None
    ) -> Any:
        x = FakeTensor.make(shape, dtype, device, strides)
        x.number, x.is_magnitude = len(self.nodes), node[0] == "abs.default"
        if node[2] and self.leaf is not None:
            x.positions = self._positions
        self.nodes.append(node)
        return x

    def _node(self, x: Any) -> Node:
        if not hasattr(x, "number"):  # from the formula's closure
            self.replayable &= not self.compiling
            self.per_element &= not x.ndim
            self.has_derivatives |= x.requires_grad
            return _PLAIN
        return self.nodes[x.number]

    def _call(self, op: Any, args: Any, kwargs: Any, place: Any) -> Node:
        leaves, spec = pytrees.flatten((args, kwargs))
        after = max([self._node(x)[3] for x in leaves if isinstance(x, Tensor)], default=0)
        named = [f"%{x.number}" if hasattr(x, "number") else x for x in leaves]
        args, kwargs = pytrees.unflatten(spec, named)
        given = tuple(tuple(x) if isinstance(x, list) else x for x in args), tuple(kwargs.items())
        reads = tuple([x.number for x in leaves if hasattr(x, "number")])
        return op.__name__, given, place, after, reads

    def _positions(self, x: Any) -> Tensor:
        self.per_element = False
        node = "positions", x.device, self._node(x)[2], 0, ()
        return self.add(node, x.shape, torch.int64, x.device)

    def total(self, terms: Any, op: str, axes: Axes) -> Tensor:
        _, _, place, after, _ = self._node(terms)
        node = op, axes, False, after + bool(place), (terms.number,)
        return self.add(node, totals.kept_shape(terms.shape, axes), torch.float64, terms.device)

    def _intercept(self, op: Any, args: Any, kwargs: Any) -> Any:
        # A view that changes nothing of the whole leaf may still be wrong for a shard.
        self.per_element &= is_pointwise(op) or not (samples.is_view(op) and args[0].ndim)
        return self.functionalizer(op, args, kwargs)

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        try:
            self.interceptor.turn(True)
            yield
        finally:
            self.interceptor.turn(False)

    def _apply(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:  # a constant, which may now be written
            op = aten.clone.default
        tensors, leaf = samples.tensors_of(args, kwargs), self.leaf
        places = [self._node(x)[2] for x in tensors]
        if samples.is_random(op):  # one rank draws for all, so that replicas stay equal
            raise NotImplementedError
        self.per_element &= is_pointwise(op) or not any(x.ndim for x in tensors)
        self.replayable &= not isinstance(op, Function)
        if is_pointwise(op):
            shape = np.broadcast_shapes(*[x.shape for x in tensors])
            spanning = [False, *[p for p, x in zip(places, tensors) if p and x.shape == shape]]
            made = self._pointwise(op, args, kwargs, spanning[-1])
            waits = not spanning[-1] and any(hasattr(x, "made_by") for x in tensors)
        else:
            if any(places) and reductions.is_reduction(op):
                with suppress(NotImplementedError), self._resumed(), enable_reentrant_dispatch():
                    return reductions.reduce(self.total, op, args, kwargs)
            elif any(places) and leaf and (plan := shardwise.plan(op, args, places, leaf)):
                return self._planned(op, tensors, kwargs, plan)
            made = self._on_plain(op, *pytrees.map_kind(self._whole, Tensor, (args, kwargs)))
            waits = leaf is not None and shardwise.can_wait(op, args, leaf)
        if waits:
            made.made_by = op, *pytrees.map_kind(FakeTensor.copy, FakeTensor, (args, kwargs))
        return made

    def _pointwise(self, op: Any, args: Any, kwargs: Any, place: Any) -> Any:
        tensors, dtype = samples.tensors_of(args, kwargs), samples.tiny(op, args, kwargs).dtype
        shape = np.broadcast_shapes(*[x.shape for x in tensors])

        def operand(x: Tensor) -> Tensor:
            return self.placed(x, place) if x.shape == shape else self._whole(x)

        args, kwargs = pytrees.map_kind(operand, Tensor, (args, kwargs))
        return self.add(self._call(op, args, kwargs, place), shape, dtype, _device(tensors, kwargs))

    def _on_plain(self, op: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.dynamic_output_shape in op.tags:
            raise NotImplementedError
        made, node = samples.result(op, args, kwargs), self._call(op, args, kwargs, False)
        device, number = _device(samples.tensors_of(args, kwargs), kwargs), len(self.nodes)
        if isinstance(made, Tensor):
            self.per_element &= not made.shape
            return self.add(node, made.shape, made.dtype, device, made.stride())
        if self.leaf is None or not isinstance(made, tuple | list | None):
            raise NotImplementedError
        self.nodes.append(node)
        self.per_element = False
        if made is None:  # all that it can do is raise
            return self.checks.append(number)
        items = [("item", k, False, node[3], (number,)) for k in range(len(made))]
        found = [self.add(n, x.shape, x.dtype, device, x.stride()) for n, x in zip(items, made)]
        return found if isinstance(made, list) else tuple(found)

    def _planned(self, op: Any, tensors: Any, kwargs: Any, plan: shardwise.Plan) -> Any:
        parts = [self.placed(x, layout) for x, layout in zip(tensors, plan.operands)]
        parts = [  # a per-element operation cuts what is plain
            x if self._node(x)[2] else self._pointwise(aten.alias.default, (x,), {}, layout)
            for x, layout in zip(parts, plan.operands)
        ]
        self.replayable &= not self.has_derivatives
        node = self._call(op, (*parts, *plan.rest), kwargs, place := plan.result or False)
        dtype, device = kwargs.get("dtype") or parts[0].dtype, _device(parts, kwargs)
        return self._hopped(self.add(node, plan.shape, dtype, device), plan.hops, place)

    def _hopped(self, x: Any, way: Sequence[Any], place: Any) -> Any:
        for hop in way:
            node = "hop", hop, place, self._node(x)[3] + 1, (x.number,)
            x = self.add(node, x.shape, x.dtype, x.device)
        return x

    def is_thin(self, x: Tensor) -> bool:
        return self.leaf is not None and shardwise.is_thin(x.shape, self.leaf)

    def _whole(self, x: Any) -> Any:
        if not (place := self._node(x)[2]):
            return x
        if not self.is_thin(x):
            raise NotImplementedError
        if not hasattr(x, "whole"):
            same = self.add(self._call(aten.alias.default, (x,), {}, False), *_like(x))
            x.whole = self._hopped(same, hops.gathering(place), False)
        return x.whole

    def placed(self, x: Any, place: Any) -> Any:
        """`x` in this place, or else plain. Of a product that waits, only a part is worked out."""
        if own := self._node(x)[2]:
            return x if place and shardwise.is_alike(own, place) else self._whole(x)
        if not (place and hasattr(x, "made_by")):
            return x
        op, args, kwargs = x.made_by
        if (key := place[:3]) not in (parts := vars(x).setdefault("parts", {})):
            if is_pointwise(op):
                parts[key] = self._pointwise(op, args, kwargs, place)
            else:
                plan = shardwise.Plan(
                    shardwise.backwards(op, args, kwargs, place), (), x.shape, place
                )
                parts[key] = self._planned(op, args, kwargs, plan)
        return parts[key]

    def finished(self, results: Sequence[Any]) -> Record | str:
        """Without the nodes that nothing reads, since some of them would communicate."""
        live = {*[x.number for x in results], *self.checks}
        for number in reversed(range(len(self.nodes))):
            live.update(self.nodes[number][4] if number in live else ())
        nodes = tuple([x if k in live else _PLAIN for k, x in enumerate(self.nodes)])
        if not self.replayable or (self.has_derivatives and any(x[0] == "hop" for x in nodes)):
            return WHOLE
        return nodes, tuple([x.number for x in results]), tuple(self.checks)


def _like(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device


def _device(tensors: Sequence[Tensor], kwargs: dict[str, Any]) -> torch.device:
    devices = [kwargs.get("device"), *(x.device for x in tensors if not x.is_cpu)]
    return next((d for d in devices if d is not None), torch.device("cpu"))


@compat.constant_result
def record(cls: Any, template: Any, kinds: Any, compiling: bool, /, **fields: Any) -> Record | str:
    """`template` is the rule's tensor fields and `_apply`'s arguments, less the tensors.

    Each of those has a kind: its index among the leaves, its shape, dtype, device and place.
    """
    (leaves, spec), width = pytrees.flatten(template), len(template[0])
    _, leaf, _, _, layout = kinds[0]
    recorder = _Recorder(compiling, None if layout is True else torch.Size(leaf))
    recorder.per_element = all(x[-1] if x[0] < width else not x[1] for x in kinds)
    with alone(), torch.no_grad(), torch.inference_mode(False):
        inputs = [recorder.add(("input", None, kind[-1], 0, ()), *kind[1:4]) for kind in kinds]
        recorder.interceptor.turn(True)
        try:
            for (index, shape, dtype, _, place), x in zip(kinds, inputs):
                if place and shape != leaf:  # a small slot, which is made whole unless it is thin
                    recorder.per_element = False
                    if shardwise.is_vector(shape) or not recorder.is_thin(x):
                        x = recorder.total(x, "sum", ()).to(dtype)
                leaves[index] = x
            row, form, shared, tensor_fields = pytrees.unflatten(spec, leaves)
            rule = object.__new__(cls)
            vars(rule).update(fields, **tensor_fields)
            recorder.functionalizer.since = FakeTensor.now()
            with recorder:
                made = rule._apply(shared, form, *row)
            recorder.interceptor.turn(False)
            models = [kind for kind in kinds if kind[0] != 1 and kind[0] < width]
            for k, (x, (_, shape, _, _, place)) in enumerate(zip(made, models)):
                recorder.functionalizer.refresh(x)
                if x.shape == shape and (recorder.is_thin(x) or hasattr(x, "made_by")):
                    made[k] = recorder.placed(x, place)
            return PER_ELEMENT if recorder.per_element else recorder.finished(made)
        except Exception:  # The whole leaf is right for any rule, and shows any real fault.
            return WHOLE
        finally:
            recorder.interceptor.turn(False)

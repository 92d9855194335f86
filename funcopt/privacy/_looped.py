"""Run a loss on one example at a time, and refuse what would silently go wrong in such a loop."""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from funcopt._compat.privacy import without_override
from funcopt.privacy._guards import Guard

_grad = without_override(torch.autograd.grad)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


class Looped(Guard):
    """Watches the forward and backward passes of one call's examples, in turn.

    `vmap` cannot write an example's data to a tensor that all share, nor run a checkpoint, so
    losses that do either always come here.
    """

    def __init__(self, params: Iterable[Tensor | None]) -> None:
        super().__init__()
        self._params = [_storage(leaf) for leaf in params if leaf is not None]
        self._written: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._written_before: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._read: set[int] = set()
        self._in_backward = False

    def next_example(self) -> None:
        self._written_before.update(self._written)
        self._written.clear()
        self._in_backward = False

    def grad(self, loss: Tensor, inputs: list[Tensor], **options: Any) -> tuple[Any, ...]:
        """`torch.autograd.grad`, with an eye on what a checkpoint computes again."""
        if any(node.name() == "CheckpointFunctionBackward" for node in _graph(loss)):
            raise ValueError(
                "A checkpoint with use_reentrant=True hides its weights' gradients from "
                "clipped_grad. Turn checkpointing off and set microbatch_size, or pass "
                "use_reentrant=False."
            )
        self._in_backward = True
        with self:
            return _grad(loss, inputs, **options)

    def call(self, func: Any, args: tuple, kwargs: dict) -> Any:
        for tensor in _tensors((*args, *kwargs.values())):
            if isinstance(tensor, nn.Parameter):
                self._note_read(tensor)
        for target in _targets(func, args, kwargs):
            self._note_write(target, target if func == _SET_DATA else _storage(target))
        return func(*args, **kwargs)

    def _note_read(self, weight: Tensor) -> None:
        if not self._in_backward:
            self._read.add(id(weight))
        elif id(weight) not in self._read and not any(_storage(weight) is x for x in self._params):
            raise ValueError(
                "A checkpoint ran its layers again after functional_call had returned, on the "
                "model's own weights and not on `params`, which would give wrong gradients. Turn "
                "checkpointing off and set microbatch_size, or pass the model's own parameters "
                "and step them in place, with fo.fuse(tx, donate=True)."
            )

    def _note_write(self, target: Tensor, place: Any) -> None:
        if id(place) in self._written_before:
            raise ValueError(
                f"loss_fn changes a tensor of shape {tuple(target.shape)} that the examples share, "
                "so one example can reach the model, or the next example, unclipped. Running "
                "statistics and spectral_norm do so in training mode: call .eval() on such a "
                "layer, and update it outside loss_fn. Make scratch tensors inside loss_fn."
            )
        self._written[id(place)] = place


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _targets(func: Any, args: tuple, kwargs: dict) -> Iterator[Tensor]:
    """The tensors that a call changes in place."""
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if in_place or name in _ASSIGNMENTS or func == _SET_DATA:
        return _tensors(args[:1])
    return _tensors([kwargs.get("out")])


def _storage(tensor: Tensor) -> Any:
    """One object for a tensor and all its views."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # It is sparse, or belongs to a torch.func transform.
        return tensor


def _graph(loss: Tensor) -> set[Any]:
    seen: set[Any] = set()
    pending = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(source for source, _ in node.next_functions)
    return seen

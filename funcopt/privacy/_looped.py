"""Run a loss on one example at a time, and refuse the checkpoints that would go wrong there."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from funcopt._base.compat.privacy import backward, memory_id, runs_python
from funcopt.privacy._guards import Guard
from funcopt.privacy._memory import Memory, tensors_in

_HOOKS = (Tensor.register_hook, Tensor.grad_fn.__get__)  # type: ignore[union-attr]


class Looped(Guard):
    """Watches the forward and backward passes of one call's examples, in turn.

    `vmap` cannot run a checkpoint, so a loss that has one always comes here.
    """

    def __init__(self, memory: Memory, params: Iterable[Tensor | None]) -> None:
        super().__init__(memory)
        self._params = {memory_id(leaf) for leaf in params if leaf is not None}
        self._read: set[int] = set()
        self._in_backward = self._unwatched = self._hooked = False

    def grad(self, loss: Tensor, seed: Tensor, inputs: list[Tensor]) -> tuple[Any, ...]:
        """`torch.autograd.grad`, with an eye on what a checkpoint computes again."""
        nodes = [node for node in graph(loss) if runs_python(node)]
        if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
            raise ValueError(
                "A checkpoint with use_reentrant=True hides its weights' gradients from "
                "clipped_grad. Turn checkpointing off and set microbatch_size, or pass "
                "use_reentrant=False."
            )
        self._in_backward = True
        # Torch's own formulas write to nothing shared, and run faster unwatched.
        self._unwatched = not (nodes or self._hooked)
        try:
            with nullcontext() if self._unwatched else self.memory, self:
                return backward(loss, seed, inputs)
        finally:
            self._in_backward = self._unwatched = False

    def call(self, func: Any, args: tuple, kwargs: dict) -> Any:
        for tensor in tensors_in((*args, *kwargs.values())):
            if isinstance(tensor, nn.Parameter):
                self._note_read(tensor)
        self._hooked = self._hooked or func in _HOOKS
        if self._unwatched:  # A checkpoint is running its layers again.
            with self.memory:
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _note_read(self, weight: Tensor) -> None:
        if not self._in_backward:
            self._read.add(id(weight))
        elif id(weight) not in self._read and memory_id(weight) not in self._params:
            raise ValueError(
                "A checkpoint ran its layers again after functional_call had returned, on the "
                "model's own weights and not on `params`, which would give wrong gradients. Turn "
                "checkpointing off and set microbatch_size, or pass the model's own parameters "
                "and step them in place, with fo.fuse(tx, donate=True)."
            )


def graph(loss: Tensor) -> set[Any]:
    seen: set[Any] = set()
    pending = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(source for source, _ in node.next_functions)
    return seen

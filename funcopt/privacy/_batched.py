"""Run a one-example loss on a whole batch, so that one backward pass gives every gradient.

The loss runs under `vmap`, and each leaf enters it expanded along the batch, which copies nothing.
Whatever the loss does with a leaf, autograd then gives one gradient for each example. A layer in
`TAPS` takes a short cut: it computes with the detached leaf, and records factors. The two routes
add up, so a use that no tap knows is slower, and never missed. Nothing is traced or cached.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcopt._base.compat import privacy as compat
from funcopt.privacy._factors import ExampleGradients
from funcopt.privacy._guards import Guard
from funcopt.privacy._memory import Memory
from funcopt.privacy._recurrent import RECURRENT
from funcopt.privacy._taps import TAPS

_OPENED: dict[Callable, Callable] = {
    F.multi_head_attention_forward: compat.without_override(F.multi_head_attention_forward),
    **RECURRENT,
}
_TRANSPOSES = {
    *(torch.t, Tensor.t, torch.transpose, Tensor.transpose, torch.permute, Tensor.permute),
    *(Tensor.T.__get__, Tensor.mT.__get__),  # type: ignore[attr-defined]
}
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class Leaf(NamedTuple):
    """A leaf, or its transpose, as the loss holds it. Holding `seen` keeps its `id` in use."""

    seen: Tensor
    value: Tensor
    gradients: ExampleGradients
    transposed: bool = False


class Diverged(Exception):
    """The examples of a batch take different sides of an `if`."""

    def __init__(self, taken: Tensor) -> None:
        super().__init__("the loss takes too many different branches")
        self.taken = taken


class Batched(Guard):
    """One forward pass over `size` examples. Create it inside the `vmap`."""

    def __init__(self, memory: Memory, size: int, anchor: Tensor, leaves: list[Leaf]) -> None:
        super().__init__(memory)
        self.size = size
        self.anchor = anchor
        self.level = compat.transform_level() or 0
        self._leaves = {id(leaf.seen): leaf for leaf in leaves if leaf.value.is_floating_point()}
        self._discrete_is_input = True
        self.branched = False

    def is_innermost(self) -> bool:
        """False while the loss is inside a `torch.func` transform of its own."""
        return compat.transform_level() == self.level

    def leaf(self, tensor: object) -> Leaf | None:
        return self._leaves.get(id(tensor)) if self.is_innermost() else None

    def stack(self, tensor: Tensor) -> Tensor:
        return compat.stack_examples(tensor, self.level, self.size)

    def split(self, tensor: Tensor) -> Tensor:
        return compat.split_examples(tensor, self.level)

    def call(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if func in _OPENED:
            with self:
                return _OPENED[func](*args, **kwargs)
        if func in TAPS and (result := TAPS[func](self, *args, **kwargs)) is not NotImplemented:
            return result
        if func is Tensor.__bool__ and compat.is_batched(args[0]) and self.is_innermost():
            return self._branch(args[0])
        if func == _REQUIRES_GRAD and compat.is_batched(args[0]):
            return compat.needs_gradient(args[0])  # So that the loss branches as in a loop.
        result = func(*args, **kwargs)
        if func in _TRANSPOSES and args and torch.is_grad_enabled():
            self._follow_transpose(args[0], result)
        if self._discrete_is_input:
            self._watch_discrete(func, (*args, *kwargs.values()), result)
        return result

    def _follow_transpose(self, source: Tensor, result: Tensor) -> None:
        leaf = self.leaf(source)
        if leaf and source.dim() == 2 and result.stride() != source.stride():
            self._leaves[id(result)] = leaf._replace(seen=result, transposed=not leaf.transposed)

    def _watch_discrete(self, func: Any, arguments: tuple, result: Any) -> None:
        """Notice when an integer or a boolean is made from a float, or drawn at random."""
        name = getattr(func, "__name__", "")
        made = arguments[0] if name == "__setitem__" else result
        for tensor in made if isinstance(made, tuple) else (made,):
            if compat.is_batched(tensor) and not tensor.is_floating_point():
                from_float = any(compat.is_batched(x) and x.is_floating_point() for x in arguments)
                if from_float or name.startswith(("rand", "bernoulli", "multinomial", "geometric")):
                    self._discrete_is_input = False

    def _branch(self, condition: Tensor) -> bool:
        """Decide an `if` on integer or boolean inputs, such as a check of an attention mask.

        Examples that disagree are run again in groups. That would bias a random condition, and
        anything that came from a float may have been through dropout.
        """
        if condition.is_floating_point() or not self._discrete_is_input:
            raise NotImplementedError("the loss has data-dependent control flow")
        self.branched = True
        taken = self.stack(condition).reshape(self.size).bool()
        count = int(taken.sum())
        if 0 < count < self.size:
            raise Diverged(taken)
        return count > 0

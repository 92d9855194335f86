"""A step as a function of a list of tensors, and what `vmap` and reverse mode make of one.

Each is torch code round the step as it is written, and is traced and planned like any other.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat import transforms as _levels
from funcopt._core.dispatch import Function
from funcopt._engine.runtime import members
from funcopt._engine.runtime.treedefs import TreeDef
from funcopt._engine.trace.plainly import in_place, inputs_behind

Flags = tuple[bool, ...]
Results = tuple[list[Tensor], Any]  # and a note, which is the same at each run of one trace


class Operator:
    """`operator(chain_with, tensors)` gives `Results`. `chain_with(tensors)` makes the chain."""

    title = ""

    def __init__(self) -> None:
        self._derived: dict[Any, Operator] = {}

    def derived(self, *key: Any) -> "Operator":
        """`key[0](self, *key[1:])`. It is made once, since the cache knows it by identity."""
        return self._derived.get(key) or self._derived.setdefault(key, key[0](self, *key[1:]))

    def __call__(self, chain_with: Callable[..., Any], tensors: Sequence[Tensor]) -> Results:
        raise NotImplementedError


class Flat(Operator):
    """A function of trees like `treedef`, whose leaves are `fixed` where they are no tensors.

    Its note has the results' treedef, their fixed leaves, and where to pick each leaf from among
    the inputs, the outputs and those. A leaf that the step passes on is no output.
    """

    title = "the step"

    def __init__(self, function: Function, treedef: TreeDef, fixed: dict[int, Any]) -> None:
        super().__init__()
        self.function, self.treedef, self.fixed = function, treedef, fixed

    def __call__(self, chain_with: Callable[..., Any], tensors: Sequence[Tensor]) -> Results:
        rest, function, fixed = iter(tensors), self.function, self.fixed
        leaves = [fixed[i] if i in fixed else next(rest) for i in range(self.treedef.size)]
        *trees, own = self.treedef.build(leaves)
        results = function.run(chain_with(own), *trees)
        treedef, olds = TreeDef(results), TreeDef(given := (trees[function.succeeds], trees[2]))
        by_path, news = dict(zip(olds.paths(), olds.leaves(given))), treedef.leaves(results)
        places = {id(x): k for k, x in enumerate(tensors)}
        picks = {
            i: places[id(x)]
            for i, (path, x) in enumerate(zip(treedef.paths(), news))
            if isinstance(x, Tensor) and by_path.get(path) is x
        }
        made = [i for i, x in enumerate(news) if isinstance(x, Tensor) and i not in picks]
        others = [i for i, x in enumerate(news) if not isinstance(x, Tensor)]
        picks |= {i: k for k, i in enumerate(made + others, len(tensors))}
        outputs = [news[i] for i in made]
        if function.donates:
            targets = pytrees.flatten(results)[1].unflatten(members.targets(tuple(trees), results))
            outputs = in_place(outputs, [*map(treedef.leaves(targets).__getitem__, made)])
        return outputs, (treedef, [news[i] for i in others], [picks[i] for i in range(len(news))])


class Vmapped(Operator):
    """`inner` for each member, along the first axis. Its note says which results are `batched`."""

    def __init__(self, inner: Operator, batched: Flags) -> None:
        super().__init__()
        self._inner, self._batched, self.title = inner, batched, f"vmap of {inner.title}"

    def __call__(self, chain_with: Callable[..., Any], tensors: Sequence[Tensor]) -> Results:
        pairs = list(zip(tensors, self._batched))
        with _levels.vmap_level(next(len(x) for x, own in pairs if own)) as level:
            given = [_levels.batched(x, 0, level) if own else x for x, own in pairs]
            outputs, note = self._inner(chain_with, given)
            found = [_levels.unbatched(x, level) for x in outputs]
        outputs = [x.movedim(axis, 0) if axis else x for x, axis in found]
        return outputs, (note, [axis is not None for _, axis in found])


class Forward(Operator):
    """`inner`, with a note of the results that have a derivative by the `wanted` inputs, and of the
    inputs that it takes to work that out."""

    def __init__(self, inner: Operator, wanted: Flags) -> None:
        super().__init__()
        self._inner, self._wanted, self.title = inner, wanted, inner.title

    def __call__(self, chain_with: Callable[..., Any], tensors: Sequence[Tensor]) -> Results:
        with _levels.grad_level(tensors, self._wanted) as (level, given):
            outputs, note = self._inner(chain_with, given)
            tracked = [_levels.level_of(x) == level and x.requires_grad for x in outputs]
            needed = inputs_behind(outputs, tensors)
            return [_levels.untracked(x, level) for x in outputs], (note, tracked, needed)


class Backward(Operator):
    """From `inner`'s inputs, and the cotangents that are `given`, the gradients of the `wanted`.

    Its note picks each from among the inputs and the outputs, or is None for it.
    """

    def __init__(self, inner: Operator, wanted: Flags, given: Flags) -> None:
        super().__init__()
        self._inner, self._wanted, self._given = inner, wanted, given
        self.title = f"the backward of {inner.title}"

    def __call__(self, chain_with: Callable[..., Any], tensors: Sequence[Tensor]) -> Results:
        count, records = len(self._wanted), torch.is_grad_enabled()
        with _levels.grad_level(tensors[:count], self._wanted) as (level, given):
            outputs = [x for x, own in zip(self._inner(chain_with, given)[0], self._given) if own]
            wanted = [x for x, own in zip(given, self._wanted) if own]
            found = _levels.gradients(outputs, tensors[count:], wanted, records)
            found = [x if x is None else _levels.untracked(x, level) for x in found]
        places = {id(x): k for k, x in enumerate(tensors)}
        made = {id(x): x for x in found if x is not None and id(x) not in places}
        places |= {key: k for k, key in enumerate(made, len(tensors))}
        return list(made.values()), [places.get(id(x)) for x in found]

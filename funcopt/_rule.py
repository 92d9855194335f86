"""The extension point: a formula on one leaf, from which every path is derived."""

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from funcopt import _leafwise, _numerics, _shaped, _trees, _validate
from funcopt._core import BaseStage, Context
from funcopt._descriptions import field_of, fields_of, is_on_cpu
from funcopt._per_element import is_per_element
from funcopt._properties import UNSTATED, Properties
from funcopt._sharding import layout as _layout
from funcopt._trees import Tree
from funcopt._whole_numbers import WholeNumbers


class Rule(BaseStage):
    """A stage written as a formula on one leaf. It is fused, sharded and translated as it stands.

    Subclass it as a frozen dataclass of hyperparameters and write `update_leaf`, which may reduce,
    reshape and multiply matrices. The base class passes over None gradients, does the arithmetic in
    at least float32, keeps the state's dtypes and counts the steps.

    Attributes:
        State: A `NamedTuple` class. A field named `count`, or one that `describe` calls a counter,
            holds the number of steps taken. Each other field holds a tensor for every parameter,
            and is called a slot.
        properties: What the rule is, as `Properties`. By default it promises nothing.
        needs_params: Whether `update_leaf` reads `param`. If not, it gets None.
        elementwise: Inferred if it is None. True promises that each element of a result depends
            only on the same element of the inputs, which spares an eager step on DTensors a trial.
            False runs the formula as written at every step, on whole tensors, with no trace.

    >>> from dataclasses import dataclass
    >>> from typing import NamedTuple
    >>> class SignState(NamedTuple):
    ...     average: object
    >>> @dataclass(frozen=True)
    ... class SignOfAverage(fo.Rule):
    ...     decay: float = 0.9
    ...     State = SignState
    ...
    ...     def update_leaf(self, grad, param, shared, average):
    ...         average = self.decay * average + (1 - self.decay) * grad
    ...         return average.sign(), average
    >>> tx = fo.chain(SignOfAverage(), fo.scale_by_learning_rate(0.5))
    >>> params = {"w": torch.zeros(2)}
    >>> fo.step(tx, params, {"w": torch.tensor([3.0, -4.0])}, tx.init(params))[0]
    {'w': tensor([-0.5000,  0.5000])}
    """

    elementwise: ClassVar[bool | None] = None
    properties = UNSTATED

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        fields = getattr(cls.State, "_fields", ())
        kinds = [field_of(cls.State, name).kind for name in fields]
        described = [x.kind for x in getattr(cls.State, "_described", {}).values()]
        if kinds.count("counter") > 1 or not set(described) <= {"slot", "counter", "record"}:
            raise TypeError(
                f"{cls.__name__}.State has fields of the kinds {kinds}. A Rule keeps one counter, "
                "and slots or records for each leaf. For more, write a GradientTransformation."
            )
        if isinstance(stated := cls.properties, Properties):
            promises = {"keeps_bound": stated.keeps_bound, "keeps_updates": stated.keeps_updates}
            if "properties" not in vars(cls) and "update_leaf" in vars(cls):
                promises = dict.fromkeys(promises)  # they were made of another formula
            if set(kinds) - {"counter", "record"}:  # it remembers gradients
                promises = {name: bool(kept) for name, kept in promises.items()}
            cls.properties = dataclasses.replace(stated, **promises)  # type: ignore[arg-type]

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        """The formula. Returns `(update, *new_slots)`, or just the update if there are no slots.

        It must be pure. `fuse` traces it once, so a Python value that it reads is fixed from then
        on; keep one that changes in a 0-d tensor.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update_leaf.")

    def shared(self, count: Any) -> Any:
        """Scalars worked out once a step for all leaves, as any tree. By default, `count`.

        `count` is an int32 tensor that is 1 on the first step, or None if `State` has no
        counter. Floating tensors in the result reach `update_leaf` in the leaf's precision.
        """
        return count

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        """The first value of a slot: by default zeros like `param`, in `slot_dtype`."""
        dtype = self.slot_dtype(name) or _numerics.working_dtype(param.dtype)
        return torch.zeros_like(param, dtype=dtype)

    def slot_dtype(self, name: str) -> torch.dtype | None:
        """The dtype in which a slot is stored. None means the leaf's, but at least float32."""
        return None

    @property
    def _minds_none(self) -> bool:  # type: ignore[override]
        return self.elementwise is False or type(self)._update is not Rule._update

    def _counter(self) -> str | None:
        counters = fields_of(self.State, "counter")
        return counters[0] if counters else None

    def _slot_names(self) -> list[str]:
        counter = self._counter()
        return [name for name in self.State._fields if name != counter]

    def _init(self, params: Tree) -> Tree:
        leaves, spec = _trees.flatten(params)
        fields = {}
        for name in self.State._fields:
            if name == self._counter():
                fields[name] = _numerics.zero_count(
                    "cpu" if is_on_cpu(self.State, name) else _numerics.device_of(leaves)
                )
            else:
                column = [self._first_slot(name, param) for param in leaves]
                fields[name] = _trees.unflatten(spec, column)
        return self.State(**fields)

    def _first_slot(self, name: str, param: Any) -> Any:
        if not _numerics.is_inexact(param):
            return _trees.MaskedNode()
        slot = self.init_slot(name, param)
        slot = slot.clone() if slot is param else slot
        return _layout.beside_leaf(slot, param) if self.elementwise is None else slot

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        names = self._slot_names()
        slots = [self._checked_slots(state, name, grads, spec) for name in names]
        weights = _trees.leaves(params) if self.needs_params else [None] * len(grads)
        fields: dict[Any, Any] = {}
        if (counter := self._counter()) is not None:
            fields[counter] = _numerics.safe_increment(getattr(state, counter))
        shared = self.shared(fields.get(counter))
        results = self._results(shared, grads, weights, *slots)
        for name, new, old in zip(names, results[1:], slots):
            fields[name] = _trees.unflatten(spec, _leafwise.overlay(new, old))
        return _trees.unflatten(spec, results[0]), self.State(**fields)

    def _results(self, shared: Any, *columns: list[Any]) -> list[list[Any]]:
        """The columns of the updates and of each slot, from those of `update_leaf`'s tensors."""
        counter = self._counter()
        on_cpu = counter is not None and is_on_cpu(self.State, counter)
        beside, like = once_per_kind(shared, on_cpu), [0, *range(2, len(columns))]

        def on_leaf(grad: Tensor, param: Any, *slots: Tensor) -> list[Tensor]:
            return self._apply(beside(grad), grad, param, *slots)

        if self.elementwise:
            return _leafwise.map_rows(on_leaf, len(like), *columns)
        rows = _leafwise.rows_of(columns)
        found: list[Any] = [None] * len(rows)
        why = "has `elementwise = False`"
        if self.elementwise is None:
            why = "needs whole leaves, which go to one rank each"
            if (trace := _leafwise.tracer()) is not None:
                found = trace.map_leaves(on_leaf, like, _leafwise.placed_rows(columns))
            else:
                found = [
                    _leafwise.apply_locally(on_leaf, row) if row and self._is_local(row) else None
                    for row in _leafwise.placed_rows(columns)
                ]
        results = _leafwise.columns_of(found, len(like))
        rest = [grad if done is None else None for grad, done in zip(columns[0], found)]
        if all([grad is None for grad in rest]):
            return results
        wholes = _shaped.map_whole(
            lambda shared, grad, *rest: self._apply(_beside(shared, grad, on_cpu), grad, *rest),
            like,
            rest,
            *columns[1:],
            shared=shared,
            reason=f"{type(self).__name__} {why}",
        )
        return [_leafwise.overlay(*pair) for pair in zip(results, wholes)]

    def _is_local(self, row: Any) -> bool:
        """Whether the formula is right on this rank's part of a row."""
        grad = row[0]
        if not any([_layout.is_sharded(x) for x in row]):
            return True
        if not all([x is None or (_layout.is_sharded(x) and x.shape == grad.shape) for x in row]):
            return False
        dtypes = [
            x if x is None else grad.dtype if _numerics.is_inexact(x) else x.dtype for x in row
        ]
        return is_per_element(self, grad.ndim, grad.device, *dtypes)

    def _checked_slots(self, state: Any, name: str, grads: list[Any], spec: Any) -> list[Any]:
        shaped = type(self).init_slot is not Rule.init_slot
        same_shape = not shaped if self.elementwise is None else self.elementwise
        column = _validate.slots(state, name, grads, spec, same_shape=same_shape)
        if self.slot_dtype(name) is None:
            for index, (slot, grad) in enumerate(zip(column, grads)):
                if (
                    grad is not None
                    and slot.dtype != grad.dtype
                    and _numerics.is_inexact(slot)
                    and _numerics.is_double(slot.dtype) != _numerics.is_double(grad.dtype)
                ):
                    differs = f"is {slot.dtype}", f"is {grad.dtype}"
                    raise _validate.slot_error(name, spec, index, differs)
        return column

    def _apply(self, shared: Any, grad: Tensor, param: Any, *slots: Tensor) -> list[Tensor]:
        weight = None if param is None else _numerics.promote(param)
        arguments: Any = grad, weight, shared, *[_for(slot, grad) for slot in slots]
        whole = None if all([_numerics.is_inexact(slot) for slot in slots]) else WholeNumbers()
        try:
            if whole is None:
                results = self.update_leaf(*arguments)
            else:
                with whole:
                    results = self.update_leaf(*arguments)
        except (TypeError, AttributeError) as error:
            given = "a tensor" if self.needs_params else "None unless `needs_params = True`"
            error.add_note(
                f"{type(self).__name__}.update_leaf gets grad, param ({given}), shared, and then "
                f"the slots of its `State`: {self._slot_names()}."
            )
            raise
        results = (results,) if isinstance(results, Tensor) else results
        if not isinstance(results, (tuple, list)) or len(results) != 1 + len(slots):
            count = f"{len(results)} values" if isinstance(results, (tuple, list)) else results
            raise ValueError(
                f"{type(self).__name__}.update_leaf returned {count}. It must return the update "
                f"and then the slots {self._slot_names()}."
            )
        kept = [self._stored(results[0], grad.dtype, 0)]
        for place, (new, old) in enumerate(zip(results[1:], slots), 1):
            if self.elementwise is None and new.shape != old.shape:
                raise ValueError(
                    f"{type(self).__name__}.update_leaf changed the slot "
                    f"`{self._slot_names()[place - 1]}` from the shape {tuple(old.shape)} to "
                    f"{tuple(new.shape)}, in {_place_of(type(self).update_leaf)}. Keep its shape, "
                    "as with keepdim=True, or give it this one in `init_slot`."
                )
            exact = whole is not None and whole.has(new) and not new.is_complex()
            new = new.to(old.dtype) if exact else self._stored(new, old.dtype, place)
            for other in (grad, param, *kept):
                if new is other:  # a state never shares memory with what goes in or comes out
                    new = new.clone()
            kept.append(new)
        return kept

    def _stored(self, result: Tensor, dtype: torch.dtype, place: int) -> Tensor:
        """One of `update_leaf`'s results in its dtype, which may only round it."""
        if result.dtype == dtype:
            return result
        if not _numerics.loses_kind(result.dtype, dtype):
            return result.to(dtype)
        lost = "imaginary part" if result.is_complex() else "fraction"
        where, remedy = "the update", "Return its real part."
        if place:
            where = f"the slot `{self._slot_names()[place - 1]}`"
            remedy = (
                "Give the slot a dtype that holds it (`slot_dtype`, `init_slot`, or an argument "
                f"such as `mu_dtype`), or convert the result with .to({dtype})."
            )
        raise TypeError(
            f"{type(self).__name__}.update_leaf returned {result.dtype} for {where}, which is "
            f"{dtype} and would drop the {lost}. {remedy}"
        )


def _place_of(function: Any) -> str:
    code = inspect.unwrap(function).__code__
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"


def _for(slot: Tensor, grad: Tensor) -> Tensor:
    """A stored slot in the precision of the arithmetic."""
    if slot.dtype == grad.dtype or not _numerics.is_inexact(slot):
        return slot
    return slot.to(grad.dtype if slot.is_complex() else _numerics.real_dtype(grad.dtype))


def _beside(shared: Any, leaf: Tensor, on_cpu: bool) -> Any:
    """With `on_cpu`, flags and counts stay there, for `cond`."""
    scalars, spec = _trees.flatten(shared)
    stays = [on_cpu and not _numerics.is_inexact(x) for x in scalars]
    moved = [x if stay else _numerics.beside(x, leaf) for x, stay in zip(scalars, stays)]
    return _trees.unflatten(spec, moved)


def once_per_kind(shared: Any, on_cpu: bool = False) -> Callable[[Tensor], Any]:
    """A function that gives a tree of scalars in a leaf's precision and on its device."""
    prepared: dict[Any, Any] = {}

    def beside(leaf: Tensor) -> Any:
        kind = (leaf.dtype, leaf.device)
        if kind not in prepared:
            prepared[kind] = _beside(shared, leaf, on_cpu)
        return prepared[kind]

    return beside


class PerElement(Rule):
    """The base of the built-in rules."""

    elementwise = True

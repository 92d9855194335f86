"""The extension point: a formula on one leaf, from which every path is derived."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.compat.engine import alone
from funcopt._base.descriptions import (
    field_of,
    fields_of,
    is_on_cpu,
    is_unbiased,
    is_whole,
)
from funcopt._base.pytrees import Tree
from funcopt._core import narrow, own_counts, ownership, shards, sharing
from funcopt._core.properties import PROMISES, UNSTATED, Properties
from funcopt._core.protocol import BaseStage, Context
from funcopt._core.recipes import changed
from funcopt._core.whole_numbers import WholeNumbers
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise, _validate

# For each slot, the length of its list or None; or just None if no slot is a list.
Form: TypeAlias = tuple[int | None, ...] | None


class Rule(BaseStage):
    """A stage written as a formula on one leaf. It is fused, sharded and translated as it stands.

    Subclass it as a frozen dataclass of hyperparameters and write `update_leaf`, which may reduce,
    reshape and multiply matrices. The base class passes over None gradients, does the arithmetic in
    at least float32, keeps the state's dtypes and counts the steps.

    Attributes:
        State: A `NamedTuple` class. A field named `count`, or one that `describe` calls a counter,
            holds the number of steps taken. Each other field holds a tensor for every parameter,
            or a list of them, and is called a slot.
        properties: What the rule is, as `Properties`. By default it promises nothing.
        needs_params: Whether `update_leaf` reads `param`. If not, it gets None.
        needs_real: Whether `init` refuses a complex parameter.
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
    needs_real: ClassVar[bool] = False
    properties = UNSTATED

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        fields = getattr(cls.State, "_fields", ())
        kinds = [field_of(cls.State, name).kind for name in fields]
        described = [x.kind for x in getattr(cls.State, "_described", {}).values()]
        if kinds.count("counter") > 1 or not set(described) <= {"slot", "counter", "record"}:
            raise TypeError(
                f"{cls.__name__}.State has fields of the kinds {kinds}. A Rule keeps one counter, "
                "and slots or records for each leaf. For more, write a Stage."
            )
        if isinstance(stated := cls.properties, Properties):
            promises = {name: getattr(stated, name) for name in PROMISES}
            if "properties" not in vars(cls) and "update_leaf" in vars(cls):
                promises = dict.fromkeys(promises)  # they were made of another formula
            if set(kinds) - {"counter", "record"}:  # it remembers gradients
                for name in ("keeps_bound",) if stated.tracks_params else PROMISES[:2]:
                    promises[name] = bool(promises[name])
            cls.properties = dataclasses.replace(stated, **promises)  # type: ignore[arg-type]

    if TYPE_CHECKING:  # so that a subclass may name its slots

        def update_leaf(self, *args: Any, **kwargs: Any) -> Any: ...

    else:

        def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
            """The formula. Returns `(update, *new_slots)`, or just the update if it has no slots.

            It must be pure. `fuse` traces it again when a Python value that it reads changes, so
            keep one that changes at every step in a 0-d tensor.
            """
            raise NotImplementedError(f"{type(self).__name__} must define update_leaf.")

    def shared(self, count: Any) -> Any:
        """Scalars worked out once a step for all leaves, as any tree. By default, `count`.

        `count` is an int32 tensor that is 1 on the first step, or None if `State` has no
        counter. Floating tensors in the result reach `update_leaf` in the leaf's precision. Under
        `Optimizer`, a rule with slots gives a leaf that has missed steps those of its own count.
        """
        return count

    def init_slot(self, name: str, param: Tensor) -> Any:
        """The first value of a slot: by default zeros like `param`, in `slot_dtype`."""
        dtype = self.slot_dtype(name) or numerics.working_dtype(param.dtype)
        return torch.zeros_like(param, dtype=dtype)

    def slot_dtype(self, name: str) -> torch.dtype | None:
        """The dtype in which a slot is stored. None means the leaf's, but at least float32."""
        return None

    def slot_decay(self, name: str) -> float | Tensor | None:
        """The decay of a slot that is a moving average, or None if that is not known.

        A rule with a counter rounds a 16-bit slot without bias, so that it never stands still. If
        this is a number up to 0.9, it rounds to the nearest.
        """
        return None

    def for_leaves(self, params: Tree) -> Tree:
        """A tree like `params` of copies of this rule, if a setting differs from leaf to leaf.

        Each leaf's `init_slot`, `update_leaf` and `cost` are then those of its copy, which
        `dataclasses.replace` makes. `shared` is this rule's. The answer may depend on names and
        shapes, and leaves that get the same copy share a trace. None gives all leaves this rule.
        """
        return None

    def cost(self, shape: torch.Size) -> float:
        """The work on a leaf of this shape, by which ranks share out whole leaves.

        By default it is that of multiplying a matrix by its transpose.
        """
        return shape.numel() * min(shape, default=1)

    def travels_as(self, leaf: Tensor) -> torch.dtype | None:
        """The dtype in which a whole leaf's gradient and update go between ranks, if not its own.

        It may depend on the leaf's dtype, shape and device. Round both to it in `update_leaf`, so
        that the result is the same in one process.
        """
        return None

    def _rules(self, tree: Tree, spec: Any) -> tuple[list["Rule"], list[int]]:
        """The distinct copies that run, and each leaf's place among them."""
        if (given := self.for_leaves(tree)) is None:
            return [self], [0] * spec.num_leaves
        rules: list[Any] = [self]
        places = []
        for index, rule in enumerate(pytrees.line_up(spec, given, "for_leaves(params)")):
            if rule is not None and type(rule) is not type(self):
                raise TypeError(
                    f"{type(self).__name__}.for_leaves gave {rule!r} for "
                    f"{pytrees.leaf_name('params', spec, index)}. Give a copy of the rule, from "
                    "dataclasses.replace, or use `partition` for stages of different kinds."
                )
            known = [k for k, x in enumerate(rules) if x is rule or rule is None]
            places.append(known[0] if known else len(rules))
            rules += [] if known else [rule]
        return rules, places

    def _shown(self) -> dict[str, Any]:
        is_traced = self.elementwise is not False and type(self)._update is Rule._update
        return {"per_leaf": True, "skips_none": is_traced}

    def _counter(self) -> str | None:
        counters = fields_of(self.State, "counter")
        return counters[0] if counters else None

    def _slot_names(self) -> list[str]:
        counter = self._counter()
        return [name for name in self.State._fields if name != counter]

    def _init(self, params: Tree) -> Tree:
        leaves, spec = pytrees.flatten(params)
        for index, leaf in enumerate(leaves if self.needs_real else ()):
            if leaf is not None and leaf.is_complex():
                raise TypeError(
                    f"{pytrees.leaf_name('params', spec, index)} is complex, but {self!r} needs "
                    "real leaves. Wrap the optimizer in contrib.split_real_and_imaginary."
                )
        fields, (rules, places) = {}, self._rules(params, spec)
        spread, homes = [] if self.elementwise else ownership.owned_fields(self.State), {}
        if spread:
            group = self.properties.replicas if self.properties.shards_state else None
            homes = ownership.homes(leaves, lambda i: rules[places[i]].cost(leaves[i].shape), group)
        for name in self.State._fields:
            if name == self._counter():
                fields[name] = numerics.zero_count(
                    "cpu" if is_on_cpu(self.State, name) else numerics.device_of(leaves)
                )
            else:
                column = [
                    rules[k]._first_slot(name, param, homes.get(i) if name in spread else None)
                    for i, (k, param) in enumerate(zip(places, leaves))
                ]
                fields[name] = pytrees.unflatten(spec, column)
        return self.State(**fields)

    def _first_slot(self, name: str, param: Any, home: ownership.Home | None) -> Any:
        if not numerics.is_inexact(param):
            return pytrees.MaskedNode()

        def kept(slot: Tensor) -> Tensor:
            if not isinstance(slot, Tensor) and self.elementwise is None:
                raise TypeError(
                    f"{type(self).__name__}.init_slot returned a {type(slot).__name__} for "
                    f"`{name}`. Return a tensor, such as param.new_zeros(()), or a list of them."
                )
            slot = slot.clone() if slot is param else _layout.summed(slot)
            inferred = self.elementwise is None and not is_whole(self.State, name)
            return _layout.sharded_like_leaf(slot, param) if inferred else slot

        make = functools.partial(self.init_slot, name, param)
        first = make() if home is None else home.slot(make, param)
        return [kept(x) for x in first] if isinstance(first, list) else kept(first)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = pytrees.flatten(updates)
        names = self._slot_names()
        slots = [self._checked_slots(state, name, grads, spec) for name in names]
        weights = pytrees.leaves(params) if self.needs_params else [None] * len(grads)
        fields: dict[Any, Any] = {}
        apart = None
        if (counter := self._counter()) is not None:
            fields[counter] = numerics.safe_increment(count := getattr(state, counter))
            if (own := own_counts.beside(count)) is not None:
                apart = own.shared(self, updates)
        shared, scalars = (self.shared(fields.get(counter)), []) if apart is None else apart
        slow = [x for name, x in zip(names, slots) if narrow.is_slow(self.slot_decay(name))]
        if counter is not None and any([numerics.is_narrow(x) for own in slow for x in own]):
            shared = narrow.Phased(shared, narrow.phase(fields[counter]))
        rules, places = self._rules(updates if params is None else params, spec)
        try:
            rows = self._results(rules, places, shared, grads, weights, *slots, *scalars)
            results = pytrees.unzip(rows, 1 + len(names))
        except (RuntimeError, ValueError, IndexError):
            for name, column in zip(names, slots):
                for k, rule in enumerate(rules):
                    rule._check_shapes(name, column, _at(k, places, grads), spec)
            raise
        for name, new, old in zip(names, results[1:], slots):
            fields[name] = pytrees.unflatten(spec, pytrees.overlay(new, old))
        return pytrees.unflatten(spec, results[0]), self.State(**fields)

    def _results(
        self, rules: list["Rule"], places: list[int], shared: Any, *columns: list[Any]
    ) -> list[Any]:
        """The update and the new slots for each leaf, from columns of `update_leaf`'s tensors."""
        counter = self._counter()
        on_cpu = counter is not None and is_on_cpu(self.State, counter)
        scalars = numerics.per_kind(lambda leaf: _scalars_for(shared, leaf, on_cpu))

        def on_leaf(kind: tuple[int, Form], *row: Any) -> list[Tensor]:
            return rules[kind[0]]._apply(scalars(row[0]), kind[1], *row)

        if self.elementwise and len(rules) == 1:
            return _leafwise.map_rows(
                lambda *row: self._apply(scalars(row[0]), None, *row), *columns
            )
        traced = self.elementwise is not False and self.properties.replicas is None
        nested: Any = _leafwise.placed_rows(columns) if traced else _leafwise.rows_of(columns)
        forms = [None if row is None else _form_of(row[2:]) for row in nested]
        rows = [
            row if form is None else (*row[:2], *_flat(row[2:])) for row, form in zip(nested, forms)
        ]
        kinds = list(zip(places, forms))
        found: list[Any] = [None] * len(rows)
        # A row with an owned slot goes to its owner, whatever the formula.
        free = [None if row is None or any(map(_layout.is_owned, row)) else row for row in rows]
        if self.elementwise is not False and (trace := _leafwise.tracer()) is not None:
            found = trace.map_leaves(on_leaf, kinds, free) if traced else found
            rest = [row if done is None else None for row, done in zip(rows, found)]
            name, terms = type(self).__name__, self._terms(rules, kinds, rows)
            found = pytrees.overlay(found, trace.map_whole(name, on_leaf, kinds, rest, terms))
        elif traced:
            for k, rule in enumerate(rules):
                on_shards = shards.map_shards(rule, scalars, forms, _at(k, places, free))
                found = pytrees.overlay(on_shards, found)
            for index, (kind, row) in enumerate(zip(kinds, rows)):
                if row is not None and not any([_layout.is_sharded(x) for x in row]):
                    found[index] = on_leaf(kind, *row)
        rest = [row if done is None else None for row, done in zip(rows, found)]
        if any([row is not None for row in rest]):
            on_wholes = self._on_whole_leaves(rules, shared, on_cpu, kinds, rest)
            found = pytrees.overlay(found, on_wholes)
        forms = [_without(shared, form) for form in forms]
        return [
            row if form is None else [row[0], *_nested(form, row[1:])]
            for row, form in zip(found, forms)
        ]

    def _terms(self, rules: list["Rule"], kinds: Any, rows: Any) -> sharing.Terms:
        def travels_as(index: int) -> Any:
            dtype = rules[kinds[index][0]].travels_as(grad := rows[index][0])
            is_dtype = isinstance(dtype, torch.dtype)
            if dtype is not None and (not is_dtype or numerics.loses_kind(grad.dtype, dtype)):
                raise TypeError(
                    f"{type(self).__name__}.travels_as returned {dtype!r} for a {grad.dtype} leaf. "
                    "Return None, or a dtype that only rounds it."
                )
            return dtype

        def cost(index: int) -> float:
            return rules[kinds[index][0]].cost(rows[index][0].shape)

        return sharing.Terms(cost, travels_as, self.properties.replicas)

    def _on_whole_leaves(
        self, rules: list["Rule"], shared: Any, on_cpu: bool, kinds: Any, rows: Any
    ) -> list[Any]:
        def run(shared: Any, fields: list[dict[str, Tensor]], rows: Any) -> list[Any]:
            # Under `fuse`, a hyperparameter that was injected is a tensor of the trace.
            real = [
                rule
                if all([x is getattr(rule, k) for k, x in own.items()])
                else changed(rule, **own)
                for rule, own in zip(rules, fields)
            ]

            def on_leaf(index: int, *row: Any) -> list[Tensor]:
                place, form = kinds[index]
                results = real[place]._apply(_scalars_for(shared, row[0], on_cpu), form, *row)
                return [
                    *results,
                    *row[len(results) + 1 :],
                ]  # a leaf's own scalars go back as they came

            terms = self._terms(real, kinds, rows)
            return sharing.map_whole(on_leaf, terms, (shared, fields), rows)

        why = "makes a tensor whose shape depends on values, or reads them on whole leaves"
        why = why if self.elementwise is None else "has `elementwise = False`"
        fields = [
            {name: x for name, x in compat.attributes(rule).items() if isinstance(x, Tensor)}
            for rule in rules
        ]
        return _leafwise.callback(f"{type(self).__name__} {why}", run, shared, fields, rows)

    def _check_shapes(self, name: str, column: list[Any], grads: list[Any], spec: Any) -> None:
        """After a failure, see whether a slot was made for a parameter of another shape."""
        for index, (slot, grad) in enumerate(zip(column, grads)):
            if grad is None or compat.is_compiling():
                continue
            try:
                with alone():
                    first = self.init_slot(
                        name, torch.empty(grad.shape, dtype=grad.dtype, device="meta")
                    )
            except (RuntimeError, ValueError, IndexError):
                return
            has, needs = ([tuple(x.shape) for x in _flat([slot])] for slot in (slot, first))
            if has != needs:
                raise _validate.slot_error(name, spec, index, (f"holds {has}", f"needs {needs}"))

    def _checked_slots(self, state: Any, name: str, grads: list[Any], spec: Any) -> list[Any]:
        shaped = type(self).init_slot is not Rule.init_slot
        same_shape = not shaped if self.elementwise is None else self.elementwise
        column = _validate.slots(state, name, grads, spec, same_shape=same_shape)
        if self.slot_dtype(name) is None:
            for index, (slot, grad) in enumerate(zip(column, grads)):
                slot = slot[0] if isinstance(slot, list) and slot else slot
                if (
                    grad is not None
                    and numerics.is_inexact(slot)
                    and slot.dtype != grad.dtype
                    and numerics.is_double(slot.dtype) != numerics.is_double(grad.dtype)
                ):
                    differs = f"is {slot.dtype}", f"is {grad.dtype}"
                    raise _validate.slot_error(name, spec, index, differs)
        return column

    def _apply(
        self, shared: Any, form: Form, grad: Tensor, param: Any, *slots: Tensor
    ) -> list[Tensor]:
        form = _without(shared, form)
        shared, phase = shared if isinstance(shared, narrow.Phased) else (shared, None)
        if isinstance(shared, own_counts.Apart):
            shared, slots = shared.filled(slots, grad), slots[: len(slots) - shared.width]
        weight = None if param is None else numerics.promote(param)
        given = [_for(slot, grad) for slot in slots]
        arguments: Any = grad, weight, shared, *_nested(form, given)
        whole = None if all([numerics.is_inexact(slot) for slot in slots]) else WholeNumbers()
        try:
            if whole is None:
                results = compat.without_autocast(self.update_leaf, *arguments)
            else:
                with whole:
                    results = compat.without_autocast(self.update_leaf, *arguments)
        except (TypeError, AttributeError) as error:
            kind = "a tensor" if self.needs_params else "None unless `needs_params = True`"
            error.add_note(
                f"{type(self).__name__}.update_leaf gets grad, param ({kind}), shared, and then "
                f"the slots of its `State`: {self._slot_names()}."
            )
            raise
        results = (results,) if isinstance(results, Tensor) else results
        if not isinstance(results, (tuple, list)) or len(results) != len(arguments) - 2:
            count = f"{len(results)} values" if isinstance(results, (tuple, list)) else results
            raise ValueError(
                f"{type(self).__name__}.update_leaf returned {count}. It must return the update "
                f"and then the slots {self._slot_names()}."
            )
        for x in _flat(results):
            if not isinstance(x, Tensor):
                raise TypeError(
                    f"{type(self).__name__}.update_leaf returned a {type(x).__name__}, in "
                    f"{_place_of(type(self).update_leaf)}. The update and each slot are tensors."
                )
        kept = [self._stored(results[0], grad.dtype, 0)]
        if form is not None and _form_of(results[1:]) != form:
            raise ValueError(
                f"{type(self).__name__}.update_leaf changed the length of a list slot, in "
                f"{_place_of(type(self).update_leaf)}. Give it its final length in `init_slot`."
            )
        places = [
            k + 1
            for k, n in enumerate(form or [None] * len(slots))
            for _ in range(1 if n is None else n)
        ]
        for place, new, old, promoted in zip(places, _flat(results[1:]), slots, given):
            if new is promoted:
                kept.append(old.clone() if old is kept[0] else old)
                continue
            if self.elementwise is None and new.shape != old.shape:
                raise ValueError(
                    f"{type(self).__name__}.update_leaf changed the slot "
                    f"`{self._slot_names()[place - 1]}` from the shape {tuple(old.shape)} to "
                    f"{tuple(new.shape)}, in {_place_of(type(self).update_leaf)}. Keep its shape, "
                    "as with keepdim=True, or give it this one in `init_slot`."
                )
            if numerics.is_narrow(old) and new.is_floating_point():
                name = self._slot_names()[place - 1]
                if phase is not None and narrow.is_slow(self.slot_decay(name)):
                    new = narrow.neighbour(new, old.dtype, phase)
                if old.dtype == torch.float16:
                    unbiased = is_unbiased(self.State, name)
                    new = narrow.within_float16(new, old, unbiased, _flat(results[1:]))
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
        if not numerics.loses_kind(result.dtype, dtype):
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


def _at(place: int, places: list[int], column: Sequence[Any]) -> list[Any]:
    return [x if k == place else None for k, x in zip(places, column)]


def _form_of(slots: Sequence[Any]) -> Form:
    form = tuple([len(x) if isinstance(x, list) else None for x in slots])
    return form if any([n is not None for n in form]) else None


def _without(shared: Any, form: Form) -> Form:
    """The form of the slots alone, where a leaf's own scalars follow them in its row."""
    shared = shared[0] if isinstance(shared, narrow.Phased) else shared
    if form is None or not isinstance(shared, own_counts.Apart):
        return form
    return form[: len(form) - shared.width]


def _flat(slots: Sequence[Any]) -> list[Tensor]:
    return [x for slot in slots for x in (slot if isinstance(slot, list) else [slot])]


def _nested(form: Form, flat: Sequence[Tensor]) -> Sequence[Any]:
    if form is None:
        return flat
    rest = iter(flat)
    return [next(rest) if n is None else [next(rest) for _ in range(n)] for n in form]


def _place_of(function: Any) -> str:
    code = inspect.unwrap(function).__code__
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"


def _for(slot: Tensor, grad: Tensor) -> Tensor:
    """A stored slot in the precision of the arithmetic."""
    if slot.dtype == grad.dtype or not numerics.is_inexact(slot):
        return slot
    return slot.to(grad.dtype if slot.is_complex() else numerics.real_dtype(grad.dtype))


def _scalars_for(shared: Any, leaf: Tensor, on_cpu: bool) -> Any:
    """With `on_cpu`, flags and counts stay there, for `cond`."""
    scalars, spec = pytrees.flatten(shared)
    stays = [on_cpu and not numerics.is_inexact(x) for x in scalars]
    moved = [x if stay else numerics.scalar_for(x, leaf) for x, stay in zip(scalars, stays)]
    return pytrees.unflatten(spec, moved)

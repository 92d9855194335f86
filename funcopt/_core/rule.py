"""The extension point: a formula on one leaf, from which every path is derived."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.compat.engine import alone
from funcopt._base.descriptions import field_of, fields_of, is_on_cpu, is_whole
from funcopt._base.pytrees import Tree
from funcopt._core import formula, keywords, narrow, own_counts, ownership, shards, sharing
from funcopt._core.formula import Form
from funcopt._core.keywords import KEY, WithKeywords, with_key
from funcopt._core.properties import PROMISES, UNSTATED, Properties
from funcopt._core.protocol import BaseStage, Context
from funcopt._core.recipes import changed
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise, _validate


class Rule(BaseStage):
    """A stage written as a formula on one leaf. It is fused, sharded and translated as it stands.

    Subclass it as a frozen dataclass of hyperparameters and write `update_leaf`, which may reduce,
    reshape and multiply matrices. The base class passes over None gradients, does the arithmetic in
    at least float32, keeps the state's dtypes and counts the steps.

    Keyword-only parameters of `update_leaf` and `shared` are its extras, except for `key`. That is
    a key for `tree.random_like`, made from the rule's field `seed` and the leaf's path. It is the
    same at every step and on every rank, so pick a step's draw with `draw=count`.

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
    _leaf_takes: ClassVar[tuple[str, ...]] = ()
    _shared_takes: ClassVar[tuple[str, ...]] = ()
    _needs: ClassVar[tuple[str, ...]] = ()  # the extras that have no default
    _takes_key: ClassVar[bool] = False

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
        owners = [x for x in cls.__mro__ if x is not Rule]
        cls._leaf_takes, needs = keywords.of_method(owners, "update_leaf")
        cls._shared_takes, more = keywords.of_method(owners, "shared")
        named = dict.fromkeys((*cls._leaf_takes, *cls._shared_takes))
        cls._takes, cls._needs = tuple([x for x in named if x != KEY]), (*needs, *more)
        cls._takes_key = KEY in named
        if cls.elementwise and KEY in cls._leaf_takes:
            raise TypeError(
                f"{cls.__name__} takes `key` and has `elementwise = True`, but a draw depends on "
                "an element's place in the whole leaf. Set `elementwise = None`."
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
        A `key` that it takes is the seed's, and no leaf's.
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
        that the result is the same in one process. With bfloat16 for float32, a finite gradient
        stays finite: its very largest values come rounded down.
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
        if self._takes_key:
            keywords.seed_of(self)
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
        extra = keywords.extras(self, ctx.extra, grads) if self._takes else {}
        named = keywords.among(extra, self._shared_takes)
        if KEY in self._shared_takes:
            named[KEY] = numerics.as_key(keywords.seed_of(self), numerics.device_of(grads))
        if (counter := self._counter()) is not None:
            fields[counter] = numerics.safe_increment(count := getattr(state, counter))
            if (own := own_counts.beside(count)) is not None:
                apart = own.shared(self, updates, named)
        if apart is None:
            apart = self.shared(fields.get(counter), **named), []
        shared, scalars = apart
        slow = [x for name, x in zip(names, slots) if narrow.is_slow(self.slot_decay(name))]
        if counter is not None and any([numerics.is_narrow(x) for own in slow for x in own]):
            shared = narrow.Phased(shared, narrow.phase(fields[counter]))
        rules, places = self._rules(updates if params is None else params, spec)
        keys: list[Any] = [None] * len(grads)
        if self._leaf_takes:
            shared = WithKeywords(shared, keywords.among(extra, self._leaf_takes))
        if KEY in self._leaf_takes:
            keys = keywords.leaf_keys([rules[k] for k in places], updates)
        if type(self).travels_as is not Rule.travels_as:
            grads = _kept_finite([rules[k] for k in places], grads)
        try:
            rows = self._results(rules, places, shared, keys, grads, weights, *slots, *scalars)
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
        self, rules: list["Rule"], places: list[int], shared: Any, keys: Any, *columns: list[Any]
    ) -> list[Any]:
        """The update and the new slots for each leaf, from columns of `update_leaf`'s tensors."""
        counter = self._counter()
        on_cpu = counter is not None and is_on_cpu(self.State, counter)
        scalars = numerics.per_kind(lambda leaf: formula.scalars_for(shared, leaf, on_cpu))

        def given(index: int | None, leaf: Tensor) -> Any:
            return scalars(leaf) if index is None else with_key(scalars(leaf), keys[index])

        def on_leaf(kind: tuple[int, Form, int | None], *row: Any) -> list[Tensor]:
            return rules[kind[0]]._apply(given(kind[2], row[0]), kind[1], *row)

        extra = pytrees.leaves(shared.keywords) if self._leaf_takes else []
        has_axes = any([isinstance(x, Tensor) and x.ndim > 0 for x in extra])
        if self.elementwise and len(rules) == 1 and not has_axes:
            return _leafwise.map_rows(
                lambda *row: self._apply(scalars(row[0]), None, *row), *columns
            )
        traced = self.elementwise is not False and self.properties.replicas is None
        nested: Any = _leafwise.placed_rows(columns) if traced else _leafwise.rows_of(columns)
        forms = [None if row is None else formula.form_of(row[2:]) for row in nested]
        rows = [
            row if form is None else (*row[:2], *formula.flat(row[2:]))
            for row, form in zip(nested, forms)
        ]
        # Leaves of one kind share a trace, so one that has a key is a kind of its own.
        kinds = list(zip(places, forms, [None if x is None else i for i, x in enumerate(keys)]))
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
                on_shards = shards.map_shards(rule, given, forms, _at(k, places, free))
                found = pytrees.overlay(on_shards, found)
            for index, (kind, row) in enumerate(zip(kinds, rows)):
                if row is not None and not any([_layout.is_sharded(x) for x in row]):
                    found[index] = on_leaf(kind, *row)
        rest = [row if done is None else None for row, done in zip(rows, found)]
        if any([row is not None for row in rest]):
            on_wholes = self._on_whole_leaves(rules, (shared, keys), on_cpu, kinds, rest)
            found = pytrees.overlay(found, on_wholes)
        forms = [formula.without(shared, form) for form in forms]
        return [
            row if form is None else [row[0], *formula.nested(form, row[1:])]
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
                place, form, _ = kinds[index]
                scalars = formula.scalars_for(shared[0], row[0], on_cpu)
                results = real[place]._apply(with_key(scalars, shared[1][index]), form, *row)
                return [*results, *row[len(results) + 1 :]]  # its own scalars go back as they came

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
            has, needs = ([tuple(x.shape) for x in formula.flat([slot])] for slot in (slot, first))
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

    def _apply(self, shared: Any, form: Form, *row: Any) -> list[Tensor]:
        return formula.apply(self, shared, form, *row)


def _kept_finite(rules: list[Rule], grads: list[Any]) -> list[Any]:
    """The gradients, with no value that would overflow only by being rounded for its travels."""
    dtypes = [
        rule.travels_as(x) if numerics.is_inexact(x) else None for rule, x in zip(rules, grads)
    ]
    for dtype in [x for k, x in enumerate(dtypes) if x is not None and x not in dtypes[:k]]:
        at_risk = [
            x if own == dtype and numerics.rounds_past_the_end(x.dtype, dtype) else None
            for x, own in zip(grads, dtypes)
        ]
        saturated = functools.partial(numerics.saturated, dtype=dtype)
        grads = pytrees.overlay(_leafwise.map_elements(saturated, at_risk), grads)
    return grads


def _at(place: int, places: list[int], column: Sequence[Any]) -> list[Any]:
    return [x if k == place else None for k, x in zip(places, column)]

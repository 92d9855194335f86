"""Running a rule's formula on local shards, outside `fuse`.

The formula is first recorded, once for each kind of leaf. One that works element by element, and
never asks for a size, then runs on each shard as it is. One that also reduces, reshapes or takes
thin products is replayed in rounds, and what the leaves send in a round shares a collective. Any
other needs whole leaves.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._core.recorder import PER_ELEMENT, Record, record
from funcopt._distributed import derivatives, totals
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout
from funcopt._distributed.cuts import own_part
from funcopt._distributed.hops import Hop
from funcopt.tree import _leafwise, _norms

_COSTLY = "mm.default", "bmm.default", "item"  # a later round does not work out a thin one again


def map_shards(rule: Any, shared: Callable[[int, Tensor], Any], forms: Any, rows: Any) -> list[Any]:
    """The results for each row of DTensors, or None where it needs whole leaves."""
    if compat.hides_attributes(rule) and hasattr(rule, "__post_init__"):  # which may set more
        return [None] * len(rows)
    given = compat.attributes(rule)
    tensor_fields = {k: x for k, x in given.items() if isinstance(x, Tensor)}
    fields = {k: x for k, x in given.items() if k not in tensor_fields and k != "_call"}
    records: dict[Any, Any] = {}
    found: list[Any] = [None] * len(rows)
    replays: dict[int, _Replay] = {}
    for index, (form, row) in enumerate(zip(forms, rows)):
        if row is None or not _layout.is_sharded(row[0]):
            continue
        leaves, spec = pytrees.flatten((row, form, shared(index, row[0]), tensor_fields))
        kinds = _kinds(leaves)
        if (form, kinds) not in records:
            template = pytrees.unflatten(
                spec, [None if isinstance(x, Tensor) else x for x in leaves]
            )
            records[form, kinds] = record(
                type(rule), template, kinds, compat.is_compiling(), **fields
            )
        recorded = records[form, kinds]
        if not isinstance(recorded, str):
            replays[index] = _Replay(recorded, [leaves[kind[0]] for kind in kinds])
        elif recorded == PER_ELEMENT:
            apply = functools.partial(rule._apply, shared(index, row[0]), form)
            found[index] = _leafwise.apply_locally(apply, row)
    for number in range(max([0, *[node[3] for run in replays.values() for node in run.nodes]])):
        due = [run.start(number + 1) for run in replays.values()]
        _join([total for sums, _ in due for total in sums])
        _hop([hop for _, hops in due for hop in hops])
    for index, run in replays.items():
        found[index] = _leafwise.placed_like(run.results(), models(rows[index]))
    return found


def _kinds(leaves: list[Any]) -> tuple[Any, ...]:
    """With no layouts where a hop could not be compiled or differentiated."""
    tensors = [(i, x) for i, x in enumerate(leaves) if isinstance(x, Tensor)]
    is_bare = compat.is_compiling() or compat.under_torch_func()
    is_bare = is_bare or (torch.is_grad_enabled() and any([x.requires_grad for _, x in tensors]))
    kinds = []
    for i, x in tensors:
        place = _layout.is_sharded(x) and (is_bare or _layout.layout_of(x))
        kinds.append((i, tuple([operator.index(n) for n in x.shape]), x.dtype, x.device, place))
    return tuple(kinds)


def models(row: Sequence[Any]) -> list[Any]:
    """Of a row, the entries that its results are like: all but the parameter."""
    return [row[0], *row[2:]]


class _Replay:
    """One leaf's run. It keeps only inputs and small results between rounds, to save memory."""

    def __init__(self, recorded: Record, inputs: list[Tensor]) -> None:
        self.nodes, self.outputs, self.checks = recorded
        self.inputs, self.layout = inputs, _layout.layout_of(inputs[0])
        self.kept = dict(enumerate([_layout.local(x) for x in inputs]))

    def start(self, number: int) -> tuple[list[Any], list[Any]]:
        """Work out this rank's part of the totals and the hops of a round, and list those."""
        due = [
            index
            for index, (name, _, _, after, reads) in enumerate(self.nodes)
            if after == number and name in ("sum", "max", "hop") and self.nodes[reads[0]][3] < after
        ]
        sums, hops = [], []
        for index, x in zip(due, self._values([self.nodes[index][4][0] for index in due])):
            name, given, _, _, (source,) = self.nodes[index]
            if name == "hop":
                self.kept[index] = x
                hops.append((self, index, given))
                continue
            self.kept[index] = totals.local_total(x, name, given)
            leaf = self.inputs[source if source < len(self.inputs) else 0]
            if (place := self.nodes[source][2]) is not True:
                leaf = _layout.assemble(x.detach().new_empty(()).expand(x.shape), place)
            sums.append((self, index, name, leaf, given))
        return sums, hops

    def results(self) -> list[Tensor]:
        found = []
        for index, x in zip(self.outputs, self._values([*self.outputs, *self.checks])):
            if index < len(self.inputs):
                x = self.inputs[index]
            elif (place := self.nodes[index][2]) is True:
                x = _layout.assemble(x, self.layout)
            elif place:
                x = x.contiguous() if place == _layout.contiguous(place) else x
                x = _layout.assemble(x, place)
            found.append(x)
        return found

    def _values(self, wanted: list[int]) -> list[Any]:
        """Each temporary is let go after its last use."""
        known, last = dict(self.kept), dict.fromkeys(wanted, -1)
        missing = []
        for index in reversed(range(len(self.nodes))):
            if index in last and index not in known:
                missing.append(index)
                last.update({k: index for k in self.nodes[index][4] if k not in last})
        for index in reversed(missing):
            known[index] = x = compat.without_autocast(self._value, index, known)
            if self.nodes[index][0] in _COSTLY and 4 * x.numel() <= self.kept[0].numel():
                self.kept[index] = x
            for k in self.nodes[index][4]:
                known[k] = None if last[k] == index else known[k]
        return [known[index] for index in wanted]

    def _value(self, index: int, known: dict[int, Any]) -> Any:
        name, given, place, _, reads = self.nodes[index]
        if name in ("sum", "max"):
            return totals.local_total(known[reads[0]], name, given)
        if name == "item":
            return known[reads[0]][given]
        if name == "positions":
            return _layout.local(_layout.positions(place, given))
        layout = self.layout if place is True else place or None
        args = [self._argument(x, layout, known) for x in given[0]]
        kwargs = {key: self._argument(x, layout, known) for key, x in given[1]}
        packet, overload = name.split(".")
        return getattr(getattr(torch.ops.aten, packet), overload)(*args, **kwargs)

    def _argument(self, x: Any, layout: Any, known: dict[int, Any]) -> Any:
        """A plain tensor is cut, if the result has a `layout`."""
        if isinstance(x, tuple):
            return [self._argument(part, layout, known) for part in x]
        if isinstance(x, str) and x.startswith("%"):
            layout = None if self.nodes[int(x[1:])][2] else layout
            x = known[int(x[1:])]
        if layout is None or not isinstance(x, Tensor):
            return x
        if x.requires_grad:
            x = derivatives.for_shards(x, _groups.mesh_groups(self.inputs[0]))
        if not x.ndim:
            return x
        return own_part(x.reshape((1,) * (len(layout.shape) - x.ndim) + tuple(x.shape)), layout)


def _hop(due: list[tuple[_Replay, int, Hop]]) -> None:
    alike: dict[Any, list[Any]] = {}
    for run, index, hop in due:
        kind = hop.run, hop.group, run.kept[index].dtype, run.kept[index].device
        alike.setdefault(kind, []).append((run, index, hop.setting))
    for (send, group, _, _), members in alike.items():
        parts = [run.kept[index] for run, index, _ in members]
        for (run, index, _), x in zip(members, send(group, parts, [x[2] for x in members])):
            run.kept[index] = x


def _join(due: list[Any]) -> None:
    kinds = [
        [(op, group, leaf.device) for group in _groups.mesh_groups(leaf)]
        for _, _, op, leaf, _ in due
    ]
    for kind in _norms.distinct(kinds):
        members = [total for total, own in zip(due, kinds) if kind in own]
        parts = [run.kept[index] for run, index, _, _, _ in members]
        sources: Any = [(_layout.layout_of(leaf), axes) for _, _, _, leaf, axes in members]
        for total, whole in zip(members, totals.joined(kind[0], kind[1], parts, sources)):
            total[0].kept[total[1]] = whole

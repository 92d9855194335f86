"""Tracing a formula on whole leaves, which the ranks share out as `_core/sharing` says.

Every rank traces every leaf, so all find the same errors and branches. A rank sends back only what
it owns, so the rest of its graph is never scheduled. Each turn of the relay is one call, which
leaves its collectives running. The scheduler does all the work that it can between two of them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._core import sharing
from funcopt._core.shards import models
from funcopt._distributed import layout as _layout
from funcopt._distributed.pieces import Parcel, Relay, Team
from funcopt._engine.ir.graph import Op, TorchCall, Value
from funcopt._engine.trace import failures
from funcopt._engine.trace.operations import Operations
from funcopt._engine.trace.proxies import Proxy, proxy

Rows = dict[int, Any]
_OUT, _BACK = 0, 1  # the relay's lanes


def share_out(
    operations: Operations,
    follow: Callable[[int, Any], Any],
    terms: sharing.Terms,
    team: Team,
    rows: Rows,
) -> Rows:
    """The results for each row, where `follow` gives those for a row of whole leaves."""
    found: Rows = {i: models(row) for i, row in rows.items()}
    changed: dict[int, dict[int, Value]] = {}  # of each row, the results that go back
    risks: dict[int, str | None] = {}
    rounds, before, waiting = sharing.rounds(team, terms.cost, rows), list[Value](), list[Value]()
    for turn in sharing.turns(team, rounds):
        out, back = _cut(team, terms, turn.leaving, rows), turn.returning
        shards = [operations.value_of(rows[i][k]) for i, k in out]
        places = [(i, k) for i in back for k in changed[i]]
        parcels = [terms.parcel(team, back, i, k, found[i][k]) for i, k in places]
        own = [changed[i][k] for i, k in places if back[i] == team.me]
        trips = [*out.values()] if turn.leaving else None, parcels if back else None
        fn = functools.partial(_turn, team, *trips, bool(before))
        coming = _cut(team, terms, turn.arriving, rows)
        homing = {(i, k): operations.value_of(found[i][k]) for i in turn.home for k in changed[i]}
        # A shard that sits out the first mesh dimension is read at a later turn.
        sources = [*before, *shards, *own, *waiting]
        size = sum(x.nbytes for x in (*shards, *own, *homing.values()))
        size += sum(x.nbytes for x in coming.values() if x.owner == team.me)
        like = Value(Op.FIXED, (), None, (size,), torch.uint8, torch.device("cpu"))
        now = operations.effect(TorchCall("all_to_all", fn, collective=True), sources, like)
        before, waiting = [now], [*waiting, *shards] if len(team.groups) > 1 else []
        waiting = waiting[len(coming) :]
        if risk := next(filter(None, map(risks.get, turn.home)), None):
            # No rank may write until the leaf's owner is past that.
            now.arg = now.arg._replace(name=f"{risk} on a leaf's rank", may_raise=True)
        for n, ((i, k), shard) in enumerate(homing.items()):
            layout = _layout.contiguous(_layout.layout_of(found[i][k]))
            found[i][k] = proxy(_part(now, _BACK, n, shard.shape, shard), layout)
        came = {place: n for n, place in enumerate(coming)}
        for i, owner in turn.arriving.items():
            wholes: list[Any] = [
                x if x is None else _whole(operations, team, x, owner, now, came.get((i, k)))
                for k, x in enumerate(rows[i])
            ]
            if (i, 0) not in came and len(rounds) > 1:  # it need not travel, but waits its turn
                call = TorchCall("all_to_all", _same, view=True, after=(now,), keeps_strides=True)
                wholes[0] = proxy(wholes[0].value.derive(Op.TORCH, call))
            effects = operations.effects
            results = list(map(operations.value_of, follow(i, wholes)))
            risks[i], changed[i] = failures.risk([*results, *operations.effects], now.order), {}
            if owner != team.me:  # only the owner draws and checks
                operations.effects = effects
            for k, (new, old) in enumerate(zip(results, models(wholes))):
                if new is not old.value and not team.parcel(found[i][k], owner).stays:
                    changed[i][k] = new
                elif new is not old.value and owner == team.me:
                    found[i][k] = proxy(new, _layout.layout_of(found[i][k]))
    if len(rounds) > 1:
        operations.builder.report.remarks[
            "Whole leaves travel in rounds, each while another is worked on."
        ] = 1
    return found


def gathered(operations: Operations, x: Proxy) -> Proxy:
    """A leaf, whole on every rank. Its work is done, and its memory freed, before the next's."""
    operations.cannot_rehearse()
    layout = _layout.layout_of(x)

    def gather(rows: list[Any], _: Any) -> list[Tensor]:
        return [_layout.gather(_layout.assemble(rows[0][0], layout))]

    # As a batch of its own, it lets the reductions that are ready go with it, and not wait.
    call = TorchCall("all_gather", gather, collective=True, batch=gather)
    whole = operations.effect(call, [x.value], like=x.value)
    whole.shape, whole.of_leaf = x.shape, True
    remark = "fallback: A stage gathers a sharded leaf, for more than a reduction."
    operations.builder.report.remarks[remark] += 1
    return proxy(whole)


def _cut(
    team: Team, terms: sharing.Terms, owners: Rows, rows: Rows
) -> dict[tuple[int, int], Parcel]:
    """By row and place, the entries that are not whole on their owners."""
    entries = [(i, k, x) for i in owners for k, x in enumerate(rows[i]) if x is not None]
    parcels = {(i, k): terms.parcel(team, owners, i, k, x) for i, k, x in entries}
    return {place: x for place, x in parcels.items() if _is_cut(x) and not x.stays}


def _is_cut(parcel: Parcel) -> bool:
    return any(cut.axis is not None for cut in parcel.cuts)


def _whole(
    operations: Operations, team: Team, x: Tensor, owner: Any, turn: Value, index: int | None
) -> Proxy:
    """An entry as its owner has it. Other ranks have zeros, should the trace need to see them."""
    value = operations.value_of(x)
    if owner != team.me and _is_cut(team.parcel(x, owner)):
        zeros = functools.partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)
        call = TorchCall("aten.zeros", zeros, after=(turn,))
        return proxy(Value(Op.TORCH, (), call, x.shape, x.dtype, x.device, of_leaf=True))
    return proxy(value if index is None else _part(turn, _OUT, index, x.shape, value))


def _turn(team: Team, out: Any, back: Any, goes_on: bool, *given: Any) -> tuple[Any, ...]:
    """A turn of the relay, which it hands to the next. `out` and `back` are parcels, or None."""
    rest = iter(given)
    relay = next(rest)[-1] if goes_on else Relay()
    going = None if out is None else team.collect(out, [next(rest) for _ in out])
    results = [next(rest) if x.owner == team.me else None for x in back or ()]
    return *relay.turn(going, None if back is None else team.hand_back(back, results)), relay


def _part(turn: Value, lane: int, index: int, shape: Sequence[int], like: Value) -> Value:
    call = TorchCall("all_to_all", lambda lanes: lanes[lane][index], view=True)
    return Value(Op.TORCH, [turn], call, shape, like.dtype, like.device, of_leaf=True)


def _same(x: Tensor) -> Tensor:
    return x

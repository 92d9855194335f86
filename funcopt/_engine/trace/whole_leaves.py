"""Tracing a formula on whole leaves, which the ranks share out as `_core/sharing` says.

Every rank traces every leaf, so all find the same errors and branches. A rank sends back only what
it owns, so the rest of its graph is never scheduled.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._core import sharing
from funcopt._core.shards import models
from funcopt._distributed import layout as _layout
from funcopt._distributed.pieces import Parcel, Team
from funcopt._engine.ir.graph import Op, TorchCall, Value
from funcopt._engine.trace import failures
from funcopt._engine.trace.operations import Operations
from funcopt._engine.trace.proxies import Proxy, proxy

Rows = dict[int, Any]


def share_out(
    operations: Operations,
    follow: Callable[[int, Any], Any],
    cost: Callable[[int], float],
    team: Team,
    rows: Rows,
) -> Rows:
    """The results for each row, where `follow` gives those for a row of whole leaves."""
    found: Rows = {}
    for owners in (rounds := sharing.rounds(team, cost, rows)):
        wholes = _collected(operations, team, owners, rows)
        results, made = {}, list[Value]()
        since = max(x.value.order for row in wholes.values() for x in row if x is not None)
        for i, owner in owners.items():
            effects, results[i] = operations.effects, follow(i, wholes[i])
            made += *map(operations.value_of, results[i]), *operations.effects
            if owner != team.me:  # only the owner draws and checks
                operations.effects = effects
        changed = [
            (i, k, operations.value_of(x), like)
            for i in owners
            for k, (x, old, like) in enumerate(zip(results[i], models(wholes[i]), models(rows[i])))
            if operations.value_of(x) is not old.value
        ]
        found |= {i: models(rows[i]) for i in owners}
        parcels = [team.parcel(like, owners[i]) for i, _, _, like in changed]
        own = [value for i, _, value, _ in changed if owners[i] == team.me]
        shards = [operations.value_of(like) for *_, like in changed]
        sent = _exchange(operations, functools.partial(_hand_back, team, parcels), own, shards)
        if risk := failures.risk(made, since):  # no rank may write until its owner is past that
            sent.arg = sent.arg._replace(name=f"{risk} on a leaf's rank", may_raise=True)
        for n, (i, k, _, like) in enumerate(changed):
            layout = _layout.contiguous(_layout.layout_of(like))
            found[i][k] = proxy(_part(sent, n, shards[n].shape, shards[n]), layout)
    if len(rounds) > 1:
        operations.builder.report.remarks[
            "Whole leaves travel in rounds, to bound the temporaries."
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


def _collected(operations: Operations, team: Team, owners: Rows, rows: Rows) -> Rows:
    """The rows as whole leaves. Other ranks' are zeros, should the trace need to see them."""
    wholes: Rows = {i: list(rows[i]) for i in owners}
    cut = []
    for i, k, x in [(n, *own) for n in owners for own in enumerate(rows[n]) if own[1] is not None]:
        wholes[i][k], parcel = proxy(operations.value_of(x)), team.parcel(x, owners[i])
        cut += [(i, k, parcel)] * any(own.axis is not None for own in parcel.cuts)
    if cut:
        parcels, shards = [parcel for *_, parcel in cut], [wholes[i][k].value for i, k, _ in cut]
        came = _exchange(operations, lambda *xs: team.collect(parcels, xs), shards, shards)
        for n, (i, k, parcel) in enumerate(cut):
            value = _part(came, n, parcel.shape, shards[n])
            if parcel.owner != team.me:
                zeros = functools.partial(
                    torch.zeros, parcel.shape, dtype=parcel.dtype, device=parcel.device
                )
                value.sources, value.arg = (), TorchCall("aten.zeros", zeros, after=(came,))
            wholes[i][k] = proxy(value)
    return wholes


def _exchange(
    operations: Operations, fn: Any, sources: Sequence[Value], shards: Sequence[Value]
) -> Value:
    """A collective with many results. Its value has their size, and as much for its buffer."""
    size = 2 * sum(x.nbytes for x in shards)
    like = Value(Op.FIXED, (), None, (size,), torch.uint8, torch.device("cpu"))
    return operations.effect(TorchCall("all_to_all", fn, collective=True), sources, like)


def _part(several: Value, index: int, shape: Sequence[int], like: Value) -> Value:
    call = TorchCall("all_to_all", operator.itemgetter(index), view=True)
    return Value(Op.TORCH, [several], call, shape, like.dtype, like.device, of_leaf=True)


def _hand_back(team: Team, parcels: list[Parcel], *own: Tensor) -> list[Tensor]:
    mine = iter(own)
    return team.hand_back(parcels, [next(mine) if x.owner == team.me else None for x in parcels])

"""Running a formula on whole leaves, which the ranks share out."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._core.equal_draws import for_all
from funcopt._core.shards import models
from funcopt._distributed import layout as _layout
from funcopt._distributed import pieces as _pieces

ROUND_BYTES = 2**23  # a rank holds about eight times this while whole leaves come and go

Round: TypeAlias = dict[int, tuple[int, ...]]  # the owner of each of its rows


class Terms(NamedTuple):
    """A rule's `cost` and `travels_as`, by a row's index, and its `replicas`."""

    cost: Callable[[int], float]
    narrow: Callable[[int], torch.dtype | None]
    group: Any

    def parcel(self, team: _pieces.Team, owners: Round, i: int, k: int, x: Tensor) -> Any:
        """For entry `k` of a row or of its results. The first is the gradient or the update."""
        return team.parcel(x, owners[i], None if k else self.narrow(i))


def map_whole(
    fn: Callable[..., Sequence[Tensor]], terms: Terms, shared: Any, rows: Sequence[Any]
) -> list[Any]:
    """`fn(index, *row)` for each row, on whole logical tensors.

    Each row of DTensors goes to one rank of its mesh, which works on it and sends the results
    back. So the ranks share the work, by its cost, and the whole tensors with it. Plain
    rows, equal on all the ranks of the group, are shared in the same way. Under autograd, of a row
    or of `shared`, and when compiled, every rank gathers each row in turn instead.
    """
    results: dict[int, Any] = {}
    free = [row if _can_travel(row, shared) else None for row in rows]
    for team, members in teams(free, terms.group):
        results |= for_all(_shared_out, team, fn, terms, members)
    for i, row in enumerate(rows):
        if row is not None and i not in results:
            found = zip(fn(i, *[_layout.gather(x) for x in row]), models(row))
            results[i] = [_layout.scatter(x, _layout.layout_of(like)) for x, like in found]
    return [results.get(i) for i in range(len(rows))]


def _can_travel(row: Sequence[Any] | None, shared: Any) -> bool:
    if row is None or compat.is_compiling():
        return False
    tensors = [x for x in (*row, *pytrees.leaves(shared)) if isinstance(x, Tensor)]
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return not tracked and all(compat.has_memory(_layout.local(x)) for x in tensors)


def teams(rows: Sequence[Any], group: Any) -> list[tuple[_pieces.Team, dict[int, Any]]]:
    """The ranks that share out each set of rows. Every rank works on a row that is in none."""
    found: dict[Any, dict[int, Any]] = {}
    for i, row in enumerate(rows):
        if row is None or row[0].is_meta:
            continue
        sharded = [x for x in row if _layout.is_sharded(x)]
        groups = {tuple(mesh.get_all_groups()) for mesh in {x.device_mesh for x in sharded}}
        if not groups and group is not None:
            found.setdefault((group,), {})[i] = row
        elif len(groups) == 1 and not any(map(_layout.is_partial, sharded)):
            found.setdefault(groups.pop(), {})[i] = row
    return [(_pieces.Team(groups), members) for groups, members in found.items()]


def rounds(team: _pieces.Team, cost: Callable[[int], float], rows: dict[int, Any]) -> list[Round]:
    """Rounds that give each rank a row, or up to `ROUND_BYTES`.

    A row goes to the rank that owns its slots, or else to the one with the least work in its round.
    """
    found: dict[int, Round] = {}
    sizes: Counter[Any] = Counter()
    loads: dict[Any, float] = {}
    last = dict.fromkeys(team.ranks, 0)  # the round that each rank is filling
    for i in sorted(rows, key=lambda i: -cost(i)):
        size = sum(x.numel() * x.dtype.itemsize for x in rows[i] if x is not None)
        ranks = [x for x in map(_layout.owner_of, rows[i]) if x is not None][:1] or team.ranks
        places = [(last[r] + (sizes[last[r], r] > max(ROUND_BYTES - size, 0)), r) for r in ranks]
        number, owner = place = min(places, key=lambda x: (x[0], loads.get(x, 0)))
        found.setdefault(number, {})[i], last[owner] = owner, number
        sizes[place] += size
        loads[place] = loads.get(place, 0) + cost(i)
    return [dict(sorted(found[number].items())) for number in sorted(found)]


class Turn(NamedTuple):
    """The round, or an empty one, that reaches each point of its way in a turn of a `Relay`."""

    leaving: Round
    arriving: Round
    returning: Round
    home: Round


def turns(team: _pieces.Team, rounds: list[Round]) -> Iterator[Turn]:
    """A round is worked on after the turn in which it arrives, while its neighbours travel."""
    hops, known = len(team.groups), dict(enumerate(rounds))
    for now in range(len(rounds) + 2 * hops + 1):
        yield Turn(*[known.get(now - delay, {}) for delay in (0, hops, hops + 1, 2 * hops + 1)])


def _shared_out(
    team: _pieces.Team, fn: Callable[..., Sequence[Tensor]], terms: Terms, rows: Any
) -> dict[int, list[Tensor]]:
    def collect(owners: Round) -> _pieces.Trip:
        entries = [(i, k, x) for i in owners for k, x in enumerate(rows[i]) if x is not None]
        parcels = [terms.parcel(team, owners, *entry) for entry in entries]
        return team.collect(parcels, [_layout.local(x) for *_, x in entries])

    def work(owners: Round, wholes: Iterator[Any]) -> _pieces.Trip:
        results: list[Any] = []
        for i, owner in owners.items():
            row = [None if x is None else next(wholes) for x in rows[i]]
            results += fn(i, *row) if owner == team.me else [None] * len(models(row))
        entries = [(i, k, x) for i in owners for k, x in enumerate(models(rows[i]))]
        return team.hand_back([terms.parcel(team, owners, *x) for x in entries], results)

    relay, back, found = _pieces.Relay(), None, {}
    for turn in turns(team, rounds(team, terms.cost, rows)):
        wholes, parts = map(iter, relay.turn(collect(turn.leaving) if turn.leaving else None, back))
        for i in turn.home:
            found[i] = [_placed(next(parts), x, k > 0) for k, x in enumerate(models(rows[i]))]
        back = work(turn.arriving, wholes) if turn.arriving else None
        del wholes, parts
    return found


def _placed(shard: Tensor | None, like: Tensor, copy: bool) -> Tensor:
    """A shard as a leaf. One that a state may keep leaves the buffer that it arrived in."""
    if shard is None:  # another rank's slot
        return like
    if copy and not (_layout.is_owned(like) and compat.fills_storage(shard)):
        shard = shard.clone()
    return _layout.assemble(shard.contiguous(), _layout.contiguous(_layout.layout_of(like)))

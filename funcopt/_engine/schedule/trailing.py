"""Sums over leaves that no leaf's result waits for, such as the norms of the updates.

They are taken in the pass that writes the leaves, and what follows from them comes after it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.schedule.jobs import Jobs, is_collective
from funcopt._engine.schedule.outputs import Output


class Trailing(NamedTuple):
    """The sums, the outputs that follow from them, what else those need, and the other effects."""

    sums: list[Value]
    outputs: list[Output]
    needs: list[Value]
    effects: list[Value]


def trailing(jobs: Jobs, effects: Sequence[Value], outputs: list[Output]) -> Trailing | None:
    """None if there are none, or if what follows could raise or reads what that pass overwrites."""
    of_leaves = [x for x in outputs if x.value.of_leaf and x.value.has_extent]
    rest = jobs.behind([read for x in outputs for read in x.reads])
    first = [*effects, *filter(is_collective, rest)]
    if (final := _final_collective(jobs, first, rest)) is not None:
        first = [*[x for x in first if x is not final], *final.arg.after]
    early = set(jobs.behind([*first, *[read for x in of_leaves for read in x.reads]]))
    sums = [x for x in rest if x.op is Op.REDUCE and x.arg.entries is not None and x not in early]
    early.update(jobs.behind([x for job in sums for x in jobs.needs(job)]))
    if not (of_leaves and (last := {job for job in sums if job not in early})):
        return None
    blocked = jobs.split(rest, last.__contains__)[1]
    late = [x for x in outputs if not blocked.isdisjoint(x.reads)]
    reads = set[Value]().union(*map(jobs.reads, blocked - last), *[x.reads for x in late])
    overwritten = {x.replaces for x in outputs if x.donated} - {x.replaces for x in late}
    is_risky = any(x.op is Op.TORCH and x.arg.may_raise for x in blocked)
    if is_risky or any(x.base in overwritten for x in reads):
        return None
    needs = reads.union(*map(jobs.reads, last)) - blocked
    ordered, before = sorted(needs, key=lambda x: x.order), [x for x in effects if x not in blocked]
    return Trailing([x for x in sums if x in last], late, ordered, before)


def _final_collective(jobs: Jobs, effects: list[Value], rest: list[Value]) -> Value | None:
    """One that an output needs, and that waits for every other effect and collective.

    Ranks with unlike shards may not all have sums that trail. Only such a collective comes last
    either way, so the ranks keep one order.
    """
    left = [x for x in jobs.behind(effects) if x.op is Op.TORCH and (x in effects or x.arg.effect)]
    if not (left and is_collective(final := left[-1]) and final in rest) or final.arg.batch:
        return None
    return final if set(left) <= set(jobs.behind([final])) else None

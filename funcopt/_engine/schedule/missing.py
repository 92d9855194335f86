"""Whether a finished schedule may run with gradients missing, by skipping the rows that read them.

That is right only if all that happens to a leaf happens in such rows.
"""

from collections.abc import Container, Sequence

from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.schedule.builder import Builder
from funcopt._engine.schedule.outputs import Output
from funcopt._engine.schedule.passes import MIXED, UNGATED


def allows_missing(
    builder: Builder, outputs: Sequence[Output], counters: Container[Output]
) -> bool:
    """`counters` are the outputs that are counts, which need no gradient even as a vector."""
    if builder.flags or MIXED in builder.gates.values():
        return False
    stored = [*builder.stored.items(), *builder.forgotten.items()]
    if not all(_is_whole_without(x, builder.gates.get(slot)) for x, slot in stored):
        return False
    return all(x in counters or _stays_without(x, builder.gates.get(x.slot)) for x in outputs)


def _is_whole_without(job: Value, gate: int | None) -> bool:
    """Whether a stored value is right when a gradient is missing."""
    if job.op is Op.CALLBACK:
        return not any(x.shape for x in job.sources)
    if job.op is Op.REDUCE:  # over a tree, a missing leaf adds nothing
        return not job.of_leaf
    if job.op is Op.TORCH and job.arg.effect and not job.arg.collective:
        return False  # a missing leaf would draw nothing
    if job.op in (Op.TORCH, Op.RESHAPE):
        return not any(x.of_leaf and x.has_extent for x in job.sources)
    return gate == UNGATED


def _stays_without(output: Output, gate: int | None) -> bool:
    """Whether it is skipped with its leaf, or else belongs to no leaf that could be."""
    value = output.value
    if gate not in (None, UNGATED):
        return True
    if output.reads and all(x.op is Op.REDUCE and not x.of_leaf for x in output.reads):
        return True  # a vector with an entry for each leaf
    is_row = value.op is Op.MAP and value.arg[0].row_size > 0
    return not value.has_extent and (is_row or not value.of_leaf or bool(value.shape))

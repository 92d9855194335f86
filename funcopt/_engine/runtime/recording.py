"""Making an executable: trace the step, schedule its graph, and say how to build its results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat.engine import disguise
from funcopt._base.descriptions import leaves_of_kind
from funcopt._core.dispatch import Function
from funcopt._distributed import layout as _layout
from funcopt._engine.backends import streams
from funcopt._engine.backends.choice import Choice
from funcopt._engine.ir.graph import Op, Value, given
from funcopt._engine.runtime.operators import Operator
from funcopt._engine.runtime.signature import Arguments, Signature
from funcopt._engine.runtime.treedefs import TreeDef
from funcopt._engine.schedule.branches import Found
from funcopt._engine.schedule.builder import Builder
from funcopt._engine.schedule.executable import Executable, picker
from funcopt._engine.schedule.missing import allows_missing
from funcopt._engine.schedule.outputs import Output
from funcopt._engine.schedule.scheduler import Scheduler
from funcopt._engine.trace.bindings import Bindings
from funcopt._engine.trace.callbacks import form_of
from funcopt._engine.trace.errors import AsWritten, NoRehearsal
from funcopt._engine.trace.plainly import PlainTracer
from funcopt._engine.trace.proxies import Boxed, Proxy, proxy
from funcopt._engine.trace.tracer import Tracer


def record(
    function: Function | Operator,
    bindings: Bindings,
    donate: bool,
    backend: str,
    arguments: Arguments,
    rehearse: bool,
    found: Found,
) -> tuple[Executable, Builder]:
    """The builder has begun the step, if the trace needed real values. Nothing is written."""
    backends = Choice(backend, arguments.signature.devices, warns=not bindings.is_implicit)
    builder = Builder(arguments.inputs, arguments.addresses, backends, found)
    trees = params, grads, state, *_ = _proxies(arguments, isinstance(function, Operator))
    slots = [x.value.arg for x in pytrees.leaves(grads) if x is not None and x.value.has_extent]
    builder.gradients = {k for k in slots if arguments.addresses[k] or arguments.inputs[k].is_meta}
    donated = {x.value for x in pytrees.leaves((params, state)) if donate and isinstance(x, Proxy)}
    kind = PlainTracer if isinstance(function, Operator) else Tracer
    tracer = kind(Scheduler(builder), donated, rehearse, bindings)
    try:
        if isinstance(function, Operator):
            results = tracer.follow(lambda: function(bindings.chain_with, trees[0]))
        else:
            tx = bindings.chain_with(*trees[4:])
            results = tracer.follow(lambda: function.run(tx, *trees[:4]))
    except Exception as error:
        if not bindings.is_implicit or tracer.operations.has_failed or type(error) is NoRehearsal:
            raise
        executable = _refusal(tracer, bindings, str(error))
    else:
        if isinstance(function, Operator):
            executable = _operator(tracer, bindings, *results)
        else:
            given = trees[function.succeeds], state
            executable = _step(tracer, bindings, arguments, donate, given, results)
    # Another branch's executable would be tried first, and its effects would then be repeated.
    bindings.is_private |= bindings.has_effects and bool(builder.flags)
    bindings.is_private |= backends.has_stepped_down and not bindings.is_implicit
    bindings.tape.is_open = False
    return executable, builder


def _sealed(tracer: Tracer, bindings: Bindings, made: set[int], **outputs: Any) -> Executable:
    builder = tracer.builder
    builder.bound |= {slot: bindings.always(builder.slots[slot]) for slot in builder.held}
    pure = {"in_place": False, "written": (), "renewable": frozenset(), "changed": lambda *_: ()}
    return builder.seal(made, **{**pure, "allows_missing": False, "uncapturable": None, **outputs})


def _refusal(tracer: Tracer, bindings: Bindings, reason: str) -> Executable:
    """An executable that raises, for just the floats and branches that led the trace to fail.

    It first repeats what has run, if that finds the branch or involves other ranks.
    """

    def results(*_: Any) -> None:
        raise AsWritten(reason)

    executable = _sealed(tracer, bindings, set(), results=results)
    repeats = executable.flags or bindings.has_effects
    return executable if repeats else dataclasses.replace(executable, prepare=())


def _operator(tracer: Any, bindings: Bindings, results: list[Tensor], note: Any) -> Executable:
    olds = map(tracer.replaced.get, range(len(results)))
    outputs = [Output(tracer.value_of(x), old, bool(old), True) for x, old in zip(results, olds)]
    tracer.operations.finish(outputs)
    slots = [x.replaces.arg if x.replaces else x.slot for x in outputs]
    pick, changed = picker(slots), picker(written := [x.arg for x in tracer.replaced.values()])
    return _sealed(
        tracer,
        bindings,
        set(slots),
        results=lambda slots, *_: (list(pick(slots)), note),
        written=tuple(written),
        changed=lambda _, inputs, __: changed(inputs),
    )


def _step(
    tracer: Tracer, bindings: Bindings, arguments: Arguments, donate: bool, given: Any, results: Any
) -> Executable:
    """`results` are the successors of the two trees `given`."""
    signature, builder, donated = arguments.signature, tracer.builder, tracer.operations.donated
    treedef, before = TreeDef(results), TreeDef(given)
    by_path = dict(zip(before.paths(), before.leaves(given)))
    new: list[Any] = [
        x if isinstance(x, (Tensor, Boxed)) else bindings.constant(x)
        for x in treedef.leaves(results)
    ]
    old: list[Any] = [by_path.get(path) for path in treedef.paths()]
    outputs: dict[int, Output] = {}
    reused: dict[int, int] = {}  # for a result that is an input, changed or not, that one's slot
    for i in [i for i, x in enumerate(new) if isinstance(x, Tensor)]:
        value, is_param = tracer.value_of(new[i]), i < treedef.below[0].size
        is_alike = isinstance(old[i], Tensor) and form_of(new[i]) == form_of(old[i])
        replaces = old[i].value if is_alike else None
        if value is replaces:
            reused[i] = value.arg
        else:  # state from code that runs as written is that code's to place, and may be large
            in_place = replaces in donated and (is_param or value.op is not Op.RETURNED)
            outputs[i] = Output(value, replaces, in_place, is_param)
    tracer.operations.finish(list(outputs.values()))

    written = {i: x.replaces.arg for i, x in outputs.items() if x.replaces and x.in_place}
    made = {i: x.slot for i, x in enumerate(new) if isinstance(x, Boxed)}
    made |= {i: x.slot for i, x in outputs.items() if not x.in_place}
    builder.successors = [
        (x.slot, old[i].value.arg)
        for i, x in outputs.items()
        if isinstance(old[i], Tensor) and (x.slot in builder.buffers or not x.by_kernel)
    ]
    gates = {
        i: g for i, x in outputs.items() if x.replaces and (g := builder.gates.get(x.slot, -1)) >= 0
    }
    positions = {i: signature.tensors[slot] for i, slot in (reused | written).items()}
    gated = [(i, gate, signature.tensors[old[i].value.arg]) for i, gate in gates.items()]
    collect = _collector(treedef, new, made, positions, gated, len(arguments.leaves))
    same = all(i in positions or x is old[i] for i, x in enumerate(new)) and not made
    same = same and pytrees.flatten(results)[1] == pytrees.flatten(given)[1]
    counters = {id(x) for x in leaves_of_kind(results[1], "counter")}
    return _sealed(
        tracer,
        bindings,
        set(made.values()),
        in_place=same and donate,
        results=_as_given(collect) if same and donate else collect,
        written=tuple(written.values()),
        renewable=frozenset(x for i, x in written.items() if _is_renewable(outputs[i], new[i])),
        changed=_changed(signature, {slot: gates.get(i) for i, slot in written.items()}),
        allows_missing=allows_missing(
            builder,
            list(outputs.values()),
            {x for i, x in outputs.items() if id(new[i]) in counters},
        ),
        uncapturable=_why_uncapturable(builder, arguments, donate and bool(made)),
    )


def _proxies(arguments: Arguments, is_flat: bool) -> Any:
    signature, traced = arguments.signature, list(arguments.leaves)
    for slot, i in enumerate(signature.tensors):
        x = arguments.inputs[slot]
        value = given(Op.INPUT, slot, x, x.ndim > 0 if is_flat else i < signature.state_start)
        traced[i] = proxy(value, _layout.layout_of(arguments.leaves[i]))
        disguise(traced[i], arguments.leaves[i])  # a mask may pick leaves by these
    for slot, i in enumerate(signature.boxed, len(signature.tensors)):
        traced[i] = Boxed(slot)
    return signature.treedef.build(traced)


def _is_renewable(output: Output, result: Tensor) -> bool:
    """Whether it is a count, a record or the like, and not a leaf's slot."""
    value: Value = output.value
    is_slot = value.has_extent and value.op is Op.MAP and value.arg[0].row_size > 0
    return not (output.is_param or is_slot or output.patch or _layout.is_sharded(result))


def _why_uncapturable(builder: Builder, arguments: Arguments, replaces_state: bool) -> str | None:
    slots = [*range(len(arguments.signature.tensors)), *builder.held]
    if builder.conditions or builder.flags:
        return "it branches on the host, as an accumulation window does"
    if not all(streams.has_streams(builder.slots[slot].device) for slot in slots):
        return "it reads a tensor on the CPU, such as a hyperparameter or an extra"
    if replaces_state:
        return "it replaces a part of the state, which a stage that runs as written does"
    return None


def _changed(signature: Signature, written: dict[int, Any]) -> Callable[..., Sequence[Tensor]]:
    """A function for the written tensors, each of which has its gradient's slot, or None.

    It gets the addresses if gradients are missing.
    """
    local = picker(list(written))
    positions = {signature.tensors[slot] for slot in written}
    params = signature.treedef.below[0].size
    sharded = bool(signature.sharded)
    whole = picker([i for i in signature.sharded if i < params and i in positions])

    def changed(leaves: list[Any], inputs: list[Any], addresses: Any) -> Sequence[Tensor]:
        if addresses is not None:
            return [inputs[s] for s, gate in written.items() if gate is None or addresses[gate]]
        if sharded:  # a DTensor parameter counts its versions apart from its shard
            return [*local(inputs), *whole(leaves)]
        return local(inputs)

    return changed


def _collector(
    treedef: TreeDef,
    new: Sequence[Any],
    slots: dict[int, int],
    reused: dict[int, int],
    gated: Sequence[tuple[int, int, int]],
    leaf_count: int,
) -> Callable[..., Any]:
    """A function for `(params, state)`. It gets the addresses if gradients are missing."""
    places = reused | {i: leaf_count + slot for i, slot in slots.items()}
    pick = picker([places.get(i, 0) for i in range(len(new))])
    sharded = [(i, x) for i in slots if (x := getattr(new[i], "sharding", None)) is not None]
    fixed = [(i, x) for i, x in enumerate(new) if i not in slots and i not in reused]
    gated = [entry for entry in gated if entry[0] in slots]

    def collect(slots: list[Any], arguments: Arguments, addresses: Any) -> Any:
        results = list(pick(arguments.leaves + slots))
        for i, sharding in sharded:
            results[i] = _layout.assemble(results[i], sharding)
        for i, x in fixed:
            results[i] = x
        for i, gate, position in gated if addresses is not None else ():
            if not addresses[gate]:
                results[i] = arguments.leaves[position]
        return treedef.build(results)

    return collect


def _as_given(collect: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a step that is wholly in place. It need not build the trees again."""

    def given(slots: list[Any], arguments: Arguments, addresses: Any) -> Any:
        return (
            collect(slots, arguments, addresses) if arguments.is_renewed else arguments.trees[:3:2]
        )

    return given

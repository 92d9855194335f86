"""A step inside `torch.compile`: one operator if it can be, and else as written.

Dynamo follows this module, which must stay cheap to import.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.compat.engine import point_at
from funcopt._base.pytrees import Tree
from funcopt._core import sums
from funcopt._core.dispatch import Function, Trees
from funcopt._core.protocol import RUN, BaseStage
from funcopt._core.step import STEP
from funcopt._engine.runtime.donation import same_form
from funcopt.schedules._base import Schedule

# Dynamo takes a dozen of Python's frames for each call that it follows, and a wrapper that runs as
# written is seven calls. So Python's usual limit would allow only a few stages within each other.
_ROOM = 3000


@compat.constant_result
def _under_torch_func() -> bool:
    return compat.under_torch_func()  # which would otherwise be a node of the graph


def call(function: Function, tx: Any, trees: Trees) -> Any:
    return _node(function, tx, trees, False, None, []) or function.run(tx, *trees)


def fused(
    tx: Any, trees: Trees, donate: bool, backend: str, keeps_params: bool, notes: list[str]
) -> Any:
    """`fuse(tx)(...)`. A donated step that no operator can take in place is copied back."""
    params, grads, state, extra = trees
    records = not donate and torch.is_grad_enabled() and _needs_history(tx, trees)
    with torch.set_grad_enabled(records):
        if donate and (results := _node(STEP, tx, trees, True, backend, notes)):
            return results
        moved, new = _node(STEP, tx, trees, False, backend, notes) or STEP.run(tx, *trees)
        if not donate:
            return moved, new
        # A user's stage may keep the parameters in its state, which writes must not reach.
        new = pytrees.map_kind(lambda x: x.clone(), Tensor, new) if keeps_params else new
        for param, value in zip(pytrees.leaves(params), pytrees.leaves(moved)):
            if value is not param:
                _writable(param).copy_(value)
        return params, _alias(state, new, (params, grads, extra))


def report(note: str) -> Any:
    """That of the executable which a note's plan ran last. It is None for any other note."""
    from funcopt._engine.runtime.compiled.plan import plans

    return (plan := plans.get(note)) and plan.runner.last and plan.runner.last.report


def lines(note: str) -> list[str]:
    if found := report(note):
        return ["Inside torch.compile, as one node:", *found.lines()]
    return [note if " " in note else "fallback: its node ran stage by stage, or has been freed."]


def _needs_history(tx: Any, trees: Trees) -> bool:
    """If no input requires a gradient, only a hyperparameter could leave any history."""
    given = [x for x in pytrees.leaves(trees) if isinstance(x, Tensor) and x.requires_grad]
    if not given or _under_torch_func() or any([_is_learnt(x) for x in tx._walk()]):
        return True
    return not all([isinstance(x, torch.nn.Parameter) or x.is_leaf for x in given])


def _is_learnt(x: Any) -> bool:
    if isinstance(x, (BaseStage, Schedule)):
        held = [y for _, y in compat.attributes(x).items()]
        return any([_is_learnt(y) for y in held if not isinstance(y, BaseStage)])
    return isinstance(x, Tensor) and x.requires_grad


def _node(
    function: Function, tx: Any, trees: Trees, donate: bool, backend: str | None, notes: list[str]
) -> Any:
    """The results of an operator, or None. `notes` gets its plan's name, or why there is none.

    Only `fuse` gives a `backend`, and has kernels for a tree of any size.
    """
    results = has_noise = note = None
    if torch.compiler.is_dynamo_compiling():
        _set_results(donate, backend)
    if note:
        notes.append(note)
    if has_noise and function is not RUN:
        sums.check(tx, trees[0], *pytrees.flatten(trees[1]), trees[2])  # a fake has no bound
    return results


@compat.constant_result
def _set_results(donate: bool, backend: str | None) -> bool:
    """It reads its caller's `function`, `tx` and `trees`, and sets its three results."""
    from funcopt._base.compat import dynamo
    from funcopt._engine.runtime.compiled.node import add

    frame = None
    try:
        compat.aside.is_on = True
        (frame := dynamo.Frame()).make_room(_ROOM)
        if frame.is_portable:
            return True
        frame["results"], frame["has_noise"], note = add(frame, donate, backend)
    except dynamo.RestartAnalysis:
        raise
    except Exception as error:  # The code as written suits any call, and shows any real fault.
        way = "its results are copied into place" if donate else "it ran stage by stage"
        note = f"fallback: {way}, since {error}."
        logging.getLogger("funcopt.compile").debug("A call runs as written.", exc_info=True)
    finally:
        compat.aside.is_on = False
    if frame and frame.may_assign:
        frame["note"] = note
    return True


def _writable(x: Tensor) -> Tensor:
    """Up to torch 2.13, a write straight to a 0-d input of float64 is lost."""
    return x[None] if x.ndim == 0 and x.dtype == torch.float64 else x


def _alias(state: Tree, new: Tree, others: Tree) -> Tree:
    """`donation.alias`, for leaves that keep their form."""
    olds = dict(zip(pytrees.key_paths(state), pytrees.leaves(state)))
    leaves, spec = pytrees.flatten(new)
    seen: set[Tensor] = set()
    shared: set[Tensor] = set()
    for x in pytrees.leaves((state, others)):
        if isinstance(x, Tensor):
            (shared if x in seen else seen).add(x)
    moves = []
    for i, path in enumerate(pytrees.key_paths(new)):
        old: Any = olds.get(path)
        x = leaves[i]
        if same_form(old, x) and old is not x and old not in shared:
            moves.append((old, x.clone()))
            leaves[i] = old
    for old, x in moves:
        target = _writable(old)
        point_at(old, x) if type(old) is Tensor and target is old else target.copy_(x)
    return pytrees.unflatten(spec, leaves)

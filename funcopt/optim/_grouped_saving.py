"""The checkpoint of an `Optimizer` with a factory. Each parameter has a copy of what it shares."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees, secrecy
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._checkpoint.flat import VERSION_KEY
from funcopt.optim import _added, _distributed
from funcopt.optim._cohorts import States, is_shared
from funcopt.optim._group_checks import aligned, is_plain
from funcopt.optim._grouped import Grouped
from funcopt.optim._matching import delivered
from funcopt.optim._modes import TRAINING_WEIGHTS, Mode
from funcopt.optim._notes import Stamp, parsed

_NOT_SAVED = "(not saved)"  # stands for a schedule or a mask, since torch needs every key


def written(run: Grouped, optimizer: torch.optim.Optimizer, mode: Mode) -> dict[str, Any]:
    kept = mode.to_save(run.parts(optimizer))
    numbers: dict[Tensor, int] = {}
    groups, notes = [], {"options": list(run.factory.options), "eval": mode.evaluating}
    for group in optimizer.param_groups:
        options = {k: x if is_plain(x) else _NOT_SAVED for k, x in group.items() if k != "params"}
        listed = [numbers.setdefault(p, len(numbers)) for p in group["params"]]
        groups.append(options | {"params": listed})
    state, states = {}, withheld(run, optimizer)
    for p, number in numbers.items():
        if entries := states.get(p):
            state[number] = dict(entries)
            state[number] |= {TRAINING_WEIGHTS: kept[p]} if p in kept else {}
    added = _added.ids_in(cohort.state for cohort in run.current(optimizer).all())
    for group in groups:
        own = _added.taken([state.get(number, {}) for number in group["params"]], added)
        group[VERSION_KEY] = Stamp.of(notes | own, {})
    state = {n: {k: _own(k, x) for k, x in entries.items()} for n, entries in state.items()}
    return {"state": state, "param_groups": groups}


def withheld(run: Grouped, optimizer: torch.optim.Optimizer) -> States:
    """`optimizer.state` as it may be saved."""
    arrangement = run.current(optimizer)
    cohorts, before = arrangement.all(), arrangement.before
    side_by_side = {i: cohort.state for i, (_, cohort) in enumerate(arrangement.cohorts)}
    whole = None if before is None else before.state, side_by_side
    if not secrecy.must_withhold(whole):
        return optimizer.state
    first, others = secrecy.withheld(whole)
    states = defaultdict(dict, {p: dict(entries) for p, entries in optimizer.state.items()})
    for cohort, state in zip(cohorts, [*others.values(), first]):
        (saved := copy.copy(cohort)).keep(state)
        saved.show(states)
    return states


def _own(key: str, value: Any) -> Any:
    """`dcp.load` fills these in place, from a file in which they may differ."""
    return value.clone() if is_shared(key) and isinstance(value, Tensor) else value


def load_distributed(
    run: Grouped, optimizer: torch.optim.Optimizer, mode: Mode, opened: Checkpoint
) -> None:
    """A slot in its parameter's shape is read by shard, and all else whole."""
    groups, into = optimizer.param_groups, {}
    saved = _distributed.outline(opened, [n for x in groups for n in x.get("param_names", ())])
    with opened.together():
        lined_up = aligned(saved, groups)["param_groups"]
    for theirs, ours in zip(lined_up, groups):
        for key, p in zip(theirs["params"], ours["params"]):
            for name in saved["state"].get(key, {}).values():
                x = opened.tensors[name]
                like, device = (p, None) if x.shape == p.shape else (x, "cpu")
                into[name] = torch.empty_like(like, dtype=x.dtype, device=device)
    read = opened.read(into)
    state = {key: {k: read[x] for k, x in own.items()} for key, own in saved["state"].items()}
    with opened.together():
        load(run, optimizer, mode, saved | {"state": state})


def load(
    run: Grouped, optimizer: torch.optim.Optimizer, mode: Mode, state_dict: Mapping[str, Any]
) -> None:
    saved = aligned(state_dict, optimizer.param_groups)
    states, options, notes = {}, [], {}
    for number, (theirs, ours) in enumerate(zip(saved["param_groups"], optimizer.param_groups)):
        notes = parsed(theirs[VERSION_KEY]) if VERSION_KEY in theirs else {}
        if set(notes.get("options", [None])) != set(run.factory.options):
            listed = notes.get("options", [key for key in theirs if not key.startswith("param")])
            listed = pytrees.some(listed, 12)
            raise ValueError(
                f"Group {number} of the state_dict has "
                f"{f'the options {listed}' if listed else 'no options'}, so "
                f"it is not from Optimizer(params, {run.factory}). Load it into the optimizer that "
                "saved it; funcopt.optim's classes load torch's checkpoints."
            )
        own = {k: x for k, x in theirs.items() if k not in ("params", VERSION_KEY)}
        own = {k: x for k, x in own.items() if not (isinstance(x, str) and x == _NOT_SAVED)}
        # A schedule or a mask is code, and is the loading program's to choose.
        options.append(copy.deepcopy({k: x for k, x in own.items() if is_plain(ours.get(k))}))
        new = ours | options[-1]
        change = run.changed_option(ours, new)
        values = dict(zip(run.factory.arguments, run.factory.values(new)))
        unset = [name for name in run.settings(ours).live if values[name] is None]
        if change or unset:
            raise ValueError(
                f"Group {number} of the state_dict would change "
                f"{change or f'{unset[0]!r} to None'}, which is not live. Build the optimizer with "
                f"the options that were saved."
            )
        for key, p in zip(theirs["params"], ours["params"]):
            states[p] = delivered(saved["state"].get(key, {}))
        names = [x.get("param_names", ()) for x in (state_dict["param_groups"][number], ours)]
        for p, added in zip(ours["params"], _added.restored(notes, *names)):
            states[p] |= added if states[p] else {}
    kept = {p: own.pop(TRAINING_WEIGHTS) for p, own in states.items() if TRAINING_WEIGHTS in own}
    loaded = Mode.loaded(notes.get("eval", False), kept)
    loaded.check_arrived(run.parts(optimizer), {p for p, own in states.items() if own})
    arrangement = run.arranged(optimizer, states, loading=True)
    for cohort in arrangement.all():
        cohort.keep(secrecy.redrawn(cohort.state))
    run.adopt(optimizer, arrangement, states)
    vars(mode).update(vars(loaded))
    for group, own in zip(optimizer.param_groups, options):
        group.update(own)

"""Going on from a torch.optim optimizer in the middle of its run."""

from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._core.combine import PartitionState, chain, partition, set_to_zero
from funcopt._core.protocol import GradientTransformation
from funcopt._stages.adam import adam, adamw
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import scale
from funcopt._stages.sgd import sgd
from funcopt.optim._checks import named
from funcopt.optim._formulas import in_range
from funcopt.optim._groups import WithEmptyGroups
from funcopt.tree import _fields

_BUFFERS = {
    "trace": "momentum_buffer",
    "mu": "exp_avg",
    "nu": "exp_avg_sq",
    "nu_max": "max_exp_avg_sq",
}
_Members = dict[str, tuple[Tensor, dict[str, Any]]]  # by name: the parameter and torch's state


def from_torch_optim(
    optimizer: torch.optim.Optimizer, named_params: Any
) -> tuple[GradientTransformation, Tree]:
    """The `(tx, state)` that go on where an SGD, Adam or AdamW stands. It is not changed.

    Several groups become a `partition` with the labels `"group0"`, `"group1"` and so on, and
    parameters in no group are held still. `Optimizer` shows an empty group too. Each rate is the
    group's present one, as a constant. Parameters of one group that have taken different numbers
    of Adam steps are refused, since a stage keeps one count.

    Args:
        optimizer: The live optimizer.
        named_params: The module, or its parameters by name. The state is for the dict of them.

    >>> model = torch.nn.Linear(2, 1)
    >>> old = torch.optim.AdamW(model.parameters(), lr=0.1)
    >>> model(torch.ones(2)).backward()
    >>> old.step()
    >>> tx, state = fo.interop.from_torch_optim(old, model)
    >>> tx
    adamw(0.1, b1=0.9, b2=0.999, eps=1e-08, weight_decay=0.01, amsgrad=False)
    >>> optimizer = fo.Optimizer(model, tx)
    >>> optimizer.chain_state = state
    """
    if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        raise TypeError(
            f"`optimizer` is a {type(optimizer).__name__}, whose arithmetic is not known. Pass a "
            "torch.optim.SGD, Adam or AdamW itself, not a subclass or a trainer's wrapper of one."
        )
    params = named(named_params, "named_params")
    groups = {f"group{i}": group for i, group in enumerate(optimizer.param_groups)}
    members = {label: _members(optimizer, group, params) for label, group in groups.items()}
    build = _like_sgd if isinstance(optimizer, torch.optim.SGD) else _like_adam
    stages = {label: build(groups[label], own) for label, own in members.items() if own}
    labels = dict.fromkeys(params, "frozen") | {n: k for k, own in members.items() for n in own}
    if "frozen" in labels.values():
        stages["frozen"] = set_to_zero()
    with torch.no_grad():
        if len(stages) == 1:
            ((label, tx),) = stages.items()
            state = _filled(tx.init(params), members.get(label, {}))
        else:
            tx = partition(stages, labels)
            states = tx.init(params).inner_states
            state = PartitionState({k: _filled(x, members.get(k, {})) for k, x in states.items()})
    empty = {i: float(g["lr"]) for i, g in enumerate(optimizer.param_groups) if not g["params"]}
    return WithEmptyGroups(tx, empty) if empty else tx, state


def _members(optimizer: Any, group: dict[str, Any], params: dict[str, Tensor]) -> _Members:
    names = {id(p): name for name, p in params.items()}
    for p in group["params"]:
        if id(p) not in names:
            raise ValueError(
                f"The optimizer has a parameter of shape {tuple(p.shape)} that `named_params` "
                "lacks. Pass the very tensors that it was built on, not copies or a state_dict."
            )
    return {
        names[id(p)]: (p, in_range(p, optimizer.state.get(p, {}), group)) for p in group["params"]
    }


def _prepared(group: dict[str, Any], decay: float, *stages: Any) -> GradientTransformation:
    """`stages`, behind what torch does to a gradient first."""
    first = [scale(-1.0)] if group["maximize"] else []
    first += [add_decayed_weights(decay)] if decay else []
    return chain(*first, *stages) if first or len(stages) > 1 else stages[0]


def _like_sgd(group: dict[str, Any], members: _Members) -> GradientTransformation:
    momentum, dampening = float(group["momentum"]), float(group["dampening"])
    stages = [sgd(float(group["lr"]), momentum or None, group["nesterov"])]
    if momentum and dampening:
        unstarted = [
            name
            for name, (p, state) in members.items()
            if p.requires_grad and state.get("momentum_buffer") is None
        ]
        if unstarted:
            raise ValueError(
                f"torch leaves a parameter's first step undampened, and {pytrees.some(unstarted)} "
                "have not taken theirs. Take that step with the torch optimizer."
            )
        stages.insert(0, scale(1 - dampening))
    return _prepared(group, float(group["weight_decay"]), *stages)


def _like_adam(group: dict[str, Any], members: _Members) -> GradientTransformation:
    if complex_ := [name for name, (p, _) in members.items() if p.is_complex()]:
        raise ValueError(
            f"{pytrees.some(complex_)} are complex. torch's Adam scales the real and the imaginary "
            "part apart, and funcopt's by the modulus. Train torch.view_as_real of them."
        )
    rate, decay = float(group["lr"]), float(group["weight_decay"])
    b1, b2 = map(float, group["betas"])
    moments: dict[str, Any] = {"b1": b1, "b2": b2, "eps": float(group["eps"])}
    if group["decoupled_weight_decay"]:
        stage = adamw(rate, **moments, weight_decay=decay, amsgrad=group["amsgrad"])
        return _prepared(group, 0.0, stage)
    return _prepared(group, decay, adam(rate, **moments, amsgrad=group["amsgrad"]))


def _steps_taken(members: _Members) -> int:
    """The one step count of a group. A frozen parameter that never stepped has no say."""
    counts = {
        int(state.get("step", 0)): name
        for name, (p, state) in members.items()
        if p.requires_grad or "step" in state
    }
    if len(counts) > 1:
        taken = " and ".join(f"{name!r} {count}" for count, name in sorted(counts.items()))
        raise ValueError(
            f"Parameters of one group have taken different numbers of steps ({taken}), but a stage "
            "keeps one count for all. Put them in separate groups of the torch optimizer, or set "
            "requires_grad=False on those that never get a gradient."
        )
    if (count := max(counts, default=0)) >= 2**31:
        raise ValueError(f"The step count {count} does not fit in 32 bits. Lower it first.")
    return count


def _filled(state: Tree, members: _Members) -> Tree:
    """One group's fresh state, with torch's buffers copied into it."""
    for field, buffer in _BUFFERS.items():
        for name, slot in (_fields.own(state, field) or {}).items():
            if isinstance(slot, Tensor) and (old := members[name][1].get(buffer)) is not None:
                slot.copy_(old)
    steps = _steps_taken(members)
    for field in ("count", "schedule_count"):
        if (counter := _fields.own(state, field)) is not None:
            counter.fill_(steps)
    return state

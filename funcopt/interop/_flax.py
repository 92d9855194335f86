"""Going on in torch with a run from Flax."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from funcopt._base import pytrees
from funcopt._base.descriptions import fields_of
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, chain
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.rounding import CompensateRoundingState, RoundStochasticallyState
from funcopt._stages.sgd import trace
from funcopt.interop._containers import Path, entries, has_leaves
from funcopt.interop._lookalikes import with_lookalikes
from funcopt.interop._slots import Weights, is_slots, moved
from funcopt.interop._state import adapt, check_side, into_torch
from funcopt.interop._weights import Weight, matched
from funcopt.optim._grouped import Grouped
from funcopt.optim._optimizer import Optimizer

_SPARE = {"count", "schedule_count", "learning_rate", "grad_norm"}  # of a rate, or of a clip


def load_flax(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    variables: Tree,
    opt_state: Tree = None,
    *,
    names: Mapping[str, str] | None = None,
    transposes: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Copy a Flax run into a model and its optimizer. If it does not fit, nothing changes.

    The trees may be Linen's or nnx's, live or as Orbax restores them with no target. Each slot of
    the state is renamed and transposed with its weight. Hyperparameters are the optimizer's own.

    Args:
        model: It gets every parameter, and the buffers that Flax has too.
        optimizer: An `Optimizer`, or an Adam, AdamW or SGD of `optim` or of torch. A finished
            chain must be the one that ran in JAX. None loads only the weights.
        variables: The parameters, with any batch statistics: Linen's `params`, its dict of
            collections, or `nnx.state(model)`.
        opt_state: The state of the run's optax transformation.
        names: Flax's path, with dots, for each layer or tensor that has another name there. Within
            a layer, `weight` finds `kernel`, `scale` or `embedding`, and `running_mean` and
            `running_var` find `mean` and `var`.
        transposes: For a tensor, Flax's axes in torch's order, as `permute` takes them. Neighbours
            are then merged if torch has fewer. The kernels of Linear and Conv layers need no entry.

    >>> import jax.numpy as jnp, optax
    >>> params = {"Dense_0": {"kernel": jnp.ones((3, 2)), "bias": jnp.zeros(2)}}
    >>> _, opt_state = optax.adam(0.1).update(params, optax.adam(0.1).init(params))
    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    >>> optimizer = fo.Optimizer(model, fo.adam(0.1))
    >>> fo.interop.load_flax(model, optimizer, params, opt_state, names={"0": "Dense_0"})
    >>> fo.tree.get(optimizer.chain_state, "mu")["0.weight"][0]
    tensor([0.1000, 0.1000, 0.1000])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` is a {type(model).__name__}. Pass the torch.nn.Module.")
    if not isinstance(optimizer, Optimizer | torch.optim.Adam | torch.optim.SGD | None):
        raise TypeError(
            f"`optimizer` is a {type(optimizer).__name__}, whose state optax does not keep. Pass "
            "an Adam, AdamW or SGD, or funcopt.Optimizer(model, tx) with the chain that ran in JAX."
        )
    if (optimizer is None) != (opt_state is None):
        raise TypeError("Pass both `optimizer` and `opt_state`, or None for both.")
    check_side(opt_state, "opt_state", in_torch=False)
    with torch.no_grad():
        weights = matched(model, variables, names or {}, transposes or {})
        values = [into_torch(x.turned(x.value).to(x.tensor.dtype), x.tensor) for x in weights]
        if optimizer is not None:
            by_id = {id(x.tensor): x for x in weights}
            if any(id(p) not in by_id for group in optimizer.param_groups for p in group["params"]):
                raise ValueError(
                    "`optimizer` has a parameter that `model` lacks. Build it on this model."
                )
            load = _load_chain if isinstance(optimizer, Optimizer) else _load_torchs
            load(optimizer, opt_state, by_id)
        for weight, value in zip(weights, values):
            weight.tensor.copy_(value)


def _load_chain(optimizer: Any, opt_state: Tree, by_id: dict[int, Weight]) -> None:
    optimizer._check_training()
    if optimizer.state_bits < 32:
        raise ValueError(
            "optax's state is in floats. Load it into an optimizer without `state_bits`, and give "
            "that one's state_dict to this."
        )
    parts = [
        (like, with_lookalikes(tx, like, {name: by_id[id(p)] for name, p in params.items()}))
        for (like, params), tx in zip(optimizer._run.parts(optimizer), _chains(optimizer._run))
    ]
    if isinstance(optimizer._run, Grouped):
        optimizer.chain_state = tuple(_by_stage(opt_state, parts))
    elif optimizer.rounding != "nearest":  # which adds a stage
        optimizer.chain_state = _by_stage(opt_state, parts)[0]
    else:
        optimizer.chain_state = moved(opt_state, *parts[0])


def _chains(run: Any) -> list[GradientTransformation]:
    """What made each of the states in `run.parts`."""
    stages, before = run.stages(run.view.layout.setup), run.options.before
    if isinstance(run, Grouped):
        return [*[stages[number] for number in sorted(run.view.chain_state[1])], before]
    return [stages[0] if before is None else chain(before, stages[0])]


def _load_torchs(optimizer: Any, opt_state: Tree, by_id: dict[int, Weight]) -> None:
    saved, parts = optimizer.state_dict(), []
    for group, numbered in zip(optimizer.param_groups, saved["param_groups"]):
        if group.get("amsgrad") or group.get("dampening"):
            raise ValueError(
                "With `amsgrad` or `dampening`, torch keeps another state than optax does. Pass "
                "funcopt.Optimizer(model, tx) with the chain that ran in JAX."
            )
        params = {n: p for n, p in zip(numbered["params"], group["params"]) if p.requires_grad}
        if params and ("betas" in group or group["momentum"]):
            like = (scale_by_adam() if "betas" in group else trace(0.0)).init(params)
            parts.append((like, {n: by_id[id(p)] for n, p in params.items()}))
    states: dict[int, dict[str, Tensor]] = {}
    for state in _by_stage(opt_state, parts):
        if hasattr(state, "trace"):
            states |= {n: {"momentum_buffer": x} for n, x in state.trace.items()}
        for n, mu in getattr(state, "mu", {}).items():
            states[n] = {"step": state.count.float(), "exp_avg": mu, "exp_avg_sq": state.nu[n]}
    optimizer.load_state_dict(saved | {"state": states})


def _stages(node: Any, path: Path = ()) -> dict[Path, Any]:
    """The states that hold something, in whatever chains, masks and partitions they are."""
    inside = entries(node)
    if not (inside and has_leaves(node)):
        return {}
    if "hyperparams" in inside and "inner_state" in inside:  # the groups hold those
        inside = {"inner_state": inside["inner_state"], "count": {"count": inside["count"]}}
    elif not (_only_holds(node) or path[-1:] == ("inner_states",)):
        return {path: node}
    return {at: x for key, own in inside.items() for at, x in _stages(own, (*path, key)).items()}


def _only_holds(node: Any) -> bool:
    keys = list(entries(node) or ())
    return all(map(str.isdigit, keys)) or keys in (["inner_state"], ["inner_states"])


def _fields(node: Any) -> set[str]:
    return {name for name, x in (entries(node) or {}).items() if has_leaves(x)}


def _fits(node: Any, like: Any, weights: Weights) -> bool:
    given = entries(adapt(node, like)) or {}
    slots = {k: x for k, x in (entries(like) or {}).items() if is_slots(x, weights)}
    return _fields(given) == _fields(like) and all(
        has_leaves(weights[name].slot_in(given[field]))
        for field in slots.keys() & _fields(node)
        for name, slot in slots[field].items()
        if has_leaves(slot)
    )


def _by_stage(opt_state: Tree, parts: list[tuple[Tree, Weights]]) -> list[Tree]:
    """Each group's state. Groups, a clip and a scheduler do the work of some of optax's stages, so
    each stage here takes the first of Flax's that has its fields, for its parameters."""
    theirs, used = _stages(opt_state), set[Path]()

    def filled(like: Any, weights: Weights, taken: set[Path], key: Any = None) -> Any:
        if not _fields(like):
            return like
        if _only_holds(like) or key == "inner_states":
            return pytrees.map_fields(lambda key, x: filled(x, weights, taken, key), like)
        is_spare = _fields(like) <= {"schedule_count", *fields_of(type(like), "record")}
        fitting = [at for at, node in theirs.items() if _fits(node, like, weights)]
        fitting = [at for at in fitting if at not in taken] or fitting * is_spare
        if not fitting:
            if is_spare or isinstance(like, (CompensateRoundingState, RoundStochasticallyState)):
                return like
            kept = [sorted(_fields(node)) for node in theirs.values()]
            raise ValueError(
                f"`opt_state` has no stage with {sorted(_fields(like))} for all of "
                f"{pytrees.some([x.name for x in weights.values()])}. Its stages have {kept}. Use "
                "the same optimizer with groups as it had masks, or pass a finished chain."
            )
        taken.add(at := fitting[0])
        used.add(at)
        return moved(theirs[at], like, weights, at)

    states = [filled(like, weights, set()) for like, weights in parts]
    for at, node in theirs.items():
        if at not in used and not _fields(node) <= _SPARE:
            raise ValueError(
                f"{pytrees.describe('opt_state', at)} has {sorted(_fields(node))}, which the "
                "optimizer does not keep. Give it that stage too, as the chain in JAX has."
            )
    return states

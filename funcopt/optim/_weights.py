"""Which weights a model holds: those to train, those to evaluate, or some that a user loaded."""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.compat.optim import Insides, drop_gathered_weights, insides, writes_to
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import vectors
from funcopt._checkpoint.keys import unwrapped
from funcopt._distributed.layout import is_sharded
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._stages.averaging import AverageWeights, AverageWeightsState
from funcopt._stages.wrappers.schedule_free import (
    ScheduleFree,
    is_schedule_free,
    schedule_free_eval_params,
)
from funcopt.optim._buffers import Buffers, Named
from funcopt.optim._saved import Saved
from funcopt.optim._slow_weights import SlowWeights, SlowWeightsState

TRAINING_WEIGHTS = "training_weights"  # their key in a checkpoint from eval mode
Parts = list[tuple[Tree, Named]]  # each state, and the parameters that it is for
Values = dict[Tensor, Tensor]  # by parameter

_STAGES = {"average": "average_weights", "z": "schedule_free", "slow": "lookahead"}
_TWO_SETS = (AverageWeights, ScheduleFree, SlowWeights)
_FIELDS = ((AverageWeightsState, "average"), (SlowWeightsState, "slow"))
_PASSES = {"value_fn", "grad_fn", "obj_fn"}  # the extras through which a stage runs the model


def _field(node: Any) -> str | None:
    """The one that holds a second set of weights."""
    return (
        "z"
        if is_schedule_free(node)
        else next((x for k, x in _FIELDS if isinstance(node, k)), None)
    )


def _split(node: Any, slot: Any, params: Named) -> Values | None:
    """Each parameter's part of a slot, if it can be found. Under `flatten` they are views."""
    if pytrees.mirrors(params, slot):
        return {p: slot[name] for name, p in params.items() if isinstance(slot[name], Tensor)}
    sizes, names = dict(vectors.known_leaves(node) or ()), sorted(params)
    own = [params[name] for name, saved in zip(names, unwrapped(names)) if saved in sizes]
    if not own or any(p.dtype != getattr(slot, "dtype", None) or is_sharded(p) for p in own):
        return None
    return {p: x.view(p.shape) for p, x in zip(own, slot.split([p.numel() for p in own]))}


def _sets(parts: Parts, field: str) -> list[tuple[Any, Any]]:
    """Each state that has this field, and what `_split` makes of that."""
    nodes = [(x, params) for state, params in parts for x in pytrees.named_tuples(state)]
    return [(x, _split(x, getattr(x, field), own)) for x, own in nodes if _field(x) == field]


def _pairs(parts: Parts, field: str) -> list[tuple[Tensor, Tensor]]:
    return [pair for _, own in _sets(parts, field) for pair in (own or {}).items()]


def _wider(parts: Parts) -> Values:
    """The averages that their parameters cannot hold exactly, and so cannot change places with."""
    return {p: x for p, x in dict(_pairs(parts, "average")).items() if x.dtype != p.dtype}


def _schedule_free(parts: Parts, undo: bool = False) -> Values:
    """Its x from its y. With 1 / b1 for b1, the same formula gives y from x."""
    found: Values = {}
    for node, own in _sets(parts, "z"):
        b1 = 1 / node.b1 if undo else node.b1
        alone = node._replace(b1=b1, z=[*own.values()], base_optimizer_state=())
        found.update(zip(own, schedule_free_eval_params(alone, [*own])))
    averaged = dict(_pairs(parts, "average"))
    return {p: x for p, x in found.items() if p not in averaged}


def _swapped(parts: Parts, kept: Collection[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The weights that change places with a slot. A moving average wins over slow weights."""
    averages = dict(_pairs(parts, "average"))
    slow = [(p, slot) for p, slot in _pairs(parts, "slow") if p not in averages]
    return slow + [(p, slot) for p, slot in averages.items() if p not in kept]


def _swap(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for p, other in pairs:
        held = p.clone()
        p.copy_(other)
        other.copy_(held)


def _version(p: Tensor) -> int:
    return 0 if p.is_inference() else writes_to(p)


class _LoadHook:
    """It does not keep the optimizer alive. In a copy of the model it does nothing."""

    def __init__(self, weights: "Weights", module: Insides) -> None:
        self.weights, self.module = weakref.ref(weights), module[:3]
        self.first = dict(module.parameters.items())  # FSDP2 swaps them for whole ones

    def __call__(self, given: dict[str, Any], prefix: str, *_: Any) -> None:
        if (weights := self.weights()) is None:
            return
        (name, params, buffers), is_resume = self.module, weights.resumed == weights.evaluating
        for key, x in [*params.items(), *buffers.items()]:
            if x is not None and getattr(given.get(prefix + key), "shape", None) == x.shape:
                if key in buffers:
                    weights.buffers.load(name + key, given[prefix + key], is_resume)
                elif not is_resume:
                    weights.loaded.update((x, self.first.get(key, x)))

    def __reduce__(self) -> Any:
        return getattr, ("", "format")  # which takes any arguments, and needs no funcopt


class Weights:
    """A chain with one set of weights is never `evaluating`.

    Attributes:
        kept: The training weights that evaluation weights have overwritten. Others change places
            with a slot: lookahead's slow weights, or a moving average in their own dtype.
        loaded: The parameters that the model has loaded. Nothing is done about them until `settle`,
            since the optimizer's own load may follow, and `dcp.load` fills its tensors in place.
        resumed: From the optimizer's load until its next step, the checkpoint's `evaluating`.
        modules: Those of the model, or None if the parameters came bare.
        is_needed: Whether steps must go through `step`.
    """

    def __init__(self, model: torch.nn.Module | None = None) -> None:
        self._model = None if model is None else weakref.ref(model)
        self.modules: list[Insides] | None = None
        self.evaluating = self.is_needed = False
        self.resumed: bool | None = None
        self.kept: Values = {}
        self.loaded: set[Tensor] = set()
        self.buffers = Buffers()
        self._bare: set[int] = set()  # the parameters whose loads no hook sees
        self._noted: tuple[list[Tensor], list[int]] = [], []

    @property
    def model(self) -> torch.nn.Module | None:
        return None if self._model is None else self._model()

    @torch.inference_mode(False)
    def watch(self, optimizer: Any) -> None:
        """Once the groups are there, and whenever they change."""
        run = optimizer._run
        chains = run.all_stages(setup := run.settle(optimizer.param_groups))
        stages, copies = [x for tx in chains for x in tx._walk()], run.may_copy(setup)
        is_watched = copies or any(_PASSES.intersection(tx._extras()) for tx in chains)
        if is_watched and (model := self.model) is not None:
            self.modules = insides(model)
        self.is_needed = self.modules is not None or any(isinstance(x, _TWO_SETS) for x in stages)
        key = f"funcopt {id(self)}"
        for module in (self.modules or ()) if copies else ():
            if not isinstance(module.load_hooks.get(key), _LoadHook):
                weakref.finalize(self, module.load_hooks.pop, key, None)
                module.load_hooks[key] = _LoadHook(self, module)
        held = {id(p) for module in self.modules or () for p in module.parameters.values()}
        self._bare = {id(p) for group in optimizer.param_groups for p in group["params"]} - held
        self.buffers.watch(self.modules or [])
        if any(isinstance(x, AverageWeights) for x in stages):
            self.buffers.start(self.buffers.places.keys() - self.buffers.averages.keys())
        if self.buffers.unsure:
            self._note([p for group in optimizer.param_groups for p in group["params"]])

    def _note(self, params: Iterable[Tensor]) -> None:
        own = list(filter(numerics.is_inexact, params))
        self._noted = own, list(map(_version, own))

    def _rewritten(self) -> list[bool]:
        return [_version(p) != was for p, was in zip(*self._noted)]

    def _all_rewritten(self) -> list[Tensor]:
        """The bare parameters, if not one is as it was."""
        rows = [row for row in zip(self._noted[0], self._rewritten()) if id(row[0]) in self._bare]
        return [p for p, _ in rows] if all(is_new for _, is_new in rows) else []

    @torch.inference_mode(False)
    def settle(self, run: Any) -> None:
        """Before anything reads the state. A loaded weight is both sets at once."""
        if self.buffers.unsure and not self.evaluating and any(self._rewritten()):
            self.buffers.start(set(self.buffers.unsure))  # they may have been filled in place too
            self._note(self._noted[0])
        if self.loaded:
            run.view.retake(self.loaded)
            self.kept |= {p: p.detach().clone() for p in self.loaded & self.kept.keys()}
            self.loaded = set()

    def begin(self, run: Any) -> None:
        """Before a step has moved any weight."""
        if self.loaded or self.buffers.unsure:
            self.settle(run)
        self.resumed, self.buffers.unsure = None, set()

    def step(self, run: Any, stepper: Any, extra: Any, closure: Any, *rest: Any) -> None:
        with self.buffers.stepping(run, stepper.tx, closure, extra.keys() & _PASSES) as again:
            stepper.step(run.view.tree, run._state, extra, again, *rest)
        if self._bare:
            self._note(run.view.tree.values())

    @torch.inference_mode(False)
    @torch.no_grad()
    def eval(self, optimizer: Any) -> None:
        self.settle(run := optimizer._run)
        if run.has_stepped and self.resumed is None and self._all_rewritten():
            raise RuntimeError(
                "Every bare parameter has been rewritten since the last step. If that was a load, "
                "eval() would overwrite it with older weights. Pass the model to Optimizer, beside "
                "groups as `model=`, which then tells a load from an edit."
            )
        parts = run.parts(optimizer)
        for field, stage in _STAGES.items():
            if any(own is None for _, own in _sets(parts, field)):
                raise ValueError(
                    f"eval() cannot find the weights that {stage} keeps inside flatten or the "
                    f"like. Put {stage} outside that wrapper."
                )
        new = _schedule_free(parts) | {p: x.to(p.dtype) for p, x in _wider(parts).items()}

        def write() -> None:
            _swap(pairs)
            self.buffers.eval()
            self.evaluating, self.kept = True, new

        if pairs := [*new.items(), *_swapped(parts, new)]:
            self._switch(run, write)

    @torch.inference_mode(False)
    @torch.no_grad()
    def train(self, optimizer: Any) -> None:
        self.loaded.update(() if self.resumed else self._all_rewritten())
        self.settle(run := optimizer._run)
        parts = run.parts(optimizer)

        def write() -> None:
            _swap(_swapped(parts, self.kept)[::-1])
            # `dcp.load` reads only the keys that it is asked for, so they may not have arrived.
            arrived = self.kept.keys() - dict(_pairs(parts, "average")).keys()
            for p, x in (({} if arrived else _schedule_free(parts, undo=True)) | self.kept).items():
                p.copy_(x)
            self.buffers.train()
            self.evaluating, self.kept = False, {}

        self._switch(run, write)

    def _switch(self, run: Any, write: Callable[[], None]) -> None:
        untouched = list(filter(run.view.is_untouched, run.view.leaves))
        uninterrupted(write)
        self.resumed = None
        run.view.mark(untouched)  # they changed places with their equals, and are still to be taken
        drop_gathered_weights(run.view.tree.values())
        self._note(run.view.tree.values())
        self.is_needed = True

    def _traded(self, parts: Parts) -> Values:
        """The slots of moving averages that hold training weights."""
        averages = dict(_pairs(parts, "average")) if self.evaluating else {}
        return {p: x for p, x in averages.items() if p not in self.kept}

    def shown(self, optimizer: Any) -> Tree:
        """The chain's state, which `averaged_params` and the like read rightly in either mode."""
        self.settle(run := optimizer._run)
        state = run.chain_state(optimizer)
        if not self.evaluating:
            return state
        traded = self._traded(parts := run.parts(optimizer))
        homes = {id(slot): p.detach() for p, slot in traded.items()}
        for node, own in _sets(parts, "average"):
            if isinstance(node.average, Tensor) and own:  # under `flatten`
                joined = [(p if p in traded else x).detach().flatten() for p, x in own.items()]
                homes[id(node.average)] = torch.cat(joined)
        homes |= {id(node.b1): torch.ones_like(node.b1) for node, _ in _sets(parts, "z")}
        leaves, spec = pytrees.flatten(state)
        return pytrees.unflatten(spec, [homes.get(id(x), x) for x in leaves])

    @torch.inference_mode(False)
    @torch.no_grad()
    def assign(self, optimizer: Any, state: Tree) -> None:
        """A state like the one `shown`."""
        self.settle(run := optimizer._run)
        training = {p: x.clone() for p, x in self._traded(run.parts(optimizer)).items()}
        run.set_chain_state(optimizer, state)

        def write() -> None:
            for p, slot in self._traded(run.parts(optimizer)).items():
                p.copy_(slot)
                slot.copy_(training[p])

        if training:
            self._switch(run, write)

    @torch.no_grad()
    def saved(self, optimizer: Any) -> tuple[Values, dict[str, Any]]:
        """The training weights of a checkpoint, and its notes.

        `dcp.load` reads only the keys that it is asked for, in whatever mode. So those that nothing
        else could bring back are there in both modes, as copies that it may fill.
        """
        self.settle(run := optimizer._run)
        needed = {p: p.detach().clone() for p in _wider(run.parts(optimizer)) if p not in self.kept}
        notes: dict[str, Any] = self.buffers.notes() | ({"eval": True} if self.evaluating else {})
        # Accelerate saves and loads a new optimizer, and the model's weights may come after that.
        rows = list(zip(run.view.homes, run.view.leaves)) if run.view.untouched else []
        taken = {home.key for home, x in rows if not run.view.is_untouched(x)}
        untaken = sorted({home.key for home, _ in rows} - taken)
        return self.kept | needed, notes | ({"untaken": untaken} if untaken else {})

    def checked(self, optimizer: Any, saved: Saved) -> Callable[[], None]:
        """Take our entries out of a checkpoint, and return the function that goes on from them."""
        owns, evaluating = saved.states, any(notes.get("eval") for notes in saved.notes)
        kept = {p: own.pop(TRAINING_WEIGHTS) for p, own in owns.items() if TRAINING_WEIGHTS in own}
        if any(getattr(x, "shape", None) != p.shape for p, x in kept.items()):
            raise ValueError(
                f"The state_dict's {TRAINING_WEIGHTS!r} do not have the shapes of the parameters. "
                "Load it with the model that was saved."
            )
        needed = _wider(optimizer._run.parts(optimizer)) if evaluating else {}
        if lost := [p for p in needed if owns.get(p) and p not in kept]:
            raise ValueError(
                f"The state_dict is from eval mode, but lacks the {TRAINING_WEIGHTS!r} that "
                f"average_weights needs for {lost[0].dtype} parameters. Load it in the dtype that "
                "was saved, and without flatten_optimizer_state_dict, which drops them. Or save "
                "after optimizer.train()."
            )
        kept = {p: _flat.loaded(p, [x]) for p, x in kept.items() if evaluating}
        buffers = self.buffers.read(saved.notes)

        def commit() -> None:
            self.restore(evaluating, kept, evaluating, buffers)
            view, keys = optimizer._run.view, {k for x in saved.notes for k in x.get("untaken", ())}
            view.mark([x for home, x in zip(view.homes, view.leaves) if home.key in keys])
            self.watch(optimizer)

        return commit

    def pickled(self, run: Any) -> tuple[Any, ...]:
        """The arguments of `restore`. They hold no module, and no hook that might not pickle."""
        self.settle(run)
        modules = [
            (*x[:4], x.load_hooks if all(type(key) is str for key in x.load_hooks) else {})
            for x in self.modules or ()
            if isinstance(x.parameters, dict)  # a scripted module has none
        ]
        return self.evaluating, self.kept, self.resumed, self.buffers.pickled(), modules or None

    def restore(
        self,
        evaluating: bool,
        kept: Values,
        resumed: Any = None,
        buffers: Any = (),
        modules: Any = None,
    ) -> None:
        self.evaluating, self.kept, self.resumed = evaluating, dict(kept), resumed
        self.loaded, self._noted, self.buffers = set(), ([], []), Buffers(*buffers)
        self.modules = self.modules if modules is None else [Insides(*x) for x in modules]

"""`Optimizer` with a finished chain: one state for all parameters, and a group for each rate."""

import functools
import itertools
import operator
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import vectors
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._checkpoint.keys import names_a_record
from funcopt._checkpoint.windows import split_key
from funcopt._core.protocol import GradientTransformation
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt.optim import _distributed, _matching, _saving
from funcopt.optim._binding import Binding, by_key, wants_training
from funcopt.optim._group_checks import check_not_swapped
from funcopt.optim._groups import Tie
from funcopt.optim._in_backward import Opened
from funcopt.optim._misfiled import Held, check_rates
from funcopt.optim._modes import TRAINING_WEIGHTS, Mode, Parts
from funcopt.optim._partitions import Partitions
from funcopt.optim._reports import ReportingGroup, reported
from funcopt.optim._stepper import Closure
from funcopt.optim._torch_state import are_same, snapshot

Base = torch.optim.Optimizer

_ABSENT = object()


class Chained:
    def __init__(
        self, tx: GradientTransformation, backend: str | None, ties: list[Tie], binding: Binding
    ) -> None:
        self.tx, self.backend, self.ties, self.binding = tx, backend, ties, binding
        self._extras, self._partitions = tx._extras(), Partitions()
        self._snapshot: list[Any] = []
        self._entries: list[dict[str, Any]] = []  # of `optimizer.state`, for each leaf
        self._shown_in: Any = None
        self._has_counted = self._has_warned = False

    def attach(self, optimizer: Base) -> None:
        self._partitions.check_stages(optimizer.param_groups, [self.tx])
        optimizer.param_groups[:] = map(ReportingGroup, optimizer.param_groups)
        for tie, group in zip(self.ties, optimizer.param_groups):
            group.report = functools.partial(self._report, tie)  # type: ignore[attr-defined]
        self._adopt(optimizer, self.binding)

    def _report(self, tie: Tie, key: str) -> Any:
        return reported(key, tie.names, self.binding.reports, self.binding.leaves)

    def add_group(self, optimizer: Base, group: Any) -> None:
        raise TypeError(
            "This funcopt.Optimizer takes its groups from the chain. To add groups, pass a "
            "factory, as in Optimizer(params, funcopt.adamw, lr=1e-3). Or give it all the "
            "parameters at the start, frozen ones too, and use partition(...) for their different "
            "settings."
        )

    def takes(self, optimizer: Base) -> tuple[str, ...]:
        return self._extras

    def parts(self, optimizer: Base) -> Parts:
        binding = self.current(optimizer)
        return [(binding.state, binding.params)]

    def chain_state(self, optimizer: Base) -> Tree:
        return self.current(optimizer).state

    def set_chain_state(self, optimizer: Base, state: Tree) -> None:
        binding = self.current(optimizer)
        try:
            saved = by_key(vectors.to_sorted(state))
            binding = _with_room_for(saved, binding)
            names = {None, *binding.trained}
            saved[_flat.VERSION_KEY] = torch.tensor(_flat.SORTED_VECTORS, device="cpu")
            binding.load({k: x for k, x in saved.items() if binding.split(k)[0] in names}, set())
        except (TypeError, ValueError) as error:
            error.add_note(
                f"`chain_state` takes a state of {self.tx!r}. That of a `chain` is the tuple "
                "of its stages' states. For the optimizer's state_dict, call load_state_dict."
            )
            raise
        for tie, group in zip(self.ties, optimizer.param_groups):
            rate = None if tie.rate is None else binding.rates[tie.rate]
            if rate is not None and rate.is_constant and rate.live is None:  # it is in the state
                group["lr"] = binding.leaves[rate.position].item()
        self._has_counted = True
        self._adopt(optimizer, binding)

    def explain(self) -> str:
        fused = self.binding.stepper.fused
        return f"{self.tx!r} runs eagerly." if fused is None else fused.explain()

    def stages(self, optimizer: Base) -> list[GradientTransformation]:
        return [self.tx]

    def opened(self, optimizer: Base) -> Opened:
        binding = self._with_rates(optimizer)
        return Opened(binding.tx, binding.tree, binding.state, binding.owners, {}, self.backend)

    def _with_rates(self, optimizer: Base) -> Binding:
        for live, value in self.binding.copies.follow():
            index, rate = next((k, x) for k, x in enumerate(self.binding.rates) if x.live is live)
            rate.write(value, self.binding.leaves)
            for tie, group in zip(self.ties, optimizer.param_groups):
                group.update({"lr": value} if tie.rate == index else {})
        binding = self.current(optimizer)
        for tie, group in zip(self.ties, optimizer.param_groups):
            tie.take_rate(group, binding.rates, binding.leaves)
        for index, rate in enumerate(binding.rates):
            if isinstance(rate.given, Tensor) and all(tie.rate != index for tie in self.ties):
                rate.write(rate.given, binding.leaves)
        return binding

    def step(self, optimizer: Base, extra: dict[str, Any], closure: Closure | None) -> None:
        binding = self._with_rates(optimizer)
        try:
            binding.step(extra, closure, functools.partial(self._show_state, optimizer))
            self._has_counted = True
            self._show_rates(optimizer, binding)
        except BaseException:  # an interrupt may come after the step, and skip what follows it
            self._show_rates(optimizer, binding)
            raise

    def written(self, optimizer: Base, mode: Mode) -> dict[str, Any]:
        binding = self.current(optimizer)
        if not binding.params[binding.owner].requires_grad:  # distributed checkpoints drop those
            binding = self.current(optimizer, anew=True)
        return _saving.written(binding, self.ties, optimizer.param_groups, mode)

    def load(self, optimizer: Base, mode: Mode, state_dict: Mapping[str, Any]) -> None:
        saved = _matching.read(state_dict, self.ties, _held(self.current(optimizer)))
        check_rates(saved, self.ties, optimizer.param_groups, self.binding)
        self._take(optimizer, mode, saved, self._training_weights(saved), _flat.load_state_dict)

    def load_distributed(self, optimizer: Base, mode: Mode, opened: Checkpoint) -> None:
        outline = _distributed.outline(opened, list(self.current(optimizer).params))
        with opened.together():
            saved = _matching.read(outline, self.ties, None)
        names = self._training_weights(saved)
        kept = {p: torch.empty_like(p) for p in names}
        if saved.is_evaluating:
            opened.read({names[p]: x for p, x in kept.items()})
        self._take(optimizer, mode, saved, kept, opened.load)

    def _training_weights(self, saved: _saving.Saved) -> dict[Tensor, Any]:
        found = {name: own for name, own in saved.states.items() if TRAINING_WEIGHTS in own}
        return {self.binding.params[name]: own.pop(TRAINING_WEIGHTS) for name, own in found.items()}

    def _take(
        self,
        optimizer: Base,
        mode: Mode,
        saved: _saving.Saved,
        kept: dict[Tensor, Tensor],
        loader: Any,
    ) -> None:
        loaded = Mode.loaded(saved.is_evaluating, kept)
        delivered = {self.binding.params[name] for name, own in saved.states.items() if own}
        loaded.check_arrived(self.parts(optimizer), delivered)
        binding = saved.loaded(self.current(optimizer), loader)
        for tie, group, given in zip(self.ties, optimizer.param_groups, saved.groups):
            if given is not None:
                is_record = _saving.notes_of(given).get("lr_is_record")
                tie.take_saved(group, _saving.settings(given), is_record, binding)
        vars(mode).update(vars(loaded))
        self._has_counted = True
        self._adopt(optimizer, binding)

    def current(self, optimizer: Base, anew: bool = False) -> Binding:
        """The binding, made anew if someone has changed the parameters or `state` since."""
        old, groups = self.binding, optimizer.param_groups
        if self._is_as_shown(optimizer) and not anew and not any(map(wants_training, old.frozen)):
            return old
        check_not_swapped(optimizer, self._shown_in)
        self._partitions.check_stages(groups, [self.tx])
        if [len(g["params"]) for g in groups] != [len(t.names) for t in self.ties]:
            raise RuntimeError(
                "`param_groups` has gained or lost parameters. Build a new funcopt.Optimizer, or "
                "give it a factory in place of a finished chain."
            )
        params = dict(old.params)
        for tie, group in zip(self.ties, groups):
            params.update(zip(tie.names, group["params"]))
        # A parameter that has replaced another may have been given its state.
        heirs = {p: params[n] for n, p in old.params.items() if optimizer.state.get(params[n])}
        found = [optimizer.state[heirs.get(p, p)].get(key, _ABSENT) for p, key in old.homes]
        leaves = [held if x is _ABSENT else x for x, held in zip(found, old.leaves)]
        dropped = [key for key, x in zip(old.keys, found) if x is _ABSENT]
        binding = old.anew(params, set())
        own, shared = binding.counts_of(late := binding.trained - old.trained)
        binding.inherit(pytrees.unflatten(pytrees.flatten(old.state)[1], leaves), dropped + own)
        if shared and self._has_counted and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{pytrees.some(sorted(late), 3)} became trainable late, and will share "
                f"{shared[0]!r} with the other parameters. With no bias correction of its own, a "
                "leaf's first steps may be several times too large. Pass a factory, as in "
                "Optimizer(model, funcopt.adamw, lr=1e-3), or use funcopt.optim, or give these "
                "parameters a stage of their own with partition(...).",
                stacklevel=2,
            )
        self._adopt(optimizer, binding)
        return binding

    def _is_as_shown(self, optimizer: Base) -> bool:
        binding = self.binding
        if not are_same(snapshot(optimizer, []), self._snapshot):  # a tensor is slow to hash
            if _ids(optimizer) != self._ids:
                return False
            self._entries = [optimizer.state[p] for p, _ in binding.homes]
            self._keys, self._snapshot = [key for _, key in binding.homes], snapshot(optimizer, [])
        found = map(dict.get, self._entries, self._keys, itertools.repeat(_ABSENT))
        return all(map(operator.is_, found, binding.leaves)) and _forms(binding) == self._forms

    def _adopt(self, optimizer: Base, binding: Binding) -> None:
        uninterrupted(self._show, optimizer, binding)

    def _show(self, optimizer: Base, binding: Binding) -> None:
        self.binding, self._ids, self._forms = binding, _ids(optimizer), _forms(binding)
        self._snapshot, self._entries = [], []
        self._shown_in = optimizer.state
        optimizer.state.clear()
        optimizer.state.update({p: {} for n, p in binding.params.items() if n in binding.trained})
        self._show_state(optimizer, binding)
        self._show_rates(optimizer, binding)

    def _show_state(self, optimizer: Base, binding: Binding) -> None:
        for (p, key), leaf in zip(binding.homes, binding.leaves):
            optimizer.state[p][key] = leaf

    def _show_rates(self, optimizer: Base, binding: Binding) -> None:
        for tie, group in zip(self.ties, optimizer.param_groups):
            tie.show_rate(group, binding.rates, binding.leaves)


def _held(binding: Binding) -> Held:
    needed: dict[str, set[str]] = {name: set() for name in binding.params}
    for name, key in map(binding.split, by_key(binding.state)):
        if not names_a_record(key):
            needed[binding.owner if name is None else name].add(split_key(key)[0])
    return {name: needed[name] if p.requires_grad else None for name, p in binding.params.items()}


def _with_room_for(saved: dict[str, Tensor], binding: Binding) -> Binding:
    """With state for the frozen parameters whose slots in `saved` are not as `init` makes them."""
    owners = {key: binding.split(key)[0] for key in saved}
    frozen = {
        k: name for k, name in owners.items() if not (name is None or name in binding.trained)
    }
    if not frozen:
        return binding
    first = by_key(binding.anew(binding.params, {*frozen.values()}).state)
    used = {
        name for key, name in frozen.items() if key in first and _differ(saved[key], first[key])
    }
    return binding.anew(binding.params, used) if used else binding


def _differ(x: Tensor, first: Tensor) -> bool:
    return type(x) is not type(first) or not torch.equal(x.to(first), first)


def _ids(optimizer: Base) -> list[int]:
    return [id(p) for group in optimizer.param_groups for p in group["params"]]


def _forms(binding: Binding) -> list[Any]:
    return [(p.dtype, p.device) for p in binding.params.values()]

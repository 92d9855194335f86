"""The optimizer class."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, pytrees
from funcopt._base.compat.optim import hooks, never_compiled
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import vectors
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._core.protocol import GradientTransformation, check_stage
from funcopt._engine.backends.choice import NAMES
from funcopt._engine.interrupts import uninterrupted
from funcopt.optim import _distributed, _matching, _saving
from funcopt.optim._binding import Binding, by_key, wants_training
from funcopt.optim._groups import Tie, tie_groups
from funcopt.optim._naming import named

_ABSENT = object()


@dataclass
class _Run:
    """All that changes. Lightning calls our methods on a proxy, so they set no attributes."""

    tx: GradientTransformation
    backend: str | None  # None steps eagerly
    ties: list[Tie]
    binding: Binding
    signature: list[Any] = field(default_factory=list)


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs a chain, and updates the parameters in place.

    There is a group in `param_groups` for each rate stage. If its rate is a constant, `"lr"` is
    that rate, and torch's schedulers drive it. If it is a schedule, `"lr"` reports the rate last
    used, and changing it is an error.

    The state is made at once, from the parameters as they are. It follows a model that is moved or
    cast later. A parameter that does not require gradients gets state when it is unfrozen.

    Args:
        model_or_named_params: A module, or its parameters by name. Masks match these names.
        tx: Any chain.
        fused: Step with `fuse`. False runs the same chain eagerly, and compiles nothing.
        backend: As for `fuse`.

    >>> model = torch.nn.Linear(2, 1)
    >>> tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(3e-4, weight_decay=0.1))
    >>> optimizer = fo.Optimizer(model, tx, fused=False)
    >>> model(torch.tensor([2.0, 2.0])).backward()
    >>> optimizer.step()
    >>> optimizer.param_groups[0]["lr"], fo.tree.get(optimizer.chain_state, "grad_norm")
    (0.0003, tensor(3.))
    """

    def __init__(
        self,
        model_or_named_params: torch.nn.Module | Mapping[str, Tensor] | Iterable[Any],
        tx: GradientTransformation,
        *,
        fused: bool = True,
        backend: str = "auto",
    ) -> None:
        if isinstance(model_or_named_params, GradientTransformation):
            raise TypeError("The model comes before the chain. Write Optimizer(model, tx).")
        params = named(model_or_named_params, "model_or_named_params")
        tx, fused = check_stage("tx", tx), checks.flag("fused", fused)
        if checks.choice("backend", backend, NAMES) != "auto" and not fused:
            raise ValueError(f"backend={backend!r} picks how a fused step runs. Drop fused=False.")
        binding = Binding(tx, params, set(), backend if fused else None)
        ties = tie_groups(tx, list(params), binding.rates, binding.held)
        groups = [
            {"params": [(name, params[name]) for name in tie.names]}
            | tie.first_settings(binding.rates)
            for tie in ties
        ]
        super().__init__(groups, {"lr": groups[0]["lr"], _flat.VERSION_KEY: _flat.VERSION})
        self._run = _Run(tx, backend if fused else None, ties, binding)
        self._adopt(binding)

    @property
    def chain_state(self) -> Tree:
        """The chain's state, as `tree.get` reads it. The next step may overwrite its tensors.

        Assign to it to go on from another state, such as one from `tree.set`, which is copied.
        """
        return self._current().state

    @chain_state.setter
    def chain_state(self, state: Tree) -> None:
        binding = self._current()
        names = {None, *binding.trained}
        try:
            saved = by_key(vectors.to_sorted(state))
            saved[_flat.VERSION_KEY] = torch.tensor(_flat.SORTED_VECTORS, device="cpu")
            binding.load({k: x for k, x in saved.items() if binding.split(k)[0] in names}, set())
        except (TypeError, ValueError) as error:
            error.add_note(
                f"`chain_state` takes a state of {self._run.tx!r}. That of a `chain` is the tuple "
                "of its stages' states. For the optimizer's state_dict, call load_state_dict."
            )
            raise
        for tie, group in zip(self._run.ties, self.param_groups):
            rate = None if tie.rate is None else binding.rates[tie.rate]
            if rate is not None and rate.is_constant and rate.live is None:  # it is in the state
                group["lr"] = binding.leaves[rate.position].item()
        self._adopt(binding)

    def explain(self) -> str:
        """How the last step ran, as `fuse(...).explain()` tells it."""
        fused = self._run.binding.fused
        return f"{self._run.tx!r} runs eagerly." if fused is None else fused.explain()

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **extra: Any) -> Any:
        """Take one step on the parameters' `.grad`, and return what `closure` returns.

        Args:
            closure: Computes the loss and the gradients. A chain that takes `value=` gets the loss.
            extra: For the chain, such as `count=` for `accumulate`.
        """
        loss = None
        if closure is not None:
            if not callable(closure):
                raise TypeError(
                    f"`closure` is a {type(closure).__name__}, not a function. Pass extras by "
                    "name, as in step(count=n)."
                )
            with torch.enable_grad():
                loss = closure()
            if loss is not None and "value" in self._run.tx._extras():
                extra.setdefault("value", loss)
        grad_mode, stepping = torch.is_grad_enabled(), None
        try:
            with torch.no_grad():
                binding, ties = self._current(), self._run.ties
                for tie, group in zip(ties, self.param_groups):
                    tie.take_rate(group, binding.rates, binding.leaves)
                for index, rate in enumerate(binding.rates):
                    if isinstance(rate.given, Tensor) and all(tie.rate != index for tie in ties):
                        rate.write(rate.given, binding.leaves)
                stepping = binding
                binding.step(extra, self._show_state)
                self._show_rates(binding)
        except BaseException:  # an interrupt may come after the step, and skip what follows it
            torch.set_grad_enabled(grad_mode)
            if stepping is not None:
                self._show_rates(stepping)
            raise
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused: the chain decides the groups."""
        if hasattr(self, "_run"):
            raise TypeError(
                "funcopt.Optimizer takes its groups from the chain. Give it all the parameters at "
                "the start, frozen ones too, and use partition(...) for their different settings."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, in torch's layout.

        As in torch, the tensors are the optimizer's own. Save or `copy.deepcopy` the result before
        the next step, which may overwrite them.
        """
        for hook in hooks(self, "state_dict_pre"):
            hook(self)
        binding = self._current()
        if not binding.params[binding.owner].requires_grad:  # distributed checkpoints drop those
            binding = self._current(anew=True)
        saved = _saving.written(binding, self._run.ties, self.param_groups)
        for hook in hooks(self, "state_dict_post"):
            saved = _unless_none(hook(self, saved), saved)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned, by name. If it does not fit, nothing changes."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"`state_dict` is a {type(state_dict).__name__}. Pass the dict that "
                "Optimizer.state_dict returned, or that torch.load read from its file."
            )
        state_dict = dict(state_dict)
        for hook in hooks(self, "load_state_dict_pre"):
            state_dict = _unless_none(hook(self, state_dict), state_dict)
        self._load(_matching.read(state_dict, self._run.ties, list(self._current().params)))

    def load_distributed_checkpoint(
        self, checkpoint: Any, key: str | None = None, *, group: Any = None
    ) -> None:
        """Go on from a `torch.distributed.checkpoint` of `get_state_dict` or of `state_dict`.

        `dcp.load` needs every key that this optimizer would save. This asks the checkpoint what it
        holds, so other parameters may be frozen, records may be missing, and an open window may
        move to another number of ranks. All ranks must call it. If it fails, nothing changes.

        Args:
            checkpoint: The checkpoint's directory, or a `StorageReader`.
            key: Where the optimizer's part was in the dict that was saved, with dots between
                levels. None if it was that dict.
            group: The ranks that load together. By default all, or this process if there are none.
        """
        opened, order = Checkpoint(checkpoint, key, group), list(self._current().params)
        outline = _distributed.outline(opened, order)
        with opened.together():
            saved = _matching.read(outline, self._run.ties, None)
        self._load(saved, opened.load)

    @torch.inference_mode(False)  # a group's rate may be a tensor, which schedulers fill
    def _load(self, saved: _saving.Saved, loader: Any = _flat.load_state_dict) -> None:
        run, binding = self._run, saved.loaded(self._current(), loader)
        for tie, group, given in zip(run.ties, self.param_groups, saved.groups):
            if given is not None:
                is_record = _saving.notes_of(given).get("lr_is_record")
                tie.take_saved(group, _saving.settings(given), is_record, binding)
        self._adopt(binding)
        for hook in hooks(self, "load_state_dict_post"):
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        run, binding = self._run, self._current()
        own = run.tx, run.backend, run.ties, binding.params, binding.trained, binding.state
        return {**super().__getstate__(), "_own": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tx, backend, ties, params, trained, chain_state = state["_own"]
        backend = {True: "auto", False: None}.get(backend, backend)  # 0.1.0 pickled `fused` here
        super().__setstate__({key: value for key, value in state.items() if key != "_own"})
        self._run = _Run(tx, backend, ties, binding := Binding(tx, params, trained, backend))
        binding.inherit(chain_state, [])
        self._adopt(binding)

    def _signature(self) -> list[Any]:
        return [(id(p), p.dtype, p.device) for group in self.param_groups for p in group["params"]]

    def _current(self, anew: bool = False) -> Binding:
        """The binding, made anew if someone has changed the parameters or `state` since."""
        run, old = self._run, self._run.binding
        found = [self.state[p].get(key, _ABSENT) for p, key in old.homes]
        untouched = all(map(operator.is_, found, old.leaves)) and self._signature() == run.signature
        if untouched and not anew and not any(map(wants_training, old.frozen)):
            return old
        if [len(g["params"]) for g in self.param_groups] != [len(t.names) for t in run.ties]:
            raise RuntimeError(
                "`param_groups` has gained or lost parameters. Build a new funcopt.Optimizer."
            )
        params = dict(old.params)
        for tie, group in zip(run.ties, self.param_groups):
            params.update(zip(tie.names, group["params"]))
        leaves = [held if x is _ABSENT else x for x, held in zip(found, old.leaves)]
        dropped = [key for key, x in zip(old.keys, found) if x is _ABSENT]
        binding = old.anew(params, set())
        binding.inherit(pytrees.unflatten(pytrees.flatten(old.state)[1], leaves), dropped)
        self._adopt(binding)
        return binding

    def _adopt(self, binding: Binding) -> None:
        uninterrupted(self._show, binding)

    def _show(self, binding: Binding) -> None:
        self._run.binding, self._run.signature = binding, self._signature()
        self.state.clear()
        self.state.update({p: {} for n, p in binding.params.items() if n in binding.trained})
        self._show_state(binding)
        self._show_rates(binding)

    def _show_state(self, binding: Binding) -> None:
        for (p, key), leaf in zip(binding.homes, binding.leaves):
            self.state[p][key] = leaf

    def _show_rates(self, binding: Binding) -> None:
        for tie, group in zip(self._run.ties, self.param_groups):
            tie.show_rate(group, binding.rates, binding.leaves)


def _unless_none(result: Any, given: Any) -> Any:
    return given if result is None else result

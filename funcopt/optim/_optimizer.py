"""The optimizer class for any stage."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Tree
from funcopt._checkpoint.flat import VERSION, VERSION_KEY
from funcopt._core.protocol import GradientTransformation, check_stage
from funcopt._legacy import arguments
from funcopt.optim._base import Base
from funcopt.optim._chained import Chained
from funcopt.optim._checks import keys_of_groups, named, parameters_in
from funcopt.optim._factory import Factory
from funcopt.optim._grouped import Grouped, merge
from funcopt.optim._view import Members, States
from funcopt.optim._whole import Options

_UNSET = {"model": None, "max_grad_norm": None, "state_bits": 32, "rounding": "nearest"}
_UNSET |= {"skip_nonfinite": False, "skip_spikes": None, "track_norms": False}


class Optimizer(Base):
    """A `torch.optim.Optimizer` that runs any stage, and updates the parameters in place.

    Given a factory, such as `lion` or the class of your own `Rule`, each group's options are the
    factory's arguments, with `lr` for `learning_rate` and `betas` for `b1` and `b2`. An option
    that may be a 0-d tensor is live: changing it recompiles nothing. Changing another is refused.

    Given a finished chain, there is a group for each rate stage. If its rate is a constant, `"lr"`
    is that rate, and torch's schedulers drive it. If it is a schedule, `"lr"` reports the rate
    last used, and changing it is an error.

    Each parameter counts its own steps for a bias correction, and schedules follow the run. The
    state is made at once, but copies of the weights are taken at the first step. It follows a model
    that is moved or cast later. A frozen parameter gets state when it is unfrozen.

    Args:
        params: A module, or its parameters, best with their names, which masks match. With a
            factory, also a list of groups.
        tx: A function that makes a stage, or a finished chain.
        before: A stage that gets the gradients of all groups together, such as a clip. A guard, a
            loss scale or a window there decides for all of them.
        model: The module, where the first argument is not it. Its loads are then seen, and its
            buffers averaged.
        fused: Step with `fuse`. False runs the same chain eagerly, and compiles nothing.
        backend: As for `fuse`.
        max_grad_norm: As for `optim.AdamW`, and so are `state_bits`, `rounding`,
            `skip_nonfinite`, `skip_spikes` and `track_norms`.
        in_backward: Step each parameter as soon as its gradient is complete, and free the gradient.
            `step` then only closes the step. The chain must treat each leaf apart.
        model_or_named_params: Another name for `params`.
        defaults: The factory's arguments, for groups that do not set them.

    >>> model = torch.nn.Linear(2, 1)
    >>> groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}]
    >>> clip = fo.clip_by_global_norm(1.0)
    >>> optimizer = fo.Optimizer(groups, fo.lion, lr=1e-4, weight_decay=0.1, before=clip)
    >>> model(torch.tensor([2.0, 2.0])).backward()
    >>> optimizer.step()
    >>> optimizer.param_groups[0]["betas"], fo.tree.get(optimizer.chain_state, "grad_norm")
    ((0.9, 0.99), tensor(3.))
    """

    def __init__(
        self,
        params: torch.nn.Module | Mapping[str, Tensor] | Iterable[Any] | None = None,
        tx: GradientTransformation | Callable[..., GradientTransformation] | None = None,
        *,
        before: GradientTransformation | None = None,
        model: torch.nn.Module | None = None,
        fused: bool = True,
        backend: str = "auto",
        max_grad_norm: Scalar | None = None,
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
        model_or_named_params: torch.nn.Module | Mapping[str, Tensor] | Iterable[Any] | None = None,
        **defaults: Any,
    ) -> None:
        if params is not None and model_or_named_params is not None:
            raise TypeError("`params` and `model_or_named_params` are one argument. Keep `params`.")
        given = parameters_in(params, model_or_named_params, model)
        if isinstance(given, GradientTransformation):
            raise TypeError("The model comes before the chain. Write Optimizer(model, tx).")
        if given is None or tx is None:
            raise TypeError("`params` and `tx` are needed, as in Optimizer(model, funcopt.adamw).")
        if not checks.flag("fused", fused) and backend != "auto":
            raise ValueError(f"backend={backend!r} picks how a fused step runs. Drop fused=False.")
        watched = skip_nonfinite, skip_spikes, track_norms
        own: Any = dict(zip(_UNSET, (model, max_grad_norm, state_bits, rounding, *watched)))
        is_factory = isinstance(tx, type) or (callable(tx) and not hasattr(tx, "init"))
        changed = [name for name, x in own.items() if x is not _UNSET[name] and is_factory]
        for name in [x for x in changed if x in inspect.signature(tx).parameters]:  # type: ignore[arg-type]
            defaults[name], own[name] = own[name], _UNSET[name]  # it is the factory's argument
        model = given if isinstance(given, torch.nn.Module) else own["model"]
        if not isinstance(model, torch.nn.Module | None):
            raise TypeError(f"`model` is a {type(model).__name__}. Pass the torch.nn.Module.")
        shared = {name: x for name, x in own.items() if name in Options._fields}
        options = Options(before, backend, in_backward=in_backward, **shared).checked()
        options = options if fused else options._replace(backend=None)
        if is_factory:
            make = arguments.narrowed(tx, {*defaults, *keys_of_groups(given)})  # type: ignore[arg-type]
            run = self._run = Grouped(Factory(make, defaults, options), options, model)
            if isinstance(given, torch.nn.Module | Mapping):
                given = list(named(given, "params").items())
            super().__init__(given, run.factory.defaults | {VERSION_KEY: VERSION})
            run.check_patterns(self)
        else:
            leaves, tx = named(given, "params"), check_stage("tx", tx)
            if defaults:
                raise TypeError(
                    f"`{min(defaults)}` is for a factory, but `tx` is the finished chain {tx!r}. "
                    "Pass the function itself, as in Optimizer(params, funcopt.adamw, lr=1e-3)."
                )
            chained = Chained(tx, leaves, options, model)
            groups = chained.first_groups()
            super().__init__(groups, {"lr": groups[0]["lr"], VERSION_KEY: VERSION})
            self._run = chained
            chained.attach(self)
        self._start(own["max_grad_norm"])

    @property
    def chain_state(self) -> Tree:
        """The chain's state, as `tree.get` reads it. The next step may overwrite its tensors.

        Its counts are the run's. Assign to it to go on from another state, such as one from
        `tree.set`, which is copied; a parameter that has missed steps stays that far behind. With a
        factory it is a tuple: a state for each group, and then that of `before`.
        """
        return self._run.weights.shown(self)

    @chain_state.setter
    def chain_state(self, state: Tree) -> None:
        self._run.weights.assign(self, state)

    def feed(self, **extra: Any) -> None:
        """Give the next step these extras, where a wrapper calls `step` and passes none on."""
        self._run.fed.update(extra)

    def _pickled(self) -> dict[str, Any]:
        run, options = self._run, self._run.options
        if isinstance(run, Grouped):
            return {
                "_factory": (arguments.whole(run.factory.make), *options[:2]),
                "_options": options[:4],
            }
        members, ties = run.view.members, run.numbered_ties()
        own = run.given, options.backend, ties, members.params, set(members.trained), None
        return {"_own": own, "_options": options[:4]}

    def _unpickled(self, state: dict[str, Any], hooked: bool) -> States:
        states = {p: dict(own) for p, own in self.state.items() if isinstance(p, Tensor)}
        if "_factory" in state:
            make, *first = state["_factory"]
            options = Options(*state.get("_options", first))._replace(in_backward=hooked)
            given = {
                k: x for k, x in self.defaults.items() if k not in (VERSION_KEY, "differentiable")
            }
            factory = Factory(arguments.narrowed(make, given), given, options)
            self._run = Grouped(factory, options, None)
            for group in () if "_hidden" in state else self.param_groups:
                merge(states, group["params"], None)
            return states
        tx, backend, ties, params, trained, chain_state = state["_own"]
        backend = {True: "auto", False: None}.get(backend, backend)  # 0.1.0 pickled `fused`
        options = Options(*state.get("_options", (None, backend)))._replace(in_backward=hooked)
        chained = self._run = Chained(tx, params, options, None)
        chained.take_ties(ties)
        chained.attach(self)
        members = chained.view.members = Members(
            params, {}, tuple(filter(trained.__contains__, params))
        )
        return states if chain_state is None else chained.entries_of(chain_state, members)

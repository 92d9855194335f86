"""The optimizer class."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from funcopt._base import checks, secrecy
from funcopt._base.compat.optim import hooks, never_compiled
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._core import chain, sums
from funcopt._core.protocol import GradientTransformation, check_stage
from funcopt._engine.backends.choice import NAMES
from funcopt.optim import _grouped_saving, _later
from funcopt.optim._binding import Binding
from funcopt.optim._chained import Chained
from funcopt.optim._factory import Factory
from funcopt.optim._group_checks import unknown_option
from funcopt.optim._grouped import Grouped
from funcopt.optim._groups import tie_groups
from funcopt.optim._in_backward import InBackward, Opened, check_per_leaf, unhook
from funcopt.optim._modes import Mode
from funcopt.optim._naming import named


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs any stage, and updates the parameters in place.

    Given a factory, such as `lion` or the class of your own `Rule`, each group's options are the
    factory's arguments, with `lr` for `learning_rate` and `betas` for `b1` and `b2`. An option
    that may be a 0-d tensor is live: changing it recompiles nothing. Changing another is refused.
    A parameter's counts start with its first gradient.

    Given a finished chain, there is a group for each rate stage. If its rate is a constant, `"lr"`
    is that rate, and torch's schedulers drive it. If it is a schedule, `"lr"` reports the rate
    last used, and changing it is an error.

    The state is made at once, from the parameters as they are. It follows a model that is moved or
    cast later. A parameter that does not require gradients gets state when it is unfrozen.

    Args:
        model_or_named_params: A module, or its parameters, best with their names, which masks
            match. With a factory, also a list of groups.
        tx: A function that makes a stage, or a finished chain.
        before: A stage that gets the gradients of all groups together, such as a clip.
        fused: Step with `fuse`. False runs the same chain eagerly, and compiles nothing.
        backend: As for `fuse`.
        in_backward: Step each parameter as soon as its gradient is complete, and free the gradient.
            `step` then only closes the step. The chain must treat each leaf apart.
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

    # Lightning calls our methods on a proxy, so they change these objects and set no attributes.
    _run: Chained | Grouped
    _mode: Mode
    _fed: dict[str, Any]
    _hooks: InBackward | None = None

    def __init__(
        self,
        model_or_named_params: torch.nn.Module | Mapping[str, Tensor] | Iterable[Any],
        tx: GradientTransformation | Callable[..., GradientTransformation],
        *,
        before: GradientTransformation | None = None,
        fused: bool = True,
        backend: str = "auto",
        in_backward: bool = False,
        **defaults: Any,
    ) -> None:
        if isinstance(model_or_named_params, GradientTransformation):
            raise TypeError("The model comes before the chain. Write Optimizer(model, tx).")
        fused, in_backward = checks.flag("fused", fused), checks.flag("in_backward", in_backward)
        if checks.choice("backend", backend, NAMES) != "auto" and not fused:
            raise ValueError(f"backend={backend!r} picks how a fused step runs. Drop fused=False.")
        before = None if before is None else check_stage("before", before)
        self._mode, self._fed = Mode(), {}
        if isinstance(tx, type) or (callable(tx) and not hasattr(tx, "init")):
            given = model_or_named_params
            given = list(given) if isinstance(given, Iterator) else given
            groups = (
                [x for x in given if isinstance(x, dict)] if isinstance(given, list | tuple) else []
            )
            make = _later.narrowed(tx, {key for options in (defaults, *groups) for key in options})
            run = Grouped(Factory(make, defaults), before, backend if fused else None)
            self._with_factory(given, run)
        else:
            params, tx = (
                named(model_or_named_params, "model_or_named_params"),
                check_stage("tx", tx),
            )
            if "max_grad_norm" in defaults:
                raise TypeError(unknown_option("Optimizer", "max_grad_norm", ()))
            if defaults:
                raise TypeError(
                    f"`{min(defaults)}` is for a factory, but `tx` is the finished chain {tx!r}. "
                    "Pass the function itself, as in Optimizer(params, funcopt.adamw, lr=1e-3)."
                )
            tx = tx if before is None else chain(before, tx)
            self._with_chain(params, tx, backend if fused else None)
        if any(stage.properties.needs_sum for stage in self._run.stages(self)):
            sums.watch(p for group in self.param_groups for p in group["params"])
        if in_backward:
            self._hook()
        else:
            unhook(self)

    def _hook(self) -> None:
        for stage in self._run.stages(self):
            check_per_leaf(stage)
        self._hooks = InBackward(self)

    def _open_step(self) -> Opened:
        self._check_training()
        return self._run.opened(self)._replace(extra=dict(self._fed))

    def _check_closed(self, action: str) -> None:
        if self._hooks is not None:
            self._hooks.check_closed(action)

    def _check_training(self) -> None:
        if self._mode.evaluating:
            raise RuntimeError(
                "The model holds the weights to evaluate, since optimizer.eval() was called, or a "
                "checkpoint from that mode was loaded. Call optimizer.train() before the forward "
                "pass."
            )

    def _with_factory(self, params: Any, run: Grouped) -> None:
        if isinstance(params, torch.nn.Module | Mapping):
            params = list(named(params, "model_or_named_params").items())
        self._run = run
        super().__init__(params, run.factory.defaults | {_flat.VERSION_KEY: _flat.VERSION})
        run.check_patterns(self)
        run.compile(self.param_groups, run.current(self).cohorts)  # for the usual first step

    def _with_chain(
        self, params: dict[str, Tensor], tx: GradientTransformation, backend: str | None
    ) -> None:
        binding = Binding(tx, params, set(), backend)
        ties = tie_groups(tx, list(params), binding.rates, binding.held)
        groups = [
            {"params": [(name, params[name]) for name in tie.names]}
            | tie.first_settings(binding.rates)
            for tie in ties
        ]
        super().__init__(groups, {"lr": groups[0]["lr"], _flat.VERSION_KEY: _flat.VERSION})
        self._run = Chained(tx, backend, ties, binding)
        self._run.attach(self)

    @property
    def chain_state(self) -> Tree:
        """The chain's state, as `tree.get` reads it. The next step may overwrite its tensors.

        Assign to it to go on from another state, such as one from `tree.set`, which is copied.
        With a factory it is a tuple: a state for each set of a group's parameters that started
        together, and then that of `before`.
        """
        state = self._run.chain_state(self)
        return self._mode.shown(state, self._run.parts(self)) if self._mode.evaluating else state

    @chain_state.setter
    def chain_state(self, state: Tree) -> None:
        with self._mode.assigning(lambda: self._run.parts(self)):
            self._run.set_chain_state(self, state)

    def explain(self) -> str:
        """How the last step ran, as `fuse(...).explain()` tells it."""
        if self._hooks is not None and self._hooks.has_run:
            return self._hooks.explain()
        return self._run.explain()

    def feed(self, **extra: Any) -> None:
        """Give the next step these extras, where a wrapper calls `step` and passes none on."""
        self._fed.update(extra)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **extra: Any) -> Any:
        """Take one step on the parameters' `.grad`, and return what `closure` returns.

        Args:
            closure: Computes the loss and the gradients. A chain that takes `value=` gets the loss,
                and a line search calls it again at each point that it tries.
            extra: For the chain, such as `count=` for `accumulate`.
        """
        self._check_training()
        if self._hooks is not None and extra:
            raise TypeError(
                f"With `in_backward=True`, `{min(extra)}=` comes too late for the step. Pass it to "
                "optimizer.feed before backward()."
            )
        loss, extra = None, self._fed | extra
        if closure is not None:
            if not callable(closure):
                raise TypeError(
                    f"`closure` is a {type(closure).__name__}, not a function. Pass extras by "
                    "name, as in step(count=n)."
                )
            with torch.enable_grad():
                loss = closure()
            extra = self._fed | extra
            if loss is not None and "value" in self._run.takes(self):
                extra.setdefault("value", loss)
        grad_mode = torch.is_grad_enabled()
        try:
            with torch.no_grad():
                self._fed.clear()
                if self._hooks is None:
                    self._run.step(self, extra, closure)
                else:
                    self._hooks.check_rates()
                    self._run.step(self, extra, closure)
                    self._hooks.close()
        except BaseException as error:
            torch.set_grad_enabled(grad_mode)  # an interrupt can skip the exit of `no_grad`
            if closure is None and "value_fn" not in extra and "value_fn" in self._run.takes(self):
                error.add_note(
                    "For a line search or SAM, call step(closure), with a function that clears the "
                    "gradients, calls backward and returns the loss."
                )
            raise
        return loss

    def eval(self) -> None:
        """Put the weights to evaluate and save into the model, if the chain has two sets.

        They are the average of `average_weights`, or else schedule-free's average or lookahead's
        slow weights. A second call does nothing.
        """
        if not self._mode.evaluating:
            self._check_closed("eval()")
            self._mode.eval(self._run.parts(self))

    def train(self) -> None:
        """Undo `eval`. A second call does nothing."""
        if self._mode.evaluating:
            self._mode.train(self._run.parts(self))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. It is refused with a finished chain, which decides the groups."""
        if hasattr(self, "_run"):
            self._check_closed("add_param_group")
            self._run.add_group(self, param_group)
            if self._hooks is not None:
                self._hooks.watch()
        else:
            super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, in torch's layout.

        As in torch, the tensors are the optimizer's own. Save or `copy.deepcopy` the result before
        the next step, which may overwrite them. A private chain is saved as by
        `funcopt.state_dict`.
        """
        self._check_closed("state_dict()")
        for hook in hooks(self, "state_dict_pre"):
            hook(self)
        if isinstance(self._run, Grouped):
            saved = _grouped_saving.written(self._run, self, self._mode)
        else:
            saved = self._run.written(self, self._mode)
        for hook in hooks(self, "state_dict_post"):
            saved = _unless_none(hook(self, saved), saved)
        return saved

    @torch.inference_mode(False)  # a group's rate may be a tensor, which schedulers fill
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
        if isinstance(self._run, Grouped):
            _grouped_saving.load(self._run, self, self._mode, state_dict)
        else:
            self._run.load(self, self._mode, state_dict)
        if self._hooks is not None:
            self._hooks.close()
        for hook in hooks(self, "load_state_dict_post"):
            hook(self)

    @torch.inference_mode(False)
    def load_distributed_checkpoint(
        self, checkpoint: Any, key: str | None = None, *, group: Any = None
    ) -> None:
        """Go on from a `torch.distributed.checkpoint` of `get_state_dict` or of `state_dict`.

        `dcp.load` needs every key that this optimizer would save. This asks the checkpoint what it
        holds, so other parameters may be frozen, records may be missing, compact state may have
        another form, and an open window may move to another number of ranks. All ranks must call
        it. If it fails, nothing changes.

        Args:
            checkpoint: The checkpoint's directory, or a `StorageReader`.
            key: Where the optimizer's part was in the dict that was saved, with dots between
                levels. None if it was that dict.
            group: The ranks that load together. By default all, or this process if there are none.
        """
        opened = Checkpoint(checkpoint, key, group)
        if isinstance(self._run, Grouped):
            _grouped_saving.load_distributed(self._run, self, self._mode, opened)
        else:
            self._run.load_distributed(self, self._mode, opened)
        for hook in hooks(self, "load_state_dict_post"):
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._check_closed("a copy")
        run, mode = self._run, (self._mode.evaluating, self._mode.kept)
        if isinstance(run, Grouped):
            own: dict[str, Any] = {
                "_factory": (_later.whole(run.factory.make), run.before, run.backend),
                "state": _grouped_saving.withheld(run, self),
            }
        else:
            binding = run.current(self)
            own = {
                "_own": (
                    run.tx,
                    run.backend,
                    run.ties,
                    binding.params,
                    binding.trained,
                    secrecy.withheld(binding.state),
                )
            }
            if secrecy.must_withhold(binding.state):
                own["state"] = defaultdict(dict)  # which only repeats the binding's
        return {**super().__getstate__(), **own, "_eval": mode, "_hooked": self._hooks is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(
            {k: x for k, x in state.items() if k not in ("_own", "_factory", "_eval", "_hooked")}
        )
        self._mode, self._fed = Mode.loaded(*state.get("_eval", (False, {}))), {}
        if "_factory" in state:
            make, before, backend = state["_factory"]
            defaults = {
                k: x
                for k, x in self.defaults.items()
                if k not in (_flat.VERSION_KEY, "differentiable")
            }
            self._run = Grouped(Factory(_later.narrowed(make, defaults), defaults), before, backend)
            if any(stage.properties.needs_sum for stage in self._run.stages(self)):
                self._run.set_chain_state(self, secrecy.redrawn(self._run.chain_state(self)))
        else:
            tx, backend, ties, params, trained, chain_state = state["_own"]
            backend = {True: "auto", False: None}.get(backend, backend)  # 0.1.0 pickled `fused`
            self._run = Chained(tx, backend, ties, binding := Binding(tx, params, trained, backend))
            binding.inherit(secrecy.without_keys(chain_state), [])
            self._run.attach(self)
        if state.get("_hooked"):
            self._hook()

    def __copy__(self) -> Self:
        return self._copied(lambda state: state, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._copied(lambda state: copy.deepcopy(state, memo), memo)

    def _copied(self, change: Callable[[Any], Any], memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = object.__new__(type(self))
        with secrecy.copying():
            new.__setstate__(change(self.__getstate__()))
        return new


def _unless_none(result: Any, given: Any) -> Any:
    return given if result is None else result

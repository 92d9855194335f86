"""What all of funcopt's optimizer classes have in common."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from funcopt._base import checks, pytrees, secrecy
from funcopt._base.compat.optim import hooks, never_compiled, set_grad_mode, when_observed
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._core import sums
from funcopt.optim import _checks
from funcopt.optim._in_backward import InBackward, Opened, check_per_leaf, unhook
from funcopt.optim._keywords import explained
from funcopt.optim._records import Norms, by_name
from funcopt.optim._saved import of_no_parameter
from funcopt.optim._view import States
from funcopt.optim._whole import SCALER, Options

_OURS = (
    "_own",
    "_factory",
    "_backend",
    "_stored_as",
    "_options",
    "_eval",
    "_hooked",
    "_hidden",
    "_watched",
)


def _for_good(name: str) -> Any:
    def refuse(optimizer: "Base", value: Any) -> None:
        raise AttributeError(
            f"`{name}` cannot be changed. Build a new optimizer with it, and load this one's "
            "state_dict into that."
        )

    return property(lambda optimizer: getattr(optimizer._run.options, name), refuse)


class Base(torch.optim.Optimizer):
    _run: Any
    state_bits, rounding, in_backward = map(_for_good, ("state_bits", "rounding", "in_backward"))
    skip_nonfinite, skip_spikes, track_norms = map(_for_good, Options._fields[5:])
    profile_hook_step: Any = staticmethod(when_observed)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("funcopt.") and "__init__" in vars(cls):
            cls.__init__ = explained(cls.__init__)  # type: ignore[method-assign]

    def _start(self, max_grad_norm: Any, states: States | None = None) -> None:
        """Once the groups and the runtime are there. `states` are a pickle's."""
        run, groups = self._run, self.param_groups
        run.known_keys.update(*groups)
        run.first_ids = {id(p) for group in groups for p in group["params"]}
        stages = run.all_stages(run.settle(groups))
        run.options.check_before(stages[run.options.before is not None :])
        run.set_bound(self, max_grad_norm)
        if states is None:
            run.check(groups)
        if states is not None or self.state or not run.waits:
            view = run.refilled(self, states)
            run.adopt(self, *((view,) if states is None else (view.redrawn(), ())))
        run.weights.watch(self)
        if any(map(sums.has_noise, stages)):
            sums.watch(p for group in groups for p in group["params"])
        if run.options.in_backward:
            for stage in stages:
                check_per_leaf(stage)
            run.hooks = InBackward(self)
        elif states is None:
            unhook(self)

    @property
    def state(self) -> Any:
        """As in torch. A tensor that you delete or replace in it, as to offload it, is freed."""
        if "state" not in (own := self.__dict__):
            raise AttributeError("state")  # so that a proxy asks the optimizer
        if not torch.compiler.is_compiling() and "_run" in own:
            own["_run"].loosen()
        return own["state"]

    @state.setter
    def state(self, state: Any) -> None:
        if "_run" in (own := self.__dict__):
            own["_run"].loosen()
        own["state"] = state

    @property
    def max_grad_norm(self) -> Any:
        """The bound on the norm of all gradients, or None. It may be changed between steps."""
        return self._run.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, bound: Any) -> None:
        self._run.set_bound(self, bound)

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients before the clip. It needs a clip or skipping."""
        records, first = self._run.records, torch.zeros((), device="cpu")
        if self._run.options.skips:
            return getattr(records.skip, "last_norm", first).clone()
        return (
            None
            if self.max_grad_norm is None
            else getattr(records.clip, "grad_norm", first).clone()
        )

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps `skip_nonfinite` and `skip_spikes` have skipped."""
        none = torch.zeros((), dtype=torch.int32, device="cpu")
        return getattr(self._run.records.skip, "skipped_steps", none).clone()

    @property
    def norms(self) -> dict[Any, Norms]:
        """With `track_norms`, the last step's `.grad`, `.param` and `.update` of each parameter.

        The keys are names, or else positions. Each read is one copy to the host.
        """
        run = self._run
        if not run.records.norms:
            return {}
        idle = {id(p) for p, has in zip(run.view.tensors, run.view.present) if not has}
        return by_name(
            run.records.norms[:3], pytrees.leaves(run.view.tree), idle, self.param_groups
        )

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, `GradScaler` leaves unscaling and skipping to the step."""
        return bool(self._run.unscales or self._run.options.in_backward)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        """torch's classes set it if they get `fused=True`."""

    def _open_step(self) -> Opened:
        self._check_training()
        return self._run.opened(self)  # type: ignore[no-any-return]

    def _check_closed(self, action: str) -> None:
        if self._run.hooks is not None:
            self._run.hooks.check_closed(action)

    def _check_training(self) -> None:
        if self._run.weights.evaluating:
            raise RuntimeError(
                "The model holds the weights to evaluate, since optimizer.eval() was called, or a "
                "checkpoint from that mode was loaded. Call optimizer.train() before the forward "
                "pass."
            )

    def _takes(self, name: str) -> bool:
        run = self._run
        return any(name in x._extras() for x in run.all_stages(run.settle(self.param_groups[:1])))

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **extra: Any) -> Any:
        """Take one step on the parameters' `.grad`, and return what `closure` returns.

        Args:
            closure: Computes the loss and the gradients. A chain that takes `value=` gets the loss,
                and a line search calls it again at each point that it tries.
            extra: For the chain, such as `count=` for `accumulate`.
        """
        run, loss = self._run, None
        self._check_training()
        if run.hooks is not None and extra:
            raise TypeError(
                f"With `in_backward=True`, `{min(extra)}=` comes too late for the step. Pass it to "
                "optimizer.feed before backward()."
            )
        if closure is not None:
            if not callable(closure):
                raise TypeError(
                    f"`closure` is a {type(closure).__name__}, not a function. Pass extras by "
                    "name, as in step(count=n)."
                )
            with torch.enable_grad():
                loss = closure()
        if run.fed:
            extra, run.fed = run.fed | extra, {}
        if loss is not None and self._takes("value"):
            extra.setdefault("value", loss)
        if run.hooks is None and (found := vars(self).get("found_inf")) is not None:
            extra[SCALER] = vars(self).get("grad_scale"), found
        grad_mode = torch.is_grad_enabled()
        try:
            set_grad_mode(False)
            if run.hooks is None:
                run.step(self, extra, closure)
            else:
                run.hooks.check_late()
                run.step(self, extra, closure)
                run.hooks.close()
        except Exception as error:
            if closure is None and "value_fn" not in extra and self._takes("value_fn"):
                error.add_note(
                    "For a line search or SAM, call step(closure), with a function that clears the "
                    "gradients, calls backward and returns the loss."
                )
            raise
        finally:
            set_grad_mode(grad_mode)
        return loss

    def explain(self) -> str:
        """How the last step ran, as `fuse(...).explain()` tells it."""
        return self._run.explain()  # type: ignore[no-any-return]

    def eval(self) -> None:
        """Put the weights to evaluate and save into the model, if the chain has two sets.

        They are the average of `average_weights`, or else schedule-free's average or lookahead's
        slow weights. A second call does nothing.
        """
        if not self._run.weights.evaluating and self._run.parts(self):
            self._check_closed("eval()")
            self._run.weights.eval(self)

    def train(self) -> None:
        """Undo `eval`. A second call does nothing."""
        if self._run.weights.evaluating:
            self._run.weights.train(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. It is refused with a finished chain, which decides the groups."""
        for options in (self.defaults, param_group) if isinstance(param_group, dict) else ():
            options.update({key: _checks.from_config(x) for key, x in options.items()})
        _checks.listed(param_group, self.param_groups)
        if (run := vars(self).get("_run")) is None:
            return super().add_param_group(param_group)
        self._check_closed("add_param_group")
        if isinstance(param_group, dict):
            number, names = len(self.param_groups), run.option_names()
            _checks.check_keys(number, param_group, names, param_group, run.options)
        run.add_group(self, param_group)
        run.known_keys.update(param_group)
        if run.view.members.params:  # or else it is still being built
            run.weights.watch(self)
        if run.hooks is not None:
            run.hooks.watch()

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, in torch's layout.

        As in torch, the tensors are the optimizer's own. Save or `copy.deepcopy` the result before
        the next step, which may overwrite them. A private chain is saved as by
        `funcopt.state_dict`, and so are slots that one rank keeps for the others: as copies, for
        which all ranks must make this call.
        """
        self._check_closed("state_dict()")
        for hook in hooks(self, "state_dict_pre"):
            hook(self)
        saved = self._run.Format(self).written()
        for hook in hooks(self, "state_dict_post"):
            saved = _unless_none(hook(self, saved), saved)
        return saved  # type: ignore[no-any-return]

    @never_compiled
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
        self._load(lambda saved: saved.load(saved.matched(state_dict)))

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
        self._load(lambda saved: saved.load_distributed(Checkpoint(checkpoint, key, group)))

    def _load(self, load: Callable[[Any], None]) -> None:
        # A group's rate may be a tensor, which schedulers fill.
        with torch.inference_mode(False), torch.no_grad():
            load(self._run.Format(self))
        if self._run.hooks is not None:
            self._run.hooks.close()
        if type(self).__setstate__ is not Base.__setstate__:  # as in torch, it may fill gaps
            self.__setstate__({"state": self.state, "param_groups": self.param_groups})
        for hook in hooks(self, "load_state_dict_post"):
            hook(self)

    def _pickled(self) -> dict[str, Any]:
        """What `_unpickled` needs."""
        raise NotImplementedError

    def _unpickled(self, state: dict[str, Any], hooked: bool) -> States:
        """Make the runtime, and return the entries for it."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        self._check_closed("a copy")
        run = self._run
        weights, (states, leaves) = run.weights.pickled(run), run.savable(self)
        untouched = [x for x in leaves if run.view.is_untouched(x)]
        return {
            **super().__getstate__(),
            **self._pickled(),
            "state": states,
            "max_grad_norm": run.max_grad_norm,
            "_hidden": (run.view.hidden(leaves), untouched, run.has_stepped),
            "_eval": weights,
            "_hooked": run.hooks is not None,
            "_watched": (run.options[5:], run.records.history()),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: x for k, x in state.items() if k not in (*_OURS, "max_grad_norm")})
        if not any(key in state for key in _OURS):  # a caller has set torch's attributes
            return
        hidden, untouched, has_stepped = state.get("_hidden", ({}, [], True))
        with torch.inference_mode(False), torch.no_grad():
            states = dict(self._unpickled(state, bool(state.get("_hooked"))))
            states |= {p: own | dict(states.get(p, {})) for p, own in hidden.items()}
            run = self._run
            run.has_stepped, (watched, history) = has_stepped, state.get("_watched", ((), None))
            run.options = Options(*run.options[:5], *watched)
            run.records = run.records.with_history(history)
            run.weights.restore(*state.get("_eval", (False, {})))
            run.view.untouched = {}
            run.view.mark(untouched)
            others = of_no_parameter(self.state)
            self._start(state.get("max_grad_norm"), states)
            self.state.update(others)

    def __copy__(self) -> Self:
        return self._copied(lambda state: state, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has the same process groups, which cannot be copied."""
        stages = self._run.all_stages(self._run.settle(self.param_groups))
        fields = [[*vars(x).values()] for stage in stages for x in stage._walk()]
        options = [[*x.values()] for x in (self.defaults, *self.param_groups, self._pickled())]
        memo |= {id(x): x for x in _within([fields, options]) if checks.is_group(x)}
        return self._copied(lambda state: copy.deepcopy(state, memo), memo)

    def _copied(self, change: Callable[[Any], Any], memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = object.__new__(type(self))
        with secrecy.copying():
            new.__setstate__(change(self.__getstate__()))
        return new


def _within(x: Any) -> list[Any]:
    return [y for item in x for y in _within(item)] if isinstance(x, list | tuple) else [x]


def _unless_none(result: Any, given: Any) -> Any:
    return given if result is None else result

"""A chain and its state, bound to parameters as they are at one time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees, secrecy
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import keys as _keys
from funcopt._checkpoint import packed
from funcopt._checkpoint.windows import part_key, split_key
from funcopt._core.protocol import GradientTransformation
from funcopt.optim._filing import OWN_NAME, Filing, ages_slots, names_no_parameter
from funcopt.optim._modes import with_slow_weights
from funcopt.optim._rates import Copies, init_and_locate, with_tensor_rates
from funcopt.optim._stepper import Closure, Stepper

_SMALL = 16  # elements: a count, a key or a few coefficients


def wants_training(p: Tensor) -> bool:
    return p.requires_grad or p.grad is not None


_OF_PARAMS = ("obj_fn", "grad_fn", "value_fn")  # the extras that are functions of them


def _stand_in(p: Tensor) -> Tensor:
    """What the chain sees of a frozen parameter. Masks can read its shape; it gets no state."""
    return torch.zeros((), dtype=torch.int8, device=p.device).expand(p.shape)


def by_key(state: Tree) -> dict[str, Tensor]:
    """What `funcopt.state_dict` would hold, without the copies and the version."""
    return {entry.own_key: entry.tensor for entry in _flat.entries(state, "state")}


class Binding:
    """Whatever must be made anew when a parameter is moved, cast, replaced or unfrozen.

    Attributes:
        trained: The parameters that have state.
        owner: The parameter under which fields that belong to none, such as counts, are filed.
        leaves: The leaves of `state`.
        homes: For each of them, its parameter and its key in `Optimizer.state`.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        tx: GradientTransformation,
        params: dict[str, Tensor],
        trained: set[str],
        backend: str | None,
    ) -> None:
        self.given, self._backend, self.params = tx, backend, params
        self.trained = trained | {name for name, p in params.items() if wants_training(p)}
        self.frozen = [p for name, p in params.items() if name not in self.trained]
        self.owner = next((n for n, p in params.items() if p.requires_grad), next(iter(params)))
        self.tree = {n: p if n in self.trained else _stand_in(p) for n, p in params.items()}
        tx = with_slow_weights(tx)
        self.tx, self.rates = with_tensor_rates(tx, numerics.device_of(params.values()))
        self.copies = Copies(tx, self.tx)
        self.stepper = Stepper(self.tx, backend)
        state, self.held, self.reports = init_and_locate(self.tx, self.tree, self.rates)
        self.keep(state)
        filing = Filing(params)
        self.split, self._segments = filing.split, filing.segments
        self.keys = [place.key for place in _keys.places(state)]
        filed = [self.split(key) for key in self.keys]
        self.homes = [(params[self.owner if name is None else name], key) for name, key in filed]
        self.owners = [name for name, _ in filed]
        self._shared = {key for name, key in filed if name is None}

    def anew(self, params: dict[str, Tensor], trained: set[str]) -> "Binding":
        """A binding of the same chain with a fresh state, in which `trained` have state too."""
        return Binding(self.given, params, self.trained | trained, self._backend)

    def keep(self, state: Tree) -> None:
        self.state, self.leaves = state, pytrees.leaves(state)

    def step(
        self, extra: dict[str, Any], closure: Closure | None, show: Callable[["Binding"], None]
    ) -> None:
        """All of a step or none. If the state gets new leaves, `show(self)` is part of it."""

        def keep(state: Tree) -> None:
            self.keep(state)
            show(self)

        if self.frozen:
            own = {k: self._on_trained(k, f) for k, f in extra.items() if k in _OF_PARAMS}
            extra = extra | own
        self.stepper.step(self.tree, self.state, extra, closure, keep)

    def _on_trained(self, name: str, function: Any) -> Any:
        """A user's function of the parameters must not take a stand-in for a frozen one."""

        def call(params: Any, *args: Any, **kwargs: Any) -> Any:
            trained = {key: x for key, x in params.items() if key in self.trained}
            result = function(trained, *args, **kwargs)
            return dict.fromkeys(params) | result if name == "grad_fn" else result

        return call if callable(function) else function

    def is_shared(self, key: str) -> bool:
        """Whether a key in a parameter's state is one that belongs to no parameter."""
        return split_key(key)[0] in self._shared or names_no_parameter(key)

    def joiner(self) -> Callable[[str, str], str]:
        """A function of a name and a key that undoes `split`. A stage may be named "*" too."""
        keys = [entry.key for entry in _flat.entries(self.state, "state")]
        known = {self.split(key): key for key in keys}

        def join(name: str, key: str) -> str:
            base, rank = split_key(key)
            before, _, after = base.rpartition(f"/{OWN_NAME}")
            return part_key(
                known.get((name, base), f"{before}/{self._segments[name]}{after}"), rank
            )

        return join

    def small_shared(self) -> dict[str, Tensor]:
        """The small fields that belong to no parameter and to no one rank."""
        return {
            entry.key: entry.tensor
            for entry in _flat.entries(secrecy.withheld(self.state), "state")
            if self.split(entry.key)[0] is None or entry.place.is_in("setting")
            if entry.sum is None and not entry.is_record
            if type(entry.tensor) is Tensor and entry.tensor.numel() <= _SMALL
            if not (entry.tensor.is_meta or entry.tensor.is_complex() or entry.place.is_nameless)
        }

    def lend(self) -> dict[str, Tensor]:
        """The state's own tensors, which the caller may fill from a checkpoint."""
        own = by_key(secrecy.withheld(self.state))
        if secrecy.must_withhold(self.state):  # or a count could go back while the key stays
            own = {k: x.clone() if self.split(k)[0] is None else x for k, x in own.items()}
        self._forget_rates()
        # A window's ranks describe this run, whatever ranks the checkpoint had.
        return {k: x.clone() if "/ranks/" in k else x for k, x in own.items()}

    def load(
        self,
        saved: Mapping[str, Any],
        fresh: set[str],
        loader: Callable[[Tree, Any], Tree] = _flat.restored,
    ) -> None:
        """Copy the values of a checkpoint, which lacks the parameters in `fresh`."""
        first = {k: x for k, x in by_key(self.state).items() if self.split(k)[0] in fresh}
        first[_flat.VERSION_KEY] = torch.tensor(_flat.VERSION, device="cpu")
        self.keep(loader(self.state, {**first, **saved}))
        self._forget_rates()

    def _forget_rates(self) -> None:
        for rate in self.rates:
            rate.written = None

    def inherit(self, state: Tree, dropped: list[str]) -> None:
        """Take over what an earlier binding's state has for this one, in this one's dtypes."""
        new = by_key(self.state)
        old = packed.converted(new, by_key(state))
        gone = tuple(f"{key}/" for key in dropped)
        for key, first in new.items():
            if key in old and not old[key].is_meta and not f"{split_key(key)[0]}/".startswith(gone):
                new[key] = old[key].to(first.dtype)
        if not any(x.is_meta for x in new.values()):
            self.load(new, set())

    def counts_of(self, late: set[str]) -> tuple[list[str], list[str]]:
        """The counts that age slots of these parameters: of those alone, and of others' too."""
        owners: dict[str, set[str | None]] = {}
        places = _keys.places(self.state)
        for place in places:
            if place.holders and (name := self.split(place.key)[0]) is not None:
                owners.setdefault(place.holders[0].key, set()).add(name)
        counts = {x.key: owners.get(x.holders[0].key, set()) for x in places if ages_slots(x)}
        counts = {key: names for key, names in counts.items() if names & late}
        return [k for k, x in counts.items() if x <= late], [
            k for k, x in counts.items() if x - late
        ]

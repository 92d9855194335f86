"""The front end for a finished chain: one state for all parameters, and a group for each rate."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees, secrecy
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import vectors, windows
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._checkpoint.keys import names_a_record
from funcopt._core import EmptyState, GradientTransformation, chain
from funcopt._engine.guards.origins import package
from funcopt._engine.runtime.donation import is_unchanged
from funcopt._legacy import version_1
from funcopt._stages.wrappers.flatten import Flatten
from funcopt.optim import _saved
from funcopt.optim._checks import Group
from funcopt.optim._groups import SETTINGS, ReportingGroup, Tie, as_shown, tie_groups
from funcopt.optim._knobs import Knob, located, with_tensors
from funcopt.optim._runtime import Optimizer, Runtime
from funcopt.optim._saved import Saved, Stamp
from funcopt.optim._stepper import Closure
from funcopt.optim._view import (
    LAG,
    OWN_NAME,
    RUN,
    Filing,
    Members,
    Named,
    States,
    View,
    homes_of,
)
from funcopt.optim._weights import TRAINING_WEIGHTS, Parts
from funcopt.optim._whole import Options

_SMALL = 16  # elements: a count, a key or a few coefficients
_OF_PARAMS = ("obj_fn", "grad_fn", "value_fn")  # the extras that are functions of them

# For each live number: its knobs, and the group, key and item that set it, or None for none.
Setup = tuple[tuple[tuple[Knob, ...], int | None, str, int | None], ...]


class Chained(Runtime):
    def __init__(self, tx: GradientTransformation, params: Named, options: Options, model: Any):
        super().__init__(options, model)
        self.given, self.tx, self._params = tx, options.applied(tx), params
        trained = [n for n, p in params.items() if p.requires_grad or p.grad is not None]
        tree = self.tree(members := Members(params, {}, tuple(trained)))
        with torch.inference_mode(False), torch.no_grad():
            state, self._knobs, self._held = located(self.tx, tree, lambda x: self._init(x, tree))
        self._first_state = {members.trained: state}
        rates = [knob for knob in self._knobs if knob.key == "lr"]
        self.ties = tie_groups(self.tx, list(params), rates, self._held)
        self._written: dict[Knob, Any] = {}
        stages = _children_first(self.tx)
        self._mutable = {
            x: (stages[x.stage], {}) for x in self._knobs if _is_mutable(stages[x.stage])
        }
        self._follow_stages([])

    def __str__(self) -> str:
        return repr(self.given)

    def first_groups(self) -> list[Group]:
        return [
            {"params": [(name, self._params[name]) for name in tie.names]} | tie.first_settings()
            for tie in self.ties
        ]

    def attach(self, optimizer: Optimizer) -> None:
        optimizer.param_groups[:] = groups = list(map(ReportingGroup, optimizer.param_groups))
        for tie, group in zip(self.ties, groups):
            group.report = functools.partial(self._report, tie)
        for key in ("betas", "momentum"):  # which schedulers look for, to cycle one of them
            if all(all(tie.knobs(key, self._knobs)) for tie in self.ties):
                optimizer.defaults.setdefault(key, self._report(self.ties[0], key))
                break

    def _report(self, tie: Tie, key: str) -> Any:
        """The value in the first stage that gets any of the group's parameters."""
        state = (
            self.view.chain_state
            if self.view.leaves
            else next(iter(self._first_state.values()), None)
        )
        own = [as_shown(x[0].last_used(state)) if x else None for x in tie.knobs(key, self._knobs)]
        if key == "betas":
            return None if any(x is None for x in own) else tuple(own)
        return 0.0 if own[0] is None and key != "eps" else own[0]

    def add_group(self, optimizer: Optimizer, group: Any) -> None:
        raise TypeError(
            "This funcopt.Optimizer takes its groups from the chain. To add groups, pass a "
            "factory, as in Optimizer(params, funcopt.adamw, lr=1e-3). Or give it all the "
            "parameters at the start, frozen ones too, and use partition(...) for their different "
            "settings."
        )

    # Options.

    def option_names(self) -> Collection[str]:
        return "lr", *SETTINGS

    def settle(self, groups: list[Group]) -> Setup:
        numbers = {tie.rate: number for number, tie in enumerate(self.ties)}
        rates = [knob for knob in self._knobs if knob.key == "lr" and knob.is_constant]
        setup: list[Any] = [((x,), numbers[x], "lr", None) for x in rates if x in numbers]
        for number, (tie, group) in enumerate(zip(self.ties, groups)):
            for key in filter(group.__contains__, SETTINGS):
                for item, own in enumerate(tie.knobs(key, self._knobs)):
                    setup.append((tuple(own), number, key, item if key == "betas" else None))
        return tuple(setup)

    def check(self, groups: list[Group]) -> None:
        super().check(groups)
        for knobs, number, key, _ in [row for row in self.settle(groups) if row[2] != "lr"]:
            names = [name for knob in knobs for name in knob.names - self._held]
            if not knobs:
                problem = "no stage of the chain has that setting for them"
            elif not all(knob.is_constant for knob in knobs):
                problem = "the chain has its own schedule for it"
            elif len(set(names)) < len(names) or not {*names} <= {*self.ties[number or 0].names}:
                problem = "it is not that of one stage for this group alone"
            else:
                continue
            raise ValueError(
                f"Group {number} was given {key!r}, but {problem}. Delete the key, or pass a "
                "factory, as in Optimizer(params, funcopt.adamw, lr=1e-3)."
            )

    def live(self, groups: list[Group], setup: Any) -> list[Any]:
        return [groups[n][k] if item is None else groups[n][k][item] for _, n, k, item in setup]

    def live_name(self, setup: Any, position: int) -> tuple[int, str]:
        return setup[position][1:3]  # type: ignore[no-any-return]

    def numbers(self, given: list[Any], setup: Any) -> tuple[Any, dict[int, Tensor]]:
        values, elsewhere = super().numbers(given, setup)
        for position in (values < 0).nonzero()[0]:
            checks.non_negative(setup[position][2], given[position])
        return values, elsewhere

    def build(self, view: View, table: Callable[[Any], Tensor]) -> GradientTransformation:
        entries = table(range(len(view.layout.setup)))
        rows = enumerate(view.layout.setup)
        return with_tensors(
            self.tx, {x: entries[i] for i, row in rows for x in row[0] if not x.in_state}
        )

    def _follow_stages(self, groups: list[Group]) -> None:
        """A step runs copies of the stages with knobs, so take them anew if one has changed."""
        for knob, (stage, seen) in self._mutable.items():
            now = vars(stage)
            if now.keys() != seen.keys() or not all(is_unchanged(seen[k], now[k]) for k in now):
                if seen and not is_unchanged(seen[knob.name], now[knob.name]):
                    knob.given = checks.rate(knob.name, now[knob.name])
                    for tie, group in zip(self.ties, groups):
                        group.update({"lr": knob.given} if tie.rate is knob else {})
                self._mutable[knob], self.built = (stage, dict(now)), None
                for layout in self.layouts.values():
                    layout.steppers.clear()

    def ready(self, optimizer: Optimizer) -> View:
        groups = optimizer.param_groups
        self._follow_stages(groups)
        view = super().ready(optimizer)
        for tie, group in zip(self.ties, groups):
            if not tie.is_driven:
                tie.check_report(group, view.chain_state)
        for row in view.layout.setup:
            for knob in [knob for knob in row[0] if knob.in_state]:
                x, (value,) = pytrees.at(view.chain_state, knob.path), self.live(groups, [row])
                if isinstance(value, Tensor):
                    x.copy_(numerics.moved(value.reshape(()), x.device, x.dtype))
                elif self._written.get(knob) is not value:
                    x.fill_(checks.non_negative(row[2], value))
                self._written[knob] = value
        return view

    def step(self, optimizer: Optimizer, extra: dict[str, Any], closure: Closure | None) -> None:
        if extra:
            extra = extra | {k: self._on_trained(k, f) for k, f in extra.items() if k in _OF_PARAMS}
        super().step(optimizer, extra, closure)

    def _on_trained(self, name: str, function: Any) -> Any:
        """A user's function of the parameters must not take a stand-in for a frozen one."""

        def call(params: Any, *args: Any, **kwargs: Any) -> Any:
            trained = set(self.view.members.trained)
            result = function({k: x for k, x in params.items() if k in trained}, *args, **kwargs)
            return dict.fromkeys(params) | result if name == "grad_fn" else result

        is_all_trained = len(self.view.members.trained) == len(self._params)
        return call if callable(function) and not is_all_trained else function

    def report(self, optimizer: Optimizer) -> None:
        for tie, group in zip(self.ties, optimizer.param_groups):
            if not tie.is_driven:
                tie.report(group, self.view.chain_state)

    def adopt(self, optimizer: Optimizer, view: View, groups: Any = None) -> None:
        self._params, self._written = view.members.params, {}
        super().adopt(optimizer, view, groups)
        if groups is not None:
            self.report(optimizer)

    # State.

    def named(self, optimizer: Optimizer) -> tuple[Named, dict[Any, tuple[int, int]]]:
        groups, params, places = optimizer.param_groups, dict(self._params), {}
        if [len(g["params"]) for g in groups] != [len(t.names) for t in self.ties]:
            raise RuntimeError(
                "`param_groups` has gained or lost parameters. Build a new funcopt.Optimizer, or "
                "give it a factory in place of a finished chain."
            )
        for number, (tie, group) in enumerate(zip(self.ties, groups)):
            params.update(zip(tie.names, group["params"]))
            places |= {name: (number, position) for position, name in enumerate(tie.names)}
        return params, places

    def _carried(self, optimizer: Optimizer) -> States:
        """A parameter that has replaced another goes on with its state, unless it was given one."""
        states, heirs = dict(super()._carried(optimizer)), self.named(optimizer)[0]
        for name, p in self._params.items():
            if heirs[name] is not p and p in states and not states.get(heirs[name]):
                states[heirs[name]] = states[p]
        return states

    def _show(self, optimizer: Optimizer) -> None:
        ids = set(map(id, self._params.values()))
        for p in [p for p in optimizer.state if id(p) not in ids]:
            del optimizer.state[p]
        super()._show(optimizer)

    def stages(self, setup: Any) -> list[GradientTransformation]:
        return [self.tx]

    def tree(self, members: Members) -> Named:
        """Masks can read the shape of a frozen parameter's stand-in, and it gets no state."""
        trained = set(members.trained)
        return {n: p if n in trained else _stand_in(p) for n, p in members.params.items()}

    def _init(self, tx: GradientTransformation, tree: Named) -> Tree:
        before = self.options.before
        return (EmptyState(), tx.init(tree)) if before is None else chain(before, tx).init(tree)

    def init(self, setup: Any, members: Members) -> Any:
        first, self._first_state = self._first_state.get(members.trained), {}
        return first or self._init(self.tx, self.tree(members))

    def filed(self, state: Tree, members: Members) -> list[Any]:
        return homes_of(state, members.params, members.trained or tuple(members.params))

    def holders(self, sharers: tuple[Any, ...], members: Members) -> Iterable[Any]:
        return [_owner(members.params)]

    def parts(self, optimizer: Optimizer) -> Parts:
        view = self.current(optimizer)
        state = view.chain_state
        return [(state[1] if self.options.before is None else state, view.members.params)]

    def chain_state(self, optimizer: Optimizer) -> Tree:
        return self.parts(optimizer)[0][0]

    def set_chain_state(self, optimizer: Optimizer, state: Tree) -> None:
        view = self.current(optimizer)
        try:
            states = self._split(_by_key(vectors.to_sorted(state)), view.members.params)
            shared, trained = states.pop(None), set(view.members.trained)
            owns = {
                view.members.params[name]: own
                for name, own in states.items()
                if name in trained or any(x.any() for x in own.values() if x.is_floating_point())
            }
            self.assign(optimizer, self._entries(optimizer, owns, shared, _flat.SORTED_VECTORS))
        except (TypeError, ValueError) as error:
            error.add_note(
                f"`chain_state` takes a state of {self}. That of a `chain` is the tuple of its "
                "stages' states. For the optimizer's state_dict, call load_state_dict."
            )
            raise
        for knobs, number, key, item in self.view.layout.setup:
            if knobs and knobs[0].in_state:
                value, group = (
                    knobs[0].last_used(self.view.chain_state).item(),
                    optimizer.param_groups[number],
                )
                group[key] = (
                    value if item is None else (*group[key][:item], value, *group[key][item + 1 :])
                )

    # Checkpoints. They hold the entries of `funcopt.state_dict`, in which windows and vectors do
    # not depend on ranks or on the order of the leaves.

    def _split(self, flat: Mapping[str, Any], names: Iterable[str]) -> dict[Any, dict[str, Any]]:
        filing, found = Filing(names), {name: dict[str, Any]() for name in (None, *names)}
        for key, value in flat.items():
            name, key = filing.split(key)
            found[name][key] = value
        return found

    def _entries(
        self,
        optimizer: Optimizer,
        owns: States,
        shared: Any,
        version: int,
        opened: Checkpoint | None = None,
    ) -> States:
        """What a view takes, from these parameters' entries and the shared ones."""
        view = self.view
        is_native = not any(
            isinstance(x, Flatten) or x._windows() or hasattr(x, "injected")
            for tx in self.all_stages(None)
            for x in tx._walk()
        )
        if is_native and opened is None:
            held = {RUN + key: x for key, x in shared.items()}
            return {p: {**held, **own} for p, own in owns.items()}
        members = self.members(optimizer, view.layout.setup, owns)
        like = self.init(None, members)
        filing = Filing(members.params)
        first = {entry.key: entry.tensor for entry in _flat.entries(like, "like")}
        known, flat = {filing.split(key): key for key in first}, dict(shared)
        for name, p in members.params.items():
            for key, value in owns.get(p, {}).items():
                base, rank = windows.split_key(key)
                before, _, after = base.rpartition(f"/{OWN_NAME}")  # a stage may be named "*" too
                whole = known.get((name, base), f"{before}/{filing.segments[name]}{after}")
                flat[windows.part_key(whole, rank)] = value
        fresh = {name for name, p in members.params.items() if p not in owns}
        own_keys = {k: x for k, x in _by_key(like).items() if filing.split(k)[0] in fresh}
        flat[_flat.VERSION_KEY] = torch.tensor(version, device="cpu")
        loader = _flat.restored if opened is None else opened.load
        states = self.entries_of(loader(like, own_keys | flat), members)
        return {p: own for p, own in states.items() if p in owns or not self._has_slots(own)}

    def _has_slots(self, entries: Any) -> bool:
        return any(OWN_NAME in key.split("/") and "/hyperparams/" not in key for key in entries)

    def saved_groups(self, optimizer: Optimizer, states: Any, notes: Any) -> list[Group]:
        view, self._written = self.view, {}  # the caller may fill the state's own tensors
        params, state = view.members.params, secrecy.withheld(view.chain_state)
        entries = _flat.entries(state, "state")
        owns = self._split({entry.own_key: entry.tensor for entry in entries}, params)
        # A window's ranks describe this run, and a count must not go back while a secret key stays.
        is_lent = state is view.chain_state
        shared = {
            k: x if is_lent and "/ranks/" not in k else x.clone() for k, x in owns.pop(None).items()
        }
        owners, trained = [_owner(params)], set(view.members.trained)
        if self.has_stepped:  # so that an optimizer in which they are not frozen finds them too
            earlier = list(params)[: list(params).index(owners[0])]
            owners += [name for name in earlier if name in trained or not any(owns.values())]
        for name, own in owns.items():
            states[params[name]] = (shared if name in owners else {}) | own
        # set_state_dict drops the state of a parameter that is frozen at loading, even the owner's.
        small = {
            x.key: x.tensor.clone()
            for x in entries
            if _is_small(x) and (x.own_key in shared or x.place.is_in("setting"))
        }
        sizes, found = vectors.sizes_in(state), []
        for tie, group in zip(self.ties, optimizer.param_groups):
            held = [i for i, name in enumerate(tie.names) if name in owners]
            own = notes | {
                "lr_is_record": not tie.is_driven,
                "frozen": [i for i, name in enumerate(tie.names) if name not in trained],
                "owner": held if len(held) > 1 else next(iter(held), None),
            }
            own |= ({"sizes": sizes} if sizes else {}) | self.added(states, group["params"])
            stamp = Stamp.of(own, shared=small, lags=self._lags(tie))
            found.append(
                _settings(group) | {"param_names": list(tie.names), _flat.VERSION_KEY: stamp}
            )
        return found

    def _lags(self, tie: Tie) -> dict[str, Tensor]:
        found = {}
        for tally in [tally for tally in self.view.tallies if tally.behind.any()]:
            places, lags = (
                {name: i for i, name in enumerate(tally.counter.names)},
                tally.vectors.lags,
            )
            index = numerics.constants(
                [places.get(n, 0) for n in tie.names], torch.int64, lags.device
            )
            found[tally.counter.key] = lags[index]
        return found

    def written(self, optimizer: Optimizer) -> dict[str, Any]:
        view = self.current(optimizer)
        shown = {key for name, key, _ in view.homes if name is None}
        if (
            not shown
            <= optimizer.state.get(view.members.params[_owner(view.members.params)], {}).keys()
        ):
            self.current(optimizer, anew=True)  # distributed checkpoints drop a frozen owner
        return super().written(optimizer)

    def check_layout(self, saved: list[Group]) -> None:
        if not any(_flat.VERSION_KEY in group for group in saved):
            raise ValueError(
                "This state_dict is not from a funcopt.Optimizer. Load it into the class of "
                "funcopt.optim that has its optimizer's name, or into that optimizer, and go on from "
                "there with funcopt.interop.from_torch_optim."
            )
        if "options" in _saved.notes_of(saved[0]):
            raise ValueError(
                "This state_dict is from an Optimizer that was given a factory, and this one has a "
                "finished chain. Build it as the one that was saved."
            )

    def matched(self, optimizer: Optimizer, state_dict: Mapping[str, Any], is_raw: bool) -> Saved:
        saved, groups = _saved.saved_groups(state_dict), optimizer.param_groups
        self.check_layout(saved)
        full, own = ([x for x in side if x["params"]] for side in (saved, groups))
        in_order = not is_raw and _saved.is_from_set_state_dict(full, own)
        names, seen = [x["param_names"] for x in own], [x.get("param_names", ()) for x in full]
        ours, theirs = ([name for x in side for name in x] for side in (names, seen))
        is_old, keys = not any(map(_saved.notes_of, saved)), [k for x in full for k in x["params"]]
        if in_order:
            renamed = _saved.matched(theirs, ours, partly=True)
            if is_old and ours != list(self._params):
                full = version_1.recovered(
                    full, state_dict["state"], renamed, names, self._needed(optimizer)
                )
                in_order = False
            elif any(seen) and not (all(seen) and (renamed is None or _saved.are_numbers(ours))):
                for listed, mine in zip(seen, names):
                    if not listed or (renamed and {renamed[name] for name in listed} != set(mine)):
                        raise version_1.regrouped(mine)
        elif (
            is_old
            and _saved.are_numbers(theirs)
            and theirs
            and not _saved.are_numbers(ours)
            and all(isinstance(k, str) for k in keys)
            and _saved.matched(keys, ours)
        ):
            full = version_1.with_models_names(full)
        saved = full + [group for group in saved if not group["params"]]
        return _saved.match(saved, state_dict["state"], groups, in_order)

    def _needed(self, optimizer: Optimizer) -> version_1.Held:
        params = self.current(optimizer).members.params
        owns = self._split(_by_key(self.view.chain_state), params)
        owns[_owner(params)] |= owns.pop(None)
        needed = {
            n: {windows.split_key(k)[0] for k in own if not names_a_record(k)}
            for n, own in owns.items()
        }
        return {name: needed[name] if p.requires_grad else None for name, p in params.items()}

    def read(
        self, optimizer: Optimizer, saved: Saved, opened: Checkpoint | None = None
    ) -> tuple[States, list[Group]]:
        view = self.current(optimizer)
        frozen, owners = self._noted(saved, "frozen"), self._noted(saved, "owner")
        kinds = {
            key: kind for (name, key, _), kind in zip(view.homes, view.layout.kinds) if name is None
        }
        owns, shared = dict[Tensor, Any](), dict[str, Any]()
        for p, entries in saved.states.items():
            is_shared = {
                k: k in kinds or OWN_NAME not in windows.split_key(k)[0].split("/")[2:]
                for k in entries
            }
            if not owners or p in owners:  # after a partial `dcp.load`, others' are the template's
                shared |= {k: x for k, x in entries.items() if is_shared[k]}
            if p not in frozen:
                owns[p] = {k: x for k, x in entries.items() if not is_shared[k]}
        for key, value in [row for notes in saved.notes for row in notes.get("shared", {}).items()]:
            if key not in shared or not owners:
                shared[key] = torch.as_tensor(
                    value, dtype=kinds[key][1] if kinds.get(key) else None
                )
        self._find_dropped(optimizer, saved, owns, frozen)
        self._check_vectors(optimizer, saved, owns, frozen)
        states = self._entries(optimizer, owns, shared, _flat.VERSION, opened)
        for params, notes in zip(saved.listed, saved.notes):
            for key, lags in notes.get("lags", {}).items():
                for p, lag in zip(params, lags):
                    states.get(p, {})[LAG + key] = lag  # type: ignore[index]
        return states, self._loaded_groups(optimizer.param_groups, saved, states)

    def _noted(self, saved: Saved, note: str) -> set[Tensor]:
        found: set[Tensor] = set()
        for params, notes in zip(saved.listed, saved.notes):
            given = [] if notes.get(note) is None else notes[note]
            given = given if isinstance(given, list) else [given]
            if not saved.is_sure:  # torch has matched them by names that we lack
                blank = [i for i, p in enumerate(params) if not saved.states.get(p)]
                given = blank if note == "frozen" and len(blank) == len(given) else []
            found.update(params[i] for i in given)
        return found

    def _find_dropped(self, optimizer: Optimizer, saved: Saved, owns: Any, frozen: Any) -> None:
        """`dcp.load` fills the optimizer's own tensors, those of a frozen parameter included."""
        view, params = self.view, self.view.members.params
        dropped = [name for name, p in params.items() if p not in owns and p not in frozen]
        if not dropped:
            return
        ids = set(map(id, view.leaves))
        in_place = any(id(x) in ids for own in saved.states.values() for x in own.values())
        members = view.members._replace(trained=tuple({*view.members.trained, *dropped}))
        held = self._split(_by_key(view.chain_state), params)
        state = (
            view.chain_state
            if len(members.trained) == len(view.members.trained)
            else self.init(None, members)
        )
        needed = self._split(_by_key(state), params)
        for name in dropped:
            if not needed[name] or (in_place and name in view.members.trained):
                owns[params[name]] = held[name]
        if any(saved.notes) and (lost := [name for name in dropped if params[name] not in owns]):
            raise ValueError(
                f"{pytrees.some(sorted(lost))} had state when this checkpoint was saved, "
                "but it did not arrive. torch's set_state_dict drops that of a frozen parameter. "
                "Freeze after loading, or read the checkpoint with "
                "Optimizer.load_distributed_checkpoint."
            )

    def _check_vectors(self, optimizer: Optimizer, saved: Saved, owns: Any, frozen: Any) -> None:
        if not any(isinstance(stage, Flatten) for stage in self.tx._walk()):
            return
        view, sizes = self.view, vectors.sizes_in(self.view.chain_state)
        params, trained = view.members.params, self.members(optimizer, (), owns).trained
        rows = [
            row
            for g, own in zip(saved.groups, saved.listed)
            if g
            for row in zip(g.get("param_names", ()), own)
        ]
        order = [id(p) for _, p in sorted(rows, key=lambda row: row[0])]
        is_in_order = not (order and saved.is_sure) or order == [
            id(params[n]) for n in sorted(params)
        ]
        held = {id(p) for name, p in params.items() if name not in trained}
        if (
            not is_in_order
            or any(notes.get("sizes", sizes) != sizes for notes in saved.notes)
            or (any(saved.notes) and held != set(map(id, frozen)))
        ):
            raise ValueError(
                "The chain keeps one vector for all the trained parameters, in the order of their "
                "names. Load it with the same names and sizes, and with the same parameters frozen."
            )

    def _loaded_groups(self, groups: list[Group], saved: Saved, states: States) -> list[Group]:
        """A rate that only reports is no setting."""
        view, rows, found = self.view, [], []
        for tie, theirs, ours in zip(self.ties, saved.groups, groups):
            used = None
            if not any(saved.notes) and tie.rate is not None and tie.rate.path is not None:
                leaf = pytrees.at(view.chain_state, tie.rate.path)
                key = next(home.key for home, x in zip(view.homes, view.leaves) if x is leaf)
                used = next((own[RUN + key] for own in states.values() if RUN + key in own), None)
            rows.append((tie, theirs, ours, used))
        version_1.check_rates(rows)
        for (tie, theirs, ours, used), notes in zip(rows, saved.notes):
            own, is_record = _settings(theirs or {}), notes.get("lr_is_record")
            if is_record is None:
                is_record = not tie.is_driven or version_1.was_record(tie.names, own, ours, used)
            if (
                is_record == tie.is_driven
            ):  # a constant rate on one side, and a schedule on the other
                own.pop("initial_lr", None)
            if is_record or not tie.is_driven:
                own.pop("lr", None)
            found.append({**ours, **own})
        return found

    def load_distributed(self, optimizer: Optimizer, opened: Checkpoint) -> None:
        """Each rank reads only its own parts of a window."""
        saved = self.outlined(optimizer, opened)
        owns = {p: own for p, own in saved.states.items() if TRAINING_WEIGHTS in own}
        into = {own[TRAINING_WEIGHTS]: torch.empty_like(p) for p, own in owns.items()}
        if any(notes.get("eval") for notes in saved.notes):
            opened.read(into)
        for own in owns.values():
            own[TRAINING_WEIGHTS] = into[own[TRAINING_WEIGHTS]]
        self.load(optimizer, saved, copies=False, opened=opened)


def _stand_in(p: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.int8, device=p.device).expand(p.shape)


def _owner(params: Named) -> str:
    """The parameter under which the entries that belong to none are filed."""
    return next((n for n, p in params.items() if p.requires_grad), next(iter(params)))  # type: ignore[no-any-return]


def _by_key(state: Tree) -> dict[str, Tensor]:
    return {entry.own_key: entry.tensor for entry in _flat.entries(state, "state")}


def _is_small(entry: _flat.Entry) -> bool:
    x = entry.tensor
    is_plain = type(x) is Tensor and not (x.is_meta or x.is_complex() or entry.place.is_nameless)
    return is_plain and entry.sum is None and not entry.is_record and x.numel() <= _SMALL


def _settings(group: Group) -> Group:
    own = ("params", "param_names", _flat.VERSION_KEY)
    return copy.deepcopy({key: value for key, value in group.items() if key not in own})


def _children_first(tx: GradientTransformation) -> list[Any]:
    below = () if hasattr(tx, "injected") else tx._children()
    return [*[x for child in below for x in _children_first(child)], tx]


def _is_mutable(stage: Any) -> bool:
    is_frozen = getattr(vars(type(stage)).get("__dataclass_params__"), "frozen", False)
    return package(type(stage)) != "funcopt" and not is_frozen

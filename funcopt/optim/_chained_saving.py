"""The checkpoint of a finished chain.

It holds the entries of `funcopt.state_dict`, in which windows and vectors do not depend on ranks or
on the order of the leaves. Those that belong to no parameter lie under the first trainable one.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees, secrecy
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import vectors, windows
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._checkpoint.flat import VERSION_KEY
from funcopt._checkpoint.keys import names_a_record
from funcopt._legacy import version_1
from funcopt._stages.wrappers.flatten import Flatten
from funcopt._stages.wrappers.inject import Injected
from funcopt.optim import _saved
from funcopt.optim._checks import Group
from funcopt.optim._format import Format
from funcopt.optim._groups import SETTINGS
from funcopt.optim._saved import Saved, Stamp
from funcopt.optim._view import LAG, OWN_NAME, RUN, Filing, States, of_users
from funcopt.optim._weights import TRAINING_WEIGHTS

_SMALL = 16  # elements: a count, a key or a few coefficients


class ChainFormat(Format):
    opened: Checkpoint | None = None

    def _filed(self, state: Tree) -> dict[Any, dict[str, Tensor]]:
        """A state's entries by name, and under None those that belong to no parameter."""
        names = self.run.view.members.params
        filing, found = Filing(names), {name: dict[str, Tensor]() for name in (None, *names)}
        for entry in _flat.entries(state, "state"):
            name, key = filing.split(entry.own_key)
            found[name][key] = entry.tensor
        return found

    def _native(self, owns: States, shared: Any, version: int) -> States:
        """What a view takes, from these parameters' entries and the shared ones."""
        stages = [x for tx in self.run.all_stages(None) for x in tx._walk()]
        if not (
            self.opened or any(isinstance(x, Flatten | Injected) or x._windows() for x in stages)
        ):
            held = {RUN + key: x for key, x in shared.items()}
            return {p: {**held, **own} for p, own in owns.items()}
        members = self.run.members(self.optimizer, None, owns)
        like, filing = self.run.init(None, members), Filing(members.params)
        first = _flat.entries(like, "like")
        known = {filing.split(entry.key): entry.key for entry in first}
        fresh = {name for name, p in members.params.items() if p not in owns}
        flat = {x.own_key: x.tensor for x in first if filing.split(x.key)[0] in fresh} | shared
        lags: dict[Tensor, dict[str, Any]] = {p: {} for p in owns}
        for name, p in members.params.items():
            for key, value in owns.get(p, {}).items():
                base, rank = windows.split_key(key)
                before, _, after = base.rpartition(f"/{OWN_NAME}")  # a stage may be named "*" too
                whole = known.get((name, base), f"{before}/{filing.segments[name]}{after}")
                if key.startswith(LAG):
                    lags[p][key] = value
                else:
                    flat[windows.part_key(whole, rank)] = value
        flat[VERSION_KEY] = torch.tensor(version, device="cpu")
        state = (_flat.restored if self.opened is None else self.opened.load)(like, flat)
        return {
            p: own | lags[p] for p, own in self.run.entries_of(state, members).items() if p in owns
        }

    def set_chain_state(self, state: Tree) -> None:
        """A frozen parameter gets state only if that of `state` has been used."""
        params, _, trained = self.run.current(self.optimizer).members
        try:
            filed, names = self._filed(vectors.to_sorted(state)), set(trained)
            shared = filed.pop(None)
            owns = {
                params[name]: own
                for name, own in filed.items()
                if name in names or any(x.any() for x in own.values() if x.is_floating_point())
            }
            self.run.assign(self.optimizer, self._native(owns, shared, _flat.SORTED_VECTORS))
        except (TypeError, ValueError) as error:
            error.add_note(
                f"`chain_state` takes a state of {self.run}. That of a `chain` is the tuple of its "
                "stages' states. For the optimizer's state_dict, call load_state_dict."
            )
            raise
        self.run.take_settings(self.groups)

    def saved_groups(self, states: Any, notes: Any) -> list[Group]:
        view, self.run.written = self.run.view, {}  # the caller may fill the state's own tensors
        params, state = view.members.params, secrecy.withheld(view.chain_state)
        owns, owners, trained = self._filed(state), [self.run.owner], set(view.members.trained)
        # A window's ranks describe this run, and a count must not go back while a secret key stays.
        shared, is_lent = owns.pop(None), state is view.chain_state
        shared |= {k: x.clone() for k, x in shared.items() if "/ranks/" in k or not is_lent}
        if self.run.has_stepped:  # so that an optimizer in which they are not frozen finds them too
            earlier = list(params)[: list(params).index(owners[0])]
            owners += [name for name in earlier if name in trained or not any(owns.values())]
        for name, own in owns.items():
            users = of_users(states.get(params[name], {}))
            states[params[name]] = (shared if name in owners else {}) | own | users
        for tally in [tally for tally in view.tallies if tally.behind.any()]:
            for name, lag in zip(tally.counter.names, tally.vectors.lags.tolist()):
                states[params[name]] |= {LAG + tally.counter.key: lag} if lag else {}
        # set_state_dict drops the state of a parameter that is frozen at loading, even the owner's.
        entries = [x for x in _flat.entries(state, "state") if _is_small(x)]
        small = {
            x.key: x.tensor.clone() for x in entries if x.key in shared or x.place.is_in("setting")
        }
        notes, found = notes | ({"sizes": x} if (x := vectors.sizes_in(state)) else {}), []
        for tie, group in zip(self.run.ties, self.groups):
            held = [i for i, name in enumerate(tie.names) if name in owners]
            told: dict[str, Any] = {
                "lr_is_record": not tie.is_driven,
                "frozen": [i for i, name in enumerate(tie.names) if name not in trained],
                "owner": held if len(held) > 1 else next(iter(held), None),
            }
            if assigned := {k: _plain(group[k]) for k in SETTINGS if k in group}:
                told["settings"] = assigned  # `dcp.load` reads only the keys that it has
            stamp = Stamp.of(notes | told | self.added(states, group["params"]), small)
            found.append(_settings(group) | {"param_names": list(tie.names), VERSION_KEY: stamp})
        return found

    def check(self, saved: list[Group]) -> None:
        if not any(VERSION_KEY in group for group in saved):
            raise ValueError(
                "This state_dict is not from a funcopt.Optimizer. Load it into the class of "
                "funcopt.optim that has its optimizer's name, or into that optimizer, and go on "
                "from there with funcopt.interop.from_torch_optim."
            )
        if "options" in _saved.notes_of(saved[0]):
            raise ValueError(
                "This state_dict is from an Optimizer that was given a factory, and this one has a "
                "finished chain. Build it as the one that was saved."
            )

    def matched(self, state_dict: Mapping[str, Any], is_raw: bool = False) -> Saved:
        saved, groups = _saved.saved_groups(state_dict), self.groups
        self.check(saved)
        full, own = _saved.filled(saved), _saved.filled(groups)
        in_order = not is_raw and _saved.is_from_set_state_dict(saved, groups)
        names = [group["param_names"] for group in own]
        if not any(map(_saved.notes_of, saved)):
            needed = self._needed()
            full, in_order = version_1.refiled(full, state_dict["state"], names, needed, in_order)
        if in_order:
            version_1.check_groups(full, names)
        saved = full + [group for group in saved if not group["params"]]
        return _saved.match(saved, state_dict["state"], groups, in_order)

    def _needed(self) -> version_1.Held:
        params = self.run.current(self.optimizer).members.params
        owns = self._filed(self.run.view.chain_state)
        owns[self.run.owner] |= owns.pop(None)
        keys = {n: {k for k in own if not names_a_record(k)} for n, own in owns.items()}
        return {name: keys[name] if p.requires_grad else None for name, p in params.items()}

    def read(self, saved: Saved) -> tuple[States, Any]:
        view = self.run.current(self.optimizer)
        frozen, owners = _noted(saved, "frozen"), _noted(saved, "owner")
        rows = zip(view.homes, view.layout.kinds)
        dtypes = {home.key: kind and kind[1] for home, kind in rows if home.name is None}
        users = {p: of_users(own) for p, own in saved.states.items()}
        staged = {
            p: {k: x for k, x in own.items() if k not in users[p]}
            for p, own in saved.states.items()
        }
        saved = saved._replace(states=staged)
        keys = {key for own in saved.states.values() for key in own if not key.startswith(LAG)}
        keys = {
            k for k in keys if k in dtypes or OWN_NAME not in k.partition("@")[0].split("/")[2:]
        }
        owns, shared = dict[Tensor, Any](), dict[str, Any]()
        for p, own in saved.states.items():
            if not owners or p in owners:  # after a partial `dcp.load`, others' are the template's
                shared |= {key: x for key, x in own.items() if key in keys}
            if p not in frozen:
                owns[p] = {key: x for key, x in own.items() if key not in keys}
        for key, value in [row for notes in saved.notes for row in notes.get("shared", {}).items()]:
            if key not in shared or not owners:
                shared[key] = torch.as_tensor(value, dtype=dtypes.get(key))
        if dropped := [n for n, p in view.members.params.items() if not (p in owns or p in frozen)]:
            owns |= self._recovered(saved, dropped)
        if any(isinstance(stage, Flatten) for stage in self.run.tx._walk()):
            self._check_vectors(saved, self.run.members(self.optimizer, None, owns).trained, frozen)
        states = self._native(owns, shared, _flat.VERSION)
        more = {p: own | dict(states.get(p, {})) for p, own in users.items() if own}
        return {**states, **more}, self._groups(saved, states)

    def _recovered(self, saved: Saved, dropped: list[str]) -> States:
        """`dcp.load` fills the optimizer's own tensors, those of a frozen parameter included."""
        view, members = self.run.view, self.run.view.members
        ids, held = set(map(id, view.leaves)), self._filed(view.chain_state)
        in_place = any(id(x) in ids for own in saved.states.values() for x in own.values())
        needed = held
        if outside := set(dropped).difference(members.trained):
            more = members._replace(trained=(*members.trained, *outside))
            needed = self._filed(self.run.init(None, more))
        kept = {name for name in dropped if not needed[name] or (in_place and name not in outside)}
        if any(saved.notes) and (lost := sorted(set(dropped) - kept)):
            raise ValueError(
                f"{pytrees.some(lost)} had state when this checkpoint was saved, but it did not "
                "arrive. torch's set_state_dict drops that of a frozen parameter. Freeze after "
                "loading, or read the checkpoint with Optimizer.load_distributed_checkpoint."
            )
        return {members.params[name]: held[name] for name in kept}

    def _check_vectors(self, saved: Saved, trained: Any, frozen: set[Tensor]) -> None:
        params, sizes = self.run.view.members.params, vectors.sizes_in(self.run.view.chain_state)
        names = [name for group in saved.groups for name in (group or {}).get("param_names", ())]
        theirs = dict(zip(names, [id(p) for own in saved.listed for p in own]))
        orders = [theirs[n] for n in sorted(theirs)], [id(params[n]) for n in sorted(params)]
        held = {params[name] for name in params.keys() - trained}
        if (
            (theirs and saved.is_sure and orders[0] != orders[1])
            or any(notes.get("sizes", sizes) != sizes for notes in saved.notes)
            or (any(saved.notes) and held != frozen)
        ):
            raise ValueError(
                "The chain keeps one vector for all the trained parameters, in the order of their "
                "names. Load it with the same names and sizes, and with the same parameters frozen."
            )

    def _groups(self, saved: Saved, states: States) -> list[Group]:
        """A rate that only reports is no setting."""
        records: list[Any] = [notes.get("lr_is_record") for notes in saved.notes]
        found = []
        if not any(saved.notes):
            view, entries = self.run.view, next(iter(states.values()), {})
            keys = {id(x): RUN + home.key for home, x in zip(view.homes, view.leaves)}
            paths = [(tie.rate and tie.rate.path) or () for tie in self.run.ties]
            used = [entries.get(keys.get(id(pytrees.at(view.chain_state, x)))) for x in paths]
            records = version_1.records(list(zip(self.run.ties, saved.groups, self.groups, used)))
        for tie, theirs, ours, is_record in zip(self.run.ties, saved.groups, self.groups, records):
            noted = _saved.notes_of(theirs).get("settings", {}).items()
            own = {k: tuple(x) if k == "betas" else x for k, x in noted} | _settings(theirs or {})
            if is_record == tie.is_driven:  # one side has a constant rate, the other a schedule
                own.pop("initial_lr", None)
            if is_record or not tie.is_driven:
                own.pop("lr", None)
            found.append({**ours, **own})
        return found

    def load_distributed(self, opened: Checkpoint) -> None:
        """Each rank reads only its own parts of a window."""
        saved = self.outlined(opened)
        owns = {p: own for p, own in saved.states.items() if TRAINING_WEIGHTS in own}
        into = {own[TRAINING_WEIGHTS]: torch.empty_like(p) for p, own in owns.items()}
        if any(notes.get("eval") for notes in saved.notes):
            opened.read(into)
        for own in owns.values():
            own[TRAINING_WEIGHTS] = into[own[TRAINING_WEIGHTS]]
        self.opened, self.copies = opened, False
        self.load(saved)


def _noted(saved: Saved, note: str) -> set[Tensor]:
    found: set[Tensor] = set()
    for params, notes in zip(saved.listed, saved.notes):
        given = [] if notes.get(note) is None else notes[note]
        given = given if isinstance(given, list) else [given]
        if not saved.is_sure:  # torch has matched them by names that we lack
            blank = [i for i, p in enumerate(params) if not saved.states.get(p)]
            given = blank if note == "frozen" and len(blank) == len(given) else []
        found.update(params[i] for i in given)
    return found


def _is_small(entry: _flat.Entry) -> bool:
    x = entry.tensor
    is_plain = type(x) is Tensor and not (x.is_meta or x.is_complex() or entry.place.is_nameless)
    return is_plain and entry.sum is None and not entry.is_record and x.numel() <= _SMALL


def _plain(x: Any) -> Any:
    return list(map(float, x)) if isinstance(x, tuple | list) else float(x)


def _settings(group: Group) -> Group:
    own = ("params", "param_names", VERSION_KEY)
    return copy.deepcopy({key: value for key, value in group.items() if key not in own})

"""Saving an optimizer in torch's layout, and loading it. Each front end has a thin subclass."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from funcopt._checkpoint.distributed import Checkpoint
from funcopt._checkpoint.flat import VERSION_KEY
from funcopt._distributed import owned
from funcopt.optim import _saved
from funcopt.optim._checks import Group
from funcopt.optim._filling import Filling
from funcopt.optim._records import HISTORY
from funcopt.optim._saved import Saved
from funcopt.optim._view import LAG, States
from funcopt.optim._weights import TRAINING_WEIGHTS


class Format:
    """It serves one call.

    Attributes:
        stamp: A key that each saved group has.
        copies: Whether a loaded state shares no tensor with its checkpoint.
    """

    stamp: ClassVar[str] = VERSION_KEY
    copies = True

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.run, self.groups = optimizer, optimizer._run, optimizer.param_groups

    def saved_groups(self, states: Any, notes: dict[str, Any]) -> list[Group]:
        """The groups of a checkpoint, but for their "params". It may change `states`."""
        raise NotImplementedError

    def check(self, saved: list[Group]) -> None:
        """Refuse the groups of another kind of optimizer."""
        raise NotImplementedError

    def read(self, saved: Saved) -> tuple[States, list[Group]]:
        """A checkpoint's entries as a view takes them, and what each group is to become."""
        raise NotImplementedError

    def written(self) -> dict[str, Any]:
        kept, notes = self.run.weights.saved(self.optimizer)
        every = self.run.savable(self.optimizer)[0]
        states = {p: dict(own) for p, own in every.items() if isinstance(p, Tensor)}
        groups = self.saved_groups(states, notes)
        groups[0] |= {HISTORY: self.run.records.history()} if self.run.options.skips else {}
        for p, x in kept.items():
            states.setdefault(p, {})[TRAINING_WEIGHTS] = x
        # torch takes the numbers to run through the groups in order.
        numbers, places = dict[Tensor, int](), itertools.count()
        for group, own in zip(groups, self.groups):
            group["params"] = [numbers.setdefault(p, next(places)) for p in own["params"]]
        state = {n: states[p] for p, n in numbers.items() if p in states}
        state = {n: {k: owned.saved(x) for k, x in own.items()} for n, own in state.items()}
        return {"state": state | _saved.of_no_parameter(every), "param_groups": groups}

    def added(self, states: Any, params: Sequence[Tensor]) -> dict[str, Any]:
        """Take out the lags and the `Added` fields, and return the note that holds them."""
        view = self.run.view
        keys = sorted({*view.layout.added, *[LAG + x.counter.key for x in view.tallies]})
        found = [{k: int(states[p].pop(k)) for k in keys if k in states.get(p, ())} for p in params]
        return {"added": found} if any(found) else {}

    def matched(self, state_dict: Mapping[str, Any], is_raw: bool = False) -> Saved:
        """`is_raw` says that the dict is just as it was saved."""
        saved = _saved.saved_groups(state_dict)
        in_order = not is_raw and _saved.is_from_set_state_dict(saved, self.groups)
        found = _saved.match(saved, state_dict["state"], self.groups, in_order)
        if len(saved) != len(self.groups):
            raise _saved.other_groups(len(saved), len(self.groups))
        self.check(saved)
        return found

    def load(self, saved: Saved) -> None:
        """If anything is refused, nothing has changed."""
        run, optimizer, owns = self.run, self.optimizer, saved.states
        resume = run.weights.checked(optimizer, saved)
        for params, notes in zip(saved.listed, saved.notes):
            for p, added in zip(params, notes.get("added", ())):
                for key, x in added.items() if owns.get(p) else ():
                    owns[p][key] = torch.tensor(x, dtype=torch.int32, device="cpu")
        history = next((x[HISTORY] for x in saved.groups if HISTORY in (x or ())), None)
        records, (states, groups) = run.records.with_history(history), self.read(saved)
        groups = [{key: x for key, x in group.items() if key != HISTORY} for group in groups]
        setup = run.settle_loaded(self.groups, groups)
        run.numbers([*run.live(groups, setup), 1.0], setup)
        view = Filling(run, optimizer, setup, states, True, self.copies).view()
        for (name, *_), x in zip(view.homes, view.leaves) if view.untouched and states else ():
            if name is None or view.members.params[name] in states:
                view.untouched.pop(id(x), None)
        run.adopt(optimizer, view.redrawn(), groups)
        optimizer.state.update(saved.others)
        run.records = run.records._replace(skip=records.skip)
        resume()
        run.has_stepped = True  # or may have, before it was saved

    def load_distributed(self, opened: Checkpoint) -> None:
        """A slot in its parameter's shape is read by shard, and all else whole."""
        saved, into, self.copies = self.outlined(opened), dict[str, Any](), False
        for p, own in saved.states.items():
            for name in own.values():
                x = opened.tensors.get(name)
                like, device = (p, None) if x is None or x.shape == p.shape else (x, "cpu")
                into[name] = (
                    x if x is None else torch.empty_like(like, dtype=x.dtype, device=device)
                )
        read = opened.read(into)
        states = {p: {key: read[x] for key, x in own.items()} for p, own in saved.states.items()}
        with opened.together():
            self.load(saved._replace(states=states, others={}))

    def outlined(self, opened: Checkpoint) -> Saved:
        """With each entry's name in the checkpoint in place of its value."""
        names = [name for group in self.groups for name in group.get("param_names", ())]
        outline = _saved.outline(opened, names, self.stamp)
        with opened.together():
            return self.matched(outline, is_raw=True)

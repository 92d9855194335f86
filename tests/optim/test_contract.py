"""Whatever a user does, in any order, each front end stays beside torch.optim.

A seed picks a sequence of actions. Each is done to our optimizer and to torch's, which stays in
float64 and is never copied, saved or loaded. Where torch has no such optimizer, a second one of
ours takes its place. A failure lists the actions up to it.
"""

import copy
import io
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.testing import assert_close

import funcopt as fo
from tests.support import optimizers
from tests.support.front_ends import (
    FRONTS,
    TWINS,
    build,
    draw,
    from_stage,
    give,
    key_of,
    run,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SHAPES = {"a": (3, 8), "b": (4,), "c": (3, 8), "d": ()}
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.bfloat16: 2e-2}
VALUES = {
    "lr": (0.0, 0.01, 0.03, 0.1),
    "betas": ((0.5, 0.9), (0.8, 0.99), (0.95, 0.999)),
    "eps": (1e-8, 1e-3, 0.1),
    "weight_decay": (0.0, 0.05, 0.5),
    "momentum": (0.3, 0.6, 0.95),
}
BOUNDS = (None, None, 0.5, 2.0, 100.0)


class Pair:
    """Our model and optimizer, and torch's."""

    layouts = (False, True)  # whether a distributed checkpoint is flattened

    def __init__(self, front, rule, seed, folder, **settings):
        self.front, self.rule, self.twins, self.folder = front, rule, TWINS[rule], folder
        self.random, self.log, self.settings = random.Random(f"{rule}{seed}"), [], settings
        self.shapes, self.dtype, self.tolerance = dict(SHAPES), torch.float64, 0.0
        self.groups = self.pick("groups", [["abcd"], ["ab", "cd"], ["bd", "ac"]])
        self.bound = self.pick("max_grad_norm", BOUNDS)
        self.model, self.optimizer = self.fresh(front)
        self.their_model, self.theirs = self.fresh("torch")

    def pick(self, what, choices):
        choice = self.random.choice(list(choices))
        self.log.append(f"    {what}: {choice}")
        return choice

    def fresh(self, front, seed=0):
        """As a program builds them when it starts, with the first options and nothing frozen."""
        model = weights(self.shapes, torch.float64 if front == "torch" else self.dtype, seed)
        settings = {} if front == "torch" else self.settings | {"max_grad_norm": self.bound}
        if len(self.groups) == 1:
            return model, build(front, model, self.rule, **settings)
        if front != "chain":
            groups = [{"params": [(name, model[name]) for name in names]} for names in self.groups]
            return model, build(front, groups, self.rule, **settings)
        parts = {i: self.twins.factory(0.05, **self.twins.arguments) for i in (0, 1)}
        tx = fo.partition(parts, {name: int(name in self.groups[1]) for name in model})
        return model, fo.Optimizer(model, tx, fused="backend" in settings, **settings)

    def sides(self):
        return (self.model, self.optimizer), (self.their_model, self.theirs)

    def entries(self, name):
        return [optimizer.state.get(model[name], {}) for model, optimizer in self.sides()]

    def moments(self, name):
        """Our key and torch's, for each moment that torch has."""
        ours, theirs = self.entries(name)
        return [(key_of(ours, k, field), k) for k, field in self.twins.slots.items() if k in theirs]

    def assert_close(self, ours, theirs, what):
        slack = max(self.tolerance, TOLERANCE[self.dtype])
        assert_close(ours.double(), theirs, rtol=slack, atol=slack, msg=lambda m: f"{what}: {m}")

    @torch.no_grad()
    def check(self):
        for ours, theirs in zip(self.optimizer.param_groups, self.theirs.param_groups, strict=True):
            for option in ("lr", *self.twins.live):
                assert ours.get(option, theirs[option]) == pytest.approx(theirs[option]), option
        for name, p in self.model.items():
            self.assert_close(p, self.their_model[name], name)
            self.their_model[name].copy_(p)  # so that rounding does not add up

    @torch.no_grad()
    def check_moments(self, names):
        for name in names:
            ours, theirs = self.entries(name)
            for key, their_key in self.moments(name):
                self.assert_close(ours[key], theirs[their_key], f"{key} of {name}")
                theirs[their_key].copy_(ours[key])
        if len(names) == len(self.shapes):
            self.tolerance = 0.0

    def advance(self, without=(), scaled=False, overflow=False):
        give(self.model, len(self.log), without)
        given = {name: p.grad for name, p in self.model.items() if p.grad is not None}
        for name, p in self.their_model.items():
            p.grad = given[name].to(torch.float64, copy=True) if name in given else None
        if scaled and given:
            scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
            for grad in given.values():
                grad.copy_(scaler.scale(grad))
            if overflow:
                given[self.pick("in", given)].view(-1)[0] = torch.inf
            scaler.step(self.optimizer)
            scaler.update()
            assert scaler.get_scale() == (4.0 if overflow else 8.0)
        else:
            self.optimizer.step()
        self.model.zero_grad()
        if given and not overflow:
            if self.bound is not None:
                norm = torch.nn.utils.clip_grad_norm_(self.their_model.parameters(), self.bound)
                self.assert_close(self.optimizer.grad_norm, norm, "grad_norm")
            self.theirs.step()
            self.check()
            self.check_moments(given)

    def start_all(self):
        """A distributed checkpoint needs state for each parameter, with torch's classes too."""
        if not all(self.entries(name)[0] for name in self.shapes):
            self.log.append("    first a step with nothing frozen")
            frozen = [p for p in self.model.values() if not p.requires_grad]
            self.model.requires_grad_(True)
            self.advance()
            for p in frozen:
                p.requires_grad_(False)


class Undisturbed(Pair):
    """The oracle is the same optimizer of ours, which is never copied, saved or loaded."""

    def __init__(self, front, rule, seed, folder, **settings):
        self.factory = OTHERS[rule]
        self.layouts = (False,) if (front, rule) == ("chain", "window") else (False, True)
        super().__init__(front, "AdamW", f"{rule}{seed}", folder, **settings)

    def fresh(self, front, seed=0):
        model = params = weights(self.shapes, self.dtype, seed)
        if self.front == "chain":
            self.groups = ["abcd"]
        elif len(self.groups) > 1:
            params = [{"params": [(name, model[name]) for name in names]} for names in self.groups]
        return model, from_stage(self.front, params, self.factory, 0.05, **self.settings)

    def check(self):
        assert_close(self.model.state_dict(), self.their_model.state_dict(), rtol=0, atol=1e-10)

    def advance(self, without=()):
        for name, p in self.model.items():
            self.their_model[name].requires_grad_(p.requires_grad)
        for model, optimizer in self.sides():
            run(model, optimizer, [len(self.log)], without)


def scheduled(lr):
    ramp = fo.linear_schedule(0.1, 1.0, 20)
    return fo.chain(fo.adamw(lr, weight_decay=ramp), fo.scale_by_schedule(ramp))


def window(lr):
    return fo.apply_if_finite(fo.accumulate(fo.adam(lr), 3))


def packed(lr):
    return fo.compact(fo.adam(lr), min_size=8)


def noisy(lr):
    return fo.chain(fo.add_noise(0.1, 0.5, 0), fo.adam(lr))


def lookahead(lr):
    return fo.lookahead(fo.adam(lr), 3, 0.5)


def soap(lr):
    return fo.contrib.soap(lr, precondition_every=3)


OTHERS = {x.__name__: x for x in (scheduled, window, packed, noisy, lookahead, soap)} | {
    "muon": fo.contrib.muon,
    "averaged": TWINS["averaged"].factory,
    "schedule_free": fo.contrib.schedule_free_adamw,
    "prodigy": fo.contrib.prodigy,
}


# Each way to save takes a run, and returns the function that loads into one.


def through_a_file(pair, model, optimizer):
    saved = optimizers.reloaded(optimizer)
    return lambda model, optimizer: optimizer.load_state_dict(saved)


def through_torchs_class(pair, model, optimizer):
    between = pair.fresh("torch")[1]
    between.load_state_dict(optimizers.reloaded(optimizer))
    return through_a_file(pair, model, between)


def from_the_oracle(pair, model, optimizer):
    return through_a_file(pair, model, pair.theirs)


def through_chain_state(pair, model, optimizer):
    """On top of a checkpoint, since the parameters' own counts are not in it."""
    load, state = through_a_file(pair, model, optimizer), copy.deepcopy(optimizer.chain_state)

    def assign(model, optimizer):
        load(model, optimizer)
        optimizer.chain_state = fo.tree.map(lambda x: 2 * x if x.is_floating_point() else x, state)
        optimizer.chain_state = state

    return assign


def layout(pair):
    return StateDictOptions(flatten_optimizer_state_dict=pair.pick("flattened", pair.layouts))


def through_set_state_dict(pair, model, optimizer):
    options = layout(pair)
    held, state = copy.deepcopy(get_state_dict(model, optimizer, options=options))
    return lambda *run: set_state_dict(
        *run, model_state_dict=held, optim_state_dict=state, options=options
    )


def through_dcp(pair, model, optimizer):
    path, options = pair.folder / str(len(pair.log)), layout(pair)
    optimizers.save(model, optimizer, path, options)
    return lambda *run: optimizers.load(*run, path, options)


def through_our_reader(pair, model, optimizer):
    path = pair.folder / str(len(pair.log))
    weights, state = get_state_dict(model, optimizer, options=layout(pair))
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)
    return lambda model, optimizer: optimizer.load_distributed_checkpoint(path, "optimizer")


DISTRIBUTED = through_set_state_dict, through_dcp, through_our_reader
WAYS = {
    front: {way.__name__: way for way in (through_a_file, *DISTRIBUTED, *others)}
    for front, others in zip(
        FRONTS, [(through_torchs_class, from_the_oracle), *[(through_chain_state,)] * 2]
    )
}


def spoil_a_moment(change):
    def spoil(saved, entries, key):
        entries[key] = change(entries[key])

    return spoil


DAMAGE = {
    "a moment of another shape": spoil_a_moment(lambda x: x.new_ones(7)),
    "a moment that is no tensor": spoil_a_moment(lambda x: "moment"),
    "a moment under another key": lambda saved, entries, key: entries.update(x=entries.pop(key)),
    "a parameter too few": lambda saved, *_: saved["param_groups"][-1]["params"].pop(),
    "a group too few": lambda saved, *_: saved["param_groups"].pop(),
    "no state": lambda saved, *_: saved.pop("state"),
}


# The actions.


def step(pair):
    pair.advance()


def step_with_gradients_missing(pair):
    without = [name for name in pair.shapes if pair.random.random() < 0.5]
    pair.advance(pair.pick("without", [without]))


def step_under_a_scaler(pair):
    pair.advance(scaled=True, overflow=pair.pick("overflow", (False, True)))


def add_a_group(pair):
    name, lr = chr(ord("a") + len(pair.shapes)), pair.pick("lr", VALUES["lr"])
    new = weights({name: (2, 3)}, pair.dtype)[name]
    if pair.front == "chain":
        with pytest.raises((TypeError, ValueError, RuntimeError), match="factory"):
            pair.optimizer.add_param_group({"params": [(name, new)], "lr": lr})
        return
    pair.shapes[name], pair.groups = (2, 3), [*pair.groups, name]
    for (model, optimizer), p in zip(pair.sides(), (new, copy.deepcopy(new).detach().double())):
        model[name] = torch.nn.Parameter(p.detach())
        optimizer.add_param_group({"params": [(name, model[name])], "lr": lr})
    restart(pair, name)


def change_an_option(pair):
    group = pair.pick("group", range(len(pair.groups)))
    option = pair.pick("option", ("lr", *pair.twins.live))
    value = pair.pick("value", VALUES[option])
    for _, optimizer in pair.sides():
        optimizer.param_groups[group][option] = value


def change_the_clip(pair):
    pair.optimizer.max_grad_norm = pair.bound = pair.pick("max_grad_norm", BOUNDS)


def freeze_or_unfreeze(pair):
    p = pair.model[pair.pick("parameter", pair.shapes)]
    p.requires_grad_(pair.pick("requires_grad", [not p.requires_grad]))


def cast(pair):
    pair.tolerance = max(pair.tolerance, TOLERANCE[pair.dtype])
    pair.dtype = pair.pick("dtype", [torch.float64, *TOLERANCE])
    pair.model.to(pair.dtype)


def restart(pair, name):
    """torch's Adagrad makes its state only when it is built."""
    p = pair.their_model[name]
    pair.theirs.state.pop(p, None)
    if pair.rule == "Adagrad":
        pair.theirs.state[p] = build("torch", [p], pair.rule).state[p]


def delete_a_state(pair):
    name = pair.pick("parameter", pair.shapes)
    pair.optimizer.state.pop(pair.model[name], None)
    restart(pair, name)


def edit_a_moment(pair):
    name = pair.pick("parameter", pair.shapes)
    (ours, theirs), in_place = pair.entries(name), pair.pick("in place", (False, True))
    for key, their_key in pair.moments(name)[-1:]:
        if key is not None:
            value = (draw(pair.shapes[name], len(pair.log)).abs() + 0.1).to(ours[key].dtype)
            ours[key] = ours[key].copy_(value) if in_place else value
            theirs[their_key].copy_(value)


def edit_a_count(pair):
    """A finished chain shows only the run's counts, with which all the parameters' move."""
    names = pair.shapes if pair.front == "chain" else [pair.pick("parameter", pair.shapes)]
    more, in_place = pair.pick("more", (1, 7, 300)), pair.pick("in place", (False, True))
    entries = list(map(pair.entries, names))
    if all("step" in theirs for _, theirs in entries):
        for ours, theirs in entries:
            for key in [key for key in ours if key_of([key], "step", "count")]:
                ours[key] = ours[key].add_(more) if in_place else ours[key] + more
            theirs["step"].add_(more)


def copy_both(pair):
    both = pair.model, pair.optimizer
    how = pair.pick("by", ("deepcopy", "pickle", "torch.save"))
    if how == "torch.save":
        torch.save(both, file := io.BytesIO())
        copied = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        copied = copy.deepcopy(both) if how == "deepcopy" else pickle.loads(pickle.dumps(both))
    both, other = (
        (copied, both) if pair.pick("go on with the copy", (True, False)) else (both, copied)
    )
    pair.model, pair.optimizer = both
    stray(*other)


def stray(model, optimizer):
    """Steps that must leave no trace on the run."""
    optimizer.train()
    optimizer.param_groups[0]["lr"] = 0.07
    give(model, "stray", without="a")
    optimizer.step()
    model.zero_grad()


def resume(pair):
    way = WAYS[pair.front][pair.pick("way", WAYS[pair.front])]
    if way in DISTRIBUTED:
        pair.start_all()
    if in_eval := pair.pick("in eval mode", (False, False, way is not through_chain_state)):
        pair.optimizer.eval()
    held = copy.deepcopy(pair.model.state_dict())
    trained = {name: p.requires_grad for name, p in pair.model.items()}
    load = way(pair, pair.model, pair.optimizer)
    if pair.pick("into a new optimizer", (True, True, False)):
        pair.model, pair.optimizer = pair.fresh(pair.front, seed=1)
    else:
        stray(pair.model, pair.optimizer)
        pair.model.requires_grad_(True)  # set_state_dict drops the state of a frozen parameter
    loads = [lambda: pair.model.load_state_dict(held), lambda: load(pair.model, pair.optimizer)]
    for each in loads[:: pair.pick("the model's load first", (True, False)) or -1]:
        each()
    for name, p in pair.model.items():
        p.requires_grad_(trained[name])
    if in_eval:
        pair.optimizer.eval()
        assert_close(pair.model.state_dict(), held, rtol=0, atol=0)
        pair.optimizer.train()


def evaluate(pair):
    for mode in pair.pick("calls", ["train", "eval train", "eval eval train train"]).split():
        getattr(pair.optimizer, mode)()


def load_a_bad_checkpoint(pair):
    """All of it differs from the run, so that any part that is taken will show."""
    other = pair.fresh(pair.front, seed=2)
    give(other[0], "other")
    other[1].step()
    saved = optimizers.reloaded(other[1])
    for group in saved["param_groups"]:
        group["lr"] = 0.9
    entries = saved["state"][pair.pick("number", saved["state"])]
    key = key_of(entries, *pair.pick("moment", pair.twins.slots.items()))
    may_lack = (pair.front, pair.rule) == ("class", "SGD")  # torch's buffer then starts anew
    DAMAGE[pair.pick("damage", [x for x in DAMAGE if not (may_lack and "key" in x)])](
        saved, entries, key
    )
    with pytest.raises((ValueError, TypeError)):
        pair.optimizer.load_state_dict(saved)


ACTIONS = {
    step: 6,
    step_with_gradients_missing: 6,
    step_under_a_scaler: 3,
    add_a_group: 1,
    change_an_option: 3,
    change_the_clip: 2,
    freeze_or_unfreeze: 3,
    cast: 1,
    delete_a_state: 1,
    edit_a_moment: 1,
    edit_a_count: 1,
    copy_both: 2,
    resume: 4,
    evaluate: 1,
    load_a_bad_checkpoint: 2,
}


NEED_TORCH = step_under_a_scaler, change_an_option, change_the_clip, cast, edit_a_moment
NEED_TORCH += edit_a_count, load_a_bad_checkpoint


def unfreeze_all(pair):
    pair.model.requires_grad_(True)


def play(front, rule, seed, folder, length=30, kind=Pair, **settings):
    pair = kind(front, rule, seed, folder, **settings)
    odds = {x: n for x, n in ACTIONS.items() if kind is Pair or x not in NEED_TORCH}
    actions = pair.random.choices(list(odds), list(odds.values()), k=length)
    try:
        for action in (*actions, unfreeze_all, step, step):
            pair.log.append(action.__name__)
            action(pair)
            pair.check()
    except BaseException as error:
        error.add_note("\n".join([f"{front}, {rule}, seed {seed}, {settings}:", *pair.log]))
        raise


def seeds(usual, many):
    return [pytest.param(n, marks=[pytest.mark.full] * (n >= usual)) for n in range(many)]


@pytest.mark.parametrize("seed", seeds(1, 12))
@pytest.mark.parametrize("rule", TWINS)
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.full(rule="AMSGrad")
@pytest.mark.full(rule="RMSprop")
@pytest.mark.full(rule="Adagrad")
@pytest.mark.full(rule="averaged")
def test_any_sequence_of_actions(front, rule, seed, tmp_path):
    play(front, rule, seed, tmp_path)


@pytest.mark.parametrize("seed", seeds(0, 6))
@pytest.mark.parametrize("front", FRONTS[1:])
def test_traced(front, seed, tmp_path):
    play(front, "AdamW", 100 + seed, tmp_path, backend="torch")


@pytest.mark.parametrize("seed", seeds(1, 6))
@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(
            x, marks=[pytest.mark.full] * (x not in ("scheduled", "window", "schedule_free"))
        )
        for x in OTHERS
    ],
)
@pytest.mark.parametrize("front", FRONTS[1:])
def test_copying_and_resuming_leave_no_trace(front, rule, seed, tmp_path):
    how = {"backend": "torch"} if seed == 5 else {}
    play(front, rule, seed, tmp_path, 20, Undisturbed, **how)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1, 3))
@pytest.mark.parametrize("front", FRONTS)
def test_on_the_default_back_end(front, seed, tmp_path):
    play(front, "AdamW", 200 + seed, tmp_path, 12, backend="auto")

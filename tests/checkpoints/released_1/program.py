"""A user's program, which the release ran to save and which the tests run to resume.

It uses only funcopt's public names. The pickles name its functions and classes by this module's
path, so none of them may move or change.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import funcopt as fo
from tests.support import ranks

BEFORE, AFTER = range(3), range(3, 7)  # a model's steps, on either side of saving


def plain(tree, path=""):
    """A tree's leaves by path, as whole copies. Reading the result takes no class of funcopt's."""
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        tree = tree._asdict()
    if isinstance(tree, dict | list | tuple):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {k: x for key, child in items for k, x in plain(child, f"{path}/{key}").items()}
    if isinstance(tree, DTensor):
        tree = tree.full_tensor()
    return {path: tree.detach().clone() if isinstance(tree, torch.Tensor) else tree}


# The functions that the releases' registries gave their stages. Today's registry is free to change.


def real_loss(params):
    return sum(((1 + (p - 0.5) ** 2) ** 0.5 + 0.25 * p**2).sum() for p in params.values())


def slow_decay(step, rate):
    return rate * (step > 0)


def is_even(step):
    return step % 2 == 0


def is_small(step, *, size):
    return size < 2


def longer_windows(step):
    return 1 + 2 * (step > 1)


def toward_zero(update, param):
    return update + 0.1 * param


def doubled(updates, params):
    return {name: None if u is None else 2 * u for name, u in updates.items()}


def squares(updates):
    return sum((abs(u) ** 2).sum() for u in updates.values() if u is not None)


def zeros(params):
    return fo.tree.zeros_like(params)


def add_last(updates, last, params=None):
    return fo.tree.add_scale(updates, 0.5, last), fo.tree.add_scale(updates, 0.5, last)


def warming(count):
    return (1 + count) / (10 + count)


def slope(params, number):
    return {
        name: (1 + number) * ((p - 0.5) / (1 + (p - 0.5) ** 2) ** 0.5 + 0.5 * p)
        for name, p in params.items()
    }


def state_copy(param):
    return param.clone()


def _start_slow(copy, tx, params):
    return tx.init(params), {name: copy(p) for name, p in params.items()}


def _step_both(pair, add, tx, grads, state, params):
    updates, inner = tx.update(grads, state[0], pair(params, state[1]))
    return updates.fast, (inner, add(state[1], updates.slow))


def function(name):
    """How the pickles refer to the functions above."""
    return globals()[name]


# The user's own stages.


class AverageState(NamedTuple):
    count: Any
    average: Any


@dataclass(frozen=True)
class Average(fo.Rule):
    decay: float
    State = AverageState

    def update_leaf(self, grad, param, shared, average):
        average = self.decay * average + (1 - self.decay) * grad
        return average / shared, average


def start_total(params):
    return {"total": fo.tree.zeros_like(params), "calls": 0}


def add_to_total(updates, state, params, *, gain=0.5):
    total = fo.tree.add_scale(state["total"], gain, updates)
    return total, {"total": total, "calls": state["calls"] + 1}


class Duck:
    """No subclass of funcopt's."""

    def init(self, params):
        return start_total(params)

    def update(self, updates, state, params):
        return add_to_total(updates, state, params, gain=0.25)


def from_optax():
    import optax

    return fo.interop.from_optax(optax.adamw(optax.linear_schedule(0.05, 0.01, 6)))


def go_on(step, params, state, calls):
    functions = {"value_fn": real_loss, "obj_fn": real_loss, "grad_fn": slope}
    for grads, extra in calls:
        extra = {k: functions.get(k, x) for k, x in extra.items()}
        params, state = step(params, grads, state, **extra)
    return plain({"params": params, "state": state})


# What is done with each kind of object that is no stage.


def example_loss(params, example):
    return (example @ params["weight"].T + params["bias"]).square().mean()


def use(kind, thing):
    params = {"bias": torch.tensor([0.5, -1.0]), "weight": torch.arange(6.0).view(2, 3) / 4}
    match kind:
        case "schedule":
            result = [thing(count) for count in range(12)]
        case "mask":
            result = thing(params)
        case "factory":
            tx = thing(0.1, b1=0.5)
            result = fo.step(tx, params, params, tx.init(params))
        case "clipped_grad":
            result = thing(params, torch.arange(12.0).view(4, 3).sin())
        case "sampler":
            result = list(thing)
        case "collate":
            result = [thing([]), thing([torch.ones(2)])]
        case "data":
            result = thing
    return plain(result)


# Models, under `Optimizer`.


def mlp(frozen=False, seed=0):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    with torch.no_grad():
        for i, p in enumerate(model.parameters()):
            p.copy_((seed + i + 1.7 * torch.arange(p.numel())).sin().view(p.shape) / 2)
    model[0].requires_grad_(not frozen)
    return model


def backward(model, step, rank=0, size=1, summed=False):
    """The gradients of this rank's share of a batch. Returns the size of the share."""
    inputs = (step + 0.9 * torch.arange(12.0)).cos().view(4, 3)[rank::size]
    model.zero_grad()
    losses = (model(inputs) - 1).square().mean(1)
    (losses.sum() if summed else losses.mean()).backward()
    return len(inputs)


def adamw(rate=0.05):
    decayed = fo.adamw(rate, weight_decay=0.1, mask=~fo.match("*.bias"))
    return fo.chain(fo.clip_by_global_norm(0.5), decayed)


def cosine():
    return fo.warmup_cosine_decay_schedule(0.0, 0.05, 2, 10, 0.01)


def two_rates(first="*.bias"):
    return fo.partition({True: fo.sgd(0.02, 0.9), False: fo.adam(cosine())}, fo.match(first))


CHAINS = {
    "constant": adamw,
    "tensor_rate": lambda: adamw(torch.tensor(0.05)),
    "scheduler": adamw,
    "schedule": lambda: adamw(cosine()),
    "partition": two_rates,
    "inject_hyperparams": lambda: fo.inject_hyperparams(fo.adamw)(0.05, b1=0.8),
    "accumulate": lambda: fo.accumulate(adamw(), 2),
    "frozen": adamw,
    "rule": lambda: fo.chain(Average(0.5), fo.scale_by_learning_rate(0.1)),
}


class Training(NamedTuple):
    model: Any
    optimizer: Any
    scheduler: Any

    @classmethod
    def of(cls, name, fused, seed=0):
        model = mlp(name == "frozen", seed)
        optimizer = fo.Optimizer(model, CHAINS[name](), fused=fused)
        if name == "scheduler":
            return cls(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))
        return cls(model, optimizer, None)

    def train(self, steps):
        for step in steps:
            backward(self.model, step)
            self.optimizer.step()
            if self.scheduler is not None:
                self.scheduler.step()
        return self.record()

    def record(self):
        groups = [(g["lr"], g["param_names"]) for g in self.optimizer.param_groups]
        state = self.optimizer.chain_state
        return plain({"params": self.model.state_dict(), "state": state, "groups": groups})


# Distributed checkpoints. Two ranks run under FSDP2, but for "own_sums", where they are replicas.

JOBS = (
    "functional",
    "functional_window",
    "functional_own_sums",
    "optimizer",
    "optimizer_flat",
    "optimizer_frozen",
    "optimizer_flat_frozen",
    "optimizer_interleaved",
    "optimizer_flat_interleaved",
    "optimizer_window",
)


class Job:
    def __init__(self, name, seed=0):
        group = dist.group.WORLD
        self.share = (0, 1) if group is None else (group.rank(), group.size())
        self.model = mlp("frozen" in name, seed)
        if group is not None and "own_sums" not in name:
            fully_shard(self.model, mesh=ranks.mesh())
        rates = two_rates("*.bias" if "interleaved" in name else "0.*")
        self.tx = adamw() if "frozen" in name else fo.chain(fo.clip_by_global_norm(0.5), rates)
        self.counts = name.endswith(("window", "own_sums"))
        if self.counts:
            synced = None if group is None or "own_sums" in name else "mean"
            self.tx = fo.accumulate(
                self.tx, 2, loss="sum", target="mean", group=group, synced=synced
            )
        self.options = StateDictOptions(flatten_optimizer_state_dict="flat" in name)
        self.params, self.optimizer = dict(self.model.named_parameters()), None
        if name.startswith("optimizer"):
            self.optimizer = fo.Optimizer(self.model, self.tx, fused=False)
        else:
            self.state = self.tx.init(self.params)

    def train(self, steps):
        for step in steps:
            count = backward(self.model, step, *self.share, summed=self.counts)
            extra = {"count": count} if self.counts else {}
            if self.optimizer is not None:
                self.optimizer.step(**extra)
                self.state = self.optimizer.chain_state
                continue
            grads = {name: p.grad for name, p in self.params.items()}
            with torch.no_grad():
                moved, self.state = fo.step(self.tx, self.params, grads, self.state, **extra)
                for name, p in self.params.items():
                    p.copy_(moved[name])
        return plain({"params": self.params, "state": self.state})

    def contents(self):
        if self.optimizer is None:
            return {"model": self.model.state_dict(), "optimizer": fo.state_dict(self.state)}
        weights, state = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": weights, "optimizer": state}


def save_job(name, path):
    job = Job(name)
    job.train(BEFORE)
    dcp.save(job.contents(), checkpoint_id=path)
    return job.train(AFTER)


def resume_job(name, path, by_template):
    job = Job(name, seed=1)
    if not by_template:
        dcp.load({"model": job.model.state_dict()}, checkpoint_id=path)
        job.state = fo.load_distributed_checkpoint(job.state, path, "optimizer")
        return job.train(AFTER)
    dcp.load(contents := job.contents(), checkpoint_id=path)
    if job.optimizer is None:
        job.state = fo.load_state_dict(job.state, contents["optimizer"])
    else:
        set_state_dict(
            job.model,
            job.optimizer,
            model_state_dict=contents["model"],
            optim_state_dict=contents["optimizer"],
            options=job.options,
        )
    return job.train(AFTER)


def on(world, function, *args):
    """Each rank's result. A world of one is this process, which has no process group."""
    return [function(*args)] if world == 1 else ranks.run(world, function, *args)

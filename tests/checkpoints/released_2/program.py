"""A user's runs under the three kinds of optimizer, and with no optimizer at all.

It uses only funcopt's public names. The pickles name its functions by this module's path, so none
of them may move or change.
"""

import itertools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import funcopt as fo
from tests.checkpoints.released_1.program import AFTER, BEFORE, Average, cosine, plain
from tests.support import ranks


def wave(like, seed):
    """Values whose period is short, so that a large leaf compresses, and divides no row."""
    place = torch.arange(like.numel(), dtype=torch.float64) % 37 + 1
    return (0.7 * place**2 + 1.3 * seed * place + seed).sin().view(like.shape).to(like.dtype)


def groups(model):
    named = list(model.named_parameters())
    biases, weights = ([(k, p) for k, p in named if p.ndim == ndim] for ndim in (1, 2))
    return [{"params": biases, "lr": 0.02}, {"params": weights}]


class Functional:
    """A chain and its state, with as much of an optimizer's interface as a run needs."""

    def __init__(self, model, tx):
        self.params, self.tx = dict(model.named_parameters()), tx
        self.chain_state = tx.init(self.params)

    @torch.no_grad()
    def step(self):
        grads = {name: p.grad for name, p in self.params.items()}
        moved, self.chain_state = fo.step(self.tx, self.params, grads, self.chain_state)
        for name, p in self.params.items():
            p.copy_(moved[name])

    def state_dict(self):
        return fo.state_dict(self.chain_state)

    def load_state_dict(self, saved):
        self.chain_state = fo.load_state_dict(self.chain_state, saved)

    def load_distributed_checkpoint(self, path, key):
        self.chain_state = fo.load_distributed_checkpoint(self.chain_state, path, key)


# Factories of stages.


def lookahead(lr):
    return fo.lookahead(fo.adam(lr), 2, 0.5)


def averaged(lr):
    return fo.chain(fo.adamw(lr), fo.average_weights(0.9))


def own_rule(lr, decay=0.5):
    return fo.chain(Average(decay), fo.scale_by_learning_rate(lr))


def window(lr):
    return fo.apply_if_finite(fo.accumulate(fo.adamw(lr), 2), 3)


def flattened(lr):
    return fo.flatten(fo.lamb(lr))


def galore(lr):
    return fo.contrib.galore(lr, 2, 2)


def soap(lr):
    return fo.contrib.soap(lr, precondition_every=4)


def shampoo(lr):
    return fo.contrib.shampoo(lr, precondition_every=4, matrix_eps=1e-2)


def few_bits(lr, bits=32, rounding=None):
    """`rounding` is a key, or the dtype of a carry."""
    tx = fo.adamw(lr) if bits == 32 else fo.compact(fo.adamw(lr), bits, min_size=64)
    if isinstance(rounding, torch.dtype):
        return fo.chain(tx, fo.compensate_rounding(carry_dtype=rounding))
    return tx if rounding is None else fo.chain(tx, fo.round_stochastically(rounding))


def private(lr, key=None, every=None):
    group = dist.group.WORLD
    tx = fo.chain(fo.privacy.add_noise(0.5, 1.1, 8, key, group), fo.adam(lr))
    return tx if every is None else fo.accumulate(tx, every, loss="sum", group=group)


# A run's name tells `Run.of` its model's dtype, and whether a leaf must be large enough to pack.

CLASSES = {
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "SGD-plain": {},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"max_grad_norm": 0.5, "backend": "auto"},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "AdamW-frozen": {},
    "AdamW-bfloat16": {},
    "Adam-float16": {"eps": 1e-4},
    "AdamW-bfloat16-stochastic": {"rounding": "stochastic"},
    "AdamW-bfloat16-carry": {"rounding": "compensated"},
    "AdamW-8bits": {"state_bits": 8},
    "AdamW-4bits": {"state_bits": 4},
    "SGD-8bits": {"momentum": 0.9, "state_bits": 8},
    "RMSprop-8bits": {"state_bits": 8},
    "Adagrad-4bits": {"state_bits": 4},
    "AdamW-8bits-bfloat16-carry": {"state_bits": 8, "rounding": "compensated"},
    "Adam-4bits-bfloat16-stochastic": {"state_bits": 4, "rounding": "stochastic"},
}

STAGES = {
    "adamw": fo.adamw,
    "adamw-frozen": fo.adamw,
    "adamw-fused": fo.adamw,
    "lion": fo.lion,
    "rule": own_rule,
    "window": window,
    "galore": galore,
    "soap": soap,
    "shampoo": shampoo,
    "schedule_free": fo.contrib.schedule_free_adamw,
    "schedule_free-eval": fo.contrib.schedule_free_adamw,
    "lookahead": lookahead,
    "lookahead-eval": lookahead,
    "averaged": averaged,
    "averaged-eval": averaged,
}

OPTIONS = {
    "8bits": (few_bits, {"bits": 8}),
    "4bits": (few_bits, {"bits": 4}),
    "bfloat16-stochastic": (few_bits, {"rounding": 3}),
    "bfloat16-carry": (few_bits, {"rounding": torch.float32}),
    "bfloat16-carry16": (few_bits, {"rounding": torch.bfloat16}),
    "bfloat16-carry8": (few_bits, {"rounding": torch.int8}),
    "8bits-bfloat16-carry8": (few_bits, {"bits": 8, "rounding": torch.int8}),
    "4bits-bfloat16-stochastic": (few_bits, {"bits": 4, "rounding": 3}),
    "private-keyless": (private, {}),
    "private-keyed": (private, {"key": 7}),
    "private-keyless-window": (private, {"every": 2}),
    "private-keyed-window": (private, {"key": 7, "every": 2}),
}

RUNS = (
    *(f"optim-{name}" for name in CLASSES),
    "muon-plain",
    "muon-clipped",
    *(f"{kind}-{name}" for kind in ("factory", "chain") for name in (*STAGES, *OPTIONS)),
    "factory-schedule",
    "chain-flatten",
    *(f"functional-{name}" for name in (*OPTIONS, "galore", "soap", "shampoo", "flatten")),
)


def optimizer_for(run, model):
    kind, _, name = run.partition("-")
    if kind == "optim":
        make, options = getattr(fo.optim, name.partition("-")[0]), CLASSES[name]
        return make(groups(model), lr=0.05, **{"backend": "torch"} | options)
    if kind == "muon":
        norm = 0.5 if name == "clipped" else None
        return fo.optim.MuonAdamW(
            model, 0.05, ns_dtype=torch.float32, max_grad_norm=norm, backend="torch"
        )
    if name == "schedule":
        return fo.Optimizer(groups(model)[1:], fo.adamw, lr=cosine(), fused=False)
    make, options = OPTIONS.get(name) or (flattened if name == "flatten" else STAGES[name], {})
    if kind == "functional":
        return Functional(model, make(0.05, **options))
    if kind == "chain":
        return fo.Optimizer(model, make(0.05, **options), fused="fused" in name)
    if "private" in name:  # one noise for all the parameters
        return fo.Optimizer(model, make, lr=0.05, fused=False, **options)
    clip = fo.clip_by_global_norm(2.0) if "adamw" in name else None
    return fo.Optimizer(groups(model), make, lr=0.05, before=clip, fused="fused" in name, **options)


class Run(NamedTuple):
    model: Any
    optimizer: Any

    @classmethod
    def of(cls, name, seed=0):
        widths = (4, 5, 4, 3)
        if "bits" in name:
            widths = (128, 32, 2) if name.startswith("optim") else (16, 8, 2)
        model = nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))
        with torch.no_grad():
            for i, p in enumerate(model.parameters()):
                p.copy_(wave(p, 100 * seed + 50 + i) / 2)
        model[0].requires_grad_("frozen" not in name)
        if "float16" in name:
            model.to(torch.bfloat16 if "bfloat16" in name else torch.float16)
        if dist.is_initialized() and "private" not in name:  # those ranks are replicas
            fully_shard(model, mesh=ranks.mesh())
        return cls(model, optimizer_for(name, model))

    def train(self, steps):
        """The gradients are given, so that no product in half precision has a say in them."""
        for step in steps:
            for i, p in enumerate(self.model.parameters()):
                grad = wave(p, 1 + i + 6 * step)
                if isinstance(p, DTensor):
                    grad = distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
                p.grad = grad if p.requires_grad else None
            self.optimizer.step()
        self.model.zero_grad()

    def record(self):
        optimizer, names = self.optimizer, {p: k for k, p in self.model.named_parameters()}
        if hasattr(optimizer, "chain_state"):
            state = optimizer.chain_state
        else:
            state = {names[p]: dict(slots) for p, slots in optimizer.state.items()}
        rates = [group["lr"] for group in getattr(optimizer, "param_groups", ())]
        numbers = [float(rate) for rate in rates if not callable(rate)]
        return plain({"params": self.model.state_dict(), "state": fo.expand(state), "lr": numbers})

    def start(self, name):
        """Run up to where it is saved."""
        self.train(BEFORE)
        if name.endswith("eval"):
            self.optimizer.eval()

    def finish(self, noise_key=None):
        """The record as it stands, that of the end, and the weights to evaluate at the end."""
        saved, has_modes = self.record(), hasattr(self.optimizer, "eval")
        if noise_key is not None:
            fo.tree.get(self.optimizer.chain_state, "noise_key").copy_(noise_key)
        if has_modes:
            self.optimizer.train()
        self.train(AFTER)
        end = self.record()
        if has_modes:
            self.optimizer.eval()
        return {"saved": saved, "end": end | plain({"eval": self.model.state_dict()})}

    def contents(self, flat):
        if isinstance(self.optimizer, Functional):
            return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        weights, state = get_state_dict(*self, options=layout(flat))
        return {"model": weights, "optimizer": state}


# Distributed checkpoints.

JOBS = (
    *(f"optim-{name}" for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adam-float16")),
    "optim-AdamW-8bits-bfloat16-carry",
    "optim-Adam-4bits-bfloat16-stochastic",
    "muon-clipped",
    *(
        f"{kind}-{name}"
        for kind in ("factory", "chain")
        for name in ("adamw", "8bits", "schedule_free-eval", "lookahead-eval", "averaged-eval")
    ),
    "factory-soap",
    "chain-shampoo",
    "chain-galore",
    "chain-4bits-bfloat16-stochastic",
    "chain-private-keyless-window",
    "chain-private-keyed-window",
    "functional-flatten",
    "functional-8bits-bfloat16-carry8",
    "functional-private-keyless-window",
    "functional-private-keyed-window",
)


def layout(flat):
    return StateDictOptions(flatten_optimizer_state_dict=flat)


def save_job(name, flat, path):
    run = Run.of(name)
    run.start(name)
    dcp.save(run.contents(flat), checkpoint_id=path)
    return run.finish()


def resume_job(name, flat, path, reader, noise_key=None):
    run = Run.of(name, seed=1)
    if reader == "load_distributed_checkpoint":
        dcp.load({"model": run.model.state_dict()}, checkpoint_id=path)
        run.optimizer.load_distributed_checkpoint(path, "optimizer")
        return run.finish(noise_key)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=reader == "partial dcp.load")
    dcp.load(contents := run.contents(flat), checkpoint_id=path, planner=planner)
    if isinstance(run.optimizer, Functional):
        run.optimizer.load_state_dict(contents["optimizer"])
    else:
        set_state_dict(
            *run,
            model_state_dict=contents["model"],
            optim_state_dict=contents["optimizer"],
            options=layout(flat),
        )
    return run.finish(noise_key)

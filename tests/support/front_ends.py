"""One optimizer under each of the three front ends, on parameters whose gradients are given."""

import zlib
from typing import Any, NamedTuple

import torch

import funcopt as fo

FRONTS = ("class", "factory", "chain")


class Twins(NamedTuple):
    """A class of torch's and a factory that take the same steps."""

    name: str
    options: dict[str, Any]  # torch's
    factory: Any
    arguments: dict[str, Any]  # the factory's
    slots: dict[str, str]  # the stage's field for each of torch's entries
    live: tuple[str, ...] = ()  # beside "lr"


def averaged_adamw(learning_rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.01):
    adamw = fo.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay)
    return fo.chain(adamw, fo.average_weights(0.5))


MOMENTS = {"exp_avg": "mu", "exp_avg_sq": "nu"}
DECAY, MOMENTUM, MAXIMUM = {"weight_decay": 0.1}, {"momentum": 0.9}, {"amsgrad": True}
TWINS = {
    "AdamW": Twins("AdamW", DECAY, fo.adamw, DECAY, MOMENTS, ("betas", "eps", "weight_decay")),
    "SGD": Twins("SGD", MOMENTUM, fo.sgd, MOMENTUM, {"momentum_buffer": "trace"}, ("momentum",)),
    "averaged": Twins("AdamW", {}, averaged_adamw, {}, MOMENTS, ("betas", "weight_decay")),
    "AMSGrad": Twins("Adam", MAXIMUM, fo.adam, MAXIMUM, MOMENTS, ("betas", "eps")),
    "RMSprop": Twins(
        "RMSprop",
        {},
        fo.rmsprop,
        {"decay": 0.99, "eps_in_sqrt": False},
        {"square_avg": "nu"},
        ("eps",),
    ),
    "Adagrad": Twins(
        "Adagrad",
        {"eps": 0.0},
        fo.adagrad,
        {"initial_accumulator_value": 0.0, "eps": 0.0},
        {"sum": "sum_of_squares"},
    ),
}


def from_stage(front, params, factory, lr, arguments=(), **settings):
    """`factory(lr, **arguments)` as a factory or as a finished chain. By default it is eager."""
    settings = settings if "backend" in settings else settings | {"fused": False}
    if front == "factory":
        return fo.Optimizer(params, factory, lr=lr, **dict(arguments), **settings)
    return fo.Optimizer(params, factory(lr, **dict(arguments)), **settings)


def build(front, params, rule="AdamW", lr=0.05, **settings):
    """Ours, or with the front "torch" its twin. By default it compiles nothing."""
    twins = TWINS[rule]
    if isinstance(params, torch.nn.Module) and front in ("torch", "class"):
        params = list(params.named_parameters())
    if front == "torch":
        return getattr(torch.optim, twins.name)(params, lr, **twins.options)
    if front == "class":
        settings = {"backend": "torch"} | settings
        return getattr(fo.optim, twins.name)(params, lr, **twins.options, **settings)
    return from_stage(front, params, twins.factory, lr, twins.arguments, **settings)


def draw(shape, *seed):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def weights(shapes, dtype=torch.float64, seed=0):
    pairs = [(name, draw(shape, name, seed).to(dtype)) for name, shape in shapes.items()]
    return torch.nn.ParameterDict([(name, torch.nn.Parameter(x)) for name, x in pairs])


def give(model, step, without=()):
    for name, p in model.items():
        has = p.requires_grad and name not in without
        p.grad = draw(p.shape, name, "grad", step).to(p.dtype) if has else None


def run(model, optimizer, steps, without=()):
    for step in steps:
        give(model, step, without)
        optimizer.step()
    model.zero_grad()


def key_of(entries, *names):
    """The key in `optimizer.state[p]` of one of torch's entries or of a stage's field, or None."""
    found = [k for k in entries if k.removesuffix("/*").rpartition("/")[2] in names]
    return found[0] if found else None

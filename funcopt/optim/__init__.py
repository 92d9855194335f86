"""torch.optim's classes with fused steps. Change `torch.optim` to `funcopt.optim`."""

import typing as _typing

import torch as _torch

from funcopt._core import recipes as _recipes
from funcopt.optim._classes import (
    SGD as SGD,
    Adagrad as Adagrad,
    Adam as Adam,
    AdamW as AdamW,
    RMSprop as RMSprop,
)
from funcopt.optim._muon import Muon as Muon, MuonAdamW as MuonAdamW


def __getattr__(name: str) -> _typing.Any:
    """So that `import funcopt.optim as optim` serves a program written for `torch.optim`."""
    is_torchs = name in _torch.optim.__all__
    if is_torchs and (name == "Optimizer" or name[0].islower()):
        return getattr(_torch.optim, name)
    remedy = (
        f" Keep torch.optim.{name}, or make one of any stage with funcopt.Optimizer(params, "
        "funcopt.lion, lr=...)."
    )
    raise AttributeError(f"module 'funcopt.optim' has no attribute {name!r}.{remedy * is_torchs}")


_recipes.publish(globals())

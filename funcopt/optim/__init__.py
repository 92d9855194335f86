"""torch.optim, with fused steps. Change `torch.optim` to `funcopt.optim`.

The names that are not listed here are torch's own objects, and so are the submodules.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

import torch as _torch

if _typing.TYPE_CHECKING:
    from funcopt.optim._classes import (
        SGD as SGD,
        Adadelta as Adadelta,
        Adagrad as Adagrad,
        Adam as Adam,
        Adamax as Adamax,
        AdamW as AdamW,
        NAdam as NAdam,
        RAdam as RAdam,
        RMSprop as RMSprop,
    )
    from funcopt.optim._muon import Muon as Muon, MuonAdamW as MuonAdamW

# A class is made when it is first used, since LightningCLI looks all subclasses up by their names.
_HOMES = dict.fromkeys(["Muon", "MuonAdamW"], "_muon") | dict.fromkeys(
    ["SGD", "Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop"],
    "_classes",
)
_sys.modules |= {
    f"funcopt.optim.{name[12:]}": module
    for name, module in list(_sys.modules.items())
    if name.startswith("torch.optim.") and "._" not in name
}

if not _typing.TYPE_CHECKING:
    __all__ = sorted({*_HOMES, *_torch.optim.__all__})

    def __dir__() -> list[str]:
        return __all__


def __getattr__(name: str) -> _typing.Any:
    if name in _HOMES:
        found = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        found.__module__, globals()[name] = __name__, found  # so that pickles outlive a file's move
        return found
    if name.startswith("_") or not hasattr(_torch.optim, name):
        raise AttributeError(f"module 'funcopt.optim' has no attribute {name!r}")
    return getattr(_torch.optim, name)

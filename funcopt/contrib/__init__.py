"""The optimizers and wrappers that optax keeps in `optax.contrib`."""

from funcopt._core import recipes as _recipes
from funcopt._stages.ademamix import ScaleByAdemamixState, ademamix, scale_by_ademamix
from funcopt._stages.adopt import adopt, scale_by_adopt
from funcopt._stages.muon import MuonDimensionNumbers, MuonState, muon, scale_by_muon
from funcopt._stages.plateau import ReduceLROnPlateauState, reduce_on_plateau
from funcopt._stages.prodigy import ProdigyState, prodigy
from funcopt._stages.wrappers.complex_parts import (
    SplitRealAndImaginaryState,
    split_real_and_imaginary,
)
from funcopt._stages.wrappers.schedule_free import (
    ScheduleFreeState,
    schedule_free,
    schedule_free_adamw,
    schedule_free_eval_params,
    schedule_free_sgd,
)

__all__ = [
    "MuonDimensionNumbers",
    "MuonState",
    "ProdigyState",
    "ReduceLROnPlateauState",
    "ScaleByAdemamixState",
    "ScheduleFreeState",
    "SplitRealAndImaginaryState",
    "ademamix",
    "adopt",
    "muon",
    "prodigy",
    "reduce_on_plateau",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_muon",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "split_real_and_imaginary",
]


_recipes.publish(globals())

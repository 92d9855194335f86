"""The optimizers and wrappers that optax keeps in `optax.contrib`."""

from funcopt._optimizers.adam_family import ademamix, adopt
from funcopt._optimizers.muon import MuonDimensionNumbers, MuonState, muon, scale_by_muon
from funcopt._optimizers.prodigy import ProdigyState, prodigy
from funcopt._optimizers.schedule_free import schedule_free_adamw, schedule_free_sgd
from funcopt._transforms.ademamix import ScaleByAdemamixState, scale_by_ademamix
from funcopt._transforms.adopt import scale_by_adopt
from funcopt._transforms.plateau import ReduceLROnPlateauState, reduce_on_plateau
from funcopt._wrappers.complex_parts import SplitRealAndImaginaryState, split_real_and_imaginary
from funcopt._wrappers.schedule_free import (
    ScheduleFreeState,
    schedule_free,
    schedule_free_eval_params,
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

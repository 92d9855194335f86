"""The optimizers and wrappers of `optax.contrib`, and the optimizers on matrices."""

from funcopt._core import recipes as _recipes
from funcopt._stages.ademamix import ScaleByAdemamixState, ademamix, scale_by_ademamix
from funcopt._stages.adopt import adopt, scale_by_adopt
from funcopt._stages.layouts import MatrixAxes, MuonDimensionNumbers
from funcopt._stages.muon import MuonState, muon, scale_by_muon
from funcopt._stages.normuon import NorMuonState, normuon
from funcopt._stages.plateau import ReduceLROnPlateauState, reduce_on_plateau
from funcopt._stages.prodigy import ProdigyState, prodigy
from funcopt._stages.roles import matrix_layout
from funcopt._stages.shampoo import ShampooState, shampoo
from funcopt._stages.soap import SoapState, soap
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
    "MatrixAxes",
    "NorMuonState",
    "ShampooState",
    "SoapState",
    "matrix_layout",
    "normuon",
    "shampoo",
    "soap",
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

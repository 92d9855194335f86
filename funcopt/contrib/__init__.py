"""The optimizers and wrappers of `optax.contrib`, and the optimizers on matrices."""

from funcopt._core import recipes as _recipes
from funcopt._stages.acprop import acprop, scale_by_acprop
from funcopt._stages.ademamix import (
    ScaleByAdemamixState,
    ScaleBySimplifiedAdEMAMixState,
    ademamix,
    scale_by_ademamix,
    scale_by_simplified_ademamix,
    simplified_ademamix,
)
from funcopt._stages.adopt import adopt, scale_by_adopt
from funcopt._stages.anchored import (
    COCOBState,
    MadgradState,
    cocob,
    madgrad,
    scale_by_cocob,
    scale_by_madgrad,
)
from funcopt._stages.dadapt import DAdaptAdamWState, dadapt_adamw
from funcopt._stages.distance import DoGState, DoWGState, dog, dowg
from funcopt._stages.layouts import MatrixAxes, MuonDimensionNumbers
from funcopt._stages.momo import MomoAdamState, MomoState, momo, momo_adam
from funcopt._stages.muon import MuonState, muon, scale_by_muon
from funcopt._stages.normuon import NorMuonState, normuon
from funcopt._stages.plateau import ReduceLROnPlateauState, reduce_on_plateau
from funcopt._stages.polyak import NormalizeState, normalize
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
    "COCOBState",
    "DAdaptAdamWState",
    "DoGState",
    "DoWGState",
    "MadgradState",
    "MomoAdamState",
    "MomoState",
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
    "NormalizeState",
    "ProdigyState",
    "ReduceLROnPlateauState",
    "ScaleByAdemamixState",
    "ScaleBySimplifiedAdEMAMixState",
    "ScheduleFreeState",
    "SplitRealAndImaginaryState",
    "acprop",
    "ademamix",
    "adopt",
    "cocob",
    "dadapt_adamw",
    "dog",
    "dowg",
    "madgrad",
    "momo",
    "momo_adam",
    "muon",
    "normalize",
    "prodigy",
    "reduce_on_plateau",
    "scale_by_acprop",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_cocob",
    "scale_by_madgrad",
    "scale_by_muon",
    "scale_by_simplified_ademamix",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "simplified_ademamix",
    "split_real_and_imaginary",
]


_recipes.publish(globals())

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
from funcopt._stages.layouts import MatrixAxes, MatrixLayout, MuonDimensionNumbers
from funcopt._stages.momo import MomoAdamState, MomoState, momo, momo_adam
from funcopt._stages.muon import MuonState, muon, scale_by_muon
from funcopt._stages.normuon import NorMuonState, normuon
from funcopt._stages.plateau import ReduceLROnPlateauState, reduce_on_plateau
from funcopt._stages.polyak import NormalizeState, normalize
from funcopt._stages.prodigy import ProdigyState, prodigy
from funcopt._stages.roles import matrix_layout
from funcopt._stages.shampoo import ShampooState, shampoo
from funcopt._stages.soap import SoapState, soap
from funcopt._stages.wrappers.cautious import cautious
from funcopt._stages.wrappers.complex_parts import (
    SplitRealAndImaginaryState,
    split_real_and_imaginary,
)
from funcopt._stages.wrappers.galore import (
    GaLoreDimensionNumbers,
    GaLoreState,
    galore,
    scale_by_galore,
)
from funcopt._stages.wrappers.mechanic import MechanicState, mechanize
from funcopt._stages.wrappers.sam import SAMState, sam
from funcopt._stages.wrappers.schedule_free import (
    ScheduleFreeState,
    schedule_free,
    schedule_free_adamw,
    schedule_free_eval_params,
    schedule_free_sgd,
)
from funcopt._stages.wrappers.sophia import (
    HutchinsonState,
    SophiaState,
    hutchinson_estimator_diag_hessian,
    scale_by_sophia,
    sophia,
)

__all__ = [
    "COCOBState",
    "DAdaptAdamWState",
    "DoGState",
    "DoWGState",
    "GaLoreDimensionNumbers",
    "GaLoreState",
    "HutchinsonState",
    "MadgradState",
    "MatrixAxes",
    "MatrixLayout",
    "MechanicState",
    "MomoAdamState",
    "MomoState",
    "MuonDimensionNumbers",
    "MuonState",
    "NorMuonState",
    "NormalizeState",
    "ProdigyState",
    "ReduceLROnPlateauState",
    "SAMState",
    "ScaleByAdemamixState",
    "ScaleBySimplifiedAdEMAMixState",
    "ScheduleFreeState",
    "ShampooState",
    "SoapState",
    "SophiaState",
    "SplitRealAndImaginaryState",
    "acprop",
    "ademamix",
    "adopt",
    "cautious",
    "cocob",
    "dadapt_adamw",
    "dog",
    "dowg",
    "galore",
    "hutchinson_estimator_diag_hessian",
    "madgrad",
    "matrix_layout",
    "mechanize",
    "momo",
    "momo_adam",
    "muon",
    "normalize",
    "normuon",
    "prodigy",
    "reduce_on_plateau",
    "sam",
    "scale_by_acprop",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_cocob",
    "scale_by_galore",
    "scale_by_madgrad",
    "scale_by_muon",
    "scale_by_simplified_ademamix",
    "scale_by_sophia",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "shampoo",
    "simplified_ademamix",
    "soap",
    "sophia",
    "split_real_and_imaginary",
]


_recipes.publish(globals())

"""The optimizers and wrappers of `optax.contrib`, and the optimizers on matrices."""

from funcopt._core import recipes as _recipes
from funcopt._stages.acprop import acprop as acprop, scale_by_acprop as scale_by_acprop
from funcopt._stages.ademamix import (
    ScaleByAdemamixState as ScaleByAdemamixState,
    ScaleBySimplifiedAdEMAMixState as ScaleBySimplifiedAdEMAMixState,
    ademamix as ademamix,
    scale_by_ademamix as scale_by_ademamix,
    scale_by_simplified_ademamix as scale_by_simplified_ademamix,
    simplified_ademamix as simplified_ademamix,
)
from funcopt._stages.adopt import adopt as adopt, scale_by_adopt as scale_by_adopt
from funcopt._stages.anchored import (
    COCOBState as COCOBState,
    MadgradState as MadgradState,
    cocob as cocob,
    madgrad as madgrad,
    scale_by_cocob as scale_by_cocob,
    scale_by_madgrad as scale_by_madgrad,
)
from funcopt._stages.dadapt import (
    DAdaptAdamWState as DAdaptAdamWState,
    dadapt_adamw as dadapt_adamw,
)
from funcopt._stages.distance import (
    DoGState as DoGState,
    DoWGState as DoWGState,
    dog as dog,
    dowg as dowg,
)
from funcopt._stages.layouts import (
    MatrixAxes as MatrixAxes,
    MatrixLayout as MatrixLayout,
    MuonDimensionNumbers as MuonDimensionNumbers,
)
from funcopt._stages.momo import (
    MomoAdamState as MomoAdamState,
    MomoState as MomoState,
    momo as momo,
    momo_adam as momo_adam,
)
from funcopt._stages.muon import (
    MuonState as MuonState,
    muon as muon,
    scale_by_muon as scale_by_muon,
)
from funcopt._stages.normuon import NorMuonState as NorMuonState, normuon as normuon
from funcopt._stages.plateau import (
    ReduceLROnPlateauState as ReduceLROnPlateauState,
    reduce_on_plateau as reduce_on_plateau,
)
from funcopt._stages.polyak import NormalizeState as NormalizeState, normalize as normalize
from funcopt._stages.prodigy import ProdigyState as ProdigyState, prodigy as prodigy
from funcopt._stages.roles import matrix_layout as matrix_layout
from funcopt._stages.rowwise import (
    RowwiseAdagradState as RowwiseAdagradState,
    rowwise_adagrad as rowwise_adagrad,
)
from funcopt._stages.shampoo import ShampooState as ShampooState, shampoo as shampoo
from funcopt._stages.soap import SoapState as SoapState, soap as soap
from funcopt._stages.wrappers.cautious import cautious as cautious
from funcopt._stages.wrappers.complex_parts import (
    SplitRealAndImaginaryState as SplitRealAndImaginaryState,
    split_real_and_imaginary as split_real_and_imaginary,
)
from funcopt._stages.wrappers.galore import (
    GaLoreDimensionNumbers as GaLoreDimensionNumbers,
    GaLoreState as GaLoreState,
    galore as galore,
    scale_by_galore as scale_by_galore,
)
from funcopt._stages.wrappers.mechanic import MechanicState as MechanicState, mechanize as mechanize
from funcopt._stages.wrappers.sam import SAMState as SAMState, sam as sam
from funcopt._stages.wrappers.schedule_free import (
    ScheduleFreeState as ScheduleFreeState,
    schedule_free as schedule_free,
    schedule_free_adamw as schedule_free_adamw,
    schedule_free_eval_params as schedule_free_eval_params,
    schedule_free_sgd as schedule_free_sgd,
)
from funcopt._stages.wrappers.sophia import (
    HutchinsonState as HutchinsonState,
    SophiaState as SophiaState,
    hutchinson_estimator_diag_hessian as hutchinson_estimator_diag_hessian,
    scale_by_sophia as scale_by_sophia,
    sophia as sophia,
)

_recipes.publish(globals())

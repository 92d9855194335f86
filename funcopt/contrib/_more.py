from funcopt._stages.wrappers.cautious import cautious
from funcopt._stages.wrappers.galore import (
    GaLoreDimensionNumbers,
    GaLoreState,
    galore,
    scale_by_galore,
)
from funcopt._stages.wrappers.mechanic import MechanicState, mechanize
from funcopt._stages.wrappers.sam import SAMState, sam
from funcopt._stages.wrappers.sophia import (
    HutchinsonState,
    SophiaState,
    hutchinson_estimator_diag_hessian,
    scale_by_sophia,
    sophia,
)

__all__ = [
    "GaLoreDimensionNumbers",
    "GaLoreState",
    "HutchinsonState",
    "MechanicState",
    "SAMState",
    "SophiaState",
    "cautious",
    "galore",
    "hutchinson_estimator_diag_hessian",
    "mechanize",
    "sam",
    "scale_by_galore",
    "scale_by_sophia",
    "sophia",
]

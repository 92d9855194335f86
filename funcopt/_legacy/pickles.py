"""The private paths that pickles of format version 1 hold. Newer ones hold public paths."""

import math
import sys
from types import ModuleType
from typing import Any

import torch

from funcopt._stages.clipping import clip_by_global_norm

# Each module of that release, and the classes of state in it.
_MODULES = {
    "_combine": "MaskedState PartitionState",
    "_core": "EmptyState",
    "_engine.fused": "",
    "_linesearch.backtracking": "BacktrackingLinesearchInfo ScaleByBacktrackingLinesearchState",
    "_linesearch.line": "",
    "_linesearch.zoom": "ZoomLinesearchInfo ScaleByZoomLinesearchState",
    "_masks": "",
    "_norms": "",
    "_numerics": "",
    "_optimizers.adam_family": "",
    "_optimizers.everyday": "",
    "_optimizers.extrapolation": "",
    "_optimizers.factored": "",
    "_optimizers.layerwise": "",
    "_optimizers.muon": "MuonDimensionNumbers MuonState",
    "_optimizers.noisy": "",
    "_optimizers.prodigy": "ProdigyState",
    "_optimizers.rms": "",
    "_optimizers.schedule_free": "",
    "_optimizers.searching": "",
    "_optimizers.signs": "",
    "_rule": "",
    "_step": "",
    "_targets": "",
    "_torch_optim.groups": "",
    "_torch_optim.optimizer": "",
    "_transforms.adam": "ScaleByAdamState ScaleByAmsgradState",
    "_transforms.adam_variants": "ScaleByBeliefState",
    "_transforms.ademamix": "ScaleByAdemamixState",
    "_transforms.adopt": "",
    "_transforms.averaging": "EmaState",
    "_transforms.blocks": "ScaleByNovogradState ScaleByDistanceOverGradientsState",
    "_transforms.clipping": "ClipByGlobalNormState",
    "_transforms.constraints": "ZeroNansState",
    "_transforms.decay": "WeightDecaySchedule",
    "_transforms.extrapolation": "ScaleByAdanState ScaleByOptimisticGradientState",
    "_transforms.factored": "FactoredState ScaleBySM3State",
    "_transforms.lbfgs": "ScaleByLBFGSState",
    "_transforms.momentum": "TraceState",
    "_transforms.noise": "AddNoiseState",
    "_transforms.plateau": "ReduceLROnPlateauState",
    "_transforms.rms": (
        "ScaleByRssState ScaleByRmsState ScaleByRmsWithCountState "
        "ScaleByRStdDevState ScaleByRStdDevWithCountState ScaleByAdaDeltaState"
    ),
    "_transforms.rounding": "CompensateRoundingState",
    "_transforms.scaling": "ScaleByScheduleState",
    "_transforms.signs": "ScaleByLionState ScaleByRpropState",
    "_transforms.units": "",
    "_transforms.whole_tree": "",
    "_trees": "MaskedNode",
    "_wrappers.accumulate": "AccumulateState",
    "_wrappers.complex_parts": "SplitRealAndImaginaryArrays SplitRealAndImaginaryState",
    "_wrappers.conditional": "ConditionallyTransformState ConditionallyMaskState",
    "_wrappers.flatten": "",
    "_wrappers.functions": "",
    "_wrappers.guard": "ApplyIfFiniteState",
    "_wrappers.inject": "InjectStatefulHyperparamsState",
    "_wrappers.lookahead": "LookaheadParams LookaheadState",
    "_wrappers.loss_scale": "DynamicLossScaleState",
    "_wrappers.monitoring": "SnapshotState MonitorState",
    "_wrappers.multi_steps": "MultiStepsState ApplyEvery",
    "_wrappers.schedule_free": "ScheduleFreeState",
    "optim._modes": "SlowWeightsState",
}
_HOMES = (
    *("", ".contrib", ".tree._masks", ".optim._groups", "._stages.adopt"),
    *("._stages.wrappers.inject", "._stages.wrappers.complex_parts", ".optim._slow_weights"),
)


def _find(name: str) -> Any:
    for home in () if name.startswith("_") else _HOMES:
        if name in (found := vars(sys.modules[f"funcopt{home}"])):
            return found[name]
    raise AttributeError(name)


def install() -> None:
    """Let `pickle` find these paths, and `torch.load(weights_only=True)` the states among them."""
    for name in {*_MODULES, *[name.partition(".")[0] for name in _MODULES]}:
        module = sys.modules.setdefault(f"funcopt.{name}", ModuleType(f"funcopt.{name}"))
        if name in _MODULES:
            vars(module)["__getattr__"] = _find
    torch.serialization.add_safe_globals(
        [
            (_find(x), f"funcopt.{name}.{x}")
            for name, states in _MODULES.items()
            for x in states.split()
        ]
    )


def with_bound(state: dict[str, Any]) -> dict[str, Any]:
    """The pickled attributes of a `MuonAdamW`. Release 0.1 had its clip in `before`."""
    make, before, backend = state.get("_factory", (None,) * 3)
    if before is None or "max_grad_norm" in state:
        return state
    recorder = clip_by_global_norm(math.inf)
    return state | {"_factory": (make, recorder, backend), "max_grad_norm": before.max_norm}

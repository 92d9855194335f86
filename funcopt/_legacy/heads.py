"""Heads that version 2 took for hidden matrices. A run that has one under Muon goes on so."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from funcopt._stages.layouts import MatrixLayout
from funcopt._stages.roles import axes_by_shape, roles

_MOMENTUM = "muon/muon.0/mu/"


def saved_layout(group: dict[str, Any], states: Mapping[Tensor, Any]) -> MatrixLayout | None:
    """The group's layout, with the heads that have Muon's momentum as matrices, if any has."""
    layout = group.get("layout")
    if not isinstance(layout, MatrixLayout) or not hasattr(layout, "_model"):
        return None
    named = zip(group.get("param_names", ()), group["params"])
    own = {n: p for n, p in named if layout.get(n, True) is None}
    own = {n: p for n, p in own.items() if any(_MOMENTUM in str(x) for x in states.get(p, ()))}
    if not own or (model := layout._model()) is None:
        return None
    found, wider = roles(model), copy.copy(layout)
    wider.update({n: axes_by_shape(n, p) for n, p in own.items() if found.get(n) == "head"})
    return None if wider == layout else wider

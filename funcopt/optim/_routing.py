"""Which of a group's parameters are matrices: as the group says, or a layout, or their names."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from funcopt._base import pytrees
from funcopt._stages import roles
from funcopt._stages.layouts import MatrixLayout
from funcopt.optim._checks import Group

_LAYOUTS = ("layout", "muon_weight_dimension_numbers")  # the factories' names for one
_TO_ADAMW = "Move it to a group with use_muon=False."


def use_muon(group: Group, number: int) -> bool | None:
    """What the group says, in the usual word or in timm's."""
    said = False if group.get("use_fallback") else group.get("use_muon")
    if said not in (True, False, None):
        raise TypeError(f"Group {number} has use_muon={said!r}. Pass True or False.")
    return None if said is None else bool(said)


def route(group: Group, groups: Sequence[Group], defaults: Group) -> None:
    """Before it joins `groups`: name its parameters as a layout does, and follow its `use_muon`."""
    number, items = len(groups), group["params"]
    key = next((x for x in _LAYOUTS if x in defaults), None)
    layout = group.get(key or "", defaults.get(key or ""))
    layouts = [x for x in (layout, defaults.get(key or "")) if isinstance(x, MatrixLayout)]
    model = next((x._model() for x in layouts if hasattr(x, "_model")), None)  # a copy has none
    is_named = "param_names" in groups[0] if groups else model is not None
    if is_named and tuple not in map(type, items):
        # torch wants names for all groups or none, and a trainer's callback gives none.
        known = {} if model is None else {id(p): name for name, p in model.named_parameters()}
        found = [known.get(id(p), f"{number}.{i}") for i, p in enumerate(items)]
        group.setdefault("param_names", found)
    said = None if key is None else use_muon(group, number)
    names = group.get("param_names") or range(len(items))
    pairs = [x if isinstance(x, tuple) else (name, x) for name, x in zip(names, items)]
    if not all(isinstance(x[-1], Tensor) and not is_lazy(x[-1]) for x in pairs):
        return  # a later check says what is wrong
    if key is not None and said is not None:
        group[key] = said and _as_matrices(pairs, number, layout, model)
    elif layout is roles.layout_by_names:
        for name, p in pairs:
            if p.ndim > 1 and not (isinstance(name, str) and roles.role_by_name(name, p)):
                raise ValueError(
                    f"Nothing tells whether parameter {name!r} of group {number} is a hidden "
                    "matrix, an embedding or a head. Pass the model itself, or `model=` beside "
                    "its parameters, or give the group use_muon=True or False."
                )


def _as_matrices(pairs: list[Any], number: int, layout: Any, model: Any) -> Any:
    """A layout in which all of these are matrices."""
    known = {} if model is None else roles.roles(model)
    for name, p in pairs:
        where = f"Group {number} has use_muon=True, but its parameter {name!r}"
        if p.ndim < 2:
            raise ValueError(f"{where} has shape {tuple(p.shape)}. {_TO_ADAMW}")
        if (role := known.get(name) or roles.role_by_name(str(name), p)) in ("embedding", "head"):
            warnings.warn(f"{where} seems to be the model's {role}. {_TO_ADAMW}", stacklevel=9)
    if not isinstance(layout, MatrixLayout):
        return roles.layout_by_shapes
    layout = copy.copy(layout)
    spelt = {pytrees.bare(name): name for name in layout}
    layout._shapes = dict(layout._shapes)
    for name, p in pairs:
        name = spelt.get(pytrees.bare(str(name)), str(name))
        layout._shapes.setdefault(name, tuple(p.shape))
        layout[name] = layout.get(name) or roles.axes_by_shape(name, p)
    return layout

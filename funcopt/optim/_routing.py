"""Which of a group's parameters are matrices: as the group says, or a layout, or their names."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from funcopt._base import pytrees
from funcopt._stages import roles
from funcopt._stages.layouts import MatrixLayout
from funcopt.optim._checks import LAYOUTS, Group, each_once

_TO_ADAMW = "Move it to a group with use_muon=False."


class _Member(NamedTuple):
    """A parameter, as errors call it, as the stage will, and as the model does if it has it."""

    param: Tensor
    label: str | int
    name: str
    in_model: str


def use_muon(group: Group, number: int) -> bool | None:
    """What the group says, in the usual word or in timm's."""
    said = False if group.get("use_fallback") else group.get("use_muon")
    if said not in (True, False, None):
        raise TypeError(f"Group {number} has use_muon={said!r}. Pass True or False.")
    return None if said is None else bool(said)


def route(group: Group, groups: Sequence[Group], defaults: Group, model: nn.Module | None) -> None:
    """Before it joins `groups`: name its parameters as a layout does, and follow its `use_muon`."""
    number, items = len(groups), group["params"]
    key = next((x for x in LAYOUTS if x in defaults), "")
    layout = group.get(key, defaults.get(key))
    layouts = [x for x in (layout, defaults.get(key)) if isinstance(x, MatrixLayout)]
    source = next((x._model() for x in layouts if hasattr(x, "_model")), None)  # a copy has none
    is_named = "param_names" in groups[0] if groups else source is not None
    model = model if source is None else source
    known = {} if model is None else {id(p): name for name, p in model.named_parameters()}
    if is_named and tuple not in map(type, items):
        # torch wants names for all groups or none, and a trainer's callback gives none.
        found = [known.get(id(p), f"{number}.{i}") for i, p in enumerate(items)]
        group.setdefault("param_names", found)
    labels = group.get("param_names") or range(len(items))
    pairs = [x if isinstance(x, tuple) else (label, x) for label, x in zip(labels, items)]
    if not key or not all(isinstance(x[-1], Tensor) and not is_lazy(x[-1]) for x in pairs):
        return  # a later check says what is wrong
    members, first = [], len(list(each_once(groups)))
    for label, *_, p in pairs:
        name = str(first + label if isinstance(label, int) else label)
        members.append(_Member(p, label, name, known.get(id(p), name)))
    if (said := use_muon(group, number)) is False:
        group[key] = False
    elif isinstance(layout, MatrixLayout):
        group[key] = _fitted(layout, members, number, model, bool(said))
    elif said:
        _check_matrices(members, number, model)
        group[key] = roles.layout_by_shapes
    elif layout is roles.layout_by_names:
        _check_names(members, groups)
    _check_marks([*groups, defaults | group | {"params": [x.param for x in members]}], key)


def _untold(member: _Member, number: int, remedy: str) -> ValueError:
    return ValueError(
        f"Nothing tells whether parameter {member.label!r} of group {number} is a hidden matrix, "
        f"an embedding or a head. {remedy}, or give the group use_muon=True or False."
    )


def _check_names(members: list[_Member], groups: Sequence[Group]) -> None:
    taken = {name for group in groups for name in group.get("param_names", ())}
    for x in [x for x in members if x.param.ndim > 1]:
        if x.name in taken:
            raise _untold(x, len(groups), "Another has its name. Put the models in a ModuleDict")
        if isinstance(x.label, int) or not roles.role_by_name(x.name, x.param):
            raise _untold(
                x, len(groups), "Pass the model itself, or `model=` beside its parameters"
            )
        taken.add(x.name)


def _check_marks(groups: list[Group], key: str) -> None:
    """With no layout all that has two axes is a matrix, which use_muon=True elsewhere belies."""
    for number, group in enumerate(groups if any(x.get("use_muon") for x in groups) else ()):
        if group[key] is None and any(p.ndim == 2 for p in group["params"]):
            raise ValueError(
                f"Group {number} has no `use_muon`, though another has, so an embedding or a head "
                "in it would be taken for a hidden matrix. Give it use_muon=True or False."
            )


def _check_matrices(members: list[_Member], number: int, model: nn.Module | None) -> None:
    """Of a group with use_muon=True, which is often just all that has two axes."""
    known = roles.roles(model) if members and model is not None else {}
    for p, label, name, in_model in members:
        where = f"Group {number} has use_muon=True, but its parameter {label!r}"
        if p.ndim < 2:
            raise ValueError(f"{where} has shape {tuple(p.shape)}. {_TO_ADAMW}")
        if (role := known.get(in_model) or roles.role_by_name(name, p)) in ("embedding", "head"):
            raise ValueError(
                f"{where} seems to be the model's {role}. {_TO_ADAMW} If it is meant for Muon, "
                "pass a contrib.matrix_layout(model) in which it has a MatrixAxes."
            )


def _fitted(
    layout: MatrixLayout, members: list[_Member], number: int, model: nn.Module | None, said: bool
) -> MatrixLayout:
    """The layout under the group's own names. If it has `said` so, all of them are matrices."""
    spelt = {pytrees.bare(name): name for name in layout} | {name: name for name in layout}

    def entry(name: str) -> str:
        return spelt.get(name) or spelt.get(pytrees.bare(name), name)

    if said:
        _check_matrices([x for x in members if not layout.get(entry(x.in_model))], number, model)
    fitted = copy.copy(layout)
    fitted._shapes, fitted._frozen = dict(layout._shapes), set(layout._frozen)
    for x in members:
        old, new = entry(x.in_model), entry(x.name)
        if said or old in layout:
            fitted[new] = layout.get(old) or (roles.axes_by_shape(new, x.param) if said else None)
            fitted._shapes[new] = layout._shapes.get(old, tuple(x.param.shape))
            fitted._frozen |= {old} - {new}  # so it is not missed
        elif x.param.requires_grad:
            remedy = "Pass one of the model as it is now, and the parameters with their names"
            raise _untold(x, number, f"It is not in the layout. {remedy}")
    return layout if fitted == layout and fitted._frozen == layout._frozen else fitted

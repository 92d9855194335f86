"""Reading off a model what each of its parameters is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._stages.layouts import MatrixAxes, MatrixLayout, checked
from funcopt.tree._masks import match

_ROLES = ("embedding", "head", "vector", "matrix")  # a shared parameter takes the first of its own
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_TABLE = re.compile(r"emb|token|position|(^|[._])(pos|cls|latents|wte|wpe|pe|w_e)($|[._])")
_HEAD = re.compile(r"(?!pre_)(.*_)?(heads?|classifier|score|logits)|unembed(ding)?")
_ENDING = re.compile(r"(.*\.)?(output|out|fc)")  # a head, if only vectors come after it
_STACK = re.compile(r"[a-z_]\w*\.\d+\.\D.*")  # as in "layers.11.mlp.down"
_LAYER = re.compile(
    r".*(proj|linear|dense|conv|fc|qkv|query_key).*|(w_?|to_)?([qkvo]|out|\d)|wi(_\d)?|c_attn"
    r"|query|key|value|up|down(sample)?|gate|router|lora_[ab]|base_layer|mlp|ffn"
)


class _Use(NamedTuple):
    """One place of a parameter. `layer` is the module that holds it, or an adapter round that."""

    name: str
    param: Tensor
    owner: Any
    path: str
    layer: Any


def _wrapped(module: Any) -> Any:
    """The layer within PEFT's wrappers, which are known by their attributes."""
    children = dict(module.named_children())
    inner = children.get("base_layer", children.get("original_module"))
    return module if inner is None else _wrapped(inner)


def _uses(model: nn.Module) -> Iterator[_Use]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` is a {type(model).__name__}. Pass the torch.nn.Module itself.")
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, p in model.named_parameters(remove_duplicate=False):
        if isinstance(p, nn.UninitializedParameter):
            raise ValueError(f"{name!r} has no shape yet. Run a lazy module once before this.")
        parts = name.split(".")[:-1]
        if "parametrizations" in parts:
            parts = parts[: parts.index("parametrizations")]
        paths = [".".join(parts[:n]) for n in range(len(parts) + 1)]
        path = next((x for x in paths if _is_adapted(modules[x])), paths[-1])
        yield _Use(name, p, modules[paths[-1]], path, modules[path])


def _is_adapted(module: Any) -> bool:
    inner = _wrapped(module)
    return inner is not module and (_is_dense(inner) or _is_table(inner))


def _is_dense(module: Any) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # Hugging Face's


def _is_table(module: Any) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _heads(model: nn.Module, uses: Sequence[_Use]) -> set[int]:
    """The layers that give the model's outputs: as it says, by their names, place or size."""
    found = {
        id(module.get_output_embeddings())  # type: ignore[operator]
        for module in model.modules()
        if hasattr(type(module), "get_output_embeddings")
    }
    weights = [use for use in uses if use.param.ndim > 1]
    ends = weights[-1:] if weights and _ENDING.fullmatch(weights[-1].path) else uses[-1:]
    last = {"": ends[0]} if ends else {}
    for use in uses:
        parts = use.path.split(".")
        named = [n for n, part in enumerate(parts) if _HEAD.fullmatch(part)]
        if named and use.param.ndim > 1:
            name = ".".join(parts[: named[0] + 1])
            is_list = isinstance(model.get_submodule(name), nn.ModuleList | nn.ModuleDict)
            last[".".join(parts[: named[0] + 2]) if is_list and name[-1] == "s" else name] = use
    for name, use in last.items():
        fits = _is_dense(_wrapped(use.layer)) or (name and isinstance(use.layer, _CONVOLUTIONS))
        if fits and _stands_alone(use):
            found.add(id(use.layer))
    if not any(id(use.layer) in found for use in uses):
        tables = [use.param.shape for use in weights if _is_table(use.owner)]
        words = max([rows for rows, width, *_ in tables if rows != width], default=None)
        own = [
            x for x in weights if isinstance(x.owner, nn.Linear) and x.owner.out_features == words
        ]
        found.update([id(use.layer) for use in own if _stands_alone(use)][-1:])
    return found


def _stands_alone(use: _Use) -> bool:
    """A block of a stack has a number and then a name, as in "layers.11.mlp.down"."""
    in_block = re.search(r"(^|\.)\d+\.\D", pytrees.bare(f"{use.path}.")[:-1])
    return not in_block and "pooler" not in use.path


def _role(use: _Use, heads: set[int]) -> str:
    p, own = use.param, use.name.removeprefix(use.path).lstrip(".").lower()
    if p.ndim < 2 or not numerics.is_inexact(p):
        return "vector"
    if _is_table(_wrapped(use.layer)) or _is_table(use.owner):
        return "embedding"
    if id(use.layer) in heads:
        return "head"
    is_layer = _is_dense(use.owner) or isinstance(use.owner, _CONVOLUTIONS + _TRANSPOSED)
    if is_layer and own.rpartition(".")[2] == "weight":
        return "matrix"
    # In a ParameterDict or ParameterList, the holder's name says what it is.
    is_listed = isinstance(use.owner, nn.ParameterDict | nn.ParameterList)
    own = ".".join(use.name.lower().split(".")[-2:]) if is_listed else own
    if _TABLE.search(own):
        return "embedding"
    is_thin = sum(size > 1 for size in p.shape) < 2
    is_norm = "norm" in type(use.owner).__name__.lower() and not is_layer
    return "vector" if is_thin or is_norm or "bias" in own or own == "a_log" else "matrix"


def _found(model: nn.Module) -> dict[str, tuple[str, _Use]]:
    uses = list(_uses(model))
    heads = _heads(model, uses)
    by_param: dict[int, list[tuple[str, _Use]]] = {}
    for use in uses:
        by_param.setdefault(id(use.param), []).append((_role(use, heads), use))
    return {
        name: min(by_param[id(p)], key=lambda pair: _ROLES.index(pair[0]))
        for name, p in model.named_parameters()
    }


def roles(model: nn.Module) -> dict[str, str]:
    """For each parameter's name, `"embedding"`, `"head"`, `"matrix"` or `"vector"`.

    Convolutions and stacked experts are matrices, and biases and norms are vectors. A head that is
    tied to an embedding is an embedding, and an adapter has the role of its layer. The head is the
    linear layer that the model says gives its outputs, or that is named as a head, or that holds
    the model's last parameter outside any numbered block. Failing those, it is one that has an
    output for each row of the longest embedding. The result is a plain dict: look it over for a
    model of your own, and change what you need.

    >>> nn = torch.nn
    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))
    >>> fo.roles(model)
    {'0.weight': 'embedding', '1.weight': 'matrix', '1.bias': 'vector', '2.weight': 'head'}
    """
    return {name: role for name, (role, _) in _found(model).items()}


def _axes(use: _Use) -> tuple[Any, int]:
    """A hidden matrix's inputs and outputs."""
    owner, shape = use.owner, use.param.shape
    kernel = tuple(range(2, len(shape)))
    if isinstance(owner, _TRANSPOSED):
        return (0, *kernel), 1
    if hasattr(owner, "kernel_size") and kernel:
        return (1, *kernel), 0
    if not kernel:
        return (0, 1) if type(owner).__name__ == "Conv1D" else (1, 0)
    # A stack of experts. It may say that its inputs come first, or show it by the model's width.
    transposed = getattr(owner, "is_transposed", None)
    if transposed is None and shape[-2] != shape[-1] and hasattr(owner, "hidden_size"):
        ends_block = re.search(r"down|w2|out", use.name.rpartition(".")[2]) is not None
        transposed = shape[-1 if ends_block else -2] == owner.hidden_size
    rows, columns = len(shape) - 2, len(shape) - 1
    return (rows, columns) if transposed else (columns, rows)


def matrix_layout(model: nn.Module, *, split: Mapping[str, Any] | None = None) -> MatrixLayout:
    """For each parameter's name, the `MatrixAxes` of a hidden matrix, or None.

    It is what `muon`, `normuon`, `soap` and `shampoo` take. The hidden matrices are those of
    `roles`, and their axes are read off their modules. It still fits once DDP, FSDP2 or
    `torch.compile` has wrapped the model. To leave a matrix to AdamW, set its entry to None.

    Args:
        model: The model, with any adapters already added.
        split: For patterns of names, as in `match`, the number of equal blocks of the outputs that
            are treated apart: 3 for Q, K and V in one weight, or one for each head. A pair gives
            the blocks of the outputs and of the inputs. The last pattern that matches counts.

    >>> layout = fo.contrib.matrix_layout(torch.nn.MultiheadAttention(4, 2), split={"in_*": 3})
    >>> layout["in_proj_weight"], layout["in_proj_bias"]
    (MatrixAxes(reduction_axis=1, output_axis=0, blocks=3), None)
    """
    if split is not None and not isinstance(split, Mapping):
        raise TypeError(f"`split` is {split!r}. Pass a dict, such as {{'*.qkv.weight': 3}}.")
    found = _found(model)
    layout = MatrixLayout(model)
    matrices = {name: use.param for name, (role, use) in found.items() if role == "matrix"}
    layout.update({name: MatrixAxes(*_axes(found[name][1])) for name in matrices})
    for pattern, blocks in (split or {}).items():
        mask = match(pattern, allow_unused=True)
        hits = [n for n, p in matrices.items() if any(mask({n: p, pytrees.bare(n): p}).values())]
        if not hits:
            raise ValueError(
                f"The pattern {pattern!r} in `split` matches no hidden matrix. A pattern covers a "
                f"whole name, as in '*.qkv.weight'. The names are {pytrees.some(list(matrices))}."
            )
        for name in hits:
            layout[name] = replace(layout[name], blocks=blocks)
            checked(layout[name], matrices[name], name.__repr__, "split")
    return layout


def role_by_name(name: str, p: Tensor) -> str | None:
    """With no model to ask. A matrix is named as a layer in a numbered block. None is a doubt."""
    path, _, own = pytrees.bare(name).lower().rpartition(".")
    block = _STACK.search(path)
    parts = [x for x in f"{block[0] if block else path}.{own}".split(".") if not x.isdigit()]
    layer = next((x for x in reversed(parts) if x not in ("weight", "default")), "")
    if sum(size > 1 for size in p.shape) < 2 or re.search("bias|norm|a_log", layer):
        return "vector"
    if _TABLE.search(".".join(parts)):
        return "embedding"
    if any(map(_HEAD.fullmatch, parts)) or (not block and _ENDING.fullmatch(layer)):
        return "head"
    return "matrix" if block and _LAYER.fullmatch(layer) else None


def axes_by_shape(name: str, p: Tensor) -> MatrixAxes:
    """Three axes are a stack of experts, unless the name says that they are a convolution."""
    if p.ndim > 3 or "conv" in name.lower():
        return MatrixAxes(tuple(range(1, p.ndim)), 0)
    return MatrixAxes(p.ndim - 1, p.ndim - 2)


def _pickled_as_public(layout: Any) -> Any:
    """A pickle names it as an attribute of `MatrixLayout`, and so outlives this file's path."""
    layout.__module__, layout.__qualname__ = "funcopt.contrib", f"MatrixLayout._{layout.__name__}"
    setattr(MatrixLayout, f"_{layout.__name__}", layout)
    return layout


@_pickled_as_public
def layout_by_shapes(params: Tree) -> Tree:
    return {name: axes_by_shape(name, p) for name, p in params.items()}


@_pickled_as_public
def layout_by_names(params: Tree) -> Tree:
    return {
        name: axes_by_shape(name, p) if role_by_name(name, p) == "matrix" else None
        for name, p in params.items()
    }

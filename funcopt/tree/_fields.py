"""Finding and replacing the named fields of a state."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, compat, numerics, pytrees
from funcopt._base.descriptions import Kind, fields_of
from funcopt._base.pytrees import Tree

Path = tuple[Any, ...]
Filter = Callable[[Path, Any], bool] | None


class _Hit(NamedTuple):
    path: Path
    value: Any
    kind: str  # "field", "slot", "record", "setting", "hyperparameter" (one of those) or "key"


def _hits(tree: Tree, key: Any) -> Iterator[_Hit]:
    nodes = dict(pytrees.walk(tree))

    def is_field(path: Path, kind: Kind) -> bool:
        return len(path) > 0 and path[-1] in fields_of(type(nodes[path[:-1]]), kind)

    for path, node in nodes.items():
        parent = nodes[path[:-1]] if path and path[-1] == key else None
        if pytrees.is_named_tuple(parent):
            kinds: tuple[Kind, ...] = "setting", "record", "slot"
            yield _Hit(path, node, next((kind for kind in kinds if is_field(path, kind)), "field"))
        elif isinstance(parent, dict):
            yield _Hit(path, node, "hyperparameter" if is_field(path[:-1], "setting") else "key")
        if pytrees.is_named_tuple(node) and type(node).__name__ == key:
            yield _Hit(path, node, "field")


def _find(tree: Tree, key: Any, filtering: Filter) -> list[_Hit]:
    if hasattr(tree, "chain_state") or callable(getattr(tree, "init", None)):
        raise TypeError(
            f"`tree` is a {type(tree).__name__}, not a state. Pass `optimizer.chain_state`, or "
            "the state that `init` or a step returned."
        )
    hits = [h for h in _hits(tree, key) if filtering is None or filtering(h.path, h.value)]
    if key == "count" and all(hit.kind == "key" for hit in _hits(tree, key)):
        hits += _find(tree, "schedule_count", filtering)  # which optax calls `count`
    if any(hit.kind != "key" for hit in hits):  # a parameter may be called "count" too
        hits = [hit for hit in hits if hit.kind != "key"]
    owners = [hit.path[:-2] for hit in hits if hit.kind == "hyperparameter"]
    return [
        hit
        for hit in hits
        if hit.kind != "record" or not any(hit.path[: len(owner)] == owner for owner in owners)
    ]


class _Settings(dict):
    """Copies of hyperparameters. Assigning to one still sets it."""

    def __init__(self, own: dict[str, Any]) -> None:
        super().__init__(_copied(own))
        self._own = own

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, *args: Any, **named: Any) -> None:
        super().update(values := dict(*args, **named))
        self._own.update(values)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _copied(x: Any, is_slot: bool = False) -> Any:
    """With copies of its scalars, but for those that are learned or lie among larger slots."""
    if isinstance(x, Tensor):
        return x if x.ndim or x.requires_grad else x.clone()
    if is_slot and any([getattr(leaf, "ndim", 0) for leaf in pytrees.leaves(x)]):
        return x
    slots = fields_of(type(x), "slot") if pytrees.is_named_tuple(x) else ()
    return pytrees.map_fields(lambda key, part: _copied(part, key in slots), x)


def _read(hit: _Hit) -> Any:
    if hit.kind == "setting" and type(hit.value) is dict and not compat.is_compiling():
        return _Settings(hit.value)
    return _copied(hit.value, hit.kind == "slot")


def own(tree: Tree, key: Any) -> Any:
    """The first value under the name `key`, itself, or None."""
    return next((hit.value for hit in _find(tree, key, None)), None)


def get_all_with_path(tree: Tree, key: Any, filtering: Filter = None) -> list[tuple[Path, Any]]:
    """Every `(path, value)` in a state under the name `key`. A path is a tuple of keys and fields.

    >>> fo.tree.get_all_with_path(fo.adam(0.1).init([torch.zeros(1)]), "count")
    [((0, 'count'), tensor(0, dtype=torch.int32))]
    """
    return [(hit.path, _read(hit)) for hit in _find(tree, key, filtering)]


def get(tree: Tree, key: Any, default: Any = None, filtering: Filter = None) -> Any:
    """The one value in a state under the name `key`, or `default` if there is none.

    `"grad_norm"` is the last norm before clipping, and `"learning_rate"` the rate last used. An
    injected hyperparameter shadows such a record. A name found twice is an error; pick one with
    `filtering(path, value)`. The name of a state's class, such as `"ScaleByAdamState"`, finds
    that whole state. A scalar, such as a count or a record, comes as a copy, which keeps its value
    whatever steps follow; `tree.set` changes one. Slots are the state's own tensors. In a state
    with no other count, `"count"` finds the rate's `schedule_count`.

    >>> tx = fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(0.1))
    >>> grads = [torch.tensor([3.0, 4.0])]
    >>> fo.tree.get(tx.update(grads, tx.init(grads))[1], "grad_norm")
    tensor(5.)
    """
    hits = _find(tree, key, filtering)
    if len(hits) > 1:
        paths = pytrees.some([pytrees.dotted(hit.path) for hit in hits], limit=12)
        raise KeyError(
            f"{key!r} is in the state {len(hits)} times, at {paths}. Pick one with "
            "filtering=lambda path, value: ..., or use tree.get_all_with_path."
        )
    return _read(hits[0]) if hits else default


def set(tree: Tree, filtering: Filter = None, /, **kwargs: Any) -> Tree:
    """A state with new values under the given names, wherever they occur.

    A number that replaces a tensor takes its shape, dtype and device, so nothing recompiles. An
    injected hyperparameter that follows a schedule is overwritten by it at the next step.

    >>> state = fo.inject_hyperparams(fo.sgd)(learning_rate=0.1).init([torch.zeros(1)])
    >>> fo.tree.get(fo.tree.set(state, learning_rate=0.5), "learning_rate")
    tensor(0.5000)
    """
    for key, value in kwargs.items():
        hits = _find(tree, key, filtering)
        if not hits:
            raise KeyError(
                f"The state has nothing named {key!r}. To set a hyperparameter, build the "
                "optimizer with inject_hyperparams."
            )
        if any(hit.kind == "record" and isinstance(hit.value, Tensor) for hit in hits):
            raise ValueError(
                f"{key!r} is a record of the last step, and setting it would change nothing. To "
                "set a hyperparameter, build the optimizer with inject_hyperparams."
            )
        for hit in hits:
            tree = _replace(tree, hit.path, _like(key, value, hit.value))
    return tree


def _like(key: str, value: Any, old: Any) -> Any:
    if isinstance(value, _Settings):
        return dict(value)
    if not isinstance(old, Tensor) or (old.ndim and isinstance(value, Tensor)):
        return value
    if not isinstance(value, (bool, Tensor)):
        whole = not numerics.is_inexact(old)
        value = checks.integer(key, value) if whole else checks.number(key, value, allow_inf=True)
    if isinstance(value, Tensor) and not _fits(value, old.dtype):
        raise TypeError(
            f"`{key}` is {old.dtype} in the state, which cannot hold this {value.dtype} value. "
            f"Pass one that it can, or convert it with .to({old.dtype})."
        )
    if old.ndim:  # as in the state of an ensemble
        return torch.full_like(old, value)
    return numerics.as_scalar(value, old.dtype, old.device)


def _fits(value: Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast at most rounds it. A value that cannot be read is judged by its dtype."""
    whole = not (dtype.is_floating_point or dtype.is_complex)
    if whole and not value.is_complex() and compat.is_readable(value):
        return bool((value.to(dtype).double() == value.double()).all())
    return not numerics.loses_kind(value.dtype, dtype)


def _replace(node: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    return pytrees.map_fields(
        lambda k, x: _replace(x, path[1:], value) if k == path[0] else x, node
    )

"""Carrying a run's state between funcopt and optax."""

from collections import namedtuple
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from funcopt._base import pytrees, secrecy
from funcopt._base.descriptions import Added, field_of, fields_of
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import vectors
from funcopt._core.protocol import EmptyState
from funcopt._distributed import layout as _layout
from funcopt._stages.decay import WeightDecaySchedule
from funcopt._stages.scaling import ScaleByScheduleState
from funcopt.interop._arrays import (
    check_crosses,
    is_key,
    jax_dtype,
    leaf_from_jax,
    to_numpy,
    torch_dtype,
)
from funcopt.interop._containers import (
    Path,
    check_shape,
    has_leaves,
    plain,
    restructure,
    unboxed,
)

# Our states of `fromage`. At a constant rate, optax keeps none.
_FROMAGE = [EmptyState, ScaleByScheduleState, WeightDecaySchedule]


class Fresh:
    """Stands for a part of the state that keeps the value from `like`."""


def state_to_optax(state: Tree, like: Tree) -> Tree:
    """A funcopt state as the state of the same chain in optax. Values are copied.

    Args:
        state: The state of a run in torch.
        like: `init(params)` of the chain built from optax, or of `to_optax(tx)`. It gives the
            containers, dtypes and shardings, and is not changed.

    Raises:
        ValueError: Names the first field that does not correspond, or that would lose digits.

    >>> import optax
    >>> tx, params = fo.adam(0.1), {"w": torch.ones(2)}
    >>> params, state = fo.step(tx, params, params, tx.init(params))
    >>> like = optax.adam(0.1).init(fo.interop.to_jax(params))
    >>> fo.interop.state_to_optax(state, like)[0].mu
    {'w': Array([0.1, 0.1], dtype=float32)}
    """
    check_side(like, "like", in_torch=False)
    check_side(state, "state", in_torch=True)

    def leaf(path: Path, x: Any, like: Any) -> Any:
        if not hasattr(like, "dtype"):
            return x.item() if isinstance(x, Tensor) else x
        if is_key(like):  # `from_optax` keeps its words
            words = leaf(path, x, jax.random.key_data(like))
            return jax.random.wrap_key_data(words, dtype=like.dtype)
        x = _fitted(path, x, like, torch_dtype(like.dtype))
        check_crosses(x, "state", path)
        placed = isinstance(like, jax.Array) and like.committed
        return jax.device_put(to_numpy(x), like.sharding if placed else None)

    return _carry(secrecy.redrawn(secrecy.withheld(state)), like, leaf, adapt)


def state_from_optax(optax_state: Tree, like: Tree) -> Tree:
    """An optax state as the state of the same chain in funcopt. Values are copied.

    What optax does not keep starts afresh: the records `grad_norm` and `learning_rate`, and the
    `schedule_count` of a constant rate. None of them changes a later step.

    Args:
        optax_state: The state of a run in JAX, under optax's own stages or `to_optax`. It may be
            the dicts and lists that Orbax restores with no target.
        like: `tx.init(params)` in torch. It gives the containers, dtypes, devices and placements,
            and is not changed.

    Raises:
        ValueError: Names the first field that does not correspond, or that would lose digits.

    >>> import optax
    >>> params = {"w": torch.ones(2)}
    >>> theirs, grads = optax.adam(0.1), fo.interop.to_jax(params)
    >>> _, state = theirs.update(grads, theirs.init(grads))
    >>> fo.interop.state_from_optax(state, fo.adam(0.1).init(params))[0].count
    tensor(1, dtype=torch.int32)
    """
    check_side(like, "like", in_torch=True)
    check_side(optax_state, "optax_state", in_torch=False)
    return into_torch(optax_state, like)


def into_torch(
    source: Tree, like: Tree, turn: Callable[[Any, Any], Any] = lambda x, _: x, path: Path = ()
) -> Tree:
    """`turn(node, like)` may rewrite each node of `source`, once that has the fields of `like`."""
    state = _carry(source, like, _tensor_like, lambda x, like: turn(adapt(x, like), like), path)
    return secrecy.redrawn(state)


def _tensor_like(path: Path, x: Any, like: Any) -> Any:
    x = leaf_from_jax(x, "state", path, copy=False)
    if not isinstance(like, Tensor):
        return x.item() if isinstance(x, Tensor) else x
    x = _fitted(path, x, like, like.dtype)
    if _layout.is_sharded(like):
        return _layout.scatter(x.to(like.device, copy=True), _layout.layout_of(like))
    return torch.empty_like(like).copy_(x)


def check_side(tree: Tree, name: str, in_torch: bool) -> None:
    if callable(getattr(tree, "init", None)):
        raise TypeError(f"`{name}` is a transformation, not a state. Call its `init(params)`.")

    def check(path: Path, x: Any) -> None:
        if isinstance(x, jax.Array if in_torch else Tensor):
            found = "a JAX array" if in_torch else "a torch tensor"
            raise TypeError(
                f"{pytrees.describe(name, path)} is {found}. Pass the state to convert first, and "
                "the other side's fresh `init` second."
            )

    plain(tree, check)


def _carry(source: Tree, like: Tree, leaf: Any, adapt: Any, path: Path = ()) -> Tree:
    def either(path: Path, x: Any, like: Any) -> Any:
        if x is not Fresh:
            return leaf(path, x, like)
        return like.clone() if isinstance(like, Tensor) else jax.numpy.copy(like)

    return restructure(source, like, either, adapt, path)


def _fitted(path: Path, x: Any, like: Any, dtype: torch.dtype) -> Tensor:
    """`x` in the dtype of `like`. Only a float64 scalar may be rounded, to float32."""
    check_shape(path, x, like)
    if not isinstance(x, Tensor):
        x = torch.from_numpy(np.array(x))
    if x.dtype == dtype or (x.ndim == 0 and (x.dtype, dtype) == (torch.float64, torch.float32)):
        return x
    if x.is_complex() and not dtype.is_complex and not x.imag.any():
        x = x.real
    if not keeps_digits(x, dtype):
        raise ValueError(
            f"{pytrees.describe('state', path)} is {jax_dtype(x.dtype)}, and would lose digits in "
            f"the {jax_dtype(dtype)} of `like`. Make `like` from wider parameters, or round the "
            "state yourself first."
        )
    return x.to(dtype)


def keeps_digits(x: Tensor, dtype: torch.dtype) -> bool:
    cast = x.to(dtype) if dtype.is_complex or not x.is_complex() else x.real.to(dtype)
    return bool(((cast.to(x.dtype) == x) | (x != x) & (cast != cast)).all())


def adapt(source: Any, like: Any) -> Any:
    """`source` with the fields of `like`, where the two libraries are known to differ."""
    if _keeps_nothing_for(source, like) or _keeps_nothing_for(like, source):
        return _fresh(like)
    if is_restored := type(source) is dict and pytrees.is_named_tuple(like):
        source = _named(source, like)
    if len({getattr(type(x), "_leaves", None) for x in (source, like)} - {None}) > 1:
        raise ValueError(vectors.OTHER_LEAVES)
    twins = type(source) is not type(like) and type(source).__name__ == type(like).__name__
    if not (twins and pytrees.is_named_tuple(source) and pytrees.is_named_tuple(like)):
        return source
    given = source._asdict()
    if "hyperparams_states" in given:  # optax counts once more for each schedule
        counters = like.hyperparams_states.items()
        given["hyperparams_states"] = {k: plain(v, lambda *_: source.count) for k, v in counters}
    # One generator's key means nothing to the other.
    for name in {*fields_of(type(like), "key"), *fields_of(type(source), "key")}:
        if not (is_restored and _is_same_generator(given.get(name), like)):
            given[name] = _fresh(getattr(like, name))
    if "measurements" in given and not (source.measurements and like.measurements):
        given["measurements"] = _fresh(like.measurements)  # optax's `init` has none yet
    for name, other in (("count", "schedule_count"), ("schedule_count", "count")):
        if name in given and other in like._fields and name not in like._fields:
            given[other] = given.pop(name)
    for name in set(_added(like)) - set(given):
        given[name] = plain(getattr(like, name), lambda *_: np.int32(0))
    dropped = {*_records(source), *_added(source)} - set(like._fields)
    kept = {name: value for name, value in given.items() if name not in dropped}
    return {name: _fresh(getattr(like, name)) for name in _records(like)} | kept


def _named(fields: dict[Any, Any], like: Any) -> Any:
    """A checkpoint's dict as a twin of `like`. nnx leaves out the fields that have no arrays."""
    fields = {name: None for name in like._fields if not has_leaves(getattr(like, name))} | fields
    try:
        return namedtuple(type(like).__name__, list(fields))(*fields.values())
    except ValueError:  # its keys are no fields
        return fields


def _is_same_generator(key: Any, like: Any) -> bool:
    """Whether a checkpoint's key is one of ours, which have int32 words, or is for optax's."""
    is_ours = getattr(unboxed(key), "dtype", None) == np.dtype(np.int32)
    return is_ours or type(like).__module__.startswith("optax.")


def _records(state: Any) -> tuple[str, ...]:
    return fields_of(type(state), "record")


def _added(state: Any) -> list[str]:
    return [name for name in state._fields if isinstance(field_of(type(state), name), Added)]


def _keeps_nothing_for(theirs: Any, ours: Any) -> bool:
    """Whether optax has no state where we only keep records, or count for a constant rate."""
    if pytrees.is_named_tuple(ours):
        is_spare = set(ours._fields) <= {"schedule_count", *_records(ours)}
        return is_spare and not has_leaves(theirs)
    return type(ours) is tuple and list(map(type, ours)) == _FROMAGE and not has_leaves(theirs)


def _fresh(like: Tree) -> Tree:
    return plain(like, lambda *_: Fresh)

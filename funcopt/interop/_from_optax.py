"""An optax transformation as a funcopt stage."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch
from jax import lax
from torch import Tensor
from torch.autograd import forward_ad

from funcopt._base import compat, numerics, pytrees
from funcopt._base.pytrees import MaskedNode, Spec, Tree
from funcopt._core.properties import Properties
from funcopt._core.protocol import ANY_EXTRA, BaseStage, Context, GradientTransformation
from funcopt._core.recipes import factory, frozen
from funcopt._core.reports import both
from funcopt._distributed import layout as _layout
from funcopt._stages.wrappers.lookahead import LookaheadParams
from funcopt.interop import _x64
from funcopt.interop._arrays import array_of, as_numpy, check_crosses, is_key, tensor_of
from funcopt.interop._containers import Path, check_shape, level, map_mirrors, plain, restructure
from funcopt.tree import _leafwise


@frozen
class FromOptax(BaseStage):
    theirs: Any
    init_arrays: Callable[..., Any]
    update_arrays: Callable[..., Any]
    accumulates: bool = False
    guards: bool = False
    State = object
    _as_written = ("theirs", "init_arrays", "update_arrays")

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        return Properties(accumulates=self.accumulates, guards=self.guards, stepped=_stepped)

    def __repr__(self) -> str:
        made_by = getattr(self.theirs.update, "__qualname__", "").partition(".")[0]
        return f"from_optax(<{made_by or type(self.theirs).__name__}>)"

    def _own_extras(self) -> tuple[str, ...]:
        takes_all = isinstance(self.theirs, optax.GradientTransformationExtraArgs)
        return (ANY_EXTRA,) if takes_all else ()

    def _init(self, params: Tree) -> Tree:
        with torch.no_grad():
            return _uncompiled(_call)(self.init_arrays, params=params)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        extra = ctx.extra if self._own_extras() else {}
        reason = "an optax transformation runs in JAX"
        return _leafwise.callback(reason, _uncompiled(self._step), updates, state, params, extra)

    def _step(self, updates: Tree, state: Tree, params: Tree, extra: Tree) -> tuple[Tree, Tree]:
        if isinstance(params, LookaheadParams):  # both sets move, on the fast one's gradients
            updates = LookaheadParams(updates.fast, updates.fast)
        grads, spec = pytrees.flatten(updates)
        if params is None and any(grad is None for grad in grads):
            raise ValueError(
                f"{self!r} needs `params` for the shape of a leaf with no gradient. Call "
                "update(grads, state, params)."
            )
        results, new = _call(
            self.update_arrays, grads=updates, state=state, params=params, extra=extra
        )
        results = iter(results)
        updates = [None if grad is None else next(results) for grad in grads]
        return pytrees.unflatten(spec, updates), new


def _stepped(before: Tree, after: Tree) -> Tensor | None:
    """What optax's windows and guards report, as their `has_updated` and `last_finite` do."""
    flag = None
    for (_, old), (_, new) in zip(pytrees.walk(before), pytrees.walk(after)):
        if isinstance(new, optax.MultiStepsState):
            flag = both(flag, new.gradient_step != old.gradient_step)
        elif isinstance(new, optax.ApplyEvery):
            flag = both(flag, new.count == 0)
        elif isinstance(new, optax.ApplyIfFiniteState):
            flag = both(flag, new.last_finite)
    return flag


def _holds(theirs: Any, *kinds: type) -> bool:
    """Whether its state has one of these, as far as a tree of one leaf can show."""
    try:
        state = jax.eval_shape(theirs.init, jax.ShapeDtypeStruct((2, 2), jnp.float32))
    except Exception:  # a mask or a label of the user's needs their own tree
        return isinstance(getattr(theirs.update, "__self__", None), kinds)
    return any(isinstance(node, kinds) for _, node in pytrees.walk(state))


def _uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(fn) if compat.is_compiling() else fn


def _check(x: Tensor, name: str, path: Path) -> None:
    if _layout.is_sharded(x):
        problem = "is a DTensor, and JAX cannot see the other ranks. Use funcopt's own stages"
    elif compat.under_torch_func() or forward_ad.unpack_dual(x).tangent is not None:
        problem = "is under a torch.func transform, which cannot enter JAX. Use funcopt's stages"
    elif x.requires_grad and torch.is_grad_enabled():
        problem = "requires a gradient, but autograd cannot enter JAX. Step under torch.no_grad()"
    elif not compat.has_memory(x):
        problem = "is being traced, or has no memory. In JAX, use optax's stage itself"
    else:
        return check_crosses(x, name, path)
    raise TypeError(f"from_optax: {pytrees.describe(name, path)} {problem}.")


def _call(jitted: Callable[..., Any], **trees: Tree) -> Tree:
    """Call a `_jit` function on trees of tensors. Float64 parameters turn on 64-bit types."""
    weights = pytrees.leaves([trees.get("grads"), trees["params"]])
    double = any(isinstance(x, Tensor) and numerics.is_double(x.dtype) for x in weights)

    def convert(name: str, path: Path, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if name == "params" and not numerics.is_inexact(x):
            x = torch.zeros_like(x, dtype=torch.float32)  # it has no gradient, so only a shape
        _check(x, name, path)
        return as_numpy(x) if x.is_cpu else array_of(x.contiguous())  # jit takes NumPy faster

    device = jax.local_devices(backend="cpu")[0]  # unless an array that is elsewhere comes in
    with jax.enable_x64(double or _x64.is_on()), jax.default_device(device):
        trees = {k: plain(v, functools.partial(convert, k)) for k, v in trees.items()}
        leaves, spec = pytrees.flatten(trees)
        dynamic = [x if _varies(x) else None for x in leaves]
        static = tuple([None if _varies(x) else x for x in leaves])
        try:
            return jax.tree.map(tensor_of, jitted(spec, static, dynamic))
        except TypeError as error:
            if "Tensor" in str(error):
                error.add_note(
                    "An optax transformation cannot hold a torch tensor. To vary a hyperparameter, "
                    "use optax.inject_hyperparams inside from_optax, and tree.set on the state."
                )
            raise


def _varies(x: Any) -> bool:
    return hasattr(x, "dtype") or (isinstance(x, numbers.Number) and not isinstance(x, bool))


def _jit(fn: Callable[..., Any], theirs: Any) -> Callable[..., Any]:
    def on_leaves(spec: Spec, static: Any, dynamic: Any) -> Any:
        return fn(theirs, **pytrees.unflatten(spec, pytrees.overlay(dynamic, static)))

    return jax.jit(on_leaves, static_argnums=(0, 1))


def _promoted(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)


def _stored(state: Tree) -> Tree:
    """An optax state as funcopt keeps one: no None, and no dtype that torch can barely use."""
    top = level(state)
    if state is None or isinstance(state, optax.MaskedNode):
        return MaskedNode()
    if top is None:
        x = jax.random.key_data(state) if is_key(state) else jnp.asarray(state)
        return lax.bitcast_convert_type(x, jnp.int32) if x.dtype == jnp.uint32 else x
    if top.is_box:
        return _stored(top.values[0])
    values = [_stored(value) for value in top.values]
    return top.rebuild(values) if top.shared else dict(zip(top.keys, values))


def _restored(path: Path, x: Any, like: Any) -> Any:
    if is_key(like) or like.dtype == jnp.uint32:
        x = lax.bitcast_convert_type(x, jnp.uint32)
    if is_key(like):
        x = jax.random.wrap_key_data(x, dtype=like.dtype)
    check_shape(path, x, like)
    return x


def _init(theirs: Any, params: Tree) -> Tree:
    return _stored(theirs.init(_promoted(params)))


def _update(theirs: Any, grads: Tree, state: Tree, params: Tree, extra: Tree) -> Any:
    """The updates of the leaves that have gradients, as a list, and the new state."""
    given, spec = pytrees.flatten(grads)
    params = _promoted(params)
    filled = grads
    if params is not None:
        zeros = pytrees.leaves(jax.tree.map(jnp.zeros_like, params))
        filled = pytrees.unflatten(spec, pytrees.overlay(given, zeros))
    old = restructure(
        state, jax.eval_shape(theirs.init, grads if params is None else params), _restored
    )
    if isinstance(params, LookaheadParams):
        grads, filled = grads.fast, filled.fast
    extra = {k: _in_jax(k, v) if callable(v) else v for k, v in extra.items()}
    updates, new = theirs.update(filled, old, params, **extra)
    try:
        new = restructure(_stored(new), state, lambda _, x, like: _in_dtype(x, like.dtype))
    except ValueError as error:
        raise ValueError(
            "from_optax: the state changes its structure in a step, as optax.monitor's does: "
            f"{str(error).partition('. ')[0]}. Make its `init` return the whole state, or use "
            "funcopt's stage of that name."
        ) from None
    if any(grad is None for grad in given):
        new = map_mirrors(functools.partial(_unless_idle, grads), grads, new, state)
    pairs = zip(pytrees.line_up(spec, updates, "updates"), given)
    return [_in_dtype(u, grad.dtype) for u, grad in pairs if grad is not None], new


def _unless_idle(grads: Tree, new: Tree, old: Tree) -> Tree:
    """A per-leaf field of the state, left as it was for each leaf with no gradient."""
    given, spec = pytrees.flatten(grads)
    rows = zip(given, *[pytrees.line_up(spec, slot, "state") for slot in (new, old)])
    return pytrees.unflatten(spec, [o if grad is None else n for grad, n, o in rows])


def _in_dtype(x: Any, dtype: Any) -> Any:
    """`x` in `dtype`, unless that would drop a fraction or an imaginary part."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    have, want = ([jnp.issubdtype(d, kind) for kind in kinds].index(True) for d in (x.dtype, dtype))
    return x.astype(dtype) if have <= want else x


def _in_jax(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except (TypeError, AttributeError) as error:
            error.add_note(f"from_optax calls `{name}` on JAX arrays. Write it with jax.numpy.")
            raise

    return call


@factory
def from_optax(optax_tx: Any) -> GradientTransformation:
    """An optax transformation as a stage on torch tensors, jitted by JAX.

    It goes in `chain`, `step` and `fuse` like any stage, and its state is a tree of tensors with
    optax's fields. Half-precision parameters reach it in float32. A leaf with no gradient reaches
    it as zeros, and then gets no update and keeps its state. Functions among the extras, such as
    `value_fn`, must be written in JAX, and each new one compiles again.

    It refuses DTensors, `torch.func` transforms, and inputs that require a gradient while grad
    mode is on. Under `torch.compile` it is a graph break.

    >>> import optax
    >>> tx, params = fo.interop.from_optax(optax.sgd(0.5)), {"w": torch.ones(2)}
    >>> fo.step(tx, params, params, tx.init(params))[0]
    {'w': tensor([0.5000, 0.5000])}
    """
    if isinstance(optax_tx, optax.MultiSteps):
        optax_tx = optax.GradientTransformationExtraArgs(optax_tx.init, optax_tx.update)
    if not isinstance(optax_tx, optax.GradientTransformation):
        if isinstance(optax_tx, GradientTransformation):
            remedy = "It is already a funcopt stage: use it as it is."
        else:
            remedy = "Pass one, such as optax.adam(1e-3)."
        raise TypeError(f"`optax_tx` is {optax_tx!r}, not an optax transformation. {remedy}")
    accumulates = _holds(optax_tx, optax.MultiSteps, optax.MultiStepsState, optax.ApplyEvery)
    guards = _holds(optax_tx, optax.ApplyIfFiniteState)
    return FromOptax(optax_tx, _jit(_init, optax_tx), _jit(_update, optax_tx), accumulates, guards)

"""Tensors to JAX arrays and back, by DLPack."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from funcopt._base import checks, compat, pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt.interop._containers import Path, plain


@functools.cache
def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def is_key(x: Any) -> bool:
    """Whether `x` is one of JAX's typed random keys."""
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def to_numpy(x: Tensor) -> np.ndarray:
    """A copy on the host."""
    return as_numpy(x).copy()


def as_numpy(x: Tensor) -> np.ndarray:
    """The values on the host, in the same memory if they are there already."""
    if x.is_floating_point() and x.dtype not in (torch.float16, torch.float32, torch.float64):
        bits = x.detach().resolve_neg().view(torch.int16 if x.element_size() == 2 else torch.int8)
        return bits.numpy(force=True).view(jax_dtype(x.dtype))
    return x.numpy(force=True)


def _obstacle(x: Tensor) -> str | None:
    if _layout.is_sharded(x):
        return "is a DTensor. Gather it with .full_tensor() first"
    if x.layout != torch.strided or x.is_nested:
        return "is not dense. Call .to_dense() on it, or pad it"
    if not compat.has_memory(x):
        return "has no memory: it is on the meta device, or being traced. Pass a real tensor"
    try:
        kept = jax.dtypes.canonicalize_dtype(jax_dtype(x.dtype))
    except TypeError:
        return f"is {x.dtype}, which JAX lacks. Cast it with .to()"
    if kept != jax_dtype(x.dtype):
        return (
            f"is {x.dtype}, which JAX would cut down to {kept}. Cast it with .to(torch.{kept}), or "
            "call jax.config.update('jax_enable_x64', True) first"
        )
    return None


def check_crosses(x: Tensor, name: str, path: Path) -> None:
    if (obstacle := _obstacle(x)) is not None:
        raise TypeError(f"{pytrees.describe(name, path)} {obstacle}.")


def _is_compact(x: Tensor) -> bool:
    """Whether `x` fills its memory in some order of its axes, which is all that XLA can read."""
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def array_of(x: Tensor, copy: bool = False) -> jax.Array:
    x = x.detach().resolve_conj().resolve_neg()
    if copy or not (x.is_contiguous() or _is_compact(x)):
        x = x.clone(memory_format=torch.contiguous_format)
    elif x.is_contiguous() and (1 in x.shape or 0 in x.shape):
        x = x.view(-1).view(x.shape)  # torch ignores the strides of such axes, but XLA does not
    return jax.dlpack.from_dlpack(x)


def tensor_of(x: jax.Array, copy: bool = False) -> Tensor:
    x = jax.random.key_data(x) if is_key(x) else x
    if len(x.devices()) > 1:
        x = jax.device_put(np.asarray(x), min(x.devices(), key=lambda device: device.id))
        copy = True  # the gathered values may be the array's own cached copy
    tensor = torch.from_dlpack(x)
    return tensor.clone() if copy else tensor


def check_concrete(x: jax.Array, name: str, path: Path) -> None:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(
            f"{pytrees.describe(name, path)} is being traced by JAX, and has no memory. Convert it "
            "outside jit, grad and vmap, or run the chain in JAX with to_optax."
        )
    if x.is_deleted():
        raise ValueError(
            f"{pytrees.describe(name, path)} was deleted or donated. Pass the array that the "
            "donating call returned."
        )


def to_jax(tree: Tree, *, copy: bool = False) -> Tree:
    """The tree with a JAX array for each tensor. Other leaves stay as they are.

    An array shares its tensor's memory if that is aligned and has no gaps, as with any fresh or
    transposed tensor. It then changes when torch writes there, as a donated step does. No autograd
    history crosses. A 64-bit leaf is an error unless JAX's `jax_enable_x64` is set.

    Args:
        tree: Any tree.
        copy: Give each array its own memory.

    >>> fo.interop.to_jax({"w": torch.ones(2), "frozen": None})
    {'w': Array([1., 1.], dtype=float32), 'frozen': None}
    """
    copy = checks.flag("copy", copy)

    def convert(path: Path, x: Any) -> Any:
        if isinstance(x, torch.nn.Module) or hasattr(x, "__next__"):
            raise TypeError(
                f"{pytrees.describe('tree', path)} is a {type(x).__name__}, not a tree of tensors. "
                "Pass dict(model.named_parameters()), or a list."
            )
        if not isinstance(x, Tensor):
            return x
        check_crosses(x, "tree", path)
        return array_of(x, copy)

    return plain(tree, convert)


def from_jax(tree: Tree, *, copy: bool = False) -> Tree:
    """The tree with a tensor for each JAX or NumPy array. Other leaves stay as they are.

    A tensor shares its JAX array's memory, so a donated step on it changes that array too. An
    array sharded over devices is gathered, a random key becomes its `uint32` words, and containers
    that only JAX knows, such as `nnx.State`, become dicts.

    Args:
        tree: Any JAX tree.
        copy: Give each tensor its own memory.

    >>> import jax.numpy as jnp
    >>> fo.interop.from_jax({"w": jnp.ones(2, jnp.bfloat16)})
    {'w': tensor([1., 1.], dtype=torch.bfloat16)}
    """
    copy = checks.flag("copy", copy)
    return plain(tree, lambda path, x: leaf_from_jax(x, "tree", path, copy))


def _torch_holds(dtype: np.dtype) -> bool:
    known = isinstance(getattr(torch, dtype.name, None), torch.dtype)
    return known and not (jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8)


def leaf_from_jax(x: Any, name: str, path: Path, copy: bool) -> Any:
    if not isinstance(x, (jax.Array, np.ndarray, np.generic)):
        return x
    if x.dtype == jax.dtypes.float0:
        return None
    if not is_key(x) and not _torch_holds(x.dtype):
        raise TypeError(
            f"{pytrees.describe(name, path)} is {x.dtype}, which cannot cross to torch. Cast it "
            "with .astype()."
        )
    if not isinstance(x, jax.Array):  # as jax.device_get and checkpoint readers give
        with jax.enable_x64(True):
            return tensor_of(jnp.asarray(x), copy=True)
    check_concrete(x, name, path)
    return tensor_of(x, copy)

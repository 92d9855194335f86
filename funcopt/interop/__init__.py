"""Crossing to and from JAX, optax and live torch optimizers.

All but `from_torch_optim` need JAX and optax: the `jax` extra.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from funcopt.interop._arrays import from_jax as from_jax, to_jax as to_jax
    from funcopt.interop._flax import load_flax as load_flax
    from funcopt.interop._from_optax import from_optax as from_optax
    from funcopt.interop._live import from_torch_optim as from_torch_optim
    from funcopt.interop._state import (
        state_from_optax as state_from_optax,
        state_to_optax as state_to_optax,
    )
    from funcopt.interop._to_optax import to_optax as to_optax


_HOMES = {
    "from_jax": "_arrays",
    "from_optax": "_from_optax",
    "from_torch_optim": "_live",
    "load_flax": "_flax",
    "state_from_optax": "_state",
    "state_to_optax": "_state",
    "to_jax": "_arrays",
    "to_optax": "_to_optax",
}

if not TYPE_CHECKING:
    __all__ = [*_HOMES]

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'funcopt.interop' has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("jax", "jaxlib", "optax"):
                raise
            raise ModuleNotFoundError(
                f"funcopt.interop.{name} needs JAX and optax. Install them with "
                "`pip install 'funcopt[jax]'`.",
                name=error.name,
            ) from error

    def __dir__() -> list[str]:
        return __all__

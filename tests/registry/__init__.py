"""Every stage, once. A line in a module of this package gets a stage every contract check.

Each module lists its `ENTRIES`. `tests/testing/` puts them through `check_transform` and runs
them beside optax; the sharding, checkpoint and JAX tests read them too, and so does the table in
docs/stages.md. Importing this package does not import JAX.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

import funcopt as fo

# What an entry may be exempt from.
CHECKS = (*fo.testing.CHECKS, "optax", "sharded", "to_optax")

# Names are in sorted order, so that JAX and funcopt number the leaves alike.
SHAPES = {"bias": (5,), "gain": (), "kernel": (3, 4, 2), "weight": (6, 5)}

# One entry for each way in which a stage uses the library. By default these stand for the rest in
# the checks that are slow: on ranks and devices, in JAX, and in C++ and Triton. A stage that needs
# something new of the engine, the sharding layer or the bridge gets a line here.
MECHANISMS = {
    "a per-element rule, with a mask and a schedule": "adamw:masked",
    "a norm of the whole tree": "chain",
    "a norm of each leaf": "lamb",
    "means along axes": "adafactor:factored",
    "maxima along axes": "sm3",
    "sums over the tree that feed a scalar state": "contrib.prodigy",
    "the loss as an extra": "polyak_sgd",
    "products of whole matrices": "contrib.muon",
    "a factorisation that is refreshed": "contrib.soap",
    "a stage run on projections": "contrib.galore",
    "a history of steps": "lbfgs:rate",
    "a line search": "scale_by_backtracking_linesearch",
    "derivatives of a user's loss": "contrib.sophia",
    "a user's function of the updates": "snapshot",
    "random draws": "noisy_sgd",
    "private noise": "privacy.add_noise",
    "routing by label": "partition",
    "hyperparameters in the state": "inject_hyperparams",
    "leaves joined in one vector": "flatten",
    "a window that branches": "accumulate:counted",
    "a window that does not branch": "MultiSteps",
    "a guard": "apply_if_finite",
    "a loss scale": "dynamic_loss_scale:around_a_window",
    "a second set of weights": "lookahead",
    "an average of the weights": "average_weights:after_a_window",
    "a carry": "compensate_rounding",
    "compact state": "compact",
}


class Call(NamedTuple):
    """One step, as `Entry.extras` sees it. Trees hold JAX arrays if `lib` is optax."""

    lib: Any
    step: int  # 0 first
    params: Any
    grads: Any
    loss: Callable[[Any], Any]  # of the parameters, in plain arithmetic


@dataclass(frozen=True)
class Entry:
    """A stage with one choice of hyperparameters.

    Attributes:
        name: The public name, then any variant after a colon: "adam", "adam:nesterov".
        build: Makes it from a library, funcopt or optax: `lambda lib: lib.adam(1e-2)`. It must
            pickle, so pass module-level functions to the stage, not lambdas.
        oracle: Makes the optax stage with the same updates, where `build(optax)` would not.
        extras: The keyword arguments of a step: `lambda call: {"value": call.loss(call.params)}`.
        steps: Enough to pass its warm-ups and switches.
        slack: Multiplies the tolerances, which are 1e-10 in float64 and 2e-5 in float32, relative
            to a leaf's largest element. Say why in a comment.
        shapes: The parameters, if it needs other than `SHAPES`.
        noise: The deviation of what is added to the loss's gradient. Line searches need 0.
        chains: Whether it may stand anywhere in a random chain. It is left out anyway if it has
            extras, slack or shapes, or is exempt from "optax".
        exempt: A reason, written for users, for each of `CHECKS` that does not apply. One for
            "optax" means that it has no oracle, and needs tests of its own.
    """

    name: str
    build: Callable[[Any], Any]
    oracle: Callable[[Any], Any] | None = None
    extras: Callable[[Call], dict[str, Any]] | None = None
    steps: int = 8
    slack: float = 1.0
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=lambda: SHAPES)
    noise: float = 0.5
    chains: bool = True
    exempt: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self):
        if unknown := set(self.exempt) - set(CHECKS):
            raise ValueError(f"{self.name} is exempt from {unknown}, which are not in {CHECKS}.")

    def __str__(self):
        return self.name

    def make(self, lib=fo):
        return (self.build if lib is fo or self.oracle is None else self.oracle)(lib)

    def tolerance(self, dtype):
        return self.slack * (1e-10 if dtype in (torch.float64, torch.complex128) else 2e-5)

    def params(self, dtype=torch.float32):
        return self._normal(0, dtype)

    def grads(self, params, step):
        """The gradient of `loss` at plain tensors, plus this step's noise."""
        noise = self._normal(1 + step, next(iter(params.values())).dtype)
        return {k: _slope(p) + self.noise * noise[k] for k, p in params.items()}

    def extra(self, params, grads, step, lib=fo):
        return self.extras(Call(lib, step, params, grads, loss)) if self.extras else {}

    def run(self, step, params, state, steps=None):
        """Yield `(params, state)` after each call of `step(params, grads, state, **extra)`."""
        for i in range(self.steps) if steps is None else steps:
            grads = self.grads(params, i)
            params, state = step(params, grads, state, **self.extra(params, grads, i))
            yield params, state

    def _normal(self, seed, dtype):
        rng = np.random.default_rng(seed)
        draws = {k: rng.normal(size=shape) for k, shape in self.shapes.items()}
        if dtype.is_complex:
            draws = {k: x + 0.25j * rng.normal(size=x.shape) for k, x in draws.items()}
        return {k: torch.tensor(x, dtype=dtype) for k, x in draws.items()}


def loss(params):
    """A smooth convex bowl, on torch tensors or JAX arrays."""
    return sum(((1 + (p - 0.5) ** 2) ** 0.5 + 0.25 * p**2).sum() for p in params.values())


def _slope(p):
    return (p - 0.5) / (1 + (p - 0.5) ** 2) ** 0.5 + 0.5 * p


@functools.cache
def _gathered():
    modules = sorted(module.name for module in pkgutil.iter_modules(__path__))
    found = [e for name in modules for e in importlib.import_module(f"{__name__}.{name}").ENTRIES]
    names = [entry.name for entry in found]
    assert len(set(names)) == len(names), {name for name in names if names.count(name) > 1}
    return tuple(found)


def entries(*checks):
    """The entries that are exempt from none of `checks`."""
    assert set(checks) <= set(CHECKS), checks
    return [entry for entry in _gathered() if not set(checks) & set(entry.exempt)]


def tiered(chosen, *always):
    """Parameters for pytest. Those named, or else `MECHANISMS`, run without --full too."""
    import pytest

    assert set(always) <= {entry.name for entry in chosen}, always
    always = always or MECHANISMS.values()
    return [
        pytest.param(entry, id=entry.name, marks=() if entry.name in always else pytest.mark.full)
        for entry in chosen
    ]

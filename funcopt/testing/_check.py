"""Running the checks, and reporting all that fail."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from funcopt._base import checks
from funcopt._base.pytrees import Tree
from funcopt._core.dispatch import eager
from funcopt._core.protocol import GradientTransformation, check_stage
from funcopt.testing import _eager, _paths
from funcopt.testing._trial import Trial, copied, normal_like
from funcopt.tree import _validate

_CHECKS = {
    "purity": _eager.purity,
    "state": _eager.state,
    "aliasing": _eager.aliasing,
    "none": _eager.none,
    "half": _eager.half,
    "complex": _eager.complex_,
    "device": _eager.device,
    "vmap": _paths.vmap,
    "derivatives": _paths.derivatives,
    "compile": _paths.compile_,
    "fuse": _paths.fuse,
    "pickle": _paths.pickle_,
    "checkpoint": _paths.checkpoint,
}
CHECKS = tuple(_CHECKS)
"""The names of the checks, in the order in which they run."""
_ON_THE_ENGINE = "vmap", "derivatives", "compile"


def check_transform(
    tx: GradientTransformation,
    params: Tree = None,
    *,
    grads: Callable[[Tree, int], Tree] | None = None,
    extras: Mapping[str, Any] | Callable[[Tree, Tree, int], Mapping[str, Any]] | None = None,
    steps: int = 3,
    skip: str | Iterable[str] = (),
    only: str | Iterable[str] = CHECKS,
    slack: float = 1.0,
    backend: str = "aot_eager",
) -> None:
    """Put a stage through the checks that every built-in stage passes.

    | Check | What must hold |
    |---|---|
    | `purity` | No input changes, and the same call gives the same result. |
    | `state` | The state is all tensors, and keeps its structure, dtypes and shapes. |
    | `aliasing` | No leaf of the state shares memory with anything. |
    | `none` | A None gradient gives a None update, and leaves that leaf's state alone. |
    | `half` | bfloat16 and float16 leaves step as float32 ones do. |
    | `complex` | Complex leaves keep their dtype and stay finite. |
    | `device` | No value is read on the host: it runs on the meta device. |
    | `vmap` | Two models under `vmap` step as each does alone. |
    | `derivatives` | `grad` and `jvp` through the steps equal finite differences. |
    | `compile` | `torch.compile(fullgraph=True)` gives the same values, and compiles once. |
    | `fuse` | `fuse` gives the same values, donated or not. |
    | `pickle` | A run goes on exactly after the stage and its state are pickled. |
    | `checkpoint` | A run goes on exactly after `state_dict` and `load_state_dict`. |

    `compile` and `fuse` take seconds, and the rest a fraction of one. The values to match are
    those of `funcopt.eager()`. Given `params` large enough to fuse, `vmap` and `derivatives` check
    the kernels.

    Args:
        tx: The stage or chain.
        params: Small parameters to run it on. By default, float32 leaves named "bias", "gain",
            "kernel" and "weight", with 1, 0, 3 and 2 dimensions.
        grads: `grads(params, step)`, counting from 0. By default, seeded normal draws.
        extras: The keyword arguments of each step, or `extras(params, grads, step)`.
        steps: How many steps to take: enough to pass any warm-up or switch.
        skip: Checks that do not apply.
        only: Run just these.
        slack: Multiplies the allowance for rounding, for an ill-conditioned formula.
        backend: The back end for `compile`. "inductor" also generates code, and is slower.

    Raises:
        AssertionError: With a line for each check that failed.

    >>> fo.testing.check_transform(fo.adam(0.1), skip=("compile", "fuse"))
    """
    skipped, chosen = _names("skip", skip), _names("only", only)
    if params is None:
        shapes = {"bias": (5,), "gain": (), "kernel": (3, 4, 2), "weight": (6, 5)}
        params = normal_like({name: torch.empty(shape) for name, shape in shapes.items()}, seed=0)
    _validate.parameters(params)
    trial = Trial(
        check_stage("tx", tx),
        copied(params),
        _random_gradients if grads is None else checks.function("grads", grads),
        extras if callable(extras) else lambda *_: extras or {},
        checks.integer("steps", steps, at_least=1),
        checks.number("slack", slack, above=0),
        backend,
    )
    failures: dict[str, Exception] = {}
    with torch.no_grad():
        trial.run()  # a stage that cannot step at all raises its own error, once
        for name in CHECKS:
            try:
                if name in chosen and name not in skipped:
                    (_CHECKS[name] if name in _ON_THE_ENGINE else eager()(_CHECKS[name]))(trial)
            except Exception as error:
                failures[name] = error
    if failures:
        lines = [f"- {name}: {_summary(error)}" for name, error in failures.items()]
        advice = f"If a check does not apply, pass skip={(*skipped, *failures)}."
        raise AssertionError("\n".join([f"{tx!r} fails:", *lines, advice])) from next(
            iter(failures.values())
        )


def _random_gradients(params: Tree, step: int) -> Tree:
    return normal_like(params, seed=100 + step)


def _names(argument: str, given: str | Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else given
    return [checks.choice(argument, name, CHECKS) for name in names]


def _summary(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if type(error) is AssertionError else f"{type(error).__name__}: {text}"

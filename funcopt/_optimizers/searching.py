"""Optimizers that use the value of the loss to size their steps."""

from typing import Any

from funcopt import _checks
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain, identity
from funcopt._core import GradientTransformation, check_stage, factory
from funcopt._linesearch.zoom import scale_by_zoom_linesearch
from funcopt._optimizers.everyday import sgd
from funcopt._transforms.lbfgs import scale_by_lbfgs
from funcopt._transforms.scaling import descend, scale
from funcopt._transforms.whole_tree import scale_by_polyak

_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


@factory
def lbfgs(
    learning_rate: ScalarOrSchedule | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | None = _ZOOM,
) -> GradientTransformation:
    """L-BFGS: the update is -η·rate·H·g, with H from `scale_by_lbfgs` and η from a line search.

    With a line search, each step takes the extras `value=`, `grad=` and `value_fn=`. Liu and
    Nocedal, "On the limited memory BFGS method for large scale optimization", 1989.

    Args:
        learning_rate: None means 1.
        memory_size: As for `scale_by_lbfgs`.
        scale_init_precond: As for `scale_by_lbfgs`.
        linesearch: By default `scale_by_zoom_linesearch(20, initial_guess_strategy="one")`. With
            None, η is 1.

    >>> def rosenbrock(p):
    ...     return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2
    >>> tx, p = fo.lbfgs(), torch.tensor([-1.2, 1.0])
    >>> state, value_and_grad = tx.init(p), fo.value_and_grad_from_state(rosenbrock)
    >>> for _ in range(45):
    ...     value, grad = value_and_grad(p, state=state)
    ...     p, state = fo.step(tx, p, grad, state, value=value, grad=grad, value_fn=rosenbrock)
    >>> torch.allclose(p, torch.ones(2), atol=1e-4)
    True
    """
    return chain(
        scale_by_lbfgs(memory_size, scale_init_precond),
        scale(-1.0) if learning_rate is None else descend(learning_rate),
        identity() if linesearch is None else check_stage("linesearch", linesearch),
    )


@factory
def polyak_sgd(
    max_learning_rate: Scalar = 1.0,
    scaling: ScalarOrSchedule = 1.0,
    f_min: Scalar = 0.0,
    eps: Scalar = 0.0,
    variant: str = "sps",
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """SGD with Polyak's step: -min((value - f_min) / (‖u‖² + eps), max_learning_rate)·u.

    u is scaling·g, and each step takes the loss as the extra `value=`. See `scale_by_polyak`.
    Loizou, Vaswani, Laradji and Lacoste-Julien, "Stochastic Polyak Step-size for SGD: An Adaptive
    Learning Rate for Fast Convergence", 2021.

    >>> tx, params = fo.polyak_sgd(), [torch.tensor([3.0])]  # the loss is p²
    >>> fo.step(tx, params, [torch.tensor([6.0])], tx.init(params), value=9.0)[0]
    [tensor([1.5000])]
    """
    return chain(
        sgd(_checks.rate("scaling", scaling)),
        scale_by_polyak(f_min, max_learning_rate, eps, variant, sharded_over=sharded_over),
    )

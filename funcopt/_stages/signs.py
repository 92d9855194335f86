"""Rules that keep only a sign: signSGD, Lion and Rprop."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.checks import Dtype, Fraction, NonNegative, Positive, Scalar, ScalarOrSchedule
from funcopt._base.numerics import moving_average, sign
from funcopt._core import Field, GradientTransformation, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.averaging import ema
from funcopt._stages.common import RESHAPES, PerElement, magnitudes
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import descend, scale


@frozen
class Sign(PerElement):
    properties = RESHAPES

    def update_leaf(self, grad: Tensor, param: Any, shared: Any) -> Any:
        return sign(grad)


@factory
def scale_by_sign() -> GradientTransformation:
    """Replace each element with its sign, g / |g|. Zero stays zero, and NaN stays NaN.

    Bernstein et al., "signSGD: Compressed Optimisation for Non-Convex Problems", 2018.

    >>> fo.scale_by_sign().update([torch.tensor([-3.0, 0.0, 0.5])], fo.EmptyState())[0]
    [tensor([-1.,  0.,  1.])]
    """
    return Sign()


@describe(count="counter")
class ScaleByLionState(NamedTuple):
    """The steps taken, and a moving average of the gradient."""

    count: Tensor  # type: ignore[assignment]
    mu: Any


@frozen
class Lion(PerElement):
    b1: Scalar
    b2: Scalar
    mu_dtype: torch.dtype | None
    mode: str
    smooth_beta: Scalar
    State = ScaleByLionState

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype

    def slot_decay(self, name: str) -> Scalar:
        return self.b2

    def shared(self, count: Any) -> Any:
        return self.smooth_beta

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, mu: Tensor) -> Any:
        blend = moving_average(mu, grad, self.b1)
        if self.mode == "smooth":
            update = torch.tanh(blend * shared)
        elif self.mode == "refined":
            update = blend / blend.abs().clamp_min(1)
        else:
            update = sign(blend)
        return update, moving_average(mu, grad, self.b2)


@factory
def scale_by_lion(
    b1: Fraction = 0.9,
    b2: Fraction = 0.99,
    mu_dtype: Dtype = None,
    *,
    mode: Annotated[
        Literal["hard", "smooth", "refined"], checks.one_of("hard", "smooth", "refined")
    ] = "hard",
    smooth_beta: Positive = 1.0,
) -> GradientTransformation:
    """Lion's direction: the sign of c = b1·m + (1 - b1)·g. Then m ← b2·m + (1 - b2)·g.

    Chen and others, "Symbolic Discovery of Optimization Algorithms", 2023.

    Args:
        b1: The weight of the momentum in the direction.
        b2: The decay of the momentum.
        mu_dtype: The dtype in which m is stored; by default the leaf's, but at least float32.
        mode: `"smooth"` gives tanh(smooth_beta·c) in place of the sign, and `"refined"` gives c
            clipped to [-1, 1].
        smooth_beta: The slope of the smooth sign at zero.

    >>> tx, grads = fo.scale_by_lion(), [torch.tensor([0.01, -5.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([ 1., -1.])]
    """
    return Lion(b1, b2, mu_dtype, mode, smooth_beta)


@describe(step_sizes=Field("slot", exact=True), prev_updates=Field("slot", exact=True))
class ScaleByRpropState(NamedTuple):
    """Each element's step size, and its last update."""

    step_sizes: Any
    prev_updates: Any


@frozen
class Rprop(PerElement):
    first: Scalar
    shrink: Scalar
    grow: Scalar
    smallest: Scalar
    largest: Scalar
    State = ScaleByRpropState
    needs_real = True

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        return magnitudes(param, self.first if name == "step_sizes" else 0.0)

    def shared(self, count: Any) -> Any:
        return self.shrink, self.grow, self.smallest, self.largest

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        (shrink, grow, smallest, largest), (size, previous) = shared, slots
        direction = sign(grad)
        agreement = direction * previous
        adapted = torch.where(agreement > 0, size * grow, size * shrink)
        size = torch.where(agreement == 0, size, adapted.clamp_min(smallest).clamp_max(largest))
        update = torch.where(agreement < 0, 0.0, size * direction)
        return update, size, update


@factory
def scale_by_rprop(
    learning_rate: Scalar,
    eta_minus: Annotated[Scalar, checks.within(above=0, at_most=1)] = 0.5,
    eta_plus: Annotated[Scalar, checks.within(at_least=1)] = 1.2,
    min_step_size: NonNegative = 1e-6,
    max_step_size: Scalar = 50.0,
) -> GradientTransformation:
    """Rprop's direction: the gradient's sign, times a step size that each element adapts.

    The size begins at `learning_rate`. It is multiplied by `eta_plus` while the sign holds, and by
    `eta_minus` when the sign flips, on which step the element stays still. The update is this
    step's, as in torch.optim; optax emits the step before's. Riedmiller and Braun, "A Direct
    Adaptive Method for Faster Backpropagation Learning: The RPROP Algorithm", 1993.

    >>> tx, grads = fo.scale_by_rprop(0.1), [torch.tensor([7.0])]
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> tx.update(grads, state)[0]
    [tensor([0.1200])]
    """
    if callable(learning_rate):
        raise TypeError(
            "`learning_rate` is only Rprop's first step size, so it cannot be a schedule. Pass a "
            "number, and chain scale_by_schedule after it."
        )
    floor = 0 if isinstance(min_step_size, Tensor) else min_step_size
    return Rprop(
        checks.non_negative("learning_rate", learning_rate),
        eta_minus,
        eta_plus,
        min_step_size,
        checks.number("max_step_size", max_step_size, at_least=floor, allow_inf=True),
    )


@factory
def sign_sgd(learning_rate: ScalarOrSchedule) -> GradientTransformation:
    """signSGD: the update is -rate·sign(g).

    Bernstein, Wang, Azizzadenesheli and Anandkumar, "signSGD: Compressed Optimisation for
    Non-Convex Problems", 2018.

    >>> tx, params = fo.sign_sgd(0.1), [torch.ones(2)]
    >>> fo.step(tx, params, [torch.tensor([7.0, -0.01])], tx.init(params))[0]
    [tensor([0.9000, 1.1000])]
    """
    return chain(scale_by_sign(), descend(learning_rate))


@factory
def signum(
    learning_rate: ScalarOrSchedule,
    beta: Fraction = 0.9,
    accumulator_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """Signum: the update is -rate·sign(m), where m ← beta·m + (1 - beta)·g.

    Bernstein, Wang, Azizzadenesheli and Anandkumar, "signSGD: Compressed Optimisation for
    Non-Convex Problems", 2018.

    >>> tx, params = fo.signum(0.1), [torch.ones(1)]
    >>> params, state = fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))
    >>> fo.step(tx, params, [torch.tensor([-1.0])], state)[0]
    [tensor([0.8000])]
    """
    average = ema(beta, False, accumulator_dtype)
    return chain(average, scale_by_sign(), descend(learning_rate))


@factory
def lion(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: torch.dtype | None = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Any = None,
) -> GradientTransformation:
    """Lion: the update is -rate·(sign(b1·m + (1 - b1)·g) + weight_decay·p). See `scale_by_lion`.

    It keeps one buffer to Adam's two. Its steps are larger, so it wants a smaller rate. Chen and
    others, "Symbolic Discovery of Optimization Algorithms", 2023.

    >>> tx, params = fo.lion(0.1, weight_decay=0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.8900])]
    """
    return chain(
        scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )


@factory
def rprop(
    learning_rate: Scalar,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 50.0,
) -> GradientTransformation:
    """Rprop: the update is -size·sign(g), with a size for each element. See `scale_by_rprop`.

    It suits full batches. Riedmiller and Braun, "A Direct Adaptive Method for Faster
    Backpropagation Learning: The RPROP Algorithm", 1993.

    >>> tx, params = fo.rprop(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    sizes = scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size)
    return chain(sizes, scale(-1.0))

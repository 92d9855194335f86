"""Muon: momentum, orthogonalised."""

import math
from dataclasses import field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import (
    Decay,
    Dtype,
    Flag,
    Group,
    NonNegative,
    PositiveInt,
    Rate,
    Scalar,
    ScalarOrSchedule,
)
from funcopt._base.numerics import moving_average
from funcopt._base.pytrees import Params, Updates
from funcopt._core import EmptyState, GradientTransformation, Stage, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.adam import adamw, corrected_mean, mean_weights
from funcopt._stages.common import PER_LEAF, PerElement, new_scalars, zero_slots
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.layouts import Matrices, by_name, matrices_of
from funcopt._stages.matrices import MatrixRule
from funcopt._stages.orthogonal import (
    PRECONDITIONINGS,
    STANDARD,
    coefficients_of,
    iteration_dtype,
    narrow_dtype,
    orthogonalized,
)
from funcopt._stages.scaling import descend
from funcopt._stages.wrappers.routing import routed


@describe(count="counter", ns_coeffs="shared")
class MuonState(NamedTuple):
    """The steps taken, each leaf's momentum, and the coefficients of the iteration."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    ns_coeffs: Tensor


class _MomentumState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    mu: Any


@frozen
class Momentum(PerElement):
    beta: Scalar
    mu_dtype: torch.dtype | None
    nesterov: bool
    debias: bool
    State = _MomentumState

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype

    def slot_decay(self, name: str) -> Scalar:
        return self.beta

    def shared(self, count: Tensor) -> Any:
        if self.debias:
            return mean_weights(self.beta, count, self.nesterov)
        return (self.beta, numerics.complement(self.beta)) if self.nesterov else (None, None)

    def update_leaf(self, grad: Tensor, param: None, shared: Any, mu: Tensor) -> Any:
        mu = moving_average(mu, grad, self.beta)
        return corrected_mean(mu, grad, shared), mu


@frozen
class Orthogonalize(MatrixRule):
    coefficients: Any  # a triple or a table of them, as numbers or as a tensor
    steps: int
    eps: Scalar
    adaptive: bool
    preconditioning: str
    dtype: torch.dtype | str | None
    usual: Any = field(default=None, kw_only=True, repr=False)  # the numbers, beside a tensor

    def rows(self, table: Any) -> list[Any]:
        if isinstance(table, Tensor):
            table = table.unbind() if table.ndim == 1 else [row.unbind() for row in table.unbind()]
        return list(table) if isinstance(table[0], tuple) else [table] * self.steps

    def shared(self, count: None) -> Any:
        steps = self.rows(self.coefficients)
        if self.usual is not None:
            usual = self.rows(self.usual)
            steps = [(*own, *usual[min(k, len(usual) - 1)]) for k, own in enumerate(steps)]
        return steps, self.eps

    def travels_as(self, leaf: Tensor) -> torch.dtype | None:
        """The dtype to which the gradient and the update are rounded. It has float32's range."""
        stays = narrow_dtype(self.dtype, leaf) is None or leaf.dtype == torch.float64
        return None if stays else torch.bfloat16

    def rounded(self, x: Tensor) -> Tensor:
        dtype = self.travels_as(x)
        return x if dtype is None else x.to(dtype).to(x.dtype)

    def orthogonal(self, grad: Tensor, shared: Any) -> Tensor:
        """The leaf's matrices, with their singular values near 1, perhaps in 16 bits."""
        (steps, eps), (fan_in, fan_out) = shared, self.layout.fans(grad.shape)
        on_rows = (fan_in <= fan_out) == self.layout.inputs_first
        matrices = self.layout.view(grad.to(self.travels_as(grad) or grad.dtype)).to(grad.dtype)
        dtype = narrow_dtype(self.dtype, grad)
        return orthogonalized(matrices, steps, self.preconditioning, eps, on_rows, dtype)

    def update_leaf(self, grad: Tensor, param: None, shared: Any) -> Tensor:
        if not grad.numel():
            return grad
        result = self.layout.restore(self.orthogonal(grad, shared), grad).to(grad.dtype)
        if self.adaptive:
            result = result * (self.rounded(grad).conj() * result).sum()
        return self.rounded(result)


@frozen
class Muon(Stage):
    coefficients: Any
    steps: int
    beta: Scalar
    eps: Scalar
    mu_dtype: torch.dtype | None
    nesterov: bool
    adaptive: bool
    preconditioning: str
    layout: Any
    group: Any
    dtype: torch.dtype | str | None
    debias: bool
    State = MuonState
    properties = PER_LEAF

    def _layout(self, tree: Params) -> Any:
        leaves, spec = pytrees.flatten(tree)
        found = matrices_of(self.layout, tree)
        for index, (leaf, axes) in enumerate(zip(leaves, found)):
            if axes is None and numerics.is_inexact(leaf):
                raise ValueError(
                    f"{pytrees.leaf_name('params', spec, index)} has shape {tuple(leaf.shape)} and "
                    "no dimension numbers, so it is no matrix. Give it `weight_dimension_numbers`, "
                    "or use contrib.muon, which leaves such leaves to Adam."
                )
        return pytrees.unflatten(spec, found)

    def init(self, params: Params) -> Any:
        self._layout(params)
        count, like = new_scalars(params, 0.0)
        coefficients = numerics.constants(self.coefficients, like.dtype, like.device)
        return self.State(count, zero_slots(params, self.mu_dtype), coefficients)

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        momentum = Momentum(self.beta, self.mu_dtype, self.nesterov, self.debias)
        directions, (count, mu) = momentum.update(updates, _MomentumState(state.count, state.mu))
        layout = self._layout(updates if params is None else params)
        usual = None if self.dtype is None else self.coefficients
        settings = self.steps, self.eps, self.adaptive, self.preconditioning, self.dtype
        rule = Orthogonalize(lambda _: layout, self.group, state.ns_coeffs, *settings, usual=usual)
        return rule.update(directions, EmptyState())[0], self.State(count, mu, state.ns_coeffs)


@factory
def scale_by_muon(
    ns_coeffs: Any = STANDARD,
    ns_steps: PositiveInt = 5,
    beta: Decay = 0.95,
    eps: NonNegative = 1e-8,
    mu_dtype: Dtype = None,
    *,
    nesterov: Flag = True,
    adaptive: Flag = False,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: Any = None,
    group: Group = None,
    ns_dtype: torch.dtype | str | None = None,
    debias: Flag = True,
) -> GradientTransformation:
    """Muon's direction: each matrix's momentum, with its singular values brought near 1.

    X starts as the bias-corrected momentum, scaled down, and each of `ns_steps` steps makes it
    (a + b·A + c·A²)·X, with A = X·Xᵀ. Each matrix of DTensors is worked on by one rank of its mesh.
    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

    Args:
        ns_coeffs: (a, b, c); a list of these, one a step, of which the last `ns_steps` are used; or
            the name `"standard"`, `"dion"` or `"polar_express"`. The last converges, so more steps
            bring the values closer to 1: Amsel et al., "The Polar Express", 2025.
        ns_steps: The steps of the iteration.
        beta: The decay of the momentum.
        eps: Added to the norm by which X is first divided.
        mu_dtype: The dtype in which the momentum is stored.
        nesterov: Look one step of momentum ahead.
        adaptive: Scale the result by its inner product with the momentum.
        preconditioning: How X is first scaled: by its `"frobenius"`, `"spectral"` or `"schatten"`
            4-norm, or with `"aol"`, row by row by the root of the sums of |A|.
        weight_dimension_numbers: A `MuonDimensionNumbers`, a tree of them, or a function of the
            parameters that returns either. Without it, every leaf must have two axes.
        group: Ranks that hold equal plain tensors, as under DDP. They share out the matrices.
        ns_dtype: The dtype of the products of real matrices, by default at least float32. `"auto"`
            is 16 bits where the leaf's device multiplies in them, and float32 elsewhere.
            `torch.float16` or `torch.bfloat16` rounds to that dtype on any device.
        debias: False leaves out the bias correction, as torch.optim.Muon does.

    >>> tx, grads = fo.contrib.scale_by_muon(), [torch.tensor([[10.0, 0.0], [0.0, 0.1]])]
    >>> tx.update(grads, tx.init(grads))[0][0].round(decimals=1)
    tensor([[0.7000, 0.0000],
            [0.0000, 0.7000]])
    """
    return Muon(
        coefficients_of(ns_coeffs, ns_steps),
        ns_steps,
        beta,
        eps,
        mu_dtype,
        nesterov,
        adaptive,
        checks.choice("preconditioning", preconditioning, PRECONDITIONINGS),
        by_name(weight_dimension_numbers),
        group,
        iteration_dtype(ns_dtype),
        debias,
    )


@frozen
class ScaleByShape(Stage):
    rms: Scalar | None
    layout: Any
    floor: float = 1.0
    State = EmptyState
    properties = PER_LEAF

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        def scaled(grad: Tensor, layout: Matrices) -> Tensor:
            fan_in, fan_out = layout.fans(grad.shape)
            if self.rms is None:
                return tree.scale(math.sqrt(max(self.floor, fan_out / max(fan_in, 1))), grad)
            return tree.scale(self.rms * math.sqrt(max(fan_in, fan_out)), grad)

        layout = pytrees.unflatten(pytrees.flatten(updates)[1], matrices_of(self.layout, updates))
        return tree.map(scaled, updates, layout), state


@factory
def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Decay = 0.9,
    adam_b2: Decay = 0.999,
    adam_eps_root: NonNegative = 0.0,
    adam_weight_decay: Rate = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: NonNegative | None = None,
    group: Any = None,
    ns_dtype: torch.dtype | str | None = None,
    debias: bool = True,
) -> GradientTransformation:
    """Muon for the matrices, and AdamW, with the `adam_` arguments, for the other leaves.

    A matrix's update is -rate·(√max(1, outputs / inputs)·X + weight_decay·p), where X comes from
    `scale_by_muon`, which explains most of the arguments. Jordan et al., "Muon: An optimizer for
    hidden layers in neural networks", 2024.

    Args:
        adam_learning_rate: By default, `learning_rate`.
        muon_weight_dimension_numbers: Pass `matrix_layout(model)`. By default, every leaf with two
            axes is a matrix with its outputs first. That takes embeddings and the head, which do
            better with AdamW, and leaves out convolutions. It may also be a mask, which limits the
            default to the leaves that it picks; a tree with a `MuonDimensionNumbers` for each
            matrix and None for the rest; or a function of the parameters that returns one.
        consistent_rms: Scale X by consistent_rms·√max(inputs, outputs) instead. At 0.2, Adam's rate
            suits both parts: Liu et al., "Muon is Scalable for LLM Training", 2025. None is
            torch.optim.Muon's `"original"` scaling, and 0.2 its `"match_rms_adamw"`.

    >>> tx, params = fo.contrib.muon(0.1), {"weight": torch.eye(2), "bias": torch.ones(2)}
    >>> fo.step(tx, params, params, tx.init(params))[0]["weight"].round(decimals=2)
    tensor([[0.8900, 0.0000],
            [0.0000, 0.8900]])
    """
    options: Any = {"nesterov": nesterov, "adaptive": adaptive, "preconditioning": preconditioning}
    options |= {"ns_dtype": ns_dtype, "debias": debias}
    matrices = chain(
        scale_by_muon(ns_coeffs, ns_steps, beta, eps, mu_dtype, group=group, **options),
        ScaleByShape(consistent_rms, None),
        add_decayed_weights(weight_decay, weight_decay_mask),
        descend(learning_rate),
    )
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    others = adamw(
        checks.rates("adam_learning_rate", rate),
        adam_b1,
        adam_b2,
        eps,
        adam_eps_root,
        mu_dtype,
        adam_weight_decay,
        nesterov=nesterov,
    )
    return routed("muon", matrices, others, muon_weight_dimension_numbers, "dimension_numbers")

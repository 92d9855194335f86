"""Muon: momentum, orthogonalised."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Scalar, ScalarOrSchedule
from funcopt._base.numerics import moving_average
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._core import (
    EmptyState,
    GradientTransformation,
    Properties,
    Rule,
    Stage,
    chain,
    describe,
)
from funcopt._core.combine import Chain, Partition
from funcopt._core.protocol import Context
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Visit
from funcopt._stages.adam import adamw, corrected_mean, mean_weights
from funcopt._stages.common import PER_LEAF, PerElement, new_scalars, other_axes, zero_slots
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.orthogonal import PRECONDITIONINGS, orthogonalized
from funcopt._stages.scaling import descend

STANDARD = (3.4445, -4.775, 2.0315)
PRESETS = {
    "standard": STANDARD,
    # Ahn et al., "Dion: Distributed Orthonormalized Updates", 2025
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


class MuonDimensionNumbers(NamedTuple):
    """The axes of a weight that make a matrix's inputs and its outputs. Others count matrices.

    The default fits `nn.Linear`. For `nn.Conv2d`, pass `reduction_axis=(1, 2, 3)`; for a stack of
    experts, `MuonDimensionNumbers(2, 1)`; and for Flax's layout, `MuonDimensionNumbers(0, 1)`.

    >>> numbers = {"conv": fo.contrib.MuonDimensionNumbers((1, 2, 3), 0), "bias": None}
    >>> tx = fo.contrib.muon(0.02, muon_weight_dimension_numbers=numbers)
    >>> state = tx.init({"conv": torch.ones(8, 3, 2, 2), "bias": torch.ones(8)})
    >>> fo.tree.get(state, "MuonState").mu["conv"].shape
    torch.Size([8, 3, 2, 2])
    """

    reduction_axis: Sequence[int] | int = 1
    output_axis: Sequence[int] | int = 0


@dataclass(frozen=True)
class _Axes:
    """Dimension numbers as one leaf of a tree."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def _as_leaves(node: Any) -> Any:
    if pytrees.is_named_tuple(node) and node._fields == MuonDimensionNumbers._fields:  # or optax's
        return _Axes(checks.axes("reduction_axis", node[0]), checks.axes("output_axis", node[1]))
    if node is None or isinstance(node, (_Axes, bool)):
        return node
    below = pytrees.children(node)
    if below is None:
        raise TypeError(
            f"The dimension numbers hold {node!r}. Give each weight a MuonDimensionNumbers, or "
            "None to leave it to Adam, or pass a mask."
        )
    return below[2]([_as_leaves(child) for child in below[1]])


def _by_default(x: Any) -> _Axes | None:
    return _Axes((1,), (0,)) if numerics.is_inexact(x) and x.ndim == 2 else None


def _axes_of(numbers: Any, tree: Tree) -> list[Any]:
    """Each leaf's axes, counted from the front, or None where `numbers` gives it none."""
    leaves, spec = pytrees.flatten(tree)
    if numbers is None:
        return [_by_default(x) for x in leaves]
    given = _as_leaves(numbers(tree) if callable(numbers) else numbers)
    found: list[Any] = []
    for index, axes in enumerate(pytrees.broadcast_prefix(given, tree, "dimension_numbers")):
        if not isinstance(axes, _Axes) or not numerics.is_inexact(leaves[index]):
            found.append(_by_default(leaves[index]) if axes is True else None)
            continue
        leaf = functools.partial(pytrees.leaf_name, "params", spec, index)
        both = (*axes.inputs, *axes.outputs)
        both = checks.axes_of_leaf("dimension_numbers", both, leaves[index], leaf)
        found.append(_Axes(both[: len(axes.inputs)], both[len(axes.inputs) :]))
    return found


def _fans(shape: Sequence[int], axes: _Axes) -> list[int]:
    return [math.prod([shape[axis] for axis in side]) for side in (axes.inputs, axes.outputs)]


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
    State = _MomentumState

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype

    def shared(self, count: Tensor) -> Any:
        return mean_weights(self.beta, count, self.nesterov)

    def update_leaf(self, grad: Tensor, param: None, shared: Any, mu: Tensor) -> Any:
        mu = moving_average(mu, grad, self.beta)
        return corrected_mean(mu, grad, shared), mu


@frozen
class Orthogonalize(Rule):
    axes: _Axes
    coefficients: Tensor
    steps: int
    eps: Scalar
    adaptive: bool
    preconditioning: str
    group: Any

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        return Properties(replicas=self.group)

    def shared(self, count: None) -> Any:
        rows = [self.coefficients] if self.coefficients.ndim == 1 else self.coefficients.unbind()
        triples = [row.unbind() for row in rows]
        return triples * self.steps if self.coefficients.ndim == 1 else triples, self.eps

    def update_leaf(self, grad: Tensor, param: None, shared: Any) -> Tensor:
        if not grad.numel():
            return grad
        (steps, eps), inputs, outputs = shared, self.axes.inputs, self.axes.outputs
        fan_in, fan_out = _fans(grad.shape, self.axes)
        # The two sides keep their order in memory, so that nothing is transposed.
        inputs_first = inputs <= outputs
        order = [*inputs, *outputs] if inputs_first else [*outputs, *inputs]
        order = [*other_axes(grad, *order), *order]
        arranged = grad.permute(order)
        batch = [-1] if grad.ndim > len(inputs) + len(outputs) else []
        matrices = arranged.reshape(*batch, *([fan_in, fan_out][:: 1 if inputs_first else -1]))
        on_rows = (fan_in <= fan_out) == inputs_first
        result = orthogonalized(matrices, steps, self.preconditioning, eps, on_rows)
        result = result.reshape(arranged.shape).permute([order.index(a) for a in range(len(order))])
        return result * (grad.conj() * result).sum() if self.adaptive else result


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
    numbers: Any
    group: Any
    State = MuonState
    properties = PER_LEAF

    def _axes(self, tree: Tree) -> list[Any]:
        leaves, spec = pytrees.flatten(tree)
        found = _axes_of(self.numbers, tree)
        for index, (leaf, axes) in enumerate(zip(leaves, found)):
            if axes is None and numerics.is_inexact(leaf):
                raise ValueError(
                    f"{pytrees.leaf_name('params', spec, index)} has shape {tuple(leaf.shape)} and "
                    "no dimension numbers, so it is no matrix. Give it `weight_dimension_numbers`, "
                    "or use contrib.muon, which leaves such leaves to Adam."
                )
        return found

    def init(self, params: Params) -> Any:
        self._axes(params)
        count, like = new_scalars(params, 0.0)
        coefficients = numerics.constants(self.coefficients, like.dtype, like.device)
        return self.State(count, zero_slots(params, self.mu_dtype), coefficients)

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        momentum = Momentum(self.beta, self.mu_dtype, self.nesterov)
        directions, (count, mu) = momentum.update(updates, _MomentumState(state.count, state.mu))
        leaves, spec = pytrees.flatten(directions)
        axes = self._axes(updates if params is None else params)
        for kind in {(a.inputs, a.outputs): a for a in axes if a is not None}.values():
            settings = self.steps, self.eps, self.adaptive, self.preconditioning, self.group
            rule = Orthogonalize(kind, state.ns_coeffs, *settings)
            alike = [x if a is not None and a == kind else None for x, a in zip(leaves, axes)]
            leaves = pytrees.overlay(rule.update(alike, EmptyState())[0], leaves)
        return pytrees.unflatten(spec, leaves), self.State(count, mu, state.ns_coeffs)


def _coefficients(given: Any, steps: int) -> Any:
    """One triple for every step, or a triple for each."""
    if isinstance(given, str):
        given = PRESETS[checks.choice("ns_coeffs", given, tuple(PRESETS))]
    given = given.tolist() if hasattr(given, "tolist") else given

    def triple(values: Any) -> tuple[float, ...]:
        if not isinstance(values, (tuple, list)) or len(values) != 3:
            raise ValueError(
                f"`ns_coeffs` is {given!r}. Pass three numbers, a list of such triples, or one of "
                f"{', '.join(map(repr, PRESETS))}."
            )
        return tuple([checks.number("ns_coeffs", value) for value in values])

    if isinstance(given, (tuple, list)) and given and isinstance(given[0], (tuple, list)):
        return tuple([triple(values) for values in given])[-steps:]
    return triple(given)


@factory
def scale_by_muon(
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: Any = None,
    group: Any = None,
) -> GradientTransformation:
    """Muon's direction: each matrix's momentum, with its singular values brought near 1.

    X starts as the bias-corrected momentum, scaled down, and each of `ns_steps` steps makes it
    (a + b·A + c·A²)·X, with A = X·Xᵀ. Each matrix of DTensors is worked on by one rank of its mesh.
    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

    Args:
        ns_coeffs: (a, b, c); a list of these, one a step, of which the last `ns_steps` are used; or
            the name `"standard"` or `"dion"`.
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

    >>> tx, grads = fo.contrib.scale_by_muon(), [torch.tensor([[10.0, 0.0], [0.0, 0.1]])]
    >>> tx.update(grads, tx.init(grads))[0][0].round(decimals=1)
    tensor([[0.7000, 0.0000],
            [0.0000, 0.7000]])
    """
    steps = checks.integer("ns_steps", ns_steps, at_least=1)
    return Muon(
        _coefficients(ns_coeffs, steps),
        steps,
        checks.decay("beta", beta),
        checks.non_negative("eps", eps),
        checks.dtype("mu_dtype", mu_dtype),
        checks.flag("nesterov", nesterov),
        checks.flag("adaptive", adaptive),
        checks.choice("preconditioning", preconditioning, PRECONDITIONINGS),
        weight_dimension_numbers,
        checks.process_group("group", group),
    )


@frozen
class ScaleByShape(Stage):
    rms: Scalar | None
    numbers: Any
    State = EmptyState
    properties = PER_LEAF

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        def scaled(grad: Tensor, axes: _Axes) -> Tensor:
            fan_in, fan_out = _fans(grad.shape, axes)
            if self.rms is None:
                return tree.scale(math.sqrt(max(1, fan_out / max(fan_in, 1))), grad)
            return tree.scale(self.rms * math.sqrt(max(fan_in, fan_out)), grad)

        axes = pytrees.unflatten(pytrees.flatten(updates)[1], _axes_of(self.numbers, updates))
        return tree.map(scaled, updates, axes), state


def _with_numbers(stage: Any, numbers: Any) -> Any:
    if hasattr(stage, "inner"):  # a wrapper was put round each stage of the chain
        return replace(stage, inner=_with_numbers(stage.inner, numbers))
    return replace(stage, numbers=numbers)


@frozen
class MuonAndAdam(Partition):
    """Its `labels` are the dimension numbers, which are worked out on the whole tree."""

    def _for(self, tree: Tree) -> Partition:
        spec, axes = pytrees.flatten(tree)[1], _axes_of(self.labels, tree)
        numbers = pytrees.unflatten(spec, axes)
        labels = pytrees.unflatten(spec, ["adam" if a is None else "muon" for a in axes])
        matrices: Any = self.stages[0]
        # As functions, since torch.compile cannot ask whether a dict that it built is callable.
        shaped = [_with_numbers(stage, lambda _: numbers) for stage in matrices.stages[:2]]
        stages = Chain((*shaped, *matrices.stages[2:])), self.stages[1]
        return Partition(stages, self.names, lambda _: labels)

    def _turns(self, params: Tree) -> list[list[Visit]]:
        return super()._turns(None) if params is None else self._for(params)._turns(params)

    def _init(self, params: Tree) -> Tree:
        return self._for(params)._init(params)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return self._for(updates if params is None else params)._update(updates, state, params, ctx)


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
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Scalar | None = None,
    group: Any = None,
) -> GradientTransformation:
    """Muon for the matrices, and AdamW, with the `adam_` arguments, for the other leaves.

    A matrix's update is -rate·(√max(1, outputs / inputs)·X + weight_decay·p), where X comes from
    `scale_by_muon`, which explains most of the arguments. Jordan et al., "Muon: An optimizer for
    hidden layers in neural networks", 2024.

    Args:
        adam_learning_rate: By default, `learning_rate`.
        muon_weight_dimension_numbers: A tree, or a function of the parameters that returns one,
            with a `MuonDimensionNumbers` for each matrix and None for each leaf that AdamW takes.
            By default, every leaf with two axes is a matrix with its outputs first. That includes
            embeddings, which usually do better with AdamW: a mask, such as `~match("embed.*")`,
            limits the default to the leaves that it picks.
        consistent_rms: Scale X by consistent_rms·√max(inputs, outputs) instead. At 0.2, Adam's rate
            suits both parts: Liu et al., "Muon is Scalable for LLM Training", 2025.

    >>> tx, params = fo.contrib.muon(0.1), {"weight": torch.eye(2), "bias": torch.ones(2)}
    >>> fo.step(tx, params, params, tx.init(params))[0]["weight"].round(decimals=2)
    tensor([[0.8900, 0.0000],
            [0.0000, 0.8900]])
    """
    if consistent_rms is not None:
        consistent_rms = checks.non_negative("consistent_rms", consistent_rms)
    options: Any = {"nesterov": nesterov, "adaptive": adaptive, "preconditioning": preconditioning}
    matrices = chain(
        scale_by_muon(ns_coeffs, ns_steps, beta, eps, mu_dtype, group=group, **options),
        ScaleByShape(consistent_rms, None),
        add_decayed_weights(weight_decay, weight_decay_mask),
        descend(learning_rate),
    )
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    others = adamw(
        checks.rate("adam_learning_rate", rate),
        checks.decay("adam_b1", adam_b1),
        checks.decay("adam_b2", adam_b2),
        eps,
        checks.non_negative("adam_eps_root", adam_eps_root),
        mu_dtype,
        checks.rate("adam_weight_decay", adam_weight_decay),
        nesterov=nesterov,
    )
    return MuonAndAdam((matrices, others), ("muon", "adam"), muon_weight_dimension_numbers)

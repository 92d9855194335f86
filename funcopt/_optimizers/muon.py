"""Muon: momentum, orthogonalised."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _numerics, _shaped, _trees, _validate
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import Chain, Partition, chain
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen
from funcopt._descriptions import describe
from funcopt._optimizers.everyday import adamw
from funcopt._sharding import groups as _groups
from funcopt._transforms.blocks import scaled_by_leaf, zero_slots
from funcopt._transforms.decay import add_decayed_weights
from funcopt._transforms.orthogonal import PRECONDITIONINGS, orthogonalized
from funcopt._transforms.scaling import descend
from funcopt._transforms.units import check_axes
from funcopt._trees import Tree
from funcopt._wrapper import Visit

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
    if _trees.is_named_tuple(node) and node._fields == MuonDimensionNumbers._fields:  # or optax's
        return _Axes(check_axes("reduction_axis", node[0]), check_axes("output_axis", node[1]))
    if node is None or isinstance(node, (_Axes, bool)):
        return node
    below = _trees.children(node)
    if below is None:
        raise TypeError(
            f"The dimension numbers hold {node!r}. Give each weight a MuonDimensionNumbers, or "
            "None to leave it to Adam, or pass a mask."
        )
    return below[2]([_as_leaves(child) for child in below[1]])


def _by_default(x: Any) -> _Axes | None:
    return _Axes((1,), (0,)) if _numerics.is_inexact(x) and x.ndim == 2 else None


def _axes_of(numbers: Any, tree: Tree) -> list[Any]:
    """Each leaf's axes, counted from the front, or None where `numbers` gives it none."""
    leaves, spec = _trees.flatten(tree)
    if numbers is None:
        return [_by_default(x) for x in leaves]
    given = _as_leaves(numbers(tree) if callable(numbers) else numbers)
    found: list[Any] = []
    for index, axes in enumerate(_trees.broadcast_prefix(given, tree, "dimension_numbers")):
        if not isinstance(axes, _Axes) or not _numerics.is_inexact(leaves[index]):
            found.append(_by_default(leaves[index]) if axes is True else None)
            continue
        leaf = functools.partial(_trees.leaf_name, "params", spec, index)
        both = (*axes.inputs, *axes.outputs)
        both = _shaped.resolved_axes(both, leaves[index], "dimension_numbers", leaf)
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


@frozen
class Muon(BaseStage):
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

    def _axes(self, tree: Tree) -> list[Any]:
        leaves, spec = _trees.flatten(tree)
        found = _axes_of(self.numbers, tree)
        for index, (leaf, axes) in enumerate(zip(leaves, found)):
            if axes is None and _numerics.is_inexact(leaf):
                raise ValueError(
                    f"{_trees.leaf_name('params', spec, index)} has shape {tuple(leaf.shape)} and "
                    "no dimension numbers, so it is no matrix. Give it `weight_dimension_numbers`, "
                    "or use contrib.muon, which leaves such leaves to Adam."
                )
        return found

    def _init(self, params: Tree) -> Tree:
        self._axes(params)
        leaves = _trees.leaves(params)
        dtype, device = _numerics.record_dtype(leaves), _numerics.device_of(leaves)
        coefficients = _leafwise.constants(self.coefficients, dtype, device)
        mu = zero_slots(params, self.mu_dtype)
        return self.State(_numerics.zero_count(device), mu, coefficients)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        mu = _validate.slots(state, "mu", grads, spec)
        count = _numerics.safe_increment(state.count)
        of_mu = 1 / _numerics.bias_correction(self.beta, count)
        of_grad = (1 - self.beta) * of_mu
        if self.nesterov:
            of_mu = self.beta / _numerics.bias_correction(self.beta, count + 1.0)

        def momentum(grad: Tensor, old: Tensor) -> list[Tensor]:
            new = _numerics.moving_average(_numerics.cast(old, grad.dtype), grad, self.beta)
            ahead = new * _numerics.beside(of_mu, grad)
            ahead = _numerics.add_scaled(ahead, of_grad, grad) if self.nesterov else ahead
            return [ahead, _numerics.cast(new, old.dtype)]

        directions, new_mu = _leafwise.map_rows(momentum, 2, grads, mu)
        (steps,) = _shaped.map_whole(
            self._orthogonal,
            [0],
            directions,
            shared=(state.ns_coeffs, self.eps),
            settings=self._axes(updates if params is None else params),
            group=self.group,
        )
        new_mu = _trees.unflatten(spec, _leafwise.overlay(new_mu, mu))
        return _trees.unflatten(spec, steps), self.State(count, new_mu, state.ns_coeffs)

    def _orthogonal(self, shared: Any, axes: _Axes, stack: Tensor) -> list[Tensor]:
        if stack.numel() == 0:
            return [stack]
        coefficients, eps = [_numerics.beside(x, stack) for x in shared]
        steps = [coefficients] * self.steps if coefficients.ndim == 1 else coefficients.unbind()
        fan_in, fan_out = _fans(stack.shape[1:], axes)
        # The two sides keep their order in memory, so that nothing is transposed.
        inputs_first = axes.inputs <= axes.outputs
        sides = [*axes.inputs, *axes.outputs] if inputs_first else [*axes.outputs, *axes.inputs]
        order = [axis + 1 for axis in sides]
        order = [*_shaped.other_axes(stack, *order), *order]
        arranged = stack.permute(order)
        matrices = arranged.reshape(-1, *([fan_in, fan_out][:: 1 if inputs_first else -1]))
        on_rows = (fan_in <= fan_out) == inputs_first
        result = orthogonalized(matrices, steps, self.preconditioning, eps, on_rows)
        result = result.reshape(arranged.shape).permute([order.index(a) for a in range(len(order))])
        if self.adaptive:
            result = result * (stack.conj() * result).sum(
                _shaped.other_axes(stack, 0), keepdim=True
            )
        return [_numerics.cast(result, stack.dtype)]


def _coefficients(given: Any, steps: int) -> Any:
    """One triple for every step, or a triple for each."""
    if isinstance(given, str):
        given = PRESETS[_checks.choice("ns_coeffs", given, tuple(PRESETS))]
    given = given.tolist() if hasattr(given, "tolist") else given

    def triple(values: Any) -> tuple[float, ...]:
        if not isinstance(values, (tuple, list)) or len(values) != 3:
            raise ValueError(
                f"`ns_coeffs` is {given!r}. Pass three numbers, a list of such triples, or one of "
                f"{', '.join(map(repr, PRESETS))}."
            )
        return tuple([_checks.number("ns_coeffs", value) for value in values])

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
    steps = _checks.integer("ns_steps", ns_steps, at_least=1)
    return Muon(
        _coefficients(ns_coeffs, steps),
        steps,
        _checks.decay("beta", beta),
        _checks.non_negative("eps", eps),
        _checks.dtype("mu_dtype", mu_dtype),
        _checks.flag("nesterov", nesterov),
        _checks.flag("adaptive", adaptive),
        _checks.choice("preconditioning", preconditioning, PRECONDITIONINGS),
        weight_dimension_numbers,
        _groups.check_group("group", group),
    )


@frozen
class ScaleByShape(BaseStage):
    rms: Scalar | None
    numbers: Any

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        fans = [
            [1, 1] if axes is None else _fans(grad.shape, axes)
            for grad, axes in zip(grads, _axes_of(self.numbers, updates))
        ]
        sizes = [max(1, o / max(i, 1)) if self.rms is None else max(i, o) for i, o in fans]
        device = _numerics.device_of(grads)
        dtype = _numerics.widest_dtype(device)
        factors = _leafwise.constants([math.sqrt(size) for size in sizes], dtype, device)
        factors = factors if self.rms is None else factors * self.rms
        return _trees.unflatten(spec, scaled_by_leaf(grads, factors)), state


@frozen
class MuonAndAdam(Partition):
    """Its `labels` are the dimension numbers, which are worked out on the whole tree."""

    def _for(self, tree: Tree) -> Partition:
        spec, axes = _trees.flatten(tree)[1], _axes_of(self.labels, tree)
        numbers = _trees.unflatten(spec, axes)
        labels = _trees.unflatten(spec, ["adam" if a is None else "muon" for a in axes])
        matrices: Any = self.stages[0]
        # As functions, since torch.compile cannot ask whether a dict that it built is callable.
        shaped = [replace(stage, numbers=lambda _: numbers) for stage in matrices.stages[:2]]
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
        consistent_rms = _checks.non_negative("consistent_rms", consistent_rms)
    options: Any = {"nesterov": nesterov, "adaptive": adaptive, "preconditioning": preconditioning}
    matrices = chain(
        scale_by_muon(ns_coeffs, ns_steps, beta, eps, mu_dtype, group=group, **options),
        ScaleByShape(consistent_rms, None),
        add_decayed_weights(weight_decay, weight_decay_mask),
        descend(learning_rate),
    )
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    others = adamw(
        _checks.rate("adam_learning_rate", rate),
        _checks.decay("adam_b1", adam_b1),
        _checks.decay("adam_b2", adam_b2),
        eps,
        _checks.non_negative("adam_eps_root", adam_eps_root),
        mu_dtype,
        _checks.rate("adam_weight_decay", adam_weight_decay),
        nesterov=nesterov,
    )
    return MuonAndAdam((matrices, others), ("muon", "adam"), muon_weight_dimension_numbers)

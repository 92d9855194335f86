"""GaLore: running an optimizer on a low-rank projection of each matrix's gradient."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import PositiveInt, Real, Scalar, ScalarOrSchedule
from funcopt._base.pytrees import Tree
from funcopt._core import Field, GradientTransformation, Rule, chain, cond, describe
from funcopt._core.protocol import Context
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Visit, Wrapper, repacked_visits
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.common import PER_LEAF, slot_tree, statistic
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.scaling import descend
from funcopt._stages.wrappers.stepping import first_state, stepping_stage


class GaLoreDimensionNumbers(NamedTuple):
    """The axes of a weight that make a matrix's inputs and its outputs. They must be all of them.

    The default fits `nn.Linear`. For `nn.Conv2d`, pass `reduction_axis=(1, 2, 3)`, and for Flax's
    layout, `GaLoreDimensionNumbers(0, 1)`.

    >>> numbers = {"conv": fo.contrib.GaLoreDimensionNumbers((1, 2, 3), 0), "bias": None}
    >>> tx = fo.contrib.scale_by_galore(rank=2, weight_dimension_numbers=numbers)
    >>> tx.init({"conv": torch.ones(8, 3, 2, 2), "bias": torch.ones(8)}).projector["conv"].shape
    torch.Size([12, 2])
    """

    reduction_axis: Sequence[int] | int = 1
    output_axis: Sequence[int] | int = 0


@describe(
    count=Field("counter", on_cpu=True),
    base_optimizer_state="inner",
    projector=Field("slot", exact=True),
)
class GaLoreState(NamedTuple):
    """The steps taken, on the CPU, the base optimizer's state, and each matrix's projector.

    A leaf that is not projected has a projector of shape (0, 0).
    """

    count: Tensor  # type: ignore[assignment]
    base_optimizer_state: Any
    projector: Any


@dataclass(frozen=True)
class _Sides:
    """Dimension numbers as one leaf of a tree."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def sizes(self, x: Tensor) -> list[int]:
        return [math.prod([x.shape[axis] for axis in side]) for side in (self.inputs, self.outputs)]


def _as_leaves(node: Any) -> Any:
    if pytrees.is_named_tuple(node) and node._fields == GaLoreDimensionNumbers._fields:
        return _Sides(checks.axes("reduction_axis", node[0]), checks.axes("output_axis", node[1]))
    if node is None or isinstance(node, bool):
        return node
    below = pytrees.children(node)
    if below is None:
        raise TypeError(
            f"`weight_dimension_numbers` holds {node!r}. Give each weight a "
            "GaLoreDimensionNumbers, or None to leave it whole, or pass a mask."
        )
    return below[2]([_as_leaves(child) for child in below[1]])


def _sides_of(numbers: Any, tree: Tree) -> list[Any]:
    """Each leaf's axes, counted from the front, or None for a leaf that is not projected."""
    name, (leaves, spec) = "weight_dimension_numbers", pytrees.flatten(tree)
    given = True if numbers is None else _as_leaves(numbers(tree) if callable(numbers) else numbers)
    found: list[Any] = []
    for index, (x, sides) in enumerate(zip(leaves, pytrees.broadcast_prefix(given, tree, name))):
        if not numerics.is_inexact(x) or (isinstance(given, _Sides) and x.ndim < 2):
            found.append(None)
        elif not isinstance(sides, _Sides):
            found.append(_Sides((1,), (0,)) if sides and x.ndim == 2 else None)
        else:
            leaf = functools.partial(pytrees.leaf_name, "params", spec, index)
            axes = checks.axes_of_leaf(name, (*sides.inputs, *sides.outputs), x, leaf)
            if len(axes) < x.ndim:
                raise ValueError(
                    f"{leaf()} has shape {tuple(x.shape)}, but `{name}` names only its axes "
                    f"{axes}. Make each axis an input or an output, or give the leaf None."
                )
            found.append(_Sides(axes[: len(sides.inputs)], axes[len(sides.inputs) :]))
    return found


@describe(low=Field("slot", whole=True))
class _Factors(NamedTuple):
    """A rule's update has its leaf's shape, so the projection passes through a slot."""

    projector: Any
    low: Any


@frozen
class Factored(Rule):
    """A rule on matrices of inputs by outputs, whose longer side is the projected one."""

    sides: _Sides
    rank: int
    State = _Factors
    needs_real = True

    def __repr__(self) -> str:
        return "galore"

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        rows, columns = self.sides.sizes(param)
        rank = min(self.rank, rows, columns)
        if name == "projector":
            return statistic(param, max(rows, columns), rank)
        return statistic(param, *((rank, columns) if rows >= columns else (rows, rank)))


def _leading_vectors(tall: Tensor, rank: int) -> Tensor:
    """Left singular vectors. Solvers differ in signs, so each one's largest entry is made positive.

    An SVD raises on a NaN, even in a step that a guard will skip.
    """
    vectors = torch.linalg.svd(tall.nan_to_num(0, 0, 0), full_matrices=False).U
    vectors = vectors[:, :rank] if rank < vectors.shape[1] else vectors
    lean = vectors.amax(0, keepdim=True) + vectors.amin(0, keepdim=True)
    # In the order that a checkpoint loads, since a product's rounding depends on it.
    return torch.where(lean < 0, -vectors, vectors).clone(memory_format=torch.contiguous_format)


@frozen
class Project(Factored):
    refreshes: bool

    def update_leaf(self, grad: Tensor, param: None, _: None, basis: Tensor, low: Tensor) -> Any:
        rows, columns = self.sides.sizes(grad)
        matrix = grad.permute([*self.sides.inputs, *self.sides.outputs]).reshape(rows, columns)
        if self.refreshes and grad.numel():
            basis = _leading_vectors(matrix if rows >= columns else matrix.t(), self.rank)
        return grad, basis, basis.t() @ matrix if rows >= columns else matrix @ basis


@frozen
class ProjectBack(Factored):
    scale: Scalar

    def shared(self, count: None) -> Scalar:
        return self.scale

    def update_leaf(self, grad: Tensor, param: None, scale: Any, basis: Tensor, low: Tensor) -> Any:
        rows, columns = self.sides.sizes(grad)
        matrix = basis @ low if rows >= columns else low @ basis.t()
        order = [*self.sides.inputs, *self.sides.outputs]
        arranged = matrix.reshape([grad.shape[axis] for axis in order])
        update = arranged.permute([order.index(axis) for axis in range(grad.ndim)])
        return update * scale, basis, low


def _by_sides(sides: list[Any], leaves: list[Any]) -> list[tuple[_Sides, list[Any]]]:
    """Each choice of axes, and the column with only the leaves that have it."""
    kinds = {(x.inputs, x.outputs): x for x in sides if x is not None}.values()
    return [
        (kind, [x if own is not None and own == kind else None for x, own in zip(leaves, sides)])
        for kind in kinds
    ]


def _merged(spec: Any, new: Tree, old: list[Any], taken: list[Any]) -> list[Any]:
    news = pytrees.line_up(spec, new, "state")
    return [y if mark is None else x for x, y, mark in zip(news, old, taken)]


@frozen
class GaLore(Wrapper):
    inner: GradientTransformation
    rank: int
    gap: int
    scale: Scalar
    numbers: Any
    State = GaLoreState
    _before = _after = PER_LEAF

    def _turns(self, params: Tree) -> list[list[Visit]]:
        return [repacked_visits(self.inner)]

    def _init(self, params: Tree) -> Tree:
        lows, spec = pytrees.flatten(params)
        bases = pytrees.line_up(spec, slot_tree(lambda p: statistic(p, 0, 0), params), "state")
        for kind, alike in _by_sides(_sides_of(self.numbers, params), lows):
            made = Factored(kind, self.rank)._init(pytrees.unflatten(spec, alike))
            bases = _merged(spec, made.projector, bases, alike)
            lows = _merged(spec, made.low, lows, alike)
        inner = first_state(self.inner, pytrees.unflatten(spec, lows), "galore")
        return self.State(numerics.zero_count("cpu"), inner, pytrees.unflatten(spec, bases))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = pytrees.flatten(updates)
        groups = _by_sides(_sides_of(self.numbers, updates if params is None else params), grads)

        # The gradients come back too, which shows a compiled `cond` that it works on DTensors.
        def project(refreshes: bool) -> tuple[Tree, Tree, Tree]:
            bases, lows, seen = state.projector, grads, []
            for kind, alike in groups:
                rule = Project(kind, self.rank, refreshes)
                blanks = [None if x is None else rule.init_slot("low", x) for x in alike]
                given = _Factors(bases, pytrees.unflatten(spec, blanks))
                same, (bases, low) = ctx.run(rule, pytrees.unflatten(spec, alike), given, None)
                lows = _merged(spec, low, lows, alike)
                seen.append(same)
            return bases, pytrees.unflatten(spec, lows), seen

        is_due = state.count % self.gap == 0
        bases, lows, _ = cond(is_due, lambda: project(True), lambda: project(False))
        steps, inner = ctx.run(self.inner, lows, state.base_optimizer_state, None)
        moves = pytrees.leaves(steps)
        for kind, alike in groups:
            rule = ProjectBack(kind, self.rank, self.scale)
            full, _ = ctx.run(rule, pytrees.unflatten(spec, alike), _Factors(bases, steps), None)
            moves = _merged(spec, full, moves, alike)
        count = numerics.safe_increment(state.count)
        return pytrees.unflatten(spec, moves), self.State(count, inner, bases)


@factory
def scale_by_galore(
    rank: PositiveInt = 128,
    update_proj_gap: PositiveInt = 200,
    scale: Real = 1.0,
    base_optimizer: GradientTransformation | None = None,
    weight_dimension_numbers: Any = None,
) -> GradientTransformation:
    """GaLore's direction: scale·P·base(Pᵀ·G), so that the base optimizer's state is small.

    P holds the leading singular vectors of the gradient G along its longer side, or along the
    inputs if G is square. Other leaves go to the base optimizer whole, and are not scaled. Zhao et
    al., "GaLore: Memory-Efficient LLM Training by Gradient Low-Rank Projection", 2024.

    A matrix with no gradient at a refresh keeps its P, which is zero before the first. Each matrix
    of DTensors is worked on by one rank of its mesh, and its small state is whole on all of them.

    Args:
        rank: The columns of P, at most.
        update_proj_gap: The steps from one SVD to the next. The first step takes one.
        scale: Multiplies the updates of the projected leaves.
        base_optimizer: A stage that does not read the parameters; by default `scale_by_adam()`.
        weight_dimension_numbers: A `GaLoreDimensionNumbers` for all leaves with two axes or more; a
            tree of them, with None for a leaf to keep whole; or a function of the parameters that
            returns one. By default every leaf with two axes is a matrix with its outputs first. A
            mask, such as `~match("embed.*")`, limits the default to the leaves that it picks.

    >>> tx = fo.contrib.scale_by_galore(rank=1, base_optimizer=fo.identity())
    >>> grads = [torch.tensor([[3.0, 0.0], [0.0, 1.0]])]
    >>> tx.update(grads, tx.init(grads))[0][0].abs()
    tensor([[3., 0.],
            [0., 0.]])
    """
    base = scale_by_adam() if base_optimizer is None else base_optimizer
    inner = stepping_stage("base_optimizer", base, "galore")
    if any([getattr(stage, "needs_params", False) for stage in inner._walk()]):
        raise ValueError(
            f"`base_optimizer` is {inner!r}, which reads the parameters, but it gets only their "
            "gradients' projections. Pass a stage such as scale_by_adam(), and give a weight decay "
            "to galore itself."
        )
    if not callable(weight_dimension_numbers):
        _as_leaves(weight_dimension_numbers)
    return GaLore(inner, rank, update_proj_gap, scale, weight_dimension_numbers)


@factory
def galore(
    learning_rate: ScalarOrSchedule,
    rank: int = 128,
    update_proj_gap: int = 200,
    scale: Scalar = 1.0,
    base_optimizer: GradientTransformation | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    weight_dimension_numbers: Any = None,
) -> GradientTransformation:
    """GaLore: the update is -rate·(scale·P·base(Pᵀ·G) + weight_decay·p).

    `mask` picks the leaves to decay, and `scale_by_galore` explains the other arguments. Zhao et
    al., "GaLore: Memory-Efficient LLM Training by Gradient Low-Rank Projection", 2024.

    >>> state = fo.contrib.galore(1e-3, rank=4).init({"weight": torch.zeros(64, 256)})
    >>> fo.tree.get(state, "projector")["weight"].shape, fo.tree.get(state, "mu")["weight"].shape
    (torch.Size([256, 4]), torch.Size([4, 64]))
    """
    return chain(
        scale_by_galore(rank, update_proj_gap, scale, base_optimizer, weight_dimension_numbers),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )

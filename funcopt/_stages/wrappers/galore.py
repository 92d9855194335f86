"""GaLore: running an optimizer on a low-rank projection of each matrix's gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.checks import PositiveInt, Real, Scalar, ScalarOrSchedule
from funcopt._base.pytrees import Tree
from funcopt._core import Field, GradientTransformation, chain, cond, describe
from funcopt._core.protocol import Context
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Visit, Wrapper, repacked_visits
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.common import PER_LEAF, slot_tree, statistic
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.layouts import MatrixAxes, as_leaves, by_name, matrices_of
from funcopt._stages.matrices import MatrixRule
from funcopt._stages.refreshes import REFRESHED, needs_of, stamps_like, stamps_optional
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


@stamps_optional(like="projector")
@describe(
    count=Field("counter", on_cpu=True),
    base_optimizer_state="inner",
    projector=Field("slot", exact=True),
    refreshed=REFRESHED,
)
class GaLoreState(NamedTuple):
    """The steps taken, on the CPU, the base optimizer's state, and each matrix's projector.

    `refreshed` has the step of each one's last SVD. A leaf that is not projected has a projector
    of shape (0, 0).
    """

    count: Tensor  # type: ignore[assignment]
    base_optimizer_state: Any
    projector: Any
    refreshed: Any


_NAME = "weight_dimension_numbers"


def _layout_of(numbers: Any, tree: Tree) -> list[Any]:
    """Each leaf's `Matrices`, which are just one, or None for a leaf that is not projected."""
    leaves, spec = pytrees.flatten(tree)
    is_tree = isinstance(numbers, dict) or not callable(numbers)  # Dynamo cannot ask a dict
    given = True if numbers is None else as_leaves(numbers if is_tree else numbers(tree), _NAME)
    if isinstance(given, MatrixAxes):
        given = pytrees.unflatten(spec, [x is not None and x.ndim > 1 and given for x in leaves])
    found = matrices_of(lambda _: given, tree, _NAME)
    for index, (x, own) in enumerate(zip(leaves, found)):
        if own is not None and not own.is_plain(x) and len(own.shape(x.shape)) > 2:
            raise ValueError(
                f"{pytrees.leaf_name('params', spec, index)} has shape {tuple(x.shape)}, but "
                f"`{_NAME}` names only its axes {own.inputs + own.outputs}, or cuts it into "
                "blocks. Make each whole axis an input or an output, or give the leaf None."
            )
    return found


@describe(low=Field("slot", whole=True))
class _Factors(NamedTuple):
    """A rule's update has its leaf's shape, so the projection passes through a slot."""

    projector: Any
    low: Any


@frozen
class Factored(MatrixRule):
    """A rule on matrices of inputs by outputs, whose longer side is the projected one."""

    rank: int
    State = _Factors
    needs_real = True

    def __repr__(self) -> str:
        return "galore"

    def blank(self, name: str, fans: tuple[int, int], like: Tensor) -> Tensor:
        (rows, columns), rank = fans, min(self.rank, *fans)
        if name == "projector":
            return statistic(like, max(rows, columns), rank)
        return statistic(like, *((rank, columns) if rows >= columns else (rows, rank)))

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        return self.blank(name, self.layout.fans(param.shape), param)

    def turned(self, matrix: Tensor) -> Tensor:
        return matrix if self.layout.inputs_first else matrix.t()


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
    due: Any = None  # a flag for each leaf, and in a leaf's copy, its own

    def flags_of(self, index: int) -> dict[str, Any]:
        return {} if self.due is None else {"due": self.due[index]}

    def update_leaf(self, grad: Tensor, param: None, _: None, old: Tensor, low: Tensor) -> Any:
        matrix = self.turned(self.layout.view(grad))
        is_tall = matrix.shape[0] >= matrix.shape[1]

        def refresh() -> Tensor:
            return _leading_vectors(matrix if is_tall else matrix.t(), self.rank)

        basis = cond(self.due, refresh, lambda: old)
        return grad, basis, basis.t() @ matrix if is_tall else matrix @ basis


@frozen
class ProjectBack(Factored):
    scale: Scalar

    def shared(self, count: None) -> Scalar:
        return self.scale

    def update_leaf(self, grad: Tensor, param: None, scale: Any, basis: Tensor, low: Tensor) -> Any:
        rows, columns = self.layout.fans(grad.shape)
        matrix = basis @ low if rows >= columns else low @ basis.t()
        return self.layout.restore(self.turned(matrix), grad) * scale, basis, low


def _only(leaves: list[Any], layout: list[Any]) -> list[Any]:
    return [None if own is None else x for x, own in zip(leaves, layout)]


def _merged(spec: Any, new: Tree, old: Tree, taken: list[Any]) -> Tree:
    news, olds = [pytrees.line_up(spec, x, "state") for x in (new, old)]
    return pytrees.unflatten(spec, pytrees.overlay(_only(news, taken), olds))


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
        leaves, spec = pytrees.flatten(params)
        found = _layout_of(self.numbers, params)
        layout, matrices = [pytrees.unflatten(spec, x) for x in (found, _only(leaves, found))]
        made = Project(lambda _: layout, None, self.rank)._init(matrices)
        unused = slot_tree(lambda p: statistic(p, 0, 0), params)
        bases = _merged(spec, made.projector, unused, found)
        inner = first_state(self.inner, _merged(spec, made.low, params, found), "galore")
        return self.State(numerics.zero_count("cpu"), inner, bases, stamps_like(bases))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = pytrees.flatten(updates)
        found = _only(_layout_of(self.numbers, updates if params is None else params), grads)
        layout, matrices = [pytrees.unflatten(spec, x) for x in (found, _only(grads, found))]
        needs = needs_of(matrices, state.refreshed, state.count, self.gap)
        rule = Project(lambda _: layout, None, self.rank, needs.due)
        blanks = [own and rule.blank("low", own.fans(x.shape), x) for x, own in zip(grads, found)]
        given = _Factors(state.projector, pytrees.unflatten(spec, blanks))
        _, (bases, lows) = ctx.run(rule, matrices, given, None)
        lows = _merged(spec, lows, updates, found)
        steps, inner = ctx.run(self.inner, lows, state.base_optimizer_state, None)
        back = ProjectBack(lambda _: layout, None, self.rank, self.scale)
        moves, _ = ctx.run(back, matrices, _Factors(bases, steps), None)
        count = numerics.safe_increment(state.count)
        return _merged(spec, moves, steps, found), self.State(count, inner, bases, needs.refreshed)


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

    Each matrix of DTensors is worked on by one rank of its mesh, and its small state is whole on
    all of them.

    Args:
        rank: The columns of P, at most.
        update_proj_gap: The steps from one SVD to the next. The first step takes one. A matrix
            that has no gradient then takes it at its next gradient.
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
        as_leaves(weight_dimension_numbers, _NAME)
    return GaLore(inner, rank, update_proj_gap, scale, by_name(weight_dimension_numbers))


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

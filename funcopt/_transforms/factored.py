"""Second moments in less memory than the leaf: Adafactor's factors and SM3's covers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _numerics, _shaped, _statistics, _trees, _validate
from funcopt._checks import Scalar
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen, slot_tree
from funcopt._descriptions import describe
from funcopt._leafwise import Column
from funcopt._numerics import add_product, cast, moving_average, real_dtype, safe_sqrt
from funcopt._transforms.blocks import zero_slots
from funcopt._trees import Spec, Tree


def _statistic(param: Tensor, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=real_dtype(param.dtype), device=param.device)


def _moment(param: Tensor) -> Tensor:
    return torch.zeros_like(param, dtype=real_dtype(param.dtype))


def _check_statistics(
    field: str, spec: Spec, index: int, found: Any, shapes: Any, grad: Any
) -> None:
    have = [(tuple(x.shape), x.dtype) for x in _trees.leaves(found) if isinstance(x, Tensor)]
    need = [(shape, real_dtype(grad.dtype)) for shape in shapes]
    if have != need:
        raise _validate.slot_error(field, spec, index, (f"holds {have}", f"needs {need}"))


@describe(count="counter")
class FactoredState(NamedTuple):
    """The steps taken, and each leaf's second moment: as two factors, or else whole in `v`.

    The fields that a leaf does not use hold one zero. The factors are whole on every rank.
    """

    count: Tensor  # type: ignore[assignment]
    v_row: Any
    v_col: Any
    v: Any


def _decayed(weights: Any, old: Tensor) -> Tensor:
    """A moving average of |g|² + eps, less this step's |g|². An infinite one stays so."""
    of_old, floor = _numerics.beside(weights[0], old), _numerics.beside(weights[2], old)
    return torch.addcmul(floor, old, of_old)


def _averaged(weights: Any, mean: Tensor, old: Tensor) -> Tensor:
    """The moving average of a float64 mean, which may fit in `old` only once it is weighted."""
    of_new = _numerics.beside(weights[1], old)
    return cast(torch.addcmul(_decayed(weights, old), mean, of_new), old.dtype)


def _row_scale(row: Tensor, total: Tensor) -> Tensor:
    """√(mean / row), or 0 once any row has overflowed."""
    mean = cast(total * (total.numel() / max(row.numel(), 1)), row.dtype)
    return safe_sqrt(mean).masked_fill(mean == math.inf, 0) / safe_sqrt(row)


def _inverse_root(x: Tensor) -> Tensor:
    return safe_sqrt(x).reciprocal()


def _scaled(grads: Column, axes: Sequence[Any], rows: Column, columns: Column) -> list[Any]:
    """g / √v, from v's two factors."""
    along = [pair and (pair[1] - (pair[1] > pair[0]),) for pair in axes]  # a row's long axis
    (sums,) = _statistics.totals(lambda _, row: row, "sum", 1, [(a,) for a in along], rows)
    scales = (
        _leafwise.map_elements(_row_scale, rows, _statistics.for_shards(sums, along, rows)),
        _leafwise.map_elements(_inverse_root, columns),
    )
    by_leaf = [
        _statistics.for_shards(scale, [pair and (pair[k],) for pair in axes], grads)
        for k, scale in enumerate(scales)
    ]
    return _leafwise.map_elements(lambda g, row, column: g * row * column, grads, *by_leaf)


@frozen
class FactoredRms(BaseStage):
    factored: bool
    decay_rate: Scalar
    step_offset: int
    min_size: int
    eps: Scalar
    decay_fn: Callable[..., Any] | None
    State = FactoredState

    @property
    def _calls_user_code(self) -> bool:
        return self.decay_fn is not None

    def _axes(self, x: Any) -> tuple[int, int] | None:
        """The longest axis, which `v_row` lacks, and the next, which `v_col` lacks."""
        if x is None or not self.factored or x.ndim < 2:
            return None
        longest, second = (1, 0) if x.shape[1] >= x.shape[0] else (0, 1)
        for axis in range(2, x.ndim):  # Dynamo cannot sort sizes that vary
            if x.shape[axis] >= x.shape[longest]:
                longest, second = axis, longest
            elif x.shape[axis] >= x.shape[second]:
                second = axis
        return (longest, second) if x.shape[second] >= max(self.min_size, 1) else None

    def _init(self, params: Tree) -> Tree:
        def factor(which: int, param: Tensor) -> Tensor:
            axes = self._axes(param)
            return _statistic(
                param, *((1,) if axes is None else _statistics.without(param.shape, (axes[which],)))
            )

        return self.State(
            _numerics.zero_count(_numerics.device_of(_trees.leaves(params))),
            slot_tree(lambda p: factor(0, p), params),
            slot_tree(lambda p: factor(1, p), params),
            slot_tree(lambda p: _moment(p) if self._axes(p) is None else _statistic(p, 1), params),
        )

    def _decay(self, count: Tensor) -> Tensor:
        last = torch.iinfo(count.dtype).max + min(self.step_offset, 0)  # or the step would wrap
        step = count.clamp(self.step_offset, last) - self.step_offset if self.step_offset else count
        if self.decay_fn is None:
            return 1 - (_numerics.widen(step) + 1) ** -self.decay_rate
        decay_fn, dtype, device = self.decay_fn, _numerics.widest_dtype(count.device), count.device
        return _leafwise.as_written(
            "decay_rate_fn is a user's function",
            lambda step: _numerics.as_scalar(decay_fn(step, self.decay_rate), dtype, device),
            step,
        )

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        axes = [self._axes(g) for g in grads]
        large = [None if pair is None else g for g, pair in zip(grads, axes)]
        small = [g if pair is None else None for g, pair in zip(grads, axes)]
        v = _validate.slots(state, "v", small, spec)
        rows, columns = [_trees.line_up(spec, x, "state") for x in (state.v_row, state.v_col)]
        for index, (grad, pair) in enumerate(zip(grads, axes)):
            for field, old, axis in zip(("v_row", "v_col"), (rows, columns), pair or ()):
                shape = _statistics.without(grad.shape, (axis,))
                _check_statistics(field, spec, index, old[index], [shape], grad)
        decay, dtype = self._decay(state.count), _numerics.record_dtype(grads)
        weights = [weight.to(dtype) for weight in (decay, 1 - decay, (1 - decay) * self.eps)]
        large = _shaped.settled(large, large if params is None else _trees.leaves(params))
        ways = [pair and ((pair[0],), (pair[1],)) for pair in axes]
        means = _statistics.totals(lambda _, g: _numerics.squares(g), "mean", 2, ways, large)
        new_rows, new_columns = [
            _leafwise.map_elements(functools.partial(_averaged, weights), mean, old)
            for mean, old in zip(means, (rows, columns))
        ]
        scaled = _scaled(large, axes, new_rows, new_columns)

        def unfactored(grad: Tensor, old: Tensor) -> list[Tensor]:
            new = add_product(_decayed(weights, old), weights[1], grad, grad)
            return [grad / safe_sqrt(new), new]

        others, new_v = _leafwise.map_rows(unfactored, 2, small, v)
        return _trees.unflatten(spec, _leafwise.overlay(scaled, others)), self.State(
            _numerics.safe_increment(state.count),
            _trees.unflatten(spec, _leafwise.overlay(new_rows, rows)),
            _trees.unflatten(spec, _leafwise.overlay(new_columns, columns)),
            _trees.unflatten(spec, _leafwise.overlay(new_v, v)),
        )


@factory
def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: Scalar = 0.8,
    step_offset: int = 0,
    min_dim_size_to_factor: int = 128,
    epsilon: Scalar = 1e-30,
    decay_rate_fn: Callable[..., Any] | None = None,
) -> GradientTransformation:
    """Adafactor's direction: g / √v, where v = R·C / mean(R) is kept as its two factors.

    R and C are moving averages of the mean of |g|² + epsilon along each of a leaf's two longest
    axes. Their decay at step t is 1 - t^(-decay_rate). Shazeer and Stern, "Adafactor: Adaptive
    Learning Rates with Sublinear Memory Cost", 2018.

    Args:
        factored: False keeps v whole for every leaf.
        decay_rate: The exponent in the decay.
        step_offset: Steps to take off t, which stays at least 1.
        min_dim_size_to_factor: A leaf is factored if two of its axes are at least this long.
        epsilon: Added to each squared gradient.
        decay_rate_fn: `(t - 1, decay_rate) -> decay`, in place of the formula above.

    >>> tx, grads = fo.scale_by_factored_rms(), [torch.full((128, 256), 3.0)]
    >>> updates, state = tx.update(grads, tx.init(grads))
    >>> updates[0].mean(), state.v_row[0].shape, state.v_col[0].shape
    (tensor(1.), torch.Size([128]), torch.Size([256]))
    """
    return FactoredRms(
        _checks.flag("factored", factored),
        _checks.non_negative("decay_rate", decay_rate),
        _checks.integer("step_offset", step_offset),
        _checks.integer("min_dim_size_to_factor", min_dim_size_to_factor, at_least=0),
        _checks.non_negative("epsilon", epsilon),
        None if decay_rate_fn is None else _checks.function("decay_rate_fn", decay_rate_fn),
    )


class ScaleBySM3State(NamedTuple):
    """For each leaf, a list of accumulators with one for each axis, and its momentum.

    The accumulators of a leaf of two axes or more are whole on every rank.
    """

    mu: Any
    nu: Any


def _accumulated(weights: Any, grad: Tensor, *covers: Any) -> Tensor:
    """Each element's new sum of squares, from the least of the accumulators that cover it."""
    least = functools.reduce(torch.minimum, [x for x in covers if x is not None])
    of_new, of_old = weights
    return add_product(least * _numerics.beside(of_old, grad), of_new, grad, grad)


@frozen
class SM3(BaseStage):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    State = ScaleBySM3State

    def _init(self, params: Tree) -> Tree:
        def covers(param: Tensor) -> list[Tensor]:
            return (
                [_statistic(param, n) for n in param.shape] if param.ndim > 1 else [_moment(param)]
            )

        return self.State(slot_tree(covers, params), zero_slots(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        nu = _validate.slots(state, "nu", grads, spec)
        mu = _trees.line_up(spec, state.mu, "state")
        for index, grad in enumerate(grads):
            if grad is not None:
                shapes = [(n,) for n in grad.shape] or [()]
                _check_statistics("mu", spec, index, mu[index], shapes, grad)
        flat = [g if g is not None and g.ndim < 2 else None for g in grads]
        wide = _shaped.settled([g if f is None else None for g, f in zip(grads, flat)], nu)
        width = max([g.ndim for g in wide if g is not None], default=1)
        olds = [
            [m[axis] if g is not None and axis < g.ndim else None for g, m in zip(wide, mu)]
            for axis in range(width)
        ]
        ways = [
            [] if g is None else [_shaped.other_axes(g, a) for a in range(g.ndim)] for g in wide
        ]
        covers = [
            _statistics.for_shards(old, reduced, wide)
            for old, reduced in zip(olds, _leafwise.columns_of(ways, width))
        ]
        weights = (1 - self.b2 + (self.b2 == 1), self.b2)  # b2 = 1 means a plain sum

        def on_leaf(grad: Tensor, old: Tensor, *covers: Any) -> list[Tensor]:
            total = _accumulated(weights, grad, *covers)
            step = grad / safe_sqrt(total + _numerics.beside(self.eps, total))
            new = moving_average(old, step, self.b1)
            return [new, new.clone(), total]

        maxima = _statistics.totals(_accumulated, "max", width, ways, wide, *covers, shared=weights)
        news = [
            _leafwise.map_elements(lambda x, old: x.to(old.dtype, copy=True), *pair)
            for pair in zip(maxima, olds)
        ]
        of_wide = _leafwise.map_rows(lambda *row: on_leaf(*row)[:2], 2, wide, nu, *covers)
        sums = [None if g is None else m[0] for g, m in zip(flat, mu)]
        *of_flat, totals = _leafwise.map_rows(on_leaf, 3, flat, nu, sums)
        steps, new_nu = [_leafwise.overlay(*pair) for pair in zip(of_wide, of_flat)]
        new_mu = [
            [x for x in found if x is not None] or old for old, *found in zip(mu, totals, *news)
        ]
        return _trees.unflatten(spec, steps), self.State(
            _trees.unflatten(spec, new_mu), _trees.unflatten(spec, _leafwise.overlay(new_nu, nu))
        )


@factory
def scale_by_sm3(b1: Scalar = 0.9, b2: Scalar = 1.0, eps: Scalar = 1e-8) -> GradientTransformation:
    """SM3's direction: a moving average, with decay b1, of g / √(s + eps).

    A leaf keeps one accumulator for each index of each axis. s is |g|² plus the least of those that
    cover the element, and each accumulator becomes the greatest s that it covers. With b2 below 1,
    the two terms of s are weighted 1 - b2 and b2. Anil, Gupta, Koren and Singer, "Memory-Efficient
    Adaptive Optimization", 2019.

    >>> tx, grads = fo.scale_by_sm3(), [torch.tensor([[1.0, 2.0], [3.0, 0.0]])]
    >>> tx.update(grads, tx.init(grads))[1].mu
    [[tensor([4., 9.]), tensor([9., 4.])]]
    """
    return SM3(
        _checks.number("b1", b1, at_least=0, at_most=1),
        _checks.number("b2", b2, at_least=0, at_most=1),
        _checks.non_negative("eps", eps),
    )

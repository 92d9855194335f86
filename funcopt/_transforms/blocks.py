"""Scaling each leaf, or block, by a function of its own norms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _norms, _numerics, _shaped, _stalls, _trees, _validate
from funcopt._checks import Scalar
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen, slot_tree
from funcopt._descriptions import describe
from funcopt._leafwise import Column
from funcopt._properties import CONTRACTS
from funcopt._transforms.clipping import shrink_factor
from funcopt._transforms.scaling import in_range
from funcopt._trees import Tree


def weights_for(grads: Column, params: Tree) -> list[Any]:
    """The parameters that have gradients, and None for the others."""
    return [None if g is None else p for g, p in zip(grads, _trees.leaves(params))]


def zero_slots(params: Tree, dtype: torch.dtype | None = None, *, real: bool = False) -> Tree:
    """A field of zeros like the parameters; by default in their dtypes, but at least float32."""

    def zeros(p: Tensor) -> Tensor:
        kept = _numerics.real_dtype(p.dtype) if real else _numerics.stored_dtype(p, dtype)
        return torch.zeros_like(p, dtype=kept)

    return slot_tree(zeros, params)


def at_least(x: Tensor, floor: Scalar) -> Tensor:
    return x.clamp_min(_numerics.moved(floor, x.device) if isinstance(floor, Tensor) else floor)


def _leaf_rms(column: Column) -> Tensor:
    totals = _norms.leaf_totals(_numerics.squares, "sum", column)
    sizes = [1 if x is None else max(x.numel(), 1) for x in column]
    return _norms.root(totals / _leafwise.constants(sizes, totals.dtype, totals.device))


def times(update: Tensor, factor: Tensor) -> Tensor:
    return update * _numerics.beside(factor, update)


def scaled_by_leaf(grads: Column, factors: Tensor) -> list[Any]:
    return _leafwise.map_elements(times, grads, _leafwise.per_leaf(factors))


def scaled_by_ratios(grads: Column, ratios: Tensor) -> list[Any]:
    """`scaled_by_leaf`, for factors that may be out of float32's range."""
    for part in in_range(ratios):
        grads = scaled_by_leaf(grads, part)
    return list(grads)


class BlockScale(BaseStage):
    """A stage with no state that multiplies each leaf by its own factor."""

    _scaled = staticmethod(scaled_by_leaf)

    def factors(self, grads: Column, weights: Column) -> Tensor:
        raise NotImplementedError

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        factors = self.factors(grads, weights_for(grads, params) if self.needs_params else [])
        return _trees.unflatten(spec, self._scaled(grads, factors)), state


@frozen
class TrustRatio(BlockScale):
    min_norm: Scalar
    coefficient: Scalar
    eps: Scalar
    needs_params = True
    _scaled = staticmethod(scaled_by_ratios)  # type: ignore[assignment]

    def factors(self, grads: Column, weights: Column) -> Tensor:
        of_weight = at_least(_norms.leaf_norms(weights), self.min_norm)
        of_update = at_least(_norms.leaf_norms(grads), self.min_norm)
        zero = (of_weight == 0) | (of_update == 0)
        ratio = self.coefficient * of_weight / (of_update + self.eps).masked_fill(zero, 1)
        return ratio.masked_fill(zero, 1)


@factory
def scale_by_trust_ratio(
    min_norm: Scalar = 0.0, trust_coefficient: Scalar = 1.0, eps: Scalar = 0.0
) -> GradientTransformation:
    """Scale each leaf's update u by trust_coefficient·‖p‖ / (‖u‖ + eps), or by 1 if a norm is 0.

    Both norms are first raised to `min_norm`. You et al., "Large Batch Optimization for Deep
    Learning: Training BERT in 76 minutes", 2020.

    >>> grads, params = [torch.tensor([3.0, 4.0])], [torch.tensor([0.0, 10.0])]
    >>> fo.scale_by_trust_ratio().update(grads, fo.EmptyState(), params)[0]
    [tensor([6., 8.])]
    """
    return TrustRatio(
        _checks.non_negative("min_norm", min_norm),
        _checks.non_negative("trust_coefficient", trust_coefficient),
        _checks.non_negative("eps", eps),
    )


@frozen
class ClipByBlockRms(BlockScale):
    threshold: Scalar
    properties = CONTRACTS

    def factors(self, grads: Column, weights: Column) -> Tensor:
        return shrink_factor(_leaf_rms(grads), self.threshold)


@factory
def clip_by_block_rms(threshold: Scalar) -> GradientTransformation:
    """Scale each leaf's update u by min(1, threshold / rms(u)).

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018.

    >>> fo.clip_by_block_rms(1.0).update([torch.tensor([1.0, 7.0])], fo.EmptyState())[0]
    [tensor([0.2000, 1.4000])]
    """
    return ClipByBlockRms(_checks.number("threshold", threshold, at_least=0, allow_inf=True))


@frozen
class ParamScale(BlockScale):
    min_scale: Scalar
    rms: bool
    needs_params = True

    def factors(self, grads: Column, weights: Column) -> Tensor:
        size = _leaf_rms(weights) if self.rms else _norms.leaf_norms(weights)
        return at_least(size, self.min_scale)


@factory
def scale_by_param_block_norm(min_scale: Scalar = 1e-3) -> GradientTransformation:
    """Scale each leaf's update by max(‖p‖, min_scale).

    >>> params = [torch.tensor([3.0, 4.0])]
    >>> fo.scale_by_param_block_norm().update([torch.ones(2)], fo.EmptyState(), params)[0]
    [tensor([5., 5.])]
    """
    return ParamScale(_checks.non_negative("min_scale", min_scale), False)


@factory
def scale_by_param_block_rms(min_scale: Scalar = 1e-3) -> GradientTransformation:
    """Scale each leaf's update by max(rms(p), min_scale), as Adafactor's relative steps do.

    >>> params = [torch.tensor([1.0, 7.0])]
    >>> fo.scale_by_param_block_rms().update([torch.ones(2)], fo.EmptyState(), params)[0]
    [tensor([5., 5.])]
    """
    return ParamScale(_checks.non_negative("min_scale", min_scale), True)


def _zero_scalar(param: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    return torch.zeros(shape, dtype=_numerics.real_dtype(param.dtype), device=param.device)


def _over_root(x: Scalar, squared: Tensor, eps: Scalar = 0.0) -> Tensor:
    """x / (√squared + eps), or x where that divides by 0, since the gradient is then 0 too."""
    divisor = _norms.root(squared) + eps
    return x / divisor.masked_fill(divisor == 0, 1)


@describe(count="counter")
class ScaleByNovogradState(NamedTuple):
    """The steps taken, each leaf's momentum, and a moving average of its squared norm."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any


@frozen
class Novograd(BaseStage):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    weight_decay: Scalar
    mu_dtype: torch.dtype | None
    State = ScaleByNovogradState
    needs_params = True

    def _init(self, params: Tree) -> Tree:
        count = _numerics.zero_count(_numerics.device_of(_trees.leaves(params)))
        return self.State(count, zero_slots(params, self.mu_dtype), slot_tree(_zero_scalar, params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        mu = _validate.slots(state, "mu", grads, spec)
        nu = _validate.slots(state, "nu", grads, spec, same_shape=False)
        squared = _norms.leaf_totals(_numerics.squares, "sum", grads)
        average = self.b2 * _shaped.as_vector(nu, squared) + _numerics.complement(self.b2) * squared
        average = torch.where(state.count == 0, squared, average)
        scales = _over_root(1.0, average + self.eps_root, self.eps)

        def on_leaf(step: Tensor, param: Tensor, old: Tensor) -> list[Tensor]:
            step = _numerics.add_scaled(step, self.weight_decay, _numerics.promote(param))
            new = _numerics.add_scaled(step, self.b1, _numerics.cast(old, step.dtype))
            return [new, new.to(old.dtype, copy=True)]

        columns = scaled_by_ratios(grads, scales), _trees.leaves(params), mu
        steps, new_mu = _leafwise.map_rows(on_leaf, 2, *columns)
        return _trees.unflatten(spec, steps), self.State(
            _numerics.safe_increment(state.count),
            _trees.unflatten(spec, _leafwise.overlay(new_mu, mu)),
            _trees.unflatten(spec, _shaped.from_vector(average, grads, nu)),
        )


@factory
def scale_by_novograd(
    b1: Scalar = 0.9,
    b2: Scalar = 0.25,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """NovoGrad's direction: m ← b1·m + g / (√(v + eps_root) + eps) + weight_decay·p.

    v is one number for each leaf: ‖g‖² at the first step, and then b2·v + (1 - b2)·‖g‖². Ginsburg
    et al., "Stochastic Gradient Methods with Layer-wise Adaptive Moments for Training of Deep
    Networks", 2019.

    >>> tx, grads = fo.scale_by_novograd(), [torch.tensor([3.0, 4.0])]
    >>> tx.update(grads, tx.init(grads), grads)[0]
    [tensor([0.6000, 0.8000])]
    """
    return Novograd(
        _checks.number("b1", b1, at_least=0, at_most=1),
        _checks.number("b2", b2, at_least=0, at_most=1),
        _checks.non_negative("eps", eps),
        _checks.non_negative("eps_root", eps_root),
        _checks.non_negative("weight_decay", weight_decay),
        _checks.dtype("mu_dtype", mu_dtype),
    )


class ScaleByDistanceOverGradientsState(NamedTuple):
    """For each leaf, its greatest distance from the start, the sum of ‖g‖², and the start."""

    max_dist: Any
    grad_sum_of_squares: Any
    init_params: Any


def _start(param: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None and param.is_complex() and not dtype.is_complex:
        dtype = torch.promote_types(dtype, torch.complex64)
    return _numerics.state_copy(param, dtype)


def _squared_distance(param: Tensor, start: Tensor) -> Tensor:
    return _numerics.squares(_numerics.promote(param) - start)


@frozen
class DistanceOverGradients(BaseStage):
    reps_rel: Scalar
    eps: Scalar
    param_dtype: torch.dtype | None
    global_scale: Scalar
    State = ScaleByDistanceOverGradientsState
    needs_params = True

    def _init(self, params: Tree) -> Tree:
        _stalls.starts_small(self, params, "reps_rel", self.reps_rel)
        leaves, spec = _trees.flatten(params)
        trained = [_start(p, None) if _numerics.is_inexact(p) else None for p in leaves]
        first = self.reps_rel * (1 + _norms.leaf_norms(trained))
        zeros = _trees.line_up(spec, slot_tree(_zero_scalar, params), "state")
        return self.State(
            _trees.unflatten(spec, _shaped.from_vector(first, trained, zeros)),
            slot_tree(lambda p: _zero_scalar(p, (1,)), params),
            slot_tree(lambda p: _start(p, self.param_dtype), params),
        )

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        starts = _validate.slots(state, "init_params", grads, spec)
        reaches = _validate.slots(state, "max_dist", grads, spec, same_shape=False)
        sums = _validate.slots(state, "grad_sum_of_squares", grads, spec, same_shape=False)
        distance = _norms.leaf_totals(_squared_distance, "sum", weights_for(grads, params), starts)
        squared = _norms.leaf_totals(_numerics.squares, "sum", grads)
        reach = torch.maximum(_shaped.as_vector(reaches, distance), _norms.root(distance))
        total = _shaped.as_vector(sums, squared) + squared
        rates = _over_root(self.global_scale * reach, total + self.eps)
        return _trees.unflatten(spec, scaled_by_ratios(grads, rates)), self.State(
            _trees.unflatten(spec, _shaped.from_vector(reach, grads, reaches)),
            _trees.unflatten(spec, _shaped.from_vector(total, grads, sums)),
            state.init_params,
        )


@factory
def scale_by_distance_over_gradients(
    reps_rel: Scalar = 1e-6,
    eps: Scalar = 1e-8,
    param_dtype: torch.dtype | None = torch.float32,
    global_scale: Scalar = 1.0,
) -> GradientTransformation:
    """Layer-wise DoG: scale each leaf's gradient by global_scale·r / √(Σ‖g‖² + eps).

    r is the leaf's greatest distance so far from its start p₀, which is kept in `param_dtype`, and
    is at least reps_rel·(1 + ‖p₀‖). Follow it with `scale(-1)`. Ivgi, Hinder and Carmon, "DoG is
    SGD's Best Friend: A Parameter-Free Dynamic Step Size Schedule", 2023.

    bfloat16 and float16 parameters round the first steps away. Raise `reps_rel`, or end the chain
    with `compensate_rounding()`; `init` warns if neither is done.

    >>> tx, params = fo.scale_by_distance_over_gradients(0.1), [torch.zeros(2)]
    >>> tx.update([torch.tensor([3.0, 4.0])], tx.init(params), params)[0]
    [tensor([0.0600, 0.0800])]
    """
    return DistanceOverGradients(
        _checks.non_negative("reps_rel", reps_rel),
        _checks.non_negative("eps", eps),
        _checks.dtype("param_dtype", param_dtype),
        _checks.number("global_scale", global_scale),
    )

"""Sophia: momentum over an estimate of the Hessian's diagonal, clipped."""

import logging
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, compat, numerics, pytrees
from funcopt._base.checks import (
    Decay,
    Dtype,
    Flag,
    Fraction,
    NonNegative,
    NonNegativeInt,
    PositiveInt,
    Scalar,
    ScalarOrSchedule,
)
from funcopt._base.numerics import cast, moving_average, scalar_for
from funcopt._base.pytrees import Tree
from funcopt._core import Field, GradientTransformation, chain, cond, describe, replicas
from funcopt._core.protocol import BaseStage, Context
from funcopt._core.recipes import changed, factory, frozen
from funcopt._distributed import layout as _layout
from funcopt._distributed.groups import LEFT_OUT, checked_group
from funcopt._stages.adam import corrected_mean, mean_weights
from funcopt._stages.common import PerElement, at_least, each, require
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.refreshes import REFRESHED, needs_of, stamps_like, stamps_optional
from funcopt._stages.scaling import descend
from funcopt._stages.wrappers.stepping import stepping_stage
from funcopt.tree import _leafwise


@describe(key="key")
class HutchinsonState(NamedTuple):
    """The key of the next estimate."""

    key: Tensor


def _hessian_times(obj_fn: Callable[[Tree], Any], params: Tree, vector: list[Any]) -> list[Any]:
    """The product for the leaves that `vector` has, with the others held still."""
    weights, spec = pytrees.flatten(params)
    places = [index for index, x in enumerate(vector) if x is not None]

    def spread(values: list[Tensor]) -> list[Any]:
        column: list[Any] = [None] * len(weights)
        for index, x in zip(places, values):
            column[index] = x
        return column

    def loss(values: list[Tensor]) -> Tensor:
        value = obj_fn(pytrees.unflatten(spec, pytrees.overlay(spread(values), weights)))
        if not isinstance(value, Tensor) or value.ndim:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TypeError(f"`obj_fn` returned {found}. It must return the loss, a 0-d tensor.")
        return value

    checks.function("obj_fn", obj_fn)
    point, direction = [[column[i] for i in places] for column in (weights, vector)]
    if any([_layout.is_sharded(x) for x in weights]):
        return spread(_leafwise.placed_like(_by_autograd(loss, point, direction), point))
    # Reverse mode twice, since more of torch's operations have that than a forward mode.
    return spread(torch.func.vjp(torch.func.grad(loss), point)[1](direction)[0])


@torch.enable_grad()
def _by_autograd(loss: Callable[..., Tensor], point: list[Any], direction: list[Any]) -> Any:
    """torch.func cannot follow a DTensor that is redistributed, or taken apart."""
    point = [x.detach().requires_grad_() for x in point]
    if compat.drops_curvature(value := loss(point)):
        raise RuntimeError(
            "`obj_fn` calls full_tensor, to_local or redistribute, which lose second derivatives "
            f"in torch {torch.__version__}. Use torch 2.13 or later."
        )
    slopes = torch.autograd.grad(value, point, create_graph=True, allow_unused=True)
    bent = [i for i, slope in enumerate(slopes) if slope is not None and slope.requires_grad]
    if not bent:
        return [torch.zeros_like(x) for x in point]
    outputs = [_layout.summed(slopes[i]) for i in bent]
    seeds = _leafwise.placed_like([direction[i] for i in bent], outputs)
    return torch.autograd.grad(outputs, point, seeds, materialize_grads=True)


@frozen
class Hutchinson(BaseStage):
    key: int | Tensor
    group: Any
    State = HutchinsonState
    needs_params = True
    _takes = ("obj_fn",)

    def _shown(self) -> dict[str, Any]:
        return {"calls_user_code": True}

    def _init(self, params: Tree) -> Tree:
        leaves, spec = pytrees.flatten(params)
        for index, leaf in enumerate(leaves):
            if leaf is not None and leaf.is_complex():
                raise TypeError(
                    f"{pytrees.leaf_name('params', spec, index)} is complex, but {self!r} needs "
                    "real leaves. Keep its two parts as real parameters."
                )
        return self.State(numerics.as_key(self.key, numerics.device_of(leaves)))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        require(self, obj_fn=ctx.extra.get("obj_fn"))
        grads, spec = pytrees.flatten(updates)
        key, own = tree.split_key_like(state.key, [state.key, state.key])
        if all([grad is None for grad in grads]):
            return updates, self.State(key)
        signs = each(
            lambda draw, p: cast(torch.where(draw < 0.5, -1.0, 1.0), p.dtype),
            tree.random_like(own, grads, "uniform"),
            pytrees.leaves(params),
        )
        products = _leafwise.callback("", _hessian_times, ctx.extra["obj_fn"], params, signs)
        estimate = each(lambda x, sign: numerics.promote(x * sign), products, signs)
        estimate = replicas.mean_derivatives(self, estimate, params)
        return pytrees.unflatten(spec, estimate), self.State(key)


@factory
def hutchinson_estimator_diag_hessian(
    random_seed: int | Tensor | None = None, *, group: Any = LEFT_OUT
) -> GradientTransformation:
    """A stage whose result is z·Hz for random signs z: an unbiased estimate of H's diagonal.

    H is the Hessian of the extra `obj_fn(params)`, which returns the loss. `torch.func` takes two
    derivatives of it, so it must use the parameters that it is given, as through `functional_call`,
    and run attention under `sdpa_kernel(SDPBackend.MATH)`. From an `Optimizer` it gets a dict of
    the parameters that train. A leaf with no gradient gets no estimate.

    Args:
        random_seed: An int, or a key from `tree.split_key_like`. None is 0.
        group: The data-parallel ranks, over which the estimate is averaged. In a job of several
            ranks it is needed, unless the parameters are DTensors that span the job.

    >>> tx, params = fo.contrib.hutchinson_estimator_diag_hessian(), [torch.tensor([1.0, 2.0])]
    >>> tx.update(params, tx.init(params), params, obj_fn=lambda p: (p[0] ** 3).sum())[0]
    [tensor([ 6., 12.])]
    """
    key = checks.random_key("random_seed", 0 if random_seed is None else random_seed)
    return Hutchinson(key, checked_group("group", group))


HUTCHINSON = hutchinson_estimator_diag_hessian()


@stamps_optional(like="nu")
@describe(count=Field("counter", on_cpu=True), hessian_fn_state="inner", refreshed=REFRESHED)
class SophiaState(NamedTuple):
    """The steps taken, on the CPU, the momentum, the diagonal, the estimator's state, and the step
    of each leaf's last estimate."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any
    hessian_fn_state: Any
    refreshed: Any


@describe(count=Field("counter", on_cpu=True))
class _NewtonState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any


@frozen
class ClippedNewton(PerElement):
    b1: Scalar
    eps: Scalar
    gamma: Scalar
    bound: Scalar | None
    mu_dtype: torch.dtype | None
    State = _NewtonState
    needs_real = True

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype if name == "mu" else None

    def slot_decay(self, name: str) -> Scalar:
        return self.b1

    def shared(self, count: Tensor) -> Any:
        return mean_weights(self.b1, count, False), self.eps, self.gamma, self.bound

    def update_leaf(self, grad: Tensor, param: None, shared: Any, mu: Tensor, nu: Tensor) -> Any:
        weights, eps, gamma, bound = shared
        mu = moving_average(mu, grad, self.b1)
        curvature = at_least(nu * gamma, eps).clamp_min(torch.finfo(nu.dtype).tiny)
        step = corrected_mean(mu, grad, weights) / curvature
        return step if bound is None else step.clamp(-bound, bound), mu, nu


def _log_win_rate(count: Tensor, within: Tensor, size: int) -> tuple[()]:
    logging.getLogger("funcopt").warning(
        "Sophia's win rate at step %d is %.4f.", int(count), float(within) / max(size, 1)
    )
    return ()


@frozen
class Sophia(BaseStage):
    """The estimator is not a child, since `compact` packs the slots of stages that have none."""

    newton: ClippedNewton
    b2: Scalar
    interval: int
    estimator: GradientTransformation
    report_every: int
    group: Any
    State = SophiaState
    needs_params = True

    def _shown(self) -> dict[str, Any]:
        return {"calls_user_code": self.estimator._known.calls_user_code}

    def _own_extras(self) -> tuple[str, ...]:
        return self.estimator._extras()

    def _init(self, params: Tree) -> Tree:
        estimator = self.estimator._init(params)
        count, mu, nu = self.newton._init(params)
        return self.State(count, mu, nu, estimator, stamps_like(nu))

    def _report(self, count: Tensor, steps: Tree, params: Tree) -> tuple[()]:
        bound = self.newton.bound
        within = each(lambda x: cast(x.abs() < scalar_for(bound, x), x.dtype), steps)
        total = tree.sum(within, like=params, wide=True)
        return _leafwise.callback("", _log_win_rate, count, total, tree.size(steps))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        steps, (count, mu, _) = ctx.run(self.newton, updates, _NewtonState(*state[:3]), params)
        if self.report_every:
            due = count % self.report_every == 0
            cond(due, lambda: self._report(count, steps, params), lambda: ())

        needs = needs_of(updates, state.refreshed, state.count, self.interval)

        def refresh() -> tuple[Tree, Tree]:
            found, estimator = ctx.logging(None).run(
                self.estimator, updates, state.hessian_fn_state, params
            )
            spec = pytrees.flatten(updates)[1]
            olds = pytrees.line_up(spec, state.nu, "state")
            wanted = [
                None if due is False else x for x, due in zip(pytrees.leaves(found), needs.due)
            ]
            wanted = replicas.mean_derivatives(self, wanted, params)
            news = each(lambda x, nu: moving_average(nu, cast(x, nu.dtype), self.b2), wanted, olds)
            return pytrees.unflatten(spec, needs.chosen(news, olds)), estimator

        nu, estimator = cond(needs.any_due(), refresh, lambda: (state.nu, state.hessian_fn_state))
        return steps, self.State(count, mu, nu, estimator, needs.refreshed)


@factory
def scale_by_sophia(
    b1: Decay = 0.965,
    b2: Fraction = 0.99,
    eps: NonNegative = 1e-8,
    gamma: NonNegative = 0.01,
    clip_threshold: Annotated[Scalar, checks.within(above=0, allow_inf=True)] | None = 1.0,
    update_interval: PositiveInt = 10,
    hessian_diagonal_fn: GradientTransformation = HUTCHINSON,
    mu_dtype: Dtype = None,
    verbose: Flag = False,
    print_win_rate_every_n_steps: NonNegativeInt = 0,
    *,
    group: Any = LEFT_OUT,
) -> GradientTransformation:
    """Sophia's direction: m̂ / max(gamma·h, eps), clipped element by element.

    m̂ is the bias-corrected momentum, and h a moving average of estimates of the Hessian's diagonal.
    An estimate is first used at the step after its own. Liu, Li, Hall, Liang and Ma, "Sophia: A
    Scalable Stochastic Second-order Optimizer for Language Model Pre-training", 2023.

    Args:
        b1: The decay of the momentum.
        b2: The decay of h, at each estimate.
        eps: The least divisor.
        gamma: Multiplies h. The larger it is, the fewer elements are clipped.
        clip_threshold: The largest size of an element, or None.
        update_interval: The steps from one estimate to the next. The first step takes one. A leaf
            that has no gradient then gets its own at its next gradient.
        hessian_diagonal_fn: A stage that turns the gradients, the parameters and its extras into an
            estimate. The default needs the extra `obj_fn=`.
        mu_dtype: The dtype in which the momentum is stored.
        verbose: Log the win rate, the share of the elements that were not clipped.
        print_win_rate_every_n_steps: How often, or 0 for never. Such a step waits for the device.
        group: As for `hutchinson_estimator_diag_hessian`, whichever the estimator is.

    >>> tx, params = fo.contrib.scale_by_sophia(b2=0.0, gamma=1.0), [torch.tensor([0.25])]
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     updates, state = tx.update(params, state, params, obj_fn=lambda p: p[0].square().sum())
    ...     print(updates)
    [tensor([1.])]
    [tensor([0.1250])]
    """
    estimator = stepping_stage("hessian_diagonal_fn", hessian_diagonal_fn, "sophia")
    if estimator.properties.needs_sum:
        raise ValueError(
            f"`hessian_diagonal_fn` is {estimator!r}, so the momentum would get the gradients with "
            "no noise. Put the noise before sophia."
        )
    if isinstance(estimator, Hutchinson):
        group = estimator.group if group is LEFT_OUT else group
        estimator = changed(estimator, group=None)
    elif group is LEFT_OUT and not (estimator._extras() or estimator._known.calls_user_code):
        group = None  # it reads only the gradients and the parameters
    newton = ClippedNewton(b1, eps, gamma, clip_threshold, mu_dtype)
    return Sophia(
        newton,
        b2,
        update_interval,
        estimator,
        print_win_rate_every_n_steps if verbose and clip_threshold is not None else 0,
        checked_group("group", group),
    )


@factory
def sophia(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.965,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    weight_decay_mask: Any = None,
    gamma: Scalar = 0.01,
    clip_threshold: Scalar | None = 1.0,
    update_interval: int = 10,
    hessian_diagonal_fn: GradientTransformation = HUTCHINSON,
    mu_dtype: torch.dtype | None = None,
    verbose: bool = False,
    print_win_rate_every_n_steps: int = 0,
    *,
    group: Any = LEFT_OUT,
) -> GradientTransformation:
    """Sophia: the update is -rate·(clip(m̂ / max(gamma·h, eps)) + weight_decay·p).

    `scale_by_sophia` explains the arguments. By default a step takes the extra `obj_fn=`, as
    `hutchinson_estimator_diag_hessian` describes. Liu, Li, Hall, Liang and Ma, "Sophia: A Scalable
    Stochastic Second-order Optimizer for Language Model Pre-training", 2023.

    >>> tx, params = fo.contrib.sophia(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, params, tx.init(params), obj_fn=lambda p: p[0].square().sum() / 2)[0]
    [tensor([0.9000])]
    """
    estimates = update_interval, hessian_diagonal_fn
    reports = verbose, print_win_rate_every_n_steps
    return chain(
        scale_by_sophia(
            b1, b2, eps, gamma, clip_threshold, *estimates, mu_dtype, *reports, group=group
        ),
        add_decayed_weights(weight_decay, weight_decay_mask),
        descend(learning_rate),
    )

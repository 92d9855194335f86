"""Muon as optimizer classes: torch's, and one with AdamW for the other parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from funcopt._base import checks
from funcopt._base.checks import Scalar
from funcopt._core import EmptyState, GradientTransformation, chain, identity
from funcopt._legacy import pickles
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.clipping import clip_by_global_norm
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.muon import Momentum, Orthogonalize, ScaleByShape, scale_by_muon
from funcopt._stages.orthogonal import FLOORED, STANDARD, coefficients_of, iteration_dtype
from funcopt._stages.roles import layout_by_names, matrix_layout
from funcopt._stages.scaling import descend, scale
from funcopt._stages.wrappers.routing import routed
from funcopt.optim._checks import from_config, keys_of_groups, names_in, parameters_in
from funcopt.optim._drop_in import DropIn
from funcopt.optim._formulas import Form, Formula, Values, descent
from funcopt.optim._optimizer import Optimizer
from funcopt.optim._routing import use_muon

# For each, the RMS of an update, or else the least ratio of outputs to inputs.
_SCALINGS = {
    "match_rms_adamw": (0.2, 1.0),
    "original": (None, 1.0),
    "spectral_unclamped": (None, 0.0),
    None: (None, 1.0),
}
_RATIO = "adamw_lr_ratio"


def _ratio(adamw_lr: Any, lr: Any, where: str) -> float:
    if callable(lr) or not checks.non_negative("lr", lr) > 0:
        raise ValueError(
            f"{where} has `adamw_lr`, which keeps its ratio to `lr`, but `lr` is {lr!r}. Pass a "
            "number above 0, and use one of torch's schedulers."
        )
    return float(checks.non_negative("adamw_lr", adamw_lr) / lr)


def _by_shape(adjust_lr_fn: str | None) -> GradientTransformation:
    rms, floor = _SCALINGS[checks.choice("adjust_lr_fn", adjust_lr_fn, tuple(_SCALINGS))]
    return ScaleByShape(rms, None, floor)


@dataclass(frozen=True)
class MuonFormula(Formula):
    """The two fields are no options of a group, since torch's checkpoints lack them."""

    dtype: Any
    group: Any
    required = ("lr", "momentum", "ns_coefficients", "ns_steps")
    numbers = ("lr", "weight_decay", "momentum")
    switches = ("weight_decay", "nesterov")
    settings = ("ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")
    shows_step = elementwise = False

    def check(self, group: Values) -> None:
        self._on_matrices(group)
        if not group.get("use_muon", True) or group.get("use_fallback"):
            raise ValueError("A group is marked for AdamW, which Muon lacks. Use MuonAdamW.")
        if "ns_dtype" in group and iteration_dtype(group["ns_dtype"] or "auto") != self.dtype:
            raise ValueError(
                "A group has its own `ns_dtype`, which holds for all. Pass it to Muon."
            )
        names = names_in(group) or range(len(group["params"]))
        for name, p in zip(names, group["params"]):
            if p.ndim != 2:
                raise ValueError(
                    f"Muon only supports 2D parameters, and parameter {name!r} has shape "
                    f"{tuple(p.shape)}. Give it to AdamW, or use MuonAdamW."
                )

    def first_slot(self, param: Tensor, defaults: Values, dtype: torch.dtype) -> Tensor:
        if param.is_complex():
            raise RuntimeError("Muon does not support complex parameters. Use contrib.muon.")
        return super().first_slot(param, defaults, dtype)

    def slots(self, form: Form) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def update_leaf(
        self, form: Form, given: Values, grad: Tensor, _: Tensor, *slots: Tensor
    ) -> Any:
        rule: Any = Momentum(given["momentum"], None, "nesterov" in form, False)
        return rule.update_leaf(grad, None, rule.shared(None), *slots)

    def _on_matrices(self, given: Values) -> list[GradientTransformation]:
        steps = checks.integer("ns_steps", given["ns_steps"], at_least=1)
        table = coefficients_of(given["ns_coefficients"], steps, "ns_coefficients")
        settings = steps, checks.non_negative("eps", given["eps"]), False, FLOORED, self.dtype
        return [Orthogonalize(None, self.group, table, *settings), _by_shape(given["adjust_lr_fn"])]

    def finished(self, form: Form, updates: Values, on_leaves: Callable[..., Any]) -> Values:
        for stage in self._on_matrices(dict([x for x in form if isinstance(x, tuple)])):
            updates = stage.update(updates, EmptyState(), None)[0]
        return dict(zip(updates, [x for (x,) in on_leaves(lambda *x: (descent(*x),), updates)]))


class Muon(DropIn, torch.optim.Muon):  # type: ignore[misc]
    """`torch.optim.Muon` with a fused step, on any mesh. Its options and checkpoints are torch's.

    See `AdamW` for the added arguments that are not listed here.

    Args:
        ns_coefficients: As `ns_coeffs` of `contrib.scale_by_muon`, such as `"polar_express"`.
        ns_dtype: That of the iteration's products. By default it has 16 bits where the device
            multiplies in them, and is float32 elsewhere.
        group: Under DDP, the ranks that share out the matrices. DTensors need none.

    >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
    >>> optimizer = fo.optim.Muon([weight], lr=1.0)
    >>> weight.grad = torch.tensor([[-10.0, 0.0], [0.0, -0.1]])
    >>> optimizer.step()
    >>> weight.data.round(decimals=1)
    tensor([[0.7000, 0.0000],
            [0.0000, 0.7000]])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Any = STANDARD,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        group: Any = None,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        self._products = iteration_dtype(ns_dtype or "auto"), checks.process_group("group", group)
        super().__init__(locals(), "ns_dtype", "group")

    @property
    def _formula(self) -> Formula:  # type: ignore[override]
        return MuonFormula(*self._products)

    def _pickled(self) -> dict[str, Any]:
        return super()._pickled() | {"_products": self._products}


class MuonAdamW(Optimizer):
    """Muon on a model's hidden matrices and AdamW on the rest, as one optimizer.

    It is a `funcopt.Optimizer` that keeps the groups that it is given. Muon's arguments and
    arithmetic are torch.optim.Muon's, but that `eps` is added to the norm, and that by default
    `adjust_lr_fn` lets AdamW's rate suit both parts.

    The matrices are what a group's `use_muon` says, or else those of `contrib.matrix_layout`, or
    else those whose names leave no doubt. If none of these tells, the group is refused. So is
    an embedding or a head with `use_muon=True`, unless `layout` has it as a matrix.

    Args:
        params: The model, with any adapters and sharding applied, or its parameters, or groups.
        model: The model, where `params` is not it.
        adamw_lr: AdamW's rate, if it is not `lr`. It keeps its ratio to `lr` under a scheduler.
            A group with `use_muon=False` and an `lr` of its own steps at that rate.
        weight_decay: Decoupled. As in torch it acts on every parameter, unless there is a `mask`.
        ns_coefficients: As `ns_coeffs` of `contrib.scale_by_muon`, such as `"polar_express"`.
        adjust_lr_fn: `"match_rms_adamw"`, `"original"` or `"spectral_unclamped"`.
        betas: AdamW's, and so is `adamw_eps`.
        mask: The parameters to decay, such as `~match("*bias", "*norm*")`.
        split: As for `contrib.matrix_layout`.
        layout: A layout of your own, in place of the one that is read off the model.
        ns_dtype: As for `Muon`.
        max_grad_norm: As for `AdamW`, and so are `state_bits` and the arguments after it.
        group: Under DDP, the ranks that share out the matrices. DTensors need none.
        backend: As for `fuse`.
        foreach: It changes nothing, and nor does `fused`, since the step is always fused.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    >>> optimizer = fo.optim.MuonAdamW(model, lr=3e-3)
    >>> model(torch.ones(4)).sum().backward()
    >>> optimizer.step()
    >>> [name for name, axes in optimizer.param_groups[0]["layout"].items() if axes]
    ['0.weight']
    """

    def __init__(
        self,
        params: torch.nn.Module | ParamsT | None = None,
        lr: Scalar = 1e-3,
        weight_decay: Scalar = 0.1,
        momentum: Scalar = 0.95,
        nesterov: bool = True,
        ns_coefficients: Any = STANDARD,
        eps: Scalar = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        *,
        model: torch.nn.Module | None = None,
        adamw_lr: float | None = None,
        betas: tuple[Scalar, Scalar] = (0.9, 0.95),
        adamw_eps: Scalar = 1e-8,
        mask: Any = None,
        split: Mapping[str, Any] | None = None,
        layout: Any = None,
        ns_dtype: torch.dtype | None = None,
        max_grad_norm: Scalar | None = None,
        group: Any = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        given = parameters_in(params, model)
        model = given if isinstance(given, torch.nn.Module) else model
        if given is None:
            raise TypeError("`params` is missing. Pass the model, or its parameters, or groups.")
        if split is not None and layout is not None:
            raise ValueError("Both `split` and `layout` are given. Pass `split` to matrix_layout.")
        if layout is None and model is not None:
            layout = matrix_layout(model, split=from_config(split))
            layout._frozen |= set() if given is model else set(layout)  # any may be left out
        elif split is not None:
            raise ValueError("`split` needs the model. Pass it as `model=`.")
        # Checkpoints cannot gain a key, so the ratio is an option only where it is asked for.
        later: Any = {_RATIO: 1.0} if keys_of_groups(given) & {"adamw_lr", _RATIO} else {}
        later |= {} if adamw_lr is None else {_RATIO: _ratio(adamw_lr, lr, "MuonAdamW")}
        super().__init__(
            given,
            self._stage,
            model=model,
            # It only records the norm, which checkpoints hold, and shares the clip's sum.
            before=None if max_grad_norm is None else clip_by_global_norm(math.inf),
            backend=backend,
            max_grad_norm=max_grad_norm,
            state_bits=state_bits,
            rounding=rounding,
            in_backward=in_backward,
            skip_nonfinite=skip_nonfinite,
            skip_spikes=skip_spikes,
            track_norms=track_norms,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            betas=betas,
            adamw_eps=adamw_eps,
            mask=mask,
            layout=layout_by_names if layout is None else layout,
            ns_dtype=ns_dtype,
            group=group,
            **later,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. With `use_muon=False`, the group's `lr` and `eps` are AdamW's."""
        group, number, usual = param_group, len(self.param_groups), self.defaults
        if isinstance(group, dict):
            if "split" in group:
                raise ValueError(f"Group {number} has its own `split`. Pass it to MuonAdamW.")
            if group.get("layout") is None:  # as in the constructor, and not as in the stage
                group.pop("layout", None)
            if "adamw_lr" in group and _RATIO not in usual:
                raise ValueError(
                    f"Group {number} has `adamw_lr`, but the optimizer was built with none. Pass "
                    "it there too, or add a group with use_muon=False and its own `lr`."
                )
            if (rate := group.pop("adamw_lr", None)) is not None:
                group[_RATIO] = _ratio(rate, group.get("lr", usual["lr"]), f"Group {number}")
            if use_muon(group, number) is False:
                group.setdefault("adamw_eps", group.get("eps", usual["adamw_eps"]))
                if _RATIO in usual and "lr" in group:
                    group.setdefault(_RATIO, 1.0)
        super().add_param_group(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.with_bound(state))

    @classmethod
    def _stage(  # pickles hold this name
        cls,
        lr: Scalar,
        weight_decay: Scalar,
        momentum: Scalar,
        nesterov: bool,
        ns_coefficients: Any,
        eps: Scalar,
        ns_steps: int,
        adjust_lr_fn: str | None,
        b1: Scalar,
        b2: Scalar,
        adamw_eps: Scalar,
        mask: Any,
        layout: Any,
        ns_dtype: torch.dtype | None,
        group: Any,
        **later: Scalar,
    ) -> GradientTransformation:
        options: Any = {"nesterov": nesterov, "group": group, "debias": False}
        beta, options["ns_dtype"] = checks.decay("momentum", momentum), ns_dtype or "auto"
        muon = scale_by_muon(ns_coefficients, ns_steps, beta, eps, **options)
        matrices = chain(muon, _by_shape(adjust_lr_fn))
        others = scale_by_adam(b1, b2, checks.non_negative("adamw_eps", adamw_eps))
        ratios = [checks.non_negative(_RATIO, later[_RATIO])] if _RATIO in later else []
        return chain(
            routed("muon", matrices, others, layout),
            add_decayed_weights(weight_decay, mask),
            *[routed("muon", identity(), scale(x), layout) for x in ratios],
            descend(checks.rate("lr", lr)),
        )

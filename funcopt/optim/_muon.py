"""Muon and AdamW as one optimizer class."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from funcopt._base import checks
from funcopt._base.checks import Scalar
from funcopt._core import GradientTransformation, chain
from funcopt._legacy import pickles
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.clipping import clip_by_global_norm
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.muon import ScaleByShape, scale_by_muon
from funcopt._stages.orthogonal import STANDARD
from funcopt._stages.roles import matrix_layout
from funcopt._stages.scaling import descend
from funcopt._stages.wrappers.routing import routed
from funcopt.optim._optimizer import Optimizer

# For each, the RMS of an update, or else the least ratio of outputs to inputs.
_SCALINGS = {
    "match_rms_adamw": (0.2, 1.0),
    "original": (None, 1.0),
    "spectral_unclamped": (None, 0.0),
    None: (None, 1.0),
}


class MuonAdamW(Optimizer):
    """Muon on a model's hidden matrices and AdamW on the rest, as one optimizer with one rate.

    It is a `funcopt.Optimizer` with one parameter group, and its matrices are those of
    `contrib.matrix_layout`. Muon's arguments and arithmetic are torch.optim.Muon's, with two other
    defaults: `adjust_lr_fn` lets AdamW's rate suit both parts, and the iteration runs in float32.

    Args:
        model: The model, with any adapters and sharding already applied.
        weight_decay: Decoupled. As in torch it acts on every parameter, unless there is a `mask`.
        ns_coefficients: As `ns_coeffs` of `contrib.scale_by_muon`, such as `"polar_express"`.
        adjust_lr_fn: `"match_rms_adamw"`, `"original"` or `"spectral_unclamped"`.
        betas: AdamW's, and so is `adamw_eps`.
        mask: The parameters to decay, such as `~match("*bias", "*norm*")`.
        split: As for `contrib.matrix_layout`.
        layout: A layout of your own, in place of the one that is read off the model.
        ns_dtype: `torch.bfloat16` multiplies as torch.optim.Muon does.
        max_grad_norm: As for `AdamW`, and so are `state_bits`, `rounding` and `in_backward`.
        group: Under DDP, the ranks that share out the matrices. DTensors need none.
        backend: As for `fuse`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    >>> optimizer = fo.optim.MuonAdamW(model, lr=3e-3)
    >>> model(torch.ones(4)).sum().backward()
    >>> optimizer.step()
    >>> [name for name, axes in optimizer.param_groups[0]["layout"].items() if axes]
    ['0.weight']
    """

    def __init__(
        self,
        model: torch.nn.Module,
        lr: Scalar = 1e-3,
        weight_decay: Scalar = 0.1,
        momentum: Scalar = 0.95,
        nesterov: bool = True,
        ns_coefficients: Any = STANDARD,
        eps: Scalar = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        *,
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
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"`model` is a {type(model).__name__}. MuonAdamW reads the matrices off the "
                "modules, so pass the model itself, not its parameters."
            )
        if split is not None and layout is not None:
            raise ValueError("Both `split` and `layout` are given. Pass `split` to matrix_layout.")
        super().__init__(
            model,
            self._stage,
            # It only records the norm, which checkpoints hold, and shares the clip's sum.
            before=None if max_grad_norm is None else clip_by_global_norm(math.inf),
            backend=backend,
            max_grad_norm=max_grad_norm,
            state_bits=state_bits,
            rounding=rounding,
            in_backward=in_backward,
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
            layout=matrix_layout(model, split=split) if layout is None else layout,
            ns_dtype=ns_dtype,
            group=group,
        )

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
    ) -> GradientTransformation:
        options: Any = {"nesterov": nesterov, "group": group, "ns_dtype": ns_dtype, "debias": False}
        rms, floor = _SCALINGS[checks.choice("adjust_lr_fn", adjust_lr_fn, tuple(_SCALINGS))]
        matrices = chain(
            scale_by_muon(
                ns_coefficients, ns_steps, checks.decay("momentum", momentum), eps, **options
            ),
            ScaleByShape(rms, None, floor),
        )
        others = scale_by_adam(b1, b2, checks.non_negative("adamw_eps", adamw_eps))
        return chain(
            routed("muon", matrices, others, layout),
            add_decayed_weights(weight_decay, mask),
            descend(checks.rate("lr", lr)),
        )

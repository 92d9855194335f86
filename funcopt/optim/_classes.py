"""torch.optim's classes that work element by element, with their signatures."""

import torch
from torch.optim.optimizer import ParamsT

from funcopt._base.checks import Scalar
from funcopt.optim._drop_in import DropIn
from funcopt.optim._formulas import (
    AdadeltaFormula,
    AdagradFormula,
    AdamaxFormula,
    AdamFormula,
    NadamFormula,
    RadamFormula,
    RmspropFormula,
    SgdFormula,
)


class AdamW(DropIn, torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW` with a fused step. Its options, state and checkpoints are torch's.

    `foreach`, `fused` and `capturable` are accepted, and change nothing. The moments of a bfloat16
    or float16 parameter are float32.

    Args:
        max_grad_norm: Clip the gradients of all groups together, as `clip_grad_norm_` does, but
            within the step, so that `.grad` stays as it is. `grad_norm` is the norm before the
            clip.
        backend: As for `fuse`.
        state_bits: 8 or 4 store the moments as `compact` does.
        rounding: For bfloat16 and float16 parameters: "stochastic" is `round_stochastically`, and
            "compensated" is `compensate_rounding`, with an int8 carry if the state is compact.
        in_backward: As for `Optimizer`. It excludes `max_grad_norm`, `GradScaler` and the rest.
        skip_nonfinite: Skip a step if a gradient is not finite. `skipped_steps` counts them.
        skip_spikes: Skip those, and a step whose gradients' norm is this many deviations above its
            recent mean, as `funcopt.skip_spikes` does.
        track_norms: Keep each parameter's norms from the last step in `norms`.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = fo.optim.AdamW([weight], lr=0.1, weight_decay=0.1, max_grad_norm=1.0)
    >>> weight.grad = torch.tensor([3.0, -4.0])
    >>> optimizer.step()
    >>> weight.data, optimizer.grad_norm, optimizer.state[weight]["step"]
    (tensor([0.8900, 1.0900]), tensor(5.), tensor(1.))
    """

    _formula = AdamFormula()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        super().__init__(locals())


class Adam(DropIn, torch.optim.Adam):  # type: ignore[misc]
    """`torch.optim.Adam` with a fused step. See `AdamW` for the added arguments."""

    _formula = AdamFormula()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        super().__init__(locals())


class SGD(DropIn, torch.optim.SGD):  # type: ignore[misc]
    """`torch.optim.SGD` with a fused step. See `AdamW` for the added arguments."""

    _formula = SgdFormula()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        super().__init__(locals())


class RMSprop(DropIn, torch.optim.RMSprop):  # type: ignore[misc]
    """`torch.optim.RMSprop` with a fused step. See `AdamW` for the added arguments."""

    _formula = RmspropFormula()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        super().__init__(locals())


class Adagrad(DropIn, torch.optim.Adagrad):  # type: ignore[misc]
    """`torch.optim.Adagrad` with a fused step. See `AdamW` for the added arguments."""

    _formula = AdagradFormula()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        super().__init__(locals())


class NAdam(DropIn, torch.optim.NAdam):  # type: ignore[misc]
    """`torch.optim.NAdam` with a fused step. See `AdamW` for the added arguments."""

    _formula = NadamFormula()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 2e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        super().__init__(locals())


class RAdam(DropIn, torch.optim.RAdam):  # type: ignore[misc]
    """`torch.optim.RAdam` with a fused step. See `AdamW` for the added arguments."""

    _formula = RadamFormula()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        super().__init__(locals())


class Adamax(DropIn, torch.optim.Adamax):  # type: ignore[misc]
    """`torch.optim.Adamax` with a fused step. See `AdamW` for the added arguments."""

    _formula = AdamaxFormula()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 2e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        super().__init__(locals())


class Adadelta(DropIn, torch.optim.Adadelta):  # type: ignore[misc]
    """`torch.optim.Adadelta` with a fused step. See `AdamW` for the added arguments."""

    _formula = AdadeltaFormula()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        max_grad_norm: Scalar | None = None,
        backend: str = "auto",
        state_bits: int = 32,
        rounding: str = "nearest",
        in_backward: bool = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
    ) -> None:
        super().__init__(locals())

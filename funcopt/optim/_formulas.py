"""torch.optim's options, and the names of its state, in terms of our rules."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._stages.adam import Adam, AdamWithMaximum, Corrections
from funcopt._stages.adam_variants import Adamax, Radam
from funcopt._stages.common import each
from funcopt._stages.decay import Decay
from funcopt._stages.rms import Adadelta, PlainRms, Rss
from funcopt._stages.sgd import Trace

Form: TypeAlias = frozenset[Any]  # the switches that are on, and each setting with its value
Values: TypeAlias = dict[Any, Any]


class Formula:
    """One of torch's optimizers.

    Attributes:
        required: Options that any checkpoint of it has.
        numbers: The options that are live. Adam's `betas` are `b1` and `b2`.
        switches: The options that change the formula by being true, or not zero.
        settings: The options whose values are part of the formula. A change is traced anew.
        product: The key of a number in each parameter's state that starts at 1, if it has one.
        shows_step: Whether a parameter's state has "step".
        takes_sparse: Whether torch's class takes sparse gradients.
    """

    required: ClassVar[tuple[str, ...]]
    numbers: ClassVar[tuple[str, ...]]
    switches: ClassVar[tuple[str, ...]]
    settings: ClassVar[tuple[str, ...]] = ()
    product: ClassVar[str | None] = None
    shows_step: ClassVar[bool] = True
    takes_sparse: ClassVar[bool] = False
    elementwise: ClassVar[bool] = True

    def check(self, group: Values) -> None:
        """Refuse a group that the formula cannot step."""

    def slots(self, form: Form) -> tuple[str, ...]:
        raise NotImplementedError

    def first_slot(self, param: Tensor, defaults: Values, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(param, dtype=dtype)

    def of_leaves(self, given: Values, products: Values) -> Values:
        """More for `direction`, as a dict of leaves each. It advances their `products`."""
        return {}

    def is_of_another(self, group: Values) -> bool:
        """Whether a saved group is that of another optimizer."""
        return any(name not in group for name in self.required)

    def shared(self, options: Values, count: Tensor) -> Values:
        """What `direction` reads. Each is a vector, with an entry for each group or leaf."""
        return options

    def direction(self, form: Form, given: Values, grad: Tensor, *slots: Tensor) -> Any:
        raise NotImplementedError

    def update_leaf(
        self, form: Form, given: Values, grad: Tensor, param: Tensor, *slots: Tensor
    ) -> Any:
        grad = -grad if "maximize" in form else grad
        decoupled = "decoupled_weight_decay" in form
        grad = grad if decoupled else _decayed(form, given, grad, param)
        update, *new = self.direction(form, given, grad, *slots)
        return descent(form, given, update, param if decoupled else None), *new

    def finished(self, form: Form, updates: Values, on_leaves: Callable[..., Any]) -> Values:
        """What follows `update_leaf`, where that is not all. See `MuonFormula`."""
        return updates


def _decayed(form: Form, given: Values, x: Tensor, param: Tensor) -> Tensor:
    decay = given["weight_decay"] if "weight_decay" in form else 0
    return Decay(decay).update_leaf(x, param, decay)


def descent(form: Form, given: Values, direction: Tensor, decays: Tensor | None) -> Tensor:
    update = direction if decays is None else _decayed(form, given, direction, decays)
    return update * numerics.scalar_for(-given["lr"], update)


class AdamFormula(Formula):
    required: ClassVar[tuple[str, ...]] = ("lr", "betas", "eps", "weight_decay")
    numbers: ClassVar[tuple[str, ...]] = ("lr", "weight_decay", "eps", "b1", "b2")
    switches: ClassVar[tuple[str, ...]] = (
        "maximize",
        "weight_decay",
        "decoupled_weight_decay",
        "amsgrad",
    )

    def slots(self, form: Form) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + ("amsgrad" in form)]

    def is_of_another(self, group: Values) -> bool:
        is_nadam_or_radam = "decoupled_weight_decay" in group and "amsgrad" not in group
        return is_nadam_or_radam or super().is_of_another(group)

    def _rule(self, given: Values, amsgrad: bool = False) -> Adam | AdamWithMaximum:
        rule = AdamWithMaximum if amsgrad else Adam
        return rule(given["b1"], given["b2"], given["eps"], 0.0, None, False)

    def shared(self, options: Values, count: Tensor) -> Values:
        terms = self._rule(options).shared(count)
        return options | {"gain": terms.gain, "eps": terms.eps}

    def direction(self, form: Form, given: Values, grad: Tensor, *slots: Tensor) -> Any:
        gain, eps = _scalars(given, grad, "gain", "eps")
        shared = Corrections(gain, eps, 0)
        return self._rule(given, "amsgrad" in form).update_leaf(grad, None, shared, *slots)


class NadamFormula(AdamFormula):
    """Its momentum warms up, so m's correction is a running product."""

    required = ("lr", "betas", "eps", "momentum_decay")
    numbers = ("lr", "weight_decay", "eps", "momentum_decay", "b1", "b2")
    switches = ("maximize", "weight_decay", "decoupled_weight_decay")
    product = "mu_product"
    is_of_another = Formula.is_of_another

    def shared(self, options: Values, count: Tensor) -> Values:
        terms = self._rule(options).corrections(count, 0.0)
        now, then = (
            options["b1"] * (1 - 0.96 ** (t * options["momentum_decay"]) / 2)
            for t in (count, count + 1)
        )
        return options | {"gain": terms.gain, "now": now, "then": then}

    def of_leaves(self, given: Values, products: Values) -> Values:
        def advanced(product: Tensor, now: Tensor, then: Tensor) -> Any:
            wide = (product := product * now.to(product.dtype)).to(now.dtype)
            return product, then / (1 - wide * then), (1 - now) / (1 - wide)

        names = list(given["now"])
        columns = [[x[n] for n in names] for x in (products, given["now"], given["then"])]
        new, *weights = pytrees.unzip(each(advanced, *columns), 3)
        products.update(zip(names, new))
        return {key: dict(zip(names, x)) for key, x in zip(("of_mu", "of_grad"), weights)}

    def direction(self, form: Form, given: Values, grad: Tensor, *slots: Tensor) -> Any:
        gain, eps, of_mu, of_grad = _scalars(given, grad, "gain", "eps", "of_mu", "of_grad")
        return self._rule(given).update_leaf(
            grad, None, Corrections(gain, eps, 0, of_mu, of_grad), *slots
        )


class RadamFormula(AdamFormula):
    """torch adds `eps` before the second moment's correction, and its threshold is exclusive."""

    switches = ("maximize", "weight_decay", "decoupled_weight_decay")
    is_of_another = Formula.is_of_another

    def _radam(self, given: Values) -> Radam:
        return Radam(given["b1"], given["b2"], given["eps"], 0.0, None, False, math.nextafter(5, 6))

    def shared(self, options: Values, count: Tensor) -> Values:
        tractable, rectifier, by = self._radam(options).shared(count)
        terms = {"gain": by.gain, "eps": by.eps * by.gain, "of_mu": by.of_mu}
        return options | terms | {"rectifier": rectifier.masked_fill(~tractable, 0)}

    def direction(self, form: Form, given: Values, grad: Tensor, *slots: Tensor) -> Any:
        gain, eps, of_mu, rectifier = _scalars(given, grad, "gain", "eps", "of_mu", "rectifier")
        shared = rectifier > 0, rectifier, Corrections(gain, eps, 0, of_mu)
        return self._radam(given).update_leaf(grad, None, shared, *slots)


class AdamaxFormula(Formula):
    required, numbers = AdamFormula.required, AdamFormula.numbers
    switches = ("maximize", "weight_decay")

    def slots(self, form: Form) -> tuple[str, ...]:
        return "exp_avg", "exp_inf"

    def shared(self, options: Values, count: Tensor) -> Values:
        return options | {"of_mu": Adamax(options["b1"], options["b2"], 0.0).shared(count)[0]}

    def direction(self, form: Form, given: Values, grad: Tensor, *slots: Tensor) -> Any:
        rule = Adamax(given["b1"], given["b2"], given["eps"])
        return rule.update_leaf(grad, None, _scalars(given, grad, "of_mu", "b2"), *slots)


class AdadeltaFormula(Formula):
    required = numbers = ("lr", "weight_decay", "rho", "eps")
    switches = ("maximize", "weight_decay")

    def slots(self, form: Form) -> tuple[str, ...]:
        return "square_avg", "acc_delta"

    def direction(self, form: Form, given: Values, grad: Tensor, *slots: Tensor) -> Any:
        return Adadelta(given["rho"], given["eps"]).update_leaf(grad, None, None, *slots)


def _scalars(given: Values, grad: Tensor, *names: str) -> list[Any]:
    return [numerics.scalar_for(given[name], grad) for name in names]


def _trace(momentum: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return Trace(momentum, False, None).update_leaf(x, None, None, buffer)[1]


class SgdFormula(Formula):
    required = ("lr", "momentum", "dampening", "weight_decay")
    numbers = ("lr", "weight_decay", "momentum", "dampening")
    switches = ("maximize", "weight_decay", "momentum", "dampening", "nesterov")
    shows_step, takes_sparse = False, True

    def slots(self, form: Form) -> tuple[str, ...]:
        return ("momentum_buffer",) * ("momentum" in form)

    def shared(self, options: Values, count: Tensor) -> Values:
        """The first gradient becomes the buffer as it is."""
        return options | {"gain": torch.where(count == 1, 1, 1 - options["dampening"])}

    def direction(self, form: Form, given: Values, grad: Tensor, *slots: Tensor) -> Any:
        if not slots:
            return (grad,)
        damped = grad * numerics.scalar_for(given["gain"], grad) if "dampening" in form else grad
        buffer = _trace(given["momentum"], damped, *slots)
        return _trace(given["momentum"], grad, buffer) if "nesterov" in form else buffer, buffer


class RmspropFormula(Formula):
    required = ("lr", "alpha", "eps", "weight_decay")
    numbers = ("lr", "weight_decay", "alpha", "eps", "momentum")
    switches = ("maximize", "weight_decay", "momentum", "centered")

    def slots(self, form: Form) -> tuple[str, ...]:
        optional = {"momentum": "momentum_buffer", "centered": "grad_avg"}
        return "square_avg", *[slot for switch, slot in optional.items() if switch in form]

    def direction(self, form: Form, given: Values, grad: Tensor, *slots: Tensor) -> Any:
        square, buffers, means = (
            slots[0],
            slots[1:2] * ("momentum" in form),
            slots[-1:] * ("centered" in form),
        )
        rule = PlainRms(given["alpha"], given["eps"], 0.0, False)
        update, *means, square = rule.update_leaf(grad, None, None, *means, square)
        new = [_trace(given["momentum"], update, buffer) for buffer in buffers]
        return new[0] if new else update, square, *new, *means


class AdagradFormula(Formula):
    required = ("lr", "lr_decay", "eps", "weight_decay")
    numbers = ("lr", "weight_decay", "lr_decay", "eps")
    switches = ("maximize", "weight_decay")
    takes_sparse = True

    def slots(self, form: Form) -> tuple[str, ...]:
        return ("sum",)

    def first_slot(self, param: Tensor, defaults: Values, dtype: torch.dtype) -> Tensor:
        value = defaults["initial_accumulator_value"]
        return torch.full_like(
            param, complex(value, value) if param.is_complex() else value, dtype=dtype
        )

    def shared(self, options: Values, count: Tensor) -> Values:
        return options | {"lr": options["lr"] / (1 + (count - 1) * options["lr_decay"])}

    def direction(self, form: Form, given: Values, grad: Tensor, *slots: Tensor) -> Any:
        return Rss(0.0, 0.0, given["eps"]).update_leaf(grad, None, None, *slots)


def in_range(param: Tensor, entries: Values, group: Values) -> Values:
    """A loaded state, with estimates of the squares that float16 moments could not hold.

    Beside a mean that is not 0, a square of 0 would give a step of the mean over `eps`. One that is
    infinite would stop its element for good. `dcp.load` has widened both, so the parameter tells.
    """
    found, mean = dict(entries), entries.get("exp_avg", entries.get("grad_avg"))
    for name in ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"):
        square = entries.get(name)
        if not isinstance(square, Tensor) or torch.float16 not in (square.dtype, param.dtype):
            continue
        square = square.to(numerics.working_dtype(square.dtype))
        least = mean.to(square) ** 2 if isinstance(mean, Tensor) else torch.zeros_like(square)
        if "exp_avg" in entries:  # as if all its gradients had been equal
            (b1, b2), count = group["betas"], max(float(entries["step"]), 1)
            least = least * float((1 - b2**count) / (1 - b1**count) ** 2)
        estimate = square.clamp(max=torch.finfo(torch.float16).max).maximum(least)
        found[name] = torch.where((square == 0) | square.isinf(), estimate, square)
    return found

"""`Optimizer` with a factory, for stages that torch has no twin of."""

import copy
import inspect
import math
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.models import assert_same_weights, eager, loss_at, mlp, train
from tests.support.optimizers import (
    decayed_groups,
    reloaded,
    traces,
)

FACTORIES = [
    made
    for module in (fo, fo.contrib)
    for name in module.__all__
    if inspect.isfunction(made := getattr(module, name)) and not name.startswith("scale")
    if next(iter(inspect.signature(made).parameters), None) == "learning_rate"
    if name != "lbfgs"
]
EXTRAS = dict.fromkeys(("momo", "momo_adam"), {"value": 1.0})  # noqa: RUF024
EXTRAS["sophia"] = {"obj_fn": lambda params: sum(p.pow(4).sum() for p in params.values())}


@pytest.mark.parametrize("factory", FACTORIES, ids=lambda made: made.__name__)
def test_each_optimizer_is_its_chain_and_resumes(factory):
    options = {"key": 3} if factory is fo.noisy_sgd else {}
    model, twin, saved = mlp(), mlp(), None
    extras = EXTRAS.get(factory.__name__, {})

    def train_on(model, optimizer, steps):
        for step in steps:
            optimizer.feed(**extras)
            train(model, optimizer, [step])

    for steps in (range(2), range(2, 4)):
        optimizer = fo.Optimizer(model, factory, lr=0.05, backend="torch", **options)
        if saved:
            optimizer.load_state_dict(saved)
        train_on(model, optimizer, steps)
        saved = reloaded(optimizer)
    assert ("fallback" in optimizer.explain()) == ("obj_fn" in extras)  # a user's function
    train_on(twin, eager(twin, factory(0.05, **options)), range(4))
    assert_same_weights(model, twin, 1e-9)


@pytest.mark.parametrize("fused", [True, False])
def test_before_sees_all_groups_together(fused):
    model, twin = mlp(), mlp()
    before = fo.chain(fo.clip_by_global_norm(0.1), fo.ema(0.5))
    optimizer = fo.Optimizer(
        decayed_groups(model), fo.lion, lr=0.01, b1=0.8, before=before, fused=fused
    )
    train(model, optimizer, range(2))
    optimizer.load_state_dict(reloaded(optimizer))
    train(model, optimizer, range(2, 4))
    tx = fo.lion(0.01, b1=0.8, weight_decay=0.1, mask=fo.match("*.weight"))
    train(twin, chained := fo.Optimizer(twin, tx, before=before, fused=False), range(4))
    assert_same_weights(model, twin)
    assert_close(*(fo.tree.get(x.chain_state, "grad_norm") for x in (optimizer, chained)))
    assert optimizer.param_groups[1]["betas"] == (0.8, 0.99)


@dataclass(frozen=True)
class Descend(fo.Rule):
    lr: float
    gain: float = 1.0
    times: int = 1

    def update_leaf(self, grad, param, shared):
        return -self.lr * self.gain * sum([grad] * self.times)


class DescendByRoot(Descend):
    def update_leaf(self, grad, param, shared):
        return -self.lr * math.sqrt(self.gain) * grad


def plain(lr, gain=1.0):
    def update(updates, state, params):
        return fo.tree.map(lambda u: -lr * gain * u, updates), state

    return fo.GradientTransformation(lambda params: (), update)


@pytest.mark.parametrize("factory", [Descend, plain, lambda lr, gain=1.0: fo.sgd(lr * gain)])
def test_a_users_options_are_live(factory):
    p = torch.nn.Parameter(torch.zeros(1))
    optimizer = fo.Optimizer([p], factory, lr=1.0)
    p.grad = torch.ones(1)
    optimizer.step()
    optimizer.param_groups[0].update(lr=2.0, gain=5.0)
    optimizer.step()
    assert p.item() == -11 and traces(optimizer) == 1


def test_an_option_that_is_read_as_a_number_is_fixed_with_a_warning():
    p = torch.nn.Parameter(torch.zeros(1))
    optimizer = fo.Optimizer([p], DescendByRoot, lr=1.0, gain=4.0)
    p.grad = torch.ones(1)
    with pytest.warns(UserWarning, match=r"\['gain'\] are fixed.*math.sqrt"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 2.0
    optimizer.step()
    optimizer.param_groups[0]["gain"] = 9.0
    with pytest.raises(ValueError, match="'gain' from 4.0 to 9.0"):
        optimizer.step()
    assert p.item() == -6


def test_an_option_that_is_not_live_cannot_change():
    model = mlp()
    optimizer = fo.Optimizer(model, fo.contrib.muon, lr=0.02, backend="torch")
    train(model, optimizer, [0])
    before, saved = copy.deepcopy(model), reloaded(optimizer)
    optimizer.param_groups[0]["ns_steps"] = 3
    with pytest.raises(ValueError, match="Group 0 has changed 'ns_steps' from 5 to 3"):
        train(model, optimizer, [1])
    assert_same_weights(model, before, 0)
    with pytest.raises(ValueError, match="'ns_steps' from 3 to 5"):
        fo.Optimizer(model, fo.contrib.muon, lr=0.02, ns_steps=3).load_state_dict(saved)


def test_a_late_leaf_joins_the_schedule_where_it_stands():
    params = [torch.nn.Parameter(torch.zeros(1)) for _ in range(2)]
    optimizer = fo.Optimizer(params, fo.adam, lr=lambda count: count + 1.0, eps=0.0)
    for step in range(4):
        params[step // 3].grad = torch.ones(1)
        optimizer.step()
    assert_close([p.item() for p in params], [-10.0, -4.0], rtol=0, atol=1e-5)
    optimizer.load_state_dict(reloaded(optimizer))
    assert callable(optimizer.param_groups[0]["lr"])


def test_groups_draw_different_noise():
    params = [torch.nn.Parameter(torch.zeros(50)) for _ in range(2)]
    optimizer = fo.Optimizer(
        [{"params": p} for p in params], fo.noisy_sgd, lr=1.0, key=0, fused=False
    )
    for p in params:
        p.grad = torch.zeros(50)
    optimizer.step()
    assert (params[0] != params[1]).all()


def test_a_window_takes_extras_that_are_fed():
    model, twin = mlp(), mlp()
    optimizer = fo.Optimizer(
        decayed_groups(model), lambda lr, weight_decay: fo.accumulate(fo.sgd(lr), 2), lr=0.1
    )
    for step, count in enumerate((3, 5)):
        optimizer.feed(count=count)
        train(model, optimizer, [step])
    ((3 * loss_at(twin, 0) + 5 * loss_at(twin, 1)) / 8).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_same_weights(model, twin)


def test_the_state_follows_a_cast_and_can_be_set():
    model = mlp(torch.float32)
    optimizer = fo.Optimizer(model, fo.adam, lr=0.1)
    train(model, optimizer, [0])
    model.double()
    optimizer.chain_state = fo.tree.set(optimizer.chain_state, count=7)
    train(model, optimizer, [1])
    assert fo.tree.get(optimizer.chain_state, "count") == 8
    assert optimizer.state[model[0].bias]["scale_by_adam.0/mu/*"].dtype == torch.float64


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((fo.lion,), {}, TypeError, "needs 'lr'"),
        ((fo.lion,), {"lr": -1.0}, ValueError, "learning_rate"),
        ((fo.lion,), {"lr": 1.0, "learning_rate": 1.0}, ValueError, "Keep `lr`"),
        ((fo.lion,), {"lr": 1.0, "betas": 0.9}, ValueError, "two numbers"),
        ((fo.lion(0.1),), {"lr": 1.0}, TypeError, "finished chain"),
        ((fo.inject_hyperparams(fo.sgd),), {"lr": 1.0}, ValueError, "live already"),
        ((lambda lr: fo.flatten(fo.adam(lr)),), {"lr": 1.0}, ValueError, "finished chain"),
        ((lambda lr: lr,), {"lr": 1.0}, TypeError, "not a GradientTransformation"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        fo.Optimizer(mlp(), *arguments, **options)


def test_a_refused_group_is_not_added():
    model = mlp()
    optimizer = fo.Optimizer(model[0], fo.lion, lr=0.1)
    for options in ({"lr": -1.0}, {"ns_steps": 5}):
        with pytest.raises(ValueError, match="[Gg]roup 1"):
            optimizer.add_param_group({"params": model[2].parameters(), **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.filterwarnings("error")
def test_a_stage_of_late_leaves_alone_starts_its_count_with_them():
    model, twin = mlp(), mlp()
    tx = fo.partition({True: fo.adam(0.05), False: fo.adam(0.05)}, fo.match("0.*"))
    for own, make in (
        (model, lambda: eager(model, tx)),
        (twin, lambda: torch.optim.Adam(twin.parameters(), 0.05)),
    ):
        own[0].requires_grad_(False)
        train(own, optimizer := make(), range(5))
        train(own.requires_grad_(True), optimizer, range(3))
    assert_same_weights(model, twin)


def test_a_finished_chains_groups_report_its_other_settings():
    decayed = fo.adamw(0.1, 0.8, weight_decay=fo.linear_schedule(0.5, 0.0, 5))
    injected = fo.inject_hyperparams(fo.sgd)(0.1, momentum=0.25)
    model = mlp()
    optimizer = eager(model, fo.partition({True: decayed, False: injected}, fo.match("0.*")))
    train(model, optimizer, range(2))
    first, second = optimizer.param_groups
    assert (first["betas"], first["momentum"]) == ((0.8, 0.999), 0.8)
    assert first["weight_decay"] == pytest.approx(0.4)
    assert (second["weight_decay"], second.get("momentum"), second.get("betas")) == (0, 0.25, None)
    assert "weight_decay" not in optimizer.state_dict()["param_groups"][0]


@pytest.mark.parametrize("place", ["before", "factory"])
def test_privacy_noise_reaches_a_parameter_that_has_had_no_gradient(place):
    def noise():
        return fo.privacy.add_noise(1.0, 1.0, 1, key=0)

    model = torch.nn.Linear(2, 2)
    bias, model.weight.grad = model.bias.clone(), torch.ones(2, 2)
    if place == "before":
        fo.Optimizer(model, fo.sgd, lr=0.1, before=noise(), fused=False).step()
    else:
        fo.Optimizer(model, lambda lr: fo.chain(noise(), fo.sgd(lr)), lr=0.1, fused=False).step()
    assert (model.bias != bias).all()


@pytest.mark.parametrize("fused", [True, False])
def test_a_pattern_need_not_match_in_every_group(fused):
    model, twin, options = mlp(), mlp(), {"weight_decay": 0.5, "mask": ~fo.match("*.bias")}
    groups = [{"params": [item]} for item in model.named_parameters()]
    train(model, fo.Optimizer(groups, fo.adamw, lr=0.05, fused=fused, **options), range(3))
    train(twin, eager(twin, fo.adamw(0.05, **options)), range(3))
    assert_same_weights(model, twin)
    with pytest.raises(ValueError, match="'.*bais' matches no leaf"):
        fo.Optimizer(model, fo.adamw, lr=0.05, mask=fo.match("*.bais"))


def halved(lr):
    lr *= 0.5
    return fo.sgd(lr)


def asserting(lr, decay=0.0):
    assert isinstance(decay, float)
    return fo.sgd(lr / 2)


def asking(lr, gain=0.5):
    return fo.chain(*[fo.scale(gain)] * isinstance(gain, float), fo.sgd(lr))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("factory", [halved, asserting, asking])
def test_a_factory_that_takes_its_options_for_floats(factory, fused):
    model, twin = mlp(), mlp()
    train(model, fo.Optimizer(model, factory, lr=0.1, fused=fused), range(3))
    train(twin, eager(twin, fo.sgd(0.05)), range(3))
    assert_same_weights(model, twin)


def test_a_line_search_asks_for_a_closure():
    optimizer = fo.Optimizer(model := mlp(), fo.lbfgs)
    with pytest.raises((TypeError, ValueError), match=r"call step\(closure\)"):
        train(model, optimizer, range(1))

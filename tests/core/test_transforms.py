"""Steps under torch.func and torch.compile."""

import pytest
import torch
from torch.func import functional_call, grad, vmap

import funcopt as fo
from tests.support.paths import compiled
from tests.support.pure import eager_step


def recipe(rate=0.1, b1=0.9, b2=0.99, eps=1e-3, decay=0.1, bound=1.0, inject=False):
    adamw = fo.inject_hyperparams(fo.adamw) if inject else fo.adamw
    inner = adamw(rate, b1, b2, eps, weight_decay=decay, mask=~fo.match("*bias"))
    return fo.chain(fo.clip_by_global_norm(bound), inner)


def trained(tx, params, steps=3):
    state = tx.init(params)
    for _ in range(steps):
        grads = grad(lambda p: (p["weight"] @ p["bias"]).cos().sum())(params)
        params, state = fo.step(tx, params, grads, state)
    return params


def draw(*batch):
    return {"weight": torch.randn(*batch, 2, 2).double(), "bias": torch.randn(*batch, 2).double()}


HYPERPARAMETERS = [0.1, 0.9, 0.99, 1e-3, 0.1, 0.05]


@pytest.mark.parametrize("inject", [False, True])
def test_gradcheck_through_steps(inject):
    def outcome(weight, bias, values):
        tx = recipe(*values.unbind(), inject=inject)
        return trained(tx, {"weight": weight, "bias": bias})["weight"]

    inputs = [*draw().values(), torch.tensor(HYPERPARAMETERS, dtype=torch.float64)]
    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(outcome, inputs)
    assert torch.autograd.gradgradcheck(outcome, inputs, fast_mode=True)


def test_a_schedule_is_differentiable_in_its_values():
    params = draw()

    def outcome(peak):
        return trained(fo.adam(fo.warmup_cosine_decay_schedule(0, peak, 2, 5)), params, 4)["bias"]

    assert torch.autograd.gradcheck(outcome, torch.tensor(0.1).double().requires_grad_())


@pytest.mark.parametrize("inject", [False, True])
def test_vmap_over_models_and_hyperparameters(inject):
    params = draw(3)
    values = torch.tensor(HYPERPARAMETERS).double() * torch.tensor([[1.0], [0.9], [0.5]])
    together = vmap(lambda p, v: trained(recipe(*v.unbind(), inject=inject), p))(params, values)
    for i in range(3):
        alone = trained(recipe(*values[i].tolist()), {k: p[i] for k, p in params.items()})
        torch.testing.assert_close({k: p[i] for k, p in together.items()}, alone)


def test_vmap_over_hyperparameters_alone():
    params, rates = draw(), torch.tensor([0.1, 0.01], dtype=torch.float64)
    together = vmap(lambda rate: trained(recipe(rate), params)["bias"])(rates)
    alone = [trained(recipe(rate), params)["bias"] for rate in rates.tolist()]
    torch.testing.assert_close(together, torch.stack(alone))


def test_step_follows_the_grad_mode():
    params, tx = {"bias": torch.nn.Parameter(torch.ones(2))}, recipe()
    grads = {"bias": torch.ones(2)}
    assert fo.step(tx, params, grads, tx.init(params))[0]["bias"].grad_fn is not None
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not fo.step(tx, params, grads, tx.init(params))[0]["bias"].requires_grad


def test_autocast_and_the_default_dtype_change_nothing():
    params = {name: leaf.float() for name, leaf in draw().items()}
    tx = recipe(fo.cosine_decay_schedule(0.1, 10))
    wanted = eager_step(tx, params, params, tx.init(params))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            result = fo.step(tx, params, params, tx.init(params))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(result, wanted, rtol=0, atol=0)


@pytest.mark.torch_version
def test_a_whole_training_step_is_one_graph():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    tx = recipe(fo.warmup_cosine_decay_schedule(0.0, 0.1, 2, 6))

    def train_step(params, state, x):
        grads = grad(lambda p: functional_call(model, p, x).square().mean())(params)
        return fo.step(tx, params, grads, state)

    params = {name: p.detach() for name, p in model.named_parameters()}
    result = wanted = params, tx.init(params)
    fast = compiled(train_step)
    for i, x in enumerate(torch.randn(8, 5, 3)):
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            result = fast(*result, x)
        wanted = train_step(*wanted, x)
        torch.testing.assert_close(result, wanted)

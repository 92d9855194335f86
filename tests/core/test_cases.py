"""Small inputs that other optimizer libraries got wrong, on every way of taking a step."""

import gc
import weakref

import optree
import pytest
import torch

import funcopt as fo
from tests.support.paths import Run, assert_values, compiled, on_every_path, tensors
from tests.support.pure import eager_step


def clipped_descent(bound=1.0, rate=1.0):
    return fo.chain(fo.clip_by_global_norm(bound), fo.sgd(rate))


@on_every_path
def test_none_is_not_zero(path):
    run = Run(path, fo.adamw(0.1, weight_decay=0.1), tensors(a=[1.0], b=[1.0], c=[1.0]))
    assert_values(run(tensors(a=[1.0], b=None, c=[0.0])), a=[0.89], b=[1.0], c=[0.99])
    assert_values(fo.tree.get(run.state, "mu"), a=[0.1], b=[0.0])


@on_every_path
@pytest.mark.parametrize(
    ("dtype", "grad", "norm", "clipped"),
    [
        (torch.float16, [240, 320], 400, [0.6, 0.8]),
        (torch.float32, [3e19, 4e19], 5e19, [0.6, 0.8]),
        (torch.complex64, [3 + 4j], 5, [0.6 + 0.8j]),
    ],
    ids=["half-precision norm", "overflowing squares", "complex"],
)
def test_clip(path, dtype, grad, norm, clipped):
    run = Run(path, clipped_descent(), tensors(dtype, w=[0] * len(grad)))
    assert_values(run(tensors(dtype, w=grad)), w=[-x for x in clipped])
    assert fo.tree.get(run.state, "grad_norm").item() == pytest.approx(norm, rel=1e-6)


@on_every_path
@pytest.mark.parametrize("bound", [0, 1])
def test_zeros_clip_to_zeros(path, bound):
    assert_values(Run(path, clipped_descent(bound), tensors(w=[0, 0]))(tensors(w=[0, 0])), w=[0, 0])


@on_every_path
def test_half_precision_moments(path):
    run = Run(path, fo.adam(1e-3), tensors(torch.float16, w=[0, 0]))
    assert_values(run(tensors(torch.float16, w=[0, 1e-4])), w=[0, -1e-3], rtol=1e-3)
    assert fo.tree.get(run.state, "nu")["w"].dtype == torch.float32


@on_every_path
def test_an_overflowed_second_moment_gives_no_nan(path):
    run = Run(path, fo.adam(0.1), tensors(w=[0]))
    for grad in (1e30, 1.0):
        assert_values(run(tensors(w=[grad])), w=[0])  # as in optax and torch.optim


@pytest.fixture(scope="module")
def long_leaf():
    leaf = torch.randn(38_000_000, generator=torch.Generator().manual_seed(0))
    return leaf, sum(part.double().square().sum() for part in leaf.split(1 << 16)).sqrt().item()


@on_every_path
def test_long_sums(path, long_leaf):
    leaf, norm = long_leaf
    run = Run(path, clipped_descent(), {"w": leaf})
    run({"w": leaf})
    assert fo.tree.get(run.state, "grad_norm").item() == pytest.approx(norm, rel=1e-6)


@on_every_path
def test_strides(path):
    grad = torch.tensor([[1.0, -1.0], [1.0, 1.0]]).T
    run = Run(path, fo.adam(1.0), {"w": torch.zeros(2, 2)})
    assert_values(run({"w": grad}), w=[[-1, -1], [1, -1]])


@on_every_path
@pytest.mark.parametrize("sgd", [fo.sgd, fo.inject_hyperparams(fo.sgd)], ids=["plain", "injected"])
def test_which_step_it_is(path, sgd):
    run = Run(path, sgd(lambda t: t + 1), tensors(w=[0]))
    assert_values(run(tensors(w=[1])), w=[-1])
    assert_values(run(tensors(w=[1])), w=[-3])
    assert fo.tree.get(run.state, "learning_rate") == 2


def step_with_tensors(params, grads, state, rate, b1):
    return fo.step(fo.adam(rate, b1), params, grads, state)


INJECTED = fo.inject_hyperparams(fo.adam)(0.1)


def step_injected(params, grads, state, rate, b1):
    return fo.step(INJECTED, params, grads, fo.tree.set(state, learning_rate=rate, b1=b1))


def follow_changing_hyperparameters(step, state):
    params = wanted = {"w": torch.randn(3)}
    eager = fo.adam(0.1).init(params)
    for i in range(20):
        grads, rate, b1 = {"w": torch.randn(3)}, 0.1 / (i + 1), 0.5 + i / 50
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            params, state = step(params, grads, state, torch.tensor(rate), torch.tensor(b1))
        wanted, eager = eager_step(fo.adam(rate, b1), wanted, grads, eager)
        torch.testing.assert_close(params, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "tx"), [(step_with_tensors, fo.adam(0.1)), (step_injected, INJECTED)]
)
def test_changing_hyperparameters_compile_once(step, tx):
    follow_changing_hyperparameters(compiled(step), tx.init({"w": torch.zeros(3)}))


def test_fuse_follows_injected_hyperparameters():
    fused = fo.fuse(INJECTED)

    def step(params, grads, state, rate, b1):
        return fused(params, grads, fo.tree.set(state, learning_rate=rate, b1=b1))

    follow_changing_hyperparameters(step, INJECTED.init({"w": torch.zeros(3)}))


def test_fuse_follows_tensor_hyperparameters_that_change_in_place():
    held = torch.tensor(0.1), torch.tensor(0.9)
    tx = fo.adam(*held)
    fused = fo.fuse(tx)

    def step(params, grads, state, *values):
        for tensor, value in zip(held, values):
            tensor.copy_(value)
        return fused(params, grads, state)

    follow_changing_hyperparameters(step, tx.init({"w": torch.zeros(3)}))


def settings():
    import torch._inductor.config

    return torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy()


@on_every_path
def test_many_shapes(path):
    before = settings()
    ones = {f"w{n}": torch.ones(n) for n in range(1, 21)}
    params = Run(path, fo.sgd(0.25), ones)(ones)
    assert_values(params, **{name: [0.75] * len(leaf) for name, leaf in ones.items()})
    assert settings() == before


@on_every_path
def test_freezing(path):
    tx = fo.selective_transform(fo.adamw(0.1, weight_decay=0.1), freeze_mask=fo.match("b"))
    assert_values(Run(path, tx, tensors(a=[1], b=[1]))(tensors(a=[2], b=[2])), a=[0.89], b=[1])


def test_masked_and_a_leading_freeze_let_a_leaf_move_as_in_optax():
    adamw, params, grads = fo.adamw(0.1, weight_decay=0.1), tensors(a=1, b=1), tensors(a=2, b=2)
    assert_values(Run("step", fo.masked(adamw, ~fo.match("b")), params)(grads), a=0.89, b=3)
    tx = fo.chain(fo.freeze(fo.match("b")), adamw)
    assert_values(Run("step", tx, params)(grads), a=0.89, b=0.99)


eager_and_compiled = pytest.mark.parametrize(
    "wrap", [lambda fn: fn, compiled], ids=["eager", "compiled"]
)


@pytest.mark.slow
@eager_and_compiled
def test_meta_gradient_at_zero(wrap):
    tx = fo.adam(0.1)

    def total(w):
        return fo.step(tx, w, torch.tensor([0.0, 1.0]) * w, tx.init(w))[0].sum()

    torch.testing.assert_close(wrap(torch.func.grad(total))(torch.ones(2)), torch.ones(2))


@pytest.mark.slow
@eager_and_compiled
def test_ensembles(wrap):
    def member(p, grad, rate):
        tx = clipped_descent(1.0, rate)
        return fo.step(tx, p, grad, tx.init(p))[0]

    inputs = tensors(p=[1, 1], grad=[3, 4], rate=[0.1, 0.01])
    assert_values({"p": wrap(torch.func.vmap(member))(*inputs.values())}, p=[0.9, 0.99])


@eager_and_compiled
def test_derivative_of_a_clip_at_zero(wrap):
    tx = fo.clip_by_global_norm(1.0)
    slope = wrap(torch.func.grad(lambda g: tx.update(g, tx.init(g))[0].sum()))(torch.zeros(2))
    assert slope.tolist() == [1, 1]


@on_every_path
def test_no_graph_is_retained(path):
    run = Run(path, fo.adamw(0.1), {"w": torch.ones(3, requires_grad=True)})
    seen = []
    with torch.no_grad():
        for _ in range(100):
            grad = torch.randn(3, requires_grad=True)
            run({"w": grad})
            seen += [weakref.ref(x) for x in (grad, fo.tree.get(run.state, "mu")["w"])]
    assert not any(leaf.requires_grad for leaf in optree.tree_leaves(run.state))
    gc.collect()
    assert len({id(ref()) for ref in seen if ref() is not None}) <= 4

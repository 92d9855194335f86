"""Stages that work from the weights train on 16-bit ones, with a rounding stage or without."""

import copy
import functools
import pickle

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from funcopt import contrib
from tests.support import ranks
from tests.support.pure import eager_step

BF16, F16, FULL = torch.bfloat16, torch.float16, pytest.mark.full
pytestmark = pytest.mark.slow
LAST = {
    "nearest": fo.identity(),
    "carry": fo.compensate_rounding(),
    "int8": fo.compensate_rounding(carry_dtype=torch.int8),
    "stochastic": fo.round_stochastically(0),
}
RATES = {
    "prodigy": contrib.prodigy(),
    "dog": contrib.dog(),
    "dog:distance": contrib.dog(init_step=("distance", 1e-6)),
    "dog:learning_rate": contrib.dog(init_step=("learning_rate", 1e-6)),
    "dowg": contrib.dowg(),
    "dadapt": contrib.dadapt_adamw(),
    "mechanize": contrib.mechanize(fo.adam(1.0)),
    "cocob": contrib.cocob(),
    "layer-wise dog": fo.chain(fo.scale_by_distance_over_gradients(), fo.scale(-1.0)),
    "flatten": fo.flatten(contrib.prodigy()),
}


def mlp(dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    x = torch.randn(64, 16)

    def loss(params):
        a, b, c, d = [p.float() for p in params]
        return ((x @ a.T + b).tanh() @ c.T + d - x[:, :4].sum(1, True).sin()).square().mean()

    return [p.detach().bfloat16().to(dtype) for p in model.parameters()], loss


def near_one(dtype):
    target = 1 + 0.5 * torch.randn(256, generator=torch.Generator().manual_seed(0))
    return [torch.ones(256, dtype=dtype)], lambda p: (p[0].float() - target).square().mean()


def trained(tx, params, loss, steps):
    state = tx.init(params)
    for _ in range(steps):
        point = [p.detach().requires_grad_() for p in getattr(params, "fast", params)]
        params, state = fo.step(tx, params, list(torch.autograd.grad(loss(point), point)), state)
    return params, state


@pytest.mark.parametrize(
    ("problem", "last", "dtype"),
    [
        (mlp, "nearest", BF16),
        (near_one, "carry", BF16),
        pytest.param(near_one, "nearest", BF16, marks=FULL),
        pytest.param(near_one, "nearest", F16, marks=FULL),
        pytest.param(near_one, "int8", F16, marks=FULL),
        pytest.param(mlp, "stochastic", BF16, marks=FULL),
    ],
)
@pytest.mark.parametrize("name", RATES)
def test_a_rate_starts(name, problem, last, dtype):
    params, loss = problem(dtype)
    assert loss(trained(fo.chain(RATES[name], LAST[last]), params, loss, 100)[0]) < loss(params) / 5


def test_frozen_16_bit_weights_leave_the_first_rate_alone():
    params = {"base": torch.ones(99, dtype=BF16), "adapter": torch.ones(2, requires_grad=True)}
    assert contrib.prodigy().init(params).estim_lr.item() == pytest.approx(1e-6)
    assert contrib.prodigy().init([params["base"]]).estim_lr.item() == pytest.approx(2.0**-12)
    assert contrib.prodigy().init([0 * params["base"]]).estim_lr.item() == pytest.approx(1e-6)


def test_flatten_shows_the_dtype_or_refuses():
    tx, param = fo.flatten(fo.compensate_rounding()), torch.ones(2, dtype=BF16)
    assert (trained(tx, [param], lambda p: p[0].float().sum() / 1024, 16)[0][0] == 1 + 1 / 64).all()
    with pytest.raises(ValueError, match="prodigy.*outside `flatten`"):
        RATES["flatten"].init([param, param.float()])


@functools.cache
def fall(name, last, dtype):
    """How far the loss of the weights to evaluate falls."""
    params, loss = mlp(dtype)
    tx = {
        "schedule_free": contrib.schedule_free_adamw(1e-4),
        "narrow z": contrib.schedule_free_adamw(1e-4, state_dtype=dtype),
        "lookahead": fo.lookahead(fo.adam(3e-4), 5, 0.3),
        "lookahead round it": fo.lookahead(fo.chain(fo.adam(3e-4), LAST[last]), 5, 0.3),
        "sam": contrib.sam(fo.adam(3e-4), fo.chain(contrib.normalize(), fo.sgd(0.01))),
    }[name]
    tx = tx if name == "lookahead round it" else fo.chain(tx, LAST[last])
    start = fo.LookaheadParams.init_synced(params) if "lookahead" in name else params
    ends, state = trained(tx, start, loss, 100)
    if name in ("schedule_free", "narrow z"):
        ends = contrib.schedule_free_eval_params(state, ends)
    return (loss(params) - loss(getattr(ends, "slow", ends))).item()


@pytest.mark.parametrize(
    ("name", "last"),
    [
        *[("schedule_free", last) for last in LAST],
        ("narrow z", "nearest"),
        *[(name, "carry") for name in ("lookahead", "lookahead round it", "sam")],
        *[
            pytest.param(name, last, marks=FULL)
            for name in ("narrow z", "lookahead", "lookahead round it", "sam")
            for last in ("int8", "stochastic")
        ],
    ],
)
def test_the_loss_falls_as_in_float32(name, last):
    assert fall(name, last, BF16) == pytest.approx(fall(name, "nearest", torch.float32), rel=0.15)


def test_a_carry_after_schedule_free_adds_no_noise():
    tx, param = fo.chain(contrib.schedule_free_sgd(1e-3), LAST["carry"]), torch.ones(99, dtype=BF16)
    for own in (tx, pickle.loads(pickle.dumps(tx))):
        (moved,), _ = trained(own, [param], lambda p: p[0].float().sum(), 50)
        assert len(moved.unique()) == 1 and moved[0] < 1


@pytest.mark.parametrize(
    "tx",
    [
        contrib.schedule_free_adamw(1e-4),
        fo.chain(fo.lookahead(fo.adam(3e-4), 2, 0.3), LAST["stochastic"]),
        fo.chain(fo.adam(5e-5), LAST["int8"]),
    ],
    ids=["schedule_free", "lookahead", "int8"],
)
def test_an_optimizer_evaluates_trained_weights_and_resumes_bit_equal(tx):
    def train(p, optimizer, steps):
        for _ in range(steps):
            p.grad = torch.ones_like(p)
            optimizer.step()
        optimizer.eval()
        return p.detach().double()

    def started(p):
        return p, fo.Optimizer([p], tx, backend="torch")

    p, optimizer = started(torch.nn.Parameter(torch.ones(4096, dtype=BF16)))
    train(p, optimizer, 21)
    optimizer.train()
    q, resumed = started(copy.deepcopy(p))
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    ours = train(p, optimizer, 139)
    assert torch.equal(ours, train(q, resumed, 139))
    wide = train(*started(torch.nn.Parameter(torch.ones(1))), 160)
    assert_close(1 - ours.mean(), 1 - wide[0], rtol=0.1, atol=0)


ROUNDED = {
    "int8": fo.chain(fo.sgd(1e-3), LAST["int8"]),
    "bfloat16": fo.chain(fo.sgd(1e-3), fo.compensate_rounding(carry_dtype=BF16)),
    "schedule_free": contrib.schedule_free_sgd(1e-3, state_dtype=BF16),
    "lookahead": fo.lookahead(fo.sgd(2.0**-6), 2, 0.25),
    "lookahead:reset": fo.lookahead(fo.sgd(2.0**-6), 2, 0.25, reset_state=True),
    "ema": fo.ema(0.5, accumulator_dtype=BF16),
    "float16": fo.trace(0.5, accumulator_dtype=F16),
    "mechanize": RATES["mechanize"],
    "prodigy": RATES["prodigy"],
    "dog": RATES["dog"],
    "layer-wise dog": RATES["layer-wise dog"],
}


def four_steps(tx, step, place=lambda x: x):
    """Gradients of few digits, so that no order of summing changes a draw."""
    params = [place(torch.linspace(1, 2, 64).view(8, 8).bfloat16())]
    params = fo.LookaheadParams.init_synced(params) if "lookahead" in repr(tx) else params
    state = tx.init(params)
    for i in range(4):
        grad = (torch.arange(64) % 5 + i).view(8, 8).bfloat16() / 4
        params, state = step(params, [place(grad)], state)
    return getattr(params, "fast", params)[0]


@pytest.mark.parametrize(
    "path", ["torch", *[pytest.param(x, marks=FULL) for x in ("cpp", "dynamo")]]
)
@pytest.mark.parametrize("name", ROUNDED)
def test_each_path_rounds_alike(name, path):
    tx = ROUNDED[name]
    step = eager = functools.partial(eager_step, tx)
    if path == "dynamo":
        torch.compiler.reset()
        step = torch.compile(eager, backend="eager", fullgraph="reset" not in name)
    else:
        step = fo.fuse(tx, backend=path)
    assert torch.equal(four_steps(tx, step), four_steps(tx, eager))


@ranks.on(2)
def test_shards_round_as_whole_leaves_do():
    for name, tx in ROUNDED.items():
        step = functools.partial(fo.step, tx)
        shards = four_steps(tx, step, lambda x: distribute_tensor(x, ranks.mesh(), [Shard(0)]))
        assert torch.equal(shards.full_tensor(), four_steps(tx, step)), name

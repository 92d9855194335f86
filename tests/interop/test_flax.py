"""Runs from Flax, through Orbax with no target, that go on in torch."""

import copy
import functools
from typing import NamedTuple

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx, serialization
from flax.training.train_state import TrainState
from torch import nn
from torch.distributed.fsdp import fully_shard

import funcopt as fo
from funcopt._stages.layouts import inputs_first
from funcopt.interop import from_jax, load_flax, state_from_optax, state_to_optax, to_jax, to_optax
from tests.registry import entries
from tests.support import ranks
from tests.support.interop import assert_close, jax_step, recipe
from tests.support.sharding import whole

pytestmark = pytest.mark.slow

full = functools.partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture
def restored(tmp_path):
    def save_and_restore(tree):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder, tree)
            checkpointer.wait_until_finished()
            return checkpointer.restore(folder)

    return save_and_restore


def drawn(seed, tree):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape).astype(x.dtype)), tree)


def kernels(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def masked_chain(lib):
    rate = lib.linear_schedule(0.1, 0.01, 8)
    adamw = lib.adamw(rate, weight_decay=0.1, mask=kernels)
    return lib.chain(lib.clip_by_global_norm(1.0), adamw, lib.masked(lib.trace(0.5), kernels))


# A square kernel hides a missing transpose from any check of shapes.
NAMES = {"0": "hidden", "1": "out"}
PARAMS = drawn(
    0,
    {
        "hidden": {"kernel": jnp.zeros((3, 3)), "bias": jnp.zeros(3)},
        "out": {"kernel": jnp.zeros((3, 2)), "bias": jnp.zeros(2)},
    },
)


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))


def in_torch(tree):
    tree = from_jax(tree, copy=True)
    weights = {f"{i}.weight": tree[name]["kernel"].T.contiguous() for i, name in NAMES.items()}
    return weights | {f"{i}.bias": tree[name]["bias"] for i, name in NAMES.items()}


def check_goes_on(theirs, model, optimizer, restored, tolerance=1e-5):
    step, params, state = jax_step(theirs), PARAMS, jax.jit(theirs.init)(PARAMS)
    for i in range(1, 8):
        if i == 5:
            run = restored({"params": params, "opt_state": state})
            load_flax(model, optimizer, run["params"], run["opt_state"], names=NAMES)
        params, state = step(params, grads := drawn(i, PARAMS), state)
        if i >= 5:
            for name, p in model.named_parameters():
                p.grad = in_torch(grads)[name]
            optimizer.step()
    assert_close(dict(model.state_dict()), in_torch(params), tolerance)


CHAINS = {
    "masked": masked_chain,
    "adafactor": lambda lib: lib.adafactor(0.1, min_dim_size_to_factor=2),
    "sm3": lambda lib: lib.sm3(0.1),
    "lbfgs": lambda lib: lib.lbfgs(0.1, memory_size=2, linesearch=None),
    "muon": lambda lib: lib.contrib.muon(0.1),
    "galore": lambda lib: lib.contrib.galore(0.1, rank=3, update_proj_gap=100),
    "schedule_free": lambda lib: lib.contrib.schedule_free_sgd(0.1),
    "windows": lambda lib: lib.apply_if_finite(lib.MultiSteps(masked_chain(lib), 3), 5),
    "injected": lambda lib: lib.inject_hyperparams(lib.adam)(lib.linear_schedule(0.1, 0.01, 8)),
}


@pytest.mark.parametrize("name", ["masked", *map(full, list(CHAINS)[1:])])
def test_a_chain_goes_on(name, restored):
    optimizer = fo.Optimizer(model := mlp(), CHAINS[name](fo), fused=False)
    if name == "galore":  # Orbax cannot save its empty arrays
        restored = serialization.to_state_dict
    check_goes_on(CHAINS[name](optax), model, optimizer, restored, 3e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    "tx",
    [
        fo.contrib.soap(0.1),
        fo.contrib.shampoo(0.1),
        fo.contrib.normuon(0.1),
        fo.chain(fo.adam(0.1), fo.average_weights(0.5)),
        fo.accumulate(fo.adam(0.1), 3),
    ],
    ids=repr,
)
def test_a_chain_that_ran_under_to_optax_goes_on(tx, restored):
    check_goes_on(to_optax(tx), model := mlp(), fo.Optimizer(model, tx), restored, 1e-4)


def groups(model):
    weights, biases = ([getattr(x, name) for x in model] for name in ("weight", "bias"))
    return [{"params": weights}, {"params": biases, "weight_decay": 0.0}]


def clipped(tx):
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def by_rank(params):
    return jax.tree.map(lambda p: str(p.ndim), params)


RATE, DECAY = fo.linear_schedule(0.1, 0.01, 8), {"weight_decay": 0.1}
FRONT_ENDS = {
    "factory": (
        clipped(optax.adamw(optax.linear_schedule(0.1, 0.01, 8), mask=kernels, **DECAY)),
        lambda m: fo.Optimizer(
            groups(m), fo.adamw, lr=RATE, before=fo.clip_by_global_norm(1.0), fused=False, **DECAY
        ),
    ),
    "class": (
        clipped(optax.adamw(0.1, mask=kernels, **DECAY)),
        lambda m: fo.optim.AdamW(groups(m), 0.1, max_grad_norm=1.0, backend="torch", **DECAY),
    ),
    "partition": (
        optax.partition({"1": optax.adam(0.1), "2": optax.adamw(0.1, **DECAY)}, by_rank),
        lambda m: torch.optim.AdamW(groups(m), 0.1, **DECAY),
    ),
    "injected": (
        optax.inject_hyperparams(optax.sgd)(0.1, 0.9),
        lambda m: fo.optim.SGD(m.parameters(), 0.1, 0.9, backend="torch"),
    ),
    "rounding": (
        masked_chain(optax),
        lambda m: fo.Optimizer(m, masked_chain(fo), rounding="stochastic", fused=False),
    ),
    "compensated": (
        optax.lion(0.1),
        lambda m: fo.Optimizer(m, fo.lion, lr=0.1, rounding="compensated", fused=False),
    ),
    "muon": (
        optax.contrib.muon(0.1),
        lambda m: fo.Optimizer(m, fo.contrib.muon, lr=0.1, fused=False),
    ),
}


@pytest.mark.parametrize("name", ["factory", "class", *map(full, list(FRONT_ENDS)[2:])])
def test_groups_go_on(name, restored):
    theirs, build = FRONT_ENDS[name]
    check_goes_on(theirs, model := mlp(), build(model), restored, 3e-5)


@pytest.mark.full
def test_an_optimizer_that_has_stepped_takes_the_run_in_place_of_its_own(restored):
    model = mlp()
    optimizer = fo.Optimizer(model, CHAINS["schedule_free"](fo), fused=False)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    check_goes_on(CHAINS["schedule_free"](optax), model, optimizer, restored, 3e-5)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(5, 2), nn.Conv1d(2, 2, 2, bias=False)
        self.norm, self.heads = nn.BatchNorm1d(2), nn.Linear(2, 4)
        self.mix = nn.Parameter(torch.zeros(4, 4))

    def forward(self, tokens):
        return self.heads(self.norm(self.conv(self.embed(tokens).mT)).mT) @ self.mix.T


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.Conv(2, (2,), padding="VALID", use_bias=False)(linen.Embed(5, 2)(tokens))
        x = linen.DenseGeneral((2, 2))(linen.BatchNorm(use_running_average=True)(x))
        boxed = linen.with_partitioning(linen.initializers.ones, (None, "model"))
        return x.reshape(*x.shape[:2], 4) @ self.param("mix", boxed, (4, 4))


class InNnx(nnx.Module):
    def __init__(self, rngs):
        zeros = {"kernel_init": nnx.initializers.zeros, "rngs": rngs}
        self.embed = nnx.Embed(5, 2, embedding_init=nnx.initializers.zeros, rngs=rngs)
        self.conv = nnx.Conv(2, 2, (2,), padding="VALID", use_bias=False, **zeros)
        self.norm = nnx.BatchNorm(2, use_running_average=True, rngs=rngs)
        self.blocks = nnx.List([nnx.LinearGeneral(2, (2, 2), **zeros)])
        self.mix = nnx.Param(jnp.zeros((4, 4)))
        self.dropout = nnx.Dropout(0.0, rngs=rngs)

    def __call__(self, tokens):
        x = self.blocks[0](self.norm(self.conv(self.embed(tokens))))
        return x.reshape(*x.shape[:2], 4) @ self.mix[...]


TOKENS = np.array([[0, 3, 1, 4], [2, 2, 0, 1]])


def adam_and_trace(lib):
    """Its mask is the same for either layout."""

    def mask(params):
        return jax.tree.map(lambda p: p.shape != (2,), params)

    adam = lib.adam(0.1, b1=0.5, b2=0.75)  # whose corrections optax's float32 holds exactly
    return lib.chain(lib.clip_by_global_norm(1.0), adam, lib.masked(lib.trace(0.5), mask))


def check_trains_alike(losses, variables, opt_state, names):
    model = Layers().eval()
    optimizer = fo.Optimizer(model, adam_and_trace(fo), fused=False)
    load_flax(model, optimizer, variables, opt_state, names=names, transposes={"mix": (1, 0)})
    for expected in losses:
        optimizer.zero_grad()
        (loss := model(torch.tensor(TOKENS)).sin().mean()).backward()
        optimizer.step()
        assert loss.item() == pytest.approx(float(expected), abs=1e-5)


def test_a_linen_run_goes_on(restored):
    net = InLinen()
    variables = drawn(0, jax.eval_shape(net.init, jax.random.key(0), TOKENS))
    stats = {"batch_stats": jax.tree.map(jnp.exp, variables["batch_stats"])}

    @jax.jit
    def train(state):
        loss, grads = jax.value_and_grad(
            lambda p: jnp.sin(net.apply({"params": p} | stats, TOKENS)).mean()
        )(state.params)
        return state.apply_gradients(grads=grads), loss

    state = TrainState.create(apply_fn=None, params=variables["params"], tx=adam_and_trace(optax))
    state, losses = train(state.replace(step=jnp.int32(0)))[0], []
    runs = restored(state), serialization.to_state_dict(state), vars(state)
    for _ in range(3):
        state, loss = train(state)
        losses.append(loss)
    names = dict(embed="Embed_0", conv="Conv_0", norm="BatchNorm_0", heads="DenseGeneral_0")
    for run in runs:
        check_trains_alike(losses, {"params": run["params"]} | stats, run["opt_state"], names)


def test_an_nnx_run_goes_on(restored):
    net = InNnx(nnx.Rngs(0))
    nnx.update(net, drawn(0, nnx.state(net, nnx.Param)))
    nnx.update(net, jax.tree.map(lambda x: x + 0.5, nnx.state(net, nnx.BatchStat)))
    optimizer = nnx.Optimizer(net, adam_and_trace(optax), wrt=nnx.Param)

    @nnx.jit
    def train(net, optimizer):
        loss, grads = nnx.value_and_grad(lambda net: jnp.sin(net(TOKENS)).mean())(net)
        optimizer.update(net, grads)
        return loss

    train(net, optimizer)
    states = nnx.state(net), nnx.state(optimizer)
    runs = restored(states), restored(list(map(nnx.to_pure_dict, states)))
    losses = [train(net, optimizer) for _ in range(3)]
    for variables, run in runs:
        check_trains_alike(losses, variables, run["opt_state"], {"heads": "blocks.0"})


class RowsState(NamedTuple):
    rows: object


class Rows(fo.Rule):
    State = RowsState

    def init_slot(self, name, param):
        return param.new_zeros(len(param))

    def update_leaf(self, grad, param, shared, rows):
        return grad, rows


class Factor(Rows):
    def init_slot(self, name, param):
        return param.new_zeros([len(param)] * param.ndim)


class Fixed(Rows):
    def init_slot(self, name, param):
        return param.new_zeros([3] * param.ndim)


class Mean(Rows):
    def init_slot(self, name, param):
        return torch.zeros_like(param)


def plain_stage(slot):
    return fo.GradientTransformation(
        lambda params: fo.tree.map(lambda p: slot.init_slot("rows", p), params),
        lambda updates, state, params=None: (updates, state),
    )


SQUARE = {
    "chain": lambda m, x: fo.Optimizer(m, fo.chain(fo.trace(0.5), x)),
    "factory": lambda m, x: fo.Optimizer(m, lambda lr: fo.chain(fo.trace(0.5), x), lr=0.1),
    "plain": lambda m, x: fo.Optimizer(m, fo.chain(fo.trace(0.5), plain_stage(x))),
}


def load_square(kind, rule, model):
    params, optimizer = PARAMS["hidden"], SQUARE[kind](model, rule)
    state = {"trace": params}, params if kind == "plain" else {"rows": params}
    load_flax(model, optimizer, params, state)
    return optimizer


@pytest.mark.parametrize("rule", [Factor(), Fixed()], ids=["factor", "fixed"])
@pytest.mark.parametrize("kind", ["chain", "factory", "plain"])
def test_a_square_factor_is_not_taken_for_a_slot_like_its_weight(kind, rule):
    before = copy.deepcopy((model := nn.Linear(3, 3)).state_dict())
    with pytest.raises(ValueError, match=r"\['kernel'\].*sizes happen to be equal.*Keep Flax's"):
        load_square(kind, rule, model)
    assert_close(model.state_dict(), before, 0)


@pytest.mark.parametrize("kind", ["chain", "factory", "plain"])
def test_a_users_slot_like_a_square_weight_is_transposed(kind):
    leaves = fo.tree.leaves(load_square(kind, Mean(), nn.Linear(3, 3)).chain_state)
    assert_close([x for x in leaves if x.ndim == 2], [in_torch(PARAMS)["0.weight"]] * 2, 0)


def with_hidden(**arrays):
    return PARAMS | {"hidden": PARAMS["hidden"] | arrays}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": {"0": "hidden"}}, r"nothing for '1.weight'.*`names`.*'out.kernel'"),
        ({"names": {"hidden": "0"}}, r"`names` has 'hidden'.*torch's names"),
        ({"names": {"0": "out", "1": "hidden"}}, r"variables\['out.kernel'\] has shape \(3, 2\)"),
        ({"transposes": {"1.weight": (0, 1)}}, r"does not fit the \(2, 3\) of '1.weight'"),
        ({"transposes": {"1.weight": (1, 1)}}, r"\['out.kernel'\].*name each once"),
        ({"transposes": ["1.weight"]}, r"`transposes` is \[.*Pass a dict"),
        ({"variables": with_hidden(gate=jnp.ones(1))}, r"nothing for 'hidden.gate'"),
        ({"variables": with_hidden(bias=np.full(3, 0.1))}, r"\['hidden.bias'\].*lose digits"),
        ({"opt_state": None}, r"both `optimizer` and `opt_state`"),
        ({"theirs": optax.lion(0.1)}, r"state\['0.nu.0.bias'\] is missing"),
        ({"theirs": optax.masked(optax.adam(0.1), kernels)}, r"state\['0'\] is missing"),
        (
            {
                "ours": lambda m: fo.Optimizer(m, fo.masked(fo.trace(0.5), kernels)),
                "theirs": optax.masked(optax.trace(0.5), True),
            },
            r"state\['inner_state.trace.0.bias'\] is an array",
        ),
        ({"ours": lambda m: fo.Optimizer(m, fo.lion, lr=0.1)}, r"no stage with \['count', 'mu'\]"),
        ({"ours": lambda m: fo.optim.SGD(m.parameters())}, r"opt_state\['0'\] has \['count', "),
        ({"ours": lambda m: fo.optim.Adam(m.parameters(), amsgrad=True)}, "With `amsgrad`"),
        ({"ours": lambda m: fo.Optimizer(m, fo.adam(0.1), state_bits=8)}, "without `state_bits`"),
        ({"ours": lambda m: fo.optim.Adagrad(m.parameters())}, "is a Adagrad.*Pass an Adam"),
        ({"ours": lambda m: fo.optim.Adam(mlp().parameters())}, "Build it on this model"),
        ({"ours": lambda m: fo.Optimizer(m, fo.flatten(fo.adam(0.1)))}, "vectors of `flatten`"),
        (
            {"ours": lambda m: fo.Optimizer(m, Rows()), "theirs": to_optax(Rows())},
            r"rows\['hidden.kernel'\] does not have its weight's shape",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_refusal_names_the_place_and_changes_nothing(change, message):
    given, model = {"variables": PARAMS, "names": NAMES} | change, mlp()
    optimizer = given.pop("ours", lambda m: fo.Optimizer(m, fo.adam(0.1)))(model)
    state = serialization.to_state_dict(given.pop("theirs", optax.adam(0.1)).init(PARAMS))
    given.setdefault("opt_state", jax.tree.map(lambda x: np.asarray(x) + 1, state))
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    with pytest.raises((TypeError, ValueError), match=message):
        load_flax(model, optimizer, **given)
    assert_close([model.state_dict(), optimizer.state_dict()["state"]], before, 0)


@pytest.mark.full
@ranks.on(2)
def test_a_sharded_model_gets_its_shards():
    model, theirs = fully_shard(mlp(), mesh=ranks.mesh()), optax.adam(0.1)
    optimizer, state = (
        fo.Optimizer(model, fo.adam(0.1)),
        theirs.update(PARAMS, theirs.init(PARAMS))[1],
    )
    load_flax(model, optimizer, PARAMS, state, names=NAMES)
    found = whole([dict(model.named_parameters()), optimizer.chain_state[0].mu])
    assert_close(found, [in_torch(PARAMS), in_torch(state[0].mu)], 0)


def test_state_from_optax_takes_a_masked_chain_from_orbax(restored):
    params = {"bias": torch.ones(2), "kernel": torch.ones(3, 2)}
    theirs, like = recipe(optax).init(to_jax(params)), recipe(fo).init(params)
    theirs = jax.tree.map(lambda x: x + 3, theirs)
    found = state_from_optax(restored(theirs), like)
    assert_close(found, state_from_optax(theirs, like), 0)
    assert fo.tree.get(found, "schedule_count") == 3


@pytest.mark.full
@pytest.mark.parametrize("entry", entries("to_optax"), ids=lambda entry: entry.name)
@inputs_first()
def test_any_state_of_ours_loads_from_plain_dicts(entry):
    like = entry.make().init(entry.params())
    state = list(entry.run(functools.partial(fo.step, entry.make()), entry.params(), like, [0]))
    theirs = state_to_optax(state[0][1], to_optax(entry.make()).init(to_jax(entry.params())))
    found = state_from_optax(serialization.to_state_dict(theirs), like)
    assert_close(state_to_optax(found, theirs), theirs, 0)


@pytest.mark.parametrize(
    "tx", [fo.sm3(0.1), full(fo.contrib.soap(0.1)), full(fo.contrib.shampoo(0.1))], ids=repr
)
def test_lists_in_a_slot_keep_their_form_in_an_nnx_optimizer(tx):
    net = nnx.Linear(3, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, to_optax(tx), wrt=nnx.Param)
    form, params = jax.tree.structure(optimizer.opt_state), from_jax(nnx.state(net), copy=True)
    update = nnx.jit(lambda net, optimizer, grads: optimizer.update(net, grads))
    with inputs_first():
        state = tx.init(params)
        for i in range(3):
            update(net, optimizer, grads := drawn(i, nnx.state(net)))
            params, state = fo.step(tx, params, from_jax(grads), state)
    assert jax.tree.structure(optimizer.opt_state) == form
    assert_close(nnx.state(net), params, 1e-4)

"""Every way to save and load gives each tensor back to its parameter, or refuses."""

import contextlib
import copy
import io
import pickle
import random
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.checkpoints import assert_same, stepped

pytestmark = [
    pytest.mark.filterwarnings("error:.*(checkpoint|funcopt 0.1.0)"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

NAMES = ["a", "b", "c", "d", "e"]
VERSION = "funcopt_format_version"


def net(order=NAMES, frozen=(), prefix=None):
    """Parameters of one shape, so that only their names tell them apart."""
    model = nn.ParameterDict([(name, nn.Parameter(torch.ones(2))) for name in order])
    for name in frozen:
        model[name].requires_grad_(False)
    for module in reversed(prefix.split(".")) if prefix else ():
        model = nn.ModuleDict({module: model})
    return model


def train(model, optimizer, steps=2):
    """Each parameter's gradient is its own number: 1 for "a", 2 for "b" and so on."""
    for _ in range(steps):
        for name, p in model.named_parameters():
            p.grad = torch.full_like(p, NAMES.index(name[-1]) + 1) if p.requires_grad else None
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def eager(model, tx):
    return fo.Optimizer(model, tx, fused=False)


def grouped(fast, swapped=False, one_adam=False):
    def labels(params):
        return {name: name[-1] in fast for name in params}

    make = fo.sgd if one_adam else fo.adam
    stages = [(True, make(0.1)), (False, make(0.01))]
    rates = fo.partition(dict(stages[::-1] if swapped else stages), labels)
    return fo.chain(fo.scale_by_adam(), rates) if one_adam else rates


def contents(optimizer):
    """Each parameter's first moment, the counts, and each parameter's rate."""
    state, moments = optimizer.chain_state, {}
    for _, mu in fo.tree.get_all_with_path(state, "mu"):
        moments |= {k[-1]: x for k, x in mu.items() if isinstance(x, torch.Tensor)}
    moments = {k: x.full_tensor() if hasattr(x, "full_tensor") else x for k, x in moments.items()}
    counts = {int(x) for _, x in fo.tree.get_all_with_path(state, "count")}
    rates = {n[-1]: g["lr"] for g in optimizer.param_groups for n in g["param_names"]}
    return {k: round(x[0].item(), 5) for k, x in moments.items() if x.any()}, counts, rates


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def carry(way, source, target, path, strict=True):
    """`source` and `target` are pairs of a model and its optimizer."""
    flat, full = "flat" in way, "full" in way
    options = StateDictOptions(
        flatten_optimizer_state_dict=flat, full_state_dict=full, strict=strict
    )
    if way == "state_dict":
        return target[1].load_state_dict(through_a_file(source[1].state_dict()))
    saved = source[1].state_dict() if "numbered" in way else None
    saved = saved or get_optimizer_state_dict(*source, options=options)
    if way == "straight":
        return target[1].load_state_dict(saved)
    if "memory" not in way:
        dcp.save({"run": {"optimizer": saved}}, checkpoint_id=path)
        if "ours" in way:
            return target[1].load_distributed_checkpoint(path, "run.optimizer")
        saved = get_optimizer_state_dict(*target, options=options)
        planner = dcp.DefaultLoadPlanner(allow_partial_load="partial" in way)
        dcp.load({"run": {"optimizer": saved}}, checkpoint_id=path, planner=planner)
    return set_optimizer_state_dict(*target, saved, options=options)


OURS = ["state_dict", "straight", "ours", "ours flat", "ours numbered"]
TORCHS = ["memory", "memory flat", "dcp partial", "dcp partial flat", "dcp", "dcp flat"]


@pytest.mark.torch_version
@pytest.mark.parametrize("way", OURS + TORCHS)
@pytest.mark.parametrize("seed", range(12))
def test_any_orders_groups_frozen_sets_and_prefixes(way, seed, tmp_path):
    rng = random.Random(f"{way} {seed}")
    fast, one_adam = rng.sample(NAMES, rng.randint(1, 4)), rng.random() < 0.5
    orders = [rng.sample(NAMES, 5) for _ in range(2)]
    frozen = [rng.sample(NAMES, rng.choice([0, 0, 1, 2])) for _ in range(2)]
    prefixes = [rng.choice([None, "module", "_orig_mod.module"]), rng.choice([None, "model"])]
    rng.shuffle(prefixes)
    if way in TORCHS:  # which knows only the prefixes of real wrappers
        prefixes = [None, None]
    if way in ("dcp", "dcp flat"):  # which asks for the counts under the first trained parameter
        orders[1], frozen[1] = [*orders[0][:3], *orders[0][:2:-1]], frozen[0]
    models = [net(*each) for each in zip(orders, frozen, prefixes)]
    saving, loading = [eager(m, grouped(fast, rng.random() < 0.5, one_adam)) for m in models]
    train(models[0], saving)
    saving.param_groups[0]["lr"] = 0.3
    train(models[1], loading, rng.choice([0, 1]))
    moments, counts, rates = contents(saving)
    assert moments == {
        k: round(0.19 * (i + 1), 5) for i, k in enumerate(NAMES) if k not in frozen[0]
    }

    dropped = set(frozen[1]) - set(frozen[0]) if way in TORCHS else set()
    before = contents(loading)
    with pytest.raises(ValueError, match="did not arrive") if dropped else contextlib.nullcontext():
        # Flattened, a parameter that was frozen has no entry, which a strict torch 2.16 refuses.
        strict = way != "memory flat" or set(frozen[0]) <= set(frozen[1])
        carry(way, (models[0], saving), (models[1], loading), tmp_path, strict)
    if not dropped:
        assert contents(loading) == (moments, counts, rates)
    elif "memory" in way:  # `dcp.load` has filled the optimizer's own tensors by then
        assert contents(loading) == before
    assert counts == {2}


@pytest.mark.slow
@pytest.mark.parametrize("flat", ["", " flat"])
@ranks.on(2)
def test_on_two_ranks(flat, tmp_path):
    def sharded(order, frozen):
        layers = nn.Module()
        for name in order:
            layers.register_parameter(name, nn.Parameter(torch.ones(2), name not in frozen))
        return (model := fully_shard(layers, mesh=ranks.mesh())), eager(model, grouped("bd"))

    train(*(source := sharded(NAMES, "a")))
    for way, order, frozen in [("dcp", NAMES, "a"), ("ours", NAMES[::-1], "e")]:
        carry(way + flat, source, target := sharded(order, frozen), tmp_path / way)
        assert contents(target[1]) == contents(source[1])


@pytest.mark.parametrize("way", ["memory", "dcp", "dcp flat"])
def test_a_layer_that_was_frozen_in_the_run_keeps_its_moments(way, tmp_path):
    runs = [(model := net(), eager(model, fo.adam(0.1))) for _ in range(2)]
    expected = contents(train(*runs[0]))
    for model, _ in runs:
        model["a"].requires_grad_(False)
    target = runs[way != "memory"]
    carry(way, runs[0], target, tmp_path)
    target[0].requires_grad_(True)
    assert contents(target[1]) == expected


@pytest.mark.parametrize("way", TORCHS)
@pytest.mark.torch_version
def test_a_parameter_that_has_no_slots_is_not_missed(way, tmp_path):
    tx = fo.partition({True: fo.adam(0.1), False: fo.sgd(0.1)}, fo.match("a", "c"))
    source, target = [(model := net(), eager(model, tx)) for _ in range(2)]
    train(*source)
    carry(way, source, target, tmp_path)
    assert contents(target[1])[:2] == ({"a": 0.19, "c": 0.57}, {2})


@pytest.mark.parametrize("old", [False, True])
def test_a_full_state_dict(old, tmp_path):
    source = (model := net(frozen="c")), eager(model, fo.adam(0.1))
    train(*source), old and as_version_1(source[1])
    target = (model := net(frozen="c" * old)), eager(model, fo.adam(0.1))
    carry("memory full", source, target, tmp_path)
    assert contents(target[1]) == contents(source[1])


def moments_of(model, optimizer):
    states = {name: optimizer.state[p] for name, p in model.named_parameters()}
    return {k: own["scale_by_adam.0/mu/*"][0].item() for k, own in states.items() if own}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("way", ["memory", "dcp", "ours", "ours flat", "straight"])
def test_the_models_names_serve_an_optimizer_that_has_none(way, old, tmp_path):
    source = (model := net("abc", "b")), eager(model.parameters(), fo.adam(0.1))
    train(*source), old and as_version_1(source[1], list("012"))
    model = net("acb", "b")
    target = model, eager(model.parameters() if way in TORCHS else model, fo.adam(0.1))
    carry(way, source, target, tmp_path)
    assert moments_of(*target) == moments_of(*source)


@pytest.mark.parametrize("flat", [False, True])
def test_twin_optimizers_in_one_checkpoint_are_not_confused(flat, tmp_path):
    model = nn.ModuleDict({"x": net("ab"), "y": net("ab")})
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    twins = [eager(part, fo.adam(0.1)) for part in model.values()]
    dcp.save(get_optimizer_state_dict(model, twins, options=options), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="several optimizers.*set_state_dict"):
        twins[0].load_distributed_checkpoint(tmp_path)


def test_a_frozen_parameter_named_as_a_hyperparameter():
    def build(b1):
        params = {"w": nn.Parameter(torch.ones(1)), "b1": nn.Parameter(torch.ones(1), False)}
        return eager(params, fo.inject_hyperparams(fo.adam)(0.1, b1))

    (other := build(0.9)).load_state_dict(through_a_file(build(0.5).state_dict()))
    assert fo.tree.get(other.chain_state, "b1") == 0.5


def test_other_names_or_groups_are_refused_until_the_names_are_removed():
    saved = train(model := net("ab"), eager(model, fo.adam(0.1))).state_dict()
    other = eager(net("cd"), fo.adam(0.1))
    with pytest.raises(ValueError, match="is for 'a', 'b'.*has 'c', 'd'.*by position"):
        other.load_state_dict(saved)
    assert contents(other)[:2] == ({}, {0})
    del saved["param_groups"][0]["param_names"]
    other.load_state_dict(saved)
    assert contents(other)[:2] == ({"c": 0.19, "d": 0.38}, {2})

    saved = eager(net(), grouped("ab", one_adam=True)).state_dict()
    with pytest.raises(ValueError, match="No group.*our group 'a', 'c'"):
        eager(net(), grouped("ac", one_adam=True)).load_state_dict(saved)


def as_version_1(optimizer, order=NAMES):
    """Make it save as 0.1.0 did, with numbers in the model's order and no notes."""

    def rewrite(_, saved):
        groups = saved["param_groups"]
        number = {n: order.index(k) for g in groups for n, k in zip(g["params"], g["param_names"])}
        return {
            "state": {number[n]: state for n, state in saved["state"].items() if state},
            "param_groups": [
                g | {"params": [number[n] for n in g["params"]], VERSION: 1} for g in groups
            ],
        }

    optimizer.register_state_dict_post_hook(rewrite)
    return optimizer


@pytest.mark.torch_version
@pytest.mark.parametrize("way", [*OURS, "memory", "memory flat"])
@pytest.mark.parametrize("one_adam", [False, True])
@pytest.mark.parametrize("fast", ["ab", "cde", "ace", "ae", "b"])
def test_state_that_version_1_misfiled(way, one_adam, fast, tmp_path):
    source, target = [(m := net(), eager(m, grouped(fast, one_adam=one_adam))) for _ in range(2)]
    expected, before = contents(as_version_1(train(*source))), contents(target[1])
    if way == "memory flat" and fast != "ab" and not (one_adam and "a" in fast):
        with pytest.raises(ValueError, match="wrong names.*dropped part.*load_distributed"):
            carry(way, source, target, tmp_path, strict=False)  # or torch 2.16 refuses first
        expected = before
    else:
        carry(way, source, target, tmp_path)
    assert contents(target[1]) == expected


@pytest.mark.parametrize("change", ["a scheduler", "another rate"])
def test_a_rate_that_set_state_dict_drops_from_misfiled_state_is_not_guessed(change, tmp_path):
    source, target = [(m := net(), eager(m, grouped("ace"))) for _ in range(2)]
    for group in source[1].param_groups if change == "another rate" else ():
        group["lr"] /= 2
    as_version_1(train(*source))
    if change == "a scheduler":
        torch.optim.lr_scheduler.ConstantLR(source[1])
    before = contents(target[1])
    with pytest.raises(ValueError, match="wrong names.*dropped the rate.*load_state_dict"):
        carry("memory", source, target, tmp_path)
    assert contents(target[1]) == before
    carry("straight", source, target, tmp_path)
    assert contents(target[1]) == contents(source[1])


def test_misfiled_state_of_a_model_in_another_order_is_refused(tmp_path):
    source = (model := net()), as_version_1(train(model, eager(model, grouped("ace", False, True))))
    for order in ("acebd", "bdace"):
        target = (model := net(order)), eager(model, grouped("ace", False, True))
        with pytest.raises(ValueError, match="wrong names"):
            carry("memory", source, target, tmp_path)
        carry("straight", source, target, tmp_path)
        assert contents(target[1]) == contents(source[1])


FINISHED = fo.cosine_decay_schedule(1e-2, 5)


@pytest.mark.parametrize("way", ["state_dict", "memory", "dcp", "dcp flat", "ours"])
@pytest.mark.parametrize("make", [fo.sgd, fo.inject_hyperparams(fo.sgd), fo.contrib.prodigy])
@pytest.mark.parametrize("rate", [1e-3, 1e-2])
def test_a_schedules_last_rate_is_no_setting(way, make, rate, tmp_path):
    source, target = [(m := net(), eager(m, make(x))) for x in (FINISHED, rate)]
    assert train(*source, 7).param_groups[0]["lr"] == 0
    carry(way, source, target, tmp_path)
    assert target[1].param_groups[0]["lr"] == rate and "initial_lr" not in target[1].param_groups[0]
    train(*target, 1)
    assert make is fo.contrib.prodigy or target[0]["a"][0].item() == pytest.approx(1 - rate)


def test_nor_is_it_in_version_1(tmp_path):
    source = (model := net()), as_version_1(train(model, eager(model, fo.adamw(FINISHED)), 7))
    target = (model := net()), eager(model, fo.adamw(1e-3))
    carry("state_dict", source, target, tmp_path)
    assert target[1].param_groups[0]["lr"] == 1e-3
    torch.optim.lr_scheduler.StepLR(driven := eager(net(), fo.adamw(1e-3)), 1)
    driven.load_state_dict(source[1].state_dict())
    assert driven.param_groups[0]["lr"] == 1e-3
    with pytest.warns(match="sets the rate.*to 0.*schedule"):  # dcp.load leaves out "initial_lr"
        carry("dcp", source, target, tmp_path)


@pytest.mark.parametrize("old", [False, True])
def test_a_schedulers_rate_is_a_setting(old):
    optimizer = eager(model := net(), fo.sgd(0.5))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train(model, optimizer, 1), scheduler.step()
    saved = (as_version_1(optimizer) if old else optimizer).state_dict()
    (other := eager(net(), fo.sgd(0.5))).load_state_dict(saved)
    assert (other.param_groups[0]["lr"], other.param_groups[0]["initial_lr"]) == (0.25, 0.5)


def test_a_constant_rate_does_not_displace_a_schedule():
    saved = train(model := net(), eager(model, fo.sgd(0.5))).state_dict()
    (other := eager(model, fo.sgd(FINISHED))).load_state_dict(saved)
    assert train(model, other, 1).param_groups[0]["lr"] == pytest.approx(FINISHED(2))


@fo.describe(seed="key", size="record")
class JitterState(NamedTuple):
    seed: Any
    size: Any


@fo.describe(size="record")
class SizeState(NamedTuple):
    size: Any


@dataclass(frozen=True)
class Size(fo.Rule):
    State = SizeState

    def update_leaf(self, grad, param, shared, size):
        return grad, grad.abs()


RECORDERS = [
    fo.clip_by_global_norm(1e3),
    fo.zero_nans(),
    fo.snapshot("norm", fo.global_norm),
    fo.monitor({"norm": fo.global_norm}),
    fo.named_chain(("watch", Size())),
]


@pytest.mark.parametrize("recorder", RECORDERS, ids=lambda stage: repr(stage).partition("(")[0])
@pytest.mark.parametrize("gained", [False, True])
def test_a_record_may_come_or_go(recorder, gained, tmp_path):
    chains = [fo.adam(0.1), fo.chain(recorder, fo.adam(0.1))][:: 1 if gained else -1]
    params = {"w": torch.ones(2)}
    state, like = stepped(chains[0], params), chains[1].init(params)
    dcp.save(fo.state_dict(state), checkpoint_id=tmp_path / "flat")
    for loaded in (
        fo.load_state_dict(like, fo.state_dict(state)),
        fo.load_distributed_checkpoint(like, tmp_path / "flat"),
    ):
        assert_same(loaded, (like[0], state) if gained else state[1])
    for way in ("state_dict", "memory", "memory flat", "ours", "dcp partial"):
        source, target = [(model := net(), eager(model, tx)) for tx in chains]
        train(*source)
        carry(way, source, target, tmp_path / way)
        assert contents(target[1]) == contents(source[1])


def test_a_users_key_is_needed_and_its_record_is_not():
    like = JitterState(torch.zeros(4, dtype=torch.uint8), torch.zeros(()))
    flat = fo.state_dict(JitterState(torch.arange(4, dtype=torch.uint8), torch.ones(3)))
    assert_same(fo.load_state_dict(like, flat), like._replace(seed=flat["jitter.0/seed"]))
    del flat["jitter.0/seed"]
    with pytest.raises(ValueError, match="lacks 'jitter.0/seed'"):
        fo.load_state_dict(like, flat)


ODD = ["", "*", "count", "mu", "b1", "a/b", "@1", "scale_by_adam.0", "size"]


@pytest.mark.parametrize("stage", ["*", "", "mu", "x.1"])
@pytest.mark.parametrize("first", ["", "*", "b1"])
def test_odd_names(stage, first):
    def build():
        params = {name: nn.Parameter(torch.ones(2)) for name in dict.fromkeys([first, *ODD])}
        tx = fo.accumulate(fo.inject_hyperparams(fo.adam)(0.1), 2)
        for _ in range(3):
            tx = fo.named_chain((stage, tx))
        return params, eager(params, fo.chain(fo.snapshot("*", fo.global_norm), tx))

    params, optimizer = build()
    for _ in range(3):
        for number, p in enumerate(params.values()):
            p.grad = torch.full_like(p, number + 1)
        optimizer.step()
    (other := build()[1]).load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(other.chain_state, optimizer.chain_state)
    assert_same(copy.deepcopy(optimizer).chain_state, optimizer.chain_state)


@pytest.mark.parametrize("way", ["state_dict", "ours", "chain_state", "pickle", "flat"])
def test_a_state_loaded_under_inference_mode_steps(way, tmp_path):
    runs = [(model := net(), fo.Optimizer(model, fo.adam(torch.tensor(0.1)))) for _ in range(2)]
    (model, optimizer), state = runs[1], train(*runs[0]).chain_state
    flat, own = fo.state_dict(state), optimizer.__getstate__()
    with torch.inference_mode():
        if way == "chain_state":
            optimizer.chain_state = state
        elif way == "pickle":
            optimizer.__setstate__(own | {"_own": (*own["_own"][:-1], state)})
        elif way == "flat":
            state = fo.load_state_dict(state, flat)
        else:
            carry(way, *runs, tmp_path)
    if way == "flat":
        params = dict(model.named_parameters())
        state = fo.fuse(fo.adam(0.1), donate=True)(params, fo.tree.ones_like(params), state)[1]
    else:
        optimizer.param_groups[0]["lr"].fill_(0.2)
        state = train(model, optimizer, 1).chain_state
    assert fo.tree.get(state, "count") == 3


class FullState(NamedTuple):
    hidden_state: Any


def full_matrix():
    def update(updates, state, params):
        products = state.hidden_state + updates.outer(updates)
        return -0.1 * torch.linalg.solve(products, updates), FullState(products)

    return fo.GradientTransformation(lambda p: FullState(torch.eye(len(p), dtype=p.dtype)), update)


def leaves(order, kind=OrderedDict):
    sizes = {"a": 1, "b": 1, "c": 2}
    return kind((k, torch.arange(sizes[k], dtype=torch.float64) + ord(k) - 96) for k in order)


def go(step, params, state, steps):
    for _ in range(steps):
        params, state = step(params, fo.tree.map(lambda p: p.sin() + p, params), state)
    return params, state


INNERS = [
    fo.adam(0.1),
    fo.accumulate(fo.adam(0.1), 2),
    fo.lbfgs(0.1, memory_size=4, linesearch=None),  # as many as there are elements
    fo.chain(fo.add_noise(0.0, 0.5, key=7), fo.sm3(0.1)),  # so is the key
    full_matrix(),
]


@pytest.mark.parametrize("inner", INNERS, ids=range(len(INNERS)))
@pytest.mark.parametrize("orders", ["abc cba", "cab abc", "bca cab", "cba cba"])
def test_flatten_resumes_in_another_order(inner, orders, tmp_path):
    tx, (first, second) = fo.flatten(inner), orders.split()

    def step(*args):
        return fo.step(tx, *args)

    params, state = go(step, leaves(first), tx.init(leaves(first)), 3)
    expected = go(step, params, state, 3)[0]
    params = OrderedDict((name, params[name]) for name in second)
    dcp.save(flat := fo.state_dict(pickle.loads(pickle.dumps(state))), checkpoint_id=tmp_path)
    dcp.load(template := fo.state_dict(like := tx.init(params)), checkpoint_id=tmp_path)
    for state in (
        fo.load_state_dict(like, flat),
        fo.load_state_dict(like, template),
        fo.load_distributed_checkpoint(like, tmp_path),
    ):
        assert_close(go(step, params, state, 3)[0], expected, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["fuse", "donate", "compile"])
def test_flattens_order_outlasts_every_kind_of_step(path):
    tx, params = fo.apply_if_finite(fo.flatten(fo.adam(0.1))), leaves("cab")
    step = fo.fuse(tx, donate=path == "donate")
    if path == "compile":
        step = torch.compile(lambda *args: fo.step(tx, *args), backend="eager", fullgraph=True)
    expected = go(lambda *args: fo.step(tx, *args), leaves("abc", dict), tx.init(dict(params)), 2)
    state = go(step, params, tx.init(params), 2)[1]
    assert isinstance(state.inner_state[0], fo.ScaleByAdamState)
    assert_close(fo.state_dict(state), fo.state_dict(expected[1]))
    with pytest.raises(ValueError, match="another order.*load_state_dict"):
        go(step, leaves("bca"), state, 1) if path != "compile" else tx.update(leaves("bca"), state)


def test_version_1_kept_flattens_vectors_in_the_trees_own_order():
    tx, params = fo.flatten(fo.scale_by_adam()), leaves("cab")
    mu = torch.arange(4, dtype=torch.float64)
    old = fo.ScaleByAdamState(torch.tensor(1, dtype=torch.int32), mu, mu)
    flat = fo.state_dict(old) | {VERSION: torch.tensor(1, dtype=torch.int32)}
    assert_close(fo.load_state_dict(tx.init(params), flat).mu, mu)
    new = tx.update(fo.tree.zeros_like(params), old)[1]
    assert_close(new.mu, 0.9 * mu)
    assert_close(fo.state_dict(new)["scale_by_adam.0/mu"], 0.9 * mu[[2, 3, 0, 1]])


def test_flattens_vectors_pass_over_wrappers_and_into_an_optimizer():
    tx, wrapped = fo.flatten(fo.scale_by_adam()), {"module.a": torch.ones(1), "b": torch.zeros(1)}
    state, like = stepped(tx, wrapped), tx.init({"a": torch.ones(1), "b": torch.ones(1)})
    (optimizer := eager({k: nn.Parameter(torch.ones(1)) for k in "ba"}, tx)).chain_state = state
    for loaded in (fo.load_state_dict(like, fo.state_dict(state)), optimizer.chain_state):
        assert loaded.mu.tolist() == pytest.approx([0.1, 0])


def test_an_optimizers_vector_needs_the_same_parameters():
    tx = fo.flatten(fo.adam(0.1))
    saved = train(model := net("ba", "a"), eager(model, tx)).state_dict()
    for other in (net("ba", "b"), net("ba", "a").parameters()):
        with pytest.raises(ValueError, match="one vector"):
            eager(other, tx).load_state_dict(saved)
    (other := eager(net("ab", "a", "module"), tx)).load_state_dict(saved)
    assert other.chain_state[0].mu.tolist() == pytest.approx([0.38, 0.38])


@pytest.mark.parametrize("empty", [0, 1])
def test_an_empty_group_of_torchs_stays(empty, tmp_path):
    def build():
        groups = [{"params": (model := net()).parameters(), "lr": 0.1}]
        groups.insert(empty, {"params": [], "lr": 0.2, "weight_decay": 0.0})
        return model, torch.optim.AdamW(groups)

    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    model, old = build()
    scheduler = schedule(old)
    train(model, old, 1), scheduler.step()
    tx, state = fo.interop.from_torch_optim(old, model)
    (optimizer := fo.Optimizer(twin := copy.deepcopy(model), tx)).chain_state = state
    assert [g["lr"] for g in optimizer.param_groups] == scheduler.get_last_lr()
    (resumed := schedule(optimizer)).load_state_dict(scheduler.state_dict())
    for each in (scheduler, resumed):
        each.step()
    train(model, old), train(twin, optimizer)
    assert_close(twin.state_dict(), model.state_dict())
    for way in ("state_dict", "ours", "dcp")[: 2 + empty]:  # torch loses a first empty group
        target = (other := net()), eager(other, pickle.loads(pickle.dumps(tx)))
        carry(way, (twin, optimizer), target, tmp_path / way)
        assert [g["lr"] for g in target[1].param_groups] == scheduler.get_last_lr()


def test_the_reader_says_where_the_optimizer_is(tmp_path):
    source = (model := net()), eager(model, fo.adam(0.1))
    carry("ours flat", source, source, tmp_path)
    with pytest.raises(ValueError, match="Pass as `key` one of 'run.optimizer'"):
        source[1].load_distributed_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="lacks 'trace.0/trace/a'"):
        eager(net(), fo.sgd(0.1, 0.9)).load_distributed_checkpoint(tmp_path, "run.optimizer")


def test_names_that_are_indices_are_names():
    named = list(torch.nn.ParameterList([torch.zeros(2) for _ in range(3)]).named_parameters())
    saved = fo.Optimizer(named[:2], fo.adam(0.1)).state_dict()
    with pytest.raises(ValueError, match="is for '0', where this optimizer has '2'"):
        fo.Optimizer(named[1:], fo.adam(0.1)).load_state_dict(saved)

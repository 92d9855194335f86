"""Whole leaves: what travels and when, and the slots that stay with a leaf's owner."""

import contextlib
import copy
import io
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import funcopt as fo
from funcopt._base import pytrees
from funcopt._core import sharing
from tests.support import ranks
from tests.support.pure import eager_step
from tests.support.sharding import alone, layouts, spread, stepper, whole

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

UNEVEN = {"a": (5, 5), "b": (3, 4), "c": (1, 3), "d": (4, 2), "bias": (3,)}
EVEN = dict.fromkeys("abcdef", (4, 6))


class Whitening(NamedTuple):
    covariance: object


@dataclass(frozen=True)
class Whiten(fo.Rule):
    """A user's rule."""

    group: object = None
    State = fo.describe(covariance=fo.Field("slot", spread=True))(Whitening)

    @property
    def properties(self):
        return fo.Properties(replicas=self.group, shards_state=True)

    def init_slot(self, name, param):
        return torch.eye(len(param), dtype=param.dtype)

    def update_leaf(self, grad, param, shared, covariance):
        rows = grad.reshape(len(grad), -1)
        covariance = covariance + rows @ rows.T
        return (covariance @ rows).reshape(grad.shape) / -100, covariance


def make(name, kind="alone"):
    group = dist.group.WORLD if kind == "ddp" else None
    if name == "user":
        return Whiten(group)
    options = {"precondition_every": 2, "eps": 1e-4, "group": group, "shard_state": True}
    return getattr(fo.contrib, name)(0.1, **options)


def drawn(shapes, seed, kind="alone", dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    tree = {k: torch.randn(x, generator=generator).to(dtype) for k, x in shapes.items()}
    if kind in ("alone", "ddp"):
        return tree
    if kind == "fsdp":
        return {k: spread(x, ranks.mesh(), Shard(0)) for k, x in tree.items()}
    placed = {"hsdp": (Replicate(), Shard(0)), "2d": (Shard(0), Shard(-1))}
    placed = placed.get(kind, (Shard(0), Replicate()))
    return {k: spread(x, ranks.mesh(2, 2), *placed) for k, x in tree.items()}


def gradients(step, kind):
    """One is missing at the second step, and the third has a NaN on one rank's shard."""
    grads = drawn(UNEVEN, step + 1, kind)
    if step == 2:
        grads["c"] = grads["c"] * torch.nan
    return grads | ({"a": None} if step == 1 else {})


def train(tx, step, kind, steps, params=None, state=None):
    params = params or drawn(UNEVEN, 0, kind)
    state = tx.init(params) if state is None else state
    for n in steps:
        params, state = step(params, gradients(n, kind), state)
    return params, state


def expected(wrap, name, steps):
    with alone():
        tx = wrap(make(name))
        return train(tx, stepper("step", tx), "alone", range(steps))


def held(state):
    shards = [x.to_local() for x in pytrees.leaves(state) if isinstance(x, DTensor)]
    return sum(x.untyped_storage().nbytes() for x in shards)


@contextlib.contextmanager
def watched():
    """Gives a list that receives each start, with the bytes for other ranks, and each wait."""
    events, send = [], dist.all_to_all_single

    def start(received, sent, theirs, ours, **options):
        work = send(received, sent, theirs, ours, **options)
        events.append((sum(ours) - ours[dist.get_rank()]) * sent.element_size())
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    with mock.patch.object(dist, "all_to_all_single", start):
        yield events


def sent_by_all(events):
    total = torch.tensor(sum(x for x in events if isinstance(x, int)))
    dist.all_reduce(total)
    return int(total)


def follows(name, kind, path):
    tx = fo.apply_if_finite(make(name, kind), 3)
    with mock.patch.object(sharing, "ROUND_BYTES", 0):
        params, state = train(tx, stepper(path, tx), kind, range(5))
    wanted = expected(lambda tx: fo.apply_if_finite(tx, 3), name, 5)
    assert_close(whole((params, state)), wanted, rtol=0, atol=1e-6)
    fresh = tx.init(params)
    assert layouts(state) == layouts(fresh)
    assert held(state) == held(fresh)


CASES = [
    (name, kind, path)
    for name in ("soap", "shampoo", "user")
    for kind in ("fsdp", "ddp", "hsdp", "2d", "tp last")
    for path in ("step", "torch", "fuse", "compile")
    if path in ("step", "torch") or (name, kind) in (("shampoo", "fsdp"), ("user", "ddp"))
]
ALWAYS = [("soap", "fsdp", "step"), ("shampoo", "ddp", "step"), ("user", "fsdp", "torch")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "path"),
    [pytest.param(*x, marks=() if x in ALWAYS else pytest.mark.full) for x in CASES],
)
def test_it_gives_the_unsharded_result_and_state(name, kind, path):
    ranks.run(2 if kind in ("fsdp", "ddp") else 4, follows, name, kind, path)


@pytest.mark.full(name="shampoo")
@pytest.mark.parametrize("path", ["step", "torch"])
@pytest.mark.parametrize("name", ["soap", "shampoo", "user"])
@ranks.on(2)
def test_only_gradients_and_updates_travel(name, path):
    size = 6 * 24 * 8
    for kind in ("fsdp", "ddp"):
        tx, params = make(name, kind), drawn(EVEN, 0, kind)
        state, step = tx.init(params), stepper(path, tx)
        with alone():
            in_all = fo.tree.nbytes(make(name).init(drawn(EVEN, 0)))
        assert 0.4 * in_all < held(state) < 0.55 * in_all
        with watched() as events:
            step(params, drawn(EVEN, 1, kind), state)
        # Half of each matrix goes each way, or under DDP all of it one way. So does `failures`.
        assert sent_by_all(events) == size + (0 if name == "user" else 6 * 4)


@pytest.mark.parametrize("path", ["step", "torch"])
@ranks.on(2)
def test_muon_travels_in_the_16_bits_of_its_iteration(path):
    for kind in ("fsdp", "ddp", "alone"):
        group = dist.group.WORLD if kind == "ddp" else None
        tx = fo.contrib.muon(0.1, ns_dtype=torch.bfloat16, group=group)
        params, grads = (drawn(EVEN, seed, kind, torch.float32) for seed in range(2))
        with watched() as events:
            params, _ = stepper(path, tx)(params, grads, tx.init(params))
        assert sent_by_all(events) == (0 if kind == "alone" else 6 * 24 * 2)
        if kind == "fsdp":
            first = whole(params)
        assert_close(whole(params), first, rtol=0, atol=0)


@ranks.on(2)
def test_a_dtype_that_cannot_carry_the_leaf_is_refused():
    class Lossy(Whiten):
        def travels_as(self, leaf):
            return torch.int8

    params = drawn(EVEN, 0, "fsdp")
    with pytest.raises(TypeError, match=r"Lossy\.travels_as returned torch\.int8"):
        eager_step(Lossy(), params, params, Lossy().init(params))


@pytest.mark.parametrize("path", ["step", "torch"])
@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
@ranks.on(2)
def test_one_round_travels_while_another_is_worked_on(kind, path):
    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "mm" in func.__name__ or "matmul" in func.__name__:
                events.append("product")
            return func(*args, **(kwargs or {}))

    tx, params = make("user", kind), drawn(EVEN, 0, kind)
    step, grads = stepper(path, tx), drawn(EVEN, 1, kind)
    with mock.patch.object(sharing, "ROUND_BYTES", 0):
        params, state = step(params, grads, tx.init(params))
        with watched() as events, Products():
            step(params, grads, state)
    running, during = 0, []
    for event in events:
        running += -1 if event == "wait" else isinstance(event, int)
        during += [running] * (event == "product")
    # Two products in each of three rounds. The next one comes in, and the last one goes back.
    assert during == ([1, 1, 2, 2, 1, 1] if kind == "fsdp" else [0, 0, 1, 1, 1, 1])
    assert running == 0


@ranks.on(2)
def test_gradients_go_through_an_owners_slots():
    def slope(kind):
        tx, params, rate = make("user"), drawn(UNEVEN, 0, kind), torch.tensor(0.5).double()
        tx = fo.chain(fo.scale(rate.requires_grad_()), tx)
        state = tx.init(params)
        for n in range(3):
            params, state = eager_step(tx, params, drawn(UNEVEN, n + 1, kind), state)
        return torch.autograd.grad(fo.tree.norm(params), rate)

    assert_close(slope("fsdp"), slope("alone"))


@ranks.on(2)
def test_compact_state_packs_the_moments_and_leaves_the_factors_with_their_owners():
    shapes, found = dict.fromkeys("ab", (32, 32)), []
    for kind in ("fsdp", "alone"):
        tx, params = fo.compact(make("shampoo"), min_size=0), drawn(shapes, 0, kind, torch.float32)
        state = tx.init(params)
        for n in range(2):
            params, state = eager_step(tx, params, drawn(shapes, n + 1, kind, torch.float32), state)
        found.append((whole(params), list(fo.state_dict(state)), fo.tree.nbytes(state)))
    assert_close(found[0][0], found[1][0], rtol=0, atol=5e-3)
    assert found[0][1] == found[1][1] and any("8-bit" in key for key in found[0][1])
    assert found[0][2] < 0.51 * found[1][2]


def guarded(tx):
    return fo.apply_if_finite(tx, 3)


def save(kind, folder):
    tx = guarded(make("soap", kind))
    params, state = train(tx, stepper("step", tx), kind, range(2))
    flat = fo.state_dict(state)
    assert_close(whole(flat), fo.state_dict(expected(guarded, "soap", 2)[1]), rtol=0, atol=1e-7)
    assert (kind == "ddp") != any(isinstance(x, DTensor) for x in flat.values())
    dcp.save({"params": params, "state": flat}, checkpoint_id=folder)
    for saved in (flat, state):  # each rank's own file
        torch.save(saved, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=saved is flat)
        loaded = fo.load_state_dict(tx.init(params), loaded) if saved is flat else loaded
        goes_on(tx, kind, params, loaded)


def goes_on(tx, kind, params, state):
    assert held(state) == held(tx.init(params))
    params, _ = train(tx, stepper("step", tx), kind, range(2, 5), params, state)
    assert_close(whole(params), expected(guarded, "soap", 5)[0], rtol=0, atol=1e-6)


def resume(kind, folder):
    tx, params = guarded(make("soap", kind)), drawn(UNEVEN, 0, kind)
    flat = fo.state_dict(tx.init(params))
    dcp.load({"params": params, "state": flat}, checkpoint_id=folder)
    goes_on(tx, kind, params, fo.load_state_dict(tx.init(params), flat))
    goes_on(tx, kind, params, fo.load_distributed_checkpoint(tx.init(params), folder, "state"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ((2, "fsdp"), (2, "ddp")),
        pytest.param((2, "ddp"), (4, "2d"), marks=pytest.mark.full),
        pytest.param((4, "hsdp"), (2, "fsdp"), marks=pytest.mark.full),
        pytest.param((4, "2d"), (4, "fsdp"), marks=pytest.mark.full),
    ],
)
def test_a_state_resumes_on_other_ranks(first, then, tmp_path):
    ranks.run(first[0], save, first[1], tmp_path)
    ranks.run(then[0], resume, then[1], tmp_path)
    resume("alone", tmp_path)


class Run:
    """An `Optimizer` whose largest matrix is frozen until the third step."""

    def __init__(self, kind, is_factory):
        self.kind, self.model = kind, nn.ParameterDict(drawn(UNEVEN, 0, kind))
        self.model["a"].requires_grad_(False)
        options = {"group": dist.group.WORLD, "shard_state": True} if kind == "ddp" else {}
        tx = fo.contrib.soap if is_factory else make("soap", kind)
        options = options | {"lr": 0.1, "eps": 1e-4} if is_factory else {}
        self.optimizer = fo.Optimizer(self.model, tx, backend="torch", **options)

    def train(self, steps):
        for n in steps:
            self.model["a"].requires_grad_(n >= 2)
            for name, grad in drawn(UNEVEN, n + 1, self.kind).items():
                self.model[name].grad = grad if self.model[name].requires_grad else None
            self.optimizer.step()
        return whole({name: p.detach() for name, p in self.model.items()})


@pytest.mark.full(is_factory=True)
@pytest.mark.full(kind="ddp")
@pytest.mark.parametrize("is_factory", [False, True])
@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
@ranks.on(2)
def test_an_optimizer_unfreezes_and_resumes(kind, is_factory, tmp_path):
    with alone():
        wanted = Run("alone", is_factory).train(range(4))
    run = Run(kind, is_factory)
    run.train(range(3))
    saved = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
    dcp.save(saved, checkpoint_id=tmp_path)
    full = StateDictOptions(full_state_dict=True)
    gathered = copy.deepcopy(get_optimizer_state_dict(run.model, run.optimizer, options=full))
    assert_close(run.train([3]), wanted, rtol=0, atol=1e-6)

    for how in ("reader", "gathered"):
        again = Run(kind, is_factory)
        again.model["a"].requires_grad_(True)
        dcp.load({"model": again.model.state_dict()}, checkpoint_id=tmp_path)
        if how == "reader":
            again.optimizer.load_distributed_checkpoint(tmp_path, "optimizer")
        else:
            again.optimizer.load_state_dict(gathered)
        assert_close(again.train([3]), wanted, rtol=0, atol=1e-6)
        # The matrices were dealt out anew when one joined.
        assert held(list(again.optimizer.state.values())) == held(
            list(run.optimizer.state.values())
        )
